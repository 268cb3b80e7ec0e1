"""`ulter forget`: erase users from data/, from this workspace's data versions, and from what was made of them.

Nothing is deleted until its replacement is in place, and the files that name the users go last. So after a kill, the
same command finds all that is left to do.
"""

import shutil
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ulter.errors import DataError, SettingsError, count_of
from ulter.export.judgment_lists import is_label_file
from ulter.logs.screening import shared_spellings
from ulter.ops.data import versioning
from ulter.ops.data.archive import Archive, archive_of
from ulter.ops.data.erasure import Traces, hide_drafts, is_linked, rewrite, sifted
from ulter.ops.data.forgotten import Forgotten
from ulter.ops.data.pulled_record import JOURNAL, pull_record
from ulter.ops.data.pulling import DRAFTS
from ulter.ops.files import DRAFT_ENDING
from ulter.ops.registry.registry import ERASED, Registry
from ulter.ops.shared.opening import every_store, has_stream
from ulter.ops.visitor_file import forget_visitors
from ulter.ops.workspace import Workspace
from ulter.sources.owners import id_parts, plain_id, users_in_log
from ulter.sources.schema import composed
from ulter.sources.source import Source

ABANDONED_AFTER_SECONDS = 60  # a running service renames its draft within a second


@dataclass(frozen=True)
class ErasurePlan:
    """What an erasure will change. It holds no user's id and no query, so it may be shown and logged."""

    people: int  # how many of the ids were found
    records: dict[str, int]  # by file in data/, how many go
    queries: int  # that only they made
    data_versions: list[str]
    model_versions: list[int]
    remote: bool
    out_of_reach: list[str]  # sentences that say where they stay


def forget(
    workspace: Workspace, users: Sequence[str], approve: Callable[[ErasurePlan], bool]
) -> tuple[ErasurePlan, bool]:
    """Erase these users if `approve` agrees. Returns the plan, and whether it was carried out.

    It is an error if the users are still there afterwards.
    """
    users = [plain_id(composed(user).strip()) for user in users]
    shared = set(users) & {"", *shared_spellings()}
    if shared:
        raise SettingsError(
            f"{min(shared)!r} stands for everyone whose id is unknown, and not for one user."
        )
    with workspace.lock("run"), workspace.lock("data"):
        pull_record(workspace)  # so that the stream's record is erased like any other
        with archive_of(Registry(workspace)) as archive:
            erasure = Erasure(archive, users)
            if not approve(erasure.plan):
                return erasure.plan, False
            erasure.carry_out()
        pull_record(workspace)  # what has come meanwhile, which now leaves them out
        for store in every_store(workspace):
            store.purge()
        erasure.check()
        if (workspace.root / "data.dvc").exists() and workspace.sources("clicks"):
            versioning.record(workspace)
    return erasure.plan, True


class Erasure:
    """The erasure of some users. Making one finds what there is to erase, and nothing changes until `carry_out`."""

    def __init__(self, archive: Archive, users: Sequence[str]) -> None:
        self.archive = archive
        self.workspace = archive.workspace
        self.users = set(users)
        self.options = self.workspace.settings.read_options()
        self.listings = archive.versions()
        self.models = [version for version in archive.registry.versions() if version.is_ours]

        current = self._current_files()
        stored = self._stored_files()
        self.traces = Traces(self._is_theirs)
        self.traces.gather([*current, *stored], self.options)
        if not self.traces.people:
            self._require_findable(any_files=bool(current))

        records = {source: self._count_records(source) for source in (*current, *stored)}
        touched = [source for source in current if records[source]]
        self.linked = [source for source in touched if is_linked(self.workspace, source.name)]
        self.current = [source for source in touched if source not in self.linked]
        self.stored = [source for source in stored if records[source]]

        digests = {source.digest for source in self.stored}
        changed = [
            version for version, listing in self.listings.items() if digests & set(listing.values())
        ]
        self.plan = ErasurePlan(
            people=len({plain_id(user) for user in self.traces.people}),
            records={source.name: records[source] for source in self.current},
            queries=len(self.traces.queries),
            data_versions=changed,
            model_versions=[
                version.number for version in self.models if version.tags["data_version"] in changed
            ],
            remote=archive.has_remote,
            out_of_reach=self._out_of_reach(),
        )

    def carry_out(self) -> None:
        """Store clean data versions first, point the models at them, and only then delete."""
        archive = self.archive
        Forgotten.open(self.workspace).add(self.users, self.traces.impressions)
        # The file goes first, as a running service reads it again when the stream is emptied.
        for store in every_store(self.workspace):
            forget_visitors(store, {*self.users, *self.traces.people})
            store.empty_events()
        hide_drafts(self.workspace)
        replacements = self._rewritten_versions()
        archive.share(replacements)
        for version in self.models:
            new = replacements.get(version.tags["data_version"])
            if new:
                archive.registry.tag(version.number, {"data_changed": ERASED, "data_version": new})
        archive.claim()
        self._remove_derived_files()
        # The files that name the users go last, since a second try needs them to find the rest.
        for names_them in (False, True):
            for source in self._of_kind(self.current, names_them=names_them):
                assert source.path
                archive.delete_cached_copy(source.path)
                rewrite(source, self.options, self.traces.stays)
            stored = self._of_kind(self.stored, names_them=names_them)
            archive.delete([source.digest for source in stored if source.digest])
        archive.delete(replacements)

    def _of_kind(self, sources: list[Source], *, names_them: bool) -> list[Source]:
        """The files that name one of the users, or those that hold only their other traces."""
        return [source for source in sources if (source.path in self.traces.named_in) == names_them]

    def check(self) -> None:
        """Look again, also with the reader that training uses, and fail if they are still anywhere."""
        places = self.plan.out_of_reach
        if not places:
            try:
                users = users_in_log(self.workspace.sources("clicks"), self.options)
                places = [
                    f"{name} still names them."
                    for name, ids in users
                    if any(map(self._is_theirs, ids))
                ]
            except (DataError, SettingsError) as error:
                places = [f"The log cannot be read again to check. {error}"]
        if places:
            headline = "Everything within reach was erased, but the work is not complete."
            raise DataError(" ".join([headline, *places]))

    def _is_theirs(self, user: str) -> bool:
        return plain_id(user) in self.users

    def _count_records(self, source: Source) -> int:
        """How many of a file's records would be erased."""
        return sifted(source, self.options, self.traces.stays).dropped

    def _current_files(self) -> list[Source]:
        """The files in data/. A link to another of them is left out, as that one is rewritten under its own name."""
        sources = [
            source
            for role in ("clicks", "features", "judgments")
            for source in self.workspace.sources(role)
        ]
        real = {source.path for source in sources if not is_linked(self.workspace, source.name)}
        return [
            own
            for own in sources
            if own.path and (own.path in real or own.path.resolve() not in real)
        ]

    def _stored_files(self) -> list[Source]:
        """The files of this workspace's data versions, in DVC's cache."""
        sources = self.archive.files(self.listings.values())
        self.archive.fetch(source.digest for source in sources if source.digest)
        return [source for source in sources if source.path and source.path.exists()]

    def _require_findable(self, *, any_files: bool) -> None:
        """Refuse to report that nobody was found, if nobody could have been."""
        if any_files and not self.traces.any_user_named:
            raise SettingsError(
                "No record in data/ has a user id, so nobody can be found. If a column holds one, map it:\n"
                '  [columns]\n  user_id = "your_name"'
            )
        columns = self.options.id_parts.get("user_id", ())
        all_whole = all(len(id_parts(user)) == len(columns) for user in self.users)
        if len(columns) > 1 and not all_whole:
            raise SettingsError(
                f"A user's id has {len(columns)} parts here. Give it whole, as '{'|'.join(columns)}'."
            )

    def _out_of_reach(self) -> list[str]:
        """A sentence for each place where their records will stay."""
        places = [
            f"{source.name} holds their records behind a link, and ulter changes nothing through a link."
            for source in self.linked
        ]
        for folder in versioning.linked_folders(self.workspace):
            places.append(f"{folder} is a link to a folder, which was not searched.")
        if (self.workspace.root / JOURNAL).exists() and not has_stream():
            places.append(
                "This workspace pulls from replicas, which were not reached. Set ULTER_STREAM and run this again, "
                f"or delete {JOURNAL} if they are gone."
            )
        shared = [
            source for source in self.stored if source.digest in self.archive.needed_by_others
        ]
        if shared:
            places.append(
                f"Their records stay in {count_of(len(shared), 'DVC object')} that another folder or workspace "
                f"also refers to, such as {shared[0].digest} ({shared[0].name}). Erase them there too."
            )
        return places

    def _rewritten_versions(self) -> dict[str, str]:
        """Store a copy without their records of each data version that has any. Returns the new hash by the old."""
        scratch = self.workspace.private("scratch")
        draft = scratch / "sifted"
        new_digests = {}
        for source in self.stored:
            counts = sifted(source, self.options, self.traces.stays, draft)
            new_digests[source.digest] = self.archive.add_file(draft) if counts.kept else ""
        versions = {}
        for version in self.plan.data_versions:
            listing = {
                name: new_digests.get(digest, digest)
                for name, digest in self.listings[version].items()
            }
            not_empty = {name: digest for name, digest in listing.items() if digest}
            versions[version] = self.archive.add_version(not_empty, scratch)
        return versions

    def _remove_derived_files(self) -> None:
        """Delete what ulter made from the data and can make again, and the drafts that a killed ulter left."""
        workspace = self.workspace
        for folder in (".ulter/cache", ".ulter/scratch", DRAFTS):
            if not is_linked(workspace, folder):
                shutil.rmtree(workspace.root / folder, ignore_errors=True)
        data = workspace.root / "data"
        files = [
            path for path in workspace.root.glob("exports/labels/*") if is_label_file(path.name)
        ]
        files += data.rglob(f".*{DRAFT_ENDING}")
        files += filter(_is_abandoned, data.rglob(".ulter-*.parquet.partial"))
        for path in files:
            if not is_linked(workspace, path.relative_to(workspace.root).as_posix()):
                path.unlink(missing_ok=True)


def _is_abandoned(draft: Path) -> bool:
    try:
        return time.time() - draft.stat().st_mtime > ABANDONED_AFTER_SECONDS
    except FileNotFoundError:
        return False
