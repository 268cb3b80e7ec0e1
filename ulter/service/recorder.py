"""Write what was served, and the feedback on it, into data/ or into the stream. `sources.record` reads it back.

A request only adds to a queue. Twice a second a thread writes the queue as a whole Parquet file, under a name of its
own, so a kill loses little, no reader sees a part, and workers need not agree on anything. Small files are merged.
With ULTER_STREAM the same tables go there, and `ulter pull` makes the files.
"""

import logging
import threading
from abc import ABC, abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet
from filelock import FileLock, Timeout

from ulter.budget import CELL_BUDGET
from ulter.ops.shared.valkey_streams import RECORD, Outbox
from ulter.service.page import Served
from ulter.service.tables import shown_tables, unshown_tables
from ulter.sources.record_files import bytes_of_table, new_name, stacked, write_record_file
from ulter.sources.record_format import FEEDBACK, OF_FEEDBACK, PAGES, UNSHOWN, Feedback

OnChange = Callable[[str, int, int], None]

FLUSH_SECONDS = 0.5
# 400 MB of features; beyond that the disk is not keeping up.
MOST_WAITING_CELLS = CELL_BUDGET * 5 // 4
MOST_WAITING_EVENTS = 1_000_000
TEXT_COST = 8  # a cell of text takes about as much memory as this many numbers
MERGED_AT_ONCE = 60  # so files come to span 30 seconds, then 30 minutes, and then a day
LARGEST_MERGE = 32 * 2**20  # bytes, which take well under a second to merge
PARTIAL = ".partial"
LOGGER = logging.getLogger("ulter.service")


class RecordQueue(ABC):
    """Queues pages and feedback, and writes them from a thread of its own. A subclass says where they go.

    Args:
        on_change: called with "page" or "feedback", how many were written, and how many were lost.

    Attributes:
        failure: why recording has stopped, if it has.
    """

    def __init__(self, on_change: OnChange) -> None:
        self.on_change = on_change
        self.failure: str | None = None
        self._pages: deque[Served] = deque()
        self._events: deque[Feedback] = deque()
        # Only one thread changes each of these two counts, so they need no lock.
        self._cells_in = 0
        self._cells_out = 0
        self._stopping = threading.Event()
        self._threads: list[threading.Thread] = []
        self._repeat(self.flush)

    @abstractmethod
    def _write_new(self, kind: str, tables: Sequence[pa.Table]) -> None: ...

    def _repeat(self, step: Callable[[], None]) -> None:
        """In a thread, until `close`."""

        def repeat() -> None:
            while not self._stopping.wait(FLUSH_SECONDS):
                step()

        thread = threading.Thread(target=repeat, daemon=True)
        self._threads.append(thread)
        thread.start()

    def add_page(self, page: Served) -> None:
        """Record a page. Its slots are the part that was shown, and its other results are kept as unshown."""
        if self._cells_in - self._cells_out > MOST_WAITING_CELLS:
            self._lose("page", 1, "the disk is not keeping up")
        elif len(page.shown):
            self._cells_in += _cells(page)
            self._pages.append(page)

    def add_event(self, event: Feedback) -> None:
        """Record a click, a step, a conversion, a refund, or what a page really showed."""
        if len(self._events) > MOST_WAITING_EVENTS:
            self._lose("feedback", 1, "too much feedback is waiting to be written")
        else:
            self._events.append(event)

    def close(self) -> None:
        """Stop the threads, and write what is still waiting."""
        self._stopping.set()
        for thread in self._threads:
            thread.join()
        self.flush()

    def flush(self) -> None:
        """Write all that is waiting. If that fails, the pages are lost, and the feedback waits for the next time."""
        pages = [self._pages.popleft() for _ in range(len(self._pages))]
        events = [self._events.popleft() for _ in range(len(self._events))]
        self._cells_out += sum(map(_cells, pages))
        try:
            # Feedback goes first, because a page without its clicks would mislead training.
            if events:
                self._write_new(FEEDBACK, [_events_table(events)])
                self.on_change("feedback", len(events), 0)
                events = []
            if pages:
                self._write_new(UNSHOWN, unshown_tables(pages))
                self._write_new(PAGES, shown_tables(pages))
                self.on_change("page", len(pages), 0)
        except Exception as error:  # whatever it is, this thread must live, and say so
            self._events.extendleft(reversed(events))
            self._lose("page", len(pages), str(error))
        else:
            if self.failure and pages:
                self.failure = None
                LOGGER.warning("Recording has started again.")

    def _lose(self, kind: str, count: int, cause: str) -> None:
        if self.failure is None:
            LOGGER.error("RECORDING HAS STOPPED, though serving goes on: %s.", cause)
        self.failure = cause
        self.on_change(kind, 0, count)


class StreamRecorder(RecordQueue):
    """For a replica. A table counts as written once it is in the outbox."""

    def __init__(self, outbox: Outbox, on_change: OnChange) -> None:
        self._outbox = outbox
        super().__init__(on_change)

    def _write_new(self, kind: str, tables: Sequence[pa.Table]) -> None:
        for table in tables:
            self._outbox.add(RECORD, kind, bytes_of_table(table))


class Recorder(RecordQueue):
    """Writes files into `folder`. `data_lock` is held while they are merged, so that no run reads them meanwhile."""

    def __init__(self, folder: Path, data_lock: FileLock, on_change: OnChange) -> None:
        self.folder = folder
        self.data_lock = data_lock
        self._real_folder = folder.resolve()
        # The files written, by their kind and by how often they have been merged.
        self._tiers: dict[tuple[str, int], list[Path]] = defaultdict(list)
        super().__init__(on_change)
        self._repeat(self._try_to_merge)

    def _write_new(self, kind: str, tables: Sequence[pa.Table]) -> None:
        for table in tables:
            self._tiers[kind, 0].append(self._write(kind, table))

    def _write(self, kind: str, table: pa.Table, compression: str = "none") -> Path:
        """Compressing costs more than writing, so it waits for the merge, which a busy service skips."""
        path = self.folder / new_name(kind)
        partial = path.with_name(f".{path.name}{PARTIAL}")
        if self.folder.resolve() != self._real_folder:
            raise OSError(f"{self.folder} has become a link to another folder")
        self.folder.mkdir(parents=True, exist_ok=True)
        try:
            write_record_file(table, partial, compression)
            return partial.replace(path)
        finally:
            partial.unlink(missing_ok=True)

    def _try_to_merge(self) -> None:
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
    """About how much memory the page needs until it is written, counted in numbers."""
    results = page.results
    width = len(results.numeric) + TEXT_COST * (len(results.others) + len(page.view.context))
    return len(results.doc_ids) * width


def _events_table(events: Sequence[Feedback]) -> pa.Table:
    columns = dict(zip(Feedback._fields, zip(*events, strict=True), strict=True))
    return pa.table(columns, schema=pa.schema(OF_FEEDBACK))


def _small_groups(files: Sequence[Path]) -> list[list[Path]]:
    """Runs of files that are worth merging. A large file costs more to rewrite than to keep."""
    groups: list[list[Path]] = [[]]
    size = 0
    for file in files:
        own = file.stat().st_size
        if own > LARGEST_MERGE / 8:
            continue
        if size + own > LARGEST_MERGE:
            groups.append([])
            size = 0
        groups[-1].append(file)
        size += own
    return [group for group in groups if len(group) > 1]
