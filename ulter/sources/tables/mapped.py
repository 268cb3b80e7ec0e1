"""The settings that act on a batch before its columns are read: ids made of several columns, and rows to leave out."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array
from ulter.errors import SettingsError
from ulter.sources.schema import COLUMNS, FILTERED, PADDING, PINNED, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch, read_batches
from ulter.sources.tables.feature_columns import matches


def mapped_batches(
    source: Source,
    options: ReadOptions,
    expected: Collection[str] = (),
    *,
    keep_empty_rows: bool = False,
) -> Iterator[Batch]:
    """Batches with a column for each id that is made of several, wherever they have all of its parts."""
    parts = [normalise(name) for names in options.id_parts.values() for name in names]
    names = [*map(options.their_name, COLUMNS), *parts, *expected]
    for batch in read_batches(source, names, options.encoding, keep_empty_rows=keep_empty_rows):
        yield with_ids(batch, options)


def with_ids(batch: Batch, options: ReadOptions) -> Batch:
    for ours, names in options.id_parts.items():
        own = [spelling for name in names if (spelling := batch.spelling(normalise(name)))]
        if len(own) == len(names) and not batch.spelling(options.their_name(ours)):
            words = [values.text(batch, name, is_id=True) for name in own]
            # A bar within a part is escaped, so that two different ids never become one.
            parts = [
                pc.replace_substring_regex(part.distinct, r"([|\\])", r"\\\1").take(part.codes)
                for part in words
            ]
            joined = pc.binary_join_element_wise(*parts, "|")
            joined = pc.if_else(pc.equal(joined, "|" * (len(own) - 1)), "", joined)
            batch = replace(
                batch, table=batch.table.append_column(options.their_name(ours), joined)
            )
    return batch


def without(batch: Batch, dropped: Array, reason: str) -> Batch:
    if not dropped.any():
        return batch
    set_aside = Counter(batch.set_aside) + Counter({reason: int(dropped.sum())})
    return replace(
        batch,
        table=batch.table.filter(~dropped),
        places=batch.places[~dropped],
        set_aside=dict(set_aside),
    )


def holds(batch: Batch, column: str, wanted: Collection[object], *, exact: bool = True) -> Array:
    """Which rows have a `wanted` value. With `exact`, a float that is too large to be exact is refused."""
    is_float = pa.types.is_floating(batch.table[column].type)
    words = values.text(batch, column, is_id=exact or not is_float)
    allowed = {values.level_name(str(value).strip()) for value in wanted}
    return np.array(
        [values.level_name(word) in allowed for word in words.distinct.to_pylist()], bool
    )[words.codes]


def filtered(
    batch: Batch, options: ReadOptions, *, required: bool = True, exact: bool = True
) -> Batch:
    """Only the rows that `where` asks for."""
    for name, wanted in options.where.items():
        if own := batch.spelling(normalise(name)):
            batch = without(batch, ~holds(batch, own, wanted, exact=exact), FILTERED)
        elif required:
            raise SettingsError(f"where: {batch.source} has no column {name!r}.")
    return batch


def organic(batch: Batch, options: ReadOptions) -> Batch:
    """Only the rows that the ranker filled. The others keep their positions, so each leaves a gap."""
    if batch.recorded_features is not None:
        return without(batch, batch.table["pinned"].fill_null(False).to_numpy(), PINNED)
    batch = filtered(batch, options)
    is_a_feature = "pinned" not in options.columns and matches("pinned", options.feature_columns)
    if (own := batch.spelling(options.their_name("pinned"))) and not is_a_feature:
        flag = values.numbers(batch, own, options.values.get("pinned"))
        batch.refuse(
            (flag != 0) & (flag != 1) & ~np.isnan(flag),
            own,
            "is not 0 or 1",
            "Map it under [values.pinned].",
        )
        batch = without(batch, flag == 1, PINNED)
    if options.padding and (own := batch.spelling(options.their_name("doc_id"))):
        batch = without(batch, holds(batch, own, options.padding), PADDING)
    return batch
