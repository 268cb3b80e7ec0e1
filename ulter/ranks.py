"""Ranks within lists, and the metrics built on them. Tied results share their ranks equally."""

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel

SHORT_LIST = 300  # up to here, comparing every pair beats sorting


def tied_ranks(scores: Array, offsets: Array) -> Array:
    """(rows, 2): the first and the last rank of each row's tie, from 0. They are equal for a row that is in none."""
    scores = np.require(
        scores, float, ["C_CONTIGUOUS", "WRITEABLE"]
    )  # one type, so one compilation
    ranks = np.empty((len(scores), 2), np.int32)
    _rank_short_lists(scores, offsets, ranks)
    for code in np.flatnonzero(np.diff(offsets) > SHORT_LIST):
        rows = slice(offsets[code], offsets[code + 1])
        order = np.argsort(-scores[rows])
        rising = -scores[rows][order]
        ranks[rows][order, 0] = rising.searchsorted(rising, "left")
        ranks[rows][order, 1] = rising.searchsorted(rising, "right") - 1
    return ranks


@kernel()
def _rank_short_lists(scores: Array, offsets: Array, ranks: Array) -> None:
    for code in range(len(offsets) - 1):
        start = offsets[code]
        size = offsets[code + 1] - start
        if size > SHORT_LIST:
            continue
        own = scores[start : start + size]
        for row in range(size):
            higher = 0
            lower = 0
            for other in range(size):
                higher += own[other] > own[row]
                lower += own[other] < own[row]
            ranks[start + row, 0] = higher
            ranks[start + row, 1] = size - 1 - lower


def value_at(ranks: Array, by_rank: Array) -> Array:
    """For each row of `tied_ranks`, the mean of `by_rank` over its tie."""
    by_rank = np.asarray(by_rank, float)
    values = by_rank.take(ranks[:, 0])
    tied = np.flatnonzero(ranks[:, 0] != ranks[:, 1])
    first, last = ranks.take(tied, axis=0).T
    total_above = np.append(0.0, np.cumsum(by_rank))
    values[tied] = (total_above.take(last + 1) - total_above.take(first)) / (last + 1 - first)
    return values


def value_of_rank(scores: Array, offsets: Array, by_rank: Array) -> Array:
    """by_rank[rank - 1] for each row, averaged over a tie: no tie falls in the order of the rows."""
    return value_at(tied_ranks(scores, offsets), by_rank)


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
