"""What other queries say about a result, against a known truth. All clicks are simulated."""

import numpy as np
import pytest

from ulter.live.effects import BANDS, DepthEffects, ResultEffects, Surprises
from ulter.scoring import pair_keys
from ulter.state.correction import Showings
from ulter.state.feed import Forecast, PageShown

DOCS = np.array([11, 12, 13], np.uint64)
APPEAL = np.array([0.5, 0.3, 0.1])
PRIOR, STRENGTH = 0.3, 10.0


def effects_after(queries, seed):
    """Each query shows the three results at the top 60 times, and its forecasts follow its own memory."""
    rng = np.random.default_rng(seed)
    effects = ResultEffects()
    for query in queries:
        clicks = np.zeros(3)
        for shown in range(60):
            share = np.full(3, STRENGTH / (STRENGTH + shown))
            forecast = Forecast(np.zeros(3, np.intp), (clicks + STRENGTH * PRIOR) / (shown + STRENGTH), share)
            page = PageShown("p", 0, query, "", DOCS, np.ones(3), forecast=forecast)
            clicked = (rng.random(3) < APPEAL).astype(float)
            showings = Showings(np.full(3, query, np.uint64), DOCS, clicked, np.ones(3), np.zeros(3, np.int64))
            effects.update(Surprises.of([page], showings), np.zeros(BANDS))
            clicks += clicked
    return effects


def read(effects, query):
    return effects.read(DOCS, pair_keys(np.full(3, query, np.uint64), DOCS), STRENGTH)


@pytest.mark.parametrize("seed", range(3))
def test_a_new_query_gets_most_of_what_the_others_have_shown(seed):
    found = read(effects_after(range(1, 21), seed), query=99)
    np.testing.assert_allclose(found, APPEAL - PRIOR, atol=0.06)


def test_a_querys_own_clicks_are_not_counted_twice():
    np.testing.assert_allclose(read(effects_after([1], 0), query=1), 0, atol=1e-12)


def effect_of_deep_results(appeal, seed):
    """Both bands are forecast at PRIOR, which is right for the shallow one."""
    band = np.tile([0, 1], 5000)
    clicked = np.random.default_rng(seed).random(len(band)) < np.array([PRIOR, appeal])[band]
    ids, ones = np.ones(len(band), np.uint64), np.ones(len(band))
    page = PageShown("p", 0, 1, "", ids, ones, forecast=Forecast(band, PRIOR * ones, ones))
    effects = DepthEffects()
    effects.update(Surprises.of([page], Showings(ids, ids, clicked.astype(float), ones, np.zeros(len(band), np.int64))))
    return effects.by_band(PRIOR)[1]


@pytest.mark.parametrize("seed", range(3))
def test_deep_results_are_held_down_if_they_are_junk_and_not_if_they_are_a_little_overrated(seed):
    assert effect_of_deep_results(0.0, seed) < -0.7 * PRIOR
    assert effect_of_deep_results(0.9 * PRIOR, seed) == pytest.approx(0, abs=0.005)
