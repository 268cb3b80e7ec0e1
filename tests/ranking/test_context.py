"""The context form, and categories with many values. All clicks are simulated."""

import json
from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import polars as pl
import pytest
from scipy.special import expit
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import Ridge

import ulter
from benchmarks.shop import Shop
from tests.helpers import corpus, simulated, true_ndcg
from ulter.features.first_stage import first_stage_ranks, with_first_stage
from ulter.ranks import ndcg, value_of_rank
from ulter.simulation import incumbent, simulate
from ulter.simulation.mishaps import rows_in, with_logged_features

OF = corpus(400)
KNOWN, CURVE = OF.subset(np.arange(300)), ulter.Bias.assume(eta=1)
HIDDEN = incumbent(OF, "hidden")
RANK = value_of_rank(HIDDEN, OF.offsets, np.arange(1.0, 11))
PAGES = OF.frame().assign(first_stage_position=RANK)


def traffic(impressions, seed=0, scores=HIDDEN, **options):
    return simulate(KNOWN, impressions, rankers=scores[:3000], seed=seed, **{"people": 5000, **options})


def trained(table, learner="linear", **options):
    log = ulter.read_log(table, OF.frame())
    return ulter.train(log, ulter.calibrate(log), learner, **options)


@cache
def usual(learner="linear"):
    return trained(traffic(12_000), learner)


def quality(scores, queries=slice(0, 300)):
    chosen = np.arange(400)[queries]
    part = OF.subset(chosen)
    return ndcg(np.asarray(scores)[np.isin(OF.query, chosen)], part.grades, part.offsets).mean()


@pytest.mark.parametrize("learner", ["linear", "svm", "trees"])
def test_context_beats_the_incumbent_on_known_queries_and_keeps_up_on_new_ones(learner):
    model = usual(learner)
    with_context, plain = model.predict(PAGES), model.predict(OF.frame())
    assert quality(with_context) > max(quality(HIDDEN), quality(plain)) + 0.01
    assert quality(with_context, slice(300, None)) > quality(HIDDEN, slice(300, None)) - 0.01
    # Tuning may find that the context form needs no trees.
    assert model.learner == learner
    assert model.context.learner == ("trees" if model.context.trees else "svm" if learner == "svm" else "linear")


@pytest.mark.parametrize("seed", range(3))
def test_with_little_evidence_the_incumbents_order_stands(seed):
    log = ulter.read_log(traffic(30, seed), OF.frame())
    ours = value_of_rank(ulter.train(log, CURVE, "linear").predict(PAGES), OF.offsets, np.arange(1.0, 11))
    assert np.mean(ours == RANK) > 0.85


def test_a_frame_gets_the_form_that_it_has_the_columns_for():
    model = usual()
    plain = trained(traffic(12_000), context=False).predict(PAGES)
    for lacking in ("doc_id", "query_id", "first_stage_position"):
        np.testing.assert_array_equal(model.predict(PAGES.drop(columns=lacking)), plain)
    scores = model.predict(PAGES)
    assert not np.allclose(scores, plain)
    shuffled = PAGES.sample(frac=1, random_state=0)
    np.testing.assert_allclose(model.predict(shuffled), scores[shuffled.index], atol=1e-12)
    np.testing.assert_array_equal(model.predict(pl.from_pandas(PAGES.assign(first_stage_position=RANK - 1))), scores)
    # Two impressions of one query are two lists.
    twice = pd.concat([PAGES[:10].assign(impression_id=1), PAGES[:5].assign(impression_id=2)])
    np.testing.assert_array_equal(model.predict(twice), [*scores[:10], *model.predict(PAGES[:5])])


@pytest.mark.parametrize("learner", ["linear", "trees"])
def test_the_gate_predict_a_saved_file_and_plain_mlflow_give_the_same_scores(learner, tmp_path):
    import mlflow.pyfunc

    from ulter.ops.registry.packaging import package

    model, log = usual(learner), ulter.read_log(traffic(500, 5), OF.frame()).by_logged_order()
    expected = model.predict(PAGES)
    np.testing.assert_allclose(
        model.score_items(log), expected[rows_in(OF, log.frame_of(log.items.candidate))], atol=1e-12
    )
    model.save(tmp_path / "model.json")
    np.testing.assert_array_equal(ulter.Ranker.load(tmp_path / "model.json").predict(PAGES), expected)
    loaded = mlflow.pyfunc.load_model(str(package(model, {}, tmp_path)))
    np.testing.assert_allclose(loaded.predict(PAGES), expected, atol=1e-12)
    np.testing.assert_allclose(loaded.predict(OF.frame()), model.predict(OF.frame()), atol=1e-12)


def test_memory_is_the_shrunk_click_rate_of_its_formula():
    table = traffic(12_000, designs={}).drop(columns="timestamp")
    model = ulter.train(ulter.read_log(table, OF.frame()), CURVE, "linear")
    prior = replace(model, context=replace(model.context, state=None)).predict(PAGES)[:3000]
    row, query = rows_in(OF, table), OF.query[:3000]
    clicks, exposure = np.bincount(row, table["click"]), np.bincount(row, 1 / table["position"])
    k = model.context.parameters["memory"] * exposure.sum() / clicks.sum()
    weight, residual = exposure / (exposure + k), clicks / exposure - prior
    level = (np.bincount(query, weight * residual) / np.bincount(query, weight))[query]
    expected = (clicks + k * (prior + level)) / (exposure + k) - level
    offsets = model.predict(PAGES)[:3000] - prior
    assert np.corrcoef(offsets, expected - prior)[0, 1] > 0.95
    assert np.polyfit(expected - prior, offsets, 1)[0] == pytest.approx(1, abs=0.1)


def test_a_new_result_gets_the_prior_and_is_not_buried():
    fresh = PAGES.assign(doc_id=PAGES["doc_id"].mask(np.arange(4000) % 10 == 3, "new"))[:3000]
    places = value_of_rank(usual().predict(fresh), KNOWN.offsets, np.arange(1.0, 11))
    assert places[3::10].mean() == pytest.approx(5.5, abs=0.4)


@pytest.mark.parametrize("label", ["click", "conversion"])
def test_a_result_is_remembered_across_queries_and_for_conversions(label):
    rng = np.random.default_rng(0)
    appeal, doc = rng.uniform(0, 1, 200), np.concatenate([rng.choice(200, 10, replace=False) for _ in range(3000)])
    of = replace(corpus(3000), doc_ids=doc.astype(str).astype(object), grades=np.full(30_000, 0.5))
    table = simulate(
        replace(of, grades=appeal[doc]) if label == "click" else of, 3000, repeats=False, rankers=rng.random(30_000)
    )
    table["conversion"] = table["click"] * (rng.random(30_000) < appeal[doc[rows_in(of, table)]])
    model = ulter.train(ulter.read_log(table, of.frame()), CURVE, "linear", label=label)
    page = pd.DataFrame(0.0, range(200), of.names).assign(doc_id=range(200), query_id="unseen", first_stage_position=1)
    assert np.corrcoef(model.predict(page), appeal)[0, 1] > 0.65


def test_old_evidence_fades():
    before = simulate(replace(KNOWN, grades=2 - KNOWN.grades), 20_000, start="2025-06-01", prefix="old", designs={})
    log = ulter.read_log([before, simulate(KNOWN, 10_000, designs={})], OF.frame())
    fading, lasting = (ulter.train(log, CURVE, "linear", half_life_days=days) for days in (None, 10_000))
    rank = value_of_rank(incumbent(KNOWN, "weak"), KNOWN.offsets, np.arange(1.0, 11))
    pages = KNOWN.frame().assign(first_stage_position=rank)
    now, ever = (ndcg(model.predict(pages), KNOWN.grades, KNOWN.offsets).mean() for model in (fading, lasting))
    assert now > max(0.8, ever + 0.05)


def test_the_model_keeps_no_text_no_personal_query_and_no_more_than_its_cap(monkeypatch):
    table = traffic(12_000).astype({"query_id": str, "user_id": str})
    table["user_id"] = "person-" + table["user_id"].mask(table["query_id"] == "q7", "alone")
    model = trained(table)
    stored = json.dumps(model.to_dict())
    assert "person-" not in stored and '"q1' not in stored
    anonymised = model.predict(PAGES.assign(impression_id=OF.query, query_id="other"))
    changed = pd.Series(model.predict(PAGES) != anonymised).groupby(OF.query).any()
    assert not changed[7] and changed[:300].sum() == 299
    monkeypatch.setattr("ulter.state.signal.MOST_KEYS", 90)
    assert len(trained(table).context.state["signals"]["memory"]["keys"]) == 90 * 8 * 4 // 3


def test_a_price_counts_against_the_others_on_its_page():
    of = corpus(3000)
    price = np.exp(0.2 * of.features[:, 0] + 3 * np.random.default_rng(0).standard_normal(3000)[of.query])
    cheap = value_of_rank(-price, of.offsets, np.arange(1.0, 11))
    of = replace(of, features=price[:, None], names=["price"], grades=2.0 * (cheap <= 2) + (cheap == 3))
    noise = np.random.default_rng(1).standard_normal(len(price))
    features = of.frame().assign(stars=noise + 0.5 * of.grades)
    table = simulate(of, 3000, repeats=False, rankers=noise, designs={"shuffle": 1}).drop(columns="original_position")
    model = ulter.train(ulter.read_log(table, features), CURVE, "linear")
    assert model.context.needs == ["doc_id", "query_id"]
    plain, in_list = (
        ndcg(model.predict(rows), of.grades, of.offsets).mean() for rows in (features[["price", "stars"]], features)
    )
    assert in_list > 0.95 and in_list > plain + 0.04


@pytest.mark.parametrize("learner", ["linear", "svm"])
def test_categories_with_hundreds_of_values_and_lists_of_them(learner):
    rng, of = np.random.default_rng(0), corpus(3000)
    by_brand, by_tag, brand = rng.normal(size=300), rng.normal(size=100), rng.integers(300, size=30_000)
    tags = [rng.choice(100, count, replace=False) for count in rng.integers(0, 4, 30_000)]
    merit = by_brand[brand] + np.array([by_tag[own].sum() for own in tags])
    of = replace(of, grades=np.digitize(merit, [0, 1.5]).astype(float))
    features = of.frame()[["query_id", "doc_id"]].assign(brand=brand, tags=[[f"t{tag}" for tag in own] for own in tags])
    table = simulate(of.subset(np.arange(2500)), 25_000, rankers=rng.random(25_000))
    model = ulter.train(ulter.read_log(table, features, categorical=["brand", "tags"]), CURVE, learner)
    unseen, rows = of.subset(np.arange(2500, 3000)), features[25_000:]
    assert len(model.effects["brand"]) > 250 and len(model.effects["tags"]) > 60
    for frame in (rows, rows.assign(first_stage_position=1), rows.assign(tags=rows["tags"].str.join("|"))):
        assert ndcg(model.predict(frame), unseen.grades, unseen.offsets).mean() > 0.93
    np.testing.assert_allclose(model.for_engines().predict(rows[:200]), model.predict(rows[:200]))


@pytest.mark.parametrize("told_by", ["first_stage_position", "model_version", "its scores"])
@pytest.mark.parametrize("form", ["context", "features-only"])
def test_the_first_stages_rank_is_not_confused_with_our_own_order(told_by, form):
    champion = usual()
    live = champion.predict(PAGES if form == "context" else OF.frame())
    before, after = traffic(12_000), traffic(3000, 1, live, start="2026-01-12", prefix="live", days=3)
    table = pd.concat([before.assign(model_version=0), after.assign(model_version=1)], ignore_index=True)
    table["first_stage_position"] = RANK[rows_in(OF, table)]
    table = table.drop(columns=[name for name in ("first_stage_position", "model_version") if name != told_by])
    log = with_first_stage(ulter.read_log(table, OF.frame()), lambda: [champion]).by_logged_order()
    np.testing.assert_array_equal(first_stage_ranks(log), RANK[rows_in(OF, log.frame_of(log.items.candidate))])


def test_a_champion_that_was_never_deployed_leaves_the_logged_order_as_the_first_stage():
    improved = traffic(3000, 1, OF.grades + 0.1 * HIDDEN, start="2026-01-12", prefix="later", days=3)
    log = with_first_stage(ulter.read_log([traffic(12_000), improved], OF.frame()), lambda: [usual()])
    assert np.mean(log.versions != 0) < 0.01


def test_features_logged_with_each_impression_are_remembered_as_well():
    log = ulter.read_log(with_logged_features(traffic(12_000), OF), feature_columns=["f*"])
    model = ulter.train(log, ulter.calibrate(log), "linear")
    assert quality(model.predict(PAGES)) == pytest.approx(quality(usual().predict(PAGES)), abs=0.006)


@pytest.mark.parametrize("regressor", [Ridge(), HistGradientBoostingRegressor(max_iter=40, max_depth=3)], ids=repr)
def test_any_regressor_learns_from_corrected_clicks(regressor):
    past, recent = simulated(12_000).split()
    model = ulter.train(past, CURVE, regressor)
    assert true_ndcg(model) > 0.87 and not hasattr(regressor, "n_features_in_")
    verdict = ulter.compare(model, None, past.joined(recent), CURVE)
    assert verdict.promote and verdict.impressions == recent.impressions
    assert ulter.study(past.joined(recent), learner=regressor).verdict.promote


@pytest.mark.parametrize("learner", ["linear", "svm", "trees", "naive", "position"])
def test_contributions_sum_to_the_score_in_both_forms(learner):
    model = usual(learner)
    for frame in (PAGES, PAGES[OF.names]):
        parts, has_context = model.explain(frame), model.context and frame is PAGES
        np.testing.assert_allclose(parts.sum(axis=1), model.predict(frame), atol=1e-10)
        assert set(parts) - set(OF.names) == {"(rest)", *(["(memory)", "first_stage_position"] if has_context else [])}
        assert parts["(rest)"].nunique() == 1
    if learner == "linear":  # with no trees, changing a feature changes its own part alone
        change = model.explain(PAGES[OF.names].assign(f1=0.0)) - model.explain(PAGES[OF.names])
        assert change.columns[change.any()].tolist() == ["f1"]


def test_strong_features_and_a_weak_first_stage_leave_the_context_form_level():
    behind = []
    for seed in range(20, 26):
        shop = Shop(seed, error=30)
        shop.appeal = expit(0.7 * shop.features["match"] + 0.5 * shop.features["rating"] - 1.4)
        log = shop.read(shop.browse(4000))
        forms = ulter.train(log, ulter.calibrate(log), "linear").forms
        gains = {name: shop.true_gain(shop.order_of(form)) for name, form in forms.items()}
        behind.append(gains["features-only"] - gains["context"])
    assert np.mean(behind) < 0.01


@pytest.mark.parametrize("seed", range(2))
def test_memory_fades_faster_on_a_site_whose_appeal_keeps_changing(seed):
    of, rng = corpus(30), np.random.default_rng(seed)

    def half_life(changes):
        days, grades = [], of.grades
        for day in range(0, 30, 3):
            grades = np.where(rng.random(len(grades)) < changes, rng.permutation(grades), grades)
            start = str(np.datetime64("2026-01-01") + day)
            days.append(simulate(replace(of, grades=grades), 2000, start=start, days=3, prefix=f"{day}-", seed=day))
        model = ulter.train(ulter.read_log(pd.concat(days), of.frame()), CURVE, "linear")
        return model.context.state["signals"]["memory"]["settings"]["half_life_days"]

    assert half_life(changes=0) == 30
    assert half_life(changes=0.25) < 30
