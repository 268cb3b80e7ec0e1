"""LightGBM trees, and their translation into the stored model's own form."""

from collections.abc import Mapping
from typing import Any, NamedTuple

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


class _Scored(NamedTuple):
    """The scores that a booster's first `trees` gave some data, and that data's inputs."""

    data: Dataset  # held, so that no other object can take its id
    matrix: Array
    trees: int
    scores: Array


class Booster(lightgbm.Booster):
    """A LightGBM booster that also remembers its columns' medians, and the scores that it has given."""

    medians: list[float]  # of each column that it is trained on
    scored: dict[int, _Scored]  # by the id of the data

    def scores(self, data: Dataset) -> Array:
        """Tuning asks again as trees are added, so only the new ones are evaluated."""
        known = self.scored.get(id(data))
        if known is None:
            known = _Scored(data, data.raw(), trees=0, scores=np.zeros(len(data.feedback)))
        trees = self.current_iteration()
        if trees > known.trees:
            added = self.predict(known.matrix, start_iteration=known.trees, num_threads=1)
            known = known._replace(trees=trees, scores=known.scores + added)
        self.scored[id(data)] = known
        return known.scores


def start_booster(
    matrix: Array, parameters: Mapping[str, object], label: Array, weight: Array | None = None
) -> Booster:
    """A booster with no trees yet; each `update` adds one."""
    # On little data a second thread gains nothing, and on a busy machine it costs tenfold.
    threads = 1 if matrix.size < THREADED_CELLS else 0
    params = {**COMMON, "num_threads": threads, **parameters}
    booster = Booster(params, lightgbm.Dataset(matrix, label, weight=weight, params=params))
    booster.scored = {}
    sample = matrix[:: len(matrix) // MEDIAN_ROWS + 1]
    booster.medians = [median(column) for column in sample.T]
    return booster


def stored_trees(booster: Booster, *, without: int | None = None) -> list[Tree]:
    """The booster's trees as the model stores them. `without` drops the trees that split on that column."""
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
    """Append a node of LightGBM's JSON dump, and all below it, to `tree`. Returns its index, negative for a leaf."""
    if "leaf_value" in node:
        tree["leaves"].append(node["leaf_value"])
        tree["counts"].append(node.get("leaf_count", 0))
        return -len(tree["leaves"])
    index = len(tree["input"])
    threshold = node["threshold"]
    # LightGBM goes left on x <= a double; we go left on x < the next float32 above it.
    rounded = np.float32(np.clip(threshold, -FLOAT32_MAX, FLOAT32_MAX / 2))
    if float(rounded) <= threshold:
        rounded = np.nextafter(rounded, np.float32(np.inf))
    tree["threshold"].append(float(rounded))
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
