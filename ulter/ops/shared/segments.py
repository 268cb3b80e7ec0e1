"""The stream of events as files in the workspace.

Each worker appends batches to segment files of its own, and each reader follows them all. So nobody takes a lock, and
a batch that a kill has cut short is only ever at the end of a file. A segment holds events of one day. That day comes
from the events' own times, and is in the file's name.
"""

import os
import struct
import time
import uuid
import zlib
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ulter.ops.shared.store import MOST_EVENT_BYTES, READ_WITHIN_SECONDS, Cursor, Position

ENDING = ".events-1"  # with the format's version
SEGMENT_BYTES = 4 * 2**20
MOST_SEGMENTS = 500  # every reader looks at each of them, many times a second
# Before each batch: when it was written, in the machine's nanoseconds, its length, and its CRC-32.
HEADER = struct.Struct("<QII")


class Segment(NamedTuple):
    """One file of the stream. `day` is counted from 1970, and `changed` is the machine's time in seconds."""

    day: int
    changed: float
    size: int
    name: str


def segments(folder: Path) -> list[Segment]:
    """Oldest first. Another process may delete some, or the whole folder, at any moment."""
    found = []
    with suppress(FileNotFoundError), os.scandir(folder) as entries:
        for entry in entries:
            day = entry.name.partition("-")[0]
            if day.isdecimal() and entry.name.endswith(ENDING):
                with suppress(FileNotFoundError):
                    about = entry.stat()
                    found.append(Segment(int(day), about.st_mtime, about.st_size, entry.name))
    return sorted(found)


def trim_segments(folder: Path, first_day: int) -> None:
    """Delete the days before this one, and then the oldest segments until the stream is within its caps."""
    kept_bytes = 0
    kept_segments = 0
    for segment in reversed(segments(folder)):
        is_unread = time.time() - segment.changed < READ_WITHIN_SECONDS
        if segment.day >= first_day or is_unread:
            kept_bytes += segment.size
            kept_segments += 1
            if kept_bytes <= MOST_EVENT_BYTES and kept_segments <= MOST_SEGMENTS:
                continue
        (folder / segment.name).unlink(missing_ok=True)


class SegmentWriter:
    """A segment is not used again once it is full, has been deleted, or may end in part of a batch."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._segments: dict[int, Path] = {}  # by day, the one to append to

    def append(self, day: int, batch: bytes) -> None:
        path = self._segments.pop(day, None)
        if path is None or not path.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            path = self._folder / f"{day}-{uuid.uuid4().hex}{ENDING}"
            path.touch(exist_ok=False)
        header = HEADER.pack(time.time_ns(), len(batch), zlib.crc32(batch))
        # This mode never makes the file again, under a name that readers think they have read.
        with path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            file.write(header + batch)
            if file.tell() < SEGMENT_BYTES:
                self._segments[day] = path


class SegmentCursor(Cursor):
    """Its position is the number of bytes that it has read of each segment."""

    def __init__(self, folder: Path, position: Position) -> None:
        self._folder = folder
        self.position = position

    def read(self) -> Iterator[list[bytes]]:
        timed_batches = []
        read_until: Position = {}
        for segment in segments(self._folder):
            offset = int(self.position.get(segment.name, 0))
            if offset < segment.size:
                for written, batch in _whole_batches(self._folder / segment.name, offset):
                    timed_batches.append((written, batch))
                    offset += HEADER.size + len(batch)
            read_until[segment.name] = offset
        self.position = read_until
        yield [batch for _, batch in sorted(timed_batches)]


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
