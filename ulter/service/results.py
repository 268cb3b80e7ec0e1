"""The first stage's results, as callers send them, turned into columns. Scoring and the record share these."""

import struct
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, compress, starmap
from numbers import Integral, Real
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
NUMBER_TYPES = (float, int, np.float64, np.float32, np.int64, np.int32)
NESTED = frozenset([list, dict])
LARGEST_EXACT = 2.0**53  # from here on, a float64 cannot hold every integer


class Search(NamedTuple):
    """One request, apart from its results. Ids are as the log's reader spells them; "" is unknown."""

    impression_id: str
    query_id: str = ""
    user_id: str = ""
    device: str = ""
    session_id: str = ""


class Results(NamedTuple):
    """One request's results, by field."""

    doc_ids: list[str]
    numeric: tuple[str, ...]
    numbers: Array  # (results, numeric) in float64; NaN is a missing value
    others: dict[str, Sequence[Any]]  # the cells of every other field, doc_id too
    looked_up: tuple[str, ...] = ()  # the fields that the catalogue has, once it has filled them in

    @classmethod
    def of(cls, results: Sequence[Mapping[str, Any]]) -> "Results":
        if len(results) > MOST_RESULTS:
            raise DataError(
                f"results: there are {len(results):,}, and the limit is {MOST_RESULTS:,}."
            )
        try:
            columns = _regular(results)
        except (LookupError, TypeError, AttributeError, OverflowError, struct.error):
            columns = _irregular(results)
        if may_be_rounded(columns.numbers):
            columns = _with_exact_integers(columns, results)
        _require_distinct((*columns.numeric, *columns.others))
        doc_ids = checked_doc_ids(columns.others.get("doc_id", [None] * len(results)))
        return cls(doc_ids, columns.numeric, columns.numbers, columns.others)

    def cells(self, name: str) -> Sequence[Any]:
        """Those of a field that decides the page. Any other field may hold whatever JSON can."""
        if name not in self.others:
            return list(self.numbers[:, self.numeric.index(name)].tolist())
        cells = self.others[name]
        if NESTED.isdisjoint(map(type, cells)):
            return cells
        for index, cell in enumerate(cells):
            is_nested_list = type(cell) is list and not NESTED.isdisjoint(map(type, cell))
            if type(cell) is dict or is_nested_list:
                raise DataError(f"results[{index}].{name} must be one value, or a list of values.")
        return cells


class Columns(NamedTuple):
    """`Results` before their ids and names are checked."""

    numeric: tuple[str, ...]
    numbers: Array
    others: dict[str, Sequence[Any]]


def may_be_rounded(numbers: Array) -> bool:
    """Whether any of them could be an integer that lost digits on becoming a float."""
    return bool((np.abs(numbers) >= LARGEST_EXACT).any())


def _with_exact_integers(columns: Columns, results: Sequence[Mapping[str, Any]]) -> Columns:
    """A long integer may be a category's id, so a field that has one keeps its cells as they were sent."""
    others = dict(columns.others)
    for name, column in zip(columns.numeric, columns.numbers.T, strict=True):
        large = np.flatnonzero(np.abs(column) >= LARGEST_EXACT)
        if any(isinstance(results[row][name], Integral) for row in large.tolist()):
            others[name] = [result.get(name) for result in results]
    stays = [name not in others for name in columns.numeric]
    return Columns(tuple(compress(columns.numeric, stays)), columns.numbers[:, stays], others)


def _regular(results: Sequence[Any]) -> Columns:
    """The quick way, for results that all have the first one's fields, and numbers wherever it has."""
    first = results[0]
    if set(map(len, results)) != {len(first)}:
        raise LookupError
    of_numbers = [name for name, cell in first.items() if type(cell) in NUMBER_TYPES]
    if "doc_id" in of_numbers:
        of_numbers.remove("doc_id")
    numeric = tuple(of_numbers)

    pick, pack = _packer(numeric)
    packed = b"".join(starmap(pack, map(pick, results)))
    numbers = np.frombuffer(packed).reshape(len(results), len(numeric))
    others: dict[str, Sequence[Any]] = {
        name: [result[name] for result in results] for name in sorted(first.keys() - numeric)
    }
    return Columns(numeric, numbers, others)


@lru_cache(maxsize=256)
def _packer(numeric: tuple[str, ...]) -> tuple[Callable[[Any], Any], Callable[..., bytes]]:
    """`struct` is the fastest way from Python's numbers to an array, and takes no text for one."""
    pack = struct.Struct(f"{len(numeric)}d").pack
    if len(numeric) > 1:
        return itemgetter(*numeric), pack
    # With one name, itemgetter would give the value alone.
    return lambda result: [result[name] for name in numeric], pack


def _irregular(results: Sequence[Any]) -> Columns:
    """The general way, for results with gaps, other fields or other types."""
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
    numeric = tuple(name for name in names if name != "doc_id" and _are_numbers(cells[name]))
    by_field = np.array([as_floats(name, cells.pop(name)) for name in numeric])
    return Columns(numeric, by_field.reshape(len(numeric), len(results)).T, cells)


def _are_numbers(cells: Sequence[Any]) -> bool:
    return all(map(_is_number, set(map(type, cells))))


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
        other = spelling.setdefault(normalise(name), name)
        if other != name:
            raise DataError(
                f"results: the fields {other!r} and {name!r} would be one feature. Rename one."
            )


def checked_id(value: Any, field: str) -> str:
    """As the log's reader spells it; "" for None."""
    if value is None:
        return ""
    if isinstance(value, bool) or not isinstance(value, (str, int, Real)):
        raise DataError(f"{field} must be text or a number.")
    text = id_text(value)
    if len(text) > LONGEST_ID:
        raise DataError(f"{field} is longer than the limit of {LONGEST_ID:,} characters.")
    return text


def checked_doc_ids(cells: Sequence[Any]) -> list[str]:
    """`checked_id` for each result, with a short cut for ASCII. Each must be there, and differ from the rest."""
    ids = list(map(str.strip, map(str, cells)))
    is_plain = set(map(type, cells)) <= {str, int} and "".join(ids).isascii()
    if not is_plain or max(map(len, ids), default=0) > LONGEST_ID:
        ids = [checked_id(cell, f"results[{index}].doc_id") for index, cell in enumerate(cells)]
    distinct = set(ids)
    if "" in distinct:
        raise DataError(f"results[{ids.index('')}].doc_id is missing or empty.")
    if len(distinct) < len(ids):
        first: dict[str, int] = {}
        for index, doc in enumerate(ids):
            if doc in first:
                raise DataError(
                    f"results[{index}].doc_id is that of results[{first[doc]}]. Send each result once."
                )
            first[doc] = index
    return ids
