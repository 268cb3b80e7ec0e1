"""A run's result as one HTML file with no outside resources."""

from functools import partial

from ulter.report import charts
from ulter.report.result import RunResult
from ulter.report.templates import template
from ulter.report.top import top_of


def render(result: RunResult) -> str:
    """The whole page. All text from the log is escaped."""
    bias = result.bias
    return template("ulter.report", "report.html").render(
        run=result,
        top=top_of(result),
        leading=None if result.outages else result.leading,
        judged=[own for own in result.forms.values() if own.metrics],
        lift_chart=partial(charts.lift_chart, in_percent=result.has_size),
        weights_chart=charts.weights_chart,
        nights=charts.nights_chart(result.nights, result.tonight[0]) if result.tonight else [],
        bias=bias,
        curves=charts.curve_charts(bias, result.previous_bias) if bias else {},
        models=[
            form
            for form in (result.model, result.model and result.model.context)
            if form and form.inputs
        ],
    )
