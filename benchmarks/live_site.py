"""A simulated site on which a champion's true lift is known. It is what `control_group` measures on."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array

RESULTS, PEOPLE, QUERIES = 10, 20_000, 500
BLOCK, PAGES_A_DAY = 500, 10_000
DAY = 86_400  # seconds, as all times here are
START = 1_767_225_600
LOOKED_AT = np.arange(1, RESULTS + 1) ** -0.8

# By the first stage's rank. Its order is better than chance, and not the best.
APPEAL = (0.27, 0.34, 0.15, 0.38, 0.19, 0.08, 0.30, 0.04, 0.23, 0.11)
UNEVEN_APPEAL = (0.22, 0.25, 0.05, 0.70, 0.10, 0.03, 0.55, 0.02, 0.30, 0.04)  # leaves room for a large gain
EQUAL_PRICES = (40,) * RESULTS
UNEQUAL_PRICES = (90, 30, 60, 20, 70, 40, 15, 50, 25, 35)
FIRST_STAGE = np.arange(RESULTS)

BUYING = 0.05  # of clicks
MEAN_DELAY = DAY / 4
ROBOT_KEENNESS = (0.0, 0.0, 3.0)  # each robot asks for 1% of the pages
SALE_DAYS, SALE = (15, 16), 1.4


def worth(orders: Array, earnings: Sequence[float] | Array) -> Array:
    """What a page in each of these orders earns, given what each result earns at the top."""
    return np.take(earnings, orders) @ LOOKED_AT


@cache
def order_with(clicks: float, value: float, appeal: tuple[float, ...], prices: tuple[int, ...]) -> Array:
    """The order whose lifts over the first stage are nearest to these."""
    orders = np.random.default_rng(0).permuted(np.tile(FIRST_STAGE, (500_000, 1)), axis=1)
    orders[0] = FIRST_STAGE
    sales = np.multiply(appeal, prices)
    click_miss = worth(orders, appeal) / worth(FIRST_STAGE, appeal) - 1 - clicks
    value_miss = worth(orders, sales) / worth(FIRST_STAGE, sales) - 1 - value
    return orders[np.argmin(5 * abs(click_miss) + abs(value_miss))].copy()


@dataclass(frozen=True)
class Case:
    """`lifts` are the champion's in (clicks, value). From page `trouble_at`, they are `later`, or feedback stops."""

    name: str
    pages: int
    lifts: tuple[float, float]
    trouble_at: int = 0
    later: tuple[float, float] | None = None
    has_silent_day: bool = False
    has_seasons: bool = False
    prices: tuple[int, ...] = EQUAL_PRICES
    appeal: tuple[float, ...] = APPEAL

    def champions_order(self, page: int) -> Array:
        has_changed = self.later and page >= self.trouble_at
        return order_with(*(self.later if has_changed else self.lifts), self.appeal, self.prices)

    def is_tracked(self, page: int) -> bool:
        return not (self.has_silent_day and 0 <= page - self.trouble_at < PAGES_A_DAY)


class Visits(NamedTuple):
    """One block of pages. They share a `time`. `keenness` multiplies each page's chances of a click."""

    first_page: int
    time: int
    people: Array
    queries: Array
    keenness: Array


class Orders(NamedTuple):
    page: Array  # within the block
    result: Array
    value: Array
    time: Array


class Site:
    """Some people come far more often than others, and some click more. So do some queries."""

    def __init__(self, case: Case, seed: int, *, robots: bool) -> None:
        self.case = case
        self.rng = np.random.default_rng(seed)
        activity = self.rng.lognormal(0, 1, PEOPLE)
        self._keenness = self.rng.gamma(16, 1 / 16, PEOPLE)
        if robots:
            activity[: len(ROBOT_KEENNESS)] = 0.01 * activity.sum()
            self._keenness[: len(ROBOT_KEENNESS)] = ROBOT_KEENNESS
        self._people = np.cumsum(activity) / activity.sum()
        popularity = 1 / np.arange(1, QUERIES + 1)
        self._queries = np.cumsum(popularity) / popularity.sum()
        click_rates = self.rng.uniform(0.4, 1.6, QUERIES)
        self._click_rates = click_rates / np.average(click_rates, weights=popularity)

    def visits(self, first_page: int) -> Visits:
        people = np.searchsorted(self._people[:-1], self.rng.random(BLOCK))
        queries = np.searchsorted(self._queries[:-1], self.rng.random(BLOCK))
        day = first_page / PAGES_A_DAY
        keenness = self._keenness[people] * self._click_rates[queries]
        if self.case.has_seasons:
            keenness *= 1 + 0.15 * np.sin(2 * np.pi * day / 7)
            keenness *= SALE if int(day) in SALE_DAYS else 1
        return Visits(first_page, START + int(day * DAY), people, queries, keenness)

    def respond(self, visits: Visits, shown: Array) -> tuple[Array, Orders]:
        """`shown` holds each page's results. Returns which of them are clicked, and the orders that will follow."""
        chances = visits.keenness[:, None] * np.take(self.case.appeal, shown) * LOOKED_AT
        draws = self.rng.random(shown.shape)
        pages, slots = np.nonzero(draws < BUYING * chances)
        results = shown[pages, slots]
        values = np.take(self.case.prices, results) * self.rng.lognormal(0, 1, len(pages))
        times = visits.time + self.rng.exponential(MEAN_DELAY, len(pages)).astype(int)
        return draws < chances, Orders(pages, results, values, times)
