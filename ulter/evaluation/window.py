"""A window of the log, ready to weigh two orders of the same lists against each other."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array, offsets_of
from ulter.bias.bias import Bias
from ulter.bias.feedback import signals
from ulter.bias.label import Label
from ulter.evaluation.intervals import Clusters, Lift
from ulter.logs.log import ClickLog
from ulter.ranks import value_of_rank
from ulter.sources.schema import Intervention

COVERAGE_NEEDED = 0.8  # of the traffic, for a rank below the cutoff to count as judged


class Weighed(NamedTuple):
    champion: float
    challenger: float
    lift: Lift
    relevance: float  # the corrected relevance in one impression, whatever its order


class Window:
    """Takes a log `by_logged_order`. Arrays have one entry for each of its `items`, unless they say otherwise."""

    def __init__(self, log: ClickLog, label: Label, depth: int | None = None) -> None:
        self.log, self.label, self.items = log, label, log.items
        self.list_of = np.repeat(np.arange(len(self.items.lists), dtype=np.int32), np.diff(self.items.offsets))
        self.impression_list = np.searchsorted(self.items.lists, log["list"])
        self.traffic = np.bincount(self.impression_list)
        self.judged = np.ones(len(self.list_of), bool)
        self.depth = int(np.quantile(log["length"], 0.99, method="higher"))
        if log.explores:
            self._reach_below_the_cutoff(depth)
        self.offsets = offsets_of(np.add.reduceat(self.judged, self.items.offsets[:-1], dtype=np.int64))
        self.longest = int(max(np.diff(self.offsets).max(), log["length"].max()))
        self.clusters = Clusters(log["topic"], log.people[log.chosen] if "user_id" in log else None)
        self._sums: dict[int, tuple[Bias, list[Array]]] = {}
        self._effective: dict[int, float] = {}

    def _reach_below_the_cutoff(self, depth: int | None) -> None:
        """Judge as far down as nearly every list has shown its results; one lucky draw is not enough."""
        log = self.log
        cutoff = int(log.columns["length"][log.columns["intervention"] == Intervention.EXPLORE].max())
        explored_rank = np.zeros(len(self.list_of), np.int32)  # 0 for a result above the cutoff
        for rows in log.select(log["intervention"] == Intervention.EXPLORE).blocks():
            rows = rows.where(rows.logged_rank > rows.position)
            explored_rank[self.items.slot[rows.item]] = cutoff + rows.logged_rank - rows.position
        if depth is None:
            # A full list with no candidate_count may have had as many results as any other.
            counts = log["candidate_count"]
            available = np.zeros(len(self.traffic), counts.dtype)
            np.maximum.at(available, self.impression_list, counts)
            full = np.diff(self.items.offsets) >= cutoff
            available[(available == 0) & full] = counts.max()
            depth, shown = cutoff, np.bincount(explored_rank, self.traffic[self.list_of])
            while depth + 1 < len(shown) and shown[depth + 1] > COVERAGE_NEEDED * self.traffic[available > depth].sum():
                depth += 1
        self.depth, self.judged = depth, explored_rank <= depth

    def placed(self, scores: Array | None, by_rank: Array) -> Array:
        """What each item gets from its rank under `scores`, or in the logged order given None."""
        scores = self._logged_order if scores is None else scores
        values = np.zeros(len(scores))
        values[self.judged] = value_of_rank(scores[self.judged], self.offsets, by_rank)
        return values

    @cached_property
    def _logged_order(self) -> Array:
        scores = np.zeros(len(self.list_of))
        for rows in self.log.blocks():
            scores[self.items.slot[rows.item]] = -np.where(rows.logged_rank > 0, rows.logged_rank, rows.position)
        return scores

    def _exposures(self, bias: Bias) -> list[Array]:
        """For each part of the label, each item's sums of alpha and of (label - beta)."""
        if id(bias) not in self._sums:
            weight, layout = self.log.recency(None), bias.layout_of(self.log)
            parts = signals(self.log, bias, self.label)
            self._sums[id(bias)] = bias, [self.log.sum_by_item(_tables(*part[1:]), layout, weight) for part in parts]
        return self._sums[id(bias)][1]

    def effective_clicks(self, bias: Bias) -> float:
        """Kish's effective sample size of the inverse weights on the labels."""
        if id(bias) not in self._effective:
            self._effective[id(bias)] = self._count_effective(bias)
        return self._effective[id(bias)]

    def _count_effective(self, bias: Bias) -> float:
        signal, sums = signals(self.log, bias, self.label)[0], self._exposures(bias)[0]
        labels = self.log.sum_by_item(
            _tables(signal.column, signal.alpha, 0 * signal.beta), bias.layout_of(self.log), self.log.recency(None)
        )[:, 1]
        weight = self.judged * self.traffic[self.list_of] / sums[:, 0]
        return float((weight @ labels) ** 2 / (weight**2 @ labels + 1e-300))

    def weigh(self, champion: Array, challenger: Array, bias: Bias) -> Weighed:
        """The mean over impressions of sum(value of rank x corrected relevance), for both orders."""
        log, layout, size = self.log, bias.layout_of(self.log), self.log.impressions
        traffic, change = self.traffic[self.list_of], challenger - champion
        relevance, by_impression = np.zeros(len(change)), np.zeros(size)
        under_draws: Array = np.zeros(1)
        stretches = None
        parts = zip(
            signals(log, bias, self.label),
            signals(log, bias, self.label, draws=True),
            self._exposures(bias),
            strict=True,
        )
        for signal, drawn, sums in parts:
            exposure, net = sums.T
            estimate = net / exposure
            relevance += signal.share * estimate
            pull = signal.share * traffic * change / exposure
            residuals, by_position = log.spread_items(
                np.column_stack([-pull * estimate, pull]), _tables(*signal[1:]), layout
            )
            by_impression += residuals
            # What each position's rows add to the lift, had another draw of the curve been the truth.
            gained = -by_position[..., 0] * signal.alpha + by_position[..., 1] * (signal.beta - drawn.beta)
            ratio = signal.alpha / drawn.alpha
            if stretches is None:
                stretches = np.exp(np.log(ratio[..., log.positions[:10]]).mean(axis=(1, 2)))
            moved = (gained * ratio).sum(axis=(1, 2)) / stretches + (by_position[..., 0] * signal.alpha).sum()
            under_draws = under_draws + moved / size
        assert stretches is not None
        by_impression += np.bincount(self.list_of, change * relevance)[self.impression_list]
        total = traffic * relevance / size
        lift = Lift(
            float(change @ total),
            self.clusters.standard_error(by_impression),
            self.clusters.freedom,
            under_draws,
            stretches,
        )
        return Weighed(float(champion @ total), float(challenger @ total), lift, float(total @ self.judged))


def _tables(column: int, alpha: Array, beta: Array) -> Array:
    tables = np.zeros((*alpha.shape, 2, 3))
    tables[..., 0, 0], tables[..., 1, 0], tables[..., 1, column] = alpha, -beta, 1
    return tables
