"""Writing files so that a crash leaves no part of one, and nothing behind a link is changed."""

import os
import shutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

DRAFT_ENDING = ".ulter-draft"


@contextmanager
def draft_for(path: Path) -> Iterator[Path]:
    """An empty file beside `path`, with its mode and owner. It is removed unless it has been moved into place."""
    draft = path.with_name(f".{path.name}{DRAFT_ENDING}")
    draft.unlink(missing_ok=True)
    draft.touch(exist_ok=False)
    try:
        if path.exists():
            _copy_permissions(path, draft)
        yield draft
    finally:
        draft.unlink(missing_ok=True)


def move_into_place(draft: Path, path: Path) -> None:
    """Replace `path` in one step, and keep its mode. If it is a link, the file behind it stays as it is."""
    with draft.open("rb") as file:
        os.fsync(file.fileno())
    if path.exists():
        shutil.copymode(path, draft)
    draft.replace(path)


def _copy_permissions(original: Path, draft: Path) -> None:
    status = original.stat()
    with suppress(PermissionError):  # only root may give a file away
        os.chown(draft, status.st_uid, status.st_gid)
    owner_may_write = 0o600
    draft.chmod(status.st_mode | owner_may_write)


def write_atomically(path: Path, content: str | bytes) -> None:
    """Write a file so that a crash or a full disk leaves the old one or the new one, never a part."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_for(path) as draft:
        draft.write_bytes(content.encode() if isinstance(content, str) else content)
        move_into_place(draft, path)


def read_lines(path: Path) -> list[str]:
    """A text file's lines, or none if there is no such file."""
    return path.read_text(encoding="utf-8").splitlines() if path.exists() else []


def add_lines(path: Path, lines: Sequence[str]) -> None:
    """Add those of these lines that the file lacks."""
    known = read_lines(path)
    present = set(known)
    absent = [line for line in dict.fromkeys(lines) if line not in present]
    if absent:
        write_atomically(path, "\n".join([*known, *absent, ""]))
