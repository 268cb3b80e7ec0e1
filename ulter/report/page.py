"""A run's result as one HTML file with no outside resources."""

from importlib import resources

import jinja2

from ulter.report import charts, plain
from ulter.report.result import RunResult


def render(result: RunResult) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters["percent"] = plain.percent
    template = environment.from_string((resources.files("ulter.report") / "report.html").read_text(encoding="utf-8"))
    verdict, bias = result.verdict, result.bias
    by_form = list(verdict.forms.values()) or [verdict] if verdict else []
    return template.render(
        run=result,
        opening=plain.opening(result),
        next_step=plain.next_step(result),
        leading=result.leading,
        judged=[own for own in by_form if own.metrics],
        lift_chart=charts.lift_chart,
        nights=charts.nights_chart(result.nights + result.tonight),
        bias=bias,
        curves=charts.curve_charts(bias, result.previous_bias) if bias else {},
        models=[form for form in (result.model, result.model and result.model.context) if form],
    )
