"""Who counts how much in memory, and which queries share one. All clicks are simulated."""

from functools import cache

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.simulation import simulate
from ulter.state.replay import storable_queries
from ulter.state.visitors import visitor_weights

OF = corpus(20)
FEATURES = OF.frame()
BUSY = OF.query_ids[0]
CURVE = ulter.Bias.assume(eta=1)


@cache
def traffic(seed=0):
    table = simulate(OF, 6000, days=14, people=1000, skew=1.0, seed=seed)
    return table.astype({"impression_id": str, "query_id": str, "doc_id": str, "user_id": str})


def usual_page(table):
    """One of the busy query's, in the first stage's order."""
    pages = table[(table["query_id"] == BUSY) & (table["intervention"] == "none")]
    return pages[pages["impression_id"] == pages["impression_id"].iloc[0]]


def trained(table):
    return ulter.train(ulter.read_log(table, FEATURES), CURVE, "linear")


def as_request(page):
    return page[["query_id", "doc_id"]].merge(FEATURES).assign(first_stage_position=page["position"].to_numpy())


def rank_after_faked_clicks(table, ids):
    """Of the busy query's poorest result, which each of these ids clicks in the log's last hours."""
    page = usual_page(table)
    grades = pd.Series(OF.grades, OF.doc_ids)[OF.query == 0]
    is_target = (page["doc_id"] == grades[page["doc_id"]].iloc[::-1].idxmin()).to_numpy()
    end = table["timestamp"].max()
    faked = [
        page.assign(impression_id=f"fake{n}", user_id=who, timestamp=end - pd.Timedelta(minutes=n), click=1 * is_target)
        for n, who in enumerate(ids)
    ]
    whole = pd.concat([table, *faked])
    scores = trained(whole if "user_id" in table else whole.drop(columns="user_id")).predict(as_request(page))
    return 1 + np.count_nonzero(scores > scores[is_target])


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("people", [1, 15, 300])
def test_one_person_or_fresh_ids_cannot_lift_a_poor_result_to_the_top(seed, people):
    assert rank_after_faked_clicks(traffic(seed), [f"fresh{n % people}" for n in range(300)]) > 1


def test_the_same_clicks_do_lift_it_where_the_log_names_nobody():
    assert rank_after_faked_clicks(traffic().drop(columns="user_id"), [""] * 300) == 1


@pytest.mark.parametrize("dropped", [[], ["timestamp"], ["query_id"]])
def test_one_id_for_everybody_does_not_silence_a_site(dropped):
    log = ulter.read_log(traffic().assign(user_id="web-shop").drop(columns=dropped))
    assert visitor_weights(log).mean() > 0.98


def test_in_an_undated_log_one_person_counts_a_few_times_for_a_query():
    table = traffic().drop(columns="timestamp")
    repeats = [usual_page(table).assign(impression_id=f"again{n}", user_id="keen") for n in range(25)]
    log = ulter.read_log(pd.concat([table, *repeats]))
    is_keen = log.users == log.users[-1]
    assert is_keen.sum() == 25
    assert 1 <= visitor_weights(log)[is_keen].sum() < 5


def respelt(table):
    """Each impression's query in one of three spellings."""
    kind = pd.factorize(table["impression_id"])[0] % 3
    query = table["query_id"]
    return table.assign(query_id=np.choose(kind, ["größe " + query, "GRÖSSE " + query, "Größe \t " + query]))


def test_a_model_remembers_all_spellings_of_a_query_as_one():
    table = traffic().merge(FEATURES)
    model = ulter.train(ulter.read_log(respelt(table)), CURVE, "linear")
    page = as_request(usual_page(table))
    scores = model.predict(page.assign(query_id=f"größe {BUSY}"))
    np.testing.assert_array_equal(model.predict(page.assign(query_id=f" gRÖße   {BUSY}")), scores)
    assert np.abs(model.predict(page.assign(query_id="other")) - scores).max() > 0.01

    one_spelling = ulter.read_log(table.assign(query_id="größe " + table["query_id"]))
    np.testing.assert_allclose(
        model.with_memory_of(one_spelling).predict(page.assign(query_id=f"größe {BUSY}")), scores, atol=1e-5
    )


@pytest.mark.parametrize(("people", "is_stored"), [(["a", "b", "c"], True), (["a", "b", "a"], False)])
def test_the_rule_on_rare_queries_counts_people_over_all_spellings(people, is_stored):
    rows = pd.DataFrame({"impression_id": [1, 2, 3], "query_id": ["a b", "A b", "a  B"], "user_id": people})
    log = ulter.read_log(rows.assign(doc_id="d", position=1, click=[1, 0, 0]))
    assert storable_queries(log).any() == is_stored


def test_feature_tables_still_join_on_the_exact_query():
    rows = pd.DataFrame({"impression_id": [1, 2], "query_id": ["tv", "TV"], "doc_id": "d"})
    log = ulter.read_log(rows.assign(position=1, click=[1, 0]), rows[["query_id", "doc_id"]].assign(match=[1.0, 2.0]))
    found = log.frame_of(log.items.candidate)
    assert dict(zip(found["query_id"], found["match"], strict=True)) == {"tv": 1, "TV": 2}


def test_a_page_that_one_person_asked_for_twice_at_once_does_not_stop_training():
    of = corpus(20)
    table = simulate(of, 1500, days=3, people=5000)
    first = table[table["impression_id"] == table["impression_id"].iloc[0]]
    twice = pd.concat([first.assign(impression_id=name, doc_id=name + first["doc_id"].astype(str)) for name in "ab"])
    log = ulter.read_log(pd.concat([table, twice]), of.frame())
    model = ulter.train(log, ulter.Bias.assume(eta=1), "linear")
    assert np.isfinite(model.predict(of.frame().assign(first_stage_position=1))).all()
