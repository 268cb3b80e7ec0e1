"""What two rankings of the same lists would have earned, on some of a window's impressions."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulter.arrays import TINY, Array
from ulter.bias.bias import Bias
from ulter.bias.feedback import Response, responses
from ulter.bias.label import CLICKS, CONVERSIONS
from ulter.evaluation.lift.changes import is_shown
from ulter.evaluation.lift.window import Window
from ulter.evaluation.revenue.arrivals import Conversions


class Ratio(NamedTuple):
    """The challenger's total of an outcome over the rival's."""

    value: float
    influence: Array  # (impressions,): each one's part in the error of the ratio's logarithm
    rivals: float  # the rival's total for one impression

    def times(self, other: "Ratio") -> "Ratio":
        return Ratio(self.value * other.value, self.influence + other.influence, self.rivals)

    def over(self, other: "Ratio") -> "Ratio":
        return Ratio(self.value / other.value, self.influence - other.influence, self.rivals)


@dataclass(frozen=True, eq=False)
class Earnings:
    """`challenger` and `rival` are the two orders' `Window.ranks`."""

    orders: Conversions
    bias: Bias
    challenger: Array
    rival: Array
    part: Array  # (impressions,): which ones count

    def clicks(self) -> Ratio:
        tally = self._window.tally
        (response,) = responses(self._window.log, self.bias, CLICKS)
        out_of_trust = tally.at(response.beta)
        totals = [
            tally.by_impression(pull, "click") + tally.by_impression((1 - pull) * out_of_trust)
            for pull in self._pulls(response)
        ]
        return self._ratio(*totals)

    def sales(self, worth: Array) -> Ratio:
        """`worth` is what each order counts for."""
        orders = self.orders
        totals = [
            np.bincount(orders.impression, worth * pull[orders.cell], len(self.part))
            for pull in self._order_pulls
        ]
        return self._ratio(*totals)

    @property
    def _window(self) -> Window:
        return self.orders.window

    @cached_property
    def _weight(self) -> Array:
        return self._window.weight * self.part

    @cached_property
    def _order_pulls(self) -> list[Array]:
        return self._pulls(responses(self._window.log, self.bias, CONVERSIONS)[0])

    def _pulls(self, response: Response) -> list[Array]:
        """For the challenger and the rival, (cells,): how many hits it would get for each one that was logged."""
        window = self._window
        tally = self._window.tally.reweighted(self._weight)
        exposure = tally.by_item(tally.shown * tally.at(response.alpha))
        exposure[exposure == 0] = np.inf
        traffic = np.bincount(window.impression_list, self._weight)[window.list_of]
        slots = np.minimum(window.slots, response.alpha.shape[1] - 1)
        by_rank = response.alpha[0, slots] * self.bias.reach(slots) * is_shown(window)
        return [
            (traffic * window.placed_at(ranks, by_rank) / exposure)[tally.item]
            for ranks in (self.challenger, self.rival)
        ]

    def _ratio(self, ours: Array, theirs: Array) -> Ratio:
        our_total = max(float(self._weight @ ours), TINY)
        their_total = max(float(self._weight @ theirs), TINY)
        influence = self._weight * (ours / our_total - theirs / their_total)
        return Ratio(
            our_total / their_total, influence, their_total / max(self._weight.sum(), TINY)
        )
