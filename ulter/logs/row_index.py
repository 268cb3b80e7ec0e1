"""Find the row of a table that a key had at a given time."""

import numpy as np

from ulter.arrays import Array


class RowIndex:
    """A table's rows, sorted by key and then by time. A table with no times has None for them.

    Attributes:
        order: the rows in that order.
        keys: their keys.
        changes: the distinct times.
        moments: for each row in that order, one number that sorts as (key, time) does.
    """

    def __init__(self, keys: Array, times: Array | None) -> None:
        self.order = np.argsort(keys) if times is None else np.lexsort((times, keys))
        self.keys = keys[self.order]
        times = np.zeros(len(keys), np.int64) if times is None else times
        self.changes = np.unique(times)
        self.moments = self._moments(np.searchsorted(self.keys, self.keys), times[self.order])

    def _moments(self, first_row: Array, time: Array | int) -> Array:
        """A key is given as its first row in `keys`."""
        return first_row * (len(self.changes) + 1) + np.searchsorted(self.changes, time, "right")

    def find(self, keys: Array, time: Array | int | None = None) -> Array:
        """Each key's newest row that is not later than `time` (or its newest of all); -1 where none is."""
        if time is None:
            newest = self.keys.searchsorted(keys, "right") - 1
        else:
            wanted = self._moments(self.keys.searchsorted(keys), time)
            newest = self.moments.searchsorted(wanted, "right") - 1
        is_found = (newest >= 0) & (self.keys[newest] == keys)
        return np.where(is_found, self.order[newest], -1)
