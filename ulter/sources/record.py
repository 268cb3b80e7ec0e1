"""Read what `ulter serve --record` wrote as click tables. `record_format` describes the files.

Feedback may come at any time, and to another worker than its page did, so the two are joined only here.
Any caller can add to the record, so what is stray in it is counted and named, and is never an error.
"""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array
from ulter.errors import SettingsError, count_of
from ulter.sources.accounting import Accounting
from ulter.sources.batch import Batch
from ulter.sources.log_format import WorkFolder
from ulter.sources.record_feedback import HIDDEN, join_feedback, read_feedback
from ulter.sources.record_fields import Fields, Kind, PageFile, settle_fields
from ulter.sources.record_format import (
    CONTEXT,
    FEEDBACK,
    OF_A_SHOWN_ROW,
    OFFSET,
    PAGES,
    SERVED_AT,
    hashes_of,
    is_recorded,
    read_columns,
    sent_fields,
)
from ulter.sources.record_packs import packed
from ulter.sources.record_rows import FileReading, click_rows, page_ids, wanted_values
from ulter.sources.record_strays import rare_labels, stray_labels, stray_pages
from ulter.sources.schema import FILTERED, MOST_LAYOUTS, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables import values
from ulter.sources.tables.mapped import holds

# How many fields a remark names, and how many characters of each name.
NAMES_SHOWN = 5
LONGEST_NAME_SHOWN = 40
UNMATCHED = "feedback on no result that was served"
UNCOUNTED = "steps that `conversion_actions` does not name"
TAKEN_OFF = "taken off the page by the caller"
PAGE_FACTS = (
    "impression_id",
    "timestamp",
    "position",
    "candidate_count",
    "intervention",
    "device",
    "query_id",
    "user_id",
    "session_id",
    OFFSET,
    SERVED_AT,
    CONTEXT,
)


def read_record(
    sources: Sequence[Source],
    options: ReadOptions,
    work: WorkFolder | None = None,
    *,
    is_whole_log: bool = False,
) -> tuple[list[Source], Accounting]:
    """A click table for each file of pages, or with a `work` folder, for each pack of small ones."""
    page_sources = [source for source in sources if is_recorded(source.name, PAGES)]
    events = read_feedback([source for source in sources if is_recorded(source.name, FEEDBACK)])
    settle_where = partial(filtering_by, options=options, is_whole_log=is_whole_log)
    return join_record(page_sources, events, options, work, settle_where)


def filtering_by(
    usual_fields: Iterable[str], options: ReadOptions, *, is_whole_log: bool
) -> ReadOptions:
    """With a `where` that has only the record's own columns, and fields that callers usually send."""
    known = {*OF_A_SHOWN_ROW, "arm", *map(normalise, usual_fields)}
    where = {name: wanted for name, wanted in options.where.items() if normalise(name) in known}
    lacking = [name for name in options.where if name not in where]
    if lacking and is_whole_log:
        raise SettingsError(
            f"where: the service's record has no field {lacking[0]!r}, or has it on very few pages. "
            "Send it with each result, or take it out of `where`."
        )
    return replace(options, where=where)


def join_record(
    page_sources: Sequence[Source],
    events: pa.Table,
    options: ReadOptions,
    work: WorkFolder | None,
    settle_where: Callable[[list[str]], ReadOptions] | None = None,
) -> tuple[list[Source], Accounting]:
    """Pages with their feedback. A request that was retried counts once, as it was last served.

    `settle_where` is given the usual fields, and returns the options to filter by. By default those are `options`.
    """
    if work:
        page_sources = packed(page_sources, work)
    if not page_sources:
        return [], Accounting(len(events)).setting_aside(UNMATCHED, len(events), harmless=True)
    pages_by_file = [_pages_of(source) for source in page_sources]
    pages = pd.concat(pages_by_file, ignore_index=True)
    file_ends = np.cumsum([len(own) for own in pages_by_file])[:-1]
    lengths = pages["length"].to_numpy()

    set_aside = {}
    kept = np.ones(len(pages), bool)
    for reason, is_stray in stray_pages(pages).items():
        set_aside[reason] = lengths[is_stray].sum()
        kept &= ~is_stray
    by_file = zip(
        page_sources, np.split(lengths, file_ends), np.split(kept, file_ends), strict=True
    )
    files = [
        PageFile(source, sent_fields(source), own_lengths, own_kept)
        for source, own_lengths, own_kept in by_file
    ]

    # Feedback is joined first, so that feedback on a page that `where` leaves out is not called unmatched.
    feedback = join_feedback(events, files, pages, options.conversion_actions)
    set_aside[UNMATCHED] = feedback.unmatched_events
    set_aside[UNCOUNTED] = feedback.uncounted_steps

    asked_for = set(map(normalise, [*options.feature_columns, *options.categorical]))
    fields = settle_fields(files, asked_for)
    asked_where = options.where
    if settle_where:
        options = settle_where(fields.usual)
    unfiltered = [name for name in asked_where if name not in options.where]
    if options.where:
        files = [replace(file, kept=_wanted_pages(file, options)) for file in files]
        fields = settle_fields(files, asked_for)
        wanted = np.concatenate([file.kept for file in files])
        set_aside[FILTERED] = lengths[kept & ~wanted].sum()
        kept = wanted
    corrections = feedback.corrections[kept[feedback.corrections["page"]]]
    set_aside[TAKEN_OFF] = (corrections["position"] == HIDDEN).sum()

    segments = _segments(files, pages["context"][kept], fields, options)
    blanked = stray_labels(pages, kept)
    blanked |= {name: rare_labels(labels, labels != "", kept) for name, labels in segments.items()}

    blanked_by_file = _split(blanked, file_ends)
    segments_by_file = _split(segments, file_ends)
    outcomes_by_file = _split_rows(feedback.outcomes, len(files))
    corrections_by_file = _split_rows(corrections, len(files))
    tables = []
    for number, file in enumerate(files):
        kinds = {name: fields.kinds.get(normalise(name), Kind.RARE) for name in file.fields.names}
        reading = FileReading(
            file=file,
            outcomes=outcomes_by_file[number],
            corrections=corrections_by_file[number]["position"],
            kinds=kinds,
            blanked=blanked_by_file[number],
            segments=segments_by_file[number],
            options=options,
        )
        tables.append(file.source.made_by(partial(click_rows, reading), reading.digest()))

    accounting = Accounting(int(lengths.sum()) + feedback.events)
    for reason, count in set_aside.items():
        accounting = accounting.setting_aside(reason, int(count), harmless=True)
    remarks = _remarks(fields, blanked, feedback.lowered_values, unfiltered)
    return tables, replace(accounting, remarks=tuple(remarks))


def top_rows(table: pa.Table) -> Array:
    """The first row of each page."""
    return np.flatnonzero(table["position"].to_numpy() == table[OFFSET].fill_null(0).to_numpy() + 1)


def _pages_of(source: Source) -> pd.DataFrame:
    """A row for each page of the file, in its order."""
    table = read_columns(source, {name: OF_A_SHOWN_ROW[name] for name in PAGE_FACTS})
    starts = top_rows(table)
    tops = table.take(starts)
    return pd.DataFrame(
        {
            "key": hashes_of(page_ids(tops)),
            "impression": hashes_of(tops["impression_id"]),
            "offset": tops[OFFSET].fill_null(0).to_numpy(),
            "time": tops["timestamp"].cast(pa.int64()).to_numpy(),
            "served_at": tops[SERVED_AT].cast(pa.int64()).fill_null(0).to_numpy(),
            "length": np.diff(starts, append=len(table)),
            "candidates": tops["candidate_count"].to_numpy(),
            "explores": pc.equal(tops["intervention"], "explore").to_numpy(),
            "has_query": tops["query_id"].is_valid().to_numpy(),
            "has_device": tops["device"].is_valid().to_numpy(),
            "device": hashes_of(tops["device"]),
            "user_id": tops["user_id"].to_pandas(),
            "session_id": tops["session_id"].to_pandas(),
            "context": tops[CONTEXT].fill_null("[]").to_pandas(),
        }
    )


def _split(by_page: Mapping[str, Array], file_ends: Array) -> list[dict[str, Array]]:
    """For each file, its own pages' part of each array."""
    parts = {name: np.split(array, file_ends) for name, array in by_page.items()}
    return [{name: parts[name][file] for name in parts} for file in range(len(file_ends) + 1)]


def _split_rows(rows: pd.DataFrame, files: int) -> list[pd.DataFrame]:
    """For each file, its own rows, with their numbers in it as the index."""
    rows = rows.sort_values(["file", "row"]).set_index("row")
    bounds = rows.pop("file").searchsorted(np.arange(files + 1))
    return [rows.iloc[bounds[file] : bounds[file + 1]] for file in range(files)]


def _wanted_pages(file: PageFile, options: ReadOptions) -> Array:
    """The kept pages on which `where` leaves a row."""
    wanted = wanted_values(file, options)
    if len(wanted) < len(options.where):
        return np.zeros_like(file.kept)
    matching = [
        holds(batch, name, wanted[name], exact=False) for name, batch in file.batches(wanted)
    ]
    return file.pages_with(np.logical_and.reduce(matching))


def _segments(
    files: Sequence[PageFile], contexts: pd.Series, fields: Fields, options: ReadOptions
) -> dict[str, Array]:
    """Each page's label in each field that is a segment.

    Those are the fields that `segments` names, and the context fields that have few values.
    """
    named = set(map(normalise, options.segments or ())) & set(fields.kinds)
    segments = {name: _labels(files, name) for name in sorted(named)}
    in_context = {normalise(name) for names in contexts.unique() for name in json.loads(names)}
    kept = np.concatenate([file.kept for file in files])
    for name in sorted(in_context.intersection(fields.usual) - named):
        labels = _labels(files, name)
        is_usual = kept & ~rare_labels(labels, labels != "", kept)
        if 0 < len(set(labels[is_usual]) - {""}) <= MOST_LAYOUTS:
            segments[name] = labels
    return segments


def _labels(files: Sequence[PageFile], name: str) -> Array:
    """Each page's value of a field as text, taken from its top row; "" if it has none."""
    parts = []
    for file in files:
        labels = np.full(len(file.lengths), "", object)
        spellings = [own for own in file.fields.names if normalise(own) == name]
        for own, batch in file.batches(spellings):
            tops = Batch(batch.source, batch.table.take(file.starts), file.starts)
            words = values.text(tops, own)
            levels = [values.level_name(word) for word in words.distinct.to_pylist()]
            labels = np.array(levels, object)[words.codes]
        parts.append(labels)
    return np.concatenate(parts)


def _remarks(
    fields: Fields, blanked: Mapping[str, Array], lowered_values: int, unfiltered: Sequence[str]
) -> Iterator[str]:
    """What the run's summary says about the strays that were read otherwise than they were sent."""
    rare = [name for name, kind in fields.kinds.items() if kind == Kind.RARE]
    if rare:
        yield f"{count_of(len(rare), 'field')} ignored, as few pages have a value ({_some_of(rare)})"
    if fields.stray_words:
        words = count_of(sum(fields.stray_words.values()), "word")
        yield f"{words} among numbers read as missing ({_some_of(list(fields.stray_words))})"
    for name, is_blank in blanked.items():
        if is_blank.any():
            column = name if name in OF_A_SHOWN_ROW else _some_of([name])
            yield f"a rare {column} read as missing on {count_of(int(is_blank.sum()), 'page')}"
    if lowered_values:
        yield f"{count_of(lowered_values, 'conversion value')} far above the rest read as a usual large one"
    if unfiltered:
        yield f"`where` filters only your own files by {_some_of(unfiltered)}, which the service is not sent"


def _some_of(names: Sequence[str]) -> str:
    """Callers chose these names, so they are cut short, and control characters are escaped."""
    shown = ", ".join(repr(name[:LONGEST_NAME_SHOWN]) for name in names[:NAMES_SHOWN])
    return shown + (", ..." if len(names) > NAMES_SHOWN else "")
