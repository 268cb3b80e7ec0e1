"""JSON records from event files: JSON Lines or one array, within the limits on size and depth."""

import hashlib
import json
import re
from collections.abc import Iterator
from functools import partial
from typing import Any

import pyarrow.parquet
from pydantic_core import from_json

from ulter.errors import DataError, SettingsError
from ulter.sources.schema import (
    MAX_COUNT,
    MAX_JSON_DEPTH,
    MAX_LINE_BYTES,
    ReadOptions,
    composed,
    normalise,
)
from ulter.sources.source import Source, empty_file, long_line, reading, wrong_encoding
from ulter.sources.tables.feature_columns import matches
from ulter.sources.tables.values import level_name, list_category

Record = dict[str, Any]  # a JSON object as someone else wrote it: nothing of its shape is sure
# What Python raises when a record's parts have other types than its format says.
MISSHAPEN = (
    SettingsError,
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    OverflowError,
    RecursionError,
)
PARQUET_ROWS = 2000  # as Python objects at once
STRING = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"')  # brackets within one do not nest


def records(source: Source, encoding: str) -> Iterator[tuple[int, Record]]:
    """Each object, with its line; in an array, with its number."""
    if source.path is None:
        raise DataError(
            f"{source.name}: events are read from JSON or Parquet files, not from a data frame."
        )
    if source.ending in (".parquet", ".pq"):
        with reading(source, encoding):
            batches = pyarrow.parquet.ParquetFile(source.path).iter_batches(PARQUET_ROWS)
            yield from enumerate((record for batch in batches for record in batch.to_pylist()), 1)
        return
    with reading(source, encoding), source.open_text(encoding) as text:
        found = False
        for number, line in enumerate(iter(partial(text.readline, MAX_LINE_BYTES), ""), 1):
            if number == 1 and "\0" in line:
                raise wrong_encoding(source, encoding)
            if not found and line.lstrip().startswith("["):
                parsed = list(enumerate(_parse(source, number, line + text.read()), 1))
            elif len(line) == MAX_LINE_BYTES:
                raise long_line(source)
            else:
                parsed = [] if line.isspace() else [(number, _parse(source, number, line))]
            for place, record in parsed:
                if not isinstance(record, dict):
                    raise DataError(f"{source.name}: record {place} is not a JSON object.")
                found = True
                yield place, record
        if not found:
            raise empty_file(source, "events")


def _parse(source: Source, line: int, text: str) -> Any:
    if text.count("{") + text.count("[") > MAX_JSON_DEPTH:
        depth = 0
        for bracket in re.finditer(r"[\[\]{}]", STRING.sub("", text)):
            depth += 1 if bracket[0] in "[{" else -1
            if depth > MAX_JSON_DEPTH:
                raise DataError(
                    f"{source.name}: line {line} nests deeper than the limit of {MAX_JSON_DEPTH}."
                )
    try:
        return from_json(text, cache_strings=False)  # three times as fast as the standard library
    except ValueError:
        pass
    try:
        return json.loads(
            text
        )  # it takes half an emoji, which a search box can send, and says where a fault is
    except ValueError as error:
        place = line + text.rstrip().count("\n", 0, getattr(error, "pos", 0))
        raise DataError(
            f"{source.name}: line {place} is not one whole JSON value ({getattr(error, 'msg', error)}). "
            "It may be cut off."
        ) from None


def misshapen(source: Source, place: int, kind: str, error: Exception) -> Exception:
    """Our error, with its place, for a record whose parts have the wrong types."""
    if isinstance(error, SettingsError):
        return SettingsError(f"{source.name}: record {place}: {error}")
    cause = f"it has no {error}" if isinstance(error, KeyError) else str(error)[:120]
    return DataError(f"{source.name}: record {place} is not {kind} ({cause}).")


def as_text(value: Any) -> str | None:
    """A JSON scalar as the tables spell it."""
    if isinstance(value, str):
        return value.strip() if value.isascii() else composed(value).strip()
    if isinstance(value, (dict, list)):
        raise TypeError("a list or an object stands where one value belongs")
    if isinstance(value, float) and value % 1 == 0:
        value = int(value)
    return None if value is None else str(value).lower() if isinstance(value, bool) else str(value)


def opaque(person: str | None) -> str | None:
    """An id for one person's views. Messages show impression ids, and must show no user's."""
    return hashlib.sha256(person.encode(errors="replace")).hexdigest()[:20] if person else None


def is_wanted(record: Record, options: ReadOptions, *, required: bool) -> bool:
    """Whether it fits `where`, in which a dot leads into an object, or into a list of named values."""
    for name, wanted in options.where.items():
        value: Any = record.get("_source", record)
        for step in [name] if name in value else name.split("."):
            if isinstance(value, list):
                value = {own.get("key", own.get("name")): own.get("value") for own in value}
            value = value.get(step) if isinstance(value, dict) else None
        if isinstance(value, dict):  # GA4 gives each value a field for its type
            value = next((own for own in value.values() if own is not None), None)
        if (value is not None or required) and level_name(as_text(value) or "") not in map(
            as_text, wanted
        ):
            return False
    return True


def as_position(value: Any) -> int | None:
    spelt = as_text(value)
    if spelt and not spelt.isdecimal():
        raise ValueError(f"{spelt[:20]!r} stands where a position belongs")
    return min(int(spelt), MAX_COUNT) if spelt else None


def single_values(fields: Record, options: ReadOptions) -> dict[str, str | None]:
    """The fields that hold one value. A list is a feature only as a category."""
    single: dict[str, str | None] = {}
    for name, value in fields.items():
        if not isinstance(value, (dict, list)):
            single[name] = as_text(value)
        elif isinstance(value, list) and matches(name, options.categorical):
            single[name] = list_category(map(as_text, value))
        elif normalise(name) in map(normalise, [*options.feature_columns, *options.categorical]):
            raise SettingsError(
                f"feature_columns: the field {name} holds a list or a vector, and a feature has one value. "
                "Give each part that matters a field of its own, or name a list of categories in `categorical`."
            )
    return single
