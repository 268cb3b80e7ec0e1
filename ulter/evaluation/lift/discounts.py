"""Two tests of whether a gain on the holdout will be there once the model is live. Each says how much to take off.

Both compare how a result's clicks are split, between places or between days, given their total. Memory learns from
that total, so the pages that a model was trained on can be used without flattering it.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ulter.arrays import TINY, Array, centred, combine
from ulter.bias.bias import Bias, Curves, extend
from ulter.bias.evidence import evidence_weights
from ulter.evaluation.history import History
from ulter.evaluation.lift.window import Window
from ulter.evaluation.orders import Order
from ulter.sources.schema import DAY
from ulter.tally import Tally

WHEN_RAISED = "clicks that lifted results get when a draw raises them"
ON_EARLIER_DAYS = "earlier days"

RAISED_Z = 2.0  # an honest model passes this about one night in fifty
RAISED_Z_UNDER_TRUST = 1.0  # results that are noticed anywhere are easily taken for trust bias
FEWEST_SHOWINGS = 5  # for a result to be compared with itself
PRIOR_CLICKS = 2  # a result's appeal is taken half from its own clicks once it should have had this many
SURE = 0.95  # no chance of a click is taken to be higher
CURVE_DRAWS = 30  # enough for a variance that is the smaller part of the whole

RECENT_Z = 3.0  # fading memory fits later days a little better even when nothing has changed
LOOK_BACK_DAYS = 28
FEWEST_DAYS = 7  # with less, no days can be called usual
LATEST_SHARE = 0.25  # of the impressions before the holdout
EARLIER_SHARE = 0.6  # of their span of time
FEWEST_IMPRESSIONS = 100


@dataclass(frozen=True)
class Discount:
    """How much of a lift is not to be believed, as a share of the rival's figure, with its standard error."""

    name: str
    share: float
    error: float
    is_shown: bool  # whether the test found it to be beyond chance


@dataclass(frozen=True)
class RaiseTest:
    """Do the results that the challenger lifts really gain when a random draw lifts them?

    The gate takes every result to follow one curve. A result that is noticed anywhere on the page, or whose clicks are
    faked, breaks that: low down it looks excellent, and at the top it earns little more. Those are just the results
    that a challenger lifts. So the randomised pages are fitted with

        clicks = what the click model expects - shortfall x promise x (the place's click rate - the result's usual one)

    where a result's promise is the clicks a page that the click model expects it to gain from the challenger.
    """

    window: Window
    bias: Bias
    challenger: Array
    rival: Array
    promise: Array  # for each item
    shortfall: float
    error: float
    is_shown: bool

    @classmethod
    def of(cls, history: History, challenger: Order, rival: Order) -> "RaiseTest | None":
        """None if no randomised page has moved a result that the challenger lifts."""
        if not history.log.randomised.any():
            return None
        window, bias = history.window, history.bias
        ours, theirs = challenger.scores(window), rival.scores(window)
        rate_by_rank = extend(bias.positions, bias.rate[0], window.slots)
        rise = np.maximum(window.placed(ours, rate_by_rank) - window.placed(theirs, rate_by_rank), 0)

        cells = _Cells.of(history, rise)
        promise = rise * cells.appeal[cells.group_of_item]
        # A result may be lifted by more in one list than in another, and its mean is what its total can have decided.
        in_cell = promise[cells.tally.item]
        mean_promise = in_cell - centred(in_cell, cells.group, cells.shown)
        shortfall, error = cells.slope_on(mean_promise)
        if not np.isfinite(error):
            return None
        least_z = RAISED_Z_UNDER_TRUST if bias.trust == "measured" else RAISED_Z
        return cls(window, bias, ours, theirs, promise, shortfall, error, shortfall > least_z * error)

    def discount(self, by_rank: Array, total: float | None = None) -> Discount:
        """For a measure in which each rank is worth `by_rank`, as a share of `total`, or else of the rival's worth."""
        window = self.window
        before, after = window.placed(self.rival, by_rank), window.placed(self.challenger, by_rank)
        affected = (window.traffic * self.promise) @ (after - before)
        unit = affected / max(window.worth(before, self.bias) if total is None else total, TINY)
        return Discount(WHEN_RAISED, self.shortfall * unit, self.error * abs(unit), self.is_shown)


@dataclass(frozen=True)
class _Cells:
    """Sums for each item and place. The cells of one group have the same appeal, and differ in place by chance."""

    tally: Tally
    bias: Bias
    group_of_item: Array
    group: Array
    shown: Array
    clicks: Array
    rate: Array  # the click rate of an average result there, relative to the top
    appeal: Array  # for each group: its clicks for each unit of that rate, shrunk toward those of its usual rank

    @classmethod
    def of(cls, history: History, rise: Array) -> "_Cells":
        window, bias = history.window, history.bias
        log = window.log
        weight = evidence_weights(log).astype(float)
        whole = window.tally.reweighted(weight)
        held_out = window.tally.reweighted(weight * history.is_held_out)
        usual_rank = window.placed(window.logged_order, np.arange(window.longest, dtype=float)).astype(np.intp)

        # A result that does not repeat is compared with others that are lifted alike, on pages that no model has seen.
        result = pd.factorize(combine(log.candidates.result_keys(log.items.candidate), usual_rank))[0]
        repeats = np.bincount(result, whole.by_item(whole.shown))[result] >= FEWEST_SHOWINGS
        lifted_alike = combine(usual_rank, np.round(20 * rise).astype(np.int64))
        group_of_item = pd.factorize(np.where(repeats, result.astype(np.uint64), lifted_alike))[0]
        shown = np.where(repeats[whole.item], whole.shown, held_out.shown)
        clicks = np.where(repeats[whole.item], whole.click, held_out.click)

        rate = extend(bias.positions, bias.rate, np.arange(log.positions[-1] + 1))[whole.layout, whole.position]
        exposure = shown * whole.attention * rate
        rank_of_cell, pooled = usual_rank[whole.item], group_of_item[whole.item]
        by_rank = np.bincount(rank_of_cell, clicks) / np.maximum(np.bincount(rank_of_cell, exposure), TINY)
        prior = np.zeros(group_of_item.max() + 1)
        prior[pooled] = by_rank[rank_of_cell]
        strength = PRIOR_CLICKS * exposure.sum() / max(clicks.sum(), 1)
        appeal = (np.bincount(pooled, clicks) + strength * prior) / (np.bincount(pooled, exposure) + strength + TINY)
        group = pd.factorize(combine(pooled, whole.layout))[0]
        return cls(whole, bias, group_of_item, group, shown, clicks, rate, appeal)

    def slope_on(self, promise: Array) -> tuple[float, float]:
        """The shortfall and its standard error, which includes the doubt in the curve. `promise` is by cell."""
        positions = np.arange(self.tally.position.max() + 1)
        fitted, drawn = self.bias.at(positions), self.bias.at(positions, draws=True)
        looked = self.shown * self.tally.attention
        regressor = promise * centred(self.rate, self.group, self.shown * self.tally.at(fitted.alpha))
        information = (looked * regressor) @ (promise * centred(self.rate, self.group, looked))
        if information < TINY or not np.abs(regressor).max() > 1e-9:
            return 0.0, np.inf

        expected = self._expected(fitted)
        chance = np.clip(expected / np.maximum(self.shown, TINY), 0, SURE)
        variance = regressor**2 @ (self.shown * chance * (1 - chance))
        draws = zip(drawn.alpha[:CURVE_DRAWS], drawn.beta[:CURVE_DRAWS], strict=True)
        variance += np.var([regressor @ self._expected(Curves(*curve)) for curve in draws])
        missing_clicks = regressor @ (expected - self.clicks)
        return float(missing_clicks / information), float(np.sqrt(variance) / information)

    def _expected(self, curve: Curves) -> Array:
        """Each cell's clicks, if its group's total were shared out by this curve."""
        exposure = self.shown * self.tally.at(curve.alpha)
        trusted = self.shown * self.tally.at(curve.beta)
        earned = np.bincount(self.group, self.clicks - trusted)
        relevance = earned / np.maximum(np.bincount(self.group, exposure), TINY)
        return exposure * relevance[self.group] + trusted


@dataclass(frozen=True)
class RecentChangeTest:
    """Was the gain there before the last few days, or does it rest on something that may pass, such as a sale?

    The challenger is flattered about equally on all the days that it was trained on. So its gain over the first stage
    on the latest of them, minus that on earlier ones, is the part of the gain that is new.
    """

    history: History
    challenger: Order
    first_stage: Order
    earliest: Array  # these three are flags for the history's impressions
    earlier: Array
    latest: Array

    @classmethod
    def of(cls, history: History, challenger: Order, first_stage: Order) -> "RecentChangeTest | None":
        """None if the log is undated, or too short to have usual days."""
        times = history.window.log.times
        if times is None:
            return None
        before_holdout = ~history.is_held_out & (times > times.max() - LOOK_BACK_DAYS * DAY)
        if not before_holdout.any() or np.ptp(times[before_holdout]) < FEWEST_DAYS * DAY:
            return None
        start, span = times[before_holdout].min(), np.ptp(times[before_holdout])
        latest = before_holdout & (times >= np.quantile(times[before_holdout], 1 - LATEST_SHARE))
        usual = before_holdout & ~latest & (times < start + EARLIER_SHARE * span)
        earliest = usual & (times < start + EARLIER_SHARE * span / 2)
        parts = (earliest, usual & ~earliest, latest)
        if min(part.sum() for part in parts) < FEWEST_IMPRESSIONS:
            return None
        return cls(history, challenger, first_stage, *parts)

    def discount(self, by_rank: Array, *, allow_for_trend: bool) -> Discount:
        """A fresher model earns its place on a site that keeps changing, so a champion's rival is allowed a trend."""
        latest, latest_error = self._gain(self.latest, by_rank)
        usual, usual_error = self._gain(self.earliest | self.earlier, by_rank)
        step, error = latest - usual, float(np.hypot(latest_error, usual_error))
        is_shown = step > RECENT_Z * error
        if is_shown and allow_for_trend:
            is_shown = self._step_by_trend(by_rank) < step / 2
        return Discount(ON_EARLIER_DAYS, step, error, is_shown)

    def _step_by_trend(self, by_rank: Array) -> float:
        times = self.history.window.log["time"]
        rise = self._gain(self.earlier, by_rank)[0] - self._gain(self.earliest, by_rank)[0]
        slope = rise / (times[self.earlier].mean() - times[self.earliest].mean())
        return float(slope * (times[self.latest].mean() - times[self.earliest | self.earlier].mean()))

    def _gain(self, members: Array, by_rank: Array) -> tuple[float, float]:
        """On these impressions, as a share of the first stage's figure, and its standard error."""
        whole, bias = self.history.window, self.history.bias
        part = whole.part(members, bias)
        items = whole.log.items_of(part.log)
        before = part.placed(self.first_stage.scores(whole)[items], by_rank)
        after = part.placed(self.challenger.scores(whole)[items], by_rank)
        weighed = part.weigh(before, after, bias)
        unit = max(abs(weighed.champion), TINY)
        return weighed.lift.value / unit, weighed.lift.error / unit
