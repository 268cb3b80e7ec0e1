"""A Reranker with design="auto", on a small site whose true appeal is known. All clicks are simulated."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import ulter
from ulter.cli import live_demo

QUERIES, CANDIDATES, SHOWN = 10, 20, 5
START = 1_767_225_600  # 2026-01-01
LOOKED_AT = 1 / np.arange(1, SHOWN + 1)


class Site:
    """The feature `match` tells part of each result's appeal. The first stage orders by something else."""

    def __init__(self, seed=0):
        fixed = np.random.default_rng(0)
        self.match = fixed.standard_normal((QUERIES, CANDIDATES))
        self.appeal = 1 / (1 + np.exp(1.5 - 0.7 * self.match - 0.5 * fixed.standard_normal(self.match.shape)))
        self.rng, self.pages = np.random.default_rng(seed), 0

    def results(self, query):
        return [{"doc_id": f"{query}-{doc}", "match": match} for doc, match in enumerate(self.match[query].tolist())]

    def browse(self, reranker, pages, *, tracked=True, user=None):
        """Returns the rows to log, with each one's true chance of a click."""
        rows = []
        for _ in range(pages):
            self.pages += 1
            query, name = int(self.rng.integers(QUERIES)), f"p{self.pages}"
            ids = {"impression_id": name, "timestamp": START + 200 * (self.pages // 10)}
            who = user or int(self.rng.integers(100_000))
            page = reranker.rerank(self.results(query), query_id=query, user_id=who, limit=SHOWN, **ids)
            for row, looked_at in zip(page.rows, LOOKED_AT, strict=True):
                chance = looked_at * self.appeal[query, row["first_stage_position"] - 1]
                rows.append(row | {"chance": chance, "click": int(self.rng.random() < chance)})
                if rows[-1]["click"] and tracked:
                    reranker.feedback(doc_id=row["doc_id"], type="click", **ids)
        return pd.DataFrame(rows)


@cache
def model(assumed=False):
    rows = Site().browse(ulter.Reranker(design="swap", share=0.5, salt="s"), 3000).drop(columns="chance")
    log = ulter.read_log(rows, feature_columns=["match"])
    return ulter.train(log, ulter.Bias.assume(eta=1) if assumed else ulter.calibrate(log), "linear")


def live(seed=0, **options):
    site = Site(seed)
    site.pages = 3010
    return site, ulter.Reranker(model(**options), design="auto", salt="secret", version=1)


def champions(rows):
    return rows[(rows["arm"] == "champion") & (rows["intervention"] == "none")]


def scores(reranker, site):
    """For one query, as a visitor outside the control group gets them."""
    reranker.status()
    for user in range(100):
        page = reranker.rerank(site.results(0), impression_id="probe", query_id=0, user_id=user, timestamp=START)
        if page.rows[0]["arm"] == "champion":
            return {result["doc_id"]: result["score"] for result in page.results}
    raise AssertionError("Everyone is in the control group.")


@pytest.mark.parametrize("seed", range(2))
def test_it_finds_the_better_results_below_the_page_and_measures_the_gain(seed):
    site, reranker = live(seed)
    assert reranker.rerank_depth == SHOWN
    rows = site.browse(reranker, 4000)
    best_of_the_shown = (np.sort(site.appeal[:, :SHOWN])[:, ::-1] @ LOOKED_AT).mean()
    assert champions(rows).tail(2500)["chance"].mean() * SHOWN > 1.3 * best_of_the_shown

    status = reranker.status()
    assert status["depth"] >= CANDIDATES
    assert status["lift"]["clicks"]["low"] > 0
    control = rows[rows["arm"] == "control"]
    assert (control["original_position"] == control["first_stage_position"]).all()
    assert control["model_version"].isna().all()


def test_deep_results_that_only_look_good_are_soon_left_below():
    site, reranker = live()
    site.appeal[:, SHOWN:] = 0.005
    rows = champions(site.browse(reranker, 2500)).tail(2500)
    assert rows["chance"].mean() * SHOWN > (site.appeal[:, :SHOWN] @ LOOKED_AT).mean()


def test_a_visitor_keeps_one_arm():
    site, reranker = live()
    arms = [set(site.browse(reranker, 5, user=f"u{user}")["arm"]) for user in range(20)]
    assert sorted({tuple(own) for own in arms}) == [("champion",), ("control",)]


@pytest.mark.parametrize(
    ("tracked", "assumed", "moves"), [(True, False, True), (False, False, False), (True, True, False)]
)
def test_memory_moves_only_with_feedback_and_a_measured_curve(tracked, assumed, moves):
    site, reranker = live(assumed=assumed)
    before = scores(reranker, site)
    site.browse(reranker, 200, tracked=tracked)
    assert (scores(reranker, site) != before) == moves


def test_one_persons_clicks_count_about_once():
    site, reranker = live()
    site.browse(reranker, 100)
    before = scores(reranker, site)
    last = min((doc for doc in before if before[doc] is not None), key=before.get)
    for number in range(300):
        ids = {"impression_id": f"f{number}", "timestamp": START + 63_000 + number}
        reranker.rerank(site.results(0), query_id=0, user_id="seller", limit=SHOWN, **ids)
        reranker.feedback(doc_id=last, type="click", **ids)
    assert scores(reranker, site)[last] == pytest.approx(before[last], abs=0.03)


def test_a_new_version_catches_up_with_the_pages_since_its_training():
    site, reranker = live()
    site.browse(reranker, 300)
    before = scores(reranker, site)
    reranker.promote(ulter.Ranker.from_dict(model().to_dict()), version=2)
    assert reranker.version == 2
    assert scores(reranker, site) == pytest.approx(before, abs=0.002)


def test_a_second_page_leaves_out_what_the_first_showed_though_memory_has_moved():
    site, reranker = live()
    site.browse(reranker, 1500)
    asked = [{"impression_id": f"m{user}", "user_id": user, "query_id": user % QUERIES} for user in range(20)]
    options = {"limit": SHOWN, "timestamp": START + 91_000}
    first = [reranker.rerank(site.results(ids["query_id"]), **ids, **options) for ids in asked]
    site.appeal = site.appeal[:, ::-1]
    site.browse(reranker, 400)
    for ids, page in zip(asked, first, strict=True):
        second = reranker.rerank(site.results(ids["query_id"]), offset=SHOWN, **ids, **options)
        assert [result["position"] for result in second.results] == [6, 7, 8, 9, 10]
        assert len({result["doc_id"] for result in page.results + second.results}) == 10


def test_a_field_of_the_context_serves_as_a_feature():
    reranker = ulter.Reranker(lambda frame: frame["match"] * frame["sign"].astype(float))
    results = Site().results(0)
    up, down = (reranker.rerank(results, impression_id=1, context={"sign": sign}) for sign in (1, -1))
    assert [result["doc_id"] for result in up.results] == [result["doc_id"] for result in down.results][::-1]
    assert up.rows[0]["sign"] == 1


@pytest.mark.parametrize(
    "timestamp",
    [
        "2026-01-01T01:00:00+01:00",
        "2026-01-01",
        START,
        1000.0 * START,
        pd.Timestamp("2026-01-01"),
        np.datetime64("2026-01-01"),
    ],
)
def test_a_timestamp_is_read_as_in_a_log(timestamp):
    page = ulter.Reranker().rerank([{"doc_id": "a"}], impression_id=1, timestamp=timestamp)
    assert page.rows[0]["timestamp"] == "2026-01-01T00:00:00+00:00"


@pytest.mark.parametrize(
    "fields", [{"timestamp": "soon"}, {"timestamp": -1}, {"limit": 0}, {"offset": 1.5}, {"context": "de"}]
)
def test_a_bad_field_is_refused_by_name(fields):
    with pytest.raises(ulter.DataError, match=next(iter(fields))):
        ulter.Reranker().rerank([{"doc_id": "a"}], impression_id=1, **fields)


@pytest.mark.parametrize("seed", range(2))
def test_a_favourite_whose_appeal_collapses_sinks_long_before_memory_would_let_it(seed):
    site, reranker = live(seed)
    site.appeal[:, 0] = 0.9
    site.browse(reranker, 6000)
    site.appeal[:, 0] = 0.02
    site.pages += 3 * 4320  # three quiet days
    rows = champions(site.browse(reranker, 700)).tail(1000)
    assert (rows.loc[rows["position"] <= 2, "first_stage_position"] == 1).mean() < 0.1


def test_a_click_on_one_spelling_of_a_query_moves_the_others():
    site, reranker = live()
    site.browse(reranker, 50)

    def top_for(query, name, seconds):
        ids = {"impression_id": name, "timestamp": START + 70_000 + seconds}
        page = reranker.rerank(site.results(0), query_id=query, user_id=name, limit=SHOWN, **ids)
        return page.rows, ids

    def champions_first(query, seconds):
        pages = pd.DataFrame([top_for(query, f"{query}{seconds + n}", seconds)[0][0] for n in range(10)])
        return champions(pages)["doc_id"].mode()[0]

    assert champions_first("new lamp", 0) != "0-4"
    for number in range(100):
        _, ids = top_for("NEW  Lamp", f"click{number}", 2 * number)
        reranker.feedback(doc_id="0-4", type="click", **ids)
    assert champions_first("New lamp", 300) == "0-4"


def test_the_live_demo_gains_from_its_second_day_and_measures_that(monkeypatch):
    monkeypatch.setattr(live_demo, "DAYS", 2)
    first, second = live_demo.days()
    assert "first stage serves" in live_demo.in_words(first)
    assert second["lift"]["clicks"]["low"] < second["true_gain"] < second["lift"]["clicks"]["high"]
    assert second["true_gain"] > 0.2


def test_prices_in_cents_are_named_soon_after_the_service_starts():
    site, reranker = live()
    site.match = np.abs(site.match)
    site.browse(reranker, 400)
    site.match = 100 * site.match
    site.browse(reranker, 100)
    assert "The feature match has shifted" in reranker.status()["alerts"][0]
    site.browse(reranker, 1500)
    assert any("match has shifted" in alert for alert in reranker.status()["alerts"])


def test_a_live_page_is_explained_by_parts_that_add_up_to_its_scores():
    site, reranker = live()
    site.browse(reranker, 1200)
    served = {doc: score for doc, score in scores(reranker, site).items() if score is not None}
    parts = reranker.explain(site.results(0), query_id=0)
    assert list(parts.index) == list(served)
    np.testing.assert_allclose(parts.sum(axis=1), list(served.values()), atol=1e-6)
    assert (parts["(exploration)"] > 0).all()
