"""Real pages: people who stop, adverts, fillers, scrolling and second pages. All clicks are simulated."""

import json

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import Lookup, corpus, true_ndcg
from ulter.bias.cascade import still_there
from ulter.ranks import dcg
from ulter.serving import intervene
from ulter.simulation import Users, simulate, weak_ranker

OF, LONG = corpus(), corpus(300, 20)
LOGGER = OF.features @ weak_ranker(OF)


def curve_error(bias, positions):
    positions = np.asarray(positions)
    return np.sqrt(np.mean((bias.at(positions).alpha[0] * positions - 1) ** 2))


def test_attention_is_the_share_of_simulated_people_who_are_still_there():
    rng, chance = np.random.default_rng(0), np.array([0.5, 0.4, 0.3, 0.3, 0.2])
    there, clicks, rows = np.ones(200_000, bool), [], []
    for own in chance:
        rows.append(there)
        clicks.append(there & (rng.random(len(there)) < own))
        there = there & ~(clicks[-1] & (rng.random(len(there)) < 0.6))
    clicks, impression = np.transpose(clicks).ravel(), np.repeat(np.arange(len(there)), 5)
    attention = still_there(impression, clicks, np.zeros(len(clicks), bool), np.tile(chance, len(there)), 0.6)
    shares = pd.Series(np.transpose(rows).ravel()).groupby(attention.round(6)).mean()
    np.testing.assert_allclose(shares, shares.index, atol=0.015)


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize(("leaving", "design"), [(0.5, "swap"), (0.9, "shuffle")])
def test_people_who_stop_get_their_curve_their_lift_and_a_better_model(leaving, design, seed):
    table = simulate(OF, 50_000, users=Users(cascade=leaving), designs={design: 0.4}, seed=seed)
    log = ulter.read_log(table, OF.frame())
    bias = ulter.Bias.from_dict(json.loads(json.dumps(ulter.calibrate(log).to_dict())))
    assert bias.click_model == "cascade"
    assert "cascade model" in bias.reason
    assert not bias.blocking
    assert bias.leaving == pytest.approx(leaving, abs=0.05)
    assert curve_error(bias, range(2, 11)) < 0.1
    truth, better = 0.1 + 0.45 * OF.grades, LOGGER / LOGGER.std() + OF.grades
    verdict = ulter.compare(Lookup(OF, better), None, log, bias)
    lift = (dcg(better, truth, OF.offsets) - dcg(LOGGER, truth, OF.offsets)).mean()
    assert verdict.promote
    assert verdict.lift == pytest.approx(lift, rel=0.15)
    if seed == 0:
        assert true_ndcg(ulter.train(log, bias, "svm", C=1)) > true_ndcg(ulter.train(log, None, "naive", C=1))
        assert (ulter.plan(log).table["impressions"] > 0).all()


@pytest.mark.parametrize("users", [Users(), Users(trust=True), Users(cascade=0.05)])
def test_the_simpler_model_is_preferred(users):
    assert ulter.calibrate(ulter.read_log(simulate(OF, 30_000, users=users))).click_model == "position"


def test_an_unknown_click_model_is_refused():
    with pytest.raises(ulter.SettingsError, match="click_model must be auto, or one of position, cascade"):
        ulter.calibrate(ulter.read_log(simulate(OF, 500)), click_model="other")


def with_adverts(design, impressions=15_000):
    rng, rows = np.random.default_rng(0), []
    pages = [list(own) for own in np.argsort(-LOGGER.reshape(300, 10), axis=1) + 10 * np.arange(300)[:, None]]
    for number in range(impressions):
        ranked = pages[number % 300]
        rows += intervene([*ranked[:2], -1, *ranked[2:]], number, design, 1.0, salt="s", pinned=[-1]).rows
    table = pd.DataFrame(rows)
    chance = np.where(table["pinned"], 0.05, 0.1 + 0.45 * OF.grades[table["doc_id"]]) / table["position"]
    return table.assign(click=rng.random(len(table)) < chance, query_id=table["impression_id"] % 300)


@pytest.mark.parametrize("design", ["shuffle", "swap"])
def test_a_marked_advert_is_left_out_and_an_unmarked_one_is_noticed(design):
    table = with_adverts(design, 15_000 if design == "shuffle" else 30_000)
    assert (table.query("pinned == 1")["position"] == 3).all()
    log = ulter.read_log(table)
    bias = ulter.calibrate(log)
    assert log.accounting.set_aside == {"pinned": log.impressions}
    assert log.accounting.lost_share == 0
    assert curve_error(bias, [2, *range(4, 12)]) < 0.05
    assert not bias.blocking
    for unmarked in ["pinned"], ["pinned", "original_position"] * (design == "shuffle") or ["pinned"]:
        found = {own.name: own for own in ulter.calibrate(ulter.read_log(table.drop(columns=unmarked))).blocking}
        assert "Position 3 keeps its result" in found["pinned"].message


def test_a_dummy_id_is_noticed_until_it_is_named():
    table = simulate(OF, 8000, designs={"shuffle": 0.5}, shuffle_depth=5).astype({"doc_id": str})
    filler = (table["position"] > 7) & (table["impression_id"].cat.codes % 2 == 0)
    table.loc[filler, ["doc_id", "click"]] = "0", 0
    assert "the id '0'" in ulter.calibrate(ulter.read_log(table)).blocking[0].message
    log = ulter.read_log(table, padding=[0])
    assert log.accounting.set_aside == {"padding": filler.sum()}
    assert not ulter.calibrate(log).blocking


def scrolled(design, seed, impressions=60_000, **options):
    """Ten results are in view at first. People go on more often if they have found nothing."""
    table = simulate(LONG, impressions, designs={design: 0.8}, seed=seed, **options)
    found = table["click"].to_numpy().reshape(-1, 20)[:, :10].any(axis=1)
    goes_on = np.random.default_rng(seed).random(impressions) < np.where(found, 0.3, 0.9)
    in_view = (table["position"] <= 10) | np.repeat(goes_on, 20)
    return table.assign(in_view=in_view, click=table["click"] * in_view)


@pytest.mark.parametrize("seed", range(2))
def test_scrolling_and_pages_that_never_loaded_leave_the_curve_true(seed):
    table = scrolled("shuffle", seed)
    for rows in (table, table[table["in_view"]].drop(columns="in_view")):
        bias = ulter.calibrate(ulter.read_log(rows))
        assert curve_error(bias, range(2, 21)) < 0.05
        assert not bias.blocking
        assert bias.click_model == "position"
    assert curve_error(ulter.calibrate(ulter.read_log(table.drop(columns="in_view"))), range(2, 21)) > 0.2


def test_a_second_page_does_not_bend_swaps_on_the_first():
    first = simulate(LONG, 60_000, designs={"swap": 0.8}, cutoff=10)
    found = first.groupby("impression_id", observed=True)["click"].transform("max") > 0
    second = first[~found].astype({"doc_id": str})
    second = second.assign(
        position=second["position"] + 10, original_position=second["position"] + 10, doc_id="p2" + second["doc_id"]
    )
    assert curve_error(ulter.calibrate(ulter.read_log([first, second]), trust=False), range(2, 11)) < 0.05


def test_results_out_of_view_are_no_negatives_for_training_or_the_gate():
    table = scrolled("shuffle", 0, 4000)
    table["user_noise"] = np.random.default_rng(0).random(len(table))  # so that no list repeats
    log = ulter.read_log(table, LONG.frame(), feature_columns=["user_noise"])
    curve = ulter.Bias.assume(eta=1)
    assert true_ndcg(ulter.train(log, curve, "svm", C=1, features=LONG.names)) > 0.9
    assert true_ndcg(ulter.train(log, curve, features=LONG.names)) > 0.9
    truth = 0.1 + 0.45 * LONG.grades
    estimate = ulter.compare(Lookup(LONG, LONG.grades), None, log, curve).metrics[0]
    assert estimate.challenger == pytest.approx(dcg(LONG.grades, truth, LONG.offsets).mean(), rel=0.06)


def test_original_positions_from_another_base_are_still_refused():
    table = simulate(OF, 500, designs={"shuffle": 0.5})
    with pytest.raises(ulter.DataError, match="not a permutation"):
        ulter.read_log(table.assign(original_position=table["original_position"] + 1))


@pytest.mark.parametrize("design", ["swap", "shuffle"])
def test_explore_traffic_beside_randomised_traffic_is_no_advert(design):
    rng, rows = np.random.default_rng(0), []
    for number in range(5000):
        ranked = [number % 50 * 40 + rank for rank in range(40)]
        used = design if number < 3000 else "explore"
        rows += intervene(ranked, number, used, 0.5, salt="s", cutoff=24, depth=10).rows
    table = pd.DataFrame(rows)
    table["click"] = (rng.random(len(table)) < 0.4 / table["position"]).astype(int)
    bias = ulter.calibrate(ulter.read_log(table))
    assert [finding.name for finding in bias.findings if finding.blocking] == []
    assert curve_error(bias, range(1, 11)) < 0.2
