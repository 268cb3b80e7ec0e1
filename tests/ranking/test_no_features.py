"""Logs of ids and clicks alone. All clicks are simulated."""

from functools import cache

import numpy as np
import pytest
from sklearn.linear_model import Ridge

import ulter
from benchmarks.shop import Shop

SHOP = Shop(0, error=2)
CLICKS = SHOP.browse(8000)
PAGES = SHOP.feature_table()[["query_id", "doc_id"]].assign(first_stage_position=SHOP.first_stage.ravel() + 1)
LOGS = {
    "no features": lambda: ulter.read_log(CLICKS),
    "no first stage": lambda: ulter.read_log(CLICKS.drop(columns="first_stage_position")),
    "no query": lambda: ulter.read_log(CLICKS.drop(columns="query_id")),
    "constant": lambda: ulter.read_log(CLICKS, PAGES[["doc_id"]].assign(stock=1.0, shop="ours")),
    "missing": lambda: ulter.read_log(CLICKS, PAGES[["doc_id"]].assign(stock=np.nan)),
}


@cache
def studied(kind="no features"):
    return ulter.study(LOGS[kind]())


@pytest.mark.parametrize("kind", LOGS)
def test_memory_alone_is_promoted_and_truly_gains(kind):
    study = studied(kind)
    assert study.verdict.promote
    assert list(study.model.forms) == ["context"]
    assert study.model.features == []
    assert SHOP.true_gain(SHOP.order_of(study.model)) > 0.05


def test_it_is_stored_explained_and_served_from_ids(tmp_path):
    studied().model.save(tmp_path / "model.json")
    model = ulter.Ranker.load(tmp_path / "model.json")
    np.testing.assert_allclose(model.explain(PAGES).sum(axis=1), studied().model.predict(PAGES))
    page = ulter.Reranker(model).rerank([{"doc_id": doc} for doc in range(10)], impression_id="a", query_id="0")
    assert [result["doc_id"] for result in page.results] == SHOP.order_of(model)[0].tolist()


def test_no_person_can_allow_a_form_that_does_not_exist():
    with pytest.raises(ulter.DataError, match="ids and clicks alone"):
        studied().model.with_every_form_allowed().for_engines()


@pytest.mark.parametrize("options", [{"context": False}, {"learner": "naive"}, {"learner": Ridge()}])
def test_a_learner_that_needs_features_says_so(options):
    with pytest.raises(ulter.DataError, match="0 features, and only the context form"):
        ulter.train(LOGS["no features"](), ulter.Bias.assume(eta=1), **options)


def test_the_svm_setting_gives_memory_alone_too():
    model = ulter.train(LOGS["no features"](), ulter.Bias.assume(eta=1), "svm")
    assert SHOP.true_gain(SHOP.order_of(model)) > 0.05
