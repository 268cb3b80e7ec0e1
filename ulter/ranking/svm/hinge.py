"""Compiled passes of the pairwise hinge loss. No pass builds the pairs.

A row with weight c > 0 should outscore every other row of its list by 1, and pays c x max(0, u) for
each shortfall u. A row with c < 0 should be outscored, and pays |c| likewise. The hinge's slope is
smoothed to a = clip(u / h + 1/2, 0, 1), and c x a is a feasible dual variable.
"""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import void
from numba.extending import intrinsic

from ulter.arrays import Array
from ulter.compilation import inner_kernel, kernel

# Everything but the assumption that no value is NaN: NaN must reach the sums, where it is noticed.
FAST = {"reassoc", "contract", "arcp", "nsz"}
CACHE_LINE = 64  # bytes
GOLDEN_RATIO = 1.618033988749895  # its multiples' fractions spread evenly from 0 to 1


@inner_kernel(fastmath=True)
def _sweep_directly(
    score: Array, weight: Array, h: float, slope: Array, band: Array
) -> tuple[float, float]:
    """One list's loss and sum of dual variables, by a loop over its pairs. Fills `slope` and `band`."""
    loss = 0.0
    dual = 0.0
    per_h = 1.0 / h
    own = min(per_h + 0.5, 1.0)  # the loop also pairs a row with itself
    for i in range(len(score)):
        if weight[i] == 0:
            continue
        signed = weight[i]
        sign = 1.0 if signed > 0 else -1.0
        base = 1.0 - sign * score[i]
        shortfall = 0.0
        pull = 0.0
        inside = 0.0
        for j in range(len(score)):
            u = base + sign * score[j]
            raw = u * per_h + 0.5
            a = min(max(raw, 0.0), 1.0)
            shortfall += max(u, 0.0)
            pull += a
            inside += 1.0 if a == raw else 0.0
            slope[j] += signed * a
        slope[i] -= signed * pull
        loss += sign * signed * (shortfall - 1.0)
        dual += sign * signed * (pull - own)
        band[i] = inside - (1.0 if per_h <= 0.5 else 0.0)
    return loss, dual


@inner_kernel()
def _sweep_sorted(
    score: Array, weight: Array, h: float, slope: Array, band: Array
) -> tuple[float, float]:
    """The same for a long list, from running sums over its sorted scores."""
    loss = 0.0
    dual = 0.0
    size = len(score)
    own = min(1.0 / h + 0.5, 1.0)
    for sign in (1.0, -1.0):
        mirrored = sign * (score - score[0])
        order = np.argsort(mirrored)
        ranked = mirrored[order]
        below = np.zeros(size + 1)
        below[1:] = np.cumsum(ranked)
        # A row's slope is level + rise x its score; both change only at the edges of a band.
        level = np.zeros(size + 1)
        rise = np.zeros(size + 1)
        for i in range(size):
            c = sign * weight[i]
            if c <= 0:
                continue
            kink = mirrored[i] - 1.0
            low = np.searchsorted(ranked, kink - h / 2)
            high = np.searchsorted(ranked, kink + h / 2)
            middle = np.searchsorted(ranked, kink)
            intercept = 0.5 - kink / h
            in_band = high - low
            scores_in_band = below[high] - below[low]
            pull = size - high + in_band * intercept + scores_in_band / h
            scores_past_kink = below[size] - below[middle]
            loss += c * (scores_past_kink - (size - middle) * kink - 1.0)
            dual += c * (pull - own)
            slope[i] -= sign * c * pull
            band[i] = in_band - (1.0 if h >= 2 else 0.0)
            level[low] += c * intercept
            level[high] += c * (1.0 - intercept)
            rise[low] += c / h
            rise[high] -= c / h
        levels = np.cumsum(level)[:size]
        rises = np.cumsum(rise)[:size]
        slope[order] += sign * (levels + rises * ranked)
    return loss, dual


@intrinsic
def _prefetch(_: Any, address: Any) -> Any:
    """Have the processor start to load the memory at this address. That cannot fail."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = builder.inttoptr(arguments[0], ir.IntType(8).as_pointer())
        number = ir.IntType(32)
        kind = ir.FunctionType(ir.VoidType(), [pointer.type, number, number, number])
        function = builder.module.declare_intrinsic("llvm.prefetch", [pointer.type], kind)
        to_read, keep_near, is_data = number(0), number(3), number(1)
        builder.call(function, [pointer, to_read, keep_near, is_data])

    return void(address), emit


@kernel(fastmath=FAST)
def sweep_lists(
    X: Array | None,
    rows: Array,
    offsets: Array,
    stride: int,
    weight: Array,
    w: Array,
    h: float,
    sort_above: int | None,
    score: Array,
    slope: Array,
    band: Array,
    gradient: Array,
) -> tuple[float, float]:
    """The loss and the sum of dual variables. Fills each row's `slope`, and its pairs in the `band`.

    Numba compiles no branch for an argument that is None.

    Args:
        X: if given, `score` and `gradient` are filled too, in one reading of it: a list is used while it is in the
            cache. Otherwise `score` must be full.
        sort_above: lists with more weighted rows than this are sorted.
    """
    loss = 0.0
    dual = 0.0
    lists = len(offsets) - 1
    for code in range(0, lists, stride):
        start = offsets[code]
        stop = offsets[code + 1]
        if X is not None:
            for index in range(start, stop):
                row = np.uintp(
                    rows[index]
                )  # unsigned, so that Numba does not test for a negative index
                total = 0.0
                for k in range(len(w)):
                    total += X[row, k] * w[k]
                score[index] = total

        own = score[start:stop], weight[start:stop], h, slope[start:stop], band[start:stop]
        if sort_above is None or np.count_nonzero(weight[start:stop]) <= sort_above:
            sums = _sweep_directly(*own)
        else:
            sums = _sweep_sorted(*own)
        loss = loss + sums[0]
        dual = dual + sums[1]

        if X is not None:
            to_next_list = offsets[min(code + stride, lists)] - start
            for index in range(start, stop):
                # Memory would otherwise stand idle while this list is worked on.
                coming = rows[min(index + to_next_list, len(rows) - 1)]
                address = np.intp(X.ctypes.data) + coming * X.strides[0]
                for byte in range(0, X.strides[0], CACHE_LINE):
                    _prefetch(address + byte)
                row = np.uintp(rows[index])
                factor = slope[index]
                for k in range(len(w)):
                    gradient[k] += factor * X[row, k]
    return loss, dual


@kernel(error_model="numpy")
def draw_pairs(
    offsets: Array,
    weighted: Array,
    list_of: Array,
    pairs: Array,
    score: Array,
    weight: Array,
    h: float,
    least_share: float,
    in_band: Array,
    first: Array,
    second: Array,
    share: Array,
) -> int:
    """Fill `first`, `second` and `share` with pairs from the band, and return how many. Light ones are thinned out.

    Args:
        weighted: the rows that have a weight. For each, `list_of` has its list, and `pairs` its pairs in the band.
        least_share: the least weight that a drawn pair stands for.
        in_band: room for the longest list.
    """
    taken = 0
    due = 0.5  # rounding this running total gives each row its expected number of draws, to within one
    for place in range(len(weighted)):
        i = weighted[place]
        stands_for = max(abs(weight[i]), least_share)
        due += pairs[place] * (abs(weight[i]) / stands_for)
        draws = min(int(due), len(first)) - taken
        if draws <= 0:
            continue
        kink = score[i] - 1.0 if weight[i] > 0 else score[i] + 1.0
        count = 0
        for j in range(offsets[list_of[place]], offsets[list_of[place] + 1]):
            # Every row is written, and is kept only if `count` moves on. That is faster than an `if`.
            in_band[np.uintp(count)] = j
            count += (abs(score[np.uintp(j)] - kink) <= h / 2) & (j != i)
        phase = (taken + 1) * GOLDEN_RATIO - int((taken + 1) * GOLDEN_RATIO)
        for draw in range(draws):
            first[taken] = i
            # At the band's very edge, rounding may leave fewer pairs than the sweep counted, or none.
            second[taken] = in_band[int((draw + phase) * count / draws)]
            share[taken] = stands_for
            taken += 1
    return taken


@kernel(fastmath=FAST)
def pair_differences(X: Array, first: Array, second: Array, scale: Array, out: Array) -> None:
    """Fill (pairs, features) with the difference between each pair's rows, times its `scale`."""
    for pair in range(len(first)):
        a = np.uintp(first[pair])
        b = np.uintp(second[pair])
        factor = scale[pair]
        for k in range(X.shape[1]):
            out[pair, k] = factor * (np.float64(X[a, k]) - np.float64(X[b, k]))
