"""The catalogue of `ulter serve`: a workspace's feature tables and the changes from `/items`, kept up to date."""

import logging
import threading
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ulter.errors import DataError, PassingError, SettingsError
from ulter.ops.shared.in_workspace import FOLDER
from ulter.ops.shared.opening import valkey_store
from ulter.ops.workspace import ROLES, Workspace
from ulter.service.catalogue.catalogue import Catalogue
from ulter.service.catalogue.changes import ItemChange
from ulter.service.catalogue.store import ItemStore, StoredItem, WorkspaceItemStore
from ulter.service.catalogue.tables import read_tables
from ulter.service.catalogue.valkey_store import ValkeyItemStore
from ulter.sources.events.items import item_table, read_updates
from ulter.sources.formats import FORMATS_WITH_ITEMS
from ulter.sources.record_format import RECORD_FOLDER, is_recorded
from ulter.sources.schema import ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables.batches import is_stray

LOGGER = logging.getLogger("ulter.service")


class FileState(NamedTuple):
    """Enough to notice that a file has changed."""

    source: Source
    size: int
    changed: int

    @classmethod
    def of(cls, source: Source) -> "FileState":
        assert source.path
        about = source.path.stat()
        return cls(source, about.st_size, about.st_mtime_ns)


class Inputs(NamedTuple):
    """All that the catalogue's tables are made from."""

    options: ReadOptions
    tables: list[FileState]
    events: list[FileState]  # of a format that has item events

    @property
    def changed(self) -> int:
        """When the newest file was written, in nanoseconds since 1970."""
        return max((file.changed for file in self.tables + self.events), default=0)


class WorkspaceCatalogue:
    """One thread calls `look` now and then, and one calls `catch_up` often. Any may call `change`.

    Of a change and a table, the one that changed a value last wins. So a change holds until a table gives that field
    of that item another value than it gave when the change came.

    Attributes:
        current: the catalogue to serve with. It is replaced as a whole when the tables change.
        failure: why the files as they are now cannot be used, if they cannot.
    """

    def __init__(self, workspace: Workspace) -> None:
        self.current = Catalogue()
        self.failure: str | None = None
        self._root = workspace.root
        self._store = _item_store(workspace)
        self._serial = 0  # of the last stored change that `current` has
        self._seen: Inputs | None = None
        self._tried: Inputs | None = None
        self._reading_failure: str | None = None
        self._updates: dict[FileState, pa.Table] = {}
        self._reading = threading.Lock()
        self._applying = threading.Lock()
        self.look(at_once=True)
        self.catch_up()

    def look(self, *, at_once: bool = False) -> None:
        """Read the files again if they have changed and then stood still, since one may be half written."""
        with self._reading:
            try:
                inputs = self._inputs()
                has_stood_still = inputs == self._seen
                self._seen = inputs
                if inputs != self._tried and (has_stood_still or at_once):
                    self._read(inputs)
                failure = self._reading_failure
            except (DataError, SettingsError, OSError) as error:
                failure = str(error)
            if failure and failure != self.failure:
                LOGGER.error("The catalogue stays as it was. %s", failure)
            self.failure = failure

    def catch_up(self) -> None:
        """Take in the changes that any worker has stored."""
        with self._applying:
            for items in self._store.read(self._serial):
                self.current.apply(map(_change_of, items))
                self._serial = items[-1].serial

    def change(self, rows: Sequence[object]) -> None:
        """Check these items and store them. This worker serves them at once."""
        # A change must be set against the tables as they are on disk, or their next reading would undo it.
        self.look(at_once=True)
        catalogue = self.current
        changes = catalogue.checked(rows)
        names = {name for change in changes for name in change.fields}
        in_tables = catalogue.in_tables([change.doc_id for change in changes], names)
        items = []
        for row, (doc_id, fields) in enumerate(changes):
            both = {normalise(name): (own, in_tables[name][row]) for name, own in fields.items()}
            items.append(StoredItem(doc_id, both))
        self._store.send(items)
        with suppress(PassingError):  # they are stored, and the next `catch_up` brings them
            self.catch_up()

    def _inputs(self) -> Inputs:
        options = Workspace(self._root).settings.read_options()  # a new one reads them afresh
        events = self._files("clicks") if options.format in FORMATS_WITH_ITEMS else []
        return Inputs(options, self._files("features"), events)

    def _files(self, role: str) -> list[FileState]:
        """Those that `Workspace.sources` gives, less the record's. That walks all of data/, which takes too long."""
        prefixes = tuple(prefix for prefix, own in ROLES.items() if own == role)
        waiting = [
            top for top in self._root.glob("data/*") if top.name.lower().startswith(prefixes)
        ]
        files = []
        while waiting:
            path = waiting.pop()
            name = path.relative_to(self._root)
            if is_stray(name) or name == Path(RECORD_FOLDER) or is_recorded(path.name):
                continue
            if path.is_file():
                files.append(FileState.of(Source(name.as_posix(), path)))
            elif path.is_dir() and not path.is_symlink():
                waiting += path.iterdir()
        return sorted(files, key=lambda file: file.source.name)

    def _read(self, inputs: Inputs) -> None:
        """Files that cannot be read are not tried again until they change."""
        options = inputs.options
        if self._tried and self._tried.options != options:
            self._updates = {}
        self._tried = inputs
        try:
            sources = [file.source for file in inputs.tables] + self._item_events(inputs)
            catalogue = Catalogue(read_tables(sources, options), options.categorical)
            self._take_up(catalogue, inputs.changed)
            self._reading_failure = None
        except PassingError:
            self._tried = None  # the files are not at fault
            raise
        except (DataError, SettingsError, OSError) as error:
            self._reading_failure = str(error)

    def _take_up(self, catalogue: Catalogue, tables_changed: int) -> None:
        """Serve new tables, once they have the stored changes. Those that come meanwhile are all newer than they."""
        serial = 0
        for items in self._store.read(0):
            catalogue.apply(map(_change_of, self._still_newest(items, catalogue, tables_changed)))
            serial = items[-1].serial
        with self._applying:
            for items in self._store.read(serial):
                catalogue.apply(map(_change_of, items))
                serial = items[-1].serial
            self.current, self._serial = catalogue, serial

    def _item_events(self, inputs: Inputs) -> list[Source]:
        """The table that training makes of them, if there are any. Only new files are parsed."""
        options = inputs.options
        known = self._updates
        self._updates = {}
        for file in inputs.events:
            parse = FORMATS_WITH_ITEMS[options.format].parse
            is_known = file in known
            self._updates[file] = (
                known[file] if is_known else read_updates(file.source, parse, options)
            )
        if not self._updates:
            return []
        items, _ = item_table(pa.concat_tables(self._updates.values()), options)
        return [] if items is None else [Source("the item events", table=items)]

    def _still_newest(
        self, items: list[StoredItem], catalogue: Catalogue, tables_changed: int
    ) -> list[StoredItem]:
        """The items without the changes that the tables have overtaken, which also leave the store."""
        names = {name for item in items for name in item.fields}
        in_tables = catalogue.in_tables([item.doc_id for item in items], names)
        kept = []
        for row, item in enumerate(items):
            fields = {
                name: (value, in_tables_then)
                for name, (value, in_tables_then) in item.fields.items()
                if in_tables[name][row] in (None, in_tables_then)
            }
            kept.append(item._replace(fields=fields))
        overtaken = [own for own, item in zip(kept, items, strict=True) if own != item]
        if overtaken:
            self._store.keep_only(overtaken, tables_changed)
        return kept


def _item_store(workspace: Workspace) -> ItemStore:
    shared = valkey_store(workspace)
    if shared:
        return ValkeyItemStore(shared.valkey)
    return WorkspaceItemStore(workspace.own_path(FOLDER))


def _change_of(item: StoredItem) -> ItemChange:
    return ItemChange(item.doc_id, {name: value for name, (value, _) in item.fields.items()})
