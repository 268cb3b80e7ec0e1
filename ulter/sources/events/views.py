"""Views are put together: the parts of a list become one showing, a repeat counts once, and each action finds its own.

Everything here works on the events of one id, which is a request's own or else stands for a person.
"""

from bisect import bisect
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ulter.sources.events import reasons
from ulter.sources.events.placing import place
from ulter.sources.events.showings import (
    AT_ONCE,
    LOOK_BACK,
    MINUTE,
    SECOND,
    VISIT,
    Entry,
    Showing,
    agree,
)

REPEAT = 30 * SECOND  # the same list after a longer pause is a new showing,
RETURN = 5 * MINUTE  # unless the person has come back to it within this long of a click
OVERTAKEN = 5 * SECOND  # a click may be stamped on arrival, and arrive before its view


@dataclass(frozen=True)
class Client:
    """How a format's clients send a list."""

    part_size: int | None = None  # they cut a longer page into views of this many results
    sends_on_scroll: bool = (
        False  # a part is sent when it comes onto the screen, so long after the others
    )


def put_together(entries: Sequence[Entry], client: Client, aside: Counter[str]) -> list[Showing]:
    """The showings, in order. Views that are in none are counted in `aside`."""
    views_by_list, clicks_by_doc = defaultdict(list), defaultdict(list)
    for entry in entries:
        if entry.is_view:
            views_by_list[entry.list_id, entry.list_name].append(entry)
        elif entry.click:
            clicks_by_doc[entry.doc].append(entry)
    showings = []
    for views in views_by_list.values():
        docs = {doc for view in views for doc in view.docs}
        clicks = sorted(
            click
            for doc in docs
            for click in clicks_by_doc.get(doc, ())
            if click.may_share_a_list(views[0])
        )
        pages, repeats = place(sorted(views + clicks), client.part_size)
        aside[reasons.REPEATED] += repeats
        gathered = _OneList(clicks, client, aside)
        for page in pages:
            gathered.add(page)
        showings += gathered.showings
    return sorted(showings, key=lambda showing: showing.first.turn)


class _OneList:
    """The showings of one list, built from its pages and parts in the order in which they were sent."""

    def __init__(self, clicks: list[Entry], client: Client, aside: Counter[str]) -> None:
        self.clicks, self.client, self.aside = clicks, client, aside
        self.showings: list[Showing] = []
        self.pages: dict[
            int, Showing
        ] = {}  # of the current search, by how many results came before each
        self.repeated: list[Showing] = []  # what was left out as a repeat since anything new came

    def add(self, page: Showing) -> None:
        if not self.showings:
            self._start(page)
            return
        current = self.showings[-1]
        if self._contradicts(page, current):
            current.broken = True
            self.aside[reasons.CONTRADICTORY] += len(page.parts)
        elif self._repeats(page, current):
            current.last = page.last
            self.repeated.append(page)
            self.aside[reasons.REPEATED] += len(page.parts)
        elif self._continues(page, current):
            current.extend(page)
            self.repeated = []
        else:
            self._start(self._with_its_top(page))

    def _start(self, page: Showing) -> None:
        if page.skipped in self.pages:
            self.pages = {}
        self.pages[page.skipped] = page
        page.search = next(iter(self.pages.values())).first.turn
        self.showings.append(page)
        self.repeated = []

    def _contradicts(self, page: Showing, current: Showing) -> bool:
        """Two views of one moment put different things in one place, and nothing says which came first."""
        view, latest = page.first, current.last
        if view.unplaced or not _same_moment(view, latest):
            return False
        if view.by_person and not agree(page.about, current.about):
            return False
        if view.numbered:
            return view.skipped == latest.skipped and current.clashes_with(page)
        return view.skipped == latest.skipped and view.content != latest.content

    def _repeats(self, page: Showing, current: Showing) -> bool:
        view = page.first
        if (
            not view.numbered
            and _same_moment(view, current.last)
            and view.content == current.last.content
        ):
            return True
        pause = view.time - current.last.time
        if not page.slots or pause > VISIT:
            return False
        is_soon = pause <= REPEAT or self._is_return(view, current)
        for earlier in list(self.pages.values())[-LOOK_BACK:]:
            is_part = view.numbered and page.slots.items() <= earlier.slots.items()
            is_shown = (is_part or page.slots == earlier.slots) and agree(page.about, earlier.about)
            # A new showing would begin at the top.
            if is_shown and (is_soon or page.skipped > earlier.skipped):
                return True
        return False

    def _is_return(self, view: Entry, current: Showing) -> bool:
        earlier_clicks = bisect(self.clicks, view.turn, key=lambda click: click.turn)
        if not earlier_clicks:
            return False
        click = self.clicks[earlier_clicks - 1]
        return click.turn > current.last.turn and view.time - click.time <= RETURN

    def _continues(self, page: Showing, current: Showing) -> bool:
        view = page.first
        if (
            not (view.numbered and current.first.numbered)
            or view.page_load != current.last.page_load
        ):
            return False
        is_soon = view.time - current.last.time <= (
            VISIT if self.client.sends_on_scroll else AT_ONCE
        )
        adds_results = not page.slots.keys() <= current.slots.keys()
        return (
            is_soon
            and adds_results
            and agree(page.about, current.about)
            and not current.clashes_with(page)
        )

    def _with_its_top(self, page: Showing) -> Showing:
        """A new list may begin as the last one did. Its first parts were then taken for repeats."""
        while page.first.numbered and self.repeated:
            above = self.repeated.pop()
            is_just_above = max(above.slots, default=0) == page.skipped
            is_soon = page.first.time - above.last.time <= REPEAT
            if not (is_just_above and is_soon and agree(above.about, page.about)):
                break
            self.aside[reasons.REPEATED] -= len(above.parts)
            above.extend(page)
            page = above
        return page


def _same_moment(view: Entry, other: Entry) -> bool:
    return (view.time, view.sequence) == (other.time, other.sequence)


def find_showings(
    entries: Sequence[Entry], showings: list[Showing]
) -> Iterator[tuple[Entry, Showing]]:
    """Each action with the showing that it is about, if there is one."""
    turns = [showing.first.turn for showing in showings]
    for action in entries:
        if action.is_view:
            continue
        candidates = _candidates(action, showings, bisect(turns, action.turn))
        if not candidates:
            continue
        showing = min(candidates, key=lambda candidate: _doubt(action, candidate))
        if action.seen:
            showing = showing if action.doc in showing.slots.values() else candidates[0]
            showing.sighted.add(action.doc)
        yield action, showing


def _candidates(action: Entry, showings: list[Showing], begun: int) -> list[Showing]:
    """The showings that an action may be about, the likeliest first. `begun` of them began before it."""
    earlier = [
        showing
        for showing in showings[max(begun - LOOK_BACK, 0) : begun]
        if action.may_share_a_list(showing.first)
    ]
    later = [
        showing
        for showing in showings[begun : begun + LOOK_BACK]
        if action.may_share_a_list(showing.first)
    ]
    earlier.reverse()
    if not earlier and len(later) == 1:
        return later  # with one showing there is no doubt, whatever the clocks say
    if not action.by_person:
        return [showing for showing in earlier if showing.search == earlier[0].search]
    # An earlier list may still be open in another tab.
    still_open = [showing for showing in earlier[1:] if action.time - showing.last.time <= VISIT]
    overtaken = [showing for showing in later if showing.first.time - action.time <= OVERTAKEN]
    return earlier[:1] + still_open + overtaken


def _doubt(action: Entry, showing: Showing) -> int:
    """0 if it showed the result where the action says, 1 if elsewhere, and 2 if not at all."""
    positions = [position for position, doc in showing.slots.items() if doc == action.doc]
    if not positions:
        return 0 if action.doc in showing.sighted else 2
    if action.ordinal is None:
        return 0
    # An ordinal counts from 0 or from 1, and across pages or within its own.
    gaps = {position - action.ordinal for position in positions}
    return 1 if gaps.isdisjoint((0, 1, showing.skipped, showing.skipped + 1)) else 0
