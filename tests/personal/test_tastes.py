"""Training with tastes, `predict` with a history, and the gate. All clicks are simulated."""

import json

import numpy as np
import pandas as pd
import pytest

import ulter
from benchmarks.personal.shop import TasteShop
from tests.personal.conftest import small_shop
from ulter.arrays import hash_text
from ulter.config import Settings
from ulter.report.result import RunResult
from ulter.report.top import top_of
from ulter.scoring import FormScorer, ModelScorer
from ulter.studies import Study


def true_gain(site, scores, over):
    return site.shop.true_clicks(site.later, scores).mean() / site.shop.true_clicks(site.later, over).mean() - 1


def personal_part(model, frame, history):
    return model.explain(frame, history).filter(like="(this ")


def test_tastes_earn_more_true_clicks_than_the_same_model_gives_strangers(site):
    assert true_gain(site, site.model.predict(site.later, history=site.log), site.model.predict(site.later)) > 0.04


def test_the_signals_that_are_kept_are_the_true_ones(site):
    signals = set(site.model.tastes.stored["weights"])
    assert {"this visitor's taste in price", "this session's taste in colour"} <= signals
    assert "this visitor's taste in rating" not in signals


@pytest.mark.parametrize("seed", [1, 2, 3])
def test_a_site_without_tastes_gets_none(seed):
    assert small_shop(seed, taste=0, sessions=700).model.tastes is None


@pytest.mark.parametrize("seed", [1, 2])
def test_pages_that_were_ordered_by_tastes_do_not_spoil_the_next_model(seed):
    """Their top results are good for their visitor, which must not be taken for an error in the curve."""
    shop = TasteShop(seed, 1.5, users=250, items=300, queries=30, shown=10)
    visits = shop.visits(800)
    by_taste = shop.browse(visits, swapped=0.4, live=np.argsort(-shop.appeal(visits), axis=1))
    model = ulter.train(shop.read(by_taste.assign(model_version=1)), ulter.calibrate(shop.read(by_taste)), "linear")
    rows = shop.browse(shop.visits(300)).merge(shop.catalogue(), on="doc_id")
    first_stage = shop.true_clicks(rows, -rows["first_stage_position"]).mean()
    assert not any(model.context.state["correction"]["position_errors"])
    assert shop.true_clicks(rows, model.predict(rows)).mean() > 1.02 * first_stage


def test_without_a_history_it_scores_as_a_model_that_is_not_personal(site):
    plain = ulter.train(site.past, site.bias, "linear", personalise=False)
    assert plain.tastes is None
    np.testing.assert_array_equal(site.model.predict(site.later), plain.predict(site.later))


def test_the_scoring_file_alone_scores_a_personal_model_for_strangers(site):
    stored = json.loads(json.dumps(site.model.to_dict()))
    alone = ModelScorer(FormScorer(stored), FormScorer(stored["context"]), None)
    np.testing.assert_allclose(alone.predict(site.later), site.model.predict(site.later), atol=1e-6)


def test_a_saved_model_keeps_its_tastes(site, tmp_path):
    site.model.save(tmp_path / "ranker.json")
    loaded = ulter.Ranker.load(tmp_path / "ranker.json")
    rows = site.later.head(300)
    np.testing.assert_array_equal(loaded.predict(rows, site.log), site.model.predict(rows, site.log))


def test_a_model_is_the_same_whatever_its_visitors_are_called(site):
    """So it can hold nothing about them. Only the sample's folds follow the ids, and move the weights a little."""
    renamed = site.clicks.assign(session_id="other-" + site.clicks["session_id"])
    other = ulter.train(site.shop.read(renamed).split()[0], site.bias, "linear").tastes.stored
    ours = site.model.tastes.stored
    assert other["numbers"]["price"] == ours["numbers"]["price"]
    name = "this visitor's taste in price"
    np.testing.assert_allclose(other["weights"][name], ours["weights"][name], atol=0.2)


def test_an_explanation_names_each_taste_and_sums_to_the_score(site):
    rows = site.later.head(500)
    parts = site.model.explain(rows, history=site.log)
    assert parts["(this visitor's taste in price)"].abs().max() > 0
    np.testing.assert_allclose(parts.sum(axis=1), site.model.predict(rows, history=site.log), atol=1e-6)


@pytest.mark.parametrize("seed", range(3))
def test_no_event_at_or_after_a_pages_time_changes_its_scores(site, seed):
    rng = np.random.default_rng(seed)
    moment = site.later["timestamp"].iloc[rng.integers(len(site.later) // 2, len(site.later))]
    asked = site.later[site.later["timestamp"] <= moment].tail(600)
    changed = site.clicks.copy()
    is_later = changed["timestamp"] >= moment
    # The asker now clicks everything, which makes the whole log's screening take them for a robot.
    changed.loc[is_later, "click"] = (rng.random(is_later.sum()) < 0.99).astype(int)
    for name in ("user_id", "session_id"):
        changed.loc[is_later, name] = asked[name].iloc[-1]
    changed = changed[~is_later | (rng.random(len(changed) // 10) < 0.7).repeat(10)]
    scores = site.model.predict(asked, history=site.shop.read(changed))
    np.testing.assert_allclose(scores, site.model.predict(asked, history=site.log), atol=1e-12)
    assert not np.allclose(scores, site.model.predict(asked))


def test_a_rows_score_depends_on_no_other_list(site):
    rows = site.later.tail(400)
    shuffled = rows.sample(frac=1, random_state=0)
    together = pd.Series(site.model.predict(shuffled, history=site.log), shuffled.index)
    np.testing.assert_allclose(together[rows.index[-10:]], site.model.predict(rows.tail(10), history=site.log))


def test_memory_takes_in_the_history_as_remember_does(site):
    page = site.later.tail(10).assign(timestamp=site.later["timestamp"].max() + pd.Timedelta(hours=1))
    page = page.drop(columns=["user_id", "session_id"])
    by_history = site.model.predict(page, history=site.log) - site.model.predict(page)
    remembered = site.model.remember(site.log).predict(page) - site.model.predict(page)
    assert np.corrcoef(by_history, remembered)[0, 1] > 0.9


@pytest.mark.parametrize("name", ["anonymous", "GUEST", "-1", None])
def test_a_shared_id_has_no_profile(site, name):
    everybody = site.clicks.assign(user_id=name, session_id=name)
    rows = site.later.tail(100).assign(user_id=name, session_id=name)
    assert not personal_part(site.model, rows, site.shop.read(everybody)).to_numpy().any()


def test_two_users_whose_hashes_end_alike_share_no_tastes(site):
    regular, stranger = "u71702", "u394860"
    assert len(set(hash_text([regular, stranger]) % 2**32)) == 1
    busiest = site.clicks["user_id"].value_counts().drop("anonymous").index[0]
    history = site.shop.read(site.clicks.replace({"user_id": {busiest: regular}}))
    rows = site.later.tail(100).assign(session_id="a new session")
    assert personal_part(site.model, rows.assign(user_id=regular), history).to_numpy().any()
    assert not personal_part(site.model, rows.assign(user_id=stranger), history).to_numpy().any()


def test_an_id_with_hundreds_of_pages_a_day_has_no_profile(site):
    start = site.clicks["timestamp"].min()
    crowded = site.clicks.assign(
        user_id="default", session_id=None, timestamp=start + (site.clicks["timestamp"] - start) / 100
    )
    rows = site.later.tail(10).assign(user_id="default", session_id=None, timestamp=crowded["timestamp"].max())
    assert not personal_part(site.model, rows, site.shop.read(crowded)).to_numpy().any()


def test_a_history_expires(site):
    page = site.later.tail(300)
    assert personal_part(site.model, page, site.log).to_numpy().any()
    much_later = page.assign(timestamp=page["timestamp"].max() + pd.Timedelta(days=91))
    assert not personal_part(site.model, much_later, site.log).to_numpy().any()


def test_a_history_that_cannot_be_used_is_refused_with_the_reason(site):
    with pytest.raises(ulter.DataError, match="needs a timestamp column"):
        site.model.predict(site.later.drop(columns="timestamp"), history=site.log)
    with pytest.raises(ulter.DataError, match="read_log"):
        site.model.predict(site.later, history=site.clicks)
    with pytest.raises(ulter.DataError, match="is empty"):
        site.model.predict(site.later.assign(timestamp=None), history=site.log)


@pytest.fixture(scope="module")
def studies(site):
    settings = Settings.model_validate({"train": {"learner": "linear"}})
    return {follows: Study(site.log, settings, has_control_group=follows).run() for follows in (False, True)}


def test_the_gate_credits_tastes_only_where_the_service_follows_visitors(studies):
    personal, for_strangers = (studies[follows].verdict.forms["context"].lift for follows in (True, False))
    assert personal > for_strangers + studies[True].personal.lift.lift / 2 > for_strangers


def test_the_measured_gain_covers_the_true_one(site, studies):
    _, low, high = studies[True].personal.changes[0].relative
    with_memory = site.model.without_tastes().predict(site.later, history=site.log)
    assert low < true_gain(site, site.model.predict(site.later, history=site.log), with_memory) < high


def test_the_report_says_what_personalisation_added(studies):
    study = studies[False]
    run = RunResult("", [], "kept", study.verdict.reasons, verdict=study.verdict, personal=study.personal)
    words = " ".join(top_of(run).answers["Personalisation"])
    assert "the same model gives strangers" in words
    assert "taste in price" in words
    assert "leave this out" in words
