"""Ctrl-C and SIGTERM raise an exception wherever the program happens to be, and a library there may lose it.

Numba and DuckDB turn it into an error of their own, a callback from C drops it, and a bare `except` swallows it. So the
signal itself is noted, and sent again. The handlers are left alone, as Prefect cancels a run only through its own.
"""

import os
import signal
import socket
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

STOPS = (signal.SIGINT, signal.SIGTERM)
AGAIN_SECONDS = 0.05  # long enough to have left the callback that dropped it
MOST_NOTED = 4096  # signals of any kind

# A learner's pool of forked workers is ended with SIGTERM, which is no request to the parent.
os.register_at_fork(after_in_child=lambda: signal.set_wakeup_fd(-1))


@contextmanager
def honouring_stops() -> Iterator[Callable[[], None]]:
    """Make sure that Ctrl-C or SIGTERM stops the block, even if a library loses its exception.

    If the block raises another error after such a signal, the signal is sent again. Call the yielded function to
    do the same after work that succeeded.
    """
    # Signals interrupt only the main thread.
    if threading.current_thread() is not threading.main_thread():
        yield lambda: None
        return
    noted, writer = socket.socketpair()  # Python writes a byte for each signal: its number
    noted.setblocking(False)
    writer.setblocking(False)

    def lost_stop() -> int | None:
        """The number of a stopping signal that has come since the last look, if any."""
        with suppress(BlockingIOError):
            for number in noted.recv(MOST_NOTED):
                if number in STOPS:
                    return number
        return None

    def stop_if_asked() -> None:
        number = lost_stop()
        if number:
            signal.raise_signal(number)

    def on_dropped(dropped: "sys.UnraisableHookArgs") -> None:
        """Python calls this with an exception that it cannot raise, as in a callback from C."""
        is_ordinary_error = isinstance(dropped.exc_value, Exception)
        number = None if is_ordinary_error else lost_stop()
        if number:
            threading.Timer(AGAIN_SECONDS, os.kill, (os.getpid(), number)).start()
        else:
            usual_hook(dropped)

    usual_hook = sys.unraisablehook
    sys.unraisablehook = on_dropped
    usual_writer = signal.set_wakeup_fd(writer.fileno(), warn_on_full_buffer=False)
    with noted, writer:
        try:
            yield stop_if_asked
        except Exception:
            stop_if_asked()
            raise
        finally:
            signal.set_wakeup_fd(usual_writer)
            sys.unraisablehook = usual_hook
