"""Which data versions are this workspace's own, and which other workspaces say that they need.

A DVC cache or remote may be shared, and nothing in it says whose an object is. So each workspace lists the versions
that it has recorded, and leaves a claim in every shared store that names the versions behind its models. Two
workspaces that record the same files get the same version, and the claims keep one from deleting it under the other.
"""

import io
from collections.abc import Iterable
from typing import Protocol

from ulter.ops.files import add_lines, read_lines
from ulter.ops.workspace import Workspace

RECORDED_FILE = "mlruns/data-versions.txt"
CLAIMS_FOLDER = "ulter-claims"


class FileSystem(Protocol):
    """What is used here of DVC's file systems."""

    def join(self, *parts: str) -> str: ...
    def parent(self, path: str) -> str: ...
    def name(self, path: str) -> str: ...
    def exists(self, path: str) -> bool: ...
    def find(self, path: str) -> Iterable[str]: ...
    def makedirs(self, path: str, *, exist_ok: bool) -> None: ...
    def cat_file(self, path: str) -> bytes: ...
    def put_file(self, content: io.BytesIO, path: str, *, size: int) -> None: ...


class Store(Protocol):
    """DVC's cache or its remote. `path` is its folder files/md5."""

    fs: FileSystem
    path: str

    def all(self) -> Iterable[str]: ...
    def oid_to_path(self, digest: str) -> str: ...
    def delete(self, digest: str) -> None: ...


def note_recorded(workspace: Workspace, versions: Iterable[str]) -> None:
    add_lines(workspace.root / RECORDED_FILE, list(versions))


def recorded(workspace: Workspace) -> set[str]:
    """The data versions that this workspace has recorded."""
    return set(read_lines(workspace.root / RECORDED_FILE))


def write_claim(store: Store, owner: str, versions: Iterable[str]) -> None:
    """Replace this owner's claim."""
    folder = _claims_folder(store)
    content = "".join(f"{version}\n" for version in sorted(versions)).encode()
    store.fs.makedirs(folder, exist_ok=True)
    path = store.fs.join(folder, owner)
    store.fs.put_file(io.BytesIO(content), path, size=len(content))


def claimed_by_others(store: Store, owner: str | None) -> set[str]:
    """The data versions that any other owner's claim in this store names."""
    folder = _claims_folder(store)
    if not store.fs.exists(folder):
        return set()
    versions: set[str] = set()
    for path in store.fs.find(folder):
        if store.fs.name(path) != owner:
            versions.update(store.fs.cat_file(path).decode().split())
    return versions


def _claims_folder(store: Store) -> str:
    top = store.fs.parent(store.fs.parent(store.path))
    return store.fs.join(top, CLAIMS_FOLDER)
