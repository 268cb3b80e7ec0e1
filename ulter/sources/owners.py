"""Whose each record of a file is, and when it was made, as the log's own reader understands it."""

import itertools
import re
import tempfile
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array
from ulter.sources.batch import Batch
from ulter.sources.events.json_events import MISSHAPEN, Record, as_text
from ulter.sources.events.staging import Action, Request, Update
from ulter.sources.events.stream import EventFormat
from ulter.sources.events.two_tables import holds_impressions
from ulter.sources.formats import FORMATS, as_tables
from ulter.sources.log_format import Tables, WorkFolder
from ulter.sources.record_format import FEEDBACK, is_recorded
from ulter.sources.schema import NO_TIME, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables import values
from ulter.sources.tables.batches import with_partitions
from ulter.sources.tables.click_table import parse_clicks
from ulter.sources.tables.mapped import mapped_batches, with_ids
from ulter.sources.tables.times import times

# Every field in which a known format of events names the visitor, without its underscores.
VISITOR_FIELDS = {
    "userid",
    "clientid",
    "user",
    "userpseudoid",
    "usertoken",
    "authenticatedusertoken",
}
# These describe a result, so a user in them is its seller or its subject.
RESULT_FIELDS = {"object", "items", "objectdata", "features"}


class Keys(NamedTuple):
    """A value for each of some records. An id is "" where the record has none."""

    # A record may name its user in several ways, such as by cookie and by account.
    users: list[Array]
    impression: Array
    query: Array
    time: Array  # NO_TIME if it has none, or was not asked for
    is_page: Array  # whether it says what was shown, and not only what became of it
    # Only the service's record has these. A purchase there may name only its session, and a refund only its order.
    session: Array | None = None
    order: Array | None = None

    @property
    def names_a_user(self) -> Array:
        named = np.zeros(len(self.impression), bool)
        for ids in self.users:
            named |= ids != ""
        return named


class _EventKeys(NamedTuple):
    """The keys of one event, apart from its users."""

    impression: str = ""
    query: str = ""
    time: str | None = None
    is_page: bool = False
    is_about_an_item: bool = False


def among(ids: Array, wanted: set[str]) -> Array:
    """Which of the ids are wanted."""
    return pd.Series(ids, dtype=object).isin(wanted).to_numpy()


def id_parts(user: str) -> list[str]:
    """An id that is made of several columns has a bar between them, and a backslash before any other."""
    return re.split(r"(?<!\\)\|", user)


def plain_id(user: str) -> str:
    """7.0 is 7: pandas saves whole numbers so once one of them is missing."""
    return "|".join(re.sub(r"^(-?\d+)\.0+$", r"\1", part) for part in id_parts(user))


@dataclass(frozen=True)
class KeyReader:
    """Reads the keys of one file's records."""

    source: Source
    options: ReadOptions
    is_log: bool  # and no table of features or judgments
    timed: bool

    @property
    def events(self) -> EventFormat | None:
        log_format = FORMATS[self.options.format]
        return log_format if self.is_log and isinstance(log_format, EventFormat) else None

    def of_table(self, table: pa.Table) -> Keys:
        """The keys of each row."""
        options = self.options
        batch = self._batch(with_partitions(table, self.source))
        keys = Keys(
            users=self._users(batch, _column(batch, options.their_name("user_id"), "user_id")),
            impression=_ids(
                batch, _column(batch, options.their_name("impression_id"), "impression_id")
            ),
            query=_ids(
                batch,
                _column(batch, options.their_name("query_id"), "query_id", "query", "query_text"),
            ),
            time=self._times(batch, _column(batch, options.their_name("timestamp"))),
            is_page=np.full(len(table), self._lists_pages()),
        )
        if not is_recorded(self.source.name):
            return keys
        return keys._replace(
            session=_ids(batch, _column(batch, "session_id")),
            order=_ids(batch, _column(batch, "order_id")),
        )

    def of_records(self, records: Sequence[Record]) -> Keys:
        """The keys of each JSON object."""
        if self.events is None:
            return self.of_table(_text_table(records))
        keys = [self._of_event(self.events, record) for record in records]
        visitors = [
            {} if own.is_about_an_item else record
            for record, own in zip(records, keys, strict=True)
        ]
        stamps = pa.table({"timestamp": pa.array([own.time for own in keys], pa.string())})
        return Keys(
            users=self._event_users(visitors),
            impression=np.array([own.impression for own in keys], object),
            query=np.array([own.query for own in keys], object),
            time=self._times(self._batch(stamps), "timestamp"),
            is_page=np.array([own.is_page for own in keys], bool),
        )

    def _batch(self, table: pa.Table) -> Batch:
        return with_ids(
            Batch(self.source.name, table, np.arange(len(table)) + 1, "record"), self.options
        )

    def _lists_pages(self) -> bool:
        """Whether this file says what was shown, and not only what was clicked."""
        if not self.is_log or is_recorded(self.source.name, FEEDBACK):
            return False
        return self.options.format != "joined" or holds_impressions(self.source)

    def _times(self, batch: Batch, column: str | None) -> Array:
        if self.timed and column:
            return times(batch, column, self.options.time_format)
        return np.full(len(batch.table), NO_TIME)

    def _users(self, batch: Batch, column: str | None) -> list[Array]:
        """The ids as the log reads them; and as they are written, if `[values.user_id]` renames them."""
        if column is None:
            return []
        mapping = self.options.values.get("user_id")
        as_read = values.text(batch, column, mapping).column()
        if not mapping:
            return [as_read]
        return [as_read, np.where(as_read == "", "", values.text(batch, column).column())]

    def _event_users(self, records: Sequence[Record]) -> list[Array]:
        """From the field that the settings map, or else from each that the formats have for a visitor."""
        options = self.options
        if "user_id" in options.columns:
            names = [
                normalise(name)
                for name in options.id_parts.get("user_id", [options.their_name("user_id")])
            ]
            columns = {
                name: [next(_found(record, {name}), None) for record in records] for name in names
            }
            batch = self._batch(
                pa.table({name: pa.array(ids, pa.string()) for name, ids in columns.items()})
            )
            return self._users(batch, _column(batch, options.their_name("user_id")))
        users = []
        for ids in itertools.zip_longest(*(_found(record, VISITOR_FIELDS) for record in records)):
            users += self._users(
                self._batch(pa.table({"user_id": pa.array(ids, pa.string())})), "user_id"
            )
        return users

    def _of_event(self, events: EventFormat, record: Record) -> _EventKeys:
        with suppress(*MISSHAPEN):
            for event in events.parse(record, self.options):
                if isinstance(event, Request):
                    query = event.columns.get(
                        self.options.their_name("query_id")
                    ) or event.columns.get("query_id")
                    return _EventKeys(event.id or "", query or "", event.timestamp, is_page=True)
                if isinstance(event, Action):
                    return _EventKeys(event.request or "", time=event.timestamp)
                if isinstance(event, Update):
                    return _EventKeys(is_about_an_item=True)
        return _EventKeys()


def _column(batch: Batch, *names: str) -> str | None:
    """The batch's own spelling of the first of these names that it has, with one value a row."""
    for name in names:
        own = batch.spelling(name)
        if own and not values.is_compound(batch.table[own].type):
            return own
    return None


def _ids(batch: Batch, column: str | None) -> Array:
    if column is None:
        return np.full(len(batch.table), "", object)
    return values.text(batch, column, is_id=True).column()


def _text_table(records: Sequence[Record]) -> pa.Table:
    """The single values of some JSON objects, as text."""
    columns = {}
    for name in dict.fromkeys(name for record in records for name in record):
        cells = [record.get(name) for record in records]
        texts = [None if isinstance(cell, dict | list) else as_text(cell) for cell in cells]
        columns[name] = pa.array(texts, pa.string())
    return pa.table(columns)


def _found(part: object, fields: Collection[str], field: str = "") -> Iterator[str]:
    """Every value under one of these fields, however deep. A list of named values counts as an object."""
    name = normalise(field)
    if name.replace("_", "") in RESULT_FIELDS:
        return
    if isinstance(part, list):
        for member in part:
            yield from _found(member, fields, field)
    elif isinstance(part, dict):
        label = part.get("key", part.get("name"))
        if "value" in part and isinstance(label, str):
            value = part["value"]
            yield from _found(
                list(value.values()) if isinstance(value, dict) else value, fields, label
            )
        else:
            for member_name, member in part.items():
                yield from _found(member, fields, member_name)
    elif name in fields or name.replace("_", "") in fields:
        text = as_text(part)
        if text:
            yield text


def users_in_log(sources: list[Source], options: ReadOptions) -> Iterator[tuple[str, list[str]]]:
    """Each file's name with user ids in it, by the same path that reads a log for training."""
    if not sources:
        return
    with tempfile.TemporaryDirectory(prefix="ulter-") as folder:
        tables = as_tables(Tables(sources, [], options), WorkFolder(Path(folder)))
        for table in tables.clicks:
            for batch in mapped_batches(table, tables.options):
                users = parse_clicks(batch, tables.options).texts.get("user_id")
                if users is not None:
                    yield table.name, users.distinct.to_pylist()
