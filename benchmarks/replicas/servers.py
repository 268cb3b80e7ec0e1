"""A real valkey-server and real replicas on loopback, for the benchmark and for `make test-stream`."""

import os
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import httpx
import psutil
import redis

from benchmarks.common import ROOT
from ulter.ops.processes.processes import LOOPBACK, answers, free_port
from ulter.ops.workspace import Workspace

PROGRAMS = ROOT / ".stream/bin"
PASSWORD = "hunter2secret"


def seconds_until(condition: Callable[[], object], pause: float = 0.1, patience: float = 180) -> float:
    began = time.monotonic()
    while not condition():
        if time.monotonic() - began > patience:
            raise TimeoutError("waited in vain")
        time.sleep(pause)
    return time.monotonic() - began


class ValkeyServer:
    """With a password and an append-only file."""

    def __init__(self, folder: Path) -> None:
        self.port = free_port()
        self.address = f"redis://:{PASSWORD}@{LOOPBACK}:{self.port}"
        self.client = redis.Redis.from_url(self.address)
        self._folder = folder
        self._disks = 0
        self.start()

    def start(self, *, empty: bool = False) -> None:
        self._disks += empty
        disk = self._folder / f"valkey-{self._disks}"
        disk.mkdir(exist_ok=True)
        command = [PROGRAMS / "valkey-server", "--bind", LOOPBACK, "--port", str(self.port), "--dir", disk]
        command += ["--requirepass", PASSWORD, "--appendonly", "yes", "--save", ""]
        self.process = psutil.Popen(command, stdout=subprocess.DEVNULL)
        seconds_until(self._answers, 0.01)

    def _answers(self) -> bool:
        with suppress(redis.ConnectionError):
            return self.client.exists("anything") == 0
        return False

    def kill(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.kill()
        self.process.wait()


class Replica:
    """`ulter serve --record` in a new workspace of its own."""

    def __init__(self, folder: Path, settings: str, env: dict[str, str]) -> None:
        self.workspace = Workspace.create(folder, settings)
        self.port = free_port()
        self.client = httpx.Client(base_url=f"http://{LOOPBACK}:{self.port}", trust_env=False, timeout=30)
        self.log = folder / "log"
        self._env = env

    def start(self) -> "Replica":
        command = [sys.executable, "-m", "ulter", "-C", self.workspace.root, "serve", "--record"]
        command += ["--port", str(self.port), "--watch", "2"]
        with self.log.open("ab") as log:
            self.process = psutil.Popen(command, stdout=log, stderr=log, env=os.environ | self._env)
        return self

    def wait_for(self, path: str = "/ready") -> float:
        def has_answered() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError(self.log.read_text())
            return answers(self.port, path)

        return seconds_until(has_answered, 0.2)

    def status(self) -> dict:
        return self.client.get("/status").json()

    def stop(self) -> None:
        with suppress(psutil.NoSuchProcess):
            self.process.terminate()
        self.process.wait()

    def kill(self) -> None:
        """All its processes at once, as when its machine is lost."""
        for process in reversed([self.process, *self.process.children(recursive=True)]):
            with suppress(psutil.NoSuchProcess):
                process.kill()
        self.process.wait()
