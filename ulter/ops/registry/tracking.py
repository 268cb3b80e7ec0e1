"""MLflow tracking: one run for each pass of the pipeline, whether it ends well or not."""

import getpass
import hashlib
import json
import socket
import time
from collections.abc import Iterator, Mapping
from dataclasses import asdict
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
    name = workspace.settings.registry.experiment
    if (experiment := client.get_experiment_by_name(name)) is None:
        # Without a server we must say where artifacts go, or MLflow puts them in the working directory.
        location = (
            None
            if store.names_a_server()
            else f"{store.artifact_root(workspace)}/{hashlib.sha256(name.encode()).hexdigest()[:8]}"
        )
        kind = {"mlflow.experimentKind": "custom_model_development"}
        experiment = client.get_experiment(client.create_experiment(name, location, kind))
    elif experiment.lifecycle_stage != "active":
        client.restore_experiment(experiment.experiment_id)
    owner = _workspace_tag(workspace)
    # One run at a time holds this workspace, so any other that is still open was killed.
    for run in client.search_runs(
        [experiment.experiment_id], f"tags.workspace = '{owner}' and attributes.status = 'RUNNING'"
    ):
        client.set_terminated(run.info.run_id, "KILLED")
    tags = {
        "workspace": owner,
        "data_version": data_version,
        "mlflow.user": getpass.getuser(),
        "mlflow.source.name": "ulter run",
    }
    return str(
        client.create_run(
            experiment.experiment_id, tags=tags, run_name=f"running on data {data_version[:8]}"
        ).info.run_id
    )


def _workspace_tag(workspace: Workspace) -> str:
    return hashlib.sha256(f"{socket.gethostname()}:{workspace.root}".encode()).hexdigest()[:12]


def _runs(client: MlflowClient, workspace: Workspace, condition: str) -> Iterator[Run]:
    """Those of the workspace's experiment that meet the condition, the deleted ones too."""
    experiment = client.get_experiment_by_name(workspace.settings.registry.experiment)
    if experiment is None:
        return
    token = None
    while True:
        page = client.search_runs(
            [experiment.experiment_id], condition, ViewType.ALL, page_token=token
        )
        yield from page
        token = page.token
        if not token:
            return


def data_versions_of_runs(client: MlflowClient, workspace: Workspace) -> set[str]:
    """The data of this workspace's runs, the failed ones too. A shared server also has other workspaces' runs."""
    mine = f"tags.workspace = '{_workspace_tag(workspace)}'" if store.shared_uri() else ""
    return {
        run.data.tags["data_version"]
        for run in _runs(client, workspace, mine)
        if "data_version" in run.data.tags
    }


def keep_notes(client: MlflowClient, run_id: str, notes: Mapping[str, str]) -> None:
    """They go on the run, where MLflow hides them. Its table of versions shows every tag, whatever the prefix."""
    client.set_tag(run_id, NOTES_TAG, json.dumps(notes))


def notes_by_run(client: MlflowClient, workspace: Workspace) -> dict[str, dict[str, str]]:
    """What `keep_notes` was given, by run id."""
    runs = _runs(client, workspace, f"tags.`{NOTES_TAG}` LIKE '%'")
    return {run.info.run_id: json.loads(run.data.tags[NOTES_TAG]) for run in runs}


def report_link(client: MlflowClient, run_id: str) -> str:
    """In Markdown, and relative to MLflow's own pages, so that it holds at any address."""
    experiment_id = client.get_run(run_id).info.experiment_id
    return f"[Open the report](#/experiments/{experiment_id}/runs/{run_id}/artifacts/report.html)"


def _description(client: MlflowClient, result: RunResult) -> str:
    """The report's top. The link follows the headline, since MLflow folds all but the first lines away."""
    paragraphs = as_markdown(result, details=False).split("\n\n")
    paragraphs.insert(1, report_link(client, result.run_id))
    return "\n\n".join(paragraphs)[:LONGEST_TAG]


def note_unchanged(client: MlflowClient, workspace: Workspace, result: RunResult) -> None:
    """So that a night with nothing new can be told from one when nothing ran."""
    run_id = start_run(client, workspace, result.data_version)
    tags = {
        "status": result.status,
        "mlflow.runName": result.title,
        "mlflow.note.content": _description(client, result),
    }
    client.log_batch(run_id, tags=[RunTag(*tag) for tag in tags.items()])
    client.set_terminated(run_id)


def finish_run(
    client: MlflowClient, result: RunResult, settings: Mapping[str, object], report: Path
) -> None:
    run_id, now = result.run_id, int(time.time() * 1000)
    parameters = {"data_version": result.data_version, **_flattened(settings)}
    reasons = " ".join(top_of(result).reasons)
    tags = {
        "status": result.status,
        "mlflow.runName": result.title,
        "reasons": reasons[:LONGEST_TAG],
    }
    tags["mlflow.note.content"] = _description(client, result)
    metrics = [Metric(name, float(value), now, 0) for name, value in result.metrics().items()]
    if result.checks:
        tags["validation"] = (
            "failed" if any(check.blocking for check in result.checks) else "passed"
        )
        client.log_dict(
            run_id, {"checks": [asdict(check) for check in result.checks]}, "validation.json"
        )
    if result.bias:
        parameters["bias_method"] = result.bias.method
        pooled = zip(result.bias.positions, result.bias.alpha[0], strict=True)
        metrics += [
            Metric("propensity", float(alpha), now, int(position)) for position, alpha in pooled
        ]
        client.log_dict(run_id, {"curve": result.bias.to_frame().to_dict("records")}, "curve.json")
    parameters["learner"] = result.learner
    if result.model:
        parameters |= _flattened({"chosen": result.model.parameters})
        for learner in dict.fromkeys(trial["learner"] for trial in result.model.trials):
            trials = [trial for trial in result.model.trials if trial["learner"] == learner]
            metrics += [
                Metric(f"tuning/{learner}", trial["fit"], now, step)
                for step, trial in enumerate(trials)
            ]
        rows = [{**trial, "parameters": str(trial["parameters"])} for trial in result.model.trials]
        client.log_table(run_id, pd.DataFrame(rows), "trials.json")
    if result.verdict:
        client.log_dict(run_id, result.verdict.to_dict(), "verdict.json")
    for start in range(0, max(len(metrics), 1), METRICS_A_BATCH):
        client.log_batch(run_id, metrics[start : start + METRICS_A_BATCH])
    client.log_batch(
        run_id,
        params=[Param(name, str(value)[:LONGEST_PARAMETER]) for name, value in parameters.items()],
        tags=[RunTag(*tag) for tag in tags.items()],
    )
    source = json.dumps(
        {"uri": "data.dvc", "md5": result.data_version, "files": result.files[:MOST_FILES_NAMED]}
    )
    dataset = Dataset(
        "clicks",
        result.data_version.removesuffix(".dir"),
        "local",
        source,
        profile=json.dumps(result.counts),
    )
    client.log_inputs(
        run_id, [DatasetInput(dataset, [InputTag("mlflow.data.context", "training")])]
    )
    client.log_text(run_id, report.read_text(encoding="utf-8"), "report.html")
    client.set_terminated(run_id, "FAILED" if result.status == "failed" else "FINISHED")


def _flattened(settings: Mapping[str, object]) -> dict[str, object]:
    """One level of sections. Mappings stay values, as their keys are users' text and MLflow restricts names."""
    flat: dict[str, object] = {}
    for name, value in settings.items():
        if isinstance(value, dict) and name in ("bias", "train", "gate", "chosen"):
            flat |= {f"{name}.{key}": inner for key, inner in value.items()}
        else:
            flat[name] = value
    return {name: value for name, value in flat.items() if value not in (None, [], {})}
