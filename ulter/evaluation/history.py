"""The log up to the end of the holdout, for the checks that need more evidence than the holdout has."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.label import CLICKS
from ulter.evaluation.lift.window import Window
from ulter.logs.log import ClickLog

MOST_ROWS = 2_000_000  # with a tenth of the pages swapped, about 20,000 raised results


@dataclass(frozen=True, eq=False)
class History:
    """The models have learnt from most of it, so it flatters them. A check must allow for that."""

    log: ClickLog  # the holdout, and what came before it
    holdout: ClickLog
    bias: Bias

    @classmethod
    def before(cls, holdout: ClickLog, bias: Bias, earlier: ClickLog | None = None) -> "History":
        """By default, `earlier` is whatever was read with the holdout, and is not later."""
        if earlier is None:
            earlier = holdout.rest()
            if "time" in holdout:
                earlier = earlier.select(earlier["time"] <= holdout["time"].max())
        return cls(holdout.joined(earlier), holdout, bias)

    @cached_property
    def _sample(self) -> ClickLog:
        """Whole queries, so that results still repeat."""
        log = self.log
        if log.order_is_logged.any():
            log = log.select(log.order_is_logged)
        return log.sample(MOST_ROWS, by="query").sample(2 * MOST_ROWS)

    @cached_property
    def window(self) -> Window:
        """It counts clicks; see `Window.counting` for another outcome. `Order.scores` scores it."""
        return Window(self._sample.by_logged_order(), CLICKS, self.bias)

    @cached_property
    def is_held_out(self) -> Array:
        """For each impression of `window`."""
        return np.isin(self._sample.chosen, self.holdout.chosen)
