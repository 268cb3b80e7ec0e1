"""The gate scores each day of the holdout from the clicks before it. All clicks are simulated."""

from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.evaluation.policy import Policy, step_starts
from ulter.simulation import simulate

OF = corpus(100)


@pytest.fixture(scope="module")
def log():
    return ulter.read_log(simulate(OF, 15_000, days=40, people=5000), OF.frame())


@pytest.fixture(scope="module")
def study(log):
    return ulter.study(log, learner="linear")


def test_the_model_remembers_up_to_the_last_click_and_its_weights_stop_at_the_holdout(log, study):
    assert study.model.seen.time == log["time"].max()
    assert study.model.fitted_on.time == study.past["time"].max()


def test_a_step_is_scored_by_a_memory_that_ends_before_it(log, study):
    starts = step_starts(study.recent)
    assert len(starts) == 7
    policy = Policy.of(study.model, log)
    ends = np.array([policy.at(start).seen.time for start in starts])
    assert (ends < starts).all()
    assert (ends[1:] > starts[:-1]).all()


def test_compare_rebuilds_the_memory_and_agrees_with_the_study(study):
    again = ulter.compare(study.model, None, study.recent, study.bias, form="context")
    assert again.impressions == study.recent.impressions
    assert again.lift == pytest.approx(study.verdict.forms["context"].lift, abs=1e-3)


@pytest.mark.parametrize("seed", range(3))
def test_a_memory_of_noise_gains_nothing_on_the_days_that_it_has_remembered(seed):
    alike = replace(OF, grades=np.full(len(OF.grades), 2))
    log = ulter.read_log(simulate(alike, 6000, days=14, people=5000, seed=seed), OF.frame())
    past, recent = log.split(0.5)
    bias = ulter.Bias.assume(eta=1)
    model = ulter.train(past, bias, "linear")
    model.context.state["signals"]["memory"]["settings"]["strength"] = 0.1  # it believes every click
    model = model.remember(recent)
    claims_not_to_have_seen = replace(model, seen=model.fitted_on)
    assert ulter.compare(claims_not_to_have_seen, None, recent, bias, form="context").low > 0
    assert ulter.compare(model, None, recent, bias, form="context").low < 0


@pytest.mark.parametrize("seed", range(3))
def test_a_fresh_memory_beats_a_champion_that_has_not_seen_a_change_in_appeal(seed):
    grades = np.where(OF.query % 2, np.random.default_rng(seed).permutation(OF.grades), OF.grades)
    before = simulate(OF, 15_000, days=40, people=5000, seed=seed)
    since = simulate(replace(OF, grades=grades), 9000, start="2026-02-10", days=6, people=5000, prefix="n", seed=seed)
    champion = ulter.study(ulter.read_log(before, OF.frame()), learner="linear").model
    verdict = ulter.study(ulter.read_log(pd.concat([before, since]), OF.frame()), champion, learner="linear").verdict
    assert verdict.forms["context"].low > 0
