"""Memory: how far each result stands above the model's guess, across queries and for each query.

    relevance = (clicks + k x prior) / (exposure + k) = prior + exposure / (exposure + k) x residual

The last term is what is stored, so a result with no history gets the prior. The prior is fitted without memory, so no
click is both a feature and its own label. See Oosterhuis and de Rijke, "Robust Generalization and Safe
Query-Specialization in Counterfactual Learning to Rank" (WWW 2021).
"""

import base64

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.logs.candidates import Candidates
from ulter.ranking.effects import Pairs, group_effects, one_hot
from ulter.ranking.model.scoring import Memory, pair_keys

HALF_LIFE_DAYS = 30.0
FEWEST_PEOPLE = 3  # a query that fewer made may be personal
MOST_REMEMBERED = 500_000  # 8 MB when stored


def remember(pairs: Pairs, candidates: Candidates, queries: Array) -> Memory:
    """Only the pairs of these `queries` are stored, but all count toward a result's effect across queries."""
    query, doc = candidates.query[pairs.candidate], candidates.doc[pairs.candidate]
    of_pair, docs = pd.factorize(doc)
    across = group_effects(one_hot(of_pair, len(docs)), pairs)
    storable = np.isin(query, queries)
    own = (pairs.weight * (pairs.residual - across[of_pair]))[storable]

    keys, offsets = np.concatenate([docs, pair_keys(query, doc)[storable]]), np.concatenate([across, own])
    # What is dropped past the cap is what moves scores least, on the results that are shown least.
    worth = offsets**2 * np.concatenate([np.bincount(of_pair, pairs.weight), pairs.weight[storable]])
    kept = np.argsort(-worth, kind="stable")[: min(MOST_REMEMBERED, np.count_nonzero(worth))]
    kept = kept[np.argsort(keys[kept])]
    return Memory(keys=_encoded(keys[kept], "<u8"), offsets=_encoded(offsets[kept], "<f4"))


def _encoded(values: Array, kind: str) -> str:
    return base64.b64encode(values.astype(kind).tobytes()).decode()
