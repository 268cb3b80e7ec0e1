"""Scorer: all that the gate, the registry and the service may ask of a model, whoever made it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd

from ulter.arrays import Array, Salt, combine, uniform
from ulter.bias.label import CLICKS, Label
from ulter.errors import DataError
from ulter.features import FEATURES_ONLY
from ulter.features.first_stage import first_stage_ranks, reranked_to
from ulter.logs.candidates import Candidates
from ulter.logs.log import ClickLog
from ulter.ranking.model.inputs import LoggedLists, LogReader
from ulter.scoring import Lists, MissingFeatures, Schema, Scores, StateReader, lists_of_frame

if TYPE_CHECKING:
    from ulter.ranking.model.ranker import Ranker

SKETCH = 256  # impressions that stand for an undated log
MOSTLY = 0.75


@dataclass(frozen=True)
class Seen:
    """How far a model's training and tuning data reach, so that the gate can stay beyond it."""

    time: int | None
    hash: float
    sketch: list[int]  # hashes of a sample of the impression ids

    @classmethod
    def of(cls, log: ClickLog) -> "Seen":
        keys = combine(log["key"], Salt.SEEN_SKETCH)
        last = min(SKETCH, len(keys)) - 1
        sketch = np.sort(np.partition(keys, last)[:SKETCH])
        time = int(log["time"].max()) if "time" in log else None
        return cls(time, float(uniform(log["key"]).max()), sketch.tolist())

    def with_later(self, log: ClickLog) -> "Seen":
        later = Seen.of(log)
        sketch = sorted({*self.sketch, *later.sketch})[:SKETCH]
        return Seen(later.time or self.time, max(self.hash, later.hash), sketch)

    @property
    def until(self) -> pd.Timestamp | None:
        return None if self.time is None else pd.Timestamp(self.time, unit="us", tz="UTC")

    def is_mostly_in(self, log: ClickLog) -> bool:
        """Whether the log holds most of those impressions."""
        keys = combine(log["key"], Salt.SEEN_SKETCH)
        sketch = np.array(self.sketch, np.uint64)
        is_held = np.isin(sketch, keys[keys <= sketch.max()])
        return bool(is_held.sum() > MOSTLY * len(is_held))

    def beyond(self, log: ClickLog) -> Array:
        """Which impressions of `log` come after all of it."""
        if self.time is not None and "time" in log:
            return log["time"] > self.time
        keys = combine(log["key"], Salt.SEEN_SKETCH)
        is_the_same_log = np.isin(np.array(self.sketch, np.uint64), keys).any()
        if is_the_same_log:
            return uniform(log["key"]) > self.hash
        return np.ones(log.impressions, bool)


class Scorer(ABC):
    """A new kind of model gives its `schema` and `score_parts`. Frames, logs and requests are then all scored by those.

    The defaults suit a model of which nothing is known but its scores.

    Attributes:
        learner: the name of what fitted it.
        sparse: the features that a request may leave out.
    """

    learner: str
    sparse: Sequence[str] = ()

    @property
    @abstractmethod
    def schema(self) -> Schema:
        """What its `Lists` must hold."""

    @abstractmethod
    def score_parts(self, lists: Lists, state: StateReader | None = None) -> Scores:
        """Each row's prior, and what the state adds to it. `state` stands in for the one that was stored."""

    @property
    def features(self) -> list[str] | None:
        """The features that it reads; None if it does not say."""
        return [*self.schema.numeric, *self.schema.categorical]

    @property
    def categorical(self) -> list[str] | None:
        """Those of its features that are categories; None if it does not say."""
        return list(self.schema.categorical)

    @property
    def label(self) -> Label:
        """What it was trained to rank by."""
        return CLICKS

    @property
    def seen(self) -> Seen | None:
        return None

    @property
    def trained_until(self) -> pd.Timestamp | None:
        """The time of the latest impression that it learnt from; None if that is unknown."""
        return self.seen.until if self.seen else None

    @property
    def rerank_depth(self) -> int | None:
        """How many of the first stage's results it may reorder; None for all."""
        return None

    @property
    def refused(self) -> str | None:
        """Why it may not score features without their context, if it may not."""
        return None

    @property
    def forms(self) -> Mapping[str, "Scorer"]:
        """Each form that the gate judges apart, the context form first."""
        return {FEATURES_ONLY: self}

    @property
    def ranker(self) -> "Ranker | None":
        """Its weights, for what needs more than scores, such as an export. Only ulter's own models show theirs."""
        return None

    def remember(self, log: ClickLog) -> Self:
        """A copy whose state, if it has one, has taken in the later pages of `log`."""
        return self

    def score(self, lists: Lists, state: StateReader | None = None) -> Array:
        """One score for each row; higher ranks first. No list's scores depend on another list."""
        return self.score_parts(lists, state).total

    def predict(self, frame: Any, history: ClickLog | None = None) -> Array:
        """One score for each row of a pandas or Polars frame; higher ranks first.

        A list that has the context that the model was trained with gets the context form.

        Args:
            history: a log, from `read_log`. Each row is then scored from its events before the row's `timestamp`:
                those of its `user_id` and `session_id` for their tastes, and everybody's for memory. Without it,
                every visitor is new.
        """
        with as_data_errors():
            return self.score(*self.lists_and_state(as_pandas(frame), history))

    def lists_and_state(
        self, frame: pd.DataFrame, history: ClickLog | None
    ) -> tuple[Lists, StateReader | None]:
        """What `predict` scores, and the state that stands in for the stored one, if any does."""
        require_history(history)
        return lists_of_frame(frame, self.schema), None

    def score_items(
        self,
        log: ClickLog,
        depth: int | None = None,
        state: StateReader | None = None,
        personal: Array | None = None,
    ) -> Array:
        """One score for each of `log.items`, as the service would give it. Give a log `by_logged_order()`.

        With a `depth`, the results below the first stage's top so many keep their order. `personal` is as in `Lists`,
        with a row for each item.
        """
        return reranked_to(depth, log, partial(self._score_chosen, log, state, personal))

    def _score_chosen(
        self, log: ClickLog, state: StateReader | None, personal: Array | None, chosen: Array
    ) -> Array:
        if not self.schema.needs:
            # Without context a candidate scores the same in every list, so once is enough.
            candidates, of_item = np.unique(log.items.candidate[chosen], return_inverse=True)
            return self._score_logged(log.candidates, LoggedLists.singly(candidates))[of_item]
        logged = LoggedLists(log.items.candidate, log.items.offsets, first_stage_ranks(log))
        personal = None if personal is None else personal[chosen]
        return self._score_logged(log.candidates, logged.where(chosen), state, personal)

    def _score_logged(
        self,
        candidates: Candidates,
        logged: LoggedLists,
        state: StateReader | None = None,
        personal: Array | None = None,
    ) -> Array:
        reader = LogReader(candidates, self.schema)
        scores = np.empty(len(logged.candidate))
        width = 2 * len(candidates.names)  # a feature may also be ranked within its list
        with self._reading_a_log():
            for items, run in logged.runs(width):
                lists = reader.of_lists(run)
                if personal is not None:
                    lists = lists._replace(personal=personal[items])
                scores[items] = self.score(lists, state)
        return scores

    @contextmanager
    def _reading_a_log(self) -> Iterator[None]:
        """A log may have a feature of the right name and the wrong type, so the error names the type."""
        with as_data_errors():
            try:
                yield
            except MissingFeatures as error:
                name = error.names[0]
                kind = "categorical" if name in self.schema.categorical else "numeric"
                raise DataError(
                    f"The model needs the {kind} feature {name}, which the log does not have."
                ) from None


def require_history(history: object) -> None:
    """Refuse what cannot say who had done what before a page."""
    if history is None:
        return
    if not isinstance(history, ClickLog):
        raise DataError("history must be a log. Make one with ulter.read_log.")
    if "time" not in history:
        raise DataError(f"{history.name}: a history needs a timestamp column.")


def as_pandas(frame: Any) -> pd.DataFrame:
    if isinstance(frame, pd.DataFrame):
        return frame
    if not hasattr(frame, "to_pandas"):
        raise DataError("predict needs a data frame, because features are matched by name.")
    return frame.to_pandas()


@contextmanager
def as_data_errors() -> Iterator[None]:
    """scoring.py stands alone, so it raises ValueError where ulter raises DataError."""
    try:
        yield
    except ValueError as error:
        raise DataError(str(error)) from error
