"""The stream that carries each worker's events to every worker and to the controller, through the shared store."""

import logging
import threading
from collections import defaultdict, deque
from collections.abc import Iterator

from ulter.live.plan import Event, FeatureSample, PageServed
from ulter.ops.shared.store import Position, SharedStore
from ulter.service.earlier_pages import LaterPage
from ulter.service.event_bytes import Message, decoded, encoded
from ulter.sources.schema import DAY
from ulter.state.personal.visits import Visits

FLUSH_SECONDS = 0.1
MOST_WAITING = 100_000  # events; beyond that the disk is not keeping up
READ_AT_ONCE = 2000  # events
LOGGER = logging.getLogger("ulter.service")


class StreamWriter:
    """A request only adds to a queue, which a thread writes. Events that cannot be written are dropped.

    Attributes:
        failure: why the latest events were dropped, if they were.
    """

    def __init__(self, store: SharedStore) -> None:
        self.failure: str | None = None
        self._store = store
        self._waiting: deque[Message] = deque(maxlen=MOST_WAITING)
        self._day = 0  # of the latest event that had a time
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._keep_writing, daemon=True)
        self._thread.start()

    def send(self, event: Message) -> None:
        self._waiting.append(event)

    def close(self) -> None:
        """Stop the thread, and write what is still waiting."""
        self._stopping.set()
        self._thread.join()
        self.flush()

    def flush(self) -> None:
        events = [self._waiting.popleft() for _ in range(len(self._waiting))]
        if not events:
            return
        try:
            for day, own in sorted(self._by_day(events).items()):
                self._store.append_events(day, encoded(own))
            if len(events) == MOST_WAITING:
                raise OSError("the disk is not keeping up")
        except Exception as error:  # whatever it is, this thread must live, and say so
            if self.failure is None:
                LOGGER.error("LEARNING HAS STOPPED, though serving goes on: %s.", error)
            self.failure = str(error)
        else:
            if self.failure:
                LOGGER.warning("Learning has started again.")
            self.failure = None

    def _keep_writing(self) -> None:
        while not self._stopping.wait(FLUSH_SECONDS):
            self.flush()

    def _by_day(self, events: list[Message]) -> dict[int, list[Message]]:
        by_day = defaultdict(list)
        for event in events:
            if isinstance(event, PageServed):
                self._day = event.shown.time // DAY
            elif isinstance(event, Visits):
                self._day = int(event.pages["time"][0]) // DAY
            elif not isinstance(event, FeatureSample):
                self._day = event.time // DAY
            by_day[self._day].append(event)
        return by_day


class StreamReader:
    """Gives each event once: from the oldest, or from the `position` of an earlier reader."""

    def __init__(self, store: SharedStore, position: Position | None = None) -> None:
        self._store = store
        self._emptying = store.last_emptying()
        self._cursor = store.cursor(position)

    @property
    def position(self) -> Position:
        return self._cursor.position

    def read(self) -> Iterator[list[Message]]:
        """The events that have come since the last call, in the order of their writing, some at a time."""
        for batches in self._cursor.read():
            events: list[Message] = []
            for batch in batches:
                events += decoded(batch)
                if len(events) >= READ_AT_ONCE:
                    yield events
                    events = []
            if events:
                yield events

    def was_emptied(self) -> bool:
        """Whether `ulter forget` has emptied the stream since the last call. All that was read must then go."""
        earlier = self._emptying
        self._emptying = self._store.last_emptying() or earlier  # a server may lose its mark
        return self._emptying != earlier


def only_events(messages: list[Message]) -> list[Event]:
    """Visits and later pages are only for what each worker knows of its visitors."""
    return [message for message in messages if not isinstance(message, Visits | LaterPage)]


def only_visits(events: list[Message]) -> list[Visits]:
    return [event for event in events if isinstance(event, Visits)]
