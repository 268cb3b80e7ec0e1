"""Shards: runs of whole lists that answer the solver's two questions, wherever they live."""

from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeAlias

import numba
import numpy as np
import scipy.sparse as sp
from threadpoolctl import ThreadpoolController

from ulter.arrays import Array, blocks, offsets_of, ranges, runs_of
from ulter.budget import CELL_BUDGET
from ulter.ranking.svm import hinge

SHARD_CELLS = CELL_BUDGET // 10
MOST_SHARDS = 16
WIDEST_HESSIAN = 600
SORT_ABOVE = 256  # weighted rows in one list; below that the vectorised double loop is faster

# Calls function(shard, *arguments) on every shard, and returns the answers in order.
Matrix: TypeAlias = Array | sp.csr_array | sp.csr_matrix
# Calls a method of `Shard` on every shard, with the same arguments, and gives each one's answer.
Ask: TypeAlias = Callable[..., list[Any]]
Placement: TypeAlias = Callable[[Sequence["Shard"]], AbstractContextManager[Ask]]


class Shard:
    """`rows` picks each list's rows out of X, which is never copied and may be memory-mapped."""

    def __init__(self, X: Matrix, rows: Array, offsets: Array, weight: Array) -> None:
        if sp.issparse(X):
            X = X[rows]
            rows = np.arange(len(rows))
        self.X = X
        self.rows = rows.astype(np.int64, copy=False)
        self.offsets = offsets
        self.weight = weight
        self._weighted = np.flatnonzero(weight != 0)
        self._size = np.abs(weight[self._weighted])
        weighted_by_list = np.diff(self._weighted.searchsorted(offsets))
        self._list_of_weighted = np.repeat(np.arange(len(weighted_by_list)), weighted_by_list)
        self._longest = np.diff(offsets).max()
        self._sort_above = SORT_ABOVE if weighted_by_list.max() > SORT_ABOVE else None
        self._latest: tuple[tuple[bytes, float, int], Array, Array] | None = None

    def portable(self) -> "Shard":
        """A shard that holds only its own rows, to send to a worker."""
        own_rows = self.X[self.rows]
        return Shard(own_rows, np.arange(len(self.rows)), self.offsets, self.weight)

    def evaluate(self, w: Array, h: float, stride: int) -> tuple[float, float, Array]:
        """The loss, the sum of dual variables and the loss's gradient, over every `stride`th list."""
        is_sparse = sp.issparse(self.X)
        score = self.X @ w if is_sparse else np.empty(len(self.rows))
        slope = np.zeros(len(self.rows))
        band = np.zeros(len(self.rows), np.float32)
        gradient = np.zeros(len(w))
        lists = None if is_sparse else self.X, self.rows, self.offsets, stride, self.weight
        results = score, slope, band, gradient
        loss, dual = hinge.sweep_lists(*lists, w, h, self._sort_above, *results)
        if is_sparse:
            gradient = self.X.T @ slope
        self._latest = (w.tobytes(), h, stride), score, band
        return loss, dual, gradient

    def curvature(self, w: Array, h: float, stride: int, wanted: int) -> Matrix:
        """The loss's Hessian from about `wanted` pairs; for wide X, a root R of it (R'R)."""
        if self._latest is None or self._latest[0] != (w.tobytes(), h, stride):
            self.evaluate(w, h, stride)  # a line search went back, or a lost worker was replaced
        assert self._latest is not None
        _, score, band = self._latest
        first, second, share = self._sample_band(score, band, h, wanted)
        scale = np.sqrt(share / h)
        width = self.X.shape[1]
        if sp.issparse(self.X):
            differences = self.X[first].astype(float) - self.X[second]
            root = sp.diags(scale) @ differences
            return root if width > WIDEST_HESSIAN else (root.T @ root).toarray()
        if width > WIDEST_HESSIAN:
            return self._root(first, second, scale)
        hessian = np.zeros((width, width))
        for block in blocks(len(scale), 1024):
            root = self._root(first[block], second[block], scale[block])
            hessian += root.T @ root
        return hessian

    def _sample_band(
        self, score: Array, band: Array, h: float, wanted: int
    ) -> tuple[Array, Array, Array]:
        """At most about `wanted` pairs from inside the band, drawn in proportion to their weights.

        Returns each pair's two rows of X, and the weight that it stands for.
        """
        pairs = band.take(self._weighted).astype(float)
        count = int(pairs.sum())
        least_share = self._size @ pairs / wanted if count > wanted else 0.0
        first, second = np.empty((2, min(count, wanted) + 1), np.int64)
        share = np.empty(len(first))
        room = np.empty(self._longest, np.int64)
        lists = self.offsets, self._weighted, self._list_of_weighted, pairs, score, self.weight
        taken = hinge.draw_pairs(*lists, h, least_share, room, first, second, share)
        return self.rows.take(first[:taken]), self.rows.take(second[:taken]), share[:taken]

    def _root(self, first: Array, second: Array, scale: Array) -> Array:
        """(pairs, features), whose product with itself is these pairs' part of the Hessian."""
        root = np.empty((len(scale), self.X.shape[1]))
        hinge.pair_differences(self.X, first, second, scale, root)
        return root


def make_shards(X: Matrix, rows: Array, offsets: Array, weight: Array) -> list[Shard]:
    """Cut the lists into shards by size alone, so that the thread count never changes a result."""
    lengths = np.diff(offsets)
    has_weight = np.logical_or.reduceat(weight != 0, offsets[:-1])
    needed = has_weight & (lengths > 1)
    starts = offsets[:-1][needed]
    lengths = lengths[needed]
    size = int(lengths.sum())
    cells = size * X.shape[1] if isinstance(X, np.ndarray) else X.nnz
    doublings = int(np.log2(max(cells / SHARD_CELLS, 1)))
    count = min(2**doublings, MOST_SHARDS)
    shards = []
    for run in runs_of(lengths, size // count + 1):
        first = starts[run.start]
        last = starts[run.stop - 1] + lengths[run.stop - 1]
        is_contiguous = last - first == lengths[run].sum()
        mine = slice(first, last) if is_contiguous else ranges(starts[run], lengths[run])
        shards.append(Shard(X, rows[mine], offsets_of(lengths[run]), weight[mine]))
    return shards


_POOLS = ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[object]:
    """Our matrices are small and our shards are the parallelism; BLAS threads would only compete."""
    return _POOLS.limit(limits=1, user_api="blas")


@contextmanager
def on_threads(shards: Sequence[Shard], threads: int | None = None) -> Iterator[Ask]:
    """The default `Placement`: the shards stay in this process, and answer on a pool of threads."""
    threads = min(threads or numba.config.NUMBA_NUM_THREADS, len(shards))
    with one_blas_thread(), ThreadPoolExecutor(max(threads, 1)) as pool:

        def ask(method: Callable[..., object], *arguments: object) -> list[object]:
            if threads <= 1:
                return [method(shard, *arguments) for shard in shards]
            return list(pool.map(lambda shard: method(shard, *arguments), shards))

        yield ask
