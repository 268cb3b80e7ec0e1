"""A workspace's own data versions, in DVC's cache and on its remote, to read, add to and delete from.

`Archive.delete` is the only code that deletes a sound DVC object. It leaves whatever someone else refers to.
"""

import json
import shutil
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path

from ulter.errors import DataError
from ulter.ops.data import ownership, versioning
from ulter.ops.data.ownership import Store
from ulter.ops.data.versioning import Listing, Repo
from ulter.ops.registry import tracking
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import role_of
from ulter.sources.source import Source
from ulter.sources.tables.batches import is_stray


def is_data(name: str) -> bool:
    """Whether ulter reads this file. A version also holds whatever else lay in data/."""
    try:
        return not is_stray(Path(name)) and role_of(name) is not None
    except DataError:
        return False


def _is_listing(digest: str) -> bool:
    """Whether a DVC object is a folder's list of files, as a data version is."""
    return digest.endswith(".dir")


class Archive:
    """The versions that this workspace recorded, and the files in them."""

    def __init__(self, repo: Repo, registry: Registry) -> None:
        self.repo = repo
        self.registry = registry
        self.workspace = registry.workspace
        self.has_remote = bool(repo.config["core"].get("remote"))
        self.cache: Store = repo.cache.local

    @cached_property
    def _remote(self) -> Store:
        remote: Store = self.repo.cloud.get_remote_odb()
        return remote

    @cached_property
    def _on_remote(self) -> set[str]:
        if not self.has_remote:
            return set()
        with versioning.reaching_remote(self.repo, "list"):
            return set(self._remote.all())

    @cached_property
    def _own(self) -> set[str]:
        """This workspace's data versions. MLflow also knows older ones, and those that another machine recorded."""
        registered = {
            version.tags["data_version"]
            for version in self.registry.versions()
            if version.is_ours and not version.copy_of
        }
        tracked = tracking.data_versions_of_runs(self.registry.client, self.workspace)
        own = ownership.recorded(self.workspace) | registered | tracked
        current = versioning.current_version(self.workspace)
        if current:
            own.add(current)
        return own

    def path(self, digest: str) -> Path:
        return versioning.object_path(self.repo, digest)

    def fetch(self, digests: Iterable[str]) -> None:
        """Bring back those of these objects that only the remote still has."""
        absent = {digest for digest in digests if not self.path(digest).exists()}
        wanted = absent & self._on_remote if absent else set()
        if wanted:
            versioning.transfer(self.repo, "pull", wanted)

    def versions(self) -> dict[str, Listing]:
        """Each of this workspace's versions that still exists, with its files."""
        self.fetch(self._own)
        intact = [
            version for version in sorted(self._own) if versioning.is_intact(self.repo, version)
        ]
        return {version: versioning.listing(self.repo, version) for version in intact}

    def files(self, listings: Iterable[Listing]) -> list[Source]:
        """Each file that ulter reads in these versions, once, under a name that it had. It may need fetching."""
        names = {
            digest: name
            for listing in listings
            for name, digest in listing.items()
            if is_data(name)
        }
        return [Source(name, self.path(digest), digest=digest) for digest, name in names.items()]

    @cached_property
    def needed_by_others(self) -> set[str]:
        """Every object that is named by another folder in the cache or remote, a claim, or another DVC file here."""
        owner = self.registry.identity()
        in_cache = set(self.cache.all())
        listings = {digest for digest in in_cache | self._on_remote if _is_listing(digest)}
        needed = listings - self._own
        needed |= versioning.other_outputs(self.repo)
        needed |= ownership.claimed_by_others(self.cache, owner)
        with versioning.reaching_remote(self.repo, "read"):
            if self.has_remote:
                needed |= ownership.claimed_by_others(self._remote, owner)
            for listing in [digest for digest in needed if _is_listing(digest)]:
                if listing in in_cache:
                    needed |= _members(self.cache, listing)
                if listing in self._on_remote:
                    needed |= _members(self._remote, listing)
        return needed

    def claim(self) -> None:
        """Tell whoever shares the cache or the remote which versions this workspace's models need."""
        owner = self.registry.identity()
        if owner is None:
            return
        versions = self.registry.data_versions_in_use()
        if not Path(self.cache.path).resolve().is_relative_to(self.workspace.root):
            ownership.write_claim(self.cache, owner, versions)
        if self.has_remote:
            with versioning.reaching_remote(self.repo, "push"):
                ownership.write_claim(self._remote, owner, versions)

    def add_file(self, path: Path) -> str:
        """Store a file in the cache, and return its hash."""
        digest = versioning.hash_of(path)
        self._store(path, digest)
        return digest

    def add_version(self, listing: Listing, scratch: Path) -> str:
        """Store a listing under the hash that DVC itself would give it."""
        entries = [
            {"md5": listing[name], "relpath": name.removeprefix("data/")}
            for name in sorted(listing)
        ]
        path = scratch / "listing"
        path.write_text(json.dumps(entries, sort_keys=True))
        version = versioning.hash_of(path) + ".dir"
        ownership.note_recorded(self.workspace, [version])
        self._own.add(version)
        self._store(path, version)
        return version

    def _store(self, path: Path, digest: str) -> None:
        target = self.path(digest)
        if not target.exists():
            target.parent.mkdir(parents=True, exist_ok=True)
            draft = target.with_suffix(".tmp")
            shutil.copyfile(path, draft)
            draft.replace(target)

    def share(self, replacements: dict[str, str]) -> None:
        """Send the remote a new version for each old one that it has."""
        for old in self._on_remote.intersection(replacements):
            new = replacements[old]
            files = [
                digest
                for digest in versioning.listing(self.repo, new).values()
                if self.path(digest).exists()
            ]
            versioning.transfer(self.repo, "push", [new, *files])

    def delete_cached_copy(self, path: Path) -> None:
        """Delete the cache's copy of a file in data/. A killed run may have made one that no version lists."""
        digest = versioning.hash_of(path)
        if digest not in self._on_remote:
            self.delete([digest])

    def delete(self, digests: Collection[str]) -> int:
        """Delete these objects in this order, unless others need them. Returns the bytes freed in the cache.

        The remote's copy goes first, so that what is still here tells a second try what is left to do.
        """
        freed = 0
        for digest in digests:
            if digest in self.needed_by_others:
                continue
            if digest in self._on_remote:
                with versioning.reaching_remote(self.repo, "delete"):
                    self._remote.delete(digest)
                self._on_remote.remove(digest)
            path = self.path(digest)
            if path.exists():
                freed += path.stat().st_size
                path.unlink()
        return freed


def _members(store: Store, listing: str) -> set[str]:
    """The files of someone else's folder. A listing that is cut short names none that DVC could find."""
    try:
        entries = json.loads(store.fs.cat_file(store.oid_to_path(listing)))
    except ValueError:
        return set()
    return {entry["md5"] for entry in entries if "md5" in entry}


@contextmanager
def archive_of(registry: Registry) -> Iterator[Archive]:
    with versioning.repository(registry.workspace) as repo:
        yield Archive(repo, registry)


def claim_data(registry: Registry) -> None:
    """Tell whoever shares DVC's cache or remote which data this registry's models need."""
    with archive_of(registry) as archive:
        archive.claim()
