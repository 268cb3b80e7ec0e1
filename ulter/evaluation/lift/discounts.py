"""Two tests of whether a gain on the holdout will be there once the model is live. Each says how much to take off.

Both compare how a result's clicks are split, between places or between days. Memory learns only from their total, so
the pages that a model was trained on can be used without flattering it.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from ulter.arrays import TINY, Array, centred, combine
from ulter.bias.bias import Bias, Curves, extend
from ulter.bias.evidence import evidence_weights
from ulter.evaluation.history import History
from ulter.evaluation.lift.window import Window
from ulter.evaluation.orders import Order, PolicyOrder
from ulter.sources.schema import DAY
from ulter.tally import Tally

WHEN_RAISED = "clicks that lifted results get when a draw raises them"
ON_EARLIER_DAYS = "earlier days"

RAISED_Z = (
    1.2  # the test is cautious, so an honest model passes this far less often than chance would
)
RAISED_Z_UNDER_TRUST = 1.0  # results that are noticed anywhere are easily taken for trust bias
FEWEST_SHOWINGS = 5  # for a result to be compared with itself
# A result's appeal is taken half from its own clicks once it should have had this many.
PRIOR_CLICKS = 2
SURE = 0.95  # no chance of a click is taken to be higher
LEAST_NOISE = 1e-9  # what rounding leaves of nothing
CURVE_DRAWS = 30  # enough for a variance that is the smaller part of the whole

RECENT_Z = 3.0  # fading memory fits later days a little better even when nothing has changed
LOOK_BACK_DAYS = 28
FEWEST_DAYS = 7  # with less, no days can be called usual
LATEST_SHARE = 0.25  # of the impressions that the challenger has learnt from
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
        window = history.window
        bias = history.bias
        ours = challenger.scores(window)
        theirs = rival.scores(window)
        rate_by_rank = extend(bias.positions, bias.rate[0], window.slots)
        rate_before = window.placed(theirs, rate_by_rank)
        rate_after = window.placed(ours, rate_by_rank)
        rise = np.maximum(rate_after - rate_before, 0)

        cells = _Cells.of(history, rise)
        promise = rise * cells.appeal[cells.group_of_item]
        # A result may be lifted by more in one list than in another, and its mean is what its total can have decided.
        in_cell = promise[cells.tally.item]
        mean_promise = in_cell - centred(in_cell, cells.group, cells.shown.sum(axis=0))
        shortfall, error = cells.slope_on(mean_promise)
        if not np.isfinite(error):
            return None
        least_z = RAISED_Z_UNDER_TRUST if bias.trust == "measured" else RAISED_Z
        is_shown = shortfall > least_z * error
        return cls(window, bias, ours, theirs, promise, shortfall, error, is_shown)

    def discount(self, by_rank: Array, total: float | None = None) -> Discount:
        """For a measure in which each rank is worth `by_rank`, as a share of `total`, or else of the rival's worth."""
        window = self.window
        before = window.placed(self.rival, by_rank)
        after = window.placed(self.challenger, by_rank)
        affected = (window.traffic * self.promise) @ (after - before)
        if total is None:
            total = window.worth(before, self.bias)
        unit = affected / max(total, TINY)
        return Discount(WHEN_RAISED, self.shortfall * unit, self.error * abs(unit), self.is_shown)


@dataclass(frozen=True)
class _Cells:
    """Sums for each item and place. The cells of one group have the same appeal, and differ in place by chance.

    `shown` and `clicks` are (2, cells): before the holdout, and in it.
    """

    tally: Tally
    bias: Bias
    group_of_item: Array
    group: Array
    shown: Array
    clicks: Array
    rate: Array  # the click rate of an average result there, relative to the top
    appeal: Array  # by `group_of_item`: the clicks for each unit of that rate before the holdout, shrunk

    @classmethod
    def of(cls, history: History, rise: Array) -> "_Cells":
        window = history.window
        bias = history.bias
        log = window.log
        tally = window.tally
        weight = evidence_weights(log).astype(float)
        periods = [
            tally.reweighted(weight * members)
            for members in (~history.is_held_out, history.is_held_out)
        ]
        shown = np.array([period.shown for period in periods])
        clicks = np.array([period.click for period in periods])
        ranks = np.arange(window.longest, dtype=float)
        usual_rank = window.placed(window.logged_order, ranks).astype(np.intp)
        every_position = np.arange(log.positions[-1] + 1)
        rate_table = extend(bias.positions, bias.rate, every_position)
        rate = rate_table[tally.layout, tally.position]
        exposure = shown * tally.attention * rate
        rank_of_cell = usual_rank[tally.item]
        exposure_by_rank = np.bincount(rank_of_cell, exposure.sum(axis=0))
        clicks_by_rank = np.bincount(rank_of_cell, clicks.sum(axis=0))
        appeal_by_rank = clicks_by_rank / np.maximum(exposure_by_rank, TINY)
        strength = PRIOR_CLICKS * exposure.sum() / max(clicks.sum(), 1)

        # A result that does not repeat is compared with others that are lifted alike, on pages that no model has seen.
        result_key = log.candidates.result_keys(log.items.candidate)
        result = pd.factorize(combine(result_key, usual_rank))[0]
        showings = np.bincount(result, tally.by_item(shown.sum(axis=0)))
        repeats = showings[result] >= FEWEST_SHOWINGS
        lifted_alike = combine(usual_rank, np.round(20 * rise).astype(np.int64))
        group_key = np.where(repeats, result.astype(np.uint64), lifted_alike)
        group_of_item = pd.factorize(group_key)[0]
        for sums in (shown, clicks, exposure):
            sums[0] *= repeats[tally.item]

        pooled = group_of_item[tally.item]
        prior = np.zeros(group_of_item.max() + 1)
        prior[pooled] = appeal_by_rank[rank_of_cell]
        appeal = np.bincount(pooled, clicks[0]) + strength * prior
        appeal /= np.bincount(pooled, exposure[0]) + strength + TINY
        group = pd.factorize(combine(pooled, tally.layout))[0]
        return cls(tally, bias, group_of_item, group, shown, clicks, rate, appeal)

    def slope_on(self, promise: Array) -> tuple[float, float]:
        """The shortfall and its standard error, which includes the doubt in the curve. `promise` is by cell."""
        positions = np.arange(self.tally.position.max() + 1)
        fitted = self.bias.at(positions)
        drawn = self.bias.at(positions, draws=True)
        appeal = self.appeal[self.group_of_item[self.tally.item]]
        chance = np.clip(appeal * self.rate * self.tally.attention, 0, SURE)
        variance = self.shown * chance * (1 - chance)
        looked = self.shown * self.tally.attention
        height = centred(self.rate, self.group, looked.sum(axis=0))

        contrast = self._contrast(self.shown * self.tally.at(fitted.alpha), variance)
        # A group counts by its signal over its noise, as one with few pages in the holdout has a noisy contrast.
        signal = self._by_group(contrast * looked * height)
        noise = self._by_group(contrast**2 * looked * self.rate)
        weight = contrast * promise * (signal / np.maximum(noise, LEAST_NOISE))[self.group]
        information = np.sum(weight * looked * height * promise)
        if information < LEAST_NOISE:
            return 0.0, np.inf

        def expected(curve: Curves) -> float:
            return float(np.sum(weight * self.shown * self._chances(curve)))

        draws = zip(drawn.alpha[:CURVE_DRAWS], drawn.beta[:CURVE_DRAWS], strict=True)
        from_curve = np.var([expected(Curves(alpha, beta)) for alpha, beta in draws])
        doubt = np.sum(weight**2 * variance) + from_curve
        missing_clicks = expected(fitted) - np.sum(weight * self.clicks)
        return float(missing_clicks / information), float(np.sqrt(doubt) / information)

    def _contrast(self, exposure: Array, variance: Array) -> Array:
        """(2, cells): weights for a group's clicks that set its high places against its low ones.

        Before the holdout they are unrelated to the luck in the group's total, which is what a model has learnt from.
        The holdout's then make the expected sum 0, whatever the group's appeal.
        """
        before = centred(self.rate, self.group, variance[0])
        left_over = np.bincount(self.group, before * exposure[0])
        held_out = np.bincount(self.group, exposure[1])
        offset = left_over / np.maximum(held_out, LEAST_NOISE)
        during = centred(self.rate, self.group, exposure[1]) - offset[self.group]
        return np.array([before, during]) * (held_out > LEAST_NOISE)[self.group]

    def _by_group(self, values: Array) -> Array:
        return np.bincount(self.group, values.sum(axis=0))

    def _chances(self, curve: Curves) -> Array:
        """For each cell, if its group's clicks were shared out by this curve."""
        alpha = self.tally.at(curve.alpha)
        beta = self.tally.at(curve.beta)
        earned = self._by_group(self.clicks - self.shown * beta)
        relevance = earned / np.maximum(self._by_group(self.shown * alpha), TINY)
        return alpha * relevance[self.group] + beta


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
    def of(
        cls, history: History, challenger: Order, first_stage: Order
    ) -> "RecentChangeTest | None":
        """None if the log is undated, or too short to have usual days."""
        times = history.window.log.times
        if times is None:
            return None
        learnt_from = times > times.max() - LOOK_BACK_DAYS * DAY
        if isinstance(challenger, PolicyOrder):
            challenger = challenger.as_stored
        else:
            learnt_from &= ~history.is_held_out
        if not learnt_from.any() or np.ptp(times[learnt_from]) < FEWEST_DAYS * DAY:
            return None
        start = times[learnt_from].min()
        span = np.ptp(times[learnt_from])
        latest = learnt_from & (times >= np.quantile(times[learnt_from], 1 - LATEST_SHARE))
        usual = learnt_from & ~latest & (times < start + EARLIER_SHARE * span)
        earliest = usual & (times < start + EARLIER_SHARE * span / 2)
        parts = (earliest, usual & ~earliest, latest)
        if min(part.sum() for part in parts) < FEWEST_IMPRESSIONS:
            return None
        return cls(history, challenger, first_stage, *parts)

    def discount(self, by_rank: Array, *, allow_for_trend: bool) -> Discount:
        """A fresher model earns its place on a site that keeps changing, so a champion's rival is allowed a trend."""
        latest, latest_error = self._gain(self.latest, by_rank)
        usual, usual_error = self._gain(self.earliest | self.earlier, by_rank)
        step = latest - usual
        error = float(np.hypot(latest_error, usual_error))
        is_shown = step > RECENT_Z * error
        if is_shown and allow_for_trend:
            is_shown = self._step_by_trend(by_rank) < step / 2
        return Discount(ON_EARLIER_DAYS, step, error, is_shown)

    def _step_by_trend(self, by_rank: Array) -> float:
        """The step that would be expected if the gain had kept rising as it did on the usual days."""
        times = self.history.window.log["time"]
        earliest_gain, _ = self._gain(self.earliest, by_rank)
        earlier_gain, _ = self._gain(self.earlier, by_rank)
        time_between = times[self.earlier].mean() - times[self.earliest].mean()
        slope = (earlier_gain - earliest_gain) / time_between
        usual = self.earliest | self.earlier
        time_since = times[self.latest].mean() - times[usual].mean()
        return float(slope * time_since)

    def _gain(self, members: Array, by_rank: Array) -> tuple[float, float]:
        """On these impressions, as a share of the first stage's figure, and its standard error."""
        whole = self.history.window
        bias = self.history.bias
        part = whole.part(members, bias)
        items = whole.log.items_of(part.log)
        before = part.placed(self.first_stage.scores(whole)[items], by_rank)
        after = part.placed(self.challenger.scores(whole)[items], by_rank)
        weighed = part.weigh(before, after, bias)
        unit = max(abs(weighed.champion), TINY)
        return weighed.lift.value / unit, weighed.lift.error / unit
