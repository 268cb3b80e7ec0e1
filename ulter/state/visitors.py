"""How much each page counts in memory, so that one person, or a crowd of fresh ids, cannot hold a result at the top.

A person who repeats a query counts about once a week. And visitors who are new today may make up at most about twice
as much of one query's evidence as they do of the whole site's.
"""

import numpy as np

from ulter.arrays import Array, combine
from ulter.compilation import kernel
from ulter.sources.schema import DAY

SLOTS = (
    2**20
)  # of each table. A newcomer takes a slot over, so on a larger site some people are taken for new.
REPEAT_HALF_LIFE = 5 * DAY  # a repeat counts half after so long
NEW_FOR = DAY
TIMES_THE_USUAL = 2.0
SPARE_PAGES = 5.0  # of new visitors, that any query may have


class VisitorWeights:
    """Give it pages in the order of their times."""

    def __init__(self) -> None:
        self._first_seen = np.zeros((SLOTS, 2), np.int64)  # a person's hash, and a time
        self._last_asked = np.zeros(
            (SLOTS, 2), np.int64
        )  # the hash of a person and a query, and a time
        # For each query, and in the last row for the site: a time, and fading counts of known and of new visitors.
        self._traffic = np.zeros((SLOTS // 8 + 1, 3))

    def of(self, person: Array, query: Array, time: Array) -> Array:
        """From hashes. A page with no person, which is 0, is a new visitor's."""
        visit = combine(person, query).view(np.int64)
        tables = self._first_seen, self._last_asked, self._traffic
        return np.asarray(
            _weights(person.view(np.int64), query.view(np.int64), visit, time, *tables)
        )


@kernel(inline="always")
def _count(traffic: Array, row: int, time: int, is_new: bool, weight: float) -> None:
    if time > traffic[row, 0]:
        fading = 0.5 ** ((time - traffic[row, 0]) / DAY)
        traffic[row, 0] = time
        traffic[row, 1] *= fading
        traffic[row, 2] *= fading
    traffic[row, 2 if is_new else 1] += weight


@kernel()
def _weights(
    person: Array,
    query: Array,
    visit: Array,
    time: Array,
    first_seen: Array,
    last_asked: Array,
    traffic: Array,
) -> Array:
    weights = np.ones(len(person))
    site = len(traffic) - 1
    for page in range(len(person)):
        is_new = True
        if person[page]:
            slot = person[page] % SLOTS
            if first_seen[slot, 0] != person[page]:
                first_seen[slot, 0] = person[page]
                first_seen[slot, 1] = time[page]
            is_new = time[page] - first_seen[slot, 1] < NEW_FOR

            slot = visit[page] % SLOTS
            if last_asked[slot, 0] == visit[page]:
                elapsed = max(time[page] - last_asked[slot, 1], 0)
                weights[page] = 1 - 0.5 ** (elapsed / REPEAT_HALF_LIFE)
            last_asked[slot, 0] = visit[page]
            last_asked[slot, 1] = time[page]

        row = query[page] % site
        _count(traffic, row, time[page], is_new, weights[page])
        _count(traffic, site, time[page], is_new, weights[page])
        if is_new and traffic[row, 2] > SPARE_PAGES:
            # The spare known visitors let a query on a site that has none be all new ones.
            known = traffic[row, 1] + SPARE_PAGES
            allowed = TIMES_THE_USUAL * known * traffic[site, 2] / (traffic[site, 1] + SPARE_PAGES)
            weights[page] *= min((allowed + SPARE_PAGES) / traffic[row, 2], 1.0)
    return weights
