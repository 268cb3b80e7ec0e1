"""A snapshot to a validated log. Each file's pieces are cached, so a run works only on new files."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass, replace
from functools import cache, partial
from importlib.metadata import version
from pathlib import Path

import pyarrow as pa

import ulter
from ulter import progress
from ulter.arrays import Scratch
from ulter.config import Settings
from ulter.errors import DataError
from ulter.logs.assemble import assemble
from ulter.logs.feature_tables import feature_pieces
from ulter.logs.log import ClickLog
from ulter.logs.pieces import Piece, click_pieces
from ulter.ops.data.validation import Suite, inspect_log, inspect_rows
from ulter.ops.data.versioning import Snapshot
from ulter.ops.workspace import Workspace, default_suites
from ulter.report.result import Check
from ulter.sources.formats import as_tables
from ulter.sources.log_format import Shelf, Tables
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import Source, name_of

GB_FOR_A_READER = 2  # one batch of a file, in its several forms
CHUNK_BYTES = 2**20  # of a file being checked; a cached part may be far larger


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
        for number, piece in enumerate(pieces):
            piece.save(folder / f"{number:06}")

    def run(self) -> None:
        _fill(self.folder, self._write)

    def mend(self) -> None:
        """Do the job again if what it left is damaged."""
        _ensure(self.folder, self._write)

    def pieces(self) -> list[Piece]:
        return [Piece.load(folder) for folder in sorted(self.folder.iterdir()) if folder.is_dir()]


# Runs the jobs, and yields once as each one ends.
Runner = Callable[[Sequence[Job]], Iterable[object]]


@dataclass(frozen=True)
class CachedShelf(Shelf):
    """Keeps what a format made of each file of events, so that a night parses only its new files."""

    cache: Path
    options: ReadOptions

    def keep(self, source: Source, write: Callable[[Path], None]) -> Path:
        folder = self.cache / _cache_key(source, self.options, "staged")
        _ensure(folder, write)
        return folder


def _cache_key(source: Source, options: ReadOptions, purpose: object) -> str:
    # With no digest to go by, a source must never be taken for one that was read before.
    content = source.digest or uuid.uuid4().hex
    key = json.dumps(
        [source.name, content, asdict(options), purpose, _code_version()], sort_keys=True
    )
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    write(draft)
    (draft / "checksum").write_text(_checksum(draft))
    if not folder.exists():  # a worker that was thought dead may have finished after all
        draft.rename(folder)


def _ensure(folder: Path, write: Callable[[Path], None]) -> None:
    """Fill the folder, unless it is there and undamaged."""
    recorded = folder / "checksum"
    if recorded.exists() and recorded.read_bytes().decode("latin-1") == _checksum(folder):
        os.utime(folder)
    else:
        shutil.rmtree(folder, ignore_errors=True)
        _fill(folder, write)


def _checksum(folder: Path) -> str:
    total = 0
    for path in sorted([*folder.glob("*/*"), *folder.glob("*.json")]):
        total = zlib.crc32(path.name.encode(), total)  # a part may be empty
        with path.open("rb") as file:
            while chunk := file.read(CHUNK_BYTES):
                total = zlib.crc32(chunk, total)
    return str(total)


@cache
def _code_version() -> str:
    package = Path(ulter.__file__).parent
    files = [
        *sorted([*package.glob("logs/*.py"), *package.glob("sources/**/*.py")]),
        package / "arrays.py",
        Path(__file__).with_name("validation.py"),
        Path(__file__),
    ]
    libraries = [version(name) for name in ("pyarrow", "pandas", "duckdb", "great-expectations")]
    return hashlib.sha256(
        b"".join(path.read_bytes() for path in files) + " ".join(libraries).encode()
    ).hexdigest()


def ingest(
    workspace: Workspace,
    settings: Settings,
    snapshot: Snapshot,
    suites: dict[str, Suite],
    *,
    runner: Runner | None = None,
) -> tuple[ClickLog, list[Check]]:
    sources, tables_of_features = (
        [replace(source, digest=snapshot.hashes[source.name]) for source in snapshot.sources(role)]
        for role in ("clicks", "features")
    )
    if not sources:
        raise DataError("data/clicks/ holds 0 files. Put the click log there.")
    options, kept = settings.read_options(), workspace.private("cache")
    with tempfile.TemporaryDirectory(dir=workspace.private("scratch")) as scratch:
        tables = as_tables(
            Tables(sources, tables_of_features, options), CachedShelf(Path(scratch), kept, options)
        )
        clicks, features = (
            [
                Job(
                    source,
                    tables.options,
                    suite,
                    kept / _cache_key(source, options, [suite, asdict(tables.options)]),
                )
                for source in of_role
            ]
            for of_role, suite in ((tables.clicks, suites["clicks"]), (tables.features, None))
        )
        _run_jobs(clicks + features, settings, runner)
    pieces = [piece for job in clicks for piece in job.pieces()]
    assembly = assemble(
        pieces,
        [piece for job in features for piece in job.pieces()],
        tables.options,
        source=name_of(sources),
        scratch=Scratch(settings.compute.memory_gb, workspace.private("scratch")),
        accounting=tables.accounting,
        record=tables.record,
    )
    return assembly.log, inspect_log(
        suites["log"], assembly, [piece.facts["inspection"] for piece in pieces]
    )


def _run_jobs(jobs: list[Job], settings: Settings, runner: Runner | None) -> None:
    readers = min(os.cpu_count() or 1, int(settings.compute.memory_gb / GB_FOR_A_READER))
    with ThreadPoolExecutor(max(readers, 1)) as pool:
        cached = [job for job in jobs if job.folder.exists()]
        new = [job for job in jobs if not job.folder.exists()]
        reading = runner(new) if runner else pool.map(Job.run, new)
        checking = pool.map(Job.mend, cached)
        for count, _ in enumerate(reading, 1):
            progress.say(f"read {count} of {len(new)} new files")
        list(checking)
    pa.default_memory_pool().release_unused()


def warm_up() -> None:
    """Pay now for what the libraries set up on first use, while there is a server to wait for."""
    table = pa.table({"impression_id": ["a"], "doc_id": ["b"], "position": [1], "click": [0]})
    suite = json.loads(default_suites()["clicks.json"])["expectations"]
    list(click_pieces(Source("sample", table=table), ReadOptions(), partial(inspect_rows, suite)))


def trim_cache(workspace: Workspace, gigabytes: float, used_since: float = 0) -> None:
    """Keep the most recently used files' pieces, up to the limit. Call it when no log is open."""
    room = gigabytes * 2**30
    for folder in sorted(
        workspace.private("cache").iterdir(), key=lambda folder: -folder.stat().st_mtime
    ):
        if not (unfinished := folder.name.startswith("draft-")):
            room -= sum(path.stat().st_size for path in folder.glob("*/*"))
        if unfinished or room < 0 or folder.stat().st_mtime < used_since:
            shutil.rmtree(folder, ignore_errors=True)
