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
from ulter.sources.schema import normalise
from ulter.sources.tables.times import EPOCH_UNITS, SECOND

FEEDBACK_TYPES = ("click", "conversion", "shown")
LARGEST_VALUE = 1e30
MOST_CONTEXT_FIELDS = 200


class View(NamedTuple):
    """When a page is shown, which part of the order it shows, and its `context`. A `time` of None is now."""

    time: int | None = None
    offset: int = 0
    limit: int | None = None
    context: Mapping[str, Any] = {}


class Feedback(NamedTuple):
    """A row of a feedback file. Its timestamp is when it happened, in microseconds since 1970."""

    impression_id: str
    timestamp: int
    doc_id: str | None
    type: str
    value: float | None
    doc_ids: Sequence[str] | None = None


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
    impression_id: Any,
    type: Any,
    doc_id: Any = None,
    value: Any = None,
    doc_ids: Any = None,
    timestamp: Any = None,
) -> Feedback:
    impression = search_of(impression_id, None, None, None).impression_id
    if type not in FEEDBACK_TYPES:
        raise DataError("type must be click, conversion or shown.")
    if value is not None and type != "conversion":
        raise DataError("value goes only with a conversion.")
    if value is not None and not (_is_number(value) and 0 <= value <= LARGEST_VALUE):
        raise DataError(f"value must be a number from 0 to {LARGEST_VALUE:g}.")
    moment = now() if timestamp is None else moment_of(timestamp)
    if type == "shown":
        return Feedback(impression, moment, None, type, None, _shown_ids(doc_ids))
    if doc_ids is not None:
        raise DataError(
            "doc_ids goes only with the type shown. A click or a conversion has one doc_id."
        )
    doc = checked_id(doc_id, "doc_id")
    if not doc:
        raise DataError("doc_id is missing or empty.")
    return Feedback(impression, moment, doc, type, None if value is None else float(value))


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
