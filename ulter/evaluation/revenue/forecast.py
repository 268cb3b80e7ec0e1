"""The change in conversions and value that a challenger will bring, once every order has come.

A holdout has few orders, and its dearest may still be to come. So the forecast is the holdout's change in clicks,
times the change in what a click earns over every complete day of the log. The models have learnt from those days'
clicks, which flatters their clicks and their orders alike, and so leaves that ratio alone.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array
from ulter.bias.evidence import people
from ulter.bias.label import CLICKS, CONVERSIONS, VALUE, Label
from ulter.evaluation.history import History
from ulter.evaluation.orders import Order
from ulter.evaluation.revenue.arrivals import Conversions
from ulter.evaluation.revenue.earnings import Earnings, Ratio

OUTCOMES = {"conversion": CONVERSIONS, "value": VALUE}
FEWEST_ORDERS = 20  # fewer give no interval worth the name
MOST_SHORTFALL = 10  # a band with under a tenth of its orders cannot speak for the rest
FEW_BLANKS = 0.02  # of the orders; so few without a value do not make a holdout short
DEAR = 10  # times the mean value: what a blank one may turn out to be


@dataclass(frozen=True)
class Forecast:
    """The change in one outcome, as a share of the rival's."""

    share: float
    error: float
    orders: int  # that it rests on
    rivals: float  # the rival's outcome for one impression

    def bound(self, chance: float) -> float:
        """The share that the true one is below with this chance."""
        return self.share + self.error * float(stats.t.ppf(chance, self.orders - 1))


@dataclass(frozen=True, eq=False)
class Forecaster:
    """One challenger against one rival. An outcome is "conversion" or "value"."""

    history: History
    label: Label  # what the challenger has learnt from
    challenger: Order
    rival: Order
    click_change: float  # in the holdout, as a share of the rival's clicks

    @cached_property
    def outcomes(self) -> list[str]:
        """Those that the log has."""
        if not self.history.log.has_conversions or not len(self._orders.value):
            return []
        return [outcome for outcome, label in OUTCOMES.items() if label.is_in(self.history.log)]

    def is_short(self, outcome: str) -> bool:
        """Whether the holdout lacks some of this outcome."""
        is_held_out = self.history.is_held_out
        orders = self._orders
        is_blank = orders.value[is_held_out[orders.impression]] == 0
        has_blanks = outcome == "value" and is_blank.sum() > FEW_BLANKS * len(is_blank)
        return bool(has_blanks or not self._complete[outcome][is_held_out].all())

    def forecasts(self, outcome: str) -> list[Forecast]:
        """One for each way in which blank values could turn out, and none if there are too few orders."""
        orders = self._orders
        # Earlier orders flatter a challenger that has learnt from them.
        is_learnt = outcome in self.label.parts or not self.label.click
        part = self.history.is_held_out if is_learnt else self._complete[outcome]
        is_known = part[orders.impression]
        if outcome == "value":
            is_known = is_known & (orders.value > 0)
        if is_known.sum() < FEWEST_ORDERS:
            return []

        worths = [self._each_once]
        if outcome == "value":
            dear = DEAR * orders.value[is_known].mean()
            worths = [orders.value, np.where(is_known, orders.value, dear)]
        estimate = self._from_the_holdout if is_learnt else self._from_complete_days
        ratios = [estimate(outcome, worth) for worth in worths]
        count = int(is_known.sum())
        return [
            Forecast(ratio.value - 1, self._error(ratio), count, ratio.rivals)
            for ratio in ratios
            if ratio
        ]

    def _from_the_holdout(self, outcome: str, worth: Array) -> Ratio | None:
        """The orders that have come stand in for those of their band that have not."""
        if not self.is_short(outcome):
            return self._holdout.sales(worth)
        shortfalls = self._orders.shortfalls(self.history.is_held_out, self._complete[outcome])
        if shortfalls[self._orders.value > 0].max(initial=0) > MOST_SHORTFALL:
            return None
        return self._holdout.sales(worth * np.minimum(shortfalls, MOST_SHORTFALL))

    def _from_complete_days(self, outcome: str, worth: Array) -> Ratio | None:
        """Their change, scaled by how far they overstate the change in what the challenger has learnt from."""
        days = self._earnings(self._complete[outcome])
        if self.label == CLICKS:
            clicks = self._holdout.clicks()._replace(value=1 + self.click_change)
            return days.sales(worth).over(days.clicks()).times(clicks)
        conversions = self._from_the_holdout("conversion", self._each_once)
        if conversions is None:
            return None
        return days.sales(worth).over(days.sales(self._each_once)).times(conversions)

    def _error(self, ratio: Ratio) -> float:
        """People are the independent units. Queries are not, since the same ones will be asked tomorrow."""
        by_person = np.bincount(self._person, ratio.influence)
        return ratio.value * float(np.linalg.norm(by_person))

    def _earnings(self, part: Array) -> Earnings:
        window = self.history.window
        return Earnings(
            self._orders,
            self.history.bias,
            self.challenger.ranks(window),
            self.rival.ranks(window),
            part,
        )

    @cached_property
    def _holdout(self) -> Earnings:
        return self._earnings(self.history.is_held_out)

    @cached_property
    def _orders(self) -> Conversions:
        return Conversions.of(self.history.window)

    @property
    def _each_once(self) -> Array:
        return np.ones(len(self._orders.value))

    @cached_property
    def _complete(self) -> dict[str, Array]:
        return {outcome: self._orders.complete(outcome) for outcome in self.outcomes}

    @cached_property
    def _person(self) -> Array:
        return pd.factorize(people(self.history.window.log))[0]
