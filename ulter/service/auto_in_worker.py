"""`design = "auto"` in a worker of `ulter serve`: it serves by the controller's plan, and learns from the stream."""

import struct

from ulter.live.crediting import PurchaseCrediting
from ulter.live.plan import Event, FeatureSample, PageServed
from ulter.live.status import Status, status_without_a_trial
from ulter.ops.live_status import read_status
from ulter.ops.stream_files import STREAM_FOLDER
from ulter.ops.visitor_file import VISITOR_FILE, last_change, read_visitors
from ulter.ops.workspace import Workspace
from ulter.service.auto import Auto
from ulter.service.deployment import served_model
from ulter.service.plan_files import PlanFiles
from ulter.service.stream import LOGGER, StreamReader, StreamWriter, only_visits, without_visits
from ulter.service.visitors import Visitors
from ulter.state.personal.tastes import Tastes
from ulter.state.personal.visits import Visits


class AutoInWorker(Auto):
    """Making one replays the stream into the champion's memory. After that, one thread calls `catch_up` often."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__(personalise=workspace.settings.train.personalise)
        folder = workspace.own_path(STREAM_FOLDER)
        self.writer = StreamWriter(folder)
        self._reader = StreamReader(folder)
        self._workspace = workspace
        self._files = PlanFiles(workspace)
        self._visitors_read_at = last_change(workspace)
        self._follow_the_plan()
        self._replay()

    def send(self, event: Event) -> None:
        self.writer.send(event)

    def note_visit(self, visits: Visits) -> None:
        super().note_visit(visits)
        self.writer.send(visits)

    def status(self) -> Status:
        """As the controller last wrote it."""
        return read_status(self._workspace) or status_without_a_trial(self.in_service.plan)

    def catch_up(self) -> None:
        """Take in the events of all the workers, and the latest plan."""
        if self._reader.was_emptied():
            self.forget_events()
            self._read_visitors_again()
        try:
            if last_change(self._workspace) != self._visitors_read_at:
                self._read_visitors_again()
            for events in self._reader.read():
                if self.in_service.visitors:
                    self.in_service.visitors.add(only_visits(events))
                self.take(without_visits(events))
        finally:
            self._follow_the_plan()  # a fall-back must get through even if learning fails

    def _visitors_for(self, tastes: Tastes) -> Visitors:
        known = self.in_service.visitors
        if known and known.tastes.fields == tastes.fields:
            return known.for_tastes(tastes)
        del known
        self._start_visitors_afresh()  # two full histories may not fit in memory
        visitors = Visitors(tastes, self._workspace.settings.retention.days)
        self._fill(visitors)
        return visitors

    def _start_visitors_afresh(self) -> None:
        if self.in_service.visitors:
            tastes = self.in_service.visitors.tastes
            visitors = Visitors(tastes, self._workspace.settings.retention.days)
            self.in_service = self.in_service._replace(visitors=visitors)

    def _read_visitors_again(self) -> None:
        """Whoever has left the files is gone at once. The others are strangers until their part has been read."""
        self._start_visitors_afresh()
        if self.in_service.visitors:
            self._fill(self.in_service.visitors)

    def _fill(self, visitors: Visitors) -> None:
        """From the file that the last run wrote, and from all that the stream holds."""
        self._visitors_read_at = last_change(self._workspace)
        try:
            for visits in read_visitors(self._workspace):
                visitors.add([visits])
        except (OSError, ValueError, struct.error) as error:
            warning = "Earlier visitors are unknown until the next run, as %s cannot be read: %s"
            LOGGER.warning(warning, VISITOR_FILE, error)
        crediting = PurchaseCrediting()
        for events in StreamReader(self._workspace.own_path(STREAM_FOLDER)).read():
            visitors.add(only_visits(events))
            visitors.take(crediting.credited(without_visits(events)))

    def _follow_the_plan(self) -> None:
        plan = self._files.plan()
        earlier = self.in_service.plan
        model = self.in_service.model
        if plan == earlier:
            return
        if plan.policy is None:
            model = None
        elif plan.policy != earlier.policy or plan.version != earlier.version:
            model = served_model(self._files.model(plan))
        self.follow(plan, model)

    def _replay(self) -> None:
        """Only the events that came after the model's stored memory ends."""
        model = self.in_service.model
        seen_until = model.seen_until if model else 0
        for events in self._reader.read():
            self.take([event for event in without_visits(events) if _time_of(event) > seen_until])


def _time_of(event: Event) -> int:
    """A sample of features has none, and memory has no use for it."""
    if isinstance(event, FeatureSample):
        return 0
    return event.shown.time if isinstance(event, PageServed) else event.time
