"""SVM-Rank on raw clicks: the baseline."""

from collections.abc import Mapping

from ulter.ranking.learners import svm
from ulter.ranking.learners.base import Options
from ulter.ranking.model.form import Setting


def settings(options: Options, chosen: Mapping[str, Setting]) -> list[Setting]:
    return [{"C": cost} for cost in svm.costs(options)]


fits = svm.fits
