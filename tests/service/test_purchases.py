"""Purchases, steps and refunds count alike in the record, the live lift and the live memory."""

import json

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.service.test_odd_requests import client_of
from tests.service.traffic import table
from ulter.live.trial import ORDERS, VALUE
from ulter.ops.data.erasure import Traces, rewrite
from ulter.scoring import text_hashes
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source

START = 1_767_225_600  # 2026-01-01
DAY = 86_400
RESULTS = [{"doc_id": doc, "match": 1.0} for doc in "abc"]
# Each page's user, session and time. Each has a click on a, a second later.
PAGES = {
    "first": ("u7", "s1", 0),
    "second": ("u7", "s2", 100),
    "nameless": (None, "s3", 200),
    "others": ("u8", "u7", 300),
    "shared": ("anonymous", None, 400),
}


def event(kind, at, **fields):
    return {"type": kind, "timestamp": START + at, "doc_id": "a", "user_id": "u7"} | fields


def bought(at, value=10, order_id="o1", **fields):
    return event("conversion", at, value=value, order_id=order_id, **fields)


def refund(at, **fields):
    return event("refund", at, order_id="o1", user_id=None) | fields


# The events, and what each page's result a has then earned.
CASES = {
    "the latest click": ([bought(500)], {"second": 10}),
    "no later click": ([bought(50)], {"first": 10}),
    "a second click on an old page": ([event("click", 450, impression_id="first"), bought(500)], {"first": 10}),
    "by session": ([bought(500, user_id=None, session_id="s1")], {"first": 10}),
    "signed in to pay": ([bought(500, user_id="u9", session_id="s3")], {"nameless": 10}),
    "signed in to click": (
        [event("click", 450, impression_id="nameless", user_id="u9"), bought(500, user_id="u9")],
        {"nameless": 10},
    ),
    "a named page": ([bought(500, impression_id="first")], {"first": 10}),
    "never clicked": ([bought(500, doc_id="b")], {}),
    "too long ago": ([bought(31 * DAY)], {}),
    "a shared id": ([bought(500, user_id="anonymous")], {}),
    "orders add up": ([bought(500), bought(600, 5, "o2")], {"second": 15}),
    "a repeat after another click": ([bought(50), bought(500, 12)], {"first": 12}),
    "from the browser and the till": ([bought(500, impression_id="first"), bought(501)], {"first": 10}),
    "no order id": ([bought(500, 10, None), bought(600, 7, None)], {"second": 7}),
    "a refund": ([bought(500), refund(600), bought(700)], {}),
    "a whole order": ([bought(500), refund(600, doc_id=None)], {}),
    "another product": ([bought(500), refund(600, doc_id="b")], {"second": 10}),
    "one of two orders": ([bought(500), bought(501, 5, "o2"), refund(600)], {"second": 5}),
    "a part, twice": ([bought(500), refund(600, value=4), refund(601, value=4)], {"second": 6}),
    "a step that does not count": ([event("add_to_wishlist", 500, value=3)], {}),
    "a step that counts": ([event("add_to_cart", 500, value=3)], {"second": 3}),
    "a basket and its purchase": ([event("add_to_cart", 500, value=8), bought(600)], {"second": 10}),
}
ACTIONS = ["purchase", "add_to_cart"]


class ByMatch:
    features = ("match",)

    def predict(self, frame):
        return frame["match"].to_numpy()


def requests():
    for name, (user_id, session_id, at) in PAGES.items():
        ids = {"impression_id": name, "query_id": name, "user_id": user_id, "session_id": session_id}
        yield ids | {"timestamp": START + at, "results": RESULTS}


def clicks():
    return [event("click", at + 1, impression_id=name, user_id=None) for name, (_, _, at) in PAGES.items()]


def record(recorder, events):
    client = client_of(ulter.Reranker(), recorder)
    for request in requests():
        client.post("/rerank", json=request).raise_for_status()
    client.post("/feedback", json=clicks() + events).raise_for_status()
    recorder.flush()


@pytest.mark.parametrize("case", CASES)
def test_the_record(recorder, case):
    events, expected = CASES[case]
    record(recorder, events)
    log = ulter.read_log(recorder.folder, conversion_actions=ACTIONS)
    assert table(log).query("conversion == 1")["query_id"].tolist() == list(expected)
    assert (log.sales.value.tolist() if log.sales else []) == list(expected.values())
    assert log.accounting.lost_share == 0


@pytest.mark.parametrize("case", CASES)
def test_the_lift_and_the_memory_whatever_the_order_of_arrival(case):
    events, expected = CASES[case]
    doc = int(text_hashes(["a"])[0])
    for seed in range(4):
        reranker = ulter.Reranker(ByMatch(), design="auto", salt="s", conversion_actions=ACTIONS)
        arrivals = [*requests(), *clicks(), *events]
        if seed:
            np.random.default_rng(seed).shuffle(arrivals)
        for fields in arrivals:
            (reranker.rerank if "results" in fields else reranker.feedback)(**fields)
        reranker.status()

        sums = sum(block.sums for block in reranker.auto._controller.counter.trial.blocks)
        assert sums[ORDERS].sum() == len(expected)
        assert sums[VALUE].sum() == pytest.approx(sum(expected.values()) / 2)  # each arm has half the weight
        remembered = reranker.auto._memory._feed._pages
        assert {name: page.values[doc] for name, page in remembered.items() if page.values} == expected


def test_a_step_is_recorded_and_counts_once_it_is_named(recorder):
    record(recorder, [event("add_to_cart", 500)])
    log = ulter.read_log(recorder.folder)
    assert table(log)["conversion"].sum() == 0
    assert "steps that `conversion_actions` does not name" in str(log.accounting)
    assert table(ulter.read_log(recorder.folder, conversion_actions=["Add to cart"]))["conversion"].sum() == 1


def test_a_teams_own_step_is_taken_if_it_is_named():
    fields = event("book", 0)
    ulter.Reranker(conversion_actions="book").feedback(**fields)
    with pytest.raises(ulter.DataError, match="conversion_actions"):
        ulter.Reranker().feedback(**fields)


def test_forget_reaches_purchases_that_name_no_page(recorder):
    by_session = bought(501, order_id="o2", user_id=None, session_id="s1")
    record(recorder, [bought(500), by_session, bought(502, order_id="o3", user_id="u8")])
    files = [Source(f"data/clicks/served/{path.name}", path) for path in recorder.folder.iterdir()]
    traces = Traces(lambda user: user == "u7")
    traces.gather(files, ReadOptions())
    for file in files:
        rewrite(file, ReadOptions(), traces.stays)
    feedback = pd.read_parquet(next(recorder.folder.glob("*feedback*")))
    assert feedback["order_id"].dropna().tolist() == ["o3"]
    assert feedback["impression_id"].dropna().tolist() == ["nameless", "others", "shared"]


def test_a_step_counts_beside_a_teams_own_events_that_lack_it(recorder):
    record(recorder, [event("add_to_cart", 500)])
    shown = {"event": "ranking", "id": "old", "timestamp": START, "items": [{"id": "a"}, {"id": "b"}]}
    click = {"event": "interaction", "id": "c", "timestamp": START + 1, "ranking": "old", "item": "a", "type": "click"}
    (recorder.folder / "events.json").write_text(json.dumps([shown, click]))
    log = ulter.read_log(recorder.folder, format="metarank", conversion_actions=["add_to_cart"])
    assert table(log)["conversion"].sum() == 1
