"""`ulter serve` with design = "auto", as real processes on loopback. All clicks are simulated."""

import json
import shutil
import signal
import time
from contextlib import ExitStack

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import answer, cli, wait_for
from tests.ops.test_servers import running
from tests.ops.test_service import client_of, serving
from ulter.ops.processes.processes import answers, free_port
from ulter.ops.registry.history import rejected
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.sources.record_format import PAGES, RECORD_FOLDER, SCORE

QUERIES, RESULTS = 40, 8
START = 1_767_225_600  # 2026-01-01
LOOKED_AT = 1 / np.arange(1, RESULTS + 1)
NEW_CONNECTION = {"Connection": "close"}  # so that any worker may answer


class Shop:
    """People mostly want a low price. The first stage orders by a noisy guess at what they want."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        match = self.rng.standard_normal((QUERIES, RESULTS))
        price = self.rng.uniform(10, 50, match.shape)
        worth = 0.3 * match - 0.25 * (price - 30)
        first_stage = np.argsort(-worth - 3 * self.rng.standard_normal(match.shape))
        self.match, self.price, worth = (np.take_along_axis(own, first_stage, axis=1) for own in (match, price, worth))
        self.appeal = 1 / (1 + np.exp(2 - worth))
        self.pages = 0

    def request(self, query, user, price_unit=1):
        self.pages += 1
        features = zip(self.match[query].tolist(), self.price[query].tolist(), strict=True)
        results = [
            {"doc_id": f"{query}-{doc}", "match": match, "price": price * price_unit}
            for doc, (match, price) in enumerate(features)
        ]
        ids = {"impression_id": f"p{self.pages}", "query_id": f"private-query-{query}", "user_id": f"private-{user}"}
        return ids | {"timestamp": START + 200 * self.pages, "results": results}

    def visit(self, price_unit=1):
        return self.request(int(self.rng.integers(QUERIES)), self.rng.integers(10**6), price_unit)

    def clicks_on(self, results):
        queries, docs = np.array([result["doc_id"].split("-") for result in results], int).T
        return self.rng.random(RESULTS) < LOOKED_AT * self.appeal[queries, docs]

    def log(self, pages):
        reranker, rows = ulter.Reranker(design="swap", share=0.5, salt="s"), []
        for _ in range(pages):
            page = reranker.rerank(**self.visit())
            clicks = self.clicks_on(page.results)
            rows += [row | {"click": int(click)} for row, click in zip(page.rows, clicks, strict=True)]
        return pd.DataFrame(rows)

    def browse(self, clients, until, price_unit=1):
        """A hundred pages at a time, with their clicks as one list, until the status is as wanted.

        Most have no query. A page that has one is also scored by each price's rank in its list, which cents keep.
        """
        for _ in range(300):
            events = []
            for number in range(100):
                asked = self.visit(price_unit)
                if number % 20:
                    del asked["query_id"]
                results = clients[number % len(clients)].post("/rerank", json=asked).json()["results"]
                for slot in np.flatnonzero(self.clicks_on(results)):
                    events.append(click(asked, results[slot]["doc_id"]))
            clients[0].post("/feedback", json=events).raise_for_status()
            status = clients[-1].get("/status").json()
            if until(status):
                return status
        raise AssertionError(status | {"history": []})


def click(asked, doc_id):
    return {name: asked[name] for name in ("impression_id", "timestamp")} | {"type": "click", "doc_id": doc_id}


@pytest.fixture(scope="module")
def trained(tmp_path_factory, prefect_url):
    """A workspace from `ulter init`, whose first run has promoted a champion."""
    folder = tmp_path_factory.mktemp("live") / "shop"
    cli(folder.parent, "init", folder.name)
    settings = (folder / "ulter.toml").read_text()
    (folder / "ulter.toml").write_text(f'feature_columns = ["match", "price"]\n{settings}[train]\nlearner = "svm"\n')
    Shop().log(4000).to_csv(folder / "data/clicks/log.csv", index=False)
    assert answer(folder, "run")["status"] == "promoted"
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("ULTER_SALT", "the same draws in every run")
    return shutil.copytree(trained, tmp_path / "shop")


@pytest.fixture
def shop():
    made = Shop()
    made.pages = 4000
    return made


def has_gained(status):
    return status["lift"].get("clicks", {}).get("low", 0) > 0


def has_fallen_back(status):
    return status["serving"] == "first_stage"


def moves(folder):
    return [(move["action"], move["before"], move["after"]) for move in answer(folder, "status")["history"]]


def test_promote_break_a_feature_fall_back_restart_mend_and_recover(folder, shop):
    registry = Registry(Workspace.open(folder))
    with serving(folder, "--workers", 2, "--record") as announced:
        server = announced()
        assert server["version"] == 1
        with client_of(server) as client, client_of(server) as second:
            status = shop.browse([client, second], until=has_gained)
            assert status["recording"] == "on"
            assert status["alerts"] == []
            assert 'ulter_lift{outcome="clicks"} 0.' in client.get("/metrics").text
            wait_for(lambda: "live_lift_clicks" in registry.version(1).tags)

            shop.browse([client, second], until=has_fallen_back, price_unit=100)
            assert announced()["version"] is None
            page = client.get("/").text
            assert "Version 1 was taken off" in page
            assert "price has shifted" in page
            assert "private" not in page + client.get("/status").text + client.get("/metrics").text
            wait_for(lambda: registry.champion() is None)
    assert moves(folder) == [("gate", None, 1), ("fallback", 1, None)]
    assert "price has shifted" in answer(folder, "status")["history"][-1]["why"]
    assert rejected(registry.history()) == {1}

    recorded = pd.concat(map(pd.read_parquet, folder.glob(f"{RECORD_FOLDER}/{PAGES}-*")))
    impression = recorded[recorded["model_version"] == 1]["impression_id"].iloc[0]
    scores = recorded[recorded["impression_id"] == impression].sort_values("position")[SCORE]
    assert answer(folder, "explain", "--impression", impression)["scores"] == pytest.approx(list(scores), abs=1e-4)

    with serving(folder, "--workers", 2, "--record") as announced:
        server = announced()
        assert server["version"] is None
        with client_of(server) as client, client_of(server) as second:
            assert "price has shifted" in client.get("/status").json()["alerts"][0]
            status = shop.browse([client, second], until=has_gained)
            assert status["version"] == 1
            assert status["alerts"] == []
            wait_for(lambda: registry.champion() == 1)
    assert moves(folder)[2:] == [("restore", None, 1)]
    assert rejected(registry.history()) == set()


def test_a_fall_back_waits_for_the_registry_through_a_kill_and_undoes_no_promotion(folder, shop):
    with serving(folder) as announced, client_of(announced()) as client:
        shop.browse([client], until=lambda status: status["pages"] > 200)
    away = {"MLFLOW_TRACKING_URI": f"http://127.0.0.1:{free_port()}", "MLFLOW_HTTP_REQUEST_MAX_RETRIES": "0"}
    with serving(folder, env=away, stop=signal.SIGKILL) as announced, client_of(announced()) as client:
        shop.browse([client], until=has_fallen_back, price_unit=100)
        wait_for(lambda: json.loads((folder / ".ulter/serving/controller.json").read_text())["changes"])
    assert moves(folder) == [("gate", None, 1)]

    Registry(Workspace.open(folder)).client.copy_model_version("models:/ulter-ranker/1", "ulter-ranker")
    answer(folder, "promote", 2)
    with serving(folder) as announced:
        assert announced()["version"] == 2
        wait_for(lambda: len(moves(folder)) == 3)
    assert moves(folder)[1:] == [("promote", 1, 2), ("fallback", 1, 2)]


def test_memory_is_shared_survives_a_restart_and_is_forgotten(folder, shop):
    """Two services share the workspace, so each request is known to reach another worker."""
    probe = shop.request(0, "probe")

    def scores(client):
        """As a visitor outside the control group gets them. A later page is not learnt from."""
        for user in range(100):
            asked = probe | {"impression_id": "probe", "user_id": user, "offset": 1}
            page = client.post("/rerank", json=asked).json()
            if page["version"]:
                return {result["doc_id"]: result["score"] for result in page["results"]}
        raise AssertionError("Everyone is in the control group.")

    with serving(folder) as announced, client_of(announced()) as first:
        stored = scores(first)
        worst = min(stored, key=stored.get)
        with serving(folder) as also_announced, client_of(also_announced()) as second:
            for user in range(60):
                asked = shop.request(0, user)
                first.post("/rerank", json=asked)
                second.post("/feedback", json=click(asked, worst))
            wait_for(lambda: first.get("/status").json()["pages"] == 60)
            # It may rise to the top, which the probe leaves out.
            wait_for(lambda: scores(second).get(worst, np.inf) > stored[worst] + 0.01)
            wait_for(lambda: scores(first) == pytest.approx(scores(second)))
        learnt = scores(first)

    with serving(folder) as announced, client_of(announced()) as client:
        assert scores(client) == pytest.approx(learnt)
        assert client.get("/status").json()["pages"] == 60
        assert answer(folder, "forget", "private-7", "--yes")["done"]
        wait_for(lambda: scores(client) == pytest.approx(stored), 10)
    kept = b"".join(path.read_bytes() for path in (folder / ".ulter/serving/stream").iterdir())
    assert asked["impression_id"].encode() not in kept


def test_a_second_service_takes_over_the_deciding_when_the_first_stops(folder, shop):
    with ExitStack() as first:
        first.enter_context(serving(folder))()
        with serving(folder) as announced, client_of(announced()) as client:
            counted = shop.browse([client], until=lambda status: status["pages"] > 200)["pages"]
            first.close()
            assert client.get("/status").json()["pages"] >= counted
            shop.browse([client], until=has_fallen_back, price_unit=100)
            wait_for(lambda: moves(folder)[1:] == [("fallback", 1, None)])


def test_with_no_model_a_service_is_ready_only_once_the_registry_has_answered(tmp_path):
    folder, port = Workspace.create(tmp_path / "shop").root, free_port()
    # A file stands where the registry's folder is to be, so it cannot be opened until that has gone.
    (tmp_path / "registry").touch()
    away = {"MLFLOW_TRACKING_URI": f"sqlite:///{tmp_path}/registry/mlflow.db"}
    with running(folder, "serve", "--port", port, "--watch", 0, env=away) as announced:
        wait_for(lambda: answers(port, "/health"))
        assert not answers(port, "/ready")
        (tmp_path / "registry").unlink()
        assert announced()["version"] is None
        assert answers(port, "/ready")


def test_a_stream_that_cannot_be_written_fails_no_request_and_every_worker_says_so(tmp_path):
    cli(tmp_path, "init", "shop")
    stream = tmp_path / "shop/.ulter/serving/stream"
    with serving(tmp_path / "shop", "--workers", 2) as announced, client_of(announced()) as client:

        def alerts():
            return client.get("/status", headers=NEW_CONNECTION).json()["alerts"]

        stream.symlink_to(tmp_path / "no such folder")
        assert client.post("/rerank", json=Shop().visit()).status_code == 200
        wait_for(alerts, 10)
        wait_for(lambda: all("neither judged nor learnt" in "".join(alerts()) for _ in range(20)), 10)


def test_item_changes_reach_every_worker(tmp_path):
    root = Workspace.create(tmp_path / "shop", "").root
    (root / "data/features/items.csv").write_text("doc_id,price\na,1\nb,2\n")
    with serving(root, "--record", "--workers", 2) as announced, client_of(announced()) as client:
        client.post("/items", json=[{"doc_id": "a", "price": 9.5}]).raise_for_status()
        time.sleep(1)  # what the docs promise
        for number in range(40):
            asked = {"impression_id": number, "results": [{"doc_id": "a"}, {"doc_id": "b"}]}
            client.post("/rerank", json=asked, headers=NEW_CONNECTION).raise_for_status()
    rows = pd.concat(map(pd.read_parquet, (root / "data/clicks/served").glob("ulter-pages-*")))
    assert rows[["doc_id", "price"]].value_counts().to_dict() == {("a", 9.5): 40, ("b", 2.0): 40}
