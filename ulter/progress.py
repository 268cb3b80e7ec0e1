"""Progress of long steps. Library code only announces it; a command decides whether it is shown."""

import logging
import time
from collections.abc import Iterator
from contextlib import contextmanager

LOGGER = logging.getLogger("ulter.progress")


def say(detail: str) -> None:
    """Tell how far the present step has come."""
    LOGGER.debug(detail)


def warn(message: str) -> None:
    LOGGER.warning(message)


@contextmanager
def step(name: str) -> Iterator[None]:
    """Announce a step, and when it has ended, how long it took."""
    began = time.monotonic()
    LOGGER.debug(name, extra={"starts": True})
    yield
    LOGGER.info("%-10s %5.1f s", name, time.monotonic() - began)
