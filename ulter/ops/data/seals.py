"""A seal: a period of a long log that has been read, joined and checked once, as a folder in the cache.

It holds the period's counts and faults, its outline, and as many of its impressions as a sample may come to need.
"""

import json
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array, Scratch
from ulter.logs.assemble import Faults, accounted, joined_pieces
from ulter.logs.cutting import counted_from_one, fewest_pieces, taken, with_parts
from ulter.logs.pieces import Piece, click_pieces, load_pieces, save_pieces
from ulter.logs.screening import screened
from ulter.logs.sealed.late_outcomes import without_conversions
from ulter.logs.sealed.outline import outline_of
from ulter.logs.sealed.periods import Share
from ulter.logs.sealed.sampling import enough_for, with_draws
from ulter.logs.unsampled import Size
from ulter.ops.data.cache import fill
from ulter.ops.data.jobs import Job
from ulter.ops.data.validation import StoredCheck, Suite, inspect_rows
from ulter.sources.accounting import Accounting
from ulter.sources.log_format import WorkFolder
from ulter.sources.record import join_record
from ulter.sources.record_feedback import read_feedback
from ulter.sources.record_packs import read_whole, rewritten
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source

SUMMARY = "summary.json"
OUTLINE = "outline"
PIECES = "pieces"


class Summary(NamedTuple):
    """What checking all of a period's rows has found."""

    size: Size
    accounting: Accounting
    faults: Faults
    checks: list[list[StoredCheck]]


@dataclass(frozen=True)
class Seal:
    """It has enough impressions for a sample in which an ordinary one's chance is at most 0.5 ** `halvings`."""

    cache: Path
    key: str
    halvings: int

    @property
    def folder(self) -> Path:
        return self.cache / f"{self.key}-{self.halvings}"

    @cached_property
    def summary(self) -> Summary:
        size, accounting, faults, checks = json.loads((self.folder / SUMMARY).read_text())
        for listed in ("harmless", "remarks"):
            accounting[listed] = tuple(accounting[listed])
        return Summary(Size(*size), Accounting(**accounting), faults, checks)

    @cached_property
    def pieces(self) -> list[Piece]:
        return load_pieces(self.folder / PIECES)

    @cached_property
    def outline(self) -> Piece:
        """Only a seal that has pieces has one."""
        return Piece.load(self.folder / OUTLINE)

    def save_pieces(self, pieces: Iterable[Piece], draft: Path) -> None:
        (draft / PIECES).mkdir()
        save_pieces((enough_for(piece, 0.5**self.halvings) for piece in pieces), draft / PIECES)

    def thinned(self, halvings: int) -> "Seal":
        """A smaller seal in this one's place."""
        thinner = replace(self, halvings=halvings)

        def write(draft: Path) -> None:
            shutil.copytree(self.folder, draft, dirs_exist_ok=True, ignore=lambda *_: [PIECES])
            thinner.save_pieces(self.pieces, draft)

        fill(thinner.folder, write)
        shutil.rmtree(self.folder)
        return thinner


class OwnFile(NamedTuple):
    """A period's share of one of the team's files, whose positions count from `base`."""

    job: Job
    file_index: Piece
    share: Share
    base: int


class PagesFile(NamedTuple):
    """A period's share of a file of the record's pages."""

    source: Source
    file_index: Piece
    share: Share


@dataclass(frozen=True)
class Reading:
    """How every period is read.

    Attributes:
        options: those of the click tables that the log's format makes.
        record_options: with a `where` that has only what the record can be filtered by.
        events: no events, in the unit of the format's own accounting; None if it has none.
    """

    options: ReadOptions
    record_options: ReadOptions
    suite: Suite
    events: Accounting | None
    scratch: Scratch


@dataclass(frozen=True)
class Sealing:
    """The work of making one seal. The jobs of `own_files` must be done. `feedback` pairs files with their rows."""

    seal: Seal
    own_files: Sequence[OwnFile]
    pages: Sequence[PagesFile]
    feedback: Sequence[tuple[Source, Array]]
    reading: Reading

    def run(self) -> None:
        fill(self.seal.folder, self._write)

    def _write(self, draft: Path) -> None:
        recorded, record = self._recorded_pieces()
        pieces = [*self._own_pieces(), *recorded]
        accounting = accounted(pieces, self.reading.events, record)
        checks = {json.dumps(own.facts["inspection"]): own.facts["inspection"] for own in pieces}
        pieces = [piece for piece in pieces if piece.size_of("key")]

        drawn: Iterable[Piece] = []
        size = Size()
        faults: Faults = {}
        if pieces:
            options = replace(self.reading.options, position_base=1)
            name = pieces[0].facts["source"]
            bare = list(map(_without_features, pieces))
            assembly = joined_pieces(bare, [], options, name, self.reading.scratch, accounting)
            log = assembly.log
            size = Size(len(log), log.impressions, log.clicks)
            accounting = log.accounting
            faults = assembly.faults
            # Screening tells which ids are shared and which are robots'. A seal still keeps every page.
            log = screened(log).same_impressions_as(log)
            outline_of(log, self._recorded_impressions()).save(draft / OUTLINE)
            drawn = with_draws(fewest_pieces(list(map(without_conversions, pieces))), log)
        self.seal.save_pieces(drawn, draft)
        summary = [size, asdict(accounting), faults, list(checks.values())]
        (draft / SUMMARY).write_text(json.dumps(summary))

    def _own_pieces(self) -> Iterator[Piece]:
        for job, index, share, base in self.own_files:
            for piece in job.pieces():
                if share.kept is not None:
                    is_kept = np.isin(piece["key"], index["impression"][share.kept])
                    piece = taken(piece, np.flatnonzero(is_kept))
                if not share.is_own:  # its own period counts these
                    piece = replace(piece, facts=piece.facts | {"set_aside": {}})
                yield counted_from_one(piece, base)

    def _recorded_pieces(self) -> tuple[list[Piece], Accounting | None]:
        reading = self.reading
        if not self.pages and not self.feedback:
            return [], None
        events = read_feedback([own for own, _ in self.feedback], [own for _, own in self.feedback])
        with tempfile.TemporaryDirectory(dir=reading.scratch.folder) as folder:
            work = WorkFolder(Path(folder))
            sources = list(self._pages_sources(work))
            tables, accounting = join_record(sources, events, reading.record_options, work)
            inspect = partial(inspect_rows, reading.suite)
            pieces = [
                piece for table in tables for piece in click_pieces(table, reading.options, inspect)
            ]
        pa.default_memory_pool().release_unused()
        return pieces, accounting

    def _pages_sources(self, work: WorkFolder) -> Iterator[Source]:
        for source, index, share in self.pages:
            if share.kept is None:
                yield source
            elif share.kept.any():
                table = read_whole(source).filter(np.repeat(share.kept, index["length"]))
                yield rewritten([source], table, work.scratch() / "pages")

    def _recorded_impressions(self) -> pd.Series:
        """The impression of each recorded page, by the page's key."""
        none = [np.zeros(0, np.uint64)]
        keys = np.concatenate([own.file_index["key"] for own in self.pages] or none)
        impressions = np.concatenate([own.file_index["impression"] for own in self.pages] or none)
        by_key = pd.Series(impressions, keys)
        return by_key[~by_key.index.duplicated()]


def _without_features(piece: Piece) -> Piece:
    """Checking pages needs only the hash of a result's features, which is in its key."""
    facts = piece.facts | {"features": [], "levels": {}}
    return with_parts(replace(piece, facts=facts), {"features": piece["features"][:, :0]})
