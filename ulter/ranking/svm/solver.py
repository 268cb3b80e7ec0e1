"""Minimise |w|^2 / 2 + the pairwise hinge loss, by Newton steps on an ever less smoothed hinge.

Every evaluation gives both the true objective and a dual bound, so the answer comes with a proof of
how close it is. Newton steps do not depend on the scale of a feature.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.exceptions import ConvergenceWarning

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.ranking.svm.shards import WIDEST_HESSIAN, Ask, Placement, Shard, on_threads

COLD_BAND = 4.0  # wide enough to hold every pair at w = 0
WARM_BAND = 0.5
PAIRS_PER_FEATURE = (20, 120)  # the fewest and the most that the first Hessians are made from
MOST_PAIRS = 8_000_000
REHEARSAL_STRIDE = 13


@dataclass(frozen=True)
class Solution:
    """The best weights found, and how far from the optimum they can be at most."""

    coef: Array
    objective: float
    gap: float  # relative to the objective
    passes: int


class Point(NamedTuple):
    """The objective at the weights `w`, with the hinge smoothed over a band of width `h`."""

    w: Array
    h: float
    primal: float
    dual: float
    gradient: Array  # of the smoothed objective

    @property
    def smoothing_gap(self) -> float:
        """The part of the gap that only a narrower band removes."""
        return self.primal - self.dual - self.gradient @ self.gradient / 2


def _pairs_for(rows: int, width: int) -> int:
    """How many pairs a Hessian is sampled from. More may save a pass, so it may cost a fair part of one."""
    fewest, most = PAIRS_PER_FEATURE
    return min(max(2 * rows // width, fewest * width), most * width)


class _Newton:
    """One run of Newton's method, over every `stride`th list. It keeps the best point and the best dual bound."""

    def __init__(self, ask: Ask, shards: Sequence[Shard], width: int, stride: int) -> None:
        self.ask = ask
        self.shards = len(shards)
        self.stride = stride
        rows = sum(len(shard.rows) for shard in shards) // stride
        self.pairs = _pairs_for(rows, min(width, WIDEST_HESSIAN))
        self.passes = 0
        self.best: Point | None = None
        self.bound = 0.0
        self.scale = np.zeros(width)

    @property
    def gap(self) -> float:
        assert self.best is not None
        if self.best.primal <= 0:
            return 0.0
        return max(1 - self.bound / self.best.primal, 0.0)

    def evaluate(self, w: Array, h: float) -> Point:
        """One pass over the shards, at these weights and this band width."""
        answers = self.ask(Shard.evaluate, w, h, self.stride)
        losses, duals, gradients = zip(*answers, strict=True)
        loss = self.stride * sum(losses)
        dual = self.stride * sum(duals)
        gradient = self.stride * sum(gradients, np.zeros(len(w)))
        if not np.isfinite(gradient).all():
            raise DataError(
                "X holds NaN or infinity. Fill those in, or use ulter.train, which does."
            )
        primal = w @ w / 2 + loss
        point = Point(w, h, primal, float(dual - gradient @ gradient / 2), w + gradient)
        self.passes += 1
        self.bound = max(self.bound, point.dual)
        if self.best is None or point.primal < self.best.primal:
            self.best = point
        return point

    def direction(self, point: Point) -> Array:
        """The Newton step from this point."""
        pairs_each = self.pairs // self.shards + 1
        parts = self.ask(Shard.curvature, point.w, point.h, self.stride, pairs_each)
        width = len(point.w)
        if width > WIDEST_HESSIAN:
            return self._hessian_free(parts, point.gradient)
        hessian = self.stride * sum(parts, np.zeros((width, width)))
        diagonal = hessian.diagonal().copy()
        self.scale = np.maximum(self.scale, diagonal * point.h)
        # A trace of each feature's scale keeps the step finite when no pair in the band moves it.
        diagonal += 1 + 1e-12 * diagonal + 1e-9 * self.scale
        np.fill_diagonal(hessian, diagonal)
        unit = diagonal**-0.5
        return -unit * np.linalg.solve(hessian * unit * unit[:, None], unit * point.gradient)

    def _hessian_free(self, roots: list[Array], gradient: Array) -> Array:
        """The Newton step by conjugate gradients, for an X so wide that only roots of its Hessian are kept."""
        diagonal = np.zeros(len(gradient))
        for root in roots:
            squares = root.multiply(root) if hasattr(root, "multiply") else root**2
            diagonal += np.asarray(squares.sum(axis=0)).ravel()
        unit = (1 + self.stride * diagonal) ** -0.5

        def product(v: Array) -> Array:
            v = unit * v
            curved = sum(root.T @ (root @ v) for root in roots)
            return unit * (v + self.stride * curved)

        hessian = LinearOperator((len(gradient),) * 2, product, dtype=float)
        return -unit * cg(hessian, unit * gradient, rtol=1e-2, maxiter=250)[0]

    def search(self, start: Point, step: Array, tol: float) -> tuple[Point, float]:
        """Find where the smoothed objective has nearly stopped falling along `step`."""
        slope_at_start = float(start.gradient @ step)
        low = 0.0
        low_slope = slope_at_start
        high = 1.0
        high_slope = 0.0
        length = 1.0
        for attempt in range(40):
            point = self.evaluate(start.w + length * step, start.h)
            slope = float(point.gradient @ step)
            flat = 0.5 * slope_at_start <= slope <= -0.25 * slope_at_start
            if flat or (attempt == 0 and slope < 0) or self.gap <= tol:
                break
            if slope < 0:
                low = length
                low_slope = slope
            else:
                high = length
                high_slope = slope
            length = low + (high - low) * low_slope / (low_slope - high_slope)
            # The slope is piecewise linear and can jump by orders of magnitude, which stalls a secant.
            if low == 0:
                length = min(length, high * 0.9 ** (4 ** min(attempt, 3)))
            elif attempt % 2 == 0:
                length = np.sqrt(low * high)
        return point, length

    def run(self, w: Array, h: float, tol: float, max_iter: int) -> Point:
        """Step, and narrow the band, until the gap is within `tol`. Returns the last point."""
        point = self.evaluate(w, h)
        steps_in_band = 0
        for _ in range(max_iter):
            if self.gap <= tol:
                break
            step = self.direction(point)
            gain = -point.gradient @ step / 2
            allowed = 0.6 * tol * point.primal
            if point.smoothing_gap > allowed and gain < 3 * point.smoothing_gap:
                # The smoothing gap goes with the square of the band's width.
                narrowing = np.sqrt(0.7 * allowed / point.smoothing_gap)
                h = point.h * min(max(narrowing, 0.3), 0.8)
                moved = self.evaluate(point.w + step, h)
                point = moved if moved.primal < point.primal else self.evaluate(point.w, h)
                steps_in_band = 0
                continue
            point, length = self.search(point, step, tol)
            steps_in_band += 1
            if length < 0.3 or steps_in_band > 3:
                self.pairs = min(self.pairs * 3, MOST_PAIRS)  # the sample is missing something
        return point


def solve(
    shards: Sequence[Shard],
    width: int,
    *,
    tol: float = 1e-3,
    max_iter: int = 500,
    start: Array | None = None,
    placement: Placement = on_threads,
) -> Solution:
    """Warns with scikit-learn's ConvergenceWarning if the gap is still above `tol` at the end."""
    if not shards:
        return Solution(np.zeros(width), 0.0, 0.0, 0)
    w = np.zeros(width) if start is None else start.astype(float)
    h = COLD_BAND if start is None else WARM_BAND
    with placement(shards) as ask:
        lists = sum(len(shard.offsets) for shard in shards)
        if start is None and lists > REHEARSAL_STRIDE * max(10 * width, 500):
            # Most of the way to the answer shows in a sample of the lists.
            on_sample = _Newton(ask, shards, width, REHEARSAL_STRIDE)
            rehearsal = on_sample.run(w, h, tol=max(3 * tol, 3e-3), max_iter=8)
            w = rehearsal.w
            h = rehearsal.h
        newton = _Newton(ask, shards, width, 1)
        newton.run(w, h, tol, max_iter)
    assert newton.best is not None
    if newton.gap > tol:
        warnings.warn(
            f"Propensity SVM-Rank stopped at a duality gap of {newton.gap:.2g}, above tol={tol:g}. "
            "Raise max_iter, lower C, or scale the features.",
            ConvergenceWarning,
            stacklevel=3,
        )
    return Solution(newton.best.w, float(newton.best.primal), float(newton.gap), newton.passes)
