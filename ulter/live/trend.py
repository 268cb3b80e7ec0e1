"""Notice within hours that a result's appeal has changed. Memory, which holds weeks of clicks, would take weeks."""

import math

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
from ulter.scoring import pair_keys
from ulter.state.correction import Showings
from ulter.state.fading import FadingSums
from ulter.state.signal import MOST_KEYS

HALF_LIFE_DAYS = 0.5
ODDS_OF_A_CHANGE = 0.02  # before the latest clicks are known
FEWEST_CLICKS = 1.0  # expected or seen; with fewer, nothing has been shown either way


class Trend:
    """The last day's clicks and exposure, for each query and result."""

    def __init__(self) -> None:
        self._sums = FadingSums(2, HALF_LIFE_DAYS)

    def update(self, showings: Showings) -> None:
        values = np.column_stack([showings.clicks, showings.exposure])
        self._sums.add(pair_keys(showings.query, showings.doc), values, showings.time)
        self._sums.keep_at_most(MOST_KEYS)

    def read(self, keys: Array) -> Array:
        """(keys, 2) of clicks and exposure."""
        return self._sums.read(keys)


def changes_in(sums: Array, relevance: Array, mean_relevance: float) -> Array:
    """What to add to each result's `relevance`, which must be above 0, given the `sums` that `Trend.read` gave.

    Either nothing has changed, or the result has a new relevance, drawn from an exponential with the site's mean.
    With clicks taken as Poisson, that gives the chance of a change, and the new relevance if there was one.
    """
    changes = np.zeros(len(relevance))
    _fill_changes(sums, relevance, mean_relevance, changes)
    return changes


@kernel()
def _fill_changes(sums: Array, relevance: Array, mean_relevance: float, changes: Array) -> None:
    for row in range(len(relevance)):
        clicks = max(sums[row, 0], 0.0)
        exposure = max(sums[row, 1], 0.0)
        if max(clicks, exposure * relevance[row]) <= FEWEST_CLICKS:
            continue
        evidence = exposure + 1 / mean_relevance
        if_same = clicks * math.log(relevance[row]) - exposure * relevance[row]
        if_changed = (
            math.lgamma(clicks + 1) - math.log(mean_relevance) - (clicks + 1) * math.log(evidence)
        )
        odds = ODDS_OF_A_CHANGE * math.exp(min(if_changed - if_same, 50.0))
        changes[row] = odds / (1 + odds) * ((clicks + 1) / evidence - relevance[row])
