"""The shapes of the status page's chart: the lift over time, with its range."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import numpy as np

from ulter.arrays import Array
from ulter.live.status import Point

MARGIN = 0.1  # of the span of the lifts, above and below
LEAST_SPAN = 0.01


@dataclass(frozen=True)
class LiftChart:
    """`band`, `line` and `zero` are in a square from 0 to 100. `top` and `bottom` are the lifts at its edges."""

    band: str
    line: str
    zero: float
    top: float
    bottom: float
    start: datetime
    end: datetime


def lift_chart(history: Sequence[Point]) -> LiftChart | None:
    """None until there are two points to join."""
    if len(history) < 2:
        return None
    times = [datetime.fromisoformat(point["time"]) for point in history]
    seconds = np.array([time.timestamp() for time in times])
    seconds -= seconds[0]
    if not seconds[-1]:
        seconds = np.arange(len(times), dtype=float)
    across = 100 * seconds / seconds[-1]

    # The first ranges are so wide that they would flatten all the others, so they may run off the chart.
    settled = history[len(history) // 8 :]
    highest = max(0, *(point["high"] for point in settled))
    lowest = min(0, *(point["low"] for point in settled))
    margin = MARGIN * max(highest - lowest, LEAST_SPAN)
    top = highest + margin
    bottom = max(lowest - margin, -1)

    def down(lifts: list[float]) -> Array:
        return 100 * (top - np.array(lifts)) / (top - bottom)

    upper_edge = _corners(across, down([point["high"] for point in history]))
    lower_edge = _corners(across, down([point["low"] for point in history]))
    line = _corners(across, down([point["relative"] for point in history]))
    return LiftChart(
        band=" ".join(upper_edge + lower_edge[::-1]),
        line=" ".join(line),
        zero=round(float(down([0])[0]), 1),
        top=top,
        bottom=bottom,
        start=times[0],
        end=times[-1],
    )


def _corners(across: Array, down: Array) -> list[str]:
    return [f"{x:.1f},{y:.1f}" for x, y in zip(across, down, strict=True)]
