"""The gate, `predict`, `Reranker`, HTTP and plain MLflow give the same scores. All clicks are simulated."""

from dataclasses import replace
from functools import cache

import lightgbm
import numpy as np
import pandas as pd
import pytest
from filelock import FileLock
from sklearn.linear_model import Ridge

import ulter
from tests.helpers import corpus
from tests.service.test_odd_requests import client_of
from tests.service.traffic import serve, table, tell
from ulter.evaluation.outside import as_scorer
from ulter.scoring import lists_of_frame
from ulter.service.recorder import Recorder
from ulter.simulation import simulate
from ulter.state.state import State

OF = corpus(100)
LONG = 2**60  # as floats, this and its neighbours are one number
FEATURES = [*OF.names, "seller"]
DOCS = {doc: LONG + number for number, doc in enumerate(OF.frame()["doc_id"].unique())}


def with_long_ids(frame):
    return frame.assign(doc_id=frame["doc_id"].map(DOCS))


@cache
def catalogue():
    rng = np.random.default_rng(0)
    seller = LONG + 25 * OF.grades.astype(int) + rng.integers(0, 25, len(OF.grades))
    with_gaps = np.where(rng.random(len(seller)) < 0.2, np.nan, OF.features[:, 0])
    return with_long_ids(OF.frame()).assign(seller=seller, f1=with_gaps)


@cache
def trained(learner):
    log = ulter.read_log(with_long_ids(simulate(OF, 4000, people=2000)), catalogue(), categorical=["seller"])
    return ulter.train(log, ulter.Bias.assume(eta=1), Ridge() if learner == "regressor" else learner)


def booster():
    rows = catalogue()[FEATURES].astype({"seller": "category"})
    return lightgbm.train({"verbose": -1, "n_jobs": 1}, lightgbm.Dataset(rows, OF.grades), 5)


def against_the_list(frame):
    """A function that is right for one list, and wrong for several at once."""
    return frame["f2"] - frame["f2"].max() - np.log(frame["first_stage_position"])


OURS = {
    "linear": lambda: trained("linear"),
    "trees": lambda: trained("trees"),
    "features only": lambda: replace(trained("linear"), context=None),
    "context only": lambda: replace(trained("linear"), refused="It never passed."),
}
SCORERS = OURS | {
    "regressor": lambda: trained("regressor"),
    "LightGBM": booster,
    "function": lambda: against_the_list,
    "column": lambda: "f2",
}


@cache
def awkward_lists(seed):
    """Some have no query, one result, gaps or a new seller. Queries and results recur from list to list."""
    rng = np.random.default_rng(seed)
    queries = rng.choice(catalogue()["query_id"].unique(), 5)
    lists = []
    for number in range(16):
        known = catalogue()[catalogue()["query_id"] == rng.choice(queries)]
        size = 1 if number % 5 == 0 else rng.integers(2, 11)
        rows = known.sample(size, random_state=rng).astype({"seller": object, "query_id": object})
        rows.loc[rng.random(size) < 0.15, "seller"] = LONG + 999
        rows.loc[rng.random(size) < 0.15, "seller"] = None
        rows.loc[rng.random(size) < 0.2, "f3"] = np.nan
        if number % 3 == 1:
            rows["query_id"] = None
        lists.append(rows.assign(impression_id=LONG + number, first_stage_position=np.arange(1, size + 1)))
    frame = pd.concat(lists, ignore_index=True)
    # A log keeps float32.
    return frame.astype(dict.fromkeys(OF.names, np.float32)).astype(dict.fromkeys(OF.names, float))


def as_records(rows):
    return [{name: None if pd.isna(cell) else cell for name, cell in row.items()} for row in rows.to_dict("records")]


def as_log(frame):
    seconds = pd.to_timedelta(frame["impression_id"] - LONG, unit="s")
    clicks = frame.assign(
        position=frame["first_stage_position"],
        click=frame["first_stage_position"] == 1,
        timestamp=pd.Timestamp("2026-03-01") + seconds,
    )
    return ulter.read_log(clicks, feature_columns=FEATURES, categorical=["seller"]).by_logged_order()


def by_the_gate(model, frame):
    log = as_log(frame)
    rows = log.rows()
    as_in_the_frame = np.lexsort((rows.position, log.times[rows.impression]))
    return as_scorer(model).score_items(log)[rows.item[as_in_the_frame]]


def by_requests(frame, answer):
    scores = []
    for impression, rows in frame.groupby("impression_id"):
        results = as_records(rows[["doc_id", *FEATURES]])
        placed = answer(results=results, impression_id=int(impression), query_id=rows["query_id"].iloc[0])
        score_of = {result["doc_id"]: result["score"] for result in placed}
        scores += [score_of[doc] for doc in rows["doc_id"]]
    return scores


def by_a_reranker(model, frame):
    reranker = ulter.Reranker(model)
    return by_requests(frame, lambda **request: reranker.rerank(**request).results)


def by_http(model, frame):
    client = client_of(ulter.Reranker(model))
    return by_requests(frame, lambda **request: client.post("/rerank", json=request).json()["results"])


def by_invocations(model, frame):
    body = {"dataframe_records": as_records(frame)}
    return client_of(ulter.Reranker(model)).post("/invocations", json=body).json()["predictions"]


def list_by_list(model, frame):
    return np.concatenate([as_scorer(model).predict(rows) for _, rows in frame.groupby("impression_id")])


def with_the_rows_shuffled(model, frame):
    shuffled = frame.sample(frac=1, random_state=0)
    return pd.Series(as_scorer(model).predict(shuffled), shuffled.index).sort_index()


WAYS = [by_the_gate, by_a_reranker, by_http, by_invocations, list_by_list, with_the_rows_shuffled]


@pytest.mark.parametrize("kind", SCORERS)
@pytest.mark.parametrize("way", WAYS)
def test_every_way_gives_the_scores_of_predict(kind, way):
    model = SCORERS[kind]()
    for seed in range(3):
        frame = awkward_lists(seed)
        np.testing.assert_allclose(way(model, frame), as_scorer(model).predict(frame), atol=1e-7)


@pytest.mark.parametrize("kind", ["trees", "context only"])
def test_plain_mlflow_gives_the_scores_of_predict(kind, tmp_path):
    import mlflow.pyfunc

    from ulter.ops.registry.packaging import package

    model = OURS[kind]()
    loaded = mlflow.pyfunc.load_model(str(package(model, {}, tmp_path)))
    for seed in range(3):
        np.testing.assert_allclose(loaded.predict(awkward_lists(seed)), model.predict(awkward_lists(seed)), atol=1e-12)


@pytest.mark.parametrize("kind", SCORERS)
def test_every_scorer_keeps_the_contract(kind):
    scorer, frame = as_scorer(SCORERS[kind]()), awkward_lists(0)
    before = frame.copy()
    lists = lists_of_frame(frame, scorer.schema)
    scores = scorer.score(lists)
    assert scores.shape == (len(frame),)
    assert np.isfinite(scores).all()
    assert scores.std() > 0
    parts = scorer.score_parts(lists)
    np.testing.assert_array_equal(parts.prior + sum(parts.added.values()), scores)
    pd.testing.assert_frame_equal(frame, before)
    assert set(scorer.features or FEATURES) <= set(FEATURES)
    assert set(scorer.forms) <= {"context", "features-only"}
    with pytest.raises(ulter.DataError, match="f2"):
        scorer.predict(frame.drop(columns="f2"))


def test_a_state_that_is_passed_in_stands_in_for_the_stored_one():
    model = trained("linear")
    lists = lists_of_frame(awkward_lists(0), model.schema)
    stored = model.score_parts(lists)
    assert stored.added["memory"].any()
    np.testing.assert_array_equal(model.score(lists, State.from_dict(model.context.state).emptied()), stored.prior)


def test_an_explanation_adds_up_when_lists_get_different_forms():
    model, frame = trained("trees"), awkward_lists(0)
    np.testing.assert_allclose(model.explain(frame).sum(axis=1), model.predict(frame), atol=1e-9)


def test_a_page_with_no_query_is_judged_with_the_features_only_form():
    model, frame = trained("linear"), awkward_lists(0)
    has_no_query = frame["query_id"].isna().to_numpy()
    is_alike = np.isclose(by_the_gate(model, frame), model.predict(frame[FEATURES]), atol=1e-9)
    np.testing.assert_array_equal(is_alike, has_no_query)


def test_the_service_tells_long_integer_categories_apart():
    alike = dict.fromkeys(OF.names, 0.5)
    results = [{"doc_id": doc, "seller": LONG + doc, **alike} for doc in range(50)]
    client = client_of(ulter.Reranker(trained("linear"), rerank_depth=50))
    # The first request has short ids, so that the service expects numbers in that field.
    client.post("/rerank", json={"impression_id": 0, "results": [results[0] | {"seller": 1}]})
    page = client.post("/rerank", json={"impression_id": 1, "results": results}).json()["results"]
    expected = trained("linear").predict(pd.DataFrame(results))
    assert len(set(expected)) > 10
    np.testing.assert_allclose([result["score"] for result in page], expected[[result["doc_id"] for result in page]])


def test_a_position_of_zero_changes_no_other_list():
    model, frame = trained("linear"), awkward_lists(0)
    is_other = frame["impression_id"] != LONG + 2
    from_zero = frame.assign(first_stage_position=frame["first_stage_position"] - ~is_other)
    np.testing.assert_array_equal(model.predict(from_zero), model.predict(frame))


def test_a_function_gets_the_same_columns_from_the_gate_and_the_service():
    given = []

    def function(frame):
        given.append(set(frame.columns))
        return frame["f2"]

    by_the_gate(function, awkward_lists(0))
    results = as_records(awkward_lists(0)[["doc_id", *FEATURES]][:1])
    ulter.Reranker(function).rerank(results, impression_id=1, user_id="u", device="phone")
    expected = {*FEATURES, "impression_id", "query_id", "doc_id", "first_stage_position"}
    assert given == [expected] * len(given)


@pytest.mark.parametrize(("written", "number"), [("1,5", 1.5), (" -0,25 ", -0.25), ("1E3", 1000), ("yes", 1)])
def test_the_service_the_record_and_a_log_read_a_number_alike(written, number, tmp_path):
    model = ulter.Ranker("linear", [{"feature": "x"}], [{"slope": 1.0, "centre": 0.0, "missing": -9.0}])
    recorder = Recorder(tmp_path / "served", FileLock(tmp_path / "lock"), lambda *counts: None)
    results = [{"doc_id": "a", "x": written}, {"doc_id": "b", "x": "-7"}]
    page = serve(recorder, "r", results, ulter.Reranker(model))
    tell(recorder, "r", "a")
    recorder.close()
    clicks = pd.DataFrame(results).assign(impression_id="r", position=[1, 2], click=[1, 0])
    assert page.scores.tolist() == [number, -7]
    assert table(ulter.read_log(tmp_path / "served"))["x"].tolist() == [number, -7]
    assert table(ulter.read_log(clicks, feature_columns=["x"]))["x"].tolist() == [number, -7]


def test_the_service_refuses_a_comma_that_the_record_could_not_read():
    model = ulter.Ranker("linear", [{"feature": "x"}], [{"slope": 1.0, "centre": 0.0, "missing": 0.0}])
    results = [{"doc_id": "a", "x": "1,500"}, {"doc_id": "b", "x": "1,5"}]
    with pytest.raises(ulter.DataError, match="comma in 1,500"):
        ulter.Reranker(model).rerank(results, impression_id=1)
