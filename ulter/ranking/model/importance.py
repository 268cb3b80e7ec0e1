"""Which features matter to a form."""

from dataclasses import replace
from typing import TypeVar

from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.model.explanation import REST, contributions
from ulter.ranking.model.form import ContextForm, Form

SAMPLE_ITEMS = 1000

AnyForm = TypeVar("AnyForm", bound=Form)


def with_importance(form: AnyForm, data: Dataset) -> AnyForm:
    """Each feature's share of how far the contributions spread within lists."""
    sample = data.with_feedback(sample_lists(data.feedback, SAMPLE_ITEMS))
    shown = sample.feedback.candidate
    effects = form.effects_on(data.candidates, data.candidates.features, shown)
    remembered = form.remembered(data.candidates, shown) if isinstance(form, ContextForm) else None
    parts = contributions(form.scorer, sample.raw(), effects, remembered).drop(columns=REST)
    spread = (parts - parts.groupby(sample.feedback.list_of).transform("mean")).std(ddof=0)
    shares = spread.sort_values(ascending=False, kind="stable") / (spread.sum() or 1.0)
    return replace(form, importance=shares.to_dict())
