"""The report's charts, as rows of intervals. Their labels are the page's own text, so they read at any width."""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from ulter.bias.bias import Bias
from ulter.evaluation.verdict import Estimate
from ulter.ranking.model.form import Form
from ulter.report.plain import figure, percent
from ulter.report.result import Night
from ulter.scoring import Input, term_values

MOST_LAYOUTS, MOST_POSITIONS, MOST_NIGHTS = 6, 12, 14
MOST_WEIGHTS = 20
MARGIN = 3  # percent of the width, at each side


class Mark(NamedTuple):
    name: str
    text: str
    value: float
    low: float
    high: float
    earlier: float | None = None
    tone: str | None = None  # by default, whether the range is a clear gain or loss


class Row(NamedTuple):
    """A mark, with places in percent of the chart's width."""

    mark: Mark
    tone: str
    zero: float
    value: float
    low: float
    high: float
    earlier: float | None


def _laid_out(marks: list[Mark]) -> list[Row]:
    ends = [
        0.0,
        *(end for mark in marks for end in (mark.low, mark.high, mark.value, mark.earlier or 0)),
    ]
    least, span = min(ends), max(ends) - min(ends) or 1

    def place(value: float) -> float:
        return round(MARGIN + (100 - 2 * MARGIN) * (value - least) / span, 2)

    rows = []
    for mark in marks:
        tone = mark.tone or ("gain" if mark.low > 0 else "loss" if mark.high < 0 else "unclear")
        earlier = None if mark.earlier is None else place(mark.earlier)
        rows.append(
            Row(mark, tone, place(0), place(mark.value), place(mark.low), place(mark.high), earlier)
        )
    return rows


def _change(name: str, share: float, low: float, high: float) -> Mark:
    return Mark(name, f"{percent(share)} ({percent(low)} to {percent(high)})", share, low, high)


def _in_dcg(estimate: Estimate) -> Mark:
    text = f"{estimate.lift:+.3f} ({estimate.low:+.3f} to {estimate.high:+.3f})"
    return Mark(estimate.name, text, estimate.lift, estimate.low, estimate.high)


def lift_chart(estimates: Iterable[Estimate | None], *, in_percent: bool) -> list[Row]:
    """A row for each estimate that there is, in percent or else in DCG."""
    known = [estimate for estimate in estimates if estimate]
    return _laid_out(
        [_change(own.name, *own.relative) if in_percent else _in_dcg(own) for own in known]
    )


def nights_chart(earlier: list[Night], tonight: Night) -> list[Row]:
    """The runs that measured what tonight's did. A version that was not promoted is grey, whatever it gains."""
    alike = [night for night in earlier if (night.form, night.noun) == (tonight.form, tonight.noun)]
    marks = []
    for night in [*alike, tonight][-MOST_NIGHTS:]:
        name = f"Version {night.version}, {night.day}: {'promoted' if night.promoted else 'not promoted'}"
        mark = _change(name, night.share, night.low, night.high)
        marks.append(mark if night.promoted else mark._replace(tone="unclear"))
    return _laid_out(marks)


def weights_chart(form: Form) -> list[Row]:
    """What a linear model's score gains from each input's lowest value to its highest. Trees have no such weights."""
    if form.trees:
        return []
    marks = []
    for item, term in zip(form.inputs, form.terms, strict=True):
        lowest, highest = term_values(term, np.array(term.get("range", [-np.inf, np.inf])))
        weight = float(highest - lowest)
        per_unit = (
            f" ({figure(term['slope'])} a unit)" if "slope" in term and "level" not in item else ""
        )
        marks.append(
            Mark(_input_name(item), f"{weight:+.3f}{per_unit}", weight, 0, weight, tone="plain")
        )
    largest_first = sorted(
        (mark for mark in marks if mark.value), key=lambda mark: -abs(mark.value)
    )
    return _laid_out(largest_first[:MOST_WEIGHTS])


def _input_name(item: Input) -> str:
    if "level" in item:
        return f"{item['feature']} = {item['level']}"
    view = {"list_rank": ", against the rest of its page", "log": ", as a logarithm"}.get(
        item.get("view", ""), ""
    )
    return item["feature"] + view


def curve_charts(bias: Bias, previous: Bias | None) -> dict[str, list[Row]]:
    """By layout; "" is the only one."""
    frame, charts = bias.to_frame(), {}
    for layout, rows in (list(frame.groupby(bias.by)) if bias.by else [("", frame)])[:MOST_LAYOUTS]:
        rows = rows[:MOST_POSITIONS]
        same_layout = (
            list(previous.layouts).index(layout) if previous and layout in previous.layouts else 0
        )
        earlier = (
            previous.at(rows["position"].to_numpy()).alpha[same_layout]
            if previous
            else [None] * len(rows)
        )
        marks = [
            Mark(
                f"Position {row.position}",
                f"{row.propensity:.0%}",
                row.propensity,
                row.low,
                row.high,
                then,
                "plain",
            )
            for row, then in zip(rows.itertuples(), earlier, strict=True)
        ]
        charts[str(layout)] = _laid_out(marks)
    return charts
