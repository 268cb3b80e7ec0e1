"""Many small files of the record as a few larger ones. Joining a file costs milliseconds, however small it is."""

import hashlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet

from ulter.sources.log_format import WorkFolder
from ulter.sources.source import Source, reading

SMALL_BYTES = 2**20
FEWEST_PACKED = 8  # fewer small files cost little as they are
PACK_BYTES = 16 * 2**20


def packed(sources: Sequence[Source], work: WorkFolder) -> list[Source]:
    """The same rows. Only files with the same columns share a pack, which has the name of the first."""
    small = [source for source in sources if _size(source) < SMALL_BYTES]
    if len(small) < FEWEST_PACKED:
        return list(sources)
    files = [source for source in sources if _size(source) >= SMALL_BYTES]
    folder = work.scratch()
    for run in _runs(small):
        by_schema = defaultdict(list)
        for source in run:
            table = read_whole(source)
            by_schema[table.schema].append((source, table))
        for members in by_schema.values():
            alike, tables = zip(*members, strict=True)
            files.append(rewritten(alike, pa.concat_tables(tables), folder / str(len(files))))
    return files


def read_whole(source: Source) -> pa.Table:
    with reading(source, "utf-8"), pyarrow.parquet.ParquetFile(source.path) as file:
        return file.read(use_threads=False)


def rewritten(sources: Sequence[Source], table: pa.Table, path: Path) -> Source:
    """A file to read in place of these. It is read once, so it is not worth compressing."""
    pyarrow.parquet.write_table(
        table.combine_chunks(),
        path,
        compression="none",
        use_dictionary=False,
        write_statistics=False,
    )
    digests = [source.digest for source in sources]
    digest = hashlib.sha256(repr(digests).encode()).hexdigest() if all(digests) else None
    return Source(sources[0].name, path, digest=digest)


def _size(source: Source) -> int:
    assert source.path
    return source.path.stat().st_size


def _runs(sources: Sequence[Source]) -> list[list[Source]]:
    """A file that is added at the end changes only the last run."""
    runs: list[list[Source]] = [[]]
    size = 0
    for source in sources:
        if size > PACK_BYTES:
            runs.append([])
            size = 0
        runs[-1].append(source)
        size += _size(source)
    return runs
