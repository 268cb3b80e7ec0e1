"""Fit log examination by position: a Poisson likelihood, shrunk toward a smooth curve."""

from typing import NamedTuple, Protocol

import numpy as np
import pandas as pd
import scipy.sparse as sp
from scipy.sparse.csgraph import connected_components

from ulter.arrays import Array
from ulter.bias.cells import Cells
from ulter.bias.estimators.convergence import warn_unsettled
from ulter.bias.evidence import evidence_scale

# Of the curve; more than there are pooled positions, so that their covariance can be exact.
DRAWS = 256
# How far one position strays from the smooth curve, as a Student-t: a real step, such as a rising
# last slot, loosens its own prior and survives, while a position with no evidence follows the rest.
STRAY = 0.1
STRAY_FREEDOM = 3
# The prior's centre is position^-0.7; its spread of 1 takes in flat and steep curves.
USUAL_EXPONENT = 0.7
# how far a layout's curve is expected to be from the pooled one
LAYOUT_SLOPE = 0.25
LAYOUT_BEND = 0.1
MOST_STEPS = 100
# a step in log examination, and a relative one in a stray's variance
SETTLED = 1e-5
STRAY_SETTLED = 1e-2
# At a position with this many, half of the model's own noise is added to the measured noise.
FEW_CLICKS = 3


class Likelihood(Protocol):
    """What `fit_curve` needs from an estimator: how well a curve explains the clicks."""

    clicks: Array  # by position

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        """The gradient and the information in log examination, with relevance profiled out."""

    def noise(self, theta: Array) -> Array:
        """The covariance of that gradient, as the data show it."""


class Stratified:
    """clicks ~ Poisson(shown x exp(theta[position]) x a free rate for each stratum).

    At its best, a stratum's rate spreads its clicks over the positions in proportion to shown x exp(theta), so
    the rates drop out. The strata are those of Joachims et al. (WSDM 2017) for swaps, and of Agarwal et al.
    (WSDM 2019) for harvesting.

    A log that keeps its clicked impressions more readily ties a small stratum's exposure D = sum of shown x
    exp(theta) to its clicks, and dividing by D then steepens the curve. So each stratum counts D / (D + `damping`)
    times: the small ones are divided by nearly a constant, as in a sum of Mantel and Haenszel's cross-products.
    """

    def __init__(self, cells: Cells, positions: Array, damping: float = 0.0) -> None:
        self.cells = cells
        self.slot = np.searchsorted(positions, cells.position)
        self.damping = damping
        self.stratum, strata = pd.factorize(cells.stratum)
        shape = (len(strata), len(positions))
        self.shown = sp.csr_array((cells.shown, (self.stratum, self.slot)), shape)
        self.totals = np.bincount(self.stratum, cells.clicks)
        self.clicks = np.bincount(self.slot, cells.clicks, len(positions))

    def shares(self, theta: Array) -> sp.csr_array:
        """(strata, positions): how each stratum's clicks are expected to fall over the positions."""
        exposure = self.shown @ sp.diags_array(np.exp(theta))
        return sp.diags_array(1 / exposure.sum(axis=1)) @ exposure

    def counts(self, theta: Array) -> Array:
        """(strata,): how many times each counts, scaled so that the clicks add up to their effective number."""
        exposure = self.shown @ np.exp(theta - theta[0])
        times = exposure / (exposure + self.damping)
        return times * evidence_scale(times, self.totals)

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        shares = self.shares(theta)
        counts = self.counts(theta)
        expected = sp.diags_array(self.totals * counts) @ shares
        by_position = expected.sum(axis=0)
        counted_clicks = self.cells.clicks * counts[self.stratum]
        observed = np.bincount(self.slot, counted_clicks, len(theta))
        gradient = observed - by_position
        information = np.diag(by_position) - (shares.T @ expected).toarray()
        return gradient, information

    def noise(self, theta: Array) -> Array:
        """The sum over clusters of s s', where s is a cluster's part in the gradient (Liang and Zeger, 1986).

        Clicks are not Poisson: they are 0 or 1, one user's go together, and some may stand for many.
        """
        cells = self.cells
        rate = self.totals / (self.shown @ np.exp(theta))
        expected = cells.shown * np.exp(theta)[self.slot] * rate[self.stratum]
        residual = (cells.clicks - expected) * self.counts(theta)[self.stratum]
        clusters = cells.cluster.max() + 1
        strata, width = self.shown.shape
        by_position = sp.csr_array((residual, (cells.cluster, self.slot)), (clusters, width))
        by_stratum = sp.csr_array((residual, (cells.cluster, self.stratum)), (clusters, strata))
        scores = by_position - by_stratum @ self.shares(theta)
        return (scores.T @ scores).toarray()

    def connected(self) -> Array:
        """The positions that shared strata link, directly or through others, to the highest one."""
        component = connected_components(self.shown.T @ self.shown, directed=False)[1]
        return component == component[np.argmax(self.shown.sum(axis=0) > 0)]


class CurveFit(NamedTuple):
    """Log examination relative to the top position."""

    theta: Array  # (positions,)
    covariance: Array  # (positions, positions)

    def draws(self, seed: int) -> Array:
        """(DRAWS, positions): normal, with an exact sample covariance, so that intervals do not wobble."""
        noise = np.random.default_rng(seed).standard_normal((DRAWS, len(self.theta)))
        orthonormal = np.linalg.qr(noise - noise.mean(axis=0)).Q
        noise = orthonormal * np.sqrt(DRAWS)
        values, vectors = np.linalg.eigh(self.covariance)
        scaled_vectors = vectors * np.sqrt(np.maximum(values, 0))
        draws = self.theta + noise @ scaled_vectors @ vectors.T
        return draws - draws[:, :1]


def smooth_prior(
    positions: Array, *, level: float = 3.0, slope: float = 1.0, bend: float = 0.3
) -> Array:
    """The covariance of a free level, a power law and a slow bend in log position, given their deviations.

    With x the log position: level^2 + slope^2 x x' + bend^2 exp(-(x - x')^2).
    """
    x = np.log(positions.astype(float) / positions[0])
    nearness = np.exp(-(np.subtract.outer(x, x) ** 2))
    return level**2 + slope**2 * np.outer(x, x) + bend**2 * nearness


def from_top(covariance: Array) -> Array:
    """The covariance of theta - theta[0]."""
    return covariance - covariance[:1] - covariance[:, :1] + covariance[0, 0]


def fit_curve(likelihood: Likelihood, positions: Array, toward: CurveFit | None = None) -> CurveFit:
    """The likeliest theta under the prior N(mean, smooth + diag(stray)), by Newton's method.

    Its covariance is the sandwich H^-1 (noise + precision) H^-1, with H = information + the prior's precision.
    `toward` is the pooled curve, for a layout's own.
    """
    mean, smooth = _prior(positions, toward)
    theta = mean.copy()
    stray = np.full(len(positions), STRAY**2)
    for _ in range(MOST_STEPS):
        gradient, information = likelihood.derivatives(theta)
        precision = np.linalg.inv(smooth + np.diag(stray))
        inverse = np.linalg.inv(information + precision)
        step = inverse @ (gradient - precision @ (theta - mean))
        theta += step / max(np.abs(step).max(), 1)
        before = stray
        stray = _stray_variances(stray, precision, inverse, theta - mean)
        if np.abs(step).max() < SETTLED and np.allclose(before, stray, rtol=STRAY_SETTLED):
            break
    else:
        warn_unsettled("The position curve", MOST_STEPS, np.abs(step).max())
    # Residuals understate the noise where clicks are few, so the model's own figure is added there.
    scarce = np.sqrt(FEW_CLICKS / (FEW_CLICKS + likelihood.clicks))
    noise = likelihood.noise(theta) + information * np.outer(scarce, scarce)
    return CurveFit(theta - theta[0], from_top(inverse @ (noise + precision) @ inverse))


def _prior(positions: Array, toward: CurveFit | None) -> tuple[Array, Array]:
    """The smooth curve's mean and covariance."""
    if toward is None:
        log_position = np.log(positions.astype(float) / positions[0])
        return -USUAL_EXPONENT * log_position, smooth_prior(positions)
    departure = smooth_prior(positions, slope=LAYOUT_SLOPE, bend=LAYOUT_BEND)
    return toward.theta, departure + toward.covariance


def _stray_variances(stray: Array, precision: Array, posterior: Array, deviation: Array) -> Array:
    """A Student-t is a normal with an unknown variance. This updates each, from how far its position has strayed."""
    mean = stray * (precision @ deviation)
    variance = stray - stray**2 * np.diag(precision - precision @ posterior @ precision)
    return (STRAY_FREEDOM * STRAY**2 + mean**2 + variance) / (STRAY_FREEDOM + 1)
