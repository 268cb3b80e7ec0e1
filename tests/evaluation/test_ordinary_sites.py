"""The verdict on simulated shops whose visitors do not follow the click model. Their true clicks are known exactly."""

from dataclasses import replace

import numpy as np
import pytest

import ulter
from benchmarks import sites
from benchmarks.shop import Shop

SEEDS = range(200, 204)


@pytest.mark.parametrize(
    "site", ["Eye-catching results, in no feature", "Faked clicks, with no user ids", "A sale in the last three days"]
)
def test_a_gain_that_is_not_real_is_not_promoted(site):
    nights = [sites.night(sites.SITES[site], seed) for seed in SEEDS]
    assert np.mean([night.true_gain for night in nights]) < 0
    assert sum(night.promoted for night in nights) <= 1


def test_a_model_gains_once_faked_clicks_are_set_aside():
    assert min(sites.night(sites.SITES["Faked clicks"], seed).true_gain for seed in SEEDS[:2]) > 0


def test_an_honest_gain_is_promoted():
    assert sum(sites.night(sites.SITES["Clean"], seed).promoted for seed in SEEDS) >= 3


@pytest.mark.parametrize("site", ["People who stop", "One click a page", "Trust bias", "A guessed curve"])
def test_the_headlines_range_holds_the_truth(site):
    assert sum(bool(sites.night(sites.SITES[site], seed).covered) for seed in SEEDS) >= 3


def test_the_queries_that_are_named_as_losers_truly_lose():
    named = [truly for seed in SEEDS[:2] for truly in sites.named_losers(seed)]
    assert len(named) >= 2
    assert np.mean(named) >= 0.8


def test_results_that_never_repeat_are_tested_too():
    """Every page has a query of its own, so only the feature can say which results catch the eye."""
    shop = Shop(0, error=0.5, queries=100_000)
    shop.traffic[:] = 1 / len(shop.traffic)
    shop.add_pictures(logged=True)
    result = ulter.study(shop.read(shop.browse(30_000, swapped=0.3)), learner="linear", trust=False)
    verdict = result.verdict.forms["context"]
    assert shop.true_gain(shop.order_of(result.model)) < 0
    assert verdict.low > 0
    assert not verdict.promote
    assert "when a random draw lifts them" in verdict.reasons[0]


def test_the_first_stage_stays_a_rival_when_a_bad_champion_has_ordered_the_whole_log():
    shop = Shop(0, error=0.3)
    noise = shop.rng.standard_normal(shop.shape)
    champion, challenger = (shop.appeal + size * noise for size in (2.0, 0.25))
    log = shop.read(shop.browse(20_000, swapped=0.3, live=np.argsort(-champion, axis=1)))
    past, recent = log.split(0.5)
    models = [lambda rows, own=own: own.ravel()[rows["doc_id"].astype(int)] for own in (challenger, champion)]
    verdict = ulter.compare(*models, recent, ulter.calibrate(past))
    assert verdict.over_logged.low > 0
    assert verdict.outcome == "worse"
    assert "the first stage" in verdict.reasons[0]
    assert verdict.champion_is_losing
    _, low, high = verdict.changes_over_first_stage[0].relative
    assert low <= shop.true_gain(np.argsort(-challenger, axis=1)) <= high


def test_no_percentage_is_given_without_a_sound_curve():
    shop = Shop(0)
    past, recent = shop.read(shop.browse(4000)).split()
    bias = ulter.calibrate(past)
    failed = replace(bias, findings=[replace(bias.findings[0], size=1.0, significant=True)])
    assert ulter.compare("match", None, recent, bias).changes
    for curve in (None, failed):
        verdict = ulter.compare("match", None, recent, curve)
        assert verdict.changes == []
        assert verdict.no_size_because
