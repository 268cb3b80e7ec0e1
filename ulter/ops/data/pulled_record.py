"""`ulter pull` with ULTER_STREAM: the replicas' record, from the stream into data/clicks/served/.

Entries are written as drafts. One write of the journal then commits them: it names the drafts and the last entry that
they hold. Only after that are the drafts moved into place and the entries deleted. Each pull first finishes what the
journal says, so a kill at any point loses nothing and repeats nothing.
"""

import json
import shutil
import uuid
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ulter import progress
from ulter.errors import SettingsError
from ulter.ops.data.erasure import hide_drafts, leave_out
from ulter.ops.data.forgotten import Forgotten
from ulter.ops.files import move_into_place, write_atomically
from ulter.ops.shared import valkey_streams as streams
from ulter.ops.shared.in_valkey import ValkeyStore
from ulter.ops.shared.opening import valkey_store
from ulter.ops.shared.valkey_streams import BEFORE_ALL, RECORD
from ulter.ops.workspace import Workspace
from ulter.sources.record_files import new_name, stacked, table_of_bytes, write_record_file
from ulter.sources.record_format import FEEDBACK, PAGES, RECORD_FOLDER, UNSHOWN
from ulter.sources.source import Source

JOURNAL = f"{RECORD_FOLDER}/.stream.json"
DRAFTS = f"{RECORD_FOLDER}/.drafts"
PULLER = "puller"  # the key that names the one workspace that takes the record
BYTES_AT_ONCE = 128 * 2**20  # of tables in memory
# Feedback goes first, because a page without its clicks would mislead training.
KINDS = (FEEDBACK, UNSHOWN, PAGES)


class Journal(NamedTuple):
    """What has been pulled.

    Attributes:
        puller: this workspace's name for itself.
        server: the identity of the server that gave the id `until`.
        until: the last entry that is in `files`, or in earlier ones.
    """

    puller: str
    server: str | None = None
    until: str = BEFORE_ALL
    files: tuple[str, ...] = ()


def pull_record(workspace: Workspace) -> list[str]:
    """Take all that the stream holds now, and return the names of the new files. With no stream there are none."""
    store = valkey_store(workspace)
    if store is None:
        return []
    with workspace.lock("data"):
        files = RecordPull(workspace, store).run()
    for alert in store.alerts():
        progress.warn(alert)
    return [f"{RECORD_FOLDER}/{name}" for name in files]


class RecordPull:
    """One pull. Hold the workspace's data lock."""

    def __init__(self, workspace: Workspace, store: ValkeyStore) -> None:
        self._workspace = workspace
        self._store = store
        self._valkey = store.valkey
        self._drafts = workspace.own_path(DRAFTS)
        self._journal_file = workspace.own_path(JOURNAL)

    def run(self) -> list[str]:
        self._workspace.hide_from_dvc(self._drafts.name)
        self._workspace.hide_from_dvc(self._journal_file.name)
        hide_drafts(self._workspace)
        forgotten = Forgotten.open_if_any(self._workspace)
        journal = self._read_journal()
        files = self._move_drafts(journal)

        server = self._store.check_identity(journal.server)
        self._require_only_puller(journal.puller)
        if server != journal.server:
            journal = self._commit(Journal(journal.puller, server))
        streams.remove_until(self._valkey, RECORD, journal.until)

        for tables, until in self._new_tables(journal.until):
            drafts = self._write_drafts(tables, forgotten)
            journal = self._commit(journal._replace(until=until, files=drafts))
            files += self._move_drafts(journal)
            streams.remove_until(self._valkey, RECORD, until)
        return files

    def _read_journal(self) -> Journal:
        if self._journal_file.exists():
            return Journal(**json.loads(self._journal_file.read_bytes()))
        return self._commit(Journal(uuid.uuid4().hex))

    def _commit(self, journal: Journal) -> Journal:
        write_atomically(self._journal_file, json.dumps(journal._asdict()))
        return journal

    def _require_only_puller(self, puller: str) -> None:
        """A pull deletes what it takes, so one from a laptop or from a replica's own folder would lose data."""
        if self._valkey.first_value(PULLER, puller) != puller:
            raise SettingsError(
                "Another workspace pulls this stream's record, and each page can be taken only once. Run this "
                f"command there. If this workspace replaces it, first delete the key {self._valkey.key(PULLER)}."
            )

    def _new_tables(self, after: str) -> Iterator[tuple[dict[str, list[pa.Table]], str]]:
        """By kind, as many as fit in memory, with the id of the last. Entries that come meanwhile wait."""
        end = streams.last_id(self._valkey, RECORD)
        tables: dict[str, list[pa.Table]] = defaultdict(list)
        size = 0
        while end != BEFORE_ALL and after != end:
            entries = streams.entries_after(self._valkey, RECORD, after, end)
            if not entries:
                break
            for entry in entries:
                table = table_of_bytes(entry.content)
                tables[entry.label].append(table)
                size += table.nbytes
                after = entry.id
                if size > BYTES_AT_ONCE:
                    yield tables, after
                    tables = defaultdict(list)
                    size = 0
        if tables:
            yield tables, after

    def _write_drafts(
        self, tables: dict[str, list[pa.Table]], forgotten: Forgotten | None
    ) -> tuple[str, ...]:
        self._drafts.mkdir(exist_ok=True)
        drafts = []
        for kind in KINDS:
            for table in stacked(tables[kind]):
                name = new_name(kind)
                write_record_file(table, self._drafts / name, "zstd")
                drafts.append(Source(f"{RECORD_FOLDER}/{name}", self._drafts / name))
        if forgotten:
            options = self._workspace.settings.read_options()
            leave_out(forgotten, drafts, options, clicks_come_apart=True)
        return tuple(Path(draft.name).name for draft in drafts)

    def _move_drafts(self, journal: Journal) -> list[str]:
        """Move those that the journal names. The others were never committed, and their entries are still there."""
        moved = [name for name in journal.files if (self._drafts / name).exists()]
        for name in moved:
            move_into_place(self._drafts / name, self._drafts.parent / name)
        shutil.rmtree(self._drafts, ignore_errors=True)
        return moved
