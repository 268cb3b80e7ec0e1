"""`train`: from a log and its bias to a Ranker."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.linear_model import Ridge

from ulter import progress
from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.evidence import evidence_scale
from ulter.bias.feedback import Feedback
from ulter.bias.label import Label
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError, SettingsError
from ulter.features.leaks import find_leaks, refuse
from ulter.logs.log import ClickLog
from ulter.ranking.context.fitting import ContextFitting
from ulter.ranking.context.training import context_form
from ulter.ranking.dataset import Dataset, lists_of, preparation_sample, sample_lists
from ulter.ranking.effects import Pairs, category_effects, open_categories, relevance_unit
from ulter.ranking.learners import LEARNERS, svm
from ulter.ranking.learners.base import Options
from ulter.ranking.learners.boosting import stored_trees
from ulter.ranking.learners.position import position_trees
from ulter.ranking.model.form import Form, Setting, TrialRow
from ulter.ranking.model.importance import with_importance
from ulter.ranking.model.inputs import choose_inputs
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.regressor import Regressor, RegressorRanker
from ulter.ranking.model.scorer import Seen
from ulter.ranking.personal.training import with_tastes
from ulter.ranking.svm.shards import Placement, on_threads, one_blas_thread
from ulter.ranking.tuning import Folds, Trial, choose, finalist, trial_rows
from ulter.sources.schema import normalise
from ulter.state.correction import Correction

SOLVED = ("svm", "naive")  # by the solver, which can start from an earlier model
UNCORRECTED = ("naive", "position")  # they need no curve, and so have no relevance to remember
TUNED_BESIDE = {"svm": ["svm", "naive"], "trees": ["linear", "trees"]}
# Past this many columns `auto` leaves the solver out, as its Newton steps cost their square.
WIDEST_FOR_THE_SOLVER = 200
MOST_EFFECTS = 500  # for each category: a search engine needs one feature for each
WARM_START_ITEMS = 5000
SPARSE_SAMPLE_CELLS = CELL_BUDGET // 4
FEWEST_IMPRESSIONS = 10
NO_FEATURES = "This model was trained on ids and clicks alone, so it has no features-only form."
MOST_ALONE = 0.99  # the share of rows that may be the only one of their impression


def train(
    log: ClickLog,
    bias: Bias | None = None,
    learner: str | Regressor = "auto",
    *,
    label: str = "click",
    conversion_weight: float = 0.5,
    preparation: str = "quantile",
    C: float | None = None,
    clip: float | None = None,
    half_life_days: float | None = None,
    context: bool = True,
    personalise: bool = True,
    features: Sequence[str] | None = None,
    not_leaks: Sequence[str] = (),
    warm_start: Ranker | None = None,
    seed: int = 0,
    placement: Placement = on_threads,
) -> Any:
    """Tune on validation clicks, then fit the chosen learner to the whole of `log`. Returns a Ranker.

    A log with no feature that varies gives a ranker with the context form alone.

    Args:
        bias: needed by every learner but "naive" and "position".
        learner: "svm" (Propensity SVM-Rank), "naive" (SVM-Rank on raw clicks), "linear" (ridge on
            corrected relevance), "trees" (LightGBM boosted from that), "position" (position as a
            feature), or "auto" for the best of the first four. Or any regressor with
            fit(X, y, sample_weight) and predict(X), which gives a RegressorRanker.
        label: "click", "conversion", "value", or "mixed" with `conversion_weight` as the conversions' share.
        preparation: "quantile" or "standard".
        C, clip: fix the SVM's cost or its least propensity instead of tuning it.
        half_life_days: halve an impression's weight with each such span of age.
        context: also train the context form, which uses the first stage's order, the list and memory.
        personalise: let the context form use each visitor's tastes, if the log shows that they help.
        features: the names of those to use; all by default.
        not_leaks: names or globs of features that the leak guard should accept.
        warm_start: an earlier SVM, for the solver to start from.
    """
    learner = normalise(learner) if isinstance(learner, str) else learner
    _check(log, bias, learner, preparation, C, clip)
    unused = _unused(log, features)
    accepted = [not_leaks] if isinstance(not_leaks, str) else list(not_leaks)
    allowed = accepted + unused
    refuse(find_leaks(log, bias=bias, allowed=allowed))
    counted = Label.named(label, conversion_weight)
    click_model = bias or Bias.assume(eta=0)
    counted.require_to_learn(log)
    if counted.value and learner == "position":
        raise SettingsError(
            'learner="position" learns the chance of a click or a conversion, and not a value.'
        )
    correction = _correction(log, click_model, counted)
    untamed = log
    log = correction.with_tamed_values(log)
    given = {"C": C, "clip": clip}
    fixed = {name: float(value) for name, value in given.items() if value is not None}
    options = Options(fixed, seed, placement=placement)

    def corrected(part: ClickLog) -> Feedback:
        clips = svm.clips(options) if learner in ("auto", "svm") else ()
        return click_model.feedback(part, counted, weight=part.recency(half_life_days), clips=clips)

    data, names = _dataset(log, corrected(log), preparation, unused)
    has_features = data.preparation.width > 0
    wants_context = context and isinstance(learner, str) and learner not in UNCORRECTED
    if not has_features and not wants_context:
        raise DataError(_nothing_to_learn_from(log))
    if not isinstance(learner, str):
        return RegressorRanker.fit(learner, data, counted, Seen.of(log))
    if not has_features:
        plain = Form("linear", inputs=[], terms=[])
    elif learner == "position":
        inputs = data.preparation.inputs
        no_terms = data.preparation.terms(np.zeros(data.preparation.width))
        trees = position_trees(log, inputs, counted, half_life_days, seed)
        plain = Form(learner, inputs, no_terms, trees)
    else:
        name, setting, trials = _tuned(data, log, corrected, learner, options)
        warm_options = replace(options, start=_projected(warm_start, data))
        plain = _fitted(data, name, setting, warm_options)
        plain = _with_effects(replace(plain, trials=trials), data, names)
    if has_features:
        plain = with_importance(plain, data)
    del data  # its matrix may be large, and the context form makes its own

    ranker = Ranker(
        **plain.parts(),
        conversions=counted.conversion,
        for_value=bool(counted.value),
        seen=Seen.of(log),
        fitted_on=Seen.of(log),
        refused=None if has_features else NO_FEATURES,
        rerank_depth=log.depth_in_sight or log.usual_depth,
        sparse=_sparse(log, names),
    )
    if not wants_context:
        return ranker
    fitting = ContextFitting(
        untamed, correction, plain, names, preparation, half_life_days, options
    )
    with one_blas_thread():
        for_strangers = replace(ranker, context=context_form(fitting))
        return with_tastes(for_strangers, untamed) if personalise else for_strangers


def _nothing_to_learn_from(log: ClickLog) -> str:
    cause = "every feature is constant or missing" if log.feature_names else "there are 0 features"
    return (
        f"{log.name}: {cause}, and only the context form can learn from ids and clicks alone. Leave learner and "
        "context at their defaults, or give a feature table, or name the log's own columns in feature_columns."
    )


def _correction(log: ClickLog, bias: Bias, label: Label) -> Correction:
    """How outcomes count in training and in memory. The gate judges by the true values.

    Of n values the largest sqrt(n) / 2 are cut to the next, so that no one order decides a model, and the share that
    is cut vanishes as the log grows. They are then scaled to add up to their effective number, as counts would.
    """
    if not label.value:
        return Correction(bias, label)
    one_layout = np.zeros(log.impressions, np.int32)
    values = log.tally(one_layout, log.weights).values_of_conversions()
    if not len(values):
        return Correction(bias, label)
    share_cut = 0.5 / np.sqrt(len(values))
    cap = float(np.quantile(values, 1 - share_cut))
    scale = evidence_scale(np.minimum(values, cap), np.ones(len(values)))
    return Correction(bias, label, value_cap=cap, value_scale=scale)


def _sparse(log: ClickLog, names: list[str]) -> list[str]:
    """Those of these features that are sometimes missing in the log."""
    sample = log.sample(SPARSE_SAMPLE_CELLS // max(len(log.feature_names), 1))
    gaps = np.isnan(log.features_of(sample.items.candidate)).any(axis=0)
    with_gaps = [log.feature_names[column] for column in np.flatnonzero(gaps)]
    return [name for name in with_gaps if name in names]


def _check(
    log: ClickLog,
    bias: Bias | None,
    learner: str | Regressor,
    preparation: str,
    C: float | None,
    clip: float | None,
) -> None:
    """Refuse settings that make no sense, and a log that is too small."""
    is_regressor = (
        hasattr(learner, "fit") and hasattr(learner, "predict") and not isinstance(learner, type)
    )
    if not is_regressor and learner not in ("auto", *LEARNERS, "position"):
        raise SettingsError(
            f"learner must be auto, {', '.join(LEARNERS)}, position, or an object with fit and predict."
        )
    if preparation not in ("quantile", "standard"):
        raise SettingsError("preparation must be quantile or standard.")
    if (C is not None and not C > 0) or (clip is not None and not 0 <= clip <= 1):
        raise SettingsError("C must be positive, and clip between 0 and 1.")
    if bias is None and learner not in UNCORRECTED:
        raise SettingsError(
            f'learner="{learner}" needs a bias: from ulter.calibrate, or ulter.Bias.assume.'
        )
    if log.impressions < FEWEST_IMPRESSIONS:
        raise DataError(f"{log.name}: {log.impressions} impressions are too few to train on.")
    require_lists(log)


def require_lists(log: ClickLog) -> None:
    """A ranker learns by comparing results that were shown together, so refuse a log that has next to none."""
    alone = int((log["length"] == 1).sum())
    if alone > MOST_ALONE * len(log):
        raise DataError(
            f"{log.name}: {alone:,} of {log.impressions:,} impressions have only one row, so there are no results to "
            "compare. impression_id must be the same for all the results of one list; it may be made of several "
            'columns. If each row holds a whole list, set format = "lists".'
        )


def _unused(log: ClickLog, features: Sequence[str] | None) -> list[str]:
    """The log's features that `features` leaves out."""
    if features is None:
        return []
    wanted = {normalise(name) for name in features}
    absent = wanted - {normalise(name) for name in log.feature_names}
    if absent:
        raise SettingsError(f"features: {log.name} has no feature {min(absent)}.")
    return [name for name in log.feature_names if normalise(name) not in wanted]


def _dataset(
    log: ClickLog, feedback: Feedback, kind: str, unused: Sequence[str]
) -> tuple[Dataset, list[str]]:
    """The data, and the names of the features in it."""
    if not feedback.labels.any():
        raise DataError(
            f"{log.name}: the label is 0 on every one of the {len(log):,} training rows."
        )
    sample = np.unique(preparation_sample(log, feedback).candidate)
    # A feature with no value yet, as one that is new in the holdout, would only be a burden on every caller.
    is_empty = np.isnan(log.features_of(sample)).all(axis=0)
    with_values = [log.feature_names[column] for column in np.flatnonzero(~is_empty)]
    names = [name for name in with_values if name not in unused]
    inputs = choose_inputs(log.candidates, sample, names)
    return Dataset.of(log, feedback, inputs, kind), names


def _tuned(
    data: Dataset,
    log: ClickLog,
    corrected: Callable[[ClickLog], Feedback],
    learner: str,
    options: Options,
) -> tuple[str, Setting, list[TrialRow]]:
    """The learner and the setting to fit, and everything that was tried."""
    width = data.preparation.width
    if learner == "auto":
        names = [name for name in LEARNERS if name not in SOLVED or width <= WIDEST_FOR_THE_SOLVER]
    else:
        names = TUNED_BESIDE.get(learner, [learner])
        if names[0] == learner:
            settings = LEARNERS[learner].settings(options, {})
            if len(settings) == 1:
                return learner, settings[0], []
    trials: dict[str, list[Trial]] = {}
    with one_blas_thread():
        folds = Folds(data, log, corrected)
        on_this_machine = replace(options, placement=on_threads)
        for name in names:
            chosen = {earlier: finalist(tried, width).setting for earlier, tried in trials.items()}
            settings = LEARNERS[name].settings(options, chosen)
            trials[name] = folds.trials(name, LEARNERS[name], settings, on_this_machine)
    best = choose(trials if learner == "auto" else {learner: trials[learner]}, width)
    every_trial = [trial for tried in trials.values() for trial in tried]
    finalists = [finalist(tried, width) for tried in trials.values()]
    return best.learner, best.setting, trial_rows(every_trial, finalists, best)


def _fitted(data: Dataset, learner: str, setting: Setting, options: Options) -> Form:
    """The features-only form that this learner and setting give on all the data."""
    progress.say(f"fitting {learner}")
    fit = next(LEARNERS[learner].fits(data, [setting], options))
    parameters = setting | ({} if fit.gap is None else {"duality_gap": fit.gap})
    trees = stored_trees(fit.booster) if fit.booster else []
    return Form(
        learner,
        data.preparation.inputs,
        data.preparation.terms(fit.coef),
        trees,
        parameters=parameters,
    )


def _with_effects(form: Form, data: Dataset, names: list[str]) -> Form:
    """Add effects for the values of categories that were too rare to get an input."""
    if form.learner in UNCORRECTED:
        return form
    categories = open_categories(data, names)
    if not categories:
        return form
    scores = form.score_lists(data.candidates, lists_of(data.feedback))
    unit = relevance_unit(data, scores) if form.learner in SOLVED else 1.0
    pairs = Pairs.of(data, unit * scores, data.half_exposure)
    found, _ = category_effects(data, pairs, categories, MOST_EFFECTS)
    # A category stays among the features whether or not it matters tonight, so that what serving must send is steady.
    effects = {}
    for name in categories:
        by_value = found.get(name, {})
        effects[name] = {value: effect / unit for value, effect in by_value.items()}
    return replace(form, effects=effects)


def _projected(earlier: Ranker | None, data: Dataset) -> Array | None:
    """The weights that come closest to an earlier SVM's scores under today's preparation."""
    if (
        earlier is None
        or earlier.learner not in SOLVED
        or earlier.inputs != data.preparation.inputs
    ):
        return None
    sample = data.with_feedback(sample_lists(data.feedback, WARM_START_ITEMS))
    earlier_scores = earlier.score_matrix(sample.raw())
    ridge = Ridge().fit(sample.X.astype(float), earlier_scores)
    return np.asarray(ridge.coef_)
