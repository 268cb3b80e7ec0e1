"""Join the record's feedback to the rows that it is about.

Feedback is about an impression and a result. An impression may have several pages, with different
offsets and in different files, so the join is settled over the whole record at once.

`pages` is a frame with a row for each page of the record, and `rows` a frame of the stored rows
that feedback may be about. A row has its `page`, its `file`, and its `row` number in that file.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array, combine, offsets_of, ranges
from ulter.sources.purchases import counts_as_purchase
from ulter.sources.record_fields import PageFile
from ulter.sources.record_format import (
    OF_A_SHOWN_ROW,
    OF_FEEDBACK,
    SHOWN,
    hashes_of,
    read_columns,
    result_keys,
)
from ulter.sources.record_purchases import outcome_events
from ulter.sources.record_strays import with_usual_values
from ulter.sources.schema import MAX_POSITION
from ulter.sources.source import Source

HIDDEN = 0  # the position of a result that the caller took off the page


@dataclass(frozen=True)
class JoinedFeedback:
    """The feedback, by the stored row that it is about."""

    # For each row with feedback: click_time and conversion_time, or NaT, and conversion_value.
    outcomes: pd.DataFrame
    # For every row of a page that the caller changed: its position as shown, or HIDDEN.
    corrections: pd.DataFrame
    events: int
    unmatched_events: int
    uncounted_steps: int
    lowered_values: int


def read_feedback(sources: Sequence[Source], rows: Sequence[Array] | None = None) -> pa.Table:
    """All feedback, or only these rows of each file; oldest first."""
    tables = [read_columns(source, OF_FEEDBACK) for source in sources]
    if rows is not None:
        tables = [table.take(np.sort(own)) for table, own in zip(tables, rows, strict=True)]
    empty = pa.schema(OF_FEEDBACK).empty_table()
    return pa.concat_tables([empty, *tables]).sort_by("timestamp")


def join_feedback(
    feedback: pa.Table,
    files: Sequence[PageFile],
    pages: pd.DataFrame,
    conversion_actions: Sequence[str],
) -> JoinedFeedback:
    """Only the pages that each file has `kept` can get feedback."""
    types = feedback["type"]
    counted = [
        own for own in types.unique().to_pylist() if counts_as_purchase(own, conversion_actions)
    ]
    shown_events = feedback.filter(pc.equal(types, SHOWN))
    clicks = feedback.filter(pc.equal(types, "click"))
    purchases = feedback.filter(pc.is_in(types, pa.array(counted, pa.string())))
    steps = len(feedback) - len(shown_events) - len(clicks) - len(purchases)
    outcomes = outcomes_by_result(outcome_events(clicks, purchases, pages))
    sent_values = outcomes["conversion_value"].to_numpy()
    outcomes["conversion_value"] = with_usual_values(sent_values.copy())
    lowered_values = int((outcomes["conversion_value"] < sent_values).sum())

    corrected_impressions = hashes_of(shown_events["impression_id"])
    rows = _rows_with_feedback(files, pages, outcomes, corrected_impressions)
    corrections, matched_corrections = _corrections(shown_events, rows, pages)
    hidden = corrections.index[corrections["position"] == HIDDEN]
    credited = credited_rows(outcomes, rows.drop(index=hidden), pages)

    matched = matched_corrections + int(credited["events"].sum())
    wanted = ["file", "row", "click_time", "conversion_time", "conversion_value"]
    return JoinedFeedback(
        outcomes=credited[wanted].sort_values(["file", "row"]),
        corrections=corrections,
        events=len(feedback),
        unmatched_events=len(feedback) - steps - matched,
        uncounted_steps=steps,
        lowered_values=lowered_values,
    )


def outcomes_by_result(events: pd.DataFrame) -> pd.DataFrame:
    """A row for each result that `outcome_events` names. Repeats count once, at the first time."""
    events["result"] = combine(events["impression"].to_numpy(), events["doc"].to_numpy())
    events["time"] = events["time"].to_numpy().view("datetime64[us]")
    events["click_time"] = events["time"].where(events["type"] == "click")
    events["conversion_time"] = events["time"].where(events["type"] == "conversion")
    return events.groupby("result", as_index=False).agg(
        impression=("impression", "first"),
        first_time=("time", "min"),
        click_time=("click_time", "min"),
        conversion_time=("conversion_time", "min"),
        conversion_value=("value", "last"),
        events=("type", "size"),
    )


def _rows_with_feedback(
    files: Sequence[PageFile],
    pages: pd.DataFrame,
    outcomes: pd.DataFrame,
    corrected_impressions: Array,
) -> pd.DataFrame:
    """The rows that have an outcome, and every row of the impressions that have a correction."""
    is_corrected = pages["impression"].isin(corrected_impressions).to_numpy()
    has_feedback = is_corrected | pages["impression"].isin(outcomes["impression"]).to_numpy()
    results_with_outcomes = pd.Index(outcomes["result"])
    types = {name: OF_A_SHOWN_ROW[name] for name in ("impression_id", "doc_id", "position")}
    first_pages = offsets_of(np.array([len(file.lengths) for file in files]))

    parts = []
    for number, file in enumerate(files):
        own_pages = np.arange(first_pages[number], first_pages[number + 1])
        wanted = file.kept & has_feedback[own_pages]
        row = ranges(file.starts[wanted], file.lengths[wanted])
        page = np.repeat(own_pages[wanted], file.lengths[wanted])
        table = pa.schema(types).empty_table()
        if wanted.any():
            table = read_columns(file.source, types).take(row)
        result = result_keys(table)
        position = table["position"].to_numpy()
        part = pd.DataFrame(
            {"file": number, "row": row, "page": page, "result": result, "position": position}
        )
        has_outcome = results_with_outcomes.get_indexer(result) >= 0
        parts.append(part[has_outcome | is_corrected[page]])
    return pd.concat(parts, ignore_index=True)


def _corrections(
    events: pa.Table, rows: pd.DataFrame, pages: pd.DataFrame
) -> tuple[pd.DataFrame, int]:
    """The rows of the pages that were shown otherwise than served; and how many events found a page.

    An event is about the page of its impression that holds most of the results that it lists.
    Of several events about one page, the latest counts.
    """
    impression = hashes_of(events["impression_id"])
    lengths = pc.list_value_length(events["doc_ids"]).to_numpy()
    event = np.repeat(np.arange(len(events)), lengths)
    listed = pd.DataFrame(
        {
            "event": event,
            "result": combine(impression[event], hashes_of(pc.list_flatten(events["doc_ids"]))),
            "slot": np.arange(len(event)) - offsets_of(lengths)[event] + 1,
        }
    ).drop_duplicates(["event", "result"])

    possible_pages = pages.loc[rows["page"].unique(), ["impression", "time", "offset"]]
    choices = pd.DataFrame({"event": np.arange(len(events)), "impression": impression})
    choices = choices.merge(possible_pages.reset_index(names="page"), on="impression")
    in_common = listed.merge(rows, on="result").groupby(["event", "page"]).size()
    choices = choices.join(in_common.to_frame("in_common"), on=["event", "page"])
    choices = choices.sort_values(["event", "in_common", "time", "offset"], na_position="first")
    best = choices.drop_duplicates("event", keep="last")
    latest = best.drop_duplicates("page", keep="last")

    served = rows.reset_index(names="place").merge(latest[["page", "event", "offset"]], on="page")
    served = served.merge(listed, on=["event", "result"], how="left").set_index("place")
    position = served["offset"] + served["slot"]
    position = position.where(position <= MAX_POSITION, HIDDEN).astype(np.int32)
    changed_pages = served["page"][position != served["position"]]
    corrected = served[["file", "row", "page"]].assign(position=position)
    return corrected[served["page"].isin(changed_pages)], len(best)


def credited_rows(outcomes: pd.DataFrame, rows: pd.DataFrame, pages: pd.DataFrame) -> pd.DataFrame:
    """Each outcome with its row. If several pages showed the result, the last one before the outcome gets it."""
    choices = outcomes.merge(rows, on="result").join(pages[["time", "offset"]], on="page")
    delay = choices["first_time"].to_numpy("datetime64[us]").view(np.int64) - choices["time"]
    choices = choices.assign(is_too_late=delay < 0, distance=delay.abs())
    return choices.sort_values(["is_too_late", "distance", "offset"]).drop_duplicates("result")
