"""Ranker: a trained model that scores, saves and loads."""

import json
import os
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array, blocks, combine, uniform
from ulter.bias.label import Label
from ulter.errors import DataError, require_format
from ulter.logs.candidates import Candidates
from ulter.logs.log import ClickLog
from ulter.ranking.model import scoring
from ulter.ranking.model.forest import add_trees
from ulter.ranking.preparation import input_matrix
from ulter.sources.schema import normalise

FORMAT_VERSION = 1
SKETCH = 256


@dataclass(frozen=True)
class Seen:
    """How far a model's training and tuning data reach, so that the gate can stay beyond it."""

    time: int | None
    hash: float
    sketch: list[int]  # hashes of a sample of the impression ids

    @classmethod
    def of(cls, log: ClickLog) -> "Seen":
        keys = combine(log["key"], 3)
        sketch = np.sort(np.partition(keys, min(SKETCH, len(keys)) - 1)[:SKETCH])
        time = int(log["time"].max()) if "time" in log else None
        return cls(time, float(uniform(log["key"]).max()), sketch.tolist())

    def beyond(self, log: ClickLog) -> Array:
        """Which impressions of `log` come after all of it."""
        if self.time is not None and "time" in log:
            return log["time"] > self.time
        if np.isin(np.array(self.sketch, np.uint64), combine(log["key"], 3)).any():
            return uniform(log["key"]) > self.hash
        return np.ones(log.impressions, bool)


@dataclass(frozen=True, repr=False, eq=False)
class Ranker:
    """`scoring` describes `inputs`, `terms` and `trees`; feature preparation is folded into them.

    Attributes:
        parameters: what tuning chose.
        conversions: the share of the label that was conversions.
        importance: each feature's share of the differences in score within lists.
        trials: every learner and setting that was tried, with its validation figures.
    """

    learner: str
    inputs: list[dict[str, str]]
    terms: list[dict[str, Any]]
    trees: list[dict[str, Any]] = field(default_factory=list)
    parameters: dict[str, Any] = field(default_factory=dict)
    conversions: float = 0.0
    seen: Seen | None = None
    importance: dict[str, float] = field(default_factory=dict)
    trials: list[dict[str, Any]] = field(default_factory=list)

    def __repr__(self) -> str:
        head = f"Ranker({self.learner}, {len(self.features)} features, {len(self.trees)} trees)"
        return f"{head}\n{self.leaderboard.to_string(index=False)}" if self.trials else head

    @property
    def features(self) -> list[str]:
        return list(dict.fromkeys(item["feature"] for item in self.inputs))

    @property
    def categorical(self) -> list[str]:
        return list(dict.fromkeys(item["feature"] for item in self.inputs if "level" in item))

    @property
    def label(self) -> Label:
        return Label.mix(self.conversions)

    @property
    def trained_until(self) -> pd.Timestamp | None:
        """The time of the latest impression that it learnt from; None if its log had no times."""
        return None if not self.seen or self.seen.time is None else pd.Timestamp(self.seen.time, unit="us", tz="UTC")

    @property
    def leaderboard(self) -> pd.DataFrame:
        """Each learner at its best setting, on validation clicks."""
        columns = ["learner", "parameters", "fit", "fit_error", "dcg", "chosen"]
        return pd.DataFrame([trial for trial in self.trials if trial["best"]], columns=columns)

    def predict(self, frame: Any) -> Array:
        """One score for each row of a pandas or Polars frame; higher ranks first."""
        if not isinstance(frame, pd.DataFrame):
            if not hasattr(frame, "to_pandas"):
                raise DataError("predict needs a data frame, because features are matched by name.")
            frame = frame.to_pandas()
        try:
            return scoring.score_inputs(vars(self), scoring.read_inputs(vars(self), frame))
        except ValueError as error:
            raise DataError(str(error)) from error

    def score_features(self, candidates: Candidates, features: Array) -> Array:
        """Scores for feature rows as a log stores them."""
        present = {normalise(name): name in candidates.levels for name in candidates.names}
        for name in self.features:
            if present.get(normalise(name)) != (name in self.categorical):
                kind = "categorical" if name in self.categorical else "numeric"
                raise DataError(f"The model needs the {kind} feature {name}, which the log does not have.")
        matrix = input_matrix(self.inputs, candidates.names, features)
        scores = scoring.score_inputs({"terms": self.terms, "trees": []}, matrix)
        add_trees(self.trees, matrix, scores)
        return scores

    def score_candidates(self, candidates: Candidates, which: Array) -> Array:
        parts = [
            self.score_features(candidates, candidates.features[which[part]]) for part in blocks(len(which), 200_000)
        ]
        return np.concatenate([np.zeros(0), *parts])

    def score_items(self, log: ClickLog) -> Array:
        """One score for each of `log.items`. The gate gives a log `by_logged_order()`."""
        candidates, of_item = np.unique(log.items.candidate, return_inverse=True)
        return self.score_candidates(log.candidates, candidates)[of_item]

    def to_dict(self) -> dict[str, Any]:
        return {"format": "ulter ranker", "version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Ranker":
        require_format(stored, "ulter ranker", FORMAT_VERSION)
        fields = {name: value for name, value in stored.items() if name not in ("format", "version")}
        fields["seen"] = stored["seen"] and Seen(**stored["seen"])
        return cls(**fields)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), allow_nan=False), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Ranker":
        try:
            return cls.from_dict(json.loads(Path(path).read_text(encoding="utf-8")))
        except (OSError, json.JSONDecodeError, UnicodeError) as error:
            raise DataError(f"{path}: cannot be read as a model ({error}).") from error
