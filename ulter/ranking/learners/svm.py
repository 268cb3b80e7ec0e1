"""Propensity SVM-Rank, whose objective is in `svm.estimator`.

Under trust bias a result can have fewer clicks than its position gives for nothing, and so a
negative weight. It is then pushed below the others, which bounds the same risk and stays convex.
"""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from ulter.arrays import Array
from ulter.ranking.dataset import Dataset
from ulter.ranking.learners.base import FittedModel, Options
from ulter.ranking.model.form import Setting
from ulter.ranking.svm.shards import make_shards
from ulter.ranking.svm.solver import solve

COSTS = (0.03, 0.3, 3.0, 30.0)
CLIPS = (0.3, 0.1, 0.03, 0.0)


def costs(options: Options) -> Sequence[float]:
    return [options.fixed["C"]] if "C" in options.fixed else COSTS


def clips(options: Options) -> Sequence[float]:
    return [options.fixed["clip"]] if "clip" in options.fixed else CLIPS


def settings(options: Options, chosen: Mapping[str, Setting]) -> list[Setting]:
    return [{"C": cost, "clip": clip} for clip in clips(options) for cost in costs(options)]


def fits(data: Dataset, settings: Sequence[Setting], options: Options) -> Iterator[FittedModel]:
    """A setting with no `clip` counts raw clicks."""
    feedback = data.feedback
    # A result that never came into view is no negative.
    seen = feedback.exposure > 0
    rows = np.flatnonzero(seen)
    offsets = np.unique(np.searchsorted(rows, feedback.offsets))
    latest = options.start
    latest_by_cost: dict[float, Array] = {}  # a solution with the same C is the better start
    for setting in settings:
        weight = feedback.weights[setting["clip"]] if "clip" in setting else feedback.labels
        clicks = float(feedback.labels.sum(dtype=float))
        scale = setting["C"] / max(clicks, 1e-9)
        shards = make_shards(data.X, rows, offsets, weight[seen].astype(float) * scale)
        start = latest_by_cost.get(setting["C"], latest)
        solution = solve(shards, data.preparation.width, start=start, placement=options.placement)
        latest = latest_by_cost[setting["C"]] = solution.coef
        yield FittedModel(solution.coef, gap=solution.gap)
