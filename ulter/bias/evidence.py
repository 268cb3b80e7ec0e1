"""How much evidence a log holds. A weight says what an impression stands for, and adds no evidence."""

import numpy as np
import pandas as pd

from ulter.arrays import Array, combine, first_of
from ulter.logs.log import ClickLog

# An id with this share of the traffic, and this many times the median id's, is not one person.
CROWD_SHARE = 0.1
CROWD_TIMES_MEDIAN = 10


def evidence_scale(weight: Array, hits: Array) -> float:
    """c = sum(w x hits) / sum(w^2 x hits), for arrays of one shape.

    With weights c x w, the weighted hits add up to their effective number (Kish, Survey Sampling, 1965), so
    a formula for plain counts can take them. c is 1 when every impression with a hit has the weight 1.
    """
    weighted = weight.astype(float) * hits
    if not weighted.any():
        return 1 / float(weight.mean())
    return float(weighted.sum() / (weighted @ weight))


def evidence_weights(log: ClickLog) -> Array:
    """The log's weights, scaled so that its weighted clicks count as much as they are worth."""
    return log.weights * (evidence_scale(log.weights, log["clicks"]) if log.is_sampled else 1.0)


def click_excess(log: ClickLog) -> float:
    """How many times likelier the log was to keep an impression with a click than one without; at least 1."""
    clicked = log["clicks"] > 0
    if not log.is_sampled or clicked.all() or not clicked.any():
        return 1.0
    excess = log.weights[~clicked].mean() / log.weights[clicked].mean()
    return max(float(excess), 1.0)


def people(log: ClickLog) -> Array:
    """A key for the person behind each impression; the impression's own key where that is unknown.

    Screening keeps a crowd's id only if it clicks as the rest do, and the gate judges without it as well.
    """
    if "user_id" not in log:
        return log["key"]
    user = pd.factorize(log.users)[0]
    traffic = np.bincount(user)
    outsized = (traffic > CROWD_TIMES_MEDIAN * np.median(traffic)) | (len(traffic) == 1)
    is_crowd = outsized & (traffic > CROWD_SHARE * len(user))
    is_person = (log.users > 0) & ~is_crowd[user]
    return np.where(is_person, log.users, log["key"])


def common_queries(log: ClickLog, queries: Array, fewest_people: int) -> Array:
    """Of each impression's `queries`, the hashes that at least so many people made, and 0 for no query.

    An impression with no user id counts as a person.
    """
    return common_among(log.users, queries, fewest_people)


def common_among(people: Array, queries: Array, fewest_people: int) -> Array:
    """`common_queries`, from the user and the query of each impression."""
    query, distinct = pd.factorize(queries)
    known = people > 0
    query_and_user = combine(queries[known], people[known])
    visit, visits = pd.factorize(query_and_user)
    query_of_visit = query[known][first_of(visit, len(visits))]
    users = np.bincount(query_of_visit, minlength=len(distinct))
    anonymous = np.bincount(query[~known], minlength=len(distinct))
    return np.append(distinct[users + anonymous >= fewest_people], np.uint64(0))
