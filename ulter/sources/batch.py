"""Batch: some consecutive rows of one source, and how to refuse them with the place of the first bad one."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array
from ulter.errors import DataError, count_of
from ulter.sources.schema import normalise

SAMPLE_ROWS = 1000  # enough to see how a file writes its numbers


def decimal_pattern(mark: str) -> str:
    return rf"^\s*[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?\s*$"


def thousands_pattern(mark: str) -> str:
    """The numbers with decimals that could as well be whole, with their thousands marked."""
    return rf"^\s*[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}\s*$"


@dataclass(frozen=True)
class Batch:
    """Consecutive rows of a source, under the source's own column names."""

    source: str
    table: pa.Table
    # Each row's number in the source, and what messages call that: a row, a line or a record.
    places: Array
    unit: str = "row"
    delimiter: str | None = None
    # Set only if `ulter serve` wrote the rows, which then have our own column names.
    recorded_features: Sequence[str] | None = None
    # The fields of the record that were left out, as they hold words.
    recorded_texts: Sequence[str] = ()
    # By reason, how many rows the batch no longer holds.
    set_aside: Mapping[str, int] = field(default_factory=dict)

    @cached_property
    def decimal_marks(self) -> set[str]:
        """The marks that a text file plainly uses for decimals. Where commas part the values, that is the point."""
        if self.delimiter in (None, ","):
            return {"."}
        sample = self.table.slice(0, SAMPLE_ROWS)
        chunks = [chunk for column in sample.columns for chunk in column.chunks]
        texts = pa.chunked_array([own for own in chunks if own.type == pa.string()], pa.string())
        marks = set()
        for mark in ".,":
            numbers = texts.filter(pc.match_substring_regex(texts, decimal_pattern(mark)))
            could_be_whole = pc.match_substring_regex(numbers, thousands_pattern(mark))
            if len(numbers) and not pc.all(could_be_whole).as_py():
                marks.add(mark)
        return marks

    def spelling(self, name: str) -> str | None:
        """The source's own name for the column with this normalised name, if it has one."""
        return next((own for own in self.table.column_names if normalise(own) == name), None)

    def spellings(self, names: Mapping[str, str]) -> dict[str, str]:
        """The same keys with the `spelling` of each name, leaving out the columns that the source lacks."""
        found = {key: self.spelling(name) for key, name in names.items()}
        return {key: own for key, own in found.items() if own}

    def is_totals_row(self, row: int) -> bool:
        cells = self.table.slice(row, 1).to_pylist()[0].values()
        words = [str(cell).strip().lower() for cell in cells]
        return any(re.fullmatch(r"(grand |sub)?(totals?|sum):?", word) for word in words)

    def refuse(self, bad: Array, column: str, problem: str, advice: str) -> None:
        """Raise if any row is `bad`, with the count and the first offender."""
        if not bad.any():
            return
        first = int(np.argmax(bad))
        value = self.table[column][first].as_py()
        shown = "empty" if value in (None, "") else repr(value)[:60]
        if self.is_totals_row(first):
            advice = "That looks like a totals row: remove it."
        raise DataError(
            f"{self.source}: {column} {problem} in {count_of(int(bad.sum()), 'row')} "
            f"(first: {self.unit} {self.places[first]}, {shown}). {advice}"
        )
