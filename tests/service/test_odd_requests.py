"""Odd requests among ordinary traffic, through the HTTP app. All clicks are simulated."""

import asyncio
import json
import shutil
import socket
import threading

import numpy as np
import pandas as pd
import pytest
import uvicorn
from filelock import FileLock
from starlette.applications import Starlette
from starlette.testclient import TestClient

import ulter
from tests.helpers import corpus, wait_for
from tests.service.traffic import serve, tell
from ulter.service.recorder import Recorder
from ulter.service.web import protocol
from ulter.service.web.endpoints import Service
from ulter.simulation import Users, simulate, weak_ranker

OF = corpus(100)
ROWS = OF.frame().assign(grade=OF.grades, order=-OF.features @ weak_ranker(OF)).sort_values("order")
LISTS = [(query, rows[["doc_id", *OF.names]].to_dict("records")) for query, rows in ROWS.groupby("query_id")]
GRADES = ROWS.set_index(["query_id", "doc_id"])["grade"].to_dict()
VISITS = 4000
SWAPS = {"design": "swap", "share": 0.3, "salt": "fixed"}

DEEP = "deeply nested"  # stands for JSON that Python's encoder would refuse to write
ODD_VALUES = [
    *(None, True, -1, 0, 1e300, -1e300, 1e-320, 2**63, 10**400, float("nan"), float("inf")),
    *("", " ", "error", "inf", "1,5", "1,000", "9" * 400, "null", "a\0b", "\ud800", "e\u0301", "=1+1", "x" * 3000),
    *([], {}, [1, "a"], [[1]], [10**400], [None], {"a": {"b": 1}}, DEEP),
]
ODD_NAMES = [
    *("debug_ms", "F1", "f1", "f2", "brand", "pinned", "Pinned", "doc_id", "click", "position", "timestamp", "device"),
    *("sample_weight", "in_view", "live_test", "live_test.team", "self", "*", "[", "", "a\0b", "Unnamed: 0", '"'),
]


def client_of(reranker, recorder=None):
    service = Service("")
    service.swap(reranker, 0)
    service.recorder = recorder
    return TestClient(Starlette(routes=service.routes()), raise_server_exceptions=False)


def post(client, path, body, depth=500):
    content = json.dumps(body).replace(json.dumps(DEEP), "[" * depth + "]" * depth)
    return client.post(path, content=content, headers={"Content-Type": "application/json"})


def request(number, name="r"):
    query, results = LISTS[number % len(LISTS)]
    results = [result | {"brand": f"b{rank % 3}"} for rank, result in enumerate(results)]
    return {"impression_id": f"{name}{number}", "query_id": query, "user_id": f"u{number % 997}", "results": results}


def odd_requests(rng, number):
    """A page that is odd in one way, and feedback on it."""

    def pick(options):
        return options[rng.integers(len(options))]

    page = request(number, "odd")
    results, first = page["results"], page["results"][0]
    match rng.integers(8):
        case 0:
            page[pick(["impression_id", "query_id", "user_id", "device", "results", "other"])] = pick(ODD_VALUES)
        case 1 | 2:
            pick(results)[pick(ODD_NAMES)] = pick(ODD_VALUES)
        case 3 | 4:
            extra = {pick(ODD_NAMES): pick(ODD_VALUES)}
            page["results"] = [result | extra for result in results]
        case 5:
            size = pick([0, 1, 19, 40, 1000])
            page["results"] = [first | {"doc_id": f"d{rank}", "brand": f"new{rank}"} for rank in range(size)]
        case 6:
            first |= {f"x{number}-{index}": 1.0 for index in range(pick([1, 300]))}
        case 7:
            page |= {"impression_id": "monitor", "device": f"probe {number}"}
    yield "/rerank", page
    last = page["results"][-1] if page["results"] and isinstance(page["results"], list) else first
    doc_id = last.get("doc_id") if isinstance(last, dict) else last
    event = {"impression_id": page["impression_id"], "doc_id": doc_id, "type": "click"}
    yield "/feedback", event
    yield "/feedback", event | {"type": "conversion", "value": pick([1e30, 40, *ODD_VALUES])}
    yield "/feedback", event | {pick(["impression_id", "doc_id", "type", "value"]): pick(ODD_VALUES)}
    yield "/invocations", {pick(["dataframe_records", "inputs", "dataframe_split"]): page["results"]}


def browse(recorder, numbers, ids_only=False):
    rng, reranker = np.random.default_rng(numbers[0]), ulter.Reranker(**SWAPS)
    for number in numbers:
        asked = request(number)
        results = [{"doc_id": result["doc_id"]} for result in asked["results"]] if ids_only else asked["results"]
        page = serve(recorder, asked["impression_id"], results, reranker, asked["query_id"], user_id=asked["user_id"])
        shown = [results[place]["doc_id"] for place in page.shown]
        grades = np.array([GRADES[asked["query_id"], doc] for doc in shown])
        for slot in np.flatnonzero(rng.random(10) < Users().click_chance(np.arange(1, 11), grades / 2)):
            tell(recorder, asked["impression_id"], shown[slot])
            if rng.random() < 0.1:
                tell(recorder, asked["impression_id"], shown[slot], "conversion", rng.uniform(10, 90))
    recorder.flush()


def studied(folder, features=None):
    log = ulter.read_log(folder, features, categorical=[] if features is not None else ["brand"])
    return ulter.study(log, learner="linear")


def decision(study):
    verdict, log = study.verdict, study.log
    checks = log.accounting.lost_share <= 0.05, log.feature_coverage >= 0.9  # as in expectations/log.json
    return (
        verdict.promote,
        verdict.outcome,
        verdict.depth,
        log.feature_names,
        study.model.features,
        study.bias.by,
        checks,
    )


@pytest.mark.parametrize("seed", range(3))
def test_no_odd_request_gets_a_500_or_changes_the_next_decision(recorder, tmp_path, seed):
    rng, client = np.random.default_rng(seed), client_of(ulter.Reranker(**SWAPS), recorder)
    clean, statuses = tmp_path / "clean", set()
    clean.mkdir()
    for part in np.split(np.arange(VISITS), 10):
        earlier = set(recorder.folder.glob("*"))
        browse(recorder, part.tolist())
        for file in set(recorder.folder.glob("*")) - earlier:
            shutil.copy(file, clean)
        for number in part[:6].tolist():
            sent = [(path, body) for path, body in odd_requests(rng, number) if path != "/invocations"]
            statuses |= {post(client, path, body).status_code for path, body in sent}
        recorder.flush()
    assert statuses == {200, 400}
    assert recorder.failure is None
    without, among = studied(clean), studied(recorder.folder)
    assert among.log.impressions > without.log.impressions
    assert without.verdict.promote
    assert decision(among) == decision(without)


@pytest.fixture(scope="module")
def champion(tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    recorder = Recorder(folder / "served", FileLock(folder / "lock"), lambda *_: None)
    browse(recorder, range(VISITS))
    recorder.close()
    return studied(folder / "served").model


class ByFirstFeature:
    def predict(self, frame):
        return frame["f1"] * 2


@pytest.mark.parametrize("is_outside", [False, True])
def test_with_a_champion_no_odd_request_gets_a_500(champion, recorder, is_outside):
    client = client_of(ulter.Reranker(ByFirstFeature() if is_outside else champion, **SWAPS), recorder)
    rng = np.random.default_rng(0)
    with client:
        for number in range(150):
            for path, body in odd_requests(rng, number):
                assert post(client, path, body).status_code in (200, 400), (path, str(body)[:2000])
    recorder.flush()
    assert recorder.failure is None


@pytest.mark.parametrize(("name", "value"), [("f1", 10**400), ("pinned", DEEP), ("brand", DEEP), ("pinned", 10**400)])
@pytest.mark.parametrize("is_learnt", [False, True])
def test_a_value_that_cannot_be_used_is_refused_by_name(champion, name, value, is_learnt):
    client, page = client_of(ulter.Reranker(champion)), request(0)
    page["results"] = [result | {"pinned": 0} for result in page["results"]]
    if is_learnt:
        post(client, "/rerank", page).raise_for_status()
    page["results"][1][name] = value
    refused = post(client, "/rerank", page)
    assert refused.status_code == 400
    assert name in refused.json()["error"]


def by_impression(features):
    """A table that only training can join."""
    queries = pd.DataFrame(map(request, range(VISITS)))[["impression_id", "query_id"]]
    return queries.merge(features).drop(columns="query_id")


def test_a_table_that_the_service_cannot_look_up_is_named_as_unused(recorder):
    browse(recorder, range(VISITS))
    study = studied(recorder.folder, by_impression(ROWS[["query_id", "doc_id"]].assign(margin=ROWS["f1"] ** 2)))
    assert "margin" not in study.model.features
    assert any("not sent the feature margin" in reason for reason in study.verdict.reasons)


def test_a_model_that_the_service_could_not_feed_is_not_promoted(recorder):
    browse(recorder, range(VISITS), ids_only=True)
    verdict = studied(recorder.folder, by_impression(OF.frame())).verdict
    assert verdict.outcome == "better"
    assert not verdict.promote
    assert "the service would refuse" in verdict.reasons[0]


@pytest.mark.parametrize("fields", [{}, {"debug_ms": 3.0}, {"f1": 0.5}])
def test_one_trial_request_beside_a_teams_own_log_changes_no_decision(recorder, fields):
    serve(recorder, "trial", [{"doc_id": "a", **fields}])
    recorder.flush()
    own = simulate(OF, VISITS, designs={"swap": 0.3})
    without, among = (studied(log, OF.frame()) for log in (own, [own, recorder.folder]))
    assert among.verdict.promote
    assert among.model.features == without.model.features


@pytest.fixture
def port(monkeypatch):
    async def slow(asked):
        await asyncio.sleep(3 * protocol.REQUEST_SECONDS)
        return await service.health(asked)

    monkeypatch.setattr(protocol, "REQUEST_SECONDS", 0.2)
    service = Service("")
    app = Starlette(routes=service.routes())
    app.add_route("/slow", slow)
    server = uvicorn.Server(uvicorn.Config(app, http=protocol.TimedProtocol, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        thread = threading.Thread(target=server.run, args=([listener],))
        thread.start()
        wait_for(lambda: server.started)
        yield listener.getsockname()[1]
        server.should_exit = True
        thread.join()


def all_that_comes_back(port, sent):
    """Raises TimeoutError if the connection stays open."""
    with socket.create_connection(("127.0.0.1", port), timeout=20) as connection:
        connection.sendall(sent)
        return connection.makefile("rb").read()


def test_a_request_that_is_never_finished_is_closed(port):
    for sent in (b"", b"POST /rerank HTTP/1.1\r\nHos", b"POST /rerank HTTP/1.1\r\nContent-Length: 99\r\n\r\n{"):
        assert all_that_comes_back(port, sent) == b""


def test_an_answer_may_take_longer_than_a_request_may(port):
    assert all_that_comes_back(port, b"GET /slow HTTP/1.1\r\n\r\n").startswith(b"HTTP/1.1 200")
