"""Labels as the files that other tools read."""

import io
import json
from collections.abc import Callable
from urllib.parse import quote

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.errors import DataError, SettingsError
from ulter.export.spreadsheet import as_csv
from ulter.sources.judgment_files import FEATURE_NAMES, QUERY_NAMES

TOP_GRADE = 3
TOP_SHARE = 0.95  # the quantile of relevance that earns the top grade
LEAST_WEIGHT = 0.5  # a grade carries no weight, so a pair with less evidence gets none
OWN_COLUMNS = ["query_id", "doc_id", "relevance", "low", "high", "weight", "grade"]
Files = dict[str, str | bytes]  # by the ending of each one's name


def grades(table: pd.DataFrame) -> Array:
    """0 to 3, in proportion to relevance once that is shrunk toward the mean by its weight."""
    mean = np.average(table["relevance"], weights=table["weight"])
    shrunk = mean + table["weight"] * (table["relevance"] - mean)
    scaled = TOP_GRADE * shrunk / shrunk.quantile(TOP_SHARE)
    return scaled.round().clip(0, TOP_GRADE).to_numpy(int)


def _parquet(table: pd.DataFrame) -> Files:
    buffer = io.BytesIO()
    table.to_parquet(buffer, index=False)
    return {".parquet": buffer.getvalue()}


def _numbered(table: pd.DataFrame) -> tuple[Array, Files]:
    """These formats part their fields by spaces, so queries go by number, and a second file names them."""
    number, queries = pd.factorize(table["query_id"])
    names = pd.DataFrame({"qid": range(1, len(queries) + 1), "query_id": queries})
    return number + 1, {QUERY_NAMES: as_csv(names)}


def _one_word(doc: str) -> str:
    """The id with its spaces percent-encoded, so that it stays one field."""
    return "".join(quote(letter) if letter.isspace() or letter == "%" else letter for letter in doc)


def _letor(table: pd.DataFrame) -> Files:
    """RankLib has no missing values and no categories: a gap gets the median, and a category is left out."""
    numeric = table.drop(columns=OWN_COLUMNS).select_dtypes("number")
    features = numeric.dropna(axis=1, how="all")
    if not features.shape[1]:
        raise DataError("A LETOR file needs numeric features, and the log has none.")
    number, files = _numbered(table)
    rows = features.fillna(features.median()).to_numpy(np.float32)
    lines = []
    for grade, qid, row, doc in zip(table["grade"], number, rows, table["doc_id"], strict=True):
        values = " ".join(f"{index}:{value!s}" for index, value in enumerate(row, 1))
        lines.append(f"{grade} qid:{qid} {values} # docid = {_one_word(doc)}\n")
    names = pd.DataFrame({"index": range(1, features.shape[1] + 1), "feature": features.columns})
    return {".txt": "".join(lines), **files, FEATURE_NAMES: as_csv(names)}


def _trec(table: pd.DataFrame) -> Files:
    number, files = _numbered(table)
    rows = zip(number, table["doc_id"], table["grade"], strict=True)
    lines = [f"{qid} 0 {_one_word(doc)} {grade}\n" for qid, doc, grade in rows]
    return {".qrels": "".join(lines), **files}


def _quepid(table: pd.DataFrame) -> Files:
    """Quepid guards a formula with a leading space, and takes that off again when it imports."""
    ratings = table[["query_id", "doc_id", "grade"]]
    ratings = ratings.set_axis(["query", "docid", "rating"], axis=1)
    return {".csv": as_csv(ratings, guard=" ")}


def _workbench(table: pd.DataFrame) -> Files:
    """A judgment list for OpenSearch's Search Relevance Workbench."""
    ratings = [
        {
            "query": query,
            "ratings": [
                {"docId": row.doc_id, "rating": f"{row.grade}"} for row in rows.itertuples()
            ],
        }
        for query, rows in table[["query_id", "doc_id", "grade"]].groupby("query_id")
    ]
    about = {
        "name": "ulter labels",
        "description": "Graded from debiased clicks.",
        "type": "IMPORT_JUDGMENT",
    }
    return {".json": json.dumps(about | {"judgmentRatings": ratings}, ensure_ascii=False) + "\n"}


TO_TRAIN_ON: dict[str, Callable[[pd.DataFrame], Files]] = {
    "parquet": _parquet,
    "csv": lambda table: {".csv": as_csv(table)},
}
GRADED: dict[str, Callable[[pd.DataFrame], Files]] = {
    "letor": _letor,
    "quepid": _quepid,
    "workbench": _workbench,
    "trec": _trec,
}


def is_label_file(name: str) -> bool:
    """Whether `ulter labels` gives a file this name by default."""
    kind, _, ending = name.partition(".")
    endings = ("parquet", "csv", "txt", "qrels", "json", "queries.csv", "features.csv")
    return kind in TO_TRAIN_ON | GRADED and ending in endings


def label_files(
    table: pd.DataFrame, kind: str, least_weight: float | None = None
) -> tuple[Files, int]:
    """The files, the main one first, and how many pairs they hold. `table` is from `labels`."""
    if kind not in TO_TRAIN_ON | GRADED:
        raise SettingsError(f"--to takes {', '.join(TO_TRAIN_ON | GRADED)}.")
    least = least_weight
    if least is None:
        least = LEAST_WEIGHT if kind in GRADED else 0.0
    kept = table[table["weight"] >= least]
    if kind in GRADED:
        kept = kept[kept["query_id"] != ""]
    if kept.empty:
        raise DataError(
            f"0 of the {len(table):,} pairs have a query_id and a weight of {least:g} or more. Lower --least-weight, "
            "or write parquet or csv."
        )
    kept = kept.rename(columns={"grade": "grade_feature"})
    kept.insert(OWN_COLUMNS.index("grade"), "grade", grades(kept))
    return (TO_TRAIN_ON | GRADED)[kind](kept), len(kept)
