"""Where the changes that `/items` took are kept, for the other workers and for the next start.

The event stream would not do: it is trimmed, `ulter forget` empties it, and it drops what it cannot write.
A store has one entry for each changed item, so it does not grow as an item changes again.
"""

import sqlite3
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from typing import NamedTuple

import msgspec

from ulter.service.catalogue.changes import Value

FILE_NAME = "items-1.sqlite"  # with the format's version
READ_AT_ONCE = 2000  # items; a writer waits for so many
LOCK_SECONDS = 30
SCHEMA = """
    CREATE TABLE IF NOT EXISTS items (
        serial INTEGER PRIMARY KEY AUTOINCREMENT, doc_id TEXT NOT NULL UNIQUE, fields TEXT NOT NULL
    )
"""
# Replacing a row gives it a new serial number, by which readers find it.
MERGE = """
    INSERT OR REPLACE INTO items (doc_id, fields)
    VALUES (:doc_id, json_patch(coalesce((SELECT fields FROM items WHERE doc_id = :doc_id), '{}'), :fields))
"""


class StoredItem(NamedTuple):
    """By field: its changed value, and the value that the tables gave it when that change came."""

    doc_id: str
    fields: dict[str, tuple[Value, Value]]
    serial: int = 0


class ItemStore(ABC):
    """Any process may call it. A failure is an OSError, or a PassingError from a server."""

    @abstractmethod
    def send(self, items: Sequence[StoredItem]) -> None:
        """All of them are stored, or else none is."""

    @abstractmethod
    def read(self, after: int) -> Iterator[list[StoredItem]]:
        """The items that have changed since this serial number, in that order, some at a time."""

    @abstractmethod
    def keep_only(self, items: Sequence[StoredItem], tables_changed: int) -> None:
        """Leave these items with only the fields that they have here, unless they have changed again.

        `tables_changed` is when the tables that overtook the others were written, in nanoseconds since 1970.
        """


class WorkspaceItemStore(ItemStore):
    """An SQLite file, which the first change makes."""

    def __init__(self, folder: Path) -> None:
        self._path = folder / FILE_NAME

    def send(self, items: Sequence[StoredItem]) -> None:
        rows = [{"doc_id": item.doc_id, "fields": _as_json(item.fields)} for item in items]
        self._path.parent.mkdir(parents=True, exist_ok=True)
        with self._transaction() as database:
            database.executemany(MERGE, rows)

    def read(self, after: int) -> Iterator[list[StoredItem]]:
        query = "SELECT doc_id, fields, serial FROM items WHERE serial > ? ORDER BY serial LIMIT ?"
        decode = msgspec.json.Decoder(dict[str, tuple[Value, Value]]).decode
        while self._path.exists():
            with self._transaction() as database:
                rows = database.execute(query, (after, READ_AT_ONCE)).fetchall()
            if not rows:
                return
            items = [StoredItem(doc_id, decode(fields), serial) for doc_id, fields, serial in rows]
            yield items
            after = items[-1].serial

    def keep_only(self, items: Sequence[StoredItem], tables_changed: int) -> None:
        rows = [(_as_json(item.fields), item.serial) for item in items]
        with self._transaction() as database:
            database.executemany("UPDATE items SET fields = ? WHERE serial = ?", rows)

    @contextmanager
    def _transaction(self) -> Iterator[sqlite3.Connection]:
        try:
            with closing(sqlite3.connect(self._path, LOCK_SECONDS)) as database, database:
                database.execute(SCHEMA)
                yield database
        except sqlite3.Error as error:
            raise OSError(
                f"{self._path.name}, which holds the changes from /items: {error}"
            ) from error


def _as_json(fields: dict[str, tuple[Value, Value]]) -> str:
    return msgspec.json.encode(fields).decode()
