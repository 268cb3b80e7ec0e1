"""`ulter.study` on logs shaped as real sites' are. All clicks are simulated."""

from dataclasses import replace

import numpy as np
import pytest

import ulter
from tests.helpers import corpus
from ulter.config import Settings
from ulter.evaluation.attempts import attempt_number, window_of
from ulter.simulation import Users, incumbent, mishaps, simulate, synthetic_corpus
from ulter.studies import EarlierRuns, Study

OF = corpus()
QUICK = {"learner": "linear"}


def logged(seed=0, impressions=6000, **options):
    table = simulate(OF, impressions, seed=seed, **{"designs": {"shuffle": 0.3}, "skew": 0.5, **options})
    return mishaps.with_logged_features(table, OF, seed=seed)


def read(table, columns=("f*",), **options):
    return ulter.read_log(table, feature_columns=columns, **options)


@pytest.fixture(scope="module")
def poor_champion():
    return ulter.study(read(logged(9, start="2025-12-01"), ["f2", "f5"]), **QUICK).model


def test_study_is_the_documented_steps():
    log = read(logged())
    past, recent = log.split(0.3, max_days=7)
    bias = ulter.calibrate(past, trust=False)
    model = ulter.train(past, bias, "svm", C=1).remember(recent)
    result = ulter.study(log, holdout=0.3, trust=False, learner="svm", C=1, k=5)
    assert result.model.to_dict() == model.to_dict() and result.bias.to_dict() == bias.to_dict()
    verdict = ulter.compare(model, None, recent, bias, k=5)
    assert (verdict.outcome, verdict.lift) == (result.verdict.outcome, pytest.approx(result.verdict.lift, abs=1e-3))
    assert "promote" in repr(result)
    with pytest.raises(ulter.SettingsError, match="lerner is not a setting.*learner"):
        ulter.study(log, lerner="svm")


@pytest.mark.parametrize("name", list("abcd"))
def test_features_logged_with_each_impression_of_a_few_queries(name):
    table = logged(impressions=12_000).assign(
        query_id=lambda rows: name + (rows["query_id"].cat.codes % 40).astype(str)
    )
    assert ulter.study(read(table), **QUICK).verdict.promote


def test_a_challenger_must_beat_the_live_order_too():
    earlier = read(logged(9, start="2025-12-01"), ["f2", "f5"])
    poor_champion = ulter.train(earlier, ulter.calibrate(earlier), "linear", context=False)
    log = read(logged(impressions=15_000, rankers=OF.grades + 0.1 * OF.features[:, 5]))
    verdict = ulter.study(log, poor_champion, serving_features=["f*"], context=False, **QUICK).verdict
    assert verdict.low > 0 > verdict.over_logged.high and (verdict.outcome, verdict.promote) == ("worse", False)
    assert verdict.champion_is_behind and "fallen behind" in " ".join(verdict.reasons)
    assert verdict.over_logged.lift - verdict.champion_over_logged.lift == pytest.approx(verdict.lift)


def test_a_new_feature_waits_for_a_person_or_a_setting(poor_champion):
    log = read(logged())
    held = ulter.study(log, poor_champion, **QUICK).verdict
    assert (held.outcome, held.promote) == ("better", False) and "f1, f3, f4, f6" in held.reasons[0]
    allowed = ulter.study(log, poor_champion, serving_features=["f1", "f2", "f5"], **QUICK)
    assert allowed.verdict.promote and allowed.model.features == ["f1", "f2", "f5"]
    with pytest.raises(ulter.SettingsError, match="serving_features matches none"):
        ulter.study(log, serving_features=["price"])


@pytest.mark.parametrize(("new_name", "latest"), [("f2_new", 0.5), ("f2_new", 0.02), (None, 0.1), (None, 1.0)])
def test_a_feature_that_the_champion_lost_is_named_and_leaves_a_model_to_promote(poor_champion, new_name, latest):
    table = mishaps.with_changed_column(logged(), "f2", new_name, latest).dropna(axis=1, how="all")
    result = ulter.study(read(table), poor_champion, serving_features=["f*"], **QUICK)
    assert not result.verdict.promote and "champion needs the feature f2," in result.verdict.reasons[0]
    assert result.verdict.rival == "the logged order" and result.verdict.low > 0
    assert np.isfinite(result.model.predict(table[-10:].dropna(axis=1, how="all"))).all()


def test_compare_alone_names_a_lost_feature_and_so_do_undated_files(poor_champion):
    past, recent = read(mishaps.with_changed_column(logged(), "f2", None, 0.1)).split()
    bias = ulter.calibrate(past)
    verdict = ulter.compare(ulter.train(past, bias, "linear"), poor_champion, recent, bias, form="features-only")
    assert verdict.low > 0 and not verdict.promote and "champion needs the feature f2" in " ".join(verdict.reasons)
    table = logged().drop(columns="timestamp")
    assert Study(read([table[:30_000], table[30_000:].drop(columns="f2")]), Settings()).lost == ["f2"]


def test_a_rare_feature_is_not_lost():
    table = logged()
    table["f6"] = table["f6"].where(np.random.default_rng(0).random(len(table)) < 0.001)
    assert Study(read(table), Settings()).lost == []


def test_a_champion_dated_by_a_wrong_clock_does_not_block_the_gate(poor_champion):
    from_the_future = replace(poor_champion, seen=replace(poor_champion.seen, time=2 * 10**15))
    assert ulter.study(read(logged()), from_the_future, serving_features=["f*"], **QUICK).verdict.promote


def test_undated_nights_cost_only_when_they_share_their_impressions():
    nights = [
        ulter.read_log(simulate(OF, 1000, prefix=f"{n}-").drop(columns="timestamp")).split()[1] for n in range(15)
    ]
    windows = [window_of(night) for night in nights]
    assert attempt_number(nights[-1], windows[:-1]) == 1 and attempt_number(nights[-1], windows * 2) == 3


def test_challengers_on_one_window_face_a_rising_bar():
    log = read(logged())
    recent, older = log.split(0.2)[1], log.split(0.2)[0].split(0.2)[1]
    precedent = EarlierRuns(windows=[window_of(window) for window in (recent, recent, older)])
    verdict = Study(log, Settings(train=QUICK), precedent).run().verdict
    assert verdict.confidence == pytest.approx(1 - 0.05 / 6)


def test_checks_and_words_follow_the_label():
    table = logged(impressions=10_000, users=Users(conversion=0.9))
    sound = ulter.study(read(table), label="conversion", **QUICK).verdict
    assert sound.promote and "of conversions" in sound.reasons[1] and sound.metrics[-1].name == "Expected conversions"
    few = ulter.study(read(table), label="conversion", min_effective_clicks=10**6, **QUICK).verdict
    assert "effective conversions" in few.reasons[0]

    kept = (table["intervention"] == "none") | (np.random.default_rng(0).random(len(table)) < 0.14)
    log = read(table.assign(conversion=table["conversion"] * kept))
    result = ulter.study(log, label="conversion", **QUICK)
    assert [finding.name for finding in result.bias.blocking] == ["conversion"] and not result.verdict.promote
    past, recent = log.split()
    alone = ulter.compare(result.model, None, recent, ulter.calibrate(past))
    assert not alone.promote and "clicks that convert differs" in " ".join(alone.reasons)
    assert ulter.study(log, **QUICK).verdict.promote


def all_alike(seed):
    """Then memory has nothing true to learn either."""
    return seed % 3 == 0


def noisy_site(seed):
    """A log of any shape in which no feature says anything about relevance, and its settings."""
    rng = np.random.default_rng([seed, 99])

    def pick(*choices):
        return choices[rng.integers(len(choices))]

    queries, width = pick(1, 12, 45, 400, 3000), pick(1, 3, 8)
    of = synthetic_corpus(queries, pick(1, 2, 10, 10, 25), width, short_lists=pick(0, 0.4), seed=seed)
    ranker = incumbent(of, pick("weak", "good", "hidden"), seed=seed) if len(of.grades) > 30 else of.grades
    users = Users(eta=pick(0.3, 1, 1.5), trust=pick(False, False, True), conversion=0.5)
    shuffled = pick(False, True)
    table = simulate(
        replace(of, grades=0 * of.grades + 1) if all_alike(seed) else of,
        pick(3, 40, 600, 2500, 2500, 6000),
        users=pick(users, {"phone": users, "desk": replace(users, eta=0.5)}),
        # An order worse than chance would make noise a true gain.
        rankers=pick(of.grades + 0.01 * rng.random(len(ranker)), ranker + 2 * of.grades),
        designs={"shuffle": 1.0}
        if shuffled
        else pick({"swap": 0.2}, {"shuffle": 0.3}, {"swap": 0.2, "explore": 0.2}, {}),
        cutoff=pick(None, 5),
        skew=pick(0, 1.2),
        people=pick(None, 5, 2000),
        days=pick(0.01, 10, 200),
        seed=seed,
    )
    if shuffled:  # the logged order is then a random one, and noise is its equal: the hardest case for the gate
        table = table.drop(columns="original_position")
    noise = rng.standard_normal((len(table), width))
    table = table.assign(**{f"f{n}": noise[:, n] for n in range(width)})
    table = pick(table, mishaps.with_bots(table, pick(0.02, 0.3), pick(1.0, 0.8 * (table["f0"] > 0.5)), seed=seed))
    table = pick(table, table, mishaps.with_changed_column(table, "f0", pick("f_new", None), pick(0.05, 0.5)))
    table = pick(table, table, table, mishaps.with_outcome(table, "f_cart", pick(0.01, 0.5), seed=seed))
    table = pick(table, mishaps.with_wrong_clocks(table, 0.02, pick(365, -9000)), table.drop(columns="timestamp"))
    settings = {
        "learner": pick("linear", "linear", "svm", "auto", "position"),
        "label": pick("click", "click", "mixed"),
    }
    return table, settings | pick({}, {}, {}, {"method": "assumed", "eta": 1}, {"preparation": "standard"})


SMALL_THRESHOLDS = {
    "ranking.dataset.PREPARATION_CELLS": 20_000,
    "ranking.context.training.PRIOR_CELLS": 20_000,
    "ranking.context.training.FEWEST_PRIOR_ITEMS": 3000,
    "ranking.context.tuning.TUNING_CELLS": 50_000,
    "state.signal.MOST_KEYS": 50,
    "ranking.tuning.MOST_CELLS": 100_000,
    "ranking.tuning.LARGE_LOG_CLICKS": 1000,
    "ranking.learners.trees.MOST_CELLS": 100_000,
    "ranking.learners.position.MOST_CELLS": 100_000,
    "bias.checks.shuffling.SAMPLE_ROWS": 2000,
    "bias.checks.traffic.SAMPLE_ROWS": 2000,
    "bias.checks.clicks.SAMPLE_CLICKS": 500,
    "bias.estimators.relevance_hint.MOST_ROWS": 5000,
    "bias.estimators.relevance_hint.MOST_FITTED_CANDIDATES": 1000,
    "features.leaks.MOST_SAMPLED": 2000,
    "logs.candidates.FILLED_AT_ONCE": 20_000,
    "features.changes.SAMPLE_CELLS": 20_000,
    "logs.screening.COMPARED_CELLS": 100_000,
}


def test_any_log_gives_a_verdict_or_our_error_and_noise_is_not_promoted(monkeypatch):
    """Every other log is taken past each threshold at which ulter samples, by lowering the thresholds."""
    promoted = []
    for seed in range(120):
        table, settings = noisy_site(seed)
        with monkeypatch.context() as patch:
            for name, value in SMALL_THRESHOLDS.items() if seed % 2 else ():
                patch.setattr(f"ulter.{name}", value)
            try:
                verdict = ulter.study(read(table), **settings).verdict
            except ulter.UlterError:
                continue
        assert np.isfinite([verdict.lift, verdict.low, verdict.high]).all(), seed
        promoted.append((verdict if all_alike(seed) else verdict.forms.get("features-only", verdict)).promote)
    assert len(promoted) >= 40 and np.mean(promoted) <= 0.05


def test_a_log_past_the_real_sampling_thresholds():
    of = synthetic_corpus(45, 10, 22, seed=1)
    table = mishaps.with_logged_features(simulate(of, 30_000, skew=1.2, people=9000), of)
    assert ulter.study(read(table), **QUICK).verdict.promote
