"""A form: one way to score, from features alone or with context. `scoring` describes its parts."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypedDict

import numpy as np

from ulter import scoring
from ulter.arrays import Array
from ulter.errors import DataError
from ulter.logs.candidates import Candidates
from ulter.ranking.model.compiled import CompiledScorer
from ulter.ranking.model.inputs import InputReader, Lists, words_of
from ulter.scoring import Input, ResultEffects, Rows, StoredState, Term, Tree
from ulter.sources.schema import normalise

Setting = dict[str, float]  # of a learner, such as {"ridge": 300}


class TrialRow(TypedDict):
    """One learner and setting that tuning tried, with its validation figures."""

    learner: str
    parameters: Setting
    fit: float
    fit_error: float  # against the best of all
    dcg: float
    best: bool  # of its learner
    chosen: bool


@dataclass(frozen=True, repr=False, eq=False)
class Form:
    """Feature preparation is folded into `terms`.

    Attributes:
        effects: for a category with many values, what each one without an input adds.
        parameters: what tuning chose.
        importance: each feature's share of the differences in score within lists.
    """

    learner: str
    inputs: list[Input]
    terms: list[Term]
    trees: list[Tree] = field(default_factory=list)
    effects: dict[str, dict[str, float]] = field(default_factory=dict)
    parameters: Setting = field(default_factory=dict)
    importance: dict[str, float] = field(default_factory=dict)
    trials: list[TrialRow] = field(default_factory=list)

    @property
    def features(self) -> list[str]:
        read = [item["feature"] for item in self.inputs if item.get("view") != "log"]
        return list(dict.fromkeys([*read, *self.effects]))

    @property
    def categorical(self) -> list[str]:
        return list(
            dict.fromkeys(
                [*(item["feature"] for item in self.inputs if "level" in item), *self.effects]
            )
        )

    def parts(self) -> dict[str, Any]:
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @cached_property
    def scorer(self) -> CompiledScorer:
        return CompiledScorer(self.parts())

    def reader(self, candidates: Candidates) -> InputReader:
        given = {normalise(name): name in candidates.levels for name in candidates.names}
        categorical = self.categorical
        for name in self.features:
            if given.get(normalise(name)) != (name in categorical):
                kind = "categorical" if name in categorical else "numeric"
                raise DataError(
                    f"The model needs the {kind} feature {name}, which the log does not have."
                )
        return InputReader(self.inputs, candidates)

    def score_matrix(self, matrix: Array) -> Array:
        """The terms and the trees, for (rows, inputs)."""
        return self.scorer.score_inputs(matrix)

    def effects_on(
        self, candidates: Candidates, features: Array, rows: Array | slice = slice(None)
    ) -> dict[str, Array]:
        """By category, what its `effects` add to these rows of stored features."""
        column_of = {normalise(name): column for column, name in enumerate(candidates.names)}
        added = {}
        for name, effects in self.effects.items():
            column = column_of[normalise(name)]
            index, words = words_of(candidates, candidates.names[column], features[rows, column])
            added[name] = np.array([scoring.effect_of(effects, word) for word in words], float)[
                index
            ]
        return added

    def score_lists(self, candidates: Candidates, lists: Lists) -> Array:
        reader, scores = self.reader(candidates), np.empty(len(lists.candidate))
        for items, run in lists.runs(reader.width):
            scores[items] = self.score_matrix(reader.of_lists(run))
        return sum(
            self.effects_on(candidates, candidates.features, lists.candidate).values(), scores
        )


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ContextForm(Form):
    """It also reads the other results of the list, the columns in `needs`, and its state.

    Attributes:
        result_effects: what each result is worth across queries, beyond its features.
        state: None in a model that was stored in format 2.
    """

    needs: list[str]
    result_effects: ResultEffects
    state: StoredState | None = None

    def ids_of(self, candidates: Candidates, lists: Lists) -> Rows:
        """All that a state reads of these lists."""
        list_of = np.repeat(np.arange(len(lists.offsets) - 1), np.diff(lists.offsets))
        shown = lists.candidate
        return self.scorer.as_read(
            Rows(None, {}, list_of, candidates.doc[shown], candidates.query[shown])
        )

    def prior_of_lists(self, candidates: Candidates, lists: Lists) -> Array:
        ids = self.ids_of(candidates, lists)
        return np.asarray(
            super().score_lists(candidates, lists) + self.scorer.result_effect(ids.query, ids.doc)
        )

    def score_lists(self, candidates: Candidates, lists: Lists) -> Array:
        prior = self.prior_of_lists(candidates, lists)
        return sum(self.scorer.added(self.ids_of(candidates, lists), prior).values(), prior)
