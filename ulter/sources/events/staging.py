"""One file of JSON events as Parquet tables that depend on no other file, so that it is parsed only once.

A file is staged in parts of bounded size. Part 7 is the folder 000007, which holds:

    requests   a row a request    id, time, skipped, numbered, broken, size, content (a hash), place
    columns    a row a request    its own fields, as text
    shown      a row a result     request (its row in `requests`), position, numbered, doc
    results    a row a result     its own fields, as text
    actions    a row an action    id (of its request), name, doc, ordinal, time
    updates    a row an update    item, fields (JSON), time
"""

import json
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import asdict, dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ulter.arrays import Array, combine, hash_text, offsets_of
from ulter.sources.events.json_events import MISSHAPEN, as_text, misshapen, records
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source, reading
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch
from ulter.sources.tables.times import times

PART_ROWS = 400_000  # events and results held as Python objects at once: about 150 MB
NUMBER = r"^([-+]?[\d.]+([eE][-+]?\d+)?|true|false|nan|-?inf)$"


class Request(NamedTuple):
    """One showing of a list. `results` (with `doc_id`), `features` and `positions` have a value for each result."""

    id: str | None
    timestamp: str | None
    columns: dict[str, str | None]  # the same on every row
    results: dict[str, list[Any]]
    features: dict[str, list[Any]]
    positions: Sequence[int]
    skipped: int = 0  # how many results came on earlier pages
    numbered: bool = False  # the log gave the positions, so they may count from 0


class Action(NamedTuple):
    request: str | None
    timestamp: str | None
    name: str
    doc: str | None
    ordinal: int | None = None


class Update(NamedTuple):
    """New values for some features of an item."""

    item: str
    timestamp: str | None
    fields: dict[str, str | None]


Event = Request | Action | Update | None  # None is an event of no use, which is only counted
Parser = Callable[[dict[str, Any], ReadOptions], Iterable[Event]]


@dataclass
class Staged:
    """What a staged file holds."""

    events: int = 0
    unused: int = 0
    fields: list[str] = field(default_factory=list)
    number_lead: dict[str, int] = field(default_factory=dict)  # by feature, its numbers minus its words

    @classmethod
    def load(cls, folder: Path) -> "Staged":
        return cls(**json.loads((folder / "staged.json").read_text()))


def stage(source: Source, parse: Parser, kind: str, options: ReadOptions, folder: Path) -> None:
    """`kind` names a record in messages, as in "a Metarank event"."""
    staged, held = Staged(), 0
    part = _Part(source, kind, options)
    for place, record in records(source, options.encoding):
        if held >= PART_ROWS:
            part.write(folder, staged)
            part, held = _Part(source, kind, options), 0
        try:
            for event in parse(record, options):
                part.events[type(event)].append(event)
                part.places[type(event)].append(place)
                held += 1 + len(event.positions) if isinstance(event, Request) else 1
        except MISSHAPEN as error:
            raise misshapen(source, place, kind, error) from None
    part.write(folder, staged)
    (folder / "staged.json").write_text(json.dumps(asdict(staged)))


def number_lead(column: pa.Array) -> int:
    """How many more of its values are numbers than words."""
    distinct, counts = pc.value_counts(column.drop_null()).flatten()
    is_number = pc.match_substring_regex(distinct, NUMBER).to_numpy(zero_copy_only=False)
    return int(np.where(is_number, 1, -1) @ counts.to_numpy())


class _Part:
    def __init__(self, source: Source, kind: str, options: ReadOptions) -> None:
        self.source, self.kind, self.options = source, kind, options
        self.events: dict[type, list[Any]] = {sort: [] for sort in (Request, Action, Update, type(None))}
        self.places: dict[type, list[int]] = {sort: [] for sort in self.events}

    def write(self, parent: Path, staged: Staged) -> None:
        actions, updates = self.events[Action], self.events[Update]
        with reading(self.source, self.options.encoding):
            time = self._times()
            tables = self._request_tables(time[Request], staged)
            tables["actions"] = {
                "id": pa.array([action.request or None for action in actions], pa.string()),
                "name": pa.array([action.name for action in actions], pa.string()),
                "doc": pa.array([action.doc or None for action in actions], pa.string()),
                "ordinal": pa.array([action.ordinal for action in actions], pa.int64()),
                "time": time[Action],
            }
            tables["updates"] = {
                "item": pa.array([update.item for update in updates], pa.string()),
                "fields": pa.array([json.dumps(update.fields) for update in updates], pa.string()),
                "time": time[Update],
            }
        folder = parent / f"{len(list(parent.iterdir())):06}"
        folder.mkdir()
        for name, columns in tables.items():
            pq.write_table(pa.table(columns), folder / name)
        staged.events += sum(map(len, self.events.values()))
        staged.unused += len(self.events[type(None)])
        staged.fields = sorted({*staged.fields, *tables["columns"], *tables["results"]})

    def _times(self) -> dict[type, Array]:
        """All kinds at once, because one order of day and month must fit them all."""
        sorts = (Request, Action, Update)
        stamps = pa.array([event.timestamp for sort in sorts for event in self.events[sort]], pa.string())
        places = np.array([place for sort in sorts for place in self.places[sort]])
        batch = Batch(self.source.name, pa.table({"timestamp": stamps}), places, "record")
        parsed = times(batch, "timestamp", self.options.time_format) if len(stamps) else np.zeros(0, np.int64)
        ends = np.cumsum([len(self.events[sort]) for sort in sorts])
        return dict(zip(sorts, np.split(parsed, ends[:-1]), strict=True))

    def _request_tables(self, time: Array, staged: Staged) -> dict[str, dict[str, Any]]:
        requests: list[Request] = self.events[Request]
        size = np.array([len(request.positions) for request in requests], np.int64)
        owner = np.repeat(np.arange(len(requests)), size)
        position = np.fromiter(chain.from_iterable(request.positions for request in requests), np.int64)
        numbered = np.array([request.numbered for request in requests], bool)

        features = self._by_result([request.features for request in requests], owner)
        results = features | self._by_result([request.results for request in requests], owner, "doc_id")
        names = {name for request in requests for name in request.columns}
        columns = {name: pa.array([r.columns.get(name) for r in requests], pa.string()) for name in sorted(names)}
        lead = Counter(staged.number_lead)
        lead.update({name: number_lead(column) for name, column in features.items()})
        staged.number_lead = dict(lead)

        # Equal for a request and its repeat, in whichever file and field order each is written.
        content = _row_hashes(columns, len(requests))
        np.add.at(content, owner, combine(_row_hashes(results, len(owner)), position))
        return {
            "requests": {
                "id": pa.array([request.id or None for request in requests], pa.string()),
                "time": time,
                "skipped": np.array([request.skipped for request in requests], np.int64),
                "numbered": numbered,
                "broken": np.array([r.numbered and len(set(r.positions)) < len(r.positions) for r in requests], bool),
                "size": size,
                "content": content,
                "place": np.array(self.places[Request], np.int64),
            },
            "columns": columns,
            "shown": {
                "request": owner,
                "position": position,
                "numbered": numbered[owner],
                "doc": results.pop("doc_id"),
            },
            "results": results,
        }

    def _by_result(self, lists: list[dict[str, list[Any]]], owner: Array, *needed: str) -> dict[str, pa.Array]:
        """Each field as text, with a value for every result of every request."""
        offsets, columns = offsets_of(np.bincount(owner, minlength=len(lists))), {}
        for name in sorted({*needed, *chain.from_iterable(lists)}):
            cells: list[Any] = []
            for own, size in zip(lists, np.diff(offsets).tolist(), strict=True):
                cells += own.get(name) or [None] * size
            try:
                column = pa.array(cells).cast(pa.string())
            except (pa.ArrowException, OverflowError):  # values of several types
                column = pa.array([self._text(cell, at) for cell, at in zip(cells, owner, strict=True)], pa.string())
            words = values.text(Batch(self.source.name, pa.table({name: column}), owner), name, is_id=True)
            columns[name] = words.distinct.take(pa.array(words.codes, mask=words.is_blank()[words.codes]))
        return columns

    def _text(self, cell: Any, request: int) -> str | None:
        try:
            return as_text(cell)
        except TypeError as error:
            raise misshapen(self.source, self.places[Request][request], self.kind, error) from None


def _row_hashes(columns: dict[str, pa.Array], size: int) -> Array:
    """The sum over a row's values of hash(name, value). A missing value adds nothing."""
    total = np.zeros(size, np.uint64)
    for name, column in columns.items():
        encoded = column.dictionary_encode()
        hashes = combine(hash_text([name]), hash_text(encoded.dictionary.to_numpy(zero_copy_only=False)))
        total += np.append(hashes, np.uint64(0))[encoded.indices.fill_null(-1).to_numpy()]
    return total
