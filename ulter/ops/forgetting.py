"""`ulter forget`: erase users from data/, from every data version within reach, and from what was made of them.

Nothing is deleted until its replacement is in place, and the files that name the users go last. So after a kill, the
same command finds all that is left to do.
"""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ulter.errors import SettingsError
from ulter.logs.screening import shared_spellings
from ulter.ops.data import versioning
from ulter.ops.data.archive import Archive, archive_of
from ulter.ops.data.erasure import FORGOTTEN_FILE, Traces, has_records, mark_of, one_of, rewrite, sifted
from ulter.ops.files import add_lines
from ulter.ops.registry.registry import ERASED, Registry
from ulter.ops.workspace import Workspace
from ulter.sources.schema import composed
from ulter.sources.source import Source

DERIVED = (".ulter/cache", ".ulter/scratch", "exports/labels")  # made from the data, and made again at need


@dataclass(frozen=True)
class Plan:
    """It holds no user's id and no query, so it may be shown and logged."""

    records: dict[str, int]  # by file in data/, how many go
    queries: int  # that only they made
    data_versions: list[str]
    model_versions: list[int]
    remote: bool


def forget(workspace: Workspace, users: Sequence[str], approve: Callable[[Plan], bool]) -> tuple[Plan, bool]:
    """The plan, and whether it was approved and carried out."""
    users = [composed(user).strip() for user in users]
    if shared := set(users) & {"", *shared_spellings()}:
        raise SettingsError(f"{min(shared)!r} stands for everyone whose id is unknown, and not for one user.")
    with workspace.lock("run"), workspace.lock("data"):
        with archive_of(workspace) as archive:
            erasure = Erasure(workspace, Registry(workspace), archive, users)
            if not approve(erasure.plan):
                return erasure.plan, False
            erasure.carry_out()
        if (workspace.root / "data.dvc").exists() and any((workspace.root / "data").rglob("*.*")):
            versioning.record(workspace)
    return erasure.plan, True


class Erasure:
    def __init__(self, workspace: Workspace, registry: Registry, archive: Archive, users: Sequence[str]) -> None:
        self.workspace, self.registry, self.archive, self.users = workspace, registry, archive, users
        self.options = workspace.settings.read_options()
        self.models = [version for version in registry.versions() if version.is_ours]
        archive.fetch(version.tags["data_version"] for version in self.models)
        current = [source for role in ("clicks", "features", "judgments") for source in workspace.sources(role)]
        sources = [source for source in (*current, *archive.files()) if has_records(source)]
        self.traces = Traces.found_in(sources, self.options, one_of(users))

        counts = {source: sifted(source, self.options, self.traces.stays)[1] for source in sources}
        touched = sorted(
            (source for source in sources if counts[source]), key=lambda own: own.path in self.traces.named_in
        )
        self.current, self.stored = ([own for own in touched if bool(own.digest) == kind] for kind in (False, True))
        gone = {source.digest for source in self.stored}
        self.listings = archive.versions()
        changed = [version for version, listing in self.listings.items() if gone & set(listing.values())]
        self.plan = Plan(
            {source.name: counts[source] for source in self.current},
            len(self.traces.queries),
            changed,
            [version.number for version in self.models if version.tags["data_version"] in changed],
            archive.has_remote,
        )

    def carry_out(self) -> None:
        workspace = self.workspace
        add_lines(
            workspace.root / FORGOTTEN_FILE,
            ["# Hashes of erased users, whom `ulter pull` leaves out.", *map(mark_of, self.users)],
        )
        workspace.hide_from_dvc(".*.partial")
        replacements = self._rewritten_versions()
        self.archive.share(replacements)
        for version in self.models:
            if new := replacements.get(version.tags["data_version"]):
                self.registry.tag(version.number, {"data_changed": ERASED, "data_version": new})
        for name in DERIVED:
            shutil.rmtree(workspace.root / name, ignore_errors=True)
        self._remove_leftovers()
        for named in (False, True):
            for source in self.current:
                if (source.path in self.traces.named_in) == named:
                    rewrite(source, self.options, self.traces.stays)
            self.archive.delete(
                [own.digest or "" for own in self.stored if (own.path in self.traces.named_in) == named]
            )
        self.archive.delete(replacements)

    def _rewritten_versions(self) -> dict[str, str]:
        """For each version that holds such a record, one that is the same without it."""
        scratch, replaced = self.workspace.private("scratch"), {}
        for source in self.stored:
            kept, _ = sifted(source, self.options, self.traces.stays, draft := scratch / "sifted")
            replaced[source.digest] = self.archive.add_file(draft) if kept else ""
        versions = {}
        for version in self.plan.data_versions:
            listing = {name: replaced.get(digest, digest) for name, digest in self.listings[version].items()}
            versions[version] = self.archive.add_version({name: own for name, own in listing.items() if own}, scratch)
        return versions

    def _remove_leftovers(self) -> None:
        """What a killed writer left: drafts in data/, and objects in the cache that no version lists."""
        data = self.workspace.root / "data"
        for draft in [*data.rglob(".drafts/*"), *data.rglob(".*.partial")]:
            if not draft.name.startswith(".ulter-"):  # the service may be writing that one now
                shutil.rmtree(draft) if draft.is_dir() else draft.unlink()
        listed = {digest for listing in self.archive.folders().values() for digest in listing.values()}
        for digest in self.archive.digests():
            if digest not in listed and not digest.endswith(".dir") and self._names_them(self.archive.path(digest)):
                self.archive.path(digest).unlink()  # only here: on the remote it may be someone else's

    def _names_them(self, path: Path) -> bool:
        try:
            return bool(sifted(Source("data/clicks/unlisted", path), self.options, self.traces.stays)[1])
        except (ValueError, TypeError, AttributeError):
            return False  # it is no log, but some other file that the team keeps in DVC
