"""OpenSearch User Behavior Insights: queries and events, plain or as bulk NDJSON.

UBI has no fields for interventions or features, so they go in `query_attributes`: any of our
impression-wide columns by name, and `original_positions` and `features: {name: [...]}`, which run
parallel to the hit list. OpenSearch's plugin takes only text there, so those two may be JSON text.
"""

import json
import re
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from typing import Any

from ulter.errors import DataError
from ulter.sources.events.join import Action, Join, Request, Tables, parse_times, require_actions
from ulter.sources.events.json_events import as_position, as_text, records, shaped, single_values
from ulter.sources.positions import position_bases, require_files
from ulter.sources.schema import MAX_POSITION, ReadOptions, normalise
from ulter.sources.tables.batches import Source, name_of

# The schema's name for the hit list, the plugin's up to 2.18, and that of some exports.
HIT_LISTS = ("query_response_hit_ids", "query_response_object_ids", "query_response_objects_ids")
QUERY_FIELDS = {"query_id", "user_query", *HIT_LISTS}
# Lucene's numbers equal a numeric id only by chance, which is far rarer than this share of events.
CHANCE_MATCHES = 0.05


def read_ubi(sources: list[Source], features: list[Source], options: ReadOptions) -> Tables:
    require_files([source.name for source in sources], options.position_base)
    requests: list[Request] = []
    actions: list[Action] = []
    own_features: set[str] = set()
    for source in sources:
        found: list[Request | Action] = []
        stamps = []
        for place, record in records(source, options.encoding):
            if set(record) in ({"index"}, {"create"}):
                continue  # a bulk instruction, not a record
            with shaped(source, place, "a UBI query or event"):
                record = fields_of(record.get("_source", record))
                is_event = "action_name" in record or "event_attributes" in record
                found.append(_action(record, source) if is_event else _request(record, own_features, options))
                stamps.append((place, as_text(record.get("timestamp"))))
        for event, time in zip(found, parse_times(source, stamps, options), strict=True):
            event.time = time
        requests += [event for event in found if isinstance(event, Request)]
        actions += [event for event in found if isinstance(event, Action)]

    require_actions((action.name for action in actions), options, name_of(sources))
    join = Join(requests)
    sightings = [action for action in actions if normalise(action.name) == "impression"]
    _drop_lucene_numbers(join, actions, bool(sightings) and not own_features, name_of(sources))
    _rebuild_lists(join, sightings, options)
    join.find_ordinal_bases(actions, options)
    for sighting in sightings:
        join.mark(sighting, ["seen"])
    join.mark_outcomes([action for action in actions if normalise(action.name) != "impression"], options)
    return join.tables(name_of(sources), len(requests) + len(actions), features, options, own_features)


@lru_cache(maxsize=1024)
def _snake_case(key: str) -> str:
    return re.sub("(?<=[a-z])(?=[A-Z])", "_", key).lower().removeprefix("query_response.")


def _decoded(value: Any) -> Any:
    """A list or an object, whether it came as one or as JSON text."""
    return json.loads(value) if isinstance(value, str) and value else value


def fields_of(part: Any) -> dict[str, Any]:
    """An object of the schema under the schema's names: Data Prepper gets them in camel case."""
    return {_snake_case(key): value for key, value in (_decoded(part) or {}).items()}


def _request(record: dict[str, Any], own_features: set[str], options: ReadOptions) -> Request:
    if isinstance(record.get("query_response"), dict):
        record = fields_of(record["query_response"]) | record
    if not QUERY_FIELDS & set(record):
        raise ValueError("it has no action_name, query_id, user_query or hit list")
    hits = _decoded(next((record[name] for name in HIT_LISTS if record.get(name)), []))
    attributes = {normalise(name): value for name, value in (_decoded(record.get("query_attributes")) or {}).items()}
    given = {name: _decoded(column) for name, column in (_decoded(attributes.pop("features", None)) or {}).items()}
    own_features.update(given)
    parallel = {**given, "doc_id": hits}
    if originals := _decoded(attributes.pop("original_positions", None)):
        parallel["original_position"] = originals
    if any(not isinstance(column, list) or len(column) != len(hits) for column in parallel.values()):
        raise ValueError("the hits must be a list, and features and original_positions must have one value for each")

    skipped = _skipped(record, attributes)
    if skipped and originals and min(as_position(rank) or 0 for rank in originals) <= skipped:
        # They count within the page, as `intervene` gives them when it is handed one page.
        parallel["original_position"] = [int(rank) + skipped for rank in originals]
    results = {
        skipped + index + 1: {name: as_text(column[index]) for name, column in parallel.items()}
        for index in range(len(hits))
    }
    columns = single_values(attributes, options)
    user = record.get("client_id") or record.get("user_id") or columns.get("user_id")
    columns |= {"query_id": as_text(record.get("user_query")), "user_id": as_text(user)}
    return Request(as_text(record.get("query_id")) or "", results, columns, skipped=skipped)


def _skipped(record: dict[str, Any], attributes: dict[str, Any]) -> int:
    """How many results came before this page: the search's `from`."""
    search = record.get("query")
    if isinstance(search, str) and '"from"' in search:
        with suppress(ValueError):  # `query` is free text, and need not be a search's body
            search = json.loads(search)
    for owner in (search, record):
        if isinstance(owner, dict) and owner.get("from") is not None:
            return as_position(owner["from"]) or 0
    # Attributes are free too: there, `from` may be an airport or a date.
    declared = str(attributes.get("from"))
    return int(declared) if declared.isdecimal() and int(declared) <= MAX_POSITION else 0


def _action(record: dict[str, Any], source: Source) -> Action:
    attributes = fields_of(record.get("event_attributes"))
    ordinal = (attributes.get("position") or {}).get("ordinal")
    ordinal = as_text(ordinal["index"] if isinstance(ordinal, dict) else ordinal)
    doc = as_text(fields_of(attributes.get("object")).get("object_id"))
    return Action(
        as_text(record.get("query_id")),
        as_text(record["action_name"]) or "",
        doc,
        int(ordinal) if ordinal else None,
        source.name,
    )


def _drop_lucene_numbers(join: Join, actions: list[Action], can_rebuild: bool, name: str) -> None:
    """Without `object_id_field`, the plugin logs Lucene's own numbers as hits, and they name no result."""
    requests = [request for same_id in join.by_id.values() for request in same_id]
    if not all((row["doc_id"] or "").isdecimal() for request in requests for row in request.results.values()):
        return
    among_hits = [
        bool(request.positions_of(action.doc))
        for action in actions
        if action.doc and (request := join.owner(action)) and request.results
    ]
    if not among_hits or sum(among_hits) > CHANCE_MATCHES * len(among_hits):
        return
    if not can_rebuild:
        raise DataError(
            f"{name}: {sum(among_hits):,} of {len(among_hits):,} events name one of their query's hits, which look "
            "like Lucene's own numbers. Send object_id_field with each search, so that the plugin logs your ids."
        )
    for request in requests:
        request.results.clear()


def _rebuild_lists(join: Join, sightings: list[Action], options: ReadOptions) -> None:
    """A request without a hit list showed what its impression events say."""
    placed = [
        (sighting, sighting.ordinal)
        for sighting in sightings
        if sighting.doc and sighting.ordinal is not None and sighting.ordinal >= 0
    ]
    orphans: dict[Request, list[tuple[Action, int]]] = defaultdict(list)
    for sighting, ordinal in placed:
        if (request := join.owner(sighting)) and not request.results:
            orphans[request].append((sighting, ordinal))
    lowest = {sighting.source: 2 for own in orphans.values() for sighting, _ in own}
    for sighting, ordinal in placed:
        if sighting.source in lowest:
            lowest[sighting.source] = min(lowest[sighting.source], ordinal)
    bases = position_bases(lowest, options.position_base)
    for request, own in orphans.items():
        positions = [ordinal + 1 - bases[sighting.source] for sighting, ordinal in own]
        counts_within_page = min(positions) <= request.skipped
        for (sighting, _), position in zip(own, positions, strict=True):
            row = request.results.setdefault(position + request.skipped * counts_within_page, {"doc_id": sighting.doc})
            request.broken |= row["doc_id"] != sighting.doc
