"""Judge a model whose memory follows the clicks: score each page from what came before it.

Such a model has remembered the holdout, so its stored scores would flatter it there. The holdout is cut into steps,
usually days, and each step is scored by the model as it would have been when that step began. Every click is then
judged before it is learnt from. This is progressive validation (Blum, Kalai and Langford, COLT 1999).
"""

import math
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.scorer import Scorer, Seen
from ulter.sources.schema import DAY

MOST_STEPS = 7
MOST_ITEMS = 700_000  # over all steps; each step scores its lists afresh


def step_starts(holdout: ClickLog) -> Array:
    """The moment at which each step begins. They are a day or more apart, as in a nightly run."""
    moments = holdout.moments
    steps = min(MOST_STEPS, MOST_ITEMS // len(holdout.items.candidate))
    if "time" in holdout:
        steps = min(steps, math.ceil(np.ptp(moments) / DAY))
    if holdout.explores:
        steps = 1  # a list needs all its days to have shown the results from below the page
    starts = np.linspace(moments.min(), moments.max(), max(steps, 1), endpoint=False).astype(
        moments.dtype
    )
    starts[0] = moments.min()  # exactly, whatever floats have made of it
    return starts


@dataclass(frozen=True, eq=False)
class Policy:
    """A ranker, and the events from which its memory at any earlier moment can be rebuilt.

    Attributes:
        seen: how far its weights reach. The holdout must lie beyond that.
        as_fitted: the ranker before it remembered anything later, if that is at hand. It saves a pass over the log.
    """

    ranker: Ranker
    events: ClickLog
    seen: Seen
    as_fitted: Ranker | None = None
    _by_moment: dict[float, Ranker] = field(default_factory=dict)

    @classmethod
    def of(
        cls, scorer: Scorer | None, events: ClickLog, as_fitted: Ranker | None = None
    ) -> "Policy | None":
        """None if its memory ends where its weights do, or if the log begins too late to rebuild it."""
        model = scorer.ranker if scorer else None
        if model is None or model.fitted_on in (None, model.seen):
            return None
        assert model.fitted_on is not None
        if model.fitted_on.beyond(events).all():
            return None
        return cls(model, events, model.fitted_on, as_fitted)

    @property
    def trained_until(self) -> pd.Timestamp | None:
        return self.seen.until

    @cached_property
    def _before_later_events(self) -> Ranker:
        return self.as_fitted or self.ranker.with_memory_of(
            self.events.select(~self.seen.beyond(self.events))
        )

    @cached_property
    def _later_events(self) -> ClickLog:
        """Those that its memory has taken in, and its weights have not."""
        assert self.ranker.seen is not None
        return self.events.select(
            self.seen.beyond(self.events) & ~self.ranker.seen.beyond(self.events)
        )

    def at(self, moment: float) -> Ranker:
        """The ranker, remembering only what had happened before this moment."""
        if moment not in self._by_moment:
            self._by_moment[moment] = self._before_later_events.remember(
                self._later_events.before(moment)
            )
        return self._by_moment[moment]

    def score_items(
        self, log: ClickLog, starts: Array, depth: int | None, personal: Array | None = None
    ) -> Array:
        """For a log `by_logged_order`. If that was not cut into these steps, all of it is scored as the first is."""
        if "step" not in log:
            return self.at(starts[0]).score_items(log, depth, personal=personal)
        scores = np.empty(len(log.items.candidate))
        for step in np.unique(log["step"]):
            part = log.select(log["step"] == step)
            items = log.items_of(part)
            own = None if personal is None else personal[items]
            scores[items] = self.at(starts[int(step)]).score_items(part, depth, personal=own)
        return scores
