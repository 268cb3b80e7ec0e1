"""Bots and wrong clocks. All clicks are simulated."""

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import POSITIONS, corpus
from ulter.logs.screening import BUSY_AND_UNLIKE, CLICKS_EVERYTHING, WRONG_CLOCK
from ulter.simulation import simulate
from ulter.simulation.mishaps import rows_in, with_bots, with_wrong_clocks


def traffic(seed, impressions=8000, **options):
    return simulate(corpus(), impressions, seed=seed, **{"designs": {"shuffle": 0.5}, "people": 3000, **options})


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(
    ("share", "chance", "ids"), [(0.02, 1, 3), (0.3, 1, 1), (0.03, 1, 5000), (0.04, 0.7, 20), (0.11, 0.1, 1)]
)
def test_bots_are_counted_and_do_not_bend_the_curve(share, chance, ids, seed):
    table = with_bots(traffic(seed), share, chance, ids=ids, seed=seed)
    log, is_bot = ulter.read_log(table), table["user_id"].str.startswith("bot")
    assert sum(log.accounting.set_aside.values()) == is_bot.sum() and log.accounting.lost_share == 0
    np.testing.assert_allclose(ulter.calibrate(log).alpha, ulter.calibrate(ulter.read_log(table[~is_bot])).alpha)
    np.testing.assert_allclose(ulter.calibrate(log).alpha[0], 1 / POSITIONS, rtol=0.25)


def test_impressions_that_click_everything_go_even_without_user_ids():
    table = with_bots(traffic(0), 0.02)
    log = ulter.read_log(table.drop(columns="user_id"))
    assert log.accounting.set_aside == {CLICKS_EVERYTHING: (table["user_id"] == "bot0").sum()}


@pytest.mark.parametrize("share", [0.02, 0.11, 0.6])
def test_one_id_that_clicks_by_a_useless_feature_is_set_aside(share):
    table = traffic(1)
    taste = 0.9 * (corpus().features[rows_in(corpus(), table), 5] > 0.3) / table["position"]
    log = ulter.read_log(with_bots(table, share, taste), corpus().frame())
    assert log.accounting.set_aside[BUSY_AND_UNLIKE] == pytest.approx(share * len(table), rel=0.2)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(("name", "share"), [("anonymous", 0.4), ("Guest", 0.95), ("web-shop", 0.4), ("all", 1.0)])
def test_a_shared_id_is_kept(name, share, seed):
    table = with_bots(traffic(seed), share, seed=seed).assign(click=traffic(seed)["click"]).replace("bot0", name)
    assert not ulter.read_log(table, corpus().frame()).accounting.set_aside


def test_a_named_shared_id_is_kept_however_it_clicks():
    table = with_bots(traffic(0), 0.4, 0.02).replace("bot0", "anonymous")
    assert not ulter.read_log(table).accounting.set_aside


def test_a_site_with_few_users_or_many_clicks_loses_nobody():
    assert not ulter.read_log(traffic(0, people=8)).accounting.set_aside
    keen = traffic(0)
    keen["click"] = np.random.default_rng(0).random(len(keen)) < 0.7
    assert not ulter.read_log(keen).accounting.set_aside


@pytest.mark.parametrize(
    ("share", "days"), [(0.015, 365), (0.015, 30), (0.015, -3650), (0.12, 365), (0.0005, 2_900_000)]
)
def test_wrong_clocks_move_neither_the_holdout_nor_the_window(share, days):
    right = traffic(0, 6000, days=20)
    table = with_wrong_clocks(right, share, days)
    log, sound = ulter.read_log(table), ulter.read_log(table[table["timestamp"] == right["timestamp"]])
    assert log.accounting.set_aside == {WRONG_CLOCK: len(table) - len(sound)}
    for window in (lambda whole: whole.split(0.5, max_days=7)[1], lambda whole: whole.latest(3)):
        np.testing.assert_array_equal(np.sort(window(log)["key"]), np.sort(window(sound)["key"]))


def test_one_wrong_clock_in_a_quiet_log():
    table = simulate(corpus(), 1000, days=100)
    table.loc[:9, "timestamp"] += pd.Timedelta(days=900)
    log = ulter.read_log(table)
    assert log.split(0.2, max_days=7)[1].impressions == 70 and log.latest(30).impressions == 301


def test_clocks_that_are_wrong_at_random_or_stuck_in_1970():
    table = traffic(0)
    impression = table["impression_id"].cat.codes
    table["timestamp"] += pd.to_timedelta((impression % 50 == 0) * (impression % 367), "D")
    table.loc[impression == 7, "timestamp"] = pd.Timestamp(0)
    log = ulter.read_log(table)
    assert "2026-01-01" <= log.period < "2026-01-02" and log.split(0.2, max_days=7)[1].impressions > 1550


def test_a_pause_a_quiet_start_and_a_last_hour_are_no_wrong_clocks():
    parts = [("2026-01-01", 40, 20), ("2026-01-21", 6000, 20), ("2026-02-24", 600, 2), ("2026-02-26", 3, 0.05)]
    tables = [traffic(0, size, start=start, days=days, prefix=start) for start, size, days in parts]
    assert not ulter.read_log(tables).accounting.set_aside
