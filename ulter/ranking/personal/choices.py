"""Which of a page's results got its clicks, as a conditional logit (McFadden, 1974).

A result's share of its page's clicks is in proportion to

    exposure x relevance ^ slope x exp(inputs . weights)

where relevance is what the model gives a stranger. The slope only keeps the weights from making up for its scale.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ulter.arrays import TINY, Array, runs_of

RIDGE = (
    1.0  # inputs are about 1 at most, so this only steadies the weight of one that is rarely there
)
MOST_STEPS = 12
SETTLED = 1e-4
ROWS_AT_A_TIME = 20_000


class Slopes(NamedTuple):
    """The log-likelihood near some weights: its gradient for each page, and minus its second derivative."""

    by_page: Array
    curvature: Array


@dataclass(frozen=True)
class Choices:
    """Pages that had a click, with a row for each result. The first column of `inputs` is log relevance."""

    inputs: Array
    clicks: Array
    exposure: Array
    lengths: Array  # of each page

    @cached_property
    def _page_of(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    @cached_property
    def _page_clicks(self) -> Array:
        return np.bincount(self._page_of, self.clicks)

    def of_pages(self, keep: Array) -> "Choices":
        rows = keep[self._page_of]
        return Choices(
            self.inputs[rows], self.clicks[rows], self.exposure[rows], self.lengths[keep]
        )

    def of_columns(self, columns: list[int]) -> "Choices":
        return Choices(self.inputs[:, columns], self.clicks, self.exposure, self.lengths)

    def _shares(self, weights: Array) -> Array:
        appeal = self.exposure * np.exp(np.clip(self.inputs @ weights.astype(np.float32), -30, 30))
        return np.asarray(appeal / np.bincount(self._page_of, appeal)[self._page_of])

    def log_likelihood(self, weights: Array) -> Array:
        """For each page."""
        return np.bincount(self._page_of, self.clicks * np.log(self._shares(weights) + TINY))

    def slopes(self, weights: Array) -> Slopes:
        shares = self._shares(weights)
        expected = shares * self._page_clicks[self._page_of]
        by_page = np.empty((len(self.lengths), len(weights)))
        curvature = np.zeros((len(weights), len(weights)))
        end = 0
        for run in runs_of(self.lengths, ROWS_AT_A_TIME):
            offsets = np.append(0, np.cumsum(self.lengths[run]))
            rows = slice(end, end + offsets[-1])
            end = rows.stop
            inputs = self.inputs[rows].astype(float)
            own = np.arange(len(inputs))
            means = sp.csr_array((shares[rows], own, offsets)) @ inputs
            inputs -= np.repeat(means, self.lengths[run], axis=0)
            by_page[run] = sp.csr_array((self.clicks[rows], own, offsets)) @ inputs
            inputs *= np.sqrt(expected[rows])[:, None]
            curvature += inputs.T @ inputs
        return Slopes(by_page, curvature)

    def fitted(self) -> Array:
        """The likeliest weights, by Newton's method, from a slope of 1 and no tastes."""
        start = np.zeros(self.inputs.shape[1])
        start[0] = 1
        weights = start

        def fit(weights: Array) -> float:
            penalty = RIDGE * np.sum((weights - start) ** 2) / 2
            return float(self.log_likelihood(weights).sum() - penalty)

        for _ in range(MOST_STEPS):
            by_page, curvature = self.slopes(weights)
            gradient = by_page.sum(axis=0) - RIDGE * (weights - start)
            step = np.linalg.solve(curvature + RIDGE * np.eye(len(weights)), gradient)
            before = fit(weights)
            while np.abs(step).max() > SETTLED and fit(weights + step) < before:
                step /= 2
            weights = weights + step
            if np.abs(step).max() <= 100 * SETTLED:
                break
        return weights
