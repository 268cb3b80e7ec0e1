"""A compiled form of `scoring.tree_values`, for the millions of candidates that the gate scores."""

from concurrent.futures import ThreadPoolExecutor
from typing import Any

import numpy as np
from numba import config, njit

from ulter.arrays import Array, blocks


def add_trees(trees: list[dict[str, Any]], matrix: Array, scores: Array) -> None:
    arrays = [
        (
            np.array(tree["input"]),
            np.array(tree["threshold"], np.float32),
            np.array(tree["missing_left"]),
            np.column_stack([tree["right"], tree["left"]]),
            np.array(tree["leaves"]),
        )
        for tree in trees
    ]

    def add_to(part: slice) -> None:
        for tree in arrays:
            _add_tree(*tree, matrix[part], scores[part])

    with ThreadPoolExecutor(config.NUMBA_NUM_THREADS) as pool:
        list(pool.map(add_to, blocks(len(matrix), 8192)))  # rows stay in the processor's cache from tree to tree


@njit(cache=True, nogil=True)
def _add_tree(
    column: Array, threshold: Array, missing_left: Array, child: Array, leaves: Array, matrix: Array, scores: Array
) -> None:
    # All rows descend a level at a time, so that no step waits for a mispredicted branch.
    node, active, count = np.zeros(len(matrix), np.int64), np.arange(len(matrix)), len(matrix)
    while count:
        descending, count = count, 0
        for index in range(descending):
            row = active[index]
            here = node[row]
            x = matrix[row, column[here]]
            node[row] = child[here, int((x < threshold[here]) | ((x != x) & missing_left[here]))]
            active[count] = row
            count += node[row] >= 0
    for row in range(len(matrix)):
        scores[row] += leaves[-node[row] - 1]
