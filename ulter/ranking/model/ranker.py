"""Ranker: a trained model that scores, saves and loads."""

import json
import os
from collections.abc import Mapping
from dataclasses import asdict, dataclass, field, fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, cast

import pandas as pd

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.label import VALUE, Label
from ulter.errors import DataError, require_format
from ulter.features import CONTEXT, FEATURES_ONLY
from ulter.logs.candidates import Candidates
from ulter.logs.log import ClickLog
from ulter.ranking.model.explanation import explained
from ulter.ranking.model.form import ContextForm, Form
from ulter.ranking.model.inputs import LogReader
from ulter.ranking.model.scorer import Scorer, Seen, as_data_errors, as_pandas
from ulter.ranking.personal.frames import Askers, with_visitors
from ulter.ranking.personal.replay import as_served
from ulter.scoring import Lists, ModelScorer, Schema, Scores, StateReader, Term
from ulter.state.correction import StoredCorrection
from ulter.state.personal.tastes import Tastes
from ulter.state.replay import replay, storable_queries
from ulter.state.state import State
from ulter.state.timeline import StateInTime

# Version 1 has no `effects`, and ends at `seen`. Version 2 has no state, and calls `result_effects` its memory.
FORMAT_VERSION = 3


@dataclass(frozen=True, repr=False, eq=False)
class Ranker(Form, Scorer):
    """A ranker is its features-only form, and may hold a context form beside it.

    Attributes:
        seen: how far all that it has learnt from reaches, and `fitted_on` the same for its weights alone.
        conversions: the share of the label that was conversions.
        refused: why the features-only form may not be used, if it may not.
        for_value: whether the label was the conversions' value instead.
        rerank_depth: how many of the first stage's results it was judged on, or else trained on.
        sparse: the features that some of its training rows lacked. A reranker's caller may leave these out.
    """

    conversions: float = 0.0
    seen: Seen | None = None
    context: ContextForm | None = None
    refused: str | None = None
    for_value: bool = False
    rerank_depth: int | None = None
    sparse: list[str] = field(default_factory=list)
    fitted_on: Seen | None = None

    def __repr__(self) -> str:
        head = f"{self.learner}, {len(self.features)} features, {len(self.trees)} trees"
        if self.context:
            head += f"; with context, {self.context.learner} and {', '.join(self.context.needs)}"
        if not self.trials:
            return f"Ranker({head})"
        return f"Ranker({head})\n{self.leaderboard.to_string(index=False)}"

    @property
    def features(self) -> list[str]:
        """All that either form reads."""
        with_context = self.context.features if self.context else []
        return list(dict.fromkeys(super().features + with_context))

    @property
    def categorical(self) -> list[str]:
        schema = self.scorer.schema.joined(self.schema)
        return list(schema.categorical)

    @property
    def label(self) -> Label:
        return VALUE if self.for_value else Label.mix(self.conversions)

    @property
    def ranker(self) -> "Ranker":
        return self

    @property
    def leaderboard(self) -> pd.DataFrame:
        """Each learner at its best setting, on validation clicks."""
        columns = ["learner", "parameters", "fit", "fit_error", "dcg", "chosen"]
        return pd.DataFrame([trial for trial in self.trials if trial["best"]], columns=columns)

    @cached_property
    def forms(self) -> dict[str, "Ranker"]:
        """Each form that may be used, as a ranker that scores a log with that form."""
        forms = {}
        if self.context:
            forms[CONTEXT] = self
        if not self.refused:
            forms[FEATURES_ONLY] = replace(self, context=None) if self.context else self
        return forms

    def with_every_form_allowed(self) -> "Ranker":
        """Without the gate's refusal. A model that learnt from no feature still has only its context form."""
        return replace(self, refused=None) if self.inputs else self

    @cached_property
    def _both_forms(self) -> ModelScorer:
        with_context = self.context.scorer if self.context else None
        return ModelScorer(self.scorer, with_context, self.refused)

    @property
    def schema(self) -> Schema:
        return self._both_forms.schema

    def score_parts(self, lists: Lists, state: StateReader | None = None) -> Scores:
        return self._both_forms.score_parts(lists, state)

    @cached_property
    def tastes(self) -> Tastes | None:
        """How it reads a visitor's history; None if it treats everybody alike."""
        if not (self.context and self.context.tastes and self.context.state):
            return None
        stored = cast(StoredCorrection, self.context.state["correction"])
        return Tastes(self.context.tastes, Bias.from_dict(stored["bias"]))

    def without_tastes(self) -> "Ranker":
        if not (self.context and self.context.tastes):
            return self
        return replace(self, context=replace(self.context, tastes=None))

    def lists_and_state(
        self, frame: pd.DataFrame, history: ClickLog | None
    ) -> tuple[Lists, StateReader | None]:
        lists, _ = super().lists_and_state(frame, history)
        has_context = lists.rows and len(lists.doc)
        if history is None or not (has_context and self.context and self.context.state):
            return lists, None
        askers = Askers.of(frame)
        lists = lists._replace(time=askers.time)
        if self.tastes:
            lists = with_visitors(lists, askers, self.tastes, history)

        state = State.from_dict(self.context.state)
        later = as_served(history)
        is_new = self.seen.beyond(later) if self.seen else True
        later = later.select(is_new & (later["time"] < askers.time.max()))
        # As in the service, clicks under a curve that was not measured would mislead memory.
        if not later.impressions or state.correction.bias.assumed:
            return lists, None
        return lists, StateInTime(state, later)

    def explain(self, frame: Any, history: ClickLog | None = None) -> pd.DataFrame:
        """What each feature, the first stage's rank, memory and each taste add to each row's score.

        A row sums to its score. `history` is as for `predict`.
        """
        frame = as_pandas(frame)
        with as_data_errors():
            return self.explain_lists(*self.lists_and_state(frame, history)).set_axis(frame.index)

    def explain_lists(self, lists: Lists, state: StateReader | None = None) -> pd.DataFrame:
        """`state` stands in for the one that was stored."""
        return explained(self._both_forms, lists, state)

    def score_features(self, candidates: Candidates, features: Array) -> Array:
        """The features-only form's scores, even if it is refused, for rows of features as a log stores them."""
        with self._reading_a_log():
            lists = LogReader(candidates, self.scorer.schema).of_features(features)
            return self.scorer.prior(lists)

    def remember(self, log: ClickLog) -> "Ranker":
        """A copy whose memory has also taken in those pages of `log` that are later than all it has learnt from."""
        if not (self.context and self.context.state and self.seen):
            return self
        later = log.select(self.seen.beyond(log))
        if not later.impressions:
            return self
        state = State.from_dict(self.context.state)
        replay(state, later, storable_queries(log.whole))
        return replace(
            self,
            context=replace(self.context, state=state.to_dict()),
            seen=self.seen.with_later(later),
        )

    def renewed(self, log: ClickLog) -> "Ranker":
        """Like `remember`, but memory is built afresh if the log still holds what it was built from.

        Those pages may since have had an order, or have turned out to be faked.
        """
        has_memory = self.context and self.context.state
        if has_memory and self.seen and self.seen.beyond(log).any() and self.seen.is_mostly_in(log):
            return self.with_memory_of(log)
        return self.remember(log)

    def with_memory_of(self, log: ClickLog) -> "Ranker":
        """A copy that remembers the pages of `log`, and no others."""
        if not (self.context and self.context.state):
            return replace(self, seen=Seen.of(log))
        state = State.from_dict(self.context.state).emptied()
        replay(state, log, storable_queries(log.whole))
        return replace(
            self, context=replace(self.context, state=state.to_dict()), seen=Seen.of(log)
        )

    def with_forms_of(self, champion: "Ranker | None", failed: Mapping[str, str]) -> "Ranker":
        """With the champion's forms in place of those that `failed`, for which that gives the reason.

        With none to take over, a context form is dropped, and a features-only form is refused.
        """
        if CONTEXT in failed:
            return replace(self, context=champion.context if champion else None)
        if FEATURES_ONLY not in failed:
            return self
        if champion and not champion.refused:
            its_form = {part.name: getattr(champion, part.name) for part in fields(Form)}
            return replace(self, refused=None, **its_form)
        if self.refused:
            return self
        refused = (
            f"This model's features-only form has never passed the gate. {failed[FEATURES_ONLY]}"
        )
        return replace(self, refused=f"{refused} `ulter promote` allows it all the same.")

    def for_engines(self) -> "Ranker":
        """The features-only form, with each of its `effects` as an input and a term, as exports need it."""
        if self.refused:
            raise DataError(f"{self.refused} A search engine cannot be given the context form.")
        inputs = list(self.inputs)
        terms = list(self.terms)
        # An engine takes weights or steps, and not both.
        is_linear = any("slope" in term for term in terms)
        for name, effects in self.effects.items():
            for level, effect in effects.items():
                inputs.append({"feature": name, "level": level, "view": "member"})
                if is_linear:
                    terms.append(Term(slope=effect, centre=0.0, range=[0.0, 1.0], missing=0.0))
                else:
                    terms.append(Term(edges=[0.5], values=[0.0, effect], missing=0.0))
        return replace(self, inputs=inputs, terms=terms, effects={}, context=None)

    def to_dict(self) -> dict[str, Any]:
        return {"format": "ulter ranker", "version": FORMAT_VERSION, **asdict(self)}

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Ranker":
        require_format(stored, "ulter ranker", FORMAT_VERSION)
        parts = {name: value for name, value in stored.items() if name not in ("format", "version")}
        parts["seen"] = stored["seen"] and Seen(**stored["seen"])
        parts["fitted_on"] = (
            Seen(**stored["fitted_on"]) if stored.get("fitted_on") else parts["seen"]
        )
        if stored.get("context"):
            context = dict(stored["context"])
            if stored["version"] == 2:
                context["result_effects"] = context.pop("memory")
            parts["context"] = ContextForm(**context)
        return cls(**parts)

    def save(self, path: str | os.PathLike[str]) -> None:
        Path(path).write_text(json.dumps(self.to_dict(), allow_nan=False), encoding="utf-8")

    @classmethod
    def load(cls, path: str | os.PathLike[str]) -> "Ranker":
        try:
            return cls.from_dict(json.loads(Path(path).read_text(encoding="utf-8")))
        except (OSError, json.JSONDecodeError, UnicodeError) as error:
            raise DataError(f"{path}: cannot be read as a model ({error}).") from error
