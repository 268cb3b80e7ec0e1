"""Rows shown and clicks, summed by stratum and position: all that a calibration needs.

A stratum is a set of rows whose relevance does not depend on where they were shown.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, combine, first_of
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import Intervention

EXACT_POSITIONS = 60
CLUSTERS = 512
FEWEST_USERS = 50
ONE_SLOT_SHARE = 0.9  # fewer lists of one are just short lists, whose results may be better than most


class Cells(NamedTuple):
    stratum: Array
    position: Array
    cluster: Array  # cells of different clusters are independent
    layout: Array
    shown: Array
    clicks: Array

    def where(self, keep: Array) -> "Cells":
        return Cells(*(column[keep] for column in self))


def knot(position: Array) -> Array:
    """Positions as they are, and in steps of a tenth far down, where clicks are few."""
    if position.max(initial=0) <= EXACT_POSITIONS:
        return position.astype(np.int16)
    steps = np.round(np.log(np.maximum(position, 1) / EXACT_POSITIONS) / np.log(1.1))
    return np.where(position <= EXACT_POSITIONS, position, np.round(EXACT_POSITIONS * 1.1**steps)).astype(np.int16)


def tally(parts: Iterable[Cells]) -> Cells:
    """Add up equal cells, holding few enough at a time that memory follows the distinct ones."""
    held: list[Cells] = []
    for part in parts:
        held.append(part)
        if sum(len(cells.shown) for cells in held[1:]) > max(2_000_000, len(held[0].shown)):
            held = [_merged(held)]
    return _merged(held)


def _merged(parts: list[Cells]) -> Cells:
    cells = Cells(*map(np.concatenate, zip(*parts, strict=True)))
    code, keys = pd.factorize(combine(cells.stratum, cells.position + (cells.cluster.astype(np.int64) << 16)))
    sums = {name: np.bincount(code, getattr(cells, name)) for name in ("shown", "clicks")}
    return cells.where(first_of(code, len(keys)))._replace(**sums)


def logs_one_slot(log: ClickLog) -> bool:
    """Whether the log records one slot of each shuffled page, and not its whole list."""
    lengths = log.columns["length"][log.columns["intervention"] == Intervention.SHUFFLE]
    return bool(len(lengths)) and bool((lengths == 1).mean() > ONE_SLOT_SHARE)


def randomised_rows(log: ClickLog, layout: Array) -> Iterator[tuple[Rows, Array]]:
    """The rows whose position was left to chance, and a stratum for each.

    Swapped rows share a stratum by original position; shuffled ones by the positions shuffled.
    """
    columns, single = log.columns, logs_one_slot(log)
    for rows in log.select(log.randomised).blocks():
        kind, depth = (columns["intervention"][rows.impression], columns["shuffle_depth"][rows.impression])
        swapped = kind == Intervention.SWAP
        keep = swapped | (depth == 0) | (rows.position <= depth)
        rows, swapped = rows.where(keep), swapped[keep]
        owner = pd.factorize(rows.impression)[0]
        slots = np.zeros(owner.max(initial=0) + 1, np.uint64)
        np.add.at(slots, owner, combine(rows.position))
        if single:  # then whole impressions are compared, among those shuffled to one depth
            slots[owner[~swapped]] = combine(depth[keep], columns["candidate_count"][rows.impression])[~swapped]
        ranker = columns["segment:ranker"][rows.impression] if "segment:ranker" in columns else 0
        yield (rows, combine(slots[owner], rows.logged_rank * swapped, ranker, layout[rows.impression]))


def randomised_cells(log: ClickLog, layout: Array) -> Cells:
    people = log.people
    people = people if len(pd.unique(people[log.chosen[log.randomised]])) >= FEWEST_USERS else log.columns["key"]

    whole_lists = not logs_one_slot(log)

    def parts() -> Iterator[Cells]:
        for rows, stratum in randomised_rows(log, layout):
            owner = pd.factorize(rows.impression)[0]
            shuffled = log.columns["intervention"][rows.impression] == Intervention.SHUFFLE
            # Each shuffled impression is a stratum; those with as many clicks add up to the same fit.
            stratum = combine(stratum, np.bincount(owner, rows.click)[owner] * (shuffled & whole_lists))
            cluster = (combine(people[rows.impression]) % np.uint64(CLUSTERS)).astype(np.int32)
            yield Cells(
                stratum,
                knot(rows.position),
                cluster,
                layout[rows.impression],
                np.ones(len(stratum), np.int8),
                rows.click,
            )

    return tally(parts())


def result_cells(log: ClickLog, layout: Array, *, across_rankers: bool) -> Cells:
    """A stratum for each query and result; `across_rankers` keeps those that two showed, and clusters by ranker."""
    ranker = log.segment("ranker" if across_rankers else None)[0]

    kind = combine(ranker[log.chosen], layout[log.chosen])

    def parts() -> Iterator[Cells]:
        for impression, item, position, shown, clicks in log.cells_within(kind):
            result = log.candidates.result_keys(log.item_candidate[item])
            stratum = combine(result, layout[impression])
            yield Cells(stratum, knot(position), ranker[impression], layout[impression], shown, clicks)

    cells = tally(parts())
    if across_rankers:
        stratum = pd.factorize(cells.stratum)[0]
        other_ranker = cells.cluster != cells.cluster[first_of(stratum, stratum.max() + 1)][stratum]
        cells = cells.where(np.bincount(stratum, other_ranker)[stratum] > 0)
    return cells


def clustered_by_stratum(cells: Cells) -> Cells:
    return cells._replace(cluster=(cells.stratum % np.uint64(CLUSTERS)).astype(np.int32))


def informative(cells: Cells) -> Cells:
    """Only a stratum with a click and with two positions says anything about the curve."""
    stratum, distinct = pd.factorize(cells.stratum)
    moved = cells.position != cells.position[first_of(stratum, len(distinct))][stratum]
    return cells.where(((np.bincount(stratum, cells.clicks) > 0) & (np.bincount(stratum, moved) > 0))[stratum])
