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
from ulter.sources.judgment_files import is_in_lines
from ulter.sources.letor import queries_of_lines
from ulter.sources.owners import KeyReader, Keys
from ulter.sources.record_format import is_recorded
from ulter.sources.schema import COLUMNS, MAX_LINE_BYTES, NO_TIME, ReadOptions
from ulter.sources.source import Source, reading
from ulter.sources.tables.batches import header_of, read_batches

CHUNK_RECORDS = 50_000
BUNDLES = ("events", "judgmentRatings")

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
    role: str | None,
    stays: Choice,
    target: Path | None = None,
    *,
    timed: bool = False,
) -> Counts:
    """Ask `stays` about every record. With a `target`, those that stay are written there.

    `role` is "clicks", "features" or "judgments".
    """
    if is_recorded(source.name):
        options = ReadOptions()  # the team's mappings are for the team's own files
    reader = KeyReader(source, options, role == "clicks", timed)
    counts = Counts()

    def chosen(keys: Keys) -> Array:
        kept = np.asarray(stays(keys), bool)
        counts.kept += int(kept.sum())
        counts.dropped += int((~kept).sum())
        return kept

    with reading(source, options.encoding):
        is_letor = role == "judgments" and is_in_lines(source)
        kind = "letor" if is_letor else source.kind(options.encoding)
        if kind == "parquet":
            _sift_parquet(reader, chosen, target)
        else:
            _sift_text(reader, chosen, target, kind)
    return counts


def _sift_parquet(reader: KeyReader, chosen: Choice, target: Path | None) -> None:
    """Copy the records that stay to `target`, if there is one, in the file's own schema."""
    file = pyarrow.parquet.ParquetFile(reader.source.path)
    with ExitStack() as files:
        writer = None
        if target:
            writer = files.enter_context(
                pyarrow.parquet.ParquetWriter(target, file.schema_arrow, compression="zstd")
            )
        for records in file.iter_batches(CHUNK_RECORDS):
            table = pa.Table.from_batches([records])
            if reader.events:
                events = table.to_pylist()
                kept = list(_kept_records(reader, events, chosen))
                if all(new is None or new is old for old, new in zip(events, kept, strict=True)):
                    table = table.filter(np.array([record is not None for record in kept], bool))
                else:
                    table = pa.Table.from_pylist(
                        [record for record in kept if record is not None], table.schema
                    )
            else:
                table = table.filter(chosen(reader.of_table(table)))
            if writer:
                writer.write_table(table)


def _sift_text(reader: KeyReader, chosen: Choice, target: Path | None, kind: str) -> None:
    """Copy the records that stay to `target`, if there is one, in the file's own encoding and compression."""
    # The setting's own codec, so that a byte-order mark is kept as well.
    encoding = reader.options.encoding
    with ExitStack() as files:
        text = files.enter_context(io.TextIOWrapper(reader.source.open(), encoding, newline=""))
        raw: IO[bytes] | gzip.GzipFile = target.open("wb") if target else io.BytesIO()
        files.enter_context(raw)
        if reader.source.compression:
            raw = files.enter_context(gzip.GzipFile("", "wb", fileobj=raw, mtime=0))
        out = files.enter_context(io.TextIOWrapper(raw, encoding, newline=""))
        if kind == "letor":
            parts = _sift_letor(text, chosen)
        elif kind == "json":
            parts = _sift_json(reader, text, chosen)
        else:
            parts = _sift_delimited(reader, text, chosen)
        for kept_text in parts:
            if target:
                out.write(kept_text)


def _chunks(records: Iterator[T]) -> Iterator[list[T]]:
    return iter(lambda: list(itertools.islice(records, CHUNK_RECORDS)), [])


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
        stays = chosen(reader.of_table(batch.table))
        dropped = set(batch.places[~stays].tolist())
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
    return DataError(
        f"{source.name}: it is unclear where its rows end, so it is not changed. Check its quotes."
    )


@dataclass(frozen=True)
class _Line:
    """One JSON object and its text."""

    record: Record
    text: str


def _bundle_field(record: Record) -> str | None:
    """The field that lists several records, if this is a request to Algolia or a list of the Workbench's judgments."""
    for name in BUNDLES:
        if isinstance(record.get(name), list) and not record.get("eventType"):
            return name
    return None


def _kept_records(
    reader: KeyReader, records: list[Record], chosen: Choice
) -> Iterator[Record | None]:
    """Each record itself if it stays, None if it goes, and a copy of a bundle that loses only some of its members."""
    bundles = []
    for record in records:
        name = _bundle_field(record)
        if name:
            beside = {other: value for other, value in record.items() if other != name}
            bundles.append([beside | member for member in record[name]])
        else:
            bundles.append([record])
    members = [member for bundle in bundles for member in bundle]
    stays = iter(chosen(reader.of_records(members)) if members else ())
    for record, bundle in zip(records, bundles, strict=True):
        flags = [next(stays) for _ in bundle]
        name = _bundle_field(record)
        if all(flags):
            yield record
        elif name and any(flags):
            yield record | {name: list(itertools.compress(record[name], flags))}
        else:
            yield None


def _sift_json(reader: KeyReader, text: io.TextIOWrapper, chosen: Choice) -> Iterator[str]:
    """The text of the records that stay, from JSON lines or from one JSON value."""
    first = next((line for line in text if line.strip()), "")
    start = first.strip("\ufeff \t\r\n")
    if start.startswith("[") or not start.endswith("}"):  # one value, which may take several lines
        records = _parsed(reader.source, first + text.read())
        kept = [record for record in _kept_records(reader, records, chosen) if record is not None]
        yield json.dumps(kept) if start.startswith("[") else "".join(map(json.dumps, kept))
        yield "\n"
        return
    for lines in _chunks(_json_lines(reader.source, itertools.chain([first], text))):
        kept_records = _kept_records(reader, [line.record for line in lines], chosen)
        for line, record in zip(lines, kept_records, strict=True):
            if record is line.record:
                yield line.text
            elif record is not None:
                yield json.dumps(record) + "\n"


def _sift_letor(text: io.TextIOWrapper, chosen: Choice) -> Iterator[str]:
    """Judgments in lines of text name no user, but a qid or a comment may be a query's text."""
    lines = list(text)
    queries = np.array(queries_of_lines(lines), object)
    blank = np.full(len(lines), "", object)
    keys = Keys([], blank, queries, np.full(len(lines), NO_TIME), np.zeros(len(lines), bool))
    yield from itertools.compress(lines, chosen(keys))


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
        raise DataError(
            f"{source.name}: a line is not JSON ({error}). Correct or remove the file."
        ) from None
    records = value if isinstance(value, list) else [value]
    if not all(isinstance(record, dict) for record in records):
        raise DataError(
            f"{source.name}: a record is not a JSON object. Correct or remove the file."
        )
    return records
