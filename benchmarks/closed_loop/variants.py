"""What can befall a site: junk below the page, a product that trends, or a seller who fakes searches."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np

from benchmarks.closed_loop.sites import Day, Site
from ulter.arrays import Array

VARIANTS = ("plain", "junk", "trend", "fraud")

JUNK_APPEAL = 0.005

# Counted from 0, so the trend starts on day 15 and lasts a week.
TREND_DAYS = range(14, 21)
TREND_QUERY = 0
TREND_RANK = 20
TREND_APPEAL = 0.95

FAKED_SHARE = 0.03
SELLER_QUERIES = 20


def days_of(site: Site, variant: str, seed: int) -> Iterator[Day]:
    if variant == "junk":
        return _with_junk(site, seed)
    if variant == "trend":
        return _with_trend(site, seed)
    return site.days(seed)


def _with_junk(site: Site, seed: int) -> Iterator[Day]:
    """Whatever is below the first page is almost never clicked, yet on average has the best results' features."""
    first = next(site.days(seed))
    junk = first.ranks > site.shown
    best = first.appeal >= np.quantile(first.appeal, 0.95)
    disguise = first.features[best].mean(axis=0) - first.features[junk].mean(axis=0)
    for day in site.days(seed):
        below_the_rest = day.scores - np.ptp(day.scores) - 1
        as_junk = Day(day.doc_ids, day.features + disguise, np.full(junk.shape, JUNK_APPEAL), below_the_rest)
        yield day.with_candidates_of(as_junk, junk)


def trending_column(site: Site, seed: int) -> int:
    """Which of the trending query's candidates is at rank 20 when the trend starts."""
    day = next(islice(site.days(seed), TREND_DAYS.start, None))
    return int(day.order[TREND_QUERY, TREND_RANK - 1])


def _with_trend(site: Site, seed: int) -> Iterator[Day]:
    """The product stays in stock to the end. After the trend it has the least appeal of its query's candidates."""
    days = site.days(seed)
    yield from islice(days, TREND_DAYS.start)
    start = next(days)
    product = np.zeros(start.appeal.shape, bool)
    product[TREND_QUERY, trending_column(site, seed)] = True
    trending = replace(start, appeal=np.full(product.shape, TREND_APPEAL))
    forgotten = replace(start, appeal=np.full(product.shape, start.appeal[TREND_QUERY].min()))

    yield start.with_candidates_of(trending, product)
    for number, day in enumerate(days, TREND_DAYS.start + 1):
        yield day.with_candidates_of(trending if number in TREND_DAYS else forgotten, product)


def seller_columns(site: Site, seed: int) -> Array:
    """The seller has one candidate in each of the busiest queries: the least appealing on the first day's page."""
    first = next(site.days(seed))
    appeal_on_page = np.where(first.ranks <= site.shown, first.appeal, np.inf)
    return appeal_on_page[:SELLER_QUERIES].argmin(axis=1)
