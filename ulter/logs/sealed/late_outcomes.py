"""The record's purchases and late clicks, which are kept beside a period's seal and laid over it each night.

They are a `Piece` with an entry for each outcome: its `row` in the outline, its page's `key`, and its `position`,
`bit`, `time` and `value`.
"""

import math

import numpy as np
import pandas as pd

from ulter.arrays import Array, combine, offsets_of, ranges
from ulter.logs.cutting import SALES, TIMED, with_parts
from ulter.logs.pieces import Parts, Piece, bare_facts
from ulter.logs.sums import CLICKED, CONVERTED
from ulter.sources.purchases import Purchase, PurchaseLedger
from ulter.sources.record_feedback import credited_rows, outcomes_by_result
from ulter.sources.record_purchases import OUTCOME_COLUMNS, purchase_outcomes
from ulter.sources.record_strays import with_usual_values
from ulter.sources.schema import MAX_POSITION


def late_outcomes(events: pd.DataFrame, outline: Piece) -> Piece:
    """`events` are those that `Routing` keeps beside the period. A click that the seal has already is left out."""
    is_click = events["type"] == "click"
    clicks = events.loc[is_click, OUTCOME_COLUMNS].assign(value=np.nan)
    purchases = _purchase_outcomes(events[~is_click]).astype(clicks.dtypes)
    outcomes = outcomes_by_result(pd.concat([clicks, purchases], ignore_index=True))
    outcomes["conversion_value"] = with_usual_values(outcomes["conversion_value"].to_numpy())
    found = credited_rows(outcomes, *_rows_and_pages(outline, outcomes["impression"]))

    is_new = outline["outcomes"][found["row"]] & CLICKED == 0
    clicked = found[found["click_time"].notna() & is_new]
    bought = found[found["conversion_time"].notna()]
    both = pd.concat([clicked, bought])
    row = both["row"].to_numpy(np.int64)
    times = pd.concat([clicked["click_time"], bought["conversion_time"]])
    parts = {
        "row": row,
        "key": outline["key"][both["page"].to_numpy(np.int64)],
        "position": outline["position"][row],
        "bit": np.repeat(np.array([CLICKED, CONVERTED], np.uint8), [len(clicked), len(bought)]),
        "time": times.to_numpy("datetime64[us]").view(np.int64),
        "value": np.append(np.zeros(len(clicked)), bought["conversion_value"]),
    }
    return Piece(bare_facts(outline.facts["source"]), parts)


def _purchase_outcomes(events: pd.DataFrame) -> pd.DataFrame:
    """The ledger takes an impression's id as text, and here that is its hash."""
    names = ("impression", "time", "doc", "type", "value", "order")
    columns = [events[name].tolist() for name in names]
    purchases = []
    for impression, time, doc, kind, value, order in zip(*columns, strict=True):
        worth = None if math.isnan(value) else value
        purchases.append(Purchase(str(impression or ""), time, doc, kind, worth, order))
    ledger = PurchaseLedger()
    for purchase in purchases:
        ledger.take_purchase(purchase)
    outcomes = purchase_outcomes(ledger, purchases)
    outcomes["impression"] = np.array(list(map(int, outcomes["impression"])), np.uint64)
    return outcomes


def _rows_and_pages(outline: Piece, impressions: pd.Series) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Those of these impressions, as `credited_rows` takes them."""
    pages = np.flatnonzero(pd.Series(outline["impression"]).isin(impressions))
    starts = offsets_of(outline["length"])[pages]
    lengths = outline["length"][pages]
    row = ranges(starts, lengths)
    page = np.repeat(pages, lengths)
    doc = outline["result_doc"][outline["result"][row]]
    result = combine(outline["impression"][page], doc)
    facts = {"time": outline["time"][pages], "offset": outline["position"][starts] - 1}
    return pd.DataFrame({"row": row, "page": page, "result": result}), pd.DataFrame(facts, pages)


def without_conversions(piece: Piece) -> Piece:
    """A click piece as it is sealed, if it is of the record."""
    if not piece.facts["recorded"]:
        return piece
    parts: Parts = {name: piece[name][:0] for name in SALES}
    parts["outcomes"] = piece["outcomes"] & ~np.uint8(CONVERTED)
    parts["unvalued"] = np.zeros(1, np.int64)
    if "timed_at" in piece:
        is_click = piece["timed_bit"] == CLICKED
        parts |= {name: piece[name][is_click] for name in TIMED}
    return with_parts(piece, parts)


def piece_with(late: Piece | None, piece: Piece) -> Piece:
    """A sealed click piece, or some of it, with the late outcomes of its pages."""
    if late is None or not piece.facts["recorded"] or not piece.size_of("key"):
        return piece
    fragment = pd.Index(piece["key"]).get_indexer(late["key"])
    wanted = _places(fragment, late["position"])
    of_row = np.repeat(np.arange(piece.size_of("key")), piece["length"])
    places = _places(of_row, piece["rows"]["position"])
    row = np.minimum(places.searchsorted(wanted), len(places) - 1)
    found = np.flatnonzero(places[row] == wanted)

    position, bit, time, value = (
        late[name][found] for name in ("position", "bit", "time", "value")
    )
    fragment = fragment[found]
    outcomes = piece["outcomes"].copy()
    np.bitwise_or.at(outcomes, row[found], bit)
    parts: Parts = {"outcomes": outcomes, "unvalued": np.isnan(value).sum(keepdims=True)}
    for name, added in zip(TIMED, (fragment, position, bit, time), strict=True):
        parts[name] = np.append(piece[name], added) if name in piece else added
    for name, added in zip(SALES, (fragment, position, value), strict=True):
        parts[name] = added[value > 0]
    return with_parts(piece, parts)


def _places(fragment: Array, position: Array) -> Array:
    """One number for both, which rises through a piece's rows."""
    return fragment.astype(np.int64) * (MAX_POSITION + 2) + position
