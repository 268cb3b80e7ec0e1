"""Reading one file into the cache, and running such jobs on threads or on a cluster."""

import os
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Protocol

import pyarrow as pa

from ulter import progress
from ulter.logs.feature_tables import feature_pieces
from ulter.logs.pieces import Piece, click_pieces, load_pieces, save_pieces
from ulter.ops.data.cache import fill, is_usable
from ulter.ops.data.validation import Suite, inspect_rows
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source

GB_FOR_A_READER = 2  # one batch of a file, in its several forms


class Work(Protocol):
    """Something that a worker can do."""

    def run(self) -> None: ...


# Runs the work, and yields once as each part ends.
Runner = Callable[[Sequence[Work]], Iterable[object]]


@dataclass(frozen=True)
class Job:
    """One file to read, validate and encode into `folder`. A feature table has no suite."""

    source: Source
    options: ReadOptions
    suite: Suite | None
    folder: Path

    def _write(self, folder: Path) -> None:
        if self.suite is None:
            pieces = feature_pieces(self.source, self.options)
        else:
            pieces = click_pieces(self.source, self.options, partial(inspect_rows, self.suite))
        save_pieces(pieces, folder)

    def run(self) -> None:
        fill(self.folder, self._write)

    def pieces(self) -> list[Piece]:
        return load_pieces(self.folder)


@dataclass(frozen=True)
class Workers:
    """The cluster's `runner`, or else as many threads as memory allows."""

    memory_gb: float
    runner: Runner | None = None

    def read(self, jobs: Sequence[Job]) -> None:
        """Do those jobs whose pieces are not in the cache, or are damaged."""
        new = [job for job in jobs if not is_usable(job.folder)]
        self.run(new, "read {} of {} new files", GB_FOR_A_READER)

    def run(self, work: Sequence[Work], message: str, gb_for_each: float) -> None:
        """`message` is given how many are done, and how many there are."""
        threads = min(os.cpu_count() or 1, int(self.memory_gb / gb_for_each))
        with ThreadPoolExecutor(max(threads, 1)) as pool:
            endings = self.runner(work) if self.runner else pool.map(lambda own: own.run(), work)
            for count, _ in enumerate(endings, 1):
                progress.say(message.format(count, len(work)))
        pa.default_memory_pool().release_unused()
