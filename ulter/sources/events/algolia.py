"""Algolia Insights events, whose `objectIDs`, `positions` and `objectData` run in parallel.

A `view` event is a list. Insights gives it no `queryID`, so a click goes to that person's latest view of that index,
unless `columns` maps impression_id to a field that both have. Our other columns go by name, as further fields.
"""

from collections.abc import Iterator

from ulter.sources.events.json_events import Record, as_position, as_text, opaque, single_values
from ulter.sources.events.staging import Action, Event, Request
from ulter.sources.events.stream import EventFormat
from ulter.sources.schema import ReadOptions, normalise

OWN_FIELDS = ("objectids", "positions", "objectdata", "timestamp", "usertoken", "authenticatedusertoken")


def _events(record: Record, options: ReadOptions) -> Iterator[Event]:
    kind, fields = record["eventType"], {normalise(name): value for name, value in record.items()}
    docs, time = record.get("objectIDs") or [], as_text(record.get("timestamp"))
    positions = [as_position(at) for at in record.get("positions") or ()]
    details = record.get("objectData") or [{}] * len(docs)
    if not isinstance(docs, list) or len(positions) not in (0, len(docs)) or len(details) != len(docs):
        raise ValueError("objectIDs must be a list, and positions and objectData must have one value for each")
    id_field = options.their_name("impression_id") if "impression_id" in options.columns else None
    identity = as_text(fields.get(id_field)) if id_field else opaque(record["userToken"], record.get("index"))
    if not docs:
        yield None  # about filters
    elif kind == "view":
        others = {name: value for name, value in fields.items() if name not in OWN_FIELDS}
        results = {name: own for name, own in others.items() if isinstance(own, list) and len(own) == len(docs)}
        columns = single_values({name: value for name, value in others.items() if name not in results}, options)
        columns["query_id"] = columns.get("query_id") or columns.get("query")
        columns["user_id"] = as_text(record.get("authenticatedUserToken") or record.get("userToken"))
        places = [at or 0 for at in positions] or list(range(1, len(docs) + 1))
        yield Request(identity, time, columns, results | {"doc_id": docs}, {}, places, max(min(places) - 1, 0))
    else:
        for doc, position, own in zip(docs, positions or [None] * len(docs), details, strict=True):
            value = float(own["price"]) * float(own.get("quantity") or 1) if own.get("price") is not None else None
            if value is None and len(docs) == 1 and record.get("value") is not None:
                value = float(record["value"])
            own_id = {normalise(name): part for name, part in own.items()}.get(id_field or "")
            yield Action(as_text(own_id) or identity, time, _action(record, options), as_text(doc), position, value)


def _action(record: Record, options: ReadOptions) -> str:
    """The team's own name for it if the settings list that, and else its type's."""
    name = as_text(record.get("eventName")) or ""
    if normalise(name) in map(normalise, [*options.click_actions, *options.conversion_actions]):
        return name
    return str(record.get("eventSubtype") or {"conversion": "purchase"}.get(record["eventType"], record["eventType"]))


ALGOLIA = EventFormat("an Algolia Insights event", _events)
