"""Array helpers shared by every layer: stable hashes, grouped sums, and arrays that spill."""

import os
import tempfile
from dataclasses import dataclass
from enum import IntEnum, unique
from itertools import pairwise
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import DTypeLike, NDArray

Array: TypeAlias = NDArray[Any]

BLOCK_ROWS = 500_000  # few enough that a block's temporary arrays are small, enough that Python's share is too
CACHED_VALUES = 16_384  # a few arrays of this size fit in a core's own cache
TINY = 1e-300  # a divisor in place of 0, where the dividend is 0 too


@unique
class Salt(IntEnum):
    """Each use of a hashed id has its own salt, so that no two draws are related. Stored models rely on the values."""

    SAMPLE = 1
    TRUST_PROBE = 2
    SEEN_SKETCH = 3
    LIST_SAMPLE = 4
    HOLDOUT_HALVES = 6
    FOLDS = 7
    OWN_PAGE = 9
    WINDOW_SKETCH = 10
    CLICK_MODEL = 11
    TASTE_SAMPLE = 12
    FAKED = 20
    NIGHTS_SAMPLE = 21
    USER = 22
    SESSION = 23


def hash_text(values: Any) -> Array:
    """64-bit hashes that are the same on every machine; holdouts and caches depend on that."""
    return pd.util.hash_array(np.asarray(values, dtype=object), categorize=False)


def combine(*keys: Any) -> Array:
    """One well-mixed 64-bit hash of several integer arrays, sensitive to their order."""
    columns = np.broadcast_arrays(*map(np.atleast_1d, keys))
    hashes = np.zeros(columns[0].shape, np.uint64)
    for part in blocks(len(hashes), CACHED_VALUES):
        state = hashes[part]
        for column in columns:  # a round of SplitMix64 for each
            state += column[part].astype(np.uint64, copy=False)
            state += np.uint64(0x9E3779B97F4A7C15)
            state ^= state >> np.uint64(30)
            state *= np.uint64(0xBF58476D1CE4E5B9)
            state ^= state >> np.uint64(27)
            state *= np.uint64(0x94D049BB133111EB)
            state ^= state >> np.uint64(31)
    return hashes


def lowest_share(hashes: Array, share: float) -> Array:
    """Which hashes are among the lowest `share` of them, rounded up; equal ones are all in or all out."""
    edge = int(np.ceil(share * (len(hashes) - 1)))
    return hashes <= np.partition(hashes, edge)[edge]


def uniform(keys: Array) -> Array:
    """Hashes as numbers in [0, 1)."""
    return (keys >> np.uint64(11)) / float(1 << 53)


def first_of(codes: Array, size: int) -> Array:
    """The first index at which each code occurs."""
    first = np.zeros(size, np.int64)
    first[codes[::-1]] = np.arange(len(codes) - 1, -1, -1)
    return first


def offsets_of(lengths: Array) -> Array:
    """Where each of some consecutive groups begins, and then where the last one ends."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    offsets[1:] = lengths
    return np.cumsum(offsets, out=offsets)


def ranges(starts: Array, lengths: Array) -> Array:
    """start, start + 1, ... for each range, end to end."""
    offsets = offsets_of(lengths)
    return np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])


def centred(values: Array, group: Array, weight: Array | None = None) -> Array:
    """Values minus the weighted mean of their group."""
    weighted = values if weight is None else values * weight
    total_weight = np.bincount(group, weight)
    mean = np.bincount(group, weighted) / np.maximum(total_weight, TINY)
    return values - mean[group]


def blocks(size: int, step: int = BLOCK_ROWS) -> list[slice]:
    """Slices that cover `size` members, `step` at a time."""
    return [slice(start, min(start + step, size)) for start in range(0, size, step)]


def runs_of(lengths: Array, total: int = BLOCK_ROWS) -> list[slice]:
    """Consecutive groups, cut so that each run holds about `total` members."""
    offsets = offsets_of(lengths)
    starts = np.searchsorted(offsets, np.arange(0, offsets[-1], total))
    cuts = np.unique(np.append(starts, len(lengths))).tolist()
    return [slice(start, stop) for start, stop in pairwise(cuts)]


@dataclass(frozen=True)
class Scratch:
    """Where arrays go when they are too large for the memory setting."""

    memory_gb: float = 4.0
    folder: Path | None = None

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Array:
        """Like `np.empty`, but a large array is backed by a temporary file."""
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        if size <= self.memory_gb * 2**30 / 64:
            return np.empty(shape, dtype)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            if hasattr(os, "posix_fallocate"):
                # A full disk must be an error here, not a bus fault on a later write.
                os.posix_fallocate(file.fileno(), 0, size)
            return np.asarray(np.memmap(file, dtype, "w+", shape=shape))
