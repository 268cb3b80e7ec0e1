"""`[retention] days`: drop old days from the click log, and the data versions that hold them. Models stay.

Deleting cannot be undone, and a wrong date or a test page can make a whole log look old. So nothing is deleted from a
log that fails validation, and a run deletes by itself only about as much as usually expires.
"""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import asdict, dataclass, replace
from functools import partial

import numpy as np

from ulter.arrays import Array
from ulter.errors import DataError, count_of
from ulter.ops.data import versioning
from ulter.ops.data.archive import Archive, archive_of
from ulter.ops.data.erasure import hide_drafts, is_linked, rewrite, scan
from ulter.ops.data.ingest import ingest
from ulter.ops.data.validation import Suites
from ulter.ops.data.versioning import Listing, Snapshot
from ulter.ops.files import write_atomically
from ulter.ops.registry.registry import EXPIRED, Registry
from ulter.ops.shared.opening import every_store
from ulter.ops.visitor_file import trim_visitors
from ulter.ops.workspace import Workspace, role_of
from ulter.sources.owners import Keys, among
from ulter.sources.schema import DAY, NO_TIME
from ulter.sources.source import Source

RECORDS_OF_A_REAL_DAY = 100  # fewer may be a wrong clock's, which must not decide what is old
UNDATED = NO_TIME // DAY  # stands for the day of an outcome that has no time

# A run may delete this many times what has arrived since the run before it,
TIMES_WHAT_ARRIVED = 2
# or this many usual days, as long as those are at most this share of the log.
USUAL_DAYS = 3
LARGEST_SHARE = 0.25

ByDay = Counter[int]  # records, by days since 1970


@dataclass(frozen=True)
class Expiry:
    """What is past the limit, and what became of it."""

    before: str  # the first day that is kept
    records: int = 0
    usual_day: int = 0  # its records
    is_unusual: bool = False
    files: int = 0
    data_versions: int = 0
    linked: tuple[str, ...] = ()  # files with expired records that lie behind a link
    deleted: bool = False
    freed_bytes: int = 0

    @property
    def is_due(self) -> bool:
        return bool(self.files or self.data_versions)

    @property
    def size(self) -> str:
        """How much is past the limit, in words."""
        return (
            f"{count_of(self.records, 'record')} from before {self.before}, in {count_of(self.files, 'file')} "
            f"of data/ and {count_of(self.data_versions, 'data version')}"
        )

    def sentences(self) -> list[str]:
        """What to tell the user."""
        lines = []
        if self.deleted:
            lines.append(
                f"Retention deleted {self.size} ({self.freed_bytes / 1e6:,.1f} MB of DVC's cache)."
            )
        elif self.is_due:
            lines.append(
                f"Retention waits for a person. It would delete {self.size}, where a usual day has "
                f"{self.usual_day:,}. If those dates are right, run `ulter expire` to allow it."
            )
        if self.linked:
            lines.append(
                f"Expired records stay in {count_of(len(self.linked), 'linked file')}, such as {self.linked[0]}: "
                "ulter changes nothing through a link."
            )
        return lines


def retain(
    workspace: Workspace,
    snapshot: Snapshot,
    suites: Suites,
    approve: Callable[[Expiry], bool],
) -> tuple[Snapshot, Expiry | None]:
    """Delete what has expired, if `approve` agrees. Returns the version of data/ that is left, and what expired.

    If anything is due, the log is validated first, and an invalid one raises its error.
    """
    registry = Registry(workspace)
    with archive_of(registry) as archive:
        retention = Retention(archive, snapshot)
    expiry = retention.expiry
    if expiry and expiry.is_due:
        ingest(workspace, workspace.settings, snapshot, suites)
        if approve(expiry):
            for store in every_store(workspace):
                store.trim_events(retention.first_day)
                trim_visitors(store, retention.first_day)
            snapshot = retention.drop_old_records()
            with archive_of(registry) as archive:
                freed = retention.drop_old_versions(archive, snapshot)
            expiry = replace(expiry, deleted=True, freed_bytes=freed)
    retention.note_last_day()
    return snapshot, expiry


def retain_unattended(
    workspace: Workspace, snapshot: Snapshot, suites: Suites
) -> tuple[Snapshot, list[str]]:
    """`retain` as a run does it, returning sentences for its report.

    Only a usual amount is deleted, and bad data does not stop the run here.
    """
    try:
        snapshot, expiry = retain(workspace, snapshot, suites, lambda expiry: not expiry.is_unusual)
    except DataError as error:
        return snapshot, [f"Retention did not run, as the log has a fault. {error}"]
    return snapshot, expiry.sentences() if expiry else []


class DailyCounts:
    """How many records each stored file has on each day. A file is read once, and the counts are kept."""

    def __init__(self, workspace: Workspace) -> None:
        self.path = workspace.private("retention") / "calendar.json"
        self.options = workspace.settings.read_options()
        # Other settings may give other dates, so the counts hold only for these.
        self.reading = json.dumps(asdict(self.options), sort_keys=True)
        stored = json.loads(self.path.read_bytes()) if self.path.exists() else {}
        if stored.get("reading") != self.reading:
            stored = {}
        self.last_day: int | None = stored.get("last_day")  # of the log, at the run before
        self.files = {
            digest: ByDay(dict(pairs)) for digest, pairs in stored.get("files", {}).items()
        }

    def learn(self, archive: Archive, sources: list[Source]) -> None:
        """Count these files, and forget all others."""
        by_digest = {source.digest: source for source in sources if source.digest}
        for gone in self.files.keys() - by_digest.keys():
            del self.files[gone]
        unknown = by_digest.keys() - self.files.keys()
        archive.fetch(unknown)
        for digest in unknown:
            if archive.path(digest).exists():
                days = ByDay()
                self.files[digest] = days
                scan(by_digest[digest], self.options, partial(_count_days, days), timed=True)
        self.save()

    def dated(self, digests: Iterable[str]) -> ByDay:
        """The dated records of these files together, by day."""
        total = ByDay()
        for digest in digests:
            total.update(self.files.get(digest, {}))
        del total[UNDATED]
        return total

    def save(self) -> None:
        files = {digest: list(days.items()) for digest, days in self.files.items()}
        stored = {"reading": self.reading, "last_day": self.last_day, "files": files}
        write_atomically(self.path, json.dumps(stored))


def _count_days(days: ByDay, keys: Keys) -> None:
    """Add these records to `days`. An outcome with no time counts under UNDATED, and such a page not at all."""
    counted = (keys.time != NO_TIME) | ~keys.is_page
    distinct, counts = np.unique(keys.time[counted] // DAY, return_counts=True)
    for day, count in zip(distinct.tolist(), counts.tolist(), strict=True):
        days[day] += count


class Retention:
    """Finds what has expired when it is made, and deletes nothing until it is asked to.

    Days are counted back from today, or from the log's last day if that is earlier, so that a log which has stopped
    arriving is not eaten away.
    """

    def __init__(self, archive: Archive, snapshot: Snapshot) -> None:
        self.workspace = archive.workspace
        self.snapshot = snapshot
        self.counts = DailyCounts(self.workspace)
        self.listings = archive.versions()
        stored = archive.files(self.listings.values())
        stored_clicks = [source for source in stored if role_of(source.name) == "clicks"]
        self.counts.learn(archive, stored_clicks)

        self.log_files = {
            source.name: snapshot.hashes[source.name] for source in snapshot.sources("clicks")
        }
        self.log = self.counts.dated(self.log_files.values())
        self.last_day = _last_real_day(self.log)
        self.expiry: Expiry | None = None
        if self.last_day is None:
            return
        self.first_day = self.last_day - (self.workspace.settings.retention.days or 0) + 1

        self.expired = {digest for digest in self.counts.files if self._has_expired_records(digest)}
        old_names = [name for name, digest in self.log_files.items() if digest in self.expired]
        linked = [name for name in old_names if is_linked(self.workspace, name)]
        self.old_names = [name for name in old_names if name not in linked]
        # Every new version would hold a linked file again, so it is no reason to delete one.
        self.expired -= {self.log_files[name] for name in linked}
        self.old_versions = {
            version: listing
            for version, listing in self.listings.items()
            if self.expired & set(listing.values())
        }
        self.expiry = self._measure(archive, tuple(linked))

    def _has_expired_records(self, digest: str) -> bool:
        return any(day < self.first_day for day in self.counts.dated([digest]))

    def _measure(self, archive: Archive, linked: tuple[str, ...]) -> Expiry:
        """How much would be deleted, and whether that is more than a run may delete by itself."""
        deletable: list[Listing] = [
            listing
            for version, listing in self.old_versions.items()
            if version not in archive.needed_by_others
        ]
        # Most versions hold the same records, so each day counts as in the version that has most of it.
        by_day = self.counts.dated(self.log_files[name] for name in self.old_names)
        for listing in deletable:
            by_day |= self.counts.dated(self.expired.intersection(listing.values()))
        records = sum(count for day, count in by_day.items() if day < self.first_day)

        usual_day = int(np.median(list(self.log.values())))
        allowance = min(USUAL_DAYS * usual_day, LARGEST_SHARE * self.log.total())
        if self.counts.last_day is not None and self.last_day is not None:
            first_new_day = max(self.counts.last_day + 1, self.first_day)
            arrived = sum(self.log[day] for day in range(first_new_day, self.last_day + 1))
            allowance = max(allowance, TIMES_WHAT_ARRIVED * arrived)
        return Expiry(
            before=str(np.datetime64(self.first_day, "D")),
            records=records,
            usual_day=usual_day,
            is_unusual=records > allowance,
            files=len(self.old_names),
            data_versions=len(deletable),
            linked=linked,
        )

    def drop_old_records(self) -> Snapshot:
        """Rewrite data/, and record what is left. Undated outcomes go first, while their pages can still be found."""
        if not self.old_names:
            return self.snapshot
        workspace = self.workspace
        options = self.counts.options
        hide_drafts(workspace)
        with workspace.lock("data"):
            with_undated = [
                name for name, own in self.log_files.items() if UNDATED in self.counts.files[own]
            ]
            old_pages = self._old_pages() if with_undated else set()

            def stays(keys: Keys) -> Array:
                is_undated = keys.time == NO_TIME
                follows_its_page = is_undated & ~keys.is_page & among(keys.impression, old_pages)
                is_recent = keys.time >= self.first_day * DAY
                return ~follows_its_page & (is_undated | is_recent)

            only_outcomes = [name for name in with_undated if name not in self.old_names]
            for name in [*only_outcomes, *self.old_names]:
                if self._is_as_validated(name):
                    rewrite(Source(name, workspace.root / name), options, stays, timed=True)
            return versioning.record(workspace)

    def _old_pages(self) -> set[str]:
        """The ids of the expired impressions, unless a later page has the same id."""
        old: set[str] = set()
        later: set[str] = set()

        def note(keys: Keys) -> None:
            is_old = (keys.time != NO_TIME) & (keys.time < self.first_day * DAY)
            old.update(keys.impression[keys.is_page & is_old])
            later.update(keys.impression[keys.is_page & ~is_old])

        for name in self.old_names:
            source = Source(name, self.snapshot.paths[name])
            scan(source, self.counts.options, note, timed=True)
        return old - later - {""}

    def _is_as_validated(self, name: str) -> bool:
        """Whether a file in data/ still holds what was validated, and is not behind a link."""
        path = self.workspace.root / name
        if is_linked(self.workspace, name) or not path.exists():
            return False
        return versioning.hash_of(path) == self.log_files[name]

    def drop_old_versions(self, archive: Archive, current: Snapshot) -> int:
        """Delete the data versions that hold expired records, and return the bytes freed.

        The listings go last, so that a second try finds what is left.
        """
        dropped = self.old_versions.keys() - {current.version}
        for model in archive.registry.versions():
            loses_its_data = model.tags.get("data_version") in dropped
            if loses_its_data and model.tags.get("data_changed") != EXPIRED:
                archive.registry.tag(model.number, {"data_changed": EXPIRED})
        archive.claim()
        files: set[str] = set()
        in_use: set[str] = set()
        for version, listing in archive.versions().items():
            if version in dropped:
                files.update(listing.values())
            else:
                in_use.update(listing.values())
        return archive.delete([*sorted(files - in_use), *sorted(dropped)])

    def note_last_day(self) -> None:
        """Store the log's last day, so that the next run can tell how much has arrived since."""
        self.counts.last_day = self.last_day
        self.counts.save()


def _last_real_day(log: ByDay) -> int | None:
    """The latest day, up to today, that has too many records to be the work of a wrong clock."""
    today = time.time_ns() // 1000 // DAY
    past = {day: records for day, records in log.items() if day <= today}
    if not past:
        return None
    enough = min(RECORDS_OF_A_REAL_DAY, max(past.values()))
    return max(day for day, records in past.items() if records >= enough)
