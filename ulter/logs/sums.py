"""How pages and outcomes are stored, and the compiled passes that count them."""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array, combine, ranges, runs_of
from ulter.compilation import kernel

# The bits of a row's outcome.
CLICKED = 1
CONVERTED = 2
UNSEEN = 4


class Sales(NamedTuple):
    """The conversions that have a value. They are few, so they are kept apart from the rows."""

    key: Array  # sorted hashes of an impression and a position
    value: Array
    unvalued: int  # how many rows have a conversion and a blank for its value

    def at(self, impression_key: Array, position: Array) -> Array:
        """The value of the conversion at each impression and position; 0 where there is none."""
        key = combine(impression_key, position)
        place = np.minimum(self.key.searchsorted(key), len(self.key) - 1)
        return self.value[place] * (self.key[place] == key)


class Pages(NamedTuple):
    """What was shown where, with each row's item, position and logged rank."""

    rows: Array
    start: Array
    length: Array

    def rows_of(self, pages: Array) -> Array:
        """The rows of these pages, end to end."""
        return self.rows.take(ranges(self.start[pages], self.length[pages]))


def count_clicks(outcomes: Array, start: Array, length: Array, bit: int = CLICKED) -> Array:
    """How many rows of each impression have this bit."""
    counts = np.zeros(len(start), np.int16)
    _count_clicks(outcomes, start, length, bit, counts)
    return counts


@kernel()
def _count_clicks(outcomes: Array, start: Array, length: Array, bit: int, counts: Array) -> None:
    for impression in range(len(start)):
        for index in range(start[impression], start[impression] + length[impression]):
            counts[impression] += outcomes[index] & bit > 0


def find_rows(
    outcomes: Array, start: Array, length: Array, bit: int, first_row: Array, count: int
) -> Array:
    """The `count` rows that have this bit, where each impression's rows are numbered from its `first_row`."""
    rows = np.empty(count + 1, np.int32)
    _find_rows(outcomes, start, length, bit, first_row, rows)
    return rows[:count]


@kernel()
def _find_rows(
    outcomes: Array, start: Array, length: Array, bit: int, first_row: Array, rows: Array
) -> None:
    found = 0
    for impression in range(len(start)):
        for place in range(length[impression]):
            # Every row is written, and is kept only if `found` moves on. That is faster than an `if`.
            rows[found] = first_row[impression] + place
            found += outcomes[start[impression] + place] & bit > 0


def mark_items(pages: Pages, used: Array, shown: Array) -> None:
    """Set `shown` for every item of the `used` pages."""
    for run in runs_of(pages.length[used]):
        shown[pages.rows_of(used[run])["item"]] = True
