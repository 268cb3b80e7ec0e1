"""The pipeline: version, validate, calibrate, train, judge, register, and promote if better."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from prefect import flow
from prefect.artifacts import create_markdown_artifact
from ulter.flows.steps import Steps, compute

from ulter.config import is_teams_own
from ulter.environment import redact
from ulter.evaluation.attempts import window_of
from ulter.evaluation.drift import drift, profile
from ulter.ops.data import pulling, versioning
from ulter.ops.data.archive import claim_data
from ulter.ops.data.forgotten import protect_bare_hashes
from ulter.ops.data.ingest import ingest, trim_cache
from ulter.ops.data.judgments import graded_results
from ulter.ops.data.validation import ValidationError, load_suites
from ulter.ops.data.versioning import Snapshot
from ulter.ops.files import write_atomically
from ulter.ops.registry import lifecycle, outside, tracking
from ulter.ops.registry.lifecycle import RegistryState
from ulter.ops.registry.registry import Registry
from ulter.ops.retention import retain_unattended
from ulter.ops.workspace import Workspace
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.regressor import Regressor
from ulter.ranking.training import SOLVED
from ulter.report.page import render
from ulter.report.result import RunResult
from ulter.report.summary import as_markdown
from ulter.studies import Study


@flow(name="ulter", persist_result=False)
def retrain(
    folder: str, model: str | None = None, trained_until: str | None = None
) -> Callable[[], RunResult]:
    """Run the workspace in `folder`; given an outside `model`, judge that in place of training one.

    The result comes wrapped, so that Prefect does not walk it.
    """
    workspace = Workspace.open(folder)
    with workspace.lock("run"):
        result = run_steps(workspace, model, trained_until)
    return lambda: result


def run_steps(
    workspace: Workspace, model: str | None = None, trained_until: str | None = None
) -> RunResult:
    """Call it inside a flow, holding the workspace's run lock."""
    settings, suites = workspace.settings, load_suites(workspace)
    workspace.fresh_scratch()
    step = Steps(settings.compute.retry_seconds)
    entry = step("fetch", lambda: outside.entry(workspace, model, trained_until)) if model else None
    code = (
        outside.code_digest(workspace)
        if is_teams_own(settings.train.learner) and not entry
        else None
    )
    regressor = None if code is None else outside.teams_learner(workspace)
    protect_bare_hashes(workspace)
    if settings.source.is_set:
        step("pull", lambda: pulling.pull(workspace))
    snapshot = step("version", lambda: versioning.record(workspace))
    retention: list[str] = []
    if settings.retention.days:
        snapshot, retention = step(
            "retention", partial(retain_unattended, workspace, snapshot, suites)
        )
    registry, standing = step(
        "connect", lambda: (found := Registry(workspace), lifecycle.read_state(found))
    )
    result = RunResult(
        snapshot.version, sorted(snapshot.hashes), nights=standing.nights, retention=retention
    )
    result.champion = result.previous_champion = standing.champion
    identity = [entry[0].name, entry[1]] if entry else code
    fingerprint = lifecycle.fingerprint(snapshot, settings, suites, identity)

    if same := standing.made_from(fingerprint):
        step("push", lambda: versioning.push(workspace, standing.data_versions))
        step("claim", lambda: claim_data(registry))
        reports = sorted((workspace.root / "reports").glob(f"*-{same.run_id[:8]}.html"))
        result.status, result.version, result.run_id = "unchanged", same.number, same.run_id
        result.report = str(reports[-1]) if reports else None
        step("track", lambda: tracking.note_unchanged(registry.client, workspace, result))
    else:
        result.run_id = step(
            "track", lambda: tracking.start_run(registry.client, workspace, snapshot.version)
        )
        try:
            Challenge(
                step,
                suites,
                snapshot,
                registry,
                standing,
                fingerprint,
                result,
                entry,
                regressor,
                code,
            ).run()
        except Exception as error:
            result.reasons = redact(str(error)).splitlines()
            result.checks = error.checks if isinstance(error, ValidationError) else result.checks
            with suppress(Exception):  # the first fault is the one to report
                _publish(workspace, registry, result)
            raise
        finally:
            # Under a retention limit, what this run did not use is made of days that have gone.
            trim_cache(
                workspace,
                settings.compute.cache_gb,
                result.started.timestamp() * bool(settings.retention.days),
            )
        step("report", lambda: _publish(workspace, registry, result))
    _leave_summary(result)
    return result


@dataclass(frozen=True)
class Challenge:
    """The steps from a data version to a decision. They fill in `result`."""

    step: Steps
    suites: dict[str, Any]
    snapshot: Snapshot
    registry: Registry
    standing: RegistryState
    fingerprint: str
    result: RunResult
    entry: tuple[Path, outside.About] | None  # an outside model to judge
    regressor: Regressor | None  # or a team's own learner to train
    code: list[str] | None  # and the hashes of its files

    def run(self) -> None:
        workspace, result, standing = self.registry.workspace, self.result, self.standing
        study = self._study()
        result.verdict, result.label, result.carried = (
            study.verdict,
            study.model.label,
            study.carried,
        )
        result.model = study.model if isinstance(study.model, Ranker) else None
        result.learner = outside.flavour_of(self.entry[0]) if self.entry else study.model.learner
        result.drift = drift(study.recent, standing.profile) if standing.profile else []

        self.step(
            "push",
            lambda: versioning.push(workspace, [self.snapshot.version, *standing.data_versions]),
        )
        result.version = self.step("register", lambda: self._register(study))
        self.step("claim", lambda: claim_data(self.registry))
        self.step("promote", lambda: lifecycle.decide(self.registry, result, standing))

    def _study(self) -> Study:
        workspace, result, precedent = self.registry.workspace, self.result, self.standing.precedent
        settings = workspace.settings
        with compute(workspace, settings.compute) as (runner, placement):
            log, result.checks = self.step(
                "validate",
                lambda: ingest(workspace, settings, self.snapshot, self.suites, runner=runner),
            )
            result.describe(log)
            study = Study(
                log,
                settings,
                precedent,
                placement,
                self.regressor,
                self.entry and outside.load(*self.entry),
            )
            result.outages = study.outages
            result.periods = {"Calibrated on" if self.entry else "Trained on": study.past.period}
            result.periods["Judged on"], result.previous_bias = study.recent.period, precedent.bias
            # Before training, so that a bad file of judgments costs no time.
            graded = graded_results(
                self.snapshot.sources("judgments"), log, study.features, settings
            )
            try:
                study.run(self.step)
            finally:
                result.bias = (
                    study.bias
                )  # the report of a run that stops later still shows the curve
        if graded:
            models = {"challenger": study.model, "champion": study.judged_champion}
            result.true_ndcg, result.judgments_used = (
                graded.true_quality(models, settings.gate.k),
                graded.coverage,
            )
        return study

    def _register(self, study: Study) -> int:
        workspace = self.registry.workspace
        start = study.warm_start if self.result.learner in SOLVED else None
        recipe = {
            "settings": workspace.settings.decisive(),
            "suites": self.suites,
            "warm_start": start and replace(start, context=None).to_dict(),
            "holdout_days": study.holdout_days,
            "carried": study.carried,
            "champions": self.standing.champions,
        }
        notes = {"fingerprint": self.fingerprint, "window": window_of(study.recent)}
        entry = (
            self.entry if self.code is None else outside.package(workspace, study.model, self.code)
        )
        return lifecycle.register(
            self.registry, self.result, recipe, profile(study.past), notes, entry
        )


def _publish(workspace: Workspace, registry: Registry, result: RunResult) -> None:
    path = workspace.root / "reports" / f"{result.started:%Y%m%d-%H%M%S}-{result.run_id[:8]}.html"
    write_atomically(path, render(result))
    result.report = str(path)
    if result.status == "failed":
        _leave_summary(result)
    tracking.finish_run(registry.client, result, workspace.settings.decisive(), path)


def _leave_summary(result: RunResult) -> None:
    create_markdown_artifact(
        as_markdown(result, details=True), key="ulter-summary", description=result.title
    )
