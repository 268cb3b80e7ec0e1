"""What `ulter serve --record` writes: Parquet files of pages, and others of feedback, joined as they are read.

Feedback may come at any time, and to another worker than its page did, so the two are never joined on disk.
"""

import hashlib
import re
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet

from ulter.arrays import Array, combine, hash_text, ranges
from ulter.sources.accounting import Accounting
from ulter.sources.schema import ReadOptions, normalise
from ulter.sources.source import Source, reading
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch, read_batches
from ulter.sources.tables.feature_columns import matches

PAGES, FEEDBACK = "ulter-pages", "ulter-feedback"  # how the files' names begin
TEAM, CHALLENGER = "live_test.team", "live_test.challenger"
PAGES_JUDGED = 20_000
STRAY_WORDS = 0.001  # the share of pages that may have a word in a numeric field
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

    numeric, tables, rows, retried, joined = _numeric_fields(pages), [], 0, 0, 0
    for file, own, kept in zip(pages, served, is_latest, strict=False):
        first, end = (outcomes.index.searchsorted(own["key"][kept].to_numpy(), side) for side in ("left", "right"))
        mine = outcomes.iloc[ranges(first, end - first)]
        if len(mine):
            shown = _columns(file, ["impression_id", "doc_id"])
            mine = mine[mine["result"].isin(_result_keys(shown))]
        depends_on = hashlib.sha256(kept.tobytes() + mine.to_numpy(float).tobytes() + mine["result"].values.tobytes())
        depends_on.update(repr(numeric).encode())
        tables.append(file.made_by(partial(_click_rows, file, kept, mine, options, numeric), depends_on.hexdigest()))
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


def _click_rows(
    file: Source, kept: Array, outcomes: pd.DataFrame, options: ReadOptions, numeric: Collection[str]
) -> Iterator[Batch]:
    earlier_pages, by_result = 0, outcomes.set_index("result")
    for batch in read_batches(file, (), "utf-8"):
        page = earlier_pages + np.cumsum(batch.table["position"].to_numpy() == 1) - 1
        earlier_pages, keep = page[-1] + 1, kept[page]
        table = batch.table.filter(keep)
        found = by_result.reindex(_result_keys(table))
        batch = replace(batch, table=table, places=batch.places[keep])
        features = dict(_features(batch, options, numeric))
        ours = {name: table[name] for name in (*OF_A_PAGE, *OF_A_RESULT)}
        ours |= {name: found[name].eq(True).to_numpy(np.int8) for name in ("click", "conversion")}
        ours["conversion_value"] = found["conversion_value"].to_numpy(float)
        texts = [name for name in _fields(table.column_names) if name not in features]
        yield replace(batch, table=pa.table(ours | features), recorded_features=list(features), recorded_texts=texts)


def _features(
    batch: Batch, options: ReadOptions, numeric: Collection[str]
) -> Iterator[tuple[str, Array | pa.ChunkedArray]]:
    """Numbers, and the text that `categorical` names. A stray word is a missing number: nobody can edit these files."""
    for name in _fields(batch.table.column_names):
        if matches(name, options.categorical):
            yield name, batch.table[name]
        elif normalise(name) in numeric:
            yield name, _numbers(batch, name)[0]


def _fields(columns: Sequence[str]) -> list[str]:
    return [name for name in columns if name not in OF_A_PAGE and name not in OF_A_RESULT]


def _numbers(batch: Batch, name: str) -> tuple[Array, Array]:
    """The numbers, and which rows hold a word instead."""
    if pa.types.is_floating(batch.table[name].type):
        return batch.table[name].to_numpy(), np.zeros(len(batch.table), bool)
    words = values.text(batch, name)
    numbers = pd.to_numeric(words.series().str.lower().replace(values.TRUTH), errors="coerce")
    numbers = numbers.to_numpy(float, na_value=np.nan)
    return numbers[words.codes], (np.isnan(numbers) & ~words.is_blank())[words.codes]


def _numeric_fields(pages: Sequence[Source]) -> list[str]:
    """The normalised names of the fields that callers send as numbers, judged by the newest pages.

    One file cannot tell: it may hold only the brand "007". And a model that took such a field for a number would
    refuse every request with a word in it.
    """
    with_numbers, with_words, judged = set(), Counter[str](), 0
    for file in sorted(pages, key=lambda file: Path(file.name).name, reverse=True):
        with reading(file, "utf-8"):
            schema = pyarrow.parquet.read_schema(file.path)
        texts = [name for name in _fields(schema.names) if not pa.types.is_floating(schema.field(name).type)]
        with_numbers |= {normalise(name) for name in _fields(schema.names) if name not in texts}
        if judged < PAGES_JUDGED:
            table = _columns(file, ["position", *texts])
            page = np.cumsum(table["position"].to_numpy() == 1)
            judged += int(page.max(initial=0))
            for name in texts:
                numbers, is_word = _numbers(Batch(file.name, table, page), name)
                with_numbers |= set() if np.isnan(numbers).all() else {normalise(name)}
                with_words[normalise(name)] += len(np.unique(page[is_word]))
    return sorted(name for name in with_numbers if with_words[name] <= 1 + STRAY_WORDS * judged)
