"""Events as MessagePack, for the stream. Each is a list that begins with its kind, and arrays are their raw bytes."""

from collections.abc import Sequence
from typing import Any

import msgspec
import numpy as np

from ulter.live.plan import Event, FeatureSample, PageServed
from ulter.service.earlier_pages import LaterPage
from ulter.sources.purchases import Purchase
from ulter.state.feed import Forecast, Outcome, PageShown, Reordered
from ulter.state.personal.visits import Visits

Message = Event | Visits | LaterPage

PAGE, OUTCOME, REORDERED, FEATURES, PURCHASE, VISITS, LATER_PAGE = range(7)
HASH, POSITION, FIGURE = np.dtype("<u8"), np.dtype("<u2"), np.dtype("<f4")


def encoded(events: Sequence[Message]) -> bytes:
    return msgspec.msgpack.encode([_as_fields(event) for event in events])


def decoded(batch: bytes) -> list[Message]:
    return [_as_event(fields[0], fields[1:]) for fields in msgspec.msgpack.decode(batch)]


def _as_fields(event: Message) -> tuple[object, ...]:
    if isinstance(event, Visits):
        return (VISITS, event.to_bytes())
    if isinstance(event, LaterPage):
        return (LATER_PAGE, *event[:-1], event.doc.astype(HASH).tobytes())
    if isinstance(event, Outcome):
        return (OUTCOME, *event)
    if isinstance(event, Purchase):
        return (PURCHASE, *event)
    if isinstance(event, Reordered):
        return (REORDERED, event.impression_id, event.time, event.doc.astype(HASH).tobytes())
    if isinstance(event, FeatureSample):
        return (FEATURES, event.features)
    shown = event.shown
    doc = shown.doc.astype(HASH).tobytes()
    position = shown.position.astype(POSITION).tobytes()
    forecast = np.array(shown.forecast, FIGURE).tobytes() if shown.forecast else None
    page = (shown.impression_id, shown.time, shown.query, shown.layout, doc, position, forecast)
    return (PAGE, (*page, shown.field_layout), *event[1:])


def _as_event(kind: int, fields: list[Any]) -> Message:
    if kind == VISITS:
        return Visits.from_bytes(fields[0])
    if kind == LATER_PAGE:
        impression_id, time, offset, doc = fields
        return LaterPage(impression_id, time, offset, np.frombuffer(doc, HASH))
    if kind == OUTCOME:
        return Outcome._make(_with_people(fields))
    if kind == PURCHASE:
        return Purchase._make(_with_people(fields))
    if kind == REORDERED:
        impression_id, time, doc = fields
        return Reordered(impression_id, time, np.frombuffer(doc, HASH))
    if kind == FEATURES:
        summaries = fields[0].items()
        return FeatureSample({name: (mean, missing) for name, (mean, missing) in summaries})
    return PageServed(_as_page(fields[0]), *_with_people(fields[1:]))


def _with_people(fields: list[Any]) -> list[Any]:
    """They are an event's last field. MessagePack gives a tuple back as a list."""
    fields[-1] = tuple(fields[-1])
    return fields


def _as_page(fields: list[Any]) -> PageShown:
    impression_id, time, query, layout, doc, position, figures, field_layout = fields
    forecast = None
    if figures:
        table = np.frombuffer(figures, FIGURE).reshape(len(Forecast._fields), -1)
        forecast = Forecast(table[0].astype(np.intp), table[1], table[2])
    return PageShown(
        impression_id=impression_id,
        time=time,
        query=query,
        layout=layout,
        doc=np.frombuffer(doc, HASH),
        position=np.frombuffer(position, POSITION).astype(np.intp),
        forecast=forecast,
        field_layout=field_layout,
    )
