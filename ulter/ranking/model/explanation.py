"""Why a result scores as it does: parts that add up to its score exactly.

A term belongs to its input. In a tree, each split on a row's way down moves the mean value of the leaves still in
reach, and that step goes to the split's input. What every row gets alike is the rest.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ulter.arrays import Array, blocks
from ulter.scoring import BLOCK_ROWS, FormScorer, Lists, ModelScorer, StateReader, Tree, term_values

REST = "(rest)"


class Step(NamedTuple):
    """What one split's input adds for the rows that end in one leaf."""

    leaf: int
    input: int
    value: float


class Subtree(NamedTuple):
    """The leaves below a node, their mean value, and how many training rows reached them."""

    leaves: list[int]
    mean: float
    weight: float


def explained(model: ModelScorer, lists: Lists, state: StateReader | None = None) -> pd.DataFrame:
    """Each row's `contributions`, under the form that scores its list."""
    tables = []
    for form, rows in model.split(lists):
        if rows is None:
            return contributions(form, lists, state)
        tables.append(contributions(form, lists.where(rows), state).set_axis(np.flatnonzero(rows)))
    return pd.concat(tables).sort_index().fillna(0.0)


def contributions(form: FormScorer, lists: Lists, state: StateReader | None = None) -> pd.DataFrame:
    """A column for each feature, then for each signal of the state, and the rest."""
    matrix = form.inputs.matrix(lists)
    by_input, rest = _from_trees(form, matrix)
    parts: dict[str, Array] = defaultdict(lambda: np.zeros(lists.rows))
    for index, term in enumerate(form.form["terms"]):
        feature = form.form["inputs"][index]["feature"]
        parts[feature] += term_values(term, matrix[:, index]) + by_input[:, index]
    for name, values in form.category_effects(lists).items():
        parts[name] += values
    if form.needs:
        # To a reader, a result's own effect is part of what the model remembers.
        parts["(memory)"] += form.result_effect(lists)
        for signal, values in form.score_parts(lists, state).added.items():
            parts[f"({signal})"] += values
    parts[REST] += rest
    return pd.DataFrame(parts)


def _from_trees(form: FormScorer, matrix: Array) -> tuple[Array, float]:
    """(rows, inputs), and the sum of the trees' means."""
    trees = form.form["trees"]
    forest = form.forest
    by_input = np.zeros(matrix.shape)
    if not trees:
        return by_input, 0.0

    # The leaves of all the trees are numbered through.
    first_leaf = np.arange(len(trees)) * forest.leaf.shape[1]
    steps: list[Step] = []
    rest = 0.0
    for tree, first in zip(trees, first_leaf.tolist(), strict=True):
        rest += _credit(tree, 0, first, steps).mean
    leaf, column, value = zip(*steps, strict=True)
    by_leaf = sp.csr_array((value, (leaf, column)), (forest.leaf.size, matrix.shape[1]))

    for rows in blocks(len(matrix), BLOCK_ROWS):
        within_tree = np.take_along_axis(forest.leaf, forest.reached(matrix[rows]), axis=1)
        leaves = within_tree.T + first_leaf  # (rows, trees)
        starts = np.arange(len(leaves) + 1) * len(trees)
        shape = (len(leaves), forest.leaf.size)
        reached = sp.csr_array((np.ones(leaves.size), leaves.ravel(), starts), shape)
        by_input[rows] = (reached @ by_leaf).toarray()
    return by_input, rest


def _credit(tree: Tree, node: int, first: int, steps: list[Step]) -> Subtree:
    """Add every step below the node to `steps`. The tree's leaves are numbered from `first`."""
    if node < 0:
        leaf = -node - 1
        weight = max(tree["counts"][leaf], 1) if "counts" in tree else 1
        return Subtree([first + leaf], tree["leaves"][leaf], weight)
    left = _credit(tree, tree["left"][node], first, steps)
    right = _credit(tree, tree["right"][node], first, steps)
    total = left.weight + right.weight
    mean = (left.mean * left.weight + right.mean * right.weight) / total
    for child in (left, right):
        steps += [Step(leaf, tree["input"][node], child.mean - mean) for leaf in child.leaves]
    return Subtree(left.leaves + right.leaves, mean, total)
