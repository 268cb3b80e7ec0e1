"""The rows of an SQL query as a Parquet file, with exact ids, times in UTC, and nested columns kept nested."""

import json
import re
import tempfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import NamedTuple
from uuid import UUID

import duckdb
import pyarrow as pa
import pyarrow.parquet

from ulter.sources.source import connect, literal_path

FETCHED_ROWS = 100_000
# A server reads and compares times in the session's zone, which is its own unless we say otherwise.
USE_UTC = {
    "postgresql": "SET TIME ZONE 'UTC'",
    "mysql": "SET time_zone = '+00:00'",
    "mariadb": "SET time_zone = '+00:00'",
}
MYSQL_JSON = 245  # the type's number in MySQL's protocol; its drivers give such a column as text
MOST_FIELDS = 1000  # an object with more is keyed by ids, and stays text
PARTS = "read_parquet(getvariable('parts'), union_by_name = true, hive_partitioning = false)"


class Part(NamedTuple):
    """Some of a query's rows."""

    table: pa.Table
    nested: list[str]  # the columns that hold arrays or objects, as JSON text


def fetch_parts(address: str, query: str, parameters: Mapping[str, datetime]) -> Iterator[Part]:
    """Run the query. SQLAlchemy's errors, and a driver's ImportError, are left to the caller."""
    import sqlalchemy  # slow to import, and most logs are files

    engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
    dialect = engine.dialect.name
    statement = sqlalchemy.text(_for_sqlalchemy(query))
    for name in parameters.keys() & statement.compile().params.keys():
        # SQLite compares times as text, and only a bare date sorts before all of its day.
        moment: date = parameters[name].date() if dialect == "sqlite" else parameters[name]
        statement = statement.bindparams(sqlalchemy.bindparam(name, moment))
    with engine.connect() as connection:
        if dialect in USE_UTC:
            connection.exec_driver_sql(USE_UTC[dialect])
        result = connection.execution_options(stream_results=True).execute(statement)
        names, json_text = list(result.keys()), []
        if dialect == "mysql":
            json_text = [name for name, kind, *_ in result.cursor.description if kind == MYSQL_JSON]
        for rows in result.partitions(FETCHED_ROWS):
            yield _part(names, zip(*rows, strict=True), json_text)


def _for_sqlalchemy(query: str) -> str:
    """SQLAlchemy takes any :word for a parameter, as in '{"a":1}', and misses one before a cast, as in :start::date."""
    query = re.sub(r"(?<![:\w\\]):(?!(?:start|end)\b)(?=\w)", r"\\:", query)
    return re.sub(r"(?<![:\w\\])(:start|:end)::", r"\1 ::", query)


def _part(names: list[str], columns: Iterable[Sequence[object]], json_text: list[str]) -> Part:
    arrays, nested = [], list(json_text)
    for name, cells in zip(names, columns, strict=True):
        kinds = set(map(type, cells))
        if any(issubclass(kind, dict | list | tuple) for kind in kinds):
            cells = [None if cell is None else json.dumps(cell, default=_plain) for cell in cells]
            nested.append(name)
        elif kinds & {Decimal, UUID}:
            cells = [None if cell is None else _plain(cell) for cell in cells]
        arrays.append(_array(cells))
    return Part(pa.table(arrays, names), nested)


def _plain(value: object) -> int | float | str:
    """A whole NUMERIC may be an id, which a float would round."""
    if not isinstance(value, Decimal):
        return str(value)
    is_whole = value.is_finite() and value == value.to_integral_value()
    return int(value) if is_whole else float(value)


def _array(cells: Sequence[object]) -> pa.Array:
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # a number beyond 64 bits, or SQLite's mix of types
        return pa.array([None if cell is None else str(cell) for cell in cells])


def write_parts(parts: Iterable[Part], target: Path) -> bool:
    """One Parquet file, sorted, so that the same rows make the same file. False if there are none."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        paths, nested = [], set()
        for number, part in enumerate(parts):
            path = Path(folder, f"{number}.parquet")
            pyarrow.parquet.write_table(part.table, path)
            paths.append(literal_path(path))
            nested.update(part.nested)
        if not paths:
            return False
        with connect(Path(folder)) as database:
            database.execute("SET preserve_insertion_order = true; SET threads = 1")
            database.execute("SET VARIABLE parts = ?", [paths])
            names = database.sql(f"FROM {PARTS}").columns
            columns = [
                _parsed(database, number, name) if name in nested else f"#{number}"
                for number, name in enumerate(names, 1)
            ]
            rows = f"SELECT {', '.join(columns)} FROM {PARTS} ORDER BY ALL"
            database.execute(
                f"COPY ({rows}) TO ? (FORMAT parquet, COMPRESSION zstd)", [str(target)]
            )
    return True


def _parsed(database: duckdb.DuckDBPyConnection, number: int, name: str) -> str:
    """SQL for a column of JSON text as lists and structs, of the one shape that fits all of its rows."""
    column = f"#{number}"
    shapes = database.execute(
        f"SELECT json_group_structure(try_cast({column} AS JSON)) FROM {PARTS}"
    ).fetchall()
    shape = _storable(json.loads(shapes[0][0] or "null"))
    if shape == "VARCHAR":
        return column
    database.execute(f"SET VARIABLE shape_{number} = ?", [json.dumps(shape)])
    quoted_name = '"' + name.replace('"', '""') + '"'
    return f"from_json(try_cast({column} AS JSON), getvariable('shape_{number}')) AS {quoted_name}"


def _storable(shape: object) -> object:
    """One of DuckDB's JSON shapes, with text wherever Parquet has no type that holds every value exactly."""
    if isinstance(shape, list):
        return [_storable(shape[0])]
    if isinstance(shape, dict):
        names = {
            name.lower() for name in shape if name
        }  # a struct's fields need names, and ignore case
        if 0 < len(names) == len(shape) <= MOST_FIELDS:
            return {name: _storable(shape[name]) for name in sorted(shape)}
    return shape if shape in ("BIGINT", "UBIGINT", "DOUBLE", "BOOLEAN") else "VARCHAR"
