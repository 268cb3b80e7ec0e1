"""One service for two markets, told apart by `context`. All clicks are simulated."""

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import ulter
from ulter.service.recorder import Recorder
from ulter.service.request import feedback_of, view_of
from ulter.service.results import Results, Search

START = 1_767_225_600  # 2026-01-01
PAGES, QUERIES, SHOWN = 4000, 300, 5
LOOKED_AT = {"de": 1 / np.arange(1, SHOWN + 1) ** 0.3, "fr": 1 / np.arange(1, SHOWN + 1) ** 1.5}
# The first stage has the cheapest first. That is right for fr alone, which has a quarter of the pages.
PRICES = np.sort(np.random.default_rng(0).random((QUERIES, SHOWN)))


def results_of(query):
    return [{"doc_id": f"{query}-{rank}", "price": price} for rank, price in enumerate(PRICES[query].tolist())]


@pytest.fixture(scope="module")
def record(tmp_path_factory):
    folder = tmp_path_factory.mktemp("markets")
    recorder = Recorder(folder / "served", FileLock(folder / "lock"), lambda *counts: None)
    rng = np.random.default_rng(0)
    reranker = ulter.Reranker(design="shuffle", share=0.4, salt="s")
    for number in range(PAGES):
        market, query, time = "de" if number % 4 else "fr", int(rng.integers(QUERIES)), START + 60 * number
        view = view_of(time, context={"Market": market})
        page = reranker.serve(Results.of(results_of(query)), Search(f"r{number}", f"{market} {query}"), view)
        recorder.add_page(page)
        prices = PRICES[query][page.shown]
        appeal = 0.9 * (prices if market == "de" else 1 - prices) ** 2
        for place in page.shown[rng.random(SHOWN) < LOOKED_AT[market] * appeal]:
            ids = {"impression_id": f"r{number}", "doc_id": f"{query}-{place}"}
            recorder.add_event(feedback_of((), type="click", timestamp=time + 1, **ids))
    recorder.close()
    return recorder.folder


@pytest.fixture(scope="module")
def study(record):
    log = ulter.read_log(record, categorical=["market"], segments=["market"])
    return ulter.study(log, learner="trees", by="market", segments=["market"])


def top_price(reranker, market):
    page = reranker.rerank(results_of(0), impression_id="probe", context={"market": market})
    return page.results[0]["price"]


@pytest.mark.parametrize("named", [None, [], ["market"]])  # a workspace reads with a list
def test_a_model_that_loses_in_one_market_is_held_by_default(record, named):
    log = ulter.read_log(record, segments=named)
    verdict = ulter.study(log, learner="linear", context=False).verdict
    assert verdict.lift > 0
    assert not verdict.promote
    assert any("market = fr" in reason for reason in verdict.reasons)


def test_a_value_that_only_one_person_has_is_not_named_in_a_verdict():
    page = np.repeat(np.arange(400), 2)
    rows = pd.DataFrame({"impression_id": page, "doc_id": ["a", "b"] * 400, "position": [1, 2] * 400})
    rows["price"] = rows["position"]
    rows["click"] = (np.random.default_rng(0).random(800) < 0.4).astype(int)
    rows["user_id"] = np.where(page < 25, "ann", page.astype(str))
    rows["account"] = np.select([page < 25, page < 200], ["ann@example.com", "free"], "paid")
    log = ulter.read_log(rows, feature_columns=["price"], segments=["account"])
    assert "ann@example.com" in log.labels["account"]
    verdict = ulter.compare("price", None, log, ulter.Bias.assume(eta=1), segments=["account"])
    assert {segment.name for segment in verdict.segments} == {"account = free", "account = paid"}


def test_a_team_may_accept_a_loss_in_one_market(record):
    assert ulter.study(ulter.read_log(record), learner="linear", context=False, segments=[]).verdict.promote


def test_with_the_market_as_a_feature_each_gets_its_own_order(study):
    assert study.verdict.promote
    reranker = ulter.Reranker(study.model)
    assert top_price(reranker, "de") > PRICES[0].mean()
    assert top_price(reranker, "fr") < PRICES[0].mean()


def test_the_live_memory_weighs_each_page_by_its_markets_curve(study):
    reranker = ulter.Reranker(study.model, design="auto", salt="s")
    exposure = {}
    memory = reranker.auto.in_service.live.state.signals[0].sums
    for market in LOOKED_AT:
        before = memory.items()[1][:, 1].sum()
        ids = {"impression_id": market, "timestamp": START + 60 * PAGES}
        reranker.rerank(results_of(0), query_id="new", context={"market": market}, **ids)
        reranker.feedback(type="click", doc_id="0-0", **ids)
        reranker.status()
        exposure[market] = memory.items()[1][:, 1].sum() - before
    true_ratio = LOOKED_AT["de"].sum() / LOOKED_AT["fr"].sum()
    assert exposure["de"] / exposure["fr"] == pytest.approx(true_ratio, rel=0.2)
