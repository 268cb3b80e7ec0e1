"""Register the champion with the newest clicks in its memory, and move the alias to that version."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

from ulter.ops.registry import tracking
from ulter.ops.registry.lifecycle import RegistryState
from ulter.ops.registry.packaging import package
from ulter.ops.registry.registry import NOT_PROMOTED, RENEWED_FOLDER, RENEWS_TAG, Registry, Version
from ulter.ranking.model.ranker import Ranker
from ulter.report.result import RunResult

KEPT_TAGS = ("learner", "bias", "outcome", "lift", "rerank_depth")


def renew(
    registry: Registry,
    result: RunResult,
    state: RegistryState,
    renewed: Ranker,
    recipe: Mapping[str, object],
) -> int | None:
    """The renewal's number, or None if the champion has changed since the run began. A retry adds nothing."""
    champion = registry.version(state.champion)
    why = f"Version {champion.policy}, with the newest clicks in its memory."
    registered = [
        version.number
        for version in registry.versions()
        if version.run_id == result.run_id and version.renews
    ]
    if registered:
        number = registered[-1]
    else:
        _store(registry, result.run_id, champion, renewed, recipe)
        tags = {name: champion.tags[name] for name in KEPT_TAGS if name in champion.tags}
        tags |= {"data_version": result.data_version, RENEWS_TAG: str(champion.policy)}
        description = f"{why} {tracking.report_link(registry.client, result.run_id)}"
        number = registry.add_version(result.run_id, RENEWED_FOLDER, tags, description)

    if registry.promote_if_unchanged(number, why, state.moves):
        registry.settle(number, f"renews version {champion.policy}", why)
        return number
    registry.settle(number, NOT_PROMOTED, "The champion changed while its run was under way.")
    return None


def _store(
    registry: Registry,
    run_id: str,
    champion: Version,
    renewed: Ranker,
    recipe: Mapping[str, object],
) -> None:
    """Its files go beside the challenger's. The curve and the profile stay those that its weights came from."""
    companions = {
        "bias": registry.stored(champion, "bias"),
        "profile": registry.stored(champion, "profile"),
        "recipe": {**recipe, "renewed_from": champion.number},
    }
    with tempfile.TemporaryDirectory(dir=registry.workspace.private("scratch")) as scratch:
        folder = package(renewed, companions, Path(scratch))
        registry.client.log_artifacts(run_id, str(folder), RENEWED_FOLDER)
