"""Files and data frames as batches of Arrow columns, with the place of each row."""

import csv
import itertools
import os
import re
from collections.abc import Collection, Iterator
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet

from ulter.arrays import Array
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError, count_of
from ulter.sources.batch import Batch
from ulter.sources.schema import MAX_LINE_BYTES, normalise
from ulter.sources.source import (
    Source,
    connect,
    empty_file,
    in_utf8,
    is_utf8,
    literal_path,
    long_line,
    reading,
    wrong_encoding,
)
from ulter.sources.tables.misshapen import QUOTE_ADVICE, refuse_hidden_rows, refuse_missing_header

RECORD_ROWS = 100_000  # asked of a reader at a time
BATCH_ROWS = 2_000_000  # enough that validating a batch costs little beside reading it
BATCH_CELLS = CELL_BUDGET // 2  # fewer rows of a wide table, so that one reader stays within 2 GB
HEADER_SEARCH_LINES = 30  # room for the title and notes that reporting tools put above a table
LIST_TYPES = (list, tuple, set, frozenset, np.ndarray)
# What Windows, Hadoop, Redshift, Athena and other writers put beside their data.
SIDE_FILE = re.compile(
    r"thumbs\.db|desktop\.ini|.*_\$folder\$|.*\.(metadata|crc|md5|sha256|checksum)"
    r"|.*manifest|manifest(-summary|-files)?\.json|[0-9a-f-]{36}-manifest\.csv"
)
UNNAMED_INDEX = re.compile(r"|unnamed:_\d+|__index_level_\d+__")


def name_of(sources: list[Source]) -> str:
    """What messages call these files together."""
    more = f" and {len(sources) - 1} more" if len(sources) > 1 else ""
    return sources[0].name + more if sources else "The click log"


def is_stray(relative: Path) -> bool:
    """Markers and hidden files that writers leave beside data, such as _SUCCESS and .DS_Store."""
    is_hidden = any(
        part.startswith((".", "_", "~$")) and "=" not in part for part in relative.parts
    )
    return is_hidden or bool(SIDE_FILE.fullmatch(relative.name.lower()))


def sources_of(given: Any, label: str) -> list[Source]:
    """The tables behind a path, a folder, a pandas or Polars frame, or a list of those."""
    if given is None:
        return []
    if isinstance(given, Source):
        return [given]
    if isinstance(given, list | tuple):
        return [
            source
            for number, part in enumerate(given, 1)
            for source in sources_of(part, f"{label} {number}")
        ]
    if not isinstance(given, str | os.PathLike):
        return [Source(label, table=_arrow_table(given, label))]
    path = Path(given)
    if path.is_dir():
        files = sorted(file for file in path.rglob("*") if file.is_file())
        return [Source(str(file), file) for file in files if not is_stray(file.relative_to(path))]
    if not path.exists():
        raise DataError(f"{path}: no such file or folder.")
    return [Source(str(path), path)]


def _arrow_table(frame: Any, label: str) -> pa.Table:
    if not isinstance(frame, pd.DataFrame):
        if not hasattr(frame, "__arrow_c_stream__"):
            raise DataError(
                f"{label}: expected a path or a data frame, not {type(frame).__name__}."
            )
        table = pa.table(frame)
        return table.cast(
            pa.schema([own.with_type(_without_views(own.type)) for own in table.schema])
        )
    if any(name is not None and name not in frame.columns for name in frame.index.names):
        frame = frame.reset_index()
    return pa.table(
        [_arrow_column(column) for _, column in frame.items()], names=list(map(str, frame.columns))
    )


def _without_views(kind: pa.DataType) -> pa.DataType:
    """Polars gives its text as views, from which Arrow cannot pick rows."""
    if pa.types.is_large_list(kind):
        return pa.large_list(_without_views(kind.value_type))
    return pa.large_string() if kind == pa.string_view() else kind


def _arrow_column(column: pd.Series) -> pa.Array:
    """A column of Python objects may mix types, so it becomes text, or lists of text."""
    if isinstance(column.dtype, pd.SparseDtype):
        column = column.sparse.to_dense()
    if column.dtype != object:
        return pa.array(column, from_pandas=True)
    if not any(issubclass(kind, LIST_TYPES) for kind in set(map(type, column))):
        return pa.array(column.map(str, na_action="ignore").astype("string"), from_pandas=True)
    cells = (
        cell if isinstance(cell, LIST_TYPES) else [] if pd.isna(cell) is True else [cell]
        for cell in column
    )
    lists = [[None if pd.isna(x) is True else str(x) for x in cell] or None for cell in cells]
    return pa.array(lists, pa.list_(pa.string()))


def read_batches(
    source: Source, expected: Collection[str], encoding: str, *, keep_empty_rows: bool = False
) -> Iterator[Batch]:
    """Every row of `source`. The header of a text file is its first line with an `expected` name."""
    with reading(source, encoding):
        made = source.batches
        batches = made() if made else _stored_batches(source, expected, encoding)
        for batch in batches:
            names = batch.table.column_names
            _refuse_repeated_names(source, names)
            named = [number for number, name in enumerate(names) if not _is_index(name)]
            table = batch.table.select(named)
            places = batch.places
            # In a table with no ids, a row of missing values is still a row.
            if not keep_empty_rows or "doc_id" in map(normalise, names):
                table, places = _without_empty_rows(table, places)
            yield replace(batch, table=with_partitions(table, source), places=places)


def _stored_batches(source: Source, expected: Collection[str], encoding: str) -> Iterator[Batch]:
    """The batches of a file or a frame, just as it holds them."""
    if source.path is not None and source.path.stat().st_size == 0:
        raise empty_file(source, "rows")
    with ExitStack() as cleanup:
        place = 1
        unit = "row"
        delimiter = None
        kind = source.kind(encoding)
        if source.table is not None:
            schema = source.table.schema
            records = iter(source.table.to_batches(RECORD_ROWS))
        elif kind == "parquet":
            file = pyarrow.parquet.ParquetFile(source.path, pre_buffer=False)
            schema = file.schema_arrow
            records = file.iter_batches(RECORD_ROWS)
        elif kind == "json":
            schema, records = _json_records(cleanup.enter_context(in_utf8(source, encoding)))
        else:
            header_line, delimiter, names = header_of(source, expected, encoding)
            refuse_missing_header(source.name, names, expected)
            schema = pa.schema([(name, pa.string()) for name in names])
            records = _text_records(source, header_line, delimiter, names, encoding)
            place = header_line + 1
            unit = "line"
        _refuse_repeated_names(source, schema.names)
        for table in _gathered(schema, records):
            yield Batch(source.name, table, np.arange(place, place + len(table)), unit, delimiter)
            place += len(table)


def _is_index(name: str) -> bool:
    """Whether this is the nameless column in which pandas saves a frame's index."""
    return bool(UNNAMED_INDEX.fullmatch(normalise(name)))


def _refuse_repeated_names(source: Source, names: list[str]) -> None:
    named = pd.Index([normalise(name) for name in names if not _is_index(name)])
    if named.has_duplicates:
        raise DataError(
            f"{source.name}: two columns are called {named[named.duplicated()][0]!r}. Rename one."
        )


def _gathered(schema: pa.Schema, records: Iterator[pa.RecordBatch]) -> Iterator[pa.Table]:
    """Tables of bounded size; at least one, so that a source with no rows still has columns."""
    limit = min(BATCH_ROWS, BATCH_CELLS // max(len(schema), 1))
    held: list[pa.RecordBatch] = []
    for record in records:
        if sum(map(len, held)) >= limit:
            yield pa.Table.from_batches(held)
            held = []
        held.append(record)
    yield pa.Table.from_batches(held) if held else schema.empty_table()


def _without_empty_rows(table: pa.Table, places: Array) -> tuple[pa.Table, Array]:
    empty = np.ones(len(table), bool)
    for column in table.columns:
        blank = pc.equal(column, "") if pa.types.is_string(column.type) else column.is_null()
        empty &= blank.fill_null(True).to_numpy()
        if not empty.any():
            return table, places
    return table.filter(~empty), places[~empty]


def with_partitions(table: pa.Table, source: Source) -> pa.Table:
    """Partitioned writers move a column into a folder name, such as device=mobile/."""
    for folder in Path(source.name).parent.parts:
        name, equals, value = folder.partition("=")
        if equals and name and normalise(name) not in map(normalise, table.column_names):
            value = "" if value == "__HIVE_DEFAULT_PARTITION__" else value
            table = table.append_column(name, pa.repeat(value, len(table)))
    return table


def header_of(
    source: Source, expected: Collection[str], encoding: str
) -> tuple[int, str, list[str]]:
    """The header's line number, the delimiter, and the column names. Notes may stand above the header."""
    with source.open_text(encoding) as text:
        reads = iter(lambda: text.readline(MAX_LINE_BYTES), "")
        lines = []
        for line in itertools.islice(reads, HEADER_SEARCH_LINES):
            if len(line) == MAX_LINE_BYTES:
                raise long_line(source)
            lines.append(line)
    if lines and "\0" in lines[0]:
        raise wrong_encoding(source, encoding)
    readings = []
    for (number, line), delimiter in itertools.product(enumerate(lines, 1), ",;\t|"):
        with suppress(csv.Error):  # a cell too long for this parser is no column's name
            if line.strip():
                names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
                readings.append((number, delimiter, names))
    if not readings:
        raise empty_file(source, "rows")

    def likelihood(found: tuple[int, str, list[str]]) -> tuple[int, bool, int, int]:
        """Expected names count most, then having several names, then coming early, then width."""
        number, _, names = found
        known = set(map(normalise, names)).intersection(expected)
        has_several = len([name for name in names if name]) > 1
        return len(known), has_several, -number, len(names)

    return max(readings, key=likelihood)


def _text_records(
    source: Source, header_line: int, delimiter: str, names: list[str], encoding: str
) -> Iterator[pa.RecordBatch]:
    """Arrow's reader, not DuckDB's, which drops blank lines and so loses the line numbers that errors give.

    DuckDB's also refuses mixed line endings when strict, and drops the extra values of a line when not.
    """
    ragged: list[pyarrow.csv.InvalidRow] = []

    def on_ragged(row: pyarrow.csv.InvalidRow) -> str:
        if row.text.strip(delimiter + " \t"):
            ragged.append(row)
            return "error"
        return "skip"

    try:
        reader = pyarrow.csv.open_csv(
            source.open(),
            pyarrow.csv.ReadOptions(
                skip_rows=header_line,
                column_names=names,
                block_size=MAX_LINE_BYTES,
                use_threads=False,
                encoding="utf8" if is_utf8(encoding) else encoding,
            ),
            pyarrow.csv.ParseOptions(
                delimiter=delimiter,
                newlines_in_values=True,
                ignore_empty_lines=False,
                invalid_row_handler=on_ragged,
            ),
            pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.string())),
        )
        line = header_line + 1
        for rows in reader:
            refuse_hidden_rows(source.name, rows, line, delimiter)
            yield rows
            line += len(rows)
    except pa.ArrowInvalid as error:
        if re.search("Empty CSV file|Could not skip initial", str(error)):
            return
        if not ragged:
            raise
        row = ragged[0]
        if row.text.count('"') % 2 or "\n" in row.text.strip():
            cause = f"A quote may open there and not be closed. {QUOTE_ADVICE}"
        elif row.actual_columns < row.expected_columns:
            cause = "It may be cut off, or a totals row or a note."
        else:
            cause = f"A value may hold an unquoted {delimiter!r}."
        raise DataError(
            f"{source.name}: line {row.number} has {count_of(row.actual_columns, 'value')} where "
            f"the header has {row.expected_columns}. {cause}"
        ) from error


def _json_records(source: Source) -> tuple[pa.Schema, Iterator[pa.RecordBatch]]:
    """Every value is read as text, or as a list of texts, so that DuckDB guesses no types."""
    connection = connect()
    options = f"compression = '{source.compression or 'uncompressed'}', maximum_object_size = {MAX_LINE_BYTES}"
    path = literal_path(source.path)
    keys = connection.execute(
        f"""SELECT key, bool_or(kind = 'ARRAY')
            FROM (SELECT unnest(json_keys(json)) AS key, unnest(json_type(json, '$.*')) AS kind
                  FROM read_json_objects(?, format = 'auto', {options}) WHERE json_type(json) = 'OBJECT')
            GROUP BY key ORDER BY key""",
        [path],
    ).fetchall()
    if not keys:
        raise DataError(f"{source.name}: the file holds no JSON objects (0 rows).")
    rows = connection.sql(
        f"SELECT * FROM read_json(?, columns = ?, format = 'auto', hive_partitioning = false, {options})",
        params=[path, {key: "JSON" if has_lists else "VARCHAR" for key, has_lists in keys}],
    )
    as_list = "if(json_type(#{0}) = 'ARRAY', #{0} ->> '$[*]', [#{0} ->> '$'])"
    columns = (
        duckdb.SQLExpression((as_list if has_lists else "#{0}").format(number)).alias(key)
        for number, (key, has_lists) in enumerate(keys, 1)
    )
    reader = rows.select(*columns).to_arrow_reader(RECORD_ROWS)
    return reader.schema, iter(reader)
