"""The files by which the controller's plan, and the models that it may ask for, reach the workers."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from ulter.live.controller import Champion
from ulter.live.plan import Plan
from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace
from ulter.service.deployment import DeployedVersion


class PlanFiles:
    """They are in .ulter/serving/, and outlast the service, so that it can start while the registry is away."""

    def __init__(self, workspace: Workspace) -> None:
        self._plan = workspace.private("serving") / "plan.json"
        self._models = workspace.private("serving/models")

    def plan(self) -> Plan:
        """The first stage's, until one has been written."""
        try:
            return Plan(*json.loads(self._plan.read_bytes()))
        except FileNotFoundError:
            return Plan()

    def write_plan(self, plan: Plan) -> None:
        write_atomically(self._plan, json.dumps(plan))

    def model(self, plan: Plan) -> DeployedVersion:
        return cast(DeployedVersion, json.loads(self._path(plan).read_bytes()))

    def has_model(self, champion: Champion) -> bool:
        return self._path(champion).exists()

    def write_model(self, champion: Champion, deployed: DeployedVersion) -> None:
        write_atomically(self._path(champion), json.dumps(deployed))

    def keep_only(self, champions: Iterable[Champion]) -> None:
        """Delete every other model."""
        wanted = {self._path(champion) for champion in champions}
        for path in set(self._models.glob("*.json")) - wanted:
            path.unlink(missing_ok=True)

    def _path(self, of: Plan | Champion) -> Path:
        """Another registry may use the same number, so the name has the policy too."""
        return self._models / f"{of.version}-{of.policy}.json"
