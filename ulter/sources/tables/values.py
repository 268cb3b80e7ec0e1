"""Columns as people write them, turned into ids and numbers, or refused with the place."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array, blocks, hash_text
from ulter.scoring import COMMA_NUMBER, MISSING, TRUTH, read_numbers
from ulter.sources.batch import Batch
from ulter.sources.schema import composed
from ulter.sources.tables.separators import refuse_doubtful_marks

# Lists to join or texts to hash. It bounds the memory that takes, and how long other threads wait.
VALUES_AT_ONCE = 50_000


class Text(NamedTuple):
    """A text column as a code for each row and the distinct values; "" is a missing value."""

    codes: Array
    distinct: pa.Array

    def hashes(self) -> Array:
        """One hash for each distinct value, with 0 for the missing one."""
        hashed = np.empty(len(self.distinct), np.uint64)
        for part in blocks(len(hashed), VALUES_AT_ONCE):
            hashed[part] = hash_text(self.distinct[part].to_numpy(zero_copy_only=False))
        return np.where(self.is_blank(), np.uint64(0), hashed)

    def row_hashes(self) -> Array:
        """A hash of each row's text; 0 for a blank."""
        return self.hashes()[self.codes]

    def is_blank(self) -> Array:
        return pc.equal(self.distinct, "").to_numpy(zero_copy_only=False)

    def column(self) -> Array:
        return self.series().to_numpy(object)[self.codes]

    def series(self) -> pd.Series:
        return self.distinct.to_pandas().astype("string")


def is_compound(kind: pa.DataType) -> bool:
    """Lists, objects and intervals, however they are wrapped."""
    kind = kind.value_type if pa.types.is_dictionary(kind) else kind
    return bool(pa.types.is_nested(getattr(kind, "storage_type", kind)))


def _plain(values: pa.ChunkedArray) -> pa.Array:
    """One array, of a type that Arrow can hash."""
    if values.type == pa.uuid():
        return pa.array([x and str(x) for x in values.to_pylist()], pa.string())
    if pa.types.is_dictionary(values.type):
        whole = values.unify_dictionaries().combine_chunks()
        return _plain(pa.chunked_array([whole.dictionary])).take(whole.indices)
    whole = values.combine_chunks()
    whole = getattr(whole, "storage", whole)
    return whole.cast(pa.large_string()) if whole.type in (pa.null(), pa.string_view()) else whole


def text(
    batch: Batch,
    column: str,
    mapping: Mapping[str, Any] | None = None,
    *,
    is_id: bool = False,
    compose: bool = True,
) -> Text:
    """`NULL` and its like mean missing, except in an id, where any text is a name."""
    values = batch.table[column]
    if is_compound(values.type):
        batch.refuse(
            np.ones(len(values), bool), column, "holds lists or objects", "Give one value a row."
        )
    encoded = _plain(values).dictionary_encode(null_encoding="encode")
    distinct = encoded.dictionary
    if distinct.type in (pa.binary(), pa.large_binary()) or pa.types.is_fixed_size_binary(
        distinct.type
    ):
        distinct = pa.array(
            [x and x.decode(errors="backslashreplace") for x in distinct.to_pylist()], pa.string()
        )
    if pa.types.is_floating(distinct.type):
        exact = 2.0 ** (np.finfo(distinct.type.to_pandas_dtype()).nmant + 1)
        if is_id:
            batch.refuse(
                np.abs(values.to_numpy()) > exact,
                column,
                "is a float too large to be exact",
                "Store ids as text.",
            )
        # pandas turns whole numbers into floats once one is missing.
        spelt = [
            None if pd.isna(x) else f"{x:.0f}" if x % 1 == 0 else str(x)
            for x in distinct.to_pylist()
        ]
        distinct = pa.array(spelt, pa.string())
    distinct = pc.utf8_trim_whitespace(distinct.cast(pa.string()).fill_null(""))
    if compose and pc.all(pc.string_is_ascii(distinct)).as_py() is False:
        distinct = pa.array(map(composed, distinct.to_pylist()), pa.string())
    if not is_id:
        distinct = pc.if_else(pc.is_in(pc.utf8_lower(distinct), pa.array(MISSING)), "", distinct)
    if mapping:
        lookup = {_keyword(theirs): composed(str(ours)) for theirs, ours in mapping.items()}
        distinct = pa.array([lookup.get(_keyword(x), x) for x in distinct.to_pylist()], pa.string())
    merged = distinct.dictionary_encode()
    return Text(merged.indices.to_numpy()[encoded.indices.to_numpy()], merged.dictionary)


def list_category(members: Iterable[object]) -> str:
    """A list as one category: its distinct values, sorted and joined by "|". An empty list is missing."""
    return "|".join(
        sorted(
            {level_name(composed(str(member)).strip()) for member in members if member is not None}
            - {""}
        )
    )


def level_name(word: str) -> str:
    """3.0 is "3" and True is "true", as `scoring` spells them, so that a category's type does not matter."""
    return (
        word.lower() if word.lower() in ("true", "false") else re.sub(r"^(-?\d+)\.0+$", r"\1", word)
    )


def categories(batch: Batch, column: str, *, compose: bool = True) -> Text:
    """As `text`, for a column that may hold lists."""
    member = getattr(batch.table[column].type, "value_type", None)
    if is_compound(batch.table[column].type) and member is not None and not is_compound(member):
        cells = batch.table[column]
        parts = [_list_categories(cells[rows]) for rows in blocks(len(cells), VALUES_AT_ONCE)]
        joined = pa.chunked_array(parts, pa.string())
        batch = replace(batch, table=pa.table({column: joined}))
    return text(batch, column, compose=compose)


def _list_categories(lists: pa.ChunkedArray) -> pa.Array:
    """`list_category` for each list. Only the distinct members are spelt in Python."""
    members = _plain(pc.list_flatten(lists)).dictionary_encode(null_encoding="encode")
    spelt = np.array([list_category([own]) for own in members.dictionary.to_pylist()], object)
    words, word_of_member = np.unique(np.append(spelt, ""), return_inverse=True)
    word = word_of_member[members.indices.to_numpy()]
    row = np.repeat(np.arange(len(lists)), pc.list_value_length(lists).fill_null(0).to_numpy())
    # The first word is the empty one. Sorting these numbers sorts each row's words, and drops its repeats.
    row, word = np.divmod(np.unique((row * len(words) + word)[word > 0]), len(words))
    starts = pa.array(row.searchsorted(np.arange(len(lists) + 1)), pa.int32())
    return pc.binary_join(
        pa.ListArray.from_arrays(starts, pa.array(words, pa.string()).take(word)), "|"
    )


def _keyword(value: object) -> str:
    word = composed(str(value)).strip().lower().removesuffix(".0")
    return TRUTH.get(word, word)


def parse_numbers(
    batch: Batch, column: str, mapping: Mapping[str, Any] | None = None
) -> tuple[Array, Array]:
    """The numbers, with NaN for missing values, and which rows hold something else."""
    values = batch.table[column]
    refuse_doubtful_marks(batch, column, ".")
    if not mapping and not pa.types.is_temporal(values.type):
        try:
            parsed = values.cast(pa.float64(), safe=False).to_numpy()
            return parsed, np.zeros(len(parsed), bool)
        except (pa.ArrowInvalid, pa.ArrowNotImplementedError):
            pass  # some spellings need the slower reading below
    if is_compound(values.type):
        return np.full(len(values), np.nan), np.ones(len(values), bool)
    words = text(batch, column, mapping)
    spelt = words.series().str.lower()
    comma = spelt.str.fullmatch(COMMA_NUMBER).to_numpy(bool)
    if comma.any():
        refuse_doubtful_marks(batch, column, ",")
        if spelt.str.fullmatch(r"[-+]?\d*\.\d+").any():
            batch.refuse(
                comma[words.codes],
                column,
                "has a comma that could mark decimals or thousands",
                "Other rows have a point. Write numbers with one decimal mark and no thousands separator.",
            )
    # A comma that could mean anything else has been refused by now.
    parsed, is_word = read_numbers(spelt, comma_is_decimal=True)
    return parsed[words.codes], is_word[words.codes]


def numbers(batch: Batch, column: str, mapping: Mapping[str, Any] | None = None) -> Array:
    parsed, unreadable = parse_numbers(batch, column, mapping)
    advice = "Write numbers with no unit, currency sign or thousands separator, or map it under [values]."
    batch.refuse(unreadable, column, "is not a number", advice)
    return parsed
