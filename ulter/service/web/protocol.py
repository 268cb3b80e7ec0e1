"""uvicorn's HTTP protocol, with a limit on how long a request may take to arrive. uvicorn itself waits for ever."""

import asyncio
import math

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

REQUEST_SECONDS = 30.0


class TimedProtocol(HttpToolsProtocol):
    """Closes a connection that has sent no whole request within REQUEST_SECONDS of opening, or of its last answer.

    A connection has one timer, which a request only postpones: a timer for each request would cost more.
    """

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._request_due = self.loop.time() + REQUEST_SECONDS
        self._request_timer = self.loop.call_at(self._request_due, self._close_if_overdue)

    def connection_lost(self, exc: Exception | None) -> None:
        self._request_timer.cancel()
        super().connection_lost(exc)

    def on_message_complete(self) -> None:
        super().on_message_complete()
        if (
            self.cycle and not self.cycle.response_complete
        ):  # a refusal may be sent before the body ends
            self._request_due = math.inf

    def on_response_complete(self) -> None:
        self._request_due = self.loop.time() + REQUEST_SECONDS
        super().on_response_complete()

    def _close_if_overdue(self) -> None:
        remaining = self._request_due - self.loop.time()
        if remaining <= 0:
            self.transport.close()
        else:
            self._request_timer = self.loop.call_later(
                min(remaining, REQUEST_SECONDS), self._close_if_overdue
            )
