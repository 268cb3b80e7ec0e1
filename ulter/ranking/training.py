"""`train`: from a log and its bias to a Ranker."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from ulter import progress
from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.bias.feedback import Feedback
from ulter.bias.label import Label
from ulter.errors import DataError, SettingsError
from ulter.features.leaks import find_leaks, refuse
from ulter.logs.log import ClickLog
from ulter.ranking.dataset import EVIDENCE_HALF, Dataset, sample_lists
from ulter.ranking.learners import base as learners
from ulter.ranking.learners.base import CLIPS, COSTS, RIDGES, ROUNDS, Context, Learner, Setting
from ulter.ranking.learners.boosting import stored_trees
from ulter.ranking.learners.position import position_trees
from ulter.ranking.model import scoring
from ulter.ranking.model.importance import with_importance
from ulter.ranking.model.ranker import Ranker, Seen
from ulter.ranking.preparation import Preparation, choose_inputs, input_matrix
from ulter.ranking.svm.shards import Placement, on_threads, one_blas_thread
from ulter.ranking.tuning import Folds, Trial, as_rows, choose, finalist
from ulter.sources.schema import normalise

# From the one to prefer when they are close. The naive baseline has to win clearly.
LEARNERS: dict[str, Learner] = {
    "linear": learners.linear,
    "svm": learners.svm,
    "trees": learners.trees,
    "naive": learners.svm,
}
SOLVED = ("svm", "naive")  # by the solver, which can start from an earlier model
PREPARATION_CELLS = 4_000_000
WARM_START_ITEMS = 5000
FEWEST_IMPRESSIONS = 10


def train(
    log: ClickLog,
    bias: Bias | None = None,
    learner: str = "auto",
    *,
    label: str = "click",
    conversion_weight: float = 0.5,
    preparation: str = "quantile",
    C: float | None = None,
    clip: float | None = None,
    half_life_days: float | None = None,
    features: Sequence[str] | None = None,
    not_leaks: Sequence[str] = (),
    warm_start: Ranker | None = None,
    seed: int = 0,
    placement: Placement = on_threads,
) -> Ranker:
    """Tune on validation clicks, then fit the chosen learner to the whole of `log`.

    Args:
        bias: needed by every learner but "naive" and "position".
        learner: "svm" (Propensity SVM-Rank), "naive" (SVM-Rank on raw clicks), "linear" (ridge on
            corrected relevance), "trees" (LightGBM boosted from that), "position" (position as a
            feature), or "auto" for the best of the first four.
        label: "click", "conversion", or "mixed" with `conversion_weight` as the conversions' share.
        preparation: "quantile" or "standard".
        C, clip: fix the SVM's cost or its least propensity instead of tuning it.
        half_life_days: halve an impression's weight with each such span of age.
        features: the names of those to use; all by default.
        not_leaks: names or globs of features that the leak guard should accept.
        warm_start: an earlier SVM, for the solver to start from.
    """
    learner = normalise(learner)
    _check(log, bias, learner, preparation, C, clip)
    unused = _unused(log, features)
    refuse(find_leaks(log, bias=bias, allowed=[*([not_leaks] if isinstance(not_leaks, str) else not_leaks), *unused]))
    counted = Label.named(label, conversion_weight)
    clips = CLIPS if clip is None else (float(clip),)

    def corrected(part: ClickLog) -> Feedback:
        wanted = clips if learner in ("auto", "svm") else ()
        return (bias or Bias.assume(eta=0)).feedback(part, counted, weight=part.recency(half_life_days), clips=wanted)

    data = _dataset(log, corrected(log), preparation, unused)
    inputs, width = data.preparation.inputs, data.preparation.width
    ranker = partial(Ranker, inputs=inputs, conversions=counted.conversion, seen=Seen.of(log))

    if learner == "position":
        trees = position_trees(log, inputs, counted, half_life_days, seed)
        return with_importance(ranker(learner, terms=data.preparation.terms(np.zeros(width)), trees=trees), data)

    costs = COSTS if C is None else (float(C),)
    grids: dict[str, list[Setting]] = {
        "linear": [{"ridge": ridge} for ridge in RIDGES],
        "svm": [{"C": cost, "clip": clip} for clip in clips for cost in costs],
        "naive": [{"C": cost} for cost in costs],
    }
    rows: list[dict[str, Any]] = []
    if len(grids.get(learner, ())) == 1:
        setting = grids[learner][0]
    else:
        with one_blas_thread():
            trials = _tune(data, log, corrected, learner, grids, Context(seed))
        chosen = choose(trials if learner == "auto" else {learner: trials[learner]}, width)
        learner, setting, rows = chosen.learner, chosen.setting, as_rows(trials, chosen, width)
    progress.say(f"fitting {learner}")
    fit = next(LEARNERS[learner](data, [setting], Context(seed, _projected(warm_start, data), placement)))
    parameters = setting | ({} if fit.gap is None else {"duality_gap": fit.gap})
    trees = stored_trees(fit.booster) if fit.booster else []
    return with_importance(
        ranker(learner, terms=data.preparation.terms(fit.coef), trees=trees, parameters=parameters, trials=rows), data
    )


def _check(
    log: ClickLog, bias: Bias | None, learner: str, preparation: str, C: float | None, clip: float | None
) -> None:
    if learner not in ("auto", "position", *LEARNERS) or preparation not in ("quantile", "standard"):
        raise SettingsError(
            f"learner must be auto, {', '.join(LEARNERS)} or position, and preparation quantile or standard."
        )
    if (C is not None and not C > 0) or (clip is not None and not 0 <= clip <= 1):
        raise SettingsError("C must be positive, and clip between 0 and 1.")
    if bias is None and learner not in ("naive", "position"):
        raise SettingsError(f'learner="{learner}" needs a bias: from ulter.calibrate, or ulter.Bias.assume.')
    if not log.feature_names:
        raise DataError(
            f"{log.name} has 0 features. Give a feature table, or name the log's own columns in feature_columns."
        )
    if log.impressions < FEWEST_IMPRESSIONS:
        raise DataError(f"{log.name}: {log.impressions} impressions are too few to train on.")


def _unused(log: ClickLog, features: Sequence[str] | None) -> list[str]:
    if features is None:
        return []
    if absent := set(map(normalise, features)) - set(map(normalise, log.feature_names)):
        raise SettingsError(f"features: {log.name} has no feature {min(absent)}.")
    return [name for name in log.feature_names if normalise(name) not in map(normalise, features)]


def _dataset(log: ClickLog, feedback: Feedback, kind: str, unused: Sequence[str]) -> Dataset:
    if not feedback.labels.any():
        raise DataError(f"{log.name}: the label is 0 on every one of the {len(log):,} training rows.")
    sample = np.unique(sample_lists(feedback, PREPARATION_CELLS // max(len(log.feature_names), 40)).candidate)
    # A feature with no value yet, as one that is new in the holdout, would only be a burden on every caller.
    empty = np.isnan(log.candidates.features[sample]).all(axis=0)
    left_out = {*unused, *np.array(log.feature_names, object)[empty]}
    inputs = [item for item in choose_inputs(log.candidates, sample) if item["feature"] not in left_out]
    preparation = Preparation.fit(
        inputs, input_matrix(inputs, log.feature_names, log.candidates.features[sample]), kind
    )
    if not preparation.width:
        raise DataError(f"{log.name}: every feature is constant or missing, so there is nothing to learn from.")
    rate = feedback.labels.sum(dtype=float) / feedback.exposure.sum(dtype=float)
    return Dataset(feedback, log.candidates, preparation, log.scratch, EVIDENCE_HALF / rate)


def _tune(
    data: Dataset,
    log: ClickLog,
    corrected: Callable[[ClickLog], Feedback],
    learner: str,
    grids: dict[str, list[Setting]],
    context: Context,
) -> dict[str, list[Trial]]:
    folds = Folds(data, log, corrected)
    wanted = {"auto": list(LEARNERS), "svm": ["svm", "naive"], "trees": ["linear", "trees"]}.get(learner, [learner])
    trials: dict[str, list[Trial]] = {}
    for name in wanted:
        if name == "trees":
            base = finalist(trials["linear"], data.preparation.width).setting
            grids = grids | {name: [base | {"rounds": rounds} for rounds in ROUNDS]}
        trials[name] = folds.trials(name, LEARNERS[name], grids[name], context, until_worse=name == "trees")
    return trials


def _projected(earlier: Ranker | None, data: Dataset) -> Array | None:
    """The weights that come closest to an earlier SVM's scores under today's preparation."""
    if earlier is None or earlier.learner not in SOLVED or earlier.inputs != data.preparation.inputs:
        return None
    sample = data.with_feedback(sample_lists(data.feedback, WARM_START_ITEMS))
    X, scores = (sample.X - sample.X.mean(axis=0, dtype=float), scoring.score_inputs(vars(earlier), sample.raw()))
    return np.linalg.solve(X.T @ X + np.eye(X.shape[1]), X.T @ scores)
