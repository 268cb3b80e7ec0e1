"""What the gate needs of any model: scores, the features behind them, and how far its data reach."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
import pandas as pd

from ulter.arrays import Array, Salt, combine, uniform
from ulter.errors import DataError
from ulter.logs.log import ClickLog

SKETCH = 256  # impressions that stand for an undated log


class Scorer(Protocol):
    @property
    def features(self) -> list[str]: ...

    @property
    def trained_until(self) -> pd.Timestamp | None:
        """The time of the latest impression that it learnt from; None if that is unknown."""

    def predict(self, frame: Any) -> Array:
        """One score for each row; higher ranks first."""


def as_pandas(frame: Any) -> pd.DataFrame:
    if isinstance(frame, pd.DataFrame):
        return frame
    if not hasattr(frame, "to_pandas"):
        raise DataError("predict needs a data frame, because features are matched by name.")
    return frame.to_pandas()


@dataclass(frozen=True)
class Seen:
    """How far a model's training and tuning data reach, so that the gate can stay beyond it."""

    time: int | None
    hash: float
    sketch: list[int]  # hashes of a sample of the impression ids

    @classmethod
    def of(cls, log: ClickLog) -> "Seen":
        keys = combine(log["key"], Salt.SEEN_SKETCH)
        sketch = np.sort(np.partition(keys, min(SKETCH, len(keys)) - 1)[:SKETCH])
        time = int(log["time"].max()) if "time" in log else None
        return cls(time, float(uniform(log["key"]).max()), sketch.tolist())

    def with_later(self, log: ClickLog) -> "Seen":
        later = Seen.of(log)
        sketch = sorted({*self.sketch, *later.sketch})[:SKETCH]
        return Seen(later.time or self.time, max(self.hash, later.hash), sketch)

    @property
    def until(self) -> pd.Timestamp | None:
        return None if self.time is None else pd.Timestamp(self.time, unit="us", tz="UTC")

    def beyond(self, log: ClickLog) -> Array:
        """Which impressions of `log` come after all of it."""
        if self.time is not None and "time" in log:
            return log["time"] > self.time
        if np.isin(np.array(self.sketch, np.uint64), combine(log["key"], Salt.SEEN_SKETCH)).any():
            return uniform(log["key"]) > self.hash
        return np.ones(log.impressions, bool)
