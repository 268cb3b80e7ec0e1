"""Run a command until standard input closes, then stop it and everything it started.

The parent holds the other end of that pipe, so even kill -9 of the parent leaves no server behind.
"""

import os
import signal
import subprocess
import sys
import threading
from contextlib import suppress

GRACE_SECONDS = 8


def main() -> None:
    child = subprocess.Popen(sys.argv[1:], stdin=subprocess.DEVNULL, process_group=0)

    def stop() -> None:
        with suppress(ProcessLookupError, subprocess.TimeoutExpired):
            os.killpg(child.pid, signal.SIGTERM)
            child.wait(GRACE_SECONDS)
        with suppress(ProcessLookupError):
            os.killpg(child.pid, signal.SIGKILL)

    def watch() -> None:
        os.read(0, 1)
        stop()

    def on_terminate(*_: object) -> None:
        threading.Thread(target=stop, daemon=True).start()

    signal.signal(signal.SIGTERM, on_terminate)
    threading.Thread(target=watch, daemon=True).start()
    code = child.wait()
    stop()
    sys.exit(code)


if __name__ == "__main__":
    main()
