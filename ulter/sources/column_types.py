"""Whether a column holds numbers or words. Feature tables, events and the service's record all ask here."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from ulter.arrays import Array
from ulter.sources.batch import SAMPLE_ROWS, Batch
from ulter.sources.tables import values

MOST_FILLERS = 2  # distinct words among numbers, such as "-" and "?", that mean a missing value
# A number with a currency, a percent sign, brackets or marked thousands, such as $1,200.50.
DRESSED_NUMBER = r"[(+\-−]?[$€£¥]?\s?[+\-−]?\d[\d.,'’\s\xa0\u202f]*\s?[%$€£¥]?[)\-]?"


class Counts(NamedTuple):
    """How many of a column's values are numbers, and how many are words. A blank is neither."""

    numbers: int = 0
    words: int = 0

    def plus(self, other: "Counts") -> "Counts":
        return Counts(self.numbers + other.numbers, self.words + other.words)

    def is_numeric(self, most_words: float | None = None) -> bool:
        """Whether it has numbers, and no more than `most_words` words; by default, fewer words than numbers."""
        if most_words is None:
            return self.words < self.numbers
        return self.numbers > 0 and self.words <= most_words


def counts_in(column: pa.Array) -> Counts:
    """For a column of single values."""
    if column.type != pa.string():
        return Counts(numbers=len(column) - column.null_count)
    batch = Batch("", pa.table({"cells": column}), np.arange(len(column)))
    parsed, is_word = values.parse_numbers(batch, "cells")
    return _counted(parsed, is_word)


def _counted(parsed: Array, is_word: Array) -> Counts:
    return Counts(int((~np.isnan(parsed)).sum()), int(is_word.sum()))


def holds_words(batch: Batch, column: str, parsed: Array, is_word: Array) -> bool:
    """Whether a table's column is text, such as a title. The arrays are from `values.parse_numbers`.

    Amounts such as $1,200.50, and numbers among a filler such as "-", are a feature to correct instead.
    """
    cells = batch.table[column]
    if values.is_compound(cells.type):
        return True
    counts = _counted(parsed, is_word)
    if not counts.words or counts.is_numeric(most_words=counts.numbers):
        return False
    if counts.numbers and len(cells.filter(is_word).unique()) <= MOST_FILLERS:
        return False
    sample = cells.slice(0, SAMPLE_ROWS).to_pandas().dropna().astype(str)
    dressed_share = sample[sample != ""].str.fullmatch(DRESSED_NUMBER).mean()
    return not dressed_share > 0.5
