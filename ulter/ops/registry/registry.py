"""MLflow's model registry: versions, the champion, and every move of its alias."""

import getpass
import json
import re
import tempfile
import time
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from typing import Any

from mlflow import MlflowClient
from mlflow.entities.model_registry import ModelVersion, RegisteredModel
from mlflow.exceptions import MlflowException

from ulter.errors import DataError, SettingsError
from ulter.ops.registry import outside, store
from ulter.ops.registry.history import Action, Move, Policies, succession
from ulter.ops.workspace import Workspace
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.scorer import Scorer

# MLflow's UI hides tags with this prefix. If they were shown, a year of moves would bury the versions.
HISTORY_TAG = "mlflow.ulter.history."
HIDDEN = "mlflow.ulter."
NOT_PROMOTED = "not promoted"

# The values of the tag `data_changed`, which says why a version can no longer be reproduced.
ERASED = "users were erased from it"
EXPIRED = "it passed the retention limit"

# A version's files never change. So allowing a refused form makes a copy, which has this tag and a folder of its own.
ALLOWS_TAG = "allows_every_form_of"
ALLOWED_SUFFIX = "-with-every-form"

# A renewal is the champion with a newer memory. Its tag names the version that first had those weights.
RENEWS_TAG = "renews"
RENEWED_FOLDER = "model-renewed"

MODEL_ADDRESS = re.compile(r"models:/([\w.\-]+)(?:@([\w\-]+)|/(\d+))")


@dataclass(frozen=True)
class Version:
    """One version of the registered model. `source` is where its files are, and `created` is a time in UTC."""

    number: int
    run_id: str
    source: str
    created: str
    tags: dict[str, str]

    @property
    def settled(self) -> bool:
        """Whether its run got as far as a decision. A killed run's version has none."""
        return "decision" in self.tags

    @property
    def is_ours(self) -> bool:
        """Whether ulter registered it, or the version that it is a copy of."""
        return "data_version" in self.tags

    @property
    def is_outside(self) -> bool:
        return "outside" in self.tags

    @property
    def copy_of(self) -> str | None:
        """The version that it copies, if any, in words or as an address.

        MLflow's "Promote model" copies a version with all its tags, and moves no alias.
        """
        if self.source.startswith("models:/"):
            return self.source
        if ALLOWS_TAG in self.tags:
            return f"version {self.tags[ALLOWS_TAG]}, with its features-only form allowed"
        return None

    @property
    def renews(self) -> int | None:
        """The version whose memory it renews, if any. A copy from another model knows only that model's numbers."""
        if RENEWS_TAG not in self.tags or self.source.startswith("models:/"):
            return None
        return int(self.tags[RENEWS_TAG])

    @property
    def policy(self) -> int:
        """One number for a version and all its renewals."""
        return self.renews or self.number

    @property
    def folder(self) -> str:
        """Where its MLflow model is, among its run's artifacts."""
        folder = RENEWED_FOLDER if RENEWS_TAG in self.tags else "model"
        return folder + ALLOWED_SUFFIX if ALLOWS_TAG in self.tags else folder

    @property
    def decision(self) -> str:
        """What became of it, in the words of `ulter status`."""
        if self.copy_of:
            return f"a copy of {self.copy_of}"
        recorded = self.tags.get("decision", "unfinished")
        # The first release stored "kept", meaning the champion, for a version that was not promoted.
        return NOT_PROMOTED if recorded == "kept" else recorded

    @property
    def depth(self) -> int:
        """How many of the first stage's results it may rerank."""
        return int(self.tags["rerank_depth"])


def _as_version(stored: ModelVersion) -> Version:
    tags = {name.removeprefix(HIDDEN): value for name, value in stored.tags.items()}
    created = _moment(stored.creation_timestamp / 1000)
    return Version(int(stored.version), stored.run_id, stored.source, created, tags)


def policies_of(versions: Collection[Version]) -> Policies:
    return Policies({version.number: version.policy for version in versions})


def _moment(seconds: float) -> str:
    """Seconds since 1970 as an ISO time in UTC."""
    return f"{datetime.fromtimestamp(seconds, UTC):%Y-%m-%dT%H:%M:%SZ}"


class RegistryReader:
    """Reads one registered model in MLflow: its versions, aliases and files. It needs no workspace."""

    def __init__(self, client: MlflowClient, name: str) -> None:
        self.client = client
        self.name = name

    def _model(self) -> RegisteredModel | None:
        try:
            return self.client.get_registered_model(self.name)
        except MlflowException as error:
            if error.error_code == "RESOURCE_DOES_NOT_EXIST":
                return None
            raise

    def identity(self) -> str | None:
        """The same on every machine that uses this registered model, and for no other model. None until it exists."""
        model = self._model()
        return f"{self.name}-{model.creation_timestamp}" if model else None

    def data_versions_in_use(self) -> set[str]:
        """The data that versions were made from, unless it has passed the retention limit."""
        ours = [version for version in self.versions() if version.is_ours]
        return {
            version.tags["data_version"]
            for version in ours
            if version.tags.get("data_changed") != EXPIRED
        }

    def champion(self) -> int | None:
        return self.aliased("champion")

    def aliased(self, alias: str) -> int | None:
        """The number of the version that has this alias, if one has."""
        model = self._model()
        return int(model.aliases[alias]) if model and alias in model.aliases else None

    def versions(self) -> list[Version]:
        """Newest first."""
        search = partial(self.client.search_model_versions, f"name = '{self.name}'", 1000)
        stored: Iterator[ModelVersion] = store.every_page(search)
        found = [_as_version(version) for version in stored]
        return sorted(found, key=lambda version: version.number, reverse=True)

    def version(self, number: int | None = None) -> Version:
        """The champion, if no number is given."""
        number = self.champion() if number is None else number
        if number is None:
            raise SettingsError(
                "There is no champion yet. Run `ulter run`, or `ulter promote VERSION`."
            )
        versions = {version.number: version for version in self.versions()}
        if number not in versions:
            raise SettingsError(
                f"{self.name} has no version {number}. The newest is {max(versions, default='none')}."
            )
        return versions[number]

    def stored(self, version: Version, name: str) -> Any:
        """One of the JSON files that travel with a model."""
        if not version.is_ours:
            raise DataError(
                f"Version {version.number} of {self.name} was not made by ulter. To use it, give it to `ulter judge`."
            )
        place = "outside" if version.is_outside else f"{version.folder}/artifacts"
        with tempfile.TemporaryDirectory() as folder:
            path = store.download(self.client, version.run_id, f"{place}/{name}.json", folder)
            return json.loads(path.read_bytes())

    def ranker(self, version: Version, use: str = "loaded by its address") -> Ranker:
        """Load a version that must be one of ulter's own rankers. `use` completes the error if it is not."""
        if version.is_outside:
            raise SettingsError(
                f"Version {version.number} is an outside model ({version.tags.get('learner')}), so it cannot be {use}: "
                "ulter has only its scores. `ulter score`, `ulter serve` and MLflow's load_model can use it."
            )
        return Ranker.from_dict(self.stored(version, "ranker"))

    def rankers(self, numbers: Collection[int]) -> list[Ranker]:
        """Those of these versions that still exist, and are ulter's own rankers."""
        wanted = [version for version in self.versions() if version.number in numbers]
        return [
            self.ranker(version) for version in wanted if version.is_ours and not version.is_outside
        ]


def registered(address: str) -> tuple[Ranker, Version]:
    """The model at models:/NAME@ALIAS or models:/NAME/NUMBER, in the store that MLflow is set to."""
    found = MODEL_ADDRESS.fullmatch(address)
    if not found:
        raise SettingsError(f"{address} is not an address such as models:/ulter-ranker@champion.")
    name, alias, number = found.groups()
    with store.reaching():
        reader = RegistryReader(store.connect_as_set(), name)
        if alias:
            number = reader.aliased(alias)
        if number is None:
            raise SettingsError(f"{address}: the registry has no such model, or no such alias yet.")
        version = reader.version(int(number))
        return reader.ranker(version), version


class Registry(RegistryReader):
    """A workspace's registered model, to read and to change."""

    def __init__(self, workspace: Workspace) -> None:
        self.workspace = workspace
        super().__init__(store.connect(workspace), workspace.settings.registry.model)

    def _outside_folder(self, version: Version) -> Path:
        with outside.download_folder(self.workspace) as folder:
            downloaded = store.download(self.client, version.run_id, "model", str(folder))
            return outside.kept(self.workspace, downloaded)

    def named_folder(self, version: Version) -> Path:
        """An outside model's files, if a person has named them."""
        folder = self._outside_folder(version)
        outside.require_named(self.workspace, folder, version.number)
        return folder

    def model(self, version: Version) -> Scorer:
        """A Ranker, or an outside model."""
        if version.is_outside:
            return outside.load(self.named_folder(version), self.stored(version, "about"))
        return self.ranker(version)

    def add(self, run_id: str, tags: dict[str, str], description: str) -> int:
        """Register a run's model as the challenger. Doing so again, as a retry does, adds nothing."""
        if self._model() is None:
            self.client.create_registered_model(
                self.name,
                description="A ranker trained by ulter. `ulter status` lists every move of the champion.",
            )
        numbers_by_run = {version.run_id: version.number for version in reversed(self.versions())}
        number = numbers_by_run.get(run_id)
        if number is None:
            number = self.add_version(run_id, "model", tags, description)
        self.client.set_registered_model_alias(self.name, "challenger", str(number))
        return number

    def add_version(self, run_id: str, folder: str, tags: dict[str, str], description: str) -> int:
        """Register the model in this folder of a run's artifacts. No alias moves."""
        source = f"{self.client.get_run(run_id).info.artifact_uri}/{folder}"
        created = self.client.create_model_version(
            self.name, source, run_id, tags, description=description
        )
        return int(created.version)

    def settle(self, number: int, decision: str, reasons: str) -> None:
        """Record the decision that a version's run came to."""
        self.tag(number, {"reasons": reasons, "decision": decision})

    def attach_live_test(self, number: int, result: Mapping[str, object], summary: str) -> None:
        """Store the result of an online test with the version that it tested."""
        run_id = self.version(number).run_id
        file_name = _moment(time.time()).replace(":", "")
        self.client.log_dict(run_id, dict(result), f"online/{file_name}.json")
        one_line = " ".join(summary.splitlines())
        self.tag(number, {"online_outcome": str(result["outcome"]), "online": one_line})

    def tag(self, number: int, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            self.client.set_model_version_tag(self.name, str(number), key, value[:4000])

    def history(self) -> list[Move]:
        """Every move of the champion, oldest first. A move made elsewhere is recorded when it is first seen."""
        with self.workspace.lock("champion"):
            model = self._model()
            tags = model.tags if model else {}
            keys = sorted(key for key in tags if key.startswith(HISTORY_TAG))
            moves = [Move.from_json(tags[key]) for key in keys]
            recorded = moves[-1].after if moves else None
            actual = self.champion()
            if recorded != actual:
                why = "The alias was found here: moved in MLflow itself, or by a run that was then killed."
                move = Move("outside", recorded, actual, "unknown", _moment(time.time()), why)
                self._record(move, len(moves))
                moves.append(move)
            return moves

    def _record(self, move: Move, earlier: int) -> None:
        """Add a move to the history, after so many earlier ones."""
        key = f"{HISTORY_TAG}{earlier + 1:05}"
        self.client.set_registered_model_tag(self.name, key, move.to_json())

    def _move(self, action: Action, number: int | None, why: str, moves: list[Move]) -> Move:
        """Make a version the champion, or none, and record that after `moves`, the history so far."""
        if number is None:
            self.client.delete_registered_model_alias(self.name, "champion")
        else:
            self.client.set_registered_model_alias(self.name, "champion", str(number))
        before = moves[-1].after if moves else None
        now = _moment(time.time())
        move = Move(action, before, number, getpass.getuser(), now, why[:600])
        self._record(move, len(moves))
        return move

    def promote_if_unchanged(self, number: int, why: str, moves_seen: int) -> bool:
        """The gate's promotion. MLflow has no compare-and-set, so this looks again just before it moves."""
        with self.workspace.lock("champion"):
            moves = self.history()
            if len(moves) == moves_seen:
                self._move("gate", number, why, moves)
            return self.champion() == number

    def follow_the_service(
        self, action: Action, before: int | None, after: int | None, why: str
    ) -> bool:
        """Record a fall-back or a restore. Returns whether `after` is now the champion.

        A champion that has been chosen meanwhile stays. A fall-back is then still recorded, for the nightly run.
        """
        with self.workspace.lock("champion"):
            moves = self.history()
            champion = self.champion()
            versions = self.versions()
            existing = {version.number for version in versions}
            policies = policies_of(versions)
            if policies.of(champion) == policies.of(before):
                before = champion  # it may have been renewed since the service last looked
            move = Move(action, before, after, "ulter serve", _moment(time.time()), why[:600])
            if moves and self._repeats(moves[-1], replace(move, after=champion), policies):
                return champion == after  # an earlier try got this far
            if champion == before and after in existing:
                self.client.set_registered_model_alias(self.name, "champion", str(after))
                champion = after
            elif champion == before and champion is not None and action == "fallback":
                self.client.delete_registered_model_alias(self.name, "champion")
                champion = None
            if action == "fallback" or champion == after:
                self._record(replace(move, after=champion), len(moves))
            return champion == after

    @staticmethod
    def _repeats(recorded: Move, move: Move, policies: Policies) -> bool:
        """Whether the move differs from the recorded one only in its time, or by a renewal."""
        is_same_policy = policies.of(recorded.before) == policies.of(move.before)
        as_recorded = replace(move, before=recorded.before, when=recorded.when)
        return is_same_policy and as_recorded == recorded

    def promote(self, number: int, why: str) -> Move | None:
        """A person's promotion; None if it is the champion already.

        If the gate refused the version's features-only form, a copy that allows it becomes the champion.
        """
        version = self.version(number)
        if version.is_outside:
            outside.name_it(self.workspace, self._outside_folder(version))
        # Never point the alias at something that does not load.
        ranker = self.model(version).ranker
        promoted = number
        if ranker and ranker.refused and ranker.inputs:
            promoted = self._with_every_form_allowed(version)
        with self.workspace.lock("champion"):
            moves = self.history()
            if self.champion() == promoted:
                return None
            move = self._move("promote", promoted, why, moves)
        self.tag(number, {"decision": f"promoted by hand ({move.who})"})
        return move

    def _with_every_form_allowed(self, version: Version) -> int:
        """The number of a copy that has no refusal. Plain MLflow reads only a model's files, so a tag would not do."""
        allowed_folder = version.folder + ALLOWED_SUFFIX
        for other in self.versions():
            if other.run_id == version.run_id and other.folder == allowed_folder:
                return other.number
        with tempfile.TemporaryDirectory(dir=self.workspace.private("scratch")) as scratch:
            folder = store.download(self.client, version.run_id, version.folder, scratch)
            # The file stays in its own format, which the code beside it reads.
            path = folder / "artifacts" / "ranker.json"
            allowed = json.loads(path.read_bytes()) | {"refused": None}
            path.write_text(json.dumps(allowed), encoding="utf-8")
            self.client.log_artifacts(version.run_id, str(folder), allowed_folder)
        original = self.client.get_model_version(self.name, str(version.number))
        tags = original.tags | {
            ALLOWS_TAG: str(version.number),
            "features_only": f"allowed by {getpass.getuser()}",
        }
        description = f"Version {version.number}, with its features-only form allowed by hand."
        return self.add_version(version.run_id, allowed_folder, tags, description)

    def rollback(self, why: str) -> Move:
        """Go back to the previous champion that still exists, or else to the first stage.

        The versions that the present champion renews are passed over.
        """
        with self.workspace.lock("champion"):
            moves = self.history()
            champion = self.champion()
            versions = self.versions()
            policies = policies_of(versions)
            others = {
                version.number for version in versions if version.policy != policies.of(champion)
            }
            earlier = [number for number in succession(moves, policies) if number in others]
            if earlier:
                # Never point the alias at something that does not load.
                self.model(self.version(earlier[-1]))
                return self._move("rollback", earlier[-1], why, moves)
            if champion is None:
                raise SettingsError(
                    "There is no champion to roll back. `ulter promote VERSION` picks any version."
                )
            return self._move("rollback", None, why, moves)
