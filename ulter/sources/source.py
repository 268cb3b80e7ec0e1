"""One file or frame: its format, how to open it as text, and the errors of reading it."""

import codecs
import csv
import io
import json
import re
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import duckdb
import pyarrow as pa

from ulter.errors import DataError
from ulter.sources.batch import Batch
from ulter.sources.schema import MAX_LINE_BYTES

JOIN_MEMORY = "400MB"  # beyond this, DuckDB's tables and joins spill to disk
JOIN_THREADS = 2  # each needs a share of that memory
KINDS = {
    **dict.fromkeys([".csv", ".tsv", ".txt"], "text"),
    **dict.fromkeys([".parquet", ".pq"], "parquet"),
    **dict.fromkeys([".jsonl", ".ndjson", ".json"], "json"),
}
# Endings that say nothing of the format: none, as in part-00000, a date or a number, and general ones.
SILENT_ENDING = re.compile(r"|\.\d[^.]*|\.log|\.dat")
GZIP_MAGIC, PARQUET_MAGIC = b"\x1f\x8b", b"PAR1"


@dataclass(frozen=True)
class Source:
    """One table. `name` is what messages call it, and its ending gives a file's format."""

    name: str
    path: Path | None = None
    table: pa.Table | None = None
    batches: Callable[[], Iterable[Batch]] | None = None  # where a format makes the rows
    digest: str | None = None  # changes when the content does; `ulter run` caches by it

    def made_by(
        self, batches: Callable[[], Iterable[Batch]], depends_on: object = None
    ) -> "Source":
        """The table that a format makes of this file. `depends_on` is whatever else decides its rows, as JSON."""
        return Source(self.name, batches=batches, digest=json.dumps([self.digest, depends_on]))

    @property
    def ending(self) -> str:
        return Path(self.name.lower().removesuffix(".gz")).suffix

    @property
    def compression(self) -> str | None:
        if self.path and SILENT_ENDING.fullmatch(self.ending):
            with self.path.open("rb") as file:
                return "gzip" if file.read(len(GZIP_MAGIC)) == GZIP_MAGIC else None
        return "gzip" if self.name.lower().endswith(".gz") else None

    def kind(self, encoding: str) -> str:
        """One of "frame", "parquet", "json" or "text". If the name does not say, the first bytes do."""
        if self.table is not None:
            return "frame"
        if self.ending in KINDS:
            return KINDS[self.ending]
        if not SILENT_ENDING.fullmatch(self.ending):
            raise DataError(
                f"{self.name}: the name does not end in a format that ulter reads "
                f"({', '.join(KINDS)}; text may add .gz). Convert it, or move it out of the log."
            )
        with reading(self, encoding):
            with self.open() as file:
                if file.read(len(PARQUET_MAGIC)) == PARQUET_MAGIC:
                    return "parquet"
            with self.open_text(encoding) as text:
                beginning = text.read(io.DEFAULT_BUFFER_SIZE)
        return "json" if re.match(r"\s*\[?\s*\{", beginning) else "text"

    def open(self) -> pa.NativeFile:
        """The file's bytes, unzipped if need be."""
        return pa.input_stream(str(self.path), compression=self.compression)

    def open_text(self, encoding: str) -> io.TextIOWrapper:
        return io.TextIOWrapper(
            self.open(), encoding="utf-8-sig" if is_utf8(encoding) else encoding
        )


def connect(spill_folder: Path | None = None) -> duckdb.DuckDBPyConnection:
    """A DuckDB in memory. With a `spill_folder` its memory is bounded, and rows may come in any order."""
    config: dict[str, str | bool | int | float | list[str]] = {
        "autoinstall_known_extensions": False,
        "temp_directory": "",
    }
    if spill_folder:
        config |= {
            "temp_directory": str(spill_folder / "spill"),
            "memory_limit": JOIN_MEMORY,
            "threads": JOIN_THREADS,
        }
    connection = duckdb.connect(config=config | {"preserve_insertion_order": not spill_folder})
    connection.execute("SET TimeZone = 'UTC'; SET enable_progress_bar = false")
    return connection


def literal_path(path: Path | None) -> str:
    """DuckDB would take these characters for a pattern."""
    return re.sub(r"[*?\[]", r"[\g<0>]", str(path))


def is_utf8(encoding: str) -> bool:
    return codecs.lookup(encoding).name in ("utf-8", "utf-8-sig")


@contextmanager
def reading(source: Source, encoding: str) -> Iterator[None]:
    """Turn a reading library's failure into an error that names the file."""
    try:
        yield
    except (UnicodeError, pa.ArrowException, duckdb.Error, OSError, csv.Error) as error:
        cause = str(error).split("\n")[0].replace(str(source.path), source.name)[:300]
        if isinstance(error, UnicodeError) or re.search("utf-?8|unicode", cause, re.IGNORECASE):
            raise wrong_encoding(source, encoding) from error
        if re.search("straddl|maximum_object_size", cause):
            raise long_line(source) from error
        raise DataError(
            f"{source.name}: cannot be read; it may be damaged or still being written ({cause})."
        ) from error


def wrong_encoding(source: Source, encoding: str) -> DataError:
    return DataError(
        f"{source.name}: the text is not {encoding.upper()}. Set encoding to the one that it is saved in, such as "
        '"cp1252" or "utf-16" from Excel, or "utf-8". It applies to every text file.'
    )


def empty_file(source: Source, unit: str) -> DataError:
    return DataError(f"{source.name}: the file is empty (0 {unit}). Remove it or export it again.")


def long_line(source: Source) -> DataError:
    return DataError(
        f"{source.name}: a line is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB, or a quote is never closed."
    )


@contextmanager
def in_utf8(source: Source, encoding: str) -> Iterator[Source]:
    """DuckDB reads JSON only as UTF-8."""
    if is_utf8(encoding):
        with source.open_text(encoding) as text:
            if "\0" in text.read(2):
                raise wrong_encoding(source, encoding)
        yield source
        return
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "table.json")
        with source.open_text(encoding) as text, path.open("w", encoding="utf-8") as copy:
            shutil.copyfileobj(text, copy)
        yield Source(source.name.removesuffix(".gz"), path)
