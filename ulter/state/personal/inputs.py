"""The personal inputs of a list's results, from what its visitor did before its time.

Each earlier page shares out its own clicks among its results, by how often their positions are clicked and by how much
they appeal to everybody. That is what a result was expected to get, and a taste is how far some kind of result got
more. So neither position, nor a best seller, nor a page that nobody clicked, nor a keen clicker makes a taste.

Every input is made twice: from the visitor's pages, and from this session's. With no history, all are 0.
"""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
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
from ulter.state.personal.visits import CLICK, CONVERSION, VALUE_CODES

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
    """The results of a visitor's earlier pages. Each figure is weighted by its page's age."""

    row: Array  # in the history's rings
    seen: Array
    clicked: Array
    bought: Array
    interest: Array  # 1 for a click, and 2 for an order
    expected: Array  # the interest that its position and its appeal would give it


@kernel()
def personal_inputs(
    rings: Rings, scales: Scales, pages: Array, doc: Array, values: Array, numbers: Array
) -> Array:
    """(results, SCOPES, inputs), for the results of these pages, end to end."""
    categories = len(scales.value_columns) - 1
    first_number = OF_RESULT + OF_CATEGORY * categories
    width = first_number + OF_NUMBER * numbers.shape[1]
    inputs = np.zeros((len(doc), SCOPES, width), np.float32)
    by_value = np.zeros((0, 2), np.float32)
    end = 0
    for page in pages:
        rows = slice(end, end + page["length"])
        end += page["length"]
        for scope, slots in enumerate(_pages_by_scope(rings, page, scales.span)):
            if not len(slots):
                continue
            past = _past(rings, scales, slots, page["time"], scope)
            own = inputs[rows, scope]
            _of_results(rings, past, doc[rows], own)
            if not past.interest.any():
                continue
            if categories and not len(by_value):
                by_value = np.zeros((VALUE_CODES, 2), np.float32)
            for index in range(categories):
                first, last = scales.value_columns[index : index + 2]
                target = own[:, OF_RESULT + OF_CATEGORY * index :]
                earlier = rings.values[:, first:last]
                _of_category(past, earlier, values[rows, first:last], by_value, target)
            for index in range(numbers.shape[1]):
                target = own[:, first_number + OF_NUMBER * index :]
                edges = scales.edges[index]
                _of_number(past, rings.numbers[:, index], numbers[rows, index], edges, target)
    return inputs


@kernel()
def _pages_by_scope(rings: Rings, page: np.void, span: int) -> tuple[Array, Array]:
    """The visitor's earlier pages, and the session's."""
    of_visitor = _earlier_pages(rings, page, BY_VISITOR, span)
    if page["session"]:
        return of_visitor, _earlier_pages(rings, page, BY_SESSION, span)
    is_recent = [page["time"] - rings.pages[slot]["time"] <= SESSION_SPAN for slot in of_visitor]
    return of_visitor, of_visitor[: sum(is_recent)]


@kernel()
def _earlier_pages(rings: Rings, page: np.void, chain: int, span: int) -> Array:
    """The slots of the latest pages before this one in a chain, newest first. A crowd has none."""
    by_session = chain == BY_SESSION
    key = page["session"] if by_session else page["visitor"]
    slots = np.empty(MOST_PAGES_READ, np.int64)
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
                return slots[:0]
    return slots[: min(count, MOST_PAGES_READ)]


@kernel()
def _past(rings: Rings, scales: Scales, slots: Array, now: int, scope: int) -> Past:
    total = 0
    for slot in slots:
        total += rings.pages[slot]["length"]
    figures = np.zeros((5, total))
    past = Past(
        np.empty(total, np.int64), figures[0], figures[1], figures[2], figures[3], figures[4]
    )

    end = 0
    session_weight = 1.0
    for slot in slots:
        page = rings.pages[slot]
        first = end
        end += page["length"]
        rate = scales.rate[np.argmax(scales.layouts == page["layout"])]
        for place in range(first, end):
            past.row[place] = (rings.start[slot] + place - first) % len(rings.doc)
            past.seen[place] = rate[rings.position[past.row[place]]]
        _mark_outcomes(rings, page["impression"], now, past, first, end)

        weight = 0.5 ** ((now - page["time"]) / HALF_LIFE)
        interest = past.interest[first:end].sum()
        if scope == BY_SESSION:
            weight = session_weight
            session_weight *= SESSION_FADING if interest else 1.0
        if interest:
            for place in range(first, end):
                past.expected[place] = past.seen[place] * _appeal(
                    scales, rings.doc[past.row[place]]
                )
            past.expected[first:end] *= interest / past.expected[first:end].sum()
        for place in range(first, end):
            for figure in range(len(figures)):
                figures[figure, place] *= weight
    return past


@kernel(inline="always")
def _appeal(scales: Scales, doc: np.uint32) -> float:
    place = np.searchsorted(scales.docs, doc)
    is_known = place < len(scales.docs) and scales.docs[place] == doc
    return float(scales.appeal[place]) if is_known else 1.0


@kernel()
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


@kernel()
def _of_results(rings: Rings, past: Past, doc: Array, inputs: Array) -> None:
    """How much each result itself was passed over, clicked and bought, levelling off at 1."""
    sums = np.zeros((len(doc), OF_RESULT))
    for place in range(len(past.row)):
        earlier = rings.doc[past.row[place]]
        for row in range(len(doc)):
            if doc[row] == earlier:
                sums[row, SEEN] += 0.0 if past.interest[place] else past.seen[place]
                sums[row, CLICKED] += past.clicked[place]
                sums[row, BOUGHT] += past.bought[place]
    for row in range(len(doc)):
        for column in range(OF_RESULT):
            inputs[row, column] = sums[row, column] / (sums[row, column] + 1)


@kernel()
def _of_category(past: Past, earlier: Array, values: Array, by_value: Array, inputs: Array) -> None:
    """How far a result's values got more interest than expected, and their share of all the interest.

    `by_value` is room for the sums. It is all zeros before and after.
    """
    places = np.flatnonzero(past.expected)
    for place in places:
        for column in range(earlier.shape[1]):
            value = earlier[past.row[place], column]
            by_value[value, 0] += past.interest[place]
            by_value[value, 1] += past.expected[place]

    total = past.interest.sum()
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

    for place in places:
        for column in range(earlier.shape[1]):
            by_value[earlier[past.row[place], column]] = 0


@kernel()
def _of_number(past: Past, earlier: Array, numbers: Array, edges: Array, inputs: Array) -> None:
    """A liking for numbers near a result's, a liking for high or low ones, and nearness to the mean of those liked."""
    interest = np.zeros(BINS)
    expected = np.zeros(BINS)
    for place in range(len(past.row)):
        number = earlier[past.row[place]]
        if past.expected[place] and not np.isnan(number):
            own_bin = np.searchsorted(edges, number)
            interest[own_bin] += past.interest[place]
            expected[own_bin] += past.expected[place]
    total = interest.sum()
    if not total:
        return

    height = (np.arange(BINS) + 0.5) / BINS - 0.5
    liked = (interest * height).sum() / total
    usual = (expected * height).sum() / expected.sum()
    belief = total / (total + PRIOR_CLICKS)
    interest = _smoothed(interest)
    expected = _smoothed(expected)
    lift = np.log((interest + PRIOR_CLICKS) / (expected + PRIOR_CLICKS))
    for row in range(len(numbers)):
        if not np.isnan(numbers[row]):
            own_bin = np.searchsorted(edges, numbers[row])
            own = height[own_bin]
            inputs[row, 0] = lift[own_bin]
            inputs[row, 1] = 4 * belief * (liked - usual) * (own - usual)
            inputs[row, 2] = belief * (abs(own - usual) - abs(own - liked))


@kernel()
def _smoothed(sums: Array) -> Array:
    """Each bin's sum, plus those of the others, halving with each NEARBY_BINS of distance."""
    step = 0.5 ** (1 / NEARBY_BINS)
    smoothed = sums.copy()
    from_below = 0.0
    from_above = 0.0
    for low in range(1, BINS):
        high = BINS - 1 - low
        from_below = step * (from_below + sums[low - 1])
        from_above = step * (from_above + sums[high + 1])
        smoothed[low] += from_below
        smoothed[high] += from_above
    return smoothed
