"""The personal inputs of a list's results, from what its visitor did before its time.

Each earlier page shares out its own clicks among its results, by how often their positions are clicked and by how much
they appeal to everybody. That is what a result was expected to get, and a taste is how far some kind of result got
more. So neither position, nor a best seller, nor a page that nobody clicked, nor a keen clicker makes a taste.

Every input is made twice: from the visitor's pages, and from this session's. With no history, all are 0.
"""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.compilation import inner_kernel, kernel
from ulter.sources.schema import DAY
from ulter.state.personal.history import (
    BY_SESSION,
    BY_VISITOR,
    OUTCOME_CHAIN,
    Rings,
    first_in_chain,
    has_outcome,
    has_page,
)
from ulter.state.personal.visits import CLICK, CONVERSION, DEEPEST_POSITION, VALUE_CODES

KEPT_DAYS = 90
MOST_PAGES_READ = 40
HALF_LIFE = 30 * DAY
SESSION_FADING = 0.8  # for each later page with a click
SESSION_SPAN = DAY // 48  # stands in for the session of a page that names none
CROWD_PAGES = 300  # in a day; an id with more is a robot's, or is shared
PRIOR_CLICKS = 3.0  # a taste is half believed once so many clicks were expected
BINS = 32  # of a number, with equal shares of the results
NEARBY_BINS = 4.0  # a click says about half as much for a number so far away

SCOPES = 2  # the visitor, and the session
# How many inputs there are for the result itself, and for each category and number.
OF_RESULT, OF_CATEGORY, OF_NUMBER = 3, 2, 3
SEEN, CLICKED, BOUGHT = range(OF_RESULT)


class Scales(NamedTuple):
    """What the compiled code needs of a model.

    Attributes:
        layouts: the `text_code` of each layout's name. The first is that of all other layouts.
        rate: (layouts, positions from 0): how often an average result is clicked there, against the top.
        value_columns: where each category's columns begin, and then where the last one's end.
        edges: (numbers, BINS - 1).
        docs, appeal: sorted hashes of results, and how much each appeals to everybody. Any other has 1.
        span: how long a page counts, in microseconds.
    """

    layouts: Array
    rate: Array
    value_columns: Array
    edges: Array
    docs: Array
    appeal: Array
    span: int


class Past(NamedTuple):
    """Room for the results of a visitor's earlier pages. Each figure is weighted by its page's age."""

    row: Array  # in the history's rings
    seen: Array
    clicked: Array
    bought: Array
    interest: Array  # 1 for a click, and 2 for an order
    expected: Array  # the interest that its position and its appeal would give it


def personal_inputs(
    rings: Rings, scales: Scales, pages: Array, doc: Array, values: Array, numbers: Array
) -> Array:
    """(results, SCOPES, inputs), for the results of these pages, end to end."""
    categories = len(scales.value_columns) - 1
    width = OF_RESULT + OF_CATEGORY * categories + OF_NUMBER * numbers.shape[1]
    inputs = np.zeros((len(doc), SCOPES, width), np.float32)
    most = MOST_PAGES_READ * DEEPEST_POSITION
    past = Past(np.empty(most, np.int64), *np.empty((5, most)))
    room = Room(
        slots=np.empty(MOST_PAGES_READ, np.int64),
        by_result=np.empty((pages["length"].max(initial=0), OF_RESULT)),
        by_value=np.zeros((VALUE_CODES if categories else 0, 2), np.float32),
        by_bin=np.empty((4, BINS)),
    )
    _fill_inputs(rings, scales, pages, doc, values, numbers, past, room, inputs)
    return inputs


class Room(NamedTuple):
    """Arrays for the compiled code to work in."""

    slots: Array  # of a visitor's earlier pages
    by_result: Array
    by_value: Array
    by_bin: Array


@kernel()
def _fill_inputs(
    rings: Rings,
    scales: Scales,
    pages: Array,
    doc: Array,
    values: Array,
    numbers: Array,
    past: Past,
    room: Room,
    inputs: Array,
) -> None:
    categories = len(scales.value_columns) - 1
    first_number = OF_RESULT + OF_CATEGORY * categories
    end = 0
    for page in pages:
        rows = slice(end, end + page["length"])
        end += page["length"]
        count = 0
        for scope in range(SCOPES):
            if scope == BY_VISITOR or page["session"]:
                count = _earlier_pages(rings, page, scope, scales.span, room.slots)
            else:
                # The visitor's pages are newest first, and the recent ones stand in for the session's.
                while (
                    count
                    and page["time"] - rings.pages[room.slots[count - 1]]["time"] > SESSION_SPAN
                ):
                    count -= 1
            if not count:
                continue
            size, interest = _fill_past(
                rings, scales, room.slots[:count], page["time"], scope, past
            )
            own = inputs[rows, scope]
            _of_results(past, size, rings.doc, doc[rows], room.by_result, own)
            if not interest:
                continue
            for index in range(categories):
                columns = slice(scales.value_columns[index], scales.value_columns[index + 1])
                target = own[:, OF_RESULT + OF_CATEGORY * index :]
                earlier = rings.values[:, columns]
                _of_category(past, size, earlier, values[rows, columns], room.by_value, target)
            for index in range(numbers.shape[1]):
                target = own[:, first_number + OF_NUMBER * index :]
                known = rings.numbers[:, index], numbers[rows, index], scales.edges[index]
                _of_number(past, size, *known, room.by_bin, target)


@inner_kernel()
def _earlier_pages(rings: Rings, page: np.void, chain: int, span: int, slots: Array) -> int:
    """Fill `slots` with the latest pages before this one in a chain, newest first, and count them. A crowd has none."""
    by_session = chain == BY_SESSION
    key = page["session"] if by_session else page["visitor"]
    count = 0
    number = first_in_chain(rings, chain, key) if key else 0
    while has_page(rings, number):
        slot = number % len(rings.pages)
        other = rings.pages[slot]
        number = rings.earlier[slot, chain]
        age = page["time"] - other["time"]
        if age > span or (count >= MOST_PAGES_READ and age > DAY):
            break
        is_theirs = (other["session"] if by_session else other["visitor"]) == key
        if age > 0 and is_theirs and other["length"] and other["impression"] != page["impression"]:
            if count < MOST_PAGES_READ:
                slots[count] = slot
            count += 1
            if count > CROWD_PAGES:
                return 0
    return min(count, MOST_PAGES_READ)


@inner_kernel()
def _fill_past(
    rings: Rings, scales: Scales, slots: Array, now: int, scope: int, past: Past
) -> tuple[int, float]:
    """Returns how many results these pages have, and all their interest."""
    end = 0
    all_interest = 0.0
    session_weight = 1.0
    for slot in slots:
        page = rings.pages[slot]
        first = end
        length = page["length"]
        if first + length > len(past.row):  # only pages that repeat a position can fill the room
            break
        end += length
        layout = len(scales.layouts) - 1
        while layout and scales.layouts[layout] != page["layout"]:
            layout -= 1
        for place in range(first, end):
            row = (rings.start[slot] + place - first) % len(rings.doc)
            past.row[place] = row
            past.seen[place] = scales.rate[layout, rings.position[row]]
            past.clicked[place] = past.bought[place] = 0.0
            past.interest[place] = past.expected[place] = 0.0
        _mark_outcomes(rings, page["impression"], now, past, first, end)

        weight = 0.5 ** ((now - page["time"]) / HALF_LIFE)
        interest = _sum(past.interest[first:end])
        if scope == BY_SESSION:
            weight = session_weight
            session_weight *= SESSION_FADING if interest else 1.0
        to_interest = 0.0
        if interest:
            for place in range(first, end):
                appeal = _appeal(scales.docs, scales.appeal, rings.doc[past.row[place]])
                past.expected[place] = past.seen[place] * appeal
            to_interest = interest / _sum(past.expected[first:end])
        for place in range(first, end):
            past.seen[place] *= weight
            past.clicked[place] *= weight
            past.bought[place] *= weight
            past.interest[place] *= weight
            past.expected[place] *= to_interest * weight
        all_interest += interest * weight
    return end, all_interest


@inner_kernel()
def _sum(values: Array) -> float:
    """Numba takes far longer to compile its own."""
    total = 0.0
    for index in range(len(values)):
        total += values[index]
    return total


@inner_kernel()
def _count_below(ordered: Array, value: float) -> int:
    """np.searchsorted, which Numba takes far longer to compile."""
    low = 0
    high = len(ordered)
    while low < high:
        middle = (low + high) >> 1
        if ordered[middle] < value:
            low = middle + 1
        else:
            high = middle
    return low


@kernel(inline="always")
def _appeal(docs: Array, appeal: Array, doc: np.uint32) -> float:
    place = _count_below(docs, doc)
    is_known = place < len(docs) and docs[place] == doc
    return float(appeal[place]) if is_known else 1.0


@inner_kernel()
def _mark_outcomes(
    rings: Rings, impression: np.uint64, now: int, past: Past, first: int, end: int
) -> None:
    """Those that had happened before `now`, on the page whose results are from `first` to `end`."""
    number = first_in_chain(rings, OUTCOME_CHAIN, impression)
    while has_outcome(rings, number):
        outcome = rings.outcomes[number % len(rings.outcomes)]
        number = rings.earlier_outcome[number % len(rings.outcomes)]
        if outcome["impression"] != impression or outcome["time"] >= now:
            continue
        for place in range(first, end):
            if rings.doc[past.row[place]] == outcome["doc"] and past.seen[place]:
                if outcome["kind"] == CLICK:
                    past.clicked[place] = 1
                if outcome["kind"] == CONVERSION:
                    past.bought[place] = 1
                past.interest[place] = max(past.clicked[place], 2 * past.bought[place])


@inner_kernel()
def _of_results(past: Past, size: int, docs: Array, doc: Array, sums: Array, inputs: Array) -> None:
    """How much each result itself was passed over, clicked and bought, levelling off at 1. `docs` are the history's."""
    for row in range(len(doc)):
        for column in range(OF_RESULT):
            sums[row, column] = 0.0
    for place in range(size):
        earlier = docs[past.row[place]]
        for row in range(len(doc)):
            if doc[row] == earlier:
                sums[row, SEEN] += 0.0 if past.interest[place] else past.seen[place]
                sums[row, CLICKED] += past.clicked[place]
                sums[row, BOUGHT] += past.bought[place]
    for row in range(len(doc)):
        for column in range(OF_RESULT):
            inputs[row, column] = sums[row, column] / (sums[row, column] + 1)


@inner_kernel()
def _of_category(
    past: Past, size: int, earlier: Array, values: Array, by_value: Array, inputs: Array
) -> None:
    """How far a result's values got more interest than expected, and their share of all the interest.

    `by_value` is room for the sums. It is all zeros before and after.
    """
    for place in range(size):
        if not past.expected[place]:
            continue
        for column in range(earlier.shape[1]):
            value = earlier[past.row[place], column]
            by_value[value, 0] += past.interest[place]
            by_value[value, 1] += past.expected[place]

    total = _sum(past.interest[:size])
    for row in range(len(values)):
        lift = 0.0
        share = 0.0
        count = 0
        for column in range(values.shape[1]):
            value = values[row, column]
            if value:
                interest = by_value[value, 0]
                expected = by_value[value, 1]
                lift += np.log((interest + PRIOR_CLICKS) / (expected + PRIOR_CLICKS))
                share += (interest - expected) / (total + PRIOR_CLICKS)
                count += 1
        if count:
            inputs[row, 0] = lift / np.sqrt(count)
            inputs[row, 1] = share / np.sqrt(count)

    for place in range(size):
        if past.expected[place]:
            for column in range(earlier.shape[1]):
                value = earlier[past.row[place], column]
                by_value[value, 0] = by_value[value, 1] = 0.0


@inner_kernel()
def _of_number(
    past: Past,
    size: int,
    earlier: Array,
    numbers: Array,
    edges: Array,
    by_bin: Array,
    inputs: Array,
) -> None:
    """A liking for numbers near a result's, a liking for high or low ones, and nearness to the mean of those liked."""
    interest = by_bin[0]
    expected = by_bin[1]
    for own_bin in range(BINS):
        interest[own_bin] = expected[own_bin] = 0.0
    liked = 0.0
    usual = 0.0
    for place in range(size):
        number = earlier[past.row[place]]
        if past.expected[place] and not np.isnan(number):
            own_bin = _count_below(edges, number)
            interest[own_bin] += past.interest[place]
            expected[own_bin] += past.expected[place]
            liked += past.interest[place] * _height(own_bin)
            usual += past.expected[place] * _height(own_bin)
    total = _sum(interest)
    if not total:
        return

    liked /= total
    usual /= _sum(expected)
    belief = total / (total + PRIOR_CLICKS)
    near_interest = by_bin[2]
    near_expected = by_bin[3]
    _smooth(interest, near_interest)
    _smooth(expected, near_expected)
    for row in range(len(numbers)):
        if not np.isnan(numbers[row]):
            own_bin = _count_below(edges, numbers[row])
            own = _height(own_bin)
            ratio = (near_interest[own_bin] + PRIOR_CLICKS) / (
                near_expected[own_bin] + PRIOR_CLICKS
            )
            inputs[row, 0] = np.log(ratio)
            inputs[row, 1] = 4 * belief * (liked - usual) * (own - usual)
            inputs[row, 2] = belief * (abs(own - usual) - abs(own - liked))


@kernel(inline="always")
def _height(own_bin: int) -> float:
    """The middle of a bin, from -0.5 to 0.5."""
    return (own_bin + 0.5) / BINS - 0.5


@inner_kernel()
def _smooth(sums: Array, smoothed: Array) -> None:
    """Fill `smoothed` with each bin's sum, plus those of the others, halving with each NEARBY_BINS of distance."""
    step = 0.5 ** (1 / NEARBY_BINS)
    from_below = 0.0
    for low in range(BINS):
        from_below = step * from_below + sums[low]
        smoothed[low] = from_below
    from_above = 0.0
    for high in range(BINS - 2, -1, -1):
        from_above = step * (from_above + sums[high + 1])
        smoothed[high] += from_above
