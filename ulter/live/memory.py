"""The champion's memory while it serves: it takes in each click, and gives uncertain results their chance."""

from collections.abc import Iterable, Sequence

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
from ulter.live.plan import Event, PageServed
from ulter.live.silence import FeedbackFilter
from ulter.live.trend import Trend
from ulter.scoring import Lists, list_levels
from ulter.state.correction import Showings
from ulter.state.fading import FadingSums
from ulter.state.feed import Feed, Forecast, Outcome, PageShown, Reordered
from ulter.state.state import State
from ulter.state.visitors import VisitorWeights

OPTIMISM = 0.8  # in standard deviations of a result's relevance
BUSY_EXPOSURE = 10.0  # a query explores little until its results have had about this much
LEAST_RELEVANCE, MOST_RELEVANCE = 0.05, 0.9  # the first is a share of the site's mean

BANDS = 8
DEPTH_HALF_LIFE_DAYS = 3.0
# Until they have been tried, results from below the judged depth are taken to be worse than they look, by this share
# of the site's mean relevance. That guess weighs as much as so many clicks.
DEEP_DISCOUNT, DEEP_PRIOR_CLICKS = 0.25, 10.0


class DepthEffects:
    """How much better or worse than the model expects results are, by how deep the first stage had them.

    A model has seen few deep results, and may overrate them all. Memory would find that out one result at a time.
    This finds it out from all queries together. Band 0 is the judged depth, and each further band is twice as deep.
    """

    def __init__(self) -> None:
        self._sums = FadingSums(2, DEPTH_HALF_LIFE_DAYS)
        self._keys = np.arange(1, BANDS + 1, dtype=np.uint64)

    def update(self, pages: Sequence[PageShown], showings: Showings) -> None:
        """A result counts as far as its score still rests on the prior, so one that is well known says little."""
        lengths = [len(page.doc) for page in pages]
        forecasts = [page.forecast for page in pages if page.forecast]
        if not forecasts:
            return
        showings = showings.where(np.repeat([page.forecast is not None for page in pages], lengths))
        band, relevance, share = map(np.concatenate, zip(*forecasts, strict=True))
        surprise = share * (showings.clicks - showings.exposure * relevance)
        information = share**2 * showings.exposure
        self._sums.add(self._keys[band], np.column_stack([surprise, information]), showings.time)

    def by_band(self, mean_relevance: float) -> Array:
        surprise, information = self._sums.read(self._keys).T
        strength = DEEP_PRIOR_CLICKS / mean_relevance
        usual = surprise[0] / (information[0] + strength)
        effects = np.zeros(BANDS)
        # A band that has not been tried is taken to be like the one above it.
        guess = -DEEP_DISCOUNT * mean_relevance
        for band in range(1, BANDS):
            beyond_usual = surprise[band] - information[band] * usual
            guess = effects[band] = (beyond_usual + strength * guess) / (
                information[band] + strength
            )
        return effects


class LiveState:
    """One version's state as it follows the events. Threads may score with it while one feeds it."""

    def __init__(self, state: State, judged_depth: int | None, trend: Trend) -> None:
        self.state = state
        # Sums of money are far noisier than counts, and would show changes that are not there.
        self._trend = None if state.correction.label.value else trend
        # The last rank of each band but the deepest.
        self._band_ends = (judged_depth or np.inf) * 2.0 ** np.arange(BANDS - 1)
        self._memory = state.signals[0]
        clicks, exposure = self._memory.sums.items()[1].sum(axis=0)
        self.mean_relevance = max(float(clicks), 1.0) / max(float(exposure), 1.0)
        self.depth_effects = DepthEffects().by_band(self.mean_relevance)

    def warm_up(self) -> None:
        """Score a made-up list, so that no request waits for Numba to compile."""
        ids = np.ones(1, np.uint64)
        lists = Lists(
            (),
            np.zeros((1, 0)),
            {},
            np.zeros(1, np.intp),
            doc=ids,
            query=ids,
            first_stage=np.ones(1),
        )
        self.parts(lists, np.zeros(1))

    def parts(self, lists: Lists, prior: Array) -> tuple[dict[str, Array], Forecast]:
        """For one list: what is added to the prior, by name, and what is then expected.

        The bonus for exploration is that of an upper confidence bound, as in EBRank (Yang and others, 2023):

            OPTIMISM x sqrt(log(1 + the list's exposure / BUSY_EXPOSURE)) x the relevance's standard deviation
        """
        ranks = lists.first_stage
        band = self._band_ends.searchsorted(ranks)
        depth_effect = self.depth_effects[band]
        prior = prior + depth_effect
        added = self.state.added(lists, prior)

        settings = self._memory.settings
        keys = self._memory.keys(lists.query, lists.doc)
        sums = self._memory.sums.read(keys)
        level = settings["level"] + list_levels(sums, prior, lists.list_of, settings)[0]
        relevance = sum(added.values(), prior + level)
        least = LEAST_RELEVANCE * min(self.mean_relevance, 1)
        chance, bonus, prior_share = _exploration(sums, relevance, settings["strength"], least)
        if self._trend:
            added["trend"] = self._trend.read(keys, chance, self.mean_relevance)

        forecast = Forecast(band, relevance - prior_share * depth_effect, prior_share)
        return {"depth": depth_effect, **added, "exploration": bonus}, forecast


@kernel()
def _exploration(
    sums: Array, relevance: Array, strength: float, least: float
) -> tuple[Array, Array, Array]:
    """For each result: its relevance as a chance, its bonus, and the prior's share in its score."""
    exposure = np.maximum(sums[:, 1], 0.0)
    evidence = exposure + strength
    chance = np.minimum(np.maximum(relevance, least), MOST_RELEVANCE)
    deviation = np.sqrt(chance * (1 - chance) / (evidence + 1))
    bonus = OPTIMISM * np.sqrt(np.log1p(exposure.sum() / BUSY_EXPOSURE)) * deviation
    return chance, bonus, strength / evidence


class PageReader:
    """Reads a live state for one page, and keeps the forecast that goes with it."""

    def __init__(self, live: LiveState) -> None:
        self._live = live
        self.forecast: Forecast | None = None

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        parts, self.forecast = self._live.parts(lists, scores)
        return parts


class LiveMemory:
    """Keeps the latest pages, so that a new version can catch up with those that came after its training."""

    def __init__(self) -> None:
        self.live: LiveState | None = None
        self._feedback = FeedbackFilter()
        self._visitors = VisitorWeights()
        self._depth = DepthEffects()
        self._trend = Trend()
        self._feed = Feed(None, also=self._take_showings)

    def _take_showings(self, pages: Sequence[PageShown], showings: Showings) -> None:
        self._depth.update(pages, showings)
        by_query = self.live is None or self.live.state.by_query
        self._trend.update(showings if by_query else showings._replace(query=0 * showings.query))

    def follow(self, state: State | None, seen_until: int, judged_depth: int | None) -> None:
        """Feed this state from now on. Under a curve that was not measured, clicks mislead, and it is left alone."""
        if state and state.correction.bias.assumed:
            state = None
        self._feed.move_to(state, after=seen_until)
        live = LiveState(state, judged_depth, self._trend) if state else None
        if live:
            live.depth_effects = self._depth.by_band(live.mean_relevance)
            live.warm_up()
        self.live = live

    def take(self, events: Iterable[Event]) -> None:
        passed = self._feedback.passed(events)
        weights = iter(self._weights([event for event in passed if isinstance(event, PageServed)]))
        weighed: list[PageShown | Outcome | Reordered] = [
            event.shown._replace(weight=next(weights)) if isinstance(event, PageServed) else event
            for event in passed
        ]
        self._feed.take(weighed)
        if self.live:
            self.live.depth_effects = self._depth.by_band(self.live.mean_relevance)

    def _weights(self, pages: list[PageServed]) -> list[float]:
        person = np.array([page.person for page in pages], np.uint64)
        query = np.array([page.shown.query for page in pages], np.uint64)
        time = np.array([page.shown.time for page in pages], np.int64)
        return list(self._visitors.of(person, query, time).tolist())
