"""A log that keeps a sample of its impressions, with sample_weight, gives what the whole log would."""

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import POSITIONS, Lookup, corpus
from ulter.features.leaks import find_leaks
from ulter.ranks import dcg
from ulter.simulation import Users, simulate, synthetic_corpus, weak_ranker

OF = corpus(400)
LOGGER = OF.features @ weak_ranker(OF)
BETTER = OF.grades + 0.8 * np.random.default_rng(0).standard_normal(len(LOGGER))
SELDOM = 0.3  # of clicks are kept, so that most impressions have none, as on real sites
RELEVANCE = SELDOM * (0.1 + 0.9 * OF.grades / 2)


def whole(impressions, seed, of=OF, **options):
    table = simulate(of, impressions, seed=seed, **{"designs": {"swap": 0.3}, "rankers": LOGGER, **options})
    return table.assign(click=table["click"] * (np.random.default_rng(seed).random(len(table)) < SELDOM))


def thinned(table, seed):
    """Every impression with a click, and a tenth of the others."""
    impression = table["impression_id"].cat.codes.to_numpy()
    clicked = np.bincount(impression, table["click"]) > 0
    kept = clicked | (np.random.default_rng([seed, 1]).random(len(clicked)) < 0.1)
    return table.assign(sample_weight=np.where(clicked, 1, 10)[impression])[kept[impression]]


def log_error(bias):
    return np.log(bias.alpha[0, 1:] * POSITIONS[1:]).mean()


def covers(bias):
    curve = bias.to_frame()[1:]
    return ((curve["low"] <= 1 / POSITIONS[1:]) & (curve["high"] >= 1 / POSITIONS[1:])).mean()


def test_the_curve_the_lift_and_their_intervals_hold_the_truth():
    truth = (dcg(BETTER, RELEVANCE, OF.offsets) - dcg(LOGGER, RELEVANCE, OF.offsets)).mean()
    found = []
    for seed in range(30):
        past, recent = ulter.read_log(thinned(whole(20_000, seed), seed), OF.frame()).split(0.4)
        bias = ulter.calibrate(past)
        verdict = ulter.compare(Lookup(OF, BETTER), None, recent, bias)
        assert not bias.blocking
        assert bias.trust != "measured"
        found.append((log_error(bias), covers(bias), verdict.lift, verdict.low <= truth <= verdict.high))
    error, curve_covers, lift, lift_covers = np.mean(found, axis=0)
    assert abs(error) < 0.04
    assert 0.9 < curve_covers < 0.995
    assert lift == pytest.approx(truth, rel=0.08)
    assert lift_covers >= 0.86


@pytest.mark.parametrize(
    ("queries", "designs", "method"),
    [(400, {}, "harvest"), (5000, {}, "harvest"), (400, {}, "em"), (400, {"shuffle": 0.5}, "randomized")],
)
def test_other_methods_find_the_curve_of_a_sampled_log(queries, designs, method):
    of = corpus(queries)
    rankers = {name: of.features @ weak_ranker(of, quality=0.7, seed=seed) for seed, name in enumerate("ab")}
    found = []
    for seed in range(10):
        table = thinned(whole(20_000, seed, of, rankers=rankers, designs=designs), seed)
        bias = ulter.calibrate(ulter.read_log(table), method, trust=False)
        assert not bias.blocking
        found.append([log_error(bias), covers(bias)])
    error, coverage = np.mean(found, axis=0)
    assert abs(error) < 0.08
    assert coverage > 0.88


def test_the_regression_on_features_finds_the_curve_of_a_sampled_log():
    of, found = synthetic_corpus(6000, 10, 2), []
    for seed in range(10):
        # What the ranker knows beyond the features is noise, as the method assumes.
        scores = of.features @ weak_ranker(of) + np.random.default_rng([seed, 2]).standard_normal(len(of.grades))
        table = thinned(whole(6000, seed, of, rankers=scores, designs={}, repeats=False), seed)
        bias = ulter.calibrate(ulter.read_log(table, of.frame()), "em")
        assert "regressed" in bias.reason
        found.append([log_error(bias), covers(bias)])
    error, coverage = np.mean(found, axis=0)
    assert abs(error) < 0.08
    assert coverage > 0.88


def test_weights_are_not_extra_evidence():
    table = whole(20_000, 0, people=3000)
    found = []
    for weight in (1, 50):
        log = ulter.read_log(table.assign(sample_weight=weight), OF.frame())
        bias = ulter.calibrate(log)
        verdict = ulter.compare(Lookup(OF, BETTER), None, log, bias)
        figures = [verdict.low, verdict.high, verdict.effective_clicks, bias.feedback(log).exposure.sum()]
        found.append([*bias.to_frame()["high"], *bias.trust_bound, *(check.size for check in bias.findings), *figures])
    np.testing.assert_allclose(*found, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_feedback_the_planner_and_the_leak_guard_see_the_whole_log(seed):
    table, bias = whole(100_000, seed), ulter.Bias.assume(eta=1)
    full, part = (ulter.read_log(rows, OF.frame().assign(grade=OF.grades)) for rows in (table, thinned(table, seed)))
    feedback = bias.feedback(part)
    truth = Lookup(OF, RELEVANCE).predict(part.frame_of(feedback.candidate))
    assert np.average(feedback.relevance, weights=feedback.exposure) == pytest.approx(
        np.average(truth, weights=feedback.exposure), rel=0.04
    )
    plans = [ulter.plan(log, eta=1).table[["impressions", "share"]] for log in (full, part)]
    np.testing.assert_allclose(*plans, rtol=0.08)
    assert not find_leaks(*part.split(), bias)
    leaky = ulter.read_log(thinned(table.assign(dwell=3.0 * table["click"]), seed), feature_columns=["dwell"])
    assert "dwell" in find_leaks(leaky, bias=bias)


@pytest.mark.parametrize("seed", range(3))
def test_trust_bias_and_cascades_are_still_found(seed):
    trusting = thinned(whole(200_000, seed, users=Users(trust=True), designs={"shuffle": 0.5}), seed)
    bias = ulter.calibrate(ulter.read_log(trusting, OF.frame()))
    assert bias.trust == "measured"
    assert not bias.blocking
    assert np.mean(bias.alpha[0] / Users(trust=True).propensity(POSITIONS)) == pytest.approx(1, abs=0.2)
    stopping = whole(30_000, seed, users=Users(eta=0, cascade=0.9))
    full, part = (ulter.calibrate(ulter.read_log(table)) for table in (stopping, thinned(stopping, seed)))
    assert part.click_model == "cascade"
    assert part.leaving == pytest.approx(full.leaving, abs=0.05)


@pytest.mark.parametrize("seed", range(3))
def test_keeping_all_randomised_traffic_and_a_sample_of_the_rest_raises_no_alarm(seed):
    table = simulate(OF, 60_000, users=Users(conversion=0.3), designs={"swap": 0.05}, skew=1.0, seed=seed)
    ordinary = table["intervention"] == "none"
    kept = ~ordinary | (table["impression_id"].cat.codes % 20 == 0)
    log = ulter.read_log(table.assign(sample_weight=np.where(ordinary, 20, 1))[kept], OF.frame())
    bias, full = (ulter.calibrate(one, label="mixed", trust=False) for one in (log, ulter.read_log(table)))
    # A swap really does bring the top some clicks that never convert, so the whole log may note that too.
    assert not bias.blocking
    assert {found.name for found in bias.findings if found.significant} <= {"conversion"}
    assert [found.size for found in bias.findings] == pytest.approx([found.size for found in full.findings], abs=0.1)
    pd.testing.assert_frame_equal(bias.to_frame(), full.to_frame(), rtol=1e-4)
