"""What clicks for other queries say about a result: by how deep the first stage had it, and by the result itself."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.scoring import pair_keys
from ulter.state.correction import Showings
from ulter.state.fading import FadingSums
from ulter.state.feed import PageShown
from ulter.state.signal import MOST_KEYS

BANDS = 8
DEPTH_HALF_LIFE_DAYS = 3.0
# Until they have been tried, results from below the judged depth are taken to be worse than they look, by this share
# of the site's mean relevance. That guess weighs as much as so many clicks.
DEEP_DISCOUNT, DEEP_PRIOR_CLICKS = 0.25, 10.0
# A smaller error, as a share of the same mean, is left to memory. It is mostly noise, and would stop deep results from
# being tried.
TOLERATED_ERROR = 0.2

RESULT_HALF_LIFE_DAYS = 15.0
RESULT_PRIOR_QUERIES = 2.0  # so many well-measured queries make half of a result's effect believed


class Surprises(NamedTuple):
    """How far some showings earned more than was forecast for them.

    A showing counts as far as its score still rested on the prior, so a result that is well known for its query says
    little. `surprise` over `information` estimates the prior's error.
    """

    showings: Showings
    band: Array
    surprise: Array
    information: Array

    @classmethod
    def of(cls, pages: Sequence[PageShown], showings: Showings) -> "Surprises | None":
        """`showings` are those of the pages, in the same order. None if no page has a forecast."""
        forecasts = [page.forecast for page in pages if page.forecast]
        if not forecasts:
            return None
        lengths = [len(page.doc) for page in pages]
        has_forecast = np.repeat([page.forecast is not None for page in pages], lengths)
        showings = showings.where(has_forecast)
        band, relevance, share = map(np.concatenate, zip(*forecasts, strict=True))
        surprise = share * (showings.clicks - showings.exposure * relevance)
        return cls(showings, band, surprise, share**2 * showings.exposure)


class DepthEffects:
    """How much better or worse than the model expects results are, by how deep the first stage had them.

    A model has seen few deep results, and may overrate them all. Memory would find that out one result at a time.
    This finds it out from all queries together. Band 0 is the judged depth, and each further band is twice as deep.
    """

    def __init__(self) -> None:
        self._sums = FadingSums(2, DEPTH_HALF_LIFE_DAYS)
        self._keys = np.arange(1, BANDS + 1, dtype=np.uint64)

    def update(self, found: Surprises) -> None:
        values = np.column_stack([found.surprise, found.information])
        self._sums.add(self._keys[found.band], values, found.showings.time)

    def by_band(self, mean_relevance: float) -> Array:
        surprise, information = self._sums.read(self._keys).T
        strength = DEEP_PRIOR_CLICKS / mean_relevance
        usual = surprise[0] / (information[0] + strength)
        effects = np.zeros(BANDS)
        # A band that has not been tried is taken to be like the one above it.
        guess = -DEEP_DISCOUNT * mean_relevance
        for band in range(1, BANDS):
            beyond_usual = surprise[band] - information[band] * usual
            tolerated = TOLERATED_ERROR * mean_relevance * abs(information[band])
            beyond_usual -= min(max(beyond_usual, -tolerated), tolerated)
            effects[band] = (beyond_usual + strength * guess) / (information[band] + strength)
            guess = effects[band]
        return effects


class ResultEffects:
    """What each result has shown under other queries since the model's weights were trained.

    Training gives a result an effect of its own, which then stands still. This carries it on, and gives new stock one.
    """

    def __init__(self) -> None:
        self._by_result = FadingSums(2, RESULT_HALF_LIFE_DAYS)
        self._by_pair = FadingSums(2, RESULT_HALF_LIFE_DAYS)

    def update(self, found: Surprises, depth_effects: Array) -> None:
        beyond_depth = found.surprise - found.information * depth_effects[found.band]
        values = np.column_stack([beyond_depth, found.information])
        query, doc, _, _, time = found.showings
        self._by_result.add(doc, values, time)
        self._by_pair.add(pair_keys(query, doc), values, time)
        self._by_result.keep_at_most(MOST_KEYS)
        self._by_pair.keep_at_most(MOST_KEYS)

    def read(self, doc: Array, pair: Array, strength: float) -> Array:
        """A query's own clicks are left out, because memory has those. `strength` is memory's."""
        surprise, information = (self._by_result.read(doc) - self._by_pair.read(pair)).T
        # A query's information grows toward `strength` as its result becomes well known.
        evidence = np.maximum(information, 0.0) + RESULT_PRIOR_QUERIES * strength
        return np.asarray(surprise / evidence)
