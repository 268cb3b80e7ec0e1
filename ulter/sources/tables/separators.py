"""Whether the mark in 1.200 or 1,200 stands for decimals or for thousands. Where it could be either, refuse."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array
from ulter.sources.batch import SAMPLE_ROWS, Batch, decimal_pattern, thousands_pattern

NAMES = {".": "point", ",": "comma"}


def refuse_doubtful_marks(batch: Batch, column: str, mark: str) -> None:
    values = batch.table[column]
    kind = values.type.value_type if pa.types.is_dictionary(values.type) else values.type
    if kind not in (pa.string(), pa.large_string(), pa.string_view()):
        return
    if values.type not in (pa.string(), pa.large_string()):
        values = pa.chunked_array([pa.array(values.to_pylist(), pa.string())])
    if _is_doubtful(batch, values, mark):
        batch.refuse(
            _rows_like(values, thousands_pattern(mark)),
            column,
            f"has a {NAMES[mark]} that could mark decimals or thousands",
            "Write numbers with no thousands separator; if it marks decimals, write more or fewer than three.",
        )


def _is_doubtful(batch: Batch, values: pa.ChunkedArray, mark: str) -> bool:
    def shows_decimals(part: pa.ChunkedArray) -> bool:
        return bool(
            (
                _rows_like(part, decimal_pattern(mark)) & ~_rows_like(part, thousands_pattern(mark))
            ).any()
        )

    # Most columns are settled by their first rows, or hold no mark at all.
    if (
        shows_decimals(values.slice(0, SAMPLE_ROWS))
        or not pc.any(pc.match_substring(values, mark)).as_py()
    ):
        return False
    if shows_decimals(values):
        return False
    # No program writes 1.200 beside 35 and means decimals: it pads every number with zeros, or none.
    beside_whole_numbers = _rows_like(values, r"^\s*[1-9]\d{0,2}\s*$").any()
    if beside_whole_numbers and _rows_like(values, re.escape(mark) + r"\d\d0\s*$").any():
        return True
    if batch.decimal_marks:
        return batch.decimal_marks != {mark}
    # Nothing in the file shows its decimal mark. Semicolons go with decimal commas, and tabs with either.
    if mark == ",":
        return batch.delimiter != ";"
    return batch.delimiter == ";" or bool(beside_whole_numbers and batch.delimiter in ("\t", "|"))


def _rows_like(values: pa.ChunkedArray, pattern: str) -> Array:
    return np.asarray(pc.match_substring_regex(values, pattern).fill_null(False))
