"""Real Prefect, MLflow and Dask servers, on loopback."""

import json
import re
import shutil
import signal
import subprocess
import sys
import urllib.request
from contextlib import ExitStack, contextmanager
from pathlib import Path

import numpy as np
import pytest

import ulter
from tests.helpers import ROOT, add_days, answer, cli, contents, corpus, make_workspace, simulated, spawn, wait_for
from tests.ops.test_faults import EMBEDDED, marked, survivors
from ulter.ops.data import versioning
from ulter.ops.processes.cluster import on_cluster
from ulter.ops.processes.processes import free_port, tethered
from ulter.ranking.svm import shards


def fetch(url, body=None):
    request = urllib.request.Request(
        url, None if body is None else json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


@contextmanager
def running(folder, *arguments, env=None, stop=signal.SIGTERM):
    """A command that serves until it is stopped, and must then leave nothing behind."""
    env = marked(env)
    process = spawn(folder, *arguments, "--json", env=env)
    try:
        yield lambda: json.loads(process.stdout.readline() or pytest.fail(process.stderr.read()))
    finally:
        process.send_signal(stop)
        process.communicate(timeout=60)
    wait_for(lambda: not survivors(env), 30)
    assert process.returncode == (-9 if stop == signal.SIGKILL else 0)


@contextmanager
def mlflow_server(folder, port):
    arguments = [
        "-m",
        "mlflow",
        "server",
        "--port",
        str(port),
        "--workers",
        "1",
        "--backend-store-uri",
        f"sqlite:///{folder}/shared.db",
    ]
    with tethered(
        arguments, env={"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}, log=folder / "mlflow.log", cwd=folder
    ) as server:
        server.wait_until_it_answers(port, "/health")
        yield


def test_a_cron_tick_retrains_and_promotes_on_shared_services(tmp_path, prefect_url, monkeypatch):
    folder, port = make_workspace(tmp_path / "nightly"), free_port()
    (folder / ".dvc").mkdir()
    (folder / ".dvc/config").write_text(
        f"[core]\nno_scm = true\nremote = shelf\n['remote \"shelf\"']\nurl = {tmp_path / 'shelf'}\n"
    )
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://robot:hunter2secret@127.0.0.1:{port}")
    with ExitStack() as tracking:
        tracking.enter_context(mlflow_server(tmp_path, port))
        with running(folder, "schedule", "--cron", "* * * * * */20", env=EMBEDDED, stop=signal.SIGKILL) as announced:
            api = announced()["prefect_api_url"]

            def states():
                return {run["state_name"] for run in fetch(f"{api}/flow_runs/filter", {})}

            wait_for(lambda: states() & {"Completed", "Failed", "Crashed"}, 300)
            assert states() <= {"Completed", "Skipped", "Scheduled", "Late", "Pending", "Submitting", "Running"}
            assert any("Version 1 is promoted" in artifact["data"] for artifact in fetch(f"{api}/artifacts/filter", {}))
            (folder / "data/clicks/bad.csv").write_text("no,such,columns\n1,2,3\n")
            wait_for(lambda: "Failed" in states(), 300)
            assert (
                max(task["run_count"] for task in fetch(f"{api}/task_runs/filter", {})) == 1
            )  # bad data is not retried
        (folder / "data/clicks/bad.csv").unlink()
        assert answer(folder, "status")["champion"] == 1 and not (folder / "mlruns/mlflow.db").exists()

        second = tmp_path / "second machine"
        assert cli(tmp_path, "init", second).exit_code == 0
        (second / ".dvc").mkdir()
        (second / ".dvc/config").write_text((folder / ".dvc/config").read_text())
        assert answer(second, "reproduce", 1)["reproduced"]

        push = versioning.push
        add_days(folder, 2)
        with monkeypatch.context() as patch:
            patch.setattr(versioning, "push", lambda *given, **named: tracking.close() or push(*given, **named))
            lost = cli(folder, "run")
    assert lost.exit_code == 1 and "does not answer" in lost.stderr and "hunter2" not in lost.output
    tasks = fetch(f"{prefect_url}/task_runs/filter", {"sort": "EXPECTED_START_TIME_DESC", "limit": 1})
    assert tasks[0]["run_count"] == 2 and "hunter2" not in json.dumps(
        [tasks, fetch(f"{prefect_url}/logs/filter", {"sort": "TIMESTAMP_DESC"})]
    )
    with mlflow_server(tmp_path, port):
        assert answer(folder, "run")["version"] == 2
    assert not [name for name, data in contents(tmp_path).items() if b"hunter2" in data]


def test_serve_follows_the_champion_and_the_ui_shows_the_store(workspace):
    rows = corpus().frame()[:5].assign(f1=[1, 2, 3, None, 5], f2=7)
    rows.to_csv(workspace / "rows.csv", index=False)
    answer(workspace, "run")
    (workspace / "ulter.toml").write_text('[train]\nlearner = "naive"')
    answer(workspace, "run")
    with running(workspace, "serve", "--port", free_port(), "--watch", 0.5) as announced:
        for version in (1, 2):
            answer(workspace, "promote", version)
            server = announced()
            scores = fetch(server["url"], {"dataframe_records": json.loads(rows.to_json(orient="records"))})[
                "predictions"
            ]
            assert server["version"] == version and server["url"].startswith("http://127.0.0.1:")
            np.testing.assert_allclose(scores, answer(workspace, "score", workspace / "rows.csv")["scores"])
    with running(workspace, "ui", "--port", free_port()) as announced:
        model = fetch(announced()["url"] + "/api/2.0/mlflow/registered-models/alias?name=ulter-ranker&alias=champion")
        assert model["model_version"]["version"] == "2"


@pytest.fixture(scope="module")
def cluster(prefect_url):
    from distributed import Client, LocalCluster

    with (
        LocalCluster(
            n_workers=2, threads_per_worker=1, processes=True, host="127.0.0.1", dashboard_address="127.0.0.1:0"
        ) as local,
        Client(local, set_as_default=False) as client,
    ):
        yield client


@pytest.mark.xdist_group("dask")
def test_the_flow_on_dask_gives_the_same_curve_and_decision(workspace, tmp_path, cluster, monkeypatch):
    monkeypatch.setattr(shards, "SHARD_CELLS", 4000)
    twin = make_workspace(tmp_path / "twin")
    (twin / "ulter.toml").write_text((twin / "ulter.toml").read_text() + f'dask = "{cluster.scheduler.address}"')
    here, there = answer(workspace, "run"), answer(twin, "run")
    assert (there["status"], there["lift"], there["low"]) == (
        here["status"],
        pytest.approx(here["lift"]),
        pytest.approx(here["low"]),
    )
    done = cluster.run_on_scheduler(lambda dask_scheduler: set(dask_scheduler.task_prefixes))
    assert {"evaluate", "curvature"} <= done and any("read" in name for name in done)


@pytest.mark.xdist_group("dask")
def test_dask_seals_a_long_log_and_one_machine_reproduces_it_from_a_cold_cache(workspace, cluster):
    add_days(workspace, 2)
    settings = workspace / "ulter.toml"
    usual = "sample_rows = 30_000\n" + settings.read_text() + "cache_gb = 0\n"
    settings.write_text(usual + f'dask = "{cluster.scheduler.address}"')
    cluster.get_task_stream()  # which begins to record
    run = answer(workspace, "run")
    assert run["counts"]["rows"] == 100_000
    assert run["counts"]["sampled_rows"] <= 30_000
    assert "weighted sample of" in Path(run["report"]).read_text()
    seals = list((workspace / ".ulter/cache").glob("*/summary.json"))
    assert len(seals) == 2
    assert len([task for task in cluster.get_task_stream() if "read" in str(task["key"])]) >= 2 + len(seals)

    settings.write_text(usual.replace("30_000", "0"))
    shutil.rmtree(workspace / ".ulter/cache")
    assert answer(workspace, "reproduce", 1)["largest_difference"] < 1e-6


@pytest.mark.xdist_group("dask")
def test_the_solver_survives_a_killed_worker(tmp_path, cluster, monkeypatch):
    import os

    monkeypatch.setattr(shards, "SHARD_CELLS", 4000)
    victims = list(cluster.run(os.getpid).values())[:1]

    @contextmanager
    def with_a_death(parts):
        with on_cluster(cluster, tmp_path)(parts) as ask:

            def asking(*question):
                answers = ask(*question)
                if victims:
                    os.kill(victims.pop(), signal.SIGKILL)
                return answers

            yield asking

    log, bias = simulated(), ulter.Bias.assume(eta=1)
    here, there = (
        ulter.train(log, bias, "svm", C=1, clip=0, placement=placement)
        for placement in (shards.on_threads, with_a_death)
    )
    assert not victims
    np.testing.assert_allclose(there.predict(corpus().frame()), here.predict(corpus().frame()))


@pytest.mark.exhaustive
def test_a_local_cluster_gives_the_same_result_and_dies_with_the_run(workspace, tmp_path):
    twin, env = make_workspace(tmp_path / "twin"), marked()
    (twin / "ulter.toml").write_text((twin / "ulter.toml").read_text() + 'dask = "local"')
    killed = spawn(twin, "run", env=env)
    assert any(line.startswith("validate") for line in killed.stderr)
    killed.kill()
    wait_for(lambda: not survivors(env), 60)
    shutil.rmtree(twin / ".ulter/cache")
    output, errors = spawn(twin, "run", "--json", env=env).communicate()
    assert json.loads(output)["lift"] == pytest.approx(answer(workspace, "run")["lift"]) and "Traceback" not in errors
    wait_for(lambda: not survivors(env), 30)


@pytest.mark.exhaustive
def test_the_documented_work_pool_deployment_runs(workspace, tmp_path):
    recipe = re.search(r"```yaml\n(.*?)```", (ROOT / "docs/operations.md").read_text(), re.DOTALL)[1]
    (tmp_path / "prefect.yaml").write_text(recipe.replace("/srv/shop", json.dumps(str(workspace))))
    for command in (
        "work-pool create my-pool --type process",
        "deploy --all",
        "deployment run ulter/nightly",
        "worker start --pool my-pool --run-once",
    ):
        subprocess.run([sys.executable, "-m", "prefect", "--no-prompt", *command.split()], cwd=tmp_path, check=True)
    assert answer(workspace, "status")["champion"] == 1
