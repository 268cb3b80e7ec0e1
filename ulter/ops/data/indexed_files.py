"""The click files of a log, and the index of each, which is made once and then kept in the cache."""

from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from ulter.logs.pieces import Piece
from ulter.logs.sealed.indexes import index_of_feedback, index_of_pages, index_of_pieces
from ulter.ops.data.cache import CachedWorkFolder, ensure, is_usable
from ulter.ops.data.jobs import Job, Workers
from ulter.sources.record_format import FEEDBACK, PAGES, is_recorded, row_count
from ulter.sources.source import Source


@dataclass
class IndexedFiles:
    """`jobs` read the team's own click files, and `recorded` are the service's."""

    jobs: Sequence[Job]
    recorded: Sequence[Source]
    work: CachedWorkFolder

    @cached_property
    def pages(self) -> list[Source]:
        return [source for source in self.recorded if is_recorded(source.name, PAGES)]

    @cached_property
    def feedback(self) -> list[Source]:
        return [source for source in self.recorded if is_recorded(source.name, FEEDBACK)]

    def are_dated_and_over(self, most_rows: int, workers: Workers) -> bool:
        """Ask this before any index is used. It reads those of the team's files that have none."""
        is_indexed = {job.folder: is_usable(self._own_folder(job)) for job in self.jobs}
        unknown = [job for job in self.jobs if not is_indexed[job.folder]]
        workers.read(unknown)
        pieces = [piece for job in unknown for piece in job.pieces()]
        if not all("time" in piece for piece in pieces):
            return False
        known = [self._own_index(job) for job in self.jobs if is_indexed[job.folder]]
        rows = rows_by_day(known).total() + sum(piece.size_of("outcomes") for piece in pieces)
        for source in self.pages:
            if rows > most_rows:
                break
            has_index = self.work.folder_for(source, "index").exists()
            rows += (
                rows_by_day([self._pages_index(source)]).total() if has_index else row_count(source)
            )
        return rows > most_rows

    @cached_property
    def of_own(self) -> list[Piece]:
        return list(map(self._own_index, self.jobs))

    @cached_property
    def of_pages(self) -> list[Piece]:
        return list(map(self._pages_index, self.pages))

    @cached_property
    def of_feedback(self) -> list[Piece]:
        return list(map(self._feedback_index, self.feedback))

    def _own_folder(self, job: Job) -> Path:
        return self.work.folder_for(Source(job.source.name, digest=job.folder.name), "index")

    def _own_index(self, job: Job) -> Piece:
        folder = self._own_folder(job)
        return kept_piece(folder, lambda: index_of_pieces(job.source.name, job.pieces()))

    def _pages_index(self, source: Source) -> Piece:
        folder = self.work.folder_for(source, "index")
        return kept_piece(folder, lambda: index_of_pages(source, self.work.options))

    def _feedback_index(self, source: Source) -> Piece:
        return kept_piece(self.work.folder_for(source, "index"), lambda: index_of_feedback(source))


def kept_piece(folder: Path, make: Callable[[], Piece]) -> Piece:
    """From this folder of the cache, where it is put first if need be."""
    ensure(folder, lambda draft: make().save(draft / "piece"))
    return Piece.load(folder / "piece")


def rows_by_day(indexes: Iterable[Piece]) -> Counter[int]:
    total: Counter[int] = Counter()
    for index in indexes:
        for day, rows in index.facts["rows_by_day"]:
            total[day] += rows
    return total
