"""`design = "auto"` in a worker of `ulter serve`: it serves by the controller's plan, and learns from the stream."""

import struct

from ulter.errors import PassingError
from ulter.live.crediting import PurchaseCrediting
from ulter.live.plan import Event, FeatureSample, PageServed, Plan
from ulter.live.status import Status, status_without_a_trial
from ulter.ops.live_status import read_status
from ulter.ops.shared.store import SharedStore
from ulter.ops.visitor_file import VISITOR_FILE, read_visitors
from ulter.ops.workspace import Workspace
from ulter.service.auto import Auto
from ulter.service.deployment import served_model
from ulter.service.earlier_pages import LaterPage
from ulter.service.event_bytes import Message
from ulter.service.published import read_model, read_plan
from ulter.service.served_model import ServedModel
from ulter.service.stream import LOGGER, StreamReader, StreamWriter, only_events, only_visits
from ulter.service.visitors import Visitors
from ulter.state.personal.tastes import Tastes
from ulter.state.personal.visits import Visits


class AutoInWorker(Auto):
    """Making one replays the stream into the champion's memory. After that, one thread calls `catch_up` often.

    Only those two wait for the shared store.

    Attributes:
        has_plan: whether a controller has said what to serve.
    """

    def __init__(self, workspace: Workspace, store: SharedStore) -> None:
        super().__init__(personalise=workspace.settings.train.personalise)
        self.has_plan = False
        self._workspace = workspace
        self._store = store
        self._reader = StreamReader(store)
        self._status = read_status(store)
        self._visitors_read_at = store.last_change(VISITOR_FILE)
        self._are_visitors_stale = False
        self._follow_the_plan()
        self._replay()
        self.writer = StreamWriter(store)

    def _pass_on(self, page: LaterPage) -> None:
        self.writer.send(page)

    def send(self, event: Event) -> None:
        self.writer.send(event)

    def note_visit(self, visits: Visits) -> None:
        super().note_visit(visits)
        self.writer.send(visits)

    def status(self) -> Status:
        """As the controller last wrote it."""
        return self._status or status_without_a_trial(self.in_service.plan)

    def catch_up(self) -> None:
        """Take in the events of all the workers, and the latest plan."""
        if self._reader.was_emptied():
            self.forget_events()
            self._are_visitors_stale = True
        try:
            if self._are_visitors_stale or self._has_visitor_file_changed():
                self._read_visitors_again()
            for events in self._reader.read():
                self._note_what_was_shown(events)
                self.take(only_events(events))
        finally:
            self._follow_the_plan()  # a fall-back must get through even if learning fails
            self._status = read_status(self._store) or self._status

    def _has_visitor_file_changed(self) -> bool:
        """A file that has gone, as from a server that came back empty, is no reason to forget anybody."""
        return self._store.last_change(VISITOR_FILE) not in (None, self._visitors_read_at)

    def _note_what_was_shown(self, messages: list[Message]) -> None:
        if self.in_service.visitors:
            self.in_service.visitors.add(only_visits(messages))
        for page in messages:
            if isinstance(page, LaterPage):
                self.earlier_pages.note(page.impression_id, page.offset, page.doc)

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
        self._are_visitors_stale = True  # the store may go away halfway
        self._start_visitors_afresh()
        if self.in_service.visitors:
            self._fill(self.in_service.visitors)
        self._are_visitors_stale = False

    def _fill(self, visitors: Visitors) -> None:
        """From the file that the last run wrote, and from all that the stream holds."""
        self._visitors_read_at = self._store.last_change(VISITOR_FILE)
        try:
            for visits in read_visitors(self._store):
                visitors.add([visits])
        except (OSError, ValueError, struct.error) as error:
            warning = "Earlier visitors are unknown until the next run, as %s cannot be read: %s"
            LOGGER.warning(warning, VISITOR_FILE, error)
        crediting = PurchaseCrediting()
        for events in StreamReader(self._store).read():
            visitors.add(only_visits(events))
            visitors.take(crediting.credited(only_events(events)))

    def _follow_the_plan(self) -> None:
        """If the store has none, as when a server has come back empty, the last one stands."""
        plan = read_plan(self._store)
        if plan is None:
            return
        if plan != self.in_service.plan:
            self.follow(plan, self._model_of(plan))
        self.has_plan = True

    def _model_of(self, plan: Plan) -> ServedModel | None:
        earlier = self.in_service.plan
        if plan.policy is None:
            return None
        if (plan.policy, plan.version) == (earlier.policy, earlier.version):
            return self.in_service.model
        try:
            return served_model(read_model(self._store, plan, self._workspace))
        except PassingError:
            # The one that serves is being taken off, and must not wait for its stand-in.
            if (plan.version or 0) < (earlier.version or 0):
                self.follow(Plan(swap_share=plan.swap_share), None)
            raise

    def _replay(self) -> None:
        """Only the events that came after the model's stored memory ends."""
        model = self.in_service.model
        seen_until = model.seen_until if model else 0
        for events in self._reader.read():
            self._note_what_was_shown(events)
            self.take([event for event in only_events(events) if _time_of(event) > seen_until])


def _time_of(event: Event) -> int:
    """A sample of features has none, and memory has no use for it."""
    if isinstance(event, FeatureSample):
        return 0
    return event.shown.time if isinstance(event, PageServed) else event.time
