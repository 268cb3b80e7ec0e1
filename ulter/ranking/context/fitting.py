"""The steps of fitting the context form, which tuning and the final fit share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulter.arrays import Array
from ulter.bias.feedback import Feedback
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError
from ulter.features.first_stage import first_stage_ranks, with_first_stage
from ulter.logs.log import ClickLog
from ulter.ranking.context.memory import (
    HALF_LIFE_DAYS,
    position_errors,
    result_effects,
    usual_position,
)
from ulter.ranking.context.prior import fit_prior
from ulter.ranking.context.query_lists import by_query
from ulter.ranking.dataset import (
    Dataset,
)
from ulter.ranking.effects import Pairs, category_effects, open_categories, relevance_unit
from ulter.ranking.learners import svm, trees
from ulter.ranking.learners.base import FittedModel, Options
from ulter.ranking.model.form import ContextForm, Form, Setting
from ulter.scoring import FIRST_STAGE, Input
from ulter.sources.schema import normalise
from ulter.state.correction import Correction
from ulter.state.replay import storable_queries
from ulter.state.state import State

MOST_LIST_RANKS = 50  # for the features that matter most
TREE_CELLS = CELL_BUDGET // 4
MOST_EFFECTS = 50_000  # for each category
ASSUMED_CURVE_DOUBT = 0.3  # in its slope, in log-log
OWN_PAGES_SHARE = 0.1  # from here on, our own versions have shaped the log


@dataclass(frozen=True)
class ContextFitting:
    """`plain` is the features-only form, trained on the same log."""

    whole: ClickLog
    correction: Correction
    plain: Form
    names: list[str]  # the features to use
    preparation: str
    half_life_days: float | None
    options: Options

    @cached_property
    def log(self) -> ClickLog:
        """Impressions share a list only if the first stage ordered them alike."""
        return with_first_stage(self.correction.with_tamed_values(self.whole)).by_logged_order()

    @cached_property
    def usual_half_life(self) -> float | None:
        """Memory's half-life in days, unless tuning finds a shorter one better."""
        return None if self.log.times is None else self.half_life_days or HALF_LIFE_DAYS

    @cached_property
    def queries(self) -> Array:
        return storable_queries(self.log)

    @cached_property
    def _is_often_ours(self) -> bool:
        """Whether our own versions ordered many of the pages."""
        return bool(np.count_nonzero(self.log.versions) > OWN_PAGES_SHARE * self.log.impressions)

    @cached_property
    def memory_chose_the_results(self) -> bool:
        """Whether our own versions picked many pages' results from among more candidates."""
        deepest_rank = self.log.candidates.first_stage.max()
        return self._is_often_ours and bool(deepest_rank > self.log.positions[-1])

    @property
    def _can_check_curve(self) -> bool:
        """Whether relevance that goes with position, and not with the features, shows an error in the curve.

        Our own versions place results by memory and by tastes. A high position then really goes with more relevance,
        and to take that out would undo what they have learnt.
        """
        return self.correction.bias.assumed or not self._is_often_ours

    @cached_property
    def _curve_doubt(self) -> float:
        """The standard error of the curve's slope over the top ten positions, in log-log."""
        bias = self.correction.bias
        if bias.assumed or len(bias.positions) < 2:
            return ASSUMED_CURVE_DOUBT
        log_positions = np.log(bias.positions[:10])
        log_curves = np.log(bias.draws.alpha[:, 0, :10])
        slopes, _ = np.polyfit(log_positions, log_curves.T, 1)
        return float(slopes.std())

    def feedback(
        self, part: ClickLog, half_life_days: float | None, weight: Array | float = 1.0
    ) -> Feedback:
        clips = [self.plain.parameters["clip"]] if self.plain.learner == "svm" else []
        weight = weight * part.recency(half_life_days)
        feedback = self.correction.bias.feedback(
            part, self.correction.label, weight=weight, clips=clips
        )
        feedback = replace(feedback, rank=first_stage_ranks(part, feedback.rank))
        if clips or not self.memory_chose_the_results:
            return feedback
        # On a page that memory chose, a result stands beside its query's proven best, and on a page of the control
        # group beside far worse ones. So it is compared with all that its query has shown. The SVM needs the pages.
        return by_query(feedback, part.candidates)

    def dataset(self) -> Dataset:
        """The whole log."""
        feedback = self.feedback(self.log, self.half_life_days)
        kind = self.preparation
        # To pick a few from many candidates, the ends of each feature's range matter most.
        if kind == "quantile" and self.memory_chose_the_results:
            kind = "normal"
        return Dataset.of(self.log, feedback, self._inputs(feedback), kind, pooled=True)

    def _inputs(self, feedback: Feedback) -> list[Input]:
        """The features-only form's, each one's rank in its list, and the first stage's rank."""
        numeric = {item["feature"] for item in self.plain.inputs if "level" not in item}
        ranked = [name for name in self.plain.importance if name in numeric][:MOST_LIST_RANKS]
        inputs: list[Input] = [
            *self.plain.inputs,
            *(Input(feature=name, view="list_rank") for name in sorted(ranked)),
        ]
        is_a_feature = FIRST_STAGE in map(normalise, self.plain.features)
        if np.nanmax(feedback.rank, initial=0) > 1 and not is_a_feature:
            inputs.append({"feature": FIRST_STAGE, "view": "log"})
        if not inputs:
            raise DataError(
                f"{self.log.name}: no feature varies, and the first stage's order is unknown, so a model has nothing "
                "to start from. Log first_stage_position, or give features."
            )
        return inputs

    def priors(
        self, data: Dataset, rounds: list[int], trust: float = 1.0
    ) -> Iterator[tuple[FittedModel, float, Setting]]:
        """For each rising number of trees: a fit in units of relevance, its `curve_error`, and its setting."""
        if self.plain.learner == "svm":
            setting = {name: self.plain.parameters[name] for name in ("C", "clip")}
            fit = next(svm.fits(data, [setting], replace(self.options, start=None)))
            unit = relevance_unit(data, fit.scores(data))
            yield FittedModel(unit * fit.coef), 0.0, setting | {"duality_gap": fit.gap or 0.0}
            return
        prior = fit_prior(data, self._curve_doubt if self._can_check_curve else 0.0, trust)
        if 0 in rounds:
            yield FittedModel(prior.coef), prior.curve_error, {"ridge": prior.ridge}
        # The trees must not learn back what the prior put down to the curve.
        cleaned = replace(
            data.feedback,
            relevance=data.feedback.relevance - prior.curve_error * data.feedback.depth,
        )
        rounds = [count for count in rounds if count]
        fits = trees.boosted(
            data.relabelled(cleaned), prior.coef, rounds, self.options.seed, TREE_CELLS
        )
        for count, fit in zip(rounds, fits, strict=False):
            yield fit, prior.curve_error, {"ridge": prior.ridge, "rounds": count}

    def position_errors(self, data: Dataset, scores: Array, slope: float) -> Array:
        deepest = self.log.positions[-1]
        if not self._can_check_curve:
            return np.zeros(deepest + 1)
        return position_errors(data, scores, slope, deepest)

    def with_effects(
        self, prior: Form, data: Dataset, scores: Array, curve_error: float, strength: float
    ) -> tuple[ContextForm, State]:
        """The prior with effects for rare categories and for results, and an empty state that suits it."""
        errors = self.position_errors(data, scores, curve_error)
        expected = scores + errors[usual_position(data)]
        # `strength` is in expected clicks, and memory counts in exposure.
        half_exposure = strength / max(data.mean_relevance, 1e-12)
        pairs = Pairs.of(data, expected, half_exposure)
        effects, pairs = category_effects(
            data, pairs, open_categories(data, self.names), MOST_EFFECTS
        )

        has_queries = bool(self.log.queries.any())
        needs = ["doc_id"]
        if has_queries:
            needs.append("query_id")
        if len(data.reader.first_stage):
            needs.append(FIRST_STAGE)
        parts = replace(prior, effects=effects).parts()
        form = ContextForm(
            **parts, needs=needs, result_effects=result_effects(pairs, data.candidates)
        )

        level = np.average(data.feedback.relevance - expected, weights=data.confidence)
        settings = {
            "half_life_days": self.usual_half_life or 0.0,
            "strength": half_exposure,
            "level": float(level),
        }
        correction = replace(self.correction, position_errors=errors.tolist())
        return form, State.new(correction, settings, by_query=has_queries)
