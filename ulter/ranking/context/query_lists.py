"""Merge a query's pages, so that each result is compared with all that the query has shown."""

import numpy as np
import pandas as pd

from ulter.arrays import TINY, Array, first_of, offsets_of
from ulter.bias.feedback import Feedback
from ulter.logs.candidates import Candidates

# Where features are logged with every page, a busy query has no end of candidates. Samples take whole lists.
LONGEST_LIST = 300


def by_query(feedback: Feedback, candidates: Candidates) -> Feedback:
    """One item for each query and candidate. A query's items are dealt at random into as few lists as hold them.

    The result has no `weights`, since those compare the results of one page.
    """
    query_of_list, queries = pd.factorize(feedback.unit, sort=True)
    query_of_item = query_of_list[feedback.list_of]
    merged, distinct = pd.factorize(query_of_item * len(candidates) + feedback.candidate)
    first = first_of(merged, len(distinct))
    query = query_of_item[first]

    # By hash, so that the order of the log's files changes nothing.
    by_hash = np.lexsort((candidates.key[feedback.candidate[first]], query))
    sizes = np.bincount(query)
    lists = -(-sizes // LONGEST_LIST)
    place_in_query = np.arange(len(query)) - np.repeat(offsets_of(sizes)[:-1], sizes)
    list_of = np.repeat(offsets_of(lists)[:-1], sizes) + place_in_query % np.repeat(lists, sizes)
    order = by_hash[np.argsort(list_of, kind="stable")]

    def total(values: Array) -> Array:
        return np.bincount(merged, values)[order]

    exposure = total(feedback.exposure)

    def mean(values: Array) -> Array:
        weighted = total(feedback.exposure * values)
        return np.asarray(weighted / np.maximum(exposure, TINY), np.float32)

    return Feedback(
        candidate=feedback.candidate[first[order]],
        labels=total(feedback.labels).astype(np.float32),
        exposure=exposure.astype(np.float32),
        relevance=mean(feedback.relevance),
        depth=mean(feedback.depth),
        rank=feedback.rank[first[order]],
        weights={},
        offsets=offsets_of(np.bincount(list_of)),
        impressions=np.repeat(np.bincount(query_of_list, feedback.impressions) / lists, lists),
        unit=np.repeat(queries, lists),
    )
