"""The visitors that a serving process knows, if its champion reads their tastes."""

import threading
from collections import OrderedDict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.live.plan import Event
from ulter.scoring import Lists
from ulter.service.hashes import hash_of, hashes_of
from ulter.service.page import Served
from ulter.service.request_lists import lists_of_request
from ulter.service.results import Results, Search
from ulter.sources.purchases import keep_latest
from ulter.state.feed import Outcome, Reordered
from ulter.state.personal.history import History
from ulter.state.personal.inputs import KEPT_DAYS
from ulter.state.personal.tastes import Tastes
from ulter.state.personal.visits import (
    CLICK,
    CONVERSION,
    DEEPEST_POSITION,
    NO_OUTCOMES,
    OUTCOME,
    PAGE,
    REFUND,
    Traits,
    Visits,
    text_code,
    visitor_and_session,
)

KINDS = {"click": CLICK, "conversion": CONVERSION, "refund": REFUND}
MOST_EARLY_ORDERS = 10_000  # `shown` events that wait for their pages


class Visitors:
    """Any thread may call it. Events count at once, and one that comes twice counts once.

    Args:
        days: how long a page counts, if that is less than usual.
    """

    def __init__(
        self, tastes: Tastes, days: int | None = None, history: History | None = None
    ) -> None:
        self.tastes = tastes
        self.history = history or History(tastes.fields)
        self._days = days or KEPT_DAYS
        self._lock = threading.Lock()
        self._early_orders: OrderedDict[int, Array] = OrderedDict()
        self._warm_up()

    def _warm_up(self) -> None:
        """Run the compiled code on nothing, so that no request waits for Numba."""
        pages = np.zeros(0, PAGE)
        traits = Traits.unknown(np.zeros(0), self.tastes.fields)
        self.tastes.inputs(self.history, pages, traits)
        self.history.add(
            Visits(self.tastes.fields, pages, np.zeros(0, np.uint8), traits, NO_OUTCOMES)
        )
        self.history.add_outcomes(NO_OUTCOMES)
        self.history.reorder(0, np.zeros(0))

    def for_tastes(self, tastes: Tastes) -> "Visitors":
        """The same people, for another model."""
        with self._lock:
            other = Visitors(tastes, self._days, self.history.with_fields(tastes.fields))
        other._lock = self._lock  # the two may share one history
        return other

    def asking(self, search: Search, time: int) -> "Asker | None":
        """None if the request names nobody."""
        visitor, session = visitor_and_session(hash_of(search.user_id), hash_of(search.session_id))
        if not visitor:
            return None
        return Asker(self, hash_of(search.impression_id), time, visitor, session)

    def inputs(self, pages: Array, traits: Traits) -> Array:
        return self.tastes.inputs(self.history, pages, traits, self._days)

    def add(self, parts: Sequence[Visits]) -> None:
        if not parts:
            return
        # Many at once cost far less, and a request may be waiting for the lock.
        visits = parts[0] if len(parts) == 1 else Visits.joined(parts, self.tastes.fields)
        with self._lock:
            self.history.add(visits)
            if self._early_orders:
                for impression in self._early_orders.keys() & visits.pages["impression"].tolist():
                    self.history.reorder(impression, self._early_orders.pop(impression))

    def take(self, events: Iterable[Event]) -> None:
        """Those that are about a page: clicks, credited orders and refunds, and what was really shown."""
        outcomes = []
        for event in events:
            if isinstance(event, Outcome) and event.type in KINDS:
                impression = hash_of(event.impression_id)
                outcomes.append((impression, event.time, event.doc % 2**32, KINDS[event.type]))
            elif isinstance(event, Reordered):
                self._reorder(hash_of(event.impression_id), event.doc)
        if outcomes:
            with self._lock:
                self.history.add_outcomes(np.array(outcomes, OUTCOME))

    def forget(self, user_id: str) -> None:
        with self._lock:
            self.history.forget(np.array([hash_of(user_id)], np.uint64))

    def _reorder(self, impression: int, doc: Array) -> None:
        """It may have come through another worker, ahead of its page."""
        with self._lock:
            if not self.history.reorder(impression, doc):
                self._early_orders[impression] = doc
            keep_latest(self._early_orders, MOST_EARLY_ORDERS)


@dataclass
class Asker:
    """The visitor behind one request. Ids are hashes."""

    visitors: Visitors
    impression: int
    time: int
    visitor: int
    session: int
    _scored: tuple[Array, Traits] | None = (
        None  # the places of the results that were scored, and their traits
    )

    def _page(self, length: int, layout: str = "") -> Array:
        fields = (self.impression, self.time, self.visitor, self.session, text_code(layout), length)
        return np.array([fields], PAGE)

    def with_tastes(self, lists: Lists, places: Array) -> Lists:
        """The request's list, which holds the results at these rising places, with its `personal` effects."""
        tastes = self.visitors.tastes
        traits = Traits.of(lists, tastes.fields)
        self._scored = (places, traits)
        inputs = self.visitors.inputs(self._page(lists.rows), traits)
        return lists._replace(personal=tastes.effects(inputs))

    def visit(self, page: Served, results: Results) -> Visits:
        """What the visitor was shown. `results` are the page's, with its context."""
        tastes = self.visitors.tastes
        slots = (~page.pinned[: max(DEEPEST_POSITION - page.view.offset, 0)]).nonzero()[0]
        position = (slots + (page.view.offset + 1)).astype(np.uint8)
        column = tastes.layout_column or "device"
        layout = page.search.device if column == "device" else page.label(column)
        traits = self._traits(results, page.search, page.shown[slots])
        return Visits(tastes.fields, self._page(len(slots), layout), position, traits, NO_OUTCOMES)

    def _traits(self, results: Results, search: Search, shown: Array) -> Traits:
        if self._scored and shown.max(initial=0) <= self._scored[0][-1]:
            places, traits = self._scored
            return traits.take(places.searchsorted(shown))
        fields = self.visitors.tastes.fields
        doc = hashes_of(tuple(results.doc_ids))[shown]
        try:
            lists = lists_of_request(results, search, shown, fields.schema, ())
        except (DataError, ValueError):
            # No model has read these values, as in the control group, and they must not fail the page.
            return Traits.unknown(doc, fields)
        return Traits.of(lists._replace(doc=doc), fields)
