"""A Reranker's history of its visitors, against the same pages replayed from its record. All clicks are simulated."""

import heapq

import numpy as np
import pandas as pd
import pytest
from filelock import FileLock

import ulter
from benchmarks.personal.shop import CATEGORIES, ids_of
from ulter.ranking.personal.replay import VisitReader, pages_of, replayed_inputs
from ulter.service.recorder import Recorder
from ulter.service.request import feedback_of, search_of, view_of
from ulter.service.results import Results
from ulter.service.visitors import Visitors
from ulter.state.personal import history
from ulter.state.personal.visits import Fields

NOON = pd.Timestamp("2026-07-01 12:00", tz="UTC")
MINUTE = pd.Timedelta(minutes=1)


def reranker_of(site, **options):
    return ulter.Reranker(site.model, design="auto", salt="s", catalogue=site.shop.catalogue(), **options)


def personal_part(site, reranker, timestamp=NOON + MINUTE, **ids):
    parts = reranker.explain(site.shop.results(1), query_id="query-1", timestamp=timestamp, **ids)
    return parts.filter(like="(this ").sum(axis=1)


def click_on(site, reranker, impression="first", **ids):
    page = reranker.rerank(site.shop.results(0), impression_id=impression, query_id="query-0", timestamp=NOON, **ids)
    doc_id = page.results[4]["doc_id"]
    reranker.feedback(impression_id=impression, doc_id=doc_id, type="click", timestamp=NOON)
    return doc_id


@pytest.mark.parametrize("name", ["user_id", "session_id"])
def test_a_click_changes_that_visitors_next_page_and_nobody_elses(site, name):
    reranker = reranker_of(site)
    click_on(site, reranker, **{name: "ann"})
    assert personal_part(site, reranker, **{name: "ann"}).any()
    assert not personal_part(site, reranker, **{name: "bob"}).any()


def test_an_order_that_names_only_its_user_counts_until_it_is_refunded(site):
    reranker = reranker_of(site)
    doc_id = click_on(site, reranker, user_id="ann")
    reranker.status()  # so that memory has the click too
    after_the_click = personal_part(site, reranker, user_id="ann").sort_index()
    order = {"user_id": "ann", "doc_id": doc_id, "order_id": "o1", "timestamp": NOON}
    reranker.feedback(type="conversion", **order)
    assert personal_part(site, reranker, user_id="ann").abs().sum() > 1.2 * after_the_click.abs().sum()
    reranker.feedback(type="refund", **order)
    np.testing.assert_allclose(personal_part(site, reranker, user_id="ann").sort_index(), after_the_click)


def test_a_shared_id_gets_no_profile(site):
    reranker = reranker_of(site)
    click_on(site, reranker, user_id="anonymous", session_id="unknown")
    assert not personal_part(site, reranker, user_id="anonymous", session_id="unknown").any()


def test_personalisation_can_be_turned_off(site):
    reranker = reranker_of(site, personalise=False)
    click_on(site, reranker, user_id="ann")
    assert not personal_part(site, reranker, user_id="ann").any()


def test_after_forget_the_user_and_their_session_are_strangers(site):
    reranker = reranker_of(site)
    click_on(site, reranker, "before logging in", session_id="s")
    click_on(site, reranker, "after", user_id="ann", session_id="s")
    click_on(site, reranker, "another's", user_id="bob")
    reranker.forget("ann")
    assert not personal_part(site, reranker, user_id="ann", session_id="s").any()
    assert personal_part(site, reranker, user_id="bob").any()


def test_a_reranker_can_be_given_a_history(site):
    user = site.clicks["user_id"].value_counts().index[1]
    assert personal_part(site, reranker_of(site, history=site.log), user_id=user).any()
    with pytest.raises(ulter.SettingsError, match="auto"):
        ulter.Reranker(site.model, history=site.log)


def test_a_value_that_no_model_has_read_does_not_fail_a_page(site):
    reranker = reranker_of(site, rerank_depth=2)
    results = site.shop.results(0)
    results[5]["price"] = "ask us"
    assert len(reranker.rerank(results, impression_id=1, query_id="query-0", user_id="ann").results) == 10


def test_served_inputs_equal_those_replayed_from_the_record(site, tmp_path, monkeypatch):
    """With clicks that come pages later, repeats, orders, pages that the caller changed, and changes of catalogue."""
    served = {}
    inputs_of = Visitors.inputs

    def noted(visitors, pages, traits):
        inputs = inputs_of(visitors, pages, traits)
        served.update({(pages["impression"][0], doc): row for doc, row in zip(traits.doc, inputs, strict=True)})
        return inputs

    monkeypatch.setattr(Visitors, "inputs", noted)
    rng = np.random.default_rng(0)
    reranker = reranker_of(site)
    recorder = Recorder(tmp_path / "served", FileLock(tmp_path / "lock"), lambda *counts: None)

    def tell(**fields):
        recorder.add_event(feedback_of((), **fields))
        reranker.feedback(**fields)

    visits = site.shop.visits(150, days=2).assign(user=lambda pages: pages["user"] % 20)
    coming = []
    for query, page in zip(visits["query"], ids_of(visits).itertuples(), strict=True):
        # Those that have happened by now arrive, in any order.
        due = [heapq.heappop(coming) for _ in range(sum(time < page.timestamp for time, *_ in coming))]
        for time, impression, doc_id, kind in rng.permutation(np.array(due * 2, object)):
            tell(impression_id=impression, type=kind, doc_id=doc_id, timestamp=time)
        changed = site.shop.results(query)[rng.integers(10)]["doc_id"]
        reranker.update_items([{"doc_id": changed, "price": rng.uniform(5, 90), "colour": f"colour-{rng.integers(6)}"}])

        search = search_of(page.impression_id, page.query_id, page.user_id, None, page.session_id)
        answer = reranker.serve(Results.of(site.shop.results(query)), search, view_of(page.timestamp))
        recorder.add_page(answer)
        doc_ids = [answer.results.doc_ids[place] for place in answer.shown]
        if rng.random() < 0.2:
            doc_ids = doc_ids[:0:-1]
            tell(impression_id=page.impression_id, type="shown", doc_ids=doc_ids, timestamp=page.timestamp)
        for doc_id in rng.choice(doc_ids, rng.integers(3), replace=False).tolist():
            clicked_at = page.timestamp + pd.Timedelta(seconds=int(rng.choice([5, 200, 20_000])))
            heapq.heappush(coming, (clicked_at, page.impression_id, doc_id, "click"))
            if rng.random() < 0.3:
                heapq.heappush(coming, (clicked_at + 3 * MINUTE, page.impression_id, doc_id, "conversion"))
    recorder.close()

    log = ulter.read_log(tmp_path / "served", categorical=CATEGORIES)
    pages, rows = pages_of(log), log.rows()
    traits = VisitReader(log, site.model.tastes.fields, None).traits(rows.candidate)
    keys = list(zip(pages["impression"][rows.impression], traits.doc, strict=True))
    pairs = [
        (served[keys[result]], row)
        for results, inputs in replayed_inputs(site.model.tastes, log, pages, traits.take)
        for result, row in zip(results, inputs, strict=True)
        if keys[result] in served
    ]
    as_served, replayed = np.array(pairs).swapaxes(0, 1)
    assert np.count_nonzero(as_served.any(axis=1)) > 1000
    np.testing.assert_allclose(as_served, replayed, atol=1e-6)  # a page that was changed is summed in another order


def inputs_after(site, parts, kept=None):
    tastes = site.model.tastes
    kept = kept or history.History(tastes.fields, site.log.impressions)
    for visits in parts:
        kept.add(visits)
    asked = VisitReader(site.log, tastes.fields, None).visits(site.recent)
    return tastes.inputs(kept, asked.pages, asked.traits)


def visits_in_parts(site, fields=None):
    reader = VisitReader(site.log, fields or site.model.tastes.fields, None)
    in_time = np.argsort(site.log["time"])
    return [reader.visits(site.log.select(part)) for part in np.array_split(in_time, 10)]


def test_the_order_of_arrival_and_repeats_change_nothing(site):
    parts = visits_in_parts(site)
    np.testing.assert_array_equal(inputs_after(site, parts[::-1] + parts), inputs_after(site, parts))


def test_a_full_history_keeps_the_newest_pages(site):
    parts = visits_in_parts(site)
    room = sum(len(visits.pages) for visits in parts[-3:])
    small = history.History(site.model.tastes.fields, room - 1)
    np.testing.assert_array_equal(inputs_after(site, parts, small), inputs_after(site, parts[-3:]))


def test_a_history_is_carried_over_to_a_model_with_other_fields(site):
    fields = site.model.tastes.fields
    wider = Fields((("other", 2),), ("rating",)).joined(fields)
    earlier = history.History(wider)
    for visits in visits_in_parts(site, wider):
        earlier.add(visits)
    carried_over = inputs_after(site, [], earlier.with_fields(fields))
    np.testing.assert_array_equal(carried_over, inputs_after(site, visits_in_parts(site)))


def test_a_second_page_joins_its_first_and_a_retry_changes_nothing(site):
    def asked_in(parts):
        reranker = reranker_of(site)
        for offset, limit, timestamp in parts:
            ids = {"impression_id": "first", "query_id": "query-0", "user_id": "ann", "timestamp": timestamp}
            reranker.rerank(site.shop.results(0), offset=offset, limit=limit, **ids)
        reranker.feedback(impression_id="first", doc_id=site.shop.results(0)[2]["doc_id"], type="click", timestamp=NOON)
        return personal_part(site, reranker, user_id="ann").sort_index()

    whole = asked_in([(0, 10, NOON)])
    assert whole.any()
    np.testing.assert_allclose(asked_in([(0, 5, NOON), (0, 5, NOON), (5, 5, NOON + MINUTE / 2)]), whole, atol=0.01)
