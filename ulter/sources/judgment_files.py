"""Graded judgments as teams keep them, and as `ulter labels` writes them: tables, Workbench JSON, qrels and LETOR."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array
from ulter.errors import DataError, SettingsError
from ulter.sources.batch import Batch
from ulter.sources.letor import read_letor
from ulter.sources.schema import MAX_LINE_BYTES, ReadOptions, composed, normalise
from ulter.sources.source import KINDS, Source, reading
from ulter.sources.tables import values
from ulter.sources.tables.batches import name_of, read_batches
from ulter.sources.tables.mapped import mapped_batches

# Our names, and those of Quepid and other judging tools. The first that a table has is used.
NAMES = {
    "query_id": ("query_id", "query", "query_text"),
    "doc_id": ("doc_id", "docid"),
    "grade": ("grade", "rating", "judgment", "judgement", "relevance", "label", "score"),
}
HIGHEST_GRADE = 30  # a gain is 2^grade - 1
GRADE = "(grade)"  # the column beside the features, one of which may be called grade
# Beside a file that numbers its queries or its features, `ulter labels` writes their names.
QUERY_NAMES, FEATURE_NAMES = ".queries.csv", ".features.csv"
OTHER_SPACE = re.compile(r"[\u00a0\u2007\u2009\u202f]")  # no-break and thin ones
INVISIBLE = re.compile(r"[\u200b\u2060\ufeff]")
QRELS_LINE = re.compile(
    r"\s*(?P<query>[^\s#]+)\s+(?:Q?\d+)\s+(?P<doc>\S+)\s+(?P<grade>-?\d+(?:\.\d+)?)\s*"
)


def read_judgments(
    sources: Sequence[Source],
    options: ReadOptions,
    feature_names: Sequence[str],
    unguarded: Callable[[str], str],
) -> pd.DataFrame:
    """A row for each judgment: query_id, doc_id, GRADE, and any features that its file gives, by normalised name.

    A query_id is None where it was left empty. `unguarded` undoes what was done to keep a spreadsheet from running
    a text in a CSV file.
    """
    by_name = {source.name: source for source in sources}
    of_lines = [source for source in sources if is_in_lines(source)]
    parts, plain_letor, companions = [], [], set()
    for source in of_lines:
        stem = str(Path(source.name.removesuffix(".gz")).with_suffix(""))
        companions |= {stem + QUERY_NAMES, stem + FEATURE_NAMES}
        queries = _names(by_name.get(stem + QUERY_NAMES), "qid", "query_id", unguarded)
        features = _names(by_name.get(stem + FEATURE_NAMES), "index", "feature", unguarded)
        encoding = (
            "utf-8" if queries else options.encoding
        )  # the setting is for the team's own files
        if _is_qrels(source, encoding):
            parts.append(_with_names(_qrels(source, encoding), queries))
        elif queries or features:
            parts.append(
                _with_names(
                    _letor([source], encoding, list(features.values()) or feature_names), queries
                )
            )
        else:
            plain_letor.append(source)
    if plain_letor:  # together, as they share their qids and their features
        parts.append(_letor(plain_letor, options.encoding, feature_names))
    for source in sources:
        if source not in of_lines and source.name not in companions:
            parts += [_from_table(batch, options, unguarded) for batch in _batches(source, options)]

    rows = pd.concat(parts, ignore_index=True)
    rows[GRADE] = rows[GRADE].clip(lower=0)  # TREC marks spam with a negative grade
    if rows[GRADE].max() > HIGHEST_GRADE:
        raise DataError(
            f"{name_of(of_lines)}: a grade is above {HIGHEST_GRADE}. Grade from 0, such as 0 to 3."
        )
    return rows


def is_in_lines(source: Source) -> bool:
    """Whether a file of judgments is qrels or LETOR, and no table."""
    return source.ending not in KINDS or source.ending == ".txt"


def _names(
    source: Source | None, number: str, name: str, unguarded: Callable[[str], str]
) -> dict[str, str]:
    """What each number stands for, from a file that `ulter labels` wrote."""
    found: dict[str, str] = {}
    for batch in read_batches(source, [number], "utf-8") if source else ():
        if batch.table.column_names != [number, name]:
            raise DataError(f"{batch.source}: its columns must be {number} and {name}.")
        numbers, names = (
            values.text(batch, column, is_id=True).column() for column in (number, name)
        )
        found.update(zip(numbers, map(unguarded, names), strict=True))
    return found


def _with_names(rows: pd.DataFrame, queries: Mapping[str, str]) -> pd.DataFrame:
    """Undo what `ulter labels` does to ids in a format that has no room for spaces."""
    if not queries:
        return rows
    named = [queries.get(number, number) for number in rows["query_id"]]
    return rows.assign(query_id=named, doc_id=rows["doc_id"].map(unquote))


def _is_qrels(source: Source, encoding: str) -> bool:
    with reading(source, encoding), source.open_text(encoding) as text:
        first_line = next((line for line in text if line.strip()), "")
    return bool(QRELS_LINE.fullmatch(first_line))


def _qrels(source: Source, encoding: str) -> pd.DataFrame:
    rows = []
    with reading(source, encoding), source.open_text(encoding) as text:
        for number, line in enumerate(text, 1):
            found = QRELS_LINE.fullmatch(composed(line))
            if found:
                rows.append((found["query"], found["doc"], float(found["grade"])))
            elif line.strip():
                raise DataError(
                    f"{source.name}: line {number} is not `query 0 result grade`, as qrels are."
                )
    return pd.DataFrame(rows, columns=["query_id", "doc_id", GRADE])


def _letor(sources: list[Source], encoding: str, feature_names: Sequence[str]) -> pd.DataFrame:
    judgments = read_letor(sources, encoding=encoding)
    if feature_names and judgments.names:
        if len(feature_names) != len(judgments.names):
            raise SettingsError(
                f"judgment_features names {len(feature_names)} features, and the judgments have {len(judgments.names)}."
            )
        judgments = replace(judgments, names=list(map(normalise, feature_names)))
    rows = judgments.frame().assign(**{GRADE: judgments.grades})
    if (
        not judgments.names
    ):  # so its features must come from the log, which knows a query by its text
        rows["query_id"] = [
            judgments.query_texts.get(number, number) for number in rows["query_id"]
        ]
    return rows


def _spellings(options: ReadOptions) -> dict[str, tuple[str, ...]]:
    return {ours: (options.their_name(ours), *names) for ours, names in NAMES.items()}


def _batches(source: Source, options: ReadOptions) -> Iterator[Batch]:
    if source.ending == ".json":
        with reading(source, options.encoding), source.open_text(options.encoding) as text:
            start = text.read(MAX_LINE_BYTES)
            if '"judgmentRatings"' in start:
                source = Source(source.name, table=_workbench_table(source, start + text.read()))
    return mapped_batches(source, options, sum(_spellings(options).values(), ()))


def _workbench_table(source: Source, text: str) -> pa.Table:
    """The judgments that OpenSearch's Search Relevance Workbench imports."""
    try:
        rows = [
            {
                "query": str(judged["query"]),
                "docid": str(result["docId"]),
                "rating": str(result["rating"]),
            }
            for judged in json.loads(text)["judgmentRatings"]
            for result in judged["ratings"]
        ]
    except (ValueError, LookupError, TypeError, RecursionError) as error:
        raise DataError(
            f"{source.name}: judgmentRatings must list each query with its ratings, each a docId and a rating "
            f"({str(error)[:100]})."
        ) from None
    return pa.Table.from_pylist(
        rows, pa.schema(dict.fromkeys(["query", "docid", "rating"], pa.string()))
    )


def _from_table(
    batch: Batch, options: ReadOptions, unguarded: Callable[[str], str]
) -> pd.DataFrame:
    own = {}
    for ours, names in _spellings(options).items():
        own[ours] = next(filter(None, map(batch.spelling, names)), "")
        if not own[ours]:
            raise DataError(
                f"{batch.source}: no column {' or '.join(NAMES[ours])}. A judgment needs a query, a result and a grade."
            )
    grades = values.numbers(batch, own["grade"])
    outside = (grades < 0) | (grades > HIGHEST_GRADE)
    batch.refuse(
        outside, own["grade"], f"is not from 0 to {HIGHEST_GRADE}", "Grade from 0, such as 0 to 3."
    )
    rows = pd.DataFrame({GRADE: grades})
    for name in ("query_id", "doc_id"):
        ids = values.text(batch, own[name], is_id=True).column()
        rows[name] = pd.Series(list(map(unguarded, ids)) if batch.delimiter else ids, dtype=object)
    # In ulter's own labels every id is exact, and an empty query is that of the pages with none.
    if not {"relevance", "low", "high", "weight"} <= set(batch.table.column_names):
        for name in ("query_id", "doc_id"):
            rows[name] = rows[name].map(_with_plain_spaces).astype(object)
        _refuse_totals(batch, (rows["query_id"] == "").to_numpy(), own["query_id"])
        rows.loc[rows["query_id"] == "", "query_id"] = None
    is_graded = ~np.isnan(grades)
    has_no_result = is_graded & (rows["doc_id"] == "").to_numpy()
    batch.refuse(has_no_result, own["doc_id"], "is empty", "Every grade needs a result.")
    return rows[is_graded]


def _with_plain_spaces(text: str) -> str:
    """Text that was pasted into a spreadsheet may hold characters that look like a space, or like nothing."""
    return INVISIBLE.sub("", OTHER_SPACE.sub(" ", text)).strip()


def _refuse_totals(batch: Batch, has_no_query: Array, column: str) -> None:
    """Any other judgment with no query is left out later, and counted."""
    is_total = np.zeros(len(has_no_query), bool)
    for row in np.flatnonzero(has_no_query).tolist():
        is_total[row] = batch.is_totals_row(row)
    batch.refuse(is_total, column, "is empty", "Remove that row.")
