"""Ranks within lists, and the metrics built on them. Tied results share their ranks equally."""

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel

SHORT_LIST = 32  # up to here, sorting by insertion beats a call to argsort


@kernel(inline="always")
def _sort_best_first(scores: Array, start: int, size: int, order: Array) -> None:
    """Write into `order` the rows of the list that begins at `start`, highest score first."""
    if size > SHORT_LIST:
        order[:size] = start + np.argsort(-scores[start : start + size])
        return
    for count in range(size):
        place = count
        while place and scores[order[place - 1]] < scores[start + count]:
            order[place] = order[place - 1]
            place -= 1
        order[place] = start + count


@kernel()
def tied_ranks(scores: Array, offsets: Array) -> Array:
    """(rows, 2): the first and the last rank of each row's tie, from 0. They are equal for a row that is in none."""
    ranks = np.empty((len(scores), 2), np.int32)
    order = np.empty(len(scores), np.int64)
    for code in range(len(offsets) - 1):
        size = offsets[code + 1] - offsets[code]
        first = 0
        _sort_best_first(scores, offsets[code], size, order)
        for last in range(size):
            if last + 1 == size or scores[order[last + 1]] != scores[order[last]]:
                for tied in range(first, last + 1):
                    ranks[order[tied], 0] = first
                    ranks[order[tied], 1] = last
                first = last + 1
    return ranks


@kernel()
def value_at(ranks: Array, by_rank: Array) -> Array:
    """For each row of `tied_ranks`, the mean of `by_rank` over its tie."""
    total_above = np.zeros(len(by_rank) + 1)
    total_above[1:] = np.cumsum(by_rank)
    values = np.empty(len(ranks))
    for row in range(len(ranks)):
        first = ranks[row, 0]
        last = ranks[row, 1]
        if first == last:
            values[row] = by_rank[first]
        else:
            values[row] = (total_above[last + 1] - total_above[first]) / (last + 1 - first)
    return values


def value_of_rank(scores: Array, offsets: Array, by_rank: Array) -> Array:
    """by_rank[rank - 1] for each row, averaged over a tie: no tie falls in the order of the rows."""
    return np.asarray(value_at(tied_ranks(scores, offsets), by_rank))


def discounts(size: int, k: int) -> Array:
    """DCG's weight for each of `size` ranks: 1 / log2(1 + rank), and 0 below the top k."""
    ranks = np.arange(1, size + 1)
    return np.where(ranks <= k, 1 / np.log2(1 + ranks), 0.0)


def dcg(scores: Array, gains: Array, offsets: Array, k: int = 10) -> Array:
    """The sum of gain / log2(1 + rank) over each list's top k."""
    longest = np.diff(offsets).max()
    discount = value_of_rank(np.asarray(scores, float), offsets, discounts(longest, k))
    return np.add.reduceat(discount * gains, offsets[:-1])


def ndcg(scores: Array, grades: Array, offsets: Array, k: int = 10) -> Array:
    """NDCG with gain 2^grade - 1, for each list that has a relevant result."""
    gains = 2.0 ** np.maximum(grades, 0) - 1
    ideal = dcg(gains, gains, offsets, k)
    return dcg(scores, gains, offsets, k)[ideal > 0] / ideal[ideal > 0]
