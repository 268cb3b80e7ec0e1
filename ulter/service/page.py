"""A served page, and what is made of it: the answer to the caller, and the rows to log."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from math import isnan
from typing import Any, Literal, NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.scoring import Scores, category_text
from ulter.service.request import View
from ulter.service.results import Results, Search
from ulter.sources.schema import COLUMNS, composed, normalise

Arm = Literal["control", "champion"]


class ScoreParts(NamedTuple):
    """`top` holds the places of the results that were scored, and `scores` has a row for each of those."""

    top: Array
    scores: Scores


class Served(NamedTuple):
    """One page. Arrays and lists have an entry for each slot, from the top."""

    search: Search
    results: Results
    time: int  # when it was served, in microseconds since 1970
    version: int | None
    shown: Array  # places among `results`
    original: Array  # ranks before the intervention, from 0
    scores: Array  # NaN where no model gave one
    pinned: Array
    intervention: dict[str, Any]
    challenger: int | None = None  # its version, if the page is interleaved
    teams: list[str | None] | None = None
    view: View = View()
    arm: Arm | None = None  # if there is a control group
    parts: ScoreParts | None = None

    @property
    def shown_at(self) -> int:
        return self.time if self.view.time is None else self.view.time

    def label(self, field: str) -> str:
        """Its value of a field that describes a whole page, as the record's reader spells it; "" if it has none."""
        results = self.results
        for name in (*results.numeric, *results.others):
            if normalise(name) == normalise(field):
                is_number = name in results.numeric
                cells = results.cells(name) if is_number else results.others[name]
                return composed(category_text(cells[self.shown[0]]))
        for name, cell in self.view.context.items():
            if normalise(name) == normalise(field):
                return composed(category_text(cell))
        return ""


def placings(page: Served) -> list[dict[str, Any]]:
    """For each slot: doc_id as it was sent, position, and score or None."""
    doc_ids = page.results.others.get("doc_id", ())
    slots = zip(page.shown.tolist(), page.scores.tolist(), strict=True)
    return [
        {"doc_id": doc_ids[place], "position": position, "score": score if score == score else None}
        for position, (place, score) in enumerate(slots, page.view.offset + 1)
    ]


def page_columns(page: Served) -> dict[str, object]:
    """The click table's columns that have one value for the whole page, apart from its time.

    The rows that `Reranker.rerank` returns and those that the service records both come from this and `slot_columns`.
    """
    ids = {name: text or None for name, text in page.search._asdict().items()}
    return ids | page.intervention | {"model_version": page.version}


def slot_columns(pages: Sequence[Served]) -> dict[str, Array]:
    """The click table's columns that say where each result stood, for the slots of all these pages, end to end."""
    slots = [page.view.offset + np.arange(len(page.shown)) for page in pages]
    return {
        "position": np.concatenate(slots) + 1,
        "original_position": np.concatenate([page.original for page in pages]) + 1,
        "first_stage_position": np.concatenate([page.shown for page in pages]) + 1,
        "pinned": np.concatenate([page.pinned for page in pages]),
    }


def rows_to_log(page: Served, shown: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """`shown` are the caller's own results, in the page's order."""
    shared = page_columns(page)
    shared["timestamp"] = datetime.fromtimestamp(page.shown_at / 1e6, UTC).isoformat()
    if page.arm:
        shared["arm"] = page.arm

    # A caller's own `click` or `position` would be taken for the log's.
    fields = (*page.results.numeric, *page.results.others, *page.view.context)
    dropped = [name for name in fields if normalise(name) in COLUMNS]
    by_slot = {name: cells.astype(int).tolist() for name, cells in slot_columns([page]).items()}
    rows = []
    for slot, result in enumerate(_with_looked_up_fields(page, shown)):
        row = {**page.view.context, **result}
        for name in dropped:
            row.pop(name, None)
        row |= shared
        row["doc_id"] = result["doc_id"]
        for name, cells in by_slot.items():
            row[name] = cells[slot]
        if page.teams:
            row["team"] = page.teams[slot]
        rows.append(row)
    return rows


def _with_looked_up_fields(
    page: Served, shown: Sequence[Mapping[str, Any]]
) -> Sequence[Mapping[str, Any]]:
    """The caller's results that are shown, with the values that they were scored with."""
    if not page.results.looked_up:
        return shown
    rows = [dict(result) for result in shown]
    places = page.shown.tolist()
    for name in page.results.looked_up:
        is_number = name not in page.results.others
        cells = page.results.cells(name) if is_number else page.results.others[name]
        for row, place in zip(rows, places, strict=True):
            row[name] = None if is_number and isnan(cells[place]) else cells[place]
    return rows
