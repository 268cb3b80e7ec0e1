"""The one Controller of `ulter serve`: it reads the stream, and publishes the plan, the status and itself."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from ulter import progress
from ulter.errors import DataError, UlterError
from ulter.live.controller import Champion, Change, Controller
from ulter.live.crediting import PurchaseCrediting
from ulter.live.plan import Plan
from ulter.live.status import Status
from ulter.ops.live_status import write_status
from ulter.ops.shared.store import Lease, Position, SharedStore
from ulter.ops.shared.valkey import when_reachable
from ulter.ops.workspace import Workspace
from ulter.service.auto import champion_of
from ulter.service.deployment import DeployedVersion, served_model
from ulter.service.published import PLAN, ControllerCopy, model_name, read_plan
from ulter.service.repeating import repeating
from ulter.service.stream import StreamReader, only_events
from ulter.service.web.health import failing_parts, service_status
from ulter.sources.schema import DAY

STEP_SECONDS = 0.4  # each batch of events has a fixed cost
SAVE_SECONDS = 30
TRIM_SECONDS = 5
# Between the looks that a service which does not decide takes at the saved controller.
COPY_SECONDS = 1
# The status is written this often while events come, and this often while none do.
BUSY_STATUS_SECONDS, IDLE_STATUS_SECONDS = 0.3, 2


class ControlLoop:
    """Any thread may call it. Nothing here waits for the registry.

    Several services may share a store, as replicas do, or two in a rolling restart. The one that holds the lease
    decides for all. When it stops, another goes on from the last save, and counts the events that came after that.

    Args:
        metrics_folder: where the workers keep their metrics, which say whether any is failing.

    Attributes:
        plan: the latest that has been published, by any service.
        has_reached_registry: whether this service has, now or before a restart. Its registry link sets it.
        is_informed: whether it knows what the registry's champion is or was. Until then it publishes nothing.
    """

    def __init__(
        self,
        workspace: Workspace,
        store: SharedStore,
        metrics_folder: Path,
        *,
        record: bool,
        has_reached_registry: bool,
    ) -> None:
        self.plan = Plan()
        self.is_deciding = False
        self.is_informed = False
        self.has_reached_registry = has_reached_registry
        self._workspace = workspace
        self._store = store
        self._metrics_folder = metrics_folder
        self._record = record
        self._lock = threading.RLock()

        self._controller = Controller()
        self._crediting = PurchaseCrediting()
        self._reader: StreamReader | None = None
        self._copy = ControllerCopy(store)
        self._own_save: bytes | None = None  # the one that `_controller` has gone on from
        self._in_registry: int | None = None  # the champion there, as far as is known
        self._seen_until = 0  # where the latest champion's stored memory ends
        self._published: Plan | None = None
        self._saved: object = None  # see `_decisions`
        self._has_news = False
        # When each was last done, by the monotonic clock.
        self._saved_at = self._trimmed_at = self._status_at = self._copied_at = -float("inf")
        when_reachable(self._copy.refresh)
        when_reachable(self._try_to_decide)

    @property
    def has_a_champion(self) -> bool:
        """Whether it knows of one, even if that has been taken off."""
        with self._lock:
            return bool(self._controller.champions)

    @contextmanager
    def running(self) -> Iterator[None]:
        """The plan has been written when the block begins. At its end, the last events are counted and saved."""
        warning = "The control group's figures are not being kept up: %s"
        try:
            when_reachable(self.step)
            with repeating(self.step, STEP_SECONDS, progress.LOGGER, warning):
                yield
        finally:
            with self._lock:
                if self.is_deciding:
                    self._saved = None
                    self._status_at = -float("inf")
                    # The last save stands, and the loop has warned.
                    with suppress(OSError, UlterError):
                        self.step()
                self.is_deciding = False
                with suppress(UlterError):  # the lease then runs out by itself
                    self._store.release_lease()

    def step(self) -> None:
        with self._lock:
            self._try_to_decide()
            if not (self._reader and self.is_deciding and self.is_informed):
                self._follow_the_decider()
                return
            if self._reader.was_emptied():
                # Its stored form names no visitor, query or page.
                stored = json.dumps(self._controller.to_dict())
                self._controller = Controller.from_dict(json.loads(stored))
                self._crediting = PurchaseCrediting()
            try:
                for events in self._reader.read():
                    self._has_news = True
                    self._controller.take(self._crediting.credited(only_events(events)))
            finally:
                self._publish(self._reader.position)

    def is_news(self, champion: Champion | None) -> bool:
        """Whether the registry's champion is one that somebody else has chosen since it was last offered."""
        with self._lock:
            if not self.is_informed:
                return True
            if champion is None:
                return self._in_registry is not None
            is_known = champion in self._controller.champions
            return champion.version != self._in_registry or not is_known

    def describe(self, deployed: DeployedVersion) -> Champion:
        """What the controller needs to know of this version. It loads the model, so it is slow."""
        model = served_model(deployed)
        self._seen_until = model.seen_until
        return champion_of(model, self._workspace.settings.gate.protect)

    def offer(
        self, champion: Champion | None, deployed: DeployedVersion | None, *, by_a_person: bool
    ) -> None:
        """Say what the registry's champion now is."""
        with self._lock:
            controller = self._controller
            if champion and deployed:
                self._copy.models[model_name(champion)] = json.dumps(deployed).encode()
            controller.offer(champion, by_a_person=by_a_person)
            self._in_registry = champion.version if champion else None
            taken_off = controller.taken_off
            if taken_off and taken_off.champion == champion:
                # The gate has promoted the same weights again. The registry must not say that they serve.
                change = Change(
                    kind="fallback",
                    before=self._in_registry,
                    after=controller.plan.version,
                    time=controller.time,
                    reason=taken_off.reason,
                )
                controller.changes.append(change)
            self._has_news = self.is_informed = True

    def next_change(self) -> Change | None:
        """The oldest that the registry has not been told of."""
        with self._lock:
            return next(iter(self._controller.changes), None)

    def note_told(self, change: Change, *, has_moved: bool) -> None:
        """`has_moved` says whether the registry's champion is now the one that the change asked for."""
        with self._lock:
            if change not in self._controller.changes:
                return  # another service has decided meanwhile
            self._controller.changes.remove(change)
            if has_moved:
                self._in_registry = change.after

    def status(self) -> Status:
        with self._lock:
            return self._controller.status()

    def _try_to_decide(self) -> None:
        if not (self.has_reached_registry or self._copy.content):
            return  # it has nothing to decide by, and must not keep the lease from a service that has
        try:
            lease = self._store.claim_lease()
            is_unbroken = lease is Lease.KEPT and self.is_deciding
            if lease is not Lease.REFUSED and not is_unbroken:
                self._take_over()
        except Exception:
            self.is_deciding = False
            raise
        self.is_deciding = lease is not Lease.REFUSED

    def _take_over(self) -> None:
        """If nobody else has decided since this service did, it goes on as it was. The store may have lost all."""
        self._copy.refresh()
        if self._reader is None or self._copy.content != self._own_save:
            position = self._restore()
            if position is None:
                position = self._store.end_of_events()
            self._reader = StreamReader(self._store, position)
            self._crediting = PurchaseCrediting()
            self._own_save = self._copy.content
        self._published = self._saved = None

    def _restore(self) -> Position | None:
        """Returns how far the saved controller had read, or None if there is none to go on from."""
        self._controller = Controller()
        self._in_registry = None
        self.is_informed = False
        if self._copy.content is None:
            return None
        try:
            stored = json.loads(self._copy.content)
            controller = Controller.from_dict(stored)
            in_registry = stored["in_registry"]
            if not all(model_name(own) in self._copy.models for own in controller.champions):
                raise DataError("a model that it needs is missing")
        except (DataError, ValueError, LookupError, TypeError, AttributeError) as error:
            progress.warn(f"The lift is measured afresh, as its last save cannot be used: {error}")
            return None
        self._controller = controller
        self._in_registry = in_registry
        self.is_informed = True
        position: Position | None = stored.get("position")
        return position

    def _follow_the_decider(self) -> None:
        self.plan = read_plan(self._store) or self.plan
        if time.monotonic() - self._copied_at > COPY_SECONDS:
            self._copy.refresh()
            self._copied_at = time.monotonic()

    def _publish(self, position: Position) -> None:
        """Trimming comes first, as it may make room on a full disk."""
        now = time.monotonic()
        controller = self._controller
        if now - self._trimmed_at > TRIM_SECONDS:
            self._trimmed_at = now
            self._store.trim_events(self._first_day_to_keep())
        if controller.plan != self._published:
            self._copy.publish_models(controller.champions)
            self._store.publish(PLAN, json.dumps(controller.plan).encode())
            self.plan = self._published = controller.plan
            self._status_at = -float("inf")

        interval = BUSY_STATUS_SECONDS if self._has_news else IDLE_STATUS_SECONDS
        if now - self._status_at > interval:
            self._status_at = now
            self._has_news = False
            failing = failing_parts(self._metrics_folder)
            status = service_status(controller.status(), failing, is_recording=self._record)
            write_status(self._store, status)

        if self._decisions() != self._saved or now - self._saved_at > SAVE_SECONDS:
            stored = controller.to_dict() | {"in_registry": self._in_registry, "position": position}
            self._copy.save(json.dumps(stored).encode(), controller.champions)
            self._own_save = self._copy.content
            self._saved = self._decisions()
            self._saved_at = now

    def _decisions(self) -> object:
        """What must be saved as soon as it changes."""
        controller = self._controller
        changes = tuple(controller.changes)
        return controller.champions, controller.plan.trial, changes, self._in_registry

    def _first_day_to_keep(self) -> int:
        """Earlier events are in the champion's stored memory, or past the retention limit."""
        first_day = self._seen_until // DAY
        days = self._workspace.settings.retention.days
        if days:
            first_day = max(first_day, self._controller.time // DAY - days + 1)
        return first_day
