"""What a run reads from the registry before it trains, and what it writes there afterwards."""

import hashlib
import json
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import ulter
from ulter.bias.bias import Bias
from ulter.config import Settings
from ulter.evaluation.drift import Profile
from ulter.ops.data.versioning import Snapshot
from ulter.ops.registry import tracking
from ulter.ops.registry.history import rejected
from ulter.ops.registry.outside import About
from ulter.ops.registry.packaging import package
from ulter.ops.registry.registry import NOT_PROMOTED, Registry, Version
from ulter.report.result import Night, RunResult
from ulter.report.top import top_of
from ulter.studies import EarlierRuns

NIGHT_TAG = "over_first_stage"


@dataclass(frozen=True)
class RegistryState:
    """The registry as a run found it. `versions` leaves out copies, and has their runs' notes among the tags."""

    versions: list[Version]
    moves: int
    precedent: EarlierRuns
    champion: int | None = None
    profile: Profile | None = None
    champions: Sequence[int] = ()  # every version that has been one

    def made_from(self, fingerprint: str) -> Version | None:
        return next(
            (v for v in self.versions if v.settled and v.tags.get("fingerprint") == fingerprint),
            None,
        )

    @property
    def data_versions(self) -> list[str]:
        return [
            version.tags["data_version"]
            for version in self.versions
            if "data_version" in version.tags
        ]

    @property
    def nights(self) -> list[Night]:
        """Oldest first."""
        nights = []
        for version in reversed(self.versions):
            by_hand = version.decision.startswith("promoted by hand")
            for passed, *figures in json.loads(version.tags.get(NIGHT_TAG, "[]")):
                promoted = by_hand or (passed and version.number in self.champions)
                nights.append(Night(version.number, version.created[:10], promoted, *figures))
        return nights


def read_state(registry: Registry) -> RegistryState:
    moves, every_version = registry.history(), registry.versions()
    notes = tracking.notes_by_run(registry.client, registry.workspace)
    originals = [version for version in every_version if not version.copy_of]
    versions = [
        replace(version, tags=version.tags | notes.get(version.run_id, {})) for version in originals
    ]
    refused = {
        v.number: registry.model(v)
        for v in every_version
        if v.number in rejected(moves) and v.is_ours
    }
    windows = [
        version.tags["window"]
        for version in versions
        if version.settled and "window" in version.tags
    ]
    former = partial(registry.rankers, {move.before for move in moves if move.before})
    if not moves or moves[-1].after is None:
        return RegistryState(
            versions, len(moves), EarlierRuns(None, None, former, windows, refused)
        )
    champion = registry.version(moves[-1].after)
    bias = registry.stored(champion, "bias")
    precedent = EarlierRuns(
        registry.model(champion), bias and Bias.from_dict(bias), former, windows, refused
    )
    champions = sorted({move.after for move in moves if move.after})
    return RegistryState(
        versions,
        len(moves),
        precedent,
        champion.number,
        registry.stored(champion, "profile"),
        champions,
    )


def fingerprint(
    snapshot: Snapshot, settings: Settings, suites: dict[str, Any], outside: object = None
) -> str:
    """Equal for two runs that would train, or judge, the same model."""
    inputs = [snapshot.hashes, settings.decisive(), suites, ulter.__version__, outside]
    return hashlib.sha256(json.dumps(inputs, sort_keys=True).encode()).hexdigest()[:32]


def register(
    registry: Registry,
    result: RunResult,
    recipe: dict[str, Any],
    profile: Profile,
    notes: dict[str, str],
    outside: tuple[Path, About] | None = None,
) -> int:
    """`recipe` is what `reproduce` needs beside the data: the settings, the suites and the warm start.

    `notes` are what later runs need to know about this one.
    """
    assert result.verdict
    companions = {
        "bias": result.bias and result.bias.to_dict(),
        "profile": profile,
        "recipe": recipe,
    }
    if outside:
        registry.client.log_artifacts(result.run_id, str(outside[0]), "model")
        for name, content in (companions | {"about": outside[1]}).items():
            registry.client.log_text(result.run_id, json.dumps(content), f"outside/{name}.json")
    else:
        assert result.model
        with tempfile.TemporaryDirectory(dir=registry.workspace.private("scratch")) as folder:
            registry.client.log_artifacts(
                result.run_id, str(package(result.model, companions, Path(folder))), "model"
            )
    verdict = result.verdict
    figures = [
        [
            result.forms[night.form].promote,
            night.form,
            night.noun,
            night.share,
            night.low,
            night.high,
        ]
        for night in result.tonight
    ]
    tracking.keep_notes(registry.client, result.run_id, notes | {NIGHT_TAG: json.dumps(figures)})
    tags = {
        "data_version": result.data_version,
        "learner": result.learner,
        "bias": result.bias_label,
        "outcome": verdict.outcome,
        "lift": f"{verdict.lift:+.4f} ({verdict.low:+.4f} to {verdict.high:+.4f})",
        "rerank_depth": str(verdict.depth or result.counts["longest_list"]),
    }
    if outside:
        tags["outside"] = "true"
    return registry.add(result.run_id, tags, "Its run has not reached a decision.")


def decide(registry: Registry, result: RunResult, standing: RegistryState) -> None:
    """Move the champion if the gate passed, and settle the version either way."""
    assert result.verdict and result.version
    result.status, result.reasons = "kept", list(result.verdict.reasons)
    if result.verdict.promote:
        why = " ".join(top_of(result).reasons[:2])
        if registry.promote_if_unchanged(result.version, why, standing.moves):
            result.status = "promoted"
        else:
            result.reasons.insert(
                0, "The champion changed while this run was under way, so it promotes nothing."
            )
    result.champion = registry.champion()
    decision = "promoted" if result.status == "promoted" else NOT_PROMOTED
    # MLflow's table shows a version's description raw, and its page as Markdown, so it is plain and our own.
    alarm = "Click tracking looks broken. " if result.outages else ""
    description = (
        f"{alarm}{result.decision}. {tracking.report_link(registry.client, result.run_id)}"
    )
    registry.client.update_model_version(registry.name, str(result.version), description)
    registry.settle(result.version, decision, " ".join(top_of(result).reasons))
