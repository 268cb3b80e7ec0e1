"""Feature columns of a batch as one float32 matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from ulter.arrays import Array, combine, hash_text
from ulter.errors import DataError
from ulter.sources.batch import Batch
from ulter.sources.column_types import holds_words
from ulter.sources.schema import MAX_FEATURES, normalise
from ulter.sources.tables import values

FLOAT32_MAX = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class FeatureBlock:
    """The features of one batch."""

    names: list[str]
    matrix: Array  # a category is its place in `levels`
    levels: dict[str, list[str]]  # the values seen in each categorical feature
    text_columns: list[str]  # columns passed over because they hold text


def matches(name: str, patterns: Sequence[str]) -> bool:
    """Whether a name is one of these names or globs, however either is spelt."""
    return any(
        normalise(name) == normalise(pattern) or fnmatchcase(normalise(name), normalise(pattern))
        for pattern in patterns
    )


def content_hashes(block: FeatureBlock) -> Array:
    """A hash of each row. Features add, so neither their order nor their file matters."""
    total = np.zeros(len(block.matrix), np.uint64)
    for name, column in zip(block.names, block.matrix.T, strict=True):
        column = column + np.float32(0)  # a contiguous copy in which -0 is 0
        if name in block.levels:
            of_level = hash_text([*block.levels[name], ""])
            bits = of_level[np.nan_to_num(column, nan=-1).astype(np.int64)]
        else:
            bits = column.view(np.uint32)
        total += np.where(
            np.isnan(column), np.uint64(0), combine(bits + hash_text([normalise(name)]))
        )
    return total


def read_features(
    batch: Batch, columns: Sequence[str], categorical: Sequence[str], *, skip_text: bool
) -> FeatureBlock:
    """With `skip_text`, a column that is mostly words (a title, say) is not a feature."""
    if len(columns) > MAX_FEATURES:
        raise DataError(
            f"{batch.source}: {len(columns):,} features, and the limit is {MAX_FEATURES:,}."
        )
    matrix = np.empty((len(batch.table), len(columns)), np.float32, order="F")
    names: list[str] = []
    levels, text_columns = {}, []
    for column in columns:
        if matches(column, categorical):
            words = values.categories(batch, column)
            seen = [values.level_name(word) for word in words.distinct.to_pylist()]
            levels[column.strip()] = [level for level in seen if level]
            is_blank = words.is_blank()
            place_in_levels = np.where(is_blank, np.nan, np.cumsum(~is_blank) - 1)
            parsed = place_in_levels[words.codes]
        else:
            parsed, unreadable = values.parse_numbers(batch, column)
            if skip_text and holds_words(batch, column, parsed, unreadable):
                text_columns.append(column.strip())
                continue
            batch.refuse(
                unreadable,
                column,
                "is not a plain number",
                "Correct it, or list the column under `categorical` if it holds categories.",
            )
        matrix[:, len(names)] = np.clip(parsed, -FLOAT32_MAX, FLOAT32_MAX)
        names.append(column.strip())
    return FeatureBlock(names, matrix[:, : len(names)], levels, text_columns)
