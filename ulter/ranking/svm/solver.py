"""Minimise |w|^2 / 2 + the pairwise hinge loss, by Newton steps on an ever less smoothed hinge.

Every evaluation gives both the true objective and a dual bound, so the answer comes with a proof of
how close it is. Newton steps do not depend on the scale of a feature.
"""

import warnings
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import scipy.linalg
from scipy.sparse.linalg import LinearOperator, cg
from sklearn.exceptions import ConvergenceWarning

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.ranking.svm.shards import WIDEST_HESSIAN, Ask, Placement, Shard, on_threads

COLD_BAND = 4.0  # wide enough to hold every pair at w = 0
WARM_BAND = 0.5
PAIRS_PER_FEATURE = 60
MOST_PAIRS = 8_000_000
REHEARSAL_STRIDE = 13


@dataclass(frozen=True)
class Solution:
    coef: Array
    objective: float
    gap: float  # relative to the objective
    passes: int


class Point(NamedTuple):
    w: Array
    h: float
    primal: float
    dual: float
    gradient: Array  # of the smoothed objective

    @property
    def smoothing_gap(self) -> float:
        """The part of the gap that only a narrower band removes."""
        return self.primal - self.dual - self.gradient @ self.gradient / 2


class _Newton:
    def __init__(self, ask: Ask, shards: int, width: int, stride: int) -> None:
        self.ask, self.shards, self.stride = ask, shards, stride
        self.pairs = PAIRS_PER_FEATURE * min(width, WIDEST_HESSIAN)
        self.passes = 0
        self.best: Point | None = None
        self.bound = 0.0
        self.scale = np.zeros(width)

    @property
    def gap(self) -> float:
        assert self.best is not None
        return max(1 - self.bound / self.best.primal, 0.0) if self.best.primal > 0 else 0.0

    def evaluate(self, w: Array, h: float) -> Point:
        answers = self.ask(Shard.evaluate, w, h, self.stride)
        loss, dual, gradient = (
            self.stride * np.sum(part, axis=0) for part in zip(*answers, strict=True)
        )
        if not np.isfinite(gradient).all():
            raise DataError(
                "X holds NaN or infinity. Fill those in, or use ulter.train, which does."
            )
        point = Point(w, h, w @ w / 2 + loss, dual - gradient @ gradient / 2, w + gradient)
        self.passes += 1
        self.bound = max(self.bound, point.dual)
        if self.best is None or point.primal < self.best.primal:
            self.best = point
        return point

    def direction(self, point: Point) -> Array:
        parts = self.ask(
            Shard.curvature, point.w, point.h, self.stride, self.pairs // self.shards + 1
        )
        width = len(point.w)
        if width > WIDEST_HESSIAN:
            return self._hessian_free(parts, point.gradient)
        hessian = self.stride * np.sum(parts, axis=0)
        diagonal = hessian.diagonal().copy()
        self.scale = np.maximum(self.scale, diagonal * point.h)
        # A trace of each feature's scale keeps the step finite when no pair in the band moves it.
        diagonal += 1 + 1e-12 * diagonal + 1e-9 * self.scale
        np.fill_diagonal(hessian, diagonal)
        unit = diagonal**-0.5
        factor = scipy.linalg.cho_factor(hessian * unit * unit[:, None], check_finite=False)
        return -unit * scipy.linalg.cho_solve(factor, unit * point.gradient, check_finite=False)

    def _hessian_free(self, roots: list[Array], gradient: Array) -> Array:
        squares = (root.multiply(root) if hasattr(root, "multiply") else root**2 for root in roots)
        unit = (
            1 + self.stride * sum(np.asarray(square.sum(axis=0)).ravel() for square in squares)
        ) ** -0.5

        def product(v: Array) -> Array:
            v = unit * v
            return unit * (v + self.stride * sum(root.T @ (root @ v) for root in roots))

        hessian = LinearOperator((len(gradient),) * 2, product, dtype=float)
        return -unit * cg(hessian, unit * gradient, rtol=1e-2, maxiter=250)[0]

    def search(self, start: Point, step: Array, tol: float) -> tuple[Point, float]:
        """Find where the smoothed objective has nearly stopped falling along `step`."""
        slope_at_start = float(start.gradient @ step)
        low, low_slope, high, high_slope = 0.0, slope_at_start, 1.0, 0.0
        length = 1.0
        for attempt in range(40):
            point = self.evaluate(start.w + length * step, start.h)
            slope = float(point.gradient @ step)
            flat = 0.5 * slope_at_start <= slope <= -0.25 * slope_at_start
            if flat or (attempt == 0 and slope < 0) or self.gap <= tol:
                break
            if slope < 0:
                low, low_slope = length, slope
            else:
                high, high_slope = length, slope
            length = low + (high - low) * low_slope / (low_slope - high_slope)
            # The slope is piecewise linear and can jump by orders of magnitude, which stalls a secant.
            if low == 0:
                length = min(length, high * 0.9 ** (4 ** min(attempt, 3)))
            elif attempt % 2 == 0:
                length = np.sqrt(low * high)
        return point, length

    def run(self, w: Array, h: float, tol: float, max_iter: int) -> Point:
        point, steps_in_band = self.evaluate(w, h), 0
        for _ in range(max_iter):
            if self.gap <= tol:
                break
            step = self.direction(point)
            gain, allowed = -point.gradient @ step / 2, 0.6 * tol * point.primal
            if point.smoothing_gap > allowed and gain < 3 * point.smoothing_gap:
                # The smoothing gap goes with the square of the band's width.
                h = point.h * float(np.clip(np.sqrt(0.7 * allowed / point.smoothing_gap), 0.3, 0.8))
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
    w, h = (np.zeros(width), COLD_BAND) if start is None else (start.astype(float), WARM_BAND)
    with placement(shards) as ask:
        lists = sum(len(shard.offsets) for shard in shards)
        if start is None and lists > REHEARSAL_STRIDE * max(10 * width, 500):
            # Most of the way to the answer shows in a sample of the lists.
            rehearsal = _Newton(ask, len(shards), width, REHEARSAL_STRIDE).run(
                w, h, max(3 * tol, 3e-3), 8
            )
            w, h = rehearsal.w, rehearsal.h
        newton = _Newton(ask, len(shards), width, 1)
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
