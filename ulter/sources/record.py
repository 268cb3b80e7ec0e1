"""What `ulter serve --record` writes: Parquet files of pages, and others of feedback, joined as they are read.

Feedback may come at any time, and to another worker than its page did, so the two are never joined on disk.
"""

import hashlib
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ulter.arrays import Array, combine, hash_text, ranges
from ulter.sources.accounting import Accounting
from ulter.sources.schema import ReadOptions
from ulter.sources.source import Source, reading
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch, read_batches
from ulter.sources.tables.feature_columns import matches

PAGES, FEEDBACK = "ulter-pages", "ulter-feedback"  # how the files' names begin
TEAM, CHALLENGER = "live_test.team", "live_test.challenger"
TIME = pa.timestamp("us", "UTC")
# Any other column of a file of pages is a field that the caller sent with its results.
OF_A_PAGE = {
    "impression_id": pa.string(),
    "timestamp": TIME,
    "query_id": pa.string(),
    "user_id": pa.string(),
    "device": pa.string(),
    "model_version": pa.int32(),
    "intervention": pa.string(),
    "shuffle_depth": pa.int32(),
    "candidate_count": pa.int32(),
    CHALLENGER: pa.int32(),
}
OF_A_RESULT = {
    "doc_id": pa.string(),
    "position": pa.int32(),
    "original_position": pa.int32(),
    "first_stage_position": pa.int32(),
    "pinned": pa.bool_(),
    TEAM: pa.string(),
}
OF_FEEDBACK = {
    "impression_id": pa.string(),
    "timestamp": TIME,
    "doc_id": pa.string(),
    "type": pa.string(),
    "value": pa.float64(),
}


def is_recorded(name: str, kind: str = f"{PAGES}|{FEEDBACK}") -> bool:
    return bool(re.fullmatch(rf"({kind})-.*\.parquet", Path(name).name))


def read_record(files: Sequence[Source], options: ReadOptions) -> tuple[list[Source], Accounting]:
    """A click table for each file of pages. A request that was retried counts once, as it was last served."""
    pages = [file for file in files if is_recorded(file.name, PAGES)]
    events = _events([file for file in files if is_recorded(file.name, FEEDBACK)])
    outcomes = _outcomes(events)
    served = [_servings(file) for file in pages]
    latest = ~pd.concat(served or [_no_servings()], ignore_index=True).sort_values("time").duplicated("key", "last")
    is_latest = np.split(latest.sort_index().to_numpy(), np.cumsum([len(own) for own in served]))

    tables, rows, retried, joined = [], 0, 0, 0
    for file, own, kept in zip(pages, served, is_latest, strict=False):
        first, end = (outcomes.index.searchsorted(own["key"][kept].to_numpy(), side) for side in ("left", "right"))
        mine = outcomes.iloc[ranges(first, end - first)]
        if len(mine):
            shown = _columns(file, ["impression_id", "doc_id"])
            mine = mine[mine["result"].isin(_result_keys(shown))]
        depends_on = hashlib.sha256(kept.tobytes() + mine.to_numpy(float).tobytes() + mine["result"].values.tobytes())
        tables.append(file.made_by(partial(_click_rows, file, kept, mine, options), depends_on.hexdigest()))
        rows, retried = rows + own["length"].sum(), retried + own["length"][~kept].sum()
        joined += mine["events"].sum()
    accounting = Accounting(int(rows) + len(events)).setting_aside("served again under one id", int(retried))
    return tables, accounting.setting_aside("feedback on no result that was served", len(events) - int(joined))


def _columns(file: Source, names: list[str]) -> pa.Table:
    with reading(file, "utf-8"):
        return pyarrow.parquet.ParquetFile(file.path).read(names)


def _hashes(column: pa.ChunkedArray) -> Array:
    encoded = column.combine_chunks().dictionary_encode()
    return hash_text(encoded.dictionary.to_numpy(zero_copy_only=False))[encoded.indices.to_numpy()]


def _result_keys(table: pa.Table) -> Array:
    return combine(_hashes(table["impression_id"]), _hashes(table["doc_id"]))


def _no_servings() -> pd.DataFrame:
    return pd.DataFrame({"key": np.zeros(0, np.uint64), "time": 0, "length": 0})


def _servings(file: Source) -> pd.DataFrame:
    """A row for each page of the file, in its order. A page's rows lie together, from position 1."""
    table = _columns(file, ["impression_id", "timestamp", "position"])
    starts = np.flatnonzero(table["position"].to_numpy() == 1)
    tops = table.take(starts)
    time, length = tops["timestamp"].cast(pa.int64()).to_numpy(), np.diff(starts, append=len(table))
    return pd.DataFrame({"key": _hashes(tops["impression_id"]), "time": time, "length": length})


def _events(files: Sequence[Source]) -> pd.DataFrame:
    """All feedback, oldest first, with hashes for its ids."""
    parts = [pa.schema(OF_FEEDBACK).empty_table(), *(_columns(file, list(OF_FEEDBACK)) for file in files)]
    table = pa.concat_tables(parts).sort_by("timestamp")
    events = table.select(["type", "value"]).to_pandas()
    return events.assign(key=_hashes(table["impression_id"]), result=_result_keys(table))


def _outcomes(events: pd.DataFrame) -> pd.DataFrame:
    """A row for each result with feedback, under its page's key. Repeats count once, with the latest value."""
    flags = events.assign(click=events["type"] == "click", conversion=events["type"] == "conversion")
    by_result = flags.groupby("result", as_index=False).agg(
        key=("key", "first"),
        click=("click", "any"),
        conversion=("conversion", "any"),
        conversion_value=("value", "last"),
        events=("type", "size"),
    )
    return by_result.set_index("key").sort_index(kind="stable")


def _click_rows(file: Source, kept: Array, outcomes: pd.DataFrame, options: ReadOptions) -> Iterator[Batch]:
    earlier_pages, by_result = 0, outcomes.set_index("result")
    for batch in read_batches(file, (), "utf-8"):
        page = earlier_pages + np.cumsum(batch.table["position"].to_numpy() == 1) - 1
        earlier_pages, keep = page[-1] + 1, kept[page]
        table = batch.table.filter(keep)
        found = by_result.reindex(_result_keys(table))
        batch = replace(batch, table=table, places=batch.places[keep])
        features = dict(_features(batch, options))
        ours = {name: table[name] for name in (*OF_A_PAGE, *OF_A_RESULT)}
        ours |= {name: found[name].eq(True).to_numpy(np.int8) for name in ("click", "conversion")}
        ours["conversion_value"] = found["conversion_value"].to_numpy(float)
        yield replace(batch, table=pa.table(ours | features), recorded_features=list(features))


def _features(batch: Batch, options: ReadOptions) -> Iterator[tuple[str, Array | pa.ChunkedArray]]:
    """Numbers, and the text that `categorical` names. A word among numbers is missing: nobody can edit these files."""
    for name in batch.table.column_names:
        if name in OF_A_PAGE or name in OF_A_RESULT:
            continue
        if matches(name, options.categorical) or pa.types.is_floating(batch.table[name].type):
            yield name, batch.table[name]
            continue
        words = values.text(batch, name)
        numbers = pd.to_numeric(words.series().str.lower().replace(values.TRUTH), errors="coerce")
        if (numbers := numbers.to_numpy(float, na_value=np.nan)[words.codes]).size and not np.isnan(numbers).all():
            yield name, numbers
