"""Whose each record of a file is and when it was made; and the same file without some of its records.

Whatever stays is left as it was: text keeps its bytes, and Parquet its types.
"""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.sources.events.json_events import MISSHAPEN, as_text
from ulter.sources.events.staging import Action, Request
from ulter.sources.events.stream import EventFormat
from ulter.sources.formats import FORMATS
from ulter.sources.record import is_recorded
from ulter.sources.schema import COLUMNS, MAX_LINE_BYTES, NO_TIME, ReadOptions, normalise
from ulter.sources.source import Source, reading
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch, header_of, with_partitions
from ulter.sources.tables.mapped import with_ids
from ulter.sources.tables.times import times

CHUNK_RECORDS = 50_000
# Every field in which a known format names a person, without its underscores.
USER_FIELDS = {"userid", "clientid", "user", "userpseudoid", "usertoken", "authenticatedusertoken"}


class Keys(NamedTuple):
    """For each of some records. An id is "" where the record has none."""

    users: list[Array]  # each column or field that names a person
    impression: Array
    query: Array
    time: Array  # NO_TIME if it has none, or was not asked for


Choice = Callable[[Keys], Array]  # which records stay


def sift(
    source: Source,
    options: ReadOptions,
    is_log: bool,
    stays: Choice,
    target: Path | None = None,
    *,
    timed: bool = False,
) -> tuple[int, int]:
    """How many records stay and go. With a `target`, those that stay are written there."""
    options = ReadOptions() if is_recorded(source.name) else options
    log_format = FORMATS[options.format] if is_log else None
    reader = _Reader(source, options, log_format if isinstance(log_format, EventFormat) else None, timed)
    counts = np.zeros(2, int)

    def chosen(keys: Keys) -> Array:
        counts[:] += np.bincount(~(kept := np.asarray(stays(keys), bool)), minlength=2)
        return kept

    with reading(source, options.encoding):
        if (kind := source.kind(options.encoding)) == "parquet":
            _sift_parquet(reader, chosen, target)
        else:
            with ExitStack() as files:
                # The codec is the setting's own, so that a byte-order mark is kept as well.
                text = files.enter_context(io.TextIOWrapper(source.open(), options.encoding, newline=""))
                opener: Any = gzip.GzipFile if source.compression else None
                raw = files.enter_context(target.open("wb") if target else io.BytesIO())
                packed: Any = files.enter_context(opener("", fileobj=raw, mode="wb", mtime=0)) if opener else raw
                out = files.enter_context(io.TextIOWrapper(packed, options.encoding, newline=""))
                for kept_text in (_sift_json if kind == "json" else _sift_delimited)(reader, text, chosen):
                    if target:
                        out.write(kept_text)
    return int(counts[0]), int(counts[1])


class _Reader(NamedTuple):
    source: Source
    options: ReadOptions
    events: EventFormat | None
    timed: bool

    def of_table(self, table: pa.Table) -> Keys:
        options, blank = self.options, np.full(len(table), "", object)
        batch = with_ids(
            Batch(self.source.name, with_partitions(table, self.source), np.arange(len(table)) + 1), options
        )

        def ids(*names: str) -> list[Array]:
            own = [name for name in batch.table.column_names if normalise(name) in names]
            return [
                values.text(batch, name, is_id=True).column()
                for name in own
                if not values.is_compound(batch.table[name].type)
            ]

        stamps = batch.spelling(options.their_name("timestamp")) if self.timed else None
        time = times(batch, stamps, options.time_format) if stamps else np.full(len(table), NO_TIME)
        people = [options.their_name("user_id"), *map(normalise, options.id_parts.get("user_id", ())), "user_id"]
        impression = ids(options.their_name("impression_id")) or ids("impression_id") or [blank]
        query = ids(options.their_name("query_id")) or ids("query_id") or ids("query", "query_text") or [blank]
        return Keys(ids(*people), impression[0], query[0], time)

    def of_records(self, records: list[Any]) -> Keys:
        if self.events is None:
            rows = [{name: _flat(cell) for name, cell in record.items()} for record in records]
            names = dict.fromkeys(name for row in rows for name in row)
            return self.of_table(
                pa.table({name: pa.array([row.get(name) for row in rows], pa.string()) for name in names})
            )
        people = [_people(record, self.options.their_name("user_id")) for record in records]
        impression, query, stamps = (
            np.array(column, object) for column in zip(*map(self._of_event, records), strict=True)
        )
        table = pa.table({"timestamp": pa.array(stamps, pa.string())})
        batch = Batch(self.source.name, table, np.arange(len(records)) + 1, "record")
        time = times(batch, "timestamp", self.options.time_format) if self.timed else np.full(len(records), NO_TIME)
        return Keys(
            [np.array(column, object) for column in itertools.zip_longest(*people, fillvalue="")],
            impression,
            query,
            time,
        )

    def _of_event(self, record: Any) -> tuple[str, str, str | None]:
        assert self.events
        with suppress(*MISSHAPEN):
            for event in self.events.parse(record, self.options):
                if isinstance(event, Request):
                    query = event.columns.get(self.options.their_name("query_id")) or event.columns.get("query_id")
                    return event.id or "", query or "", event.timestamp
                if isinstance(event, Action):
                    return event.request or "", "", event.timestamp
        return "", "", None


def _flat(cell: Any) -> str | None:
    return None if isinstance(cell, dict | list) else as_text(cell)


def _people(part: Any, mapped: str, field: str = "") -> list[str]:
    """Every id under a user's field, however deep; a list of named values counts as an object."""
    if isinstance(part, list):
        return [found for member in part for found in _people(member, mapped, field)]
    if isinstance(part, dict):
        if "value" in part and isinstance(name := part.get("key", part.get("name")), str):
            return _people(list(value.values()) if isinstance(value := part["value"], dict) else value, mapped, name)
        return [found for name, member in part.items() for found in _people(member, mapped, name)]
    is_a_person = normalise(field) == mapped or normalise(field).replace("_", "") in USER_FIELDS
    return [text] if is_a_person and (text := as_text(part)) else []


def _sift_parquet(reader: _Reader, chosen: Choice, target: Path | None) -> None:
    file = pyarrow.parquet.ParquetFile(reader.source.path)
    with ExitStack() as files:
        writer = target and files.enter_context(
            pyarrow.parquet.ParquetWriter(target, file.schema_arrow, compression="zstd")
        )
        for records in file.iter_batches(CHUNK_RECORDS):
            table = pa.Table.from_batches([records])
            kept = chosen(reader.of_records(table.to_pylist()) if reader.events else reader.of_table(table))
            if writer:
                writer.write_table(table.filter(kept))


def _chunks(records: Iterator[Any]) -> Iterator[list[Any]]:
    return iter(lambda: list(itertools.islice(records, CHUNK_RECORDS)), [])


def _sift_delimited(reader: _Reader, text: io.TextIOWrapper, chosen: Choice) -> Iterator[str]:
    expected = [*map(reader.options.their_name, COLUMNS), "query"]
    header_line, delimiter, names = header_of(reader.source, expected, reader.options.encoding)
    yield "".join(itertools.islice(text, header_line))
    lines: list[str] = []

    def rows() -> Iterator[tuple[list[str], str]]:
        """Each with its own text, which may be several lines."""
        for cells in csv.reader((lines.append(line) or line for line in text), delimiter=delimiter):  # type: ignore[func-returns-value]
            yield cells, "".join(lines)
            lines.clear()

    csv.field_size_limit(MAX_LINE_BYTES)
    for chunk in _chunks(rows()):
        columns = itertools.zip_longest(*(cells[: len(names)] for cells, _ in chunk), names, fillvalue="")
        table = pa.table([pa.array(column[:-1], pa.string()) for column in columns], names)
        yield "".join(raw for (_, raw), stays in zip(chunk, chosen(reader.of_table(table)), strict=True) if stays)


def _sift_json(reader: _Reader, text: io.TextIOWrapper, chosen: Choice) -> Iterator[str]:
    def parsed(line: str) -> Any:
        try:
            return json.loads(line.lstrip("\ufeff"))
        except ValueError as error:
            raise DataError(
                f"{reader.source.name}: a line is not JSON ({error}). Correct or remove the file."
            ) from None

    first = next((line for line in text if line.strip()), "")
    if first.lstrip("\ufeff \t").startswith("["):
        records = parsed(first + text.read())
        kept = itertools.compress(records, chosen(reader.of_records(records)) if records else [])
        yield json.dumps(list(kept)) + "\n"
        return

    def lines() -> Iterator[tuple[Any, str]]:
        """A bulk instruction goes, or stays, with the record after it."""
        held = ""
        for line in filter(str.strip, itertools.chain([first], text)):
            record, held = parsed(line), held + line
            if not (len(record) == 1 and record.keys() & {"index", "create"}):
                yield record, held
                held = ""

    for chunk in _chunks(lines()):
        kept = itertools.compress(chunk, chosen(reader.of_records([record for record, _ in chunk])))
        yield "".join(raw for _, raw in kept)


def among(ids: Array, wanted: set[str]) -> Array:
    return pd.Series(ids, dtype=object).isin(wanted).to_numpy()
