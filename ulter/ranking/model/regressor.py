"""A team's own regressor, trained on ulter's corrected relevance."""

from copy import deepcopy
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.bias.label import Label
from ulter.errors import DataError
from ulter.ranking.dataset import Dataset
from ulter.ranking.model.scorer import Seen, as_pandas
from ulter.ranking.preparation import Preparation
from ulter.scoring import FormScorer


class Regressor(Protocol):
    def fit(self, X: Any, y: Any, sample_weight: Any = None) -> Any: ...

    def predict(self, X: Any) -> Any: ...


@dataclass(frozen=True, eq=False)
class RegressorRanker:
    """A fitted `regressor` behind ulter's feature preparation. It reads features alone; store it as a pickle."""

    regressor: Regressor
    preparation: Preparation
    label: Label
    seen: Seen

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

    @property
    def learner(self) -> str:
        return type(self.regressor).__name__

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(item["feature"] for item in self.preparation.inputs))

    @property
    def trained_until(self) -> pd.Timestamp | None:
        return self.seen.until

    def predict(self, frame: Any) -> Array:
        reader = FormScorer({"inputs": self.preparation.inputs})
        try:
            matrix = reader.inputs(reader.read(as_pandas(frame)))
        except ValueError as error:
            raise DataError(str(error)) from error
        return np.asarray(self.regressor.predict(self.preparation.transform(matrix)), float).ravel()
