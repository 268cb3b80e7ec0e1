"""The first stage's results, as callers send them, turned into columns. Scoring and the record share these."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, starmap
from numbers import Real
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.scoring import id_text
from ulter.sources.schema import MAX_FEATURES, MAX_POSITION, normalise

MOST_RESULTS = MAX_POSITION
MOST_CELLS = 2_000_000  # results x distinct fields
LONGEST_ID = 2000  # characters, which is more than any search box takes
NESTED = frozenset([list, dict])


class Results(NamedTuple):
    doc_ids: list[str]
    numeric: tuple[str, ...]
    numbers: Array  # (results, numeric) in float64; NaN is a missing value
    others: dict[str, Sequence[Any]]  # the cells of every other field, doc_id too

    @classmethod
    def of(cls, results: Sequence[Mapping[str, Any]]) -> "Results":
        if len(results) > MOST_RESULTS:
            raise DataError(
                f"results: there are {len(results):,}, and the limit is {MOST_RESULTS:,}."
            )
        try:
            numeric, numbers, others = _regular(results)
        except (LookupError, TypeError, AttributeError, OverflowError, struct.error):
            numeric, numbers, others = _irregular(results)
        _require_distinct((*numeric, *others))
        return cls(
            checked_doc_ids(others.get("doc_id", [None] * len(results))), numeric, numbers, others
        )

    def cells(self, name: str) -> Sequence[Any]:
        """Those of a field that decides the page. Any other field may hold whatever JSON can."""
        if name not in self.others:
            return list(self.numbers[:, self.numeric.index(name)].tolist())
        cells = self.others[name]
        if not NESTED.isdisjoint(map(type, cells)):
            for index, cell in enumerate(cells):
                if type(cell) is dict or (
                    type(cell) is list and not NESTED.isdisjoint(map(type, cell))
                ):
                    raise DataError(
                        f"results[{index}].{name} must be one value, or a list of values."
                    )
        return cells


Columns = tuple[tuple[str, ...], Array, dict[str, Sequence[Any]]]


def _regular(results: Sequence[Any]) -> Columns:
    """The quick way, for results that all have the first one's fields, and numbers wherever it has."""
    first = results[0]
    if set(map(len, results)) != {len(first)}:
        raise LookupError
    numeric = tuple(
        [name for name, cell in first.items() if type(cell) in (float, int) and name != "doc_id"]
    )
    pick, pack = _packer(numeric)
    numbers = np.frombuffer(b"".join(starmap(pack, map(pick, results)))).reshape(
        len(results), len(numeric)
    )
    return (
        numeric,
        numbers,
        {name: [result[name] for result in results] for name in sorted(first.keys() - numeric)},
    )


@lru_cache(maxsize=256)
def _packer(numeric: tuple[str, ...]) -> tuple[Callable[[Any], Any], Callable[..., bytes]]:
    """`struct` is the fastest way from Python's numbers to an array, and takes no text for one."""
    pick = (
        itemgetter(*numeric)
        if len(numeric) > 1
        else lambda result: [result[name] for name in numeric]
    )
    return pick, struct.Struct(f"{len(numeric)}d").pack


def _irregular(results: Sequence[Any]) -> Columns:
    for index, result in enumerate(results):
        if not isinstance(result, Mapping):
            raise DataError(f"results[{index}] must be an object with a doc_id and features.")
    names = list(dict.fromkeys(chain.from_iterable(results)))
    if len(names) * len(results) > MOST_CELLS:
        raise DataError(
            f"results: {len(results):,} with {len(names):,} fields pass the limit of {MOST_CELLS:,} cells."
        )
    cells: dict[str, Sequence[Any]] = {
        name: [result.get(name) for result in results] for name in names
    }
    numeric = tuple(
        name
        for name in names
        if name != "doc_id" and all(map(_is_number, set(map(type, cells[name]))))
    )
    numbers = np.array([as_floats(name, cells.pop(name)) for name in numeric]).reshape(
        len(numeric), len(results)
    )
    return numeric, numbers.T, cells


def as_floats(name: str, cells: Sequence[Real | None]) -> Array:
    try:
        return np.array(cells, float)
    except OverflowError:
        raise DataError(f"results: {name} holds a number that is too large.") from None


@lru_cache(maxsize=64)
def _is_number(kind: type) -> bool:
    return kind is type(None) or (issubclass(kind, Real) and kind is not bool)


@lru_cache(maxsize=256)
def _require_distinct(names: tuple[str, ...]) -> None:
    if len(names) > MAX_FEATURES:
        raise DataError(
            f"results: there are {len(names):,} fields, and the limit is {MAX_FEATURES:,}."
        )
    spelling: dict[str, str] = {}
    for name in names:
        if not isinstance(name, str) or len(name) > LONGEST_ID:
            raise DataError(
                f"results: a field's name must be text of up to {LONGEST_ID:,} characters."
            )
        if (other := spelling.setdefault(normalise(name), name)) != name:
            raise DataError(
                f"results: the fields {other!r} and {name!r} would be one feature. Rename one."
            )


def checked_id(value: Any, field: str) -> str:
    """As the log's reader spells it; "" for None."""
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | Real)):
        raise DataError(f"{field} must be text or a number.")
    if len(text := id_text(value)) > LONGEST_ID:
        raise DataError(f"{field} is longer than the limit of {LONGEST_ID:,} characters.")
    return text


def checked_doc_ids(cells: Sequence[Any]) -> list[str]:
    ids = list(map(str.strip, map(str, cells)))
    is_plain = set(map(type, cells)) <= {str, int} and "".join(ids).isascii()
    if not is_plain or max(map(len, ids), default=0) > LONGEST_ID:
        ids = [checked_id(cell, f"results[{index}].doc_id") for index, cell in enumerate(cells)]
    if "" in (distinct := set(ids)):
        raise DataError(f"results[{ids.index('')}].doc_id is missing or empty.")
    if len(distinct) < len(ids):
        first: dict[str, int] = {}
        index = next(
            index for index, doc in enumerate(ids) if first.setdefault(doc, index) != index
        )
        raise DataError(
            f"results[{index}].doc_id is that of results[{first[ids[index]]}]. Send each result once."
        )
    return ids
