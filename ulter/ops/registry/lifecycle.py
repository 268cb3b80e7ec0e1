"""What a run reads from the registry before it trains, and what it writes there afterwards."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import ulter
from ulter.bias.bias import Bias
from ulter.config import Settings
from ulter.evaluation.drift import Profile
from ulter.ops.data.versioning import Snapshot
from ulter.ops.registry.history import rejected
from ulter.ops.registry.packaging import package
from ulter.ops.registry.registry import Registry, Version
from ulter.report.result import RunResult
from ulter.studies import Precedent


@dataclass(frozen=True)
class Standing:
    """The registry as a run found it."""

    versions: list[Version]
    moves: int
    precedent: Precedent
    champion: int | None = None
    profile: Profile | None = None
    champions: Sequence[int] = ()  # every version that has been one

    def made_from(self, fingerprint: str) -> Version | None:
        return next((v for v in self.versions if v.settled and v.tags.get("fingerprint") == fingerprint), None)

    @property
    def data_versions(self) -> list[str]:
        return [version.tags["data_version"] for version in self.versions if "data_version" in version.tags]


def read_standing(registry: Registry) -> Standing:
    moves = registry.history()
    versions = registry.versions()
    refused = {v.number: registry.ranker(v) for v in versions if v.number in rejected(moves)}
    windows = [version.tags["window"] for version in versions if version.settled and "window" in version.tags]
    former = partial(registry.rankers, {move.before for move in moves if move.before})
    if not moves or moves[-1].after is None:
        return Standing(versions, len(moves), Precedent(None, None, former, windows, refused))
    champion = registry.version(moves[-1].after)
    bias = registry.stored(champion, "bias")
    precedent = Precedent(registry.ranker(champion), bias and Bias.from_dict(bias), former, windows, refused)
    champions = sorted({move.after for move in moves if move.after})
    return Standing(versions, len(moves), precedent, champion.number, registry.stored(champion, "profile"), champions)


def fingerprint(snapshot: Snapshot, settings: Settings, suites: dict[str, Any]) -> str:
    """Equal for two runs that would train the same model."""
    inputs = [snapshot.hashes, settings.decisive(), suites, ulter.__version__]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def register(
    registry: Registry, result: RunResult, recipe: dict[str, Any], profile: Profile, tags: dict[str, str]
) -> int:
    """`recipe` is what `reproduce` needs beside the data: the settings, the suites and the warm start."""
    assert result.model and result.verdict
    companions = {"bias": result.bias and result.bias.to_dict(), "profile": profile, "recipe": recipe}
    with tempfile.TemporaryDirectory(dir=registry.workspace.private("scratch")) as folder:
        registry.client.log_artifacts(result.run_id, str(package(result.model, companions, Path(folder))), "model")
    verdict = result.verdict
    tags = tags | {
        "data_version": result.data_version,
        "learner": result.model.learner,
        "bias": result.bias_label,
        "outcome": verdict.outcome,
        "lift": f"{verdict.lift:+.4f} ({verdict.low:+.4f} to {verdict.high:+.4f})",
        "rerank_depth": str(verdict.depth or result.counts["longest_list"]),
    }
    if verdict.forms:
        tags["forms"] = "; ".join(f"{name}: {own.outcome}" for name, own in verdict.forms.items())
    if logged := verdict.over_logged:
        tags["lift_over_logged"] = f"{logged.lift:+.4f} ({logged.low:+.4f} to {logged.high:+.4f})"
    # MLflow shows a description as Markdown, so it holds no text from the log.
    description = f"{result.model.learner}: {verdict.outcome}, lift {tags['lift']}. The reasons are in the tags."
    return registry.add(result.run_id, tags, description)


def decide(registry: Registry, result: RunResult, standing: Standing) -> None:
    """Move the champion if the gate passed, and settle the version either way."""
    assert result.verdict and result.version
    result.status, result.reasons = "kept", list(result.verdict.reasons)
    if result.verdict.promote:
        if registry.promote_if_unchanged(result.version, " ".join(result.reasons[:2]), standing.moves):
            result.status = "promoted"
        else:
            result.reasons.insert(0, "The champion changed while this run was under way, so it promotes nothing.")
    result.champion = registry.champion()
    registry.settle(result.version, result.status, " ".join(result.reasons))
