"""One file of the record's pages as a click table, once the whole record has been looked at."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ulter.arrays import Array
from ulter.sources.batch import Batch
from ulter.sources.record_feedback import HIDDEN
from ulter.sources.record_fields import Kind, PageFile, numbers_of
from ulter.sources.record_format import LOOKED_UP, OF_A_SHOWN_ROW, OFFSET, SERVED_AT, completed
from ulter.sources.schema import (
    ARM,
    CALLERS_CLOCK,
    OUTCOME_TIMES,
    SEGMENT_PREFIX,
    ReadOptions,
    normalise,
)
from ulter.sources.tables.batches import BATCH_CELLS, BATCH_ROWS
from ulter.sources.tables.feature_columns import matches
from ulter.sources.tables.mapped import filtered


@dataclass(frozen=True)
class FileReading:
    """All that decides the click rows of one file of pages."""

    file: PageFile
    # These two are as in `JoinedFeedback`, with the file's row numbers as their index.
    outcomes: pd.DataFrame
    corrections: pd.Series
    # The kind of each field, by the file's own spelling.
    kinds: Mapping[str, Kind]
    # By column, the pages on which it is read as missing.
    blanked: Mapping[str, Array]
    # By name, each page's value of a field that is a segment.
    segments: Mapping[str, Array]
    # Its `where` has only what the record can be filtered by.
    options: ReadOptions

    def digest(self) -> str:
        """Only what bears on this file, so that a stray request leaves the other files' cached rows in use."""
        digest = hashlib.sha256()
        for by_row in (self.outcomes, self.corrections):
            digest.update(pd.util.hash_pandas_object(by_row).to_numpy().tobytes())
        for by_page in (self.file.kept, *self.blanked.values()):
            digest.update(by_page.tobytes())
        digest.update(repr([self.kinds, list(self.segments), self.options.where]).encode())
        return digest.hexdigest()


def page_ids(table: pa.Table) -> pa.ChunkedArray:
    """The id of each row's page in the log. A later page of an impression gets an id of its own.

    It was a request of its own, so it may have had another model, other candidates and another time.
    """
    offset = table[OFFSET].fill_null(0)
    if not pc.max(offset).as_py():
        return table["impression_id"]
    with_offset = pc.binary_join_element_wise(
        table["impression_id"], offset.cast(pa.string()), " at offset "
    )
    return pc.if_else(pc.equal(offset, 0), table["impression_id"], with_offset)


def filter_columns(file: PageFile) -> dict[str, str]:
    """For each name that `where` may use, this file's column."""
    own = {name: name for name in OF_A_SHOWN_ROW} | {"arm": ARM}
    return own | {normalise(name): name for name in file.fields.names}


def wanted_values(file: PageFile, options: ReadOptions) -> dict[str, list[object]]:
    """The values that `where` asks for, by each of its columns that this file has."""
    columns = filter_columns(file)
    return {
        columns[normalise(name)]: wanted
        for name, wanted in options.where.items()
        if normalise(name) in columns
    }


def click_rows(reading: FileReading) -> Iterator[Batch]:
    """The features are the numbers, and the text that `categorical` names. A stray word is a missing number."""
    kinds = reading.kinds
    usual = [name for name in kinds if kinds[name] != Kind.RARE]
    categories = [name for name in usual if matches(name, reading.options.categorical)]
    numeric = [name for name in usual if kinds[name] == Kind.NUMBER and name not in categories]
    texts = [name for name in usual if kinds[name] == Kind.TEXT and name not in categories]
    page_of_row = reading.file.page_of_row()

    for batch in _kept_batches(reading, [*numeric, *categories]):
        row = batch.places - 1
        page = page_of_row[row]
        columns = {name: batch.table[name] for name in OF_A_SHOWN_ROW}
        columns["impression_id"] = page_ids(batch.table)
        columns[CALLERS_CLOCK] = pc.not_equal(columns["timestamp"], columns[SERVED_AT])
        for name, is_blank in reading.blanked.items():
            if name in OF_A_SHOWN_ROW:
                columns[name] = pc.if_else(is_blank[page], None, columns[name])
        for name, labels in reading.segments.items():
            labels = np.where(reading.blanked[name], "", labels)
            columns[SEGMENT_PREFIX + name] = pa.array(labels, pa.string()).take(page)
        columns |= _outcome_columns(reading.outcomes.reindex(row))
        if len(reading.corrections):
            columns |= _corrected_columns(batch.table, reading.corrections.reindex(row))

        features = {name: numbers_of(batch, name)[0] for name in numeric}
        features |= {name: batch.table[name] for name in categories}
        yield replace(
            batch,
            table=pa.table(columns | features),
            recorded_features=_chosen(list(features), batch.table, reading.options),
            recorded_texts=texts,
        )


def _chosen(fields: list[str], table: pa.Table, options: ReadOptions) -> list[str]:
    """`feature_columns` chooses among the fields that callers send. All of the catalogue's are features."""
    if not options.feature_columns:
        return fields
    name_lists = table[LOOKED_UP].unique().drop_null().to_pylist()
    looked_up = {normalise(name) for names in name_lists for name in json.loads(names)}
    return [
        name
        for name in fields
        if normalise(name) in looked_up or matches(name, options.feature_columns)
    ]


def _kept_batches(reading: FileReading, fields: Sequence[str]) -> Iterator[Batch]:
    """The rows that count, with the record's own columns and these fields. No other field is read."""
    file = reading.file
    where = wanted_values(file, reading.options)
    options = replace(reading.options, where=where)
    is_kept = np.repeat(file.kept, file.lengths)
    is_kept[reading.corrections.index[reading.corrections == HIDDEN]] = False

    stored = pyarrow.parquet.ParquetFile(file.source.path, pre_buffer=False)
    wanted = {*OF_A_SHOWN_ROW, *fields, *where}
    names = [name for name in stored.schema_arrow.names if name in wanted]
    batch_rows = min(BATCH_ROWS, BATCH_CELLS // len(wanted))
    start = 0
    for rows in stored.iter_batches(batch_rows, columns=names):
        numbers = np.arange(start, start + len(rows))
        start += len(rows)
        keep = is_kept[numbers]
        if keep.any():
            table = completed(pa.table(rows).filter(keep), OF_A_SHOWN_ROW)
            batch = Batch(file.source.name, table, numbers[keep] + 1)
            yield filtered(batch, options, exact=False)


def _outcome_columns(outcomes: pd.DataFrame) -> dict[str, Array]:
    """`outcomes` has a row for each row of a batch, which is empty if that has no feedback."""
    columns = {"conversion_value": outcomes["conversion_value"].to_numpy(float)}
    for label, time_column in OUTCOME_TIMES.items():
        time = outcomes[f"{label}_time"]
        columns[label] = time.notna().to_numpy(np.int8)
        columns[time_column] = time.to_numpy("datetime64[us]")
    return columns


def _corrected_columns(table: pa.Table, positions: pd.Series) -> dict[str, pa.ChunkedArray]:
    """A page that the caller changed is read in the order shown. That order was not drawn at random."""
    is_corrected = positions.notna().to_numpy()
    as_shown = positions.fillna(0).to_numpy(np.int32)
    return {
        "position": pc.if_else(is_corrected, as_shown, table["position"]),
        "original_position": pc.if_else(is_corrected, as_shown, table["original_position"]),
        "intervention": pc.if_else(is_corrected, "none", table["intervention"]),
        "shuffle_depth": pc.if_else(is_corrected, None, table["shuffle_depth"]),
    }
