"""The numbers behind a verdict: one challenger against one rival, on one window. Nothing here decides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, offsets_of
from ulter.bias.bias import GUESS, Bias, Curves
from ulter.bias.calibration import JOINT, top_rates
from ulter.bias.estimators.guess import POSITION_SHARE
from ulter.bias.label import CLICKS, CONVERSIONS, VALUE, Label
from ulter.evaluation.lift.window import Weighed, Window
from ulter.evaluation.verdict import Estimate
from ulter.logs.log import ClickLog
from ulter.logs.screening import busy_users
from ulter.ranks import discounts, value_of_rank

TAIL = 0.025  # the chance that a first challenger passes by luck
FEWEST_IMPRESSIONS = 20  # fewer give no interval worth the name
MOST_SEGMENTS = 20  # of a column, the busiest; each one more makes a loss in the others harder to show
FREQUENT = 20  # earlier impressions of a query; from about there its own clicks outweigh the features
POOL_QUERIES = 2000  # give the unjudged share to about 1%
# Powers of the curve that the lift is tried under: about a measured curve's error, and a guessed one's.
BENDS = {"flatter": 0.8, "steeper": 1.25}
ASSUMED_BENDS = {"flatter": 0.5, "steeper": 1.5}
WHOLE_RANGE = {"flatter": 0.0, "steeper": 1 / POSITION_SHARE}  # position explains none of the fall in clicks, or all
LEAST_REST = 0.1  # of the window: with less, its busy user ids are simply how the site logs
LEAST_RELEVANCE = 1e-12  # a divisor in place of 0
WITHOUT_BUSY_USERS = "loss of the busiest user ids"
MOST_TRUSTING = "strongest trust bias that the log leaves open"


class Contest(NamedTuple):
    """`curves` holds what the lift must survive: other curves, and the loss of the busiest users."""

    headline: Estimate
    weighed: Weighed
    segments: list[Estimate]
    curves: list[Estimate]
    changes: list[Estimate]  # in clicks, conversions and value


@dataclass(frozen=True)
class Arena:
    """A window and how to judge on it. Scores have one entry for each of its items; None is the logged order."""

    judged: ClickLog
    label: Label
    bias: Bias | None
    k: int
    tail: float
    segment_columns: Sequence[str] | None
    protect: Sequence[str] = ()  # the outcomes that a gain in clicks may not clearly cost

    @cached_property
    def log(self) -> ClickLog:
        return self.judged.by_logged_order()

    @cached_property
    def curve(self) -> Bias:
        return self.bias or Bias.assume(eta=0)

    @cached_property
    def window(self) -> Window:
        return Window(self.log, self.label, self.curve)

    @cached_property
    def effective_clicks(self) -> float:
        return self.window.effective_clicks(self.curve)

    def lift_of(self, name: str, challenger: Array | None, rival: Array | None) -> Estimate:
        return _estimate(name, self._weigh(self.window, challenger, rival, self.curve), self.tail)

    def contest(self, challenger: Array | None, rival: Array | None) -> Contest:
        window, gains = self.window, self._gains(self.window, challenger, rival)
        main = window.weigh(*gains, self.curve)

        within = partial(self._within, challenger=challenger, rival=rival)
        segments = [
            _estimate(name, within(part), TAIL / len(self._segments), binding=True) for name, part in self._segments
        ]
        curves = [
            _estimate(name, window.weigh(*gains, curve), self.tail, binding=binding)
            for name, curve, binding in self._other_curves
        ]
        if self._without_busy_users:
            weighed = within(self._without_busy_users)
            curves.append(_estimate(WITHOUT_BUSY_USERS, weighed, self.tail, binding=True))
        return Contest(
            _estimate(f"DCG@{self.k}", main, self.tail), main, segments, curves, self._changes(challenger, rival)
        )

    def by_frequency(self, challenger: Array | None, rival: Array | None) -> list[Estimate]:
        return [_estimate(name, self._within(part, challenger, rival), TAIL) for name, part in self._frequencies]

    def other_metrics(self, challenger: Array | None, rival: Array | None, contest: Contest) -> list[Estimate]:
        """The same two orders by other measures, which inform and never decide."""
        window, bias, tail = self.window, self.curve, self.tail

        def weigh(by_rank: Array) -> Weighed:
            return window.weigh(window.placed(rival, by_rank), window.placed(challenger, by_rank), bias)

        mean_rank = weigh(np.arange(1.0, window.longest + 1))
        ips = contest.weighed
        if bias.trust == "measured":  # plain inverse weights know nothing of trust
            plain = replace(
                bias, alpha=bias.rate, beta=0 * bias.beta, draws=Curves(bias.rate[None], 0 * bias.beta[None])
            )
            ips = self._weigh(window, challenger, rival, plain)
        return [
            _estimate(f"DCG@{self.k}, IPS", ips, tail),
            _estimate(f"DCG@{self.k}, self-normalised IPS", ips, tail, max(ips.relevance, LEAST_RELEVANCE)),
            _estimate("Mean rank of relevant results", mean_rank, tail, max(mean_rank.relevance, LEAST_RELEVANCE)),
            _estimate(f"Expected {self.label.noun}", self._expected(window, challenger, rival), tail),
        ]

    def _expected(self, window: Window, challenger: Array | None, rival: Array | None) -> Weighed:
        """The label for one impression, where each rank is worth as much as people look at it."""
        slots, bias = self.log.positions[: int(self.log["length"].max())], self.curve
        alpha, beta = (table[0] * bias.reach(slots) for table in bias.at(slots))
        by_rank = np.pad(alpha, (0, window.longest - len(slots)))
        earned = window.weigh(window.placed(rival, by_rank), window.placed(challenger, by_rank), bias)
        trusted = window.label.click * float(np.average(np.cumsum(beta)[self.log["length"] - 1], weights=window.weight))
        return earned._replace(champion=earned.champion + trusted, challenger=earned.challenger + trusted)

    @cached_property
    def _outcomes(self) -> list[Window]:
        shown = [label for label in (CLICKS, CONVERSIONS, VALUE) if label.is_in(self.log)]
        return [self.window.counting(label) for label in shown if label.of(self.window.tally).any()]

    def _changes(self, challenger: Array | None, rival: Array | None) -> list[Estimate]:
        changes = []
        for window in self._outcomes:
            is_protected = bool(self.label.click and window.label.parts.keys() & self.protect)
            changes.append(
                _estimate(window.label.noun, self._expected(window, challenger, rival), TAIL, binding=is_protected)
            )
        return changes

    def _gains(self, window: Window, challenger: Array | None, rival: Array | None) -> tuple[Array, Array]:
        by_rank = discounts(window.longest, self.k)
        return window.placed(rival, by_rank), window.placed(challenger, by_rank)

    def _weigh(self, window: Window, challenger: Array | None, rival: Array | None, curve: Bias) -> Weighed:
        return window.weigh(*self._gains(window, challenger, rival), curve)

    def _within(self, part: Window, challenger: Array | None, rival: Array | None) -> Weighed:
        mine = self.log.items_of(part.log)
        ours, theirs = (None if scores is None else scores[mine] for scores in (challenger, rival))
        return self._weigh(part, ours, theirs, self.curve)

    def _part(self, members: Array) -> Window:
        return Window(self.window.log.select(members), self.window.label, self.curve, self.window.depth)

    @cached_property
    def _segments(self) -> list[tuple[str, Window]]:
        log, parts, columns = self.window.log, [], self.segment_columns
        for column in [name for name in ["device"] if name in log.labels] if columns is None else columns:
            codes, names = log.segment(column)
            sizes = np.bincount(codes)
            parts += [
                (f"{column} = {names[code] or '(missing)'}", self._part(codes == code))
                for code in np.argsort(-sizes, kind="stable")[:MOST_SEGMENTS]
                if FEWEST_IMPRESSIONS <= sizes[code] < log.impressions
            ]
        return parts

    @cached_property
    def _frequencies(self) -> list[tuple[str, Window]]:
        """By how often the query was asked in the rest of the log, if that was read with the window."""
        queries, others = self.log.queries, self.judged.rest()
        if not queries.any() or not others.impressions:
            return []
        asked = pd.Series(others.queries).value_counts(sort=False).reindex(queries, fill_value=0).to_numpy()
        groups = {"Frequent": asked >= FREQUENT, "Rare": (asked > 0) & (asked < FREQUENT), "New": asked == 0}
        return [
            (f"{name} queries ({mine.mean():.0%} of searches)", self.window if mine.all() else self._part(mine))
            for name, group in groups.items()
            if (mine := group & (queries > 0)).sum() >= FEWEST_IMPRESSIONS
        ]

    @cached_property
    def _without_busy_users(self) -> Window | None:
        log = self.window.log
        if not len(busy := busy_users(log)):
            return None
        rest = ~np.isin(log["user_id"], busy)
        return self._part(rest) if rest.sum() >= max(LEAST_REST * len(rest), FEWEST_IMPRESSIONS) else None

    @cached_property
    def _other_curves(self) -> list[tuple[str, Bias, bool]]:
        """Each curve that could be the true one, and whether promotion depends on it."""
        log, bias = self.window.log, self.bias
        if bias is None:
            return []
        bends = {"assumed": ASSUMED_BENDS, JOINT: ASSUMED_BENDS, GUESS: WHOLE_RANGE}.get(bias.method, BENDS)
        unsure = bias.trust == "unmeasured"
        curves = [(f"{name} curve (to the power {power:g})", bias.bent(power), unsure) for name, power in bends.items()]
        if bias.trust != "measured":
            curves.append((MOST_TRUSTING, bias.most_trusting(top_rates(log, bias)), True))
        return curves


def _estimate(name: str, weighed: Weighed, tail: float, unit: float = 1.0, *, binding: bool = False) -> Estimate:
    low, high = weighed.lift.interval(tail)
    return Estimate(name, weighed.champion / unit, weighed.challenger / unit, low / unit, high / unit, binding)


def unjudged_share(model: Any, window: Window, k: int) -> float | None:
    """The share of the model's top k, among all known results of a query, that the window never judged."""
    log = window.log
    judged = np.diff(window.offsets)[window.impression_list]
    everything_shown = log["candidate_count"].any() and (log["candidate_count"] <= judged).all()
    if everything_shown or (model is None and window.depth >= k):
        return 0.0
    if "query_id" not in log or not (model is None or hasattr(model, "score_features")):
        return None
    traffic = pd.Series(window.weight).groupby(log.queries).sum().iloc[:POOL_QUERIES]
    if (pool := log.candidates.pool(traffic.index.to_numpy())) is None or not len(pool[0]):
        return None
    query, result, features = pool
    queries, sizes = np.unique(query, return_counts=True)
    known = pd.Index(result).isin(log.candidates.result_keys(window.items.candidate[window.judged]))
    scores = known.astype(float) if model is None else model.score_features(log.candidates, features)
    in_top = value_of_rank(scores, offsets_of(sizes), 1.0 * (np.arange(sizes.max()) < k)) * np.repeat(
        traffic[queries].to_numpy(), sizes
    )
    return float(in_top[~known].sum() / in_top.sum())
