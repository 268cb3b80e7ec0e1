"""Keep the registry and the controller in step: promotions go one way, and fall-backs and the live lift the other."""

import time

from ulter import progress
from ulter.live.controller import Champion
from ulter.ops.registry import store
from ulter.service.control_loop import ControlLoop
from ulter.service.deployment import DeployedVersion
from ulter.service.watcher import RegistryWatcher

RETRY_SECONDS = 2
LIFT_SECONDS = 30


class RegistryLink:
    """One thread calls `step`, which may wait a long time for the registry.

    Args:
        control: None unless the design is "auto". The link then only looks for new champions.
        watch_seconds: between those looks; 0 looks only until the registry has answered.
    """

    def __init__(
        self, watcher: RegistryWatcher, control: ControlLoop | None, watch_seconds: float
    ) -> None:
        self._watcher = watcher
        self._control = control
        self._is_watching = bool(watch_seconds)
        self._look_seconds = watch_seconds or RETRY_SECONDS
        self._described: tuple[DeployedVersion | None, Champion | None] = (None, None)
        self._tagged: tuple[int, dict[str, str]] | None = None
        self._complaint = ""
        # By the monotonic clock.
        self._next_look = time.monotonic() + self._look_seconds
        self._next_telling = self._next_tagging = 0.0

    def start(self) -> None:
        """Offer what the watcher's first look found. With the registry away, a stored controller knows better."""
        control = self._control
        if control and (self._watcher.is_current or not control.has_a_champion):
            self._offer(control)

    def step(self) -> None:
        control = self._control
        if control and control.is_deciding and time.monotonic() >= self._next_telling:
            self._tell(control)
        if control and not control.is_informed:
            self._offer(control)
        must_look = self._is_watching or not self._watcher.deployment.is_known
        if must_look and time.monotonic() >= self._next_look:
            self._watcher.look()
            self._next_look = time.monotonic() + self._look_seconds
            if control and self._watcher.is_current:
                control.has_reached_registry = True
                self._offer(control)

    def _offer(self, control: ControlLoop) -> None:
        if not (control.is_deciding and self._watcher.deployment.is_known):
            return
        deployed = self._watcher.deployment.champion
        if deployed is not self._described[0]:
            self._described = (deployed, control.describe(deployed) if deployed else None)
        champion = self._described[1]
        if control.is_news(champion):
            control.offer(champion, deployed, by_a_person=self._watcher.was_chosen_by_a_person())

    def _tell(self, control: ControlLoop) -> None:
        """What cannot be told now waits in the controller, and is tried again."""
        try:
            with store.reaching():
                self._tell_changes(control)
                self._tell_lift(control)
        except Exception as error:
            if str(error) != self._complaint:
                progress.LOGGER.warning("The registry cannot be told of the live test: %s", error)
            self._complaint = str(error)
            self._next_telling = time.monotonic() + RETRY_SECONDS
        else:
            self._complaint = ""

    def _tell_changes(self, control: ControlLoop) -> None:
        for change in iter(control.next_change, None):
            has_moved = self._watcher.registry().follow_the_service(
                change.kind, change.before, change.after, change.reason
            )
            control.note_told(change, has_moved=has_moved)

    def _tell_lift(self, control: ControlLoop) -> None:
        """As tags of the version, in the form of the gate's forecast, which is its tag `lift`."""
        if time.monotonic() < self._next_tagging:
            return
        self._next_tagging = time.monotonic() + RETRY_SECONDS
        status = control.status()
        version = status["version"]
        if version is None or not status["lift"]:
            return
        tags = {"live_lift_pages": str(status["pages"])}
        for outcome, lift in status["lift"].items():
            figures = f"{lift['relative']:+.1%} ({lift['low']:+.1%} to {lift['high']:+.1%})"
            tags[f"live_lift_{outcome}"] = figures
        if (version, tags) != self._tagged:
            self._watcher.registry().tag(version, tags)
            self._tagged = (version, tags)
            self._next_tagging = time.monotonic() + LIFT_SECONDS
