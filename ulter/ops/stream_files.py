"""The files of the service's event stream: where they are, and when they go. `service.stream` fills and reads them.

A segment holds one worker's events of one day. That day comes from the events' own times, and is in the file's name.
"""

import os
import time
import uuid
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace

STREAM_FOLDER = ".ulter/serving/stream"
ENDING = ".events-1"  # with the format's version
EMPTIED_FILE = "emptied"  # its text changes each time that the stream is emptied
MOST_BYTES = 128 * 2**20
MOST_SEGMENTS = 500  # every reader looks at each of them, many times a second
READ_WITHIN_SECONDS = 5  # a segment that has changed so lately may not have reached every worker


class Segment(NamedTuple):
    """One file of the stream. `day` is counted from 1970, and `changed` is the machine's time in seconds."""

    day: int
    changed: float
    size: int
    name: str


def new_segment_name(day: int) -> str:
    return f"{day}-{uuid.uuid4().hex}{ENDING}"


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


def trim_stream(workspace: Workspace, first_day: int) -> None:
    """Delete the days before this one, and then the oldest segments until the stream is within its caps."""
    folder = workspace.own_path(STREAM_FOLDER)
    kept_bytes = 0
    kept_segments = 0
    for segment in reversed(segments(folder)):
        is_unread = time.time() - segment.changed < READ_WITHIN_SECONDS
        if segment.day >= first_day or is_unread:
            kept_bytes += segment.size
            kept_segments += 1
            if kept_bytes <= MOST_BYTES and kept_segments <= MOST_SEGMENTS:
                continue
        (folder / segment.name).unlink(missing_ok=True)


def empty_stream(workspace: Workspace) -> None:
    """Delete every event, and tell a running service to forget those that it has read."""
    folder = workspace.own_path(STREAM_FOLDER)
    if not folder.exists():
        return
    for segment in segments(folder):
        (folder / segment.name).unlink(missing_ok=True)
    write_atomically(folder / EMPTIED_FILE, uuid.uuid4().hex)


def last_emptying(folder: Path) -> str:
    """A mark that changes each time that the stream is emptied."""
    try:
        return (folder / EMPTIED_FILE).read_text()
    except FileNotFoundError:
        return ""
