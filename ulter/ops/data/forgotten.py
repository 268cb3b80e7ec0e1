"""`forgotten.txt`: who has been erased, in a form that is safe to commit.

A plain hash of an id is undone by trying every id. So each entry is an HMAC, under a key that stays out of git:

    key 3f9a...     shows whether a key is the right one
    user 77c1...    HMAC of the SHA-256 of a user's id
    page 0b52...    the same for one of their impressions, whose clicks may name nobody

Format 1 held each user's bare SHA-256. It is rewritten in this format when it is first opened.
"""

import hashlib
import hmac
import os
import re
import secrets
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from ulter.errors import SettingsError
from ulter.ops.files import add_lines, draft_for, move_into_place, read_lines, write_atomically
from ulter.ops.workspace import Workspace

FORGOTTEN_FILE = "forgotten.txt"
KEY_FILE = "forgotten.key"
KEY_VARIABLE = "ULTER_FORGOTTEN_KEY"
HEADING = "# Erased users, whom `ulter pull` leaves out. Format 2. Commit this file, and keep forgotten.key secret."
FORMAT_1_ENTRY = re.compile("[0-9a-f]{64}")


@dataclass
class Forgotten:
    """A workspace's list, opened with its key."""

    path: Path
    key: bytes
    entries: set[str]

    @classmethod
    def open(cls, workspace: Workspace) -> "Forgotten":
        """Make the list and its key if there are none. A list whose key is missing or wrong is an error."""
        path = workspace.root / FORGOTTEN_FILE
        lines = [line.strip() for line in read_lines(path)]
        key_checks = {line for line in lines if line.startswith("key ")}
        key = _stored_key(workspace)
        if not key and not key_checks:
            key = _new_key(workspace)
        forgotten = cls(path, key.encode(), set(lines))
        key_check = forgotten._entry("key", "")
        if key_checks - {key_check}:
            raise SettingsError(
                f"{FORGOTTEN_FILE} needs the key that it was written with, or erased users would be pulled again. "
                f"Put {KEY_FILE} back, or set {KEY_VARIABLE} to its content. If it is lost, delete {FORGOTTEN_FILE} "
                "and run `ulter forget` again for each user."
            )
        bare_hashes = [line for line in lines if FORMAT_1_ENTRY.fullmatch(line)]
        if bare_hashes or not key_checks:
            protected = [line for line in lines if line.startswith(("user ", "page "))]
            protected += [forgotten._entry("user", digest) for digest in bare_hashes]
            write_atomically(path, "\n".join([HEADING, key_check, *protected, ""]))
            forgotten.entries = set(protected)
        return forgotten

    @classmethod
    def open_if_any(cls, workspace: Workspace) -> "Forgotten | None":
        return cls.open(workspace) if (workspace.root / FORGOTTEN_FILE).exists() else None

    def holds_user(self, user: str) -> bool:
        return self._entry("user", _sha256(user)) in self.entries

    def holds_page(self, impression: str) -> bool:
        return self._entry("page", _sha256(impression)) in self.entries

    def add(self, users: Iterable[str], impressions: Iterable[str]) -> None:
        entries = [self._entry("user", _sha256(user)) for user in users]
        entries += [self._entry("page", _sha256(impression)) for impression in impressions]
        add_lines(self.path, sorted(entries))
        self.entries.update(entries)

    def _entry(self, kind: str, digest: str) -> str:
        """One line of the list, for the SHA-256 of an id."""
        code = hmac.digest(self.key, f"{kind} {digest}".encode(), "sha256")
        return f"{kind} {code.hex()}"


def protect_bare_hashes(workspace: Workspace) -> None:
    """Migrate a list in format 1, which gives ids away. One in format 2 needs no key until something is pulled."""
    lines = read_lines(workspace.root / FORGOTTEN_FILE)
    if any(FORMAT_1_ENTRY.fullmatch(line.strip()) for line in lines):
        Forgotten.open(workspace)


def _sha256(text: str) -> str:
    return hashlib.sha256(text.encode(errors="replace")).hexdigest()


def _stored_key(workspace: Workspace) -> str:
    key = os.environ.get(KEY_VARIABLE) or "".join(read_lines(workspace.root / KEY_FILE))
    return key.strip()


def _new_key(workspace: Workspace) -> str:
    """Make a key, in a file that git ignores and only its owner can read."""
    add_lines(workspace.root / ".gitignore", [f"/{KEY_FILE}"])
    key = secrets.token_hex(32)
    with draft_for(workspace.root / KEY_FILE) as draft:
        draft.chmod(0o600)
        draft.write_text(key + "\n")
        move_into_place(draft, workspace.root / KEY_FILE)
    return key
