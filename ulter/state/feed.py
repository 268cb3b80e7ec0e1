"""Feed a state with pages and outcomes as they arrive. It ends up as `replay` would leave it.

A page counts as soon as it is shown. When an outcome or a correction arrives, what the page had added is taken back and
it is added afresh. So outcomes may be late, repeated, or earlier than their page.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.bias.layouts import Layouts
from ulter.logs.log import Rows
from ulter.state.correction import Showings
from ulter.state.state import State

MOST_OPEN_PAGES = 200_000  # that can still get an outcome; about 200 MB with 24 results a page


class PageShown(NamedTuple):
    """The results that the ranker placed, from the top. `query` and `doc` are hashes, and `layout` a device's name."""

    impression_id: str
    time: int
    query: int
    layout: str
    doc: Array
    position: Array


class Outcome(NamedTuple):
    """A click or a conversion. Of several values for one result, the latest counts."""

    impression_id: str
    time: int
    doc: int
    type: str
    value: float | None = None


@dataclass(frozen=True)
class _Page:
    """All that is known of one impression. It may have outcomes before it has been `shown`."""

    shown: PageShown | None = None
    clicked: frozenset[int] = frozenset()
    converted: frozenset[int] = frozenset()
    values: dict[int, tuple[int, float]] = field(
        default_factory=dict
    )  # by result: when, and how much

    def after(self, event: PageShown | Outcome) -> "_Page":
        if isinstance(event, PageShown):
            is_latest = self.shown is None or event.time >= self.shown.time
            return replace(self, shown=event) if is_latest else self
        if event.type == "click":
            return replace(self, clicked=self.clicked | {event.doc})
        values = self.values
        if event.value is not None and event.time >= values.get(event.doc, (event.time, 0.0))[0]:
            values = values | {event.doc: (event.time, event.value)}
        return replace(self, converted=self.converted | {event.doc}, values=values)


class _Outcomes(NamedTuple):
    """The rows of some pages; see `correction.Outcomes`."""

    layout: Array
    position: Array
    attention: Array
    shown: Array
    click: Array
    conversion: Array
    value: Array


class Feed:
    """Only the latest pages stay open. An outcome for an older one is passed over here, and waits for training."""

    def __init__(self, state: State) -> None:
        self.state = state
        self._pages: OrderedDict[str, _Page] = OrderedDict()

    def take(self, events: Sequence[PageShown | Outcome]) -> None:
        """Many events at once cost far less than each alone."""
        before: dict[str, _Page] = {}
        for event in events:
            page = self._pages.get(event.impression_id, _Page())
            before.setdefault(event.impression_id, page)
            self._pages[event.impression_id] = page.after(event)
        self._add([self._pages[impression] for impression in before])
        self._add(list(before.values()), take_back=True)
        while len(self._pages) > MOST_OPEN_PAGES:
            self._pages.popitem(last=False)

    def _add(self, pages: list[_Page], *, take_back: bool = False) -> None:
        pages = [page for page in pages if page.shown]
        if pages:
            showings = self._showings(pages)
            self.state.update(showings.taken_back() if take_back else showings)

    def _showings(self, pages: list[_Page]) -> Showings:
        shown = [page.shown for page in pages if page.shown]
        lengths = [len(page.doc) for page in shown]
        impression = np.repeat(np.arange(len(shown)), lengths)
        doc = np.concatenate([page.doc for page in shown])
        position = np.concatenate([page.position for page in shown])

        click, conversion, value = np.zeros((3, len(doc)))
        start = 0
        for page, length in zip(pages, lengths, strict=True):
            if page.clicked or page.converted:
                for row, result in enumerate(doc[start : start + length].tolist(), start):
                    click[row] = result in page.clicked
                    conversion[row] = result in page.converted
                    value[row] = page.values.get(result, (0, 0.0))[1]
            start += length

        correction = self.state.correction
        none = np.zeros(len(doc), np.int8)
        rows = Rows(impression, none, none, position, position, click.astype(np.int8), none, none)
        layout = Layouts(correction.bias.by, correction.bias.layouts).named(
            [page.layout for page in shown]
        )
        outcomes = _Outcomes(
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
        return Showings(
            query[impression], doc, *correction.clicks_and_exposure(outcomes), time[impression]
        )
