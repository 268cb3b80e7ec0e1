"""Requests as real sites make them, and the status, through the endpoints of one worker."""

import pytest
from starlette.applications import Starlette
from starlette.testclient import TestClient

import ulter
from tests.service.test_odd_requests import client_of
from tests.service.traffic import table
from ulter.service.web.endpoints import Service

RESULTS = [{"doc_id": doc, "bm25": 4.5 - rank} for rank, doc in enumerate("abcd")]
PAGE = {"impression_id": "r1", "session_id": "s3", "timestamp": "2026-03-01T10:00:00Z", "results": RESULTS}
CLICK = {"impression_id": "r1", "doc_id": "a", "type": "click"}


def recorded(recorder):
    recorder.flush()
    return table(ulter.read_log(recorder.folder))


def test_pages_and_a_list_of_feedback_reach_the_record(recorder):
    client = client_of(ulter.Reranker(), recorder)
    # The second is read by the decoder that has learnt the first one's fields.
    for offset in (0, 2):
        asked = PAGE | {"offset": offset, "limit": 2, "context": {"market": "de"}}
        results = client.post("/rerank", json=asked).json()["results"]
        assert [result["position"] for result in results] == [offset + 1, offset + 2]
    order = CLICK | {"type": "conversion", "value": 59.9, "user_id": "u7", "order_id": "o12"}
    events = [CLICK | {"doc_id": "c", "timestamp": "2026-03-01T10:00:09Z"}, CLICK, order]
    assert client.post("/feedback", json=events).json() == {"recorded": True}
    rows = recorded(recorder)
    assert rows["click"].tolist() == [1, 0, 1, 0]
    assert rows["conversion"].tolist() == [1, 0, 0, 0]


def test_shown_corrects_the_record(recorder):
    client = client_of(ulter.Reranker(), recorder)
    client.post("/rerank", json=PAGE)
    client.post("/feedback", json=[CLICK, {"impression_id": "r1", "type": "shown", "doc_ids": ["b", "a"]}])
    assert recorded(recorder)["doc_id"].tolist() == ["b", "a"]


@pytest.mark.parametrize(
    ("event", "cause"),
    [
        (CLICK | {"timestamp": "soon"}, "timestamp"),
        (CLICK | {"order_id": ["o"]}, "order_id"),
        (CLICK | {"value": 1}, "value"),
        (CLICK | {"typo": 1}, "typo"),
        ({"impression_id": "r1", "type": "shown"}, "doc_ids"),
        ({"doc_id": "a", "type": "conversion"}, "Name the page, or else the user_id"),
        ({"user_id": "u7", "doc_id": "a", "type": "click"}, "impression_id"),
        ({"user_id": "u7", "doc_id": "a", "type": "refund"}, "order_id"),
        ({"order_id": "o1", "type": "refund", "value": 5}, "doc_id"),
        (CLICK | {"type": "clik"}, "type must be"),
        (CLICK | {"type": ["click"]}, "type must be"),
        ("click", "The event"),
    ],
)
def test_only_the_wrong_events_of_a_list_are_refused(recorder, event, cause):
    client = client_of(ulter.Reranker(), recorder)
    client.post("/rerank", json=PAGE)
    answer = client.post("/feedback", json=[CLICK, event, CLICK | {"doc_id": "c"}, event])
    assert answer.status_code == 400
    assert answer.json()["error"].startswith("[1]: ")
    assert answer.json()["taken"] == 2
    assert [own["index"] for own in answer.json()["refused"]] == [1, 3]
    assert cause in answer.json()["refused"][1]["error"]
    assert recorded(recorder)["click"].tolist() == [1, 0, 1, 0]


def test_a_list_may_be_larger_than_one_event():
    assert client_of(ulter.Reranker()).post("/feedback", json=[CLICK] * 5000).status_code == 200


@pytest.mark.parametrize("fields", [{"timestamp": "soon"}, {"limit": 0}, {"offset": 1.5}, {"context": "de"}])
def test_both_decoders_refuse_a_bad_field_by_name(fields):
    client = client_of(ulter.Reranker())
    for _ in range(2):
        assert next(iter(fields)) in client.post("/rerank", json=PAGE | fields).json()["error"]
        client.post("/rerank", json=PAGE)


def test_with_no_design_the_status_is_the_rerankers_and_says_when_recording_fails(recorder):
    reranker = ulter.Reranker()
    assert client_of(reranker).get("/status").json() == reranker.status() | {"recording": "off"}
    recorder.failure = "No space left on device"
    status = client_of(reranker, recorder).get("/status").json()
    assert status["recording"] == "failing"
    assert status["alerts"][0].startswith("Recording has stopped")


@pytest.mark.parametrize("path", ["/", "/status"])
def test_a_browser_gets_in_with_the_token_as_its_password(path):
    client = TestClient(Starlette(routes=Service("a:secret").routes()))
    assert client.get(path).headers["WWW-Authenticate"].startswith("Basic")
    assert client.get(path, params={"token": "a:secret"}).status_code == 401
    assert client.get(path, auth=("anyone", "wrong")).status_code == 401
    assert client.get(path, headers={"Authorization": "Basic a"}).status_code == 401
    assert client.get(path, auth=("anyone", "a:secret")).status_code == 200
    assert client.get(path, headers={"Authorization": "Bearer a:secret"}).status_code == 200
    assert client.post("/feedback", json=CLICK, auth=("anyone", "a:secret")).status_code == 401
