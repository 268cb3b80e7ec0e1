"""Write what was served, and the feedback on it, into data/. `sources.record` reads it back.

A request only adds to a queue. Twice a second a thread writes the queue as a whole Parquet file, under a name of its
own, so a kill loses little, no reader sees a part, and workers need not agree on anything. Small files are merged.
"""

import logging
import os
import threading
import time
import uuid
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet
from filelock import FileLock, Timeout

from ulter.service.reranker import Served
from ulter.service.tables import pages_tables, stacked
from ulter.sources.record import FEEDBACK, OF_FEEDBACK, PAGES

FLUSH_SECONDS = 0.5
MOST_WAITING_CELLS = 50_000_000  # 400 MB of features; beyond that the disk is not keeping up
MOST_WAITING_EVENTS = 1_000_000
MERGED_AT_ONCE = 60  # so files come to span 30 seconds, then 30 minutes, and then a day
LARGEST_MERGE = 32 * 2**20  # bytes, which take well under a second to merge
PARTIAL = ".partial"
LOGGER = logging.getLogger("ulter.service")


class Event(NamedTuple):
    """In the order of OF_FEEDBACK."""

    impression_id: str
    timestamp: int
    doc_id: str
    type: str
    value: float | None


class Recorder:
    """`on_change(kind, written, lost)` counts pages and events. `failure` says why recording has stopped, if it has."""

    def __init__(
        self, folder: Path, data_lock: FileLock, on_change: Callable[[str, int, int], None]
    ) -> None:
        self.folder, self.data_lock, self.on_change = folder, data_lock, on_change
        self.failure: str | None = None
        self._pages: deque[Served] = deque()
        self._events: deque[Event] = deque()
        self._cells_in = self._cells_out = 0  # each has one thread that changes it
        self._real_folder = folder.resolve()
        self._stopping = threading.Event()
        self._tiers: dict[tuple[str, int], list[Path]] = defaultdict(
            list
        )  # by kind, and how often merged
        self._threads = [
            threading.Thread(target=work, daemon=True)
            for work in (self._keep_writing, self._keep_merging)
        ]
        for thread in self._threads:
            thread.start()

    def add_page(self, page: Served) -> None:
        if self._cells_in - self._cells_out > MOST_WAITING_CELLS:
            self._lose("page", 1, "the disk is not keeping up")
        elif len(page.shown):
            self._cells_in += _cells(page)
            self._pages.append(page)

    def add_event(self, event: Event) -> None:
        if len(self._events) > MOST_WAITING_EVENTS:
            self._lose("feedback", 1, "too much feedback is waiting to be written")
        else:
            self._events.append(event)

    def close(self) -> None:
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self.flush()

    def flush(self) -> None:
        pages = [self._pages.popleft() for _ in range(len(self._pages))]
        events = [self._events.popleft() for _ in range(len(self._events))]
        self._cells_out += sum(map(_cells, pages))
        try:
            # Feedback goes first, and is kept until it can be written: a page without its clicks would be a lie.
            if events:
                self._tiers[FEEDBACK, 0].append(self._write(FEEDBACK, _events_table(events)))
                self.on_change("feedback", len(events), 0)
            written, events = bool(events or pages), []
            if pages:
                for table in pages_tables(pages):
                    self._tiers[PAGES, 0].append(self._write(PAGES, table))
                self.on_change("page", len(pages), 0)
        except Exception as error:  # whatever it is, this thread must live, and say so
            self._events.extendleft(reversed(events))
            self._lose("page", len(pages), str(error))
        else:
            if self.failure and written and pages:
                self.failure = None
                LOGGER.warning("Recording has started again.")

    def _lose(self, kind: str, count: int, cause: str) -> None:
        if self.failure is None:
            LOGGER.error("RECORDING HAS STOPPED, though serving goes on: %s.", cause)
        self.failure = cause
        self.on_change(kind, 0, count)

    def _write(self, kind: str, table: pa.Table, compression: str = "none") -> Path:
        """Compressing costs more than writing, so it waits for the merge, which a busy service skips."""
        path = (
            self.folder
            / f"{kind}-{time.strftime('%Y%m%dT%H%M%S', time.gmtime())}-{uuid.uuid4().hex[:12]}.parquet"
        )
        partial = path.with_name(f".{path.name}{PARTIAL}")
        repetitive = [
            column.name for column in table.schema if not pa.types.is_floating(column.type)
        ]
        if self.folder.resolve() != self._real_folder:
            raise OSError(f"{self.folder} has become a link to another folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            pyarrow.parquet.write_table(
                table,
                partial,
                use_dictionary=repetitive,
                compression=compression,
                write_statistics=["timestamp"],
            )
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            return partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _keep_writing(self) -> None:
        while not self._stopping.wait(FLUSH_SECONDS):
            self.flush()

    def _keep_merging(self) -> None:
        while not self._stopping.wait(FLUSH_SECONDS):
            # With a run reading data/, or no room, the files are as good unmerged.
            with suppress(Timeout, OSError):
                self.merge()

    def merge(self) -> None:
        """Only files that this recorder wrote. If it is killed before it deletes them, their pages count once."""
        for (kind, tier), files in list(self._tiers.items()):
            if len(files) < MERGED_AT_ONCE:
                continue
            with self.data_lock.acquire(blocking=False):
                parts = [
                    file
                    for file in files[:MERGED_AT_ONCE]
                    if file.exists() and not file.is_symlink()
                ]
                del files[:MERGED_AT_ONCE]
                for group in _small_groups(parts):
                    tables = [
                        pyarrow.parquet.ParquetFile(file).read(use_threads=False) for file in group
                    ]
                    for table in stacked(tables):
                        self._tiers[kind, tier + 1].append(self._write(kind, table, "zstd"))
                    for file in group:
                        file.unlink()


def _cells(page: Served) -> int:
    return len(page.results.doc_ids) * (len(page.results.numeric) + 8 * len(page.results.others))


def _events_table(events: Sequence[Event]) -> pa.Table:
    columns: list[Any] = list(zip(*events, strict=True))
    return pa.table(columns, schema=pa.schema(OF_FEEDBACK))


def _small_groups(files: Sequence[Path]) -> list[list[Path]]:
    """Runs of files that are worth merging. A large file costs more to rewrite than to keep."""
    groups: list[list[Path]] = [[]]
    size = 0
    for file in files:
        if (own := file.stat().st_size) > LARGEST_MERGE / 8:
            continue
        if size + own > LARGEST_MERGE:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += own
    return [group for group in groups if len(group) > 1]
