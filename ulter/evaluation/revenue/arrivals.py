"""Which days of a log are short of orders, because they were not recorded or have not had time to arrive.

A click table does not say when an order came. But orders that are still to come show as fewer orders for each click on
the latest days, and dear orders take longest, so each band of value is looked at apart.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulter.arrays import TINY, Array
from ulter.evaluation.lift.window import Window
from ulter.sources.schema import DAY

BAND_EDGES = (1 / 3, 2 / 3, 0.9)  # quantiles of the orders' values
CLEAR = 3.0  # standard deviations, for a shortage that is no accident
NEARLY_ALL = 0.9  # of the usual orders for each click; days with more are complete
HARDLY_ANY = 0.25  # of the same; with fewer, orders were not being recorded
# Of the recorded days' clicks. A fall that began earlier is the shop's new normal.
LEAST_KEPT = 1 / 3
LEAST_PERIODS = 14  # a log of fewer days is cut into this many periods


@dataclass(frozen=True, eq=False)
class Conversions:
    """The orders that were placed in a window. Arrays have an entry for each."""

    window: Window
    impression: Array
    cell: Array
    value: Array  # 0 where it is blank

    @classmethod
    def of(cls, window: Window) -> "Conversions":
        return cls(window, *window.tally.each_conversion())

    @cached_property
    def band(self) -> Array:
        """0 for an order with no value, and then from the cheapest up."""
        is_valued = self.value > 0
        if not is_valued.any():
            return np.zeros(len(self.value), np.intp)
        edges = np.quantile(self.value[is_valued], BAND_EDGES)
        return np.where(is_valued, 1 + np.searchsorted(edges, self.value), 0)

    @cached_property
    def weight(self) -> Array:
        """Sample weights, scaled so that their sum varies as a count would."""
        weight = self.window.weight[self.impression]
        return weight * weight.sum() / max(float(weight @ weight), TINY)

    @cached_property
    def clicks(self) -> Array:
        """(impressions,): the chances that there were to order."""
        return self.window.log["clicks"] * self.window.weight

    def complete(self, outcome: str) -> Array:
        """(impressions,): whether it is from a day that has about all of its "conversion" or "value"."""
        times = self.window.log.times
        if times is None:
            return np.ones(len(self.clicks), bool)
        age = times.max() - times
        period = age // np.clip(age.max() // LEAST_PERIODS, 1, DAY)  # 0 is the latest
        clicks = np.bincount(period, self.clicks)

        def by_period(chosen: Array) -> Array:
            return np.bincount(period[self.impression], self.weight * chosen, len(clicks))

        counts = self.value > 0 if outcome == "value" else np.ones(len(self.value))
        counted = by_period(counts)
        valued_bands = np.unique(self.band[self.band > 0])
        bands = [by_period(self.band == band) for band in valued_bands]
        is_complete = _recorded(counted, clicks)
        watched = np.array([counted, *bands] if outcome == "value" else [counted])
        is_complete[: _unripe_periods(watched * is_complete, clicks * is_complete)] = False
        return is_complete[period]

    def shortfalls(self, part: Array, complete: Array) -> Array:
        """For each order: how many times more of its band a click brings on `complete` days than in `part`."""

        def rates(impressions: Array) -> Array:
            orders = np.bincount(self.band, self.weight * impressions[self.impression])
            return orders / max(float(self.clicks @ impressions), TINY)

        return (rates(complete) / np.maximum(rates(part), TINY))[self.band]


def _recorded(orders: Array, clicks: Array) -> Array:
    """(periods,): all but those with clearly too few orders for any to have been recorded as usual."""
    has_orders = orders > 0
    expected = clicks * orders.sum() / max(float(clicks @ has_orders), TINY)
    is_clearly_short = expected - orders > CLEAR * np.sqrt(expected)
    return ~(is_clearly_short & (orders < HARDLY_ANY * expected))


def _unripe_periods(orders: Array, clicks: Array) -> int:
    """How many of the latest periods to leave out, so that no band's orders fall away in the rest.

    `orders` is (bands, periods). The clearest fall is cut off, and then the rest is searched again.
    """
    least_clicks = LEAST_KEPT * clicks.sum()
    unripe = 0
    while True:
        later_clicks = np.cumsum(clicks[unripe:])
        later_orders = np.cumsum(orders[:, unripe:], axis=1)
        all_clicks = later_clicks[-1]
        all_orders = later_orders[:, -1:]
        share = later_clicks / max(all_clicks, TINY)
        shortage = (share * all_orders - later_orders) / np.sqrt(
            all_orders * share * (1 - share) + TINY
        )
        is_large = later_orders * (1 - share) < NEARLY_ALL * (all_orders - later_orders) * share
        leaves_enough = all_clicks - later_clicks >= least_clicks
        clearest = (shortage * is_large * leaves_enough).max(axis=0)
        if clearest.max() < CLEAR:
            return unripe
        unripe += int(clearest.argmax()) + 1
