"""Notice a feature that has shifted or gone missing, by setting the latest requests against earlier ones."""

import math
from collections import deque
from collections.abc import Collection, Mapping
from itertools import chain, islice
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array

RECENT_PAGES = 60
FEWEST_USUAL_PAGES, MOST_USUAL_PAGES = 60, 500
MOST_FIELDS = 200  # that are followed, beside those that a model reads
LOOK_EVERY = 30  # sampled pages
USUAL_RANGE = (0.02, 0.98)  # of the pages' means; the recent median must leave it
MARGIN = 0.1  # of that range's width
MORE_MISSING = 0.3  # of the results
ABSENT = (math.nan, 1.0)

# Of one field on one page: its mean, and the share of results that lack it.
Summary = tuple[float, float]


class UsualRange(NamedTuple):
    """What one field was like on so many `pages`. `low` and `high` are NaN if too few of them had a number."""

    pages: int
    missing: float
    low: float
    high: float

    @classmethod
    def of(cls, summaries: list[Summary]) -> "UsualRange":
        means, missing = _columns(summaries)
        means = _finite(means)
        low = high = math.nan
        if len(means) >= FEWEST_USUAL_PAGES / 2:
            low, high = (_quantile(means, share) for share in USUAL_RANGE)
        return cls(len(summaries), float(missing.mean()), low, high)


class FeatureWatch:
    """`alerts` has a sentence for each feature that is amiss. What is usual for it stands still until it is back."""

    def __init__(self) -> None:
        self.alerts: dict[str, str] = {}
        self.usual: dict[str, list[Summary]] = {}
        self._ranges: dict[str, UsualRange] = {}
        self._recent: deque[Mapping[str, Summary]] = deque()
        self._pages = 0

    def take(self, page: Mapping[str, Summary], watched: Collection[str]) -> None:
        """`watched` are the features that a model reads. A caller's other fields may do as they like."""
        self._recent.append(page)
        self._pages += 1
        if len(self._recent) <= RECENT_PAGES:
            return
        oldest = self._recent.popleft()
        # Other fields are followed too, so that what is usual is known by the time that a model reads them.
        followed = {*watched, *self.usual}
        followed.update(islice(oldest, max(MOST_FIELDS - len(followed), 0)))
        for name in followed:
            if name not in self.alerts:
                usual = self.usual.setdefault(name, [])
                usual.append(oldest.get(name, ABSENT))
                if len(usual) > MOST_USUAL_PAGES:
                    del usual[::2]  # so a few old pages stay, and a daily cycle is usual
        if self._pages % LOOK_EVERY == 0:
            found = {name: self._alert(name) for name in watched}
            self.alerts = {name: alert for name, alert in found.items() if alert}

    def accept(self) -> None:
        """Take the features as they are now to be usual."""
        for name in self.alerts:
            del self.usual[name]
            self._ranges.pop(name, None)
        self.alerts = {}

    def _alert(self, name: str) -> str | None:
        if len(self.usual.get(name, ())) < FEWEST_USUAL_PAGES:
            return None
        usual = self._usual_range(name)
        means, missing = _columns([page.get(name, ABSENT) for page in self._recent])
        # An alert ends on less than it begins on, so that it does not come and go.
        slack = 0.5 if name in self.alerts else 1.0
        if missing.mean() > usual.missing + slack * MORE_MISSING:
            return (
                f"The feature {name} is missing from {missing.mean():.0%} of results, and used to be missing from "
                f"{usual.missing:.0%}."
            )
        means = _finite(means)
        low, high = usual.low, usual.high
        if math.isnan(low) or len(means) < RECENT_PAGES / 2:
            return None
        margin = slack * MARGIN * (high - low) + 1e-6 * abs(high)
        now = _quantile(means, 0.5)
        if low - margin <= now <= high + margin:
            return None
        return f"The feature {name} has shifted: it is now about {now:,.4g}, and used to be {low:,.4g} to {high:,.4g}."

    def _usual_range(self, name: str) -> UsualRange:
        """It is slow to work out, so it stands until the number of usual pages has changed by a third."""
        summaries = self.usual[name]
        known = self._ranges.get(name)
        if known is None or abs(len(summaries) - known.pages) > known.pages / 3:
            known = self._ranges[name] = UsualRange.of(summaries)
        return known


def _columns(summaries: list[Summary]) -> Array:
    """Their means, and their missing shares. NumPy is slow to read a list of pairs by itself."""
    return np.fromiter(chain.from_iterable(summaries), float).reshape(-1, 2).T


def _finite(values: Array) -> Array:
    """In rising order."""
    return np.sort(values[np.isfinite(values)])


def _quantile(rising: Array, share: float) -> float:
    return float(rising[round(share * (len(rising) - 1))])
