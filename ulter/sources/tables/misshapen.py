"""Text that parses as a table, but not as the one that was meant: it has no header, or a quote hides rows."""

import re
from collections.abc import Collection, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.errors import DataError
from ulter.sources.schema import normalise

NUMBER_OR_TIME = re.compile(r"\s*[-+]?\d[\d.,:/ TZ+-]*\s*")
QUOTE_ADVICE = (
    'Remove that quote, or put the whole value in quotes and write each " within it as "".'
)


def refuse_missing_header(file: str, names: Sequence[str], expected: Collection[str]) -> None:
    """Raise if the line that would be the header is a row of data. The message leaves its values out."""
    if set(map(normalise, names)) & set(expected):
        return
    numbers = [name for name in names if NUMBER_OR_TIME.fullmatch(name)]
    # pandas numbers the columns that have no names.
    are_column_numbers = len(numbers) > 2 and numbers == [
        str(number) for number in range(len(numbers))
    ]
    if numbers and not are_column_numbers:
        raise DataError(
            f"{file}: the table has no header; it begins with a row of values. "
            f"Add a first line that names its {len(names)} columns."
        )


def refuse_hidden_rows(file: str, rows: pa.RecordBatch, first_line: int, delimiter: str) -> None:
    """Raise if a stray quote has made one value of several rows. A text of several lines is fine."""
    for column, cells in enumerate(rows.columns):
        if not _has_line_break(cells):
            continue
        spans_a_row = pc.greater_equal(pc.count_substring(cells, delimiter), rows.num_columns - 1)
        for row in np.flatnonzero(spans_a_row):
            values = [own[row].as_py() for own in rows.columns]
            lines = [line for line in delimiter.join(values).splitlines() if line.strip()]
            if len(lines) > 1 and all(
                _is_like(line.split(delimiter), values, column) for line in lines[:2]
            ):
                raise DataError(
                    f"{file}: a quote opens in {rows.schema.names[column]} on line {first_line + row} and is not "
                    f"closed there, so it hides the rows below. {QUOTE_ADVICE}"
                )


def _has_line_break(cells: pa.StringArray) -> bool:
    """Looks at all the text at once, which is far quicker than at each value."""
    text = cells.buffers()[2].to_pybytes()
    return b"\n" in text or b"\r" in text


def _is_like(cells: Sequence[str], row: Sequence[str], quoted: int) -> bool:
    """Whether `cells` have numbers where `row` has. The `quoted` column may have come apart into several cells."""
    extra = len(cells) - len(row)
    if extra < 0:
        return False
    others = [*cells[:quoted], *cells[quoted + extra + 1 :]]
    models = [*row[:quoted], *row[quoted + 1 :]]
    filled = [
        cell
        for cell, model in zip(others, models, strict=True)
        if cell and NUMBER_OR_TIME.fullmatch(model)
    ]
    numbers = [cell for cell in filled if NUMBER_OR_TIME.fullmatch(cell)]
    return 2 * len(numbers) > len(filled)
