"""Memory: each result's own clicks for each query. `scoring.remembered` has the formula."""

import numpy as np

from ulter.arrays import Array
from ulter.scoring import Lists, pair_keys, remembered
from ulter.state.signal import Signal


class Memory(Signal):
    """Its settings are `half_life_days`, and the `strength` and `level` of the formula."""

    name = "memory"

    def keys(self, query: Array, doc: Array) -> Array:
        return np.asarray(pair_keys(query, doc))

    def read(self, lists: Lists, scores: Array) -> Array:
        sums = self.sums.read(self.keys(lists.query, lists.doc))
        return np.asarray(remembered(sums, scores, lists.list_of, self.settings))
