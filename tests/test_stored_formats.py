"""Samples of what users have stored. Never regenerate them: a later release must open them as they are."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ulter
from ulter.live.controller import Controller
from ulter.ops.registry.history import Move

STORED = Path(__file__).parent / "stored"
OPENERS = {
    "ranker": ulter.Ranker.from_dict,
    "bias": ulter.Bias.from_dict,
    "controller": Controller.from_dict,
    "history": lambda stored: Move.from_json(json.dumps(stored)),
}


def sample(name, version=1):
    return json.loads((STORED / f"{name}-{version}.json").read_text())


def test_a_version_1_ranker_scores_as_its_numbers_say():
    frame = pd.DataFrame({"price": [5, 10, None], "age": [3, 1, 2], "brand": ["acme", "other", None]})
    terms = np.array([0.5 + 0.25 * (3 - 2) + 1, -0.5 + 0.25 * (1 - 2) + 0, 0.125 + 0 + 0])
    np.testing.assert_allclose(OPENERS["ranker"](sample("ranker")).predict(frame), terms + [0.1, 0.3, 0.2])


def test_a_version_2_ranker_scores_as_its_numbers_say():
    ranker = OPENERS["ranker"](sample("ranker", 2))
    frame = pd.DataFrame({"price": [5, 20], "tags": [["sale", "rare"], []]})
    np.testing.assert_allclose(ranker.predict(frame), [0.5 + 1 + 0.25, -0.5])
    in_context = frame.assign(doc_id=["a", "b"], query_id="lamp", first_stage_position=[2, 1])
    by_list_rank, by_first_stage, remembered = np.array([[0.25, 0.75], [-np.log(2), 0], [0.5 + 0.125, -0.25]])
    np.testing.assert_allclose(ranker.predict(in_context), by_list_rank + by_first_stage + remembered, rtol=1e-6)
    saved_again = OPENERS["ranker"](ranker.to_dict())
    np.testing.assert_array_equal(saved_again.predict(in_context), ranker.predict(in_context))


def test_a_version_2_ranker_still_remembers_only_the_exact_query():
    ranker = OPENERS["ranker"](sample("ranker", 2))
    frame = pd.DataFrame({"price": [5, 20], "tags": [[], []], "doc_id": ["a", "b"], "first_stage_position": [2, 1]})
    np.testing.assert_array_equal(
        ranker.predict(frame.assign(query_id="LAMP")), ranker.predict(frame.assign(query_id="unknown"))
    )


def test_a_version_3_ranker_scores_as_its_numbers_say():
    ranker = OPENERS["ranker"](sample("ranker", 3))
    frame = pd.DataFrame({"price": [5, 20], "tags": [[], []], "doc_id": ["a", "b"], "first_stage_position": [2, 1]})
    prior = np.array([0.25 - np.log(2), 0.75])
    np.testing.assert_allclose(ranker.predict(frame.assign(query_id="unknown")), prior, rtol=1e-6)

    clicks, exposure, strength, site_level = np.array([3, 1]), np.array([4, 12]), 4, 0.25
    weight = exposure / (exposure + strength)
    level = site_level + np.sum(weight * (clicks / exposure - prior - site_level)) / (weight.sum() + 1)
    relevance = (clicks + strength * (prior + level)) / (exposure + strength)
    np.testing.assert_allclose(ranker.predict(frame.assign(query_id="lamp")), relevance - level, rtol=1e-6)
    stored = sample("ranker", 3)
    stored["context"]["fitted_until"] = None  # optional
    assert json.loads(json.dumps(ranker.to_dict())) == stored


def test_a_version_3_rankers_tastes_score_as_their_numbers_say():
    ranker = OPENERS["ranker"](sample("ranker", 3))
    page = pd.DataFrame({"price": [5, 20], "tags": ["sale", "rare"], "doc_id": ["a", "b"], "user_id": "ann"})
    earlier = page.assign(impression_id=1, position=[1, 2], click=[0, 1], timestamp="1970-01-02")
    history = ulter.read_log(earlier, feature_columns=["price"])
    asked = page.assign(query_id="unknown", first_stage_position=[2, 1], timestamp="1970-02-01")
    for_strangers = ranker.without_tastes().predict(asked, history)
    # One click that is a half-life old counts 0.5, and levels off to 0.5 / 1.5.
    added = (for_strangers + 0.25) * np.expm1([0, 1 / 3])
    np.testing.assert_allclose(ranker.predict(asked, history), for_strangers + added, rtol=1e-6)


def test_a_version_1_bias_opens_whole():
    bias = OPENERS["bias"](sample("bias"))
    assert bias.to_frame()[["device", "propensity", "offset"]].to_numpy().tolist() == [
        ["phone", 1, 0.2],
        ["phone", 0.4, 0.05],
    ]
    assert bias.findings[0].level == "noted"
    assert json.loads(json.dumps(bias.to_dict())) == sample("bias") | {"version": 2, "click_model": "position"}


def test_a_version_2_bias_opens_whole():
    bias = OPENERS["bias"](sample("bias", 2))
    log = ulter.read_log(pd.DataFrame({"impression_id": 1, "doc_id": ["a", "b"], "position": [1, 2], "click": [1, 0]}))
    assert bias.attention(log.rows()).tolist() == [1, 0.25]
    assert json.loads(json.dumps(bias.to_dict())) == sample("bias", 2)


def test_a_version_1_controller_opens_whole():
    controller = OPENERS["controller"](sample("controller"))
    status = controller.status()
    assert status["version"] == 1
    assert status["alerts"][0].startswith("Version 2 was taken off. It earned")
    assert status["lift"]["clicks"]["low"] < 0.3 < status["lift"]["clicks"]["high"]
    assert [change[:3] for change in controller.changes] == [("fallback", 2, 1)]
    assert json.loads(json.dumps(controller.to_dict())) == sample("controller") | {"expected": None}


def test_a_version_1_move_opens():
    assert OPENERS["history"](sample("history")) == Move(
        "rollback", 7, 3, "oncall", "2026-03-02T10:00:00Z", "Sales fell."
    )


@pytest.mark.parametrize("name", OPENERS)
def test_a_newer_format_is_refused(name):
    with pytest.raises(ulter.DataError, match="format version 99.*Upgrade"):
        OPENERS[name](sample(name) | {"version": 99})
