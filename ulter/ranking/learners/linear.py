"""Ridge regression on corrected relevance, centred within each list, and shrunk toward the old ranker.

    minimise  sum_i confidence_i (target_i - x_i.w)^2 + ridge |w - prior|^2

An error in the curve looks just like a taste for, or against, whatever that ranker put on top. So this is where a
small log misleads most, and also where something is known: the ranker beats chance. `prior` is a linear copy of it.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ulter.arrays import Array
from ulter.ranking.dataset import Dataset
from ulter.ranking.learners.base import FittedModel, Options
from ulter.ranking.model.form import Setting

RIDGES = (30_000.0, 10_000.0, 3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0)
PRIOR_FALL = 0.3  # of mean relevance, for each unit of log position
DEPTH_RIDGE = 100.0  # for the copy of the old ranker


def settings(options: Options, chosen: Mapping[str, Setting]) -> list[Setting]:
    return [{"ridge": ridge} for ridge in RIDGES]


def fits(data: Dataset, settings: Sequence[Setting], options: Options) -> Iterator[FittedModel]:
    # The rows may not fit in memory, and every ridge shares their products, so the solves start from those.
    products = data.gram(data.target, data.feedback.depth)
    gram = products[:-2, :-2]
    with_target = products[:-2, -2]
    with_depth = products[:-2, -1]
    spectrum, basis = np.linalg.eigh(gram)

    def solved(ridge: float, right: Array) -> Array:
        return basis @ (basis.T @ right / (spectrum + ridge))

    prior = -PRIOR_FALL * data.mean_relevance * solved(DEPTH_RIDGE, with_depth)
    for setting in settings:
        yield FittedModel(solved(setting["ridge"], with_target + setting["ridge"] * prior))
