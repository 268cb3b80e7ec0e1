"""Visits: pages that known visitors were shown, with the traits of each result, and their clicks and orders."""

import zlib
from array import array
from collections.abc import Sequence
from functools import cache, partial
from typing import NamedTuple

import msgspec
import numpy as np
from numpy.typing import DTypeLike

from ulter.arrays import Array, hash_text
from ulter.logs.screening import shared_spellings
from ulter.scoring import MISSING, Lists, Schema, WordTable, members

DEEPEST_POSITION = 100  # results below it are left out
VALUE_CODES = 2**16  # a category's values are told apart by a hash of this range; 0 is no value
CLICK, CONVERSION, REFUND = 1, 2, 3

# Ids are hashes, and 0 is none. The visitor is the user, or else the session. `length` counts the page's results.
PAGE = np.dtype(
    [
        ("impression", "<u8"),
        ("time", "<i8"),
        ("visitor", "<u8"),
        ("session", "<u8"),
        ("layout", "<u4"),
        ("length", "<i4"),
    ]
)
OUTCOME = np.dtype([("impression", "<u8"), ("time", "<i8"), ("doc", "<u4"), ("kind", "<u4")])

NO_OUTCOMES = np.zeros(0, OUTCOME)

SHARED_IDS = frozenset(hash_text(shared_spellings()).tolist())


class Fields(NamedTuple):
    """The features in which a visitor may have a taste, by their plain names.

    Attributes:
        categories: each with the most values that are kept of one result.
    """

    categories: tuple[tuple[str, int], ...] = ()
    numbers: tuple[str, ...] = ()

    @property
    def schema(self) -> Schema:
        return Schema(self.numbers, tuple(name for name, _ in self.categories))

    @property
    def width(self) -> int:
        """How many columns the categories' values take."""
        return sum(width for _, width in self.categories)

    def columns(self) -> dict[str, range]:
        """By category, its columns of `Traits.values`."""
        columns = {}
        start = 0
        for name, width in self.categories:
            columns[name] = range(start, start + width)
            start += width
        return columns

    def joined(self, other: "Fields") -> "Fields":
        widths = dict(self.categories)
        for name, width in other.categories:
            widths[name] = max(width, widths.get(name, 0))
        return Fields(tuple(widths.items()), tuple(dict.fromkeys(self.numbers + other.numbers)))


class Traits(NamedTuple):
    """Results as they were when they were shown, with a row for each."""

    doc: Array  # uint32: a hash of the id
    values: Array  # (rows, Fields.width) in uint16
    numbers: Array  # (rows, numbers) in float32

    @classmethod
    def unknown(cls, doc: Array, fields: Fields) -> "Traits":
        values = np.zeros((len(doc), fields.width), np.uint16)
        numbers = np.full((len(doc), len(fields.numbers)), np.nan, np.float32)
        return cls(doc.astype(np.uint32), values, numbers)

    @classmethod
    def of(cls, lists: Lists, fields: Fields) -> "Traits":
        """A feature that the lists lack is missing."""
        traits = cls.unknown(lists.doc, fields)
        for name, columns in fields.columns().items():
            if name in lists.categories:
                codes, words = lists.categories[name]
                packed = b"".join(_codes_of_words(len(columns)).of(words))
                by_word = np.frombuffer(packed, np.uint16).reshape(len(words), len(columns))
                traits.values[:, columns.start : columns.stop] = by_word[codes]
        for column, name in enumerate(fields.numbers):
            if name in lists.numeric:
                traits.numbers[:, column] = lists.numbers[:, lists.numeric.index(name)]
        return traits

    def take(self, rows: Array | slice) -> "Traits":
        return Traits(self.doc[rows], self.values[rows], self.numbers[rows])

    def rearranged(self, own: Fields, wanted: Fields) -> "Traits":
        """From their `own` fields to the `wanted` ones. Those that they lack are missing."""
        if own == wanted:
            return self
        traits = Traits.unknown(self.doc, wanted)
        own_columns = own.columns()
        for name, columns in wanted.columns().items():
            for source, target in zip(own_columns.get(name, ()), columns, strict=False):
                traits.values[:, target] = self.values[:, source]
        for target, name in enumerate(wanted.numbers):
            if name in own.numbers:
                traits.numbers[:, target] = self.numbers[:, own.numbers.index(name)]
        return traits


@cache
def _codes_of_words(width: int) -> WordTable[bytes]:
    return WordTable(partial(_value_codes, width))


def _value_codes(width: int, word: str) -> bytes:
    """The lowest `width` hashes of a category's values, and then zeros."""
    values = () if word.lower() in MISSING else members(word)
    codes = sorted({text_code(value) % (VALUE_CODES - 1) + 1 for value in values})
    return array("H", codes[:width]).tobytes().ljust(2 * width, b"\0")


def text_code(text: str) -> int:
    """A short hash, for a layout's name or a category's value."""
    return zlib.crc32(text.encode(errors="replace"))


def visitor_and_session(user: int, session: int) -> tuple[int, int]:
    """From hashes of the ids. An id that many people share, such as `anonymous`, is nobody's."""
    if user in SHARED_IDS:
        user = 0
    if session in SHARED_IDS:
        session = 0
    return user or session, session


def visitors_and_sessions(user: Array, session: Array) -> tuple[Array, Array]:
    """`visitor_and_session` for many."""
    shared = np.fromiter(SHARED_IDS, np.uint64)
    user = np.where(np.isin(user, shared), 0, user)
    session = np.where(np.isin(session, shared), 0, session)
    return np.where(user > 0, user, session), session


class Visits(NamedTuple):
    """Some pages, their results from the top and end to end, and outcomes of any pages."""

    fields: Fields
    pages: Array  # of PAGE
    position: Array  # uint8, from 1; 0 for a result that nobody saw
    traits: Traits
    outcomes: Array  # of OUTCOME

    @classmethod
    def joined(cls, parts: Sequence["Visits"], fields: Fields) -> "Visits":
        traits = [part.traits.rearranged(part.fields, fields) for part in parts]
        return cls(
            fields,
            np.concatenate([part.pages for part in parts], dtype=PAGE),
            np.concatenate([part.position for part in parts]),
            Traits(*map(np.concatenate, zip(*traits, strict=True))),
            np.concatenate([part.outcomes for part in parts], dtype=OUTCOME),
        )

    def where(self, keep: Array) -> "Visits":
        """Without the pages outside this mask, and without their outcomes."""
        rows = np.repeat(keep, self.pages["length"])
        is_dropped = np.isin(self.outcomes["impression"], self.pages["impression"][~keep])
        return Visits(
            self.fields,
            self.pages[keep],
            self.position[rows],
            self.traits.take(rows),
            self.outcomes[~is_dropped],
        )

    def to_bytes(self) -> bytes:
        """MessagePack: the fields, and then each array's raw bytes."""
        arrays = (self.pages, self.position, *self.traits, self.outcomes)
        return msgspec.msgpack.encode([self.fields, *(own.tobytes() for own in arrays)])

    @classmethod
    def from_bytes(cls, stored: bytes) -> "Visits":
        (categories, number_names), *contents = msgspec.msgpack.decode(stored)
        fields = Fields(tuple(map(tuple, categories)), tuple(number_names))
        kinds: list[DTypeLike] = [PAGE, "u1", "<u4", "<u2", "<f4", OUTCOME]
        # Numba would compile its code a second time for arrays that are read-only.
        arrays = [
            np.frombuffer(bytearray(own), kind) for own, kind in zip(contents, kinds, strict=True)
        ]
        pages, position, doc, values, numbers, outcomes = arrays
        values = values.reshape(len(doc), fields.width)
        numbers = numbers.reshape(len(doc), len(fields.numbers))
        return cls(fields, pages, position, Traits(doc, values, numbers), outcomes)


def of_users(pages: Array, users: Array) -> Array:
    """Which pages belong to these hashed user ids, or to a session of theirs."""
    is_theirs = np.isin(pages["visitor"], users)
    sessions = pages["session"][is_theirs]
    return is_theirs | np.isin(pages["session"], sessions[sessions > 0])
