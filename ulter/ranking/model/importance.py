"""Which features matter to a form."""

from dataclasses import replace
from typing import TypeVar

from ulter.ranking.dataset import Dataset, lists_of, sample_lists
from ulter.ranking.model.explanation import REST, contributions
from ulter.ranking.model.form import Form
from ulter.ranking.model.inputs import LogReader

SAMPLE_ITEMS = 1000

AnyForm = TypeVar("AnyForm", bound=Form)


def with_importance(form: AnyForm, data: Dataset) -> AnyForm:
    """Each feature's share of how far the contributions spread within lists."""
    sample = sample_lists(data.feedback, SAMPLE_ITEMS)
    lists = LogReader(data.candidates, form.scorer.schema).of_lists(lists_of(sample))
    parts = contributions(form.scorer, lists).drop(columns=REST)
    list_means = parts.groupby(sample.list_of).transform("mean")
    spread = (parts - list_means).std(ddof=0)
    shares = spread.sort_values(ascending=False, kind="stable") / (spread.sum() or 1.0)
    return replace(form, importance=shares.to_dict())
