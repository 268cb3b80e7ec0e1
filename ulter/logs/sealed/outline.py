"""An outline: every page of a period, oldest first, with what was shown where and clicked, but with no features.

It is a `Piece` that takes a tenth of the room of the period's click pieces. Memory learns from it, so it loses no click
to the sample.
"""

import numpy as np
import pandas as pd

from ulter.arrays import Array, combine, first_of, offsets_of, ranges, runs_of
from ulter.logs.log import ClickLog
from ulter.logs.pieces import Parts, Piece, bare_facts
from ulter.logs.sums import CONVERTED


def outline_of(log: ClickLog, recorded_impressions: pd.Series) -> Piece:
    """`log` holds all that was read. The series gives the `impression` of each recorded page, by its key.

    A row's `result` is a place in `result_query` and `result_doc`. Recorded pages have no conversions here, since
    those are kept beside the seal.
    """
    log = log.select(np.lexsort((log["key"], log["time"])))
    is_recorded = log["recorded"] > 0 if "recorded" in log else np.zeros(log.impressions, bool)
    impression = recorded_impressions.reindex(log["key"], fill_value=0).to_numpy(np.uint64)
    parts: Parts = {
        "key": log["key"],
        "impression": np.where(is_recorded, impression, np.uint64(0)),
        "time": log["time"],
        "user": log.users,
        "session": log.sessions,
        "query": log.folded_queries,
        "weight": log.weights,
        "length": log["length"],
        "clicks": log["clicks"],
    }
    facts = bare_facts(log.name)
    facts["labels"] = {}
    for name, words in log.labels.items():
        parts[f"segment:{name}"] = log.segment(name)[0]
        facts["labels"][name] = {str(code): word for code, word in enumerate(words)}

    stored_row = ranges(log["start"], log["length"])
    outcomes = log.outcomes[stored_row]
    outcomes[np.repeat(is_recorded, log["length"])] &= ~np.uint8(CONVERTED)
    parts["outcomes"] = outcomes
    parts |= _results(log)
    parts |= _values(log, outcomes, parts["position"])
    parts |= _times(log, outcomes, stored_row)
    return Piece(facts, parts)


def _results(log: ClickLog) -> Parts:
    candidates = log.candidates
    result_of, distinct = pd.factorize(combine(candidates.folded_query, candidates.doc))
    example = first_of(result_of, len(distinct))
    offsets = offsets_of(log["length"])
    result = np.empty(offsets[-1], np.int32)
    position = np.empty(offsets[-1], np.int16)
    for run in runs_of(log["length"]):
        rows = log.rows(run)
        own = slice(offsets[run.start], offsets[run.stop])
        result[own] = result_of[rows.candidate]
        position[own] = rows.position
    return {
        "result": result,
        "position": position,
        "result_query": candidates.folded_query[example],
        "result_doc": candidates.doc[example],
    }


def _values(log: ClickLog, outcomes: Array, position: Array) -> Parts:
    sold = np.flatnonzero(outcomes & CONVERTED) if log.sales else np.zeros(0, np.int64)
    page = offsets_of(log["length"]).searchsorted(sold, "right") - 1
    value = log.sales.at(log["key"][page], position[sold]) if log.sales else np.zeros(0)
    return {"sale_row": sold, "sale_value": value}


def _times(log: ClickLog, outcomes: Array, stored_row: Array) -> Parts:
    timed = log.outcome_times
    if timed is None:
        none = np.zeros(0, np.int64)
        return {"timed_row": none, "timed_bit": np.zeros(0, np.uint8), "timed_at": none}
    row = first_of(stored_row, len(log.outcomes))[timed.row]
    stays = outcomes[row] & timed.bit > 0
    return {"timed_row": row[stays], "timed_bit": timed.bit[stays], "timed_at": timed.time[stays]}
