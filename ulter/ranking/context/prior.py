"""The context form's linear model: start from the first stage's order, and learn what to change.

Within each list,

    relevance = x.w + slope log(first-stage rank) + error log(shown position) + u[query, result] + noise

- `slope` starts at -FALL x mean relevance, and w at 0, so that with little evidence the order is left alone.
- `error` takes up a mistake in the curve, as far as the curve's own doubt allows. It is not used for scoring.
- u is what memory will learn. It makes the showings of one query and result go together, so this is generalised
  least squares with a random intercept.
- The ridge on w is the one under which the clicks are most likely (MacKay's evidence, 1992).
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from ulter.arrays import Array
from ulter.ranking.dataset import Dataset
from ulter.ranking.effects import one_hot

FALL, FALL_DOUBT = (
    0.5,
    0.15,
)  # of mean relevance, for each unit of log rank; a good first stage falls about so
CURVE_DOUBT_SHARE = 0.5  # the same clicks measured the curve, so its whole doubt would count twice
USUAL_RIDGE = 25.0  # for each column
RIDGE_DOUBT = 1.5  # the standard deviation of the ridge's logarithm, before any clicks
RIDGE_STEPS = 2.0 ** np.arange(-8, 8)
CAUTION = (
    1.5  # on the likeliest ridge: new queries differ from old ones by more than the model says
)


class Prior(NamedTuple):
    coef: Array  # for the columns of Dataset.X
    curve_error: float  # relevance that only seems to come with each unit of log position
    ridge: float


def fit_prior(data: Dataset, curve_doubt: float, trust: float = 1.0) -> Prior:
    """`curve_doubt` is the standard deviation of the curve's slope in log-log. The slope starts at `trust` x FALL."""
    products, width, mean = _products(data), data.preparation.width, max(data.mean_relevance, 1e-12)
    gram, with_target, total = products[:-1, :-1], products[:-1, -1], products[-1, -1]
    variance = max(total / max(len(data.feedback) - len(data.feedback.unit), 1), 1e-300)

    # The last column is the shown position. Columns with a prior of their own are not under the ridge.
    start, doubt = np.zeros(width + 1), np.full(width + 1, np.nan)
    doubt[-1] = max(CURVE_DOUBT_SHARE * curve_doubt, 1e-6) * mean
    for column, index in enumerate(data.preparation.varying):
        if data.preparation.inputs[index].get("view") == "log":
            per_log_rank = mean / data.preparation.shapes[index]["slope"]
            start[column], doubt[column] = -trust * FALL * per_log_rank, FALL_DOUBT * per_log_rank
    own, free = ~np.isnan(doubt), np.isnan(doubt)
    surprise = with_target - gram @ start

    # Eliminating those columns leaves a plain ridge problem, which one eigendecomposition solves for every ridge.
    own_inverse = np.linalg.inv(gram[np.ix_(own, own)] + np.diag(variance / doubt[own] ** 2))
    shared = gram[np.ix_(free, own)]
    spectrum, basis = np.linalg.eigh(gram[np.ix_(free, free)] - shared @ own_inverse @ shared.T)
    spectrum, pull = (
        np.maximum(spectrum, 0),
        basis.T @ (surprise[free] - shared @ own_inverse @ surprise[own]),
    )
    ridges = USUAL_RIDGE * width * RIDGE_STEPS[:, None]
    evidence = (pull**2 / (spectrum + ridges) / variance - np.log1p(spectrum / ridges)).sum(axis=1)
    ridge = CAUTION * float(
        ridges[np.argmax(evidence - (np.log(RIDGE_STEPS) / RIDGE_DOUBT) ** 2), 0]
    )

    coef = start.copy()
    coef[free] = basis @ (pull / (spectrum + ridge))
    coef[own] += own_inverse @ (surprise[own] - shared.T @ coef[free])
    return Prior(coef[:-1], float(coef[-1]), ridge)


def _products(data: Dataset) -> Array:
    """Z' V^-1 Z, where Z is X, the log position and relevance, all centred within lists.

    With exposure e, and E in all for a pair: sum_items (e / k) z z' - sum_pairs (sum e z)(sum e z)' / (k (E + k)).
    """
    feedback, k = data.feedback, data.half_exposure
    Z = np.column_stack([data.X, feedback.depth, feedback.relevance]).astype(np.float32, copy=False)
    share = (
        data.confidence
        / np.maximum(np.bincount(feedback.list_of, data.confidence), 1e-300)[feedback.list_of]
    )
    by_list = sp.csr_array((share.astype(np.float32), np.arange(len(Z)), feedback.offsets))
    Z -= (by_list @ Z)[feedback.list_of]

    # That difference is taken as two sums of squares, between pairs and within them, so that float32 is enough.
    exposure = np.bincount(data.pair, feedback.exposure)
    by_pair = one_hot(data.pair, len(exposure)).T * (
        feedback.exposure / np.maximum(exposure, 1e-300)[data.pair]
    )
    means = by_pair.astype(np.float32) @ Z
    split = np.flatnonzero(np.bincount(data.pair)[data.pair] > 1)
    within = (Z[split] - means[data.pair[split]]) * np.sqrt(feedback.exposure[split] / k)[
        :, None
    ].astype(np.float32)
    means *= np.sqrt(exposure / (exposure + k))[:, None]
    return (means.T @ means).astype(float) + within.T @ within
