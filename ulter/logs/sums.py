"""Compiled sums over impressions.

Impressions that show one page differ only in their outcomes, so a page's rows are visited once, and an
impression's only where they have a click or a conversion.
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
    """Some impressions: the page of each, and where its outcomes start, one for each row of that page."""

    page: Array
    start: Array
    length: Array
    outcomes: Array


@njit(cache=True, nogil=True)
def count_clicks(visits: Visits) -> Array:
    _, start, length, outcomes = visits
    clicks = np.zeros(len(start), np.int16)
    for visit in range(len(start)):
        count = 0
        for index in range(start[visit], start[visit] + length[visit]):
            count += outcomes[index] & CLICKED
        clicks[visit] = count
    return clicks


@njit(cache=True, nogil=True)
def add_clicks(visits: Visits, target: Array, clicks: Array) -> None:
    """Add each impression's clicks, row by row, from its `target` on."""
    _, start, length, outcomes = visits
    for visit in range(len(start)):
        for row in range(length[visit]):
            clicks[target[visit] + row] += outcomes[start[visit] + row] & CLICKED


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
    """Adds to `sums`; see `ClickLog.sum_by_item`."""
    (rows, first, size), (page, start, length, outcomes) = pages, visits
    for visit in range(len(page)):
        for place in range(length[visit]):
            outcome = outcomes[start[visit] + place]
            if outcome:
                row = rows[first[page[visit]] + place]
                here, item = tables[layout[visit], row["position"]], slot[row["item"]]
                for table in range(len(here)):
                    sums[item, table] += weight[visit] * _earned(here, table, outcome)
    for code in np.flatnonzero(np.bincount(layout)):
        traffic = np.zeros(len(first))
        for visit in range(len(page)):
            if layout[visit] == code:
                traffic[page[visit]] += weight[visit]
        for shown in np.flatnonzero(traffic):
            for row in rows[first[shown] : first[shown] + size[shown]]:
                here, item = tables[code, row["position"]], slot[row["item"]]
                for table in range(len(here)):
                    sums[item, table] += traffic[shown] * here[table, 0]


@njit(cache=True, nogil=True)
def spread_items(
    pages: Pages, visits: Visits, slot: Array, layout: Array, tables: Array, values: Array
) -> tuple[Array, Array]:
    """See `ClickLog.spread_items`."""
    (rows, first, size), (page, start, length, outcomes) = pages, visits
    by_impression, by_position = np.zeros(len(page)), np.zeros(tables.shape[:3])
    for code in np.flatnonzero(np.bincount(layout)):
        mine, traffic, unclicked = np.flatnonzero(layout == code), np.zeros(len(first)), np.zeros(len(first))
        for visit in mine:
            traffic[page[visit]] += 1
        for shown in np.flatnonzero(traffic):
            for row in rows[first[shown] : first[shown] + size[shown]]:
                here, item = tables[code, row["position"]], slot[row["item"]]
                for table in range(len(here)):
                    unclicked[shown] += values[item, table] * here[table, 0]
                    by_position[code, row["position"], table] += traffic[shown] * values[item, table]
        for visit in mine:
            by_impression[visit] = unclicked[page[visit]]
    for visit in range(len(page)):
        for place in range(length[visit]):
            outcome = outcomes[start[visit] + place]
            if outcome:
                row = rows[first[page[visit]] + place]
                here, item = tables[layout[visit], row["position"]], slot[row["item"]]
                for table in range(len(here)):
                    by_impression[visit] += values[item, table] * _earned(here, table, outcome)
    return by_impression, by_position


@njit(cache=True, nogil=True)
def _earned(here: Array, table: int, outcome: int) -> float:
    return here[table, 1] * (outcome & CLICKED > 0) + here[table, 2] * (outcome & CONVERTED > 0)
