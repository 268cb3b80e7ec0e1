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
        # (rows, terms).
        self.design = np.column_stack([np.ones(len(ranks)), ranks, ranks**2, ranks**3])
        self.slot = np.searchsorted(positions, knot(rows.position))
        self.click = rows.click
        self.impression = rows.impression
        self.impression_weight = evidence_weights(log).astype(float)
        self.weight = self.impression_weight[rows.impression]
        self.at_position = _membership(self.slot, len(positions))  # (positions, rows)
        self.clicks = self.at_position @ (self.weight * self.click)
        self.w = np.zeros(self.design.shape[1])
        self.prior = (np.arange(len(self.w)) > 0).astype(float)

    def _fit_relevance(self, theta: Array) -> tuple[Array, Array]:
        """Moves w to its best for this theta. Returns each row's click rate, and the information in w."""
        for _ in range(MOST_STEPS):
            rate = np.exp(theta[self.slot] + self.design @ self.w)
            expected = self.weight * rate
            information = self.design.T @ (self.design * expected[:, None])
            information += np.diag(self.prior)
            residual = self.weight * (self.click - rate)
            gradient = self.design.T @ residual - self.prior * self.w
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
        shared = self._shared(rate)
        expected = self.at_position @ (self.weight * rate)
        taken_up = shared @ np.linalg.solve(information, shared.T)
        return self.clicks - expected, np.diag(expected) - taken_up

    def noise(self, theta: Array) -> Array:
        """The information, plus what sampling adds: the sum over impressions of (weight^2 - weight) s s'.

        s is an impression's part in the gradient, less what a change in w would take up.
        """
        noise = self.derivatives(theta)[1]
        weight = self.impression_weight
        if (weight == 1).all():
            return noise
        rate, information = self._fit_relevance(theta)
        residuals = _membership(self.impression, len(weight)) @ sp.diags_array(self.click - rate)
        change_in_w = np.linalg.solve(information, self._shared(rate).T)
        taken_up = residuals @ self.design @ change_in_w
        scores = (residuals @ self.at_position.T).toarray() - taken_up
        return noise + scores.T @ (scores * (weight**2 - weight)[:, None])


def _membership(group: Array, groups: int) -> sp.csr_array:
    """(groups, members): 1 where the member is in the group."""
    size = len(group)
    return sp.csr_array((np.ones(size), (group, np.arange(size))), (groups, size))
