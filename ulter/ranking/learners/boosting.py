"""LightGBM trees, and their translation into the stored model's own form."""

from typing import Any

import lightgbm
import numpy as np

from ulter.arrays import Array
from ulter.ranking.dataset import Dataset
from ulter.ranking.preparation import median
from ulter.scoring import FLOAT32_MAX, Tree

THREADED_CELLS = 8_000_000
MEDIAN_ROWS = 20_000
COMMON = {
    "verbosity": -1,
    "deterministic": True,
    "force_col_wise": True,
    "max_bin": 63,
    "bin_construct_sample_cnt": 20_000,  # ample for 63 bins; the default ten times as many take a second to sort
    "feature_pre_filter": False,
}


class Booster(lightgbm.Booster):
    medians: list[float]  # of each column that it is trained on
    scored: dict[
        int, tuple[Dataset, Array, int, Array]
    ]  # by data: itself, its inputs, and so many trees' scores

    def scores(self, data: Dataset) -> Array:
        """Tuning asks again as trees are added, so only the new ones are evaluated."""
        _, matrix, done, scores = self.scored.get(id(data)) or (
            data,
            data.raw(),
            0,
            np.zeros(len(data.feedback)),
        )
        if (count := self.current_iteration()) > done:
            scores = scores + self.predict(matrix, start_iteration=done, num_threads=1)
        self.scored[id(data)] = data, matrix, count, scores
        return scores


def start_booster(matrix: Array, parameters: dict[str, Any], **columns: Any) -> Booster:
    """A booster with no trees yet; each `update` adds one."""
    # On little data a second thread gains nothing, and on a busy machine it costs tenfold.
    parameters = {**COMMON, "num_threads": 1 if matrix.size < THREADED_CELLS else 0, **parameters}
    booster = Booster(parameters, lightgbm.Dataset(matrix, params=parameters, **columns))
    booster.scored = {}
    booster.medians = [median(column) for column in matrix[:: len(matrix) // MEDIAN_ROWS + 1].T]
    return booster


def stored_trees(booster: Booster, *, without: int | None = None) -> list[Tree]:
    """`without` drops the trees that split on that column."""
    trees = []
    for dumped in booster.dump_model()["tree_info"]:
        tree = Tree(
            input=[], threshold=[], missing_left=[], left=[], right=[], leaves=[], counts=[]
        )
        _add(dumped["tree_structure"], tree, booster.medians)
        if tree["input"] and without not in tree["input"]:
            trees.append(tree)
    return trees


def _add(node: dict[str, Any], tree: Tree, medians: list[float]) -> int:
    if "leaf_value" in node:
        tree["leaves"].append(node["leaf_value"])
        tree["counts"].append(node.get("leaf_count", 0))
        return -len(tree["leaves"])
    index, threshold = len(tree["input"]), node["threshold"]
    # LightGBM goes left on x <= a double; we go left on x < the next float32 above it.
    rounded = np.float32(np.clip(threshold, -FLOAT32_MAX, FLOAT32_MAX / 2))
    tree["threshold"].append(
        float(rounded if float(rounded) > threshold else np.nextafter(rounded, np.float32(np.inf)))
    )
    tree["input"].append(node["split_feature"])
    # For a feature that was never missing in training, LightGBM would read a missing value as 0.
    as_median = medians[node["split_feature"]] <= threshold
    tree["missing_left"].append(
        node["default_left"] if node["missing_type"] == "NaN" else as_median
    )
    tree["left"].append(0)
    tree["right"].append(0)
    tree["left"][index] = _add(node["left_child"], tree, medians)
    tree["right"][index] = _add(node["right_child"], tree, medians)
    return index
