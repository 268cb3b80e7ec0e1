"""One file of JSON events as Parquet tables that depend on no other file, so that it is parsed only once.

A file is staged in parts of bounded size. Part 7 is the folder 000007, which holds:

    requests   a row a request    `Request`'s own values; broken, size, content (a hash), about, docs, positions
    columns    a row a request    its own fields, as text
    shown      a row a result     request (its row in `requests`), position, numbered, doc
    results    a row a result     its own fields, as numbers or text
    actions    a row an action    id (of its request), and `Action`'s other values
    updates    a row an update    item, fields (JSON), time
"""

import json
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ulter.arrays import Array, combine, hash_text
from ulter.sources.batch import Batch
from ulter.sources.column_types import Counts, counts_in
from ulter.sources.events.json_events import (
    MISSHAPEN,
    Record,
    as_text,
    is_wanted,
    misshapen,
    records,
)
from ulter.sources.schema import SEGMENTS, ReadOptions, normalise
from ulter.sources.source import Source, reading
from ulter.sources.tables import values
from ulter.sources.tables.feature_columns import FLOAT32_MAX
from ulter.sources.tables.times import times

PART_ROWS = 400_000  # events and results held as Python objects at once: about 100 MB
# An event's line or number in its file, and its time, which is text until a whole part is at hand.
WHEN = {"place": pa.int64(), "time": pa.string()}
ORIGIN = {
    **dict.fromkeys(("user", "visitor", "list_id", "list_name", "sequence"), pa.string()),
    "by_person": pa.bool_(),
}
SCHEMAS = {
    "requests": WHEN
    | {"id": pa.string(), "skipped": pa.int64(), "size": pa.int64()}
    | dict.fromkeys(("numbered", "unplaced", "broken"), pa.bool_())
    | ORIGIN,
    "actions": WHEN
    | {"id": pa.string(), "name": pa.string(), "doc": pa.string(), "ordinal": pa.int64()}
    | {"value": pa.float64(), "currency": pa.string()}
    | ORIGIN,
    "updates": WHEN | {"item": pa.string(), "fields": pa.string()},
}
Columns = dict[str, pa.Array]
# Views that differ in one of these are never parts of one list. `about` holds their values, the query first.
ABOUT = (
    "query_id",
    "user_id",
    *SEGMENTS,
    "intervention",
    "shuffle_depth",
    "candidate_count",
    "model_version",
)
SEPARATOR = "\x1f"


class Origin(NamedTuple):
    """Whose an event is, and what else helps to find its list."""

    user: str | None = None  # the account's id, or else the visitor's
    visitor: str | None = None  # the browser or the device, if the format tells that from the user
    list_id: str | None = None
    list_name: str | None = None
    # Sorts the events that share a time. Up to a SEPARATOR, it names the page load.
    sequence: str = ""
    # The event has no id for its request, so it carries one that stands for the person.
    by_person: bool = False


class Request(NamedTuple):
    """A view of a list, or of a part of one.

    `results` (with `doc_id`), `features` and `positions` have a value for each result.
    """

    id: str | None
    timestamp: str | None
    columns: dict[str, str | None]  # the same on every row
    results: dict[str, list[Any]]
    features: dict[str, list[Any]]
    positions: Sequence[int]
    skipped: int = 0  # how many results came on earlier pages
    numbered: bool = False  # the log gave the positions, so they may count from 0
    # Nothing says where its first result stood, so the positions count from 1 for now.
    unplaced: bool = False
    origin: Origin = Origin()


class Action(NamedTuple):
    """Something that a person did with one result."""

    request: str | None
    timestamp: str | None
    name: str
    doc: str | None
    ordinal: int | None = None
    value: float | None = None
    currency: str | None = None
    origin: Origin = Origin()


class Update(NamedTuple):
    """New values for some features of an item."""

    item: str
    timestamp: str | None
    fields: dict[str, str | None]


Event = Request | Action | Update | None  # None is an event of no use, which is only counted
Parser = Callable[[Record, ReadOptions], Iterable[Event]]
Unpacker = Callable[[Record], Iterable[Record]]


@dataclass
class Staged:
    """What a staged file holds."""

    parts: int = 0
    events: int = 0
    unused: int = 0
    requests: int = 0
    filtered: int = 0
    filtered_requests: int = 0
    fields: list[str] = field(default_factory=list)
    # For each feature, how many of its values are numbers and how many are words.
    feature_counts: dict[str, Counts] = field(default_factory=dict)

    @classmethod
    def load(cls, folder: Path) -> "Staged":
        stored = json.loads((folder / "staged.json").read_text())
        counts = {name: Counts(*pair) for name, pair in stored.pop("feature_counts").items()}
        return cls(**stored, feature_counts=counts)


def add_counts(total: dict[str, Counts], more: Mapping[str, Counts]) -> None:
    """Add to each feature's counts in `total`."""
    for name, counts in more.items():
        total[name] = total.get(name, Counts()).plus(counts)


def stage(
    source: Source, parse: Parser, unpack: Unpacker, kind: str, options: ReadOptions, folder: Path
) -> None:
    """`kind` names a record in messages, as in "a Metarank event"."""
    staged = Staged()
    part = _Part(source, kind, options)
    for place, record in records(source, options.encoding):
        if part.size >= PART_ROWS:
            part.write(folder, staged)
            part = _Part(source, kind, options)
        try:
            for member in unpack(record):
                for event in parse(member, options):
                    is_request = isinstance(event, Request)
                    if options.where and not is_wanted(member, options, required=is_request):
                        staged.events += 1
                        staged.filtered += 1
                        if is_request:
                            staged.filtered_requests += 1
                    else:
                        part.add(event, place)
        except MISSHAPEN as error:
            raise misshapen(source, place, kind, error) from None
    part.write(folder, staged)
    (folder / "staged.json").write_text(json.dumps(asdict(staged)))


class _Part:
    """Events in flat lists. Kept as objects, they would keep the garbage collector busy."""

    def __init__(self, source: Source, kind: str, options: ReadOptions) -> None:
        self.source = source
        self.kind = kind
        self.options = options
        self.size = 0
        self.unused = 0
        self.cells: dict[str, list[Any]] = {table: [] for table in SCHEMAS}  # row after row
        self.positions: list[int] = []
        # By field. Each list lacks the missing values at its end.
        self.columns: dict[str, list[Any]] = defaultdict(list)
        self.results: dict[str, list[Any]] = defaultdict(list, doc_id=[])
        self.features: dict[str, list[Any]] = defaultdict(list)

    def add(self, event: Event, place: int) -> None:
        """`place` is the event's line or number in its file."""
        self.size += 1
        if isinstance(event, Action):
            row = (
                place,
                event.timestamp,
                event.request or None,
                event.name,
                event.doc or None,
                event.ordinal,
                event.value,
                event.currency,
                *event.origin,
            )
            self.cells["actions"] += row
        elif isinstance(event, Request):
            self._add_request(event, place)
        elif isinstance(event, Update):
            self.cells["updates"] += place, event.timestamp, event.item, json.dumps(event.fields)
        else:
            self.unused += 1

    def _add_request(self, request: Request, place: int) -> None:
        earlier_requests = len(self.cells["requests"]) // len(SCHEMAS["requests"])
        earlier_results = len(self.positions)
        size = len(request.positions)
        repeats_a_position = request.numbered and len(set(request.positions)) < size
        self.cells["requests"] += (
            place,
            request.timestamp,
            request.id or None,
            request.skipped,
            size,
            request.numbered,
            request.unplaced,
            repeats_a_position,
        )
        self.cells["requests"] += request.origin
        self.positions += request.positions
        self.size += size
        for name, value in request.columns.items():
            held = self.columns[name]
            if len(held) < earlier_requests:
                _pad(held, earlier_requests)
            held.append(value)
        for by_name, fields in ((self.results, request.results), (self.features, request.features)):
            for name, cells in fields.items():
                held = by_name[name]
                if len(held) < earlier_results:
                    _pad(held, earlier_results)
                held += cells

    def write(self, parent: Path, staged: Staged) -> None:
        """Write this part as the next folder under `parent`, and count it in `staged`."""
        with reading(self.source, self.options.encoding):
            tables = {
                table: {
                    name: pa.array(self.cells[table][index :: len(schema)], kind)
                    for index, (name, kind) in enumerate(schema.items())
                }
                for table, schema in SCHEMAS.items()
            }
            self._parse_times(list(tables.values()))
            staged.events += self.unused + sum(len(columns["place"]) for columns in tables.values())
            tables |= self._request_tables(tables["requests"], staged)
        folder = parent / f"{staged.parts:06}"
        folder.mkdir()
        for name, columns in tables.items():
            pq.write_table(
                pa.table(columns), folder / name, use_dictionary=False, write_statistics=False
            )
        staged.parts += 1
        staged.unused += self.unused
        staged.fields = sorted({*staged.fields, *tables["columns"], *tables["results"]})

    def _parse_times(self, tables: list[Columns]) -> None:
        """All kinds of event at once, because one order of day and month must fit them all."""
        stamps = pa.concat_arrays([table["time"] for table in tables])
        places = pa.concat_arrays([table["place"] for table in tables])
        batch = Batch(
            self.source.name, pa.table({"timestamp": stamps}), places.to_numpy(), "record"
        )
        parsed = np.zeros(0, np.int64)
        if len(stamps):
            parsed = times(batch, "timestamp", self.options.time_format)
        for table in tables:
            table["time"], parsed = np.split(parsed, [len(table["time"])])

    def _request_tables(self, requests: Columns, staged: Staged) -> dict[str, Columns]:
        """The four tables that describe requests; see the top of this file."""
        count = len(requests["size"])
        staged.requests += count
        owner = np.repeat(np.arange(count), requests["size"])
        position = pa.array(self.positions, pa.int64())
        places = requests["place"].to_numpy()[owner]
        features = self._result_columns(self.features, places)
        results = features | self._result_columns(self.results, places)
        columns = {
            name: pa.array(_pad(cells, count), pa.string())
            for name, cells in sorted(self.columns.items())
        }
        counts = {name: counts_in(column) for name, column in features.items()}
        add_counts(staged.feature_counts, counts)

        # Equal for a request and its repeat, in whichever file and field order each is written.
        content = _row_hashes(columns, count, numeric=())
        of_results = _row_hashes(results, len(owner), numeric=set(results) - {"doc_id"})
        np.add.at(content, owner, combine(of_results, position))
        shown = {
            "request": owner,
            "position": position,
            "numbered": requests["numbered"].take(owner),
        }
        docs = results.pop("doc_id")
        bounds = pa.array(np.append(0, np.cumsum(requests["size"])), pa.int32())
        lists = {
            "docs": pa.ListArray.from_arrays(bounds, docs),
            "positions": pa.ListArray.from_arrays(bounds, position),
        }
        return {
            "requests": requests
            | lists
            | {"content": content, "about": self._about(columns, count)},
            "columns": columns,
            "shown": shown | {"doc": docs},
            "results": results,
        }

    def _about(self, columns: Columns, count: int) -> pa.Array:
        """For each request, its values of ABOUT and of the segments, as one text."""
        absent = pa.nulls(count, pa.string())
        names = [*ABOUT, *map(normalise, self.options.segments or ())]
        fields = [
            columns.get(self.options.their_name(name), columns.get(name, absent)) for name in names
        ]
        return pc.binary_join_element_wise(*fields, SEPARATOR, null_handling="replace")

    def _result_columns(self, fields: Mapping[str, list[Any]], places: Array) -> Columns:
        return {name: self._column(name, fields[name], places) for name in sorted(fields)}

    def _column(self, name: str, cells: list[Any], places: Array) -> pa.Array:
        """A field of the results: numbers if all its values are, and otherwise text. Ids are always text."""
        try:
            column = pa.array(_pad(cells, len(places)))
            if name != "doc_id" and column.type in (pa.int64(), pa.float64()):
                return column
            column = column.cast(pa.string())
        except (pa.ArrowException, OverflowError):  # values of several types
            column = pa.array(map(self._text, cells, places), pa.string())
        words = values.text(
            Batch(self.source.name, pa.table({name: column}), places), name, is_id=True
        )
        return words.distinct.take(pa.array(words.codes, mask=words.is_blank()[words.codes]))

    def _text(self, cell: Any, place: int) -> str | None:
        try:
            return as_text(cell)
        except TypeError as error:
            raise misshapen(self.source, place, self.kind, error) from None


def _pad(cells: list[Any], size: int) -> list[Any]:
    """Fill the list up with missing values, in place."""
    cells += [None] * (size - len(cells))
    return cells


def _row_hashes(columns: Columns, size: int, numeric: Collection[str]) -> Array:
    """The sum over a row's values of hash(name, value). A missing value adds nothing.

    In a `numeric` field a number hashes alike whether its part holds that field as numbers or as text.
    """
    total = np.zeros(size, np.uint64)
    for name, column in columns.items():
        encoded = column.dictionary_encode()
        distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
        hashes = (
            hash_text(distinct)
            if column.type == pa.string()
            else np.zeros(len(distinct), np.uint64)
        )
        if name in numeric:
            numbers = np.clip(
                pd.to_numeric(distinct, errors="coerce").astype(float), -FLOAT32_MAX, FLOAT32_MAX
            )
            hashes = np.where(np.isnan(numbers), hashes, numbers.astype(np.float32).view(np.uint32))
        hashes = np.append(combine(hash_text([name]), hashes), np.uint64(0))
        total += hashes[encoded.indices.fill_null(-1).to_numpy()]
    return total
