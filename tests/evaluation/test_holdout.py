"""How long the holdout is, night after night. All clicks are simulated."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.config import study_settings
from ulter.simulation import Users, simulate
from ulter.studies import Precedent, Study

OF = corpus(100)


def until(day, daily=1500, **options):
    clicks = simulate(OF, 80 * daily, days=80, people=5000, **options)
    return ulter.read_log(clicks[clicks["timestamp"] < pd.Timestamp("2026-01-01") + pd.Timedelta(days=day)], OF.frame())


def days_held_out(log, champion, **settings):
    recent = Study(log, study_settings(settings), Precedent(champion)).recent
    return round(np.ptp(recent.times) / 86_400e6)


@pytest.fixture(scope="module")
def champion():
    """It was judged on days 34 to 40."""
    return ulter.study(until(40), learner="linear").model


@pytest.mark.parametrize(("day", "expected"), [(40, 7), (41, 2), (46, 4), (60, 7)])
def test_the_holdout_is_a_third_of_what_a_champion_with_memory_has_not_seen(champion, day, expected):
    assert days_held_out(until(day), champion) == expected


def test_the_holdout_is_a_week_where_no_memory_goes_stale(champion):
    log = until(41)
    assert days_held_out(log, None) == days_held_out(log, replace(champion, context=None)) == 7
    assert days_held_out(log, champion, context=False) == days_held_out(log, champion, holdout_days=7) == 7


def test_a_short_holdout_still_has_enough_clicks_and_conversions(champion):
    log = until(41)
    daily = log.clicks / 41
    assert days_held_out(log, champion, min_effective_clicks=3.5 * daily / 10) == 4
    buying = until(41, users=Users(conversion=0.05))
    daily = buying.rows().conversion.sum() / 41
    assert days_held_out(buying, champion, min_effective_clicks=4.5 * daily / 4) == 5
    assert days_held_out(buying, champion, min_effective_clicks=1, label="conversion") == 7


@pytest.mark.parametrize("seed", range(3))
def test_a_change_in_appeal_reaches_the_champion_within_days(champion, seed):
    grades = np.where(OF.query % 2, np.random.default_rng(seed).permutation(OF.grades), OF.grades)
    before = simulate(OF, 15_000, days=40, people=5000, seed=seed)
    since = simulate(replace(OF, grades=grades), 6000, start="2026-02-10", days=4, people=5000, prefix="n", seed=seed)
    log = ulter.read_log([before, since], OF.frame())
    assert ulter.study(log, champion, learner="linear").verdict.promote
    assert not ulter.study(log, champion, learner="linear", holdout=0.5, holdout_days=7).verdict.promote
