"""Layouts: which of a Bias's curves serves each impression."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.logs.log import ClickLog
from ulter.sources.schema import normalise

POOLED = "(all)"
MOST_LAYOUTS = 50  # each costs a fit, and a table in the stored curve


class Layouts(NamedTuple):
    """The values of the column `by` that have a curve of their own. The first name is the pooled curve's."""

    by: str | None = None
    names: Sequence[str] = (POOLED,)

    @classmethod
    def busiest(cls, log: ClickLog, by: str | None) -> "Layouts":
        """Rare and missing values stay pooled."""
        if by is None:
            return cls()
        codes, names = log.segment(by)
        traffic = np.bincount(codes, minlength=len(names))
        traffic[np.array(names) == ""] = 0
        busiest_first = np.argsort(-traffic, kind="stable")
        count = min(np.count_nonzero(traffic), MOST_LAYOUTS)
        own = np.sort(busiest_first[:count])
        return cls(normalise(by), [POOLED, *(names[code] for code in own)])

    def of(self, log: ClickLog) -> Array:
        """Each impression's place in `names`."""
        if self.by not in log.labels:
            return np.zeros(log.impressions, np.int32)
        codes, values = log.segment(self.by)
        return self.named(values)[codes]

    def named(self, values: Sequence[str]) -> Array:
        """The place in `names` for each of these values of the column."""
        places = {name: place for place, name in enumerate(self.names) if place}
        return np.array([places.get(value, 0) for value in values], np.int32)
