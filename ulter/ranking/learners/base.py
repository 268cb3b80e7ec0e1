"""What a learner is. Each module beside this one is a `Learner`."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

from ulter.arrays import Array
from ulter.ranking.dataset import Dataset
from ulter.ranking.learners.boosting import Booster
from ulter.ranking.model.form import Setting
from ulter.ranking.svm.shards import Placement, on_threads


@dataclass(frozen=True)
class FittedModel:
    """A weight for each of `Dataset.X`'s columns, and perhaps trees on its `raw()` inputs to add."""

    coef: Array
    booster: Booster | None = None
    gap: float | None = None  # the solver's duality gap

    def scores(self, data: Dataset) -> Array:
        scores = data.linear_scores(self.coef)
        return scores + self.booster.scores(data) if self.booster else scores


@dataclass(frozen=True)
class Options:
    """What every learner is given besides its data and its settings."""

    # What the user has set, and tuning must leave alone.
    fixed: Setting = field(default_factory=dict)
    seed: int = 0
    start: Array | None = None  # weights to begin from; they change the work, not the optimum
    placement: Placement = on_threads


class Learner(Protocol):
    """A way to fit a model: the settings to try, and a fit for each."""

    def settings(self, options: Options, chosen: Mapping[str, Setting]) -> list[Setting]:
        """What tuning should try. `chosen` holds the setting of each learner that was tuned before this one."""

    def fits(
        self, data: Dataset, settings: Sequence[Setting], options: Options
    ) -> Iterator[FittedModel]:
        """One fit for each setting, in order, so that each can start from the last."""
