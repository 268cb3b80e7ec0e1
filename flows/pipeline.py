"""The pipeline: version, validate, calibrate, train, judge, register, and promote if better."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

from prefect import flow
from prefect.artifacts import create_markdown_artifact
from ulter.flows.steps import Steps, compute

from ulter.config import is_teams_own
from ulter.environment import redact
from ulter.evaluation.attempts import window_of
from ulter.evaluation.drift import drift, profile
from ulter.ops.data import pulling, versioning
from ulter.ops.data.archive import claim_data
from ulter.ops.data.cache import trim_cache
from ulter.ops.data.forgotten import protect_bare_hashes
from ulter.ops.data.ingest import ingest
from ulter.ops.data.judgments import graded_results
from ulter.ops.data.validation import Suites, ValidationError, load_suites
from ulter.ops.data.versioning import Snapshot
from ulter.ops.files import write_atomically
from ulter.ops.live_status import has_control_group, status_and_store_alerts
from ulter.ops.registry import lifecycle, outside, renewal, tracking
from ulter.ops.registry.lifecycle import RegistryState
from ulter.ops.registry.registry import Registry, Version
from ulter.ops.retention import retain_unattended
from ulter.ops.shared.opening import has_stream
from ulter.ops.visitor_file import write_visitors
from ulter.ops.workspace import Workspace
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
    """The whole pipeline. Call it inside a flow, holding the workspace's run lock."""
    settings = workspace.settings
    suites = load_suites(workspace)
    workspace.fresh_scratch()
    step = Steps(settings.compute.retry_seconds)
    supplied = _supplied(step, workspace, model, trained_until)
    snapshot, retention = _version_data(step, workspace, suites)
    registry, state = step("connect", lambda: _connect(workspace))

    files = sorted(snapshot.hashes)
    result = RunResult(snapshot.version, files, nights=state.nights, retention=retention)
    result.live, result.stream_alerts = status_and_store_alerts(workspace)
    result.champion = state.champion
    result.previous_champion = state.champion
    fingerprint = lifecycle.fingerprint(snapshot, settings, suites, supplied.identity)
    same = state.made_from(fingerprint)
    if same:
        step("push", lambda: versioning.push(workspace, state.data_versions))
        step("claim", lambda: claim_data(registry))
        _repeat_result(workspace, same, result)
        step("track", lambda: tracking.note_unchanged(registry.client, workspace, result))
    else:
        ChallengerRun(step, suites, snapshot, registry, state, fingerprint, result, supplied).run()
    _leave_summary(result)
    return result


@dataclass(frozen=True)
class Supplied:
    """What a team has supplied in place of ulter's own learners, if anything.

    Attributes:
        model: the folder and description of an outside model, which is judged and not trained.
        learner: a team's own learner, which is trained.
        code: the hashes of that learner's files.
    """

    model: tuple[Path, outside.About] | None = None
    learner: Regressor | None = None
    code: list[str] | None = None

    @property
    def identity(self) -> object:
        """Its part of the run's fingerprint."""
        if self.model:
            folder, about = self.model
            return [folder.name, about]
        return self.code


def _supplied(
    step: Steps, workspace: Workspace, model: str | None, trained_until: str | None
) -> Supplied:
    if model:
        fetched = step("fetch", lambda: outside.entry(workspace, model, trained_until))
        return Supplied(model=fetched)
    if is_teams_own(workspace.settings.train.learner):
        code = outside.code_digest(workspace)
        return Supplied(learner=outside.teams_learner(workspace), code=code)
    return Supplied()


def _version_data(step: Steps, workspace: Workspace, suites: Suites) -> tuple[Snapshot, list[str]]:
    """Bring data/ up to date and record its version. Also returns what retention has to report."""
    protect_bare_hashes(workspace)
    if workspace.settings.source.is_set or has_stream():
        step("pull", lambda: pulling.pull(workspace))
    snapshot = step("version", lambda: versioning.record(workspace))
    if workspace.settings.retention.days:
        return step("retention", partial(retain_unattended, workspace, snapshot, suites))
    return snapshot, []


def _connect(workspace: Workspace) -> tuple[Registry, RegistryState]:
    registry = Registry(workspace)
    return registry, lifecycle.read_state(registry)


def _repeat_result(workspace: Workspace, same: Version, result: RunResult) -> None:
    """Point `result` at the version that an earlier run made from the same data and settings."""
    result.status = "unchanged"
    result.version = same.number
    result.run_id = same.run_id
    reports = sorted((workspace.root / "reports").glob(f"*-{same.run_id[:8]}.html"))
    result.report = str(reports[-1]) if reports else None


@dataclass(frozen=True)
class ChallengerRun:
    """The steps from a data version to a decision about a challenger. They fill in `result`."""

    step: Steps
    suites: Suites
    snapshot: Snapshot
    registry: Registry
    state: RegistryState
    fingerprint: str
    result: RunResult
    supplied: Supplied

    @property
    def workspace(self) -> Workspace:
        return self.registry.workspace

    def run(self) -> None:
        """Run the steps as one MLflow run, and write a report even if one of them fails."""
        result = self.result
        start_run = partial(tracking.start_run, self.registry.client, self.workspace)
        result.run_id = self.step("track", lambda: start_run(self.snapshot.version))
        try:
            study = self._study()
            self._describe(study)
            self._decide(study)
        except Exception as error:
            result.reasons = redact(str(error)).splitlines()
            if isinstance(error, ValidationError):
                result.checks = error.checks
            with suppress(Exception):  # the first fault is the one to report
                _publish(self.workspace, self.registry, result)
            raise
        finally:
            self._trim_cache()
        self.step("report", lambda: _publish(self.workspace, self.registry, result))

    def _study(self) -> Study:
        """Read and validate the log, then calibrate, train and judge."""
        workspace = self.workspace
        settings = workspace.settings
        result = self.result
        with compute(workspace, settings.compute) as (runner, placement):
            read = partial(ingest, workspace, settings, self.snapshot, self.suites, runner=runner)
            log, result.checks = self.step("validate", read)
            result.describe(log)

            earlier_runs = self.state.earlier_runs
            outside_model = outside.load(*self.supplied.model) if self.supplied.model else None
            study = Study(
                log,
                settings,
                earlier_runs,
                placement,
                self.supplied.learner,
                outside_model,
                has_control_group(workspace),
            )
            result.outages = study.outages
            use_of_past = "Calibrated on" if self.supplied.model else "Trained on"
            result.periods = {use_of_past: study.past.period, "Judged on": study.recent.period}
            result.previous_bias = earlier_runs.bias

            # Read before training, so that a bad file of judgments costs no time.
            judgments = self.snapshot.sources("judgments")
            graded = graded_results(judgments, log, study.features, settings)
            try:
                study.run(self.step)
            finally:
                # The report of a run that stops later still shows the curve.
                result.bias = study.bias
        if graded:
            models = {"challenger": study.model, "champion": study.judged_champion}
            result.true_ndcg = graded.true_quality(models, settings.gate.k)
            result.judgments_used = graded.coverage
        return study

    def _describe(self, study: Study) -> None:
        """Copy what the study found into the result."""
        result = self.result
        result.verdict = study.verdict
        result.label = study.model.label
        result.carried = study.carried
        result.personal = study.personal
        result.follows_visitors = study.follows_visitors
        result.model = study.model.ranker
        if self.supplied.model:
            folder, _ = self.supplied.model
            result.learner = outside.flavour_of(folder)
        else:
            result.learner = study.model.learner
        if self.state.profile:
            result.drift = drift(study.recent, self.state.profile)

    def _decide(self, study: Study) -> None:
        """Store the data, register the challenger, and promote it if it passed the gate, or else renew the champion."""
        data_versions = [self.snapshot.version, *self.state.data_versions]
        self.step("push", lambda: versioning.push(self.workspace, data_versions))
        self.result.version = self.step("register", lambda: self._register(study))
        self.step("claim", lambda: claim_data(self.registry))
        # Judging an outside model must leave a champion that beats it as it is.
        if study.renewed and not self.supplied.model:
            renew = partial(renewal.renew, self.registry, self.result, self.state, study.renewed)
            self.result.renewal = self.step("renew", lambda: renew(self._recipe(study)))
        models = [study.model, study.earlier_runs.champion]
        self.step("visitors", lambda: write_visitors(self.workspace, study.log, models))
        self.step("promote", lambda: lifecycle.decide(self.registry, self.result, self.state))

    def _recipe(self, study: Study) -> dict[str, object]:
        """What `reproduce` needs in order to study the same log in the same way."""
        return {
            "settings": self.workspace.settings.decisive(),
            "suites": self.suites,
            "holdout_days": study.holdout_days,
            "champions": self.state.champions,
            "has_control_group": study.has_control_group,
        }

    def _register(self, study: Study) -> int:
        start = study.warm_start if self.result.learner in SOLVED else None
        recipe = self._recipe(study) | {
            "warm_start": replace(start, context=None).to_dict() if start else None,
            "carried": study.carried,
        }
        notes = {"fingerprint": self.fingerprint, "window": window_of(study.recent)}
        packaged = self.supplied.model
        if self.supplied.code is not None:
            packaged = outside.package(self.workspace, study.model, self.supplied.code)
        training_data = profile(study.past)
        return lifecycle.register(
            self.registry, self.result, recipe, training_data, notes, packaged
        )

    def _trim_cache(self) -> None:
        settings = self.workspace.settings
        started = self.result.started.timestamp()
        # Under a retention limit, what this run did not use is made of days that have gone.
        unused_since = started if settings.retention.days else 0
        # Without its seals, a long log would be read whole every night.
        needed_since = started if self.result.sample_note else None
        trim_cache(self.workspace, settings.compute.cache_gb, unused_since, needed_since)


def _publish(workspace: Workspace, registry: Registry, result: RunResult) -> None:
    """Write the run's report into reports/, and close its MLflow run."""
    path = workspace.root / "reports" / f"{result.started:%Y%m%d-%H%M%S}-{result.run_id[:8]}.html"
    write_atomically(path, render(result))
    result.report = str(path)
    if result.status == "failed":
        _leave_summary(result)
    tracking.finish_run(registry.client, result, workspace.settings.decisive(), path)


def _leave_summary(result: RunResult) -> None:
    """Show the result in Prefect's UI."""
    create_markdown_artifact(
        as_markdown(result, details=True), key="ulter-summary", description=result.title
    )
