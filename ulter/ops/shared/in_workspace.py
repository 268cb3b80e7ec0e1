"""The shared store of services that have one disk: files in .ulter/serving/."""

import struct
import uuid
from collections.abc import Iterable, Iterator
from functools import cached_property
from pathlib import Path

from filelock import FileLock, Timeout

from ulter.ops.files import DRAFT_ENDING, draft_for, move_into_place, write_atomically
from ulter.ops.shared.segments import SegmentCursor, SegmentWriter, segments, trim_segments
from ulter.ops.shared.store import Cursor, Lease, Position, SharedStore
from ulter.ops.workspace import Workspace

FOLDER = ".ulter/serving"
STREAM_FOLDER = f"{FOLDER}/stream"
EMPTIED = "stream/emptied"  # its text changes each time that the stream is emptied
LENGTH = struct.Struct("<Q")  # before each part of a file


class WorkspaceStore(SharedStore):
    """The lease is a lock on a file, which the system frees when its holder dies."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._has_lease = False

    @cached_property
    def _writer(self) -> SegmentWriter:
        return SegmentWriter(self._workspace.own_path(STREAM_FOLDER))

    @cached_property
    def _lock(self) -> FileLock:
        return self._workspace.lock("controller")

    def append_events(self, day: int, batch: bytes) -> None:
        self._writer.append(day, batch)

    def cursor(self, position: Position | None = None) -> Cursor:
        return SegmentCursor(self._workspace.own_path(STREAM_FOLDER), position or {})

    def end_of_events(self) -> Position:
        cursor = self.cursor()
        next(cursor.read())  # a segment's size would not do, as it may end in part of a batch
        return cursor.position

    def trim_events(self, first_day: int) -> None:
        trim_segments(self._workspace.own_path(STREAM_FOLDER), first_day)

    def empty_events(self) -> None:
        folder = self._workspace.own_path(STREAM_FOLDER)
        if not folder.exists():
            return
        for segment in segments(folder):
            (folder / segment.name).unlink(missing_ok=True)
        write_atomically(self._own_path(EMPTIED), uuid.uuid4().hex)

    def last_emptying(self) -> str | None:
        mark = self.read(EMPTIED)
        return mark.decode() if mark else None

    def claim_lease(self) -> Lease:
        if self._has_lease:
            return Lease.KEPT
        try:
            self._lock.acquire(blocking=False)
        except Timeout:
            return Lease.REFUSED
        self._has_lease = True
        return Lease.NEW

    def release_lease(self) -> None:
        if self._has_lease:
            self._has_lease = False
            self._lock.release()

    def publish(self, name: str, content: bytes) -> None:
        write_atomically(self._own_path(name), content)

    def withdraw(self, name: str) -> None:
        self._own_path(name).unlink(missing_ok=True)

    def read(self, name: str) -> bytes | None:
        try:
            return self._path(name).read_bytes()
        except FileNotFoundError:
            return None

    def names(self, folder: str) -> set[str]:
        return {f"{folder}/{path.name}" for path in self._path(folder).glob("*.json")}

    def write_parts(self, name: str, parts: Iterable[bytes]) -> None:
        path = self._own_path(name)
        path.parent.mkdir(parents=True, exist_ok=True)
        with draft_for(path) as draft:
            with draft.open("wb") as file:
                for part in parts:
                    file.write(LENGTH.pack(len(part)))
                    file.write(part)
            move_into_place(draft, path)

    def read_parts(self, name: str) -> Iterator[bytes]:
        try:
            file = self._own_path(name).open("rb")
        except FileNotFoundError:
            return
        with file:
            for header in iter(lambda: file.read(LENGTH.size), b""):
                yield file.read(LENGTH.unpack(header)[0])

    def delete_parts(self, name: str) -> None:
        """Also a draft that a killed run has left."""
        path = self._own_path(name)
        path.unlink(missing_ok=True)
        path.with_name(f".{path.name}{DRAFT_ENDING}").unlink(missing_ok=True)

    def last_change(self, name: str) -> str | None:
        try:
            about = self._path(name).stat()
        except FileNotFoundError:
            return None
        return f"{about.st_ino}-{about.st_mtime_ns}"

    def _path(self, name: str) -> Path:
        return self._workspace.root / FOLDER / name

    def _own_path(self, name: str) -> Path:
        return self._workspace.own_path(f"{FOLDER}/{name}")
