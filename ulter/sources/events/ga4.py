"""Google Analytics 4, as its BigQuery export shapes events: typed parameters, and nested items.

`view_item_list` shows a list, `select_item` is a click, and `purchase` a conversion. Our other columns, and features,
go by name in `event_params` and in each item's `item_params`.
"""

from collections.abc import Iterator
from typing import Any

from ulter.sources.events.json_events import Record, as_position, as_text, opaque
from ulter.sources.events.staging import Action, Event, Request
from ulter.sources.events.stream import EventFormat
from ulter.sources.schema import DEFAULT_CLICK_ACTIONS, ReadOptions, normalise
from ulter.sources.tables.feature_columns import matches

NOT_SET = ("(not set)", "", None)
TYPED = ("string_value", "int_value", "double_value", "float_value")


def _given(value: Any) -> Any:
    return None if value in NOT_SET else value


def _parameters(listed: Any) -> Record:
    typed = {normalise(entry["key"]): entry.get("value") or {} for entry in listed or ()}
    return {
        name: next((own[kind] for kind in TYPED if own.get(kind) not in NOT_SET), None) for name, own in typed.items()
    }


def _request_id(record: Record, parameters: Record, item: Record, options: ReadOptions) -> str | None:
    """GA4 has no id for a showing. Without the team's own, an event goes to the person's latest view of its list."""
    fields = (parameters, _parameters(item.get("item_params")), item)
    if own := next(filter(None, (as_text(owner.get(options.their_name("impression_id"))) for owner in fields)), None):
        return own
    names = (_given(owner.get(name)) for name in ("item_list_id", "item_list_name") for owner in (item, parameters))
    name = next(filter(None, names), None)
    if name is None and record["event_name"] not in ("view_item_list", "select_item"):
        return None
    return opaque(record.get("user_pseudo_id") or record.get("user_id"), name)


def _events(record: Record, options: ReadOptions) -> Iterator[Event]:
    name, items = record["event_name"], record.get("items") or ()
    parameters, time = _parameters(record.get("event_params")), as_text(record["event_timestamp"])
    if not items:
        yield None
    elif name == "view_item_list":
        lists: dict[str | None, list[Record]] = {}
        for item in items:
            lists.setdefault(_request_id(record, parameters, item, options), []).append(item)
        yield from (_request(record, parameters, identity, time, own, options) for identity, own in lists.items())
    else:
        action = "click" if name == "select_item" and tuple(options.click_actions) == DEFAULT_CLICK_ACTIONS else name
        for item in items:
            identity, revenue = _request_id(record, parameters, item, options), _given(item.get("item_revenue"))
            value = None if revenue is None else float(revenue)
            yield Action(identity, time, action, _doc(item), as_position(_given(item.get("item_list_index"))), value)


def _doc(item: Record) -> str | None:
    return as_text(_given(item.get("item_id")) or _given(item.get("item_name")))


def _request(
    record: Record,
    parameters: Record,
    identity: str | None,
    time: str | None,
    items: list[Record],
    options: ReadOptions,
) -> Request:
    given = [at for item in items if (at := as_position(_given(item.get("item_list_index")))) is not None]
    if 0 < len(given) < len(items):
        raise ValueError("some of its items have an item_list_index, and some have none")
    named = [name for name in items[0] if name != "item_params" and matches(name, options.feature_columns)]
    rows = [{name: _given(item.get(name)) for name in named} | _parameters(item.get("item_params")) for item in items]
    results = {name: [row.get(name) for row in rows] for name in {name for row in rows for name in row}}
    columns = {name: as_text(value) for name, value in parameters.items()}
    columns["query_id"] = columns.get("query_id") or columns.get("search_term")
    columns["user_id"] = as_text(record.get("user_id") or record.get("user_pseudo_id"))
    columns["device"] = columns.get("device") or as_text((record.get("device") or {}).get("category"))
    positions, skipped = given or range(1, len(items) + 1), min(given, default=1) - 1
    return Request(
        identity, time, columns, results | {"doc_id": list(map(_doc, items))}, {}, positions, skipped, bool(given)
    )


GA4 = EventFormat("a GA4 event", _events)
