"""Joining a stream of requests and actions into a click table, with every event accounted for."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import pyarrow as pa

from ulter.errors import DataError
from ulter.logs import values
from ulter.logs.accounting import Accounting
from ulter.logs.schema import COLUMNS, MAX_POSITION, NO_TIME, ReadOptions, normalise
from ulter.logs.tables import Batch, Source

REPEATED = "repeats of another event"
OTHER = "other kinds of event"
NO_REQUEST = "no request with that id"
NOT_SHOWN = "on a result that was not shown there"
CONTRADICTORY = "in a request whose events contradict each other"
NO_RESULTS = "requests with no results"


@dataclass
class Request:
    """One showing of a list. `results` gives each position's columns, `doc_id` among them."""

    id: str
    results: dict[int, dict[str, Any]]
    columns: dict[str, Any]  # the same on every row
    time: int = NO_TIME
    marks: dict[str, set[str]] = field(default_factory=lambda: defaultdict(set))
    broken: bool = False


@dataclass
class Action:
    request: str | None
    name: str
    doc: str | None
    ordinal: int | None = None
    source: str = ""
    time: int = NO_TIME


@dataclass(frozen=True)
class Tables:
    """A log of any format as click tables and feature tables, and how to read those."""

    clicks: list[Source]
    features: list[Source]
    options: ReadOptions
    accounting: Accounting | None = None


def parse_times(source: Source, stamps: Sequence[tuple[int, str | None]]) -> list[int]:
    places, texts = zip(*stamps, strict=True) if stamps else ((), ())
    batch = Batch(source.name, pa.table({"timestamp": pa.array(texts, pa.string())}), np.array(places), "record")
    return values.times(batch, "timestamp").tolist() if stamps else []


def require_click_actions(seen: Iterable[str], options: ReadOptions, name: str) -> None:
    counts = Counter(seen)
    if not set(map(normalise, options.click_actions)) & set(map(normalise, counts)):
        names = ", ".join(f"{action} ({count:,})" for action, count in counts.most_common(12)) or "none"
        raise DataError(
            f"{name}: 0 events are called {' or '.join(options.click_actions)}. The names seen: "
            f"{names}. Set click_actions."
        )


def accounting_of(read: int, aside: Counter[str]) -> Accounting:
    """Repeats and events of no interest say nothing against a log's quality."""
    return Accounting(read, dict(sorted((+aside).items())), "events", harmless=(REPEATED, OTHER, NO_RESULTS))


class Join:
    """Requests by id. An action belongs to the latest earlier request with its id."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.aside: Counter[str] = Counter()
        self.by_id: dict[str, list[Request]] = defaultdict(list)
        for request in sorted(requests, key=lambda request: request.time):
            earlier = self.by_id[request.id]
            if not earlier or earlier[-1].time != request.time:
                earlier.append(request)
            elif (earlier[-1].results, earlier[-1].columns) == (request.results, request.columns):
                self.aside[REPEATED] += 1
            else:
                earlier[-1].broken = True
                self.aside[CONTRADICTORY] += 1

    def owner(self, action: Action) -> Request | None:
        requests = self.by_id.get(action.request or "", [])
        # With one request there is no doubt, whatever the clocks say.
        index = 1 if len(requests) == 1 else bisect_right(requests, action.time, key=lambda request: request.time)
        return requests[index - 1] if index else None

    def mark(self, action: Action, label: str) -> None:
        """Record a click, a conversion or a sighting, or count why not."""
        request = self.owner(action)
        if request is None:
            self.aside[NO_REQUEST] += 1
        elif request.broken:
            self.aside[CONTRADICTORY] += 1
        elif not any(
            # Ordinals count from 0 or from 1.
            row["doc_id"] == action.doc and action.ordinal in (None, position, position - 1)
            for position, row in request.results.items()
        ):
            self.aside[NOT_SHOWN] += 1
        elif action.doc in request.marks[label]:
            self.aside[REPEATED] += 1
        else:
            request.marks[label].add(action.doc or "")

    def mark_outcomes(self, actions: Iterable[Action], options: ReadOptions) -> None:
        labels = {
            "click": set(map(normalise, options.click_actions)),
            "conversion": set(map(normalise, options.conversion_actions)),
        }
        for action in actions:
            mine = [label for label, names in labels.items() if normalise(action.name) in names]
            self.aside[OTHER] += not mine
            for label in mine[:1]:
                self.mark(action, label)
            if len(mine) > 1 and (request := self.owner(action)):
                request.marks["conversion"].add(action.doc or "")

    def tables(
        self, name: str, read: int, features: list[Source], options: ReadOptions, own_features: set[str]
    ) -> Tables:
        """`own_features` are the columns of results that the format itself calls features."""
        shown = []
        for requests in self.by_id.values():
            for number, request in enumerate(requests):
                if request.broken or not request.results:
                    self.aside[CONTRADICTORY if request.broken else NO_RESULTS] += 1
                elif max(request.results) > MAX_POSITION:
                    raise DataError(f"{name}: request {request.id} goes past the limit of {MAX_POSITION:,} positions.")
                else:
                    shown.append((f"{request.id}@{request.time}" if number else request.id, request))
        rows = [(key, request, position, row) for key, request in shown for position, row in request.results.items()]
        extra = {column for _, request in shown for column in request.columns} | {
            column for *_, row in rows for column in row
        }
        table: dict[str, Any] = {
            column: pa.array([row.get(column, request.columns.get(column)) for _, request, _, row in rows], pa.string())
            for column in sorted(extra)
        }
        table |= {
            "impression_id": pa.array([key for key, *_ in rows], pa.string()),
            "doc_id": pa.array([row["doc_id"] for *_, row in rows], pa.string()),
            "position": pa.array([position for _, _, position, _ in rows], pa.int32()),
            "timestamp": pa.array(
                [None if request.time == NO_TIME else request.time for _, request, *_ in rows], pa.timestamp("us")
            ),
        }
        for label in ("click", "conversion"):
            marks = [row["doc_id"] in request.marks[label] for _, request, _, row in rows]
            if label == "click" or any(marks):
                table[label] = pa.array(marks, pa.bool_())
        # A mapping may point at one of the format's own fields; otherwise ours go by their mapped names.
        names = [column if options.their_name(column) in table else options.their_name(column) for column in table]
        feature_columns = [*options.feature_columns, *sorted(own_features & extra - set(COLUMNS))]
        return Tables(
            [Source(name, table=pa.table(list(table.values()), names=names))],
            features,
            replace(options, format="table", position_base=1, feature_columns=feature_columns),
            accounting_of(read, self.aside),
        )
