"""A team's own regressor, trained on ulter's corrected relevance."""

from copy import deepcopy
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np

from ulter.bias.label import CLICKS, Label
from ulter.ranking.dataset import Dataset
from ulter.ranking.model.scorer import Scorer, Seen
from ulter.ranking.preparation import Preparation
from ulter.scoring import InputBuilder, Lists, Schema, Scores, StateReader


class Regressor(Protocol):
    """Anything that is fitted as scikit-learn's regressors are."""

    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any: ...

    def predict(self, X: Any) -> Any: ...


@dataclass(frozen=True, eq=False)
class RegressorRanker(Scorer):
    """A fitted `regressor` behind ulter's feature preparation. It reads features alone; store it as a pickle."""

    regressor: Regressor
    preparation: Preparation
    label: Label = CLICKS
    seen: Seen | None = None

    @classmethod
    def fit(
        cls, regressor: Regressor, data: Dataset, label: Label, seen: Seen
    ) -> "RegressorRanker":
        """A copy of `regressor` learns relevance, centred within each list, from scaled features with no gaps."""
        fitted = deepcopy(regressor)
        fitted.fit(data.X, data.target, sample_weight=data.confidence / data.confidence.mean())
        return cls(fitted, data.preparation, label, seen)

    def __repr__(self) -> str:
        return f"RegressorRanker({self.learner}, {len(self.features)} features)"

    @cached_property
    def learner(self) -> str:  # type: ignore[override]
        return type(self.regressor).__name__

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(item["feature"] for item in self.preparation.inputs))

    @property
    def schema(self) -> Schema:
        return InputBuilder(self.preparation.inputs).schema

    def score_parts(self, lists: Lists, state: StateReader | None = None) -> Scores:
        matrix = InputBuilder(self.preparation.inputs).matrix(lists)
        scores = self.regressor.predict(self.preparation.transform(matrix))
        return Scores(np.asarray(scores, float).ravel(), {})
