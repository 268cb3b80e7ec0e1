"""Shrunk effects for groups of results: the values of a category, or one result across queries.

The model is residual_i = sum of its groups' effects + noise, with var(effect) = t and var(noise_i) = s / weight_i.
The best prediction of the effects is then a ridge regression with penalty s / t (Henderson, 1975).
"""

from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp
from sklearn.linear_model import Ridge

from ulter.arrays import Array, centred, first_of
from ulter.ranking.dataset import Dataset
from ulter.ranking.model.inputs import words_of
from ulter.scoring import LEVEL_PRIOR, members

STANDARD_ERRORS = 2.0  # by which the groups must differ before they get effects at all


class Pairs(NamedTuple):
    """Each query and result that was shown, and how far its relevance stands above the model's."""

    candidate: Array  # one of the pair's
    weight: Array  # exposure / (exposure + k): near 1 for a pair that is well measured
    residual: Array  # less the level of its query

    @classmethod
    def of(cls, data: Dataset, scores: Array, half_exposure: float) -> "Pairs":
        """`scores` are in units of relevance, and `half_exposure` is k."""
        feedback = data.feedback
        pair = data.pair
        residual = feedback.relevance - scores
        no_query = data.candidates.query[feedback.candidate] == 0
        residual -= np.average(residual, weights=data.confidence)
        if no_query.any():  # then only the list tells an easy search from a good result
            residual = np.where(
                no_query, centred(residual, feedback.list_of, feedback.exposure), residual
            )
        exposure = np.bincount(pair, feedback.exposure)
        residual = np.bincount(pair, feedback.exposure * residual) / np.maximum(exposure, 1e-300)
        candidate = feedback.candidate[first_of(pair, len(exposure))]
        weight = exposure / (exposure + half_exposure)
        query = pd.factorize(data.candidates.folded_query[candidate])[0]
        query_weight = np.bincount(query, weight) + LEVEL_PRIOR
        level = np.bincount(query, weight * residual) / query_weight
        return cls(candidate, weight, residual - level[query])


def group_effects(membership: sp.csr_array, pairs: Pairs) -> Array:
    """One effect for each column of `membership`, which is (pairs, groups) of 0 and 1.

    t is the mean product of two different members' residuals, to which their noise adds nothing.
    """
    weight = pairs.weight
    weighted = pairs.weight * pairs.residual
    noise = float(np.mean(weighted * pairs.residual))
    products = np.sum((weighted @ membership) ** 2 - weighted**2 @ membership)
    evidence = np.sum((weight @ membership) ** 2 - weight**2 @ membership)
    if evidence < 1e-9 or products <= STANDARD_ERRORS * noise * np.sqrt(2 * evidence):
        return np.zeros(membership.shape[1])
    ridge = Ridge(noise * evidence / products, fit_intercept=False, solver="sparse_cg", tol=1e-6)
    return np.asarray(ridge.fit(membership, pairs.residual, sample_weight=weight).coef_)


def one_hot(codes: Array, size: int) -> sp.csr_array:
    count = len(codes)
    return sp.csr_array((np.ones(count), codes, np.arange(count + 1)), (count, size))


def category_effects(
    data: Dataset, pairs: Pairs, names: list[str], most: int
) -> tuple[dict[str, dict[str, float]], Pairs]:
    """For each of these categories, the effects of up to `most` values that have no input. Also what they leave."""
    found = {}
    for name in names:
        codes = data.candidates.features[pairs.candidate, data.candidates.names.index(name)]
        index, words = words_of(data.candidates, name, codes)
        with_input = {
            item.get("level") for item in data.preparation.inputs if item["feature"] == name
        }
        # A word is a cell's text, and may be a list of several values.
        word_of_entry = []
        value_of_entry = []
        for word, text in enumerate(words):
            for value in sorted(members(text) - with_input):
                word_of_entry.append(word)
                value_of_entry.append(value)
        if not value_of_entry:
            continue
        column, values = pd.factorize(np.array(value_of_entry, object))
        shape = (len(words), len(values))
        by_word = sp.csr_array((np.ones(len(column)), (word_of_entry, column)), shape)
        membership = one_hot(index, len(words)) @ by_word
        effects = group_effects(membership, pairs)
        importance = effects**2 * (pairs.weight @ membership)
        most_important_first = np.argsort(-importance, kind="stable")
        effects[most_important_first[most:]] = 0
        if effects.any():
            kept = effects != 0
            found[name] = dict(zip(values[kept].tolist(), effects[kept].tolist(), strict=True))
            pairs = pairs._replace(residual=pairs.residual - membership @ effects)
    return found, pairs


def open_categories(data: Dataset, names: list[str]) -> list[str]:
    """Those of `names` that are categories, and have values without an input."""
    with_input = {(item["feature"], item.get("level")) for item in data.preparation.inputs}
    levels = data.candidates.levels
    return [
        name
        for name in names
        if any(
            (name, value) not in with_input
            for word in levels.get(name, ())
            for value in members(word)
        )
    ]


def relevance_unit(data: Dataset, scores: Array) -> float:
    """The relevance that one unit of these scores is worth, for a learner whose scores have no scale."""
    scores = data.centre(scores)
    squares = max(data.confidence @ scores**2, 1e-300)
    slope = (data.confidence * scores) @ data.target / squares
    least = 1e-3 * data.mean_relevance / max(float(scores.std()), 1e-6)
    return max(float(slope), least)
