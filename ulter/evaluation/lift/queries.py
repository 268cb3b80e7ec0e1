"""Which queries gain and lose most. Nothing here decides.

A query's lift d is measured with a variance v, and true lifts vary around their mean m with a variance t. The best
guess is then m + t / (t + v) x (d - m), so that a rare query with a lucky click does not top the list.
"""

import numpy as np
import pandas as pd

from ulter.arrays import TINY, Array
from ulter.bias.evidence import common_queries
from ulter.evaluation.lift.contest import Arena
from ulter.evaluation.verdict import QueryChange
from ulter.logs.log import ClickLog
from ulter.ranks import discounts

LISTED, PAGE_TOP = 10, 5
FEWEST_PEOPLE = 10  # a report is read widely, and a query that fewer made may be personal
MOST_CONSIDERED = 1000  # of the queries that moved most; counting the people behind every query takes seconds


def moved_most(
    arena: Arena, challenger: Array | None, rival: Array | None
) -> tuple[list[QueryChange], list[QueryChange]]:
    """The winners and the losers, each from the largest change down."""
    window, log = arena.window, arena.log
    if not log.queries.any():
        return [], []
    by_rank = discounts(window.longest, arena.k)
    before, after = window.placed(rival, by_rank), window.placed(challenger, by_rank)
    relevance, moved = window.relevance(arena.curve), window.traffic * (after - before)
    first_item = log.items.offsets[:-1]
    of_list, queries = pd.factorize(log.candidates.query[log.items.candidate[first_item]])
    of_item, searches = of_list[window.list_of], np.bincount(of_list, window.list_traffic)
    lift = np.bincount(of_item, moved * relevance) / searches
    noise = np.bincount(of_item, moved**2 * window.noise(arena.curve)) / searches**2

    mean = np.average(lift, weights=searches)
    spread = np.average((lift - mean) ** 2 - noise, weights=searches**2)
    if spread <= 0:  # queries differ by no more than noise, so every one would tie at the mean
        return [], []
    shrunk = mean + spread / (spread + noise + TINY) * (lift - mean)
    doubt = np.sqrt(spread * noise / (spread + noise + TINY))  # of `shrunk`
    usual = max((window.traffic * before) @ relevance / searches.sum(), TINY)

    def described(query: int) -> QueryChange:
        lists = np.flatnonzero(of_list == query)
        busiest = lists[window.list_traffic[lists].argmax()]
        items = np.arange(*log.items.offsets[busiest : busiest + 2])
        items = items[window.judged[items]]
        docs = log.candidates.ids(log.items.candidate[items], "doc_id").to_numpy()
        orders = (window.logged_order if scores is None else scores for scores in (rival, challenger))
        pages = (docs[np.argsort(-order[items], kind="stable")][:PAGE_TOP].tolist() for order in orders)
        text = log.candidates.ids(log.items.candidate[items[:1]], "query_id").iloc[0]
        return QueryChange(text, round(searches[query]), float(shrunk[query] / usual), *pages)

    def top(sign: int) -> list[QueryChange]:
        chosen = np.flatnonzero((queries > 0) & (noise > 0) & (sign * shrunk > doubt) & (sign * lift > 0))
        chosen = chosen[np.argsort(-sign * shrunk[chosen], kind="stable")][:MOST_CONSIDERED]
        return [described(query) for query in chosen[_may_be_named(queries[chosen], arena.judged)][:LISTED]]

    return top(1), top(-1)


def _may_be_named(queries: Array, log: ClickLog) -> Array:
    if not len(queries):
        return np.zeros(0, bool)
    whole = log.whole
    asked = whole.select(pd.Series(whole.queries, copy=False).isin(queries).to_numpy())
    return np.isin(queries, common_queries(asked, FEWEST_PEOPLE))
