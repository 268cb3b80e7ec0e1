"""The control group, the fall-back and the alerts, against a known lift. All clicks are simulated."""

import json

import numpy as np
import pytest

from tests.live.site import DOCS, FIRST, LOOKED_AT, POSITIONS, SECOND, Site
from ulter.live.controller import Controller
from ulter.live.plan import PageServed
from ulter.live.silence import FeedbackFilter
from ulter.state.feed import Outcome, PageShown

SEEDS = range(3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_losing_champion_is_taken_off_with_its_reason(seed):
    site = Site(seed).browse(15_000, lift=-0.15)
    assert site.status["serving"] == "first_stage"
    (change,) = site.controller.changes
    assert (change.kind, change.before, change.after) == ("fallback", 1, None)
    assert "fewer clicks than the control group" in change.reason


@pytest.mark.parametrize("seed", SEEDS)
def test_a_winner_is_measured_and_then_little_is_held_back_or_swapped(seed):
    site = Site(seed)
    assert site.status["cost"]["control_share"] == 0.5
    status = site.browse(25_000, lift=0.2).status
    assert 0 < status["lift"]["clicks"]["low"] < 0.2 < status["lift"]["clicks"]["high"]
    assert status["cost"]["swap_share"] < 0.03
    assert 0.003 < status["cost"]["clicks_lost_to_control"] < 0.02
    assert status["alerts"] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_large_gain_has_the_smallest_control_group_until_its_own_clicks_drop(seed):
    site = Site(seed).browse(4000, lift=0.6)
    assert site.status["cost"]["control_share"] == 0.015
    site.browse(1000, lift=0.1)
    assert site.status["cost"]["control_share"] >= 0.04


def test_the_depth_in_the_status_is_no_more_than_pages_have():
    site = Site(0, FIRST._replace(depth=40)).browse(2000, lift=0.6)
    assert site.status["depth"] == 90


@pytest.mark.parametrize("broken", [2000, None])
def test_a_broken_feature_is_named_and_the_champion_returns_once_it_is_mended(broken):
    site = Site(0).browse(10_000, lift=0.15).browse(12_000, lift=-0.2, price=broken)
    assert site.status["serving"] == "first_stage"
    assert "The feature price" in site.controller.changes[0].reason
    assert site.browse(3000, price=broken).status["serving"] == "first_stage"
    site.browse(1000)
    assert (site.status["version"], site.status["alerts"]) == (1, [])
    assert site.controller.changes[-1].kind == "restore"


def test_the_fall_back_is_to_a_sound_previous_champion_and_survives_a_restart():
    site = Site(0).browse(8000, lift=0.15)
    site.controller.offer(SECOND)
    site.browse(15_000, lift=-0.2)
    site.controller = Controller.from_dict(json.loads(json.dumps(site.controller.to_dict())))
    site.controller.offer(SECOND._replace(version=3))  # the same weights, with a newer memory
    assert site.status["version"] == 1
    site.controller.offer(SECOND, by_a_person=True)
    assert site.status["version"] == 2


def test_a_newer_memory_keeps_the_trial():
    site = Site(0).browse(3000, lift=0.1)
    before = site.status
    site.controller.offer(FIRST._replace(version=2))
    assert site.status == before | {"version": 2}


def test_silent_tracking_is_an_alert_and_no_fall_back():
    site = Site(0).browse(3000, lift=0.1)
    pages = site.status["pages"]
    site.browse(1000, tracked=False)
    assert "No feedback has come" in site.status["alerts"][0]
    site.browse(5000, tracked=False)
    assert site.status["serving"] == "champion"
    assert site.status["pages"] < pages + 100
    assert site.browse(100, lift=0.1).status["alerts"] == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_champion_that_wins_clicks_and_loses_value_is_taken_off(seed):
    site = Site(seed).browse(40_000, lift=0.08, buying=0.2, worth=0.55)
    assert "less value" in site.controller.changes[0].reason


def test_orders_that_only_come_later_are_not_taken_for_a_loss():
    site = Site(0).browse(12_000, lift=0.0, buying=0.3, delays=(200, 1500))
    assert site.controller.changes == []


def test_a_robot_does_not_decide_the_trial():
    site = Site(0)
    site.visits[0], site.keenness[0] = 0.3, 20
    site.visits /= site.visits.sum()
    lift = site.browse(15_000, lift=0.2).status["lift"]["clicks"]
    assert 0 < lift["low"] < 0.2 < lift["high"]


def test_depth_grows_in_steps_and_steps_back_from_harm():
    site = Site(0, FIRST._replace(depth=10))
    depths = []
    for _ in range(300):
        depth = site.controller.plan.depth
        depths += [depth] if depth not in depths[-1:] else []
        site.browse(100, lift=-0.2 if depth == 90 else 0.15)
    assert depths[:4] == [10, 30, 90, 30]
    assert site.controller.changes == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_successor_starts_with_a_small_control_group_at_the_depth_that_was_reached(seed):
    site = Site(seed, FIRST._replace(depth=10)).browse(3000, lift=0.4)
    assert site.controller.plan.depth == 90
    site.controller.offer(SECOND._replace(depth=10))
    assert site.controller.plan.depth == 90
    assert site.status["cost"]["control_share"] <= 0.1
    assert site.status["lift"] == {}  # what its predecessor earned is no proof of its own gain


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("earlier_lift", [0.1, 0.5])
def test_a_losing_successor_is_taken_off_however_good_its_predecessor_was(seed, earlier_lift):
    site = Site(seed).browse(10_000, lift=earlier_lift)
    site.controller.offer(SECOND)
    site.browse(15_000, lift=-0.15)
    assert site.status["version"] == 1


@pytest.mark.parametrize("seed", SEEDS)
def test_a_small_control_group_soon_proves_a_successors_large_gain_also_after_a_restart(seed):
    site = Site(seed).browse(3000, lift=0.8)
    site.controller.offer(SECOND)
    lift = site.browse(5000, lift=0.8).status["lift"]["clicks"]
    assert 0 < lift["low"] < 0.8 < lift["high"]
    site.controller = Controller.from_dict(json.loads(json.dumps(site.controller.to_dict())))
    assert site.status["lift"]["clicks"] == pytest.approx(lift)


def test_a_successor_to_a_champion_that_is_behind_starts_afresh():
    site = Site(0, FIRST._replace(depth=10)).browse(400, lift=-0.5)
    site.controller.offer(SECOND._replace(depth=10))
    assert (site.controller.plan.depth, site.status["cost"]["control_share"]) == (10, 0.5)


def test_swaps_rise_again_when_people_look_elsewhere():
    site = Site(0).browse(20_000)
    assert site.status["cost"]["swap_share"] < 0.04
    assert site.browse(4000, looked_at=LOOKED_AT[::-1]).status["cost"]["swap_share"] == 0.06


def test_pages_are_passed_on_only_for_a_caller_that_sends_feedback_and_before_that_feedback():
    events = []
    for number in range(200):
        device = ["app", "web"][number % 2]
        if device == "web":
            events.append(Outcome(str(number), 0, 1, "click"))
        events.append(PageServed(PageShown(str(number), 0, 1, device, DOCS, POSITIONS), 0, 0, 0, 0, False, 6))
    passed = FeedbackFilter().passed(events)
    assert [event.shown.layout for event in passed[::2]] == ["web"] * 100
    assert np.all([isinstance(event, Outcome) for event in passed[1::2]])


def test_a_feature_that_breaks_as_the_first_champion_starts_is_named():
    site = Site(0, champion=None).browse(1000)
    site.controller.offer(FIRST)
    assert "The feature price has shifted" in site.browse(400, price=2000).status["alerts"][0]


def test_a_champion_that_a_person_rolled_back_is_not_fallen_back_to():
    site = Site(0, SECOND).browse(5000, lift=0.2)
    site.controller.offer(FIRST, by_a_person=True)
    assert site.browse(10_000, lift=-0.25).status["serving"] == "first_stage"
