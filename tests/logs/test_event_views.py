"""Views are put together before they are joined, as GA4's tags and Algolia's clients send them."""

import numpy as np
import pytest

import ulter
from tests.logs.shapes import typed
from tests.logs.test_event_joins import NOW, interaction, outcomes, ranking
from tests.logs.test_events import event, fields, query, read

MINUTE = 60_000
SKUS = [f"s{number:02}" for number in range(72)]
REPEATS = "repeats of another event"


def lists(log):
    """Each impression as its first position and its results in order."""
    rows = log.rows()
    frame = log.candidates.frame(rows.candidate)[["doc_id"]].assign(position=rows.position, list=rows.impression)
    pages = frame.sort_values("position").groupby("list")
    return sorted((page["position"].min(), list(page["doc_id"])) for _, page in pages)


def values(log):
    return sorted(log.sales.value)


def tiles(docs, first=1, **own):
    items = [{"item_id": doc, "item_list_index": str(index)} for index, doc in enumerate(docs, first)]
    return [item | {"item_list_name": "Results"} | own for item in items]


def ga4(name, ms, items, person="ann", params=None, **own):
    about = {"event_name": name, "event_timestamp": str((NOW + ms) * 1000), "user_pseudo_id": person}
    return about | {"event_params": typed(**params or {}), "items": items, **own}


def view(ms, items, **own):
    return ga4("view_item_list", ms, items, **own)


def select(ms, doc, index, **own):
    return ga4("select_item", ms, tiles([doc], index), **own)


def purchase(ms, doc, item=None, **own):
    return ga4("purchase", ms, [{"item_id": doc, "item_list_name": "(not set)"} | (item or {})], **own)


def hits(ms, docs, **own):
    time = {} if ms is None else {"timestamp": NOW + ms}
    about = {"eventType": "view", "eventName": "Hits Viewed", "index": "shop", "userToken": "ann"}
    return about | time | {"objectIDs": list(docs), **own}


def hit_click(ms, doc, position, **own):
    return hits(ms, [doc], eventType="click", positions=[position], **own)


def hit_bought(ms, doc, price, **own):
    return hits(ms, [doc], eventType="conversion", eventSubtype="purchase", objectData=[{"price": price}], **own)


@pytest.mark.parametrize("base", [0, 1])
@pytest.mark.parametrize("row", [1, 4])
@pytest.mark.parametrize("pause", [0, 45_000])
def test_ga4_parts_are_one_list_in_any_order_twice_and_over_two_files(tmp_path, row, pause, base):
    items, rng = tiles(SKUS[:12], base), np.random.default_rng(row)
    starts = rng.permutation(range(0, 12, row))
    views = [view(turn * pause, items[start : start + row]) for turn, start in enumerate(starts)]
    events = [*views, *views, select(10 * MINUTE, "s09", 9 + base)]
    log = read(tmp_path, events[:2], events[2:], kind="ga4", position_base=base)
    assert lists(log) == [(1, SKUS[:12])]
    assert outcomes(log) == [("s09", 10)]
    assert log.accounting.set_aside == {REPEATS: len(views)}


def test_a_list_that_is_sent_whole_each_time_it_grows_is_one_list(tmp_path):
    events = [view(0, tiles("abc")), select(9, "b", 2), view(MINUTE, tiles("abcdef")), select(2 * MINUTE, "e", 5)]
    log = read(tmp_path, events, kind="ga4")
    assert lists(log) == [(1, list("abcdef"))]
    assert outcomes(log) == [("b", 2), ("e", 5)]


def test_a_new_search_that_begins_like_the_last_keeps_its_top(tmp_path):
    views = [view(ms, [item]) for ms, docs in ((0, "abcd"), (5000, "abxy")) for item in tiles(docs)]
    log = read(tmp_path, [*views, select(6000, "a", 1)], kind="ga4")
    assert lists(log) == [(1, list("abcd")), (1, list("abxy"))]
    assert log.accounting.set_aside == {}


def test_parts_of_other_searches_lists_and_page_loads_stay_apart(tmp_path):
    top = [view(0, tiles("ab"), params={"search_term": "lamp"}), select(9, "a", 1)]
    for rest in (
        view(5, tiles("cd", 3), params={"search_term": "desk"}),
        view(5, tiles("cd", 3, item_list_name="Related")),
        view(5, tiles("cd", 3), batch_page_id=2),
        view(31 * MINUTE, tiles("cd", 3)),
    ):
        assert lists(read(tmp_path, [*top, rest], kind="ga4")) == [(1, ["a", "b"]), (3, ["c", "d"])]


def test_ga4_products_with_no_index_are_in_the_order_sent(tmp_path):
    items = tiles("cab", item_list_index="(not set)")
    views = [view(0, [item], batch_event_index=turn) for turn, item in enumerate(items)]
    assert lists(read(tmp_path, [*views[::-1], ga4("select_item", 9, items[:1])], kind="ga4")) == [(1, list("cab"))]


def test_ga4_events_of_one_batch_are_put_in_order(tmp_path):
    batch = [view(0, tiles("abc")), select(0, "b", 2), view(0, tiles("cbd")), select(0, "d", 3)]
    events = [own | {"batch_ordering_id": "1", "batch_event_index": str(8 + turn)} for turn, own in enumerate(batch)]
    log = read(tmp_path, events[::-1], kind="ga4")
    assert lists(log) == [(1, list("abc")), (1, list("cbd"))]
    assert np.bincount(log.rows().impression, log.rows().click).tolist() == [1, 1]


@pytest.mark.parametrize("named", [{"item_list_name": "Results"}, {"item_list_id": "r1"}, {}])
def test_a_ga4_click_may_name_its_list_either_way(tmp_path, named):
    click = ga4("select_item", 9, [{"item_id": "b"} | named])
    assert outcomes(read(tmp_path, [view(0, tiles("ab", item_list_id="r1")), click], kind="ga4")) == [("b", 2)]


def test_a_click_in_another_list_is_not_this_ones(tmp_path):
    elsewhere = ga4("select_item", 9, tiles("b", item_list_name="Related"))
    log = read(tmp_path, [view(0, tiles("ab")), select(5, "a", 1), elsewhere], kind="ga4")
    assert outcomes(log) == [("a", 1)]


def test_a_click_on_an_earlier_list_that_is_still_open(tmp_path):
    log = read(tmp_path, [view(0, tiles("ab")), view(MINUTE, tiles("cd")), select(2 * MINUTE, "b", 2)], kind="ga4")
    assert outcomes(log) == [("b", 2)]


def test_words_for_an_index_are_no_position(tmp_path):
    banner = {"item_id": "sale", "item_list_name": "Results", "item_list_index": "Banner 2"}
    events = [ga4("view_promotion", 0, [banner]), view(1, [banner, *tiles("ab")]), select(9, "b", 2)]
    assert lists(read(tmp_path, events, kind="ga4")) == [(1, ["a", "b"])]


def test_visitors_with_no_id_are_left_out_and_harmless(tmp_path):
    nameless = [view(0, tiles("ab"), person=None), select(9, "a", 1, person=None)]
    accounting = read(tmp_path, [*nameless, view(0, tiles("ab")), select(9, "b", 2)], kind="ga4").accounting
    assert accounting.set_aside == {"events of visitors with no id": 2}
    assert accounting.lost_share == 0
    with pytest.raises(ulter.DataError, match="0 lists.*visitors with no id"):
        read(tmp_path, nameless, kind="ga4")


@pytest.mark.parametrize("where", [{}, {"platform": "WEB"}])
def test_a_list_event_under_the_shops_own_name_is_named_as_the_cause(tmp_path, where):
    events = [ga4("results_shown", 0, tiles("ab"), platform="WEB"), select(9, "a", 1, platform="WEB")]
    with pytest.raises(ulter.DataError, match="no event is a view_item_list.*results_shown"):
        read(tmp_path, events, kind="ga4", where=where)


@pytest.mark.parametrize("times", [(0, 0, 0), (0, 1, 2), (0, 1, 1500), (40, 90, 0), (90, 40, 0), (None, None, None)])
def test_an_algolia_page_in_parts_is_one_list(tmp_path, times):
    parts = [hits(ms, docs) for ms, docs in zip(times, (SKUS[:20], SKUS[20:40], SKUS[40:48]), strict=True)]
    click = hit_click(None if times[0] is None else 9000, "s24", 25)
    log = read(tmp_path, parts[:1], [*parts[1:], *parts, click], kind="algolia")
    assert lists(log) == [(1, SKUS[:48])]
    assert outcomes(log) == [("s24", 25)]


def test_full_algolia_pages_that_follow_as_a_person_types_stay_apart(tmp_path):
    events = [hits(0, SKUS[:20]), hits(200, SKUS[20:40]), hit_click(9000, "s22", 3)]
    assert lists(read(tmp_path, events, kind="algolia")) == [(1, SKUS[:20]), (1, SKUS[20:40])]


def test_a_later_algolia_page_is_placed_by_its_clicks(tmp_path):
    first = [hits(0, SKUS[:20]), hits(1, SKUS[20:24])]
    second = [hits(9000, SKUS[24:44]), hits(9001, SKUS[44:48])]
    log = read(tmp_path, [*first, *second, hit_click(12_000, "s45", 46), hit_click(15_000, "s01", 2)], kind="algolia")
    assert lists(log) == [(1, SKUS[:24]), (25, SKUS[24:48])]
    assert outcomes(log) == [("s01", 2), ("s45", 46)]


def test_an_unclicked_algolia_page_follows_the_last_of_its_query(tmp_path):
    pages = [hits(ms, docs, query="lamp") for ms, docs in ((0, "abc"), (9000, "def"), (MINUTE, "abc"))]
    log = read(tmp_path, [*pages, hits(2 * MINUTE, "xyz", query="desk"), hit_click(3 * MINUTE, "x", 1)], kind="algolia")
    assert lists(log) == [(1, list("abc")), (1, list("abc")), (1, list("xyz")), (4, list("def"))]


@pytest.mark.parametrize("originals", [[2, 1], [4, 3]])
def test_a_swap_on_a_later_algolia_page(tmp_path, originals):
    page = hits(0, "dc", intervention="swap", original_position=originals)
    assert read(tmp_path, [page, hit_click(9, "d", 3)], kind="algolia").rows().logged_rank.tolist() == [4, 3]


def test_algolia_bodies_hold_several_people_and_are_filtered_event_by_event(tmp_path):
    views = [hits(None, "ab"), hits(None, "cd", userToken="bob"), hits(None, "ef", index="help")]
    bodies = [{"timestamp": NOW, "events": views}, {"events": [hit_click(9, "d", 2, userToken="bob")]}]
    log = read(tmp_path, bodies, kind="algolia", where={"index": "shop"})
    assert lists(log) == [(1, ["a", "b"]), (1, ["c", "d"])]
    assert outcomes(log) == [("d", 2)]


# For each format: a view of "abc" or of other results, a click on "b", and its purchase, each at a time in ms.
SENDERS = {
    "ga4": (
        lambda ms, docs, _: view(ms, tiles(docs)),
        lambda ms, _: select(ms, "b", 2),
        lambda ms, _: purchase(ms, "b"),
    ),
    "algolia": (
        lambda ms, docs, _: hits(ms, docs),
        lambda ms, _: hit_click(ms, "b", 2),
        lambda ms, _: hit_bought(ms, "b", 5),
    ),
    "ubi": (
        lambda ms, docs, request: query(request, list(docs)) | {"timestamp": NOW + ms, "client_id": "ann"},
        lambda ms, request: event(request, "click", "b") | {"timestamp": NOW + ms},
        lambda ms, request: event(request, "purchase", "b") | {"timestamp": NOW + ms, "client_id": "ann"},
    ),
    "metarank": (
        lambda ms, docs, request: ranking(docs) | {"id": request, "timestamp": NOW + ms, "user": "ann"},
        lambda ms, request: interaction("b", request=request) | {"timestamp": NOW + ms},
        lambda ms, request: interaction("b", "purchase", request) | {"timestamp": NOW + ms, "user": "ann"},
    ),
}


@pytest.mark.parametrize("kind", SENDERS)
@pytest.mark.parametrize(
    ("again", "click", "impressions"),
    [(3, 9000, 1), (2 * MINUTE, 9000, 1), (2 * MINUTE, 3 * MINUTE, 2), (60 * MINUTE, 9000, 2)],
    ids=["sent twice", "back from the product", "searched again", "a new visit"],
)
def test_a_repeat_counts_once_and_a_new_visit_again(tmp_path, kind, again, click, impressions):
    show, press, _ = SENDERS[kind]
    log = read(tmp_path, [show(0, "abc", "r"), show(again, "abc", "r"), press(click, "r")], kind=kind)
    assert (log.impressions, log.clicks) == (impressions, 1)


@pytest.mark.parametrize("kind", SENDERS)
@pytest.mark.parametrize("named", [None, "third"])
@pytest.mark.parametrize("between", ["xyz", "bxy"])
def test_a_purchase_goes_to_the_latest_click_before_it(tmp_path, kind, named, between):
    show, press, buy = SENDERS[kind]
    hour = 60 * MINUTE
    first = [show(0, "abc", "first"), press(9, "first")]
    second = [show(hour, "dbe", "second"), press(hour + 9, "second")]
    after = [show(2 * hour, between, "third"), buy(3 * hour, named), show(4 * hour, "fbg", "z"), press(5 * hour, "z")]
    log = read(tmp_path, [*first, *second, *after], kind=kind)
    rows = log.rows()
    (bought,) = rows.impression[rows.conversion > 0]
    assert list(log.candidates.frame(rows.candidate[rows.impression == bought])["doc_id"]) == list("dbe")
    assert log.accounting.set_aside == {}


@pytest.mark.parametrize(
    ("clicker", "bought", "credited"),
    [
        ({}, purchase(MINUTE, "b", user_id="u7"), True),
        ({"user_id": "u7"}, purchase(MINUTE, "b", person="phone", user_id="u7"), True),
        ({"user_id": "guest"}, purchase(MINUTE, "b", person="bob", user_id="guest"), False),
        ({}, purchase(MINUTE, "b", person="bob"), False),
        ({}, purchase(MINUTE, "a"), False),
        ({}, purchase(31 * 24 * 60 * MINUTE, "b"), False),
    ],
    ids=["signs in to pay", "another device", "a shared id", "someone else", "never clicked", "a month later"],
)
def test_whose_click_a_purchase_follows(tmp_path, clicker, bought, credited):
    log = read(tmp_path, [view(0, tiles("ab"), **clicker), select(9, "b", 2, **clicker), bought], kind="ga4")
    assert log.accounting.set_aside == ({} if credited else {"conversions that name no request": 1})


def test_ga4_revenue_is_in_one_currency(tmp_path):
    in_yen = purchase(20, "a", {"item_revenue": 3000, "item_revenue_in_usd": 20})
    in_euros = purchase(20, "b", {"item_revenue": 10, "item_revenue_in_usd": 11})
    events = [view(0, tiles("abc")), select(8, "a", 1), select(9, "b", 2), in_yen, in_euros]
    assert values(read(tmp_path, events, kind="ga4")) == [11, 20]


def test_values_in_a_rarer_currency_are_left_out_and_counted(tmp_path):
    prices = {"a": (10, "EUR"), "b": (3000, "JPY"), "c": (12, "eur")}
    bought = [hit_bought(20, doc, price, currency=currency) for doc, (price, currency) in prices.items()]
    log = read(tmp_path, [hits(0, "abc"), hit_click(9, "a", 1), *bought], kind="algolia")
    assert values(log) == [10, 12]
    assert log.accounting.set_aside == {"conversions that count without their value, which is in another currency": 1}


def test_metarank_rankings_sent_in_parts_are_one_list(tmp_path):
    items = [{"id": doc, "fields": fields(position=position)} for position, doc in enumerate("abcd", 1)]
    log = read(tmp_path, [ranking(items[2:]), interaction("d")], [ranking(items[:2])], kind="metarank")
    assert lists(log) == [(1, list("abcd"))]


def test_a_metarank_session_is_not_the_user_with_its_number(tmp_path):
    events = [ranking("ab"), interaction("b") | {"session": 7}, interaction("b", "purchase", None) | {"user": 7}]
    assert read(tmp_path, events, kind="metarank").accounting.set_aside == {"conversions that name no request": 1}


def sent_in_parts(kind, rng, ms, docs, person):
    """One list as that format's sites send it: in parts, and each of those once or twice."""
    if kind == "ga4":
        row, items = rng.choice([1, 4, len(docs)]), tiles(docs)
        parts = [view(ms + start, items[start : start + row], person=person) for start in range(0, len(docs), row)]
    else:
        parts = [hits(ms + start, docs[start : start + 20], userToken=person) for start in range(0, len(docs), 20)]
    return [part for part in parts for _ in range(rng.integers(1, 3))]


@pytest.mark.parametrize("kind", ["ga4", "algolia"])
@pytest.mark.parametrize("seed", range(3))
def test_many_searches_of_a_few_people_read_back_as_they_were_shown(tmp_path, kind, seed):
    rng, events, shown, clicked = np.random.default_rng(seed), [], [], []
    for search in range(200):
        ms, person = search * 10_000, f"p{rng.integers(3)}"
        docs = rng.permutation(SKUS)[: rng.choice([3, 12, 20, 24, 48])].tolist()
        events += sent_in_parts(kind, rng, ms, docs, person)
        shown.append((1, docs))
        for at in rng.permutation(len(docs))[: rng.integers(3)].tolist():
            clicks = {
                "ga4": select(ms + 5000, docs[at], at + 1, person=person),
                "algolia": hit_click(ms + 5000, docs[at], at + 1, userToken=person),
            }
            events.append(clicks[kind])
            clicked.append((docs[at], at + 1))
    events = rng.permutation(events).tolist()
    log = read(tmp_path, events[:300], events[300:], kind=kind)
    assert lists(log) == sorted(shown)
    assert outcomes(log) == sorted(clicked)


@pytest.mark.parametrize(("searched", "bought"), [(None, 0), (0, None), (None, None)])
def test_a_purchase_finds_its_click_though_either_has_no_time(tmp_path, searched, bought):
    events = [hits(searched, "abc"), hit_click(searched, "b", 2), hit_bought(bought, "b", 5, index="orders")]
    assert outcomes(read(tmp_path, events, kind="algolia"), "conversion") == [("b", 2)]
