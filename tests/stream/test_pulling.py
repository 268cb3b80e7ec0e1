"""The record's way through a real valkey-server into data/."""

import shutil

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import answer, cli, contents, make_workspace, wait_for
from tests.ops.test_service import client_of, serving
from tests.service.traffic import serve, tell
from ulter.errors import PassingError
from ulter.ops.data import pulled_record
from ulter.ops.data.pulled_record import pull_record
from ulter.ops.shared import valkey_streams
from ulter.ops.shared.opening import shared_store
from ulter.ops.workspace import Workspace
from ulter.service.recorder import StreamRecorder
from ulter.service.request import view_of
from ulter.service.results import Results, Search

EVENTS_KEY = "ulter:ulter-ranker:events-1"
RECORD_KEY = "ulter:ulter-ranker:record-1"


def record(store, names, user="someone", *, sent=True, **options):
    """A page and a click for each name, as one write of a replica."""
    recorder = StreamRecorder(store.outbox, lambda *counts: None)
    for name in names:
        serve(recorder, name, user_id=user, **options)
        tell(recorder, name, "a")
    recorder.close()
    if sent:
        store.outbox.send()


def ids_in(workspace, kind):
    """With any repeats."""
    rows = pd.concat(map(pd.read_parquet, workspace.root.glob(f"data/clicks/served/ulter-{kind}-*")))
    return sorted(rows.loc[rows["doc_id"] == "a", "impression_id"])


def test_a_pull_takes_each_page_once_and_frees_the_stream(nightly, valkey):
    record(shared_store(nightly), "abc")
    record(shared_store(nightly), "de")
    assert len(answer(nightly.root, "pull")["files"]) == 2
    assert answer(nightly.root, "pull")["files"] == []
    log = ulter.read_log(nightly.root / "data/clicks")
    assert (log.impressions, log.clicks) == (5, 5)
    assert valkey.client.xlen(RECORD_KEY) == 0


class Killed(BaseException):
    pass


@pytest.mark.parametrize("after", range(1, 14))
def test_a_pull_that_is_killed_after_any_step_is_finished_by_the_next(nightly, monkeypatch, after):
    store = shared_store(nightly)
    record(store, "ab")
    record(store, "cd")
    steps = []

    def dying(step):
        def run(*arguments):
            step(*arguments)
            steps.append(step)
            if len(steps) == after:
                raise Killed

        return run

    with monkeypatch.context() as patch:
        patch.setattr(pulled_record, "BYTES_AT_ONCE", 300)  # so that it takes two rounds
        for name in ("write_atomically", "write_record_file", "move_into_place"):
            patch.setattr(pulled_record, name, dying(getattr(pulled_record, name)))
        patch.setattr(valkey_streams, "remove_until", dying(valkey_streams.remove_until))
        with pytest.raises(Killed):
            pull_record(nightly)
    record(store, "e")
    pull_record(nightly)
    assert ids_in(nightly, "pages") == list("abcde")
    assert ids_in(nightly, "feedback") == list("abcde")


def test_a_server_that_comes_back_from_a_backup_repeats_nothing(nightly, valkey, tmp_path):
    record(shared_store(nightly), "x")
    pull_record(nightly)
    record(shared_store(nightly), "y")
    shutil.copytree(tmp_path / "valkey-0", tmp_path / "valkey-1")
    pull_record(nightly)
    valkey.kill()
    valkey.start(empty=True)  # its next disk is the copy
    assert valkey.client.xlen(RECORD_KEY) == 2
    pull_record(nightly)
    assert ids_in(nightly, "pages") == ["x", "y"]


def test_a_server_that_comes_back_empty_is_an_alert_and_pulling_goes_on(nightly, valkey):
    record(shared_store(nightly), "x")
    pull_record(nightly)
    valkey.kill()
    valkey.start(empty=True)
    record(shared_store(nightly), "y")
    assert "LOST ITS DATA" in cli(nightly.root, "pull").stderr
    assert ids_in(nightly, "pages") == ["x", "y"]


def test_a_full_stream_warns_first_and_is_loud_about_what_it_drops(nightly, monkeypatch):
    monkeypatch.setenv("ULTER_STREAM_MEGABYTES", "1")
    store = shared_store(nightly)
    noise = np.random.default_rng(0).random((2, 1000, 85))
    wide = [
        [{"doc_id": str(doc), **dict(zip(map(str, range(85)), row, strict=True))} for doc, row in enumerate(own)]
        for own in noise
    ]
    record(store, "x", results=wide[0])
    assert "over half" in "".join(store.alerts())
    assert "LOST" not in "".join(store.alerts())
    record(store, "y", results=wide[1])
    assert "PAGES AND FEEDBACK WERE LOST" in cli(nightly.root, "pull").stderr
    assert cli(nightly.root, "status").stdout.startswith("PAGES AND FEEDBACK WERE LOST")


def test_a_pull_frees_a_server_that_is_out_of_memory(nightly, valkey):
    store = shared_store(nightly)
    pull_record(nightly)
    record(store, "x")
    valkey.client.config_set("maxmemory", 1)
    with pytest.raises(PassingError, match="maxmemory"):
        record(store, "y")
    pull_record(nightly)
    assert valkey.client.xlen(RECORD_KEY) == 0
    valkey.client.config_set("maxmemory", 0)
    store.outbox.send()
    pull_record(nightly)
    assert ids_in(nightly, "pages") == ["x", "y"]


def test_a_replica_with_no_design_records_to_the_stream_and_loses_nothing_at_a_stop(nightly, tmp_path):
    replica = Workspace.create(tmp_path / "replica", "").root
    with serving(replica, "--record") as announced, client_of(announced()) as client:
        client.post("/rerank", json={"impression_id": "x", "results": [{"doc_id": "a"}]}).raise_for_status()
    assert contents(replica / "data") == {}
    pull_record(nightly)
    assert ids_in(nightly, "pages") == ["x"]


def test_retention_reaches_the_events_and_the_unpulled_record(valkey, tmp_path):
    workspace = Workspace.open(make_workspace(tmp_path / "shop", "[retention]\ndays = 5"))
    store = shared_store(workspace)
    store.append_events(0, b"old")
    store.append_events(10**5, b"new")
    store.outbox.send()
    wait_for(lambda: valkey.client.time()[0] - 6 > int(valkey.client.xrange(EVENTS_KEY)[0][0][:10]))
    recorder = StreamRecorder(store.outbox, lambda *counts: None)
    results, long_ago = Results.of([{"doc_id": "a"}]), view_of("2025-01-01T00:00:00Z")
    recorder.add_page(ulter.Reranker().serve(results, Search("expired-page"), long_ago))
    recorder.close()
    record(store, "x")
    assert answer(workspace.root, "expire", "--yes")["deleted"]
    assert list(store.cursor().read()) == [[b"new"]]
    assert ids_in(workspace, "pages") == ["x"]
    assert valkey.client.xlen(RECORD_KEY) == 0


def test_a_second_workspace_may_not_take_the_record(nightly, tmp_path):
    pull_record(nightly)
    record(shared_store(nightly), "x")
    assert "Another workspace pulls" in cli(Workspace.create(tmp_path / "laptop").root, "pull").stderr
    pull_record(nightly)
    assert ids_in(nightly, "pages") == ["x"]


def test_forget_reaches_what_is_not_pulled_and_spares_the_others(nightly, valkey, monkeypatch):
    store, cut_off = shared_store(nightly), shared_store(nightly)
    record(store, ["theirs"], "private-7")
    record(store, ["other-1"])
    record(cut_off, ["theirs-too"], "private-7", sent=False)
    record(cut_off, ["other-2"], sent=False)
    assert answer(nightly.root, "forget", "private-7", "--yes")["people"] == 1
    assert valkey.client.xlen(RECORD_KEY) == 0
    cut_off.outbox.send()
    pull_record(nightly)
    assert ids_in(nightly, "pages") == ["other-1", "other-2"]
    assert ids_in(nightly, "feedback") == ["other-1", "other-2"]
    assert b"theirs" not in b"".join(contents(nightly.root / "data").values())

    monkeypatch.delenv("ULTER_STREAM")
    assert "replicas, which were not reached" in cli(nightly.root, "forget", "private-7", "--yes").stderr
