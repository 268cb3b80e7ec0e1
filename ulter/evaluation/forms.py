"""A model's two forms are judged apart, so that whichever one a caller gets is one that has passed."""

from collections.abc import Mapping
from dataclasses import replace

from ulter.evaluation.verdict import Verdict
from ulter.features import FEATURES_ONLY
from ulter.ranking.model.scorer import Scorer


def forms_of(model: Scorer | None) -> Mapping[str, Scorer | None]:
    """Each form by its name, the context form first. None is the logged order, which has one."""
    return {FEATURES_ONLY: None} if model is None else model.forms


def rival_of(form: str, champion: Scorer | None) -> Scorer | None:
    """What a caller of this form gets from the champion today; None if it gets nothing."""
    forms = forms_of(champion)
    return forms.get(form, forms.get(FEATURES_ONLY))


def if_all_pass(verdicts: Mapping[str, Verdict]) -> Verdict:
    """For a model that is served as it is: the weakest form's verdict, which then holds for any caller."""
    form = min(verdicts, key=lambda form: (verdicts[form].promote, verdicts[form].low))
    passed = [name for name, verdict in verdicts.items() if verdict.promote]
    hint = [
        f'If every caller gets the {name} form, pass form="{name}".'
        for name in passed
        if form not in passed
    ]
    return _led_by(form, verdicts, hint)


def if_any_passes(verdicts: Mapping[str, Verdict]) -> Verdict:
    """For a model whose failed forms are replaced: the weakest that passed, or else the one that came nearest."""
    passed = [name for name, verdict in verdicts.items() if verdict.promote]
    if passed:
        return _led_by(min(passed, key=lambda form: verdicts[form].low), verdicts, [])
    return _led_by(max(verdicts, key=lambda form: verdicts[form].low), verdicts, [])


def _led_by(form: str, verdicts: Mapping[str, Verdict], notes: list[str]) -> Verdict:
    """This form's verdict, with a line on each other form among its reasons."""
    if len(verdicts) == 1:
        return verdicts[form]
    others = [
        f"The {name} form: {' '.join(verdict.reasons[:2])}"
        for name, verdict in verdicts.items()
        if name != form
    ]
    why, *rest = verdicts[form].reasons
    return replace(
        verdicts[form],
        reasons=[f"The {form} form: {why}", *rest, *others, *notes],
        forms=dict(verdicts),
    )
