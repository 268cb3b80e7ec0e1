"""How deep the gate judges. All clicks are simulated."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import ulter
from benchmarks.shop import Shop

CURVE = ulter.Bias.assume(eta=1)


def by_features(rows):
    return 0.65 * rows["match"] + 0.45 * rows["rating"]


def swapped_within_the_top_ten(clicks):
    """As the service does by default."""
    swapped_deeper = clicks.query("position == 1 and original_position > 10")["impression_id"]
    return clicks[~clicks["impression_id"].isin(swapped_deeper)].copy()


def ten_of_thirty_shown(seed):
    shop = Shop(seed, error=3, results=30)
    clicks = swapped_within_the_top_ten(shop.browse(10_000, swapped=0.3))
    clicks["click"] *= clicks["position"] <= 10
    return shop, shop.read(clicks)


@cache
def studied():
    shop, log = ten_of_thirty_shown(0)
    return shop, log, ulter.study(log)


@pytest.mark.parametrize("seed", range(3))
def test_results_that_were_never_shown_are_no_evidence(seed):
    _, log = ten_of_thirty_shown(seed)
    verdict = ulter.compare(by_features, None, log, ulter.calibrate(log))
    assert (verdict.outcome, verdict.depth, verdict.confidence) == ("better", 10, 0.95)


def test_a_study_promotes_to_the_depth_that_people_see():
    _, _, study = studied()
    assert study.verdict.promote
    assert study.model.rerank_depth == 10


def test_the_gate_scores_the_order_that_the_service_gives():
    shop, log, study = studied()
    lists = log.by_logged_order()
    scored = lists.frame_of(lists.items.candidate).assign(score=study.model.score_items(lists, 10))
    judged = scored[scored["query_id"] == "0"].sort_values("score", ascending=False)
    results = shop.feature_table().query("query_id == 0").drop(columns="query_id")
    page = ulter.Reranker(study.model).rerank(results, impression_id="a", query_id="0")
    assert [str(result["doc_id"]) for result in page.results] == judged["doc_id"].tolist()


def test_the_champion_is_judged_at_its_own_depth():
    _, log, study = studied()
    verdict = ulter.compare(study.model, replace(study.model, rerank_depth=2), log, study.bias, form="context")
    assert verdict.low > 0


@pytest.mark.parametrize("seed", range(3))
def test_a_gain_in_the_top_ten_alone_passes_to_that_depth_at_a_stricter_level(seed):
    shop = Shop(seed, error=30, results=100)
    log = shop.read(swapped_within_the_top_ten(shop.browse(20_000, swapped=0.8)))

    def good_only_on_top(rows):
        rank = rows["doc_id"].astype(int) % 100 + 1
        return np.where(rank <= 10, by_features(rows), 3 - by_features(rows))

    verdict = ulter.compare(good_only_on_top, None, log, ulter.calibrate(log))
    assert (verdict.outcome, verdict.depth) == ("better", 10)
    assert verdict.confidence == pytest.approx(0.995)


def test_a_model_with_no_gain_passes_at_no_depth():
    shops = [Shop(seed, results=50) for seed in range(3)]
    verdicts = [ulter.compare("unrelated", None, shop.read(shop.browse(2000)), CURVE) for shop in shops]
    assert not any(verdict.promote for verdict in verdicts)
