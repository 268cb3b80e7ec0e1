"""`design = "auto"` in a worker of `ulter serve`: it serves by the controller's plan, and learns from the stream."""

from ulter.live.plan import Event, FeatureSample, PageServed
from ulter.live.status import Status, status_without_a_trial
from ulter.ops.live_status import read_status
from ulter.ops.stream_files import STREAM_FOLDER
from ulter.ops.workspace import Workspace
from ulter.service.auto import Auto
from ulter.service.deployment import served_model
from ulter.service.plan_files import PlanFiles
from ulter.service.stream import StreamReader, StreamWriter


class AutoInWorker(Auto):
    """Making one replays the stream into the champion's memory. After that, one thread calls `catch_up` often."""

    def __init__(self, workspace: Workspace) -> None:
        super().__init__()
        folder = workspace.own_path(STREAM_FOLDER)
        self.writer = StreamWriter(folder)
        self._reader = StreamReader(folder)
        self._workspace = workspace
        self._files = PlanFiles(workspace)
        self._follow_the_plan()
        self._replay()

    def send(self, event: Event) -> None:
        self.writer.send(event)

    def status(self) -> Status:
        """As the controller last wrote it."""
        return read_status(self._workspace) or status_without_a_trial(self.in_service.plan)

    def catch_up(self) -> None:
        """Take in the events of all the workers, and the latest plan."""
        if self._reader.was_emptied():
            self.forget_events()
        try:
            for events in self._reader.read():
                self.take(events)
        finally:
            self._follow_the_plan()  # a fall-back must get through even if learning fails

    def _follow_the_plan(self) -> None:
        plan = self._files.plan()
        earlier, model, _ = self.in_service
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
            self.take([event for event in events if _time_of(event) > seen_until])


def _time_of(event: Event) -> int:
    """A sample of features has none, and memory has no use for it."""
    if isinstance(event, FeatureSample):
        return 0
    return event.shown.time if isinstance(event, PageServed) else event.time
