"""The pipeline: version, validate, calibrate, train, judge, register, and promote if better."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefect import flow
from prefect.artifacts import create_markdown_artifact
from ulter.flows.steps import Steps, compute

from ulter.environment import redact
from ulter.evaluation.attempts import window_of
from ulter.evaluation.drift import drift, profile
from ulter.ops.data import versioning
from ulter.ops.data.ingest import ingest, trim_cache
from ulter.ops.data.judgments import true_quality
from ulter.ops.data.validation import ValidationError, load_suites
from ulter.ops.data.versioning import Snapshot
from ulter.ops.registry import lifecycle, tracking
from ulter.ops.registry.lifecycle import Standing
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace, write_atomically
from ulter.ranking.training import SOLVED
from ulter.report.page import render
from ulter.report.result import RunResult
from ulter.studies import Study


@flow(name="ulter", persist_result=False)
def retrain(folder: str) -> Callable[[], RunResult]:
    """Run the workspace in `folder`. The result comes wrapped, so that Prefect does not walk it."""
    workspace = Workspace.open(folder)
    with workspace.lock("run"):
        result = run_steps(workspace)
    return lambda: result


def run_steps(workspace: Workspace) -> RunResult:
    """Call it inside a flow, holding the workspace's run lock."""
    settings, suites = workspace.settings, load_suites(workspace)
    workspace.fresh_scratch()
    step = Steps(settings.compute.retry_seconds)
    snapshot = step("version", lambda: versioning.record(workspace))
    registry, standing = step("connect", lambda: (found := Registry(workspace), lifecycle.read_standing(found)))
    result = RunResult(
        snapshot.version, sorted(snapshot.hashes), champion=standing.champion, previous_champion=standing.champion
    )
    fingerprint = lifecycle.fingerprint(snapshot, settings, suites)

    if same := standing.made_from(fingerprint):
        step("push", lambda: versioning.push(workspace, standing.data_versions))
        reports = sorted((workspace.root / "reports").glob(f"*-{same.run_id[:8]}.html"))
        result.status, result.version, result.run_id = "unchanged", same.number, same.run_id
        result.report = str(reports[-1]) if reports else None
    else:
        result.run_id = step("track", lambda: tracking.start_run(registry.client, workspace, snapshot.version))
        try:
            _challenge(step, workspace, suites, snapshot, registry, standing, fingerprint, result)
        except Exception as error:
            result.reasons = redact(str(error)).splitlines()
            result.checks = error.checks if isinstance(error, ValidationError) else result.checks
            with suppress(Exception):  # the first fault is the one to report
                _publish(workspace, registry, result)
            raise
        finally:
            trim_cache(workspace, settings.compute.cache_gb)
        step("report", lambda: _publish(workspace, registry, result))
    _leave_summary(result)
    return result


def _challenge(
    step: Steps,
    workspace: Workspace,
    suites: dict[str, Any],
    snapshot: Snapshot,
    registry: Registry,
    standing: Standing,
    fingerprint: str,
    result: RunResult,
) -> None:
    settings = workspace.settings
    with compute(workspace, settings.compute) as (runner, placement):
        log, result.checks = step("validate", lambda: ingest(workspace, settings, snapshot, suites, runner=runner))
        result.describe(log)
        study = Study(log, settings, standing.precedent, placement)
        result.periods = {"Trained on": study.past.period, "Judged on": study.recent.period}
        result.previous_bias = standing.precedent.bias
        try:
            study.run(step)
        finally:
            result.bias = study.bias  # the report of a run that stops later still shows the curve
    result.model, result.verdict = study.model, study.verdict

    models = {"challenger": study.model, "champion": study.judged_champion}
    result.true_ndcg = true_quality(snapshot.sources("judgments"), models, settings)
    result.drift = drift(study.recent, standing.profile) if standing.profile else []

    step("push", lambda: versioning.push(workspace, [snapshot.version, *standing.data_versions]))
    start = study.warm_start if study.model.learner in SOLVED else None
    recipe = {
        "settings": settings.decisive(),
        "suites": suites,
        "warm_start": start and replace(start, context=None).to_dict(),
        "carried": study.carried,
        "champions": standing.champions,
    }
    tags = {"fingerprint": fingerprint, "window": window_of(study.recent)}
    result.version = step("register", lambda: lifecycle.register(registry, result, recipe, profile(study.past), tags))
    step("promote", lambda: lifecycle.decide(registry, result, standing))


def _publish(workspace: Workspace, registry: Registry, result: RunResult) -> None:
    path = workspace.root / "reports" / f"{result.started:%Y%m%d-%H%M%S}-{result.run_id[:8]}.html"
    write_atomically(path, render(result))
    result.report = str(path)
    if result.status == "failed":
        _leave_summary(result)
    tracking.finish_run(registry.client, result, workspace.settings.decisive(), path)


def _leave_summary(result: RunResult) -> None:
    # An indented block is literal in Markdown, whatever the log's text holds.
    block = "".join(f"    {line}\n" for text in result.summary() for line in text.splitlines())
    create_markdown_artifact(f"# {result.headline}\n\n{block}", key="ulter-summary", description=result.title)
