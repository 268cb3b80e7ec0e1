"""JSON bodies, checked. A service sends the same fields every time, and a decoder that knows them makes no dicts."""

import struct
from collections.abc import Sequence
from functools import lru_cache
from typing import Any, TypeVar

import msgspec
import numpy as np
from msgspec.structs import astuple
from pydantic import ValidationError

from ulter.errors import DataError
from ulter.service.request import View, feedback_of, search_of, view_of
from ulter.service.results import (
    MOST_RESULTS,
    Results,
    Search,
    checked_doc_ids,
    may_be_rounded,
)
from ulter.service.web.schema import Body, FeedbackRequest, RerankRequest
from ulter.sources.record_format import Feedback

Parsed = TypeVar("Parsed", bound=Body)
VIEW_FIELDS = ("timestamp", "offset", "limit", "context")  # as `view_of` takes them


def from_json(body: bytes) -> object:
    try:
        return msgspec.json.decode(body)
    except (ValueError, msgspec.DecodeError, RecursionError) as error:
        raise DataError(
            f"The body is not JSON in UTF-8: {error}. A missing value is null, not NaN."
        ) from None


def parsed(content: object, model: type[Parsed], whole: str = "The body") -> Parsed:
    """The content as this model, or an error that names the wrong fields, or else the `whole`."""
    try:
        return model.model_validate(content)
    except ValidationError as error:
        faults = error.errors(include_input=False)[:5]
        named = (
            f"{'.'.join(map(str, fault['loc']))[:100] or whole}: {fault['msg']}."
            for fault in faults
        )
        raise DataError(" ".join(named)) from None


def read_feedback(
    body: bytes, conversion_actions: Sequence[str]
) -> tuple[list[Feedback], dict[int, str]]:
    """One event, or a list of them. Returns the good ones, and for each wrong one of a list, why, by its index."""

    def checked(content: object, whole: str) -> Feedback:
        return feedback_of(conversion_actions, **vars(parsed(content, FeedbackRequest, whole)))

    content = from_json(body)
    if not isinstance(content, list):
        return [checked(content, "The body")], {}
    events = []
    refused = {}
    for index, event in enumerate(content):
        try:
            events.append(checked(event, "The event"))
        except DataError as error:
            refused[index] = str(error)
    return events, refused


def read_items(body: bytes) -> list[object]:
    """One item, or a list of them. The catalogue checks each."""
    content = from_json(body)
    return content if isinstance(content, list) else [content]


class Shape:
    """Decodes a request whose results all have exactly these fields."""

    def __init__(self, numeric: tuple[str, ...], others: tuple[str, ...]) -> None:
        self.numeric = numeric
        self.others = others
        self.pack = struct.Struct(f"{len(numeric)}d").pack
        kinds: list[Any] = [float | None] * len(numeric) + [Any] * len(others)
        names = {f"field{index}": name for index, name in enumerate((*numeric, *others))}
        result: Any = msgspec.defstruct(
            "Result",
            list(zip(names, kinds, strict=True)),
            rename=names,
            forbid_unknown_fields=True,
            gc=False,
        )
        fields: list[Any] = [
            ("results", list[result]),
            *((name, Any, None) for name in (*Search._fields, *VIEW_FIELDS)),
        ]
        self.decode = msgspec.json.Decoder(
            msgspec.defstruct("Request", fields, forbid_unknown_fields=True)
        ).decode

    def read(self, body: bytes) -> tuple[Results, Search, View] | None:
        """None for any other request, which the general way then reads or refuses."""
        try:
            results, *fields = astuple(self.decode(body))
        except (ValueError, msgspec.DecodeError, RecursionError):
            return None
        if not 0 < len(results) <= MOST_RESULTS:
            return None
        rows = list(map(astuple, results))
        width = len(self.numeric)
        try:
            numbers = np.frombuffer(b"".join([self.pack(*row[:width]) for row in rows]))
        except struct.error:  # a null
            numbers = np.array([row[:width] for row in rows], float)
        if may_be_rounded(numbers):
            return None
        others: dict[str, Any] = {
            name: [row[at] for row in rows] for at, name in enumerate(self.others, width)
        }
        doc_ids = checked_doc_ids(others["doc_id"])
        numbers = numbers.reshape(len(rows), width)
        search = search_of(*fields[: len(Search._fields)])
        view = view_of(*fields[len(Search._fields) :])
        return Results(doc_ids, self.numeric, numbers, others), search, view


@lru_cache(maxsize=64)
def _shape(numeric: tuple[str, ...], others: tuple[str, ...]) -> Shape | None:
    try:
        return Shape(numeric, others)
    except ValueError:  # msgspec takes no quote or control character in a name
        return None


class RerankDecoder:
    """Reads /rerank bodies. It expects the fields of the last request that it read the general way."""

    def __init__(self) -> None:
        self._expected: Shape | None = None

    def read(self, body: bytes) -> tuple[Results, Search, View]:
        found = self._expected.read(body) if self._expected else None
        if found:
            return found
        given = parsed(from_json(body), RerankRequest)
        search = search_of(
            given.impression_id, given.query_id, given.user_id, given.device, given.session_id
        )
        view = view_of(given.timestamp, given.offset, given.limit, given.context)
        results = Results.of(given.results)
        width = len(results.numeric) + len(results.others)
        if given.results and all(len(result) == width for result in given.results):
            self._expected = _shape(results.numeric, tuple(results.others))
        return results, search, view
