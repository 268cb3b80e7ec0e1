"""What is served is what was judged, form by form; and a first day with no curve. All clicks are simulated."""

from dataclasses import replace
from functools import cache

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.ranking.test_context import HIDDEN, OF, PAGES, quality, traffic
from ulter.config import Settings
from ulter.evaluation.gate import Comparison
from ulter.ranks import value_of_rank
from ulter.simulation import Users, simulate, weak_ranker
from ulter.studies import EarlierRuns, Study

WEAK = OF.features @ weak_ranker(OF)
PLAIN = OF.frame()[OF.names]


def studied(table, champion=None):
    return ulter.study(ulter.read_log(table, OF.frame()), champion, learner="linear")


@cache
def behind_a_weak_ranker():
    return studied(traffic(8000, scores=WEAK, start="2025-12-01", designs={"shuffle": 0.3}))


@cache
def good_traffic():
    return traffic(40_000, seed=1, designs={"shuffle": 0.2})


def test_a_form_that_never_passed_is_refused_with_the_reason():
    result = studied(good_traffic())
    outcomes = {form: verdict.outcome for form, verdict in result.verdict.forms.items()}
    assert result.verdict.promote and outcomes == {"context": "better", "features-only": "worse"}
    assert quality(result.model.predict(PAGES)) > quality(HIDDEN)
    for use in (lambda: result.model.predict(PLAIN), result.model.for_engines):
        with pytest.raises(ulter.DataError, match="never passed the gate.*worse than the logged order"):
            use()


def test_a_form_that_failed_is_the_champions():
    champion = behind_a_weak_ranker().model
    assert behind_a_weak_ranker().verdict.promote and not champion.refused
    result = studied(good_traffic(), champion)
    assert result.verdict.promote and result.carried == ["features-only"]
    np.testing.assert_array_equal(result.model.predict(PLAIN), champion.predict(PLAIN))
    assert quality(result.model.predict(PAGES)) > quality(champion.predict(PAGES))


def test_pages_with_no_query_are_judged_again_when_their_form_is_replaced(monkeypatch):
    table = good_traffic()
    has_query = pd.factorize(table["impression_id"])[0] % 20 > 0
    table = table.merge(OF.frame()).assign(query_id=lambda rows: rows["query_id"].where(has_query))
    champion = behind_a_weak_ranker().model
    judged, verdict = [], Comparison.verdict
    monkeypatch.setattr(Comparison, "verdict", lambda self, form: judged.append(self.challenger) or verdict(self, form))
    result = ulter.study(ulter.read_log(table, feature_columns=OF.names), champion, learner="linear")
    assert result.carried == ["features-only"]
    assert any(model is result.model for model in judged)


def test_compare_passes_a_model_as_it_is_only_if_both_forms_pass():
    past, recent = ulter.read_log(good_traffic(), OF.frame()).split()
    bias = ulter.calibrate(past)
    model = ulter.train(past, bias, "linear")
    assert not ulter.compare(model, None, recent, bias).promote
    assert ulter.compare(model, None, recent, bias, form="context").promote
    with pytest.raises(ulter.SettingsError, match="only 'features-only'"):
        ulter.compare(replace(model, context=None), None, recent, bias, form="context")


def test_the_lifts_by_frequency_average_to_the_whole():
    last_day = simulate(OF, 400, rankers=WEAK, start="2026-01-11", prefix="later-")  # it has 100 more queries
    result = studied(pd.concat([traffic(4000, scores=WEAK, skew=0.8, designs={"shuffle": 0.3}), last_day]))
    verdict = result.verdict.forms["context"]
    assert [part.name.split()[0] for part in verdict.frequencies] == ["Frequent", "Rare", "New"]
    shares = [float(part.name.split("(")[1].split("%")[0]) / 100 for part in verdict.frequencies]
    assert np.dot(shares, [part.lift for part in verdict.frequencies]) == pytest.approx(verdict.lift, abs=0.01)


@pytest.mark.parametrize("eta", [0.5, 1, 2])
def test_a_first_day_guesses_a_curve_says_so_and_ranks_better(eta):
    result = studied(traffic(10_000, scores=WEAK, designs={}, users=Users(eta=eta)))
    assert result.bias.method == "guess" and "a guess, not a measurement" in " ".join(result.verdict.reasons)
    assert quality(result.model.predict(OF.frame().assign(first_stage_position=rank_of(WEAK)))) > quality(WEAK) + 0.02
    binding = [curve for curve in result.verdict.curves if curve.binding]
    assert {"flatter curve (to the power 0)", "steeper curve (to the power 1.5)"} <= {curve.name for curve in binding}
    assert result.verdict.promote == (min(curve.low for curve in binding) > 0)


def rank_of(scores):
    return value_of_rank(scores, OF.offsets, np.arange(1.0, 11))


def test_a_site_that_stops_randomising_hears_of_it():
    log = ulter.read_log(traffic(2000, designs={}), OF.frame())
    with pytest.raises(ulter.CalibrationError, match="nothing to measure position bias from"):
        Study(log, Settings(), EarlierRuns(bias=behind_a_weak_ranker().bias)).calibrate()
