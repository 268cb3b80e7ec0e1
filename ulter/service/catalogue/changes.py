"""Changes to items, as `/items` and `Reranker.update_items` take them: checked, and held beside the tables."""

import math
import sys
from collections.abc import Callable, Mapping, Sequence
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.scoring import MISSING, category_text
from ulter.service.request import moment_of
from ulter.service.results import LARGEST_EXACT, LONGEST_ID, checked_id
from ulter.service.tables import LONGEST_TEXT, is_storable
from ulter.sources.schema import composed, normalise
from ulter.sources.tables.batches import LIST_TYPES
from ulter.sources.tables.feature_columns import FLOAT32_MAX
from ulter.sources.tables.values import list_category

Value = float | str | None  # None is a missing value
FIRST_ROWS = 1024
# What a cell holds until a change gives it a value, which may be a missing one.
UNCHANGED_NUMBER, UNCHANGED_TEXT = np.inf, False


class ItemChange(NamedTuple):
    """New values for some of one item's fields. Its other fields keep theirs."""

    doc_id: str
    fields: dict[str, Value]


class Field(NamedTuple):
    """A field of the catalogue, and its column among the numbers or among the texts."""

    name: str
    is_number: bool
    column: int


def item_change(row: object, is_number: Callable[[str, object], bool]) -> ItemChange:
    """`is_number` says whether a field holds numbers, given its name and a value that is not missing."""
    if not isinstance(row, Mapping):
        raise DataError("An item must be an object with a doc_id and fields.")
    doc_id = checked_id(row.get("doc_id"), "doc_id")
    if not doc_id:
        raise DataError("doc_id is missing or empty.")
    fields: dict[str, Value] = {}
    for name, cell in row.items():
        if name == "timestamp" and cell is not None:
            moment_of(cell)
        elif name not in ("doc_id", "timestamp"):
            _require_field_name(name)
            fields[name.strip()] = _value(name, cell, is_number)
    if len(set(map(normalise, fields))) < len(fields):
        raise DataError("Two of its fields differ only in case or spaces. Rename one.")
    return ItemChange(doc_id, fields)


def _require_field_name(name: object) -> None:
    if not isinstance(name, str) or len(name) > LONGEST_ID:
        raise DataError(f"A field's name must be text of up to {LONGEST_ID:,} characters.")
    if not is_storable(name):
        raise DataError(f"A field cannot be called {name!r}, which means something else in a log.")


def _value(name: str, cell: Any, is_number: Callable[[str, object], bool]) -> Value:
    """As a feature table would be read. As in the record, an object, a vector or a long text is no feature."""
    if isinstance(cell, LIST_TYPES):
        is_words = all(isinstance(member, str | Integral | None) for member in cell)
        cell = list_category(cell) if is_words else None
    if isinstance(cell, str):
        cell = composed(cell).strip()
        if len(cell) > LONGEST_TEXT or cell.lower() in MISSING:
            return None
    elif isinstance(cell, Mapping) or pd.isna(cell):
        return None
    if not is_number(name, cell):
        return category_text(cell)
    number = as_number(cell)
    if math.isnan(number):
        raise DataError(
            f"{name} holds numbers in the catalogue, and {str(cell)[:40]!r} is not one."
        )
    return number


def looks_like_a_number(cell: object) -> bool:
    """For the first value of a new field. A long integer is a category's id."""
    is_long_integer = isinstance(cell, Integral) and abs(int(cell)) >= LARGEST_EXACT
    return isinstance(cell, Real | np.bool_) and not is_long_integer


def as_number(cell: Any) -> float:
    """NaN for anything else."""
    try:
        return min(max(float(cell), -FLOAT32_MAX), FLOAT32_MAX)
    except (ValueError, TypeError, OverflowError):
        return math.nan


class ChangedItems:
    """A row for each item that has had a change, with the catalogue's own columns.

    One thread may change it while others read. A row is whole before it can be found, and arrays only grow.
    """

    def __init__(self) -> None:
        self._row_of: dict[str, int] = {}  # row 0 stands for every item with no change
        self._numbers = np.full((FIRST_ROWS, 0), UNCHANGED_NUMBER, np.float32)
        self._texts = np.full((FIRST_ROWS, 0), UNCHANGED_TEXT, object)

    def __len__(self) -> int:
        return len(self._row_of)

    def widen(self, numeric: int, categorical: int) -> None:
        """Make room for so many fields of each kind."""
        self._resize(len(self._numbers), numeric, categorical)

    def put(self, doc_id: str, values: Sequence[tuple[Field, Value]]) -> None:
        row = self._row_of.get(doc_id, len(self._row_of) + 1)
        if row == len(self._numbers):
            self._resize(row * 3 // 2, self._numbers.shape[1], self._texts.shape[1])
        for field, value in values:
            # A field may have changed its kind in the tables since the value was checked.
            if field.is_number:
                self._numbers[row, field.column] = as_number(value)
            elif value is None:
                self._texts[row, field.column] = None
            else:
                text = value if isinstance(value, str) else category_text(value)
                self._texts[row, field.column] = sys.intern(text)
        self._row_of[doc_id] = row

    def lay_over(self, doc_ids: Sequence[str], numbers: Array, texts: Array) -> None:
        """Write these items' changes into their rows of the two arrays."""
        row_of = self._row_of.get
        rows = np.array([row_of(doc_id, 0) for doc_id in doc_ids], np.intp)
        if not rows.any():
            return
        changed_numbers = self._numbers.take(rows, axis=0)[:, : numbers.shape[1]]
        np.copyto(numbers, changed_numbers, where=changed_numbers != UNCHANGED_NUMBER)
        changed_texts = self._texts.take(rows, axis=0)[:, : texts.shape[1]]
        np.copyto(texts, changed_texts, where=changed_texts != UNCHANGED_TEXT)

    def _resize(self, rows: int, numeric: int, categorical: int) -> None:
        self._numbers = _grown(self._numbers, (rows, numeric), UNCHANGED_NUMBER)
        self._texts = _grown(self._texts, (rows, categorical), UNCHANGED_TEXT)


def _grown(cells: Array, shape: tuple[int, int], filler: object) -> Array:
    if cells.shape == shape:
        return cells
    grown = np.full(shape, filler, cells.dtype)
    grown[: len(cells), : cells.shape[1]] = cells
    return grown
