"""Algolia Insights events, whose `objectIDs`, `positions` and `objectData` run in parallel.

A `view` event is a list, or up to 20 results of one. Insights gives it no `queryID`, so a click goes to that person's
views of that index, unless `columns` maps impression_id to a field that both have. Our other columns go by name, as
further fields.
"""

from collections.abc import Iterator

from ulter.sources.events.json_events import Record, as_position, as_text, opaque, single_values
from ulter.sources.events.staging import Action, Event, Origin, Request
from ulter.sources.events.stream import EventFormat
from ulter.sources.events.views import Client
from ulter.sources.schema import ReadOptions, normalise

OWN_FIELDS = (
    "objectids",
    "positions",
    "objectdata",
    "timestamp",
    "usertoken",
    "authenticatedusertoken",
    "algoliasource",
)
MOST_OBJECTS = 20  # in one event; InstantSearch cuts a longer page into several


def _unpack(record: Record) -> list[Record]:
    """The events of a request's body. They take what was stored beside them, such as the time of arrival."""
    if "events" not in record or record.get("eventType"):
        return [record]
    beside = {name: value for name, value in record.items() if name != "events"}
    return [
        beside | {name: value for name, value in event.items() if value is not None}
        for event in record["events"]
    ]


def _events(record: Record, options: ReadOptions) -> Iterator[Event]:
    for event in _unpack(record):
        yield from _of_one_event(event, options)


def _of_one_event(record: Record, options: ReadOptions) -> Iterator[Event]:
    kind, fields = record["eventType"], {normalise(name): value for name, value in record.items()}
    docs, time = record.get("objectIDs") or [], as_text(record.get("timestamp"))
    positions = [as_position(at) for at in record.get("positions") or ()]
    details = record.get("objectData") or [{}] * len(docs)
    if (
        not isinstance(docs, list)
        or len(positions) not in (0, len(docs))
        or len(details) != len(docs)
    ):
        raise ValueError(
            "objectIDs must be a list, and positions and objectData must have one value for each"
        )
    id_field = options.their_name("impression_id") if "impression_id" in options.columns else None
    visitor = as_text(record.get("userToken"))
    user = as_text(record.get("authenticatedUserToken")) or visitor
    identity = as_text(fields.get(id_field)) if id_field else opaque(visitor or user)
    origin = Origin(user, visitor, list_name=as_text(record.get("index")), by_person=not id_field)
    if not docs:
        yield None  # about filters
    elif kind == "view":
        others = {name: value for name, value in fields.items() if name not in OWN_FIELDS}
        results = {
            name: own
            for name, own in others.items()
            if isinstance(own, list) and len(own) == len(docs)
        }
        columns = single_values(
            {name: value for name, value in others.items() if name not in results}, options
        )
        columns["query_id"] = columns.get("query_id") or columns.get("query")
        columns["user_id"] = user
        results["doc_id"] = docs
        places = [at or 0 for at in positions] or list(range(1, len(docs) + 1))
        skipped, numbered = min(places) - 1, bool(positions)
        yield Request(
            identity, time, columns, results, {}, places, skipped, numbered, not numbered, origin
        )
    else:
        name, currency = (
            _action(record, options),
            (as_text(record.get("currency")) or "").upper() or None,
        )
        for doc, position, own in zip(docs, positions or [None] * len(docs), details, strict=True):
            value = (
                float(own["price"]) * float(own.get("quantity") or 1)
                if own.get("price") is not None
                else None
            )
            if value is None and len(docs) == 1 and record.get("value") is not None:
                value = float(record["value"])
            own_id = {normalise(name): part for name, part in own.items()}.get(id_field or "")
            yield Action(
                as_text(own_id) or identity,
                time,
                name,
                as_text(doc),
                position,
                value,
                currency,
                origin,
            )


def _action(record: Record, options: ReadOptions) -> str:
    """The team's own name for it if the settings list that, and else its type's."""
    name = as_text(record.get("eventName")) or ""
    if normalise(name) in map(normalise, [*options.click_actions, *options.conversion_actions]):
        return name
    return str(
        record.get("eventSubtype")
        or {"conversion": "purchase"}.get(record["eventType"], record["eventType"])
    )


ALGOLIA = EventFormat(
    "an Algolia Insights event", _events, "a view", Client(part_size=MOST_OBJECTS), _unpack
)
