"""Which queries gain and lose most. Nothing here decides.

Among hundreds of queries some always seem to lose by chance. So a query is named only if it passes the procedure of
Benjamini and Hochberg (1995), which bounds the share of those named that are there by chance.
"""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import TINY, Array
from ulter.bias.bias import Z95
from ulter.bias.evidence import common_queries
from ulter.evaluation.lift.estimator import LiftEstimator
from ulter.evaluation.orders import Order
from ulter.evaluation.verdict import QueryChange
from ulter.logs.log import ClickLog
from ulter.ranks import discounts

LISTED = 10
PAGE_TOP = 5
FEWEST_PEOPLE = 10  # a report is read widely, and a query that fewer made may be personal
# In the holdout; fewer can show nothing, and would only raise the bar for the others.
FEWEST_SEARCHES = 10
FALSE_SHARE = 0.1
# Of the queries that moved most; counting the people behind every query takes seconds.
MOST_CONSIDERED = 1000


def moved_most(
    estimator: LiftEstimator, challenger: Order, rival: Order
) -> tuple[list[QueryChange], list[QueryChange]]:
    """The winners and the losers, each from the largest sure change down."""
    window = estimator.window
    log = estimator.log
    if not log.queries.any():
        return [], []
    by_rank = discounts(window.longest, estimator.k)
    before = rival.placed(window, by_rank)
    after = challenger.placed(window, by_rank)
    moved = window.traffic * (after - before)

    first_item = log.items.offsets[:-1]
    query_of_list, queries = pd.factorize(log.candidates.query[log.items.candidate[first_item]])
    query_of_item = query_of_list[window.list_of]
    searches = np.bincount(query_of_list, window.list_traffic)
    usual = max(window.worth(before, estimator.curve) / searches.sum(), TINY)
    gain = np.bincount(query_of_item, moved * window.relevance(estimator.curve))
    variance = np.bincount(query_of_item, moved**2 * window.noise(estimator.curve))
    change = gain / searches / usual
    error = np.sqrt(variance) / searches / usual
    tested = np.flatnonzero((queries > 0) & (error > 0) & (searches >= FEWEST_SEARCHES))
    if not len(tested):
        return [], []

    def top_of_page(items: Array, order: Order) -> list[str]:
        best_first = items[np.argsort(-order.scores(window)[items], kind="stable")]
        top = log.items.candidate[best_first[:PAGE_TOP]]
        return list(log.candidates.ids(top, "doc_id"))

    def described(query: int) -> QueryChange:
        lists = np.flatnonzero(query_of_list == query)
        busiest = lists[window.list_traffic[lists].argmax()]
        items = np.arange(log.items.offsets[busiest], log.items.offsets[busiest + 1])
        items = items[window.judged[items]]
        example = log.items.candidate[items[:1]]
        return QueryChange(
            query=log.candidates.ids(example, "query_id").iloc[0],
            searches=round(searches[query]),
            change=float(change[query]),
            low=float(change[query] - Z95 * error[query]),
            high=float(change[query] + Z95 * error[query]),
            before=top_of_page(items, rival),
            after=top_of_page(items, challenger),
        )

    def named(sign: int) -> list[QueryChange]:
        size = sign * change[tested]
        doubt = error[tested]
        is_found = stats.false_discovery_control(stats.norm.sf(size / doubt)) < FALSE_SHARE
        sure_size = size - Z95 * doubt
        ranked = np.argsort(-sure_size, kind="stable")
        is_sure = is_found & (sure_size > 0)
        chosen = tested[ranked[is_sure[ranked]]][:MOST_CONSIDERED]
        chosen = chosen[_may_be_named(queries[chosen], estimator.judged)]
        return [described(query) for query in chosen[:LISTED]]

    return named(1), named(-1)


def _may_be_named(queries: Array, log: ClickLog) -> Array:
    """For each query, whether so many people made it that it cannot be personal."""
    if not len(queries):
        return np.zeros(0, bool)
    whole = log.whole
    is_asked = pd.Series(whole.queries, copy=False).isin(queries)
    asked = whole.select(is_asked.to_numpy())
    return np.isin(queries, common_queries(asked, asked.queries, FEWEST_PEOPLE))
