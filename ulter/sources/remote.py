"""Logs that live elsewhere: in an SQL database, through SQLAlchemy, or in an object store, through Arrow."""

import json
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from decimal import Decimal
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa
import pyarrow.fs
import pyarrow.parquet

from ulter.environment import redact
from ulter.errors import DataError, PassingError, SettingsError
from ulter.sources.source import Source, connect, literal_path
from ulter.sources.tables.batches import is_stray

FETCHED_ROWS = 100_000
REFUSED = re.compile(
    r"authentication|password|does not exist|access.?denied|forbidden|signature|no.?such.?bucket", re.I
)


def is_address(given: Any) -> bool:
    return isinstance(given, str) and bool(re.match(r"[a-z][\w+]*://", given))


def is_object_store(address: str) -> bool:
    return address.partition("://")[0] in ("s3", "gs", "gcs", "abfs", "abfss", "file")


def _failure(address: str, error: Exception, *, may_pass: bool = True) -> Exception:
    message = redact(f"{address}: {str(error).strip().splitlines()[0][:300]}")
    return PassingError(message) if may_pass and not REFUSED.search(str(error)) else SettingsError(message)


class Stored(NamedTuple):
    """One object."""

    name: str  # below the address
    path: str
    stamp: str  # changes when it is written again


class Bucket:
    def __init__(self, address: str) -> None:
        self.address = address
        with self._reaching():
            if address.startswith("s3://"):
                # Given only an address, Arrow would ask Amazon for the bucket's region, whatever the endpoint.
                endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get("AWS_ENDPOINT_URL")
                self.files, self.root = pyarrow.fs.S3FileSystem(endpoint_override=endpoint), address[5:].rstrip("/")
            else:
                self.files, self.root = pyarrow.fs.FileSystem.from_uri(address)

    @contextmanager
    def _reaching(self) -> Iterator[None]:
        try:
            yield
        except (OSError, pa.ArrowException) as error:
            raise _failure(
                self.address, error, may_pass=not isinstance(error, FileNotFoundError | ValueError)
            ) from None

    def objects(self) -> list[Stored]:
        with self._reaching():
            own = self.files.get_file_info(self.root)
            found = (
                [own] if own.is_file else self.files.get_file_info(pyarrow.fs.FileSelector(self.root, recursive=True))
            )
        base = PurePosixPath(self.root).parent if own.is_file else self.root
        named = sorted((PurePosixPath(info.path).relative_to(base).as_posix(), info) for info in found if info.is_file)
        # A name with `..` in it counts as a hidden one too, so nothing is written outside its folder.
        return [
            Stored(name, info.path, f"{info.size} {info.mtime_ns}") for name, info in named if not is_stray(Path(name))
        ]

    def download(self, stored: Stored, target: Path) -> None:
        with self._reaching():
            pyarrow.fs.copy_files(
                stored.path,
                str(target),
                source_filesystem=self.files,
                destination_filesystem=pyarrow.fs.LocalFileSystem(),
            )


def write_query(address: str, query: str, parameters: Mapping[str, Any], target: Path) -> bool:
    """Its rows as Parquet, sorted, so that the same rows make the same file. False if there are none."""
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        parts = []
        for number, table in enumerate(_fetched(address, query, parameters)):
            pyarrow.parquet.write_table(table, part := Path(folder, f"{number}.parquet"))
            parts.append(literal_path(part))
        if parts:
            with connect(Path(folder)) as database:
                database.execute("SET preserve_insertion_order = true; SET threads = 1")
                database.execute("SET VARIABLE parts = ?", [parts])
                rows = "FROM read_parquet(getvariable('parts'), union_by_name = true, hive_partitioning = false)"
                database.execute(f"COPY ({rows} ORDER BY ALL) TO ? (FORMAT parquet, COMPRESSION zstd)", [str(target)])
    return bool(parts)


def _fetched(address: str, query: str, parameters: Mapping[str, Any]) -> Iterator[pa.Table]:
    import sqlalchemy  # slow to import, and most logs are files

    try:
        engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
        if (
            engine.dialect.name == "sqlite"
        ):  # it compares times as text, and only a bare date sorts before all of its day
            parameters = {name: moment.date() for name, moment in parameters.items()}
        statement = sqlalchemy.text(query).bindparams(*(sqlalchemy.bindparam(*pair) for pair in parameters.items()))
        with engine.connect() as connection:
            if engine.dialect.name == "postgresql":  # or a column with no zone would be read in the server's own
                connection.exec_driver_sql("SET TIME ZONE 'UTC'")
            result = connection.execution_options(stream_results=True).execute(statement)
            names = list(result.keys())
            for rows in result.partitions(FETCHED_ROWS):
                yield pa.table([_column(cells) for cells in zip(*rows, strict=True)], names)
    except ImportError as error:
        raise SettingsError(f"That database needs its driver: pip install {error.name}") from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise _failure(address, error, may_pass=isinstance(error, sqlalchemy.exc.OperationalError)) from None


def _column(cells: tuple[Any, ...]) -> pa.Array:
    plain: dict[type, Any] = {Decimal: float, UUID: str, dict: json.dumps}
    if plain.keys() & set(map(type, cells)):
        cells = tuple(plain[type(cell)](cell) if type(cell) in plain else cell for cell in cells)
    try:
        return pa.array(cells)
    except (pa.ArrowException, OverflowError):  # SQLite lets a column mix types
        return pa.array([None if cell is None else str(cell) for cell in cells])


def fetch(address: str, query: str | None, folder: Path) -> list[Source]:
    """Copies, in `folder`, under names that hold no credential."""
    if not is_object_store(address):
        if not query:
            raise SettingsError(redact(f"{address} is a database, so give a `query`, such as SELECT * FROM clicks."))
        if not write_query(address, query, {}, path := folder / "rows.parquet"):
            raise DataError(redact(f"{address}: the query gives 0 rows."))
        return [Source("query.parquet", path)]
    bucket, sources = Bucket(address), []
    for number, stored in enumerate(bucket.objects()):
        bucket.download(stored, path := folder / str(number))
        sources.append(Source(stored.name, path))
    return sources
