"""One day's searches, and what their visitors click. The seed fixes both, whichever pipeline serves them."""

from dataclasses import dataclass

import numpy as np

from benchmarks.closed_loop.sites import Day
from benchmarks.closed_loop.variants import FAKED_SHARE
from benchmarks.site import PEOPLE, SKEW
from ulter.arrays import Array

HONEST = -1


@dataclass(frozen=True)
class Traffic:
    """Arrays have a row for each search, in order of time."""

    number: int  # of the day, from 0
    day: Day
    curve: Array
    hours: Array  # since midnight
    queries: Array
    visitors: Array
    draws: Array  # a uniform number for each position, which decides the click there
    targets: Array  # the column that a faked search clicks wherever it is shown, or HONEST

    def clicks(self, shown: Array, searches: slice = slice(None)) -> Array:
        """Whether each result is clicked. `shown` has the columns on the page of each of those searches."""
        appeal = self.day.appeal[self.queries[searches, None], shown]
        honest_clicks = self.draws[searches] < self.curve * appeal
        targets = self.targets[searches, None]
        return np.where(targets == HONEST, honest_clicks, shown == targets)


def traffic_of(day: Day, number: int, curve: Array, pages: int, seed: int, seller: Array | None) -> Traffic:
    """A `seller` adds faked searches, each under a fresh id. The honest searches are the same with or without them."""
    rng = np.random.default_rng([seed, 14, number])
    popularity = np.arange(1, len(day.appeal) + 1) ** -SKEW
    hours = rng.uniform(0, 24, pages)
    queries = rng.choice(len(popularity), pages, p=popularity / popularity.sum())
    visitors = rng.integers(PEOPLE, size=pages)
    draws = rng.random((pages, len(curve)))
    targets = np.full(pages, HONEST)

    if seller is not None:
        faked = round(pages * FAKED_SHARE / (1 - FAKED_SHARE))
        faked_queries = rng.integers(len(seller), size=faked)
        fresh_ids = PEOPLE + number * faked + np.arange(faked)
        hours = np.append(hours, rng.uniform(0, 24, faked))
        queries = np.append(queries, faked_queries)
        visitors = np.append(visitors, fresh_ids)
        draws = np.vstack([draws, np.ones((faked, len(curve)))])
        targets = np.append(targets, seller[faked_queries])

    order = np.argsort(hours)
    return Traffic(number, day, curve, hours[order], queries[order], visitors[order], draws[order], targets[order])
