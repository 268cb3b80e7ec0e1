"""The one Controller of `ulter serve`: it reads the stream, and writes the plan, the status and itself to files."""

import json
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import Timeout

from ulter import progress
from ulter.errors import DataError
from ulter.live.controller import Champion, Change, Controller
from ulter.live.crediting import PurchaseCrediting
from ulter.live.plan import Plan
from ulter.live.status import Status
from ulter.ops.files import write_atomically
from ulter.ops.live_status import write_status
from ulter.ops.stream_files import STREAM_FOLDER, trim_stream
from ulter.ops.workspace import Workspace
from ulter.service.auto import champion_of
from ulter.service.deployment import DeployedVersion, served_model
from ulter.service.plan_files import PlanFiles
from ulter.service.repeating import repeating
from ulter.service.stream import StreamReader, without_visits
from ulter.service.web.health import failing_parts, service_status
from ulter.sources.schema import DAY

STEP_SECONDS = 0.1
SAVE_SECONDS = 30
TRIM_SECONDS = 5
# The status is written this often while events come, and this often while none do.
BUSY_STATUS_SECONDS, IDLE_STATUS_SECONDS = 0.4, 2


class ControlLoop:
    """Any thread may call it. Nothing here waits for the registry.

    Two services may share a workspace, as in a rolling restart. The one that holds the lock decides for both, and the
    other takes over when it stops.

    Args:
        metrics_folder: where the workers keep their metrics, which say whether any is failing.
    """

    def __init__(self, workspace: Workspace, metrics_folder: Path, *, record: bool) -> None:
        self.files = PlanFiles(workspace)
        self.is_deciding = False
        self._workspace = workspace
        self._metrics_folder = metrics_folder
        self._record = record
        self._saved_file = workspace.private("serving") / "controller.json"
        self._stream_folder = workspace.own_path(STREAM_FOLDER)
        self._right_to_decide = workspace.lock("controller")
        self._lock = threading.RLock()

        self._controller = Controller()
        self._crediting = PurchaseCrediting()
        self._reader: StreamReader | None = None
        self._in_registry: int | None = None  # the champion there, as far as is known
        self._seen_until = 0  # where the latest champion's stored memory ends
        self._published: Plan | None = None
        self._saved: object = None  # see `_decisions`
        self._has_news = False
        # When each was last done, by the monotonic clock.
        self._saved_at = self._trimmed_at = self._status_at = -float("inf")
        self._try_to_take_over()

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
            self.step()
            with repeating(self.step, STEP_SECONDS, progress.LOGGER, warning):
                yield
        finally:
            with self._lock:
                if self.is_deciding:
                    self._saved = None
                    self._status_at = -float("inf")
                    with suppress(OSError):  # the last save stands, and the loop has warned
                        self.step()
                    self.is_deciding = False
                    self._right_to_decide.release()

    def step(self) -> None:
        with self._lock:
            self._try_to_take_over()
            if self._reader is None:
                return
            if self._reader.was_emptied():
                # Its stored form names no visitor, query or page.
                stored = json.dumps(self._controller.to_dict())
                self._controller = Controller.from_dict(json.loads(stored))
                self._crediting = PurchaseCrediting()
            try:
                for events in self._reader.read():
                    self._has_news = True
                    self._controller.take(self._crediting.credited(without_visits(events)))
            finally:
                self._write_files()

    def is_news(self, champion: Champion | None) -> bool:
        """Whether the registry's champion is one that somebody else has chosen since it was last offered."""
        with self._lock:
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
                self.files.write_model(champion, deployed)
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
            self._has_news = True

    def next_change(self) -> Change | None:
        """The oldest that the registry has not been told of."""
        with self._lock:
            return next(iter(self._controller.changes), None)

    def note_told(self, change: Change, *, has_moved: bool) -> None:
        """`has_moved` says whether the registry's champion is now the one that the change asked for."""
        with self._lock:
            self._controller.changes.remove(change)
            if has_moved:
                self._in_registry = change.after

    def status(self) -> Status:
        with self._lock:
            return self._controller.status()

    def _try_to_take_over(self) -> None:
        if self.is_deciding:
            return
        try:
            self._right_to_decide.acquire(blocking=False)
        except Timeout:
            return
        self._restore()
        # What the stream holds has been counted, or was lost in a kill. Either way it must not count again.
        self._reader = StreamReader(self._stream_folder, from_now=True)
        self.is_deciding = True

    def _restore(self) -> None:
        if not self._saved_file.exists():
            return
        try:
            stored = json.loads(self._saved_file.read_bytes())
            controller = Controller.from_dict(stored)
            in_registry = stored["in_registry"]
            if not all(map(self.files.has_model, controller.champions)):
                raise DataError("a model that it needs is missing")
        except (DataError, ValueError, LookupError, TypeError, AttributeError) as error:
            progress.LOGGER.warning(
                "The lift is measured afresh, as %s cannot be used: %s", self._saved_file, error
            )
            return
        self._controller = controller
        self._in_registry = in_registry

    def _write_files(self) -> None:
        """Trimming comes first, as it may make room on a full disk."""
        now = time.monotonic()
        controller = self._controller
        if now - self._trimmed_at > TRIM_SECONDS:
            self._trimmed_at = now
            trim_stream(self._workspace, self._first_day_to_keep())
        if controller.plan != self._published:
            self.files.write_plan(controller.plan)
            self._published = controller.plan
            self._status_at = -float("inf")

        interval = BUSY_STATUS_SECONDS if self._has_news else IDLE_STATUS_SECONDS
        if now - self._status_at > interval:
            self._status_at = now
            self._has_news = False
            failing = failing_parts(self._metrics_folder)
            status = service_status(controller.status(), failing, is_recording=self._record)
            write_status(self._workspace, status)

        if self._decisions() != self._saved or now - self._saved_at > SAVE_SECONDS:
            stored = controller.to_dict() | {"in_registry": self._in_registry}
            write_atomically(self._saved_file, json.dumps(stored))
            self._saved = self._decisions()
            self._saved_at = now
            self.files.keep_only(controller.champions)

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
