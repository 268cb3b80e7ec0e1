"""The files that `ulter serve --record` writes, and their columns.

    ulter-pages-*.parquet      a row for each result shown; a page's rows lie together, from the top
    ulter-unshown-*.parquet    a row for each candidate that a page did not show
    ulter-feedback-*.parquet   a row for each click, step, conversion, refund, or correction of a page's order

Any column that is not listed here is a field that the caller sent, or that the catalogue gave.
Version 1 of the record had no files of unshown candidates, no session_id, no doc_ids, no ids of
people or orders in its feedback, and no columns that begin with "ulter.".
A column that a file lacks is read as empty, so both versions are read in the same way.
"""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet

from ulter.arrays import Array, combine, hash_text
from ulter.sources.schema import ARM, COLUMNS, INTERNAL_PREFIX, normalise
from ulter.sources.source import Source, reading

RECORD_FOLDER = "data/clicks/served"
# How the files' names begin.
PAGES = "ulter-pages"
UNSHOWN = "ulter-unshown"
FEEDBACK = "ulter-feedback"

TEAM = "live_test.team"
CHALLENGER = "live_test.challenger"
# How many results came on earlier pages of the same impression.
OFFSET = INTERNAL_PREFIX + "offset"
# By the service's own clock. It differs from the timestamp if the caller gave that.
SERVED_AT = INTERNAL_PREFIX + "served_at"
# The names of the fields that describe the whole page, as a JSON list.
CONTEXT = INTERNAL_PREFIX + "context"
# The names of the fields that the catalogue filled in, as a JSON list.
LOOKED_UP = INTERNAL_PREFIX + "looked_up"
# The score that a result had, if a model gave it one; and before its name, each part that a state or a taste added.
SCORE = INTERNAL_PREFIX + "score"
ADDED = INTERNAL_PREFIX + "added."
# The type of feedback that says in which order a page's results were really shown.
SHOWN = "shown"

TIME = pa.timestamp("us", "UTC")
OF_A_PAGE = {
    "impression_id": pa.string(),
    "timestamp": TIME,
    "query_id": pa.string(),
    "user_id": pa.string(),
    "session_id": pa.string(),
    "device": pa.string(),
    "model_version": pa.int32(),
    "intervention": pa.string(),
    "shuffle_depth": pa.int32(),
    "candidate_count": pa.int32(),
    CHALLENGER: pa.int32(),
    OFFSET: pa.int32(),
    SERVED_AT: TIME,
    CONTEXT: pa.string(),
    LOOKED_UP: pa.string(),
    ARM: pa.string(),
}
OF_A_RESULT = {
    "doc_id": pa.string(),
    "position": pa.int32(),
    "original_position": pa.int32(),
    "first_stage_position": pa.int32(),
    "pinned": pa.bool_(),
    TEAM: pa.string(),
}
OF_A_SHOWN_ROW = OF_A_PAGE | OF_A_RESULT
# An unshown candidate repeats only what finds its page, and what `forget` and retention go by.
OF_AN_UNSHOWN_PAGE = ("impression_id", "timestamp", "query_id", "user_id", OFFSET, SERVED_AT)
OF_FEEDBACK = {
    "impression_id": pa.string(),
    "timestamp": TIME,
    "doc_id": pa.string(),
    "type": pa.string(),
    "value": pa.float64(),
    "doc_ids": pa.list_(pa.string()),
    "user_id": pa.string(),
    "session_id": pa.string(),
    "order_id": pa.string(),
}


class Feedback(NamedTuple):
    """A row of a feedback file. Its timestamp is when it happened, in microseconds since 1970."""

    impression_id: str | None
    timestamp: int
    doc_id: str | None
    type: str
    value: float | None
    doc_ids: Sequence[str] | None = None
    user_id: str | None = None
    session_id: str | None = None
    order_id: str | None = None


def is_recorded(name: str, kind: str = f"{PAGES}|{UNSHOWN}|{FEEDBACK}") -> bool:
    """Whether a file is one of the record's, or one of this `kind`."""
    return bool(re.fullmatch(rf"({kind})-.*\.parquet", Path(name).name))


def is_own_column(name: str) -> bool:
    """Whether ulter gives this name a meaning, so that a caller's field cannot have it."""
    plain = normalise(name)
    return plain in COLUMNS or plain in (TEAM, CHALLENGER) or plain.startswith(INTERNAL_PREFIX)


def completed(table: pa.Table, types: Mapping[str, pa.DataType]) -> pa.Table:
    """The table with each of these columns, in its type. One that it lacks is empty."""
    columns = dict(zip(table.column_names, table.columns, strict=True))
    for name, kind in types.items():
        columns[name] = columns[name].cast(kind) if name in columns else pa.nulls(len(table), kind)
    return pa.table(columns)


def read_columns(source: Source, types: Mapping[str, pa.DataType]) -> pa.Table:
    """These columns of a file, in this order. One that it lacks is empty."""
    with reading(source, "utf-8"), pyarrow.parquet.ParquetFile(source.path) as file:
        in_file = set(file.schema_arrow.names)
        stored = [name for name in types if name in in_file]
        return completed(file.read(stored), types).select(list(types))


def row_count(source: Source) -> int:
    with reading(source, "utf-8"):
        return int(pyarrow.parquet.read_metadata(source.path).num_rows)


def rows_with_field(source: Source, name: str) -> int:
    """How many rows of a file of pages were sent this field, in any spelling."""
    fields = {own.name: own.type for own in sent_fields(source)}
    spelt = {own: kind for own, kind in fields.items() if normalise(own) == normalise(name)}
    return sum(len(own) - own.null_count for own in read_columns(source, spelt).columns)


def sent_fields(source: Source) -> pa.Schema:
    """The columns of a file of pages that callers sent."""
    with reading(source, "utf-8"):
        schema = pyarrow.parquet.read_schema(source.path)
    return pa.schema([column for column in schema if not is_own_column(column.name)])


def hashes_of(texts: pa.ChunkedArray) -> Array:
    """A hash of each text. A missing one is the empty text."""
    encoded = texts.fill_null("").combine_chunks().dictionary_encode()
    distinct = encoded.dictionary.to_numpy(zero_copy_only=False)
    return hash_text(distinct)[encoded.indices.to_numpy()]


def result_keys(table: pa.Table) -> Array:
    """A hash of each row's impression_id and doc_id, by which feedback finds its result."""
    return combine(hashes_of(table["impression_id"]), hashes_of(table["doc_id"]))
