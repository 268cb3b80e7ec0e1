"""Fit log examination by position: a Poisson likelihood, shrunk toward a smooth curve."""

from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from ulter.arrays import Array
from ulter.bias.cells import Cells

DRAWS = 256
# How far one position strays from the smooth curve, as a Student-t: a real step, such as a rising
# last slot, loosens its own prior and survives, while a position with no evidence follows the rest.
STRAY, STRAY_FREEDOM = 0.1, 3


class Likelihood(Protocol):
    clicks: Array  # by position

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        """The gradient and the information in log examination, with relevance profiled out."""

    def noise(self, theta: Array) -> Array:
        """The covariance of that gradient, as the data show it."""


class Stratified:
    """clicks ~ Poisson(shown x exp(theta[position]) x a free rate for each stratum)."""

    def __init__(self, cells: Cells, positions: Array) -> None:
        self.cells, self.slot = cells, np.searchsorted(positions, cells.position)
        self.stratum, strata = pd.factorize(cells.stratum)
        self.shown = sp.csr_array((cells.shown, (self.stratum, self.slot)), (len(strata), len(positions)))
        self.totals = np.bincount(self.stratum, cells.clicks)
        self.clicks = np.bincount(self.slot, cells.clicks, len(positions))

    def shares(self, theta: Array) -> sp.csr_array:
        """How each stratum's clicks are expected to fall over the positions."""
        exposure = self.shown @ sp.diags_array(np.exp(theta))
        return sp.diags_array(1 / exposure.sum(axis=1)) @ exposure

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        shares = self.shares(theta)
        expected = sp.diags_array(self.totals) @ shares
        by_position = expected.sum(axis=0)
        return self.clicks - by_position, np.diag(by_position) - (shares.T @ expected).toarray()

    def noise(self, theta: Array) -> Array:
        # Clicks are not Poisson: they are 0 or 1, and one user's go together. Clusters measure both.
        cells, rate = self.cells, self.totals / (self.shown @ np.exp(theta))
        residual = cells.clicks - cells.shown * np.exp(theta)[self.slot] * rate[self.stratum]
        clusters, (strata, width) = cells.cluster.max() + 1, self.shown.shape
        scores = sp.csr_array((residual, (cells.cluster, self.slot)), (clusters, width))
        scores -= sp.csr_array((residual, (cells.cluster, self.stratum)), (clusters, strata)) @ self.shares(theta)
        return (scores.T @ scores).toarray()

    def connected(self) -> Array:
        """The positions that shared strata link, directly or through others, to the highest one."""
        component = connected_components(self.shown.T @ self.shown, directed=False)[1]
        return component == component[np.argmax(self.shown.sum(axis=0) > 0)]


class Fit(NamedTuple):
    """Log examination relative to the top position."""

    theta: Array
    covariance: Array

    def draws(self, seed: int) -> Array:
        """Normal draws whose sample covariance is exact, so that intervals carry no sampling noise."""
        noise = np.random.default_rng(seed).standard_normal((DRAWS, len(self.theta)))
        noise = np.linalg.qr(noise - noise.mean(axis=0))[0] * np.sqrt(DRAWS)
        values, vectors = np.linalg.eigh(self.covariance)
        draws = self.theta + noise @ (vectors * np.sqrt(np.maximum(values, 0))) @ vectors.T
        return draws - draws[:, :1]


def smooth_prior(positions: Array, *, slope: float = 1.0, bend: float = 0.3) -> Array:
    """The covariance of a free level, a power law and a slow bend in log position."""
    x = np.log(positions.astype(float) / positions[0])
    return 9 + slope**2 * np.outer(x, x) + bend**2 * np.exp(-(np.subtract.outer(x, x) ** 2))


def from_top(covariance: Array) -> Array:
    return covariance - covariance[:1] - covariance[:, :1] + covariance[0, 0]


def fit_curve(likelihood: Likelihood, positions: Array, toward: Fit | None = None) -> Fit:
    """`toward` is the pooled curve, for a layout's own."""
    if toward is None:
        mean, smooth = (-0.7 * np.log(positions.astype(float) / positions[0]), smooth_prior(positions))
    else:
        mean, smooth = (toward.theta, smooth_prior(positions, slope=0.25, bend=0.1) + toward.covariance)
    theta, stray = mean.copy(), np.full(len(positions), STRAY**2)
    for _ in range(100):
        gradient, information = likelihood.derivatives(theta)
        precision = np.linalg.inv(smooth + np.diag(stray))
        inverse = np.linalg.inv(information + precision)
        step = inverse @ (gradient - precision @ (theta - mean))
        theta += step / max(np.abs(step).max(), 1)
        strayed = stray * (precision @ (theta - mean))
        unsure = stray - stray**2 * np.diag(precision - precision @ inverse @ precision)
        before, stray = (stray, (STRAY_FREEDOM * STRAY**2 + strayed**2 + unsure) / (STRAY_FREEDOM + 1))
        if np.abs(step).max() < 1e-5 and np.allclose(before, stray, rtol=1e-2):
            break
    # Residuals understate the noise where clicks are few, so the model's own figure is added there.
    scarce = np.sqrt(3 / (3 + likelihood.clicks))
    noise = likelihood.noise(theta) + information * np.outer(scarce, scarce)
    return Fit(theta - theta[0], from_top(inverse @ (noise + precision) @ inverse))
