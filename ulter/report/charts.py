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

MOST_LAYOUTS = 6
MOST_POSITIONS = 12
MOST_NIGHTS = 14
MOST_WEIGHTS = 20
MARGIN = 3  # percent of the width, at each side


class Mark(NamedTuple):
    """One line of a chart: a figure with its range, and the text beside it."""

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
    """Place the marks on one scale, which includes 0."""
    ends = [0.0]
    for mark in marks:
        ends += [mark.low, mark.high, mark.value, mark.earlier or 0]
    least = min(ends)
    span = (max(ends) - least) or 1

    def place(value: float) -> float:
        return round(MARGIN + (100 - 2 * MARGIN) * (value - least) / span, 2)

    rows = []
    for mark in marks:
        earlier = None if mark.earlier is None else place(mark.earlier)
        row = Row(
            mark,
            tone=mark.tone or _tone(mark),
            zero=place(0),
            value=place(mark.value),
            low=place(mark.low),
            high=place(mark.high),
            earlier=earlier,
        )
        rows.append(row)
    return rows


def _tone(mark: Mark) -> str:
    if mark.low > 0:
        return "gain"
    return "loss" if mark.high < 0 else "unclear"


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
        text = f"{weight:+.3f}"
        if "slope" in term and "level" not in item:
            text += f" ({figure(term['slope'])} a unit)"
        marks.append(Mark(_input_name(item), text, weight, 0, weight, tone="plain"))
    nonzero = [mark for mark in marks if mark.value]
    largest_first = sorted(nonzero, key=lambda mark: -abs(mark.value))
    return _laid_out(largest_first[:MOST_WEIGHTS])


def _input_name(item: Input) -> str:
    if "level" in item:
        return f"{item['feature']} = {item['level']}"
    views = {"list_rank": ", against the rest of its page", "log": ", as a logarithm"}
    return item["feature"] + views.get(item.get("view", ""), "")


def curve_charts(bias: Bias, previous: Bias | None) -> dict[str, list[Row]]:
    """A chart of the curve for each layout, beside the previous curve. Without layouts, the one chart is named ""."""
    frame = bias.to_frame()
    by_layout = list(frame.groupby(bias.by)) if bias.by else [("", frame)]
    charts = {}
    for layout, rows in by_layout[:MOST_LAYOUTS]:
        marks = [
            Mark(
                name=f"Position {row.position}",
                text=f"{row.propensity:.0%}",
                value=row.propensity,
                low=row.low,
                high=row.high,
                earlier=_propensity(previous, layout, row.position) if previous else None,
                tone="plain",
            )
            for row in rows[:MOST_POSITIONS].itertuples()
        ]
        charts[str(layout)] = _laid_out(marks)
    return charts


def _propensity(bias: Bias, layout: str, position: int) -> float:
    """From the layout's own curve, or else from the pooled one."""
    row = list(bias.layouts).index(layout) if layout in bias.layouts else 0
    return float(bias.at(np.array([position])).alpha[row, 0])
