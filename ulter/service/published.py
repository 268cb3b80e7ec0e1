"""What the controller publishes in the shared store: its plan, the models that a plan may ask for, and itself."""

import json
from pathlib import Path
from typing import cast

from ulter.errors import PassingError
from ulter.live.controller import Champion
from ulter.live.plan import Plan
from ulter.ops.shared.store import SharedStore
from ulter.ops.workspace import Workspace
from ulter.service.deployment import DeployedVersion

PLAN, CONTROLLER, MODELS = "plan.json", "controller.json", "models"


def model_name(of: Plan | Champion) -> str:
    """Another registry may use the same number, so the name has the policy too."""
    return f"{MODELS}/{of.version}-{of.policy}.json"


def read_plan(store: SharedStore) -> Plan | None:
    content = store.read(PLAN)
    return Plan(*json.loads(content)) if content else None


def read_model(store: SharedStore, plan: Plan, workspace: Workspace) -> DeployedVersion:
    """An outside model is code, and never travels through the store. Each service fetches and checks its own."""
    content = store.read(model_name(plan))
    if content is None:
        raise PassingError(f"Version {plan.version} has not been published yet.")
    deployed = cast(DeployedVersion, json.loads(content))
    if "folder" in deployed["ranker"]:
        from ulter.ops.registry.outside import require_named  # only such a model needs MLflow

        folder = workspace.private("models") / Path(deployed["ranker"]["folder"]).name
        if not folder.exists():
            raise PassingError(f"Version {plan.version} has not come from the registry yet.")
        require_named(workspace, folder, deployed["version"])
        deployed["ranker"]["folder"] = str(folder)
    return deployed


class ControllerCopy:
    """The saved controller and its models, in memory. Every service keeps one, in case the store loses its own.

    Attributes:
        content: None until a controller has been saved.
        models: by `model_name`.
    """

    def __init__(self, store: SharedStore) -> None:
        self.content: bytes | None = None
        self.models: dict[str, bytes] = {}
        self._store = store

    def refresh(self) -> None:
        """Take what the store has, if another process has saved it."""
        content = self._store.read(CONTROLLER)
        if content is None or content == self.content:
            return
        models = {}
        for name in self._store.names(MODELS):
            model = self.models.get(name) or self._store.read(name)
            if model:
                models[name] = model
        self.content, self.models = content, models

    def publish_models(self, champions: list[Champion]) -> None:
        """Those that the store lacks."""
        for name in set(map(model_name, champions)) - self._store.names(MODELS):
            self._store.publish(name, self.models[name])

    def save(self, content: bytes, champions: list[Champion]) -> None:
        """Publish a controller that may ask for these models, and delete all others."""
        self.publish_models(champions)
        self._store.publish(CONTROLLER, content)
        self.content = content
        self.models = {name: self.models[name] for name in map(model_name, champions)}
        for name in self._store.names(MODELS) - self.models.keys():
            self._store.withdraw(name)
