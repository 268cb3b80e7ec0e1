"""Google Analytics 4, as its BigQuery export shapes events: typed parameters, and nested items.

`view_item_list` shows a list or a part of one, `select_item` is a click, and `purchase` a conversion. Our other
columns, and features, go by name in `event_params` and in each item's `item_params`.
"""

from collections.abc import Iterator
from typing import Any

from ulter.sources.events.json_events import Record, as_position, as_text, opaque
from ulter.sources.events.staging import SEPARATOR, Action, Event, Origin, Request
from ulter.sources.events.stream import EventFormat
from ulter.sources.events.views import Client
from ulter.sources.schema import DEFAULT_CLICK_ACTIONS, ReadOptions, normalise
from ulter.sources.tables.feature_columns import matches

NOT_SET = ("(not set)", "", None)
TYPED = ("string_value", "int_value", "double_value", "float_value")
BATCH_ORDER = (
    "batch_page_id",
    "batch_ordering_id",
    "batch_event_index",
)  # of the events that share a timestamp


def _given(value: Any) -> Any:
    """The value, or None where the export writes that it was not set."""
    return None if value in NOT_SET else value


def _parameters(listed: Any) -> Record:
    """GA4's list of typed keys and values, as a plain mapping."""
    typed = {normalise(entry["key"]): entry.get("value") or {} for entry in listed or ()}
    parameters = {}
    for name, by_type in typed.items():
        given = (by_type[kind] for kind in TYPED if by_type.get(kind) not in NOT_SET)
        parameters[name] = next(given, None)
    return parameters


def _origin(record: Record, parameters: Record) -> Origin:
    """What all the items of an event share."""
    visitor = as_text(_given(record.get("user_pseudo_id")))
    user = as_text(_given(record.get("user_id"))) or visitor
    # Older exports have the first two among the parameters.
    counters = (int(record.get(name) or parameters.get(name) or 0) for name in BATCH_ORDER)
    return Origin(user, visitor, sequence=SEPARATOR.join(f"{counter:020}" for counter in counters))


def _by_list(
    record: Record, parameters: Record, options: ReadOptions
) -> dict[tuple[str | None, Origin], list[Record]]:
    """The items, by their request's id and origin. GA4 has no id for a showing, but a team may send its own."""
    shared = _origin(record, parameters)
    id_field = options.their_name("impression_id")
    items: dict[tuple[str | None, str | None, str | None], list[Record]] = {}
    for item in record["items"]:
        own_id = (
            parameters.get(id_field)
            or _parameters(item.get("item_params")).get(id_field)
            or item.get(id_field)
        )
        list_id = _given(item.get("item_list_id")) or parameters.get("item_list_id")
        list_name = _given(item.get("item_list_name")) or parameters.get("item_list_name")
        key = (
            (as_text(own_id), None, None)
            if own_id
            else (None, as_text(list_id), as_text(list_name))
        )
        items.setdefault(key, []).append(item)
    person = opaque(shared.visitor or shared.user)
    by_request = {}
    for (own_id, list_id, list_name), own in items.items():
        origin = shared._replace(list_id=list_id, list_name=list_name, by_person=not own_id)
        by_request[own_id or person, origin] = own
    return by_request


def _events(record: Record, options: ReadOptions) -> Iterator[Event]:
    name = record["event_name"]
    parameters = _parameters(record.get("event_params"))
    time = as_text(record["event_timestamp"])
    if not record.get("items"):
        yield None
        return
    has_default_actions = tuple(options.click_actions) == DEFAULT_CLICK_ACTIONS
    action = "click" if name == "select_item" and has_default_actions else name
    is_click = normalise(action) in map(normalise, options.click_actions)
    for (identity, origin), items in _by_list(record, parameters, options).items():
        if name == "view_item_list":
            yield _request(record, parameters, identity, origin, items, options)
            continue
        # A purchase that names no list says nothing of the lists that happened to show its product.
        is_from_a_list = is_click or origin.list_id or origin.list_name or not origin.by_person
        request = identity if is_from_a_list else None
        for item in items:
            value, currency = _revenue(item, parameters)
            yield Action(request, time, action, _doc(item), _index(item), value, currency, origin)


def _index(item: Record) -> int | None:
    """The field is text, and may hold words, such as a promotion's slot."""
    index = as_text(item.get("item_list_index"))
    return as_position(index) if index and index.isdecimal() else None


def _revenue(item: Record, parameters: Record) -> tuple[float | None, str | None]:
    """With its currency. Dollars come first, because the export gives them for every local currency."""
    in_dollars = _given(item.get("item_revenue_in_usd"))
    local = _given(item.get("item_revenue"))
    if in_dollars is not None:
        return float(in_dollars), "USD"
    if local is not None:
        return float(local), (as_text(parameters.get("currency")) or "local").upper()
    return None, None


def _doc(item: Record) -> str | None:
    return as_text(_given(item.get("item_id")) or _given(item.get("item_name")))


def _request(
    record: Record,
    parameters: Record,
    identity: str | None,
    origin: Origin,
    items: list[Record],
    options: ReadOptions,
) -> Request:
    """A view_item_list event's items of one list, as a request."""
    indexes = list(map(_index, items))
    given = [index for index in indexes if index is not None]
    if given:  # a tile with no index among those with one is a banner or the like
        items = [item for item, index in zip(items, indexes, strict=True) if index is not None]
    named = [
        name
        for name in items[0]
        if name != "item_params" and matches(name, options.feature_columns)
    ]
    rows = [
        {name: _given(item.get(name)) for name in named} | _parameters(item.get("item_params"))
        for item in items
    ]
    results = {
        name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}
    }
    columns = {name: as_text(value) for name, value in parameters.items()}
    columns["query_id"] = columns.get("query_id") or columns.get("search_term")
    columns["user_id"] = origin.user
    device = record.get("device") or {}
    columns["device"] = columns.get("device") or as_text(device.get("category"))
    results["doc_id"] = list(map(_doc, items))
    return Request(
        id=identity,
        timestamp=as_text(record["event_timestamp"]),
        columns=columns,
        results=results,
        features={},
        positions=given or range(1, len(items) + 1),
        skipped=min(given, default=1) - 1,
        numbered=bool(given),
        unplaced=not given,
        origin=origin,
    )


GA4 = EventFormat(
    "a GA4 event", _events, "a view_item_list with items", Client(sends_on_scroll=True)
)
