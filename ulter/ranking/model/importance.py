"""Which features matter to a ranker."""

from dataclasses import replace
from typing import Any

import numpy as np

from ulter.arrays import Array, centred
from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.model import scoring
from ulter.ranking.model.ranker import Ranker

SAMPLE_ITEMS = 2000


def with_importance(ranker: Ranker, data: Dataset) -> Ranker:
    """How far each feature moves scores within lists: its own term, and its share of the trees' splits."""
    sample = data.with_feedback(sample_lists(data.feedback, SAMPLE_ITEMS))
    columns = np.ascontiguousarray(sample.raw().T)
    effects = np.array([scoring.term_values(term, x) for term, x in zip(ranker.terms, columns, strict=True)])
    for tree in ranker.trees:
        _credit_splits(tree, 0, np.arange(columns.shape[1]), scoring.tree_values(tree, columns), columns, effects)
    names = np.array([item["feature"] for item in ranker.inputs])
    spread = {
        name: float(centred(effects[names == name].sum(axis=0), sample.feedback.list_of).std())
        for name in ranker.features
    }
    total = sum(spread.values()) or 1.0
    return replace(
        ranker, importance={name: spread[name] / total for name in sorted(spread, key=lambda name: -spread[name])}
    )


def _credit_splits(tree: dict[str, Any], node: int, rows: Array, values: Array, columns: Array, effects: Array) -> None:
    """Each split's input is credited with the change in the mean value from the node to its child."""
    if node < 0 or not len(rows):
        return
    left, mean = (scoring.goes_left(tree, node, columns[tree["input"][node], rows]), values[rows].mean())
    for child, members in ((tree["left"][node], rows[left]), (tree["right"][node], rows[~left])):
        if len(members):
            effects[tree["input"][node], members] += values[members].mean() - mean
            _credit_splits(tree, child, members, values, columns, effects)
