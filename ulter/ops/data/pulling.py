"""`ulter pull`: new days from a database or an object store, into data/clicks/pulled/.

Each file appears whole, under a name that a second try would give it too. So a kill leaves nothing half-written, and
nothing twice.
"""

import filecmp
import json
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, date, datetime, time, timedelta
from pathlib import Path

import pyarrow.parquet

from ulter import progress
from ulter.errors import SettingsError
from ulter.ops.data.erasure import without_the_forgotten
from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace
from ulter.sources.remote import Bucket, is_object_store, write_query

FOLDER = "data/clicks/pulled"
MANIFEST = ".objects.json"  # which objects have been fetched, whatever has been erased from their copies since
DAY_FILE = "????-??-??.parquet"
NAMES_A_DAY = re.compile(r"\d{4}-?\d\d-?\d\d|day=")


def pull(workspace: Workspace, since: date | None = None) -> list[str]:
    """The names of the files that are new or changed. Hold the workspace's run lock."""
    source = workspace.settings.source
    if not (address := source.address or os.environ.get(source.address_variable or "", "")):
        absent = f"the variable {source.address_variable} is not set" if source.is_set else "[source] names none"
        raise SettingsError(f"There is no source to pull from: {absent}.")
    with _drafts(workspace) as drafts:
        changed = (
            _objects(workspace, address, drafts)
            if is_object_store(address)
            else _days(workspace, address, drafts, since)
        )
        return [path.relative_to(workspace.root).as_posix() for path in changed]


@contextmanager
def _drafts(workspace: Workspace) -> Iterator[Path]:
    """On the same disk as the files, so that one can be renamed into place. Readers skip a name with a dot."""
    drafts = workspace.root / FOLDER / ".drafts"
    workspace.hide_from_dvc(drafts.name)
    shutil.rmtree(drafts, ignore_errors=True)
    drafts.mkdir(parents=True)
    try:
        yield drafts
    finally:
        shutil.rmtree(drafts)


def _put(workspace: Workspace, draft: Path, target: Path, *, may_shrink: bool = True) -> bool:
    """Whether that changed anything."""
    without_the_forgotten(workspace, draft, target)
    if not draft.exists() or (target.exists() and filecmp.cmp(draft, target, shallow=False)):
        return False
    if not may_shrink and target.exists() and _rows(draft) < _rows(target):
        progress.warn(
            f"The source has lost rows of {target.stem}, so the earlier copy stays. `pull --since` replaces it."
        )
        return False
    target.parent.mkdir(parents=True, exist_ok=True)
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    draft.replace(target)
    return True


def _rows(path: Path) -> int:
    return int(pyarrow.parquet.read_metadata(path).num_rows)


def _days(workspace: Workspace, address: str, drafts: Path, since: date | None) -> Iterator[Path]:
    """Whole days in UTC, oldest first. The latest are fetched again, for rows that came late."""
    source, folder, today = workspace.settings.source, workspace.root / FOLDER, datetime.now(UTC).date()
    if not source.query or not (source.since or since):
        raise SettingsError("A database needs `query` and `since` under [source].")
    newest = max((date.fromisoformat(path.stem) for path in folder.glob(DAY_FILE)), default=None)
    first = since or max(source.since or date.min, newest - timedelta(source.late_days) if newest else date.min)
    for day in (first + timedelta(count) for count in range((today - first).days)):
        progress.say(f"fetching {day}")
        start, draft = datetime.combine(day, time(), UTC), drafts / f"{day}.parquet"
        has_rows = write_query(address, source.query, {"start": start, "end": start + timedelta(1)}, draft)
        if has_rows and _put(workspace, draft, target := folder / draft.name, may_shrink=since is not None):
            yield target
    if not any(folder.glob(DAY_FILE)):
        progress.warn(
            f"The query gave no rows from {first} to yesterday. :start and :end are times in UTC, not epochs."
        )


def _objects(workspace: Workspace, address: str, drafts: Path) -> Iterator[Path]:
    bucket, folder = Bucket(address), workspace.root / FOLDER
    manifest = folder / MANIFEST
    fetched: dict[str, str] = json.loads(manifest.read_bytes()) if manifest.exists() else {}
    objects = bucket.objects()
    names, parents = {stored.name for stored in objects}, {Path(stored.name).parent for stored in objects}
    for stored in objects:
        if fetched.get(stored.name) != stored.stamp:
            progress.say(f"fetching {stored.name}")
            bucket.download(stored, draft := drafts / "object")
            if _put(workspace, draft, folder / stored.name):
                yield folder / stored.name
            write_atomically(manifest, json.dumps(fetched := fetched | {stored.name: stored.stamp}))
    # A day's folder that has been written again under other names would otherwise be there twice.
    for name in set(fetched) - names:
        if Path(name).parent in parents and NAMES_A_DAY.search(Path(name).parent.name):
            (folder / name).unlink(missing_ok=True)
