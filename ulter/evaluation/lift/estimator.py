"""The numbers behind a verdict: one order against another, on one holdout. Nothing here decides."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array, offsets_of
from ulter.bias.bias import GUESS, Bias, Curves
from ulter.bias.calibration import JOINT, top_rates
from ulter.bias.estimators.guess import POSITION_SHARE
from ulter.bias.label import CLICKS, CONVERSIONS, VALUE, Label
from ulter.evaluation.history import History
from ulter.evaluation.lift import changes
from ulter.evaluation.lift.discounts import Discount, RaiseTest, RecentChangeTest
from ulter.evaluation.lift.raised import Placings
from ulter.evaluation.lift.window import Weighed, Window
from ulter.evaluation.orders import Order
from ulter.evaluation.revenue.forecast import Forecaster
from ulter.evaluation.revenue.guard import RevenueGuard
from ulter.evaluation.verdict import Estimate
from ulter.logs.log import ClickLog
from ulter.logs.screening import busy_users
from ulter.ranks import discounts, value_of_rank

TAIL = 0.025  # the chance that a first challenger passes by luck
FEWEST_IMPRESSIONS = 20  # fewer give no interval worth the name
# Of a column, the busiest; each one more makes a loss in the others harder to show.
MOST_SEGMENTS = 20
FEWEST_PEOPLE = 3
# Earlier impressions of a query; from about there its own clicks outweigh the features.
FREQUENT = 20
POOL_QUERIES = 2000  # give the unjudged share to about 1%
# Powers of the curve that the lift is tried under: about a measured curve's error, and a guessed one's.
BENDS = {"flatter": 0.8, "steeper": 1.25}
ASSUMED_BENDS = {"flatter": 0.5, "steeper": 1.5}
# Position explains none of the fall in clicks, or all of it.
WHOLE_RANGE = {"flatter": 0.0, "steeper": 1 / POSITION_SHARE}
LEAST_REST = 0.1  # of the window: with less, its busy user ids are simply how the site logs
LEAST_RELEVANCE = 1e-12  # a divisor in place of 0
WITHOUT_BUSY_USERS = "loss of the busiest user ids"
MOST_TRUSTING = "strongest trust bias that the log leaves open"


@dataclass(frozen=True)
class Lifts:
    """One order against one rival.

    Attributes:
        headline: the lift in DCG@k under the click model, and `weighed` the same before it became an interval.
        segments: the same for each segment.
        stress_tests: the same under other curves, without the busiest users, and with each discount that was shown.
        changes: in clicks, conversions and value.
        discounts: those that a test has shown to be needed.
        revenue_objection: why conversions or their value leave the decision to a person, if they do.
    """

    headline: Estimate
    weighed: Weighed
    segments: list[Estimate]
    stress_tests: list[Estimate]
    changes: list[Estimate]
    discounts: list[Discount]
    revenue_objection: str | None


@dataclass(frozen=True, eq=False)
class LiftEstimator:
    """A holdout, and how to measure lifts on it."""

    judged: ClickLog
    label: Label
    bias: Bias | None
    k: int
    tail: float
    segment_columns: Sequence[str] | None
    protect: Sequence[str]  # the outcomes that a gain in clicks may not cost
    history: History | None  # None if there is no curve
    first_stage: Order
    step_starts: Array | None = None  # if a model is judged as a policy
    pages_apart: bool = False  # if a model orders a list differently for each visitor

    @cached_property
    def log(self) -> ClickLog:
        return self.judged.by_logged_order(self.step_starts, apart=self.pages_apart)

    @cached_property
    def curve(self) -> Bias:
        return self.bias or Bias.assume(eta=0)

    @cached_property
    def window(self) -> Window:
        return Window(self.log, self.label, self.curve)

    @cached_property
    def effective_clicks(self) -> float:
        return self.window.effective_clicks(self.curve)

    def is_first_stage(self, order: Order) -> bool:
        """Whether this order is the first stage's on every list, as the logged one is until a model is live."""
        return np.array_equal(order.ranks(self.window), self.first_stage.ranks(self.window))

    def lift_of(self, name: str, order: Order, rival: Order) -> Estimate:
        """In DCG@k, less what the test on raised results shows to be too much."""
        weighed = self._dcg(self.window, order, rival, self.curve)
        test = self._raise_test(order, rival)
        if test and test.is_shown:
            weighed = changes.discounted_by(test.discount(self._dcg_by_rank(test.window)), weighed)
        return Estimate.of(name, weighed, self.tail)

    def lifts(self, challenger: Order, rival: Order) -> Lifts:
        """The headline lift, and every other figure that a verdict against this rival rests on."""
        main = self._dcg(self.window, challenger, rival, self.curve)
        segments = []
        for name, part in self._segments:
            weighed = self._dcg(part, challenger, rival, self.curve)
            segments.append(Estimate.of(name, weighed, TAIL / len(self._segments), binding=True))

        stress_tests = []
        for name, curve, binding in self._other_curves:
            weighed = self._dcg(self.window, challenger, rival, curve)
            stress_tests.append(Estimate.of(name, weighed, self.tail, binding=binding))
        if self._without_busy_users:
            weighed = self._dcg(self._without_busy_users, challenger, rival, self.curve)
            stress_tests.append(Estimate.of(WITHOUT_BUSY_USERS, weighed, self.tail, binding=True))
        shown = [
            discount for discount in self._dcg_discounts(challenger, rival) if discount.is_shown
        ]
        for discount in shown:
            weighed = changes.discounted_by(discount, main)
            stress_tests.append(Estimate.of(discount.name, weighed, self.tail, binding=True))
        headline = Estimate.of(f"DCG@{self.k}", main, self.tail)
        found, objection = self._guarded_changes(challenger, rival)
        return Lifts(headline, main, segments, stress_tests, found, shown, objection)

    def changes(self, order: Order, rival: Order) -> list[Estimate]:
        """In each outcome that the log has."""
        return self._guarded_changes(order, rival)[0]

    def _guarded_changes(self, order: Order, rival: Order) -> tuple[list[Estimate], str | None]:
        """The changes once missing orders are allowed for, and the revenue guard's objection."""
        found = self._holdouts_changes(order, rival)
        if self.history is None or not found:
            return found, None
        forecaster = Forecaster(
            self.history, self.label, order, rival, click_change=found[0].relative[0]
        )
        guard = RevenueGuard(forecaster, found, self.protect if self.label.click else ())
        return guard.corrected_changes(), guard.objection()

    def _holdouts_changes(self, order: Order, rival: Order) -> list[Estimate]:
        """The change in each outcome, by the holdout alone."""
        curves = [self.curve, *(curve for _, curve, binding in self._other_curves if binding)]
        test = self._raise_test(order, rival)
        discount = None
        if test:
            alpha = self.curve.at(test.window.slots).alpha[0]
            by_rank = alpha * changes.is_shown(test.window)
            by_rank *= self.curve.worth_of_a_click(test.window.slots)
            discount = test.discount(by_rank, total=test.window.tally.click.sum())
        ours = order.ranks(self.window)
        theirs = rival.ranks(self.window)
        found = []
        for window in self._outcomes:
            is_protected = bool(self.label.click and window.label.parts.keys() & self.protect)
            found.append(
                changes.change(window, curves, ours, theirs, discount, binding=is_protected)
            )
        return found

    def by_frequency(self, challenger: Order, rival: Order) -> list[Estimate]:
        """The lift on frequent, rare and new queries."""
        return [
            Estimate.of(name, self._dcg(part, challenger, rival, self.curve), TAIL)
            for name, part in self._frequencies
        ]

    def other_metrics(self, challenger: Order, rival: Order, lifts: Lifts) -> list[Estimate]:
        """The same two orders by other measures, which inform and never decide."""
        window = self.window
        bias = self.curve
        tail = self.tail
        ours = challenger.ranks(window)
        theirs = rival.ranks(window)
        ranks = np.arange(1.0, window.longest + 1)
        before = window.placed_at(theirs, ranks)
        after = window.placed_at(ours, ranks)
        mean_rank = window.weigh(before, after, bias)
        ips = lifts.weighed
        if bias.trust == "measured":  # plain inverse weights know nothing of trust
            plain = replace(
                bias,
                alpha=bias.rate,
                beta=0 * bias.beta,
                draws=Curves(bias.rate[None], 0 * bias.beta[None]),
            )
            ips = self._dcg(window, challenger, rival, plain)
        return [
            Estimate.of(f"DCG@{self.k}, IPS", ips, tail),
            Estimate.of(
                f"DCG@{self.k}, self-normalised IPS", ips, tail, max(ips.relevance, LEAST_RELEVANCE)
            ),
            Estimate.of(
                "Mean rank of relevant results",
                mean_rank,
                tail,
                max(mean_rank.relevance, LEAST_RELEVANCE),
            ),
            Estimate.of(
                f"Expected {self.label.noun}", changes.expected(window, bias, ours, theirs), tail
            ),
        ]

    @cached_property
    def _outcomes(self) -> list[Window]:
        """The window, counted in each outcome that it has any of."""
        shown = [label for label in (CLICKS, CONVERSIONS, VALUE) if label.is_in(self.log)]
        occurring = [label for label in shown if label.of(self.window.tally).any()]
        return [self.window.counting(label) for label in occurring]

    def _dcg_by_rank(self, window: Window) -> Array:
        return discounts(window.longest, self.k)

    def _dcg(self, window: Window, challenger: Order, rival: Order, curve: Bias) -> Weighed:
        """`window` is the whole holdout's, or a part of it."""
        by_rank = self._dcg_by_rank(window)
        if window is self.window:
            before = rival.placed(window, by_rank)
            after = challenger.placed(window, by_rank)
        else:
            before = rival.placed_in_part(window, self.window, by_rank)
            after = challenger.placed_in_part(window, self.window, by_rank)
        return window.weigh(before, after, curve)

    @cached_property
    def _placings(self) -> Placings | None:
        return Placings.of(self.history) if self.history else None

    @cached_property
    def _raise_tests(self) -> dict[tuple[Order, Order], RaiseTest | None]:
        return {}

    def _raise_test(self, order: Order, rival: Order) -> RaiseTest | None:
        if self._placings and (order, rival) not in self._raise_tests:
            self._raise_tests[order, rival] = RaiseTest.of(self._placings, order, rival)
        return self._raise_tests.get((order, rival))

    @cached_property
    def _recent_change_tests(self) -> dict[Order, RecentChangeTest | None]:
        return {}

    def _dcg_discounts(self, challenger: Order, rival: Order) -> list[Discount]:
        """What the two tests in `discounts` would take off the lift in DCG."""
        if self.history is None:
            return []
        found = []
        by_rank = self._dcg_by_rank(self.history.window)
        raise_test = self._raise_test(challenger, rival)
        if raise_test:
            found.append(raise_test.discount(by_rank))
        # This test is the same against every rival.
        if challenger not in self._recent_change_tests:
            test = RecentChangeTest.of(self.history, challenger, self.first_stage, by_rank)
            self._recent_change_tests[challenger] = test
        recent_change = self._recent_change_tests[challenger]
        if recent_change:
            found.append(recent_change.discount(allow_for_trend=not self.is_first_stage(rival)))
        return found

    @cached_property
    def _segments(self) -> list[tuple[str, Window]]:
        """The busiest values of each segment column, each with its part of the window."""
        log = self.window.log
        parts = []
        columns = log.usual_segments if self.segment_columns is None else self.segment_columns
        for column in columns:
            codes, names = log.segment(column)
            sizes = np.bincount(codes)
            largest_first = np.argsort(-sizes, kind="stable")
            for code in largest_first[:MOST_SEGMENTS]:
                # Reports name each segment, and a value that one or two people have may be personal.
                users = log.users[codes == code]
                if users.all() and len(np.unique(users)) < FEWEST_PEOPLE:
                    continue
                if FEWEST_IMPRESSIONS <= sizes[code] < log.impressions:
                    name = f"{column} = {names[code] or '(missing)'}"
                    parts.append((name, self.window.part(codes == code, self.curve)))
        return parts

    @cached_property
    def _frequencies(self) -> list[tuple[str, Window]]:
        """By how often the query was asked in the rest of the log, if that was read with the window."""
        queries = self.log.queries
        others = self.judged.rest()
        if not queries.any() or not others.impressions:
            return []
        counts = pd.Series(others.queries).value_counts(sort=False)
        asked = counts.reindex(queries, fill_value=0).to_numpy()
        groups = {
            "Frequent": asked >= FREQUENT,
            "Rare": (asked > 0) & (asked < FREQUENT),
            "New": asked == 0,
        }
        parts = []
        for name, group in groups.items():
            members = group & (queries > 0)
            if members.sum() >= FEWEST_IMPRESSIONS:
                title = f"{name} queries ({members.mean():.0%} of searches)"
                parts.append((title, self.window.part(members, self.curve)))
        return parts

    @cached_property
    def _without_busy_users(self) -> Window | None:
        log = self.window.log
        busy = busy_users(log)
        if not len(busy):
            return None
        rest = ~np.isin(log["user_id"], busy)
        if rest.sum() < max(LEAST_REST * len(rest), FEWEST_IMPRESSIONS):
            return None
        return self.window.part(rest, self.curve)

    @cached_property
    def _other_curves(self) -> list[tuple[str, Bias, bool]]:
        """Each curve that could be the true one, and whether promotion depends on it."""
        log = self.window.log
        bias = self.bias
        if bias is None:
            return []
        bends_by_method = {"assumed": ASSUMED_BENDS, JOINT: ASSUMED_BENDS, GUESS: WHOLE_RANGE}
        bends = bends_by_method.get(bias.method, BENDS)
        unsure = bias.trust == "unmeasured"
        curves = [
            (f"{name} curve (to the power {power:g})", bias.bent(power), unsure)
            for name, power in bends.items()
        ]
        if bias.trust != "measured":
            curves.append((MOST_TRUSTING, bias.most_trusting(top_rates(log, bias)), True))
        return curves


def unjudged_share(model: Any, window: Window, k: int) -> float | None:
    """The share of the model's top k, among all known results of a query, that the window never judged."""
    log = window.log
    judged = np.diff(window.offsets)[window.impression_list]
    everything_shown = log["candidate_count"].any() and (log["candidate_count"] <= judged).all()
    if everything_shown or (model is None and window.depth >= k):
        return 0.0
    if "query_id" not in log or (model and not model.ranker):
        return None
    by_query = pd.Series(window.weight).groupby(log.queries).sum()
    traffic = by_query.iloc[:POOL_QUERIES]
    pool = log.candidates.pool(traffic.index.to_numpy())
    if pool is None or not len(pool[0]):
        return None
    query, result, features = pool
    queries, sizes = np.unique(query, return_counts=True)
    judged_results = log.candidates.result_keys(window.items.candidate[window.judged])
    known = pd.Index(result).isin(judged_results)
    scores = (
        known.astype(float)
        if model is None
        else model.ranker.score_features(log.candidates, features)
    )
    is_top_rank = (np.arange(sizes.max()) < k).astype(float)
    query_traffic = np.repeat(traffic[queries].to_numpy(), sizes)
    in_top = value_of_rank(scores, offsets_of(sizes), is_top_rank) * query_traffic
    return float(in_top[~known].sum() / in_top.sum())
