"""`ulter serve`: start the workers, watch the registry, and hand them each new champion once it is checked."""

import ipaddress
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

from ulter import progress
from ulter.errors import SettingsError
from ulter.ops.files import write_atomically
from ulter.ops.processes.processes import LOOPBACK, answers, free_port, tethered
from ulter.ops.registry import store
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.service.deployment import Deployment, Place
from ulter.service.recorder import PARTIAL
from ulter.service.reranker import SALT_VARIABLE
from ulter.service.web.worker import PLAN_VARIABLE, RECORD_FOLDER, TOKEN_VARIABLE, Plan

Announce = Callable[[str, int | None, int | None], None]  # the address, the champion and its depth
OWN_ADDRESSES = {
    "0.0.0.0": LOOPBACK,
    "::": "::1",
}  # where a service that listens on every address finds itself
TICK_SECONDS = 0.1
DRAIN_SECONDS = 4  # for requests under way at a stop; the tether's grace must leave time to write the record after


class RegistryWatcher:
    """Finds the deployment that the registry asks for. Whatever goes wrong, the one that is serving stays."""

    def __init__(self, workspace: Workspace, salt: str) -> None:
        self.workspace, self.salt, self.settings = workspace, salt, workspace.settings.serving
        self.last = (
            workspace.private("serving") / "last.json"
        )  # for a start while the registry is away
        self.deployment, self.complaint = Deployment(), ""
        self._registry: Registry | None = None
        self._in_history: int | None = None  # the latest champion that the history is known to hold
        self._history_complaint = ""

    def start(self) -> None:
        try:
            self._follow()
        except SettingsError:
            raise
        except Exception as error:
            self.deployment = Deployment.read(self.last) if self.last.exists() else Deployment()
            self._complain(error)

    def look(self) -> None:
        try:
            self._follow()
        except Exception as error:
            self._complain(error)

    def _complain(self, error: Exception) -> None:
        if str(error) != self.complaint:
            serving = (
                f"version {self.deployment.champion['version']}"
                if self.deployment.champion
                else "the first stage"
            )
            progress.LOGGER.warning(
                "Still serving %s, as the registry's model cannot be had: %s", serving, error
            )
        self.complaint = str(error)

    def _follow(self) -> None:
        with store.reaching():
            registry = self._registry = self._registry or Registry(self.workspace)
            champion, wanted = self._champion(registry), self.settings.challenger
            challenger = registry.aliased(wanted) if isinstance(wanted, str) else wanted
            places = [
                self._place(registry, number)
                for number in (champion, challenger if challenger != champion else None)
            ]
        self.complaint = ""
        if places == list(self.deployment[:2]):
            return
        deployment = Deployment(places[0], places[1], self.deployment.generation + 1)
        deployment.reranker(self.settings, self.salt)
        with self.workspace.lock("serving"):
            write_atomically(self.last, json.dumps(deployment))
        self.deployment = deployment

    def _champion(self, registry: Registry) -> int | None:
        """A move made in MLflow enters the history before it is served, as the alias may move again unseen."""
        champion = registry.champion()
        if champion == self._in_history:
            return champion
        try:
            moves = registry.history()
        except Exception as error:  # a service that may only read the registry must still follow it
            if str(error) != self._history_complaint:
                progress.LOGGER.warning(
                    "The move to version %s cannot be put in the history: %s", champion, error
                )
            self._history_complaint = str(error)
            return champion
        self._in_history = moves[-1].after if moves else None
        return self._in_history

    def _place(self, registry: Registry, number: int | None) -> Place | None:
        if number is None:
            return None
        for place in self.deployment[:2]:
            # `ulter promote` may since have allowed a refused form.
            if place and place["version"] == number and not place["ranker"].get("refused"):
                return place
        version = registry.version(number)
        if version.is_outside:
            model = {
                "folder": str(registry.named_folder(version)),
                "about": registry.stored(version, "about"),
            }
            return Place(version=number, depth=version.depth, ranker=model)
        return Place(version=number, depth=version.depth, ranker=registry.stored(version, "ranker"))


def run_service(
    workspace: Workspace,
    host: str,
    port: int,
    watch_seconds: float,
    record: bool,
    workers: int,
    announce: Announce,
) -> None:
    if not _is_loopback(host) and not os.environ.get(TOKEN_VARIABLE):
        raise SettingsError(
            f"{host} is not a loopback address, so others could reach the service. Set {TOKEN_VARIABLE} to a secret, "
            "which callers then send as `Authorization: Bearer ...`."
        )
    port, watcher = free_port(port, host), RegistryWatcher(workspace, _salt(workspace))
    watcher.start()
    if record:
        workspace.own_path(RECORD_FOLDER)  # a link is refused here, before any worker starts
        workspace.hide_from_dvc(f".*{PARTIAL}")
    own_address = OWN_ADDRESSES.get(host, host)
    url = f"http://[{own_address}]:{port}" if ":" in own_address else f"http://{own_address}:{port}"
    with tempfile.TemporaryDirectory(dir=workspace.private("serving")) as folder:
        deployment_file = Path(folder, "deployment.json")
        plan = Plan(
            str(workspace.root), str(deployment_file), record, watcher.settings.model_dump()
        )
        write_atomically(deployment_file, json.dumps(published := watcher.deployment))
        arguments = [
            "-m",
            "uvicorn",
            "--factory",
            "ulter.service.web.worker:application",
            "--host",
            host,
        ]
        arguments += [
            "--port",
            str(port),
            "--workers",
            str(workers),
            "--no-access-log",
            "--log-level",
            "warning",
        ]
        arguments += ["--timeout-graceful-shutdown", str(DRAIN_SECONDS), "--no-proxy-headers"]
        arguments += ["--http", "ulter.service.web.protocol:TimedProtocol", "--ws", "none"]
        env = {
            PLAN_VARIABLE: json.dumps(plan),
            SALT_VARIABLE: watcher.salt,
            "PROMETHEUS_MULTIPROC_DIR": folder,
        }
        with tethered(arguments, env=env) as server:
            announced, next_look = None, time.monotonic() + watch_seconds
            while server.process.poll() is None:
                if announced is not published and answers(
                    port, f"/ready?generation={published.generation}", own_address
                ):
                    champion, announced = published.champion, published
                    version, depth = (
                        (champion["version"], champion["depth"]) if champion else (None, None)
                    )
                    announce(url, version, depth)
                time.sleep(TICK_SECONDS)
                if watch_seconds and time.monotonic() >= next_look:
                    watcher.look()
                    next_look = time.monotonic() + watch_seconds
                    published = _publish(watcher.deployment, published, deployment_file)
            raise server.failure()


def _publish(wanted: Deployment, published: Deployment, path: Path) -> Deployment:
    try:
        if wanted is not published:
            write_atomically(path, json.dumps(wanted))
    except OSError as error:
        progress.LOGGER.warning("The new champion waits, as it cannot be written down: %s", error)
        return published
    return wanted


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _salt(workspace: Workspace) -> str:
    """Made once, where git does not look. Machines that share traffic set the same one in the environment."""
    if given := os.environ.get(SALT_VARIABLE):
        return given
    with workspace.lock("serving"):
        if not (path := workspace.private("serving") / "salt").exists() or not path.stat().st_size:
            path.unlink(missing_ok=True)  # it may be a link, which must not be written through
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(32))
        return path.read_text()
