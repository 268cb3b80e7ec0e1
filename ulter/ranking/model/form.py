"""A form: one way to score, from features alone or with context. `scoring` describes its parts."""

from dataclasses import dataclass, field, fields
from functools import cached_property
from typing import Any, TypedDict, cast

import numpy as np

from ulter.arrays import Array
from ulter.logs.candidates import Candidates
from ulter.ranking.model.compiled import CompiledScorer
from ulter.ranking.model.inputs import LoggedLists, LogReader
from ulter.scoring import Input, ResultEffects, StoredForm, StoredState, StoredTastes, Term, Tree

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

    def parts(self) -> dict[str, Any]:
        """Each field by its name, as the constructor takes them."""
        return {part.name: getattr(self, part.name) for part in fields(self)}

    @cached_property
    def scorer(self) -> CompiledScorer:
        return CompiledScorer(cast(StoredForm, self.parts()))

    def score_matrix(self, matrix: Array) -> Array:
        """The terms and the trees, for (rows, inputs)."""
        return self.scorer.score_inputs(matrix)

    def effects_on(self, candidates: Candidates, which: Array) -> dict[str, Array]:
        """By category, what its `effects` add to these of a log's candidates."""
        if not self.effects:
            return {}
        reader = LogReader(candidates, self.scorer.schema)
        return self.scorer.category_effects(reader.of_features(candidates.features[which]))

    def score_lists(self, candidates: Candidates, logged: LoggedLists) -> Array:
        """This form's scores before any state adds to them. Training needs these before there is a model."""
        reader = LogReader(candidates, self.scorer.schema)
        scores = np.empty(len(logged.candidate))
        for items, run in logged.runs(len(self.inputs)):
            lists = reader.of_lists(run)._replace(list_of=run.list_of, first_stage=run.rank)
            scores[items] = self.scorer.prior(lists)
        return scores


@dataclass(frozen=True, repr=False, eq=False, kw_only=True)
class ContextForm(Form):
    """It also reads the other results of the list, the columns in `needs`, and its state.

    Attributes:
        result_effects: what each result is worth across queries, beyond its features.
        state: None in a model that was stored in format 2.
        tastes: None unless personal signals helped in training.
        fitted_until: the time of the last page that its weights were fitted on, if that is known. A version that keeps
            the champion's context form has a later `fitted_on`.
    """

    needs: list[str]
    result_effects: ResultEffects
    state: StoredState | None = None
    tastes: StoredTastes | None = None
    fitted_until: int | None = None
