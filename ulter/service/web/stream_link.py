"""A worker's link to the server that ULTER_STREAM names: it empties the outbox, and fetches the alerts."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from ulter.errors import UlterError, count_of
from ulter.ops.shared.in_valkey import AWAY, ValkeyStore
from ulter.service.repeating import repeating
from ulter.service.stream import LOGGER

SEND_SECONDS = 0.05
ALERTS_SECONDS = 1


class StreamLink:
    """Requests read `alerts`, and so never wait for the network."""

    def __init__(self, store: ValkeyStore) -> None:
        self.alerts: list[str] = []
        self._store = store
        self._next_look = 0.0  # by the monotonic clock

    @contextmanager
    def running(self) -> Iterator[None]:
        """At the end of the block, what is still waiting gets one more try."""
        try:
            with repeating(self._step, SEND_SECONDS, LOGGER, "Events wait in this worker. %s"):
                yield
        finally:
            outbox = self._store.outbox
            try:
                outbox.send()
            except UlterError as error:
                waiting = count_of(len(outbox), "write")
                LOGGER.error(
                    "EVENTS ARE LOST, as this worker stops with %s waiting. %s", waiting, error
                )

    def _step(self) -> None:
        try:
            self._store.outbox.send()
            if time.monotonic() >= self._next_look:
                self.alerts = self._store.alerts()
                self._next_look = time.monotonic() + ALERTS_SECONDS
        except UlterError:
            self.alerts = [AWAY]
            self._next_look = 0.0
            raise
