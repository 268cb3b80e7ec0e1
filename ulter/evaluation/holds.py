"""What a model needs from its callers and its log, and when that leaves its promotion to a person."""

from collections.abc import Sequence

from ulter.features import CONTEXT
from ulter.logs.log import ClickLog
from ulter.ranking.model.scorer import Scorer
from ulter.sources.schema import normalise
from ulter.sources.tables.feature_columns import matches


def missing_features(model: Scorer | None, log: ClickLog, lost: Sequence[str]) -> list[str]:
    """The features of `model` that the log no longer gives, or gives as another kind."""
    if model is None or model.features is None:
        return []
    is_category = {
        normalise(name): name in log.candidates.levels
        for name in log.feature_names
        if name not in lost
    }
    categorical = model.categorical
    missing = []
    for name in model.features:
        given = is_category.get(normalise(name))
        has_changed_kind = categorical is not None and given != (name in categorical)
        if given is None or has_changed_kind:
            missing.append(name)
    return missing


def holds_for_callers(
    challenger: Scorer,
    champion: Scorer | None,
    serving_features: Sequence[str],
    unsent: Sequence[str],
) -> list[str]:
    """The reasons why requests that work today might be refused once the challenger serves."""
    holds = []
    new = [name for name in _new_needs(challenger, champion) if not matches(name, serving_features)]
    if new:
        holds.append(
            f"The challenger needs {listed(new)}, and the champion does not, so callers may not send it. "
            "Promote by hand once they do, or list what they send under serving_features in [gate]."
        )
    if champion and not champion.ranker and challenger.refused:
        holds.append(
            "It passed only where it knows the query and the page, and an outside champion cannot stand in, so "
            "callers that send features alone would be refused. If all send context, promote it by hand."
        )
    needed = [name for name in challenger.features or () if name in unsent]
    if needed:
        holds.append(
            f"The challenger needs {listed(needed)}, so the service would refuse its callers' requests."
        )
    return holds


def listed(names: Sequence[str]) -> str:
    noun = "the feature" if len(names) == 1 else "the features"
    return f"{noun} {', '.join(names[:10])}"


def _new_needs(challenger: Scorer, champion: Scorer | None) -> list[str]:
    if champion is None or not champion.features:
        return []
    known = set(map(normalise, champion.features))
    new = [name for name in challenger.features or () if normalise(name) not in known]
    if CONTEXT in champion.forms and CONTEXT in challenger.forms:
        new += [name for name in challenger.schema.needs if name not in champion.schema.needs]
    return new
