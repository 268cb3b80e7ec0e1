"""Revenue, and the queries that move. All clicks and conversions are simulated."""

from dataclasses import replace

import numpy as np
import pytest

import ulter
from benchmarks.revenue import Shop
from tests.helpers import corpus
from ulter.evaluation.verdict import Estimate
from ulter.ranks import dcg
from ulter.report.plain import in_percent
from ulter.simulation import Users, simulate, weak_ranker

CURVE = replace(ulter.Bias.assume(eta=1), method="randomized", trust="absent", trust_bound=(0.0, 1.0))
SHOP = Shop(3000, 1.0)
SCORES = SHOP.cheapener()
FEATURES = SHOP.corpus.frame().assign(score=SCORES, price=SHOP.prices)


def test_a_model_that_wins_clicks_and_loses_money_is_blocked_unless_the_loss_is_accepted():
    log = ulter.read_log(SHOP.table(150_000, 0), FEATURES)
    cheap = lambda frame: frame["score"] - 0.2 * np.log(frame["price"])  # noqa: E731
    verdict = ulter.compare(cheap, None, log, CURVE)
    assert verdict.low > 0
    assert verdict.outcome == "worse"
    assert "clearly loses value" in verdict.reasons[0]
    assert ulter.compare(cheap, None, log, CURVE, protect=["conversion"]).promote
    worths = [0.1 + 0.9 * SHOP.relevant, 0.2 * SHOP.relevant, 0.2 * SHOP.relevant * SHOP.prices]
    for change, name, worth in zip(verdict.changes, ("clicks", "conversions", "value"), worths, strict=True):
        truth = [SHOP.earned(scores, worth) for scores in (SHOP.logger, cheap(FEATURES).to_numpy())]
        assert change.name == name
        assert [change.champion, change.challenger] == pytest.approx(truth, rel=0.05)


def test_value_intervals_cover():
    truth = SHOP.revenue(SCORES) - SHOP.revenue(SHOP.logger)
    changes = [
        ulter.compare("score", None, ulter.read_log(SHOP.table(3000, seed), FEATURES), CURVE).changes[-1]
        for seed in range(60)
    ]
    assert np.mean([change.low <= truth <= change.high for change in changes]) > 0.86


@pytest.mark.parametrize("learner", ["auto", "svm"])
def test_training_on_value_earns_more_and_one_huge_order_changes_little(learner):
    table, features = SHOP.table(15_000, 0), FEATURES.drop(columns="score")
    table.loc[table.query("conversion == 1 and conversion_value < 10").index[0], "conversion_value"] = 1e9
    log = ulter.read_log(table, features)
    models = {label: ulter.train(log, CURVE, learner, label=label) for label in ("click", "value")}
    earned = {label: SHOP.revenue(model.predict(features)) for label, model in models.items()}
    assert earned["value"] > 1.1 * earned["click"]
    assert ulter.Ranker.from_dict(models["value"].to_dict()).label.noun == "value"


def test_values_follow_their_rows_across_files_and_bases():
    table = simulate(corpus(), 500, users=Users(conversion=0.5), prices=np.arange(1.0, 3001)).drop(columns="conversion")
    mixed = table.assign(position=table["position"] - 1, original_position=table["original_position"] - 1).sample(
        frac=1
    )
    log = ulter.read_log([mixed[:2000], mixed[2000:]])
    tally = log.tally(np.zeros(500, np.int32), log.weights)
    np.testing.assert_allclose(
        np.bincount(tally.position, tally.value)[1:], table.groupby("position")["conversion_value"].sum()
    )
    assert tally.conversion.sum() == (table["conversion_value"] > 0).sum()
    with pytest.raises(ulter.DataError, match="conversion_value is not a finite number of 0 or more"):
        ulter.read_log(table.assign(conversion_value=-1))
    with pytest.raises(ulter.DataError, match="every file needs conversion_value"):
        ulter.train(ulter.read_log(table.drop(columns="conversion_value"), corpus().frame()), CURVE, label="value")


@pytest.mark.parametrize("seed", range(3))
def test_a_planted_group_tops_the_losers_and_no_personal_query_is_named(seed):
    of = corpus()
    logger = of.grades + of.features @ weak_ranker(of)
    harm = dcg(logger, of.grades, of.offsets) - dcg(-logger, of.grades, of.offsets)
    harmed = 1 + np.argsort(-harm[1:80])[:5]
    noise = np.random.default_rng(seed).standard_normal(3000)
    features = of.frame().assign(score=np.where(np.isin(of.query, [*harmed, 0]), -logger, logger + 0.2 * noise))
    table = simulate(of, 60_000, rankers=logger, skew=0.9, people=20_000, seed=seed)
    few = np.char.add("u", (np.arange(len(table)) // 10 % 9).astype(str))
    table["user_id"] = np.where(table["query_id"] == of.query_ids[0], few, table["user_id"])
    verdict = ulter.compare("score", None, ulter.read_log(table, features), CURVE)
    assert {loser.query for loser in verdict.losers[:5]} == set(of.query_ids[harmed])
    worst = features.assign(logger=logger)[features["query_id"] == verdict.losers[0].query]
    assert verdict.losers[0].before == worst.nlargest(5, "logger")["doc_id"].tolist()
    assert verdict.losers[0].after == worst.nlargest(5, "score")["doc_id"].tolist()


def test_queries_that_cannot_be_told_apart_are_not_ranked():
    of = corpus()
    logger = of.grades + of.features @ weak_ranker(of)
    for seed in range(12):
        nudged = logger + 0.1 * np.random.default_rng(seed).standard_normal(len(logger))
        log = ulter.read_log(simulate(of, 2000, rankers=logger, seed=seed), of.frame().assign(score=nudged))
        verdict = ulter.compare("score", None, log, CURVE)
        listed = [query.change for query in verdict.winners + verdict.losers]
        assert len(set(listed)) == len(listed)


@pytest.mark.parametrize(
    ("figures", "words"),
    [
        (("clicks", 1, 1.04, 0.031, 0.06), "About 4% more clicks than today (3% to 6%)."),
        (("value", 2, 1.8, -0.3, -0.01), "About 10% less value than today (0.5% to 15%)."),
        (("conversions", 1, 1.01, -0.01, 0.04), "No clear change in conversions against today (-1.0% to +4%)."),
    ],
)
def test_a_change_in_plain_words(figures, words):
    assert in_percent(Estimate(*figures)) == words


def test_a_sparse_log_gets_a_wider_holdout_unless_the_setting_forbids_it():
    log = ulter.read_log(simulate(corpus(), 3000, days=240, designs={"shuffle": 0.3}), corpus().frame())
    assert ulter.study(log, learner="linear").recent.impressions == 600
    narrow = ulter.study(log, learner="linear", holdout_days=2).verdict
    assert not narrow.promote
    assert "holdout_days = 2 leaves only 0.8%" in " ".join(narrow.reasons)
