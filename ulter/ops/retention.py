"""`[retention] days`: drop old days from the click log, and the data versions that hold them. Models stay."""

import json
import time

import numpy as np

from ulter import progress
from ulter.arrays import Array
from ulter.ops.data import versioning
from ulter.ops.data.archive import archive_of
from ulter.ops.data.erasure import rewrite, sifted
from ulter.ops.data.versioning import Snapshot
from ulter.ops.files import write_atomically
from ulter.ops.registry.registry import EXPIRED, Registry
from ulter.ops.workspace import Workspace, role_of
from ulter.sources.schema import DAY, NO_TIME, ReadOptions
from ulter.sources.sieve import Keys
from ulter.sources.source import Source

ROWS_OF_A_REAL_DAY = 100  # fewer may be a wrong clock's, which must not decide what is old


def retain(workspace: Workspace, snapshot: Snapshot) -> Snapshot:
    """The version of data/ that is left.

    Days are counted back from today, or from the log's last day if that is earlier, so that a log which has stopped
    arriving is not eaten away.
    """
    options, today = workspace.settings.read_options(), time.time_ns() // 1000 // DAY
    known_file = workspace.private("retention") / "days.json"
    known: dict[str, dict[str, int]] = json.loads(known_file.read_bytes()) if known_file.exists() else {}

    def days_of(source: Source) -> dict[int, int]:
        if (digest := source.digest or "") not in known:
            known[digest] = {str(day): rows for day, rows in _rows_by_day(source, options).items()}
        return {int(day): rows for day, rows in known[digest].items()}

    current = [Source(own.name, own.path, digest=snapshot.hashes[own.name]) for own in snapshot.sources("clicks")]
    totals: dict[int, int] = {}
    for source in current:
        totals |= {day: totals.get(day, 0) + rows for day, rows in days_of(source).items() if day <= today}
    if not totals:
        return snapshot
    last = max(day for day, rows in totals.items() if rows >= min(ROWS_OF_A_REAL_DAY, max(totals.values())))
    first = last - (workspace.settings.retention.days or 0) + 1

    if old := [source for source in current if min(days_of(source), default=first) < first]:
        progress.LOGGER.info("Retention drops what is before %s from %d files.", np.datetime64(first, "D"), len(old))
        workspace.hide_from_dvc(".*.partial")
        with workspace.lock("data"):
            for source in old:
                in_place = Source(source.name, workspace.root / source.name)
                rewrite(in_place, options, lambda keys: (keys.time >= first * DAY) | (keys.time == NO_TIME), timed=True)
            snapshot = versioning.record(workspace)

    registry = Registry(workspace)
    models = [
        version for version in registry.versions() if version.is_ours and version.tags.get("data_changed") != EXPIRED
    ]
    with archive_of(workspace) as archive:
        archive.fetch(own for version in models if not archive.path(own := version.tags["data_version"]).exists())
        logs = [source for source in archive.files() if role_of(source.name) == "clicks"]
        expired = {source.digest for source in logs if min(days_of(source), default=first) < first}
        listings = archive.versions()
        dropped = {
            version
            for version, listing in listings.items()
            if any(digest in expired or not archive.path(digest).exists() for digest in listing.values())
            and version != snapshot.version
        }
        for version in models:
            if version.tags["data_version"] in dropped:
                registry.tag(version.number, {"data_changed": EXPIRED})
        in_use = {digest for version in set(listings) - dropped for digest in listings[version].values()}
        archive.delete([*{digest for version in dropped for digest in listings[version].values()} - in_use, *dropped])
    write_atomically(known_file, json.dumps({digest: days for digest, days in known.items() if digest in in_use}))
    return snapshot


def _rows_by_day(source: Source, options: ReadOptions) -> dict[int, int]:
    counts: dict[int, int] = {}

    def count(keys: Keys) -> Array:
        for day, rows in zip(*np.unique(keys.time[keys.time != NO_TIME] // DAY, return_counts=True), strict=True):
            counts[int(day)] = counts.get(int(day), 0) + int(rows)
        return np.ones(len(keys.time), bool)

    sifted(source, options, count, timed=True)
    return counts
