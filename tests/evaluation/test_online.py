import subprocess
import sys
from collections import Counter

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

import ulter
from ulter.serving import interleave, intervene

RANKED = list("abcdefgh")


def test_serving_needs_only_the_standard_library():
    code = "import sys, ulter.serving; assert not {'numpy', 'pandas'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_an_intervention_follows_from_the_id_and_the_salt():
    pages = {salt: [intervene(RANKED, n, "shuffle", 0.3, salt=salt) for n in range(2000)] for salt in "xy"}
    assert pages["x"] == [intervene(RANKED, n, "shuffle", 0.3, salt="x") for n in range(2000)] != pages["y"]
    assert np.mean([page.rows[0]["intervention"] == "shuffle" for page in pages["x"]]) == pytest.approx(0.3, abs=0.035)


@pytest.mark.parametrize(
    ("design", "slot", "outcomes"), [("swap", 0, "abcde"), ("shuffle", 2, "abcde"), ("explore", 4, "fgh")]
)
def test_draws_are_uniform(design, slot, outcomes):
    counts = Counter(intervene(RANKED, n, design, 1, salt="s", cutoff=5).results[slot] for n in range(3000))
    assert set(counts) == set(outcomes)
    assert stats.chisquare(list(counts.values())).pvalue > 0.001


def test_what_serving_logs_calibrates():
    rng, rows = np.random.default_rng(0), []
    for n in range(16_000):
        design = ("swap", "adjacent", "shuffle", "explore")[n % 4]
        for row in intervene(RANKED, n, design, 0.8, salt="s", cutoff=5, depth=4 if n % 8 == 2 else None).rows:
            rows.append(row | {"click": rng.random() < (0.9 - 0.1 * row["original_position"]) / row["position"]})
    np.testing.assert_allclose(
        ulter.calibrate(ulter.read_log(pd.DataFrame(rows))).alpha[0], 1 / np.arange(1, 6), rtol=0.08
    )


@given(st.permutations(RANKED), st.integers(0, 8), st.integers(0, 99), st.sampled_from(["team-draft", "balanced"]))
def test_interleaving_shows_each_result_once_and_is_fair(other, size, impression, method):
    page = interleave(RANKED, other[:size], impression, method, salt="s")
    assert sorted(page.results) == RANKED
    if method == "team-draft":
        lead = np.cumsum([{"champion": 1, "challenger": -1, None: 0}[row["team"]] for row in page.rows])
        assert np.abs(lead).max() <= 1
    elif size:
        assert {RANKED[0], other[0]} <= set(page.results[:2])


@pytest.mark.parametrize(("wins", "losses", "ties", "p_value"), [(87, 48, 83, 0.001), (95, 60, 102, 0.006)])
def test_the_papers_counts_give_its_p_values(wins, losses, ties, p_value):
    outcomes = [{"b"}] * wins + [{"a"}] * losses + [{"a", "b"}] * ties + [set()] * 10
    rows = [
        row | {"click": row["doc_id"] in clicked}
        for n, clicked in enumerate(outcomes)
        for row in interleave("ab", "ba", n, "balanced", salt="s").rows
    ]
    result = ulter.judge_online(pd.DataFrame(rows))
    assert (result.wins, result.losses, result.ties, round(result.p_value, 3), result.outcome) == (
        wins,
        losses,
        ties,
        p_value,
        "better",
    )


@pytest.mark.parametrize("method", ["team-draft", "balanced"])
def test_interleaving_finds_the_better_ranker(method):
    rng = np.random.default_rng(0)
    rows = [row for n in range(600) for row in interleave(RANKED, RANKED[::-1], n, method, salt="s", cutoff=6).rows]
    table = pd.DataFrame(rows)
    table["click"] = rng.random(len(table)) < np.where(table["doc_id"] < "d", 0.7, 0.3) / table["position"]
    result = ulter.judge_online(table)
    assert result.outcome == "worse"
    assert result.click_lift_high < 0
    assert result.split_p_value > 0.001


def split_test(seed, lift, share=0.5):
    rng = np.random.default_rng(seed)
    user = rng.integers(400, size=4000)
    challenger, keenness = (rng.random(400) < share)[user], rng.beta(1, 3, 400)[user]
    click = rng.random(4000) < 0.8 * keenness * (1 + lift * challenger)
    arm = np.where(challenger, "Challenger", "champion")
    return pd.DataFrame(
        {"impression_id": range(4000), "user_id": user, "arm": arm, "doc_id": "x", "position": 1, "click": click}
    )


def test_an_ab_test_respects_users_and_checks_the_split():
    results = [ulter.judge_online(split_test(seed, 0.2)) for seed in range(40)]
    assert sum(result.click_lift_low < 0.2 < result.click_lift_high for result in results) >= 35
    assert ulter.judge_online(split_test(0, 0.2, share=0.7)).outcome == "invalid"
    assert ulter.judge_online(split_test(0, 0.2, share=0.7), split=0.7).outcome != "invalid"


def test_a_placeholder_user_id_counts_as_missing():
    table = split_test(0, 0)
    missing, placeholder = (
        table.assign(user_id=table["user_id"].astype(str).mask(table["user_id"] > 40, filler))
        for filler in (None, "anonymous")
    )
    assert ulter.judge_online(placeholder) == ulter.judge_online(missing)


def test_a_live_test_follows_the_label():
    table = split_test(0, 0)
    converts = np.random.default_rng(0).random(len(table)) < np.where(table["arm"] == "champion", 0.95, 0.13)
    result = ulter.judge_online(table.assign(conversion=table["click"] & converts), label="conversion")
    assert result.outcome == "worse"
    assert result.click_lift_low < 0.13 / 0.95 - 1 < result.click_lift_high
    assert "Lift in conversions" in repr(result)


def test_one_busy_user_cannot_decide_a_live_test():
    table = split_test(0, 0)
    bot = (table["arm"] == "Challenger") & (table.index < 900)
    rigged = table.assign(user_id=table["user_id"].mask(bot, 10**6), click=table["click"] | bot)
    assert ulter.judge_online(rigged).outcome == "not enough evidence"
