"""Positions for views that give none: which of them are parts of one page, and where that page starts."""

from collections.abc import Iterator, Sequence
from itertools import islice, permutations

from ulter.sources.events.showings import (
    AT_ONCE,
    LOOK_BACK,
    MINUTE,
    SECOND,
    Entry,
    Part,
    Showing,
    agree,
)

NEXT_PAGE = 5 * MINUTE  # the longest that a person is taken to stay on a page before the next
LATE_END = (
    2 * SECOND
)  # so soon after a full part, a short one is more likely its end than a new search
MOST_ORDERS = 120  # every order of a page in five parts

Starts = dict[tuple[str, ...], int]  # by a view's results, how many results came before them


def place(entries: Sequence[Entry], part_size: int | None) -> tuple[list[Showing], int]:
    """The pages that the views of one list make, in order; and how many views were only sent again.

    `part_size` is the length at which the format's client cuts a page. Such a format's clicks count
    from 1 and across pages, so they tell where a view starts.
    """
    groups, repeats = _sent_together(entries, part_size)
    starts = _starts_by_clicks(entries) if part_size else {}
    pages: list[Showing] = []
    for views in groups:
        if not views[0].unplaced:
            pages.append(Showing([Part(views[0])]))
            continue
        page = _by_known_starts(views, starts, part_size)
        is_known = any(tuple(view.docs) in starts for view in views)
        if page:
            pages.append(page)
        elif is_known and len(views) > 1:  # the clicks say that these are no parts of one page
            pages += [
                _by_known_starts([view], starts, part_size) or _page([view], 0) for view in views
            ]
        else:
            ordered = next(_orders(views, part_size))
            is_next = not is_known and bool(pages) and _is_next_page(views, pages[-1])
            pages.append(_page(ordered, max(pages[-1].slots) if is_next else 0))
        # The person may come back to this page.
        starts |= {tuple(part.view.docs): part.moved for part in pages[-1].parts}
    return pages, repeats


def _sent_together(
    entries: Sequence[Entry], part_size: int | None
) -> tuple[list[list[Entry]], int]:
    """The views in groups that may each be one page, and how many copies were left out of those."""
    groups: list[list[Entry]] = []
    latest: list[Entry] = []
    repeats = 0
    for entry in entries:
        if not entry.is_view:
            latest = []
            continue
        is_near = bool(latest) and entry.unplaced and _follows(latest[-1], entry, part_size)
        if is_near and any(view.docs == entry.docs for view in latest):
            repeats += 1
        elif is_near and _could_be_one_page([*latest, entry], part_size):
            latest.append(entry)
        else:
            latest = [entry]
            groups.append(latest)
    return groups, repeats


def _follows(earlier: Entry, view: Entry, part_size: int | None) -> bool:
    """Whether the view came so soon after the earlier one, and from the same search, that it may be its next part."""
    is_end = len(earlier.docs) == part_size and len(view.docs) < len(earlier.docs)
    is_soon = view.time - earlier.time <= (LATE_END if is_end else AT_ONCE)
    return earlier.unplaced and is_soon and agree(earlier.about, view.about)


def _could_be_one_page(views: list[Entry], part_size: int | None) -> bool:
    *earlier, latest = views
    docs = set(latest.docs)
    is_new = all(docs.isdisjoint(view.docs) for view in earlier)
    short_parts = sum(len(view.docs) != part_size for view in views) if part_size else 0
    return is_new and short_parts <= 1


def _starts_by_clicks(entries: Sequence[Entry]) -> Starts:
    starts: Starts = {}
    views: list[Entry] = []
    for entry in entries:
        if entry.is_view:
            views.append(entry)
        elif entry.click and entry.ordinal and entry.doc:
            view = next(
                (view for view in reversed(views[-LOOK_BACK:]) if entry.doc in view.docs), None
            )
            if view and view.unplaced and view.docs.count(entry.doc) == 1:
                starts.setdefault(tuple(view.docs), entry.ordinal - 1 - view.docs.index(entry.doc))
    return starts


def _orders(views: list[Entry], part_size: int | None) -> Iterator[list[Entry]]:
    """The orders in which the parts may have stood, the likeliest first. A short part is the page's end."""
    full = [view for view in views if len(view.docs) == part_size]
    short = [view for view in views if len(view.docs) != part_size]
    if not short and views[0].time != views[-1].time:
        # In another order, they are more likely to be whole pages that followed each other as the person typed.
        yield full
    else:
        yield from ([*order, *short] for order in islice(permutations(full), MOST_ORDERS))


def _by_known_starts(views: list[Entry], starts: Starts, part_size: int | None) -> Showing | None:
    """The page that puts each view where it is known to start, if any is known and there is such a page."""
    for order in _orders(views, part_size):
        size, page_starts = 0, set()
        for view in order:
            if tuple(view.docs) in starts:
                page_starts.add(starts[tuple(view.docs)] - size)
            size += len(view.docs)
        if len(page_starts) == 1:
            start = page_starts.pop()
            if start == 0 or start >= size:  # the pages before it were no shorter than itself
                return _page(order, start)
    return None


def _is_next_page(views: list[Entry], previous: Showing) -> bool:
    """Whether the same search soon shows only other results, and no more of them."""
    first, docs = views[0], [doc for view in views for doc in view.docs]
    names_its_search = bool(first.query) or not first.by_person
    is_same_search = names_its_search and first.about == previous.about
    is_soon = first.time - previous.last.time <= NEXT_PAGE
    are_others = len(docs) <= len(previous.slots) and set(docs).isdisjoint(previous.slots.values())
    return is_same_search and is_soon and are_others


def _page(views: list[Entry], start: int) -> Showing:
    parts, moved = [], start
    for view in views:
        parts.append(Part(view, moved))
        moved += len(view.docs)
    return Showing(parts, start)
