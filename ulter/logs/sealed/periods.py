"""Which period each file, and each impression, is sealed in.

A period is a day, several days of a quiet site, or some hours of a busy one. It is only a unit of work. A file belongs
to the period of its middle page, whatever its name, and whatever days its other pages have. An impression that is in
the files of several periods is sealed whole, in the latest of them.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, blocks
from ulter.logs.pieces import Piece
from ulter.sources.schema import DAY

LONGEST = 64 * DAY
SHORTEST = DAY // 64
TIMES_BEFORE_A_DAY_IS_CUT = 4  # of a full period's rows
# With fewer than this share of a full period's rows, one odd request would pass for the site's own traffic.
LEAST_SHARE = 0.05
PERIOD_BITS = np.uint64(0xFFFF)
NO_PERIOD = -1


class Share(NamedTuple):
    """What one period takes of a file.

    Attributes:
        file: the file's place among the indexes.
        kept: for each entry of its index, whether the period takes it; None if it takes all.
        is_own: whether the file belongs to this period.
    """

    file: int
    kept: Array | None = None
    is_own: bool = True


@dataclass
class Period:
    """Its times are those of its own files' middle pages."""

    first_time: int
    last_time: int
    rows: int
    shares: list[Share] = field(default_factory=list)


class Calendar:
    """The `periods` of the files that have these indexes, oldest first. A full one has `most_rows`."""

    def __init__(self, indexes: Sequence[Piece], most_rows: int) -> None:
        middle_times = {
            file: index.facts["middle_time"]
            for file, index in enumerate(indexes)
            if "middle_time" in index.facts
        }
        rows_by_time: Counter[int] = Counter()
        for file, time in middle_times.items():
            rows_by_time[time] += sum(rows for _, rows in indexes[file].facts["rows_by_day"])
        self.periods = _periods(rows_by_time, most_rows)
        ends = np.array([period.last_time for period in self.periods])
        own_periods = {file: int(ends.searchsorted(time)) for file, time in middle_times.items()}

        self._entries = _sorted_entries(indexes, own_periods)
        leaving = self._entries_in_a_later_period_too()
        for file, own in own_periods.items():
            own_leaving = leaving[leaving & PERIOD_BITS == own]
            self._share_out(file, indexes[file], own, own_leaving)

    def period_of(self, impressions: Array) -> Array:
        """The place among `periods` at which each of these is sealed, or NO_PERIOD."""
        last = self._entries.searchsorted(impressions | PERIOD_BITS, "right") - 1
        entry = self._entries[last]
        is_known = (entry ^ impressions) <= PERIOD_BITS
        return np.where(is_known, (entry & PERIOD_BITS).astype(np.int32), NO_PERIOD)

    def _entries_in_a_later_period_too(self) -> Array:
        found = [np.zeros(0, np.uint64)]
        for part in blocks(len(self._entries) - 1):
            own = self._entries[part]
            difference = own ^ self._entries[1:][part]
            found.append(own[(difference > 0) & (difference <= PERIOD_BITS)])
        return np.concatenate(found)

    def _share_out(self, file: int, index: Piece, own: int, leaving: Array) -> None:
        leaves = np.zeros(0, bool)
        if len(leaving):
            leaves = pd.Series(_entries(index["impression"], own)).isin(leaving).to_numpy()
        if not leaves.any():
            self.periods[own].shares.append(Share(file))
            return
        period = np.full(len(leaves), own)
        period[leaves] = self.period_of(index["impression"][leaves])
        for number in np.unique(np.append(period[leaves], own)):
            self.periods[number].shares.append(Share(file, period == number, bool(number == own)))


def _periods(rows_by_time: Counter[int], most_rows: int) -> list[Period]:
    """Fixed spans of the calendar are halved until they are small, so a new day moves no earlier border."""

    def halved(times: list[int], span: int) -> Iterator[Period]:
        limit = most_rows if span > DAY else TIMES_BEFORE_A_DAY_IS_CUT * most_rows
        for _, in_span in groupby(times, lambda time: time // span):
            own = list(in_span)
            rows = sum(rows_by_time[time] for time in own)
            if rows > limit and span > SHORTEST:
                yield from halved(own, span // 2)
            else:
                yield Period(own[0], own[-1], rows)

    periods: list[Period] = []
    for period in halved(sorted(rows_by_time), LONGEST):
        if periods and min(period.rows, periods[-1].rows) < LEAST_SHARE * most_rows:
            periods[-1].last_time = period.last_time
            periods[-1].rows += period.rows
        else:
            periods.append(period)
    return periods


def _entries(impressions: Array, period: int) -> Array:
    """Each hash with a period in its lowest bits. Two that then collide are sealed together, which does no harm."""
    return (impressions & ~PERIOD_BITS) | np.uint64(period)


def _sorted_entries(indexes: Sequence[Piece], own_periods: dict[int, int]) -> Array:
    entries = np.empty(sum(indexes[file].size_of("impression") for file in own_periods), np.uint64)
    filled = 0
    for file, period in own_periods.items():
        own = _entries(indexes[file]["impression"], period)
        entries[filled : filled + len(own)] = own
        filled += len(own)
    entries.sort()
    return entries
