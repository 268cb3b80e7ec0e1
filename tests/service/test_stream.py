"""The stream between workers, on real files."""

import os

import numpy as np
import pytest

from ulter.live.plan import FeatureSample, PageServed
from ulter.ops.shared import segments as files
from ulter.ops.shared.in_workspace import STREAM_FOLDER, WorkspaceStore
from ulter.ops.shared.segments import segments
from ulter.ops.workspace import Workspace
from ulter.service import stream
from ulter.service.earlier_pages import LaterPage
from ulter.service.stream import StreamReader, StreamWriter
from ulter.sources.purchases import Purchase
from ulter.sources.schema import DAY
from ulter.state.feed import Forecast, Outcome, PageShown, Reordered


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setattr(stream, "FLUSH_SECONDS", 3600)  # the tests flush when they choose
    return tmp_path / STREAM_FOLDER


def store_of(folder):
    return WorkspaceStore(Workspace(folder.parents[2]))


def write(writer, *events):
    for event in events:
        writer.send(event)
    writer.flush()


def click(name, day=0):
    return Outcome(name, day * DAY, 1, "click")


def names(reader):
    return [event.impression_id for events in reader.read() for event in events]


def test_every_kind_of_event_arrives_whole(folder):
    doc = np.array([2**64 - 1, 5], np.uint64)
    forecast = Forecast(np.array([0, 3]), np.array([0.5, -0.25]), np.array([1, 0.125]))
    shown = PageShown("é", 7, 2**64 - 2, "phone", doc, np.array([1, 10_000]), forecast=forecast)
    events = [
        PageServed(shown, 2**63, 3, 1023, 512, True, 100, (2**64 - 1, 3)),
        Purchase("", 9, 2**63, "add_to_cart", 5.5, 2**64 - 1, (7,)),
        PageServed(shown._replace(forecast=None), 0, 0, 0, 0, False, 2),
        Outcome("é", 8, 2**64 - 1, "conversion", 59.9),
        Reordered("é", 9, doc),
        LaterPage("é", 9, 24, doc),
        FeatureSample({"price": (np.nan, 1.0)}),
    ]
    write(StreamWriter(store_of(folder)), *events)
    np.testing.assert_equal(next(StreamReader(store_of(folder)).read()), events)


def test_each_reader_gets_every_writers_events_once_and_in_order(folder, monkeypatch):
    monkeypatch.setattr(files, "SEGMENT_BYTES", 100)
    writers, early = [StreamWriter(store_of(folder)), StreamWriter(store_of(folder))], StreamReader(store_of(folder))
    sent, seen = [str(number) for number in range(30)], []
    for number, name in enumerate(sent):
        write(writers[number % 2], click(name, day=number // 10))
        if number % 7 == 0:
            seen += names(early)
    assert seen + names(early) == sent
    assert names(StreamReader(store_of(folder))) == sent
    assert names(StreamReader(store_of(folder), store_of(folder).end_of_events())) == []


@pytest.mark.parametrize("damage", [lambda end: end[:5], lambda end: end[:-1], lambda end: bytes(len(end))])
def test_a_torn_last_batch_is_passed_over(folder, damage):
    killed = StreamWriter(store_of(folder))
    write(killed, click("whole"))
    (path,) = folder.iterdir()
    whole = path.read_bytes()
    write(killed, click("torn"))
    path.write_bytes(whole + damage(path.read_bytes()[len(whole) :]))
    write(StreamWriter(store_of(folder)), click("later"))
    assert names(StreamReader(store_of(folder))) == ["whole", "later"]


def test_a_failure_is_noted_until_writing_works_again(folder):
    folder.parent.mkdir(parents=True)
    folder.touch()
    writer = StreamWriter(store_of(folder))
    write(writer, click("lost"))
    assert writer.failure
    folder.unlink()
    write(writer, click("kept"))
    assert writer.failure is None
    assert names(StreamReader(store_of(folder))) == ["kept"]


def test_trimming_goes_by_the_events_days_and_then_by_size(folder, monkeypatch):
    write(StreamWriter(store_of(folder)), *(click(str(day), day) for day in range(5)))
    store_of(folder).trim_events(first_day=2)
    assert len(segments(folder)) == 5  # some worker may not have read them yet
    for path in folder.iterdir():
        os.utime(path, (0, 0))
    store_of(folder).trim_events(first_day=2)
    assert names(StreamReader(store_of(folder))) == ["2", "3", "4"]
    monkeypatch.setattr(files, "MOST_EVENT_BYTES", 2 * segments(folder)[0].size)
    store_of(folder).trim_events(first_day=0)
    assert names(StreamReader(store_of(folder))) == ["3", "4"]


def test_readers_notice_an_emptying_and_writers_go_on(folder):
    writer, reader = StreamWriter(store_of(folder)), StreamReader(store_of(folder))
    write(writer, click("before"))
    assert names(reader) == ["before"]
    store_of(folder).empty_events()
    write(writer, click("after"))
    assert [reader.was_emptied(), reader.was_emptied()] == [True, False]
    assert names(reader) == ["after"]
    assert names(StreamReader(store_of(folder))) == ["after"]
