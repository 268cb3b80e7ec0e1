"""Score with a stored model. Needs only NumPy and pandas: registered models carry a copy of it.

A model reads `inputs`: a numeric feature as float32, or 1 if a categorical feature has a given
`level` and else 0. Its score is the sum of one term for each input and one leaf of each tree.

    term   {"edges", "values", "missing"}      values[number of edges <= x]
           {"slope", "centre", "missing"}      slope x (x - centre)
    tree   {"input", "threshold", "missing_left", "left", "right", "leaves"}, one entry a split.
           Go left if x < threshold. A child c below 0 is leaves[-c - 1].
"""

import re
import unicodedata
from typing import Any

import numpy as np
import pandas as pd

FLOAT32_MAX = float(np.finfo(np.float32).max)
# The words that the log's reader takes for numbers. Whatever it trains on must score here.
MISSING = ["", "null", "na", "nan", "n/a", "#n/a", "<na>", "none", "nat", "\\n"]
TRUTH = {"true": "1", "false": "0", "t": "1", "f": "0", "yes": "1", "no": "0"}


def _composed(text: str) -> str:
    """Unicode can write an accented letter as one character or as two. This is the first form, NFC."""
    return unicodedata.normalize("NFC", text)


def _plain(name: object) -> str:
    return re.sub(r"\s+", "_", _composed(str(name)).strip().lower())


def _numbers(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biufmM":
        return pd.to_numeric(column).astype("float64")
    text = column.astype("string").fillna("").str.strip().str.lower().replace(TRUTH)
    comma = text.str.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+)?")
    if comma.any():
        could_be_thousands = text[comma].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
        if could_be_thousands or text.str.contains(".", regex=False).any():
            raise ValueError(f"the comma in {text[comma].iloc[0]} could mark decimals or thousands")
        text = text.str.replace(",", ".")
    return pd.to_numeric(text.mask(text.isin(MISSING))).astype("float64")


def levels_of(inputs: list[dict[str, str]]) -> list[str | None]:
    """Each input's level, composed; None for a number.

    A stored model may hold one name in both forms, each with its own effect. Those stay as they are.
    """
    stored = {(item["feature"], item.get("level")) for item in inputs}
    levels: list[str | None] = []
    for item in inputs:
        level = _composed(item["level"]) if "level" in item else None
        levels.append(item.get("level") if (item["feature"], level) in stored else level)
    return levels


def _level_names(column: pd.Series) -> pd.Series:
    """Categories as the log's reader spells them, however they were typed: 3.0 is "3", and True is "true"."""
    text = column.astype("string").str.strip().str.replace(r"^(-?\d+)\.0+$", r"\1", regex=True)
    return text.mask(text.str.lower().isin(["true", "false"]), text.str.lower()).fillna("")


def read_inputs(model: dict[str, Any], frame: pd.DataFrame) -> Any:
    """The inputs as a matrix. Features are matched by name, and NaN is a missing value."""
    spelling = {_plain(name): name for name in frame.columns}
    features = {item["feature"]: "level" in item for item in model["inputs"]}
    if absent := [name for name in features if _plain(name) not in spelling]:
        raise ValueError(
            f"The model needs the feature {', '.join(absent[:10])}, which the data lacks. A value "
            "may be missing, but a whole column may not."
        )
    levels, columns = levels_of(model["inputs"]), {}
    for name, is_categorical in features.items():
        column = frame[name if name in frame.columns else spelling[_plain(name)]]
        if is_categorical:
            known = {level for item, level in zip(model["inputs"], levels, strict=True) if item["feature"] == name}
            names = _level_names(column)
            columns[name] = names.map({word: word if word in known else _composed(word) for word in names.unique()})
            continue
        try:
            columns[name] = _numbers(column).clip(-FLOAT32_MAX, FLOAT32_MAX)
        except (ValueError, TypeError) as error:
            raise ValueError(f"The feature {name} must hold numbers: {error}") from error
    matrix = np.empty((len(frame), len(model["inputs"])), np.float32)
    for index, (item, level) in enumerate(zip(model["inputs"], levels, strict=True)):
        matrix[:, index] = columns[item["feature"]] if level is None else columns[item["feature"]] == level
    return matrix


def term_values(term: dict[str, Any], x: Any) -> Any:
    if "edges" in term:
        known = np.asarray(term["values"])[np.searchsorted(np.float32(term["edges"]), x, "right")]
    else:
        known = term["slope"] * (x.astype(np.float64) - term["centre"])
    return np.where(np.isnan(x), term["missing"], known)


def goes_left(tree: dict[str, Any], node: int, x: Any) -> Any:
    threshold = np.float32(tree["threshold"][node])
    return ~(x >= threshold) if tree["missing_left"][node] else x < threshold


def tree_values(tree: dict[str, Any], columns: Any) -> Any:
    """`columns` is the input matrix transposed."""
    values = np.empty(columns.shape[1])
    pending = [(0, np.arange(len(values)))]
    while pending:
        node, rows = pending.pop()
        if node < 0:
            values[rows] = tree["leaves"][-node - 1]
        elif len(rows):
            left = goes_left(tree, node, columns[tree["input"][node]][rows])
            pending += [(tree["left"][node], rows[left]), (tree["right"][node], rows[~left])]
    return values


def score_inputs(model: dict[str, Any], matrix: Any) -> Any:
    columns, scores = np.ascontiguousarray(matrix.T), np.zeros(len(matrix))
    for term, x in zip(model["terms"], columns, strict=True):
        scores += term_values(term, x)
    for tree in model["trees"]:
        scores += tree_values(tree, columns)
    return scores
