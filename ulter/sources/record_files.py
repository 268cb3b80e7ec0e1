"""The record's tables on their way to disk: joined, named and written, or packed for the stream."""

import os
import time
import uuid
from collections.abc import Iterator, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from ulter.budget import CELL_BUDGET
from ulter.sources.schema import normalise

SPARE_CELLS = CELL_BUDGET // 40  # empty cells that any table may have


def new_name(kind: str) -> str:
    """For a file of this kind. No other writer chooses the same."""
    now = time.strftime("%Y%m%dT%H%M%S", time.gmtime())
    return f"{kind}-{now}-{uuid.uuid4().hex[:12]}.parquet"


def write_record_file(table: pa.Table, path: Path, compression: str) -> None:
    """It is on the disk when this returns."""
    repetitive = [own.name for own in table.schema if not pa.types.is_floating(own.type)]
    pyarrow.parquet.write_table(
        table,
        path,
        use_dictionary=repetitive,
        compression=compression,
        write_statistics=["timestamp"],
    )
    with path.open("rb") as file:
        os.fsync(file.fileno())


def bytes_of_table(table: pa.Table) -> bytes:
    """In Arrow's own format, compressed."""
    sink = pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, table.schema, options=options) as writer:
        writer.write_table(table)
    return bytes(sink.getvalue())


def table_of_bytes(content: bytes) -> pa.Table:
    return pa.ipc.open_stream(content).read_all()


def stacked(tables: Sequence[pa.Table]) -> list[pa.Table]:
    """As few tables as can be had without giving many rows the empty columns of a few very wide ones."""
    if len(tables) <= 1:
        return list(tables)
    tables = list(_spelt_alike(tables))
    narrowest_first = sorted(range(len(tables)), key=lambda place: tables[place].num_columns)
    groups: list[list[int]] = []
    # The column names, rows and filled cells of the latest group.
    names: set[str] = set()
    rows = 0
    cells = 0
    for place in narrowest_first:
        table = tables[place]
        padded_cells = (rows + len(table)) * len(names.union(table.column_names))
        own_cells = len(table) * table.num_columns
        if not groups or padded_cells > 2 * (cells + own_cells) + SPARE_CELLS:
            groups.append([])
            names = set()
            rows = 0
            cells = 0
        groups[-1].append(place)
        names.update(table.column_names)
        rows += len(table)
        cells += own_cells
    return [_concatenated([tables[place] for place in sorted(group)]) for group in groups]


def _spelt_alike(tables: Sequence[pa.Table]) -> Iterator[pa.Table]:
    """`Price` and `price` are one field, under its first spelling."""
    spelling: dict[str, str] = {}
    for table in tables:
        names = [spelling.setdefault(normalise(name), name) for name in table.column_names]
        yield table.rename_columns(names)


def _concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """A field that is a number in one table and text in another becomes text."""
    columns = [column for table in tables for column in table.schema]
    texts = {column.name for column in columns if column.type == pa.string()}
    alike = []
    for table in tables:
        types = {own.name: pa.string() if own.name in texts else own.type for own in table.schema}
        alike.append(table.cast(pa.schema(types)))
    return pa.concat_tables(alike, promote_options="default")
