"""What a run reads from the registry before it trains, and what it writes there afterwards."""

import hashlib
import json
import tempfile
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import ulter
from ulter.bias.bias import Bias
from ulter.config import Settings
from ulter.evaluation.drift import Profile
from ulter.ops.data.versioning import Snapshot
from ulter.ops.registry import tracking
from ulter.ops.registry.history import Move, rejected
from ulter.ops.registry.outside import About
from ulter.ops.registry.packaging import package
from ulter.ops.registry.registry import NOT_PROMOTED, Registry, Version, policies_of
from ulter.report.result import Night, RunResult
from ulter.report.top import top_of
from ulter.studies import EarlierRuns

NIGHT_TAG = "over_first_stage"


@dataclass(frozen=True)
class RegistryState:
    """The registry as a run found it.

    Attributes:
        versions: newest first, without copies and renewals, and with their runs' notes among the tags.
        moves: how often the champion had changed. A run promotes nothing if that count has grown since.
        profile: a summary of the champion's training data, to measure drift against.
        champions: the champion, and the first version of every policy that has been the champion.
    """

    versions: list[Version]
    moves: int
    earlier_runs: EarlierRuns
    champion: int | None = None
    profile: Profile | None = None
    champions: Sequence[int] = ()

    def made_from(self, fingerprint: str) -> Version | None:
        """The newest version whose run had this fingerprint and reached a decision."""
        for version in self.versions:
            if version.settled and version.tags.get("fingerprint") == fingerprint:
                return version
        return None

    @property
    def data_versions(self) -> list[str]:
        return [
            version.tags["data_version"]
            for version in self.versions
            if "data_version" in version.tags
        ]

    @property
    def nights(self) -> list[Night]:
        """What each earlier run measured against the first stage, oldest first."""
        nights = []
        for version in reversed(self.versions):
            by_hand = version.decision.startswith("promoted by hand")
            for passed, *figures in json.loads(version.tags.get(NIGHT_TAG, "[]")):
                promoted = by_hand or (passed and version.number in self.champions)
                nights.append(Night(version.number, version.created[:10], promoted, *figures))
        return nights


def read_state(registry: Registry) -> RegistryState:
    """Read all that a run needs from the registry, before it trains."""
    moves = registry.history()
    every_version = registry.versions()
    versions = _originals_with_notes(registry, every_version)
    earlier_runs = _earlier_runs(registry, moves, every_version, versions)
    policies = policies_of(every_version)
    champions = sorted({policies.of(move.after) for move in moves if move.after})
    if not moves or moves[-1].after is None:
        return RegistryState(versions, len(moves), earlier_runs, champions=champions)

    champion = registry.version(moves[-1].after)
    stored_bias = registry.stored(champion, "bias")
    bias = Bias.from_dict(stored_bias) if stored_bias else None
    return RegistryState(
        versions,
        len(moves),
        replace(earlier_runs, champion=registry.model(champion), bias=bias),
        champion=champion.number,
        profile=registry.stored(champion, "profile"),
        champions=sorted({*champions, champion.number}),
    )


def _originals_with_notes(registry: Registry, versions: list[Version]) -> list[Version]:
    """The versions that are not copies or renewals, each with its run's notes added to its tags."""
    notes = tracking.notes_by_run(registry.client, registry.workspace)
    return [
        replace(version, tags=version.tags | notes.get(version.run_id, {}))
        for version in versions
        if not (version.copy_of or version.renews)
    ]


def _earlier_runs(
    registry: Registry, moves: list[Move], every_version: list[Version], originals: list[Version]
) -> EarlierRuns:
    """What earlier runs have left, apart from the champion."""
    policies = policies_of(every_version)
    rolled_back = rejected(moves, policies)
    rejected_models = {
        version.number: registry.model(version)
        for version in every_version
        if version.number in rolled_back and version.is_ours
    }
    windows = [
        version.tags["window"]
        for version in originals
        if version.settled and "window" in version.tags
    ]
    # A policy's first version stands for its renewals, or each night would load one model more.
    former_champions = {policies.of(move.before) for move in moves if move.before}
    return EarlierRuns(
        former=partial(registry.rankers, former_champions),
        windows=windows,
        rejected=rejected_models,
    )


def fingerprint(
    snapshot: Snapshot, settings: Settings, suites: Mapping[str, object], outside: object = None
) -> str:
    """Equal for two runs that would train, or judge, the same model."""
    inputs = [snapshot.hashes, settings.decisive(), suites, ulter.__version__, outside]
    as_text = json.dumps(inputs, sort_keys=True)
    return hashlib.sha256(as_text.encode()).hexdigest()[:32]


def register(
    registry: Registry,
    result: RunResult,
    recipe: Mapping[str, object],
    profile: Profile,
    notes: dict[str, str],
    outside: tuple[Path, About] | None = None,
) -> int:
    """Store a run's model, and add it to the registry as a new version. Returns its number.

    Args:
        recipe: what `reproduce` needs beside the data: the settings, the suites and the warm start.
        notes: what later runs need to know about this one.
        outside: the folder and description of the model, if it is not one of ulter's own.
    """
    assert result.verdict
    companions = {
        "bias": result.bias and result.bias.to_dict(),
        "profile": profile,
        "recipe": recipe,
    }
    if outside:
        model_folder, about = outside
        registry.client.log_artifacts(result.run_id, str(model_folder), "model")
        for name, content in (companions | {"about": about}).items():
            registry.client.log_text(result.run_id, json.dumps(content), f"outside/{name}.json")
    else:
        assert result.model
        with tempfile.TemporaryDirectory(dir=registry.workspace.private("scratch")) as scratch:
            model_folder = package(result.model, companions, Path(scratch))
            registry.client.log_artifacts(result.run_id, str(model_folder), "model")
    verdict = result.verdict
    figures = []
    for night in result.tonight:
        passed = result.forms[night.form].promote
        figures.append([passed, night.form, night.noun, night.share, night.low, night.high])
    all_notes = notes | {NIGHT_TAG: json.dumps(figures)}
    tracking.keep_notes(registry.client, result.run_id, all_notes)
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


def decide(registry: Registry, result: RunResult, state: RegistryState) -> None:
    """Move the champion if the gate passed, and settle the version either way."""
    assert result.verdict and result.version
    result.status = "kept"
    result.reasons = list(result.verdict.reasons)
    if result.verdict.promote:
        why = " ".join(top_of(result).reasons[:2])
        if registry.promote_if_unchanged(result.version, why, state.moves):
            result.status = "promoted"
        else:
            overtaken = "The champion changed while this run was under way, so it promotes nothing."
            result.reasons.insert(0, overtaken)
    result.champion = registry.champion()
    decision = "promoted" if result.status == "promoted" else NOT_PROMOTED
    # MLflow's table shows a version's description raw, and its page as Markdown, so it is plain and our own.
    alarm = "Click tracking looks broken. " if result.outages else ""
    link = tracking.report_link(registry.client, result.run_id)
    description = f"{alarm}{result.decision}. {link}"
    registry.client.update_model_version(registry.name, str(result.version), description)
    registry.settle(result.version, decision, " ".join(top_of(result).reasons))
