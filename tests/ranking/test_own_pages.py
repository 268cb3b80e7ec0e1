"""Training on pages whose results our own memory chose from many candidates. All clicks are simulated."""

from functools import cache

import numpy as np
import pandas as pd
import pytest
from scipy.special import expit

import ulter
from ulter.bias.label import CLICKS
from ulter.ranking.context import query_lists

QUERIES, CANDIDATES, SHOWN, PAGES = 24, 30, 8, 8000
SEEDS = range(3)


@cache
def site(seed, *, is_bent=False):
    """Every candidate with its true appeal, and the clicks. Part of the appeal is in no feature."""
    rng = np.random.default_rng(seed)
    shape = QUERIES, CANDIDATES
    first, second, third, hidden = rng.standard_normal((4, *shape))
    from_features = 1 - 1.5 * np.abs(first) if is_bent else 0.6 * first
    appeal = expit(-2.5 + from_features + 0.8 * hidden)
    query, rank = np.indices(shape)
    columns = {"query_id": query, "doc_id": CANDIDATES * query + rank, "first_stage_position": rank + 1}
    columns |= {"f1": first, "f2": second, "f3": third, "appeal": appeal}
    candidates = pd.DataFrame({name: values.ravel() for name, values in columns.items()})

    # Memory is stood in for by a noisy view of the appeal. The control group gets the first stage's order.
    asked = rng.integers(QUERIES, size=PAGES)
    in_control = rng.random(PAGES) < 0.1
    believed = np.log(appeal[asked]) + 0.5 * rng.standard_normal((PAGES, CANDIDATES))
    shown = np.where(in_control[:, None], np.arange(SHOWN), np.argsort(-believed, axis=1)[:, :SHOWN])
    is_swapped = rng.random(PAGES) < 0.2
    other = rng.integers(SHOWN, size=PAGES) * is_swapped
    original = np.tile(np.arange(SHOWN), (PAGES, 1))
    original[np.arange(PAGES), other] = 0
    original[:, 0] = other

    page = np.repeat(np.arange(PAGES), SHOWN)
    rows = CANDIDATES * asked[page] + np.take_along_axis(shown, original, axis=1).ravel()
    clicks = candidates.iloc[rows].assign(
        impression_id=page,
        timestamp=pd.Timestamp("2026-01-01") + pd.to_timedelta(page, "s"),
        position=np.tile(np.arange(1, SHOWN + 1), PAGES),
        original_position=original.ravel() + 1,
        intervention=np.where(is_swapped[page], "swap", "none"),
        model_version=np.where(in_control[page], 0, 1),
    )
    clicks["click"] = (rng.random(len(clicks)) < clicks.pop("appeal") / clicks["position"]).astype(int)
    return candidates, clicks.reset_index(drop=True)


def read(clicks):
    return ulter.read_log(clicks, feature_columns=["f1", "f2", "f3"])


def trained(clicks, learner):
    log = read(clicks)
    return ulter.train(log, ulter.calibrate(log), learner)


@pytest.mark.parametrize("seed", SEEDS)
def test_the_lead_of_what_memory_put_on_top_is_not_taken_for_an_error_in_the_curve(seed):
    correction = trained(site(seed)[1], "linear").context.state["correction"]
    assert np.ptp(correction["position_errors"]) < 0.03


@pytest.mark.parametrize("seed", SEEDS)
def test_trees_are_not_grown_only_to_know_the_shown_results_by_their_features(seed):
    model = trained(site(seed)[1], "trees")
    untried = site(seed + 100)[0]
    scores = model.predict(untried.assign(doc_id="new"))
    assert np.corrcoef(scores, untried["f1"])[0, 1] > 0.8


@pytest.mark.parametrize("seed", SEEDS)
def test_trees_rank_untried_results_where_a_line_cannot(seed):
    model = trained(site(seed, is_bent=True)[1], "trees")
    untried = site(seed + 100, is_bent=True)[0]
    scores = model.predict(untried.assign(doc_id="new"))
    assert np.corrcoef(scores, -untried["f1"].abs())[0, 1] > 0.6


def merged(clicks):
    log = read(clicks)
    feedback = ulter.Bias.assume(eta=1).feedback(log, CLICKS)
    return log, query_lists.by_query(feedback, log.candidates)


def test_merging_a_querys_pages_keeps_each_results_clicks_and_exposure():
    clicks = site(0)[1]
    _, feedback = merged(clicks)
    by_result = clicks.assign(exposure=1 / clicks["position"]).groupby("doc_id")[["click", "exposure"]].sum()
    assert len(feedback.unit) == QUERIES
    np.testing.assert_allclose(np.sort(feedback.exposure), np.sort(by_result["exposure"]), rtol=1e-5)
    rates = by_result["click"] / by_result["exposure"]
    np.testing.assert_allclose(np.sort(feedback.relevance), np.sort(rates), rtol=1e-5)


def test_a_query_whose_features_never_repeat_gets_lists_of_bounded_length_in_any_order_of_the_rows():
    clicks = site(0)[1].assign(query_id="home")
    clicks["f2"] = np.random.default_rng(0).random(len(clicks))
    log, feedback = merged(clicks)
    assert len(feedback) == clicks["f2"].astype("float32").groupby(clicks["doc_id"]).nunique().sum()
    assert np.diff(feedback.offsets).max() <= query_lists.LONGEST_LIST
    other_log, other = merged(clicks[::-1])
    np.testing.assert_array_equal(log.candidates.key[feedback.candidate], other_log.candidates.key[other.candidate])
