"""The report's charts, as rows of intervals. Their labels are the page's own text, so they read at any width."""

from collections.abc import Iterable
from typing import NamedTuple

from ulter.bias.bias import Bias
from ulter.evaluation.verdict import Estimate
from ulter.report.plain import percent
from ulter.report.result import Night

MOST_LAYOUTS, MOST_POSITIONS, MOST_NIGHTS = 6, 12, 14
MARGIN = 3  # percent of the width, at each side


class Mark(NamedTuple):
    name: str
    text: str
    value: float
    low: float
    high: float
    earlier: float | None = None


class Row(NamedTuple):
    """A mark, with places in percent of the chart's width."""

    mark: Mark
    tone: str
    zero: float
    value: float
    low: float
    high: float
    earlier: float | None


def _laid_out(marks: list[Mark], *, toned: bool = True) -> list[Row]:
    ends = [0.0, *(end for mark in marks for end in (mark.low, mark.high, mark.value, mark.earlier or 0))]
    least, span = min(ends), max(ends) - min(ends) or 1

    def place(value: float) -> float:
        return round(MARGIN + (100 - 2 * MARGIN) * (value - least) / span, 2)

    rows = []
    for mark in marks:
        tone = "plain" if not toned else "gain" if mark.low > 0 else "loss" if mark.high < 0 else "unclear"
        earlier = None if mark.earlier is None else place(mark.earlier)
        rows.append(Row(mark, tone, place(0), place(mark.value), place(mark.low), place(mark.high), earlier))
    return rows


def _change(name: str, share: float, low: float, high: float) -> Mark:
    return Mark(name, f"{percent(share)} ({percent(low)} to {percent(high)})", share, low, high)


def lift_chart(estimates: Iterable[Estimate]) -> list[Row]:
    return _laid_out([_change(estimate.name, *estimate.relative) for estimate in estimates])


def nights_chart(nights: list[Night]) -> list[Row]:
    return _laid_out(
        [_change(f"Version {own.version}, {own.day}: {own.noun}", *own[3:]) for own in nights[-MOST_NIGHTS:]]
    )


def curve_charts(bias: Bias, previous: Bias | None) -> dict[str, list[Row]]:
    """By layout; "" is the only one."""
    frame, charts = bias.to_frame(), {}
    for layout, rows in (list(frame.groupby(bias.by)) if bias.by else [("", frame)])[:MOST_LAYOUTS]:
        rows = rows[:MOST_POSITIONS]
        same_layout = list(previous.layouts).index(layout) if previous and layout in previous.layouts else 0
        earlier = previous.at(rows["position"].to_numpy()).alpha[same_layout] if previous else [None] * len(rows)
        marks = [
            Mark(f"Position {row.position}", f"{row.propensity:.0%}", row.propensity, row.low, row.high, then)
            for row, then in zip(rows.itertuples(), earlier, strict=True)
        ]
        charts[str(layout)] = _laid_out(marks, toned=False)
    return charts
