"""Follow the registry's aliases, for `ulter serve`."""

import json

from ulter import progress
from ulter.errors import SettingsError
from ulter.ops.files import write_atomically
from ulter.ops.registry import store
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.service.deployment import DeployedVersion, Deployment


class RegistryWatcher:
    """Finds the deployment that the registry asks for. Whatever goes wrong, the one that is serving stays."""

    def __init__(self, workspace: Workspace, salt: str) -> None:
        self.workspace = workspace
        self.salt = salt
        self.settings = workspace.settings.serving
        # The last deployment is kept, for a start while the registry is away.
        self.last = workspace.private("serving") / "last.json"
        self.deployment = Deployment()
        self.complaint = ""
        self._registry: Registry | None = None
        self._in_history: int | None = None  # the latest champion that the history is known to hold
        self._history_complaint = ""

    def start(self) -> None:
        """The first look. A wrong setting stops the service, and a registry that is away does not."""
        try:
            self._follow()
        except SettingsError:
            raise
        except Exception as error:
            last = Deployment.read(self.last) if self.last.exists() else Deployment()
            self.deployment = last._replace(is_known=last.champion is not None)
            self._complain(error)

    def look(self) -> None:
        try:
            self._follow()
        except Exception as error:
            self._complain(error)

    @property
    def is_current(self) -> bool:
        """Whether the last look succeeded, so that `deployment` is what the registry asks for."""
        return not self.complaint

    def registry(self) -> Registry:
        self._registry = self._registry or Registry(self.workspace)
        return self._registry

    def was_chosen_by_a_person(self) -> bool:
        """Whether the last move of the champion was not the gate's or a fall-back."""
        if not self.is_current:
            return False
        try:
            moves = self.registry().history()
        except Exception:  # it may only be read, and has a move that ulter did not make
            return True
        return bool(moves) and moves[-1].action not in ("gate", "fallback")

    def _complain(self, error: Exception) -> None:
        """Warn once, and again only if the error changes."""
        if str(error) != self.complaint:
            champion = self.deployment.champion
            serving = f"version {champion['version']}" if champion else "the first stage"
            progress.LOGGER.warning(
                "Still serving %s, as the registry's model cannot be had: %s", serving, error
            )
        self.complaint = str(error)

    def _follow(self) -> None:
        """Take up what the registry now asks for, once its models have loaded and scored."""
        with store.reaching():
            registry = self.registry()
            champions_number = self._champion(registry)
            wanted = self.settings.challenger
            challengers_number = registry.aliased(wanted) if isinstance(wanted, str) else wanted
            if challengers_number == champions_number:
                challengers_number = None
            champion = self._deployed(registry, champions_number)
            challenger = self._deployed(registry, challengers_number)
        self.complaint = ""
        is_same = champion == self.deployment.champion and challenger == self.deployment.challenger
        if is_same and self.deployment.is_known:
            return
        deployment = Deployment(champion, challenger, self.deployment.generation + 1)
        deployment.reranker(self.settings, self.salt)
        with self.workspace.lock("serving"):
            write_atomically(self.last, json.dumps(deployment))
        self.deployment = deployment

    def _champion(self, registry: Registry) -> int | None:
        """A move made in MLflow enters the history before it is served, as the alias may move again unseen."""
        champion = registry.champion()
        if champion == self._in_history:
            return champion
        try:
            moves = registry.history()
        except Exception as error:  # a service that may only read the registry must still follow it
            if str(error) != self._history_complaint:
                progress.LOGGER.warning(
                    "The move to version %s cannot be put in the history: %s", champion, error
                )
            self._history_complaint = str(error)
            return champion
        self._in_history = moves[-1].after if moves else None
        return self._in_history

    def _deployed(self, registry: Registry, number: int | None) -> DeployedVersion | None:
        """A version never changes, so one that is already deployed is not fetched again."""
        if number is None:
            return None
        for deployed in (self.deployment.champion, self.deployment.challenger):
            if deployed and deployed["version"] == number:
                return deployed
        version = registry.version(number)
        if version.is_outside:
            folder = registry.named_folder(version)
            stored = {"folder": str(folder), "about": registry.stored(version, "about")}
        else:
            stored = registry.stored(version, "ranker")
        return DeployedVersion(version=number, depth=version.depth, ranker=stored)
