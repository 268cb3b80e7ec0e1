"""`ulter serve`, as real processes on loopback. All clicks are simulated."""

import os
import shutil
import signal
import socket
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from threading import Event

import httpx
import numpy as np
import pandas as pd
import psutil
import pytest

import ulter
from tests.helpers import answer, cli, corpus, wait_for
from tests.ops.test_servers import running
from ulter.ops.processes.processes import free_port
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.simulation import Users, weak_ranker

OF = corpus(100)
ROWS = OF.frame().assign(grade=OF.grades, order=-OF.features @ weak_ranker(OF)).sort_values("order")
LISTS = [(query, rows[["doc_id", *OF.names]].to_dict("records")) for query, rows in ROWS.groupby("query_id")]
GRADES = ROWS.set_index(["query_id", "doc_id"])["grade"].to_dict()


def serving(folder, *options, **keywords):
    return running(folder, "serve", "--port", free_port(), "--watch", 0.2, *options, **keywords)


def client_of(server, **options):
    return httpx.Client(base_url=server["address"], trust_env=False, **options)


def request(number, name="r"):
    query, results = LISTS[number % len(LISTS)]
    return {"impression_id": f"{name}{number}", "query_id": query, "user_id": f"u{number % 997}", "results": results}


def browse(client, name, visits):
    """Returns the number of clicks."""
    rng, clicks = np.random.default_rng(0), 0
    for number in range(visits):
        page = client.post("/rerank", json=(asked := request(number, name))).raise_for_status().json()["results"]
        grades = np.array([GRADES[asked["query_id"], result["doc_id"]] for result in page])
        for slot in np.flatnonzero(rng.random(10) < Users().click_chance(np.arange(1, 11), grades / 2)):
            event = {"impression_id": asked["impression_id"], "doc_id": page[slot]["doc_id"], "type": "click"}
            clicks += client.post("/feedback", json=event).json()["recorded"]
    return clicks


def recorded(folder):
    """(impressions, clicks) on disk, or None while there are no files or they are being merged."""
    with suppress(ulter.UlterError, OSError):
        log = ulter.read_log(folder / "data/clicks")
        return log.impressions, log.clicks


def test_the_whole_loop_from_an_empty_workspace(tmp_path, prefect_url, monkeypatch):
    folder = tmp_path / "shop"
    cli(tmp_path, "init", "shop")
    (folder / "ulter.toml").write_text('[serving]\ndesign = "swap"\nshare = 0.3\n')
    with serving(folder, "--record", "--workers", 2, env={"ULTER_SALT": "the same draws each time"}) as announced:
        server = announced()
        with client_of(server) as client, client_of(server) as second, ThreadPoolExecutor() as pool:
            assert server["version"] is None and client.post("/invocations", json={}).status_code == 503
            before = browse(client, "early", 3000)
            wait_for(lambda: recorded(folder) == (3000, before))
            meanwhile = pool.submit(browse, second, "during", 1000)  # the run must not wait for a quiet moment
            assert answer(folder, "run")["status"] == "promoted"
            assert announced()["version"] == 1
            during = meanwhile.result()
            wait_for(lambda: client.get("/health").json() == {"status": "ok", "version": 1, "recording": "on"})
            after = browse(client, "late", 3000)
            assert after > 1.05 * before
            assert 'ulter_requests_total{path="/rerank",status="200"} 7000.0' in client.get("/metrics").text
    log = ulter.read_log(folder / "data/clicks")
    assert (log.impressions, log.clicks, log.accounting.set_aside) == (7000, before + during + after, {})
    assert 0.25 < log.randomised.mean() < 0.35 and set(log.versions) == {0, 1}

    monkeypatch.chdir(folder)
    reranker = ulter.Reranker.load("models:/ulter-ranker@champion")
    assert (reranker.version, reranker.rerank_depth) == (1, 10)
    Registry(Workspace.open(folder)).client.set_registered_model_alias("ulter-ranker", "prod-eu", 1)
    assert ulter.Reranker.load("models:/ulter-ranker@prod-eu").version == 1
    assert answer(folder, "run")["version"] == 2
    answer(folder, "promote", 2)
    (folder / "ulter.toml").write_text("[serving]\nchallenger = 1\ntest_share = 0.5\n")
    with serving(folder, "--record") as announced, client_of(announced()) as client:
        browse(client, "test", 300)
    assert (folder / ".ulter/serving/salt").stat().st_mode & 0o077 == 0
    result = answer(folder, "online")
    assert result["version"] == 1 and 105 < result["impressions"] < 195


def test_promotions_under_load_lose_nothing_and_a_lost_registry_changes_nothing(workspace):
    answer(workspace, "run")
    (workspace / "ulter.toml").write_text('[train]\nlearner = "naive"')
    answer(workspace, "run")
    answer(workspace, "promote", 1)
    frame = pd.DataFrame(request(0)["results"]).assign(query_id=LISTS[0][0], first_stage_position=range(1, 11))
    frame.to_csv(workspace / "rows.csv", index=False)
    expected = {number: answer(workspace, "score", "rows.csv", "--version", number)["scores"] for number in (1, 2)}
    done = Event()

    def load(server):
        seen = set()
        with client_of(server) as client:
            while not done.is_set():
                page = client.post("/rerank", json=request(0)).raise_for_status().json()
                scores = [result["score"] for result in page["results"]]
                assert scores == pytest.approx(sorted(expected[page["version"]], reverse=True))
                seen.add(page["version"])
        return seen

    with serving(workspace) as announced, ThreadPoolExecutor() as pool:
        loading = pool.submit(load, server := announced())
        try:
            for move in [["promote", 2], ["promote", 1]] * 5 + [["rollback"]]:
                champion = answer(workspace, *move)["champion"]
                assert announced()["version"] == champion
        finally:
            done.set()
        assert loading.result() == {1, 2}
        with client_of(server) as client:
            bodies = [
                {"json": {"dataframe_records": frame.to_dict("records")}},
                {"json": {"dataframe_split": frame.to_dict("split")}},
                {"json": {"inputs": frame.to_dict("list")}},
                {"content": frame.to_csv(index=False), "headers": {"Content-Type": "text/csv; charset=utf-8"}},
            ]
            for body in bodies:
                assert client.post("/invocations", **body).json()["predictions"] == pytest.approx(expected[champion])
            refused = client.post("/invocations", json={"dataframe_records": [{"f1": 1}]})
            assert refused.status_code == 400 and "f2" in refused.json()["message"]
    away = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    with serving(workspace, env=away) as announced:
        assert announced()["version"] == champion
    assert not list(workspace.glob("data/clicks/served"))


def has_ipv6():
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        return False
    return True


@pytest.mark.skipif(not has_ipv6(), reason="this machine has no IPv6 loopback")
def test_it_serves_on_the_ipv6_loopback(tmp_path):
    cli(tmp_path, "init", "shop")
    with serving(tmp_path / "shop", "--host", "::1") as announced, client_of(announced()) as client:
        assert client.base_url.host == "::1"
        assert client.post("/rerank", json=request(0)).status_code == 200


@pytest.mark.parametrize("link", ["data/clicks", "data/clicks/served", ".ulter/serving"])
def test_it_refuses_to_write_through_a_link(tmp_path, link):
    cli(tmp_path, "init", "shop")
    outside, path = tmp_path / "outside", tmp_path / "shop" / link
    outside.mkdir()
    shutil.rmtree(path, ignore_errors=True)
    path.parent.mkdir(exist_ok=True)
    path.symlink_to(outside)
    assert f"{link} is a link" in cli(tmp_path / "shop", "serve", "--record", "--port", free_port()).stderr
    assert not list(outside.iterdir())


def test_bad_requests_a_token_and_kill_9(tmp_path):
    cli(tmp_path, "init", "shop")
    folder, good = tmp_path / "shop", request(0)
    assert "ULTER_TOKEN" in cli(folder, "serve", "--host", "0.0.0.0").stderr
    with serving(folder, "--record", env={"ULTER_TOKEN": "a-secret"}, stop=signal.SIGKILL) as announced:
        server = announced()
        with client_of(server) as stranger, client_of(server, headers={"Authorization": "Bearer a-secret"}) as client:
            assert [stranger.post(path, json=good).status_code for path in ("/rerank", "/feedback")] == [401, 401]
            assert stranger.get("/ready").status_code == 200 and "http" not in stranger.get("/docs").text.replace(
                "HTTP", ""
            )
            assert "/rerank" in stranger.get("/openapi.json").json()["paths"]
            click = {"impression_id": "r0", "doc_id": good["results"][0]["doc_id"], "type": "click"}
            for path, body, field in [
                ("/rerank", good | {"impression_id": None}, "impression_id"),
                ("/rerank", good | {"querry_id": "a"}, "querry_id"),
                ("/rerank", good | {"query_id": ["a"]}, "query_id"),
                ("/rerank", good | {"results": "a"}, "results"),
                ("/rerank", good | {"results": [{"doc_id": "a"}, {}]}, "results[1].doc_id"),
                ("/rerank", [], "The body"),
                ("/feedback", click | {"type": "view"}, "type"),
                ("/feedback", click | {"doc_id": ""}, "doc_id"),
                ("/feedback", click | {"type": "conversion", "value": -1}, "value"),
            ]:
                refused = client.post(path, json=body)
                assert refused.status_code == 400 and field in refused.json()["error"]
            assert client.post("/rerank", content=b'{"a": NaN}').status_code == 400
            assert client.post("/feedback", content=iter([b" " * 2**15] * 3)).status_code == 413
            clicks = browse(client, "r", 50)
        wait_for(lambda: recorded(folder) == (50, clicks))  # with no stop to prompt the writing
        port = int(server["address"].rsplit(":", 1)[1])
        ours = [child for child in psutil.Process().children(recursive=True) if str(port) in child.cmdline()]
        for process in ours:
            os.kill(process.pid, signal.SIGKILL)
    log = ulter.read_log(folder / "data/clicks")
    assert len(ours) == 3 and (log.impressions, log.clicks) == (50, clicks)


def test_the_history_has_every_version_that_served(workspace):
    answer(workspace, "run")
    client = Registry(Workspace.open(workspace)).client
    client.copy_model_version("models:/ulter-ranker/1", "ulter-ranker")
    with serving(workspace) as announced:
        assert announced()["version"] == 1
        for version in (2, 1):
            client.set_registered_model_alias("ulter-ranker", "champion", version)
            assert announced()["version"] == version
    assert [move["after"] for move in answer(workspace, "status")["history"]] == [1, 2, 1]
