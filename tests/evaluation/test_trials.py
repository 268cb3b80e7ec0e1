"""What the gate does where a control group is watching, and when memory is renewed. All clicks are simulated."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.config import Settings
from ulter.simulation import simulate
from ulter.studies import EarlierRuns, Study

OF = corpus(100)
GOOD_ORDER = OF.grades + 0.5 * np.random.default_rng(0).standard_normal(len(OF.grades))


@cache
def table(seed=0):
    return simulate(OF, 30_000, days=20, people=20_000, rankers=GOOD_ORDER, seed=seed)


def night(days, champion=None, *, design="auto", clicks=None, **sections):
    clicks = table() if clicks is None else clicks
    log = ulter.read_log(clicks[clicks["timestamp"] < pd.Timestamp("2026-01-01") + pd.Timedelta(days=days)], OF.frame())
    settings = Settings(serving={"design": design}, train={"learner": "linear"}, **sections)
    return Study(log, settings, EarlierRuns(champion)).run()


def test_a_first_days_model_is_tried_only_beside_a_control_group_and_cannot_be_exported():
    unproven = [table(seed) for seed in range(3) if not night(1, clicks=table(seed), design="swap").verdict.promote]
    assert unproven
    for clicks in unproven:
        tried = night(1, clicks=clicks)
        assert (tried.verdict.outcome, tried.verdict.promote) == ("not enough evidence", True)
        assert list(tried.model.forms) == ["context"]


def test_nothing_is_tried_under_an_assumed_curve():
    assert not night(1, bias={"method": "assumed", "eta": 1}).verdict.promote


def test_a_challenger_is_tried_against_a_champion_only_with_twice_its_data():
    champion = night(4).model
    assert not night(6, champion).verdict.promote
    assert night(10, champion).verdict.promote


def test_a_context_form_is_tried_by_its_own_age_although_the_other_form_was_replaced_since():
    oldest = night(4).model
    champion = night(8).model.with_forms_of(oldest, {"context": "It failed."})
    study = night(10, champion)
    assert study.verdict.promote
    assert study.model.context.fitted_until == study.past["time"].max()


@pytest.mark.parametrize(
    ("design", "gate", "is_renewed"),
    [("auto", {}, True), ("swap", {}, False), ("swap", {"renew": True}, True), ("auto", {"manual": True}, False)],
)
def test_a_champion_that_stays_gets_the_newest_clicks_and_keeps_its_weights(design, gate, is_renewed):
    champion = night(10).model
    study = night(12, champion, design=design, gate=gate)
    assert (study.renewed is not None) == is_renewed
    if is_renewed:
        assert study.renewed.seen.time == study.log["time"].max()
        assert replace(study.renewed.context, state=None).parts() == replace(champion.context, state=None).parts()


def test_memory_is_not_renewed_with_days_whose_clicks_were_lost():
    clicks = table().copy()
    clicks.loc[clicks["timestamp"] >= "2026-01-12", "click"] = 0
    assert night(14, night(10).model, clicks=clicks).renewed is None
