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
from ulter.ops.data.validation import Suite, Suites, inspect_log, inspect_rows
from ulter.ops.data.versioning import Snapshot
from ulter.ops.workspace import Workspace, default_suites
from ulter.report.result import Check
from ulter.sources.formats import as_tables
from ulter.sources.log_format import Tables, WorkFolder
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
        folders = [path for path in sorted(self.folder.iterdir()) if path.is_dir()]
        return [Piece.load(folder) for folder in folders]


# Runs the jobs, and yields once as each one ends.
Runner = Callable[[Sequence[Job]], Iterable[object]]


@dataclass(frozen=True)
class CachedWorkFolder(WorkFolder):
    """Keeps what a format made of each file of events, so that a night parses only its new files."""

    cache: Path
    options: ReadOptions

    def keep(self, source: Source, write: Callable[[Path], None]) -> Path:
        folder = self.cache / _cache_key(source, self.options, "staged")
        _ensure(folder, write)
        return folder


def _cache_key(source: Source, options: ReadOptions, purpose: object) -> str:
    """A folder's name that changes whenever the file, the settings, the purpose or the reading code does."""
    # With no digest to go by, a source must never be taken for one that was read before.
    content = source.digest or uuid.uuid4().hex
    key = json.dumps(
        [source.name, content, asdict(options), purpose, _code_version()], sort_keys=True
    )
    return hashlib.sha256(key.encode()).hexdigest()[:32]


def _fill(folder: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a draft, add its checksum, and rename it to `folder`, so that no half is ever seen."""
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
            for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
                total = zlib.crc32(chunk, total)
    return str(total)


@cache
def _code_version() -> str:
    """A hash of the code and libraries that read a file, so that an upgrade does not use stale pieces."""
    package = Path(ulter.__file__).parent
    files = sorted([*package.glob("logs/*.py"), *package.glob("sources/**/*.py")])
    files += [package / "arrays.py", package / "scoring.py"]
    files += [Path(__file__).with_name("validation.py"), Path(__file__)]
    libraries = [version(name) for name in ("pyarrow", "pandas", "duckdb", "great-expectations")]
    digest = hashlib.sha256()
    for path in files:
        digest.update(path.read_bytes())
    digest.update(" ".join(libraries).encode())
    return digest.hexdigest()


def ingest(
    workspace: Workspace,
    settings: Settings,
    snapshot: Snapshot,
    suites: Suites,
    *,
    runner: Runner | None = None,
) -> tuple[ClickLog, list[Check]]:
    """Read and validate a data version. Returns its log and the checks, or raises if a check blocks the run."""
    sources = _with_digests(snapshot, "clicks")
    feature_tables = _with_digests(snapshot, "features")
    if not sources:
        raise DataError("data/clicks/ holds 0 files. Put the click log there.")
    options = settings.read_options()
    cache_folder = workspace.private("cache")
    with tempfile.TemporaryDirectory(dir=workspace.private("scratch")) as scratch:
        files = Tables(sources, feature_tables, options)
        tables = as_tables(files, CachedWorkFolder(Path(scratch), cache_folder, options))

        def job_for(source: Source, suite: Suite | None) -> Job:
            key = _cache_key(source, options, [suite, asdict(tables.options)])
            return Job(source, tables.options, suite, cache_folder / key)

        clicks = [job_for(source, suites["clicks"]) for source in tables.clicks]
        features = [job_for(source, None) for source in tables.features]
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
    checks_by_batch = [piece.facts["inspection"] for piece in pieces]
    return assembly.log, inspect_log(suites["log"], assembly, checks_by_batch)


def _with_digests(snapshot: Snapshot, role: str) -> list[Source]:
    sources = snapshot.sources(role)
    return [replace(source, digest=snapshot.hashes[source.name]) for source in sources]


def _run_jobs(jobs: list[Job], settings: Settings, runner: Runner | None) -> None:
    """Read the new files, and check the cached ones for damage, on as many threads as memory allows."""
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
    one_row = {"impression_id": ["a"], "doc_id": ["b"], "position": [1], "click": [0]}
    sample = Source("sample", table=pa.table(one_row))
    suite = json.loads(default_suites()["clicks.json"])["expectations"]
    list(click_pieces(sample, ReadOptions(), partial(inspect_rows, suite)))


def trim_cache(workspace: Workspace, gigabytes: float, used_since: float = 0) -> None:
    """Keep the most recently used files' pieces, up to the limit. Call it when no log is open."""
    room = gigabytes * 2**30
    folders = workspace.private("cache").iterdir()
    newest_first = sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in newest_first:
        unfinished = folder.name.startswith("draft-")
        if not unfinished:
            room -= sum(path.stat().st_size for path in folder.glob("*/*"))
        if unfinished or room < 0 or folder.stat().st_mtime < used_since:
            shutil.rmtree(folder, ignore_errors=True)
