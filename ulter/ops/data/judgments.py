"""True quality, where a team has graded judgments."""

from collections.abc import Mapping
from dataclasses import replace

from ulter.config import Settings
from ulter.errors import DataError, SettingsError
from ulter.ranking.model.ranker import Ranker
from ulter.ranks import ndcg
from ulter.sources.letor import read_letor
from ulter.sources.tables.batches import Source


def true_quality(sources: list[Source], models: Mapping[str, Ranker | None], settings: Settings) -> dict[str, float]:
    """NDCG@k of each model on a team's graded judgments."""
    if not sources:
        return {}
    judgments = read_letor(sources, encoding=settings.encoding)
    if names := settings.judgment_features:
        if len(names) != len(judgments.names):
            raise SettingsError(
                f"judgment_features names {len(names)} features, and the judgments have {len(judgments.names)}."
            )
        judgments = replace(judgments, names=names)
    if not (judgments.grades > 0).any():
        raise DataError(f"{sources[0].name}: no result has a grade above 0.")
    try:
        scores = {
            role: model.predict(judgments.frame()) for role, model in models.items() if model and not model.refused
        }
    except DataError as error:
        raise DataError(
            f"{sources[0].name}: {error} Name the file's features, in order, in judgment_features."
        ) from None
    return {
        role: float(ndcg(score, judgments.grades, judgments.offsets, settings.gate.k).mean())
        for role, score in scores.items()
    }
