"""The service's background work: a step that is repeated in a thread, whatever goes wrong in it."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def repeating(
    step: Callable[[], None],
    seconds: float,
    logger: logging.Logger,
    warning: str,
    patience: float | None = None,
) -> Iterator[None]:
    """Repeat `step`, with so many seconds between, for as long as the block lasts.

    Args:
        warning: logged with the error in place of its %s, once, and again only if the error changes.
        patience: how many seconds to wait at the end for a step that is under way; by default, until it is done.
    """
    stopping = threading.Event()

    def repeat() -> None:
        complaint = None
        while not stopping.wait(seconds):
            try:
                step()
            except Exception as error:
                if str(error) != complaint:
                    logger.warning(warning, error)
                complaint = str(error)
            else:
                complaint = None

    thread = threading.Thread(target=repeat, daemon=True)
    thread.start()
    try:
        yield
    finally:
        stopping.set()
        thread.join(patience)
