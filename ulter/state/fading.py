"""Sums by key in which older evidence counts for less."""

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
from ulter.sources.schema import DAY

EMPTY = 0  # the key of a free slot; a hash is 0 only by a chance of 2^-64
FEWEST_SLOTS = 1024
MOST_HALVINGS = 64  # between the reference time and the latest; far from where a float overflows


class FadingSums:
    """For each key, the sums of value x 0.5 ** (age / half-life), where age is counted back from `latest`.

    A value is stored as it would count at one reference time (forward decay: Cormode and others, ICDE 2009). So adding
    one touches only its own key, and the order in which values arrive does not matter. Nothing fades while nothing is
    added. One thread may add while others read.
    """

    def __init__(self, width: int, half_life_days: float | None) -> None:
        self.half_life = None if half_life_days is None else half_life_days * DAY
        self.latest: int | None = None
        self._count = 0
        # Replaced as a whole, so that a reader never pairs one table's keys with another's sums or reference time.
        self._table = (np.zeros(FEWEST_SLOTS, np.uint64), np.zeros((FEWEST_SLOTS, width)), 0)

    def __len__(self) -> int:
        return self._count

    def add(self, keys: Array, values: Array, times: Array) -> None:
        """`values` are (keys, width), each as it counted at its own time. A negative one takes an earlier one back."""
        if not len(keys):
            return
        latest = int(times.max()) if self.latest is None else max(self.latest, int(times.max()))
        stored_keys, _, reference = self._table
        is_crowded = 2 * (self._count + len(keys)) > len(stored_keys)
        if is_crowded or self.latest is None or self._halvings(latest - reference) > MOST_HALVINGS:
            self._rebuild(*self.items(latest), latest, room=len(keys))
        stored_keys, sums, reference = self._table
        at_reference = values * np.exp2(self._halvings(times - reference))[:, None]
        # Copied, as a stored model's keys are read-only, and Numba would compile again for that.
        self._count += _add(stored_keys, sums, keys.copy(), at_reference)
        self.latest = latest

    def read(self, keys: Array) -> Array:
        """(keys, width). A key that was never added has zeros."""
        stored_keys, sums, reference = self._table
        latest = reference if self.latest is None else self.latest
        found = np.empty((len(keys), sums.shape[1]))
        _read(stored_keys, sums, keys, 0.5 ** float(self._halvings(latest - reference)), found)
        return found

    def items(self, time: int | None = None) -> tuple[Array, Array]:
        """The keys in rising order, and their sums as they count at this time, or else at `latest`."""
        stored_keys, sums, reference = self._table
        used = np.flatnonzero(stored_keys)
        used = used[np.argsort(stored_keys[used])]
        time = self.latest if time is None else time
        if time is None or not len(used):
            return stored_keys[used], sums[used]
        return stored_keys[used], sums[used] * 0.5 ** self._halvings(time - reference)

    def keep_only(self, keys: Array, sums: Array) -> None:
        """Replace the content with some of what `items` gave."""
        self._rebuild(keys, sums, self.latest or 0, room=0)

    def keep_at_most(self, count: int) -> None:
        """Past that many keys, keep only the half whose last sum is largest."""
        if len(self) > count:
            keys, sums = self.items()
            kept = sums[:, -1] > np.median(sums[:, -1])
            self.keep_only(keys[kept], sums[kept])

    def _halvings(self, elapsed: Array | int) -> Array:
        return np.asarray(elapsed / self.half_life if self.half_life else elapsed * 0.0)

    def _rebuild(self, keys: Array, sums: Array, reference: int, room: int) -> None:
        slots = max(FEWEST_SLOTS, 1 << (3 * (len(keys) + room)).bit_length())
        table = (np.zeros(slots, np.uint64), np.zeros((slots, sums.shape[1])), reference)
        self._count = _add(table[0], table[1], keys, np.ascontiguousarray(sums, float))
        self._table = table


@kernel(inline="always")
def _slot_of(stored_keys: Array, key: np.uint64) -> int:
    """Open addressing: the key's slot, or the first free one after where it would be. The size is a power of 2."""
    mask = np.uint64(len(stored_keys) - 1)
    slot = (key ^ (key >> np.uint64(32))) & mask
    while stored_keys[slot] != key and stored_keys[slot] != EMPTY:
        slot = (slot + np.uint64(1)) & mask
    return int(slot)


@kernel()
def _add(stored_keys: Array, sums: Array, keys: Array, values: Array) -> int:
    """Returns how many of the keys are new."""
    new = 0
    for row in range(len(keys)):
        if keys[row] == EMPTY:
            continue
        slot = _slot_of(stored_keys, keys[row])
        new += stored_keys[slot] == EMPTY
        stored_keys[slot] = keys[row]
        for column in range(values.shape[1]):
            sums[slot, column] += values[row, column]
    return new


@kernel()
def _read(stored_keys: Array, sums: Array, keys: Array, factor: float, found: Array) -> None:
    for row in range(len(keys)):
        slot = _slot_of(stored_keys, keys[row])
        for column in range(sums.shape[1]):
            found[row, column] = sums[slot, column] * factor
