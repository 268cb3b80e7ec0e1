"""How pages and outcomes are stored, and the compiled passes that count them."""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array, combine
from ulter.compilation import kernel

CLICKED, CONVERTED, UNSEEN = 1, 2, 4  # the bits of an outcome


class Sales(NamedTuple):
    """The conversions that have a value. They are few, so they are kept apart from the rows."""

    key: Array  # sorted hashes of an impression and a position
    value: Array
    unvalued: int  # how many rows have a conversion and a blank for its value

    def at(self, impression_key: Array, position: Array) -> Array:
        key = combine(impression_key, position)
        place = np.minimum(self.key.searchsorted(key), len(self.key) - 1)
        return self.value[place] * (self.key[place] == key)


class Pages(NamedTuple):
    """What was shown where, with each row's item, position and logged rank."""

    rows: Array
    start: Array
    length: Array


@kernel()
def count_clicks(outcomes: Array, start: Array, length: Array, bit: int = CLICKED) -> Array:
    """How many rows of each impression have this bit."""
    counts = np.zeros(len(start), np.int16)
    for impression in range(len(start)):
        for index in range(start[impression], start[impression] + length[impression]):
            counts[impression] += outcomes[index] & bit > 0
    return counts


@kernel()
def find_rows(
    outcomes: Array, start: Array, length: Array, bit: int, first_row: Array, count: int
) -> Array:
    """The `count` rows that have this bit, where each impression's rows are numbered from its `first_row`."""
    rows, found = np.empty(count + 1, np.int32), 0
    for impression in range(len(start)):
        for place in range(length[impression]):
            rows[found] = (
                first_row[impression] + place
            )  # kept only if `found` moves on: no branch to mispredict
            found += outcomes[start[impression] + place] & bit > 0
    return rows[:count]


@kernel()
def mark_items(pages: Pages, used: Array, shown: Array) -> None:
    rows, first, size = pages
    for page in used:
        for index in range(first[page], first[page] + size[page]):
            shown[rows[index]["item"]] = True
