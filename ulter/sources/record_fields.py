"""What each field of the record is: a number, text, or too rare to be either.

Nobody can edit the record, and any caller can add to it. So a field's kind is settled by all of its pages together.
One file cannot tell: it may hold only the brand "007".
"""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

import numpy as np
import pyarrow as pa
import pyarrow.parquet

from ulter.arrays import Array
from ulter.scoring import read_numbers
from ulter.sources.batch import Batch
from ulter.sources.column_types import Counts
from ulter.sources.record_format import OF_A_SHOWN_ROW, completed
from ulter.sources.schema import normalise
from ulter.sources.source import Source, reading
from ulter.sources.tables import values

STRAY_SHARE = 0.02  # what fewer pages than this have is no part of the site's own traffic
ENOUGH_PAGES = 30  # so many pages show that a value is no accident, however large the record is
# Of the pages that have a field. With more words it is text, as a model refuses a request with a word for a number.
STRAY_WORDS = 0.05


class Kind(Enum):
    """How the record's reader takes a field."""

    NUMBER = auto()
    TEXT = auto()
    RARE = auto()


@dataclass(frozen=True)
class PageFile:
    """A file of pages. `lengths` and `kept` have an entry for each page, in the file's order."""

    source: Source
    fields: pa.Schema  # the columns that callers sent
    lengths: Array
    kept: Array

    @property
    def starts(self) -> Array:
        """The first row of each page."""
        return np.cumsum(self.lengths) - self.lengths

    def page_of_row(self) -> Array:
        return np.repeat(np.arange(len(self.lengths)), self.lengths)

    def batches(self, names: Iterable[str]) -> Iterator[tuple[str, Batch]]:
        """One column at a time, since a file may have thousands."""
        with reading(self.source, "utf-8"), pyarrow.parquet.ParquetFile(self.source.path) as file:
            for name in names:
                table = file.read([name] if name in file.schema_arrow.names else ["position"])
                if name in OF_A_SHOWN_ROW:
                    table = completed(table, {name: OF_A_SHOWN_ROW[name]})
                yield name, Batch(self.source.name, table, np.arange(len(table)))

    def pages_with(self, rows: Array) -> Array:
        """Which of the kept pages have any of these rows."""
        return np.logical_or.reduceat(rows, self.starts) & self.kept


@dataclass
class Evidence:
    """How many pages have a field at all, if only as null; how many a number in it; and how many a word."""

    sent: int = 0
    pages: Counts = field(default_factory=Counts)
    word_cells: int = 0

    def add(self, file: PageFile, batch: Batch, name: str) -> None:
        numbers, is_word = numbers_of(batch, name)
        self.sent += int(file.pages_with(batch.table[name].is_valid().to_numpy()).sum())
        with_numbers = int(file.pages_with(~np.isnan(numbers)).sum())
        with_words = int(file.pages_with(is_word).sum())
        self.pages = self.pages.plus(Counts(with_numbers, with_words))
        self.word_cells += int(is_word[np.repeat(file.kept, file.lengths)].sum())

    def kind(self, pages: int) -> Kind:
        """In a record of so many `pages`. With 0, no field is rare."""
        if self.sent < STRAY_SHARE * pages or sum(self.pages) < fewest_pages(pages):
            return Kind.RARE
        is_numeric = self.pages.is_numeric(1 + STRAY_WORDS * self.sent)
        return Kind.NUMBER if is_numeric else Kind.TEXT


@dataclass
class Fields:
    """By normalised name: each field's kind, and how many words there are in each field of numbers."""

    kinds: dict[str, Kind] = field(default_factory=dict)
    stray_words: dict[str, int] = field(default_factory=dict)

    @property
    def usual(self) -> list[str]:
        """The fields that are not rare."""
        return [name for name, kind in self.kinds.items() if kind != Kind.RARE]


def fewest_pages(pages: int) -> float:
    """How many of so many pages must share a value before it counts."""
    return min(ENOUGH_PAGES, STRAY_SHARE * pages)


def numbers_of(batch: Batch, name: str) -> tuple[Array, Array]:
    """The numbers, as the service reads them, and which rows hold a word instead."""
    if pa.types.is_floating(batch.table[name].type):
        return batch.table[name].to_numpy(), np.zeros(len(batch.table), bool)
    words = values.text(batch, name)
    numbers, is_word = read_numbers(words.series())
    return numbers[words.codes], is_word[words.codes]


def settle_fields(files: Sequence[PageFile], asked_for: Collection[str]) -> Fields:
    """A field that the settings have `asked_for` by its normalised name is never rare.

    A field is read only until its kind is certain, which for most is a small part of the record.
    """
    pages = sum(int(file.kept.sum()) for file in files)
    files = [file for file in files if file.kept.any()]
    evidence: dict[str, Evidence] = defaultdict(Evidence)

    def kind(name: str) -> Kind:
        return evidence[name].kind(0 if name in asked_for else pages)

    # Words are only in columns of text, so after those, more pages can only speak for a number.
    for file in files:
        texts = [own.name for own in file.fields if not pa.types.is_floating(own.type)]
        unsettled = [
            name
            for name in texts
            if evidence[normalise(name)].pages.words <= 1 + STRAY_WORDS * pages
        ]
        for name, batch in file.batches(unsettled):
            evidence[normalise(name)].add(file, batch, name)

    # Counting the pages of whole files is enough to rule most rare fields out.
    at_most = {name: own.sent for name, own in evidence.items()}
    floats = [[own.name for own in file.fields if pa.types.is_floating(own.type)] for file in files]
    for file, names in zip(files, floats, strict=True):
        for name in map(normalise, names):
            at_most[name] = at_most.get(name, 0) + int(file.kept.sum())
    possible = {
        name for name, count in at_most.items() if count >= STRAY_SHARE * pages or name in asked_for
    }
    for file, names in zip(files, floats, strict=True):
        unsettled = [
            name
            for name in names
            if normalise(name) in possible and kind(normalise(name)) != Kind.NUMBER
        ]
        for name, batch in file.batches(unsettled):
            evidence[normalise(name)].add(file, batch, name)

    kinds = {name: kind(name) for name in sorted(at_most)}
    numeric = [name for name in kinds if kinds[name] == Kind.NUMBER]
    return Fields(
        kinds, {name: evidence[name].word_cells for name in numeric if evidence[name].word_cells}
    )
