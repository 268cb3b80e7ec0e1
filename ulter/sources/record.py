"""What `ulter serve --record` writes: Parquet files of pages, and others of feedback, joined as they are read.

Feedback may come at any time, and to another worker than its page did, so the two are never joined on disk.
Any caller can add to the record, so what is stray in it is counted and named, and is never an error.
"""

import hashlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet

from ulter.arrays import Array, combine, hash_text, ranges
from ulter.errors import SettingsError, count_of
from ulter.sources.accounting import Accounting
from ulter.sources.record_fields import Fields, Kind, PageFile, numbers_of, settle_fields
from ulter.sources.record_strays import stray_labels, stray_pages, with_usual_values
from ulter.sources.schema import FILTERED, ReadOptions, normalise
from ulter.sources.source import Source, reading
from ulter.sources.tables.batches import BATCH_CELLS, BATCH_ROWS, Batch
from ulter.sources.tables.feature_columns import matches
from ulter.sources.tables.mapped import filtered, holds

NAMES_SHOWN, LONGEST_NAME_SHOWN = 5, 40
UNMATCHED = "feedback on no result that was served"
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


@dataclass(frozen=True)
class FileReading:
    """All that decides the click rows of one file of pages."""

    file: PageFile
    outcomes: pd.DataFrame  # of its results that have feedback
    kinds: Mapping[str, Kind]  # of its fields, by its own spelling
    blanked: Mapping[str, Array]  # by column, the pages on which it is read as missing
    options: ReadOptions  # its `where` has only what the record can be filtered by

    def digest(self) -> str:
        """Only what bears on this file, so that a stray request leaves the other files' cached rows in use."""
        outcomes = self.outcomes.to_numpy(float), self.outcomes["result"].to_numpy()
        arrays = [self.file.kept, *outcomes, *self.blanked.values()]
        settings = repr([self.kinds, self.options.where]).encode()
        return hashlib.sha256(b"".join(array.tobytes() for array in arrays) + settings).hexdigest()


def read_record(
    sources: Sequence[Source], options: ReadOptions, *, is_whole_log: bool = False
) -> tuple[list[Source], Accounting]:
    """A click table for each file of pages. A request that was retried counts once, as it was last served."""
    page_sources = [source for source in sources if is_recorded(source.name, PAGES)]
    events = _events([source for source in sources if is_recorded(source.name, FEEDBACK)])
    if not page_sources:
        return [], Accounting(len(events)).setting_aside(UNMATCHED, len(events), harmless=True)
    by_file = [_servings(source) for source in page_sources]
    pages = pd.concat(by_file, ignore_index=True)
    file_ends = np.cumsum([len(own) for own in by_file])[:-1]
    accounting = Accounting(int(pages["length"].sum()) + len(events))

    kept = np.ones(len(pages), bool)
    for reason, is_stray in stray_pages(pages).items():
        accounting = accounting.setting_aside(
            reason, int(pages["length"][is_stray].sum()), harmless=True
        )
        kept &= ~is_stray
    files = [
        PageFile(source, _sent_columns(source), own["length"].to_numpy(), own_kept)
        for source, own, own_kept in zip(
            page_sources, by_file, np.split(kept, file_ends), strict=True
        )
    ]

    # Feedback is joined first, so that feedback on a page that `where` leaves out is not called unmatched.
    outcomes = _outcomes(events)
    sent_values = outcomes["conversion_value"].to_numpy()
    outcomes = outcomes.assign(conversion_value=with_usual_values(sent_values))
    lowered_values = int((outcomes["conversion_value"] < sent_values).sum())
    joined = [
        _outcomes_in(file, own["key"].to_numpy(), outcomes)
        for file, own in zip(files, by_file, strict=True)
    ]
    unmatched = len(events) - sum(int(own["events"].sum()) for own in joined)
    accounting = accounting.setting_aside(UNMATCHED, unmatched, harmless=True)

    asked_for = set(map(normalise, [*options.feature_columns, *options.categorical]))
    fields = settle_fields(files, asked_for)
    unfiltered = _lacking(options.where, fields)
    if unfiltered and is_whole_log:
        raise SettingsError(
            f"where: the service's record has no field {unfiltered[0]!r}, or has it on very few pages. "
            "Send it with each result, or take it out of `where`."
        )
    options = replace(
        options, where={name: own for name, own in options.where.items() if name not in unfiltered}
    )
    if options.where:
        files = [replace(file, kept=_wanted_pages(file, options)) for file in files]
        fields = settle_fields(files, asked_for)
        wanted = np.concatenate([file.kept for file in files])
        accounting = accounting.setting_aside(
            FILTERED, int(pages["length"][kept & ~wanted].sum()), harmless=True
        )
        kept = wanted

    blanked = stray_labels(pages, kept)
    blanked_by_file = {name: np.split(is_blank, file_ends) for name, is_blank in blanked.items()}
    tables = []
    for number, file in enumerate(files):
        kinds = {name: fields.kinds.get(normalise(name), Kind.RARE) for name in file.fields.names}
        own_blanked = {name: parts[number] for name, parts in blanked_by_file.items()}
        plan = FileReading(file, joined[number], kinds, own_blanked, options)
        tables.append(file.source.made_by(partial(_click_rows, plan), plan.digest()))
    remarks = _remarks(fields, blanked, lowered_values, unfiltered)
    return tables, replace(accounting, remarks=tuple(remarks))


def _columns(file: Source, names: list[str]) -> pa.Table:
    with reading(file, "utf-8"):
        return pyarrow.parquet.ParquetFile(file.path).read(names)


def _hashes(column: pa.ChunkedArray) -> Array:
    encoded = column.combine_chunks().dictionary_encode()
    return hash_text(encoded.dictionary.to_numpy(zero_copy_only=False))[encoded.indices.to_numpy()]


def _result_keys(table: pa.Table) -> Array:
    return combine(_hashes(table["impression_id"]), _hashes(table["doc_id"]))


def _events(files: Sequence[Source]) -> pd.DataFrame:
    """All feedback, oldest first, with hashes for its ids."""
    parts = [
        pa.schema(OF_FEEDBACK).empty_table(),
        *(_columns(file, list(OF_FEEDBACK)) for file in files),
    ]
    table = pa.concat_tables(parts).sort_by("timestamp")
    events = table.select(["type", "value"]).to_pandas()
    return events.assign(key=_hashes(table["impression_id"]), result=_result_keys(table))


def _outcomes(events: pd.DataFrame) -> pd.DataFrame:
    """A row for each result with feedback, under its page's key. Repeats count once, with the latest value."""
    flags = events.assign(
        click=events["type"] == "click", conversion=events["type"] == "conversion"
    )
    by_result = flags.groupby("result", as_index=False).agg(
        key=("key", "first"),
        click=("click", "any"),
        conversion=("conversion", "any"),
        conversion_value=("value", "last"),
        events=("type", "size"),
    )
    return by_result.set_index("key").sort_index(kind="stable")


def _sent_columns(source: Source) -> pa.Schema:
    with reading(source, "utf-8"):
        schema = pyarrow.parquet.read_schema(source.path)
    return pa.schema(
        [own for own in schema if own.name not in OF_A_PAGE and own.name not in OF_A_RESULT]
    )


def _servings(source: Source) -> pd.DataFrame:
    """A row for each page of the file, in its order. A page's rows lie together, from position 1."""
    names = [
        "impression_id",
        "timestamp",
        "position",
        "candidate_count",
        "intervention",
        "device",
        "query_id",
    ]
    table = _columns(source, names)
    starts = np.flatnonzero(table["position"].to_numpy() == 1)
    tops = table.take(starts)
    return pd.DataFrame(
        {
            "key": _hashes(tops["impression_id"]),
            "time": tops["timestamp"].cast(pa.int64()).to_numpy(),
            "length": np.diff(starts, append=len(table)),
            "candidates": tops["candidate_count"].to_numpy(),
            "explores": pc.equal(tops["intervention"], "explore").to_numpy(),
            "has_query": tops["query_id"].is_valid().to_numpy(),
            "has_device": tops["device"].is_valid().to_numpy(),
            "device": _hashes(tops["device"].fill_null("")),
        }
    )


def _outcomes_in(file: PageFile, keys: Array, outcomes: pd.DataFrame) -> pd.DataFrame:
    """Those on a result that one of the file's kept pages showed. `keys` has one for each of its pages."""
    first, end = (outcomes.index.searchsorted(keys[file.kept], side) for side in ("left", "right"))
    on_its_pages = outcomes.iloc[ranges(first, end - first)]
    if on_its_pages.empty:
        return on_its_pages
    shown = _result_keys(_columns(file.source, ["impression_id", "doc_id"]))[
        np.repeat(file.kept, file.lengths)
    ]
    return on_its_pages[on_its_pages["result"].isin(shown)]


def _lacking(names: Iterable[str], fields: Fields) -> list[str]:
    """Those of `names` that are neither the record's own columns nor fields that callers usually send."""
    usual = [name for name, kind in fields.kinds.items() if kind != Kind.RARE]
    known = {*OF_A_PAGE, *OF_A_RESULT, *usual}
    return [name for name in names if normalise(name) not in known]


def _where_columns(file: PageFile, options: ReadOptions) -> dict[str, list[object]]:
    """The wanted values, by this file's spelling of each column that it has."""
    spelling = {normalise(name): name for name in (*OF_A_PAGE, *OF_A_RESULT, *file.fields.names)}
    return {
        spelling[normalise(name)]: own
        for name, own in options.where.items()
        if normalise(name) in spelling
    }


def _wanted_pages(file: PageFile, options: ReadOptions) -> Array:
    """The kept pages on which `where` leaves a row."""
    wanted = _where_columns(file, options)
    if len(wanted) < len(options.where):
        return np.zeros_like(file.kept)
    matching = [
        holds(batch, name, wanted[name], exact=False) for name, batch in file.batches(wanted)
    ]
    return file.pages_with(np.logical_and.reduce(matching))


def _kept_batches(plan: FileReading, fields: Sequence[str]) -> Iterator[Batch]:
    """The rows of the kept pages, with the record's own columns and these fields. No other field is read."""
    file, start = plan.file, 0
    names = list(
        dict.fromkeys([*OF_A_PAGE, *OF_A_RESULT, *fields, *_where_columns(file, plan.options)])
    )
    page_of_row = np.repeat(np.arange(len(file.lengths)), file.lengths)
    stored = pyarrow.parquet.ParquetFile(file.source.path, pre_buffer=False)
    for rows in stored.iter_batches(min(BATCH_ROWS, BATCH_CELLS // len(names)), columns=names):
        places = np.arange(start, start + len(rows))
        start += len(rows)
        keep = file.kept[page_of_row[places]]
        table, places = pa.table(rows).select(names).filter(keep), places[keep]
        if len(table):
            batch = filtered(Batch(file.source.name, table, places + 1), plan.options, exact=False)
            table = batch.table
            for name, is_blank in plan.blanked.items():
                column = pc.if_else(is_blank[page_of_row[batch.places - 1]], None, table[name])
                table = table.set_column(names.index(name), name, column)
            yield replace(batch, table=table)


def _click_rows(plan: FileReading) -> Iterator[Batch]:
    """The features are the numbers, and the text that `categorical` names. A stray word is a missing number."""
    usual = [name for name, kind in plan.kinds.items() if kind != Kind.RARE]
    categories = [name for name in usual if matches(name, plan.options.categorical)]
    numeric = [name for name in usual if plan.kinds[name] == Kind.NUMBER and name not in categories]
    texts = [name for name in usual if plan.kinds[name] == Kind.TEXT and name not in categories]
    by_result = plan.outcomes.set_index("result")
    for batch in _kept_batches(plan, [*numeric, *categories]):
        found = by_result.reindex(_result_keys(batch.table))
        ours = {name: batch.table[name] for name in (*OF_A_PAGE, *OF_A_RESULT)}
        ours |= {name: found[name].eq(True).to_numpy(np.int8) for name in ("click", "conversion")}
        ours["conversion_value"] = found["conversion_value"].to_numpy(float)
        features = {name: numbers_of(batch, name)[0] for name in numeric}
        features |= {name: batch.table[name] for name in categories}
        yield replace(
            batch,
            table=pa.table(ours | features),
            recorded_features=list(features),
            recorded_texts=texts,
        )


def _remarks(
    fields: Fields, blanked: Mapping[str, Array], values: int, unfiltered: Sequence[str]
) -> Iterator[str]:
    if rare := [name for name, kind in fields.kinds.items() if kind == Kind.RARE]:
        yield f"{count_of(len(rare), 'field')} ignored, as few pages have a value ({_some_of(rare)})"
    if words := fields.stray_words:
        yield f"{count_of(sum(words.values()), 'word')} among numbers read as missing ({_some_of(list(words))})"
    for name, is_blank in blanked.items():
        if is_blank.any():
            yield f"a rare {name} read as missing on {count_of(int(is_blank.sum()), 'page')}"
    if values:
        yield f"{count_of(values, 'conversion value')} far above the rest read as a usual large one"
    if unfiltered:
        yield f"`where` filters only your own files by {_some_of(unfiltered)}, which the service is not sent"


def _some_of(names: Sequence[str]) -> str:
    """Callers chose these names, so they are cut short, and control characters are escaped."""
    shown = ", ".join(repr(name[:LONGEST_NAME_SHOWN]) for name in names[:NAMES_SHOWN])
    return shown + (", ..." if len(names) > NAMES_SHOWN else "")
