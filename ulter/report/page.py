"""A run's result as one HTML file with no outside resources."""

from importlib import resources

import jinja2

from ulter.evaluation.verdict import Estimate, Verdict
from ulter.report.charts import curve_chart, lift_chart
from ulter.report.result import RunResult


def _estimates(verdict: Verdict) -> list[Estimate]:
    logged = [verdict.over_logged, verdict.champion_over_logged] if verdict.champion_over_logged else []
    return [verdict.metrics[0], *filter(None, logged), *verdict.frequencies, *verdict.segments, *verdict.curves]


def render(result: RunResult) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    template = environment.from_string((resources.files("ulter.report") / "report.html").read_text(encoding="utf-8"))
    verdict, bias = result.verdict, result.bias
    by_form = list(verdict.forms.values()) or [verdict] if verdict else []
    return template.render(
        run=result,
        verdict=verdict,
        bias=bias,
        model=result.model,
        judged=[(own, lift_chart(_estimates(own), own.k)) for own in by_form if own.metrics],
        curve_chart=bias and curve_chart(bias, result.previous_bias),
        curve=bias.to_frame().to_dict("records") if bias else [],
    )
