"""Features on one scale, so that no outlier or unit sways a fit or a check."""

import numpy as np

from ulter.arrays import Array, blocks
from ulter.compilation import kernel
from ulter.logs.log import ClickLog

MOST_FEATURES = 200  # the joint fit solves for three terms of each
REFERENCE_CANDIDATES = 2000  # they are in hash order, so the first few are a fair sample
MARKS = 16  # quantiles; between them a rank is taken as straight
CANDIDATES_AT_A_TIME = 10_000  # whose features stay in the processor's cache


def ranked_features(log: ClickLog) -> list[str]:
    """The columns of `feature_ranks`."""
    return [name for name in log.feature_names if name not in log.candidates.levels][:MOST_FEATURES]


def feature_ranks(log: ClickLog, candidates: Array) -> Array:
    """(candidates, numeric features): 2 x quantile - 1, with the middle of a tie, and 0 for a missing value.

    scikit-learn's QuantileTransformer would put a tie at either end at the extreme, and takes several times as long.
    """
    columns = [log.feature_names.index(name) for name in ranked_features(log)]
    sample = np.arange(min(REFERENCE_CANDIDATES, len(log.candidates)))
    reference = np.sort(log.features_of(sample), axis=0)
    scales = [_scale(reference[:, column]) for column in columns]
    ranks = np.zeros((len(columns), len(candidates)), np.float32)
    for part in blocks(len(candidates), CANDIDATES_AT_A_TIME):
        values = log.features_of(candidates[part])
        for row, column, (marks, levels) in zip(ranks, columns, scales, strict=True):
            if len(marks):
                row[part] = _interpolated(np.ascontiguousarray(values[:, column]), marks, levels)
    return ranks.T


def _scale(ordered: Array) -> tuple[Array, Array]:
    """Some of a feature's sorted values, and the rank of each."""
    seen = ordered[~np.isnan(ordered)]
    marks = np.unique(seen[:: max(len(seen) // MARKS, 1)])
    below = np.searchsorted(seen, marks)
    up_to = np.searchsorted(seen, marks, "right")
    return marks, (below + up_to) / max(len(seen), 1) - 1


def _interpolated(values: Array, marks: Array, levels: Array) -> Array:
    """np.interp as a sum of ramps, which needs no search. A missing value gets 0."""
    total = np.full(len(values), levels[0])
    _add_ramps(values, marks, levels, total)
    return np.where(np.isnan(values), 0.0, total)


@kernel()
def _add_ramps(values: Array, marks: Array, levels: Array, total: Array) -> None:
    for mark in range(len(marks) - 1):
        low = np.float64(marks[mark])
        high = np.float64(marks[mark + 1])
        slope = (levels[mark + 1] - levels[mark]) / (high - low)
        for index in range(len(values)):
            clipped = min(max(values[index], low), high)
            total[index] += slope * (clipped - low)
