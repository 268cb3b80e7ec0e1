"""Train the context form: a prior from the features, the list and the first stage, and memory on top of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from ulter import progress
from ulter.arrays import Array
from ulter.bias.feedback import Feedback
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError
from ulter.features.first_stage import first_stage_ranks, with_first_stage
from ulter.logs.log import ClickLog
from ulter.ranking.context.memory import (
    HALF_LIFE_DAYS,
    MOST_STRENGTH,
    USUAL_STRENGTH,
    likely_strength,
    position_errors,
    result_effects,
    usual_position,
)
from ulter.ranking.context.prior import fit_prior
from ulter.ranking.dataset import (
    Dataset,
    lists_of,
    of_sampled_queries,
    sample_lists,
    sample_queries,
)
from ulter.ranking.effects import Pairs, category_effects, open_categories, relevance_unit
from ulter.ranking.learners import svm, trees
from ulter.ranking.learners.base import FittedModel, Options
from ulter.ranking.learners.boosting import stored_trees
from ulter.ranking.model.form import ContextForm, Form, Setting, TrialRow
from ulter.ranking.model.importance import with_importance
from ulter.ranking.model.inputs import ids_of
from ulter.ranking.tuning import (
    Trial,
    best_of,
    first_close_to_best,
    search,
    trial_rows,
    validate,
    with_trees_if_better,
)
from ulter.scoring import FIRST_STAGE, Input, Scores
from ulter.sources.schema import DAY, normalise
from ulter.state.correction import Correction, Showings
from ulter.state.replay import replay, storable_queries
from ulter.state.state import State
from ulter.state.visitors import visitor_weights

MOST_LIST_RANKS = 50  # for the features that matter most
PRIOR_CELLS = CELL_BUDGET // 2
FEWEST_PRIOR_ITEMS = 100_000
TREE_CELLS = CELL_BUDGET // 4
TUNING_CELLS = CELL_BUDGET // 10
LATER_SHARE = 0.2
# Memory's k in expected clicks, of which validation must show a lead to leave the likeliest.
STRENGTHS = (0.25, 0.7, USUAL_STRENGTH, 6.0, 18.0, MOST_STRENGTH)
# Where validation cannot tell. Exploration loses little by a k that is too high, and much by one that is too low.
LIVE_STRENGTH = 3.0
MOST_EFFECTS = 50_000  # for each category
# In days. Validation must show a lead for memory to fade faster than usual.
SHORTER_HALF_LIVES = (8.0, 2.0)
ASSUMED_CURVE_DOUBT = 0.3  # in its slope, in log-log


class Tuned(NamedTuple):
    """What tuning chose. `half_life_days` is memory's; None for a log with no times."""

    strength: float
    rounds: int
    half_life_days: float | None
    trials: list[TrialRow]


@dataclass(frozen=True)
class ContextTraining:
    """`plain` is the features-only form, trained on the same log.

    Attributes:
        pages_were_personal: whether a model placed results by each visitor's tastes. A high position then really goes
            with more relevance than a result has for everybody, and that is no error in the curve.
    """

    whole: ClickLog
    correction: Correction
    plain: Form
    names: list[str]  # the features to use
    preparation: str
    half_life_days: float | None
    options: Options
    pages_were_personal: bool = False

    def form(self) -> ContextForm:
        progress.say("fitting the context form")
        everything = self._feedback(self.log, self.half_life_days)
        data = Dataset.of(
            self.log, everything, self._inputs(everything), self.preparation, pooled=True
        )
        strength, rounds, half_life_days, trials = self._tuned(data)

        most = max(PRIOR_CELLS // data.reader.width, FEWEST_PRIOR_ITEMS)
        # The first stage can only add what the features miss, and a high k says that they miss little.
        trust = min(np.sqrt(USUAL_STRENGTH / strength), 1.0)
        sample = data.with_feedback(sample_lists(everything, most))
        fit, curve_error, setting = next(self._priors(sample, [rounds], trust))
        learner = "svm" if self.plain.learner == "svm" else "linear"
        if rounds:
            learner = "trees"
        stored = stored_trees(fit.booster) if fit.booster else []
        prior = Form(learner, data.preparation.inputs, data.preparation.terms(fit.coef), stored)

        # A result's own effect is a kind of memory, so one visitor must not sway that either.
        by_visitor = visitor_weights(self.log)
        faded = data.with_feedback(self._feedback(self.log, half_life_days, by_visitor))
        scores = prior.score_lists(data.candidates, lists_of(faded.feedback))
        form, state = self._with_effects(prior, faded, scores, curve_error, strength)
        state = state.fading_in(half_life_days)
        replay(state, self.whole, self._queries)
        parameters = setting | {"memory": strength}
        if half_life_days != self._fading:
            parameters["half_life_days"] = half_life_days or 0.0
        return with_importance(
            replace(form, parameters=parameters, trials=trials, state=state.to_dict()), data
        )

    @cached_property
    def log(self) -> ClickLog:
        """Impressions share a list only if the first stage ordered them alike."""
        return with_first_stage(self.correction.with_tamed_values(self.whole)).by_logged_order()

    @cached_property
    def _fading(self) -> float | None:
        """Memory's half-life in days, unless tuning finds a shorter one better."""
        return None if self.log.times is None else self.half_life_days or HALF_LIFE_DAYS

    @cached_property
    def _queries(self) -> Array:
        return storable_queries(self.log)

    def _feedback(
        self, part: ClickLog, half_life_days: float | None, weight: Array | float = 1.0
    ) -> Feedback:
        clips = [self.plain.parameters["clip"]] if self.plain.learner == "svm" else []
        weight = weight * part.recency(half_life_days)
        feedback = self.correction.bias.feedback(
            part, self.correction.label, weight=weight, clips=clips
        )
        return replace(feedback, rank=first_stage_ranks(part, feedback.rank))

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

    def _priors(
        self, data: Dataset, rounds: list[int], trust: float = 1.0
    ) -> Iterator[tuple[FittedModel, float, Setting]]:
        """For each rising number of trees: a fit in units of relevance, its `curve_error`, and its setting."""
        if self.plain.learner == "svm":
            setting = {name: self.plain.parameters[name] for name in ("C", "clip")}
            fit = next(svm.fits(data, [setting], replace(self.options, start=None)))
            unit = relevance_unit(data, fit.scores(data))
            yield FittedModel(unit * fit.coef), 0.0, setting | {"duality_gap": fit.gap or 0.0}
            return
        prior = fit_prior(data, 0.0 if self.pages_were_personal else self._curve_doubt, trust)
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

    def _position_errors(self, data: Dataset, scores: Array, slope: float) -> Array:
        deepest = self.log.positions[-1]
        if self.pages_were_personal:
            return np.zeros(deepest + 1)
        return position_errors(data, scores, slope, deepest)

    def _with_effects(
        self, prior: Form, data: Dataset, scores: Array, curve_error: float, strength: float
    ) -> tuple[ContextForm, State]:
        """The prior with effects for rare categories and for results, and an empty state that suits it."""
        errors = self._position_errors(data, scores, curve_error)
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
            "half_life_days": self._fading or 0.0,
            "strength": half_exposure,
            "level": float(level),
        }
        correction = replace(self.correction, position_errors=errors.tolist())
        return form, State.new(correction, settings, by_query=has_queries)

    def _scores_on_later(
        self,
        earlier: Dataset,
        later: Dataset,
        fit: FittedModel,
        curve_error: float,
        strength: float,
    ) -> tuple[Array, Array]:
        """With memory of the earlier items only. Also the relevance that each later item's position seems to add."""
        no_terms = Form("", [], [])
        form, state = self._with_effects(
            no_terms, earlier, fit.scores(earlier), curve_error, strength
        )
        candidates, feedback = earlier.candidates, earlier.feedback
        errors = np.array(state.correction.position_errors)
        showings = Showings(
            query=candidates.folded_query[feedback.candidate],
            doc=candidates.doc[feedback.candidate],
            clicks=feedback.exposure * (feedback.relevance - errors[usual_position(earlier)]),
            exposure=feedback.exposure,
            time=np.zeros(len(feedback), np.int64),
        )
        state.update(showings.where(np.isin(showings.query, self._queries)))

        ids = ids_of(candidates, lists_of(later.feedback))
        prior = fit.scores(later) + form.scorer.result_effect(ids)
        for effect in form.effects_on(candidates, later.feedback.candidate).values():
            prior += effect
        scores = Scores(prior, form.scorer.added(ids, prior, state))
        return scores.total, errors[usual_position(later)]

    def _tuned(self, data: Dataset) -> Tuned:
        """Memory's settings and the number of trees, from later impressions: tomorrow's mix of old and new queries."""
        most_rounds = 0
        if self.plain.learner == "trees":
            most_rounds = int(self.plain.parameters.get("rounds", 0))
        parts = self._earlier_and_later(data)
        if parts is None:
            return Tuned(USUAL_STRENGTH, most_rounds, self._fading, [])
        earlier, later = parts
        unit = np.unique(later.feedback.unit, return_inverse=True)[1]

        priors = self._priors(
            earlier, [0, *(count for count in trees.ROUNDS if count <= most_rounds)]
        )
        linear = next(priors)
        linear_fit, slope_error, _ = linear
        errors = self._position_errors(earlier, linear_fit.scores(earlier), slope_error)
        measured = [earlier, later]
        if self.log.unsampled:
            # Memory will have far more clicks than validation gives it, so a wrong k costs more than shows there.
            measured = [
                data.with_feedback(self._feedback(part, self._fading))
                for part in self.log.split(LATER_SHARE)
            ]
        expected = [linear_fit.scores(part) + errors[usual_position(part)] for part in measured]
        likely = likely_strength(measured[0], expected[0], measured[1], expected[1])

        def trial(
            fit: FittedModel,
            curve_error: float,
            setting: Setting,
            strength: float,
            remembered: Dataset = earlier,
        ) -> Trial:
            scores, from_position = self._scores_on_later(
                remembered, later, fit, curve_error, strength
            )
            learner = "trees" if "rounds" in setting else "memory"
            scored = [(later, scores + from_position)]
            return validate(learner, setting | {"memory": strength}, scored, unit)

        likeliest_first = sorted(STRENGTHS, key=lambda strength: abs(np.log(strength / likely)))
        if self._memory_chose_the_results(data):
            likeliest_first = [LIVE_STRENGTH]
        by_strength = search(trial(*linear, strength) for strength in likeliest_first)
        without_trees = first_close_to_best(by_strength, errors=1.0)
        by_rounds = search(trial(*prior, without_trees.setting["memory"]) for prior in priors)
        chosen = with_trees_if_better(without_trees, by_rounds)
        finalists = [without_trees, best_of(by_rounds)] if by_rounds else [without_trees]
        rows = trial_rows(by_strength + by_rounds, finalists, chosen)

        strength = chosen.setting["memory"]
        by_half_life = {self._fading: without_trees}
        for days in self._shorter_half_lives():
            faded = data.with_feedback(self._sampled(self.log.split(LATER_SHARE)[0], data, days))
            by_half_life[days] = trial(*linear, strength, faded)
        best = first_close_to_best(list(by_half_life.values()), errors=1.0)
        half_life_days = next(days for days, own in by_half_life.items() if own is best)
        return Tuned(strength, int(chosen.setting.get("rounds", 0)), half_life_days, rows)

    def _memory_chose_the_results(self, data: Dataset) -> bool:
        """Whether our own versions picked many pages' results from among more candidates.

        Such a log lacks the results that memory kept out, so validation on it would find memory far less useful than
        it is.
        """
        is_often_ours = np.count_nonzero(self.log.versions) > self.log.impressions / 4
        return bool(
            is_often_ours and np.nanmax(data.feedback.rank, initial=0) > self.log.positions[-1]
        )

    def _shorter_half_lives(self) -> list[float]:
        """Those that this log is long enough to tell from the usual one, unless the user has set it."""
        if self.log.times is None or self.half_life_days or len(self._queries) < 2:
            return []
        span_days = np.ptp(self.log.times) / DAY
        return [days for days in SHORTER_HALF_LIVES if days < span_days]

    def _sampled(self, part: ClickLog, data: Dataset, half_life_days: float | None) -> Feedback:
        """Few enough queries to tune on, and the same ones in every part of the log."""
        most = TUNING_CELLS // max(data.reader.width, 20)
        share = most / len(data.feedback)
        feedback = self._feedback(of_sampled_queries(part, share), half_life_days)
        return sample_queries(feedback, share, 2 * most)

    def _earlier_and_later(self, data: Dataset) -> tuple[Dataset, Dataset] | None:
        """The same sample of queries in both. None if there is nothing to tune, or too little to tune on."""
        repeats = len(self._queries) > 1 or not self.log.queries.all()
        if not repeats:
            # Memory has nothing to hold, and held-out queries have already chosen the number of trees.
            return None
        try:
            parts = self.log.split(LATER_SHARE)
        except DataError:
            return None
        sampled = [self._sampled(part, data, self._fading) for part in parts]
        if not all(feedback.labels.any() for feedback in sampled):
            return None
        return data.with_feedback(sampled[0]), data.with_feedback(sampled[1])
