"""Choose settings, and a learner, on validation clicks from the training window."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from ulter import progress
from ulter.arrays import Array, Salt, combine
from ulter.bias.feedback import Feedback
from ulter.logs.log import ClickLog
from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.learners.base import Learner, Options
from ulter.ranking.model.form import Setting, TrialRow

FOLDS = 4
MOST_CELLS = 5_000_000
FEWEST_QUERIES = 40
LARGE_LOG_CLICKS = 30_000
MANY_ITEMS = 120_000
USUAL_RIDGE = (
    25.0  # for each column, as the features together explain about as much however many they are
)
CLOSE = (
    2.0  # standard errors; with several rivals, one would often lead by a single error through luck
)


@dataclass(frozen=True)
class Trial:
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
        return float((self.parts - other.parts).std() * np.sqrt(len(self.parts)))


class Folds:
    """Whole queries are held out, or trees would be rewarded for remembering them."""

    def __init__(
        self, data: Dataset, log: ClickLog, correct: Callable[[ClickLog], Feedback]
    ) -> None:
        most = MOST_CELLS // max(data.preparation.width, 20)
        if len(np.unique(data.feedback.unit[:100_000])) >= FEWEST_QUERIES:
            feedback = sample_lists(data.feedback, most)
            unit, fold = feedback.unit, combine(feedback.unit, Salt.FOLDS) % np.uint64(FOLDS)
        else:
            # With a handful of queries, those are all there is to rank; hold out impressions instead.
            log = log.sample(most * 10)
            groups = combine(log["key"], Salt.FOLDS) % np.uint64(FEWEST_QUERIES)
            parts = {
                group: sample_lists(correct(log.select(groups == group)), most // FEWEST_QUERIES)
                for group in np.unique(groups)
            }
            feedback = Feedback.join(list(parts.values()))
            unit = np.repeat(list(parts), [len(part.unit) for part in parts.values()])
            fold, data = unit % np.uint64(FOLDS), replace(data, copies=len(parts))
        data = data.with_feedback(feedback)
        # A small log is cross-validated. Two folds are evidence enough with many clicks, and one with many lists too.
        large = feedback.labels.sum() > LARGE_LOG_CLICKS
        one_is_enough = len(feedback) > (most / 2 if large else MANY_ITEMS)
        held = np.unique(fold)[: 1 if one_is_enough else 2 if large else FOLDS]
        self.pairs = [
            (data.take(fold != number), data.take(fold == number))
            for number in held
            if (fold != number).any()
        ]
        self.unit = pd.factorize(np.concatenate([unit[fold == number] for number in held]))[0]

    def trials(
        self, name: str, learner: Learner, settings: Sequence[Setting], options: Options
    ) -> list[Trial]:
        progress.say(f"tuning {name}")
        trials: list[Trial] = []
        paths = [learner.fits(training, settings, options) for training, _ in self.pairs]
        for setting, fits in zip(settings, zip(*paths, strict=True), strict=True):
            scored = [
                (held, fit.scores(held)) for fit, (_, held) in zip(fits, self.pairs, strict=True)
            ]
            parts = np.bincount(
                self.unit, np.concatenate([held.explained(scores) for held, scores in scored])
            ) / len(scored)
            trials.append(
                Trial(
                    name,
                    setting,
                    parts,
                    float(np.mean([held.dcg(scores) for held, scores in scored])),
                )
            )
            if "rounds" in setting and len(trials) > 1 and trials[-1].fit < trials[-2].fit:
                break  # more trees have begun to fit the noise
        return trials


def best_of(trials: Sequence[Trial]) -> Trial:
    return max(trials, key=lambda trial: trial.fit)


def first_close_to_best(preferred_first: Sequence[Trial], errors: float = CLOSE) -> Trial:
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
    return first_close_to_best(
        sorted(
            trials, key=lambda trial: abs(np.log(trial.setting["ridge"] / (USUAL_RIDGE * width)))
        )
    )


def choose(trials: dict[str, list[Trial]], width: int) -> Trial:
    """The finalist of the first learner that is not clearly worse than the best.

    Trees only add to the linear finalist, at little risk, so a lead of one standard error over it is enough.
    """
    chosen = finalist(
        trials[first_close_to_best([best_of(tried) for tried in trials.values()]).learner], width
    )
    if chosen.learner == "linear" and "trees" in trials:
        boosted = best_of(trials["trees"])
        return boosted if boosted.fit - chosen.fit > boosted.error_against(chosen) else chosen
    return chosen


def trial_row(trial: Trial, leader: Trial, is_finalist: bool, chosen: Trial) -> TrialRow:
    return {
        "learner": trial.learner,
        "parameters": trial.setting,
        "fit": trial.fit,
        "fit_error": trial.error_against(leader),
        "dcg": trial.dcg,
        "best": is_finalist,
        "chosen": trial is chosen,
    }


def as_rows(trials: dict[str, list[Trial]], chosen: Trial, width: int) -> list[TrialRow]:
    leader = best_of([best_of(tried) for tried in trials.values()])
    return [
        trial_row(trial, leader, trial is finalist(tried, width), chosen)
        for tried in trials.values()
        for trial in tried
    ]
