"""MLflow, DVC and Prefect as teams really set them up, and as they really fail."""

import http.client
import json
import shutil
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing, contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from importlib.util import find_spec

import pytest

from tests.helpers import add_days, answer, cli, contents, make_workspace, spawn, wait_for
from tests.ops.test_faults import EMBEDDED
from tests.ops.test_servers import mlflow_server, running
from ulter.environment import redact
from ulter.errors import PassingError, SettingsError
from ulter.ops.data import versioning
from ulter.ops.processes.processes import free_port
from ulter.ops.registry import store
from ulter.ops.registry.history import Move, succession
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace

TOKEN = "a-token-for-this-test"


@contextmanager
def gateway(upstream, faults):
    """What stands before a shared server: it asks for a token, and answers with each (path, status) once."""

    class Handler(BaseHTTPRequestHandler):
        def relay(self):
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            fault = next((fault for fault in faults if fault[0] in self.path), None)
            if self.headers["Authorization"] != f"Bearer {TOKEN}":
                return self.send_error(401)
            if fault:
                faults.remove(fault)
                return self.send_error(fault[1])
            with closing(http.client.HTTPConnection("127.0.0.1", upstream)) as connection:
                connection.request(self.command, self.path, body, dict(self.headers))
                response = connection.getresponse()
                content = response.read()
            self.send_response(response.status)
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            return self.wfile.write(content)

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = relay

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def test_a_shared_mlflow_with_a_token_and_proxied_artifacts(workspace, tmp_path, monkeypatch):
    port, faults, rows = free_port(), [], workspace / "data/features/features.csv"
    monkeypatch.setenv("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "0")  # so that each fault reaches ulter
    with mlflow_server(tmp_path, port), gateway(port, faults) as url:
        monkeypatch.setenv("MLFLOW_TRACKING_URI", url)
        refused = cli(workspace, "run")
        assert refused.exit_code == 2 and "MLFLOW_TRACKING_TOKEN" in refused.stderr, refused.stderr

        monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", TOKEN)
        faults += [("/runs/create", 429), ("/model/MLmodel", 503)]
        assert answer(workspace, "run")["status"] == "promoted" and not faults
        assert list(tmp_path.glob("mlartifacts/*/*/artifacts/model/artifacts/ranker.json"))
        assert [path.name for path in contents(workspace / "mlruns")] == ["data-versions.txt"]

        elsewhere = make_workspace(tmp_path / "elsewhere")
        assert answer(elsewhere, "score", rows) == answer(workspace, "score", rows)
        for fault in [("/artifacts/ranker.json", 503), ("/artifacts/ranker.json", 429), ("artifacts?path", 502)]:
            faults.append(fault)
            assert answer(workspace, "run")["status"] == "unchanged" and not faults
        faults.append(("/artifacts/ranker.json", 403))
        assert cli(workspace, "score", rows).exit_code == 2
    assert not [name for name, data in contents(tmp_path).items() if TOKEN.encode() in data]


def test_a_prefect_that_wants_credentials(tmp_path, monkeypatch):
    folder = make_workspace(tmp_path / "shop")
    code = """
import os, sys
from ulter.flows.server import prefect_server
from ulter.ops.workspace import Workspace
with prefect_server(Workspace.open(sys.argv[1])) as ready:
    print(ready(), flush=True)
    sys.stdin.read()
"""
    monkeypatch.delenv("PREFECT_API_URL", raising=False)
    monkeypatch.setenv("PREFECT_SERVER_API_AUTH_STRING", "admin:right-one")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", code, folder], **pipes) as server:
        env = {"PREFECT_API_URL": server.stdout.readline().strip(), "PREFECT_API_AUTH_STRING": "admin:wrong-one"}
        process = spawn(folder, "run", env=env)
        errors = process.communicate()[1]
    assert process.returncode == 2 and "PREFECT_API_AUTH_STRING" in errors and "Traceback" not in errors, errors


def test_a_schedule_on_a_database_keeps_nothing_in_the_disposable_folder(workspace, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "sqlite:///team.db")
    with running(workspace, "schedule", "--cron", "* * * * * */10", env=EMBEDDED) as announced:
        announced()
        wait_for(lambda: list(workspace.glob("mlruns/artifacts/*/*/artifacts/report.html")), 300)
    shutil.rmtree(workspace / ".ulter")
    assert len(answer(workspace, "score", workspace / "data/features/features.csv")["scores"]) == 3000


def test_models_that_a_schedule_left_in_the_disposable_folder_are_moved_out(tmp_path, monkeypatch):
    from mlflow import MlflowClient

    workspace, uri = Workspace.create(tmp_path / "shop"), f"sqlite:///{tmp_path}/team.db"
    monkeypatch.chdir(workspace.private("logs"))
    client = MlflowClient(uri)
    experiment = client.create_experiment("ulter")
    run = client.create_run(experiment).info
    client.log_text(run.run_id, "weights", "model/ranker.json")
    assert ".ulter/logs" in run.artifact_uri

    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", uri)
    client = store.connect(workspace)
    shutil.rmtree(workspace.private())
    assert store.download(client, run.run_id, "model/ranker.json", str(tmp_path)).read_text() == "weights"
    assert ".ulter" not in client.create_run(experiment).info.artifact_uri


def test_a_database_from_an_earlier_mlflow_is_migrated_and_one_from_a_later_is_left_alone(tmp_path):
    from alembic import command
    from mlflow.store.db.utils import _get_alembic_config

    first = Workspace.create(tmp_path / "first")
    experiment = store.connect(first).create_experiment("kept")
    command.downgrade(_get_alembic_config(store.tracking_uri(first)), "-1")
    older, later = (Workspace.open(shutil.copytree(first.root, tmp_path / name)) for name in ("older", "later"))
    assert store.connect(older).get_experiment(experiment).name == "kept"

    with closing(sqlite3.connect(store.database(later))) as connection, connection:
        connection.execute("UPDATE alembic_version SET version_num = 'ffffffffffff'")
    before = store.database(later).read_bytes()
    with pytest.raises(SettingsError, match="later MLflow"):
        store.connect(later)
    assert store.database(later).read_bytes() == before


def test_a_path_that_looks_like_part_of_an_address(tmp_path):
    folder = make_workspace(tmp_path / "what? 50%25 #1 & more")
    output, errors = spawn(folder, "run", "--json", env=EMBEDDED).communicate()
    assert json.loads(output).get("status") == "promoted", errors
    assert list(tmp_path.iterdir()) == [folder]
    moved = folder.rename(tmp_path / "%41?a=b")
    assert answer(moved, "reproduce", 1)["reproduced"] and list(tmp_path.iterdir()) == [moved]


def record(workspace, text):
    (workspace.root / "data/clicks/log.csv").write_text(text)
    return versioning.record(workspace).version


def in_folder(folder, *command):
    subprocess.run(command, cwd=folder, check=True, capture_output=True)


@pytest.mark.parametrize("start", ["in git", "before git", "with no_scm in its config"])
def test_dvc_gc_keeps_every_committed_version(tmp_path, monkeypatch, start):
    monkeypatch.setenv("DVC_SITE_CACHE_DIR", str(tmp_path / "site"))
    workspace, dvc = Workspace.create(tmp_path / "repository/shop"), (sys.executable, "-m", "dvc")
    top, git = workspace.root.parent, ("git", "-c", "user.name=test", "-c", "user.email=test@example.com")
    if start == "before git":
        record(workspace, "first")
        in_folder(workspace.root, *dvc, "status")
    elif start != "in git":
        (workspace.root / ".dvc").mkdir()
        (workspace.root / ".dvc/config").write_text("[core]\n    no_scm = true\n    check_update = false\n")
    in_folder(top, *git, "init")
    versions = {}
    for text in ("first", "second"):
        versions[text] = record(workspace, text)
        in_folder(top, *git, "add", ".")
        in_folder(top, *git, "commit", "-m", text)
    in_folder(workspace.root, *dvc, "gc", "--all-commits", "--force")
    for text, version in versions.items():
        assert versioning.recall(workspace, version).paths["data/clicks/log.csv"].read_text() == text


def test_dvcs_lock_may_pass_and_a_remote_that_cannot_work_is_named(tmp_path):
    from dvc.repo import Repo

    workspace = Workspace.create(tmp_path)
    version = record(workspace, "first")
    with Repo(str(tmp_path)) as other, other.lock, pytest.raises(PassingError, match="Another DVC command"):
        record(workspace, "second")

    (tmp_path / ".dvc/config").write_text("[core]\nremote = shelf\n")
    with pytest.raises(SettingsError, match="shelf"):
        versioning.push(workspace, [version])
    if not find_spec("dvc_s3"):
        remote = "['remote \"shelf\"']\nurl = s3://shelf\nendpointurl = http://127.0.0.1:9\n"
        (tmp_path / ".dvc/config").write_text("[core]\nremote = shelf\n" + remote)
        with pytest.raises(SettingsError, match=r"dvc\[s3\]"):
            versioning.push(workspace, [version])


@pytest.mark.parametrize(
    "text",
    [
        "postgresql://me:hun/ter2@db:5432/mlflow",
        "postgresql://me:h@un/t?er#2@db/mlflow",
        "mysql+pymysql://:hun/ter2@db/mlflow",
        "mssql+pyodbc:///?odbc_connect=UID%3Dme%3BPWD%3Dhunter2%3B",
        "Server=db;UID=me;PWD=hunter2;",
        "Server=db;Pwd={hun;}} ter2};",
        "host=db password='hun ter2' user=me",
        "postgresql://db/mlflow?user=me&password=hun'ter2",
        "AccountName=me;AccountKey=hun/ter2==;",
    ],
)
def test_a_password_is_removed_however_it_is_written(text):
    cleaned = redact(f"cannot reach {text} today")
    assert "un" not in cleaned.replace("Account", "") and "er2" not in cleaned and "er#2" not in cleaned
    assert cleaned.startswith("cannot reach ") and cleaned.endswith(" today")


def test_the_password_of_our_own_address_is_removed_anywhere_and_other_text_stays(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", "postgresql://me:123/4 5%2B@db/mlflow")
    assert redact("postgresql://me:123/4 5%2B@db/mlflow: 123/4 5+") == "postgresql://***@db/mlflow: ***"
    harmless = "models:/ranker@champion at http://localhost:5000/models/ranker@champion"
    assert redact(harmless) == harmless


def test_rollback_undoes_a_move_made_in_mlflow(workspace):
    answer(workspace, "run")
    add_days(workspace, 2)
    answer(workspace, "run")
    answer(workspace, "promote", 2)
    Registry(Workspace.open(workspace)).client.set_registered_model_alias("ulter-ranker", "champion", "1")
    assert [answer(workspace, "rollback")["champion"] for _ in range(2)] == [2, 1]
    steps = [("gate", None, 1), ("gate", 1, 2), ("gate", 2, 3), ("outside", 3, 2), ("rollback", 2, 3)]
    moves = [Move(*step, "", "", "") for step in steps]
    assert (succession(moves[:4])[-2], succession(moves)) == (3, [1, 2, 3])
