"""The record's way through a real valkey-server into data/."""

import shutil

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import answer, cli, contents
from tests.service.traffic import serve, tell
from ulter.ops.data import pulled_record
from ulter.ops.data.pulled_record import pull_record
from ulter.ops.shared import valkey_streams
from ulter.ops.shared.opening import shared_store
from ulter.ops.workspace import Workspace
from ulter.service.recorder import StreamRecorder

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
