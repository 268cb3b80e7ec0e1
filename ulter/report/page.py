"""A run's result as one HTML file with no outside resources."""

from importlib import resources

import jinja2

from ulter.report.charts import curve_chart, lift_chart
from ulter.report.result import RunResult


def render(result: RunResult) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((resources.files("ulter.report") / "report.html").read_text(encoding="utf-8"))
    verdict, bias = result.verdict, result.bias
    estimates = [*verdict.metrics[:1], *verdict.segments, *verdict.curves] if verdict else []
    if verdict and verdict.over_logged and verdict.champion_over_logged:
        estimates[1:1] = [verdict.over_logged, verdict.champion_over_logged]
    return template.render(
        run=result,
        verdict=verdict,
        bias=bias,
        model=result.model,
        lift_chart=lift_chart(estimates, verdict.k) if verdict and estimates else None,
        curve_chart=bias and curve_chart(bias, result.previous_bias),
        curve=bias.to_frame().to_dict("records") if bias else [],
    )
