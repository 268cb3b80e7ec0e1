"""What a caller says about a page or an outcome, checked. Python's callers and HTTP's share this."""

import time
from bisect import bisect_right
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from numbers import Integral, Real
from typing import Any, NamedTuple

import numpy as np

from ulter.errors import DataError
from ulter.service.results import MOST_RESULTS, Results, Search, checked_id
from ulter.sources.purchases import CONVERSION, PURCHASE, REFUND
from ulter.sources.record_format import SHOWN, Feedback
from ulter.sources.schema import normalise
from ulter.sources.tables.times import EPOCH_UNITS, SECOND

FEEDBACK_TYPES = ("click", CONVERSION, REFUND, SHOWN)
# These are always recorded, and so is any other that `conversion_actions` names.
STEPS = (
    *("add_to_cart", "remove_from_cart", "add_to_wishlist", "begin_checkout"),
    *("add_shipping_info", "add_payment_info", PURCHASE),
)
LARGEST_VALUE = 1e30
MOST_CONTEXT_FIELDS = 200


class View(NamedTuple):
    """When a page is shown, which part of the order it shows, and its `context`. A `time` of None is now."""

    time: int | None = None
    offset: int = 0
    limit: int | None = None
    context: Mapping[str, Any] = {}


def now() -> int:
    return time.time_ns() // 1000


def search_of(
    impression_id: Any, query_id: Any, user_id: Any, device: Any, session_id: Any = None
) -> Search:
    given = impression_id, query_id, user_id, device, session_id
    search = Search._make(map(checked_id, given, Search._fields))
    if not search.impression_id:
        raise DataError("impression_id is missing or empty.")
    return search


def view_of(
    timestamp: Any = None, offset: Any = None, limit: Any = None, context: Any = None
) -> View:
    if context is not None and not isinstance(context, Mapping):
        raise DataError("context must be an object of fields.")
    if context and len(context) > MOST_CONTEXT_FIELDS:
        raise DataError(
            f"context has {len(context):,} fields, and the limit is {MOST_CONTEXT_FIELDS}."
        )
    return View(
        time=None if timestamp is None else moment_of(timestamp),
        offset=0 if offset is None else _count(offset, "offset", least=0),
        limit=None if limit is None else _count(limit, "limit", least=1),
        context=context or {},
    )


def feedback_of(
    conversion_actions: Sequence[str],
    *,
    type: Any,
    impression_id: Any = None,
    doc_id: Any = None,
    value: Any = None,
    doc_ids: Any = None,
    timestamp: Any = None,
    user_id: Any = None,
    session_id: Any = None,
    order_id: Any = None,
) -> Feedback:
    """One event, from the fields of /feedback."""
    if not isinstance(type, str) or type not in FEEDBACK_TYPES:
        type = _step(type, conversion_actions)
    if value is not None:
        _require_value(value, type)
    if doc_ids is not None and type != SHOWN:
        raise DataError("doc_ids goes only with the type shown. Any other event has one doc_id.")
    feedback = Feedback(
        impression_id=checked_id(impression_id, "impression_id") or None,
        timestamp=now() if timestamp is None else moment_of(timestamp),
        doc_id=None if type == SHOWN else checked_id(doc_id, "doc_id") or None,
        type=type,
        value=None if value is None else float(value),
        doc_ids=_shown_ids(doc_ids) if type == SHOWN else None,
        user_id=checked_id(user_id, "user_id") or None,
        session_id=checked_id(session_id, "session_id") or None,
        order_id=checked_id(order_id, "order_id") or None,
    )
    _require_ids(feedback)
    return feedback


def _step(name: object, conversion_actions: Sequence[str]) -> str:
    """Any other name is refused, as a misspelt click would otherwise be lost without a word."""
    if isinstance(name, str) and name in STEPS:
        return name
    if isinstance(name, str) and normalise(name) in map(normalise, conversion_actions):
        return normalise(name)
    raise DataError(
        f"type must be {', '.join([*FEEDBACK_TYPES, *STEPS])}, or a step that conversion_actions names."
    )


def _require_value(value: Any, kind: str) -> None:
    if kind in ("click", SHOWN):
        raise DataError("value goes only with a conversion, a step or a refund.")
    if not (_is_number(value) and 0 <= value <= LARGEST_VALUE):
        raise DataError(
            f"value must be a number from 0 to {LARGEST_VALUE:g}. To take an order back, send the type refund."
        )


def _require_ids(feedback: Feedback) -> None:
    """Each type needs enough ids to find what it is about."""
    if feedback.type == REFUND:
        if not feedback.order_id:
            raise DataError("order_id is missing. A refund must name the order that it takes back.")
        if feedback.value is not None and not feedback.doc_id:
            raise DataError("doc_id is missing. A refund with a value must name its product.")
        return
    if not feedback.impression_id:
        if feedback.type in ("click", SHOWN):
            raise DataError("impression_id is missing or empty.")
        if not (feedback.user_id or feedback.session_id):
            raise DataError(
                "impression_id is missing. Name the page, or else the user_id or the session_id."
            )
    if not feedback.doc_id and feedback.type != SHOWN:
        raise DataError("doc_id is missing or empty.")


def moment_of(timestamp: Any) -> int:
    """Microseconds since 1970, read as in a log. A time in the future comes from a wrong clock, and counts as now."""
    if _is_number(timestamp) and timestamp >= 0:
        epoch = min(timestamp, 1e30)
        unit = SECOND / 1000.0 ** bisect_right(EPOCH_UNITS, epoch)
        return round(min(epoch * unit, now()))
    try:
        if isinstance(timestamp, str | np.datetime64):
            timestamp = datetime.fromisoformat(str(timestamp).strip())
        if timestamp.tzinfo is None:
            timestamp = timestamp.replace(tzinfo=UTC)
        moment = round(timestamp.timestamp() * SECOND)
    except (ValueError, AttributeError, OverflowError):
        moment = -1
    if moment < 0:
        raise DataError(
            "timestamp must be a time since 1970, such as 2026-03-01T10:00:00Z, or an epoch."
        )
    return min(moment, now())


def with_context(results: Results, context: Mapping[str, Any]) -> Results:
    """As if each result had the page's fields, apart from those that the results have themselves."""
    if not context:
        return results
    taken = {normalise(name) for name in (*results.numeric, *results.others)}
    added: dict[str, Sequence[Any]] = {
        name: [cell] * len(results.doc_ids)
        for name, cell in context.items()
        if normalise(name) not in taken
    }
    return results._replace(others=results.others | added)


def _is_number(value: object) -> bool:
    # The first two spare most values the slow test for an abstract class.
    return isinstance(value, (int, float, Real)) and not isinstance(value, bool)


def _count(value: Any, field: str, least: int) -> int:
    if (
        not isinstance(value, Integral)
        or isinstance(value, bool)
        or not least <= int(value) <= MOST_RESULTS
    ):
        raise DataError(f"{field} must be a whole number from {least} to {MOST_RESULTS:,}.")
    return int(value)


def _shown_ids(doc_ids: Any) -> list[str]:
    if not isinstance(doc_ids, list | tuple) or len(doc_ids) > MOST_RESULTS:
        raise DataError(
            f"doc_ids must be a list of up to {MOST_RESULTS:,} ids, from the top of the page."
        )
    ids = [checked_id(doc, f"doc_ids[{index}]") for index, doc in enumerate(doc_ids)]
    if "" in ids or len(set(ids)) < len(ids):
        raise DataError("doc_ids has an empty id, or the same one twice.")
    return ids
