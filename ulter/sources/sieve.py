"""A file without some of its records. Whatever stays is left as it was: text keeps its bytes, and Parquet its types."""

import csv
import gzip
import io
import itertools
import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TypeVar

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.sources.events.json_events import Record
from ulter.sources.owners import KeyReader, Keys
from ulter.sources.record import is_recorded
from ulter.sources.schema import COLUMNS, MAX_LINE_BYTES, ReadOptions
from ulter.sources.source import Source, reading
from ulter.sources.tables.batches import header_of, read_batches

CHUNK_RECORDS = 50_000

T = TypeVar("T")
Choice = Callable[[Keys], Array]  # which records stay


@dataclass
class Counts:
    """Of a file's records."""

    kept: int = 0
    dropped: int = 0


def sift(
    source: Source,
    options: ReadOptions,
    is_log: bool,
    stays: Choice,
    target: Path | None = None,
    *,
    timed: bool = False,
) -> Counts:
    """Ask `stays` about every record. With a `target`, those that stay are written there."""
    if is_recorded(source.name):
        options = ReadOptions()  # the team's mappings are for the team's own files
    reader = KeyReader(source, options, is_log, timed)
    counts = Counts()

    def chosen(keys: Keys) -> Array:
        kept = np.asarray(stays(keys), bool)
        counts.kept += int(kept.sum())
        counts.dropped += int((~kept).sum())
        return kept

    with reading(source, options.encoding):
        kind = source.kind(options.encoding)
        if kind == "parquet":
            _sift_parquet(reader, chosen, target)
        else:
            _sift_text(reader, chosen, target, is_json=kind == "json")
    return counts


def _sift_parquet(reader: KeyReader, chosen: Choice, target: Path | None) -> None:
    file = pyarrow.parquet.ParquetFile(reader.source.path)
    with ExitStack() as files:
        writer = None
        if target:
            writer = files.enter_context(pyarrow.parquet.ParquetWriter(target, file.schema_arrow, compression="zstd"))
        for records in file.iter_batches(CHUNK_RECORDS):
            table = pa.Table.from_batches([records])
            keys = reader.of_records(table.to_pylist()) if reader.events else reader.of_table(table)
            kept = chosen(keys)
            if writer:
                writer.write_table(table.filter(kept))


def _sift_text(reader: KeyReader, chosen: Choice, target: Path | None, *, is_json: bool) -> None:
    encoding = reader.options.encoding  # the setting's own codec, so that a byte-order mark is kept as well
    with ExitStack() as files:
        text = files.enter_context(io.TextIOWrapper(reader.source.open(), encoding, newline=""))
        raw: IO[bytes] | gzip.GzipFile = files.enter_context(target.open("wb") if target else io.BytesIO())
        if reader.source.compression:
            raw = files.enter_context(gzip.GzipFile("", "wb", fileobj=raw, mtime=0))
        out = files.enter_context(io.TextIOWrapper(raw, encoding, newline=""))
        parts = _sift_json(reader, text, chosen) if is_json else _sift_delimited(reader, text, chosen)
        for kept_text in parts:
            if target:
                out.write(kept_text)


def _chunks(records: Iterator[T]) -> Iterator[list[T]]:
    while chunk := list(itertools.islice(records, CHUNK_RECORDS)):
        yield chunk


def _sift_delimited(reader: KeyReader, text: io.TextIOWrapper, chosen: Choice) -> Iterator[str]:
    """The log's reader gives the values. Python's parser only finds the text of each row, which that one drops."""
    source, encoding = reader.source, reader.options.encoding
    expected = [*map(reader.options.their_name, COLUMNS), "query"]
    header_line, delimiter, names = header_of(source, expected, encoding)
    yield "".join(itertools.islice(text, header_line))
    rows = _rows(text, delimiter, len(names))
    place = header_line  # of the last row that was taken
    for batch in read_batches(source, expected, encoding):
        if not len(batch.table):
            continue
        dropped = set(batch.places[~chosen(reader.of_table(batch.table))].tolist())
        for _, row_text in itertools.islice(rows, batch.places[-1] - place):
            place += 1
            if place not in dropped:
                yield row_text
        if place != batch.places[-1]:
            raise _unclear_rows(source)
    for cells, row_text in rows:
        if any(cells[1:]):  # the reader passes over empty rows, which may still have an index
            raise _unclear_rows(source)
        yield row_text


def _rows(text: io.TextIOWrapper, delimiter: str, width: int) -> Iterator[tuple[list[str], str]]:
    """Each row that the log's reader numbers, with its text, which may be several lines."""
    lines: list[str] = []

    def remembered() -> Iterator[str]:
        for line in text:
            lines.append(line)
            yield line

    csv.field_size_limit(MAX_LINE_BYTES)
    for cells in csv.reader(remembered(), delimiter=delimiter):
        if len(cells) in (0, width):
            yield cells, "".join(lines)
        lines.clear()


def _unclear_rows(source: Source) -> DataError:
    return DataError(f"{source.name}: it is unclear where its rows end, so it is not changed. Check its quotes.")


@dataclass(frozen=True)
class _Line:
    """One JSON value and its text. The body of a request to Algolia holds several events, which may part ways."""

    record: Record
    text: str

    @property
    def events(self) -> list[Record]:
        members = self.record.get("events")
        is_body = isinstance(members, list) and len(self.record) == 1
        return self.record["events"] if is_body else [self.record]

    def with_only(self, kept: list[Record]) -> str:
        if len(kept) == len(self.events):
            return self.text
        return json.dumps({"events": kept}) + "\n" if kept else ""


def _sift_json(reader: KeyReader, text: io.TextIOWrapper, chosen: Choice) -> Iterator[str]:
    first = next((line for line in text if line.strip()), "")
    if first.lstrip("\ufeff \t").startswith("["):
        members = [_Line(record, json.dumps(record)) for record in _parsed(reader.source, first + text.read())]
        kept = filter(None, _kept_texts(reader, members, chosen))
        yield "[" + ", ".join(kept) + "]\n"
    else:
        for chunk in _chunks(_json_lines(reader.source, itertools.chain([first], text))):
            yield "".join(_kept_texts(reader, chunk, chosen))


def _kept_texts(reader: KeyReader, lines: list[_Line], chosen: Choice) -> Iterator[str]:
    events = [event for line in lines for event in line.events]
    stays = iter(chosen(reader.of_records(events)) if events else ())
    for line in lines:
        yield line.with_only([event for event in line.events if next(stays)])


def _json_lines(source: Source, lines: Iterator[str]) -> Iterator[_Line]:
    """A bulk instruction goes, or stays, with the record after it."""
    held = ""
    for line in filter(str.strip, lines):
        (record,) = _parsed(source, line)
        held += line
        is_instruction = len(record) == 1 and record.keys() & {"index", "create"}
        if not is_instruction:
            yield _Line(record, held)
            held = ""


def _parsed(source: Source, text: str) -> list[Record]:
    """The object in this text, or those of its array."""
    try:
        value = json.loads(text.lstrip("\ufeff"))
    except ValueError as error:
        raise DataError(f"{source.name}: a line is not JSON ({error}). Correct or remove the file.") from None
    records = value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise DataError(f"{source.name}: a record is not a JSON object. Correct or remove the file.")
    return records
