"""The stream that carries each worker's events to every worker and to the controller.

Each worker appends batches to segment files of its own, and each reader follows them all. So nobody takes a lock, and
a batch that a kill has cut short is only ever at the end of a file.
"""

import logging
import os
import struct
import threading
import time
import zlib
from collections import defaultdict, deque
from collections.abc import Iterator
from pathlib import Path

from ulter.live.plan import Event, FeatureSample, PageServed
from ulter.ops.stream_files import last_emptying, new_segment_name, segments
from ulter.service.event_bytes import decoded, encoded
from ulter.sources.schema import DAY
from ulter.state.personal.visits import Visits

FLUSH_SECONDS = 0.1
SEGMENT_BYTES = 4 * 2**20
MOST_WAITING = 100_000  # events; beyond that the disk is not keeping up
READ_AT_ONCE = 2000  # events
# Before each batch: when it was written, in the machine's nanoseconds, its length, and its CRC-32.
HEADER = struct.Struct("<QII")
LOGGER = logging.getLogger("ulter.service")


class StreamWriter:
    """A request only adds to a queue, which a thread writes. Events that cannot be written are dropped.

    Attributes:
        failure: why the latest events were dropped, if they were.
    """

    def __init__(self, folder: Path) -> None:
        self.failure: str | None = None
        self._folder = folder
        self._waiting: deque[Event | Visits] = deque(maxlen=MOST_WAITING)
        self._segments: dict[int, Path] = {}  # by day, the one to append to
        self._day = 0  # of the latest event that had a time
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def send(self, event: Event | Visits) -> None:
        self._waiting.append(event)

    def close(self) -> None:
        """Stop the thread, and write what is still waiting."""
        self._stopping.set()
        self._thread.join()
        self.flush()

    def flush(self) -> None:
        events = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not events:
            return
        try:
            for day, own in sorted(self._by_day(events).items()):
                self._append(day, encoded(own))
            if len(events) == MOST_WAITING:
                raise OSError("the disk is not keeping up")
        except Exception as error:  # whatever it is, this thread must live, and say so
            if self.failure is None:
                LOGGER.error("LEARNING HAS STOPPED, though serving goes on: %s.", error)
            self.failure = str(error)
        else:
            if self.failure:
                LOGGER.warning("Learning has started again.")
            self.failure = None

    def _keep_writing(self) -> None:
        while not self._stopping.wait(FLUSH_SECONDS):
            self.flush()

    def _by_day(self, events: list[Event | Visits]) -> dict[int, list[Event | Visits]]:
        by_day = defaultdict(list)
        for event in events:
            if isinstance(event, PageServed):
                self._day = event.shown.time // DAY
            elif isinstance(event, Visits):
                self._day = int(event.pages["time"][0]) // DAY
            elif not isinstance(event, FeatureSample):
                self._day = event.time // DAY
            by_day[self._day].append(event)
        return by_day

    def _append(self, day: int, batch: bytes) -> None:
        """A segment is not used again once it is full, has been deleted, or may end in part of a batch."""
        path = self._segments.pop(day, None)
        if path is None or not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / new_segment_name(day)
            path.touch(exist_ok=False)
        header = HEADER.pack(time.time_ns(), len(batch), zlib.crc32(batch))
        # This mode never makes the file again, under a name that readers think they have read.
        with path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(header + batch)
            if file.tell() < SEGMENT_BYTES:
                self._segments[day] = path


class StreamReader:
    """Gives each event once. With `from_now`, it passes over those that the stream holds already."""

    def __init__(self, folder: Path, *, from_now: bool = False) -> None:
        self._folder = folder
        self._emptying = last_emptying(folder)
        self._read_until: dict[str, int] = {}  # in bytes, by segment
        if from_now:
            self._new_batches()

    def read(self) -> Iterator[list[Event | Visits]]:
        """The events that have come since the last call, in the order of their writing, some at a time."""
        events: list[Event | Visits] = []
        for _, batch in self._new_batches():
            events += decoded(batch)
            if len(events) >= READ_AT_ONCE:
                yield events
                events = []
        if events:
            yield events

    def was_emptied(self) -> bool:
        """Whether `ulter forget` has emptied the stream since the last call. All that was read must then go."""
        earlier = self._emptying
        self._emptying = last_emptying(self._folder)
        return self._emptying != earlier

    def _new_batches(self) -> list[tuple[int, bytes]]:
        """Each with the time of its writing, and sorted by that."""
        batches = []
        read_until = {}
        for segment in segments(self._folder):
            offset = self._read_until.get(segment.name, 0)
            if offset < segment.size:
                for written, batch in _whole_batches(self._folder / segment.name, offset):
                    batches.append((written, batch))
                    offset += HEADER.size + len(batch)
            read_until[segment.name] = offset
        self._read_until = read_until
        return sorted(batches)


def _whole_batches(path: Path, offset: int) -> Iterator[tuple[int, bytes]]:
    """Up to the first that is not whole. It is either still being written, or the last that its writer began."""
    try:
        file = path.open("rb")
    except FileNotFoundError:
        return
    with file:
        size = os.fstat(file.fileno()).st_size
        file.seek(offset)
        while file.tell() + HEADER.size <= size:
            written, length, checksum = HEADER.unpack(file.read(HEADER.size))
            if not 0 < length <= size - file.tell():
                return
            batch = file.read(length)
            if zlib.crc32(batch) != checksum:
                return
            yield written, batch


def without_visits(events: list[Event | Visits]) -> list[Event]:
    """Visits are only for each worker's history of its visitors."""
    return [event for event in events if not isinstance(event, Visits)]


def only_visits(events: list[Event | Visits]) -> list[Visits]:
    return [event for event in events if isinstance(event, Visits)]
