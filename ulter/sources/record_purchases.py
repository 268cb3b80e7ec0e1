"""The record's purchases, refunds and steps, each with the result that `purchases` credits it to."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.sources.purchases import (
    CONVERSION,
    REFUND,
    Purchase,
    PurchaseLedger,
    people_of,
)
from ulter.sources.record_format import Feedback, hashes_of

OUTCOME_COLUMNS = ["impression", "doc", "time", "type", "value"]


def outcome_events(clicks: pa.Table, purchases: pa.Table, pages: pd.DataFrame) -> pd.DataFrame:
    """A row for each event that is about a result, with hashes of that result's ids.

    Its type is click, conversion, or refund for any purchase event of a result that is left with none.
    Its value is the whole of what the result has earned.
    """
    of_clicks = pd.DataFrame(
        {
            "impression": hashes_of(clicks["impression_id"]),
            "doc": hashes_of(clicks["doc_id"]),
            "time": clicks["timestamp"].cast(pa.int64()).to_numpy(),
            "type": "click",
            "value": np.nan,
        }
    )
    events = list(map(Purchase.of, _rows(purchases), hashes_of(purchases["doc_id"]).tolist()))
    # Only a purchase that names no page needs clicks.
    sought = np.array([own.doc for own in events if not own.impression_id], np.uint64)
    needed_clicks = clicks.filter(of_clicks["doc"].isin(sought).to_numpy())
    ledger = _ledger_of(events, needed_clicks, pages)

    of_purchases = purchase_outcomes(ledger, events)
    impression_ids = pa.chunked_array([of_purchases["impression"].tolist()], pa.string())
    of_purchases["impression"] = hashes_of(impression_ids)
    return pd.concat([of_clicks, of_purchases.astype(of_clicks.dtypes)], ignore_index=True)


def purchase_outcomes(ledger: PurchaseLedger, events: Sequence[Purchase]) -> pd.DataFrame:
    """`outcome_events` for the purchases that a ledger has taken, with each impression's id as text."""
    rows = []
    for event in events:
        for impression, doc in ledger.results_of(event)[:1]:
            credit = ledger.credit((impression, doc))
            if credit:
                rows.append((impression, doc, credit.time, CONVERSION, credit.value))
            else:
                rows.append((impression, doc, event.time, REFUND, None))
    return pd.DataFrame(rows, columns=OUTCOME_COLUMNS, dtype=object)


def _ledger_of(
    purchases: Sequence[Purchase], clicks: pa.Table, pages: pd.DataFrame
) -> PurchaseLedger:
    """Both are oldest first. They are taken in step, since the ledger keeps only a person's latest clicks."""
    impressions = hashes_of(clicks["impression_id"])
    clicked = pages.loc[
        pages["impression"].isin(impressions), ["impression", "user_id", "session_id"]
    ]
    people_of_page: dict[int, tuple[int, ...]] = {}
    for impression, user_id, session_id in clicked.fillna("").itertuples(index=False):
        people_of_page[impression] = people_of_page.get(impression, ()) + people_of(
            user_id, session_id
        )

    ledger = PurchaseLedger()
    waiting = list(reversed(purchases))
    hashes = zip(impressions.tolist(), hashes_of(clicks["doc_id"]).tolist(), strict=True)
    for click, (impression, doc) in zip(_rows(clicks), hashes, strict=True):
        while waiting and waiting[-1].time < click.timestamp:
            ledger.take_purchase(waiting.pop())
        if impression in people_of_page:
            people = people_of_page[impression] + people_of(click.user_id, click.session_id)
            ledger.take_click((click.impression_id or "", doc), click.timestamp, people)
    for purchase in reversed(waiting):
        ledger.take_purchase(purchase)
    return ledger


def _rows(events: pa.Table) -> Iterator[Feedback]:
    columns = {name: events[name] for name in Feedback._fields}
    columns["timestamp"] = columns["timestamp"].cast(pa.int64())
    return map(Feedback, *(column.to_pylist() for column in columns.values()))
