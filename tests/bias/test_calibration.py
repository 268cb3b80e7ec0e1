import numpy as np
import pandas as pd
import pytest
from scipy.optimize import minimize

import ulter
from tests.helpers import POSITIONS, corpus, simulated
from ulter.simulation import Users, simulate, weak_ranker

TRUTH = 1 / POSITIONS


def error(curves, truth=TRUTH):
    return np.sqrt(np.mean((np.array(curves) / truth - 1)[..., 1:] ** 2))


def finding(bias, name):
    return next(found for found in bias.findings if found.name == name)


def two_rankers(of):
    return {name: of.features @ weak_ranker(of, quality=0.7, seed=seed) for seed, name in enumerate("ab")}


def test_swaps_beat_the_click_rate_ratio_and_intervals_cover():
    ours, textbook, covered = [], [], []
    for seed in range(25):
        table = simulate(corpus(1000, seed=seed), 10_000, designs={"swap": 1}, seed=seed)
        curve = ulter.calibrate(ulter.read_log(table)).to_frame()
        rates = table[table["original_position"] == 1].groupby("position")["click"].mean()
        ours.append(curve["propensity"])
        textbook.append(rates / rates[1])
        covered += list(((curve["low"] <= TRUTH) & (curve["high"] >= TRUTH))[1:])
    assert error(ours) < 0.6 * error(textbook)
    assert 0.9 < np.mean(covered) < 0.995


def test_the_fit_agrees_with_a_poisson_regression_written_out():
    table = simulate(corpus(), 60_000, designs={"swap": 0.5, "adjacent": 0.5})
    cells = table.groupby(["position", "original_position"])["click"].agg(["sum", "size"]).reset_index()

    def misfit(values):
        mean = cells["size"] * np.exp(
            np.append(0, values[:9])[cells["position"] - 1] + values[9:][cells["original_position"] - 1]
        )
        return (mean - cells["sum"] * np.log(mean)).sum() / 1000

    plain = np.exp(np.append(0, minimize(misfit, np.full(19, -1.0)).x[:9]))
    np.testing.assert_allclose(ulter.calibrate(ulter.read_log(table)).alpha[0], plain, rtol=0.02)


@pytest.mark.parametrize(
    ("options", "short_lists", "only_clicked"),
    [
        ({"designs": {"swap": 1}}, 0.4, False),
        ({"designs": {"shuffle": 1}}, 0.4, False),
        ({"designs": {"shuffle": 1}}, 0.0, True),
        ({"designs": {"swap": 0.3, "adjacent": 0.3, "shuffle": 0.3}, "shuffle_depth": 5, "skew": 1.0}, 0.0, False),
    ],
)
def test_awkward_logs_give_no_bias_and_no_false_alarm(options, short_lists, only_clicked):
    curves = []
    for seed in range(8):
        table = simulate(corpus(1000, seed=seed, short_lists=short_lists), 20_000, seed=seed, **options)
        if only_clicked:
            table = table[table.groupby("impression_id", observed=True)["click"].transform("max") > 0]
        bias = ulter.calibrate(ulter.read_log(table))
        assert not bias.blocking
        curves.append(bias.alpha[0])
    assert abs(np.mean(np.array(curves)[:, 1:] / TRUTH[1:]) - 1) < 0.025


@pytest.mark.parametrize("seed", range(3))
def test_one_logged_slot_of_each_shuffled_page_gives_the_curve(seed):
    table = simulate(corpus(), 8000, designs={"shuffle": 1}, seed=seed).drop(columns="original_position")
    curve = ulter.calibrate(ulter.read_log(table.assign(impression_id=table.index))).to_frame()
    assert error(curve["propensity"]) < 0.07
    assert ((curve["low"] <= TRUTH) & (curve["high"] >= TRUTH)).mean() >= 0.8


def test_swaps_without_the_unclicked_impressions_block():
    table = simulate(corpus(), 8000, designs={"swap": 1})
    table = table[table.groupby("impression_id", observed=True)["click"].transform("max") > 0]
    assert finding(ulter.calibrate(ulter.read_log(table)), "selection").blocking


def test_an_advert_slot_gets_a_sane_weight_and_a_rising_last_slot_survives():
    curve = [1, 0.8, 0.65, 0.55, 0.5, 0.45, 0.4, 0.37, 0.35, 0.55]
    table = simulate(corpus(), 15_000, users=Users(curve=curve), designs={"shuffle": 1})
    rare = table.index[(table["position"] == 5) & (table["click"] == 0)][:20]
    table = table[(table["position"] != 5) | table.index.isin(rare)].drop(columns="original_position")
    alpha = ulter.calibrate(ulter.read_log(table)).alpha[0]
    assert 0.3 < alpha[4] < 0.7
    assert alpha[9] / alpha[8] == pytest.approx(0.55 / 0.35, rel=0.12)


def test_positions_beyond_the_curve_follow_the_tail_rule():
    np.testing.assert_allclose(ulter.Bias.assume(1 / POSITIONS[:7]).at(np.array([9, 100])).alpha[0], [1 / 9, 1 / 100])
    assert ulter.Bias.assume([1, 1.2]).at(np.array([9])).alpha[0, 0] == pytest.approx(1.2)
    curve = ulter.calibrate(simulated(20_000, designs={"shuffle": 1}, shuffle_depth=5)).to_frame()
    assert curve["measured"].tolist() == [True] * 5 + [False] * 5
    assert ((curve["low"] < TRUTH) & (curve["high"] > TRUTH))[5:].all()


def test_harvesting_is_chosen_when_nothing_is_random():
    biases = [
        ulter.calibrate(simulated(40_000, rankers=two_rankers(corpus()), designs={}, seed=seed)) for seed in range(4)
    ]
    assert error([bias.alpha[0] for bias in biases]) < 0.06
    assert all(bias.method == "harvest" and not bias.blocking for bias in biases)
    assert "no usable randomised traffic" in biases[0].reason
    assert "positions 1 to 10" in biases[0].reason


def test_harvesting_notices_rankers_that_ran_at_different_times():
    parts = [
        simulate(corpus(), 5000, rankers={name: scores}, designs={}, start=start, prefix=name)
        for (name, scores), start in zip(two_rankers(corpus()).items(), ("2026-01-01", "2026-02-01"), strict=True)
    ]
    found = finding(ulter.calibrate(ulter.read_log(parts)), "traffic")
    assert found.blocking
    assert "time" in found.message


def test_a_log_with_nothing_to_measure_lists_the_choices():
    with pytest.raises(
        ulter.CalibrationError, match="(?s)0 randomised impressions.*original_position.*harvest.*em.*assumed"
    ):
        ulter.calibrate(simulated(designs={}))


def test_joint_estimation_by_result_and_by_features():
    table = simulate(corpus(), 40_000, rankers=two_rankers(corpus()), designs={}).drop(columns="ranker")
    assert error(ulter.calibrate(ulter.read_log(table), method="em").alpha[0]) < 0.08
    once = ulter.calibrate(simulated(20_000, of=corpus(20_000), repeats=False, designs={}), method="em")
    assert "regressed" in once.reason
    assert error(once.alpha[0]) < 0.12


def test_joint_estimation_reports_weak_identification():
    table = simulate(corpus(), 6000, designs={"adjacent": 0.002}).drop(columns=["intervention", "original_position"])
    assert finding(ulter.calibrate(ulter.read_log(table), method="em"), "identification").blocking


@pytest.mark.parametrize("design", ["shuffle", "swap"])
def test_trust_bias_is_found_where_it_is_and_only_there(design):
    trusting, curves = Users(trust=True), []
    for seed in range(3):
        bias = ulter.calibrate(simulated(60_000, users=trusting, designs={design: 0.3}, seed=seed))
        assert bias.trust == "measured"
        assert bias.to_frame()["offset"][0] > 0.4
        curves.append(bias.alpha[0])
        plain = ulter.calibrate(simulated(30_000, designs={design: 0.3}, seed=seed))
        assert plain.trust == "absent"
        assert "offset" not in plain.to_frame()
    assert error(curves, trusting.propensity(POSITIONS)) < 0.15


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("trust", [False, True])
def test_trust_bias_stays_right_on_a_large_log(trust, seed):
    users = Users(trust=trust)
    bias = ulter.calibrate(simulated(400_000, of=corpus(3000), users=users, designs={"swap": 0.5}, seed=seed))
    assert bias.trust == ("measured" if trust else "absent")
    assert error([bias.alpha[0]], users.propensity(POSITIONS)) < (0.15 if trust else 0.03)


def test_layouts_get_their_own_curves_and_small_ones_borrow():
    table = simulate(corpus(), 30_000, users={"desk": Users(eta=0.5), "phone": Users(eta=1.5)}, designs={"shuffle": 1})
    table["surface"] = table.pop("device").astype(str).mask(table.index < 100, "watch")
    bias = ulter.calibrate(ulter.read_log(table), by="surface", trust=False)
    curves = bias.to_frame().pivot(index="position", columns="surface", values="propensity")
    assert error(curves["desk"], TRUTH**0.5) < 0.06
    assert error(curves["phone"], TRUTH**1.5) < 0.12
    assert error(curves["watch"], bias.alpha[0]) < 0.35
    assert not bias.layout_of(ulter.read_log(table[:1000].assign(surface="never seen"))).any()


@pytest.mark.parametrize("evidence", ["original positions", "features"])
@pytest.mark.parametrize("fault", ["best kept near the top", "depth not logged"])
def test_a_shuffle_that_is_not_one_is_caught(evidence, fault):
    of = corpus(3000)
    table = simulate(of, 3000, repeats=False, designs={"shuffle": 1}, shuffle_depth=5).drop(columns="shuffle_depth")
    if fault == "best kept near the top":
        jitter = table["original_position"] + np.random.default_rng(0).normal(0, 3, len(table))
        table["position"] = jitter.groupby(table["impression_id"], observed=True).rank()
    log = (
        ulter.read_log(table)
        if evidence == "original positions"
        else ulter.read_log(table.drop(columns="original_position"), of.frame())
    )
    bias = ulter.calibrate(log)
    if (fault, evidence) == ("depth not logged", "original positions"):  # those show how deep it went
        assert not bias.blocking
        assert bias.measured.tolist() == [True] * 5 + [False] * 5
    else:
        assert finding(bias, "randomness").blocking


def test_cascade_users_unlike_traffic_and_drift_are_noticed():
    assert finding(
        ulter.calibrate(simulated(users=Users(eta=0, cascade=0.9)), click_model="position"), "cascade"
    ).blocking
    table = simulate(corpus(), 8000, designs={"swap": 0.3})
    table["device"] = np.where(table["intervention"] == "swap", "phone", "desk")
    assert finding(ulter.calibrate(ulter.read_log(table)), "traffic").blocking

    def measured(eta, **options):
        return ulter.calibrate(
            simulated(30_000, users=Users(eta=eta), designs={"shuffle": 1}, seed=int(eta * 10)), **options
        )

    before = measured(1.0)
    assert finding(measured(0.5, previous=before), "drift").blocking
    assert finding(measured(0.9, previous=before), "drift").level == "noted"
    assert not measured(0.5, previous=before, limits={"drift": 2}).blocking


@pytest.mark.parametrize("trust", [False, True])
def test_corrected_clicks_are_unbiased_where_raw_ones_are_not(trust):
    users, of = Users(trust=trust, noise=0), corpus(5)
    truth = ulter.Bias.assume(users.propensity(POSITIONS))
    truth.beta[0] = users.click_chance(POSITIONS, 0.0)
    scale = users.click_chance(POSITIONS, 1.0)[0] - truth.beta[0, 0]
    grades = pd.Series(of.grades / 2, pd.MultiIndex.from_frame(of.frame()[["query_id", "doc_id"]]))
    errors = []
    for seed in range(5):
        log = simulated(40_000, of=of, users=users, seed=seed)
        feedback = truth.feedback(log, clips=[0.0])
        wanted = (
            scale
            * grades[
                pd.MultiIndex.from_frame(log.candidates.frame(feedback.candidate)[["query_id", "doc_id"]])
            ].to_numpy()
        )
        traffic = feedback.impressions[feedback.list_of]
        errors.append(
            [
                estimate - wanted
                for estimate in (feedback.relevance, feedback.weights[0.0] / traffic, feedback.labels / traffic)
            ]
        )
    ratio, inverse, raw = np.abs(np.mean(errors, axis=0)).max(axis=1)
    assert ratio < 0.04
    assert inverse < 0.04
    assert raw > 0.3


def test_clicks_at_two_positions_of_one_list_weigh_differently():
    table = pd.DataFrame({"impression_id": "a", "doc_id": list("xyz"), "position": [1, 4, 8], "click": [1, 0, 1]})
    weights = ulter.Bias.assume(eta=1).feedback(ulter.read_log(table), clips=[0.0, 0.25]).weights
    np.testing.assert_allclose(np.sort([weights[0.0], weights[0.25]]), [[0, 1, 8], [0, 1, 4]], rtol=1e-6)


def test_an_explored_result_takes_the_policys_propensity():
    rows = (
        [(str(n), "top", 1, 0, 1) for n in range(10)]
        + [(str(n), "usual", 2, 0, 2) for n in range(9)]
        + [("9", "deep", 2, 1, 5)]
    )
    table = pd.DataFrame(rows, columns=["impression_id", "doc_id", "position", "click", "original_position"])
    table = table.assign(candidate_count=5, intervention=np.where(table["impression_id"] == "9", "explore", ""))
    feedback = ulter.Bias.assume(eta=1).feedback(ulter.read_log(table), clips=[0.0])
    assert len(feedback.unit) == 1
    assert feedback.weights[0.0].max() == pytest.approx(1 / (0.1 * 0.5))


def test_the_planner_predicts_the_error_and_the_cost():
    existing = simulate(corpus(), 60_000, designs={"swap": 0.3}, seed=100)
    usual = existing[existing["intervention"] == "none"]["click"].mean() * 10
    for planned in ulter.plan(ulter.read_log(existing), 0.06).table.query("design != 'adjacent'").itertuples():
        tables = [simulate(corpus(), planned.impressions, designs={planned.design: 1}, seed=seed) for seed in range(20)]
        assert error(
            [ulter.calibrate(ulter.read_log(table), trust=False).alpha[0] for table in tables]
        ) == pytest.approx(0.06, rel=0.25)
        assert np.mean([usual * planned.impressions - table["click"].sum() for table in tables]) == pytest.approx(
            planned.clicks_lost, rel=0.3
        )
        assert planned.share * planned.days * 6000 == pytest.approx(planned.impressions, rel=0.01)


def test_feedback_gives_each_item_its_mean_logged_rank():
    table = pd.DataFrame(
        {
            "impression_id": [1, 1, 2, 2, 3, 3, 4, 4],
            "doc_id": list("abbabacd"),
            "position": [1, 2] * 4,
            "click": [1, 0] * 4,
            "intervention": ["none"] * 4 + ["shuffle"] * 4,
        }
    )
    log = ulter.read_log(table)
    weight = np.where(log.rows().candidate[::2] == log.rows().candidate[0], 3.0, 1.0)
    feedback = ulter.Bias.assume(eta=1).feedback(log, weight=weight)
    ranks = dict(zip(log.frame_of(feedback.candidate)["doc_id"], feedback.rank, strict=True))
    assert ranks == pytest.approx({"a": 1.25, "b": 1.75, "c": np.nan, "d": np.nan}, nan_ok=True)
