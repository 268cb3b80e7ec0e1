from dataclasses import replace
from functools import cache

import numpy as np
import polars as pl
import pytest
from sklearn.linear_model import Ridge

import ulter
from tests.helpers import corpus, simulated, true_ndcg
from ulter import scoring
from ulter.ranking.learners import svm as learners
from ulter.ranking.learners import trees
from ulter.ranking.learners.boosting import start_booster, stored_trees
from ulter.ranking.model.compiled import CompiledScorer
from ulter.ranking.svm.solver import solve
from ulter.ranks import dcg, ndcg
from ulter.simulation import Users, simulate, weak_ranker

FLOORS = {"svm": 0.88, "linear": 0.88, "trees": 0.88, "auto": 0.88, "position": 0.82, "naive": 0.8}
CLICKS = simulate(corpus(), 6000, designs={"swap": 0.3})


def untidy(of):
    """Features with holes, a constant, a heavy tail, an empty column and categories."""
    frame = of.frame()
    return frame.assign(
        f2=frame["f2"].mask(np.arange(len(frame)) % 11 == 0),
        f3=np.exp(8 * frame["f3"]),
        constant=1.0,
        empty=np.nan,
        brand=np.where(frame["f5"] > 1, "acme", "other"),
    )


@cache
def trained(learner):
    log = ulter.read_log(CLICKS, untidy(corpus()), categorical=["brand"])
    return ulter.train(log, ulter.calibrate(log), learner=learner)


@pytest.mark.parametrize("learner", FLOORS)
class TestEveryLearner:
    def test_reaches_its_quality_floor(self, learner):
        unseen = corpus(500, seed=99)
        assert ndcg(trained(learner).predict(untidy(unseen)), unseen.grades, unseen.offsets).mean() > FLOORS[learner]
        assert next(iter(trained(learner).importance)) == "f1"
        assert trained(learner).importance["constant"] == 0

    def test_ignores_row_order_column_order_and_files(self, learner):
        clicks, features = CLICKS.sample(frac=1, random_state=1), untidy(corpus()).iloc[::-1, ::-1]
        log = ulter.read_log([clicks[:999], clicks[999:]], features, categorical=["brand"])
        again = ulter.train(log, ulter.calibrate(log), learner=learner, seed=0)
        np.testing.assert_array_equal(again.predict(features)[::-1], trained(learner).predict(untidy(corpus())))

    def test_takes_missing_values_and_unseen_levels_but_no_missing_column(self, learner):
        frame = untidy(corpus())[:50]
        assert np.isfinite(trained(learner).predict(frame.assign(f1=None, f3=np.inf))).all()
        unseen, missing = (trained(learner).predict(frame.assign(brand=brand)) for brand in ("new", None))
        np.testing.assert_array_equal(unseen, missing)
        with pytest.raises(ulter.DataError, match="needs the feature f1"):
            trained(learner).predict(frame.drop(columns="f1"))

    def test_the_gate_scores_it_as_predict_does(self, learner):
        known = ulter.read_log(CLICKS, untidy(corpus()), categorical=["brand"]).candidates
        every = np.arange(len(known))
        np.testing.assert_array_equal(
            trained(learner).score_features(known, known.features), trained(learner).predict(known.frame(every))
        )

    def test_saves_and_loads(self, learner, tmp_path):
        frame = untidy(corpus())
        trained(learner).save(tmp_path / "model.json")
        np.testing.assert_array_equal(
            ulter.Ranker.load(tmp_path / "model.json").predict(pl.from_pandas(frame)), trained(learner).predict(frame)
        )

    def test_loads_in_mlflow(self, learner, tmp_path):
        import mlflow.pyfunc

        from ulter.ops.registry.packaging import package

        frame, folder = untidy(corpus()).assign(f4=3), package(trained(learner), {}, tmp_path)
        np.testing.assert_allclose(  # the two add their trees in different orders
            mlflow.pyfunc.load_model(str(folder)).predict(frame), trained(learner).predict(frame), rtol=0, atol=1e-12
        )
        assert not list(folder.rglob("*.pkl"))
        assert "import ulter" not in (folder / "ranker_model.py").read_text()


def test_auto_shows_every_learner_and_a_named_one_is_pinned():
    assert set(trained("auto").leaderboard["learner"]) == {"linear", "svm", "trees", "naive"}
    assert trained("auto").leaderboard["chosen"].sum() == 1
    assert trained("svm").learner == "svm"
    assert set(trained("svm").leaderboard["learner"]) == {"svm", "naive"}


def test_the_svm_learner_minimises_the_papers_objective():
    table = CLICKS[:5000].merge(corpus().frame())
    model = ulter.train(
        ulter.read_log(table, feature_columns=["f*"]),
        ulter.Bias.assume(eta=1),
        "svm",
        C=2,
        clip=0.15,
        preparation="standard",
    )
    spread = table.drop_duplicates(["query_id", "doc_id"])[model.features].std(ddof=0)
    X = (table[model.features] / spread).to_numpy()
    direct = ulter.PropensitySVMRank(C=2, clip=0.15, tol=1e-6).fit(
        X, table["click"], qid=table["impression_id"], propensity=1 / table["position"]
    )
    np.testing.assert_allclose([term["slope"] for term in model.terms] * spread, direct.coef_, atol=0.02)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    "options",
    [
        {"cutoff": 10},
        {"cutoff": 10, "users": Users(trust=True)},
        {"cutoff": 5, "designs": {"shuffle": 0.2, "explore": 0.3}},
    ],
    ids=["cutoff", "trust", "explore"],
)
def test_the_svm_beats_naive_where_the_textbook_version_fails(options, seed):
    log = simulated(20_000, of=corpus(300, 20), seed=seed, **{"designs": {"shuffle": 0.2}, **options})
    bias = ulter.calibrate(log)
    ours, naive = (true_ndcg(ulter.train(log, bias, learner), 20) for learner in ("svm", "naive"))
    assert ours > naive + 0.01
    assert ours > 0.86


def test_the_label_can_be_conversions():
    table = simulate(corpus(), 12_000, designs={"swap": 0.3}).merge(corpus().frame())
    table["conversion"] = table["click"] * (table["f6"] > 0.5)
    log = ulter.read_log(table, feature_columns=["f*"])
    shares = [
        ulter.train(log, ulter.calibrate(log), "linear", label=label).importance["f6"]
        for label in ("click", "mixed", "conversion")
    ]
    assert shares[0] < shares[1] < shares[2]
    with pytest.raises(ulter.DataError, match="no conversion column"):
        ulter.train(simulated(), ulter.Bias.assume(eta=1), label="conversion")


def test_recency_follows_a_change_of_taste():
    flipped = corpus().frame().assign(f1=lambda frame: -frame["f1"])
    old = simulate(corpus(), 9000, prefix="old").merge(flipped)
    new = simulate(corpus(), 3000, start="2026-03-01", seed=1).merge(corpus().frame())
    log, bias = ulter.read_log([old, new], feature_columns=["f*"]), ulter.Bias.assume(eta=1)
    assert true_ndcg(ulter.train(log, bias, "linear")) < 0.8
    assert true_ndcg(ulter.train(log, bias, "linear", half_life_days=7)) > 0.88
    assert true_ndcg(ulter.train(log.latest(20), bias, "linear")) > 0.88


def test_a_warm_start_reaches_the_same_model_in_fewer_passes(monkeypatch):
    solutions = []
    monkeypatch.setattr(
        learners, "solve", lambda *given, **named: solutions.append(solve(*given, **named)) or solutions[-1]
    )
    log, bias = simulated(), ulter.Bias.assume(eta=1)
    fixed = {"C": 30, "clip": 0, "context": False}
    yesterday = ulter.train(log.split(0.05)[0], bias, "svm", **fixed)
    cold, warm = (ulter.train(log, bias, "svm", **fixed, warm_start=start) for start in (None, yesterday))
    assert np.corrcoef(cold.predict(corpus().frame()), warm.predict(corpus().frame()))[0, 1] > 0.999
    assert solutions[2].passes < solutions[1].passes


def test_one_list_shown_to_everyone_and_queries_that_never_repeat():
    for log in (
        simulated(of=corpus(1, 40), designs={"shuffle": 0.5}),
        simulated(4000, of=corpus(4000), repeats=False, designs={"swap": 0.5}),
    ):
        assert true_ndcg(ulter.train(log, ulter.calibrate(log))) > 0.8


def test_stored_trees_score_as_lightgbm_does():
    rng = np.random.default_rng(0)
    X = rng.integers(-3, 4, (2000, 3)).astype(np.float32) / 3
    X[::7, 0] = np.nan
    booster = start_booster(X, {}, label=np.nan_to_num(X, nan=5).prod(axis=1))
    for _ in range(20):
        booster.update()
    inputs = [{"feature": str(column)} for column in range(X.shape[1])]
    terms = [{"edges": [], "values": [0.0], "missing": 0.0}] * len(inputs)
    form = {"inputs": inputs, "terms": terms, "trees": stored_trees(booster)}
    ours = CompiledScorer(form).score_inputs(X)
    np.testing.assert_allclose(scoring.FormScorer(form).score_inputs(X), ours, atol=1e-12)
    np.testing.assert_allclose(ours, booster.predict(X), atol=1e-12)
    assert stored_trees(booster, start=15) == form["trees"][15:]


def with_an_interaction(of):
    """Grades that no sum of single features can follow."""
    return replace(of, grades=np.digitize(of.features[:, 0] * of.features[:, 1], [0.2, 0.8]).astype(float))


@pytest.mark.parametrize(("many_results", "most_leaves"), [(5, 12), (10**9, 31)])
def test_the_trees_of_a_large_log_learn_an_interaction(monkeypatch, many_results, most_leaves):
    monkeypatch.setattr(trees, "MANY_ITEMS", 1000)
    monkeypatch.setattr(trees, "MANY_RESULTS", many_results)
    seen = with_an_interaction(corpus(1000))
    log = simulated(10_000, of=seen, rankers=seen.features[:, 2])
    model = ulter.train(log, ulter.Bias.assume(eta=1), "trees", context=False)
    unseen = with_an_interaction(corpus(500, seed=99))
    assert ndcg(model.predict(unseen.frame()), unseen.grades, unseen.offsets).mean() > 0.9
    assert max(len(tree["leaves"]) for tree in model.trees) == most_leaves


def test_dcg_shares_tied_ranks():
    value = dcg(np.array([5.0, 1, 1]), np.array([1.0, 2, 0]), np.array([0, 3]))
    assert value[0] == pytest.approx(1 + 2 * (1 / np.log2(3) + 1 / np.log2(4)) / 2)


def test_a_small_log_leans_on_the_old_ranker_and_a_large_one_does_not(monkeypatch):
    of = corpus(300, 20)
    strong = weak_ranker(of, quality=0.9)

    def quality(impressions, logger, seed):
        options = {"cutoff": 10, "users": Users(trust=True), "designs": {"shuffle": 0.2}}
        log = simulated(impressions, of=of, rankers=of.features @ logger, seed=seed, **options)
        return true_ndcg(ulter.train(log, ulter.calibrate(log), "linear"), 20)

    unseen = corpus(500, 20, seed=99)
    old = ndcg(unseen.features @ strong, unseen.grades, unseen.offsets).mean()
    assert min(quality(30_000, -strong, seed) for seed in range(2)) > old
    leaning = np.mean([quality(150, strong, seed) for seed in range(10)])
    monkeypatch.setattr("ulter.ranking.learners.linear.PRIOR_FALL", 0)
    assert leaning > np.mean([quality(150, strong, seed) for seed in range(10)]) + 0.01


def test_the_linear_learner_solves_its_stated_ridge_problem():
    table = simulate(corpus(), 3000, designs={}).merge(corpus().frame())
    model = ulter.train(
        ulter.read_log(table, feature_columns=["f*"]), ulter.Bias.assume(eta=1), "linear", preparation="standard"
    )
    table = table.assign(exposure=1 / table["position"], depth=np.log(table["position"]))
    sums = {"click": "sum", "exposure": "sum", "depth": "mean"} | dict.fromkeys(model.features, "first")
    items = table.groupby(["query_id", "doc_id"]).agg(sums)
    mean, spread = items["click"].sum() / items["exposure"].sum(), items[model.features].std(ddof=0)
    weight = items["exposure"] / (items["exposure"] + 1.5 / mean)
    items["relevance"] = items["click"] / items["exposure"]
    items -= items.mul(weight, axis=0).groupby("query_id").sum().div(weight.groupby("query_id").sum(), axis=0)
    X, ridge = items[model.features] / spread, model.parameters["ridge"]
    prior = -0.3 * mean * Ridge(100, fit_intercept=False).fit(X, items["depth"], weight).coef_
    expected = prior + Ridge(ridge, fit_intercept=False).fit(X, items["relevance"] - X @ prior, weight).coef_
    np.testing.assert_allclose([term["slope"] for term in model.terms] * spread, expected, atol=1e-5)


def test_a_handful_of_queries_with_many_clicks_overrule_a_bad_old_ranker():
    few = corpus(5, seed=1)
    log = simulated(20_000, of=few, rankers=-few.features @ weak_ranker(corpus(), quality=0.9))
    model = ulter.train(log, ulter.Bias.assume(eta=1), "linear")
    assert ndcg(model.predict(few.frame()), few.grades, few.offsets).mean() > 0.97
