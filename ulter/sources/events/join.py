"""Joining a stream of requests and actions into a click table, with every event accounted for."""

from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from ulter.errors import DataError, SettingsError
from ulter.sources.accounting import Accounting
from ulter.sources.positions import declared_base
from ulter.sources.schema import (
    DEFAULT_CLICK_ACTIONS,
    DEFAULT_CONVERSION_ACTIONS,
    MAX_POSITION,
    NO_TIME,
    RESERVED,
    ReadOptions,
    normalise,
)
from ulter.sources.tables.batches import Batch, Source
from ulter.sources.tables.times import times

REPEATED = "repeats of another event"
OTHER = "other kinds of event"
NO_REQUEST = "no request with that id"
NOT_SHOWN = "on a result that was not shown there"
CONTRADICTORY = "in a request whose events contradict each other"
NO_RESULTS = "requests with no results"
NO_ID = "requests with no id"
OUTSIDE_SEARCH = "conversions that name no request"
# These say nothing against a log's quality.
HARMLESS = (REPEATED, OTHER, NO_RESULTS, NO_ID, OUTSIDE_SEARCH)


@dataclass(eq=False)
class Request:
    """One showing of a list. `results` gives each position's columns, `doc_id` among them."""

    id: str
    results: dict[int, dict[str, Any]]
    columns: dict[str, Any]  # the same on every row
    time: int = NO_TIME
    skipped: int = 0  # how many results came on earlier pages
    marks: dict[str, set[int]] = field(default_factory=lambda: defaultdict(set))  # positions, by label
    broken: bool = False

    def positions_of(self, doc: str | None) -> list[int]:
        return sorted(position for position, row in self.results.items() if row["doc_id"] == doc)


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


def parse_times(source: Source, stamps: Sequence[tuple[int, str | None]], options: ReadOptions) -> list[int]:
    places, texts = zip(*stamps, strict=True) if stamps else ((), ())
    batch = Batch(source.name, pa.table({"timestamp": pa.array(texts, pa.string())}), np.array(places), "record")
    return times(batch, "timestamp", options.time_format).tolist() if stamps else []


def require_actions(seen: Iterable[str], options: ReadOptions, name: str) -> None:
    """Some event must be a click, and every name that the user added to the defaults must occur."""
    counts = Counter(seen)
    present = set(map(normalise, counts))

    def refuse(setting: str, absent: Sequence[str]) -> None:
        if absent:
            names = ", ".join(f"{action} ({count:,})" for action, count in counts.most_common(12)) or "none"
            raise DataError(
                f"{name}: 0 events are called {' or '.join(absent)}. The names seen: {names}. Set {setting}."
            )

    if not present & set(map(normalise, options.click_actions)):
        refuse("click_actions", options.click_actions)
    excused = {*present, *DEFAULT_CLICK_ACTIONS, *DEFAULT_CONVERSION_ACTIONS}
    for setting in ("click_actions", "conversion_actions"):
        refuse(setting, [action for action in getattr(options, setting) if normalise(action) not in excused])


def accounting_of(read: int, aside: Counter[str]) -> Accounting:
    return Accounting(read, dict(sorted((+aside).items())), "events", harmless=HARMLESS)


class Join:
    """Requests by id. An action belongs to the latest earlier request with its id."""

    def __init__(self, requests: Iterable[Request]) -> None:
        self.aside: Counter[str] = Counter()
        self.by_id: dict[str, list[Request]] = defaultdict(list)
        self.ordinal_bases: dict[str, int] = {}  # by file
        for request in sorted(requests, key=lambda request: (request.time, request.skipped)):
            if not request.id:
                # No click can find it, so as an impression it would only seem to have had none.
                self.aside[NO_ID] += 1
                continue
            earlier = self.by_id[request.id]
            if not earlier or (earlier[-1].time, earlier[-1].skipped) != (request.time, request.skipped):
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
        if not index:
            return None
        # Pages of one search share its id, and an earlier page can still be clicked once the next has loaded.
        pages: dict[int, Request] = {}
        while index and (request := requests[index - 1]).skipped not in pages:
            pages[request.skipped], index = request, index - 1
        latest = next(iter(pages.values()))
        if len(pages) == 1 or not latest.results:
            return latest
        return next((page for page in pages.values() if self._position(page, action)), latest)

    def find_ordinal_bases(self, actions: Iterable[Action], options: ReadOptions) -> None:
        """Whether each file's ordinals count from 0 or from 1, going by the results that were shown once."""
        lead_of_zero: Counter[str] = Counter()
        for action in actions:
            if action.ordinal is not None and (request := self.owner(action)):
                shown = request.positions_of(action.doc)
                gap = shown[0] - action.ordinal if len(shown) == 1 else None
                lead_of_zero[action.source] += (action.ordinal == 0 or gap == 1) - (gap == 0)
        for source, lead in lead_of_zero.items():
            declared = declared_base(source, options.position_base)
            self.ordinal_bases[source] = int(lead <= 0) if declared is None else declared

    def _position(self, request: Request, action: Action) -> int | None:
        """The one position at which an action counts, though its result may have been shown at several.

        That is the one that its ordinal names; else where the result was clicked; else the first.
        """
        shown = request.positions_of(action.doc)
        if action.ordinal is None:
            return next(iter([position for position in shown if position in request.marks["click"]] or shown), None)
        # An ordinal counts across pages or within its own, and a file may hold some of either base.
        usual = self.ordinal_bases.get(action.source, 1)
        named = (action.ordinal + 1 - base + skipped for skipped in (0, request.skipped) for base in (usual, 1 - usual))
        return next((position for position in named if position in shown), None)

    def mark(self, action: Action, labels: Sequence[str]) -> None:
        """Record a click, a conversion or a sighting, or count why not."""
        request = self.owner(action)
        if request is None:
            # People also buy what they did not search for.
            self.aside[OUTSIDE_SEARCH if "conversion" in labels and not action.request else NO_REQUEST] += 1
        elif request.broken:
            self.aside[CONTRADICTORY] += 1
        elif (position := self._position(request, action)) is None:
            self.aside[NOT_SHOWN] += 1
        elif all(position in request.marks[label] for label in labels):
            self.aside[REPEATED] += 1
        else:
            for label in labels:
                request.marks[label].add(position)

    def mark_outcomes(self, actions: Iterable[Action], options: ReadOptions) -> None:
        names = {
            "click": set(map(normalise, options.click_actions)),
            "conversion": set(map(normalise, options.conversion_actions)),
        }
        # Actions with no ordinal go last, because they follow the clicks that have one.
        for action in sorted(actions, key=lambda action: action.ordinal is None):
            if labels := [label for label in names if normalise(action.name) in names[label]]:
                self.mark(action, labels)
            else:
                self.aside[OTHER] += 1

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
                    page = f"+{request.skipped}" if request.skipped else ""
                    shown.append((f"{request.id}@{request.time}{page}" if number else request.id, request))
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
            marks = [position in request.marks[label] for _, request, position, _ in rows]
            if label == "click" or any(marks):
                table[label] = pa.array(marks, pa.bool_())
        for ours, theirs in options.columns.items():
            if not features and normalise(theirs) not in map(normalise, table):
                raise SettingsError(f"columns: {ours} is mapped to {theirs!r}, which no event of {name} has.")
        # A mapping may point at one of the format's own fields; otherwise ours go by their mapped names.
        names = [column if options.their_name(column) in table else options.their_name(column) for column in table]
        feature_columns = [*options.feature_columns, *sorted(own_features & extra - set(RESERVED))]
        return Tables(
            [Source(name, table=pa.table(list(table.values()), names=names))],
            features,
            options.after_join(position_base=1, feature_columns=feature_columns),
            accounting_of(read, self.aside),
        )
