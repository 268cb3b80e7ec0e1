"""History: the latest pages of all visitors, in a fixed amount of memory.

Pages, their results and outcomes are each written round a ring, so the newest replace the oldest. A page is found by
its visitor, its session or its impression through chains: each hash slot leads to its latest page, and each page to
the one before. Pages and outcomes are numbered from 1 as they arrive, and a chain ends at one that has been replaced.
"""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array, blocks, ranges
from ulter.compilation import inner_kernel, kernel
from ulter.state.personal.visits import (
    CONVERSION,
    DEEPEST_POSITION,
    OUTCOME,
    PAGE,
    REFUND,
    Fields,
    Traits,
    Visits,
    of_users,
)

MOST_PAGES = 3_000_000
MOST_RESULT_BYTES = 800 * 2**20
OUTCOMES_A_PAGE = 1.5  # that there is room for in a full history
PAGES_AT_A_TIME = 50_000
NEVER = 2**63 - 1  # the time of a conversion that has been refunded

BY_VISITOR, BY_SESSION, BY_IMPRESSION, OUTCOME_CHAIN = range(4)  # the columns of `Rings.heads`
PAGES, RESULTS, OUTCOMES = range(3)  # the entries of `Rings.written`


class Rings(NamedTuple):
    """A history's arrays, as the compiled code takes them. Memory is taken only as they fill."""

    written: Array  # how many of each have ever been added
    heads: Array  # (slots, 4): the first number of each chain
    pages: Array
    start: Array  # for each page, the number of its first result
    earlier: Array  # (pages, 3): the next number in each of its chains
    position: Array
    doc: Array
    values: Array
    numbers: Array
    outcomes: Array
    earlier_outcome: Array


class History:
    """One thread may add while others read. A page or an outcome that is added twice counts once.

    Args:
        pages, outcomes: the most that it will be given, if that is known. It then takes less memory.
    """

    def __init__(
        self, fields: Fields, pages: int = MOST_PAGES, outcomes: int | None = None
    ) -> None:
        self.fields = fields
        pages = min(pages + 1, MOST_PAGES)
        most_outcomes = int(OUTCOMES_A_PAGE * MOST_PAGES)
        outcomes = most_outcomes if outcomes is None else min(outcomes + 1, most_outcomes)
        results = min(most_results(fields), (pages + 1) * DEEPEST_POSITION)
        self.rings = Rings(
            written=np.zeros(3, np.int64),
            heads=np.zeros((pages // 2 + 1, 4), np.int64),
            pages=np.zeros(pages, PAGE),
            start=np.zeros(pages, np.int64),
            earlier=np.zeros((pages, 3), np.int64),
            position=np.zeros(results, np.uint8),
            doc=np.zeros(results, np.uint32),
            values=np.zeros((results, fields.width), np.uint16),
            numbers=np.zeros((results, len(fields.numbers)), np.float32),
            outcomes=np.zeros(outcomes, OUTCOME),
            earlier_outcome=np.zeros(outcomes, np.int64),
        )

    def add(self, visits: Visits) -> None:
        """A page of an impression that is known is a retry, or a later part of the same list."""
        traits = visits.traits.rearranged(visits.fields, self.fields)
        _add_pages(self.rings, visits.pages, visits.position, *traits)
        if len(visits.outcomes):
            self.add_outcomes(visits.outcomes)

    def add_outcomes(self, outcomes: Array) -> None:
        """They may come before their pages."""
        _add_outcomes(self.rings, outcomes)

    def reorder(self, impression: int, doc: Array) -> bool:
        """The page really showed these results, from the top. Returns whether the page is known."""
        return bool(_reorder(self.rings, np.uint64(impression), doc.astype(np.uint32)))

    def forget(self, users: Array) -> None:
        """Wipe the pages of these hashed user ids, and of their sessions."""
        pages = self.rings.pages[: self.rings.written[PAGES] + 1]
        is_theirs = of_users(pages, users)
        for name in ("impression", "visitor", "session", "length"):
            pages[name][is_theirs] = 0

    def with_fields(self, fields: Fields) -> "History":
        """The same events, for a model that reads other features."""
        if fields == self.fields:
            return self
        rings = self.rings
        other = History(fields)
        last = rings.written[PAGES]
        slots = np.arange(max(last - len(rings.pages), 0) + 1, last + 1) % len(rings.pages)
        has_results = rings.start[slots] >= rings.written[RESULTS] - len(rings.doc)
        slots = slots[has_results & (rings.pages["length"][slots] > 0)]
        for part in blocks(len(slots), PAGES_AT_A_TIME):
            pages = rings.pages[slots[part]]
            rows = ranges(rings.start[slots[part]], pages["length"]) % len(rings.doc)
            traits = Traits(rings.doc, rings.values, rings.numbers).take(rows)
            other.add(Visits(self.fields, pages, rings.position[rows], traits, rings.outcomes[:0]))
        outcomes = rings.outcomes[: rings.written[OUTCOMES] + 1]
        other.add_outcomes(outcomes[np.argsort(outcomes["time"])])
        return other


def most_results(fields: Fields) -> int:
    """How many results a history has room for."""
    result_bytes = 5 + 2 * fields.width + 4 * len(fields.numbers)
    return MOST_RESULT_BYTES // result_bytes


@kernel(inline="always")
def first_in_chain(rings: Rings, chain: int, key: np.uint64) -> int:
    return int(rings.heads[key % np.uint64(len(rings.heads)), chain])


@kernel(inline="always")
def has_page(rings: Rings, number: int) -> bool:
    """Whether the page of this number and its results are still there."""
    if number <= max(rings.written[PAGES] - len(rings.pages), 0):
        return False
    return bool(rings.start[number % len(rings.pages)] >= rings.written[RESULTS] - len(rings.doc))


@kernel(inline="always")
def has_outcome(rings: Rings, number: int) -> bool:
    return bool(number > max(rings.written[OUTCOMES] - len(rings.outcomes), 0))


@inner_kernel()
def _slot_of_impression(rings: Rings, impression: np.uint64) -> int:
    """-1 if it is not known."""
    number = first_in_chain(rings, BY_IMPRESSION, impression)
    while has_page(rings, number):
        slot = number % len(rings.pages)
        if rings.pages[slot]["impression"] == impression and rings.pages[slot]["length"]:
            return int(slot)
        number = rings.earlier[slot, BY_IMPRESSION]
    return -1


@kernel()
def _add_pages(
    rings: Rings, pages: Array, position: Array, doc: Array, values: Array, numbers: Array
) -> None:
    end = 0
    for page in pages:
        first = end
        end += page["length"]
        if first == end or not page["visitor"]:
            continue
        time = page["time"]
        start = rings.written[RESULTS]

        known = _slot_of_impression(rings, page["impression"])
        if known >= 0:
            known_time = rings.pages[known]["time"]
            known_start = rings.start[known]
            known_end = known_start + rings.pages[known]["length"]
            deepest = 0
            for result in range(known_start, known_end):
                deepest = max(deepest, rings.position[result % len(rings.doc)])
            if time <= known_time and deepest >= position[end - 1]:
                continue
            # What lay above the new part stays, and the whole keeps its first time.
            for result in range(known_start, known_end):
                row = result % len(rings.doc)
                if 0 < rings.position[row] < position[first]:
                    _add_result(rings, row, rings.position, rings.doc, rings.values, rings.numbers)
                    time = known_time
            rings.pages[known]["length"] = 0
        for row in range(first, end):
            _add_result(rings, row, position, doc, values, numbers)

        number = rings.written[PAGES] + 1
        rings.written[PAGES] = number
        slot = number % len(rings.pages)
        rings.pages[slot] = page
        rings.pages[slot]["time"] = time
        rings.pages[slot]["length"] = rings.written[RESULTS] - start
        rings.start[slot] = start
        _link(rings, number, BY_IMPRESSION, page["impression"])
        _link(rings, number, BY_VISITOR, page["visitor"])
        if page["session"]:
            _link(rings, number, BY_SESSION, page["session"])


@kernel(inline="always")
def _add_result(
    rings: Rings, row: int, position: Array, doc: Array, values: Array, numbers: Array
) -> None:
    target = rings.written[RESULTS] % len(rings.doc)
    rings.written[RESULTS] += 1
    rings.position[target] = position[row]
    rings.doc[target] = doc[row]
    for column in range(values.shape[1]):
        rings.values[target, column] = values[row, column]
    for column in range(numbers.shape[1]):
        rings.numbers[target, column] = numbers[row, column]


@inner_kernel()
def _link(rings: Rings, number: int, chain: int, key: np.uint64) -> None:
    """Put a page in its place in a chain: by time, and then by impression, whatever the order of arrival."""
    size = len(rings.pages)
    page = rings.pages[number % size]
    later = 0
    earlier = first_in_chain(rings, chain, key)
    while has_page(rings, earlier):
        other = rings.pages[earlier % size]
        if (other["time"], other["impression"]) <= (page["time"], page["impression"]):
            break
        later = earlier
        earlier = rings.earlier[earlier % size, chain]
    rings.earlier[number % size, chain] = earlier
    if later:
        rings.earlier[later % size, chain] = number
    else:
        rings.heads[key % np.uint64(len(rings.heads)), chain] = number


@kernel()
def _add_outcomes(rings: Rings, outcomes: Array) -> None:
    size = len(rings.outcomes)
    for outcome in outcomes:
        is_refund = outcome["kind"] == REFUND
        kind = CONVERSION if is_refund else outcome["kind"]
        latest = first_in_chain(rings, OUTCOME_CHAIN, outcome["impression"])
        number = latest
        while has_outcome(rings, number):
            known = rings.outcomes[number % size]
            is_same_result = (
                known["impression"] == outcome["impression"] and known["doc"] == outcome["doc"]
            )
            if is_same_result and known["kind"] == kind:
                known["time"] = NEVER if is_refund else min(known["time"], outcome["time"])
                break
            number = rings.earlier_outcome[number % size]
        if is_refund or has_outcome(rings, number):
            continue
        number = rings.written[OUTCOMES] + 1
        rings.written[OUTCOMES] = number
        rings.outcomes[number % size] = outcome
        rings.earlier_outcome[number % size] = latest
        rings.heads[outcome["impression"] % np.uint64(len(rings.heads)), OUTCOME_CHAIN] = number


@kernel()
def _reorder(rings: Rings, impression: np.uint64, doc: Array) -> bool:
    slot = _slot_of_impression(rings, impression)
    if slot < 0:
        return False
    for result in range(rings.start[slot], rings.start[slot] + rings.pages[slot]["length"]):
        row = result % len(rings.doc)
        rings.position[row] = 0
        for place in range(min(len(doc), DEEPEST_POSITION)):
            if doc[place] == rings.doc[row]:
                rings.position[row] = place + 1
    return True
