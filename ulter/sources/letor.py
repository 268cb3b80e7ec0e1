"""LETOR (SVMlight) files: graded judgments, and svm_proprank's training format."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, offsets_of
from ulter.errors import DataError
from ulter.sources.schema import MAX_FEATURES, MAX_LINE_BYTES, composed, require_encoding
from ulter.sources.source import Source, reading
from ulter.sources.tables.batches import name_of, sources_of

NAMED_ID = re.compile(r"doc_?id\s*[=:]\s*(\S+)", re.IGNORECASE)
# The heading of a RankLib judgment list, as in `# qid:1: red kettle`. Some tools add a weight, as in `*1`.
QUERY_HEADING = re.compile(r"\s*qid:([^\s:]+):\s*(.*?)(?:\*\d+)?\s*")


class Line(NamedTuple):
    """One graded result."""

    grade: float
    query: str
    doc: str | None
    cost: float
    values: dict[int, float]


@dataclass(frozen=True)
class Judgments:
    """Graded results, grouped by query. Feature `f3` is the file's index 3."""

    features: Array
    names: list[str]
    grades: Array
    offsets: Array
    query_ids: Array  # one for each query
    doc_ids: Array
    costs: Array  # svm_proprank's 1 / propensity; 1 where a line gives none
    # By qid, where the comments give them.
    query_texts: dict[str, str] = field(default_factory=dict)

    @property
    def query(self) -> Array:
        """Each row's query, as an index."""
        return np.repeat(np.arange(len(self.query_ids)), np.diff(self.offsets))

    def frame(self) -> pd.DataFrame:
        """A feature table keyed by query_id and doc_id."""
        ids = pd.DataFrame({"query_id": self.query_ids[self.query], "doc_id": self.doc_ids})
        return pd.concat([ids, pd.DataFrame(self.features, columns=self.names)], axis=1)

    def subset(self, queries: Array) -> "Judgments":
        """The judgments of the queries with these indices."""
        queries = np.sort(queries)
        keep = np.isin(self.query, queries)
        offsets = offsets_of(np.diff(self.offsets)[queries])
        return Judgments(
            self.features[keep],
            self.names,
            self.grades[keep],
            offsets,
            self.query_ids[queries],
            self.doc_ids[keep],
            self.costs[keep],
            self.query_texts,
        )


def read_letor(paths: Any, *, encoding: str = "utf-8") -> Judgments:
    """Lines of `grade qid:ID index:value ... # comment`. An absent feature is 0, and NULL is missing."""
    require_encoding(encoding)
    lines: list[Line] = []
    query_texts: dict[str, str] = {}
    sources = sources_of(paths, "judgments")
    for source in sources:
        own_lines, own_texts = _lines(source, encoding)
        lines += own_lines
        query_texts |= own_texts
    if not lines:
        raise DataError(f"{name_of(sources) if sources else paths}: there are 0 judgments to read.")
    grades, queries, docs, costs, values = zip(*lines, strict=True)
    indices = {index for line in values for index in line}
    lowest = 0 if 0 in indices else 1
    features = np.zeros((len(lines), max(indices, default=0) + 1 - lowest))
    for row, line in enumerate(values):
        features[row, [index - lowest for index in line]] = list(line.values())
    query, query_ids = pd.factorize(np.array(queries, object))
    order = np.argsort(query, kind="stable")
    doc_ids = pd.DataFrame({"query": query, "doc": docs})
    unnamed = doc_ids["doc"].isna() | doc_ids.duplicated(keep=False)
    numbered = "d" + doc_ids.groupby("query").cumcount().astype(str)
    return Judgments(
        features[order],
        [f"f{index + lowest}" for index in range(features.shape[1])],
        np.array(grades)[order],
        offsets_of(np.bincount(query)),
        query_ids,
        doc_ids["doc"].mask(unnamed, numbered).to_numpy(object)[order],
        np.array(costs)[order],
        query_texts,
    )


def _lines(source: Source, encoding: str) -> tuple[list[Line], dict[str, str]]:
    """The graded lines, and the text of each qid that a heading or a comment gives."""
    parsed = []
    query_texts = {}
    with reading(source, encoding), source.open_text(encoding) as text:
        lines = iter(lambda: text.readline(MAX_LINE_BYTES), "")
        for number, line in enumerate(lines, 1):
            body, _, comment = composed(line).partition("#")
            words = body.split()
            if not words:
                heading = QUERY_HEADING.fullmatch(comment)
                if heading:
                    query_texts[heading[1]] = heading[2]
                continue
            doc, query_text = _comment_parts(comment)
            try:
                if len(line) == MAX_LINE_BYTES:
                    raise ValueError(
                        f"it is longer than the limit of {MAX_LINE_BYTES // 2**20} MiB"
                    )
                parsed.append(_parse(words, doc))
            except (ValueError, KeyError) as error:
                cause = "it has no qid" if isinstance(error, KeyError) else str(error)[:100]
                raise DataError(
                    f"{source.name}: line {number} is not `grade qid:ID index:value ...` ({cause})."
                ) from error
            if query_text:
                query_texts.setdefault(parsed[-1].query, query_text)
    return parsed, query_texts


def queries_of_lines(lines: Sequence[str]) -> list[str]:
    """The query text that each line of a file holds or stands for; "" if the file gives none."""
    qids = []
    texts: dict[str, str] = {}
    for line in lines:
        body, _, comment = composed(line).partition("#")
        heading = None if body.strip() else QUERY_HEADING.fullmatch(comment)
        graded = re.search(r"\bqid:(\S+)", body)
        if heading:
            qid, text = heading[1], heading[2]
        elif graded:
            qid, text = graded[1], _comment_parts(comment)[1]
        else:
            qid, text = "", ""
        qids.append(qid)
        if text:
            texts.setdefault(qid, text)
    return [texts.get(qid, "") for qid in qids]


def _comment_parts(comment: str) -> tuple[str | None, str]:
    """The result's id and the query's text. LETOR writes `docid = ID`, and RankLib's users the id and then the text."""
    named = NAMED_ID.search(comment)
    if named:
        return named[1], ""
    words = comment.split()
    return (words[0] if words else None), " ".join(words[1:])


def _parse(words: Sequence[str], doc: str | None) -> Line:
    """A graded line, from its words before the comment."""
    fields = {}
    for word in words[1:]:
        name, _, value = word.partition(":")
        fields[name] = value
    if len(fields) < len(words) - 1:
        raise ValueError("an index is repeated")
    query = fields.pop("qid")
    cost = float(fields.pop("cost", 1))
    grade = float(words[0])
    if not np.isfinite(grade):
        raise ValueError("the grade is not a number")
    values = {
        int(index): np.nan if value.upper() == "NULL" else float(value)
        for index, value in fields.items()
    }
    if values and not 0 <= min(values) <= max(values) <= MAX_FEATURES:
        raise ValueError(f"an index is outside the limit of 0 to {MAX_FEATURES:,}")
    return Line(grade, query, doc, cost, values)


def read_proprank(paths: Any, *, encoding: str = "utf-8") -> tuple[Array, Array, Array, Array]:
    """X, clicks, qid and propensity, as `PropensitySVMRank.fit` takes them."""
    data = read_letor(paths, encoding=encoding)
    if not (data.costs > 0).all():
        raise DataError(f"{paths}: every cost must be above 0; it is 1 / propensity.")
    return data.features, data.grades, data.query, 1 / data.costs


def _features_text(features: Array) -> str:
    numbered = enumerate(features.tolist(), 1)
    return " ".join(f"{index}:{value!r}" for index, value in numbered)


def write_proprank(
    path: str | os.PathLike[str], X: Any, clicks: Any, qid: Any, propensity: Any
) -> None:
    """One qid for each click: that result has label 1 and a cost, and the rest of its list label 0."""
    X = np.asarray(X, float)
    clicks = np.asarray(clicks)
    propensity = np.asarray(propensity, float)
    has_fractions = (clicks % 1).any()
    if not np.isfinite(X).all() or has_fractions or not (propensity[clicks > 0] > 0).all():
        raise DataError(
            "svm_proprank needs finite features, whole click counts and positive propensities."
        )
    rows_by_query = pd.Series(np.arange(len(X))).groupby(np.asarray(qid)).indices
    number = 0
    with open(path, "w", encoding="utf-8", newline="\n") as file:  # noqa: PTH123
        for rows in rows_by_query.values():
            text = {row: _features_text(X[row]) for row in rows}
            for clicked in np.repeat(rows, clicks[rows].astype(int)):
                number += 1
                cost = float(1 / propensity[clicked])
                file.write(f"1 qid:{number} cost:{cost!r} {text[clicked]}\n")
                file.writelines(f"0 qid:{number} {text[row]}\n" for row in rows if row != clicked)
