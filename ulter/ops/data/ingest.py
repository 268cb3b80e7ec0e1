"""A snapshot to a validated log. Each file's pieces are cached, so a run works only on new files."""

import hashlib
import json
import os
import shutil
import tempfile
import zlib
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass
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
from ulter.logs.read import as_tables
from ulter.ops.data.validation import Suite, inspect_log, inspect_rows
from ulter.ops.data.versioning import Snapshot
from ulter.ops.workspace import Workspace, default_suites
from ulter.report.result import Check
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import Source, name_of

GB_FOR_A_READER = 2


@dataclass(frozen=True)
class Job:
    """One file to read, validate and encode into `folder`. A feature table has no suite."""

    source: Source
    options: ReadOptions
    suite: Suite | None
    folder: Path

    def run(self) -> None:
        if self.suite is None:
            pieces = feature_pieces(self.source, self.options)
        else:
            pieces = click_pieces(self.source, self.options, partial(inspect_rows, self.suite))
        draft = Path(tempfile.mkdtemp(prefix="draft-", dir=self.folder.parent))
        for number, piece in enumerate(pieces):
            piece.save(draft / f"{number:06}")
        (draft / "checksum").write_text(_checksum(draft))
        if not self.folder.exists():  # a worker that was thought dead may have finished after all
            draft.rename(self.folder)

    def mend(self) -> None:
        """Do the job again if what it left is damaged."""
        recorded = self.folder / "checksum"
        if recorded.exists() and recorded.read_bytes().decode("latin-1") == _checksum(self.folder):
            os.utime(self.folder)
        else:
            shutil.rmtree(self.folder)
            self.run()

    def pieces(self) -> list[Piece]:
        return [Piece.load(folder) for folder in sorted(self.folder.iterdir()) if folder.is_dir()]


# Runs the jobs, and yields once as each one ends.
Runner = Callable[[Sequence[Job]], Iterable[object]]


def _checksum(folder: Path) -> str:
    total = 0
    for path in sorted(folder.glob("*/*")):
        total = zlib.crc32(path.name.encode(), total)  # a part may be empty
        with path.open("rb") as file:
            while chunk := file.read(2**20):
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
    return hashlib.sha256(b"".join(path.read_bytes() for path in files) + " ".join(libraries).encode()).hexdigest()


def ingest(
    workspace: Workspace,
    settings: Settings,
    snapshot: Snapshot,
    suites: dict[str, Suite],
    *,
    runner: Runner | None = None,
) -> tuple[ClickLog, list[Check]]:
    if not (sources := snapshot.sources("clicks")):
        raise DataError("data/clicks/ holds 0 files. Put the click log there.")
    tables = as_tables(sources, snapshot.sources("features"), settings.read_options())

    def job(source: Source, suite: Suite | None) -> Job:
        # A table that was joined from events depends on every file of them.
        content = (
            snapshot.hashes.get(source.name) if source.path else [snapshot.hashes, asdict(settings.read_options())]
        )
        key = json.dumps([source.name, content, asdict(tables.options), suite, _code_version()], sort_keys=True)
        return Job(
            source, tables.options, suite, workspace.private("cache") / hashlib.sha256(key.encode()).hexdigest()[:32]
        )

    clicks = [job(source, suites["clicks"]) for source in tables.clicks]
    features = [job(source, None) for source in tables.features]
    with ThreadPoolExecutor(
        max(min(os.cpu_count() or 1, int(settings.compute.memory_gb / GB_FOR_A_READER)), 1)
    ) as pool:
        jobs = clicks + features
        cached = [job for job in jobs if job.folder.exists()]
        new = [job for job in jobs if not job.folder.exists()]
        reading = runner(new) if runner else pool.map(Job.run, new)
        checking = pool.map(Job.mend, cached)
        for count, _ in enumerate(reading, 1):
            progress.say(f"read {count} of {len(new)} new files")
        list(checking)
    pa.default_memory_pool().release_unused()
    pieces = [piece for job in clicks for piece in job.pieces()]
    assembly = assemble(
        pieces,
        [piece for job in features for piece in job.pieces()],
        tables.options,
        source=name_of(sources),
        scratch=Scratch(settings.compute.memory_gb, workspace.private("scratch")),
        accounting=tables.accounting,
    )
    return assembly.log, inspect_log(suites["log"], assembly, [piece.facts["inspection"] for piece in pieces])


def warm_up() -> None:
    """Pay now for what the libraries set up on first use, while there is a server to wait for."""
    table = pa.table({"impression_id": ["a"], "doc_id": ["b"], "position": [1], "click": [0]})
    suite = json.loads(default_suites()["clicks.json"])["expectations"]
    list(click_pieces(Source("sample", table=table), ReadOptions(), partial(inspect_rows, suite)))


def trim_cache(workspace: Workspace, gigabytes: float) -> None:
    """Keep the most recently used files' pieces, up to the limit. Call it when no log is open."""
    room = gigabytes * 2**30
    for folder in sorted(workspace.private("cache").iterdir(), key=lambda folder: -folder.stat().st_mtime):
        if not (unfinished := folder.name.startswith("draft-")):
            room -= sum(path.stat().st_size for path in folder.glob("*/*"))
        if unfinished or room < 0:
            shutil.rmtree(folder, ignore_errors=True)
