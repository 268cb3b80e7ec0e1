import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import Lookup, corpus, simulated
from ulter.ranks import dcg, value_of_rank
from ulter.simulation import Users, simulate, weak_ranker
from ulter.simulation.mishaps import rows_in, with_bots

OF = corpus(400, 20)
LOGGER = OF.features @ weak_ranker(OF)
NOISE = np.random.default_rng(0).standard_normal(len(LOGGER))
GOOD, FAIR = OF.grades + 0.5 * NOISE, OF.grades + 1.5 * NOISE


def logged(impressions=12_000, seed=0, **options):
    return simulated(
        impressions, of=OF, rankers=LOGGER, seed=seed, **{"cutoff": 10, "designs": {"shuffle": 0.2}, **options}
    )


def shown_to(depth):
    return value_of_rank(LOGGER, OF.offsets, np.arange(1, 21.0)) <= depth


def true_dcg(scores, depth=10):
    keep = shown_to(depth)
    return dcg(scores[keep], 0.1 + 0.9 * OF.grades[keep] / 2, np.arange(0, keep.sum() + 1, depth)).mean()


def mimic(scores):
    """Exactly as good, with equally relevant results put in the logger's order."""
    keep, changed = np.flatnonzero(shown_to(10)), scores.copy()
    order = [keep[np.lexsort((by[keep], OF.grades[keep], OF.query[keep]))] for by in (LOGGER, scores)]
    changed[order[0]] = scores[order[1]]
    return changed


def test_the_lift_is_the_arithmetic_of_the_definition():
    table = simulate(OF, 300, rankers=LOGGER, cutoff=10, designs={})
    verdict = ulter.compare(Lookup(OF, GOOD), None, ulter.read_log(table), ulter.Bias.assume(eta=1))
    table["rank"] = (
        table.assign(score=Lookup(OF, GOOD).predict(table))
        .groupby("impression_id", observed=True)["score"]
        .rank(ascending=False)
    )
    weight = table["click"] * table["position"]
    assert verdict.lift == pytest.approx(
        (weight * (1 / np.log2(1 + table["rank"]) - 1 / np.log2(1 + table["position"]))).sum() / 300
    )
    metrics = {estimate.name: estimate for estimate in verdict.metrics}
    assert metrics["Mean rank of relevant results"].challenger == pytest.approx(
        np.average(table["rank"], weights=weight)
    )
    assert metrics["Expected clicks"].champion == pytest.approx(table["click"].sum() / 300)
    assert metrics["DCG@10, self-normalised IPS"].lift == pytest.approx(verdict.lift * 300 / weight.sum())


@pytest.mark.parametrize("trust", [False, True])
def test_error_rates_with_an_estimated_bias(trust):
    promoted, covered = [], []
    for seed in range(40):
        past, recent = logged(20_000, seed, users=Users(trust=trust)).split(0.4)
        bias = ulter.calibrate(past)
        equal, worse, better = (
            ulter.compare(Lookup(OF, scores), Lookup(OF, FAIR), recent, bias) for scores in (mimic(FAIR), LOGGER, GOOD)
        )
        promoted.append([equal.promote, worse.promote, better.promote])
        covered.append(
            equal.low <= 0 <= equal.high if trust else better.low <= true_dcg(GOOD) - true_dcg(FAIR) <= better.high
        )
    equal, worse, better = np.sum(promoted, axis=0)
    assert equal <= 0.05 * 40 and worse == 0 and better >= 0.9 * 40 and sum(covered) >= 0.875 * 40


def test_three_outcomes_in_plain_words():
    log = logged()
    bias = ulter.calibrate(log)
    assert ulter.compare(Lookup(OF, -GOOD), None, log, bias).outcome == "worse"
    better = ulter.compare(Lookup(OF, GOOD), None, log, bias)
    assert (better.outcome, better.promote, better.depth) == ("better", True, 10)
    unsure = ulter.compare(Lookup(OF, GOOD), None, log, bias, margin=better.lift - 0.02)
    assert (
        unsure.outcome == "not enough evidence" and unsure.more_traffic > 1 and "times the traffic" in unsure.reasons[0]
    )
    assert "effective clicks" in ulter.compare(Lookup(OF, GOOD), None, log, bias, min_effective_clicks=10**6).reasons[0]
    assert "no measured curve" in ulter.compare(Lookup(OF, GOOD), None, log, None).reasons[0]
    same = ulter.compare(Lookup(OF, GOOD), Lookup(OF, GOOD), log, bias)
    assert (same.lift, same.promote) == (0, False)


def test_ties_do_not_fall_in_the_logged_order():
    log = logged()
    verdict = ulter.compare(Lookup(OF, 0 * GOOD), None, log, ulter.calibrate(log))
    assert verdict.low < true_dcg(0 * GOOD) - true_dcg(LOGGER) < verdict.high < 0


def test_the_logged_order_is_the_one_before_the_intervention():
    table = simulate(OF, 3000, rankers=LOGGER, cutoff=10, designs={"shuffle": 0.4, "swap": 0.2})
    table[["position", "original_position"]] **= 2  # gaps must not count against it
    bias = ulter.Bias.assume(eta=0.5)
    assert ulter.compare(Lookup(OF, LOGGER), None, ulter.read_log(table), bias).lift == pytest.approx(0, abs=1e-12)
    table["original_position"] = table["original_position"].mask(table["intervention"] == "shuffle")
    verdict = ulter.compare(Lookup(OF, LOGGER), None, ulter.read_log(table), bias)
    assert verdict.impressions == (table["intervention"] != "shuffle").sum() / 10 and "left out" in " ".join(
        verdict.reasons
    )


def test_repeating_a_user_or_a_query_adds_no_evidence():
    table = simulate(corpus(2000), 2000, repeats=False, designs={}).assign(user_id=lambda rows: rows["impression_id"])
    model, bias = Lookup(corpus(2000), corpus(2000).grades), ulter.Bias.assume(eta=1)
    copies = pd.concat(
        [table.assign(impression_id=table["impression_id"].astype(str) + f"-{n}", copy=n) for n in range(4)]
    )

    def width(rows, ranker=model):
        verdict = ulter.compare(
            ranker, None, ulter.read_log(rows, feature_columns=["grade"] if "grade" in rows else []), bias
        )
        return verdict.high - verdict.low

    assert width(copies.drop(columns="user_id")) == pytest.approx(width(table), rel=0.02)

    class ByGrade:
        def predict(self, frame):
            return frame["grade"]

    distinct_queries = copies.assign(grade=model.predict(copies), query_id=copies["impression_id"])
    assert width(distinct_queries, ByGrade()) == pytest.approx(width(table), rel=0.02)
    assert width(distinct_queries.drop(columns="user_id"), ByGrade()) == pytest.approx(width(table) / 2, rel=0.02)


def test_a_doubtful_curve_widens_the_interval_and_so_does_trying_again():
    log, pair = logged(), (Lookup(OF, mimic(FAIR)), Lookup(OF, FAIR))
    rough, sharp = (ulter.calibrate(logged(size, seed=5)) for size in (1000, 60_000))
    widths = [
        (verdict := ulter.compare(*pair, log, bias, attempt=attempt)).high - verdict.low
        for bias, attempt in ((sharp, 1), (sharp, 5), (rough, 1))
    ]
    assert widths[1] > 1.4 * widths[0] and widths[2] > 1.4 * widths[0]


@pytest.mark.parametrize("users", [Users(eta=1.4), Users(trust=True)], ids=["steeper", "trust"])
def test_an_assumed_curve_does_not_promote_what_only_exploits_it(users):
    verdict = ulter.compare(
        Lookup(OF, mimic(FAIR)), Lookup(OF, FAIR), logged(40_000, users=users), ulter.Bias.assume(eta=1)
    )
    assert verdict.low > 0 and not verdict.promote and "may come from" in verdict.reasons[0]


def test_a_failed_check_blocks():
    log = logged(users=Users(cascade=0.95))
    verdict = ulter.compare(Lookup(OF, GOOD), None, log, ulter.calibrate(log, click_model="position"))
    assert verdict.low > 0 and not verdict.promote and "cascade" in " ".join(verdict.reasons)


def test_a_clear_loss_on_one_device_blocks():
    table = simulate(OF, 12_000, rankers=LOGGER, cutoff=10, designs={"shuffle": 0.2})
    table["device"] = np.where(table["query_id"].cat.codes < 40, "phone", "desk")
    log, model = ulter.read_log(table), Lookup(OF, np.where(OF.query < 40, -GOOD, GOOD))
    verdict = ulter.compare(model, None, log, ulter.calibrate(log))
    assert verdict.low > 0 and not verdict.promote and "device = phone" in verdict.reasons[0]
    assert ulter.compare(model, None, log, ulter.calibrate(log), segments=[]).promote


def test_explore_traffic_reaches_below_the_cutoff():
    past, recent = logged(100_000, designs={"shuffle": 0.1, "explore": 0.5}).split(0.5)
    bias = ulter.calibrate(past)
    deep = ulter.compare(Lookup(OF, GOOD), None, recent, bias)
    assert deep.depth == 20 and deep.low < true_dcg(GOOD, 20) - true_dcg(LOGGER, 20) < deep.high
    model = ulter.train(past, bias, "linear")
    assert ulter.compare(model, None, recent, bias).unjudged["challenger"] < 0.02
    shallow = ulter.compare(model, None, logged(start="2027-01-01"), bias)
    in_top = value_of_rank(model.predict(OF.frame()), OF.offsets, np.arange(1, 21.0)) <= 10
    assert shallow.depth == 10 and shallow.unjudged == {
        "champion": 0,
        "challenger": pytest.approx(1 - shown_to(10)[in_top].mean(), abs=0.02),
    }


@pytest.mark.parametrize("dated", [True, False])
def test_the_window_is_later_than_what_either_model_saw(dated):
    table = simulate(OF, 6000, rankers=LOGGER, cutoff=10)
    log, bias = (
        ulter.read_log(table if dated else table.drop(columns="timestamp"), OF.frame()),
        ulter.Bias.assume(eta=1),
    )
    challenger, champion = (ulter.train(log.split(holdout)[0], bias, "linear") for holdout in (0.5, 0.1))
    assert ulter.compare(challenger, champion, log, bias).impressions == log.split(0.1)[1].impressions
    assert ulter.compare(ulter.train(log, bias, "linear"), None, log, bias).outcome == "not enough evidence"


def test_a_champion_that_needs_a_lost_feature_is_an_error():
    champion = ulter.train(logged(), ulter.Bias.assume(eta=1), "linear")
    later = ulter.read_log(simulate(OF, 500, start="2027-01-01"), OF.frame().drop(columns="f2"))
    with pytest.raises(ulter.DataError, match="champion cannot be judged.*f2"):
        ulter.compare(Lookup(OF, GOOD), champion, later, ulter.Bias.assume(eta=1))


def test_an_outside_model_is_judged_on_later_impressions_only_if_its_date_is_known():
    log, bias, model = logged(), ulter.Bias.assume(eta=1), Lookup(OF, GOOD)
    unknown = " ".join(ulter.compare(model, None, log, bias).reasons)
    assert "later" not in unknown and "trained_until" in unknown
    dated = ulter.compare(model, None, log, bias, trained_until="2026-01-09T01:00+01:00")
    assert dated.impressions == 2399 and "later impressions" in dated.reasons[1]
    assert not ulter.compare(model, None, log, bias, trained_until="2026-02-01").promote
    with pytest.raises(ulter.SettingsError, match="trained_until must be a time"):
        ulter.compare(model, None, log, bias, trained_until="03/04/2026")


def test_the_lift_must_hold_without_a_busy_id_that_passed_for_a_crowd():
    table = simulate(OF, 12_000, rankers=LOGGER, cutoff=10, designs={"shuffle": 0.2}, people=5000)
    # It clicks as often and as high as anyone, but by a taste that no feature shows.
    rival, taste = Lookup(OF, LOGGER), 3.0 * (NOISE > 0)
    liked = taste[rows_in(OF, table)] > 0
    by_position = table.groupby("position")["click"].transform("mean")
    log = ulter.read_log(with_bots(table, 0.3, 2 * liked * by_position))
    verdict = ulter.compare(Lookup(OF, LOGGER + taste), rival, log, ulter.calibrate(log))
    assert not log.accounting.set_aside and verdict.low > 0
    assert not verdict.promote and "busiest user ids" in verdict.reasons[0]


def personalised(seed, rankers=("a",)):
    """Each impression has tastes of its own, which the ranker knows and no feature shows."""
    rng, size = np.random.default_rng(seed), 8000
    query, shared = rng.integers(40, size=size), rng.normal(size=(40, 10))
    relevance = 1 / (1 + np.exp(1 - 0.5 * shared[query] - 1.5 * rng.normal(size=(size, 10))))
    ranker = rng.choice(rankers, size)
    rank = np.argsort(np.argsort(-relevance + 0.2 * rng.normal(size=(size, 10)))) + 1
    columns = {"impression_id": np.arange(size)[:, None], "query_id": query[:, None], "ranker": ranker[:, None]}
    columns |= {"doc_id": np.arange(10), "position": rank, "click": rng.random((size, 10)) < relevance / rank}
    columns |= {"shared": shared[query], "truth": relevance}
    return pd.DataFrame({name: np.broadcast_to(column, (size, 10)).ravel() for name, column in columns.items()})


@pytest.mark.parametrize("seed", range(2))
def test_a_personalised_logged_order_keeps_its_credit_and_cannot_be_harvested(seed):
    from sklearn.linear_model import Ridge

    table = personalised(seed, rankers=("a", "b"))
    log, model = ulter.read_log(table, feature_columns=["shared"]), Ridge().fit(table[["shared"]], table["truth"])
    offsets = np.arange(0, len(table) + 1, 10)
    ours, logged_order = (
        dcg(table[name].to_numpy() * sign, table["truth"].to_numpy(), offsets).mean()
        for name, sign in (("shared", 1), ("position", -1))
    )
    verdict = ulter.compare(model, None, log, ulter.Bias.assume(eta=1))
    assert verdict.outcome == "worse" and verdict.lift == pytest.approx(ours - logged_order, abs=0.06)
    assert [finding.name for finding in ulter.calibrate(log).blocking] == ["stability"]


@pytest.mark.parametrize("column", ["query_id", "user_id"])
def test_one_huge_query_or_placeholder_user_does_not_distort_the_interval(column):
    of = corpus(2000)
    table = (
        simulate(of, 2000, repeats=False, designs={})
        .merge(of.frame())
        .assign(user_id=lambda rows: rows["impression_id"])
    )
    model, bias = (
        ulter.train(
            ulter.read_log(
                table.drop(columns="timestamp").assign(impression_id=table["query_id"]), feature_columns=["f*"]
            ),
            None,
            "naive",
        ),
        ulter.Bias.assume(eta=1),
    )
    lumped = table.assign(**{column: table[column].astype(str).mask(table.index < 8000, "anonymous")})
    plain, skewed = (
        ulter.compare(model, None, ulter.read_log(rows, feature_columns=["f*"]), bias) for rows in (table, lumped)
    )
    assert skewed.high - skewed.low == pytest.approx(plain.high - plain.low, rel=0.05)


def test_a_shuffle_campaign_does_not_stand_in_for_the_logged_order():
    usual, campaign = simulate(OF, 3000, prefix="a"), simulate(OF, 1000, designs={"shuffle": 1}, start="2026-02-01")
    log = ulter.read_log([usual, campaign.drop(columns="original_position")])
    verdict = ulter.compare(Lookup(OF, GOOD), None, log.split()[1], ulter.Bias.assume(eta=1))
    assert not verdict.promote and "left out" in " ".join(verdict.reasons)
