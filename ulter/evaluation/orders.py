"""The orders that the gate compares: a model's, the logged one, and the first stage's."""

from dataclasses import dataclass, field
from functools import cached_property

import numpy as np

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.evaluation.lift.window import Window
from ulter.evaluation.policy import Policy
from ulter.features.first_stage import first_stage_ranks
from ulter.logs.log import ClickLog
from ulter.ranking.model.scorer import Scorer
from ulter.ranking.personal.replay import effects_on_items

LOGGED = "the logged order"
FIRST_STAGE = "the first stage"


@dataclass(frozen=True, eq=False)
class Order:
    """A way to order the results of any window. With no `model` it is the logged order."""

    name: str  # as messages call it
    model: Scorer | None = None
    # How many of the first stage's results the model may move; all by default.
    depth: int | None = None
    # What the visitors have done, if the model is served with that. It counts in a window whose pages are apart.
    visitors: ClickLog | None = None
    _scores: dict[Window, Array] = field(default_factory=dict)
    _ranks: dict[Window, Array] = field(default_factory=dict)

    def scores(self, window: Window) -> Array:
        """One for each of the window's items; higher ranks first."""
        if window not in self._scores:
            try:
                self._scores[window] = self._score(window)
            except DataError as error:
                raise DataError(f"{self.name.capitalize()} cannot be judged. {error}") from error
        return self._scores[window]

    def ranks(self, window: Window) -> Array:
        """`Window.ranks` for this order. The gate weighs an order in many ways, so it is sorted only once."""
        if window not in self._ranks:
            self._ranks[window] = window.ranks(self.scores(window))
        return self._ranks[window]

    def placed(self, window: Window, by_rank: Array) -> Array:
        """What each item gets from its rank in this order."""
        return window.placed_at(self.ranks(window), by_rank)

    def placed_in_part(self, part: Window, whole: Window, by_rank: Array) -> Array:
        """The same for a `Window.part`, which is not scored again."""
        items = whole.log.items_of(part.log)
        if whole.log.explores:  # a part may then show only some of a list's results
            return part.placed(self.scores(whole)[items], by_rank)
        return part.placed_at(self.ranks(whole).take(items, axis=0), by_rank)

    def _score(self, window: Window) -> Array:
        if self.model is None:
            return window.logged_order
        return self.model.score_items(window.log, self.depth, personal=self._personal(window.log))

    def _personal(self, log: ClickLog) -> Array | None:
        ranker = self.model.ranker if self.model else None
        if self.visitors is None or "apart" not in log or not (ranker and ranker.tastes):
            return None
        return effects_on_items(ranker.tastes, self.visitors, log)


@dataclass(frozen=True, eq=False, kw_only=True)
class PolicyOrder(Order):
    """The order of a model whose memory has taken in the holdout. Each step is scored from what came before it."""

    policy: Policy
    step_starts: Array

    @cached_property
    def as_stored(self) -> Order:
        """With all that it remembers, as it will be served."""
        return Order(self.name, self.model, self.depth)

    def _score(self, window: Window) -> Array:
        personal = self._personal(window.log)
        return self.policy.score_items(window.log, self.step_starts, self.depth, personal)


class FirstStage(Order):
    """The order that the reranker was given. A result whose place there is unknown keeps its logged one."""

    def _score(self, window: Window) -> Array:
        ranks = first_stage_ranks(window.log)
        return np.where(np.isnan(ranks), window.logged_order, -ranks)
