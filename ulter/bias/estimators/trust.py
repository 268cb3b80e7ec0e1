"""Trust bias: clicks that a position earns whatever it shows.

Under plain position bias, a better result gains the same share of clicks at every position. Under
trust bias it gains less near the top. A two-parameter family (see `with_trust`) decides whether
the log shows that; if so, each position may then stray from the family.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import pchip_interpolate
from scipy.linalg import block_diag

from ulter.arrays import Array, first_of
from ulter.bias.bias import HIGHEST_ALPHA, Bias, Curves, with_trust
from ulter.bias.cells import knot, randomised_rows
from ulter.bias.estimators.curve import STRAY, Fit, from_top, smooth_prior
from ulter.bias.estimators.relevance_hint import BANDS, probe_and_source, relevance_signal
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import Intervention

FEWEST_CLICKS = 100
LOG_GAINS = np.log(16) * np.linspace(0, 1, 9) ** 1.7  # log(1 + odds); a large log can tell the small ones apart
DECAYS = np.linspace(0.5, 2.5, 4)
EVIDENCE_NEEDED = 20  # the Bayes factor at which trust bias is switched on
# In simulation, lifts vary more than the fitted covariance says; doubling it makes the gate's intervals hold.
CAUTION = 2.0
LONGEST_STEP = 0.5  # in a log rate; beyond it the linear model of a Gauss-Newton step fails


def add_trust(bias: Bias, log: ClickLog, layout: Array) -> Bias:
    """`layout` is each impression's row in the bias."""
    probe, source = probe_and_source(log)
    parts = list(randomised_rows(probe, layout))
    if sum(int(rows.click.sum()) for rows, _ in parts) < FEWEST_CLICKS or not source.clicks:
        return bias
    rows = Rows(*map(np.concatenate, zip(*(rows for rows, _ in parts), strict=True)))
    stratum = pd.factorize(np.concatenate([stratum for _, stratum in parts]))[0]
    signal = relevance_signal(source, rows, stratum, bias.at(np.arange(log.positions[-1] + 1)).alpha, layout)
    if signal.std() < 1e-9:
        return bias
    swapped = log.columns["intervention"][rows.impression] == Intervention.SWAP
    model = _Model(bias, rows, stratum, signal, knot(rows.logged_rank) * swapped, layout[rows.impression])

    coarse = np.array([[model.fit(model.response(gain, decay)).misfit for decay in DECAYS] for gain in LOG_GAINS])
    dispersion = max(coarse.min() / model.freedom, 1.0)
    fine = np.linspace(0, LOG_GAINS[-1], 121), np.linspace(DECAYS[0], DECAYS[-1], 41)
    # On a large log the misfit spans orders of magnitude, and a spline would invent minima between the nodes.
    misfit = (
        pchip_interpolate(DECAYS, pchip_interpolate(LOG_GAINS, coarse, fine[0]), fine[1], axis=1).ravel() / dispersion
    )
    gain, decay = (grid.reshape(-1, 1) for grid in np.meshgrid(*fine, indexing="ij"))
    alpha = with_trust(bias.rate[0], bias.top_rate[0], bias.positions, np.expm1(gain), decay).alpha
    possible = alpha.max(axis=1) <= HIGHEST_ALPHA * bias.rate[0].max()
    gain, decay, alpha, misfit = (gain[possible, 0], decay[possible, 0], alpha[possible], misfit[possible])
    likelihood = np.exp(np.maximum(misfit.min() - misfit, -1400) / 2)
    posterior = likelihood / likelihood.sum()

    if likelihood.mean() >= EVIDENCE_NEEDED * likelihood[0]:
        return _measured(bias, model, posterior @ gain, posterior @ decay, dispersion)
    strength = np.log(alpha / bias.rate[0])[:, :10].mean(axis=1)
    by_strength = np.argsort(strength)
    upper = by_strength[np.searchsorted(np.cumsum(posterior[by_strength]), 0.9)]
    state = "absent" if strength[upper] < np.log(1.5) else "unmeasured"
    return replace(bias, trust=state, trust_bound=(float(np.expm1(gain[upper])), float(decay[upper])))


def _measured(bias: Bias, model: "_Model", gain: float, decay: float, dispersion: float) -> Bias:
    response = model.response(gain, decay)
    # Free along the family, so that its fit is not counted twice, and held close to it otherwise.
    along = np.log([model.response(gain + 0.5, decay), model.response(gain, decay + 0.5)]) - np.log(response)
    prior = along.T @ along + smooth_prior(bias.positions, slope=0.05, bend=0.1) - 9 + STRAY**2 * np.eye(len(response))
    fit = model.fit(response, prior)
    gains = Fit(np.log(fit.response / fit.response[0]), from_top(fit.covariance * dispersion * CAUTION))
    shift = np.exp(fit.shift - fit.shift[0])

    def split(rate: Array, log_gain: Array) -> Curves:
        alpha, mean = rate * np.exp(log_gain), rate * bias.top_rate[:, None]
        # Relevance is known only up to a shift. This is the family's own, unless beta would fall below 0.
        average = np.minimum(bias.top_rate[:, None] * response[0], (mean / alpha).min(axis=-1, keepdims=True))
        return Curves(alpha, mean - alpha * average * (1 - 1e-6))

    alpha, beta = split(bias.rate * shift, gains.theta)
    draws = split(bias.draws.alpha * shift, gains.draws(len(bias.rate))[:, None])
    return replace(bias, alpha=alpha, beta=beta, rate=bias.rate * shift, draws=draws, trust="measured")


class _Fitted(NamedTuple):
    misfit: float
    rates: Array  # by cell
    shift: Array  # the log change to each position's mean rate
    response: Array
    covariance: Array  # of the log response, if that was fitted


class _Model:
    """click rate = rate[position] x (mean relevance + response[position] x relevance above the mean).

    Relevance is a level for each stratum, plus a slope on the signal for each original position.
    """

    def __init__(self, bias: Bias, rows: Rows, stratum: Array, signal: Array, origin: Array, layout: Array) -> None:
        slot = np.minimum(np.searchsorted(bias.positions, knot(rows.position)), len(bias.positions) - 1)
        band = pd.factorize(signal)[0]
        cell, keys = pd.factorize((stratum * len(bias.positions) + slot) * BANDS + band)
        first, self.shown = first_of(cell, len(keys)), np.bincount(cell)
        self.positions, self.slot, self.stratum = bias.positions, slot[first], stratum[first]
        self.origin, self.signal = pd.factorize(origin[first])[0], signal[first]
        self.observed = np.bincount(cell, rows.click) / self.shown
        self.rate, self.mean = bias.rate[layout[first], self.slot], bias.top_rate[layout[first]]
        self.freedom = max(len(keys) - self.stratum.max() - self.origin.max() - len(self.positions), 1)
        self._weigh(self.rate * self.mean)
        self._weigh(
            min((self.fit(self.response(gain, 1.5)) for gain in (0, 0.7, 1.8)), key=lambda fit: fit.misfit).rates
        )

    def response(self, gain: float, decay: float) -> Array:
        return 1 / (1 + np.expm1(gain) * (self.positions / self.positions[0]) ** -decay)

    def _weigh(self, expected: Array) -> None:
        plain = self.rate * self.mean
        expected = np.clip(0.8 * expected + 0.2 * plain, 0.3 * np.minimum(plain, 1), 0.95)
        self.weight = self.shown / (expected * (1 - expected))

    def fit(self, response: Array, stray: Array | None = None) -> _Fitted:
        """Gauss-Newton on weighted squares. Given `stray`, its prior covariance, the log response is fitted too."""
        width, origins = len(self.positions), self.origin.max() + 1
        free = stray is not None
        prior = block_diag(
            np.eye(width) / STRAY**2, 1e-2 * np.eye(origins), *([] if stray is None else [np.linalg.inv(stray)])
        )
        columns = [self.slot, width + self.origin, width + origins + self.slot][: 2 + free]
        values, levels = np.zeros(len(prior)), np.zeros(self.stratum.max() + 1)
        steps = 7 if free else 3
        for step in range(steps + 1):
            shift, slopes, bend = np.split(values, [width, width + origins])
            bent = response * np.exp(bend) if free else response
            rate = self.rate * np.exp(shift)[self.slot]
            level = rate * bent[self.slot]
            above = level * (levels[self.stratum] + slopes[self.origin] * self.signal)
            fitted = rate * self.mean + above
            if step < steps:
                design = [fitted, level * self.signal, above][: 2 + free]
                gram, change, level_change = self._step(columns, design, level, self.observed - fitted, prior, values)
                length = min(
                    1.0, LONGEST_STEP / np.abs(np.delete(change, np.s_[width : width + origins])).max(initial=1e-9)
                )
                values, levels = values + length * change, levels + length * level_change
        misfit = self.weight @ (self.observed - fitted) ** 2 + values @ prior @ values
        return _Fitted(float(misfit), fitted, shift, bent, np.linalg.inv(gram)[-width:, -width:] if free else gram)

    def _step(
        self, columns: list[Array], design: list[Array], level: Array, residual: Array, prior: Array, values: Array
    ) -> tuple[Array, Array, Array]:
        """A cell touches few parameters and one stratum, so the normal equations are sums."""
        size, strata = len(prior), self.stratum.max() + 1
        gram, right, cross = prior.copy(), -prior @ values, np.zeros((strata, size))
        for column, value in zip(columns, design, strict=True):
            weighted = self.weight * value
            right += np.bincount(column, weighted * residual, size)
            cross += np.bincount(self.stratum * size + column, weighted * level, strata * size).reshape(strata, size)
            for other_column, other in zip(columns, design, strict=True):
                gram += np.bincount(column * size + other_column, weighted * other, size**2).reshape(size, size)
        own, own_right = (np.bincount(self.stratum, self.weight * level * part) for part in (level, residual))
        gram -= cross.T @ (cross / own[:, None])
        change = np.linalg.solve(gram, right - cross.T @ (own_right / own))
        return gram, change, (own_right - cross @ change) / own
