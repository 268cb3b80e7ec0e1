"""Rows shown and clicks, summed by stratum and position: all that a calibration needs.

A stratum is a set of rows whose relevance does not depend on where they were shown.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, combine, first_of, offsets_of
from ulter.bias.bias import Bias
from ulter.bias.evidence import evidence_weights, people
from ulter.bias.layouts import Layouts
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import MAX_POSITION, Intervention

EXACT_POSITIONS = 60  # deeper ones have too few clicks for a value each
KNOT_GROWTH = 1.1  # from one pooled position to the next
CLUSTERS = 512  # enough to measure a variance to about 6%
FEWEST_USERS = 50  # fewer make too few clusters, and then each impression counts as a person
# Fewer lists of one are just short lists, whose results may be better than most.
ONE_SLOT_SHARE = 0.9
FEWEST_REPEATS = 5  # showings, for a result to be its own stratum
MOST_UNMERGED = 2_000_000  # cells, which take about 60 MB


class Cells(NamedTuple):
    """Each array has one entry for each cell. `shown` and `clicks` count by `evidence_weights`."""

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
    depth = np.maximum(position, 1) / EXACT_POSITIONS
    steps = np.round(np.log(depth) / np.log(KNOT_GROWTH))
    pooled = np.round(EXACT_POSITIONS * KNOT_GROWTH**steps)
    return np.where(position <= EXACT_POSITIONS, position, pooled).astype(np.int16)


def _added_up(parts: Iterable[Cells]) -> Cells:
    """Add up equal cells, holding few enough at a time that memory follows the distinct ones."""
    held: list[Cells] = []
    for part in parts:
        held.append(_merged(part))
        unmerged = sum(len(cells.shown) for cells in held[1:])
        if unmerged > max(MOST_UNMERGED, len(held[0].shown)):
            held = [_merged(*held)]
    return _merged(*held) if len(held) > 1 else held[0]


def _merged(*parts: Cells) -> Cells:
    """One cell for each stratum, position and cluster."""
    cells = parts[0]
    if len(parts) > 1:
        columns = zip(*parts, strict=True)
        cells = Cells._make(np.concatenate(column) for column in columns)
    cluster_and_position = cells.position + (cells.cluster.astype(np.int64) << 16)
    code, keys = pd.factorize(combine(cells.stratum, cluster_and_position))
    merged = cells.where(first_of(code, len(keys)))
    shown = np.bincount(code, cells.shown)
    clicks = np.bincount(code, cells.clicks)
    return merged._replace(shown=shown, clicks=clicks)


def _logs_one_slot(log: ClickLog) -> bool:
    """Whether the log records one slot of each shuffled page, and not its whole list."""
    if not (log["intervention"] == Intervention.SHUFFLE).any():
        return False
    whole = log.whole
    lengths = whole["length"][whole["intervention"] == Intervention.SHUFFLE]
    return bool((lengths == 1).mean() > ONE_SLOT_SHARE)


def stratified_rows(randomised: ClickLog, layouts: Layouts) -> Iterator[tuple[Rows, Array]]:
    """Of swapped and shuffled impressions, the rows whose position was left to chance, and a stratum for each.

    Rows share a stratum if they have the same ranker, layout and set of positions, and, in a swap, the same
    original position.
    """
    swapped = randomised["intervention"] == Intervention.SWAP
    depth = randomised["shuffle_depth"]
    # Whether a later page was loaded depends on the clicks, so rows that never move must not define a stratum.
    deepest = np.where(swapped | (depth == 0), randomised.deepest_moved, depth)
    ranker = randomised.segment("ranker" if "ranker" in randomised.labels else None)[0]
    setting = combine(ranker, layouts.of(randomised))
    length = randomised["length"]
    position_hash = combine(np.arange(MAX_POSITION + 2))
    one_slot = _logs_one_slot(randomised)
    candidate_count = randomised["candidate_count"]
    for rows in randomised.row_blocks():
        mine = slice(rows.impression[0], rows.impression[-1] + 1)
        by_chance = rows.position <= deepest[rows.impression]
        # A hash of each impression's set of randomised positions.
        starts = offsets_of(length[mine])[:-1]
        slots = np.add.reduceat(position_hash.take(rows.position) * by_chance, starts)
        if one_slot:  # then whole impressions are compared, among those shuffled to one depth
            by_depth = combine(depth[mine], candidate_count[mine])
            slots = np.where(swapped[mine], slots, by_depth)
        if randomised.cut_short:  # nor must how far a page was loaded
            slots = combine(depth[mine], candidate_count[mine])
        stratum = np.repeat(combine(slots, setting[mine]), length[mine])
        stratum += position_hash.take(rows.logged_rank * swapped[rows.impression])
        if by_chance.all():
            yield rows, stratum
        else:
            yield rows.where(by_chance), stratum[by_chance]


def randomised_cells(log: ClickLog, layouts: Layouts, habits: Bias) -> Cells:
    """From the swapped and shuffled impressions, clustered by person. Rows count by their attention under `habits`.

    Where what is seen depends on what was above, a result that is seen far down is no longer an average one. So
    each that was randomised several times is then a stratum of its own.
    """
    log = log.select(log.randomised)
    person = people(log)
    person = person if len(pd.unique(person)) >= FEWEST_USERS else log["key"]
    cluster = (combine(person) % np.uint64(CLUSTERS)).astype(np.int32)
    layout = layouts.of(log)
    weight = evidence_weights(log)
    depends = habits.varies_in(log) or log.cut_short
    whole_pages = not depends and not _logs_one_slot(log)
    is_own_stratum = (log["intervention"] == Intervention.SHUFFLE) & whole_pages
    repeated = _repeated_results(log) if depends else None

    def cells_of(rows: Rows, stratum: Array) -> Cells:
        owner = rows.impression
        if is_own_stratum.any():
            # Each shuffled impression is a stratum; those with as many clicks add up to the same fit.
            impression_clicks = np.bincount(owner, rows.click)[owner]
            stratum = combine(stratum, impression_clicks * is_own_stratum[owner])
        cells = Cells(
            stratum,
            knot(rows.position),
            cluster[owner],
            layout[owner],
            weight[owner],
            weight[owner] * rows.click,
        )
        if repeated is None:
            return cells
        result = log.candidates.result_keys(rows.candidate)
        attention = habits.attention(rows)
        own_stratum = combine(result, layout[owner])
        stratum = np.where(np.isin(result, repeated), own_stratum, stratum)
        return cells._replace(stratum=stratum, shown=cells.shown * attention).where(attention > 0)

    return _added_up(cells_of(*block) for block in stratified_rows(log, layouts))


def _repeated_results(log: ClickLog) -> Array:
    """The keys of the results that were shown often enough to be a stratum each."""
    one_layout = np.zeros(log.impressions, np.int32)
    tally = log.tally(one_layout, np.ones(log.impressions))
    result, keys = pd.factorize(log.candidates.result_keys(log.items.candidate))
    return keys[np.bincount(result, tally.by_item(tally.shown)) >= FEWEST_REPEATS]


def result_cells(log: ClickLog, layouts: Layouts, habits: Bias, *, across_rankers: bool) -> Cells:
    """A stratum for each query and result; `across_rankers` keeps those that two showed, and clusters by ranker."""
    ranker = log.segment("ranker" if across_rankers else None)[0]
    size = len(layouts.names)
    attention = habits.attention(log.rows()) if habits.varies_in(log) else None
    tally = log.tally(ranker * size + layouts.of(log), evidence_weights(log), attention)
    ranker, layout = np.divmod(tally.layout, size)
    stratum = combine(log.candidates.result_keys(log.items.candidate)[tally.item], layout)
    cells = Cells(
        stratum, knot(tally.position), ranker, layout, tally.shown * tally.attention, tally.click
    )
    cells = _merged(cells.where(tally.attention > 0))
    if not across_rankers:
        return cells
    stratum_code = pd.factorize(cells.stratum)[0]
    return cells.where(_varies(cells.cluster, stratum_code))


def clustered_by_stratum(cells: Cells) -> Cells:
    """The same cells, where only those of different strata count as independent."""
    cluster = cells.stratum % np.uint64(CLUSTERS)
    return cells._replace(cluster=cluster.astype(np.int32))


def informative(cells: Cells) -> Cells:
    """Only a stratum with a click and with two positions says anything about the curve."""
    stratum = pd.factorize(cells.stratum)[0]
    has_click = np.bincount(stratum, cells.clicks) > 0
    return cells.where(has_click[stratum] & _varies(cells.position, stratum))


def _varies(values: Array, group: Array) -> Array:
    """For each member, whether its group holds two different values."""
    first = first_of(group, group.max(initial=-1) + 1)
    differs = values != values[first][group]
    return np.bincount(group, differs)[group] > 0
