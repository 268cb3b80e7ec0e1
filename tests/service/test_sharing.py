"""Workers and services that share a workspace, in one process and on real files."""

import json
import subprocess
import sys

import numpy as np
import pytest

import ulter
from ulter.errors import PassingError, SettingsError
from ulter.live.plan import PageServed, Plan
from ulter.ops.shared.in_workspace import WorkspaceStore
from ulter.ops.workspace import Workspace
from ulter.service import stream
from ulter.service.auto_in_worker import AutoInWorker
from ulter.service.control_loop import ControlLoop
from ulter.service.published import CONTROLLER, model_name, read_model
from ulter.service.stream import StreamWriter
from ulter.state.feed import PageShown

HOLD_THE_LOCK = (
    "import sys, filelock; lock = filelock.FileLock(sys.argv[1]); lock.acquire(); print(flush=True); input()"
)


@pytest.fixture
def workspace(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "FLUSH_SECONDS", 3600)  # the tests flush when they choose
    return Workspace.create(tmp_path)


def test_a_third_page_from_another_worker_repeats_nothing(workspace):
    workers = [AutoInWorker(workspace, WorkspaceStore(workspace)) for _ in range(3)]
    shown = []
    # The order moves between the pages, as it does when memory learns.
    for number, order in enumerate(["abcdef", "abefcd", "abcdef"]):
        workers[number].catch_up()
        reranker = ulter.Reranker(design="auto", salt="s", auto=workers[number])
        page = reranker.rerank([{"doc_id": doc} for doc in order], impression_id="r1", offset=2 * number, limit=2)
        shown += [result["doc_id"] for result in page.results]
        workers[number].writer.flush()
    assert shown == list("abefcd")


def serve_pages(workspace, names):
    writer = StreamWriter(WorkspaceStore(workspace))
    for name in names:
        shown = PageShown(name, 1, 1, "", np.ones(1, np.uint64), np.ones(1, int))
        writer.send(PageServed(shown, 0, 0, 0, 0, False, 1))
    writer.close()


def test_the_next_decider_counts_what_came_after_the_last_save_once(workspace, tmp_path):
    store = WorkspaceStore(workspace)
    first = ControlLoop(workspace, store, tmp_path, record=False, has_reached_registry=True)
    first.offer(None, None, by_a_person=False)
    with first.running():
        serve_pages(workspace, "ab")
    serve_pages(workspace, "cde")

    command = [sys.executable, "-c", HOLD_THE_LOCK, workspace.lock("controller").lock_file]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        second = ControlLoop(workspace, WorkspaceStore(workspace), tmp_path, record=False, has_reached_registry=True)
        second.step()
        assert not second.is_deciding
        holder.kill()
    with second.running():
        assert second.is_deciding
    assert json.loads(store.read(CONTROLLER))["counts"][0] == 5


def test_a_service_that_knows_no_champion_leaves_the_deciding_to_others(workspace, tmp_path):
    control = ControlLoop(workspace, WorkspaceStore(workspace), tmp_path, record=False, has_reached_registry=False)
    with control.running():
        assert not control.is_deciding


def test_an_outside_model_comes_from_the_services_own_folder_and_only_if_it_is_named(workspace):
    store, plan = WorkspaceStore(workspace), Plan("version 2", 2)
    deployed = {"version": 2, "depth": 10, "ranker": {"folder": "/on/another/machine/abc", "about": {}}}
    store.publish(model_name(plan), json.dumps(deployed).encode())
    with pytest.raises(PassingError, match="has not come from the registry"):
        read_model(store, plan, workspace)
    own = workspace.private("models/abc")
    with pytest.raises(SettingsError, match="would run its code"):
        read_model(store, plan, workspace)
    (workspace.root / "named-models.txt").write_text("abc\n")
    assert read_model(store, plan, workspace)["ranker"]["folder"] == str(own)
