"""The one tuner: it chooses settings, and a learner, on validation clicks from the training window.

Both forms use it. The features-only form validates on held-out queries (`Folds`), and the context form on later
impressions. Either way `validate` measures a setting, `search` goes through the settings, `first_close_to_best`
chooses among them, and `trial_rows` records them in the model.
"""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ulter import progress
from ulter.arrays import Array, Salt, combine
from ulter.bias.feedback import Feedback
from ulter.budget import CELL_BUDGET
from ulter.logs.log import ClickLog
from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.learners.base import FittedModel, Learner, Options
from ulter.ranking.model.form import Setting, TrialRow

FOLDS = 4
MOST_CELLS = CELL_BUDGET // 8
FEWEST_QUERIES = 40
LARGE_LOG_CLICKS = 30_000
MANY_ITEMS = 120_000  # from here one fold is held out, from half as many two, and so on
# The usual ridge for each column. The features together explain about as much however many they are.
USUAL_RIDGE = 25.0
# The standard errors within which two trials tie. With several rivals, one would often lead by one error through luck.
CLOSE = 2.0


@dataclass(frozen=True)
class Trial:
    """How well one learner did with one setting on the validation clicks."""

    learner: str
    setting: Setting
    parts: Array  # each validation query's part in `fit`
    dcg: float

    @property
    def fit(self) -> float:
        """The correlation of scores with corrected relevance, within lists.

        It uses every result, where DCG@10 uses a few, and so tells settings apart on far fewer clicks.
        """
        return float(self.parts.sum())

    def error_against(self, other: "Trial") -> float:
        """The standard error of the difference between the two trials' `fit`."""
        differences = self.parts - other.parts
        return float(differences.std() * np.sqrt(len(differences)))


def validate(
    learner: str, setting: Setting, scored: Sequence[tuple[Dataset, Array]], unit: Array
) -> Trial:
    """Measure one setting by its scores on each validation set.

    `unit` has a code for each list of those sets, in order. Lists with the same code count as one observation.
    """
    explained = np.concatenate([data.explained(scores) for data, scores in scored])
    parts = np.bincount(unit, explained) / len(scored)
    dcg = np.mean([data.dcg(scores) for data, scores in scored])
    return Trial(learner, setting, parts, float(dcg))


def search(candidates: Iterable[Trial]) -> list[Trial]:
    """Run the trials in order, and stop once more trees do worse, since they have begun to fit the noise."""
    trials: list[Trial] = []
    for trial in candidates:
        is_worse = bool(trials) and trial.fit < trials[-1].fit
        trials.append(trial)
        if is_worse and "rounds" in trial.setting:
            break
    return trials


class Folds:
    """Pairs of training and validation data. Whole queries are held out, or trees would gain by remembering them."""

    def __init__(
        self, data: Dataset, log: ClickLog, correct: Callable[[ClickLog], Feedback]
    ) -> None:
        most_items = MOST_CELLS // max(data.preparation.width, 20)
        queries = len(np.unique(data.feedback.unit[:100_000]))
        if queries >= FEWEST_QUERIES:
            feedback = sample_lists(data.feedback, most_items)
            unit = feedback.unit
            fold = combine(unit, Salt.FOLDS) % np.uint64(FOLDS)
        else:
            # With a handful of queries, those are all there is to rank, so hold out impressions instead.
            groups = _impression_groups(log, correct, most_items)
            feedback = Feedback.join(list(groups.values()))
            lists_in_group = [len(group.unit) for group in groups.values()]
            unit = np.repeat(list(groups), lists_in_group)
            fold = unit % np.uint64(FOLDS)
            data = replace(data, copies=len(groups))
        data = data.with_feedback(feedback)

        held_folds = np.unique(fold)[: _folds_needed(feedback, most_items)]
        self.pairs = [
            (data.take(fold != number), data.take(fold == number))
            for number in held_folds
            if (fold != number).any()
        ]
        held_units = np.concatenate([unit[fold == number] for number in held_folds])
        self.unit = pd.factorize(held_units)[0]

    def trials(
        self, name: str, learner: Learner, settings: Sequence[Setting], options: Options
    ) -> list[Trial]:
        """Fit the learner's settings on each training set, and measure them on its validation set."""
        progress.say(f"tuning {name}")
        fits_by_fold = [learner.fits(training, settings, options) for training, _ in self.pairs]
        fits_by_setting = zip(*fits_by_fold, strict=True)
        return search(
            validate(name, setting, self._scored(fits), self.unit)
            for setting, fits in zip(settings, fits_by_setting, strict=True)
        )

    def _scored(self, fits: Sequence[FittedModel]) -> list[tuple[Dataset, Array]]:
        """Each validation set, with the scores of the model that was fitted without it."""
        held_out = [validation for _, validation in self.pairs]
        return [(data, fit.scores(data)) for fit, data in zip(fits, held_out, strict=True)]


def _impression_groups(
    log: ClickLog, correct: Callable[[ClickLog], Feedback], most_items: int
) -> dict[np.uint64, Feedback]:
    """Deal the impressions into random groups, which stand in for queries, and correct each on its own."""
    log = log.sample(most_items * 10)
    group_of = combine(log["key"], Salt.FOLDS) % np.uint64(FEWEST_QUERIES)
    groups = {}
    for group in np.unique(group_of):
        feedback = correct(log.select(group_of == group))
        groups[group] = sample_lists(feedback, most_items // FEWEST_QUERIES)
    return groups


def _folds_needed(feedback: Feedback, most_items: int) -> int:
    """A small log is cross-validated. With many clicks or many items, fewer folds are evidence enough."""
    if feedback.labels.sum() > LARGE_LOG_CLICKS:
        return 1 if len(feedback) > most_items / 2 else 2
    return min(math.ceil(MANY_ITEMS / len(feedback)), FOLDS)


def best_of(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.fit)


def first_close_to_best(preferred_first: Sequence[Trial], errors: float = CLOSE) -> Trial:
    """The most preferred trial that is within so many standard errors of the best."""
    best = best_of(preferred_first)
    return next(
        trial
        for trial in preferred_first
        if best.fit - trial.fit <= errors * trial.error_against(best)
    )


def finalist(trials: Sequence[Trial], width: int) -> Trial:
    """One learner's setting. A ridge leaves its usual value only as far as the clicks clearly ask.

    Validation sees only results that were shown, and so undervalues what shrinkage does for the others.
    """
    if trials[0].learner != "linear":
        return best_of(trials)

    def distance_from_usual(trial: Trial) -> float:
        return float(abs(np.log(trial.setting["ridge"] / (USUAL_RIDGE * width))))

    return first_close_to_best(sorted(trials, key=distance_from_usual))


def with_trees_if_better(linear: Trial, boosted: Sequence[Trial]) -> Trial:
    """Trees only add to the linear model, at little risk, so a lead of one standard error over it is enough."""
    if not boosted:
        return linear
    return first_close_to_best([linear, best_of(boosted)], errors=1.0)


def choose(trials: dict[str, list[Trial]], width: int) -> Trial:
    """The finalist of the first learner that is not clearly worse than the best."""
    best_of_each = [best_of(tried) for tried in trials.values()]
    learner = first_close_to_best(best_of_each).learner
    chosen = finalist(trials[learner], width)
    if learner == "linear":
        return with_trees_if_better(chosen, trials.get("trees", []))
    return chosen


def trial_rows(
    trials: Sequence[Trial], finalists: Sequence[Trial], chosen: Trial
) -> list[TrialRow]:
    """What was tried, as the model stores it."""
    leader = best_of(trials)
    return [
        TrialRow(
            learner=trial.learner,
            parameters=trial.setting,
            fit=trial.fit,
            fit_error=trial.error_against(leader),
            dcg=trial.dcg,
            best=any(trial is own for own in finalists),
            chosen=trial is chosen,
        )
        for trial in trials
    ]
