"""The folders in .ulter/cache/. Each is named after all that it was made from, and is made again if it is damaged."""

import hashlib
import json
import os
import shutil
import tempfile
import uuid
import zlib
from collections.abc import Callable
from dataclasses import asdict, dataclass
from functools import cache, cached_property, partial
from importlib.metadata import version
from pathlib import Path

import ulter
from ulter.ops.data.stamps import Stamp
from ulter.ops.workspace import Workspace
from ulter.sources.log_format import WorkFolder
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source

CHUNK_BYTES = 2**20  # of a file being checked; a cached part may be far larger
CHECKSUM = "checksum"

Write = Callable[[Path], None]


@dataclass(frozen=True)
class CachedWorkFolder(WorkFolder):
    """Keeps what was made of each file, so that a night works only on its new files."""

    cache: Path
    options: ReadOptions

    def keep(self, source: Source, write: Write) -> Path:
        folder = self.folder_for(source)
        ensure(folder, write)
        return folder

    def folder_for(self, source: Source, purpose: object = "staged") -> Path:
        """Its name changes whenever the file, the settings, the purpose or the reading code does."""
        # With no digest to go by, a source must never be taken for one that was read before.
        content = source.digest or uuid.uuid4().hex
        key = json.dumps([source.name, content, purpose, self._reading], sort_keys=True)
        return self.cache / hashlib.sha256(key.encode()).hexdigest()[:32]

    @cached_property
    def _reading(self) -> str:
        return json.dumps([asdict(self.options), _code_version()], sort_keys=True)


def fill(folder: Path, write: Write) -> None:
    """Have `write` fill a draft, add its checksum, and rename it to `folder`, so that no half is ever seen."""
    draft = Path(tempfile.mkdtemp(prefix="draft-", dir=folder.parent))
    write(draft)
    _note_checksum(draft, _checksum(draft))
    if not folder.exists():  # a worker that was thought dead may have finished after all
        draft.rename(folder)


def ensure(folder: Path, write: Write) -> None:
    """Fill the folder, unless it is there and undamaged."""
    if not is_usable(folder):
        fill(folder, write)


def is_usable(folder: Path) -> bool:
    """A sound folder is marked as used, and a damaged one is deleted. Its files are read only if they were touched."""
    recorded = folder / CHECKSUM
    noted = recorded.read_bytes().decode("latin-1") if recorded.exists() else ""
    checksum, _, stamps = noted.partition(" ")
    if stamps != _stamps(folder):
        if checksum != _checksum(folder):
            shutil.rmtree(folder, ignore_errors=True)
            return False
        _note_checksum(folder, checksum)
    os.utime(folder)
    return True


def _note_checksum(folder: Path, checksum: str) -> None:
    (folder / CHECKSUM).write_text(f"{checksum} {_stamps(folder)}")


def _files(folder: Path) -> list[str]:
    """All but the checksum. They are text, as a night lists thousands of folders, and a `Path` is slow to make."""
    return sorted(
        f"{parent}/{name}"
        for parent, _, names in os.walk(folder)
        for name in names
        if name != CHECKSUM
    )


def _stamps(folder: Path) -> str:
    stamps = [tuple(Stamp.of(path)) for path in _files(folder)]
    return hashlib.sha256(repr(stamps).encode()).hexdigest()[:32]


def _checksum(folder: Path) -> str:
    total = 0
    for path in map(Path, _files(folder)):
        total = zlib.crc32(path.name.encode(), total)  # a part may be empty
        with path.open("rb") as file:
            for chunk in iter(partial(file.read, CHUNK_BYTES), b""):
                total = zlib.crc32(chunk, total)
    return str(total)


@cache
def _code_version() -> str:
    """A hash of the code and libraries that read a file, so that an upgrade does not use stale pieces."""
    package = Path(ulter.__file__).parent
    files = sorted([*package.glob("logs/**/*.py"), *package.glob("sources/**/*.py")])
    files += [package / "arrays.py", package / "scoring.py"]
    files += [Path(__file__).with_name(f"{name}.py") for name in ("jobs", "seals", "validation")]
    libraries = [version(name) for name in ("pyarrow", "pandas", "duckdb", "great-expectations")]
    digest = hashlib.sha256()
    for path in files:
        digest.update(path.read_bytes())
    digest.update(" ".join(libraries).encode())
    return digest.hexdigest()


def trim_cache(
    workspace: Workspace, gigabytes: float, used_since: float = 0, needed_since: float | None = None
) -> None:
    """Keep the most recently used folders, up to the limit. Call it when no log is open.

    One that was last used before `used_since` always goes, and one that was used after `needed_since` always stays.
    """
    room = gigabytes * 2**30
    folders = workspace.private("cache").iterdir()
    newest_first = sorted(folders, key=lambda folder: folder.stat().st_mtime, reverse=True)
    for folder in newest_first:
        used = folder.stat().st_mtime
        unfinished = folder.name.startswith("draft-")
        if not unfinished:
            room -= sum(Stamp.of(path).size for path in _files(folder))
        is_needed = needed_since is not None and used >= needed_since
        if unfinished or (not is_needed and (room < 0 or used < used_since)):
            shutil.rmtree(folder, ignore_errors=True)
