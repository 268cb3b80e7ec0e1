"""Relevance as a function of features, for logs in which queries never repeat."""

import numpy as np
import scipy.sparse as sp

from ulter.arrays import Array
from ulter.bias.cells import knot
from ulter.logs.log import ClickLog, Rows

MOST_FEATURES = 200


def feature_ranks(log: ClickLog, candidates: Array) -> Array:
    """Each numeric feature's quantile, from -1 to 1, with 0 for a missing value."""
    known = log.candidates
    columns = [index for index, name in enumerate(known.names) if name not in known.levels][:MOST_FEATURES]
    # Candidates are in hash order, so the first few are a fair sample.
    reference = np.sort(known.features[:2000, columns], axis=0)
    values = known.features[candidates][:, columns]
    ranks = np.zeros(values.shape, np.float32)
    for index, column in enumerate(values.T):
        seen = reference[~np.isnan(reference[:, index]), index]
        if len(seen):
            marks = np.unique(seen[:: max(len(seen) // 16, 1)])
            levels = (np.searchsorted(seen, marks) + np.searchsorted(seen, marks, "right")) / len(seen) - 1
            ranks[:, index] = np.nan_to_num(np.interp(column, marks, levels))
    return ranks


class Regressed:
    """clicks ~ Poisson(exp(theta[position] + w . features)), with w profiled out."""

    def __init__(self, log: ClickLog, rows: Rows, positions: Array) -> None:
        ranks = feature_ranks(log, log.item_candidate[rows.item]).astype(float)
        self.design = np.column_stack([np.ones(len(ranks)), ranks, ranks**2, ranks**3])
        self.slot, self.click = np.searchsorted(positions, knot(rows.position)), rows.click
        self.indicator = sp.csr_array(
            (np.ones(len(ranks)), (self.slot, np.arange(len(ranks)))), (len(positions), len(ranks))
        )
        self.clicks = self.indicator @ self.click
        self.w = np.zeros(self.design.shape[1])

    def derivatives(self, theta: Array) -> tuple[Array, Array]:
        for _ in range(30):
            expected = np.exp(theta[self.slot] + self.design @ self.w)
            weighted = self.design * expected[:, None]
            information = self.design.T @ weighted + np.diag(np.arange(len(self.w)) > 0)
            pull = np.concatenate([[0], self.w[1:]])
            step = np.linalg.solve(information, self.design.T @ (self.click - expected) - pull)
            self.w += step / max(np.abs(step).max(), 1)
            if np.abs(step).max() < 1e-4:
                break
        shared, by_position = self.indicator @ weighted, self.indicator @ expected
        return self.clicks - by_position, np.diag(by_position) - shared @ np.linalg.solve(information, shared.T)

    def noise(self, theta: Array) -> Array:
        return self.derivatives(theta)[1]
