"""Servers that ulter starts: on loopback, and gone when ulter is."""

import http.client
import os
import socket
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path

from ulter.errors import PassingError, SettingsError

LOOPBACK = "127.0.0.1"
START_SECONDS = 300


def free_port(wanted: int = 0, host: str = LOOPBACK) -> int:
    """The wanted port if it is free, or any free one if that is 0."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        with socket.create_server((host, wanted), family=family) as probe:
            return int(probe.getsockname()[1])
    except (OSError, OverflowError) as error:
        raise SettingsError(
            f"Cannot listen on {host}:{wanted} ({error}). Choose another with --port."
        ) from None


def answers(port: int, path: str, host: str = LOOPBACK) -> bool:
    """Whether an HTTP server there answers this path with 200."""
    try:
        with closing(http.client.HTTPConnection(host, port, timeout=5)) as connection:
            connection.request("GET", path)
            return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False


@dataclass(frozen=True)
class Tethered:
    """A child process that ends when ulter does, and the file that takes its output."""

    process: subprocess.Popen[bytes]
    log: Path | None

    def wait_until_it_answers(self, port: int, path: str, host: str = LOOPBACK) -> None:
        deadline = time.monotonic() + START_SECONDS
        while self.process.poll() is None and time.monotonic() < deadline:
            if answers(port, path, host):
                return
            time.sleep(0.1)
        raise self.failure()

    def failure(self) -> PassingError:
        """The error to raise when it has stopped, with the last lines that it wrote."""
        lines = [f"A server that ulter needs has stopped; see {self.log or 'above'}."]
        if self.log:
            output = self.log.read_text(errors="replace").strip()
            lines += output.splitlines()[-3:]
        return PassingError("\n".join(lines))


@contextmanager
def tethered(
    arguments: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    log: Path | None = None,
    cwd: Path | None = None,
) -> Iterator[Tethered]:
    """Run `python ARGUMENTS` for as long as the block, or this process, lasts."""
    programs = str(Path(sys.executable).parent)
    path = os.pathsep.join([programs, os.environ.get("PATH", "")])
    watcher = [sys.executable, "-I", str(Path(__file__).with_name("tether.py"))]
    command = [sys.executable, "-P", *arguments]
    with log.open("wb") if log else nullcontext(sys.__stderr__) as output:
        process = subprocess.Popen(
            watcher + command,
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=output,
            env={**os.environ, "PATH": path, **(env or {})},
            cwd=cwd,
            start_new_session=True,
        )
    try:
        yield Tethered(process, log)
    finally:
        assert process.stdin is not None
        process.stdin.close()
        process.wait()
