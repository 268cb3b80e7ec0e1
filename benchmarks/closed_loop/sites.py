"""The two simulated sites. Each day some results are new and some change in appeal, which the first stage misses."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit

from benchmarks.common import letor
from benchmarks.site import APPEAL
from ulter.arrays import Array
from ulter.simulation import incumbent

# Of the results, each day.
NEW_SHARE = 0.02
CHANGING_SHARE = 0.01

MQ2007_QUERIES = 600
MQ2007_CANDIDATES = 30

SHOP_QUERIES = 300
SHOP_CANDIDATES = 100
DEPARTMENTS = 30
DEPARTMENT_SIZE = 200
# What each field, such as a rating or a price, adds to the log odds of a click. The last two add nothing.
FIELD_WEIGHTS = np.array([0.45, -0.35, 0.3, 0.2, 0.15, 0.0, 0.0])


@dataclass(frozen=True)
class Day:
    """A site on one day. Each array has a row for each query, the busiest first, and a column for each candidate.

    A candidate keeps its column from day to day, until a new result replaces it.
    """

    doc_ids: Array  # whole numbers; the same product has the same number under every query
    features: Array  # with a third axis, for the features
    appeal: Array  # the chance of a click at the top of the page
    scores: Array  # the first stage's

    @property
    def order(self) -> Array:
        """Each query's columns, as the first stage ranks them."""
        return np.argsort(-self.scores, axis=1, kind="stable")

    @property
    def ranks(self) -> Array:
        """Each candidate's rank in the first stage, from 1."""
        return np.argsort(self.order, axis=1) + 1

    def with_candidates_of(self, other: "Day", where: Array) -> "Day":
        """This day, with the other's candidates wherever `where` is true."""
        return Day(
            doc_ids=np.where(where, other.doc_ids, self.doc_ids),
            features=np.where(where[..., None], other.features, self.features),
            appeal=np.where(where, other.appeal, self.appeal),
            scores=np.where(where, other.scores, self.scores),
        )


@dataclass(frozen=True)
class Site:
    """How a site changes, given a seed, and how its pages are read."""

    days: Callable[[int], Iterator[Day]]
    shown: int
    steepness: float

    @property
    def curve(self) -> Array:
        """The true chance that each position is looked at."""
        return np.arange(1.0, self.shown + 1) ** -self.steepness


def mq2007_days(seed: int) -> Iterator[Day]:
    """The hidden incumbent's top 30 for 600 queries.

    A new result comes from a query that the site does not have. Trees would know a copy of one that it has by its
    features. There are enough of them for about 90 days.
    """
    rng = np.random.default_rng([seed, 12])
    corpus = letor("mq2007")
    scores = incumbent(corpus, "hidden", seed=seed)
    appeal = APPEAL[corpus.grades.astype(int)]
    features = corpus.features.astype(np.float32)

    long_enough = np.flatnonzero(np.diff(corpus.offsets) >= MQ2007_CANDIDATES)
    starts = corpus.offsets[rng.permutation(long_enough)]
    best_first = np.lexsort((-scores, corpus.query))
    top_rows = best_first[starts[:, None] + np.arange(MQ2007_CANDIDATES)]
    rows = top_rows[:MQ2007_QUERIES]
    unused = rng.permutation(top_rows[MQ2007_QUERIES:].ravel())

    today = Day(rows, features[rows], appeal[rows], scores[rows])
    while True:
        yield today
        changed = rng.random(rows.shape) < CHANGING_SHARE
        other_appeal = rng.choice(appeal[rows].ravel(), rows.shape)
        today = replace(today, appeal=np.where(changed, other_appeal, today.appeal))

        new = rng.random(rows.shape) < NEW_SHARE
        arrivals = np.zeros_like(rows)
        arrivals[new], unused = np.split(unused, [new.sum()])
        stock = Day(arrivals, features[arrivals], appeal[arrivals], scores[arrivals])
        today = today.with_candidates_of(stock, new)


def shop_days(seed: int) -> Iterator[Day]:
    """Each query finds 100 of its department's 200 products, so ten queries share each department's products.

    Appeal follows the match with the query, the product's fields, and a charm that no feature holds. The first stage
    knows only a noisy text score and the first field.
    """
    rng = np.random.default_rng([seed, 13])
    count = DEPARTMENTS * DEPARTMENT_SIZE
    shape = SHOP_QUERIES, SHOP_CANDIDATES
    department = np.arange(SHOP_QUERIES) % DEPARTMENTS
    within = np.argsort(rng.random((SHOP_QUERIES, DEPARTMENT_SIZE)), axis=1)[:, :SHOP_CANDIDATES]
    products = department[:, None] * DEPARTMENT_SIZE + within

    doc_ids = np.arange(count)
    fields = rng.standard_normal((count, len(FIELD_WEIGHTS)))
    charm = rng.standard_normal(count)
    match = rng.standard_normal(shape)
    # Two noisy views of the match, such as a text score and an embedding's.
    views = match[..., None] + rng.standard_normal((*shape, 2))
    while True:
        own_odds = fields @ FIELD_WEIGHTS + 0.6 * charm
        features = np.concatenate([views, fields[products]], axis=2).astype(np.float32)
        appeal = expit(-3.0 + 0.7 * match + own_odds[products])
        yield Day(doc_ids[products], features, appeal, scores=views[..., 0] + 0.3 * fields[products, 0])

        new = rng.random(count) < NEW_SHARE
        redrawn = new | (rng.random(count) < CHANGING_SHARE)
        doc_ids[new] += count
        fields[new] = rng.standard_normal((new.sum(), len(FIELD_WEIGHTS)))
        charm[redrawn] = rng.standard_normal(redrawn.sum())
        listed = new[products]
        match[listed] = rng.standard_normal(listed.sum())
        views[listed] = match[listed, None] + rng.standard_normal((listed.sum(), 2))


SITES = {
    "mq2007": Site(mq2007_days, shown=10, steepness=1.0),
    "shop": Site(shop_days, shown=24, steepness=0.7),
}
