"""Intervals for a mean over impressions, when users and queries repeat and the curve is uncertain."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd
from scipy import optimize, special

from ulter.arrays import TINY, Array, centred

# A query with this much of the traffic will be back tomorrow. It is not one draw among many, so only the
# noise in its clicks counts.
FIXED_SHARE = 0.1
LEAST_FREEDOM = 2.0
LEAST_ERROR = 1e-12  # in place of 0, where only the curve is in doubt
QUANTILE_TOLERANCE = 1e-9  # of the range that is searched


def _effective_count(sizes: Array) -> float:
    """How many equal clusters would share the traffic as these do."""
    return float(sizes.sum() ** 2 / np.square(sizes).sum())


def _cluster_sums(code: Array | None, values: Array) -> Array:
    """None makes each impression a cluster of its own."""
    return values if code is None else np.bincount(code, values)


class Clusters:
    """Two-way clustering by query and by user (Cameron, Gelbach and Miller, 2011). Arrays are (impressions,)."""

    def __init__(self, query: Array, user: Array | None, weight: Array) -> None:
        self.query = pd.factorize(query)[0]
        self.weight = weight
        self.user: Array | None = None
        self.both: Array | None = None
        if user is not None:
            self.user = pd.factorize(user)[0]
            self.both = pd.factorize(self.query * len(query) + self.user)[0]

        # A query with much of the traffic is no random draw. It is a stratum, and its impressions are the clusters.
        self.stratum: Array | None = None
        is_fixed = np.bincount(self.query, weight) > FIXED_SHARE * weight.sum()
        if is_fixed.any():
            fixed = is_fixed[self.query]
            self.stratum = np.where(fixed, self.query + 1, 0)
            within = np.arange(len(query)) if self.both is None else self.both
            cluster = np.where(fixed, -1 - within, self.query)
            self.query = pd.factorize(cluster)[0]

        users = _effective_count(_cluster_sums(self.user, weight))
        queries = _effective_count(_cluster_sums(self.query, weight))
        self.freedom = max(min(users, queries) - 1, 1.0)

    def _residuals(self, values: Array) -> Array:
        if self.stratum is None:
            return (values - np.average(values, weights=self.weight)) * self.weight
        return centred(values, self.stratum, self.weight) * self.weight

    def standard_error(self, values: Array) -> float:
        """Of the weighted mean: sqrt(V by query + V by user - V by both) / sum of weights.

        V is the sum over clusters of (the sum of weight x residual)^2, so a weight adds no evidence.
        """
        residual = self._residuals(values)
        by_query = np.square(_cluster_sums(self.query, residual)).sum()
        by_user = np.square(_cluster_sums(self.user, residual)).sum()
        by_both = np.square(_cluster_sums(self.both, residual)).sum()
        total = max(by_query + by_user - by_both, by_query, by_user)
        variance = total * (self.freedom + 1) / self.freedom
        return float(np.sqrt(variance) / self.weight.sum())

    def tails(self, values: Array) -> tuple[float, float]:
        """For values as uneven as money: the degrees of freedom, and the skewness of their mean.

        With s a query's sum, those are (sum s^2)^2 / sum s^4, the number of queries that the variance really rests
        on, and sum s^3 / (sum s^2)^1.5.
        """
        sums = _cluster_sums(self.query, self._residuals(values))
        sums = sums / max(np.linalg.norm(sums), TINY)
        queries = 1 / max(np.sum(sums**4), TINY)
        freedom = min(self.freedom, max(queries, LEAST_FREEDOM))
        return freedom, float(np.sum(sums**3))


@dataclass(frozen=True)
class Lift:
    """A mean and its doubts. Each draw of the curve shifts it and stretches its unit.

    A stretch cannot change the sign, so it is kept apart instead of being added to the variance. The lift
    is distributed as stretch x (value + shift + error x Student's t), over equally likely draws.
    """

    value: float
    error: float
    freedom: float
    shifts: Array = field(default_factory=lambda: np.zeros(1))
    stretches: Array = field(default_factory=lambda: np.ones(1))
    # A sample that lacks the rare large values has both a low mean and a small error.
    skew: float = 0.0

    def quantile(self, chance: float) -> float:
        """The value that the true lift is below with this chance."""
        if self.error == 0 and not self.shifts.any():
            return self.value
        error = max(self.error, LEAST_ERROR)
        noise = error * (2 * abs(special.stdtrit(self.freedom, chance)) + 1)
        # The answer lies within this distance of 0.
        farthest = abs(self.value) + np.abs(self.shifts).max() + noise
        reach = farthest * self.stretches.max()

        def excess(x: float) -> float:
            t = (x / self.stretches - self.value - self.shifts) / error
            return float(special.stdtr(self.freedom, t).mean() - chance)

        return float(optimize.brentq(excess, -reach, reach, xtol=reach * QUANTILE_TOLERANCE))

    def interval(self, tail: float) -> tuple[float, float]:
        """With a skew, the ends move as Hall's transformation (1992) says: far out toward the long tail.

        It makes the studentised mean T symmetric, as T + a T^2 + a^2 T^3 / 3 + a / 2, with a = skew / 3.
        """
        low = self.quantile(tail)
        high = self.quantile(1 - tail)
        if not self.skew:
            return low, high
        a = self.skew / 3
        usual = special.stdtrit(self.freedom, np.array([1 - tail, tail]))
        skewed = (np.cbrt(1 + 3 * a * (usual - a / 2)) - 1) / a
        moves = self.error * (usual - skewed)
        return low + float(moves[0]), high + float(moves[1])
