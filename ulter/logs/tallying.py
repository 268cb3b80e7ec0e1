"""From stored pages and outcomes to a Tally.

Impressions that show one page in one layout form a group, and a group's rows are read only once.
"""

from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ulter.arrays import Array, combine, first_of, offsets_of, ranges, runs_of
from ulter.logs.sums import CLICKED, CONVERTED, Pages, Sales, count_clicks, find_rows
from ulter.tally import Tally


class StoredLog(Protocol):
    """What a tally reads of a `ClickLog`."""

    @property
    def pages(self) -> Pages: ...
    @property
    def outcomes(self) -> Array: ...
    @property
    def sales(self) -> Sales | None: ...
    @property
    def has_conversions(self) -> bool: ...
    @property
    def impressions(self) -> int: ...
    @property
    def item_places(self) -> Array: ...
    def __getitem__(self, name: str) -> Array: ...


class Cells(NamedTuple):
    """The distinct cells of some groups; see `Tally`."""

    item: Array
    layout: Array
    position: Array
    logged_rank: Array
    attention: Array


def tally_of(log: StoredLog, layout: Array, weight: Array, attention: Array | None) -> Tally:
    """See `ClickLog.tally`."""
    if attention is None:
        group, example = _groups(log, layout)
    else:
        # Attention depends on each impression's own clicks, so no two can share their rows.
        group, example = _in_list_order(log, np.arange(log.impressions))
    group_offsets = offsets_of(log["length"][example])
    cells, cell_of_row = _cells(log, example, layout, attention)
    cell_count = len(cells.item)

    def having(bit: int, counts: Array) -> csr_array:
        """(impressions, cells): 1 where the impression has this outcome. `counts` says how many each has."""
        if not counts.any():
            return csr_array((log.impressions, cell_count))
        first_row = group_offsets.take(group)
        total = int(counts.sum())
        rows = find_rows(log.outcomes, log["start"], log["length"], bit, first_row, total)
        return _ones(cell_of_row.take(rows), offsets_of(counts), cell_count)

    conversion_counts = np.zeros(0)
    if log.has_conversions:
        conversion_counts = count_clicks(log.outcomes, log["start"], log["length"], CONVERTED)
    clicks = having(CLICKED, log["clicks"])
    conversions = having(CONVERTED, conversion_counts)
    values = conversions
    if log.sales and conversions.nnz:
        values = conversions.copy()
        impression_key = np.repeat(log["key"], np.diff(values.indptr))
        values.data = log.sales.at(impression_key, cells.position[values.indices])
    return Tally(
        item=cells.item,
        layout=cells.layout,
        position=cells.position,
        logged_rank=cells.logged_rank,
        attention=cells.attention,
        weight=weight,
        _group=group,
        _shows=_ones(cell_of_row, group_offsets, cell_count),
        _outcomes={"click": clicks, "conversion": conversions, "value": values},
    )


def _cells(
    log: StoredLog, example: Array, layout: Array, attention: Array | None
) -> tuple[Cells, Array]:
    """The cells that the `example` impressions show, and the cell of each of their rows."""
    length = log["length"][example]
    page_start = log.pages.start[log["page"][example]]
    attention_start = None if attention is None else offsets_of(log["length"])[example]
    offsets = offsets_of(length)
    cell_of_row = np.empty(offsets[-1], np.int32)
    parts = []
    cell_count = 0
    for run in runs_of(length):
        rows = log.pages.rows.take(ranges(page_start[run], length[run]))
        layouts = np.repeat(layout[example[run]], length[run])
        seen = np.ones(len(rows), np.float32)
        if attention is not None and attention_start is not None:
            seen[:] = attention[ranges(attention_start[run], length[run])]
        layout_and_attention = (layouts.astype(np.int64) << 32) + seen.view(np.int32)
        cell, keys = pd.factorize(combine(rows.view(np.uint64), layout_and_attention))
        cell_of_row[offsets[run.start] : offsets[run.stop]] = cell_count + cell
        cell_count += len(keys)

        first = first_of(cell, len(keys))
        rows = rows.take(first)
        item = log.item_places[rows["item"]]
        part = Cells(item, layouts[first], rows["position"], rows["logged_rank"], seen[first])
        parts.append(part)
    columns = map(np.concatenate, zip(*parts, strict=True))
    return Cells._make(columns), cell_of_row


def _groups(log: StoredLog, layout: Array) -> tuple[Array, Array]:
    """Each impression's group, and one impression of each group."""
    key = log["page"]
    if layout.any():
        layouts = np.int64(layout.max() + 1)
        key, _ = pd.factorize(key * layouts + layout)
    example = np.full(key.max() + 1, -1, np.int32)
    example[key] = np.arange(len(key), dtype=np.int32)
    is_used = example >= 0
    places, sorted_examples = _in_list_order(log, example[is_used])
    group_of_key = np.empty(len(example), np.int32)
    group_of_key[is_used] = places
    return group_of_key.take(key), sorted_examples


def _in_list_order(log: StoredLog, impressions: Array) -> tuple[Array, Array]:
    """The new place of each, and the sorted impressions. Side by side, a list's pages share their entries."""
    order = np.argsort(log["list"][impressions], kind="stable")
    return first_of(order, len(order)), impressions[order]


def _ones(columns: Array, offsets: Array, width: int) -> csr_array:
    """A matrix in which each row has a 1 in its own run of `columns`."""
    shape = (len(offsets) - 1, width)
    return csr_array((np.ones(len(columns)), columns, offsets.astype(np.int32)), shape)
