"""How much each page counts in memory, so that one person, or a crowd of fresh ids, cannot hold a result at the top.

A person who repeats a query counts about once a week. And visitors who are new today may weigh at most about twice as
much in one query, beside its known visitors, as they do in the rest of the site. A page's weight depends only on the
pages before it, and never on its clicks, so it biases nothing.
"""

import numpy as np

from ulter.arrays import Array, combine
from ulter.bias.evidence import CROWD_SHARE
from ulter.compilation import inner_kernel, kernel
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

# Of each table. A newcomer takes a slot over, so on a larger site some people are taken for new.
SLOTS = 2**20
QUERY_SLOTS = SLOTS // 8
REPEAT_HALF_LIFE = 5 * DAY  # a repeat counts half after so long
# Pages that have no query mostly show other results each time, so about this many of one person's a day are no repeats.
PAGES_WITHOUT_A_QUERY = 5
NEW_FOR = DAY
TIMES_THE_USUAL = 2.0
LEAST_WEIGHT = 1e-4  # so that a result which only such pages showed still has a rate and a position
SPARE_PAGES = 5.0  # of new visitors, that any query may have
FEWEST_CROWD_PAGES = 20.0
UNDATED_SPAN = 28 * DAY  # an undated log's pages are taken to be spread over so long

# The columns of a table. The last four are counts that halve each day: of pages, and of the weight that they got.
KEY, FIRST_TIME, LAST_TIME, PAGES, KNOWN, NEW = range(6)


def visitor_weights(log: ClickLog) -> Array:
    """Each impression's weight, as the live memory would have given it. It is worked out once for all that was read."""
    if "user_id" not in log and "session_id" not in log:
        return np.ones(log.impressions, np.float32)
    return log.derived_column("visitor_weight", weights_in_time_order)


def weights_in_time_order(log: ClickLog) -> Array:
    """Each impression's weight, from the earlier impressions of this log alone."""
    person = np.where(log.users > 0, log.users, log.sessions)
    time = log["time"] if "time" in log else (log.moments * UNDATED_SPAN).astype(np.int64)
    # The key settles ties, so that the order of the files changes nothing.
    order = np.lexsort((log["key"], time))
    weights = np.empty(log.impressions, np.float32)
    weights[order] = VisitorWeights().of(person[order], log.folded_queries[order], time[order])
    return weights


class VisitorWeights:
    """Give it pages in the order of their times."""

    def __init__(self) -> None:
        self._people = np.zeros((SLOTS, PAGES + 1))
        self._visits = np.zeros((SLOTS, PAGES + 1))  # of one person to one query
        self._queries = np.zeros((QUERY_SLOTS, NEW + 1))
        self._site = np.zeros(NEW + 1)

    def of(self, person: Array, query: Array, time: Array) -> Array:
        """From hashes. A page with no person, which is 0, is a new visitor's."""
        # Keys of 32 bits fit a float exactly. Two people who share one only share their weights.
        person = person.astype(np.uint32)
        visit = combine(person, query).astype(np.uint32)
        tables = self._people, self._visits, self._queries, self._site
        weights = np.ones(len(person))
        _lower_weights(person, query.view(np.int64), visit, time, *tables, weights)
        return np.asarray(np.maximum(weights, LEAST_WEIGHT))


@kernel()
def _lower_weights(
    person: Array,
    query: Array,
    visit: Array,
    time: Array,
    people: Array,
    visits: Array,
    queries: Array,
    site: Array,
    weights: Array,
) -> None:
    for page in range(len(person)):
        now = time[page]
        of_query = queries[query[page] % QUERY_SLOTS]
        _count_page(of_query, now)
        _count_page(site, now)

        is_new = True
        if person[page]:
            of_person = _row_of(people, person[page], now)
            of_visit = _row_of(visits, visit[page], now)
            is_repeat = of_visit[PAGES] > (0 if query[page] else PAGES_WITHOUT_A_QUERY)
            elapsed = max(now - of_visit[LAST_TIME], 0.0)
            _count_page(of_person, now)
            _count_page(of_visit, now)
            if not _is_crowd(of_person, of_visit, of_query, site):
                is_new = now - of_person[FIRST_TIME] < NEW_FOR
                if is_repeat:
                    weights[page] = 1 - 0.5 ** (elapsed / REPEAT_HALF_LIFE)

        if is_new:
            weights[page] = min(weights[page], _room_for_new_visitors(of_query, site))
        column = NEW if is_new else KNOWN
        of_query[column] += weights[page]
        site[column] += weights[page]


@inner_kernel()
def _row_of(table: Array, key: int, now: int) -> Array:
    """The key's row, which it takes over if another has it."""
    row: Array = table[key % SLOTS]
    if row[KEY] != key:
        row[:] = 0
        row[KEY] = key
        row[FIRST_TIME] = now
    return row


@inner_kernel()
def _count_page(row: Array, now: int) -> None:
    if now > row[LAST_TIME]:
        fading = 0.5 ** ((now - row[LAST_TIME]) / DAY)
        for column in range(PAGES, len(row)):
            row[column] *= fading
        row[LAST_TIME] = now
    row[PAGES] += 1


@inner_kernel()
def _is_crowd(of_person: Array, of_visit: Array, of_query: Array, site: Array) -> bool:
    """Whether this id is shared by many, as a default id is. Its pages are then those of unknown visitors.

    That is judged by the other queries, so that nobody becomes a crowd by repeating one. A site may have no others.
    """
    own = of_person[PAGES] - of_visit[PAGES]
    everybodys = site[PAGES] - of_query[PAGES]
    if everybodys < FEWEST_CROWD_PAGES:
        own = of_person[PAGES]
        everybodys = site[PAGES]
    return bool(own > FEWEST_CROWD_PAGES and own > CROWD_SHARE * everybodys)


@inner_kernel()
def _room_for_new_visitors(of_query: Array, site: Array) -> float:
    """How much more weight this query's new visitors may have."""
    if of_query[NEW] < SPARE_PAGES:
        return 1.0
    # A few pages like the query's own stand in for the rest of the site, where there is little else.
    own_share = of_query[NEW] / (of_query[NEW] + of_query[KNOWN])
    new_elsewhere = site[NEW] - of_query[NEW] + SPARE_PAGES * own_share
    known_elsewhere = site[KNOWN] - of_query[KNOWN] + SPARE_PAGES * (1 - own_share)
    new_for_each_known = new_elsewhere / max(known_elsewhere, 1e-9)
    allowed = SPARE_PAGES + TIMES_THE_USUAL * new_for_each_known * (of_query[KNOWN] + 1)
    return float(max(allowed - of_query[NEW], 0.0))
