"""Compiled passes of the pairwise hinge loss. No pass builds the pairs.

A row with weight c > 0 should outscore every other row of its list by 1, and pays c x max(0, u) for
each shortfall u. A row with c < 0 should be outscored, and pays |c| likewise. The hinge's slope is
smoothed to a = clip(u / h + 1/2, 0, 1), and c x a is a feasible dual variable.
"""

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel

SORT_ABOVE = 256  # weighted rows in one list; below that the vectorised double loop is faster
# Everything but the assumption that no value is NaN: NaN must reach the sums, where it is noticed.
FAST = {"reassoc", "contract", "arcp", "nsz"}


@kernel(fastmath=True)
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


@kernel()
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


@kernel()
def _sweep(score: Array, weight: Array, h: float, slope: Array, band: Array) -> tuple[float, float]:
    """The same, by whichever way is faster for this list."""
    if len(score) > SORT_ABOVE and np.count_nonzero(weight) > SORT_ABOVE:
        return _sweep_sorted(score, weight, h, slope, band)
    return _sweep_directly(score, weight, h, slope, band)


@kernel()
def sweep_lists(
    offsets: Array, stride: int, score: Array, weight: Array, h: float, slope: Array, band: Array
) -> tuple[float, float]:
    """The loss and the sum of dual variables; fills each row's slope and its pairs in the band."""
    loss = 0.0
    dual = 0.0
    for code in range(0, len(offsets) - 1, stride):
        start = offsets[code]
        stop = offsets[code + 1]
        sums = _sweep(score[start:stop], weight[start:stop], h, slope[start:stop], band[start:stop])
        loss = loss + sums[0]
        dual = dual + sums[1]
    return loss, dual


@kernel(fastmath=FAST)
def dense_pass(
    X: Array,
    rows: Array,
    offsets: Array,
    stride: int,
    weight: Array,
    w: Array,
    h: float,
    score: Array,
    band: Array,
) -> tuple[float, float, Array]:
    """Scores, loss and gradient in one reading of X: a list is used while it is in the cache."""
    width = len(w)
    gradient = np.zeros(width)
    slope = np.empty(np.diff(offsets).max())
    loss = 0.0
    dual = 0.0
    for code in range(0, len(offsets) - 1, stride):
        start = offsets[code]
        stop = offsets[code + 1]
        for index in range(start, stop):
            x = X[rows[index]]
            total = 0.0
            for k in range(width):
                total += x[k] * w[k]
            score[index] = total
            slope[index - start] = 0.0
        sums = _sweep(
            score[start:stop], weight[start:stop], h, slope[: stop - start], band[start:stop]
        )
        loss = loss + sums[0]
        dual = dual + sums[1]
        for index in range(start, stop):
            x = X[rows[index]]
            factor = slope[index - start]
            for k in range(width):
                gradient[k] += factor * x[k]
    return loss, dual, gradient


@kernel()
def sample_band(
    offsets: Array, stride: int, score: Array, weight: Array, band: Array, h: float, wanted: int
) -> tuple[Array, Array, Array]:
    """At most about `wanted` pairs from inside the band, drawn in proportion to their weights."""
    mass = 0.0
    pairs = 0.0
    for code in range(0, len(offsets) - 1, stride):
        for i in range(offsets[code], offsets[code + 1]):
            if weight[i] != 0:
                mass = mass + abs(weight[i]) * band[i]
                pairs = pairs + band[i]
    step = mass / wanted if pairs > wanted else 0.0
    room = int(min(pairs, wanted)) + 16
    first = np.empty(room, np.int64)
    second = np.empty(room, np.int64)
    share = np.empty(room)
    taken = 0
    carried = step / 2
    for code in range(0, len(offsets) - 1, stride):
        for i in range(offsets[code], offsets[code + 1]):
            c = abs(weight[i])
            if c == 0:
                continue
            if c < step and carried + c * band[i] < step:
                carried += c * band[i]
                continue
            sign = 1.0 if weight[i] > 0 else -1.0
            for j in range(offsets[code], offsets[code + 1]):
                shortfall = 1.0 - sign * (score[i] - score[j])
                if abs(shortfall) > h / 2 or j == i or taken == room:
                    continue
                if c < step:
                    carried += c
                    if carried < step:
                        continue
                    carried -= step
                first[taken] = i
                second[taken] = j
                share[taken] = max(c, step)
                taken += 1
    return first[:taken], second[:taken], share[:taken] / h


@kernel(fastmath=FAST)
def pair_differences(X: Array, first: Array, second: Array, share: Array) -> Array:
    """(pairs, features): the difference between each pair's rows, times the root of its share."""
    differences = np.empty((len(first), X.shape[1]))
    for pair in range(len(first)):
        a = X[first[pair]]
        b = X[second[pair]]
        scale = np.sqrt(share[pair])
        for k in range(X.shape[1]):
            differences[pair, k] = scale * (np.float64(a[k]) - np.float64(b[k]))
    return differences
