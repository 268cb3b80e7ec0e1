"""Metarank events: items, rankings and interactions.

A ranking's `fields` may hold `query` and any of our impression-wide columns. An item's fields within a
ranking may hold `position` and `original_position`; its other numbers, such as `relevancy`, are features.
"""

from collections.abc import Iterator

from ulter.sources.events.json_events import Record, as_position, as_text, single_values
from ulter.sources.events.staging import Action, Event, Origin, Request, Update
from ulter.sources.events.stream import EventFormat
from ulter.sources.schema import RESERVED, ReadOptions, normalise

ITEM_EVENTS = ("item", "metadata")  # the second is its older name


def _events(record: Record, options: ReadOptions) -> Iterator[Event]:
    kind = normalise(record["event"])
    if kind == "user":
        yield None
    elif kind == "ranking":
        yield _ranking(record, options)
    elif kind == "interaction":
        name, item = as_text(record["type"]) or "", as_text(record["item"])
        request, time = as_text(record.get("ranking")), as_text(record["timestamp"])
        yield Action(request, time, name, item, _position(record), origin=_origin(record))
    elif kind in ITEM_EVENTS:
        yield Update(
            as_text(record["item"]) or "",
            as_text(record["timestamp"]),
            single_values(_fields(record), options),
        )
    else:
        raise ValueError(f"there is no kind of event called {kind!r}")


def item_fields(record: Record) -> Record:
    """The fields of an item event; none for any other event."""
    return _fields(record) if normalise(record["event"]) in ITEM_EVENTS else {}


def _origin(record: Record) -> Origin:
    session = as_text(record.get("session"))
    # Sessions and users may both be numbered, and session 7 is not user 7.
    return Origin(as_text(record.get("user")), f"session {session}" if session else None)


def _fields(owner: Record) -> Record:
    return {str(field["name"]): field["value"] for field in owner.get("fields") or ()}


def _position(owner: Record) -> int | None:
    fields = {normalise(name): value for name, value in _fields(owner).items()}
    return as_position(fields.get("position", owner.get("position")))


def _ranking(record: Record, options: ReadOptions) -> Request:
    items = record["items"]
    given = [position for position in map(_position, items) if position is not None]
    if 0 < len(given) < len(items):
        raise ValueError("some of its items have a position, and some have none")
    rows = [
        single_values({"relevancy": item.get("relevancy")} | _fields(item), options)
        for item in items
    ]
    names = {name for row in rows for name, value in row.items() if value is not None}
    fields = {name: [row.get(name) for row in rows] for name in names}
    results = {"doc_id": [as_text(item["id"]) for item in items]}
    # A rank that `columns` maps is that column. Any other number among an item's fields is a feature.
    for rank in {"original_position", options.columns.get("first_stage_position")} & names:
        results[str(rank)] = fields.pop(str(rank))
    features = {name: column for name, column in fields.items() if normalise(name) not in RESERVED}
    columns = {
        normalise(name): value for name, value in single_values(_fields(record), options).items()
    }
    user = as_text(record.get("user")) or columns.get("user_id")
    columns |= {"query_id": columns.pop("query", columns.get("query_id")), "user_id": user}
    columns["session_id"] = as_text(record.get("session")) or columns.get("session_id")
    positions = given or range(1, len(items) + 1)
    time = as_text(record["timestamp"])
    skipped = min(given, default=1) - 1
    identity = as_text(record["id"])
    return Request(
        identity,
        time,
        columns,
        results,
        features,
        positions,
        skipped,
        bool(given),
        origin=_origin(record)._replace(user=user),
    )


METARANK = EventFormat("a Metarank event", _events, "a ranking", skips_words=True)
