"""Every data version that a workspace can reach, in DVC's cache and on its remote, to read, add to and delete from."""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from ulter.errors import DataError
from ulter.ops.data import versioning
from ulter.ops.workspace import Workspace, role_of
from ulter.sources.source import Source
from ulter.sources.tables.batches import is_stray

Listing = dict[str, str]  # by a file's name in the workspace, its hash


def is_data(name: str) -> bool:
    """DVC's cache may also hold folders of the team's own."""
    try:
        return role_of(name) is not None and not is_stray(Path(name))
    except DataError:
        return False


class Archive:
    def __init__(self, repo: Any) -> None:
        self.repo, self.has_remote = repo, bool(repo.config["core"].get("remote"))

    def fetch(self, versions: Iterable[str]) -> None:
        """Bring back what only the remote still has of these."""
        for version in self._on_remote(versions):
            versioning.transfer(self.repo, "pull", [version])
            listed = versioning.listing(self.repo, version).values()
            versioning.transfer(
                self.repo, "pull", self._on_remote(own for own in listed if not self.path(own).exists())
            )

    def _on_remote(self, digests: Iterable[str]) -> list[str]:
        if not self.has_remote:
            return []
        with versioning.reaching_remote(self.repo, "list"):
            remote = self.repo.cloud.get_remote_odb()
            return [digest for digest in set(digests) if remote.exists(digest)]

    def path(self, digest: str) -> Path:
        return versioning.object_path(self.repo, digest)

    def digests(self) -> list[str]:
        return sorted(self.repo.cache.local.all())

    def folders(self) -> dict[str, Listing]:
        """Every folder in the cache, the team's own too."""
        named = (digest for digest in self.digests() if digest.endswith(".dir"))
        return {own: versioning.listing(self.repo, own) for own in named if versioning.is_intact(self.repo, own)}

    def versions(self) -> dict[str, Listing]:
        return {digest: own for digest, own in self.folders().items() if any(map(is_data, own))}

    def files(self) -> list[Source]:
        """Each stored file once, under a name that it had."""
        names = {digest: name for own in self.versions().values() for name, digest in own.items() if is_data(name)}
        return [
            Source(name, path, digest=digest) for digest, name in names.items() if (path := self.path(digest)).exists()
        ]

    def add_file(self, path: Path, ending: str = "") -> str:
        target = self.path(digest := versioning.hash_of(path) + ending)
        target.parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(path, partial := target.with_suffix(".tmp"))
        partial.replace(target)
        return digest

    def add_version(self, listing: Listing, scratch: Path) -> str:
        """Under the hash that DVC itself would give it."""
        entries = [{"md5": listing[name], "relpath": name.removeprefix("data/")} for name in sorted(listing)]
        (path := scratch / "listing").write_text(json.dumps(entries, sort_keys=True))
        return self.add_file(path, ".dir")

    def share(self, replacements: dict[str, str]) -> None:
        """Send the remote a new version for each old one that it has."""
        for old in self._on_remote(replacements):
            listed = versioning.listing(self.repo, new := replacements[old]).values()
            versioning.transfer(self.repo, "push", [new, *(digest for digest in listed if self.path(digest).exists())])

    def delete(self, digests: Collection[str]) -> None:
        """In this order, and from the remote first: what is still here tells a second try what is left to do."""
        for digest in digests:
            if self._on_remote([digest]):
                with versioning.reaching_remote(self.repo, "delete"):
                    self.repo.cloud.get_remote_odb().delete(digest)
            self.path(digest).unlink(missing_ok=True)


@contextmanager
def archive_of(workspace: Workspace) -> Iterator[Archive]:
    with versioning.repository(workspace) as repo:
        yield Archive(repo)
