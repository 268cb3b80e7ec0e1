"""LightGBM trees, and their translation into the stored model's own form."""

from collections.abc import Mapping
from typing import NamedTuple

import lightgbm
import numpy as np

from ulter.arrays import Array
from ulter.ranking.dataset import Dataset
from ulter.ranking.model.form import Form
from ulter.ranking.preparation import median
from ulter.scoring import FLOAT32_MAX, Term, Tree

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
NO_TERM: Term = {"edges": [], "values": [0.0], "missing": 0.0}
# The bits of a split's `decision_type` in LightGBM's model text.
MISSING_GOES_LEFT = 0b0010
SAW_MISSING = 0b1000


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
            # Our own scorer is several times as fast as `predict`.
            inputs = data.preparation.inputs
            new_trees = stored_trees(self, start=known.trees)
            added = Form("", inputs, [NO_TERM] * len(inputs), new_trees).score_matrix(known.matrix)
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


def stored_trees(booster: Booster, *, start: int = 0, without: int | None = None) -> list[Tree]:
    """The booster's trees from number `start`, as the model stores them.

    `without` drops the trees that split on that column.
    """
    # The text is far quicker to write and to read than the JSON of `dump_model`.
    text = booster.model_to_string(start_iteration=start).partition("end of trees")[0]
    trees = []
    for block in text.split("\nTree=")[1:]:
        lines = [line.partition("=") for line in block.splitlines()]
        fields = {name: values.split() for name, _, values in lines}
        if fields["split_feature"]:
            trees.append(_tree(fields, np.array(booster.medians)))
    return [tree for tree in trees if without not in tree["input"]]


def _tree(fields: Mapping[str, list[str]], medians: Array) -> Tree:
    """One tree of LightGBM's model text, which numbers nodes and leaves as we do."""
    column = np.array(fields["split_feature"], int)
    threshold = np.array(fields["threshold"], float)
    decision = np.array(fields["decision_type"], int)

    # LightGBM goes left on x <= a double; we go left on x < the next float32 above it.
    rounded = threshold.clip(-FLOAT32_MAX, FLOAT32_MAX / 2).astype(np.float32)
    above = np.where(rounded <= threshold, np.nextafter(rounded, np.float32(np.inf)), rounded)
    # For a feature that was never missing in training, LightGBM would read a missing value as 0.
    as_median = medians[column] <= threshold
    as_trained = (decision & MISSING_GOES_LEFT) > 0
    return Tree(
        input=column.tolist(),
        threshold=above.tolist(),
        missing_left=np.where(decision & SAW_MISSING, as_trained, as_median).tolist(),
        left=list(map(int, fields["left_child"])),
        right=list(map(int, fields["right_child"])),
        leaves=list(map(float, fields["leaf_value"])),
        counts=list(map(int, fields["leaf_count"])),
    )
