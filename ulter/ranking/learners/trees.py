"""LightGBM trees on what the linear model leaves, under the same weighted squares within lists."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ulter.arrays import Array
from ulter.budget import CELL_BUDGET
from ulter.compilation import kernel
from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.learners import linear
from ulter.ranking.learners.base import FittedModel, Options
from ulter.ranking.learners.boosting import start_booster
from ulter.ranking.model.form import Setting

ROUNDS = (25, 50, 100, 200, 400)
RATE = 0.05
MOST_CELLS = CELL_BUDGET
# Small steps guard against noise. With this many items there is little, and one tree takes several rounds' step.
MANY_ITEMS = 75_000
ROUNDS_A_TREE = 5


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
    stride = ROUNDS_A_TREE if len(data.feedback) > MANY_ITEMS else 1
    data = data.with_feedback(sample_lists(data.feedback, most_cells // max(inputs, 20)))
    residual = data.target - data.linear_scores(coef)
    weight = data.confidence.astype(np.float32)
    parameters = {
        "objective": "none",
        "learning_rate": RATE * stride,
        "num_leaves": 31,
        "lambda_l2": 30,
        # Random thresholds and few features a tree: clicks are noisy, and greedy splits fit the noise.
        "extra_trees": True,
        "feature_fraction": min(max(8 / inputs, 0.3), 1.0),
        "seed": seed,
    }

    def derivatives(scores: Array, _: object) -> tuple[Array, Array]:
        return _gradient(scores, residual, weight, data.feedback.offsets), weight

    booster = start_booster(data.raw(), parameters, label=residual)
    grown = 0
    for count in rounds:
        for _ in range(grown // stride, count // stride):
            booster.update(fobj=derivatives)
        grown = count
        yield FittedModel(coef, booster)


@kernel()
def _gradient(scores: Array, wanted: Array, weight: Array, offsets: Array) -> Array:
    """weight x (the error, less its weighted mean in the list)."""
    gradient = np.empty(len(scores), np.float32)
    for code in range(len(offsets) - 1):
        weighted = 0.0
        total = 1e-300
        for item in range(offsets[code], offsets[code + 1]):
            weighted += weight[item] * (scores[item] - wanted[item])
            total += weight[item]
        for item in range(offsets[code], offsets[code + 1]):
            error = scores[item] - wanted[item]
            gradient[item] = weight[item] * (error - weighted / total)
    return gradient
