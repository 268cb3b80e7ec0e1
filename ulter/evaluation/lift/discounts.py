"""Two tests of whether a gain on the holdout will be there once the model is live. Each says how much to take off.

Both compare how a result's clicks are split, between places or between days. Memory learns only from their total, so
the pages that a model was trained on can be used without flattering it.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulter.arrays import TINY, Array
from ulter.bias.bias import Bias, extend
from ulter.evaluation.history import History
from ulter.evaluation.lift.raised import Cells, Groups, Placings
from ulter.evaluation.lift.window import Window
from ulter.evaluation.orders import Order, PolicyOrder
from ulter.sources.schema import DAY

WHEN_RAISED = "clicks that lifted results get when a draw raises them"
ON_EARLIER_DAYS = "earlier days"

# The test is cautious, so an honest model passes this far less often than chance would.
RAISED_Z = 1.2
RAISED_Z_UNDER_TRUST = 1.0  # results that are noticed anywhere are easily taken for trust bias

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
    challenger: Order
    rival: Order
    promise: Array  # for each item
    shortfall: float
    error: float
    is_shown: bool

    @classmethod
    def of(cls, placings: Placings, challenger: Order, rival: Order) -> "RaiseTest | None":
        """None if no randomised page has moved a result that the challenger lifts."""
        window = placings.window
        bias = placings.bias
        rate_by_rank = extend(bias.positions, bias.rate[0], window.slots)
        rate_before = rival.placed(window, rate_by_rank)
        rate_after = challenger.placed(window, rate_by_rank)
        rise = np.maximum(rate_after - rate_before, 0)

        groups = Groups.of(placings, rise)
        promise = rise * groups.appeal[groups.of_item]
        shortfall, error = Cells.of(placings, groups, promise).shortfall()
        if not np.isfinite(error):
            return None
        least_z = RAISED_Z_UNDER_TRUST if bias.trust == "measured" else RAISED_Z
        is_shown = shortfall > least_z * error
        return cls(window, bias, challenger, rival, promise, shortfall, error, is_shown)

    def discount(self, by_rank: Array, total: float | None = None) -> Discount:
        """For a measure in which each rank is worth `by_rank`, as a share of `total`, or else of the rival's worth."""
        window = self.window
        before = self.rival.placed(window, by_rank)
        after = self.challenger.placed(window, by_rank)
        affected = (window.traffic * self.promise) @ (after - before)
        if total is None:
            total = window.worth(before, self.bias)
        unit = affected / max(total, TINY)
        return Discount(WHEN_RAISED, self.shortfall * unit, self.error * abs(unit), self.is_shown)


@dataclass(frozen=True)
class RecentChangeTest:
    """Was the gain there before the last few days, or does it rest on something that may pass, such as a sale?

    The challenger is flattered about equally on all the days that it was trained on. So its gain over the first stage
    on the latest of them, minus that on earlier ones, is the part of the gain that is new.
    """

    history: History
    challenger: Order
    first_stage: Order
    by_rank: Array  # what each rank is worth
    earliest: Array  # these three are flags for the history's impressions
    earlier: Array
    latest: Array

    @classmethod
    def of(
        cls, history: History, challenger: Order, first_stage: Order, by_rank: Array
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
        return cls(history, challenger, first_stage, by_rank, *parts)

    def discount(self, *, allow_for_trend: bool) -> Discount:
        """A fresher model earns its place on a site that keeps changing, so a champion's rival is allowed a trend."""
        step, error = self._step
        is_shown = step > RECENT_Z * error
        if is_shown and allow_for_trend:
            is_shown = self._step_by_trend < step / 2
        return Discount(ON_EARLIER_DAYS, step, error, is_shown)

    @cached_property
    def _step(self) -> tuple[float, float]:
        """The gain on the latest days less that on the usual ones, and its standard error."""
        latest, latest_error = self._gain(self.latest)
        usual, usual_error = self._gain(self.earliest | self.earlier)
        return latest - usual, float(np.hypot(latest_error, usual_error))

    @cached_property
    def _step_by_trend(self) -> float:
        """The step that would be expected if the gain had kept rising as it did on the usual days."""
        times = self.history.window.log["time"]
        earliest_gain, _ = self._gain(self.earliest)
        earlier_gain, _ = self._gain(self.earlier)
        time_between = times[self.earlier].mean() - times[self.earliest].mean()
        slope = (earlier_gain - earliest_gain) / time_between
        usual = self.earliest | self.earlier
        time_since = times[self.latest].mean() - times[usual].mean()
        return float(slope * time_since)

    def _gain(self, members: Array) -> tuple[float, float]:
        """On these impressions, as a share of the first stage's figure, and its standard error."""
        whole = self.history.window
        bias = self.history.bias
        part = whole.part(members, bias)
        before = self.first_stage.placed_in_part(part, whole, self.by_rank)
        after = self.challenger.placed_in_part(part, whole, self.by_rank)
        weighed = part.weigh(before, after, bias)
        unit = max(abs(weighed.champion), TINY)
        return weighed.lift.value / unit, weighed.lift.error / unit
