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

# A good first stage falls by about this share of mean relevance for each unit of log rank.
FALL = 0.5
FALL_DOUBT = 0.15
CURVE_DOUBT_SHARE = 0.5  # the same clicks measured the curve, so its whole doubt would count twice
USUAL_RIDGE = 25.0  # for each column
RIDGE_DOUBT = 1.5  # the standard deviation of the ridge's logarithm, before any clicks
RIDGE_STEPS = 2.0 ** np.arange(-8, 8)
# A factor on the likeliest ridge: new queries differ from old ones by more than the model says.
CAUTION = 1.5
TINY = 1e-300  # stands in for a divisor of 0


class Prior(NamedTuple):
    """The fitted linear model, and the ridge that was chosen for it."""

    coef: Array  # for the columns of Dataset.X
    curve_error: float  # relevance that only seems to come with each unit of log position
    ridge: float


def fit_prior(data: Dataset, curve_doubt: float, trust: float = 1.0) -> Prior:
    """`curve_doubt` is the standard deviation of the curve's slope in log-log. The slope starts at `trust` x FALL."""
    products = _products(data)
    gram = products[:-1, :-1]
    with_target = products[:-1, -1]
    freedom = max(len(data.feedback) - len(data.feedback.unit), 1)
    variance = max(products[-1, -1] / freedom, TINY)

    # Columns with a prior of their own are not under the ridge.
    start, doubt = _own_priors(data, curve_doubt, trust)
    free = np.isnan(doubt)
    own = ~free
    surprise = with_target - gram @ start

    # Eliminating those columns leaves a plain ridge problem, which one eigendecomposition solves for every ridge.
    own_penalty = np.diag(variance / doubt[own] ** 2)
    own_inverse = np.linalg.inv(gram[np.ix_(own, own)] + own_penalty)
    shared = gram[np.ix_(free, own)]
    through_own = shared @ own_inverse
    spectrum, basis = np.linalg.eigh(gram[np.ix_(free, free)] - through_own @ shared.T)
    spectrum = np.maximum(spectrum, 0)
    pull = basis.T @ (surprise[free] - through_own @ surprise[own])
    ridge = CAUTION * _likeliest_ridge(spectrum, pull, variance, data.preparation.width)

    coef = start.copy()
    coef[free] = basis @ (pull / (spectrum + ridge))
    left_over = surprise[own] - shared.T @ coef[free]
    coef[own] += own_inverse @ left_over
    return Prior(coef[:-1], float(coef[-1]), ridge)


def _own_priors(data: Dataset, curve_doubt: float, trust: float) -> tuple[Array, Array]:
    """Each column's starting weight, and its standard deviation or NaN. The last column is the shown position."""
    preparation = data.preparation
    mean = max(data.mean_relevance, 1e-12)
    start = np.zeros(preparation.width + 1)
    doubt = np.full(preparation.width + 1, np.nan)
    doubt[-1] = max(CURVE_DOUBT_SHARE * curve_doubt, 1e-6) * mean
    for column, index in enumerate(preparation.varying):
        if preparation.inputs[index].get("view") == "log":
            per_log_rank = mean / preparation.shapes[index]["slope"]
            start[column] = -trust * FALL * per_log_rank
            doubt[column] = FALL_DOUBT * per_log_rank
    return start, doubt


def _likeliest_ridge(spectrum: Array, pull: Array, variance: float, width: int) -> float:
    """The one under which the clicks are most likely, allowing for its distance from the usual one."""
    ridges = USUAL_RIDGE * width * RIDGE_STEPS[:, None]
    explained = pull**2 / (spectrum + ridges) / variance
    complexity = np.log1p(spectrum / ridges)
    evidence = (explained - complexity).sum(axis=1)
    unusualness = (np.log(RIDGE_STEPS) / RIDGE_DOUBT) ** 2
    return float(ridges[np.argmax(evidence - unusualness), 0])


def _products(data: Dataset) -> Array:
    """Z' V^-1 Z, where Z is X, the log position and relevance, all centred within lists.

    With exposure e, and E in all for a pair: sum_items (e / k) z z' - sum_pairs (sum e z)(sum e z)' / (k (E + k)).
    """
    feedback = data.feedback
    k = data.half_exposure
    Z = np.column_stack([data.X, feedback.depth, feedback.relevance])
    Z = Z.astype(np.float32, copy=False)
    list_confidence = np.maximum(np.bincount(feedback.list_of, data.confidence), TINY)
    share = (data.confidence / list_confidence[feedback.list_of]).astype(np.float32)
    by_list = sp.csr_array((share, np.arange(len(Z)), feedback.offsets))
    Z -= (by_list @ Z)[feedback.list_of]

    # That difference is taken as two sums of squares, between pairs and within them, so that float32 is enough.
    exposure = np.bincount(data.pair, feedback.exposure)
    share_of_pair = feedback.exposure / np.maximum(exposure, TINY)[data.pair]
    by_pair = one_hot(data.pair, len(exposure)).T * share_of_pair
    means = by_pair.astype(np.float32) @ Z

    split = np.flatnonzero(np.bincount(data.pair)[data.pair] > 1)
    scale = np.sqrt(feedback.exposure[split] / k).astype(np.float32)
    within = (Z[split] - means[data.pair[split]]) * scale[:, None]
    means *= np.sqrt(exposure / (exposure + k))[:, None]
    return (means.T @ means).astype(float) + within.T @ within
