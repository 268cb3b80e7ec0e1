import json

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ulter
from tests.helpers import corpus, public
from tests.logs.test_tables import essence
from ulter.simulation import simulate


def query(request, hits, second=0, **attributes):
    time = f"2026-03-02T10:00:{second:02}Z"
    return {
        "query_id": request,
        "user_query": "q",
        "timestamp": time,
        "query_response_hit_ids": hits,
        "query_attributes": attributes,
    }


def event(request, action, doc, ordinal=None, second=1):
    attributes = {"object": {"object_id": doc}, "position": {"ordinal": ordinal}}
    return {
        "query_id": request,
        "action_name": action,
        "timestamp": f"2026-03-02T10:00:{second:02}Z",
        "event_attributes": attributes,
    }


def read(folder, *files, kind="ubi", **options):
    for number, records in enumerate(files):
        (folder / f"{number}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
    return ulter.read_log(folder, format=kind, **options)


def clicked(log):
    rows = essence(log).sort_values(["time", "position"])
    return list(zip(rows["doc_id"], rows["position"], rows["click"], strict=True))


def test_a_click_before_its_query_or_in_the_next_file_is_joined(tmp_path):
    log = read(
        tmp_path, [event("a", "click", "x"), {"index": {}}, query("a", ["x", 7, "z"], 5)], [event("a", "click", 7, 2)]
    )
    assert clicked(log) == [("x", 1, 1), ("7", 2, 1), ("z", 3, 0)]


def test_strays_are_counted_and_repeats_count_once(tmp_path):
    sightings = [event("a", "impression", doc, ordinal) for ordinal, doc in enumerate("xy")]
    clicks = [
        event("a", "click", "x"),
        event("a", "click", "x"),
        event("gone", "click", "x"),
        event("a", "click", "never"),
    ]
    log = read(tmp_path, [query("a", ["x", "y"]), *sightings, *clicks, event("a", "scroll", None)])
    assert clicked(log) == [("x", 1, 1), ("y", 2, 0)]
    assert (log.accounting.read, log.accounting.used, log.accounting.lost_share) == (8, 4, pytest.approx(2 / 6))
    assert log.accounting.set_aside == {
        "no request with that id": 1,
        "on a result that was not shown there": 1,
        "other kinds of event": 1,
        "repeats of another event": 1,
    }


@pytest.mark.parametrize("base", [0, 1])
def test_lists_are_rebuilt_from_impression_events(tmp_path, base):
    sightings = [event("a", "impression", "x", {"index": base}), event("a", "impression", "y", base + 4)]
    assert clicked(read(tmp_path, [query("a", None), *sightings, event("a", "click", "y")])) == [
        ("x", 1, 0),
        ("y", 5, 1),
    ]


def test_a_reused_id_takes_the_latest_earlier_request(tmp_path):
    log = read(tmp_path, [query("a", ["x", "y"], 0), query("a", ["y", "x"], 10), event("a", "click", "x", second=11)])
    assert clicked(log) == [("x", 1, 0), ("y", 2, 0), ("y", 1, 0), ("x", 2, 1)]


def test_a_click_action_that_matches_nothing_lists_the_names_seen(tmp_path):
    records = [query("a", ["x", "y"]), event("a", "on_click", "x")]
    with pytest.raises(ulter.DataError, match=r"names seen: on_click \(1\)"):
        read(tmp_path, records)
    assert read(tmp_path, records, click_actions=["on_click"]).clicks == 1


def test_deep_json_is_refused(tmp_path):
    (tmp_path / "deep.jsonl").write_text('{"a":' * 100_000)
    with pytest.raises(ulter.DataError, match="limit of 64"):
        ulter.read_log(tmp_path, format="ubi")


def fields(**values):
    return [{"name": name, "value": value} for name, value in values.items()]


def test_metarank_features_are_as_of_the_ranking(tmp_path):
    records = [
        {"event": "item", "id": "3", "item": "x", "timestamp": 1772445609000, "fields": fields(price=99)},
        {
            "event": "item",
            "id": "2",
            "item": "x",
            "timestamp": "1772445601000",
            "fields": fields(price="20", title="Up"),
        },
        {
            "event": "item",
            "id": "1",
            "item": "x",
            "timestamp": "2026-03-02T10:00:00Z",
            "fields": fields(price=10, stars=4, tags=["a"]),
        },
        {"event": "ranking", "id": "r", "timestamp": 1772445605000, "items": [{"id": "x"}, {"id": "y"}]},
        {"event": "interaction", "id": "c", "ranking": "r", "item": "x", "type": "click", "timestamp": 1772445606000},
    ]
    (tmp_path / "array.json").write_text(json.dumps(records, indent=2))
    top = essence(ulter.read_log(tmp_path, format="metarank")).iloc[0]
    assert (top["price"], top["stars"], top["click"]) == (20, 4, 1)


def as_events(table, kind):
    records = []
    for request, rows in table.groupby("impression_id", observed=True):
        first, time = rows.iloc[0], rows["timestamp"].iloc[0].isoformat()
        if kind == "ubi":
            attributes = {
                "intervention": first["intervention"],
                "original_positions": rows["original_position"].tolist(),
                "features": {"f1": rows["f1"].tolist()},
            }
            records.append(
                query(request, rows["doc_id"].tolist(), **attributes)
                | {"timestamp": time, "user_query": first["query_id"]}
            )
            records += [
                event(request, "click", doc) | {"timestamp": time} for doc in rows["doc_id"][rows["click"] == 1]
            ]
        else:
            items = [
                {"id": row.doc_id, "fields": fields(f1=row.f1, original_position=row.original_position)}
                for row in rows.itertuples()
            ]
            records.append(
                {
                    "event": "ranking",
                    "id": request,
                    "timestamp": time,
                    "items": items,
                    "fields": fields(query=first["query_id"], intervention=first["intervention"]),
                }
            )
            records += [
                {"event": "interaction", "ranking": request, "item": doc, "type": "click", "timestamp": time}
                for doc in rows["doc_id"][rows["click"] == 1]
            ]
    return records


def small_table(seed):
    return simulate(corpus(), 15, designs={"swap": 0.5}, seed=seed).merge(
        corpus().frame()[["query_id", "doc_id", "f1"]]
    )


@settings(max_examples=15)
@given(seed=st.integers(0, 1000), kind=st.sampled_from(["ubi", "metarank", "joined"]))
def test_events_unsorted_repeated_and_split_read_back_as_the_table(tmp_path_factory, seed, kind):
    table, folder = small_table(seed), tmp_path_factory.mktemp("events")
    if kind == "joined":
        table.drop(columns="click").to_csv(folder / "impressions.csv", index=False)
        pd.concat([table[table["click"] == 1]] * 2)[["doc_id", "impression_id"]].to_parquet(folder / "clicks.parquet")
        log = ulter.read_log(folder, format=kind, feature_columns=["f1"])
    else:
        records = list(np.random.default_rng(seed).permutation(as_events(table, kind)))
        log = read(folder, records[:12], records[8:], kind=kind)
    pd.testing.assert_frame_equal(essence(log), essence(ulter.read_log(table, feature_columns=["f1"])))
    assert log.accounting.lost_share == 0


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=2), inner, max_size=2),
    max_leaves=3,
)


@settings(max_examples=200)
@given(kind=st.sampled_from(["ubi", "metarank"]), data=st.data())
def test_a_damaged_event_gives_our_error_or_a_log(tmp_path_factory, kind, data):
    records = json.loads(json.dumps(as_events(small_table(0)[:40], kind)))
    owner = records
    while True:
        key = data.draw(st.sampled_from(list(owner) if isinstance(owner, dict) else range(len(owner))))
        if not isinstance(owner[key], dict | list) or not owner[key] or data.draw(st.integers(0, 3)) == 0:
            break
        owner = owner[key]
    owner[key] = data.draw(JSON)
    try:
        assert read(tmp_path_factory.mktemp("damaged"), records, kind=kind).accounting.read == len(records)
    except ulter.UlterError as error:
        assert "0.jsonl" in str(error)


def test_two_frames_are_joined_and_strays_counted():
    shown = pd.DataFrame({"impression_id": 1, "doc_id": ["x", "y"], "position": [1, 2]})
    events = pd.DataFrame(
        {"impression_id": ["1", "1", "2", "1"], "doc_id": ["y", "z", "x", "y"], "action": ["click"] * 3 + ["purchase"]}
    )
    log = ulter.read_log(shown, click_events=events)
    assert log.rows().click.tolist() == log.rows().conversion.tolist() == [0, 1]
    assert log.accounting.set_aside == {"no request with that id": 1, "on a result that was not shown there": 1}


@pytest.mark.parametrize(("name", "events"), [("chorus", 2232), ("esci", 1260)])
def test_the_public_ubi_samples_read(name, events):
    log = ulter.read_log(public(f"ubi/{name}.ndjson.gz"), format="ubi")
    assert log.accounting.read == events and log.positions[0] == 1
    assert log.impressions + log.clicks <= log.accounting.used <= log.impressions + log.clicks + len(log)


def test_ranklens_events_give_the_curve_of_its_click_table():
    table = ulter.calibrate(ulter.read_log(public("ranklens/clicks.csv.gz")))
    events = ulter.calibrate(
        ulter.read_log(public("ranklens/events.jsonl.gz"), format="metarank", intervention="shuffle")
    )
    pd.testing.assert_frame_equal(events.to_frame(), table.to_frame())
    np.testing.assert_allclose(table.alpha[0, [1, 4, 9, 19, 23]], [0.95, 0.82, 0.79, 0.73, 0.82], atol=0.02)
    assert table.alpha[0, 23] > table.alpha[0, 18:23].max() + 0.04  # the last slot's rise survives


@pytest.mark.parametrize("kinds", [{"event_type": ["hover", "Click"]}, {"click": [0, 1]}])
def test_other_events_in_a_click_table_are_not_clicks(kinds):
    shown = pd.DataFrame({"impression_id": 1, "doc_id": ["x", "y"], "position": [1, 2]})
    assert ulter.read_log(shown, click_events=shown.assign(**kinds)).rows().click.tolist() == [0, 1]


def test_a_repeat_is_one_whether_its_file_holds_a_feature_as_numbers_or_as_text(tmp_path):
    first = query("a", ["x", "y"], features={"price": [1, 2.5]})
    other = query("b", ["x", "y"], 9, features={"price": ["3", None]})
    log = read(tmp_path, [first, event("a", "click", "x")], [first, other])
    assert log.accounting.set_aside == {"repeats of another event": 1}
    assert sorted(essence(log)["price"].fillna(-1)) == [-1, 1, 2.5, 3]
    changed = query("a", ["x", "y"], features={"price": [1, 2.75]})
    log = read(tmp_path, [first, event("b", "click", "x", second=10)], [changed, other])
    assert (log.impressions, log.accounting.set_aside) == (1, {"in a request whose events contradict each other": 2})


def test_a_file_staged_in_many_parts_reads_as_in_one(tmp_path, monkeypatch):
    records = [query(f"r{n}", [n, 2**70 + n], n, features={f"f{n % 3}": [n, 0.5]}) for n in range(9)]
    records[4]["query_attributes"]["device"] = "phone"
    records += [event(f"r{n}", "click", 2**70 + n, second=30) for n in range(0, 9, 2)]
    whole = read(tmp_path, records)
    assert [doc for doc, _, click in clicked(whole) if click] == [str(2**70 + n) for n in range(0, 9, 2)]
    assert essence(whole)["f1"].dropna().sort_values().tolist() == [0.5, 0.5, 0.5, 1, 4, 7]
    monkeypatch.setattr("ulter.sources.events.staging.PART_ROWS", 4)
    in_parts = read(tmp_path, records)
    pd.testing.assert_frame_equal(essence(in_parts), essence(whole))
    assert in_parts.labels == whole.labels == {"device": ["", "phone"]}
