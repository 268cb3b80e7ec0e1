"""Why a result scores as it does: parts that add up to its score exactly.

A term belongs to its input. In a tree, each split on a row's way down moves the mean value of the leaves still in
reach, and that step goes to the split's input. What every row gets alike is the rest.
"""

from collections import defaultdict
from collections.abc import Mapping

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ulter.arrays import Array, blocks
from ulter.scoring import BLOCK_ROWS, FormScorer, Tree, term_values

REST = "(rest)"


def contributions(
    form: FormScorer, matrix: Array, effects: Mapping[str, Array], added: Mapping[str, Array]
) -> pd.DataFrame:
    """A column for each feature, then for each signal of the state, and the rest. `matrix` is (rows, inputs)."""
    by_input, rest = _from_trees(form, matrix)
    parts: dict[str, Array] = defaultdict(lambda: np.zeros(len(matrix)))
    for index, (item, term) in enumerate(zip(form.form["inputs"], form.form["terms"], strict=True)):
        parts[item["feature"]] += term_values(term, matrix[:, index]) + by_input[:, index]
    for name, values in effects.items():
        parts[name] += values
    for signal, values in added.items():
        parts[f"({signal})"] += values
    parts[REST] += rest
    return pd.DataFrame(parts)


def _from_trees(form: FormScorer, matrix: Array) -> tuple[Array, float]:
    """(rows, inputs), and the sum of the trees' means."""
    trees, forest, by_input = form.form["trees"], form.forest, np.zeros(matrix.shape)
    if not trees:
        return by_input, 0.0
    first_leaf = np.arange(len(trees)) * forest.leaf.shape[1]
    steps: list[tuple[int, int, float]] = []
    rest = sum(
        _credit(tree, 0, first, steps)[1]
        for tree, first in zip(trees, first_leaf.tolist(), strict=True)
    )
    leaf, column, step = zip(*steps, strict=True)
    by_leaf = sp.csr_array((step, (leaf, column)), (forest.leaf.size, matrix.shape[1]))
    for rows in blocks(len(matrix), BLOCK_ROWS):
        leaves = (
            np.take_along_axis(forest.leaf, forest.reached(matrix[rows]), axis=1).T + first_leaf
        )  # (rows, trees)
        starts = np.arange(len(leaves) + 1) * len(trees)
        reached = sp.csr_array(
            (np.ones(leaves.size), leaves.ravel(), starts), (len(leaves), forest.leaf.size)
        )
        by_input[rows] = (reached @ by_leaf).toarray()
    return by_input, rest


def _credit(
    tree: Tree, node: int, first: int, steps: list[tuple[int, int, float]]
) -> tuple[list[int], float, float]:
    """Add each (leaf, input, step) below the node to `steps`. Returns its leaves, their mean, and their weight."""
    if node < 0:
        weight = max(tree["counts"][-node - 1], 1) if "counts" in tree else 1
        return [first - node - 1], tree["leaves"][-node - 1], weight
    children = [
        _credit(tree, child, first, steps) for child in (tree["left"][node], tree["right"][node])
    ]
    total = sum(weight for _, _, weight in children)
    mean = sum(value * weight for _, value, weight in children) / total
    steps += [
        (leaf, tree["input"][node], value - mean)
        for leaves, value, _ in children
        for leaf in leaves
    ]
    return children[0][0] + children[1][0], mean, total
