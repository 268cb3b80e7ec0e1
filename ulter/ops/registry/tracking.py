"""MLflow tracking: one run for each pass of the pipeline, whether it ends well or not."""

import getpass
import hashlib
import json
import socket
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import asdict
from functools import partial
from pathlib import Path

import pandas as pd
from mlflow import MlflowClient
from mlflow.entities import Dataset, DatasetInput, InputTag, Metric, Param, Run, RunTag, ViewType

from ulter.ops.registry import store
from ulter.ops.workspace import Workspace
from ulter.report.result import RunResult
from ulter.report.summary import as_markdown
from ulter.report.top import top_of

NOTES_TAG = "mlflow.ulter.notes"

# Each is within what MLflow accepts.
LONGEST_TAG = 4000
LONGEST_PARAMETER = 6000
METRICS_A_BATCH = 800
MOST_FILES_NAMED = 100  # in a data set's source, whose length is limited too


def start_run(client: MlflowClient, workspace: Workspace, data_version: str) -> str:
    """Open an MLflow run, and return its id."""
    experiment_id = _open_experiment(client, workspace)
    owner = _workspace_tag(workspace)
    # One run at a time holds this workspace, so any other that is still open was killed.
    still_open = f"tags.workspace = '{owner}' and attributes.status = 'RUNNING'"
    for killed in client.search_runs([experiment_id], still_open):
        client.set_terminated(killed.info.run_id, "KILLED")
    tags = {
        "workspace": owner,
        "data_version": data_version,
        "mlflow.user": getpass.getuser(),
        "mlflow.source.name": "ulter run",
    }
    run = client.create_run(
        experiment_id, tags=tags, run_name=f"running on data {data_version[:8]}"
    )
    return str(run.info.run_id)


def _open_experiment(client: MlflowClient, workspace: Workspace) -> str:
    """The id of the workspace's experiment, which is created or restored if need be."""
    name = workspace.settings.registry.experiment
    experiment = client.get_experiment_by_name(name)
    if experiment is not None:
        if experiment.lifecycle_stage != "active":
            client.restore_experiment(experiment.experiment_id)
        return str(experiment.experiment_id)
    location = None
    if not store.names_a_server():
        # Without a server we must say where artifacts go, or MLflow puts them in the working directory.
        folder = hashlib.sha256(name.encode()).hexdigest()[:8]
        location = f"{store.artifact_root(workspace)}/{folder}"
    kind = {"mlflow.experimentKind": "custom_model_development"}
    return str(client.create_experiment(name, location, kind))


def _workspace_tag(workspace: Workspace) -> str:
    """Tells this workspace's runs from those of others on a shared server."""
    return hashlib.sha256(f"{socket.gethostname()}:{workspace.root}".encode()).hexdigest()[:12]


def _runs(client: MlflowClient, workspace: Workspace, condition: str) -> Iterator[Run]:
    """Those of the workspace's experiment that meet the condition, the deleted ones too."""
    experiment = client.get_experiment_by_name(workspace.settings.registry.experiment)
    if experiment is None:
        return
    search = partial(client.search_runs, [experiment.experiment_id], condition, ViewType.ALL)
    yield from store.every_page(search)


def data_versions_of_runs(client: MlflowClient, workspace: Workspace) -> set[str]:
    """The data of this workspace's runs, the failed ones too. A shared server also has other workspaces' runs."""
    mine = f"tags.workspace = '{_workspace_tag(workspace)}'" if store.shared_uri() else ""
    return {
        run.data.tags["data_version"]
        for run in _runs(client, workspace, mine)
        if "data_version" in run.data.tags
    }


def keep_notes(client: MlflowClient, run_id: str, notes: Mapping[str, str]) -> None:
    """Store notes for later runs. They go on the run, since MLflow's table of versions shows even hidden tags."""
    client.set_tag(run_id, NOTES_TAG, json.dumps(notes))


def notes_by_run(client: MlflowClient, workspace: Workspace) -> dict[str, dict[str, str]]:
    """What `keep_notes` was given, by run id."""
    notes = {}
    for run in _runs(client, workspace, f"tags.`{NOTES_TAG}` LIKE '%'"):
        notes[run.info.run_id] = json.loads(run.data.tags[NOTES_TAG])
    return notes


def report_link(client: MlflowClient, run_id: str) -> str:
    """A Markdown link to a run's report. It is relative to MLflow's own pages, so it holds at any address."""
    experiment_id = client.get_run(run_id).info.experiment_id
    return f"[Open the report](#/experiments/{experiment_id}/runs/{run_id}/artifacts/report.html)"


def _description(client: MlflowClient, result: RunResult) -> str:
    """The report's top. The link follows the headline, since MLflow folds all but the first lines away."""
    paragraphs = as_markdown(result, details=False).split("\n\n")
    paragraphs.insert(1, report_link(client, result.run_id))
    return "\n\n".join(paragraphs)[:LONGEST_TAG]


def _status_tags(client: MlflowClient, result: RunResult) -> list[RunTag]:
    return [
        RunTag("status", result.status),
        RunTag("mlflow.runName", result.title),
        RunTag("mlflow.note.content", _description(client, result)),
    ]


def note_unchanged(client: MlflowClient, workspace: Workspace, result: RunResult) -> None:
    """Record a run that found nothing new, so that it can be told from a night when nothing ran."""
    run_id = start_run(client, workspace, result.data_version)
    client.log_batch(run_id, tags=_status_tags(client, result))
    client.set_terminated(run_id)


def finish_run(
    client: MlflowClient, result: RunResult, settings: Mapping[str, object], report: Path
) -> None:
    """Store all that a run has found, even if it failed, and close it."""
    run_id = result.run_id
    _log_details(client, result)
    metrics = _metrics(result)
    for start in range(0, len(metrics), METRICS_A_BATCH):
        client.log_batch(run_id, metrics[start : start + METRICS_A_BATCH])
    client.log_batch(run_id, params=_parameters(result, settings), tags=_tags(client, result))
    client.log_inputs(run_id, [_dataset(result)])
    client.log_text(run_id, report.read_text(encoding="utf-8"), "report.html")
    client.set_terminated(run_id, "FAILED" if result.status == "failed" else "FINISHED")


def _log_details(client: MlflowClient, result: RunResult) -> None:
    """Store a JSON file for each step that the run got through."""
    run_id = result.run_id
    if result.checks:
        checks = [asdict(check) for check in result.checks]
        client.log_dict(run_id, {"checks": checks}, "validation.json")
    if result.bias:
        curve = result.bias.to_frame().to_dict("records")
        client.log_dict(run_id, {"curve": curve}, "curve.json")
    if result.model:
        rows = [{**trial, "parameters": str(trial["parameters"])} for trial in result.model.trials]
        client.log_table(run_id, pd.DataFrame(rows), "trials.json")
    if result.verdict:
        client.log_dict(run_id, result.verdict.to_dict(), "verdict.json")


def _metrics(result: RunResult) -> list[Metric]:
    """The run's figures. The bias curve and each learner's tuning are series, which MLflow draws."""
    now = int(time.time() * 1000)
    metrics = []
    for name, value in result.metrics().items():
        metrics.append(Metric(name, float(value), now, 0))
    if result.bias:
        pooled_curve = result.bias.alpha[0]
        for position, alpha in zip(result.bias.positions, pooled_curve, strict=True):
            metrics.append(Metric("propensity", float(alpha), now, int(position)))
    if result.model:
        trials_so_far: Counter[str] = Counter()
        for trial in result.model.trials:
            learner = trial["learner"]
            metrics.append(Metric(f"tuning/{learner}", trial["fit"], now, trials_so_far[learner]))
            trials_so_far[learner] += 1
    return metrics


def _parameters(result: RunResult, settings: Mapping[str, object]) -> list[Param]:
    parameters = {"data_version": result.data_version, **_flattened(settings)}
    parameters["learner"] = result.learner
    if result.bias:
        parameters["bias_method"] = result.bias.method
    if result.model:
        parameters |= _flattened({"chosen": result.model.parameters})
    return [Param(name, str(value)[:LONGEST_PARAMETER]) for name, value in parameters.items()]


def _tags(client: MlflowClient, result: RunResult) -> list[RunTag]:
    tags = _status_tags(client, result)
    reasons = " ".join(top_of(result).reasons)
    tags.append(RunTag("reasons", reasons[:LONGEST_TAG]))
    if result.checks:
        failed = any(check.blocking for check in result.checks)
        tags.append(RunTag("validation", "failed" if failed else "passed"))
    return tags


def _dataset(result: RunResult) -> DatasetInput:
    """The run's data version, as MLflow describes a data set."""
    files = result.files[:MOST_FILES_NAMED]
    source = json.dumps({"uri": "data.dvc", "md5": result.data_version, "files": files})
    digest = result.data_version.removesuffix(".dir")
    dataset = Dataset("clicks", digest, "local", source, profile=json.dumps(result.counts))
    return DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])


def _flattened(settings: Mapping[str, object]) -> dict[str, object]:
    """Settings under names such as `train.learner`, without those that are unset.

    Other mappings stay values, as their keys are users' text and MLflow restricts names.
    """
    flat: dict[str, object] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name in ("bias", "train", "gate", "chosen"):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return {name: value for name, value in flat.items() if value not in (None, [], {})}
