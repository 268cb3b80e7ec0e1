"""Each event reaches the right row, or is counted, or is refused. All through `read_log`."""

import json

import pandas as pd
import pytest

import ulter
from tests.logs.test_events import event, fields, query, read
from tests.logs.test_tables import essence

NOW = 1772445600000
SHOWN = pd.DataFrame({"impression_id": "r", "doc_id": list("abcd"), "position": [1, 2, 3, 4]})
THREE = SHOWN[["impression_id", "doc_id"]][:3]


def outcomes(log, label="click"):
    rows = log.rows()
    docs = log.candidates.frame(rows.candidate)["doc_id"]
    return sorted((doc, at) for doc, at, hit in zip(docs, rows.position, getattr(rows, label), strict=True) if hit)


def ranking(items, **own):
    items = [item if isinstance(item, dict) else {"id": item} for item in items]
    return {"event": "ranking", "id": "r", "timestamp": NOW, "items": items, "fields": fields(**own)}


def interaction(item, kind="click", request="r", **own):
    about = {"ranking": request, "item": item, "type": kind, "fields": fields(**own)}
    return {"event": "interaction", "timestamp": NOW + 900, **about}


def item_event(item, kind="item", **own):
    return {"event": kind, "item": item, "timestamp": NOW - 900, "fields": fields(**own)}


@pytest.mark.parametrize("column", ["event_name", "eventType", "Action", "type", "what"])
def test_events_with_unknown_names_are_not_taken_for_clicks(column):
    events = THREE.assign(**{column: ["select_item", "view_item_list", "remove_from_cart"]})
    with pytest.raises(ulter.DataError, match="select_item.*view_item_list.*remove_from_cart.*click_actions"):
        ulter.read_log(SHOWN, click_events=events)
    assert outcomes(ulter.read_log(SHOWN, click_events=events, click_actions=["select_item"])) == [("a", 1)]


def test_a_stray_word_click_does_not_make_the_other_rows_vanish():
    events = THREE.assign(input=["click", "tap", "tap"])
    with pytest.raises(ulter.DataError, match="input holds click, and also 'tap'"):
        ulter.read_log(SHOWN, click_events=events)
    assert ulter.read_log(SHOWN, click_events=events, click_actions=["click", "tap"]).clicks == 3
    assert ulter.read_log(SHOWN, click_events=events.assign(event_name="click")).clicks == 3
    assert ulter.read_log(SHOWN, click_events=THREE.assign(browser="edge", page=["cart", "home", "search"])).clicks == 3


@pytest.mark.parametrize("names", [{}, {"action": "click"}, {"click": 1}])
def test_a_conversion_column_of_click_events_is_kept(names):
    events = THREE.assign(bought=["N", "Y", "N"], **names)
    mapping = {"columns": {"conversion": "bought"}, "values": {"conversion": {"Y": 1, "N": 0}}}
    log = ulter.read_log(SHOWN, click_events=events, **mapping)
    assert log.clicks == 3 and outcomes(log, "conversion") == [("b", 2)]


def test_a_file_of_purchases_is_not_a_file_of_clicks(tmp_path):
    for name, table in {"impressions": SHOWN, "clicks": THREE[:1], "purchases": THREE[1:2]}.items():
        table.to_csv(tmp_path / f"{name}.csv", index=False)
    with pytest.raises(ulter.DataError, match="purchases.csv: no column names its events"):
        ulter.read_log(tmp_path, format="joined")
    THREE[1:2].assign(kind="purchase").to_csv(tmp_path / "purchases.csv", index=False)
    log = ulter.read_log(tmp_path, format="joined")
    assert (outcomes(log), outcomes(log, "conversion")) == ([("a", 1)], [("b", 2)])


@pytest.mark.parametrize("ordinal", [5, 2, None])
@pytest.mark.parametrize(
    "page", [{"query": '{"from":3,"size":3}'}, {"query": {"from": 3}}, {"query_attributes": {"from": "3"}}]
)
def test_a_second_ubi_page_goes_on_from_the_first(tmp_path, page, ordinal):
    log = read(tmp_path, [query("r", list("def")) | page, event("r", "click", "e", ordinal)])
    assert outcomes(log) == [("e", 5)] and log.positions.tolist() == [4, 5, 6]


@pytest.mark.parametrize("second", [0, 5])
def test_pages_that_share_an_id_each_keep_their_clicks(tmp_path, second):
    pages = [query("r", list("abc"), **{"from": "LHR"}), query("r", list("def"), second) | {"query": '{"from":3}'}]
    log = read(tmp_path, [*pages, event("r", "click", "b", 2, 9), event("r", "click", "e", 5, 9)])
    assert outcomes(log) == [("b", 2), ("e", 5)] and not log.accounting.set_aside


@pytest.mark.parametrize("originals", [[2, 1], [5, 4]])
def test_a_swap_on_a_second_page(tmp_path, originals):
    page = query("r", list("ed"), intervention="swap", original_positions=originals) | {"query": '{"from":3}'}
    assert read(tmp_path, [page, event("r", "click", "e")]).rows().logged_rank.tolist() == [5, 4]


@pytest.mark.parametrize("first", [1, 4])
def test_a_second_page_rebuilt_from_impression_events(tmp_path, first):
    sightings = [event("r", "impression", doc, ordinal) for ordinal, doc in enumerate("def", first)]
    page = query("r", None) | {"query": '{"from":3}'}
    assert outcomes(read(tmp_path, [page, *sightings, event("r", "click", "e", first + 1)])) == [("e", 5)]


@pytest.mark.parametrize(("first", "expected"), [(4, 5), (0, 2)])
def test_metarank_items_are_where_their_position_says(tmp_path, first, expected):
    items = [{"id": doc, "fields": fields(position=position)} for position, doc in enumerate("def", first)]
    assert outcomes(read(tmp_path, [ranking(items[::-1]), interaction("e")], kind="metarank")) == [("e", expected)]
    with pytest.raises(ulter.DataError, match="some have none"):
        read(tmp_path, [ranking([*items, "g"]), interaction("e")], kind="metarank")


def read_any(folder, kind, docs, actions):
    """One list, and events given as (name, request, result, position), in any of the event formats."""
    if kind == "ubi":
        return read(folder, [query("r", list(docs)), *(event(to, name, doc, at) for name, to, doc, at in actions)])
    if kind == "metarank":
        interactions = [interaction(doc, name, to, position=at) for name, to, doc, at in actions]
        return read(folder, [ranking(docs), *interactions], kind=kind)
    shown = pd.DataFrame({"impression_id": "r", "doc_id": list(docs), "position": range(1, len(docs) + 1)})
    events = pd.DataFrame(actions, columns=["action", "impression_id", "doc_id", "position"])
    return ulter.read_log(shown, click_events=events)


@pytest.mark.parametrize("kind", ["ubi", "metarank", "joined"])
@pytest.mark.parametrize(("named", "expected"), [([5], [5]), ([1], [1]), ([None], [1]), ([1, 5], [1, 5])])
def test_a_result_shown_twice_gets_each_click_once(tmp_path, kind, named, expected):
    actions = [("purchase", "r", "a", None), *(("click", "r", "a", at) for at in named)]
    log = read_any(tmp_path, kind, "abcda", actions)
    assert outcomes(log) == [("a", at) for at in expected]
    assert outcomes(log, "conversion") == [("a", expected[0])]


@pytest.mark.parametrize("kind", ["ubi", "metarank", "joined"])
@pytest.mark.parametrize("base", [0, 1])
def test_the_other_clicks_tell_which_of_two_neighbours_was_meant(tmp_path, kind, base):
    log = read_any(tmp_path, kind, "aabc", [("click", "r", "a", 1 + base), ("click", "r", "c", 3 + base)])
    assert outcomes(log) == [("a", 2), ("c", 4)]


@pytest.mark.parametrize("kind", ["ubi", "metarank", "joined"])
def test_a_purchase_outside_search_is_counted_and_harmless(tmp_path, kind):
    actions = [("click", "r", "a", 1), ("purchase", None, "z", None)]
    accounting = read_any(tmp_path, kind, "ab", actions).accounting
    assert (accounting.set_aside, accounting.lost_share) == ({"conversions that name no request": 1}, 0)
    assert read_any(tmp_path, kind, "ab", [*actions, ("purchase", "lost", "a", None)]).accounting.lost_share > 0


AS_TEXT = {"intervention": "swap", "original_positions": "[2, 1]", "features": json.dumps({"bm25": [7, 9]})}
PLUGIN = {"query_id": "r", "user_query": "q", "timestamp": NOW, "query_attributes": AS_TEXT}
CAMEL = {"queryId": "r", "userQuery": "q", "timestamp": NOW, "queryAttributes": AS_TEXT}


@pytest.mark.parametrize(
    "record",
    [
        PLUGIN | {"query_response_hit_ids": ["b", "a"]},
        PLUGIN | {"query_response_object_ids": ["b", "a"]},
        {"_index": "ubi_queries", "_source": PLUGIN | {"query_response_objects_ids": ["b", "a"]}},
        CAMEL | {"queryResponse": {"queryId": "r", "queryResponseHitIds": ["b", "a"]}},
        CAMEL | {"queryResponse.queryResponseObjectIds": ["b", "a"]},
    ],
)
def test_what_the_ubi_plugin_writes(tmp_path, record):
    log = read(tmp_path, [record, event("r", "click", "a", 2)])
    rows = essence(log)[["query_id", "doc_id", "rank", "bm25", "click"]]
    assert rows.to_numpy().tolist() == [["q", "b", 2, 7, 0], ["q", "a", 1, 9, 1]] and log.randomised.all()


def test_queries_with_no_id_are_counted_and_harmless(tmp_path):
    nameless = [{"user_query": "q", "query_response_hit_ids": ["a"]}, query(None, ["b"]), query("", ["c"])]
    log = read(tmp_path, [*nameless, query("r", ["a", "b"]), event("r", "click", "a")])
    assert (log.impressions, log.accounting.set_aside) == (1, {"requests with no id": 3})
    assert log.accounting.lost_share == 0


def test_lucene_numbers_give_way_to_impression_events_or_are_refused(tmp_path):
    records = [query("r", ["17", "4"]), event("r", "click", "b", 2)]
    with pytest.raises(ulter.DataError, match="object_id_field"):
        read(tmp_path, records)
    sightings = [event("r", "impression", "a", 1), event("r", "impression", "b", 2)]
    assert outcomes(read(tmp_path, records + sightings)) == [("b", 2)]


def test_metadata_events_are_item_events(tmp_path):
    log = read(tmp_path, [item_event("a", "metadata", price=3), ranking("ab"), interaction("a")], kind="metarank")
    assert essence(log)["price"].fillna(-1).tolist() == [3, -1]


METARANK = [
    item_event("a", genres=["drama"], embedding=[0.1, 0.2], studio="mgm", mixed="one"),
    item_event("b", mixed=["one", "two"]),
    ranking("ab", collection="sale", filters=["new"]),
    interaction("a"),
]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"categorical": ["collection"]}, "'collection' matches no feature.*feature_columns"),
        ({"categorical": ["studio", "colour"]}, "'colour' matches no feature"),
        ({"categorical": ["filters"]}, "'filters' matches no feature.*feature_columns"),
        ({"feature_columns": ["embedding"]}, "embedding holds a list or a vector"),
        ({"click_actions": ["click", "tap"]}, "0 events are called tap.*click_actions"),
        ({"conversion_actions": ["order"]}, "0 events are called order.*conversion_actions"),
        ({"columns": {"user_id": "visitor"}}, "user_id is mapped to 'visitor'"),
        ({"position_base": {"old*": 0}}, "position_base: 'old"),
    ],
)
def test_a_setting_that_events_cannot_honour_is_refused(tmp_path, options, message):
    with pytest.raises(ulter.UlterError, match=message):
        read(tmp_path, METARANK, kind="metarank", **options)


def test_a_list_field_is_one_category(tmp_path):
    rows = essence(read(tmp_path, METARANK, kind="metarank", categorical=["genres", "mixed"]))
    assert rows[["genres", "mixed"]].fillna("").to_numpy().tolist() == [["drama", "one"], ["", "one|two"]]


def test_fields_of_rankings_and_items_as_categories(tmp_path):
    options = {"feature_columns": ["collection"], "categorical": ["collection", "studio"]}
    top = essence(read(tmp_path, METARANK, kind="metarank", **options)).iloc[0]
    assert (top["collection"], top["studio"]) == ("sale", "mgm")


@pytest.mark.parametrize("kind", ["ubi", "metarank", "joined"])
def test_an_id_matches_in_either_unicode_form(tmp_path, kind):
    assert outcomes(read_any(tmp_path, kind, ["x", "e\u0301"], [("click", "r", "\xe9", 2)])) == [("\xe9", 2)]


def test_events_follow_encoding_and_time_format(tmp_path):
    records = [query("r", ["é", "x"]), event("r", "click", "é")]
    lines = [json.dumps(record | {"timestamp": "03/04/2026"}, ensure_ascii=False) for record in records]
    (tmp_path / "events").write_text("\n".join(lines), encoding="utf-16")
    with pytest.raises(ulter.DataError, match="Set encoding"):
        ulter.read_log(tmp_path, format="ubi")
    log = ulter.read_log(tmp_path, format="ubi", encoding="utf-16", time_format="%d/%m/%Y")
    assert outcomes(log) == [("é", 1)] and log.period.startswith("2026-04-03")
