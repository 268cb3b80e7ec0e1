"""The service's figures in `ulter status` and the nightly run, and a rollback to the first stage."""

import json
from pathlib import Path

from tests.helpers import add_days, answer, cli
from tests.live.statuses import status
from tests.ops.test_service import client_of, request, serving
from ulter.ops.live_status import STATUS, read_status, write_status
from ulter.ops.registry.registry import Registry
from ulter.ops.shared.in_workspace import FOLDER, WorkspaceStore
from ulter.ops.workspace import Workspace


def test_status_and_the_run_give_what_the_service_last_wrote(workspace):
    assert answer(workspace, "status")["live"] is None
    answer(workspace, "run")
    write_status(
        WorkspaceStore(Workspace.open(workspace)), status("proven") | {"alerts": ["A feature \x1b[2Jhas shifted."]}
    )
    assert answer(workspace, "status")["lift"] == status("proven")["lift"]
    printed = cli(workspace, "status").stdout
    assert printed.startswith("A feature")
    assert "\x1b" not in printed
    assert "more clicks than the control group" in printed

    add_days(workspace, 2)
    run = answer(workspace, "run")
    assert "forecast was: About" in Path(run["report"]).read_text()
    tracked = Registry(Workspace.open(workspace)).client.get_run(run["run_id"]).data
    assert tracked.tags["mlflow.note.content"].startswith("**A feature")
    assert tracked.metrics["percent_live/clicks"] > 0

    stopped = status("proven") | {"written": "2026-01-01T00:00:00+00:00"}
    (workspace / FOLDER / STATUS).write_text(json.dumps(stopped))
    assert cli(workspace, "status").stdout.startswith("`ulter serve` seems to have stopped")
    (workspace / FOLDER / STATUS).write_text('{"serving": "cham')
    assert read_status(WorkspaceStore(Workspace.open(workspace))) is None


def test_rollback_from_the_first_champion_returns_to_the_first_stage(workspace):
    answer(workspace, "run")
    with serving(workspace) as announced, client_of(announced()) as client:
        assert answer(workspace, "rollback", "--why", "Sales fell.") == {"champion": None, "previous": 1}
        assert announced()["version"] is None
        page = client.post("/rerank", json=request(0)).json()["results"]
        assert [result["doc_id"] for result in page] == [result["doc_id"] for result in request(0)["results"]]
        assert Registry(Workspace.open(workspace)).champion() is None
        last = answer(workspace, "status")["history"][-1]
        assert (last["action"], last["before"], last["after"], last["why"]) == ("rollback", 1, None, "Sales fell.")
        assert cli(workspace, "rollback").exit_code == 2

        add_days(workspace, 2)
        again = answer(workspace, "run")
        assert (again["outcome"], again["champion"]) == ("better", None)
        assert "rolled back" in again["reasons"][0]

        assert answer(workspace, "promote", 1)["changed"]
        assert announced()["version"] == 1
