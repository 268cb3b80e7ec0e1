"""The settings that act on a batch before its columns are read: ids made of several columns, and rows to leave out."""

from collections import Counter
from collections.abc import Collection, Iterator
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array
from ulter.errors import SettingsError
from ulter.sources.batch import Batch
from ulter.sources.schema import COLUMNS, FILTERED, PADDING, PINNED, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables import values
from ulter.sources.tables.batches import read_batches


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
    """The batch with one more column for each id of which it has all the parts."""
    for ours, names in options.id_parts.items():
        found = batch.spellings({name: normalise(name) for name in names})
        id_column = options.their_name(ours)
        if found.keys() == set(names) and not batch.spelling(id_column):
            joined = _joined_id(batch, [found[name] for name in names])
            batch = replace(batch, table=batch.table.append_column(id_column, joined))
    return batch


def _joined_id(batch: Batch, columns: list[str]) -> pa.Array:
    """The columns' values with bars between them; blank where all of them are."""
    parts = []
    for column in columns:
        words = values.text(batch, column, is_id=True)
        # A bar within a part is escaped, so that two different ids never become one.
        escaped = pc.replace_substring_regex(words.distinct, r"([|\\])", r"\\\1")
        parts.append(escaped.take(words.codes))
    joined = pc.binary_join_element_wise(*parts, "|")
    only_bars = "|" * (len(columns) - 1)
    return pc.if_else(pc.equal(joined, only_bars), "", joined)


def without(batch: Batch, dropped: Array, reason: str) -> Batch:
    """The batch less these rows, which are counted as set aside for this reason."""
    if not dropped.any():
        return batch
    set_aside = Counter(batch.set_aside)
    set_aside[reason] += int(dropped.sum())
    table = batch.table.filter(~dropped)
    return replace(batch, table=table, places=batch.places[~dropped], set_aside=dict(set_aside))


def holds(batch: Batch, column: str, wanted: Collection[object], *, exact: bool = True) -> Array:
    """Which rows have a `wanted` value. With `exact`, a float that is too large to be exact is refused."""
    is_float = pa.types.is_floating(batch.table[column].type)
    words = values.text(batch, column, is_id=exact or not is_float)
    allowed = {values.level_name(str(value).strip()) for value in wanted}
    is_allowed = [values.level_name(word) in allowed for word in words.distinct.to_pylist()]
    return np.array(is_allowed, bool)[words.codes]


def filtered(
    batch: Batch, options: ReadOptions, *, required: bool = True, exact: bool = True
) -> Batch:
    """Only the rows that `where` asks for."""
    for name, wanted in options.where.items():
        own = batch.spelling(normalise(name))
        if own:
            batch = without(batch, ~holds(batch, own, wanted, exact=exact), FILTERED)
        elif required:
            raise SettingsError(f"where: {batch.source} has no column {name!r}.")
    return batch


def organic(batch: Batch, options: ReadOptions) -> Batch:
    """Only the rows that the ranker filled. The others keep their positions, so each leaves a gap."""
    if batch.recorded_features is not None:
        return without(batch, batch.table["pinned"].fill_null(False).to_numpy(), PINNED)
    batch = filtered(batch, options)
    pinned = batch.spelling(options.their_name("pinned"))
    if pinned:
        flag = values.numbers(batch, pinned, options.values.get("pinned"))
        is_wrong = (flag != 0) & (flag != 1) & ~np.isnan(flag)
        batch.refuse(is_wrong, pinned, "is not 0 or 1", "Map it under [values.pinned].")
        batch = without(batch, flag == 1, PINNED)
    doc_id = batch.spelling(options.their_name("doc_id"))
    if options.padding and doc_id:
        batch = without(batch, holds(batch, doc_id, options.padding), PADDING)
    return batch
