"""The sums behind `RaiseTest`: each result's clicks in each of the places that chance has put it."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.sparse import csr_array

from ulter.arrays import TINY, Array, centred, combine
from ulter.bias.bias import Bias, extend
from ulter.bias.evidence import evidence_weights
from ulter.evaluation.history import History
from ulter.evaluation.lift.window import Window

FEWEST_SHOWINGS = 5  # for a result to be compared with itself
# A result's appeal is taken half from its own clicks once it should have had this many.
PRIOR_CLICKS = 2
SURE = 0.95  # no chance of a click is taken to be higher
LEAST_NOISE = 1e-9  # what rounding leaves of nothing
CURVE_DRAWS = 30  # enough for a variance that is the smaller part of the whole
RISE_STEPS = 20  # results that do not repeat are grouped by their rise, rounded to a twentieth


@dataclass(frozen=True)
class Placings:
    """What does not depend on the orders that are compared. Arrays are by cell of the window's tally.

    `shown`, `clicks` and `exposure` are (2, cells): before the holdout, and in it.

    Attributes:
        rate: the click rate of an average result there, relative to the top.
        usual_rank: by item, its rank in the logged order.
        result: by item, a code for its result at that rank; -1 if that was shown too seldom to compare with itself.
        strength: the exposure at which a result's own clicks count half.
    """

    window: Window
    bias: Bias
    shown: Array
    clicks: Array
    exposure: Array
    rate: Array
    usual_rank: Array
    result: Array
    appeal_by_rank: Array
    strength: float

    @classmethod
    def of(cls, history: History) -> "Placings | None":
        """None if no page was randomised."""
        if not history.log.randomised.any():
            return None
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
        for sums in (shown, clicks, exposure):
            sums[0] *= repeats[tally.item]
        result[~repeats] = -1
        return cls(
            window,
            bias,
            shown,
            clicks,
            exposure,
            rate,
            usual_rank,
            result,
            appeal_by_rank,
            strength,
        )


class Groups(NamedTuple):
    """Items that have the same appeal, and differ in place by chance.

    Attributes:
        appeal: by group, the clicks for each unit of `Placings.rate` before the holdout, shrunk.
    """

    of_item: Array
    appeal: Array

    @classmethod
    def of(cls, placings: Placings, rise: Array) -> "Groups":
        """`rise` is by item: how much higher a click rate its place has under the challenger."""
        step = np.round(RISE_STEPS * rise).astype(np.int64)
        lifted_alike = placings.usual_rank * (step.max() + 1) + step
        group_key = np.where(placings.result >= 0, placings.result, -1 - lifted_alike)
        of_item = pd.factorize(group_key)[0]

        of_cell = of_item[placings.window.tally.item]
        prior = np.zeros(of_item.max() + 1)
        prior[of_item] = placings.appeal_by_rank[placings.usual_rank]
        appeal = np.bincount(of_cell, placings.clicks[0]) + placings.strength * prior
        appeal /= np.bincount(of_cell, placings.exposure[0]) + placings.strength + TINY
        return cls(of_item, appeal)


@dataclass(frozen=True)
class Cells:
    """Sums for each item and place that bears on the test. A `group` here is one of `Groups`, in one layout.

    `shown` and `clicks` are (2, cells): before the holdout, and in it.
    """

    bias: Bias
    group: Array
    layout: Array
    position: Array
    attention: Array
    shown: Array
    clicks: Array
    rate: Array  # the click rate of an average result there, relative to the top
    appeal: Array
    promise: Array

    @classmethod
    def of(cls, placings: Placings, groups: Groups, promise: Array) -> "Cells":
        """`promise` is by item. Only groups that have some, and that the holdout has shown, bear on the test."""
        tally = placings.window.tally
        of_cell = groups.of_item[tally.item]
        is_lifted = np.bincount(groups.of_item, promise) > 0
        is_held_out = np.bincount(of_cell, placings.shown[1]) > 0
        kept = np.flatnonzero((is_lifted & is_held_out)[of_cell])

        group = of_cell[kept] * (int(tally.layout.max()) + 1) + tally.layout[kept]
        shown = placings.shown.take(kept, axis=1)
        # A result may be lifted by more in one list than in another, and its mean is what its total can have decided.
        own_promise = promise[tally.item[kept]]
        mean_promise = own_promise - centred(own_promise, group, shown.sum(axis=0))
        return cls(
            bias=placings.bias,
            group=group,
            layout=tally.layout[kept],
            position=tally.position[kept],
            attention=tally.attention[kept],
            shown=shown,
            clicks=placings.clicks.take(kept, axis=1),
            rate=placings.rate[kept],
            appeal=groups.appeal[of_cell[kept]],
            promise=mean_promise,
        )

    def shortfall(self) -> tuple[float, float]:
        """With its standard error, which includes the doubt in the curve, and is infinite if nothing is known."""
        if not len(self.group):
            return 0.0, np.inf
        positions = np.arange(self.position.max() + 1)
        fitted = self.bias.at(positions)
        drawn = self.bias.at(positions, draws=True)
        chance = np.clip(self.appeal * self.rate * self.attention, 0, SURE)
        variance = self.shown * chance * (1 - chance)
        looked = self.shown * self.attention
        height = centred(self.rate, self.group, looked.sum(axis=0))

        contrast = self._contrast(looked * fitted.alpha[self.layout, self.position], variance)
        # A group counts by its signal over its noise, as one with few pages in the holdout has a noisy contrast.
        signal = self._by_group(contrast * looked * height)
        noise = self._by_group(contrast**2 * looked * self.rate)
        weight = contrast * self.promise * (signal / np.maximum(noise, LEAST_NOISE))[self.group]
        information = np.sum(weight * looked * height * self.promise)
        if information < LEAST_NOISE:
            return 0.0, np.inf

        alphas = np.concatenate([fitted.alpha[None], drawn.alpha[:CURVE_DRAWS]])
        betas = np.concatenate([fitted.beta[None], drawn.beta[:CURVE_DRAWS]])
        expected = self._expected(weight, alphas, betas)
        doubt = np.sum(weight**2 * variance) + np.var(expected[1:])
        missing_clicks = expected[0] - np.sum(weight * self.clicks)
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

    def _expected(self, weight: Array, alphas: Array, betas: Array) -> Array:
        """For each curve: the sum of weight x clicks, if each group's clicks were shared out by that curve.

        `alphas` and `betas` are (curves, layouts, positions).
        """
        # Most groups have no weight, and those that have are summed by place once for all the curves.
        has_weight = self._by_group(np.abs(weight)) > 0
        cells = np.flatnonzero(has_weight[self.group])
        row = (np.cumsum(has_weight) - 1)[self.group[cells]]
        place = self.layout[cells] * alphas.shape[2] + self.position[cells]
        shape = (has_weight.sum(), alphas[0].size)
        looked = self.shown[:, cells] * self.attention[cells]
        looked_at = csr_array((looked.sum(axis=0), (row, place)), shape)
        weighted = csr_array(((weight[:, cells] * looked).sum(axis=0), (row, place)), shape)
        clicks = self._by_group(self.clicks)[has_weight]

        expected = []
        for alpha, beta in zip(map(np.ravel, alphas), map(np.ravel, betas), strict=True):
            relevance = (clicks - looked_at @ beta) / np.maximum(looked_at @ alpha, TINY)
            expected.append(relevance @ (weighted @ alpha) + np.sum(weighted @ beta))
        return np.array(expected)
