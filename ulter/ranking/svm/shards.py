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
from ulter.ranking.svm import hinge

SHARD_CELLS = 4_000_000
MOST_SHARDS = 16
WIDEST_HESSIAN = 600

# Calls function(shard, *arguments) on every shard, and returns the answers in order.
Ask: TypeAlias = Callable[..., list[Any]]
Placement: TypeAlias = Callable[[Sequence["Shard"]], AbstractContextManager[Ask]]


class Shard:
    """`rows` picks each list's rows out of X, which is never copied and may be memory-mapped."""

    def __init__(self, X: Any, rows: Array, offsets: Array, weight: Array) -> None:
        if sp.issparse(X):
            X, rows = X[rows], np.arange(len(rows))
        self.X, self.rows, self.offsets, self.weight = X, rows, offsets, weight
        self._latest: tuple[Any, Array, Array] | None = None

    def portable(self) -> "Shard":
        """A shard that holds only its own rows, to send to a worker."""
        return Shard(self.X[self.rows], np.arange(len(self.rows)), self.offsets, self.weight)

    def evaluate(self, w: Array, h: float, stride: int) -> tuple[float, float, Array]:
        """The loss, the sum of dual variables and the loss's gradient, over every `stride`th list."""
        score, band = np.empty(len(self.rows)), np.empty(len(self.rows), np.float32)
        if sp.issparse(self.X):
            score, slope = self.X @ w, np.zeros(len(self.rows))
            loss, dual = hinge.sweep_lists(self.offsets, stride, score, self.weight, h, slope, band)
            gradient = self.X.T @ slope
        else:
            loss, dual, gradient = hinge.dense_pass(
                self.X, self.rows, self.offsets, stride, self.weight, w, h, score, band
            )
        self._latest = (w.tobytes(), h, stride), score, band
        return loss, dual, gradient

    def curvature(self, w: Array, h: float, stride: int, wanted: int) -> Any:
        """The loss's Hessian from about `wanted` pairs; for wide X, a root R of it (R'R)."""
        if self._latest is None or self._latest[0] != (w.tobytes(), h, stride):
            self.evaluate(w, h, stride)  # a line search went back, or a lost worker was replaced
        assert self._latest is not None
        _, score, band = self._latest
        first, second, share = hinge.sample_band(
            self.offsets, stride, score, self.weight, band, h, wanted
        )
        first, second, width = self.rows[first], self.rows[second], self.X.shape[1]
        if sp.issparse(self.X):
            root = sp.diags(np.sqrt(share)) @ (self.X[first].astype(float) - self.X[second])
            return root if width > WIDEST_HESSIAN else (root.T @ root).toarray()
        if width > WIDEST_HESSIAN:
            return hinge.pair_differences(self.X, first, second, share)
        hessian = np.zeros((width, width))
        for block in blocks(len(share), 1024):
            root = hinge.pair_differences(self.X, first[block], second[block], share[block])
            hessian += root.T @ root
        return hessian


def make_shards(X: Any, rows: Array, offsets: Array, weight: Array) -> list[Shard]:
    """Cut the lists into shards by size alone, so that the thread count never changes a result."""
    lengths = np.diff(offsets)
    needed = np.logical_or.reduceat(weight != 0, offsets[:-1]) & (lengths > 1)
    starts, lengths = offsets[:-1][needed], lengths[needed]
    size = int(lengths.sum())
    cells = X.nnz if sp.issparse(X) else size * X.shape[1]
    count = min(2 ** int(np.log2(max(cells / SHARD_CELLS, 1))), MOST_SHARDS)
    shards = []
    for run in runs_of(lengths, size // count + 1):
        first, last = starts[run.start], starts[run.stop - 1] + lengths[run.stop - 1]
        mine: Any = (
            slice(first, last)
            if last - first == lengths[run].sum()
            else ranges(starts[run], lengths[run])
        )
        shards.append(Shard(X, rows[mine], offsets_of(lengths[run]), weight[mine]))
    return shards


_POOLS = ThreadpoolController()


def one_blas_thread() -> AbstractContextManager[Any]:
    """Our matrices are small and our shards are the parallelism; BLAS threads would only compete."""
    return _POOLS.limit(limits=1, user_api="blas")


@contextmanager
def on_threads(shards: Sequence[Shard], threads: int | None = None) -> Iterator[Ask]:
    threads = min(threads or numba.config.NUMBA_NUM_THREADS, len(shards))
    with one_blas_thread(), ThreadPoolExecutor(max(threads, 1)) as pool:
        run: Any = pool.map if threads > 1 else map
        yield lambda function, *arguments: list(
            run(lambda shard: function(shard, *arguments), shards)
        )
