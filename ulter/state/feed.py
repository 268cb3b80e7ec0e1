"""Feed a state with pages and outcomes as they arrive. It ends up as `replay` would leave it.

A page counts as soon as it is shown. When an outcome or a correction arrives, what the page had added is taken back and
it is added afresh. So outcomes may be late, repeated, or earlier than their page.
"""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.bias.layouts import Layouts
from ulter.logs.log import Rows
from ulter.state.correction import Correction, RowOutcomes, Showings
from ulter.state.state import State

MOST_OPEN_PAGES = 200_000  # that can still get an outcome; about 200 MB with 24 results a page


class Forecast(NamedTuple):
    """For each result: its band of first-stage ranks, its expected relevance, and the prior's share in that."""

    band: Array
    relevance: Array
    prior_share: Array

    def of(self, places: Array) -> "Forecast":
        return Forecast(self.band[places], self.relevance[places], self.prior_share[places])

    def spread(self, places: Array, count: int) -> "Forecast":
        """For `count` results, of which these are at `places`. The others were not scored, and say nothing."""
        if len(places) == count:
            return self
        whole = Forecast(np.zeros(count, np.intp), np.zeros(count), np.zeros(count))
        for column, own in zip(whole, self, strict=True):
            column[places] = own
        return whole


class PageShown(NamedTuple):
    """The results that the ranker placed, from the top. `query` and `doc` are hashes, and `layout` a device's name."""

    impression_id: str
    time: int
    query: int
    layout: str
    doc: Array
    position: Array
    weight: float = 1.0
    forecast: Forecast | None = None
    # Its value of the field that the curves are `by`, if that is not the device.
    field_layout: str = ""


class Reordered(NamedTuple):
    """The caller's own rules changed the page to this. Results that the ranker did not place are passed over."""

    impression_id: str
    time: int
    doc: Array
    type: str = "shown"


class Outcome(NamedTuple):
    """A click; a conversion, with all that its result has earned so far; or a refund, which leaves it with none.

    `people` are those that a click names itself; see `people_of`.
    """

    impression_id: str
    time: int
    doc: int
    type: str
    value: float | None = None
    people: tuple[int, ...] = ()


class _Page(NamedTuple):
    """All that is known of one impression. It may have outcomes before it has been `shown`."""

    shown: PageShown | None = None
    clicked: frozenset[int] = frozenset()
    values: dict[int, float] = {}  # by result that has converted

    def after(self, event: PageShown | Outcome | Reordered) -> "_Page":
        if isinstance(event, PageShown):
            if self.shown is None:
                return self._replace(shown=event)
            # A retry is no second visit, so it keeps the first one's weight.
            is_latest = event.time >= self.shown.time
            return (
                self._replace(shown=event._replace(weight=self.shown.weight)) if is_latest else self
            )
        if isinstance(event, Reordered):
            return self._replace(shown=self.shown and _reordered(self.shown, event.doc))
        if event.type == "click":
            return self._replace(clicked=self.clicked | {event.doc})
        values = self.values | {event.doc: event.value or 0.0}
        if event.type == "refund":
            del values[event.doc]
        return self._replace(values=values)


UNKNOWN_PAGE = _Page()


def _reordered(page: PageShown, doc: Array) -> PageShown:
    slots = np.flatnonzero(np.isin(doc, page.doc))
    return page._replace(doc=doc[slots], position=slots + 1, forecast=None)


class Feed:
    """Only the latest pages stay open. An outcome for an older one is passed over here, and waits for training.

    Args:
        state: None only keeps the pages, for a state that comes later.
        also: is given each batch of pages with their showings, in the same order.
    """

    def __init__(
        self,
        state: State | None,
        also: Callable[[Sequence[PageShown], Showings], None] | None = None,
    ) -> None:
        self.state = state
        self._also = also
        self._pages: OrderedDict[str, _Page] = OrderedDict()

    def move_to(self, state: State | None, after: int) -> None:
        """Feed another state, which already holds the pages up to this time. It gets the later ones at once."""
        self.state = state
        if state is None:
            return
        later = [
            (name, page)
            for name, page in self._pages.items()
            if page.shown and page.shown.time > after
        ]
        self._pages = OrderedDict(later)
        if later:
            state.update(_showings([page for _, page in later], state.correction))

    def take(self, events: Sequence[PageShown | Outcome | Reordered]) -> None:
        """Many events at once cost far less than each alone."""
        before: dict[str, _Page] = {}
        for event in events:
            page = self._pages.get(event.impression_id, UNKNOWN_PAGE)
            before.setdefault(event.impression_id, page)
            self._pages[event.impression_id] = page.after(event)
        if self.state:
            self._add([self._pages[impression] for impression in before])
            self._add(list(before.values()), take_back=True)
        while len(self._pages) > MOST_OPEN_PAGES:
            self._pages.popitem(last=False)

    def _add(self, pages: list[_Page], *, take_back: bool = False) -> None:
        pages = [page for page in pages if page.shown]
        if not (pages and self.state):
            return
        showings = _showings(pages, self.state.correction)
        if take_back:
            showings = showings.taken_back()
        self.state.update(showings)
        if self._also:
            self._also([page.shown for page in pages if page.shown], showings)


def _showings(pages: list[_Page], correction: Correction) -> Showings:
    shown = [page.shown for page in pages if page.shown]
    lengths = [len(page.doc) for page in shown]
    impression = np.repeat(np.arange(len(shown)), lengths)
    doc = np.concatenate([page.doc for page in shown])
    position = np.concatenate([page.position for page in shown])

    click, conversion, value = np.zeros((3, len(doc)))
    start = 0
    for page, length in zip(pages, lengths, strict=True):
        if page.clicked or page.values:
            for row, result in enumerate(doc[start : start + length].tolist(), start):
                if result in page.clicked:
                    click[row] = 1
                if result in page.values:
                    conversion[row] = 1
                    value[row] = page.values[result]
        start += length

    none = np.zeros(len(doc), np.int8)
    rows = Rows(impression, none, none, position, position, click.astype(np.int8), none, none)
    layout = Layouts(correction.bias.by, correction.bias.layouts).named(
        [page.layout if correction.bias.by == "device" else page.field_layout for page in shown]
    )
    outcomes = RowOutcomes(
        layout=layout[impression],
        position=position,
        attention=correction.bias.attention(rows),
        shown=np.ones(len(doc)),
        click=click,
        conversion=conversion,
        value=correction.tamed(value),
    )
    query = np.array([page.query for page in shown], np.uint64)
    time = np.array([page.time for page in shown], np.int64)
    weight = np.array([page.weight for page in shown])[impression]
    clicks, exposure = correction.clicks_and_exposure(outcomes)
    return Showings(query[impression], doc, weight * clicks, weight * exposure, time[impression])
