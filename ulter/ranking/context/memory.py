"""Memory: how far each result stands above the model's guess, across queries and for each query.

    relevance = (clicks + k x prior) / (exposure + k) = prior + exposure / (exposure + k) x residual

The last term is what is stored, so a result with no history gets the prior. The prior is fitted without memory, so no
click is both a feature and its own label. See Oosterhuis and de Rijke, "Robust Generalization and Safe
Query-Specialization in Counterfactual Learning to Rank" (WWW 2021).
"""

import base64

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.logs.candidates import Candidates
from ulter.ranking.dataset import Dataset
from ulter.ranking.effects import Pairs, group_effects, one_hot
from ulter.ranking.model.scoring import Memory, pair_keys

HALF_LIFE_DAYS = 30.0
FEWEST_PEOPLE = 3  # a query that fewer made may be personal
USUAL_STRENGTH, MOST_STRENGTH = 2.0, 100.0  # k, in expected clicks
POSITION_PRIOR = 10.0  # well-measured results that a position needs before half of its error is believed
MOST_REMEMBERED = 500_000  # 8 MB when stored


def remember(pairs: Pairs, candidates: Candidates, queries: Array) -> Memory:
    """Only the pairs of these `queries` are stored, but all count toward a result's effect across queries."""
    query, doc = candidates.query[pairs.candidate], candidates.doc[pairs.candidate]
    of_pair, docs = pd.factorize(doc)
    across = group_effects(one_hot(of_pair, len(docs)), pairs)
    storable = np.isin(query, queries)
    own = (pairs.weight * (pairs.residual - across[of_pair]))[storable]

    keys, offsets = np.concatenate([docs, pair_keys(query, doc)[storable]]), np.concatenate([across, own])
    # What is dropped past the cap is what moves scores least, on the results that are shown least.
    worth = offsets**2 * np.concatenate([np.bincount(of_pair, pairs.weight), pairs.weight[storable]])
    kept = np.argsort(-worth, kind="stable")[: min(MOST_REMEMBERED, np.count_nonzero(worth))]
    kept = kept[np.argsort(keys[kept])]
    return Memory(keys=_encoded(keys[kept], "<u8"), offsets=_encoded(offsets[kept], "<f4"))


def position_errors(fitted_on: Dataset, scores: Array, wanted_for: Dataset) -> Array:
    """For each item of `wanted_for`, how far all results that are shown at its position stand above the scores.

    That is an error in the curve. A result mostly keeps its position, so memory would take it for the result's own.
    """
    position, wanted = (np.rint(np.exp(data.feedback.depth)).astype(np.intp) for data in (fitted_on, wanted_for))
    residual = fitted_on.centre(fitted_on.feedback.relevance - scores)
    size = max(position.max(), wanted.max()) + 1
    total = np.bincount(position, fitted_on.confidence * residual, size)
    evidence = np.bincount(position, fitted_on.confidence, size)
    return np.asarray(total / (evidence + POSITION_PRIOR))[wanted]


def likely_strength(earlier: Dataset, earlier_scores: Array, later: Dataset, later_scores: Array) -> float:
    """The usual k, or a higher one if the scores leave little to remember.

    The best k is mean relevance squared, over the variance of what the scores miss. That variance is the mean
    product of a result's residuals in two periods, to which their noise adds nothing.
    """
    mean = max(earlier.mean_relevance, 1e-12)
    before = Pairs.of(earlier, earlier_scores, USUAL_STRENGTH / mean)
    after = Pairs.of(later, later_scores, USUAL_STRENGTH / mean)
    keys_of = earlier.candidates.result_keys
    _, in_before, in_after = np.intersect1d(keys_of(before.candidate), keys_of(after.candidate), return_indices=True)
    weight = before.weight[in_before] * after.weight[in_after]
    if not weight.any():
        return USUAL_STRENGTH
    products = before.residual[in_before] * after.residual[in_after]
    missed = np.average(products, weights=weight) / mean**2
    return float(1 / np.clip(missed, 1 / MOST_STRENGTH, 1 / USUAL_STRENGTH))


def _encoded(values: Array, kind: str) -> str:
    return base64.b64encode(values.astype(kind).tobytes()).decode()
