"""Train the context form: a prior from the features, the list and the first stage, and memory on top of it."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from ulter import progress
from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.click_model import ClickModel
from ulter.bias.evidence import common_queries
from ulter.bias.feedback import Feedback
from ulter.bias.label import Label
from ulter.errors import DataError
from ulter.features.first_stage import first_stage_ranks, with_first_stage
from ulter.logs.log import ClickLog
from ulter.ranking.context.memory import (
    FEWEST_PEOPLE,
    HALF_LIFE_DAYS,
    MOST_STRENGTH,
    USUAL_STRENGTH,
    likely_strength,
    position_errors,
    remember,
)
from ulter.ranking.context.prior import fit_prior
from ulter.ranking.dataset import Dataset, lists_of, of_sampled_queries, sample_lists, sample_queries
from ulter.ranking.effects import Pairs, category_effects, open_categories, relevance_unit
from ulter.ranking.learners import svm, trees
from ulter.ranking.learners.base import Fit, Options
from ulter.ranking.learners.boosting import stored_trees
from ulter.ranking.model.form import ContextForm, Form, Setting, TrialRow
from ulter.ranking.model.importance import with_importance
from ulter.ranking.model.scoring import FIRST_STAGE, Input, Memory
from ulter.ranking.tuning import Trial, best_of, first_close_to_best, trial_row
from ulter.sources.schema import normalise

MOST_LIST_RANKS = 50  # for the features that matter most
PRIOR_CELLS, FEWEST_PRIOR_ITEMS = 20_000_000, 100_000
TREE_CELLS, TUNING_CELLS = 10_000_000, 4_000_000
LATER_SHARE = 0.2
# Memory's k in expected clicks, of which validation must show a lead to leave the likeliest.
STRENGTHS = (0.25, 0.7, USUAL_STRENGTH, 6.0, 18.0, MOST_STRENGTH)
MOST_EFFECTS = 50_000  # for each category
ASSUMED_CURVE_DOUBT = 0.3  # in its slope, in log-log


@dataclass(frozen=True)
class ContextTraining:
    """`plain` is the features-only form, trained on the same log."""

    whole: ClickLog
    bias: ClickModel
    label: Label
    plain: Form
    names: list[str]  # the features to use
    preparation: str
    half_life_days: float | None
    options: Options

    def form(self) -> ContextForm:
        progress.say("fitting the context form")
        everything = self._feedback(self.log, self.half_life_days)
        data = Dataset.of(self.log, everything, self._inputs(everything), self.preparation, pooled=True)
        strength, rounds, trials = self._tuned(data)

        most = max(PRIOR_CELLS // data.reader.width, FEWEST_PRIOR_ITEMS)
        # The first stage can only add what the features miss, and a high k says that they miss little.
        trust = min(np.sqrt(USUAL_STRENGTH / strength), 1.0)
        sample = data.with_feedback(sample_lists(everything, most))
        fit, curve_error, setting = next(self._priors(sample, [rounds], trust))
        learner = "trees" if rounds else "svm" if self.plain.learner == "svm" else "linear"
        stored = stored_trees(fit.booster) if fit.booster else []
        prior = Form(learner, data.preparation.inputs, data.preparation.terms(fit.coef), stored)

        faded = data.with_feedback(self._feedback(self.log, self._fading))
        scores = prior.score_lists(data.candidates, lists_of(faded.feedback))
        effects, memory = self._remembered(faded, scores + curve_error * faded.feedback.depth, strength)
        used = {"doc_id": True, "query_id": self.log.queries.any(), FIRST_STAGE: len(data.reader.first_stage)}
        needs = [name for name, is_used in used.items() if is_used]
        tuned = replace(prior, effects=effects, parameters=setting | {"memory": strength}, trials=trials)
        return with_importance(ContextForm(**tuned.parts(), needs=needs, memory=memory), data)

    @cached_property
    def log(self) -> ClickLog:
        """Impressions share a list only if the first stage ordered them alike."""
        return with_first_stage(self.whole).by_logged_order()

    @cached_property
    def _fading(self) -> float | None:
        return None if self.log.times is None else self.half_life_days or HALF_LIFE_DAYS

    @cached_property
    def _queries(self) -> Array:
        return common_queries(self.log, FEWEST_PEOPLE)

    def _feedback(self, part: ClickLog, half_life_days: float | None) -> Feedback:
        clips = [self.plain.parameters["clip"]] if self.plain.learner == "svm" else []
        feedback = self.bias.feedback(part, self.label, weight=part.recency(half_life_days), clips=clips)
        return replace(feedback, rank=first_stage_ranks(part, feedback.rank))

    def _inputs(self, feedback: Feedback) -> list[Input]:
        numeric = {item["feature"] for item in self.plain.inputs if "level" not in item}
        ranked = [name for name in self.plain.importance if name in numeric][:MOST_LIST_RANKS]
        inputs: list[Input] = [*self.plain.inputs, *(Input(feature=name, view="list_rank") for name in sorted(ranked))]
        is_a_feature = FIRST_STAGE in map(normalise, self.plain.features)
        if np.nanmax(feedback.rank, initial=0) > 1 and not is_a_feature:
            inputs.append({"feature": FIRST_STAGE, "view": "log"})
        if not inputs:
            raise DataError(
                f"{self.log.name}: no feature varies, and the first stage's order is unknown, so a model has nothing "
                "to start from. Log first_stage_position, or give features."
            )
        return inputs

    def _priors(self, data: Dataset, rounds: list[int], trust: float = 1.0) -> Iterator[tuple[Fit, float, Setting]]:
        """For each rising number of trees: a fit in units of relevance, its `curve_error`, and its setting."""
        if self.plain.learner == "svm":
            setting = {name: self.plain.parameters[name] for name in ("C", "clip")}
            fit = next(svm.fits(data, [setting], replace(self.options, start=None)))
            unit = relevance_unit(data, fit.scores(data))
            yield Fit(unit * fit.coef), 0.0, setting | {"duality_gap": fit.gap or 0.0}
            return
        prior = fit_prior(data, self._curve_doubt, trust)
        if 0 in rounds:
            yield Fit(prior.coef), prior.curve_error, {"ridge": prior.ridge}
        # The trees must not learn back what the prior put down to the curve.
        cleaned = replace(data.feedback, relevance=data.feedback.relevance - prior.curve_error * data.feedback.depth)
        rounds = [count for count in rounds if count]
        fits = trees.boosted(data.relabelled(cleaned), prior.coef, rounds, self.options.seed, TREE_CELLS)
        for count, fit in zip(rounds, fits, strict=False):
            yield fit, prior.curve_error, {"ridge": prior.ridge, "rounds": count}

    @cached_property
    def _curve_doubt(self) -> float:
        if not isinstance(self.bias, Bias) or self.bias.assumed or len(self.bias.positions) < 2:
            return ASSUMED_CURVE_DOUBT
        top = slice(10)
        slopes = np.polyfit(np.log(self.bias.positions[top]), np.log(self.bias.draws.alpha[:, 0, top]).T, 1)[0]
        return float(slopes.std())

    def _remembered(self, data: Dataset, scores: Array, strength: float) -> tuple[dict[str, dict[str, float]], Memory]:
        scores = scores + position_errors(data, scores, data)
        pairs = Pairs.of(data, scores, strength / max(data.mean_relevance, 1e-12))
        effects, pairs = category_effects(data, pairs, open_categories(data, self.names), MOST_EFFECTS)
        return effects, remember(pairs, data.candidates, self._queries)

    def _tuned(self, data: Dataset) -> tuple[float, int, list[TrialRow]]:
        """Memory's strength and the number of trees, from later impressions: tomorrow's mix of old and new queries."""
        most_rounds = int(self.plain.parameters.get("rounds", 0)) if self.plain.learner == "trees" else 0
        parts = self._earlier_and_later(data)
        if parts is None:
            return USUAL_STRENGTH, most_rounds, []
        earlier, later = parts
        shown, unit = later.feedback.candidate, np.unique(later.feedback.unit, return_inverse=True)[1]

        priors = self._priors(earlier, [0, *(count for count in trees.ROUNDS if count <= most_rounds)])
        linear = next(priors)
        linear_fit, slope_error, _ = linear
        on_later = linear_fit.scores(later)
        expected_earlier = linear_fit.scores(earlier) + slope_error * earlier.feedback.depth
        later_errors = position_errors(earlier, expected_earlier, later)
        expected_later = on_later + slope_error * later.feedback.depth + later_errors
        expected_earlier += position_errors(earlier, expected_earlier, earlier)
        likely = likely_strength(earlier, expected_earlier, later, expected_later)

        def trial(fit: Fit, curve_error: float, setting: Setting, strength: float, on_later: Array) -> Trial:
            effects, memory = self._remembered(
                earlier, fit.scores(earlier) + curve_error * earlier.feedback.depth, strength
            )
            added = ContextForm("", [], [], effects=effects, needs=["query_id"], memory=memory)
            scores = sum(added.effects_on(data.candidates, data.candidates.features, shown).values(), on_later)
            scores = scores + added.remembered(data.candidates, shown) + curve_error * later.feedback.depth
            parts = np.bincount(unit, later.explained(scores + later_errors))
            return Trial(
                "trees" if "rounds" in setting else "memory", setting | {"memory": strength}, parts, later.dcg(scores)
            )

        likeliest_first = sorted(STRENGTHS, key=lambda strength: abs(np.log(strength / likely)))
        by_strength = [trial(*linear, strength, on_later) for strength in likeliest_first]
        chosen = first_close_to_best(by_strength, errors=1.0)
        by_rounds: list[Trial] = []
        for prior in priors:
            by_rounds.append(trial(*prior, chosen.setting["memory"], prior[0].scores(later)))
            if len(by_rounds) > 1 and by_rounds[-1].fit < by_rounds[-2].fit:
                break
        finalists = [chosen, *([best_of(by_rounds)] if by_rounds else [])]
        chosen = first_close_to_best(finalists, errors=1.0)
        leader = best_of([*by_strength, *by_rounds])
        rows = [
            trial_row(tried, leader, any(tried is one for one in finalists), chosen)
            for tried in (*by_strength, *by_rounds)
        ]
        return chosen.setting["memory"], int(chosen.setting.get("rounds", 0)), rows

    def _earlier_and_later(self, data: Dataset) -> tuple[Dataset, Dataset] | None:
        """The same sample of queries in both. None if there is nothing to tune, or too little to tune on."""
        repeats = len(self._queries) > 1 or not self.log.queries.all()
        if not repeats and self.plain.learner != "trees":
            return None
        try:
            parts = self.log.split(LATER_SHARE)
        except DataError:
            return None
        most = TUNING_CELLS // max(data.reader.width, 20)
        share = most / len(data.feedback)
        sampled = [
            sample_queries(self._feedback(of_sampled_queries(part, share), self._fading), share, 2 * most)
            for part in parts
        ]
        if not all(feedback.labels.any() for feedback in sampled):
            return None
        return data.with_feedback(sampled[0]), data.with_feedback(sampled[1])
