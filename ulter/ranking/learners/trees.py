"""LightGBM trees on what the linear model leaves, under the same weighted squares within lists."""

from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.budget import CELL_BUDGET
from ulter.compilation import kernel
from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.learners import linear
from ulter.ranking.learners.base import FittedModel, Options
from ulter.ranking.learners.boosting import start_booster
from ulter.ranking.model.form import Setting

ROUNDS = (25, 50, 100, 200, 400)
MOST_CELLS = CELL_BUDGET
MANY_ITEMS = 75_000
MANY_RESULTS = 75_000
FEWEST_INPUTS_A_TREE = 8


class Growth(NamedTuple):
    """How trees are grown."""

    rounds_a_tree: int
    share_of_inputs: float  # that each tree may split on
    parameters: dict[str, object]  # LightGBM's


# Clicks are noisy, so thresholds are random: the best ones would fit the noise.
RANDOM_SPLITS = {"num_leaves": 31, "extra_trees": True}
SMALL_STEPS = Growth(1, 0.3, {"learning_rate": 0.05, **RANDOM_SPLITS})
LARGE_STEPS = Growth(5, 0.3, {"learning_rate": 0.25, **RANDOM_SPLITS})
GREEDY = Growth(
    10,
    0.5,
    {"learning_rate": 0.35, "num_leaves": 12, "max_bin": 31, "bin_construct_sample_cnt": 5000},
)


def settings(options: Options, chosen: Mapping[str, Setting]) -> list[Setting]:
    return [chosen["linear"] | {"rounds": rounds} for rounds in ROUNDS]


def fits(data: Dataset, settings: Sequence[Setting], options: Options) -> Iterator[FittedModel]:
    """The settings share a ridge, and rise in `rounds`."""
    coef = next(linear.fits(data, settings[:1], options)).coef
    rounds = [int(setting["rounds"]) for setting in settings]
    return boosted(data, coef, rounds, options.seed, MOST_CELLS)


def boosted(
    data: Dataset, coef: Array, rounds: Sequence[int], seed: int, most_cells: int
) -> Iterator[FittedModel]:
    """The linear model `coef` with each of these rising numbers of rounds."""
    inputs = len(data.preparation.inputs)
    items = len(data.feedback)
    data = data.with_feedback(sample_lists(data.feedback, most_cells // max(inputs, 20)))
    growth = _growth(items, data)
    residual = data.target - data.linear_scores(coef)
    weight = data.confidence.astype(np.float32)
    parameters = {
        "objective": "none",
        "lambda_l2": 30,
        "feature_fraction": min(max(FEWEST_INPUTS_A_TREE / inputs, growth.share_of_inputs), 1.0),
        "seed": seed,
        **growth.parameters,
    }

    def derivatives(scores: Array, _: object) -> tuple[Array, Array]:
        gradient = np.empty_like(weight)
        _fill_gradient(scores, residual, weight, data.feedback.offsets, gradient)
        return gradient, weight

    booster = start_booster(data.raw(), parameters, label=residual)
    grown = 0
    for count in rounds:
        for _ in range(grown // growth.rounds_a_tree, count // growth.rounds_a_tree):
            booster.update(fobj=derivatives)
        grown = count
        yield FittedModel(coef, booster)


def _growth(items: int, sample: Dataset) -> Growth:
    """For a log with this many items, of which the trees see the `sample`."""
    if items <= MANY_ITEMS:
        return SMALL_STEPS  # they guard against noise, of which many items have little
    # Large trees come to know a small catalogue's results by their features, which is a true gain. With many results
    # there are only the features' own effects to find, and a few small trees with the best splits find more of them.
    results = pd.unique(sample.candidates.doc[sample.feedback.candidate])
    return GREEDY if len(results) > MANY_RESULTS else LARGE_STEPS


@kernel()
def _fill_gradient(
    scores: Array, wanted: Array, weight: Array, offsets: Array, gradient: Array
) -> None:
    """weight x (the error, less its weighted mean in the list)."""
    for code in range(len(offsets) - 1):
        weighted = 0.0
        total = 1e-300
        for item in range(offsets[code], offsets[code + 1]):
            weighted += weight[item] * (scores[item] - wanted[item])
            total += weight[item]
        for item in range(offsets[code], offsets[code + 1]):
            error = scores[item] - wanted[item]
            gradient[item] = weight[item] * (error - weighted / total)
