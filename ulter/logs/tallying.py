"""From stored pages and outcomes to a Tally."""

from typing import TYPE_CHECKING

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ulter.arrays import Array, combine, first_of, offsets_of, ranges, runs_of
from ulter.logs.sums import CLICKED, CONVERTED, count_clicks, find_rows
from ulter.tally import Tally

if TYPE_CHECKING:
    from ulter.logs.log import ClickLog


def tally_of(log: "ClickLog", layout: Array, weight: Array, attention: Array | None) -> Tally:
    """See `ClickLog.tally`. Impressions that show one page alike form a group, whose rows are read once."""
    group, example = (
        _groups(log, layout)
        if attention is None
        else _in_list_order(log, np.arange(log.impressions))
    )
    length, page_start = log["length"][example], log.pages.start[log["page"][example]]
    offsets, parts, cells = offsets_of(length), [], 0
    cell_of_row = np.empty(offsets[-1], np.int32)
    attention_start = None if attention is None else offsets_of(log["length"])[example]
    for run in runs_of(length):
        rows = log.pages.rows.take(ranges(page_start[run], length[run]))
        layouts, seen = np.repeat(layout[example[run]], length[run]), np.ones(len(rows), np.float32)
        if attention is not None and attention_start is not None:
            seen[:] = attention[ranges(attention_start[run], length[run])]
        cell, keys = pd.factorize(
            combine(rows.view(np.uint64), (layouts.astype(np.int64) << 32) + seen.view(np.int32))
        )
        cell_of_row[offsets[run.start] : offsets[run.stop]] = cells + cell
        first, cells = first_of(cell, len(keys)), cells + len(keys)
        rows = rows.take(first)
        parts.append(
            (
                log.item_places[rows["item"]],
                layouts[first],
                rows["position"],
                rows["logged_rank"],
                seen[first],
            )
        )

    def having(bit: int, counts: Array) -> csr_array:
        if not counts.any():
            return csr_array((log.impressions, cells))
        rows = find_rows(
            log.outcomes, log["start"], log["length"], bit, offsets.take(group), int(counts.sum())
        )
        return _ones(cell_of_row.take(rows), offsets_of(counts), cells)

    converted = (
        count_clicks(log.outcomes, log["start"], log["length"], CONVERTED)
        if log.has_conversions
        else np.zeros(0)
    )
    outcomes = {"click": having(CLICKED, log["clicks"]), "conversion": having(CONVERTED, converted)}
    item, layouts, position, logged_rank, seen = map(np.concatenate, zip(*parts, strict=True))
    outcomes["value"] = outcomes["conversion"]
    if log.sales and outcomes["value"].nnz:
        outcomes["value"] = valued = outcomes["conversion"].copy()
        valued.data = log.sales.at(
            np.repeat(log["key"], np.diff(valued.indptr)), position[valued.indices]
        )
    return Tally(
        item,
        layouts,
        position,
        logged_rank,
        seen,
        weight,
        group,
        _ones(cell_of_row, offsets, cells),
        outcomes,
    )


def _groups(log: "ClickLog", layout: Array) -> tuple[Array, Array]:
    """Each impression's group, and one impression of each group."""
    key = (
        pd.factorize(log["page"] * np.int64(layout.max() + 1) + layout)[0]
        if layout.any()
        else log["page"]
    )
    example = np.full(key.max() + 1, -1, np.int32)
    example[key] = np.arange(len(key), dtype=np.int32)
    number, used = np.empty(len(example), np.int32), example >= 0
    number[used], example = _in_list_order(log, example[used])
    return number.take(key), example


def _in_list_order(log: "ClickLog", impressions: Array) -> tuple[Array, Array]:
    """The new place of each, and the sorted impressions. Side by side, a list's pages share their entries."""
    order = np.argsort(log["list"][impressions], kind="stable")
    return first_of(order, len(order)), impressions[order]


def _ones(columns: Array, offsets: Array, width: int) -> csr_array:
    return csr_array(
        (np.ones(len(columns)), columns, offsets.astype(np.int32)), (len(offsets) - 1, width)
    )
