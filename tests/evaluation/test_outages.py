"""Click tracking that breaks. All clicks are simulated."""

import numpy as np
import pandas as pd
import pytest

import ulter
from benchmarks.shop import START, Shop
from ulter.evaluation.outages import find_outages


def traffic(seed=0, pages=4000):
    clicks = Shop(seed).browse(pages, days=30)
    return clicks.assign(device=np.where(clicks["impression_id"] % 5, "desktop", "phone"))


def losing(clicks, first_day, last_day=30, *, share=1.0, device=None):
    day = (clicks["timestamp"] - START) / pd.Timedelta(days=1)
    lost = day.between(first_day, last_day) & (np.random.default_rng(0).random(len(clicks)) < share)
    if device:
        lost &= clicks["device"] == device
    return clicks.assign(click=clicks["click"].mask(lost, 0))


def outages(clicks):
    return find_outages(ulter.read_log(clicks))


@pytest.mark.parametrize(("first_day", "share"), [(20, 1.0), (29, 1.0), (3, 1.0), (25, 0.85)])
def test_clicks_that_stop_or_collapse_are_found_with_their_first_day(first_day, share):
    (outage,) = outages(losing(traffic(), first_day, share=share))
    assert outage.device is None
    assert outage.since.date() == (START + pd.Timedelta(days=first_day)).date()


@pytest.mark.parametrize("device", ["phone", "desktop"])
def test_one_broken_device_is_named(device):
    assert [outage.device for outage in outages(losing(traffic(), 25, device=device))] == [device]


@pytest.mark.parametrize("seed", range(10))
def test_a_quiet_site_or_an_ordinary_dip_is_no_outage(seed):
    assert outages(traffic(seed, pages=150)) == []
    assert outages(losing(traffic(seed, pages=1500), 25, share=0.35)) == []


def test_mended_tracking_is_no_outage():
    assert outages(losing(traffic(), 15, 28)) == []


def test_a_log_that_starts_to_keep_every_clickless_page_has_no_outage():
    clicks = losing(traffic(pages=8000), 0, share=0.9)
    is_sampled = (clicks.groupby("impression_id")["click"].transform("sum") == 0) & (clicks["impression_id"] < 6000)
    kept = clicks.assign(sample_weight=np.where(is_sampled, 19, 1))[~is_sampled | (clicks["impression_id"] % 19 == 0)]
    assert outages(kept) == []


def test_a_better_model_is_not_promoted_while_tracking_is_broken():
    shop = Shop(0, error=2)
    clicks = shop.browse(15_000, days=30)
    assert ulter.study(shop.read(clicks), learner="linear").verdict.promote
    verdict = ulter.study(shop.read(losing(clicks, 28)), learner="linear").verdict
    assert not verdict.promote
    assert verdict.reasons[0].startswith("Click tracking looks broken: since 2026-06-01, none of the pages")
