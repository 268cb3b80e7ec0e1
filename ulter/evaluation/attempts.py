"""How many challengers have been judged on the same impressions, so that trying again costs."""

from collections.abc import Sequence

import numpy as np

from ulter.arrays import Array, Salt, combine
from ulter.logs.log import ClickLog

# Impressions that stand for an undated window; they tell the share in common to about 0.07.
SKETCH = 48


def window_of(recent: ClickLog) -> str:
    """The window as a version's tag records it: by its times, or else by a sample of its impressions."""
    if "time" in recent:
        return f"time {float(recent['time'].min())!r} {float(recent['time'].max())!r} {recent.impressions}"
    sketch = np.sort(_marks(recent))[:SKETCH]
    return f"sketch {','.join(f'{mark:x}' for mark in sketch.tolist())} {recent.impressions}"


def attempt_number(recent: ClickLog, earlier_windows: Sequence[str]) -> int:
    """1, and 1 more for each earlier challenger that was judged on most of these same impressions."""
    return 1 + sum(_shared(recent, window) > recent.impressions / 2 for window in earlier_windows)


def _shared(recent: ClickLog, window: str) -> float:
    """How many of these impressions were in an earlier window, as `window_of` recorded it."""
    clock, *extent, size = window.split()
    if clock == "time" and "time" in recent:
        first, last = map(float, extent)
        is_inside = (recent["time"] >= first) & (recent["time"] <= last)
        return min(int(is_inside.sum()), int(size))
    if clock == "sketch":
        marks = [int(mark, 16) for mark in extent[0].split(",")]
        sketch = np.array(marks, np.uint64)
        return float(np.isin(sketch, _marks(recent)).mean()) * int(size)
    return 0


def _marks(log: ClickLog) -> Array:
    """A short hash of each impression."""
    return combine(log["key"], Salt.WINDOW_SKETCH) >> np.uint64(16)
