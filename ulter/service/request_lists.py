"""A request as `Lists`, without the cost of a frame."""

from collections.abc import Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.scoring import (
    FIRST_STAGE,
    MISSING,
    MOST_HEADERS,
    Category,
    Lists,
    Schema,
    WordTable,
    as_float32,
    category_text,
    numbers_in,
)
from ulter.service.hashes import hash_of, hashes_of, query_hash
from ulter.service.results import LARGEST_EXACT, Results, Search, as_floats
from ulter.sources.schema import COLUMNS, composed, normalise
from ulter.sources.tables.values import level_name, list_category


class Fields(NamedTuple):
    """Where a schema's features are, in results that have one set of fields. Features are by normalised name."""

    numeric: tuple[str, ...]
    columns: Array  # of each numeric feature in `Results.numbers`; 0 for those in `elsewhere`
    elsewhere: list[int]  # places among `numeric`
    categorical: list[str]
    spelling: dict[str, str]  # the caller's name for each field that was sent


@lru_cache(maxsize=MOST_HEADERS)
def _fields(
    schema: Schema, sparse: tuple[str, ...], numbers: tuple[str, ...], others: tuple[str, ...]
) -> Fields:
    """`numbers` and `others` are the fields that were sent."""
    spelling = {normalise(name): name for name in numbers + others}
    spelling.pop(FIRST_STAGE, None)  # the order of the list says that
    available = {*spelling, *map(normalise, sparse), FIRST_STAGE, "device"}
    numeric = tuple(name for name in map(normalise, schema.numeric) if name in available)
    categorical = [name for name in map(normalise, schema.categorical) if name in available]

    column_of = {name: column for column, name in enumerate(numbers)}
    columns = np.zeros(len(numeric), np.intp)
    elsewhere = []
    for index, name in enumerate(numeric):
        if name in spelling and spelling[name] in column_of:
            columns[index] = column_of[spelling[name]]
        else:
            elsewhere.append(index)
    return Fields(numeric, columns, elsewhere, categorical, spelling)


def lists_of_request(
    results: Results, search: Search, top: Array, schema: Schema, sparse: tuple[str, ...]
) -> Lists:
    """The results at the places in `top`, as one list. A `sparse` feature that was not sent is missing."""
    fields = _fields(schema, sparse, results.numeric, tuple(results.others))

    def cells(feature: str) -> Sequence[Any]:
        if feature in fields.spelling:
            column = results.cells(fields.spelling[feature])
            return list(map(column.__getitem__, top.tolist()))
        if feature == FIRST_STAGE:
            return list((top + 1).tolist())
        return [search.device if feature == "device" else None] * len(top)

    if results.numeric:
        numbers = results.numbers.take(top, axis=0).take(fields.columns, axis=1)
    else:
        numbers = np.empty((len(top), len(fields.numeric)))
    for index in fields.elsewhere:
        name = fields.numeric[index]
        numbers[:, index] = _as_numbers(name, cells(name))
    numbers = as_float32(numbers)
    categories = {name: _category(cells(name)) for name in fields.categorical}
    frame = partial(_frame, results, search, top, "device" in schema.needs)
    if not schema.needs:
        return Lists(fields.numeric, numbers, categories, frame=frame)

    return Lists(
        numeric=fields.numeric,
        numbers=numbers,
        categories=categories,
        list_of=np.zeros(len(top), np.intp),
        doc=hashes_of(tuple(results.doc_ids)).take(top),
        query=np.full(len(top), query_hash(search.query_id), np.uint64),
        exact_query=np.full(len(top), hash_of(search.query_id), np.uint64),
        first_stage=top + 1.0,
        frame=frame,
    )


_SPELLINGS = WordTable(category_text)


def _category(cells: Sequence[Any]) -> Category:
    """A request is short, so it is quicker to give each row a word of its own than to find those that repeat."""
    words = [_SPELLINGS[cell] if type(cell) is str else category_text(cell) for cell in cells]
    return Category(np.arange(len(words)), words)


def _as_numbers(name: str, cells: Sequence[Any]) -> Array:
    if set(map(type, cells)) <= {bool, int, float, type(None)}:
        return as_floats(name, cells)
    return numbers_in(name, pd.Series(cells, dtype=object), is_whole_column=False)


def _frame(results: Results, search: Search, top: Array, with_device: bool) -> pd.DataFrame:
    """The columns that the gate gives a model: the features, and four of context."""
    columns: dict[str, Any] = dict(zip(results.numeric, results.numbers.T, strict=True))
    for name, cells in results.others.items():
        columns[name] = exact_column(list(map(_as_logged, cells)))
    features = {name: cells for name, cells in columns.items() if normalise(name) not in COLUMNS}
    frame = pd.DataFrame(features | {"doc_id": results.doc_ids}).iloc[top].reset_index(drop=True)
    frame["query_id"] = search.query_id
    frame["impression_id"] = search.impression_id
    frame[FIRST_STAGE] = top + 1.0
    if with_device:
        frame["device"] = search.device or None
    return frame


def exact_column(cells: list[Any]) -> pd.Series:
    """With the type that pandas finds, except that a gap does not turn long integers into floats."""
    given = [cell for cell in cells if cell is not None]
    if not given:
        return pd.Series(cells, dtype=float)
    are_integers = set(map(type, given)) == {int}
    largest = max(map(abs, given)) if are_integers else 0
    if largest < LARGEST_EXACT:
        return pd.Series(cells)
    return pd.Series(cells, dtype="Int64" if largest < 2**63 else object)


def _as_logged(cell: Any) -> Any:
    """Text, and a list of it, as a log spells them: that is what the model was judged on."""
    if isinstance(cell, str):
        word = composed(cell).strip()
        return None if word.lower() in MISSING else level_name(word)
    is_words = isinstance(cell, list) and all(isinstance(part, str) for part in cell)
    if is_words:
        return list_category(cell) or None
    return cell
