"""What the record keeps beside a page's rows: times, later pages, corrections, context and unshown candidates."""

import tarfile
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.service.traffic import table
from ulter.arrays import hash_text
from ulter.ops.data.erasure import Traces, rewrite
from ulter.service.request import View
from ulter.service.results import Results, Search
from ulter.sources.record_format import Feedback
from ulter.sources.schema import DAY, Arm, ReadOptions
from ulter.sources.source import Source

STORED = Path(__file__).parents[1] / "stored"
START = 20_000 * DAY


def show(recorder, impression, docs="abcdef", offset=0, limit=3, at=0, design=None, search=None, **extras):
    results = Results.of([{"doc_id": doc, "bm25": float(ord(doc))} for doc in docs])
    reranker = ulter.Reranker(design=design, share=1.0, salt="s") if design else ulter.Reranker()
    page = reranker.serve(results, Search(impression, "lamp", **(search or {})))
    part = slice(offset, offset + limit)
    slots = {name: getattr(page, name)[part] for name in ("shown", "original", "scores", "pinned")}
    view = View(START + at, offset, None, extras.get("context", {}))
    recorder.add_page(page._replace(**slots, view=view, arm=extras.get("arm")))


def tell(recorder, impression, doc, at=1, kind="click", value=None):
    recorder.add_event(Feedback(impression, START + at, doc, kind, value))


def read(recorder, **options):
    recorder.flush()
    return ulter.read_log(recorder.folder, **options)


def shown(log):
    return sorted(table(log)[["position", "doc_id", "click"]].itertuples(index=False, name=None))


@pytest.mark.parametrize(("moment", "clicks", "conversions"), [(5, 0, 0), (6, 1, 0), (21, 2, 0), (31, 2, 1)])
def test_an_outcome_is_hidden_until_it_first_happened(recorder, moment, clicks, conversions):
    show(recorder, "r1")
    for doc, at in [("b", 25), ("b", 5), ("c", 20)]:
        tell(recorder, "r1", doc, at)
    tell(recorder, "r1", "b", 30, "conversion", 9.0)
    whole = read(recorder)
    known = whole.before(START + moment)
    assert known.clicks == clicks
    assert table(known)["click"].tolist() == [0, clicks > 0, clicks > 1]
    assert table(known)["conversion"].sum() == conversions
    assert table(whole)["click"].sum() == 2


@pytest.mark.parametrize("in_two_files", [False, True])
def test_a_second_page_keeps_the_first(recorder, in_two_files):
    show(recorder, "r1")
    if in_two_files:
        recorder.flush()
    show(recorder, "r1", "abcdefg", offset=3, limit=2, at=10)
    tell(recorder, "r1", "a")
    tell(recorder, "r1", "e", 11)
    log = read(recorder)
    assert shown(log) == [(1, "a", 1), (2, "b", 0), (3, "c", 0), (4, "d", 0), (5, "e", 1)]
    assert dict(zip(log.times, log["candidate_count"], strict=True)) == {START: 6, START + 10: 7}


@pytest.mark.parametrize(("at", "position"), [(-5, 3), (5, 3), (15, 4)])
def test_a_click_on_a_result_of_two_pages_counts_once(recorder, at, position):
    show(recorder, "r1")
    show(recorder, "r1", "abdcef", offset=3, at=10)
    tell(recorder, "r1", "c", at)
    assert [row for row in shown(read(recorder)) if row[2]] == [(position, "c", 1)]


def test_a_shuffle_that_spans_two_pages_can_be_read(recorder):
    for number in range(20):
        show(recorder, f"r{number}", design="shuffle")
        show(recorder, f"r{number}", design="shuffle", offset=3)
        tell(recorder, f"r{number}", "a")
    log = read(recorder)
    assert (log.impressions, log.clicks, log.randomised.sum()) == (40, 20, 20)


def test_of_two_pages_with_one_timestamp_the_last_served_counts(recorder):
    show(recorder, "r1", "abc")
    show(recorder, "r1", "cba")
    tell(recorder, "r1", "a")
    assert shown(read(recorder)) == [(1, "c", 0), (2, "b", 0), (3, "a", 1)]


def test_the_latest_shown_event_corrects_the_page_that_it_is_about(recorder):
    show(recorder, "r1")
    show(recorder, "r1", offset=3, at=1)
    recorder.add_event(Feedback("r1", START + 3, None, "shown", None, ["c", "advert", "a", "c"]))
    recorder.add_event(Feedback("r1", START + 2, None, "shown", None, ["b", "a", "c"]))
    recorder.add_event(Feedback("r1", START + 4, None, "shown", None, ["f", "e", "d"]))
    recorder.add_event(Feedback("r9", START + 4, None, "shown", None, ["a"]))
    tell(recorder, "r1", "a", 5)
    tell(recorder, "r1", "b", 5)
    log = read(recorder)
    assert shown(log) == [(1, "c", 0), (3, "a", 1), (4, "f", 0), (5, "e", 0), (6, "d", 0)]
    assert log.accounting.set_aside == {
        "feedback on no result that was served": 2,
        "taken off the page by the caller": 1,
    }
    assert log.before(START + 5).clicks == 0


def test_a_page_stays_randomised_only_if_it_was_shown_as_served(recorder):
    for impression in ("kept", "changed"):
        show(recorder, impression, "abc", design="shuffle")
        tell(recorder, impression, "a")
    served = table(read(recorder))["doc_id"].tolist()
    recorder.add_event(Feedback("kept", START, None, "shown", None, served[:3]))
    recorder.add_event(Feedback("changed", START, None, "shown", None, served[3:][::-1]))
    assert read(recorder).randomised.tolist() == [True, False]


def test_context_is_a_filter_a_segment_and_a_feature(recorder):
    show(recorder, "bare")
    recorder.flush()
    for number in range(100):
        market = "atlantis" if number == 0 else ["de", "fr"][number % 2]
        show(recorder, f"r{number}", context={"Market": market, "basket": number, "click": 1, "bm25": 0})
        tell(recorder, f"r{number}", "a")
    log = read(recorder)
    assert log.feature_names == ["basket", "bm25"]
    assert table(log)["bm25"].min() == ord("a")
    assert log.labels["market"] == ["", "de", "fr"]
    assert np.bincount(log.segment("market")[0]).tolist() == [2, 49, 50]
    assert "basket" not in log.labels
    assert read(recorder, where={"market": "fr"}).impressions == 50
    both = read(recorder, segments=["market"], categorical=["market"])
    assert both.feature_names == ["basket", "bm25", "Market"]
    assert both.labels["market"] == ["", "de", "fr"]


def test_a_page_keeps_its_arm_and_session_and_neither_is_a_feature(recorder):
    for number, arm in enumerate([None, "control", "champion"]):
        show(recorder, f"r{number}", arm=arm, search={"session_id": f"{number}"})
        tell(recorder, f"r{number}", "a")
    log = read(recorder)
    assert log.arms.tolist() == [Arm.NONE, Arm.CONTROL, Arm.CHAMPION]
    assert log.sessions.tolist() == hash_text(["0", "1", "2"]).tolist()
    assert log.feature_names == ["bm25"]
    assert list(log.labels) == ["device"]
    assert read(recorder, where={"arm": "control"}).impressions == 1


def test_a_callers_wrong_clock_is_set_aside(recorder):
    for number in range(50):
        show(recorder, f"r{number}", at=number if number else -START)
        tell(recorder, f"r{number}", "a", 99)
    assert read(recorder).accounting.set_aside == {"dated far from the rest of the log": 3}


def test_unshown_candidates_are_kept_apart_from_the_log(recorder):
    show(recorder, "r1", offset=2, limit=2, search={"user_id": "u7"})
    tell(recorder, "r1", "c")
    assert shown(read(recorder)) == [(3, "c", 1), (4, "d", 0)]
    unshown = pd.read_parquet(next(recorder.folder.glob("ulter-unshown-*")))
    assert unshown[["user_id", "doc_id", "first_stage_position", "bm25"]].to_numpy().tolist() == [
        ["u7", doc, position, ord(doc)] for doc, position in zip("abef", [1, 2, 5, 6], strict=True)
    ]


def test_a_version_1_record_opens_whole(tmp_path):
    with tarfile.open(STORED / "workspace-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, [own for own in archive if "/served/" in own.name], filter="data")
    folder = tmp_path / "shop/data/clicks/served"
    pages, feedback = (pd.concat(map(pd.read_parquet, folder.glob(f"ulter-{own}-*"))) for own in ("pages", "feedback"))
    log = ulter.read_log(folder)
    assert len(log) == len(pages)
    clicks = feedback.query("type == 'click'").drop_duplicates(["impression_id", "doc_id"])
    assert log.clicks == len(clicks)
    middle = clicks["timestamp"].median()
    assert log.before(middle.value // 1000).clicks == (clicks["timestamp"] < middle.floor("us")).sum()


def test_a_version_2_record_opens_whole():
    log = ulter.read_log(STORED / "record-2")
    assert shown(log) == [(1, "b", 0), (2, "a", 1), (4, "d", 0), (5, "e", 1), (6, "f", 0)]
    assert log.before(START + 15).clicks == 1
    assert log.sales.value.tolist() == [59.5]
    assert log.labels["market"] == ["de"]
    assert log.arms.tolist() == [Arm.CHAMPION] * 2
    assert log.sessions.tolist() == hash_text(["s3", "s3"]).tolist()


def erase(recorder, user):
    """Returns the record's files."""
    recorder.flush()
    files = [Source(f"data/clicks/served/{path.name}", path) for path in recorder.folder.iterdir()]
    traces = Traces(lambda own: own == user)
    traces.gather(files, ReadOptions())
    for file in files:
        rewrite(file, ReadOptions(), traces.stays)
    return files


def test_erasing_a_user_takes_their_unshown_candidates_and_corrections(recorder):
    for user in ("u7", "u8"):
        show(recorder, f"r-{user}", search={"user_id": user, "session_id": "shared"})
        recorder.add_event(Feedback(f"r-{user}", START, None, "shown", None, ["b", "a"]))
    files = erase(recorder, "u7")
    assert len(files) == 3
    assert [set(pd.read_parquet(file.path)["impression_id"]) for file in files] == [{"r-u8"}] * 3


def test_erasing_a_user_takes_the_refunds_that_name_only_their_orders(recorder):
    for user in ("u7", "u8"):
        show(recorder, f"r-{user}", search={"user_id": user})
        recorder.add_event(Feedback(f"r-{user}", START, "a", "conversion", 5.0, order_id=f"order of {user}"))
        recorder.add_event(Feedback(None, START + DAY, None, "refund", None, order_id=f"order of {user}"))
    erase(recorder, "u7")
    left = pd.concat(map(pd.read_parquet, recorder.folder.glob("ulter-feedback-*")))
    assert left["order_id"].tolist() == ["order of u8"] * 2
