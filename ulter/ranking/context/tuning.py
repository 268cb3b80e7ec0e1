"""Choose memory's strength and half-life, and the number of trees in the prior."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array, Salt, combine, uniform
from ulter.bias.feedback import Feedback
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError
from ulter.logs.log import ClickLog
from ulter.ranking.context.fitting import ContextFitting
from ulter.ranking.context.memory import (
    MOST_STRENGTH,
    USUAL_STRENGTH,
    likely_strength,
    usual_position,
)
from ulter.ranking.dataset import (
    Dataset,
    lists_of,
    of_sampled_queries,
    sample_lists,
    sample_queries,
)
from ulter.ranking.learners import trees
from ulter.ranking.learners.base import FittedModel
from ulter.ranking.model.form import Form, Setting, TrialRow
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
from ulter.scoring import Scores
from ulter.sources.schema import DAY
from ulter.state.correction import Showings

TUNING_CELLS = CELL_BUDGET // 10
LATER_SHARE = 0.2
HELD_OUT_RESULTS = 1 / 3
# Memory's k in expected clicks, of which validation must show a lead to leave the likeliest.
STRENGTHS = (0.25, 0.7, USUAL_STRENGTH, 6.0, 18.0, MOST_STRENGTH)
# Where validation cannot tell. Exploration loses little by a k that is too high, and much by one that is too low.
LIVE_STRENGTH = 3.0
# In days. Validation must show a lead for memory to fade faster than usual.
SHORTER_HALF_LIVES = (8.0, 2.0)


class Tuned(NamedTuple):
    """What tuning chose. `half_life_days` is memory's; None for a log with no times."""

    strength: float
    rounds: int
    half_life_days: float | None
    trials: list[TrialRow]


@dataclass(frozen=True)
class ContextTuning:
    """Settings are tried on later impressions, which have tomorrow's mix of old and new queries."""

    fitting: ContextFitting

    def tuned(self, data: Dataset) -> Tuned:
        """`data` is the whole log's."""
        fitting = self.fitting
        most_rounds = 0
        if fitting.plain.learner == "trees":
            most_rounds = int(fitting.plain.parameters.get("rounds", 0))
        parts = self._earlier_and_later(data)
        if parts is None:
            return Tuned(USUAL_STRENGTH, most_rounds, fitting.usual_half_life, [])
        earlier, later = parts
        unit = np.unique(later.feedback.unit, return_inverse=True)[1]

        rounds = [0, *(count for count in trees.ROUNDS if count <= most_rounds)]
        priors = fitting.priors(earlier, rounds)
        linear = next(priors)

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
            return _validated(setting, strength, later, scores + from_position, unit)

        linear_fit, slope_error, _ = linear
        strengths = self._likeliest_strengths(data, earlier, later, linear_fit, slope_error)
        by_strength = search(trial(*linear, strength) for strength in strengths)
        with_memory = first_close_to_best(by_strength, errors=1.0)
        strength = with_memory.setting["memory"]

        if fitting.memory_chose_the_results and most_rounds:
            without_trees, *by_rounds = self._trials_on_new_results(data, rounds)
            trials = [without_trees, *by_rounds]
        else:
            without_trees = with_memory
            by_rounds = search(trial(*prior, strength) for prior in priors)
            trials = by_strength + by_rounds
        chosen = with_trees_if_better(without_trees, by_rounds)
        finalists = [without_trees, best_of(by_rounds)] if by_rounds else [without_trees]
        rows = trial_rows(trials, finalists, chosen)

        by_half_life = {fitting.usual_half_life: with_memory}
        for days in self._shorter_half_lives():
            faded = data.with_feedback(self._sampled(fitting.log.split(LATER_SHARE)[0], data, days))
            by_half_life[days] = trial(*linear, strength, faded)
        best = first_close_to_best(list(by_half_life.values()), errors=1.0)
        half_life_days = next(days for days, own in by_half_life.items() if own is best)
        return Tuned(strength, int(chosen.setting.get("rounds", 0)), half_life_days, rows)

    def _likeliest_strengths(
        self, data: Dataset, earlier: Dataset, later: Dataset, fit: FittedModel, slope_error: float
    ) -> list[float]:
        """Those to try, the likeliest first."""
        fitting = self.fitting
        if fitting.memory_chose_the_results:
            # Such a log lacks the results that memory kept out, so memory would seem far less useful than it is.
            return [LIVE_STRENGTH]
        errors = fitting.position_errors(earlier, fit.scores(earlier), slope_error)
        measured = [earlier, later]
        if fitting.log.unsampled:
            # Memory will have far more clicks than validation gives it, so a wrong k costs more than shows there.
            measured = [
                data.with_feedback(fitting.feedback(part, fitting.usual_half_life))
                for part in fitting.log.split(LATER_SHARE)
            ]
        expected = [fit.scores(part) + errors[usual_position(part)] for part in measured]
        likely = likely_strength(measured[0], expected[0], measured[1], expected[1])
        return sorted(STRENGTHS, key=lambda strength: abs(np.log(strength / likely)))

    def _trials_on_new_results(self, data: Dataset, rounds: list[int]) -> list[Trial]:
        """For each rising number of trees, how well the prior ranks results that it was not fitted on.

        Trees can come to know results by their features. That looks good on later impressions of the same results, but
        memory knows those already, and such trees are noise for all the candidates that have not been tried.
        """
        feedback = sample_lists(data.feedback, TUNING_CELLS // max(data.reader.width, 20))
        sample = data.with_feedback(feedback)
        doc = data.candidates.doc[feedback.candidate]
        is_held_out = uniform(combine(doc, Salt.FOLDS)) < HELD_OUT_RESULTS
        fitted = sample.relabelled(replace(feedback, exposure=feedback.exposure * ~is_held_out))
        held_out = sample.relabelled(replace(feedback, exposure=feedback.exposure * is_held_out))
        unit = np.unique(feedback.unit, return_inverse=True)[1]
        return search(
            _validated(setting, LIVE_STRENGTH, held_out, fit.scores(held_out), unit)
            for fit, _, setting in self.fitting.priors(fitted, rounds)
        )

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
        form, state = self.fitting.with_effects(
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
        state.update(showings.where(np.isin(showings.query, self.fitting.queries)))

        ids = ids_of(candidates, lists_of(later.feedback))
        prior = fit.scores(later) + form.scorer.result_effect(ids)
        for effect in form.effects_on(candidates, later.feedback.candidate).values():
            prior += effect
        scores = Scores(prior, form.scorer.added(ids, prior, state))
        return scores.total, errors[usual_position(later)]

    def _shorter_half_lives(self) -> list[float]:
        """Those that this log is long enough to tell from the usual one, unless the user has set it."""
        if (
            self.fitting.log.times is None
            or self.fitting.half_life_days
            or len(self.fitting.queries) < 2
        ):
            return []
        span_days = np.ptp(self.fitting.log.times) / DAY
        return [days for days in SHORTER_HALF_LIVES if days < span_days]

    def _sampled(self, part: ClickLog, data: Dataset, half_life_days: float | None) -> Feedback:
        """Few enough queries to tune on, and the same ones in every part of the log."""
        most = TUNING_CELLS // max(data.reader.width, 20)
        share = most / len(data.feedback)
        feedback = self.fitting.feedback(of_sampled_queries(part, share), half_life_days)
        return sample_queries(feedback, share, 2 * most)

    def _earlier_and_later(self, data: Dataset) -> tuple[Dataset, Dataset] | None:
        """The same sample of queries in both. None if there is nothing to tune, or too little to tune on."""
        repeats = len(self.fitting.queries) > 1 or not self.fitting.log.queries.all()
        if not repeats:
            # Memory has nothing to hold, and held-out queries have already chosen the number of trees.
            return None
        try:
            parts = self.fitting.log.split(LATER_SHARE)
        except DataError:
            return None
        sampled = [self._sampled(part, data, self.fitting.usual_half_life) for part in parts]
        if not all(feedback.labels.any() for feedback in sampled):
            return None
        return data.with_feedback(sampled[0]), data.with_feedback(sampled[1])


def _validated(
    setting: Setting, strength: float, data: Dataset, scores: Array, unit: Array
) -> Trial:
    learner = "trees" if "rounds" in setting else "memory"
    return validate(learner, setting | {"memory": strength}, [(data, scores)], unit)
