"""Debiased labels, and their files. All clicks are simulated."""

import io
import json

import numpy as np
import pandas as pd
import pytest
import pytrec_eval
from sklearn.datasets import load_svmlight_file

import ulter
from tests.helpers import answer, cli, corpus, make_workspace
from ulter.config import Settings
from ulter.export.judgment_lists import label_files
from ulter.ops.data.judgments import graded_results
from ulter.ranks import ndcg
from ulter.simulation import Users, simulate
from ulter.sources.tables.batches import sources_of

OF = corpus()
TRUTH = OF.frame()[["query_id", "doc_id"]].assign(truth=0.1 + 0.45 * OF.grades)


@pytest.mark.parametrize(("impressions", "skew"), [(3000, 0.8), (40_000, 0.0), (40_000, 1.0)])
def test_intervals_cover_and_relevance_is_unbiased(impressions, skew):
    found = []
    for seed in range(6):
        table = simulate(OF, impressions, designs={"shuffle": 0.2}, skew=skew, seed=seed)
        table["click"] &= np.random.default_rng(seed).random(len(table)) < 0.7  # nothing is always clicked
        log = ulter.read_log(table)
        rows = ulter.labels(log, ulter.calibrate(log, trust=False)).merge(TRUTH)
        truth = 0.7 * rows["truth"]
        found.append([truth.between(rows["low"], rows["high"]).mean(), rows["relevance"].mean() / truth.mean()])
    coverage, ratio = np.mean(found, axis=0)
    assert 0.92 < coverage < 0.98
    assert ratio == pytest.approx(1, abs=0.06)


@pytest.mark.parametrize(("label", "column"), [("click", "click"), ("value", "conversion_value")])
def test_relevance_is_the_plain_sum_over_exposure(label, column):
    table = simulate(OF, 2000, users=Users(conversion=0.5), prices=np.arange(3000.0), designs={"shuffle": 0.5})
    sums = (
        table.assign(seen=1 / table["position"]).groupby(["query_id", "doc_id"], observed=True)[[column, "seen"]].sum()
    )
    rows = ulter.labels(ulter.read_log(table), ulter.Bias.assume(eta=1), label)
    assert list(rows) == ["query_id", "doc_id", "relevance", "low", "high", "weight"]
    rows = rows.merge(sums.reset_index().astype({"query_id": str, "doc_id": str}))
    np.testing.assert_allclose(rows["relevance"], rows[column] / rows["seen"], rtol=1e-5)
    assert len(rows) == len(sums)
    assert rows["relevance"].between(rows["low"], rows["high"]).all()


def test_each_file_is_read_by_a_real_reader_and_judgments_come_back(tmp_path):
    names = {
        "query_id": lambda rows: '"a, b" ' + rows["query_id"].astype(str),
        "doc_id": lambda rows: "# " + rows["doc_id"].astype(str),
    }
    features = OF.frame().assign(**names, weight=lambda rows: rows["f1"].where(rows["f1"] > -1))
    log = ulter.read_log(simulate(OF, 30_000).assign(**names), features)
    table = ulter.labels(log, ulter.Bias.assume(eta=1), features=True)
    files = {kind: label_files(table, kind)[0] for kind in ("parquet", "letor", "trec", "quepid", "workbench")}
    graded = pd.read_parquet(io.BytesIO(files["parquet"][".parquet"])).query("weight >= 0.5")
    assert np.corrcoef(graded["grade"], graded.merge(TRUTH.assign(**names))["truth"])[0, 1] > 0.85

    X, grades, qid = load_svmlight_file(io.BytesIO(files["letor"][".txt"].encode()), query_id=True)
    assert X.shape == (len(graded), 7)
    assert np.isfinite(X.data).all()
    assert (np.diff(qid) >= 0).all()
    np.testing.assert_allclose(X[:, 0].toarray().ravel(), graded["f1"], rtol=1e-6)
    qrels = pytrec_eval.parse_qrel(io.StringIO(files["trec"][".qrels"]))
    assert [grade for own in qrels.values() for grade in own.values()] == grades.tolist()
    lists = json.loads(files["workbench"][".json"])["judgmentRatings"]
    assert [float(row["rating"]) for own in lists for row in own["ratings"]] == grades.tolist()

    (tmp_path / "quepid.csv").write_text(files["quepid"][".csv"])
    model = ulter.train(log, ulter.Bias.assume(eta=1), "linear")
    offsets = np.append(np.flatnonzero(np.diff(qid, prepend=0)), len(qid))
    scores = model.predict(graded[["query_id", "doc_id"]].merge(features))
    graded = graded_results(sources_of(tmp_path / "quepid.csv", ""), log, log.feature_names, Settings())
    found = graded.true_quality({"model": model}, 10)
    assert found["model"] == pytest.approx(ndcg(scores, grades, offsets).mean())


def test_the_command_needs_no_features(tmp_path):
    folder = make_workspace(tmp_path / "shop")
    (folder / "data/features/features.csv").unlink()
    assert len(pd.read_parquet(answer(folder, "labels")["files"][0])) == 3000
    assert list(pd.read_csv(answer(folder, "labels", "--to", "quepid")["files"][0])) == ["query", "docid", "rating"]
    assert "needs numeric features" in cli(folder, "labels", "--to", "letor").stderr
