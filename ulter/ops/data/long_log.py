"""A log with more than `sample_rows` rows, as seals. Only periods whose files or feedback have changed are read."""

import hashlib
import math
from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulter.arrays import Scratch
from ulter.config import Settings
from ulter.evaluation.holdout import USUAL_DAYS as USUAL_HOLDOUT_DAYS
from ulter.evaluation.outages import USUAL_DAYS as DAYS_BEFORE_AN_OUTAGE
from ulter.logs.pieces import Piece
from ulter.logs.sealed.indexes import days_of
from ulter.logs.sealed.late_outcomes import late_outcomes
from ulter.logs.sealed.periods import Calendar, Period
from ulter.logs.sealed.routing import PeriodsFeedback, Routing
from ulter.logs.sealed.sampling import Chances
from ulter.logs.sealed.unnamed_purchases import UnnamedPurchases
from ulter.ops.data.cache import is_usable
from ulter.ops.data.indexed_files import IndexedFiles, kept_piece, rows_by_day
from ulter.ops.data.jobs import GB_FOR_A_READER, Workers
from ulter.ops.data.seals import OwnFile, PagesFile, Reading, Seal, Sealing
from ulter.ops.data.validation import Suite
from ulter.sources.accounting import Accounting
from ulter.sources.log_format import Tables
from ulter.sources.positions import position_bases, require_files
from ulter.sources.record import filtering_by
from ulter.sources.record_fields import STRAY_SHARE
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


class Plan(NamedTuple):
    """What a night needs of the seals. `is_latest` says for each period whether it is needed in full."""

    chances: Chances
    is_latest: list[bool]


@dataclass
class LongLog:
    """`own_tables` are those of the team's own files."""

    settings: Settings
    suite: Suite
    own_tables: Tables
    files: IndexedFiles
    workers: Workers
    scratch: Scratch

    def sealed(self) -> Sealed:
        """Bring every period's seal and late outcomes up to date."""
        calendar = Calendar(self._indexes, int(PERIOD_ROWS * self.settings.sample_rows))
        periods = calendar.periods
        routing = self._routing(calendar)
        sealings = list(map(self._sealing, periods, routing.by_period))

        # Only a period's seal knows how many of its rows `where` leaves. So the first plan may ask for too little.
        seals = self._cached([sealing.seal.key for sealing in sealings])
        for _ in range(2):
            plan = self._plan(periods, seals)
            seals = self._as_planned(plan, periods, sealings, seals)
        ready = list(filter(None, seals))

        by_period = zip(periods, ready, routing.by_period, plan.is_latest, strict=True)
        with_pieces = [
            SealedPeriod(period.first_time, seal, self._late(seal, feedback), in_full)
            for period, seal, feedback, in_full in by_period
            if seal.pieces
        ]
        accounting = routing.accounting if self.files.recorded else None
        return Sealed(ready, with_pieces, plan.chances, accounting)

    @cached_property
    def _indexes(self) -> list[Piece]:
        return [*self.files.of_own, *self.files.of_pages]

    def _routing(self, calendar: Calendar) -> Routing:
        files = self.files
        pages = _by_content(files.pages, files.of_pages)
        unnamed = UnnamedPurchases(
            pages, _by_content(files.feedback, files.of_feedback), files.work
        )
        return Routing(files.of_feedback, calendar, self.settings.conversion_actions, unnamed)

    def _cached(self, keys: Sequence[str]) -> list[Seal | None]:
        """For each key, the fullest sound seal that the cache has."""
        cache = self.files.work.cache
        found = defaultdict(list)
        for folder in cache.iterdir():
            key, _, halvings = folder.name.partition("-")
            found[key].append(halvings)

        def fullest(key: str) -> Seal | None:
            seals = (Seal(cache, key, own) for own in sorted(map(int, filter(None, found[key]))))
            return next((seal for seal in seals if is_usable(seal.folder)), None)

        return list(map(fullest, keys))

    def _plan(self, periods: Sequence[Period], seals: Sequence[Seal | None]) -> Plan:
        rows = []
        by_day: Counter[int] = Counter()
        for period, seal in zip(periods, seals, strict=True):
            rows.append(seal.summary.size.rows if seal else period.rows)
            own_files = [self._indexes[share.file] for share in period.shares if share.is_own]
            for day, in_files in rows_by_day(own_files).items():
                by_day[day] += math.ceil(in_files * max(rows[-1], 1) / period.rows)
        later_rows = sum(rows) - np.cumsum(rows)
        is_latest = later_rows < LATEST_ROWS * self.settings.sample_rows
        return Plan(self._chances(by_day), is_latest.tolist())

    def _as_planned(
        self,
        plan: Plan,
        periods: Sequence[Period],
        sealings: Sequence[Sealing],
        cached: Sequence[Seal | None],
    ) -> list[Seal | None]:
        """For each period, a seal that has enough for the plan, and not far more."""
        seals: list[Seal | None] = []
        new = []
        for period, sealing, seal, in_full in zip(
            periods, sealings, cached, plan.is_latest, strict=True
        ):
            days = [day for share in period.shares for day in days_of(self._indexes[share.file])]
            chance = 1.0 if in_full else float(plan.chances.on(np.array(days)).max())
            halvings = _halvings(SPARE_CHANCE * chance)
            if seal is None or 0.5**seal.halvings < chance:
                new.append(replace(sealing, seal=replace(sealing.seal, halvings=halvings)))
                seals.append(new[-1].seal)
            elif seal.halvings < halvings - SPARE_HALVINGS:
                seals.append(seal.thinned(halvings))
            else:
                seals.append(seal)
        jobs = {own.job.folder: own.job for sealing in new for own in sealing.own_files}
        self.workers.read(list(jobs.values()))
        self.workers.run(new, "sealed {} of {} periods", GB_FOR_A_SEAL)
        return seals

    def _chances(self, by_day: Counter[int]) -> Chances:
        """No room goes to days that neither training nor a check would look at."""
        train = self.settings.train
        gate = self.settings.gate
        limits = [
            train.window_days,
            train.half_life_days and USEFUL_HALF_LIVES * train.half_life_days,
        ]
        useful_days = min(filter(None, limits), default=None)
        return Chances.planned(
            by_day,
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
        options = self.files.work.options
        pages = self.files.of_pages
        fewest_rows = STRAY_SHARE * rows_by_day(pages).total()
        rows_with_field: Counter[str] = Counter()
        for index in pages:
            rows_with_field.update(index.facts["rows_with_field"])
        usual_fields = [name for name in options.where if rows_with_field[name] >= fewest_rows]
        record_options = filtering_by(usual_fields, options, is_whole_log=not self.files.jobs)
        events = self.own_tables.accounting and Accounting(0, unit=self.own_tables.accounting.unit)
        return Reading(self.own_tables.options, record_options, self.suite, events, self.scratch)

    def _sealing(self, period: Period, feedback: PeriodsFeedback) -> Sealing:
        """The seal's key stands for all that it is made of."""
        own_files = []
        pages = []
        contents: list[object] = [feedback.sealed_content]
        for share in period.shares:
            index = self._indexes[share.file]
            kept = None if share.kept is None else hashlib.sha256(share.kept.tobytes()).hexdigest()
            if share.file < len(self.files.jobs):
                job = self.files.jobs[share.file]
                base = self._bases.get(job.source.name, 1)
                own_files.append(OwnFile(job, index, share, base))
                contents.append([job.folder.name, base, kept, share.is_own])
            else:
                source = self.files.pages[share.file - len(self.files.jobs)]
                pages.append(PagesFile(source, index, share))
                contents.append([source.name, source.digest, kept])
        reading = self._reading
        purpose = [self.suite, asdict(reading.options), reading.record_options.where]
        key = self.files.work.folder_for(Source("seal", digest=repr(contents)), purpose).name
        rows = [
            (self.files.feedback[file], np.concatenate(parts))
            for file, parts in sorted(feedback.sealed_rows.items())
        ]
        return Sealing(
            Seal(self.files.work.cache, key, halvings=0), own_files, pages, rows, reading
        )

    def _late(self, seal: Seal, feedback: PeriodsFeedback) -> Piece | None:
        events = feedback.beside
        if events is None:
            return None
        digest = hashlib.sha256(events[["content", "impression"]].to_numpy().tobytes()).hexdigest()
        folder = self.files.work.folder_for(Source(seal.key, digest=digest), "late outcomes")
        return kept_piece(folder, lambda: late_outcomes(events, seal.outline))


def _by_content(sources: Sequence[Source], indexes: Sequence[Piece]) -> dict[str, Piece]:
    return {str(source.digest): index for source, index in zip(sources, indexes, strict=True)}


def _halvings(chance: float) -> int:
    """The most that leave at least this chance."""
    return max(math.floor(-math.log2(chance)), 0) if chance else MOST_HALVINGS
