"""When each click and conversion happened, for the logs that say so.

Outcomes are few beside the rows, so their times are kept apart from the rows. An outcome that has no
time here is taken to have happened when its page was shown.
"""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
from ulter.logs.impressions import Impressions
from ulter.logs.sums import Pages


class OutcomeTimes(NamedTuple):
    """An entry for each outcome that has a time of its own."""

    row: Array  # a place in `ClickLog.outcomes`
    bit: Array  # CLICKED or CONVERTED
    time: Array


def outcome_times(
    impressions: Impressions, shifts: Sequence[int], columns: Mapping[str, Array], pages: Pages
) -> OutcomeTimes | None:
    """Find the row of each timed outcome of the pieces. A piece's `shift` makes its positions count from 1."""
    parts = []
    for piece, owner, shift in zip(impressions.pieces, impressions.by_piece(), shifts, strict=True):
        if "timed_at" in piece and piece.size_of("timed_at"):
            impression = owner[piece["timed_fragment"]]
            place = _places(pages, columns["page"][impression], piece["timed_position"] + shift)
            row = columns["start"][impression] + place
            parts.append((row, piece["timed_bit"], piece["timed_at"]))
    if not parts or "time" not in columns:
        return None
    row, bit, time = map(np.concatenate, zip(*parts, strict=True))

    # A row that was logged twice may have two times, and the earlier one counts.
    order = np.lexsort((time, bit, row))
    is_first = np.ones(len(order), bool)
    is_first[1:] = (np.diff(row[order]) != 0) | (np.diff(bit[order]) != 0)
    first = order[is_first]
    return OutcomeTimes(row[first], bit[first], time[first])


@kernel()
def _places(pages: Pages, page: Array, position: Array) -> Array:
    """For each of these positions, how many rows of its page lie above it."""
    rows, start, length = pages
    places = np.zeros(len(page), np.int32)
    for outcome in range(len(page)):
        top = start[page[outcome]]
        for row in range(top, top + length[page[outcome]]):
            if rows[row]["position"] < position[outcome]:
                places[outcome] += 1
    return places
