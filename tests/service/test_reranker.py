"""`ulter.Reranker`. All clicks are simulated."""

import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import ulter
from tests.helpers import corpus
from tests.ranking.test_context import OF, PAGES, usual
from ulter.serving import intervene
from ulter.simulation import simulate

LISTS = {query: rows.sort_values("first_stage_position") for query, rows in PAGES[:300].groupby("query_id")}
QUERY = next(iter(LISTS))


def sent(query=QUERY):
    return LISTS[query][["doc_id", *OF.names]].to_dict("records")


def ids(page):
    return [result["doc_id"] for result in page.results]


@cache
def untidy():
    """A model with a category, a list, a flag, and a feature that is often missing."""
    of, rng = corpus(), np.random.default_rng(0)
    table = of.frame().assign(
        brand=np.where(of.grades > 0, rng.choice(["007", "é", "b"], 3000), rng.choice(["7", "b"], 3000)),
        tags=[["x", "y"][: int(grade)] for grade in of.grades],
        fresh=of.grades + rng.random(3000) > 1.2,
        f1=np.where(rng.random(3000) < 0.3, np.nan, of.features[:, 0]),
    )
    log = ulter.read_log(simulate(of, 6000), table, categorical=["brand", "tags"])
    return ulter.train(log, ulter.calibrate(log), "trees"), table


@pytest.mark.parametrize("learner", ["linear", "trees"])
@pytest.mark.parametrize("with_query", [True, False])
def test_it_orders_as_predict_scores(learner, with_query):
    reranker = ulter.Reranker(usual(learner))
    for query, rows in LISTS.items():
        page = reranker.rerank(sent(query), impression_id=1, query_id=query if with_query else None)
        scores = usual(learner).predict(rows if with_query else rows[OF.names])
        assert ids(page) == rows["doc_id"].iloc[np.argsort(-scores, kind="stable")].tolist()
        np.testing.assert_allclose([result["score"] for result in page.results], np.sort(scores)[::-1], atol=1e-12)


def test_categories_lists_flags_and_gaps_score_as_in_a_frame():
    model, table = untidy()
    for query, rows in list(table.groupby("query_id"))[:20]:
        expected = dict(zip(rows["doc_id"], model.predict(rows.assign(first_stage_position=range(1, 11))), strict=True))
        records = rows.to_dict("records")
        without_gaps = [{name: cell for name, cell in row.items() if cell == cell} for row in records]
        as_text = [{name.upper() if name == "f2" else name: cell for name, cell in row.items()} for row in records]
        for results in (rows, records, without_gaps, [row | {"f3": repr(row["f3"])} for row in as_text]):
            page = ulter.Reranker(model).rerank(results, impression_id="r", query_id=query)
            assert {row["doc_id"]: row["score"] for row in page.results} == pytest.approx(expected)


def test_an_outside_model_gets_text_as_the_log_spelt_it():
    known = {"M\u00fcller": 2.0, "new|sale": 1.0}
    reranker = ulter.Reranker(lambda frame: frame["brand"].map(known).fillna(0))
    results = [{"doc_id": doc, "brand": brand} for doc, brand in enumerate(["", ["sale", "new"], " Mu\u0308ller"])]
    assert [row["score"] for row in reranker.rerank(results, impression_id=1).results] == [2, 1, 0]


def test_only_a_feature_that_training_saw_missing_may_be_left_out():
    model, table = untidy()
    assert ulter.Reranker(model).rerank(table[:10].drop(columns="f1"), impression_id=1).results
    with pytest.raises(ulter.DataError, match="no result has the feature f2"):
        ulter.Reranker(model).rerank(table[:10].drop(columns="f2"), impression_id=1)


def test_it_keeps_to_the_judged_depth_and_moves_no_pinned_result(tmp_path):
    usual().save(tmp_path / "ranker.json")
    reranker = ulter.Reranker.load(tmp_path / "ranker.json", design="shuffle", share=1, salt="s", depth=11)
    results = PAGES[:30][["doc_id", *OF.names]].assign(doc_id=range(30)).to_dict("records")
    results[2] = {"doc_id": "advert", "pinned": True}
    for request in range(20):
        shown = ids(reranker.rerank(results, impression_id=request, query_id=QUERY))
        assert reranker.rerank_depth == 10 and shown[2] == "advert" and shown[11:] == list(range(11, 30))


@pytest.mark.parametrize("design", ["swap", "adjacent", "shuffle", "explore", "swap+explore"])
def test_it_intervenes_as_intervene_does_and_its_rows_are_a_log(design):
    plain = ids(ulter.Reranker(usual()).rerank(sent(), impression_id=0, query_id=QUERY))
    reranker, rows = ulter.Reranker(usual(), design=design, share=0.5, cutoff=6, salt="s", version=4), []
    for request in range(100):
        page = reranker.rerank(sent(), impression_id=request, query_id=QUERY, device="phone")
        assert ids(page) == intervene(plain, request, design, 0.5, salt="s", cutoff=6).results
        rows += [row | {"click": row["position"] == 1 + request % 3} for row in page.rows]
    first_stage = {result["doc_id"]: rank for rank, result in enumerate(sent(), 1)}
    assert all(row["first_stage_position"] == first_stage[row["doc_id"]] for row in rows)
    assert all(plain[row["original_position"] - 1] == row["doc_id"] for row in rows)
    log = ulter.read_log(pd.DataFrame(rows), feature_columns=OF.names)
    assert len(log) == 600 and set(log.versions) == {4}


def test_nothing_is_random_unless_asked_and_asking_needs_a_secret(monkeypatch):
    monkeypatch.delenv("ULTER_SALT", raising=False)
    pages = [ulter.Reranker().rerank(sent(), impression_id=request) for request in range(50)]
    assert {tuple(ids(page)) for page in pages} == {tuple(result["doc_id"] for result in sent())}
    with pytest.raises(ulter.SettingsError, match="needs a secret"):
        ulter.Reranker(design="swap")
    with pytest.raises(ulter.SettingsError, match="desing is not a setting"):
        ulter.Reranker(desing="swap")


def test_a_live_test_takes_its_share_with_fair_coins():
    reranker = ulter.Reranker(challenger=ulter.Reranker(usual()), test_share=0.3, salt="s")
    tops = [reranker.rerank(sent()[::-1], impression_id=request).rows[0].get("team") for request in range(1000)]
    assert stats.binomtest(1000 - tops.count(None), 1000, 0.3).pvalue > 1e-3
    assert stats.binomtest(tops.count("champion"), 1000 - tops.count(None)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("results", "message"),
    [
        ([{"f1": 1}], r"results\[0\].doc_id is missing"),
        ([{"doc_id": "a"}, {"doc_id": " a"}], r"results\[1\].doc_id is that of results\[0\]"),
        ([{"doc_id": "a"}, "b"], r"results\[1\] must be an object"),
        ([{"doc_id": ["a"]}], "must be text or a number"),
        ([{"doc_id": "a", "F1": 1, "f1": 2}], "would be one feature"),
        ([{"doc_id": "a", **dict.fromkeys(OF.names, "much")}], "f1 must hold numbers"),
        ([{"doc_id": "a", **dict.fromkeys(OF.names, [1, 2])}], "f1 must hold numbers"),
        ([{"doc_id": number} for number in range(10_001)], "the limit is 10,000"),
    ],
)
def test_bad_results_are_refused_by_name(results, message):
    with pytest.raises(ulter.DataError, match=message):
        ulter.Reranker(usual()).rerank(results, impression_id=1)


def test_no_results_and_a_refused_form_are_no_errors():
    assert ulter.Reranker(usual()).rerank([], impression_id=1) == ([], [])
    assert len(ulter.Reranker(replace(usual(), refused="No.")).rerank(sent(), impression_id=1).results) == 10


def test_threads_share_one():
    reranker = ulter.Reranker(usual("trees"), design="swap", share=0.5, salt="s")

    def answer(query):
        return reranker.rerank(sent(query), impression_id=query, query_id=query).results

    with ThreadPoolExecutor(8) as pool:
        assert list(pool.map(answer, [*LISTS] * 10)) == [answer(query) for query in LISTS] * 10


def test_it_imports_none_of_the_four_tools(tmp_path):
    usual().save(tmp_path / "ranker.json")
    program = f"""import sys, ulter
ulter.Reranker.load(sys.argv[1]).rerank({sent()!r}, impression_id=1)
assert not {{"prefect", "mlflow", "dvc", "great_expectations"}} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", program, tmp_path / "ranker.json"], check=True)
