import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus, simulated
from ulter.arrays import combine, hash_text
from ulter.simulation import simulate

CLICKS = pd.DataFrame(
    {
        "impression_id": ["a", "a", "b", "b"],
        "timestamp": ["2026-03-02", "2026-03-02", "2026-03-04", "2026-03-04"],
        "query_id": ["q", "q", "r", "r"],
        "doc_id": ["x", "y", "x", "y"],
        "position": [1, 2, 1, 2],
        "click": [1, 0, 0, 1],
        "revenue": [9.0, 0, 0, 4.0],
    }
)


def shown(features, name, **options):
    log = ulter.read_log(CLICKS, features, **options)
    rows = log.rows()
    frame = log.candidates.frame(rows.candidate).sort_values(["query_id", "doc_id"])
    return frame[name].fillna(-1).tolist()


def test_tables_join_by_result_query_and_impression():
    tables = [
        pd.DataFrame({"doc_id": ["x"], "price": [3], "title": ["A book"], "position": [1]}),
        pd.DataFrame({"query_id": ["q", "r"], "doc_id": "y", "bm25": [1, 2]}),
        pd.DataFrame({"impression_id": ["b"], "doc_id": "x", "affinity": [5]}),
    ]
    assert ulter.read_log(CLICKS, tables).feature_names == ["affinity", "bm25", "price"]
    assert shown(tables, "price") == [3, -1, 3, -1]
    assert shown(tables, "bm25") == [-1, 1, -1, 2]
    assert shown(tables, "affinity") == [-1, -1, 5, -1]


def test_a_price_that_changes_after_the_click_is_not_the_feature():
    days = ["2026-03-05", "2026-03-01", "2026-03-04", "2026-03-03"]
    prices = pd.DataFrame({"doc_id": ["x", "x", "x", "y"], "timestamp": days, "price": [99, 10, 20, 7]})
    assert shown([prices[:2], prices[2:]], "price") == [10, -1, 20, 7]


def test_categories_go_by_name():
    brands = pd.DataFrame({"doc_id": ["x", "y"], "brand": ["acme", "<b>"]})
    assert shown(brands, "brand", categorical=["brand"]) == ["acme", "<b>", "acme", "<b>"]


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (pd.DataFrame({"doc_id": ["x", "x"], "price": [1, 2]}), {}, "first: doc_id x"),
        (pd.DataFrame({"doc_id": ["x", "y"], "price": ["$1", "$2"], "n": 1}), {}, "price is not a plain number"),
        (pd.DataFrame({"sku": ["x"], "price": [1]}), {}, "no column doc_id"),
        (pd.DataFrame(np.ones((1, 5001))).assign(doc_id="x"), {}, "limit is 5,000"),
        (pd.DataFrame({"doc_id": list("xyz"), "price": ["-", "-", "2"], "n": 1}), {}, "price is not a plain number"),
        (pd.DataFrame({"doc_id": [2.0**60], "price": 1}), {}, "too large to be exact"),
        (None, {"feature_columns": ["click"]}, "matches no column"),
        (None, {"columns": {"user_id": "visitor"}}, "which no file"),
    ],
)
def test_doubtful_features_are_refused(features, options, message):
    with pytest.raises(ulter.UlterError, match=message):
        ulter.read_log(CLICKS, features, **options)


def test_split_is_by_time_and_bounded_in_days():
    log = simulated(1000, days=100)
    past, recent = log.split(0.2)
    assert (past.impressions, recent.impressions) == (800, 200) and past["time"].max() < recent["time"].min()
    assert log.split(0.2, max_days=7)[1].impressions == 70


def test_an_undated_holdout_never_takes_in_yesterdays_training_rows():
    table = simulate(corpus(), 2000).drop(columns="timestamp")
    yesterday, today = ulter.read_log(table[:10_000]).split(), ulter.read_log(table).split()
    assert not np.isin(yesterday[0]["key"], today[1]["key"]).any()
    assert today[1].impressions == pytest.approx(400, abs=60)


def test_hashes_stay_what_stored_models_rely_on():
    assert hash_text(["a"]).tolist() == [13950350942979735504]
    assert combine(1, 2).tolist() == [13608149317741381227]


def test_letor_and_svm_proprank(tmp_path):
    (tmp_path / "graded.txt").write_bytes(
        b"2 qid:7 1:0.5 3:NULL #docid = GX1\r\n0 qid:9 2:1\r\n\r\n1 qid:7 2:4 # none\r\n"
    )
    judged = ulter.read_letor(tmp_path / "graded.txt")
    np.testing.assert_array_equal(judged.features, [[0.5, 0, np.nan], [0, 4, 0], [0, 1, 0]])
    assert (judged.grades.tolist(), judged.doc_ids[0], judged.names) == ([2, 1, 0], "GX1", ["f1", "f2", "f3"])

    data, rng = corpus(20), np.random.default_rng(0)
    problem = data.features, rng.poisson(data.grades), data.query, rng.uniform(0.1, 1, len(data.grades))
    ulter.write_proprank(tmp_path / "train.dat", *problem)
    assert (tmp_path / "train.dat").read_text().count("cost:") == problem[1].sum()
    fits = [
        ulter.PropensitySVMRank(tol=1e-7).fit(*given)
        for given in (problem, ulter.read_proprank(tmp_path / "train.dat"))
    ]
    assert fits[0].objective_ == pytest.approx(fits[1].objective_, rel=1e-6)

    (tmp_path / "bad.txt").write_text("1 qid:1 1:0.5\n1 1:0.5\n")
    with pytest.raises(ulter.DataError, match="line 2.*no qid"):
        ulter.read_letor(tmp_path / "bad.txt")


@pytest.mark.parametrize("levels", [(True, False), (1.0, 2.0), ("a", "b")])
def test_a_category_matches_however_it_is_read_back(tmp_path, levels):
    features = corpus().frame()[["query_id", "doc_id"]].assign(kind=np.where(corpus().grades > 0, *levels))
    features.to_csv(tmp_path / "features.csv", index=False)
    model = ulter.train(
        ulter.read_log(simulate(corpus(), 1000), tmp_path / "features.csv", categorical=["kind"]), None, "naive"
    )
    typed, text = (model.predict(pd.read_csv(tmp_path / "features.csv", dtype=dtype)) for dtype in (None, str))
    assert (typed == text).all() and len(set(typed)) == 2
