"""The recorder's files, and reading them back."""

import errno
import json
import os

import numpy as np
import pytest
from filelock import FileLock
from hypothesis import given
from hypothesis import strategies as st

import ulter
from tests.helpers import corpus
from tests.service.traffic import serve, table, tell
from ulter.scoring import category_text
from ulter.service import recorder as recording
from ulter.service.results import Search
from ulter.service.web.decoding import RerankDecoder
from ulter.simulation import simulate

CELLS = st.sampled_from([1, 2.5, None, "007", True, ["a"]])


def test_late_repeated_and_stray_feedback_and_a_retried_page(recorder):
    tell(recorder, "r2", "b")  # another worker may write it before the page
    serve(recorder, "r1", [{"doc_id": doc, "bm25": 9.0} for doc in "cb"])
    recorder.flush()
    for impression in ("r1", "r2"):
        serve(recorder, impression)
    recorder.flush()
    for event in [("r1", "a"), ("r1", "a"), ("r1", "a", "conversion", 5.0), ("r1", "z"), ("r9", "a")]:
        tell(recorder, *event)
    recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert table(log)[["doc_id", "bm25", "click", "conversion"]].to_numpy().tolist() == [
        *(["a", 3.5, 1, 1], ["b", 2.5, 0, 0], ["c", 1.5, 0, 0]),
        *(["a", 3.5, 0, 0], ["b", 2.5, 1, 0], ["c", 1.5, 0, 0]),
    ]
    assert log.accounting.set_aside == {"served again under one id": 2, "feedback on no result that was served": 2}


def test_whatever_callers_send_the_record_can_be_read(recorder):
    first = {"doc_id": 1, "Price": 5, "brand": 7, "title": "A lamp", "vector": [0.1], "click": 1, "new": True}
    serve(recorder, "r1", [first, {"doc_id": 2, "Price": None, "brand": "007", "more": {"a": 1}, "tags": ["x", "y"]}])
    serve(recorder, "r2", [{"doc_id": 1, "price": "ask", "brand": 7.0}, {"doc_id": 2, "price": "6.5", "brand": 8}])
    tell(recorder, "r1", "2")
    recorder.flush()
    assert ulter.read_log(recorder.folder).feature_names == ["brand", "new", "Price"]
    rows = table(ulter.read_log(recorder.folder, categorical=["brand", "tags"]))
    assert rows["brand"].tolist() == ["7", "007", "7", "8"] and rows["click"].tolist() == [0, 1, 0, 0]
    np.testing.assert_array_equal(rows["Price"], [5, np.nan, np.nan, 6.5])
    assert rows["tags"][1] == "x|y"


def test_a_field_of_words_is_no_number_even_in_a_file_that_holds_only_digits(recorder):
    for page, brands in enumerate([("007", "007"), ("Acme", "007"), ("Sony", "3M"), ("007", "007")]):
        serve(recorder, f"r{page}", [{"doc_id": doc, "f": doc, "brand": brand} for doc, brand in enumerate(brands)])
        tell(recorder, f"r{page}", "1")
        recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert log.feature_names == ["f"] and log.candidates.text_columns == ["brand"]


def test_merging_keeps_every_row_once_and_waits_for_a_run(recorder, tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "MERGED_AT_ONCE", 3)
    for number in range(9):
        serve(recorder, f"r{number}", [{"doc_id": doc, "x": "1" if number % 2 else number} for doc in "ab"])
        tell(recorder, f"r{number}", "a")
        recorder.flush()
    before = table(ulter.read_log(recorder.folder))
    with FileLock(tmp_path / "lock"), pytest.raises(TimeoutError):
        recorder.merge()
    for _ in range(4):
        recorder.merge()
    assert len(list(recorder.folder.iterdir())) == 2
    assert sorted(table(ulter.read_log(recorder.folder)).to_numpy().tolist()) == sorted(before.to_numpy().tolist())


def test_a_full_disk_is_loud_leaves_no_part_and_keeps_the_feedback(recorder, monkeypatch, caplog):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(recording.LOGGER, "handlers", [caplog.handler])
    serve(recorder, "r1")
    recorder.flush()
    with monkeypatch.context() as patch:
        patch.setattr(os, "fsync", full)
        serve(recorder, "r2"), tell(recorder, "r1", "a"), recorder.flush()
    assert "RECORDING HAS STOPPED" in caplog.text and "No space left" in recorder.failure
    assert ("page", 0, 1) in recorder.counts and len(list(recorder.folder.iterdir())) == 1
    serve(recorder, "r3"), recorder.flush()
    log = ulter.read_log(recorder.folder)
    assert (log.impressions, log.clicks, recorder.failure) == (2, 1, None)


def test_a_record_reads_beside_a_teams_own_files_and_their_settings(recorder):
    own = simulate(corpus(), 300, designs={}).rename(columns={"doc_id": "sku"})
    own = own.assign(position=own["position"] - 1).drop(columns="original_position", errors="ignore")
    features = corpus().frame().rename(columns={"doc_id": "sku"})
    serve(recorder, "r1", [{"doc_id": "a", "f1": 77.0}, {"doc_id": "b", "f1": 78.0}])
    recorder.flush()
    log = ulter.read_log([own, recorder.folder], features, columns={"doc_id": "sku"}, position_base=0)
    assert table(log).query("f1 > 70")["position"].tolist() == [1, 2] and log.recorded_features == {"f1"}
    assert log.accounting.read == log.accounting.used == 3002


def test_a_live_test_is_read_from_the_record(recorder):
    class ByName:
        def predict(self, frame):
            return frame["doc_id"].map(ord)

    for version in (2, 3):
        reranker = ulter.Reranker(challenger=ulter.Reranker(ByName(), version=version), test_share=0.5, salt="s")
        for number in range(200):
            serve(recorder, f"{version}-{number}", reranker=reranker)
            tell(recorder, f"{version}-{number}", "a" if version == 2 else "c")
    recorder.flush()
    latest, earlier = ulter.judge_online(recorder.folder), ulter.judge_online(recorder.folder, version=2)
    assert (latest.version, latest.outcome, earlier.outcome) == (3, "better", "worse") and 70 < latest.impressions < 130
    with pytest.raises(ulter.DataError, match="no live test of version 4"):
        ulter.judge_online(recorder.folder, version=4)


@given(st.lists(st.lists(st.fixed_dictionaries({"x": CELLS}, optional={'"y"': CELLS}), max_size=3), max_size=6))
def test_a_decoder_that_has_learnt_a_shape_reads_as_a_new_one_does(requests):
    decoder = RerankDecoder()
    for results in requests:
        results = [result | {"doc_id": number} for number, result in enumerate(results)]
        body = json.dumps({"impression_id": 7, "results": results}).encode()
        (learnt, search, _), (fresh, _, _) = decoder.read(body), RerankDecoder().read(body)
        assert search == Search("7") and learnt.doc_ids == fresh.doc_ids
        for name in {name for result in results for name in result}:
            assert list(map(category_text, learnt.cells(name))) == list(map(category_text, fresh.cells(name)))
