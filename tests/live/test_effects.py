"""What other queries say about a result, against a known truth. All clicks are simulated."""

import numpy as np
import pytest

from ulter.live.effects import BANDS, ResultEffects, Surprises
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
