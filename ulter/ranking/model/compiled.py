"""`scoring.FormScorer` with its loops compiled. `predict`, the gate and serving all use it."""

from functools import cached_property
from typing import Any

import numpy as np
from numba import boolean
from numba.extending import intrinsic

from ulter.arrays import Array, offsets_of
from ulter.compilation import kernel
from ulter.scoring import BLOCK_ROWS, FormScorer, InputBuilder
from ulter.state.state import State

LANES = 32  # rows are padded to a multiple of this, so that no vector loop has a slow remainder
SHORT_LIST = 2000  # up to here, comparing every pair beats sorting


class CompiledInputs(InputBuilder):
    """`InputBuilder` with its ranks within lists compiled."""

    def list_ranks(self, values: Array, list_of: Array) -> Array:
        if not list_of.any() and len(values) <= SHORT_LIST:
            return _ranks_by_counting(values, np.array([0, len(values)]), len(values))
        sizes = np.bincount(list_of)
        longest = int(sizes.max())
        if longest > SHORT_LIST:
            return super().list_ranks(values, list_of)
        is_list_by_list = (np.diff(list_of) >= 0).all()
        if is_list_by_list:
            return _ranks_by_counting(values, offsets_of(sizes), longest)
        order = list_of.argsort(kind="stable")
        ranks = np.empty_like(values)
        ranks[order] = _ranks_by_counting(values[order], offsets_of(sizes), longest)
        return ranks


class CompiledScorer(FormScorer):
    """`FormScorer` with its terms and trees compiled, and with every signal of its state."""

    input_builder = CompiledInputs

    @cached_property
    def state(self) -> State | None:
        stored = self.form.get("state")
        return State.from_dict(stored) if stored else None

    @cached_property
    def _arrays(self) -> tuple[Array | np.unsignedinteger, ...]:
        """The form as `_score` takes it, after the matrix.

        A term is values[edges passed] + slope x (x - centre), with the part that it lacks set to 0.
        """
        terms = self.form["terms"]
        count = np.array([len(term.get("edges", ())) for term in terms], np.intp)
        most = count.max(initial=0)
        edges = np.zeros((len(terms), most), np.float32)
        values = np.zeros((len(terms), most + 1))
        lines = np.zeros((len(terms), 3))
        for row, term in enumerate(terms):
            edges[row, : count[row]] = term.get("edges", ())
            values[row, : count[row] + 1] = term.get("values", 0.0)
            lines[row] = term.get("slope", 0.0), term.get("centre", 0.0), term.get("missing", 0.0)
        forest = self.forest
        all_leaves = ~forest.keep.dtype.type(0)
        trees = forest.column, forest.threshold, forest.keep, forest.value, all_leaves
        return (count, edges, values, lines) + trees

    def score_inputs(self, matrix: Array) -> Array:
        matrix = np.ascontiguousarray(matrix, np.float32)
        scores = np.zeros(len(matrix))
        filled = np.zeros((2 * matrix.shape[1], BLOCK_ROWS), np.float32)
        passed = np.empty(BLOCK_ROWS, np.uint32)
        standing = np.empty(BLOCK_ROWS, self.forest.keep.dtype)
        _score(matrix, *self._arrays, filled, passed, standing, scores)
        return scores


@intrinsic
def _lowest_bit(_: Any, bits: Any) -> Any:
    """The place of the lowest 1, as one instruction."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.cttz(arguments[0], context.get_constant(boolean, True))

    return bits(bits), emit


@kernel()
def _score(
    matrix: Array,
    count: Array,
    edges: Array,
    values: Array,
    lines: Array,
    column: Array,
    threshold: Array,
    keep: Array,
    leaf_value: Array,
    all_leaves: int,
    filled: Array,
    passed: Array,
    standing: Array,
    scores: Array,
) -> None:
    """Add to `scores`. `filled`, `passed` and `standing` are room to work in.

    Every inner loop runs across a block of rows with no branch, and so is vectorised. See `scoring.Forest`.
    """
    rows, width = matrix.shape
    for start in range(0, rows, BLOCK_ROWS):
        block = matrix[start : start + BLOCK_ROWS]
        total = scores[start : start + BLOCK_ROWS]
        padded = (len(block) + LANES - 1) // LANES * LANES
        for index in range(width):
            # A missing value is below every threshold in one copy, and above every one in the other.
            low = filled[index]
            high = filled[width + index]
            for row in range(len(block)):
                x = block[row, index]
                is_known = x == x
                low[row] = x if is_known else np.float32(-np.inf)
                high[row] = x if is_known else np.float32(np.inf)
            passed[:] = 0
            for edge in edges[index, : count[index]]:
                for row in range(padded):
                    passed[row] += np.uint32(low[row] >= edge)
            slope, centre, missing = lines[index]
            for row in range(len(block)):
                x = block[row, index]
                known = values[index, passed[row]] + (slope * (x - centre) if slope else 0.0)
                total[row] += known if x == x else missing

        for tree in range(len(column)):
            standing[:] = all_leaves
            for split in range(column.shape[1]):
                source = np.uintp(column[tree, split])
                cut = threshold[tree, split]
                kept = keep[tree, split]
                for row in range(padded):
                    standing[row] &= kept if filled[source, row] >= cut else all_leaves
            for row in range(len(block)):
                total[row] += leaf_value[tree, _lowest_bit(standing[row])]


def _ranks_by_counting(values: Array, offsets: Array, longest: int) -> Array:
    """For (items, features): the share of the list's known values below each one, with ties counted as half."""
    ranks = np.zeros_like(values)
    # The longer side goes innermost, where it is vectorised.
    if len(values) > values.shape[1] * (len(offsets) - 1):
        _count_down_columns(values, offsets, np.empty(longest, values.dtype), ranks)
    else:
        _count_across_rows(values, offsets, ranks)
    _to_shares(values, offsets, np.empty(values.shape[1], np.float32), ranks)
    return ranks


@kernel()
def _count_down_columns(values: Array, offsets: Array, own: Array, halves: Array) -> None:
    """Two for each lower value in the list's column, and one for each equal one. `own` is room for a column."""
    for code in range(len(offsets) - 1):
        start = offsets[code]
        rows = offsets[code + 1] - start
        for column in range(values.shape[1]):
            for row in range(rows):
                own[row] = values[start + row, column]
            for row in range(rows):
                x = own[row]
                total = np.int32(0)
                for other in range(rows):
                    total = np.int32(total + np.int32(own[other] < x) + np.int32(own[other] <= x))
                halves[start + row, column] = total


@kernel()
def _count_across_rows(values: Array, offsets: Array, halves: Array) -> None:
    """The same, added to `halves`."""
    for code in range(len(offsets) - 1):
        for row in range(offsets[code], offsets[code + 1]):
            for other in range(offsets[code], offsets[code + 1]):
                for column in range(values.shape[1]):
                    x = values[row, column]
                    y = values[other, column]
                    halves[row, column] += np.float32(y < x) + np.float32(y <= x)


@kernel(error_model="numpy")
def _to_shares(values: Array, offsets: Array, known: Array, halves: Array) -> None:
    """Divide by twice the list's known values, and keep a missing value missing. `known` is room for a row."""
    for code in range(len(offsets) - 1):
        known[:] = 0
        for row in range(offsets[code], offsets[code + 1]):
            for column in range(len(known)):
                known[column] += np.float32(values[row, column] == values[row, column])
        for row in range(offsets[code], offsets[code + 1]):
            for column in range(len(known)):
                x = values[row, column]
                share = halves[row, column] / (known[column] + known[column])
                halves[row, column] = share if x == x else x
