"""OpenSearch User Behavior Insights: queries and events, plain or as bulk NDJSON.

UBI has no fields for interventions or features, so they go in `query_attributes`: any of our
impression-wide columns by name, and `original_positions`, `first_stage_positions` and
`features: {name: [...]}`, which run parallel to the hit list. OpenSearch's plugin takes only text there,
so those may be JSON text.
"""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ulter.sources.events.json_events import Record, as_position, as_text, single_values
from ulter.sources.events.staging import Action, Event, Origin, Request
from ulter.sources.events.stream import EventFormat
from ulter.sources.schema import MAX_COUNT, MAX_POSITION, ReadOptions, normalise

# The schema's name for the hit list, the plugin's up to 2.18, and that of some exports.
HIT_LISTS = ("query_response_hit_ids", "query_response_object_ids", "query_response_objects_ids")
QUERY_FIELDS = {"query_id", "user_query", *HIT_LISTS}
RANKS = {"original_positions": "original_position", "first_stage_positions": "first_stage_position"}


def _events(record: Record, options: ReadOptions) -> Iterator[Event]:
    if len(record) == 1 and ("index" in record or "create" in record):
        return  # a bulk instruction, not a record
    record = fields_of(record.get("_source", record))
    yield (
        _action(record)
        if "action_name" in record or "event_attributes" in record
        else _request(record, options)
    )


@lru_cache(maxsize=1024)  # every record has one of a few sets of keys
def _snake_case(keys: tuple[str, ...]) -> list[str] | None:
    """None if they are in snake case already."""
    names = [
        re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower().removeprefix("query_response.")
        for key in keys
    ]
    return None if names == list(keys) else names


def _decoded(value: Any) -> Any:
    """A list or an object, whether it came as one or as JSON text."""
    return json.loads(value) if isinstance(value, str) and value else value


def fields_of(part: Any) -> Record:
    """An object of the schema under the schema's names: Data Prepper gets them in camel case."""
    fields = _decoded(part) or {}
    names = _snake_case(tuple(fields.keys()))
    return dict(zip(names, fields.values(), strict=True)) if names else fields


def _request(record: Record, options: ReadOptions) -> Request:
    if isinstance(record.get("query_response"), dict):
        record = fields_of(record["query_response"]) | record
    if QUERY_FIELDS.isdisjoint(record):
        raise ValueError("it has no action_name, query_id, user_query or hit list")
    hits = _decoded(next(filter(None, map(record.get, HIT_LISTS)), []))
    attributes = {
        normalise(name): value
        for name, value in (_decoded(record.get("query_attributes")) or {}).items()
    }
    features = {
        name: _decoded(column)
        for name, column in (_decoded(attributes.pop("features", None)) or {}).items()
    }
    decoded = {name: _decoded(attributes.pop(listed, None)) for listed, name in RANKS.items()}
    results = {name: ranks for name, ranks in decoded.items() if ranks}
    results["doc_id"] = hits
    for column in (*results.values(), *features.values()):
        if not isinstance(column, list) or len(column) != len(hits):
            raise ValueError(
                "the hits must be a list, and features and original_positions must have one value for each"
            )

    skipped, originals = _skipped(record, attributes), results.get("original_position")
    if skipped and originals and min(as_position(rank) or 0 for rank in originals) <= skipped:
        # They count within the page, as `intervene` gives them when it is handed one page.
        results["original_position"] = [int(rank) + skipped for rank in originals]
    columns = single_values(attributes, options)
    columns["user_id"] = as_text(
        record.get("client_id") or record.get("user_id") or columns.get("user_id")
    )
    columns["query_id"] = as_text(record.get("user_query"))
    request, time = as_text(record.get("query_id")), as_text(record.get("timestamp"))
    origin = _origin(record) if record.get("user_id") else Origin(columns["user_id"])
    positions = range(skipped + 1, skipped + 1 + len(hits))
    return Request(request, time, columns, results, features, positions, skipped, origin=origin)


def _origin(record: Record) -> Origin:
    visitor = as_text(record.get("client_id"))
    return Origin(as_text(record.get("user_id")) or visitor, visitor)


def _skipped(record: Record, attributes: Record) -> int:
    """How many results came before this page: the search's `from`."""
    search = record.get("query")
    if isinstance(search, str) and '"from"' in search:
        with suppress(ValueError):  # `query` is free text, and need not be a search's body
            search = json.loads(search)
    for owner in (search, record):
        if isinstance(owner, dict) and owner.get("from") is not None:
            return as_position(owner["from"]) or 0
    # Attributes are free too: there, `from` may be an airport or a date.
    declared = str(attributes.get("from", ""))
    return int(declared) if declared.isdecimal() and int(declared) <= MAX_POSITION else 0


def _action(record: Record) -> Action:
    attributes = fields_of(record.get("event_attributes"))
    ordinal = (attributes.get("position") or {}).get("ordinal")
    ordinal = as_text(ordinal["index"] if isinstance(ordinal, dict) else ordinal)
    doc = as_text(fields_of(attributes.get("object")).get("object_id"))
    request, time = as_text(record.get("query_id")), as_text(record.get("timestamp"))
    place = max(-MAX_COUNT, min(int(ordinal), MAX_COUNT)) if ordinal else None
    return Action(
        request, time, as_text(record["action_name"]) or "", doc, place, origin=_origin(record)
    )


UBI = EventFormat("a UBI query or event", _events, "a query", sighting="impression")
