"""Train the context form: a prior from the features, the list and the first stage, and memory on top of it."""

from dataclasses import replace

import numpy as np

from ulter import progress
from ulter.budget import CELL_BUDGET
from ulter.ranking.context.fitting import ContextFitting
from ulter.ranking.context.memory import (
    USUAL_STRENGTH,
)
from ulter.ranking.context.tuning import ContextTuning
from ulter.ranking.dataset import (
    lists_of,
    sample_lists,
)
from ulter.ranking.learners.boosting import stored_trees
from ulter.ranking.model.form import ContextForm, Form
from ulter.ranking.model.importance import with_importance
from ulter.ranking.model.scorer import Seen
from ulter.state.replay import replay
from ulter.state.visitors import visitor_weights

PRIOR_CELLS = CELL_BUDGET // 2
FEWEST_PRIOR_ITEMS = 100_000


def context_form(fitting: ContextFitting) -> ContextForm:
    """Tune, fit the prior, and fill memory from the whole log."""
    progress.say("fitting the context form")
    data = fitting.dataset()
    strength, rounds, half_life_days, trials = ContextTuning(fitting).tuned(data)

    most = max(PRIOR_CELLS // data.reader.width, FEWEST_PRIOR_ITEMS)
    # The first stage can only add what the features miss, and a high k says that they miss little.
    trust = min(np.sqrt(USUAL_STRENGTH / strength), 1.0)
    sample = data.with_feedback(sample_lists(data.feedback, most))
    fit, curve_error, setting = next(fitting.priors(sample, [rounds], trust))
    learner = "svm" if fitting.plain.learner == "svm" else "linear"
    if rounds:
        learner = "trees"
    stored = stored_trees(fit.booster) if fit.booster else []
    prior = Form(learner, data.preparation.inputs, data.preparation.terms(fit.coef), stored)

    # A result's own effect is a kind of memory, so one visitor must not sway that either.
    by_visitor = visitor_weights(fitting.log)
    faded = data.with_feedback(fitting.feedback(fitting.log, half_life_days, by_visitor))
    scores = prior.score_lists(data.candidates, lists_of(faded.feedback))
    form, state = fitting.with_effects(prior, faded, scores, curve_error, strength)
    state = state.fading_in(half_life_days)
    replay(state, fitting.whole, fitting.queries)
    parameters = setting | {"memory": strength}
    if half_life_days != fitting.usual_half_life:
        parameters["half_life_days"] = half_life_days or 0.0
    form = replace(
        form,
        parameters=parameters,
        trials=trials,
        state=state.to_dict(),
        fitted_until=Seen.of(fitting.whole).time,
    )
    return with_importance(form, data)
