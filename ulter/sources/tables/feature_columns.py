"""Feature columns of a batch as one float32 matrix."""

from collections.abc import Sequence
from dataclasses import dataclass
from fnmatch import fnmatchcase

import numpy as np

from ulter.arrays import Array, combine, hash_text
from ulter.errors import DataError
from ulter.sources.schema import MAX_FEATURES, normalise
from ulter.sources.tables import values
from ulter.sources.tables.batches import SAMPLE_ROWS, Batch

FLOAT32_MAX = float(np.finfo(np.float32).max)
LEVEL_BITS, LOWEST_LEVEL = 30, 1 << 28  # every such pattern of bits is an ordinary float32: no NaN, none tiny
MOST_FILLERS = 2  # distinct words among numbers, such as "-" and "?", that mean a missing value


@dataclass(frozen=True)
class FeatureBlock:
    names: list[str]
    matrix: Array
    levels: dict[str, list[str]]  # the values seen in each categorical feature
    text_columns: list[str]  # columns passed over because they hold text


def matches(name: str, patterns: Sequence[str]) -> bool:
    return any(
        normalise(name) == normalise(pattern) or fnmatchcase(normalise(name), normalise(pattern))
        for pattern in patterns
    )


def level_codes(levels: Sequence[str]) -> Array:
    """A float32 that stands for each category, so that every file codes it alike unprompted."""
    bits = (hash_text(levels) >> np.uint64(64 - LEVEL_BITS)).astype(np.uint32) + np.uint32(LOWEST_LEVEL)
    return bits.view(np.float32)


def content_hashes(names: Sequence[str], matrix: Array) -> Array:
    """A hash of each row. Features add, so neither their order nor their file matters."""
    total = np.zeros(len(matrix), np.uint64)
    for column, name_hash in zip(matrix.T, hash_text([normalise(name) for name in names]), strict=True):
        column = column + np.float32(0)  # a contiguous copy in which -0 is 0
        total += np.where(np.isnan(column), np.uint64(0), combine(column.view(np.uint32) + name_hash))
    return total


def read_features(batch: Batch, columns: Sequence[str], categorical: Sequence[str], *, skip_text: bool) -> FeatureBlock:
    """With `skip_text`, a column that is mostly words (a title, say) is not a feature."""
    if len(columns) > MAX_FEATURES:
        raise DataError(f"{batch.source}: {len(columns):,} features, and the limit is {MAX_FEATURES:,}.")
    matrix = np.empty((len(batch.table), len(columns)), np.float32, order="F")
    names: list[str] = []
    levels, text_columns = {}, []
    for column in columns:
        if matches(column, categorical):
            words = values.categories(batch, column)
            seen = [values.level_name(word) for word in words.distinct.to_pylist()]
            levels[column.strip()] = [level for level in seen if level]
            parsed = np.where(words.is_blank(), np.nan, level_codes(seen))[words.codes]
        else:
            parsed, unreadable = values.parse_numbers(batch, column)
            if skip_text and _holds_words(batch, column, unreadable, int((~np.isnan(parsed)).sum())):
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


def _holds_words(batch: Batch, column: str, unreadable: Array, numbers: int) -> bool:
    """Amounts such as $1,200.50, and numbers among a filler such as "-", are a feature to correct instead."""
    if values.is_compound(batch.table[column].type):
        return True
    if unreadable.sum() <= numbers or (
        numbers and len(batch.table[column].filter(unreadable).unique()) <= MOST_FILLERS
    ):
        return False
    sample = batch.table[column].slice(0, SAMPLE_ROWS).to_pandas().dropna().astype(str)
    dressed = r"[(+\-−]?[$€£¥]?\s?[+\-−]?\d[\d.,'’\s\xa0\u202f]*\s?[%$€£¥]?[)\-]?"
    return not sample[sample != ""].str.fullmatch(dressed).mean() > 0.5
