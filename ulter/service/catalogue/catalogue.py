"""Catalogue: gives a request's results the fields that the caller did not send."""

import glob
import math
import threading
from collections.abc import Collection, Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.service.catalogue.changes import (
    ChangedItems,
    Field,
    ItemChange,
    Value,
    item_change,
    looks_like_a_number,
)
from ulter.service.catalogue.merging import merged
from ulter.service.catalogue.tables import LookupTable, tables_of
from ulter.service.hashes import hashes_of
from ulter.service.request import View, now
from ulter.service.results import Results, Search
from ulter.sources.schema import normalise
from ulter.sources.tables.feature_columns import matches

MOST_CHANGED_FIELDS = 200  # beyond those of the tables; each takes room for every changed item


class FieldNames(NamedTuple):
    """The catalogue's fields, in the order of its columns. It is replaced as a whole."""

    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()


class Catalogue:
    """Feature tables, and the changes that have come since. Threads may share one.

    Args:
        categorical: names or globs of the fields that hold categories, even if those look like numbers.
    """

    def __init__(self, tables: Sequence[LookupTable] = (), categorical: Sequence[str] = ()) -> None:
        self.categorical = categorical
        self._tables = tables
        self._names = FieldNames()
        self._fields: dict[str, Field] = {}  # by normalised name
        self._changed = ChangedItems()
        self._lock = threading.Lock()
        for table in tables:
            for name in table.numeric:
                self._add_field(name, is_number=True)
            for name in table.categorical:
                self._add_field(name, is_number=False)
        self._most_fields = len(self._fields) + MOST_CHANGED_FIELDS

    @classmethod
    def of(cls, given: Any, categorical: Sequence[str]) -> "Catalogue":
        """From frames or paths, or empty from None. `categorical` are the exact names of a model's categories."""
        patterns = list(map(glob.escape, categorical))
        return cls(() if given is None else tables_of(given, patterns), patterns)

    def filled(self, results: Results, search: Search, view: View) -> Results:
        """The results with every field of the catalogue. A value in the request wins, and so does the context's."""
        if not self._fields or not results.doc_ids:
            return results
        names = self._names
        time = now() if view.time is None else view.time
        numbers, texts = self._from_tables(names, results.doc_ids, search, time)
        if self._changed:
            self._changed.lay_over(results.doc_ids, numbers, texts)
        return merged(results, view.context, names.numeric, numbers, names.categorical, texts)

    def checked(self, rows: Iterable[object]) -> list[ItemChange]:
        """The changes that these items describe. If any is wrong, the error names it."""
        new_kinds: dict[str, bool] = {}

        def is_number(name: str, cell: object) -> bool:
            plain = normalise(name)
            if plain in self._fields:
                return self._fields[plain].is_number
            if plain not in new_kinds:
                new_kinds[plain] = looks_like_a_number(cell) and not matches(name, self.categorical)
            return new_kinds[plain]

        changes = []
        for index, row in enumerate(rows):
            try:
                changes.append(item_change(row, is_number))
            except DataError as error:
                raise DataError(f"items[{index}]: {error} None of the list was taken.") from None
        if new_kinds and len(self._fields) + len(new_kinds) > self._most_fields:
            raise DataError(
                f"items: changes may add up to {MOST_CHANGED_FIELDS} fields. None of the list was taken."
            )
        return changes

    def apply(self, changes: Iterable[ItemChange]) -> None:
        with self._lock:
            for doc_id, fields in changes:
                values = []
                for name, value in fields.items():
                    if value is not None and normalise(name) not in self._fields:
                        is_number = isinstance(value, float) and not matches(name, self.categorical)
                        self._add_field(name, is_number=is_number)
                    field = self._fields.get(normalise(name))
                    if field:
                        values.append((field, value))
                self._changed.put(doc_id, values)

    def in_tables(self, doc_ids: Sequence[str], fields: Collection[str]) -> dict[str, list[Value]]:
        """For each of these fields, the items' newest values in the tables alone."""
        numbers, texts = self._from_tables(self._names, doc_ids, Search(""), None)
        found: dict[str, list[Value]] = {}
        for name in fields:
            field = self._fields.get(normalise(name))
            if field is None:
                found[name] = [None] * len(doc_ids)
            elif field.is_number:
                column = numbers[:, field.column].tolist()
                found[name] = [None if math.isnan(number) else number for number in column]
            else:
                found[name] = texts[:, field.column].tolist()
        return found

    def _add_field(self, name: str, *, is_number: bool) -> None:
        numeric, categorical = self._names
        if is_number:
            field = Field(name, True, len(numeric))
            names = FieldNames((*numeric, name), categorical)
        else:
            field = Field(name, False, len(categorical))
            names = FieldNames(numeric, (*categorical, name))
        self._changed.widen(len(names.numeric), len(names.categorical))
        self._names = names
        self._fields[normalise(name)] = field

    def _from_tables(
        self, names: FieldNames, doc_ids: Sequence[str], search: Search, time: int | None
    ) -> tuple[Array, Array]:
        """The numbers and the texts, with a row for each item. The tables' columns come first, side by side."""
        numbers = np.full((len(doc_ids), len(names.numeric)), np.nan)
        texts = np.empty((len(doc_ids), len(names.categorical)), object)
        if not self._tables:
            return numbers, texts
        doc = hashes_of(tuple(doc_ids))
        number_start = text_start = 0
        for table in self._tables:
            rows = table.rows(doc, search, time)
            number_end = number_start + len(table.numeric)
            text_end = text_start + len(table.categorical)
            numbers[:, number_start:number_end] = table.numbers.take(rows, axis=0)
            texts[:, text_start:text_end] = table.texts.take(rows, axis=0)
            number_start, text_start = number_end, text_end
        return numbers, texts
