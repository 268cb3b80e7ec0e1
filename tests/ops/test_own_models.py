"""A team's own models and learners, on the real tools. All clicks are simulated."""

import io
import shutil
from pathlib import Path

import lightgbm
import mlflow.lightgbm
import mlflow.sklearn
import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import Lookup, add_days, answer, cli, corpus
from tests.ops.test_life_cycle import registry
from tests.ops.test_service import client_of, request, serving
from ulter.simulation import simulate

OF = corpus()
ROWS = OF.frame()[:10]


def test_an_outside_model_is_judged_promoted_served_beaten_and_rolled_back_to(workspace, tmp_path):
    noisy = OF.frame()[OF.names] + 1.2 * np.random.default_rng(0).standard_normal((3000, 6))
    booster = lightgbm.train({"verbose": -1, "num_leaves": 2, "num_threads": 1}, lightgbm.Dataset(noisy, OF.grades), 15)
    poor = OF.features[:, 5]
    add_days(workspace, 1, rankers=poor, impressions=10_000)
    mlflow.lightgbm.save_model(booster, tmp_path / "model", pip_requirements=["lightgbm"])
    ROWS.to_csv(workspace / "rows.csv", index=False)
    judged = answer(workspace, "judge", tmp_path / "model", "--trained-until", "2025-12-01")
    assert (judged["status"], judged["champion"], judged["learner"]) == ("promoted", 1, "outside lightgbm")
    assert "more clicks than today" in Path(judged["report"]).read_text()
    assert answer(workspace, "judge", tmp_path / "model", "--trained-until", "2025-12-01")["status"] == "unchanged"
    shutil.rmtree(tmp_path / "model")
    assert answer(workspace, "score", "rows.csv")["scores"] == pytest.approx(booster.predict(ROWS[OF.names]))
    for command in (["export", "--to", "solr"], ["reproduce", 1], ["explain", "rows.csv"]):
        assert "is an outside model" in cli(workspace, *command).stderr

    def top_score(client):
        return client.post("/rerank", json=request(0)).json()["results"][0]["score"]

    own_best = booster.predict(pd.DataFrame(request(0)["results"])[OF.names]).max()
    with serving(workspace) as announced, client_of(announced()) as client:
        assert top_score(client) == pytest.approx(own_best)
        add_days(workspace, 2, rankers=poor, impressions=30_000)
        (workspace / "ulter.toml").write_text('[train]\nlearner = "linear"\n[gate]\nserving_features = ["f*"]')
        assert answer(workspace, "run")["status"] == "promoted" and announced()["version"] == 2
        assert top_score(client) != pytest.approx(own_best)
        assert answer(workspace, "rollback")["champion"] == announced()["version"] == 1
        assert top_score(client) == pytest.approx(own_best)

    explained = pd.read_csv(io.StringIO(cli(workspace, "explain", "rows.csv", "--version", 2).stdout))
    scores = answer(workspace, "score", "rows.csv", "--version", 2)["scores"]
    assert explained["score"].tolist() == pytest.approx(scores) == explained.iloc[:, 3:].sum(axis=1).tolist()
    gap = answer(workspace, "explain", "rows.csv", "--version", 2, "--between", *ROWS["doc_id"][:2])
    assert gap["difference"] == pytest.approx(scores[0] - scores[1])

    (workspace / "named-models.txt").unlink()
    for command in (["score", "rows.csv"], ["run"]):
        assert "loading it would run its code" in cli(workspace, *command).stderr
    answer(workspace, "promote", 1)
    answer(workspace, "score", "rows.csv")


def test_the_nightly_flow_trains_a_teams_learner_and_mlflow_reads_plainly(workspace):
    (workspace / "our_learner.py").write_text(
        "from sklearn.linear_model import Ridge\n\nclass Ours(Ridge):\n    pass\n\ndef make():\n    return Ours(5)\n"
    )
    (workspace / "ulter.toml").write_text('[train]\nlearner = "our_learner:make"')
    ROWS.to_csv(workspace / "rows.csv", index=False)
    first = answer(workspace, "run")
    assert (first["status"], first["learner"]) == ("promoted", "Ours")
    assert np.corrcoef(answer(workspace, "score", "rows.csv")["scores"], OF.grades[:10])[0, 1] > 0.3
    assert answer(workspace, "run")["status"] == "unchanged"
    add_days(workspace, 2)
    assert answer(workspace, "run")["status"] == "kept"

    client = registry(workspace).client
    runs = client.search_runs([client.get_run(first["run_id"]).info.experiment_id])
    names = [run.info.run_name.rsplit(" ", 2)[0] for run in runs]
    assert names == ["v2 Ours not promoted, v1 stays", "unchanged since v1, v1 stays", "v1 Ours promoted"]
    assert "not yet clear" in runs[0].data.tags["mlflow.note.content"]
    assert "Run by run" in Path(sorted((workspace / "reports").iterdir())[-1]).read_text()
    assert f"{runs[0].info.run_id}/artifacts/report.html)" in runs[0].data.tags["mlflow.note.content"]
    for_people = {
        "decision",
        "reasons",
        "lift",
        "data_version",
        "bias",
        "rerank_depth",
        "learner",
        "outcome",
        "outside",
    }
    assert set(client.get_model_version("ulter-ranker", "2").tags) == for_people
    answer(workspace, "promote", 2)
    client.copy_model_version("models:/ulter-ranker/1", "ulter-ranker")
    decisions = [row["decision"] for row in answer(workspace, "status")["decisions"]]
    assert decisions[0] == "a copy of models:/ulter-ranker/1" and decisions[1].startswith("promoted by hand")
    assert answer(workspace, "run")["version"] == 2


def test_compare_takes_a_pyfunc_with_a_signature(tmp_path):
    X = OF.frame()[["f3", "f1"]].astype("float32")
    booster = lightgbm.train({"verbose": -1, "num_threads": 1}, lightgbm.Dataset(X, OF.grades), 5)
    signature = mlflow.models.infer_signature(X)
    mlflow.lightgbm.save_model(booster, tmp_path / "model", signature=signature, pip_requirements=["lightgbm"])
    log, curve = ulter.read_log(simulate(OF, 500), OF.frame()), ulter.Bias.assume(eta=1)
    models = mlflow.pyfunc.load_model(str(tmp_path / "model")), Lookup(OF, booster.predict(X))
    assert ulter.compare(models[0], None, log, curve).lift == ulter.compare(models[1], None, log, curve).lift


def test_a_saved_classifier_is_compared_on_its_chances_and_registered_only_if_it_gives_them(workspace, tmp_path):
    X = OF.frame()[["f3", "f1"]]
    model = lightgbm.LGBMClassifier(n_estimators=10, n_jobs=1, verbose=-1).fit(X, OF.grades > 0)
    saving = {"pip_requirements": ["lightgbm"], "serialization_format": "cloudpickle"}
    mlflow.lightgbm.save_model(model, classes := tmp_path / "classes", **saving)
    mlflow.sklearn.save_model(model, chances := tmp_path / "chances", pyfunc_predict_fn="predict_proba", **saving)
    log, curve = ulter.read_log(simulate(OF, 500), OF.frame()), ulter.Bias.assume(eta=1)
    expected = ulter.compare(Lookup(OF, model.predict_proba(X)[:, 1]), None, log, curve).lift
    for folder in (classes, chances):
        assert ulter.compare(mlflow.pyfunc.load_model(str(folder)), None, log, curve).lift == expected
    refused = cli(workspace, "judge", classes, "--trained-until", "2025-01-01")
    assert refused.exit_code == 2 and "predict_proba" in refused.stderr


def test_each_version_runs_its_own_copy_of_the_teams_code(workspace):
    """The edited learner fits a cost and negates it, so either's code on the other's model ranks backwards."""
    (workspace / "signed.py").write_text(
        "from sklearn.linear_model import Ridge\n\n"
        "class Signed:\n"
        "    def fit(self, X, y, sample_weight):\n"
        "        import signs.chosen\n"
        "        self.ridge = Ridge().fit(X, signs.chosen.SIGN * y, sample_weight)\n\n"
        "    def predict(self, X):\n"
        "        from signs.chosen import SIGN\n"
        "        return SIGN * self.ridge.predict(X)\n"
    )
    (workspace / "signs").mkdir()
    (workspace / "signs/chosen.py").write_text("SIGN = 1")
    (workspace / "passwords.py").touch()
    (workspace / "ulter.toml").write_text('[train]\nlearner = "signed:Signed"')
    pd.DataFrame(request(0)["results"]).to_csv(workspace / "rows.csv", index=False)
    assert answer(workspace, "run")["status"] == "promoted"
    expected = answer(workspace, "score", "rows.csv")["scores"]
    with serving(workspace) as announced, client_of(announced()) as client:
        (workspace / "signs/chosen.py").write_text("SIGN = -1")
        second = answer(workspace, "run")
        assert (second["version"], second["status"]) == (2, "kept")
        answer(workspace, "promote", 2)
        assert announced()["version"] == 2
        page = client.post("/rerank", json=request(0)).json()["results"]
    assert [result["score"] for result in page] == pytest.approx(sorted(expected, reverse=True), abs=1e-6)
    for version in (1, 2):
        assert answer(workspace, "score", "rows.csv", "--version", version)["scores"] == pytest.approx(expected)
    assert {path.name for path in workspace.glob(".ulter/models/*/code/[!_]*")} == {"signed.py", "signs"}

    (workspace / "signs/chosen.py").write_text("SIGN = 1\nopen(__file__, 'a').write('# edited meanwhile')\n")
    assert "changed during the run" in cli(workspace, "run").stderr
