"""Which features matter to a form."""

from dataclasses import replace
from typing import TypeVar

import numpy as np

from ulter.ranking.dataset import Dataset, sample_lists
from ulter.ranking.model.explanation import REST, contributions
from ulter.ranking.model.form import ContextForm, Form
from ulter.ranking.model.inputs import Lists

SAMPLE_ITEMS = 1000

AnyForm = TypeVar("AnyForm", bound=Form)


def with_importance(form: AnyForm, data: Dataset) -> AnyForm:
    """Each feature's share of how far the contributions spread within lists."""
    sample = data.with_feedback(sample_lists(data.feedback, SAMPLE_ITEMS))
    shown = sample.feedback.candidate
    effects = form.effects_on(data.candidates, data.candidates.features, shown)
    added = {}
    if isinstance(form, ContextForm):
        lists = Lists(shown, sample.feedback.offsets, np.full(len(shown), np.nan))
        ids = form.ids_of(data.candidates, lists)
        prior = sum(effects.values(), form.score_matrix(sample.raw()))
        added = form.scorer.beyond_features(
            ids, prior + form.scorer.result_effect(ids.query, ids.doc)
        )
    parts = contributions(form.scorer, sample.raw(), effects, added).drop(columns=REST)
    spread = (parts - parts.groupby(sample.feedback.list_of).transform("mean")).std(ddof=0)
    shares = spread.sort_values(ascending=False, kind="stable") / (spread.sum() or 1.0)
    return replace(form, importance=shares.to_dict())
