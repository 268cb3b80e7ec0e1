"""A log's events at their own times, so that a state can be read as it stood at any moment."""

import numpy as np
import pandas as pd

from ulter.arrays import Array, offsets_of, ranges, runs_of
from ulter.bias.feedback import evidence_weight
from ulter.logs.log import ClickLog
from ulter.logs.sums import CLICKED, CONVERTED
from ulter.scoring import Lists
from ulter.state.correction import Correction, RowOutcomes, Showings
from ulter.state.state import State
from ulter.state.visitors import weights_in_time_order

ROWS_AT_A_TIME = 200_000
BITS = 256  # an outcome's bit is below this


class OutcomeClock:
    """Says when the outcomes of one log happened."""

    def __init__(self, log: ClickLog) -> None:
        self._keys = np.zeros(0, np.int64)
        self._times = np.zeros(0, np.int64)
        if log.outcome_times:
            keys = log.outcome_times.row.astype(np.int64) * BITS + log.outcome_times.bit
            order = np.argsort(keys)
            self._keys = keys[order]
            self._times = log.outcome_times.time[order]

    def click_times(self, log: ClickLog) -> Array:
        return self._times_of(log, CLICKED)

    def conversion_times(self, log: ClickLog) -> Array:
        return self._times_of(log, CONVERTED)

    def _times_of(self, log: ClickLog, bit: int) -> Array:
        """For each row of a part of that log. An outcome with no time of its own, or an earlier one, has its page's."""
        times = np.repeat(log["time"], log["length"])
        if not len(self._keys):
            return times
        stored_row = ranges(log["start"], log["length"])
        hits = np.flatnonzero(log.outcomes[stored_row] & bit)
        keys = stored_row[hits] * BITS + bit
        place = np.minimum(self._keys.searchsorted(keys), len(self._keys) - 1)
        is_timed = self._keys[place] == keys
        timed = hits[is_timed]
        times[timed] = np.maximum(times[timed], self._times[place[is_timed]])
        return times


class StateInTime:
    """A state that takes in a log's events as time passes. It serves one call of `added`, which changes the state."""

    def __init__(self, state: State, log: ClickLog) -> None:
        self._state = state
        weight = evidence_weight(log, weights_in_time_order(log))
        clock = OutcomeClock(log)
        parts = [
            _changes(
                log.select(np.arange(run.start, run.stop)), weight[run], state.correction, clock
            )
            for run in runs_of(log["length"], ROWS_AT_A_TIME)
        ]
        known_at, *columns = map(np.concatenate, zip(*parts, strict=True))
        order = np.argsort(known_at, kind="stable")
        self._known_at = known_at[order]
        self._showings = Showings(*columns).where(order)

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        """Each row gets what the state would have added just before its `time`."""
        parts = {signal.name: np.zeros(lists.rows) for signal in self._state.signals}
        events_before = self._known_at.searchsorted(lists.time)
        order = np.argsort(events_before, kind="stable")
        counts, firsts = np.unique(events_before[order], return_index=True)
        taken = 0
        for count, rows in zip(counts, np.split(order, firsts[1:]), strict=True):
            self._state.update(self._showings.where(np.arange(taken, count)))
            taken = count
            own = lists.where(rows)
            own = own._replace(list_of=pd.factorize(own.list_of)[0])
            for name, values in self._state.added(own, scores[rows]).items():
                parts[name][rows] = values
        return parts


def _changes(
    log: ClickLog, weight: Array, correction: Correction, clock: OutcomeClock
) -> tuple[Array, ...]:
    """When each change to a state became known, and then the columns of its `Showings`.

    A page changes a state when it is shown, and again at the time of each outcome. Each such version of the page is
    corrected as a whole, since a click may change how far people are taken to have read.
    """
    rows = log.rows()
    clicked_at = clock.click_times(log)
    converted_at = clock.conversion_times(log)
    moments = {"page": np.tile(rows.impression, 2), "time": np.append(clicked_at, converted_at)}
    shown = pd.DataFrame({"page": np.arange(log.impressions), "time": log["time"]})
    versions = (
        pd.concat([shown, pd.DataFrame(moments)]).drop_duplicates().sort_values(["page", "time"])
    )
    page = versions["page"].to_numpy()
    lengths = log["length"][page]

    source = ranges(offsets_of(log["length"])[page], lengths)
    known_at = np.repeat(versions["time"].to_numpy(), lengths)
    repeated = log.select(page)
    own = repeated.rows()
    own = own._replace(
        click=own.click * (clicked_at[source] <= known_at),
        conversion=own.conversion * (converted_at[source] <= known_at),
    )
    totals = np.array(correction.clicks_and_exposure(RowOutcomes.of(repeated, own, correction)))

    # Each version adds what it has beyond the one before it.
    changes = totals.copy()
    later = np.flatnonzero(np.repeat(np.append(False, np.diff(page) == 0), lengths))
    changes[:, later] -= totals[:, later - lengths[own.impression[later]]]
    clicks, exposure = changes * weight[page][own.impression]
    candidates = log.candidates
    query = candidates.folded_query[own.candidate]
    time = repeated["time"][own.impression]
    columns = (known_at, query, candidates.doc[own.candidate], clicks, exposure, time)
    return tuple(column[changes.any(axis=0)] for column in columns)
