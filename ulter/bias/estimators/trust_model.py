"""How well one account of trust bias explains the randomised clicks: weighted least squares, by Gauss-Newton."""

from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.linalg import block_diag

from ulter.arrays import TINY, Array, first_of
from ulter.bias.bias import Bias
from ulter.bias.estimators.convergence import warn_unsettled
from ulter.bias.estimators.curve import STRAY
from ulter.bias.estimators.relevance_hint import BANDS

# A slope on the hint is near 1, so this prior only keeps the equations solvable.
SLOPE_PRECISION = 1e-2
# With the response fixed the model is nearly linear, and only its misfit is wanted.
STEPS_TO_COMPARE = 3
STEPS_TO_MEASURE = 7
LONGEST_STEP = 0.5  # in a log rate; beyond it the linear model of a Gauss-Newton step fails
SETTLED = STRAY / 2  # a last step in a log rate that is well within the prior's doubt
# A cell's variance comes from the best of these members of the family: no, some and strong trust bias.
PILOT_GAINS = (0, 0.7, 1.8)
PILOT_DECAY = 1.5
# Its fitted rate is kept from 0 and 1, where one cell would decide everything.
PILOT_SHARE = 0.8
LEAST_OF_PLAIN = 0.3
HIGHEST_RATE = 0.95


class Probe(NamedTuple):
    """Each array has an entry for each randomised row."""

    stratum: Array
    position: Array
    origin: Array  # the original position in a swap; 0 in a shuffle
    layout: Array
    hint: Array
    weight: Array
    click: Array
    attention: Array  # a row that was looked at with this chance counts as that share of a showing


class TrustFit(NamedTuple):
    """The click rates that one account of trust bias gives, and how badly they fit."""

    misfit: float  # the weighted squares, and the priors' penalty
    rates: Array  # (cells,)
    shift: Array  # (positions,): the log change to each one's mean rate
    response: Array  # (positions,)
    covariance: Array  # (positions, positions), of the log response if that was fitted


class Term(NamedTuple):
    """For one kind of parameter, and by cell: which one the cell depends on, and its rate's derivative in it."""

    parameter: Array
    derivative: Array


class Step(NamedTuple):
    """One Gauss-Newton change to the parameters."""

    values: Array
    levels: Array
    gram: Array  # the information in the values


class TrustModel:
    """A cell is a stratum s, a position k and a band of the hint h. With o its original position,

        click rate = rate[k] x exp(shift[k]) x (mean + response[k] x (level[s] + slope[o] x h))

    `rate` and `mean` are the curve's. The response is 1 everywhere without trust bias, and smaller near the top
    with it. Shifts, slopes and the log response's changes are the `values`, which have priors; levels have none.
    """

    def __init__(self, bias: Bias, probe: Probe) -> None:
        self.positions = bias.positions
        width = len(bias.positions)
        slot = np.minimum(np.searchsorted(bias.positions, probe.position), width - 1)
        cell, keys = pd.factorize(
            (probe.stratum * width + slot) * BANDS + pd.factorize(probe.hint)[0]
        )
        first = first_of(cell, len(keys))
        self.shown = np.bincount(cell, probe.weight * probe.attention)
        self.slot = slot[first]
        self.stratum = probe.stratum[first]
        self.hint = probe.hint[first]
        self.origin = pd.factorize(probe.origin[first])[0]
        self.observed = np.bincount(cell, probe.weight * probe.click) / self.shown
        self.rate = bias.rate[probe.layout[first], self.slot]
        self.mean = bias.top_rate[probe.layout[first]]
        parameters = self.stratum.max() + self.origin.max() + width
        self.freedom = max(len(keys) - parameters, 1)
        # How many rows an unclicked and a clicked one stand for: sum(weight^2) / sum(weight).
        squares = np.bincount(probe.click, probe.weight**2, 2)
        sums = np.bincount(probe.click, probe.weight, 2)
        self.lumps = squares / (sums + TINY)
        self.precision = self._precision(self.rate * self.mean)
        pilots = [self.fit(self.response(gain, PILOT_DECAY)) for gain in PILOT_GAINS]
        self.precision = self._precision(min(pilots, key=lambda fit: fit.misfit).rates)

    def response(self, gain: float, decay: float) -> Array:
        """A member of the family: 1 / (1 + odds x position^-decay), where gain = log(1 + odds)."""
        odds = np.expm1(gain) * (self.positions / self.positions[0]) ** -decay
        return 1 / (1 + odds)

    def _precision(self, fitted: Array) -> Array:
        """1 / variance of each cell's click rate. At the rate p, that is p (1 - p) / shown in a whole log."""
        plain = self.rate * self.mean
        blend = PILOT_SHARE * fitted + (1 - PILOT_SHARE) * plain
        p = np.clip(blend, LEAST_OF_PLAIN * np.minimum(plain, 1), HIGHEST_RATE)
        from_sampling = p * self.lumps[0] + (1 - p) * self.lumps[1]
        return self.shown / (p * (1 - p) * from_sampling)

    def fit(self, response: Array, stray: Array | None = None) -> TrustFit:
        """Given `stray`, the prior covariance of its log, the response is fitted too."""
        width = len(self.positions)
        origins = self.origin.max() + 1
        priors = [np.eye(width) / STRAY**2, SLOPE_PRECISION * np.eye(origins)]
        if stray is not None:
            priors.append(np.linalg.inv(stray))
        prior = block_diag(*priors)
        is_log_rate = np.ones(len(prior), bool)
        is_log_rate[width : width + origins] = False
        values = np.zeros(len(prior))
        levels = np.zeros(self.stratum.max() + 1)
        for _ in range(STEPS_TO_COMPARE if stray is None else STEPS_TO_MEASURE):
            rates, terms, by_level = self._linearised(response, values, levels)
            step = self._step(terms, by_level, self.observed - rates, prior, values)
            longest = np.abs(step.values[is_log_rate]).max()
            length = LONGEST_STEP / max(longest, LONGEST_STEP)
            values = values + length * step.values
            levels = levels + length * step.levels
        if stray is not None and longest > SETTLED:
            warn_unsettled("The estimate of trust bias", STEPS_TO_MEASURE, longest)
        rates = self._linearised(response, values, levels)[0]
        misfit = float(self.precision @ (self.observed - rates) ** 2 + values @ prior @ values)
        if stray is None:
            covariance = np.zeros((width, width))
        else:
            covariance = np.linalg.inv(step.gram)[-width:, -width:]
            response = response * np.exp(values[-width:])
        return TrustFit(misfit, rates, values[:width], response, covariance)

    def _linearised(
        self, response: Array, values: Array, levels: Array
    ) -> tuple[Array, list[Term], Array]:
        """By cell: the click rate, its derivatives in the values, and its derivative in the stratum's level."""
        width = len(self.positions)
        origins = self.origin.max() + 1
        shift, slopes, bend = np.split(values, [width, width + origins])
        rate = self.rate * np.exp(shift)[self.slot]
        if len(bend):
            response = response * np.exp(bend)
        by_level = rate * response[self.slot]
        above_mean = by_level * (levels[self.stratum] + slopes[self.origin] * self.hint)
        rates = rate * self.mean + above_mean
        terms = [Term(self.slot, rates), Term(width + self.origin, by_level * self.hint)]
        if len(bend):
            terms.append(Term(width + origins + self.slot, above_mean))
        return rates, terms, by_level

    def _step(
        self, terms: list[Term], by_level: Array, residual: Array, prior: Array, values: Array
    ) -> Step:
        """Solve [gram, cross'; cross, diag(own)] [values; levels] = [right; own_right].

        A cell touches a few values and one level, so each block is a sum over cells. The levels' block is
        diagonal, and is eliminated first (a Schur complement).
        """
        size = len(prior)
        strata = self.stratum.max() + 1
        gram = prior.copy()
        right = -prior @ values
        cross = np.zeros((strata, size))
        for parameter, derivative in terms:
            weighted = self.precision * derivative
            right += np.bincount(parameter, weighted * residual, size)
            place = self.stratum * size + parameter
            cross += np.bincount(place, weighted * by_level, cross.size).reshape(cross.shape)
            for other in terms:
                pair = parameter * size + other.parameter
                products = np.bincount(pair, weighted * other.derivative, gram.size)
                gram += products.reshape(gram.shape)
        own = np.bincount(self.stratum, self.precision * by_level**2)
        own_right = np.bincount(self.stratum, self.precision * by_level * residual)
        gram -= cross.T @ (cross / own[:, None])
        change = np.linalg.solve(gram, right - cross.T @ (own_right / own))
        return Step(change, (own_right - cross @ change) / own, gram)
