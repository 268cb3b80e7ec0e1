"""A served page, and what is made of it: the answer to the caller, and the rows to log."""

from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from ulter.arrays import Array
from ulter.service.request import View
from ulter.service.results import Results, Search
from ulter.sources.schema import COLUMNS, normalise

Arm = Literal["control", "champion"]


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

    @property
    def shown_at(self) -> int:
        return self.time if self.view.time is None else self.view.time


def placings(page: Served) -> list[dict[str, Any]]:
    """For each slot: doc_id as it was sent, position, and score or None."""
    doc_ids = page.results.others.get("doc_id", ())
    slots = zip(page.shown.tolist(), page.scores.tolist(), strict=True)
    return [
        {"doc_id": doc_ids[place], "position": position, "score": score if score == score else None}
        for position, (place, score) in enumerate(slots, page.view.offset + 1)
    ]


def rows_to_log(page: Served, shown: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """`shown` are the caller's own results, in the page's order."""
    shared: dict[str, Any] = {name: text or None for name, text in page.search._asdict().items()}
    shared |= page.intervention
    shared["timestamp"] = datetime.fromtimestamp(page.shown_at / 1e6, UTC).isoformat()
    shared["model_version"] = page.version
    if page.arm:
        shared["arm"] = page.arm

    # A caller's own `click` or `position` would be taken for the log's.
    fields = (*page.results.numeric, *page.results.others, *page.view.context)
    dropped = [name for name in fields if normalise(name) in COLUMNS]
    places, ranks, pinned = page.shown.tolist(), page.original.tolist(), page.pinned.tolist()
    rows = []
    for slot, result in enumerate(shown):
        row = {**page.view.context, **result}
        for name in dropped:
            row.pop(name, None)
        row |= shared
        row["doc_id"] = result["doc_id"]
        row["position"] = page.view.offset + slot + 1
        row["original_position"] = ranks[slot] + 1
        row["first_stage_position"] = places[slot] + 1
        row["pinned"] = int(pinned[slot])
        if page.teams:
            row["team"] = page.teams[slot]
        rows.append(row)
    return rows
