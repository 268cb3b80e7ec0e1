"""The learners. Each takes a dataset and a list of settings, and yields one fit for each setting."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulter.arrays import Array, blocks
from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.learners.boosting import start_booster
from ulter.ranking.svm.shards import Placement, make_shards, on_threads
from ulter.ranking.svm.solver import solve

COSTS = (0.03, 0.3, 3.0, 30.0)
CLIPS = (0.3, 0.1, 0.03, 0.0)
RIDGES = (30_000.0, 10_000.0, 3000.0, 1000.0, 300.0, 100.0, 30.0, 10.0, 3.0)
PRIOR_FALL = 0.3  # of mean relevance, for each unit of log position
DEPTH_RIDGE = 100.0
ROUNDS = (25, 50, 100, 200, 400)
MOST_TREE_CELLS = 40_000_000

Setting = dict[str, float]


@dataclass(frozen=True)
class Fit:
    coef: Array
    booster: Any = None
    gap: float | None = None

    def scores(self, data: Dataset) -> Array:
        scores = data.X @ self.coef
        return scores + self.booster.predict(data.raw(), num_threads=1) if self.booster else scores


@dataclass(frozen=True)
class Context:
    seed: int = 0
    start: Array | None = None  # weights to begin from; they change the work, not the optimum
    placement: Placement = on_threads


Learner = Callable[[Dataset, Sequence[Setting], Context], Iterator[Fit]]


def svm(data: Dataset, settings: Sequence[Setting], context: Context) -> Iterator[Fit]:
    """Propensity SVM-Rank; a setting with no `clip` is naive SVM-Rank.

    Under trust bias a result can have fewer clicks than its position gives for nothing, and so a
    negative weight. It is then pushed below the others, which bounds the same risk and stays convex.
    """
    feedback, starts = (data.feedback, dict.fromkeys((setting["C"] for setting in settings), context.start))
    rows, coef = np.arange(len(feedback), dtype=np.int32), context.start
    for setting in settings:
        weight = feedback.weights[setting["clip"]] if "clip" in setting else feedback.labels
        scale = setting["C"] / max(float(feedback.labels.sum(dtype=float)), 1e-9)
        shards = make_shards(data.X, rows, feedback.offsets, weight.astype(float) * scale)
        start = coef if starts[setting["C"]] is None else starts[setting["C"]]
        solution = solve(shards, data.preparation.width, start=start, placement=context.placement)
        coef = starts[setting["C"]] = solution.coef
        yield Fit(solution.coef, gap=solution.gap)


def linear(data: Dataset, settings: Sequence[Setting], context: Context) -> Iterator[Fit]:
    """Ridge regression on corrected relevance, centred within each list, and shrunk toward the old ranker.

    An error in the curve looks just like a taste for, or against, whatever that ranker put on top. So
    this is where a small log misleads most, and also where something is known: it beats chance.
    """
    feedback, identity = data.feedback, np.eye(data.preparation.width)
    products = data.gram(data.target, feedback.depth)
    gram, with_target, with_depth = products[:-2, :-2], products[:-2, -2], products[:-2, -1]
    mean = max((feedback.relevance * feedback.exposure).sum(dtype=float) / feedback.exposure.sum(dtype=float), 0.0)
    prior = -PRIOR_FALL * mean * np.linalg.solve(gram + DEPTH_RIDGE * identity, with_depth)
    for setting in settings:
        yield Fit(np.linalg.solve(gram + setting["ridge"] * identity, with_target + setting["ridge"] * prior))


def trees(data: Dataset, settings: Sequence[Setting], context: Context) -> Iterator[Fit]:
    """LightGBM trees on what the linear model leaves. Settings share a ridge, and rise in `rounds`."""
    coef = next(linear(data, settings[:1], context)).coef
    inputs = len(data.preparation.inputs)
    data = data.with_feedback(sample_lists(data.feedback, MOST_TREE_CELLS // max(inputs, 20)))
    residual = data.target - np.concatenate([data.X[part] @ coef for part in blocks(len(data.X), 50_000)])
    weight = data.confidence.astype(float)
    parameters = {
        "objective": "none",
        "learning_rate": 0.05,
        "num_leaves": 31,
        "lambda_l2": 30,
        # Random thresholds and few features a tree: clicks are noisy, and greedy splits fit the noise.
        "extra_trees": True,
        "feature_fraction": min(max(8 / inputs, 0.3), 1.0),
        "seed": context.seed,
    }
    booster, grown = start_booster(data.raw(), parameters, label=residual), 0
    for setting in settings:
        for _ in range(grown, int(setting["rounds"])):
            booster.update(fobj=lambda scores, _: (weight * data.centre(scores - residual), weight))
        grown = int(setting["rounds"])
        yield Fit(coef, booster)
