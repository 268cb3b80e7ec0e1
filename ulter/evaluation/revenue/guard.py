"""Whether a challenger may be promoted unattended, as far as conversions and their value go.

A holdout has few orders, and its dearest may still be to come. So the change in money is forecast as the holdout's
change in clicks, times the change in what a click earns over every complete day of the log. The models have learnt
from those days' clicks, which flatters their clicks and their orders alike, and so leaves that ratio alone.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array
from ulter.bias.evidence import people
from ulter.bias.label import CONVERSIONS, VALUE, Label
from ulter.evaluation.history import History
from ulter.evaluation.revenue.arrivals import Orders
from ulter.evaluation.revenue.earnings import Earnings, Ratio
from ulter.evaluation.verdict import Estimate

OUTCOMES = {"conversion": CONVERSIONS, "value": VALUE}
LARGE_LOSS = 0.1  # a loss of this share must be ruled out
RISK = 0.05  # the chance of ruling it out wrongly
SHOWN_TAIL = 0.025  # as in the verdict's other intervals
FEWEST_ORDERS = 20  # fewer give no interval worth the name
MOST_SHORTFALL = 10  # a band with under a tenth of its orders cannot speak for the rest
FEW_BLANKS = 0.02  # of the orders; so few without a value do not make a holdout short
DEAR = 0.9  # the quantile of values that a blank one may turn out to have


@dataclass(frozen=True)
class Forecast:
    """The change in one outcome, as a share of the rival's."""

    share: float
    error: float
    orders: int
    rivals: float  # for one impression

    def bound(self, chance: float) -> float:
        return self.share + self.error * float(stats.t.ppf(chance, self.orders - 1))


@dataclass(frozen=True, eq=False)
class RevenueGuard:
    """One challenger against one rival. Scores are for the items of `history.window`; None is the logged order."""

    history: History
    label: Label
    protect: Sequence[str]
    challenger: Array | None
    rival: Array | None

    def corrected(self, changes: list[Estimate]) -> list[Estimate]:
        """The holdout's changes. One that it is short of orders for is replaced by its forecast, or left out."""
        short = {OUTCOMES[outcome].noun: outcome for outcome in self._complete if self._is_short(outcome)}
        kept = [change for change in changes if change.name not in short]
        for noun, outcome in short.items():
            if forecasts := self._forecasts(outcome):
                rivals = forecasts[0].rivals
                low = min(forecast.bound(SHOWN_TAIL) for forecast in forecasts)
                high = max(forecast.bound(1 - SHOWN_TAIL) for forecast in forecasts)
                ours = rivals * (1 + min(forecast.share for forecast in forecasts))
                kept.append(Estimate(noun, rivals, ours, rivals * low, rivals * high, self._is_protected(outcome)))
        names = ["clicks", CONVERSIONS.noun, VALUE.noun]
        return sorted(kept, key=lambda change: names.index(change.name))

    def objection(self, rival: str) -> str | None:
        """Why a person must decide, if one must."""
        for outcome in reversed(self._complete):
            if self._is_protected(outcome) and (doubt := self._doubt(outcome, rival)):
                return f"{doubt} Promote by hand, train on that `label`, or accept this with `protect` under [gate]."
            is_the_label = self.label == OUTCOMES[outcome]
            if is_the_label and self._is_short(outcome) and not self._clearly_gains(outcome):
                return (
                    f"The holdout is short of {self.label.noun}, as when orders come late or values are blank. "
                    f"Allowing for that, it is not clear that the challenger beats {rival}. Check how orders are "
                    "logged, or raise holdout_days."
                )
        return None

    def _clearly_gains(self, outcome: str) -> bool:
        lows = [forecast.bound(SHOWN_TAIL) for forecast in self._forecasts(outcome)]
        return min(lows, default=0) > 0

    def _doubt(self, outcome: str, rival: str) -> str | None:
        noun, forecasts = OUTCOMES[outcome].noun, self._forecasts(outcome)
        if not forecasts:
            return f"The log has too few complete orders to tell whether the challenger loses {noun} against {rival}."
        if all(forecast.share >= 0 and forecast.bound(RISK) > -LARGE_LOSS for forecast in forecasts):
            return None
        worst = min(forecasts, key=lambda forecast: forecast.bound(RISK))
        return (
            f"The challenger may lose {noun} against {rival}: {worst.share:+.1%} ({worst.bound(SHOWN_TAIL):+.1%} to "
            f"{worst.bound(1 - SHOWN_TAIL):+.1%}), going by {worst.orders:,} orders."
        )

    def _is_protected(self, outcome: str) -> bool:
        return bool(self.label.click) and outcome in self.protect

    @cached_property
    def _orders(self) -> Orders:
        return Orders.of(self.history.window)

    @cached_property
    def _complete(self) -> dict[str, Array]:
        """For each outcome that the log has: which impressions are not short of it."""
        recorded = [outcome for outcome, label in OUTCOMES.items() if label.is_in(self.history.log)]
        if not recorded or not len(self._orders.value):
            return {}
        return {outcome: self._orders.complete(outcome) for outcome in recorded}

    def _is_short(self, outcome: str) -> bool:
        """Whether the holdout lacks some of this outcome."""
        is_held_out, orders = self.history.is_held_out, self._orders
        is_blank = orders.value[is_held_out[orders.impression]] == 0
        has_blanks = outcome == "value" and is_blank.sum() > FEW_BLANKS * len(is_blank)
        return bool(has_blanks or not self._complete[outcome][is_held_out].all())

    def _forecasts(self, outcome: str) -> list[Forecast]:
        """One for each way in which blank values could turn out, and none if there are too few orders."""
        orders, complete = self._orders, self._complete[outcome]
        holdout = Earnings(orders, self.history.bias, self.challenger, self.rival, self.history.is_held_out)
        each_once = np.ones(len(orders.value))
        is_learnt = outcome in self.label.parts  # then earlier orders flatter the challenger, and cannot be used
        evidence = holdout if is_learnt else replace(holdout, part=complete)
        is_evidence = evidence.part[orders.impression]
        is_known = is_evidence & (orders.value > 0) if outcome == "value" else is_evidence
        if is_known.sum() < FEWEST_ORDERS:
            return []
        worths = [each_once]
        if outcome == "value":
            dear = np.quantile(orders.value[is_known], DEAR)
            worths = [orders.value, np.where(is_known, orders.value, dear)]

        if not is_learnt:
            growth = self._learnt_change(holdout).over(self._learnt_change(evidence))
            ratios = [evidence.sales(worth).times(growth) for worth in worths]
        elif not self._is_short(outcome):
            ratios = [holdout.sales(worth) for worth in worths]
        else:
            # The orders that have come stand in for those of their band that have not.
            shortfalls = orders.shortfalls(holdout.part, complete)
            if shortfalls[orders.value > 0].max() > MOST_SHORTFALL:
                return []
            ratios = [holdout.sales(worth * shortfalls * is_evidence) for worth in worths]
        return [Forecast(ratio.value - 1, self._error(ratio), int(is_known.sum()), ratio.rivals) for ratio in ratios]

    def _learnt_change(self, earnings: Earnings) -> Ratio:
        """The change in what the challenger was trained on, which days that it has learnt from overstate."""
        if self.label.click and not self.label.conversion:
            return earnings.clicks()
        return earnings.sales(np.ones(len(self._orders.value)))

    def _error(self, ratio: Ratio) -> float:
        """People are the independent units. Queries are not, since the same ones will be asked tomorrow."""
        by_person = np.bincount(self._person, ratio.influence)
        return ratio.value * float(np.linalg.norm(by_person))

    @cached_property
    def _person(self) -> Array:
        return pd.factorize(people(self.history.window.log))[0]
