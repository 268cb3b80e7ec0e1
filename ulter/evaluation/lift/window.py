"""A window of the log, ready to weigh two orders of the same lists against each other.

For an item with a list's traffic t, and sums over its showings of the label, of alpha and of beta:

    relevance = (label - beta) / alpha
    an order's worth = sum over items of t x relevance x (what its rank is worth) / sum of the impressions' weights

This is the affine estimator of Vardasbi, Oosterhuis and de Rijke (CIKM 2020), with the propensity of the logging
policy as a whole (Oosterhuis and de Rijke, SIGIR 2020).
"""

from copy import copy
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulter.arrays import TINY, Array, offsets_of
from ulter.bias.bias import Bias
from ulter.bias.evidence import people
from ulter.bias.feedback import Response, responses
from ulter.bias.label import Label
from ulter.evaluation.lift.intervals import Clusters, Lift
from ulter.logs.log import ClickLog
from ulter.ranks import tied_ranks, value_at
from ulter.sources.schema import Intervention

COVERAGE_NEEDED = 0.8  # of the traffic, for a rank below the cutoff to count as judged
UNIT_POSITIONS = 10  # the top ones, whose alpha sets the unit of relevance


class Weighed(NamedTuple):
    """Two orders' worth for one impression, and the difference with its doubts."""

    champion: float
    challenger: float
    lift: Lift
    relevance: float  # the corrected relevance in one impression, whatever its order


class Corrected(NamedTuple):
    """One outcome of the label, under one curve."""

    response: Response
    drawn: Response  # its tables have a first axis, of equally likely curves
    exposure: Array  # (items,): the sum of alpha
    relevance: Array  # (items,)
    expected: Array  # (cells,): the outcome's chance, attention x (alpha x relevance + beta)


class Window:
    """Takes a log `by_logged_order`. Arrays have one entry for each of its `items`, unless they say otherwise.

    The log is tallied once, under `bias`. Any curve that is weighed must have its layouts and its attention.
    """

    def __init__(self, log: ClickLog, label: Label, bias: Bias, depth: int | None = None) -> None:
        self.log = log
        self.label = label
        self.items = log.items
        self.weight = log.weights.astype(float)  # (impressions,)
        self.tally = bias.tally(log, self.weight)
        list_sizes = np.diff(self.items.offsets)
        self.list_of = np.repeat(np.arange(len(list_sizes)), list_sizes)
        self.impression_list = log.lists.astype(np.intp)  # (impressions,)
        self.list_traffic = np.bincount(self.impression_list, self.weight)  # (lists,)
        self.traffic = self.list_traffic[self.list_of]
        self.judged = np.ones(len(self.list_of), bool)
        self.depth = log.usual_depth
        if log.explores:
            self._reach_below_the_cutoff(depth)
        judged_sizes = np.add.reduceat(self.judged, self.items.offsets[:-1], dtype=np.int64)
        self.offsets = offsets_of(judged_sizes)
        self.longest = int(max(judged_sizes.max(), log["length"].max()))
        users = people(log) if "user_id" in log else None
        self.clusters = Clusters(log["topic"], users, self.weight)
        self._by_curve: dict[Bias, list[Corrected]] = {}

    def _reach_below_the_cutoff(self, depth: int | None) -> None:
        """Judge as far down as nearly every list has shown its results; one lucky draw is not enough."""
        whole = self.log.whole
        tally = self.tally
        cutoff = int(whole["length"][whole["intervention"] == Intervention.EXPLORE].max())
        explores = self.log["intervention"] == Intervention.EXPLORE
        in_explore = tally.reweighted(explores.astype(float)).shown > 0
        from_below = in_explore & (tally.logged_rank > tally.position)
        explored_rank = np.zeros(len(self.list_of), np.int32)  # 0 for a result above the cutoff
        explored_rank[tally.item[from_below]] = (
            cutoff + (tally.logged_rank - tally.position)[from_below]
        )
        self.depth = self._covered_depth(explored_rank, cutoff) if depth is None else depth
        self.judged = explored_rank <= self.depth

    def _covered_depth(self, explored_rank: Array, cutoff: int) -> int:
        """The deepest rank down to which the explore slot has shown results for nearly all the traffic."""
        counts = self.log["candidate_count"]
        available = np.zeros(len(self.list_traffic), counts.dtype)
        np.maximum.at(available, self.impression_list, counts)
        # A full list with no candidate_count may have had as many results as any other.
        is_full = np.diff(self.items.offsets) >= cutoff
        available[(available == 0) & is_full] = counts.max()
        depth = cutoff
        shown = np.bincount(explored_rank, self.traffic)
        while (
            depth + 1 < len(shown)
            and shown[depth + 1] > COVERAGE_NEEDED * self.list_traffic[available > depth].sum()
        ):
            depth += 1
        return depth

    @cached_property
    def slots(self) -> Array:
        """The position on the page of each rank, from the top. A pinned result leaves a gap."""
        known = self.log.positions[: self.longest]
        beyond = known[-1] + np.arange(1, self.longest - len(known) + 1)
        return np.concatenate([known, beyond])

    def ranks(self, scores: Array) -> Array:
        """The `tied_ranks` of the judged items."""
        return tied_ranks(scores[self.judged], self.offsets)

    def placed_at(self, ranks: Array, by_rank: Array) -> Array:
        """What each item gets from its place in `ranks`."""
        values = np.zeros(len(self.judged))
        values[self.judged] = value_at(ranks, by_rank)
        return values

    def placed(self, scores: Array, by_rank: Array) -> Array:
        """What each item gets from its rank under `scores`."""
        return self.placed_at(self.ranks(scores), by_rank)

    @cached_property
    def logged_order(self) -> Array:
        """Scores that put each list in the order of the ranker that was logged."""
        scores = np.zeros(len(self.list_of))
        tally = self.tally
        rank = np.where(tally.logged_rank > 0, tally.logged_rank, tally.position)
        scores[tally.item] = -rank
        return scores

    def _corrected(self, bias: Bias) -> list[Corrected]:
        if bias not in self._by_curve:
            fitted = responses(self.log, bias, self.label)
            drawn = responses(self.log, bias, self.label, draws=True)
            self._by_curve[bias] = list(map(self._correct, fitted, drawn))
        return self._by_curve[bias]

    def _correct(self, response: Response, drawn: Response) -> Corrected:
        """Each item's relevance for one outcome, by the formula at the top of this file."""
        tally = self.tally
        alpha = tally.at(response.alpha)
        beta = tally.at(response.beta)
        exposure = tally.by_item(tally.shown * alpha)
        if self.log.has_unseen:
            exposure *= self._chance_of_a_view
        exposure[exposure == 0] = np.inf  # a result that nobody can have seen counts for nothing
        relevance = tally.by_item(getattr(tally, response.outcome) - tally.shown * beta) / exposure
        own = relevance * self._chance_of_a_view if self.log.has_unseen else relevance
        return Corrected(response, drawn, exposure, relevance, alpha * own.take(tally.item) + beta)

    @cached_property
    def _chance_of_a_view(self) -> Array:
        """That an item came onto the screen at least once. Those that did stand in for those that did not."""
        tally = self.tally.reweighted(np.ones(self.log.impressions))
        unseen = np.bincount(tally.position, np.where(tally.attention == 0, tally.shown, 0))
        shown = np.bincount(tally.position, tally.shown)
        log_chance_unseen = np.log(unseen / np.maximum(shown, 1) + TINY)
        never = tally.by_item(tally.shown * log_chance_unseen[tally.position])
        return -np.expm1(never)

    def counting(self, label: Label) -> "Window":
        """The same window, for another outcome."""
        other = copy(self)
        other.label = label
        other._by_curve = {}
        return other

    def part(self, members: Array, bias: Bias) -> "Window":
        """Some of its impressions, judged to the same depth."""
        return Window(self.log.select(members), self.label, bias, self.depth)

    def worth(self, gains: Array, bias: Bias) -> float:
        """An order's worth over all the impressions, given what each item's rank is worth in it."""
        return float((self.traffic * gains) @ self.relevance(bias))

    def relevance(self, bias: Bias) -> Array:
        return np.sum(
            [part.response.worth * part.relevance for part in self._corrected(bias)], axis=0
        )

    def noise(self, bias: Bias) -> Array:
        """The variance of each item's relevance. It is at least an average result's: no hits are no proof of none."""
        sizes = self.tally.values_of_conversions()
        variance = np.zeros(len(self.list_of))
        for part in self._corrected(bias):
            outcome = part.response.outcome
            seen = np.isfinite(part.exposure)
            rate = getattr(self.tally, outcome).sum() / part.exposure[seen].sum()
            size = sizes @ sizes / max(sizes.sum(), TINY) if outcome == "value" else 1.0
            relevance = np.maximum(rate, part.relevance)
            variance += (
                part.response.worth**2 * relevance * size * self.weight.mean() / part.exposure
            )
        return variance

    def effective_clicks(self, bias: Bias) -> float:
        """Kish's effective sample size, sum(u)^2 / sum(u^2), where a hit counts u = weight x traffic / exposure."""
        part = self._corrected(bias)[0]
        tally = self.tally
        inverse = (self.judged * self.traffic / part.exposure).take(tally.item)
        squared = tally.reweighted(self.weight**2) if self.log.is_sampled else tally
        hits = "conversion" if self.label.value else part.response.outcome
        total = (inverse * getattr(tally, hits)).sum()
        squares = (inverse**2 * getattr(squared, hits)).sum()
        return float(total**2 / (squares + TINY))

    def weigh(self, champion: Array, challenger: Array, bias: Bias) -> Weighed:
        """Both orders' worth, given what each item's rank is worth in each, and the lift with its doubts."""
        parts = self._corrected(bias)
        change = challenger - champion
        size = self.list_traffic.sum()
        relevance = self.relevance(bias)
        # An impression's part in the lift is its list's lift, plus what its own clicks moved that by.
        by_impression = np.bincount(self.list_of, change * relevance).take(self.impression_list)
        stretches = self._stretches(parts[0])
        shifts = np.zeros(len(stretches))
        for part in parts:
            item_pull = part.response.worth * self.traffic * change / part.exposure
            pull = item_pull.take(self.tally.item)
            by_impression += self._surprise(part, pull)
            shifts += self._shifts(part, pull, stretches) / size
        share = self.traffic * relevance / size
        error = self.clusters.standard_error(by_impression)
        freedom = self.clusters.freedom
        skew = 0.0
        if self.label.value:
            freedom, skew = self.clusters.tails(by_impression)
        value = float((change * share).sum())
        return Weighed(
            champion=float((champion * share).sum()),
            challenger=float((challenger * share).sum()),
            lift=Lift(value, error, freedom, shifts, stretches, skew),
            relevance=float((self.judged * share).sum()),
        )

    def _surprise(self, part: Corrected, pull: Array) -> Array:
        """(impressions,): the sum over its rows of pull x (outcome - expected), by the delta method.

        `pull` (cells,) is how much one more hit in a cell adds to the summed lift.
        """
        observed = self.tally.by_impression(pull, part.response.outcome)
        expected = self.tally.by_impression(pull * part.expected)
        return observed - expected

    def _stretches(self, part: Corrected) -> Array:
        """(draws,): how much larger every relevance would be, had that curve been the truth."""
        top = self.log.positions[:UNIT_POSITIONS]
        ratio = (part.response.alpha / part.drawn.alpha)[..., top]
        return np.exp(np.log(ratio).mean(axis=(1, 2)))

    def _shifts(self, part: Corrected, pull: Array, stretches: Array) -> Array:
        """(draws,): the change in the summed lift, had that curve been the truth, apart from its stretch.

        A row that earned alpha x relevance would have meant (alpha x relevance + beta - drawn beta) / drawn alpha.
        """
        tally = self.tally
        alpha = part.response.alpha
        pulled = pull * tally.shown
        relevance = part.relevance.take(tally.item)
        earned = alpha * tally.by_position(pulled * relevance, alpha.shape)
        beta_change = part.response.beta - part.drawn.beta
        from_trust = tally.by_position(pulled, alpha.shape) * beta_change
        redrawn = (earned + from_trust) * alpha / part.drawn.alpha
        return redrawn.sum(axis=(1, 2)) / stretches - earned.sum()
