"""The revenue guard, in a simulated shop whose true revenue is known. The curve is given, so no page is swapped."""

from dataclasses import replace

import numpy as np
import pytest

import ulter
from benchmarks.orders import PricedShop, age_in_days, with_blank_values, without_orders
from benchmarks.revenue import BUSY, SMALL, THRIFTY

CURVE = replace(ulter.Bias.assume(eta=1), method="randomized", trust="absent", trust_bound=(0.0, 1.0))


def without_columns(table, rows, *columns):
    return [table[rows].drop(columns=list(columns)), table[~rows]]


def is_recent(table):
    return age_in_days(table) < 5


def is_old(table):
    return age_in_days(table) > 19


MISHAPS = {
    "none": lambda shop, table: table,
    "late orders": lambda shop, table: shop.with_late_orders(table),
    "blank lately": lambda shop, table: with_blank_values(table, is_recent(table)),
    "0 lately": lambda shop, table: with_blank_values(table, is_recent(table), 0),
    "blank for most of the log": lambda shop, table: with_blank_values(table, age_in_days(table) < 16),
    "orders stop": lambda shop, table: without_orders(table, is_recent(table)),
    "an old file has no values": lambda shop, table: without_columns(table, is_old(table), "conversion_value"),
    "a new file has no orders": lambda shop, table: without_columns(
        table, is_recent(table), "conversion", "conversion_value"
    ),
}


def judged(shop, table, scores=None, champion=None, **options):
    """The verdict on the latest fifth, by default for a ranker that knows what people click."""
    scores = shop.appeal if scores is None else scores
    features = shop.feature_table().assign(score=scores.ravel(), first=-shop.first_stage.ravel())
    recent = ulter.read_log(table, features, segments=[]).split()[1]
    return ulter.compare("score", champion, recent, CURVE, not_leaks=["*"], **options)


def truth(shop, scores):
    return shop.true_revenue_gain(np.argsort(-scores, axis=1))


def losing_shop(seed, buying=BUSY):
    shop = PricedShop(seed, buying=buying, thrift=1.5 * THRIFTY)
    assert truth(shop, shop.appeal) < -0.1
    return shop


@pytest.mark.parametrize("mishap", MISHAPS)
def test_a_model_that_wins_clicks_and_loses_revenue_is_held(mishap):
    shop = losing_shop(0)
    verdict = judged(shop, MISHAPS[mishap](shop, shop.sell(swapped=0)))
    assert verdict.low > 0
    assert not verdict.promote
    assert "value" in verdict.reasons[0]
    assert verdict.changes[-1].name == "value"
    assert verdict.changes[-1].relative[0] == pytest.approx(truth(shop, shop.appeal), abs=0.1)


@pytest.mark.parametrize("mishap", MISHAPS)
def test_an_honest_winner_passes(mishap):
    shop = PricedShop(1, buying=BUSY, thrift=0)
    assert judged(shop, MISHAPS[mishap](shop, shop.sell(swapped=0))).promote


@pytest.mark.parametrize("seed", range(4))
def test_a_small_shop_holds_a_loser_and_passes_a_winner(seed):
    losing, honest = losing_shop(seed, SMALL), PricedShop(seed, buying=SMALL, thrift=0)
    assert not judged(losing, losing.sell(swapped=0)).promote
    assert judged(honest, honest.sell(swapped=0)).promote


def test_revenue_is_guarded_against_a_champion_unless_the_loss_is_accepted():
    shop = losing_shop(2)
    table = shop.with_late_orders(shop.sell(swapped=0))
    assert "against the champion" in judged(shop, table, champion="first").reasons[0]
    assert judged(shop, table, champion="first", protect=["conversion"]).promote


def test_values_that_are_blank_for_dear_orders_alone_are_no_good_news():
    shop = losing_shop(3)
    table = shop.sell(swapped=0)
    verdict = judged(shop, with_blank_values(table, table["conversion_value"] > 50))
    assert not verdict.promote


def test_conversions_are_guarded_in_a_log_with_no_values():
    shop = losing_shop(4)
    table = shop.sell(swapped=0)
    only_dear_sell = without_orders(table, table["conversion_value"] < 60)
    verdict = judged(shop, without_orders(only_dear_sell, is_recent(table)).drop(columns="conversion_value"))
    assert not verdict.promote
    assert "conversions" in verdict.reasons[0]


def test_a_handful_of_orders_leaves_it_to_a_person():
    shop = PricedShop(5, buying=0.0005, thrift=0)
    verdict = judged(shop, shop.sell(swapped=0))
    assert not verdict.promote
    assert "too few complete orders" in verdict.reasons[0]


def test_late_orders_are_allowed_for_when_value_is_the_label():
    shop = PricedShop(6, buying=BUSY, thrift=THRIFTY)
    table = shop.with_late_orders(shop.sell(40_000, swapped=0))
    is_cheap = shop.price < np.quantile(shop.price, 2 / 3)
    only_cheap = shop.appeal * shop.price * is_cheap
    assert truth(shop, only_cheap) < 0
    verdict = judged(shop, table, only_cheap, label="value")
    assert verdict.low > 0
    assert not verdict.promote


def test_a_true_gain_in_value_passes_with_late_orders():
    shop = PricedShop(6, buying=BUSY, thrift=0)
    table = shop.with_late_orders(shop.sell(40_000, swapped=0))
    best = shop.appeal * shop.price
    verdict = judged(shop, table, best, label="value")
    assert verdict.promote
    assert verdict.changes[-1].relative[0] == pytest.approx(truth(shop, best), abs=0.2)


@pytest.mark.parametrize("label", ["conversion", "value"])
def test_a_file_without_orders_is_not_learnt_from(label):
    shop = PricedShop(7, buying=BUSY, thrift=0)
    log = shop.read(MISHAPS["a new file has no orders"](shop, shop.sell(1000)))
    with pytest.raises(ulter.DataError, match="conversion"):
        ulter.train(log, CURVE, label=label)
