"""Position and relevance fitted jointly, with relevance a function of features: for queries that never repeat.

This is the aim of regression EM (Wang et al., WSDM 2018), whence the setting's name, `em`. The likelihood is
maximised by Newton's method.
"""

import numpy as np
import scipy.sparse as sp

from ulter.arrays import Array
from ulter.bias.cells import knot
from ulter.bias.estimators.convergence import warn_unsettled
from ulter.bias.estimators.feature_ranks import feature_ranks
from ulter.bias.evidence import evidence_weights
from ulter.logs.log import ClickLog

MOST_STEPS = 30  # each moves a log rate by at most 1, and Newton's method then needs a handful
SETTLED = 1e-4  # a step in a log rate that no printed figure shows


class Regressed:
    """A `Likelihood`: click ~ Poisson(exp(theta[position] + w . x)), with w profiled out.

    x holds 1 and the first three powers of each feature's rank. All of w but the constant has a N(0, 1) prior.
    """

    def __init__(self, log: ClickLog, positions: Array) -> None:
        rows = log.rows()
        ranks = feature_ranks(log, rows.candidate).astype(float)
        self.design = np.column_stack(
            [np.ones(len(ranks)), ranks, ranks**2, ranks**3]
        )  # (rows, terms)
        self.slot, self.click = np.searchsorted(positions, knot(rows.position)), rows.click
        self.impression, self.impression_weight = (
            rows.impression,
            evidence_weights(log).astype(float),
        )
        self.weight = self.impression_weight[rows.impression]
        self.at_position = _membership(self.slot, len(positions))  # (positions, rows)
        self.clicks = self.at_position @ (self.weight * self.click)
        self.w = np.zeros(self.design.shape[1])
        self.prior = (np.arange(len(self.w)) > 0).astype(float)

    def _fit_relevance(self, theta: Array) -> tuple[Array, Array]:
        """Moves w to its best for this theta. Returns each row's click rate, and the information in w."""
        for _ in range(MOST_STEPS):
            rate = np.exp(theta[self.slot] + self.design @ self.w)
            information = self.design.T @ (self.design * (self.weight * rate)[:, None]) + np.diag(
                self.prior
            )
            gradient = self.design.T @ (self.weight * (self.click - rate)) - self.prior * self.w
            step = np.linalg.solve(information, gradient)
            self.w += step / max(np.abs(step).max(), 1)
            if np.abs(step).max() < SETTLED:
                break
        else:
            warn_unsettled("The fit of relevance to the features", MOST_STEPS, np.abs(step).max())
        return rate, information

    def _shared(self, rate: Array) -> Array:
        """(positions, terms): the information that theta and w share."""
        return self.at_position @ (self.design * (self.weight * rate)[:, None])

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        rate, information = self._fit_relevance(theta)
        shared, expected = self._shared(rate), self.at_position @ (self.weight * rate)
        return self.clicks - expected, np.diag(expected) - shared @ np.linalg.solve(
            information, shared.T
        )

    def noise(self, theta: Array) -> Array:
        """The information, plus what sampling adds: the sum over impressions of (weight^2 - weight) s s'.

        s is an impression's part in the gradient, less what a change in w would take up.
        """
        noise, weight = self.derivatives(theta)[1], self.impression_weight
        if (weight == 1).all():
            return noise
        rate, information = self._fit_relevance(theta)
        residuals = _membership(self.impression, len(weight)) @ sp.diags_array(self.click - rate)
        taken_up = residuals @ self.design @ np.linalg.solve(information, self._shared(rate).T)
        scores = (residuals @ self.at_position.T).toarray() - taken_up
        return noise + scores.T @ (scores * (weight**2 - weight)[:, None])


def _membership(group: Array, groups: int) -> sp.csr_array:
    return sp.csr_array((np.ones(len(group)), (group, np.arange(len(group)))), (groups, len(group)))
