"""Join each outcome to its page, and add both to a trial."""

import heapq
from collections import OrderedDict, deque
from dataclasses import dataclass
from typing import Any

import numpy as np

from ulter.live.plan import GROUPS, PageServed
from ulter.live.silence import MOST_PAGES
from ulter.live.trial import (
    CHAMPION,
    CLICKS,
    CONTROL,
    CONVERSIONS,
    ORDERS,
    PAGES,
    USUAL_CLICKS,
    VALUE,
    Trial,
)
from ulter.sources.purchases import CONVERSION, REFUND
from ulter.state.feed import Outcome

# A visitor with more pages than both of these is taken for a robot, and none of them counts.
MOST_VISITS, TIMES_THE_USUAL_VISITS = 30, 10
VISITS_SPAN = 50_000  # pages, after which visits are counted afresh
QUERY_SLOTS = 2**16  # queries that share a slot share their usual click rate
QUERY_PRIOR_PAGES = 20
KEPT_ORDERS = 2000
VALUE_CAP_QUANTILE, FEWEST_VALUES = 0.99, 20
COMPLETE_SHARE = 0.9  # of the orders; pages count for money once so many of theirs should have come


@dataclass(slots=True)
class _Counted:
    """A page in a trial. `values` holds, for each result that was bought, what has been added for it."""

    number: int
    time: int
    arm: int
    group: int
    weight: float
    query_slot: int
    usual_clicks: float
    clicked: tuple[int, ...] = ()
    values: dict[int, float] | None = None


class TrialCounter:
    """An outcome that is sent twice counts once. Pages must come before their outcomes."""

    def __init__(self, trial: Trial | None = None) -> None:
        self.trial = trial or Trial()
        self.first_time: int | None = None
        self.latest_time = 0
        self._pages: OrderedDict[str, _Counted] = OrderedDict()
        self._visits: dict[int, list[_Counted]] = {}
        self._robots: set[int] = set()
        self._visit_count = 0
        # One table for odd groups and one for even. Each reads the other's, so a visitor's own arm never enters it.
        self._query_pages = [0] * (2 * QUERY_SLOTS)
        self._query_clicks = [0] * (2 * QUERY_SLOTS)
        self._all_pages = self._all_clicks = 0
        self._values: deque[float] = deque(maxlen=KEPT_ORDERS)
        self._delays: list[deque[int]] = [deque(maxlen=KEPT_ORDERS) for _ in (CHAMPION, CONTROL)]

    def count_page(self, page: PageServed) -> bool:
        """Returns whether it is time to look at the lifts."""
        shown = page.shown
        if shown.impression_id in self._pages or page.person in self._robots:
            return False
        if self.first_time is None:
            self.first_time = shown.time
        self.latest_time = max(self.latest_time, shown.time)

        share = page.control_groups / GROUPS
        weight = 1 - share if page.in_control else share
        slot = 2 * (shown.query % QUERY_SLOTS) + page.group % 2
        usual = self._usual_clicks(slot ^ 1)
        counted = _Counted(
            self.trial.pages, shown.time, int(page.in_control), page.group, weight, slot, usual
        )
        self._pages[shown.impression_id] = counted
        if len(self._pages) > MOST_PAGES:
            self._pages.popitem(last=False)

        self._add(counted, PAGES, weight)
        self._add(counted, USUAL_CLICKS, weight * usual)
        self._query_pages[slot] += 1
        self._all_pages += 1
        if page.person:
            self._count_visit(page.person, counted)
        return self.trial.count_pages(1, shown.time)

    def count_outcome(self, outcome: Outcome) -> None:
        page = self._pages.get(outcome.impression_id)
        if page is None or not page.weight:
            return
        if outcome.type == CONVERSION:
            self._count_order(page, outcome)
        elif outcome.type == REFUND:
            self._count_refund(page, outcome.doc)
        elif outcome.doc not in page.clicked:
            page.clicked += (outcome.doc,)
            self._add(page, CLICKS, page.weight)
            self._query_clicks[page.query_slot] += 1
            self._all_clicks += 1

    def orders_complete_until(self) -> int | None:
        """The time up to which pages have had most of their orders. None while that cannot be told.

        In a young trial only quick orders have had time to come, so the slower arm's delay must be well under its age.
        """
        if not any(self._delays) or self.first_time is None:
            return None
        delay = max(int(np.quantile(delays, COMPLETE_SHARE)) for delays in self._delays if delays)
        if 2 * delay > self.latest_time - self.first_time:
            return None
        return self.latest_time - delay

    def to_dict(self) -> dict[str, Any]:
        return {
            "trial": self.trial.to_dict(),
            "times": [self.first_time, self.latest_time],
            "values": list(self._values),
            "delays": [list(delays) for delays in self._delays],
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "TrialCounter":
        counter = cls(Trial.from_dict(stored["trial"]))
        counter.first_time, counter.latest_time = stored["times"]
        counter._values.extend(stored["values"])
        counter._delays = [deque(delays, KEPT_ORDERS) for delays in stored["delays"]]
        return counter

    def _count_order(self, page: _Counted, outcome: Outcome) -> None:
        values = page.values = page.values or {}
        if outcome.doc not in values:
            values[outcome.doc] = 0.0
            self._add(page, CONVERSIONS, page.weight)
            self._add(page, ORDERS, 1)
            self._delays[page.arm].append(max(outcome.time - page.time, 0))
        value = 0.0 if outcome.value is None else self._capped(outcome.value)
        if value != values[outcome.doc]:
            self._add(page, VALUE, page.weight * (value - values[outcome.doc]))
            values[outcome.doc] = value

    def _count_refund(self, page: _Counted, doc: int) -> None:
        if page.values and doc in page.values:
            self._add(page, VALUE, -page.weight * page.values.pop(doc))
            self._add(page, CONVERSIONS, -page.weight)
            self._add(page, ORDERS, -1)

    def _capped(self, value: float) -> float:
        """One huge order would otherwise decide the trial, or keep it from ever deciding."""
        earlier = self._values
        if len(earlier) >= FEWEST_VALUES:
            above_the_cap = int((1 - VALUE_CAP_QUANTILE) * len(earlier))
            cap = heapq.nlargest(above_the_cap + 1, earlier)[-1]
        else:
            cap = 10 * max(earlier, default=np.inf)
        earlier.append(value)
        return min(value, cap or value, 1e12)

    def _usual_clicks(self, slot: int) -> float:
        """The query's click rate less the site's, so that it is 0 while nothing is known."""
        site = self._all_clicks / max(self._all_pages, 1)
        pages = self._query_pages[slot]
        return (self._query_clicks[slot] - pages * site) / (pages + QUERY_PRIOR_PAGES)

    def _count_visit(self, person: int, page: _Counted) -> None:
        if self._visit_count >= VISITS_SPAN:
            self._visits, self._visit_count = {}, 0
        visits = self._visits.setdefault(person, [])
        visits.append(page)
        self._visit_count += 1
        usual_visits = self._visit_count / len(self._visits)
        if len(visits) > max(MOST_VISITS, TIMES_THE_USUAL_VISITS * usual_visits):
            self._robots.add(person)
            for visit in visits:
                self._take_back(visit)

    def _take_back(self, page: _Counted) -> None:
        values = page.values or {}
        amounts = {
            PAGES: 1,
            USUAL_CLICKS: page.usual_clicks,
            CLICKS: len(page.clicked),
            CONVERSIONS: len(values),
            VALUE: sum(values.values()),
        }
        for column, amount in amounts.items():
            self._add(page, column, -page.weight * amount)
        page.weight = 0.0

    def _add(self, page: _Counted, column: int, amount: float) -> None:
        self.trial.add(page.number, column, page.arm, page.group, amount)
