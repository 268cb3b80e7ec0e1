"""Compiled sums over impressions.

Impressions that show one page differ only in their outcomes. Those are added up first, so each page's
items are looked up once.
"""

from typing import NamedTuple

import numpy as np
from numba import njit

from ulter.arrays import Array

CLICKED, CONVERTED = 1, 2  # the bits of an outcome


class Pages(NamedTuple):
    """What was shown where, with each row's item, position and logged rank."""

    rows: Array
    start: Array
    length: Array


class Visits(NamedTuple):
    """Some impressions, grouped by page."""

    offsets: Array  # by page
    impression: Array  # a place among the log's chosen ones
    start: Array  # in `outcomes`, which has a byte for each row of the page
    outcomes: Array


@njit(cache=True, nogil=True)
def group_by_page(page: Array, start: Array, pages: int) -> tuple[Array, Array, Array]:
    offsets = np.zeros(pages + 2, np.int64)
    for code in page:
        offsets[code + 2] += 1
    offsets, impression, starts = np.cumsum(offsets), np.empty(len(page), np.int32), np.empty_like(start)
    for index, code in enumerate(page):
        impression[offsets[code + 1]], starts[offsets[code + 1]] = index, start[index]
        offsets[code + 1] += 1
    return offsets[:-1], impression, starts


@njit(cache=True, nogil=True)
def count_clicks(outcomes: Array, start: Array, length: Array) -> Array:
    clicks = np.zeros(len(start), np.int16)
    for impression in range(len(start)):
        count = 0
        for index in range(start[impression], start[impression] + length[impression]):
            count += outcomes[index] & CLICKED
        clicks[impression] = count
    return clicks


@njit(cache=True, nogil=True)
def add_clicks(outcomes: Array, start: Array, length: Array, target: Array, clicks: Array) -> None:
    """Add each impression's clicks, row by row, from its `target` on."""
    for impression in range(len(start)):
        for row in range(length[impression]):
            clicks[target[impression] + row] += outcomes[start[impression] + row] & CLICKED


@njit(cache=True, nogil=True)
def mark_items(pages: Pages, used: Array, shown: Array) -> None:
    rows, first, size = pages
    for page in used:
        for index in range(first[page], first[page] + size[page]):
            shown[rows[index]["item"]] = True


@njit(cache=True, nogil=True)
def sum_by_item(
    pages: Pages, visits: Visits, slot: Array, layout: Array, weight: Array, tables: Array, sums: Array
) -> None:
    """Adds to `sums`; see `ClickLog.sum_by_item`. `layout` and `weight` are in the order of the visits."""
    (rows, first, length), (offsets, _, start, outcomes) = pages, visits
    traffic = np.zeros(len(tables))
    clicks, conversions = np.zeros((len(tables), length.max())), np.zeros((len(tables), length.max()))
    for page in range(len(first)):
        for visit in range(offsets[page], offsets[page + 1]):
            code, share = layout[visit], weight[visit]
            traffic[code] += share
            for place in range(length[page]):
                outcome = outcomes[start[visit] + place]
                clicks[code, place] += share * (outcome & CLICKED)
                conversions[code, place] += share * (outcome // CONVERTED)
        for code in range(len(tables)):
            for place in range(length[page] if traffic[code] else 0):
                position, item = rows[first[page] + place]["position"], slot[rows[first[page] + place]["item"]]
                for table in range(tables.shape[2]):
                    sums[item, table] += (
                        tables[code, position, table, 0] * traffic[code]
                        + tables[code, position, table, 1] * clicks[code, place]
                        + tables[code, position, table, 2] * conversions[code, place]
                    )
                clicks[code, place] = conversions[code, place] = 0
            traffic[code] = 0


@njit(cache=True, nogil=True)
def spread_items(
    pages: Pages, visits: Visits, slot: Array, layout: Array, tables: Array, values: Array
) -> tuple[Array, Array]:
    """See `ClickLog.spread_items`. `layout` is in the order of the visits."""
    (rows, first, length), (offsets, impression, start, outcomes) = pages, visits
    by_impression, by_position = np.zeros(len(start)), np.zeros(tables.shape[:3])
    traffic, worth = np.zeros(len(tables)), np.zeros((len(tables), length.max(), 4))  # by place and outcome
    for page in range(len(first)):
        for visit in range(offsets[page], offsets[page + 1]):
            traffic[layout[visit]] += 1
        for code in range(len(tables)):
            for place in range(length[page] if traffic[code] else 0):
                position, item = rows[first[page] + place]["position"], slot[rows[first[page] + place]["item"]]
                shown = clicked = converted = 0.0
                for table in range(tables.shape[2]):
                    shown += values[item, table] * tables[code, position, table, 0]
                    clicked += values[item, table] * tables[code, position, table, 1]
                    converted += values[item, table] * tables[code, position, table, 2]
                    by_position[code, position, table] += traffic[code] * values[item, table]
                for outcome in range(4):
                    worth[code, place, outcome] = (
                        shown + clicked * (outcome & CLICKED) + converted * (outcome // CONVERTED)
                    )
            traffic[code] = 0
        for visit in range(offsets[page], offsets[page + 1]):
            total = 0.0
            for place in range(length[page]):
                total += worth[layout[visit], place, outcomes[start[visit] + place]]
            by_impression[impression[visit]] = total
    return by_impression, by_position
