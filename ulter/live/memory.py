"""The champion's memory while it serves: it takes in each click, and gives uncertain results their chance."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel
from ulter.live.effects import BANDS, DepthEffects, ResultEffects, Surprises
from ulter.live.plan import Event, PageServed
from ulter.live.recheck import recheck
from ulter.live.silence import FeedbackFilter
from ulter.live.trend import Trend, changes_in
from ulter.scoring import Lists, list_levels
from ulter.state.correction import Showings
from ulter.state.feed import Feed, Forecast, Outcome, PageShown, Reordered
from ulter.state.state import State
from ulter.state.visitors import VisitorWeights

OPTIMISM = 0.8  # in standard deviations of a result's relevance
BUSY_EXPOSURE = 10.0  # a query explores little until its results have had about this much
LEAST_RELEVANCE, MOST_RELEVANCE = 0.05, 0.9  # the first is a share of the site's mean
# How much of its query's level a result that has not been tried is given. With the whole of it, a query whose shown
# results are poor tries too few others, although it has little to lose.
LEVEL_SHARE = 0.5


class LiveState:
    """One version's state as it follows the events. Threads may score with it while one feeds it."""

    def __init__(
        self,
        state: State,
        judged_depth: int | None,
        trend: Trend,
        result_effects: ResultEffects | None,
    ) -> None:
        self.state = state
        self._result_effects = result_effects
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
        self.parts(lists, np.zeros(1), 0)

    def parts(self, lists: Lists, prior: Array, slots: int) -> tuple[dict[str, Array], Forecast]:
        """For one list: what is added to the prior, by name, and what is then expected. See `PageReader`.

        The bonus for exploration is that of an upper confidence bound, as in EBRank (Yang and others, 2023):

            OPTIMISM x sqrt(log(1 + the list's exposure / BUSY_EXPOSURE)) x the relevance's standard deviation
        """
        settings = self._memory.settings
        keys = self._memory.keys(lists.query, lists.doc)
        band = self._band_ends.searchsorted(lists.first_stage)
        effects = {"depth": self.depth_effects[band]}
        if self._result_effects:
            strength = settings["strength"]
            effects["other queries"] = self._result_effects.read(lists.doc, keys, strength)
        effect = sum(effects.values())
        prior = prior + effect
        added = self.state.added(lists, prior)

        sums = self._memory.sums.read(keys)
        level = list_levels(sums, prior, lists.list_of, settings)[0]
        relevance = sum(added.values(), prior + (settings["level"] + level))
        least = LEAST_RELEVANCE * min(self.mean_relevance, 1)
        found = np.empty((3, len(relevance)))
        _fill_exploration(sums, relevance, level, settings["strength"], least, found)
        chance, bonus, prior_share = found
        if self._trend:
            recent = self._trend.read(keys)
            added["trend"] = changes_in(recent, chance, self.mean_relevance)
            bonus += recheck(relevance + added["trend"] + bonus, recent, slots)

        forecast = Forecast(band, relevance - prior_share * effect, prior_share)
        return {**effects, **added, "exploration": bonus}, forecast


@kernel()
def _fill_exploration(
    sums: Array, relevance: Array, level: float, strength: float, least: float, found: Array
) -> None:
    """`found` is (3, results): each one's relevance as a chance, its bonus, and the prior's share in its score."""
    total_exposure = 0.0
    for row in range(len(relevance)):
        total_exposure += max(sums[row, 1], 0.0)
    optimism = OPTIMISM * math.sqrt(math.log1p(total_exposure / BUSY_EXPOSURE))
    for row in range(len(relevance)):
        evidence = max(sums[row, 1], 0.0) + strength
        chance = min(max(relevance[row], least), MOST_RELEVANCE)
        deviation = math.sqrt(chance * (1 - chance) / (evidence + 1))
        prior_share = strength / evidence
        found[0, row] = chance
        found[1, row] = optimism * deviation - (1 - LEVEL_SHARE) * level * prior_share
        found[2, row] = prior_share


class PageReader:
    """Reads a live state for one page, and keeps the forecast that goes with it.

    Args:
        slots: how many of the list's results the page shows; 0 if that is not known.
    """

    def __init__(self, live: LiveState, slots: int = 0) -> None:
        self._live = live
        self._slots = slots
        self.forecast: Forecast | None = None

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        parts, self.forecast = self._live.parts(lists, scores, self._slots)
        return parts


class LiveMemory:
    """Keeps the latest pages, so that a new version can catch up with those that came after its training."""

    def __init__(self) -> None:
        self.live: LiveState | None = None
        self._feedback = FeedbackFilter()
        self._visitors = VisitorWeights()
        self._depth = DepthEffects()
        self._trend = Trend()
        self._result_effects: ResultEffects | None = None
        self._feed = Feed(None, also=self._take_showings)

    def _take_showings(self, pages: Sequence[PageShown], showings: Showings) -> None:
        surprises = Surprises.of(pages, showings)
        if surprises:
            self._depth.update(surprises)
        if surprises and self._result_effects and self.live:
            self._result_effects.update(surprises, self.live.depth_effects)
        by_query = self.live is None or self.live.state.by_query
        self._trend.update(showings if by_query else showings._replace(query=0 * showings.query))

    def start_result_effects(self, *, are_wanted: bool) -> None:
        """Call it before following new weights, whose training has taken in the effects so far."""
        self._result_effects = ResultEffects() if are_wanted else None

    def follow(self, state: State | None, seen_until: int, judged_depth: int | None) -> None:
        """Feed this state from now on. Under a curve that was not measured, clicks mislead, and it is left alone."""
        if state and state.correction.bias.assumed:
            state = None
        self._feed.move_to(state, after=seen_until)
        live = None
        if state:
            live = LiveState(state, judged_depth, self._trend, self._result_effects)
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
