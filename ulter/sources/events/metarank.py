"""Metarank events: items, rankings and interactions.

A ranking's `fields` may hold `query` and any of our impression-wide columns. An item's fields within a
ranking may hold `position` and `original_position`; its other numbers, such as `relevancy`, are features.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from typing import Any

import pyarrow as pa

from ulter.sources.events.join import OTHER, REPEATED, Action, Join, Request, Tables, parse_times, require_actions
from ulter.sources.events.json_events import as_position, as_text, records, shaped, single_values
from ulter.sources.positions import position_bases, require_files
from ulter.sources.schema import RESERVED, ReadOptions, normalise
from ulter.sources.tables.batches import Source, name_of
from ulter.sources.tables.feature_columns import matches

NUMBER = re.compile(r"[-+]?[\d.]+([eE][-+]?\d+)?|true|false|nan|-?inf")
Update = tuple[int, str, dict[str, Any]]  # time, item, fields


def read_metarank(sources: list[Source], features: list[Source], options: ReadOptions) -> Tables:
    require_files([source.name for source in sources], options.position_base)
    requests, actions, updates = [], [], []
    numbered: dict[str, list[Request]] = defaultdict(list)  # by file, the rankings whose items give positions
    read = 0
    for source in sources:
        found: list[Any] = []
        stamps = []
        for place, record in records(source, options.encoding):
            read += 1
            with shaped(source, place, "a Metarank event"):
                if (kind := normalise(record["event"])) != "user":
                    found.append(_event(kind, record, source, options))
                    if kind == "ranking" and any(_position(item) is not None for item in record["items"]):
                        numbered[source.name].append(found[-1])
                    stamps.append((place, as_text(record["timestamp"])))
        for event, time in zip(found, parse_times(source, stamps, options), strict=True):
            if isinstance(event, tuple):
                updates.append((max(time, 0), event[0], event[1]))
            else:
                event.time = time
        requests += [event for event in found if isinstance(event, Request)]
        actions += [event for event in found if isinstance(event, Action)]

    require_actions((action.name for action in actions), options, name_of(sources))
    _count_from_one(numbered, options)
    join = Join(requests)
    join.find_ordinal_bases(actions, options)
    join.mark_outcomes(actions, options)
    table, repeats = _item_table(updates, options)
    join.aside.update({OTHER: read - len(requests) - len(actions) - len(updates), REPEATED: repeats})
    items = [Source(f"the item events of {name_of(sources)}", table=table)] if table.num_columns > 2 else []
    own_features = set(_feature_names((row for request in requests for row in request.results.values()), options))
    return join.tables(name_of(sources), read, [*features, *items], options, own_features)


def _fields(owner: dict[str, Any]) -> dict[str, Any]:
    return {field["name"]: field["value"] for field in owner.get("fields") or ()}


def _position(owner: dict[str, Any]) -> int | None:
    fields = {normalise(name): value for name, value in _fields(owner).items()}
    return as_position(fields.get("position", owner.get("position")))


def _count_from_one(numbered: dict[str, list[Request]], options: ReadOptions) -> None:
    lowest = {name: min(min(request.results) for request in requests) for name, requests in numbered.items()}
    for name, base in position_bases(lowest, options.position_base).items():
        for request in numbered[name]:
            request.results = {position + 1 - base: row for position, row in request.results.items()}
            request.skipped = min(request.results) - 1
            for row in request.results.values():
                if (original := row.get("original_position")) and original.isdecimal():
                    row["original_position"] = str(int(original) + 1 - base)


def _feature_names(rows: Iterable[dict[str, Any]], options: ReadOptions) -> list[str]:
    """The fields that are mostly numbers, or are named as categorical; not titles and the like."""
    lead: Counter[str] = Counter()
    for row in rows:
        for name, value in row.items():
            if value is not None:
                lead[name] += 1 if NUMBER.fullmatch(value) else -1
    return sorted(
        name
        for name in lead
        if normalise(name) not in RESERVED and (lead[name] > 0 or matches(name, options.categorical))
    )


def _event(kind: str, record: dict[str, Any], source: Source, options: ReadOptions) -> Any:
    if kind == "interaction":
        name, item = as_text(record["type"]) or "", as_text(record["item"])
        return Action(as_text(record.get("ranking")), name, item, _position(record), source.name)
    if kind in ("item", "metadata"):  # the second is its older name
        return as_text(record["item"]) or "", single_values(_fields(record), options)
    if kind != "ranking":
        raise ValueError(f"there is no kind of event called {kind!r}")
    given = [position for item in record["items"] if (position := _position(item)) is not None]
    if 0 < len(given) < len(record["items"]):
        raise ValueError("some of its items have a position, and some have none")
    results = {}
    for position, item in zip(given or range(1, len(record["items"]) + 1), record["items"], strict=True):
        fields = single_values({"relevancy": item.get("relevancy")} | _fields(item), options)
        kept = {
            name: value
            for name, value in fields.items()
            if name == "original_position" or normalise(name) not in RESERVED
        }
        results[position] = kept | {"doc_id": as_text(item["id"])}
    columns = {normalise(name): value for name, value in single_values(_fields(record), options).items()}
    user = as_text(record.get("user")) or columns.get("user_id")
    columns |= {"query_id": columns.pop("query", columns.get("query_id")), "user_id": user}
    return Request(as_text(record["id"]) or "", results, columns, broken=len(results) < len(record["items"]))


def _item_table(updates: list[Update], options: ReadOptions) -> tuple[pa.Table, int]:
    """A dated feature table in which each update keeps the fields that it does not mention."""
    state: dict[str, dict[str, Any]] = defaultdict(dict)
    rows: dict[tuple[str, int], dict[str, Any]] = {}
    repeats = 0
    for time, item, fields in sorted(updates, key=lambda update: (update[0], str(update[2]))):
        repeats += (item, time) in rows and fields.items() <= state[item].items()
        rows[item, time] = state[item] = state[item] | fields
    names = _feature_names(rows.values(), options)
    keys = {
        "doc_id": pa.array([item for item, _ in rows], pa.string()),
        "timestamp": pa.array([time for _, time in rows], pa.timestamp("us")),
    }
    return pa.table(
        keys | {name: pa.array([row.get(name) for row in rows.values()], pa.string()) for name in names}
    ), repeats
