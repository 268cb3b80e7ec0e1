"""A log with more than `sample_rows` rows, as seals. Only periods whose files or feedback have changed are read."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ulter.arrays import Scratch
from ulter.config import Settings
from ulter.evaluation.holdout import USUAL_DAYS as USUAL_HOLDOUT_DAYS
from ulter.evaluation.outages import USUAL_DAYS as DAYS_BEFORE_AN_OUTAGE
from ulter.logs.pieces import Piece
from ulter.logs.sealed.indexes import days_of, index_of_feedback, index_of_pages, index_of_pieces
from ulter.logs.sealed.late_outcomes import late_outcomes
from ulter.logs.sealed.periods import Calendar, Period
from ulter.logs.sealed.routing import PeriodsFeedback, Routing
from ulter.logs.sealed.sampling import Chances
from ulter.logs.sealed.unnamed_purchases import UnnamedPurchases
from ulter.ops.data.cache import CachedWorkFolder, ensure, is_usable
from ulter.ops.data.jobs import GB_FOR_A_READER, Job, Workers
from ulter.ops.data.seals import OwnFile, PagesFile, Reading, Seal, Sealing
from ulter.ops.data.validation import Suite
from ulter.sources.accounting import Accounting
from ulter.sources.log_format import Tables
from ulter.sources.positions import position_bases, require_files
from ulter.sources.record import filtering_by
from ulter.sources.record_fields import STRAY_SHARE
from ulter.sources.record_format import FEEDBACK, PAGES, is_recorded, row_count
from ulter.sources.source import Source

# These two are in units of `sample_rows`.
PERIOD_ROWS = 1 / 8
LATEST_ROWS = 10  # that memory, and the service's knowledge of its visitors, have in full
SPARE_CHANCE = 1.5  # that a new seal allows for, since a quiet week raises every chance
SPARE_HALVINGS = 2  # that a seal may have before it is thinned
MOST_HALVINGS = 30
USEFUL_HALF_LIVES = 7  # after which a page counts less than a hundredth
# The holdout's days get somewhat more than its share of the sample, as one of them is only partly in it.
SPARE_HOLDOUT = 1.25
GB_FOR_A_SEAL = 2 * GB_FOR_A_READER


class SealedPeriod(NamedTuple):
    """A seal that has pieces, and its late outcomes. `first_time` is the period's."""

    first_time: int
    seal: Seal
    late: Piece | None
    is_latest: bool


class Sealed(NamedTuple):
    """A long log. `accounting` counts the feedback that is in no seal."""

    seals: list[Seal]
    periods: list[SealedPeriod]
    chances: Chances
    accounting: Accounting | None


@dataclass
class LongLog:
    """`own_tables` are those of the team's own files, and `jobs` read their clicks."""

    settings: Settings
    suite: Suite
    own_tables: Tables
    jobs: Sequence[Job]
    recorded: Sequence[Source]
    work: CachedWorkFolder
    workers: Workers
    scratch: Scratch

    def needs_a_sample(self) -> bool:
        """Whether it is dated and has too many rows. A file that has an index is not read to find out."""
        if not self.settings.sample_rows:
            return False
        unknown = [job for job in self.jobs if not is_usable(self._own_index_folder(job))]
        self.workers.read(unknown)
        if not all("time" in piece for job in unknown for piece in job.pieces()):
            return False
        unknown_folders = {job.folder for job in unknown}
        rows = sum(piece.size_of("outcomes") for job in unknown for piece in job.pieces())
        known = [self._own_index(job) for job in self.jobs if job.folder not in unknown_folders]
        rows += _rows_by_day(known).total()
        for source in self._pages:
            if rows > self.settings.sample_rows:
                break
            rows += self._rows_of_pages(source)
        return rows > self.settings.sample_rows

    def sealed(self) -> Sealed:
        """Bring every period's seal and late outcomes up to date."""
        most_rows = self.settings.sample_rows
        calendar = Calendar(self._indexes, int(PERIOD_ROWS * most_rows))
        routing = self._routing(calendar)
        periods = calendar.periods
        chances = self._chances()
        later_rows = np.cumsum([0, *(period.rows for period in periods[:0:-1])])[::-1]
        is_latest = (later_rows < LATEST_ROWS * most_rows).tolist()

        seals = []
        new = []
        for period, feedback, in_full in zip(periods, routing.by_period, is_latest, strict=True):
            days = [day for share in period.shares for day in days_of(self._indexes[share.file])]
            chance = 1.0 if in_full else float(chances.on(np.array(days)).max())
            sealing = self._sealing(period, feedback, _halvings(SPARE_CHANCE * chance))
            seal = self._cached(sealing.seal, chance)
            seals.append(seal or sealing.seal)
            if seal is None:
                new.append(sealing)
        jobs = {own.job.folder: own.job for sealing in new for own in sealing.own_files}
        self.workers.read(list(jobs.values()))
        self.workers.run(new, "sealed {} of {} periods", GB_FOR_A_SEAL)

        by_period = zip(periods, seals, routing.by_period, is_latest, strict=True)
        with_pieces = [
            SealedPeriod(period.first_time, seal, self._late(seal, feedback), in_full)
            for period, seal, feedback, in_full in by_period
            if seal.pieces
        ]
        accounting = routing.accounting if self.recorded else None
        return Sealed(seals, with_pieces, chances, accounting)

    @cached_property
    def _pages(self) -> list[Source]:
        return [source for source in self.recorded if is_recorded(source.name, PAGES)]

    @cached_property
    def _feedback(self) -> list[Source]:
        return [source for source in self.recorded if is_recorded(source.name, FEEDBACK)]

    def _kept(self, folder: Path, make: Callable[[], Piece]) -> Piece:
        ensure(folder, lambda draft: make().save(draft / "piece"))
        return Piece.load(folder / "piece")

    def _rows_of_pages(self, source: Source) -> int:
        if self.work.folder_for(source, "index").exists():
            return _rows_by_day([self._pages_index(source)]).total()
        return row_count(source)

    def _own_index_folder(self, job: Job) -> Path:
        return self.work.folder_for(Source(job.source.name, digest=job.folder.name), "index")

    def _own_index(self, job: Job) -> Piece:
        return self._kept(
            self._own_index_folder(job), lambda: index_of_pieces(job.source.name, job.pieces())
        )

    def _record_index(self, source: Source, make: Callable[[Source], Piece]) -> Piece:
        return self._kept(self.work.folder_for(source, "index"), partial(make, source))

    def _pages_index(self, source: Source) -> Piece:
        return self._record_index(source, partial(index_of_pages, options=self.work.options))

    @cached_property
    def _indexes(self) -> list[Piece]:
        """Of the team's files, and then of the record's pages."""
        return [*map(self._own_index, self.jobs), *map(self._pages_index, self._pages)]

    def _routing(self, calendar: Calendar) -> Routing:
        feedback = [self._record_index(source, index_of_feedback) for source in self._feedback]
        pages = self._indexes[len(self.jobs) :]
        unnamed = UnnamedPurchases(
            _by_content(self._pages, pages), _by_content(self._feedback, feedback), self.work
        )
        return Routing(feedback, calendar, self.settings.conversion_actions, unnamed)

    def _chances(self) -> Chances:
        """No room goes to days that neither training nor a check would look at."""
        train = self.settings.train
        gate = self.settings.gate
        limits = [
            train.window_days,
            train.half_life_days and USEFUL_HALF_LIVES * train.half_life_days,
        ]
        useful_days = min(filter(None, limits), default=None)
        return Chances.planned(
            _rows_by_day(self._indexes),
            self.settings.sample_rows,
            recent_days=gate.holdout_days or USUAL_HOLDOUT_DAYS,
            recent_share=min(SPARE_HOLDOUT * gate.holdout, (1 + gate.holdout) / 2),
            useful_days=useful_days and max(useful_days, DAYS_BEFORE_AN_OUTAGE),
        )

    @cached_property
    def _bases(self) -> dict[str, int]:
        """What each of the team's files counts its positions from."""
        setting = self.own_tables.options.position_base
        all_facts = [index.facts for index in self._indexes]
        require_files([facts["source"] for facts in all_facts], setting)
        teams_own = [facts for facts in all_facts if "lowest_position" in facts]
        return position_bases(
            [(own["source"], own["lowest_position"]) for own in teams_own], setting
        )

    @cached_property
    def _reading(self) -> Reading:
        """Whether the record can be filtered by a field is settled once, by all of its pages."""
        options = self.work.options
        pages = self._indexes[len(self.jobs) :]
        fewest_rows = STRAY_SHARE * _rows_by_day(pages).total()
        usual_fields = [
            name
            for name in options.where
            if sum(index.facts["rows_with_field"][name] for index in pages) >= fewest_rows
        ]
        record_options = filtering_by(usual_fields, options, is_whole_log=not self.jobs)
        events = self.own_tables.accounting and Accounting(0, unit=self.own_tables.accounting.unit)
        return Reading(self.own_tables.options, record_options, self.suite, events, self.scratch)

    def _sealing(self, period: Period, feedback: PeriodsFeedback, halvings: int) -> Sealing:
        """The seal's key stands for all that it is made of."""
        own_files = []
        pages = []
        contents: list[object] = [feedback.sealed_content]
        for share in period.shares:
            index = self._indexes[share.file]
            kept = None if share.kept is None else hashlib.sha256(share.kept.tobytes()).hexdigest()
            if share.file < len(self.jobs):
                job = self.jobs[share.file]
                base = self._bases.get(job.source.name, 1)
                own_files.append(OwnFile(job, index, share, base))
                contents.append([job.folder.name, base, kept, share.is_own])
            else:
                source = self._pages[share.file - len(self.jobs)]
                pages.append(PagesFile(source, index, share))
                contents.append([source.name, source.digest, kept])
        reading = self._reading
        purpose = [self.suite, asdict(reading.options), reading.record_options.where]
        key = self.work.folder_for(Source("seal", digest=repr(contents)), purpose).name
        rows = [
            (self._feedback[file], np.concatenate(parts))
            for file, parts in sorted(feedback.sealed_rows.items())
        ]
        return Sealing(Seal(self.work.cache, key, halvings), own_files, pages, rows, reading)

    @cached_property
    def _cached_halvings(self) -> dict[str, list[int]]:
        """By key, those of the seals that the cache has."""
        found = defaultdict(list)
        for folder in self.work.cache.iterdir():
            key, _, halvings = folder.name.partition("-")
            if halvings.isdigit() and key != "draft":
                found[key].append(int(halvings))
        return found

    def _cached(self, wanted: Seal, chance: float) -> Seal | None:
        """A sound seal with the same key that has enough for this chance, and not far more."""
        for halvings in sorted(self._cached_halvings[wanted.key], reverse=True):
            seal = replace(wanted, halvings=halvings)
            if 0.5**halvings >= chance and is_usable(seal.folder):
                has_far_more = halvings < wanted.halvings - SPARE_HALVINGS
                return seal.thinned(wanted.halvings) if has_far_more else seal
        return None

    def _late(self, seal: Seal, feedback: PeriodsFeedback) -> Piece | None:
        events = feedback.beside
        if events is None:
            return None
        digest = hashlib.sha256(events[["content", "impression"]].to_numpy().tobytes()).hexdigest()
        folder = self.work.folder_for(Source(seal.key, digest=digest), "late outcomes")
        return self._kept(folder, lambda: late_outcomes(events, seal.outline))


def _rows_by_day(indexes: Sequence[Piece]) -> Counter[int]:
    total: Counter[int] = Counter()
    for index in indexes:
        for day, rows in index.facts["rows_by_day"]:
            total[day] += rows
    return total


def _by_content(sources: Sequence[Source], indexes: Sequence[Piece]) -> dict[str, Piece]:
    return {str(source.digest): index for source, index in zip(sources, indexes, strict=True)}


def _halvings(chance: float) -> int:
    """The most that leave at least this chance."""
    return max(math.floor(-math.log2(chance)), 0) if chance else MOST_HALVINGS
