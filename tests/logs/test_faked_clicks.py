"""Searches that were faked for one seller. All clicks are simulated."""

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.arrays import hash_text
from ulter.logs.screening import FAKED
from ulter.simulation import Users, simulate
from ulter.simulation.mishaps import rows_in, with_faked_searches

SITE = corpus(queries=30)
SEEDS = range(3)


def traffic(seed, **options):
    return simulate(SITE, 6000, seed=seed, **{"people": 8000, "users": Users(eta=1.5, noise=0.05), **options})


def is_the_sellers(table):
    """The seller has one of the worst results of each of ten queries."""
    grades = pd.Series(SITE.grades)
    worst = grades.groupby(SITE.query).idxmin()[:10]
    return np.isin(rows_in(SITE, table), worst)


def kept(table):
    log = ulter.read_log(table)
    return table[np.isin(hash_text(table["impression_id"]), log["key"])]


def sellers_clicks(table):
    return table["click"][is_the_sellers(table)].sum()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("ids", [None, 40])
def test_most_faked_clicks_are_set_aside_whether_or_not_their_ids_are_used_again(seed, ids):
    honest = traffic(seed)
    faked = with_faked_searches(honest, 0.1, is_the_sellers(honest), ids=ids, seed=seed)
    added = sellers_clicks(faked) - sellers_clicks(honest)
    assert added > 150
    assert abs(sellers_clicks(kept(faked)) - sellers_clicks(honest)) < 0.4 * added


def test_faked_searches_are_counted_and_do_not_count_as_lost_data():
    honest = traffic(0)
    faked = with_faked_searches(honest, 0.1, is_the_sellers(honest))
    accounting = ulter.read_log(faked).accounting
    assert accounting.set_aside == {FAKED: len(faked) - len(kept(faked))}
    assert accounting.lost_share == 0


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("users", [Users(), Users(cascade=0.7), Users(cascade=1.0), Users(trust=True)])
def test_an_honest_log_loses_nothing(seed, users):
    assert not ulter.read_log(traffic(seed, users=users)).accounting.set_aside


def with_people_who_stop(table):
    """Every second person leaves after their first click."""
    stops = pd.factorize(table["user_id"])[0] % 2 == 0
    clicks_so_far = table.groupby("impression_id")["click"].cumsum()
    return table.assign(click=table["click"].mask(stops & (clicks_so_far > 1), 0))


def with_repeated_searches(table):
    """Everybody makes each search three times, and clicks the same results."""
    repeats = [table.assign(impression_id=table["impression_id"].astype(str) + f"-{time}") for time in range(3)]
    return pd.concat(repeats, ignore_index=True)


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("with_habit", [with_people_who_stop, with_repeated_searches])
def test_people_with_habits_of_their_own_are_not_taken_for_fakes(seed, with_habit):
    table = with_habit(traffic(seed, users=Users(), people=2000))
    assert FAKED not in ulter.read_log(table).accounting.set_aside


@pytest.mark.parametrize("seed", SEEDS)
def test_fakes_are_found_among_people_who_stop_and_honest_pages_are_kept(seed):
    honest = with_people_who_stop(traffic(seed, users=Users(noise=0.05), people=2000))
    faked = with_faked_searches(honest, 0.1, is_the_sellers(honest), seed=seed)
    left = kept(faked)
    added = sellers_clicks(faked) - sellers_clicks(honest)
    assert sellers_clicks(left) - sellers_clicks(honest) < 0.4 * added
    honest_rows = [(~table["user_id"].str.startswith("fresh")).sum() for table in (left, faked)]
    assert honest_rows[0] > 0.99 * honest_rows[1]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_that_only_new_visitors_like_keeps_its_clicks(seed):
    table = traffic(seed)
    is_new = table.groupby("user_id")["impression_id"].transform("nunique") == 1
    likes_it = np.random.default_rng(seed).random(len(table)) < 0.3
    table.loc[is_new & is_the_sellers(table) & likes_it, "click"] = 1
    assert not ulter.read_log(table).accounting.set_aside


@pytest.mark.parametrize("seed", SEEDS)
def test_a_product_that_some_people_want_and_nothing_else_keeps_its_clicks(seed):
    honest = traffic(seed)
    wanted_alone = with_faked_searches(honest, 0.2, is_the_sellers(honest), seed=seed)
    table = wanted_alone.assign(user_id=honest["user_id"])
    assert sellers_clicks(kept(table)) > 0.95 * sellers_clicks(table)


def test_a_renewal_takes_faked_clicks_out_of_memory_once_they_are_known():
    honest = traffic(0)
    faked = with_faked_searches(honest, 0.1, is_the_sellers(honest))
    early = faked[faked["timestamp"] < "2026-01-06"].drop(columns="user_id")
    bias = ulter.Bias.assume(eta=1.5)
    fooled = ulter.train(ulter.read_log(early, SITE.frame()), bias, "linear")
    log = ulter.read_log(faked, SITE.frame())

    page = SITE.frame().assign(first_stage_position=1)
    sellers = is_the_sellers(page)
    only_added_to = fooled.remember(log).predict(page)[sellers].mean()
    assert fooled.renewed(log).predict(page)[sellers].mean() < only_added_to - 0.1
