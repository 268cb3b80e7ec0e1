"""`ulter pull`: new days from a database or an object store, into data/clicks/pulled/. See also `pulled_record`.

Each file appears whole, under a name that a second try would give it too. So a kill leaves nothing half-written, and
nothing twice.
"""

import filecmp
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import pyarrow.parquet

from ulter import progress
from ulter.errors import SettingsError, count_of
from ulter.ops.data.erasure import hide_drafts, leave_out
from ulter.ops.data.forgotten import Forgotten
from ulter.ops.data.pulled_record import pull_record
from ulter.ops.data.rewritten_days import replaced_copies
from ulter.ops.files import move_into_place, write_atomically
from ulter.ops.shared.opening import has_stream
from ulter.ops.workspace import Workspace
from ulter.sources.events.two_tables import holds_impressions
from ulter.sources.remote import Bucket, is_object_store, write_query
from ulter.sources.schema import normalise
from ulter.sources.source import Source

FOLDER = "data/clicks/pulled"
DRAFTS = f"{FOLDER}/.drafts"
MANIFEST = ".objects.json"  # which objects have been fetched, whatever has been erased from their copies since
DAY_FILE = "????-??-??.parquet"
LATE_DAYS = 3  # how late a row may come
ORDER_DAYS = 30  # how long after its click an order may come
ORDER_COLUMNS = ("conversion", "conversion_value", "converted", "conversions")


def pull(workspace: Workspace, since: date | None = None) -> list[str]:
    """Fetch what is new, and return the names of the files that changed. Hold the workspace's run lock."""
    files = pull_record(workspace)
    if workspace.settings.source.is_set or not has_stream():
        files += _pull_source(workspace, since)
    return files


def _pull_source(workspace: Workspace, since: date | None) -> list[str]:
    source = workspace.settings.source
    address = source.address or os.environ.get(source.address_variable or "")
    if not address:
        cause = "[source] names none, and ULTER_STREAM is not set"
        if source.is_set:
            cause = f"the variable {source.address_variable} is not set"
        raise SettingsError(f"There is no source to pull from: {cause}.")
    forgotten = Forgotten.open_if_any(workspace)
    with _drafts(workspace) as drafts:
        copies = Copies(workspace, drafts, forgotten)
        from_bucket = is_object_store(address)
        changed = _objects(copies, address) if from_bucket else _days(copies, address, since)
        return [path.relative_to(workspace.root).as_posix() for path in changed]


@contextmanager
def _drafts(workspace: Workspace) -> Iterator[Path]:
    """A folder for downloads, on the same disk as data/ so that they can be renamed into place."""
    drafts = workspace.own_path(DRAFTS)
    workspace.hide_from_dvc(drafts.name)
    hide_drafts(workspace)
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir(parents=True)
    try:
        yield drafts
    finally:
        shutil.rmtree(drafts)


@dataclass(frozen=True)
class Copies:
    """The workspace's copies of the source's files."""

    workspace: Workspace
    drafts: Path
    forgotten: Forgotten | None

    def path(self, name: str) -> Path:
        return self.workspace.own_path(f"{FOLDER}/{name}")

    def put(self, draft: Path, name: str, *, may_shrink: bool = True) -> bool:
        """Make the draft the copy of this name, and say whether that changed anything."""
        target = self.path(name)
        if self.forgotten:
            options = self.workspace.settings.read_options()
            download = Source(f"{FOLDER}/{name}", draft)
            clicks_come_apart = options.format not in ("table", "lists")
            leave_out(self.forgotten, [download], options, clicks_come_apart=clicks_come_apart)
        if not draft.exists():
            return False
        if target.exists() and filecmp.cmp(draft, target, shallow=False):
            return False
        if not may_shrink and target.exists() and _rows(draft) < _rows(target):
            progress.warn(
                f"The source has lost rows of {target.stem}, so the earlier copy stays. `pull --since` replaces it."
            )
            return False
        target.parent.mkdir(parents=True, exist_ok=True)
        move_into_place(draft, target)
        return True


def _rows(path: Path) -> int:
    return int(pyarrow.parquet.read_metadata(path).num_rows)


def _days(copies: Copies, address: str, since: date | None) -> Iterator[Path]:
    """Fetch whole days in UTC from a database, oldest first. The latest are fetched again, for late rows."""
    source = copies.workspace.settings.source
    folder = copies.workspace.root / FOLDER
    today = datetime.now(UTC).date()
    if not source.query or not (source.since or since):
        raise SettingsError("A database needs `query` and `since` under [source].")
    files = sorted(folder.glob(DAY_FILE))
    held = {date.fromisoformat(path.stem): path for path in files}
    late_days = LATE_DAYS if source.late_days is None else source.late_days
    first = since or source.since or date.min
    if held and not since:
        first = max(first, max(held) - timedelta(late_days))
    days = [first + timedelta(count) for count in range((today - first).days)]
    if since is None and source.late_days is None:
        days = [day for day in _awaiting_orders(copies.workspace, held) if day < first] + days
    for day in days:
        progress.say(f"fetching {day}")
        start = datetime.combine(day, time(), UTC)
        bounds = {"start": start, "end": start + timedelta(1)}
        draft = copies.drafts / f"{day}.parquet"
        has_rows = write_query(address, source.query, bounds, draft)
        if has_rows and copies.put(draft, draft.name, may_shrink=since is not None):
            yield copies.path(draft.name)
    if not any(folder.glob(DAY_FILE)):
        progress.warn(
            f"The query gave no rows from {first} to yesterday. :start and :end are times in UTC, not epochs."
        )


def _awaiting_orders(workspace: Workspace, held: dict[date, Path]) -> list[date]:
    """The days whose pages may still be credited with an order. What retention has deleted does not come back."""
    if not held:
        return []
    newest = max(held)
    settings = workspace.settings
    options = settings.read_options()
    columns = {normalise(name) for name in pyarrow.parquet.read_schema(held[newest]).names}
    if columns.isdisjoint(map(options.their_name, ORDER_COLUMNS)):
        return []
    oldest = newest - timedelta(ORDER_DAYS)
    if settings.retention.days:
        oldest = max(oldest, newest - timedelta(settings.retention.days - 1))
    oldest = max(oldest, settings.source.since or date.min)
    return [day for day in held if day >= oldest]


def _objects(copies: Copies, address: str) -> Iterator[Path]:
    """Fetch a bucket's new and changed objects, then delete the copies of those that it has replaced."""
    bucket = Bucket(address)
    manifest = copies.path(MANIFEST)
    fetched: dict[str, str] = json.loads(manifest.read_bytes()) if manifest.exists() else {}
    objects = bucket.objects()
    # Pages come first, as only they say whose the clicks are.
    pages_first = sorted(objects, key=lambda stored: not holds_impressions(Source(stored.name)))
    for stored in pages_first:
        if fetched.get(stored.name) == stored.stamp:
            continue
        progress.say(f"fetching {stored.name}")
        draft = copies.drafts / "object"
        bucket.download(stored, draft)
        if copies.put(draft, stored.name):
            yield copies.path(stored.name)
        fetched[stored.name] = stored.stamp
        write_atomically(manifest, json.dumps(fetched))

    present = {stored.name for stored in objects}
    replaced = replaced_copies(copies.workspace, FOLDER, list(fetched), present)
    if replaced:
        size = sum(copies.path(name).stat().st_size for name in replaced)
        for name in replaced:
            copies.path(name).unlink()
            del fetched[name]
        write_atomically(manifest, json.dumps(fetched))
        progress.warn(
            f"Deleted the copies of {count_of(len(replaced), 'object')} ({size / 1e6:,.1f} MB), such as "
            f"{replaced[0]}: the bucket now has their records under other names."
        )
