"""Logs that live elsewhere: in an SQL database, through SQLAlchemy, or in an object store, through Arrow."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.fs

from ulter.environment import redact
from ulter.errors import DataError, PassingError, SettingsError
from ulter.sources.database import fetch_parts, write_parts
from ulter.sources.source import Source
from ulter.sources.tables.batches import is_stray

UNFINISHED = (".tmp", ".inprogress", "._COPYING_")  # endings of objects that a writer will rename
LARGEST_EMPTY_PART = 128  # bytes: gzip's own header and a name, with nothing after them
REFUSED = re.compile(
    r"authentication|password|does not exist|access.?denied|forbidden|signature|no.?such.?bucket",
    re.I,
)


def is_address(given: Any) -> bool:
    return isinstance(given, str) and bool(re.match(r"[a-z][\w+]*://", given))


def is_object_store(address: str) -> bool:
    return address.partition("://")[0] in ("s3", "gs", "gcs", "abfs", "abfss", "file")


def _failure(address: str, error: Exception, *, may_pass: bool = True) -> Exception:
    message = redact(f"{address}: {str(error).strip().splitlines()[0][:300]}")
    return (
        PassingError(message)
        if may_pass and not REFUSED.search(str(error))
        else SettingsError(message)
    )


class Stored(NamedTuple):
    """One object."""

    name: str  # below the address
    path: str
    stamp: str  # changes when it is written again


class Bucket:
    """The files under one address in an object store, such as s3://shop/clicks."""

    def __init__(self, address: str) -> None:
        self.address = address
        with self._reaching():
            if address.startswith("s3://"):
                # Given only an address, Arrow would ask Amazon for the bucket's region, whatever the endpoint.
                endpoint = os.environ.get("AWS_ENDPOINT_URL_S3") or os.environ.get(
                    "AWS_ENDPOINT_URL"
                )
                self.files, self.root = (
                    pyarrow.fs.S3FileSystem(endpoint_override=endpoint),
                    address[5:].rstrip("/"),
                )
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
        """Those that hold data, in the order of their names."""
        with self._reaching():
            own = self.files.get_file_info(self.root)
            found = (
                [own]
                if own.is_file
                else self.files.get_file_info(pyarrow.fs.FileSelector(self.root, recursive=True))
            )
        base = PurePosixPath(self.root).parent if own.is_file else self.root
        named = sorted(
            (PurePosixPath(info.path).relative_to(base).as_posix(), info)
            for info in found
            if info.is_file
        )
        # A name with `..` in it counts as a hidden one too, so nothing is written outside its folder.
        return [
            Stored(name, info.path, f"{info.size} {info.mtime_ns}")
            for name, info in named
            if not is_stray(Path(name))
            and not name.endswith(UNFINISHED)
            and not self._is_empty(info)
        ]

    def _is_empty(self, info: pyarrow.fs.FileInfo) -> bool:
        """A writer with several workers leaves an empty part for each one that had no rows."""
        if not 0 < info.size <= LARGEST_EMPTY_PART:
            return not info.size
        with (
            self._reaching(),
            self.files.open_input_stream(info.path) as part,
        ):  # Arrow unpacks it by its ending
            return part.read().strip() in (b"", b"[]")

    def download(self, stored: Stored, target: Path) -> None:
        with self._reaching():
            pyarrow.fs.copy_files(
                stored.path,
                str(target),
                source_filesystem=self.files,
                destination_filesystem=pyarrow.fs.LocalFileSystem(),
            )


def write_query(address: str, query: str, parameters: Mapping[str, datetime], target: Path) -> bool:
    """Write a query's rows as Parquet. False if there are none."""
    import sqlalchemy  # slow to import, and most logs are files

    try:
        return write_parts(fetch_parts(address, query, parameters), target)
    except ImportError as error:
        raise SettingsError(f"That database needs its driver: pip install {error.name}") from None
    except sqlalchemy.exc.SQLAlchemyError as error:
        raise _failure(
            address, error, may_pass=isinstance(error, sqlalchemy.exc.OperationalError)
        ) from None


def fetch(address: str, query: str | None, folder: Path) -> list[Source]:
    """Copies, in `folder`, under names that hold no credential."""
    if not is_object_store(address):
        if not query:
            raise SettingsError(
                redact(f"{address} is a database, so give a `query`, such as SELECT * FROM clicks.")
            )
        path = folder / "rows.parquet"
        if not write_query(address, query, {}, path):
            raise DataError(redact(f"{address}: the query gives 0 rows."))
        return [Source("query.parquet", path)]
    bucket = Bucket(address)
    sources = []
    for number, stored in enumerate(bucket.objects()):
        path = folder / str(number)
        bucket.download(stored, path)
        sources.append(Source(stored.name, path))
    return sources
