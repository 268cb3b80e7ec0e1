"""`ulter serve`: start the workers, watch the registry, and hand them each new champion once it is checked.

With `design = "auto"`, a new champion goes to the controller, which runs here and tells the workers what to serve.
"""

import ipaddress
import json
import os
import secrets
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path

from ulter import progress
from ulter.errors import SettingsError
from ulter.ops.files import write_atomically
from ulter.ops.processes.processes import LOOPBACK, answers, free_port, tethered
from ulter.ops.shared.opening import has_stream, shared_store, valkey_store
from ulter.ops.workspace import Workspace
from ulter.service.agreement import agreeing, terms_of
from ulter.service.control_loop import ControlLoop
from ulter.service.deployment import Deployment
from ulter.service.recorder import PARTIAL
from ulter.service.registry_link import RegistryLink
from ulter.service.repeating import repeating
from ulter.service.reranker import SALT_VARIABLE
from ulter.service.watcher import RegistryWatcher
from ulter.service.web.metrics import METRICS_VARIABLE
from ulter.service.web.worker import PLAN_VARIABLE, TOKEN_VARIABLE, WorkerSettings
from ulter.sources.record_format import RECORD_FOLDER

Announce = Callable[[str, int | None, int | None], None]  # the address, the champion and its depth
# Where a service that listens on every address finds itself.
OWN_ADDRESSES = {"0.0.0.0": LOOPBACK, "::": "::1"}
TICK_SECONDS = 0.1
REGISTRY_PATIENCE_SECONDS = 2  # how long a stop waits for a call to the registry
DRAIN_SECONDS = 4  # for requests under way at a stop; the tether's grace must leave time to write the record after


def run_service(
    workspace: Workspace,
    host: str,
    port: int,
    watch_seconds: float,
    record: bool,
    workers: int,
    announce: Announce,
) -> None:
    """Serve until the workers stop. Each new champion is announced once a worker is ready with it."""
    if not _is_loopback(host) and not os.environ.get(TOKEN_VARIABLE):
        raise SettingsError(
            f"{host} is not a loopback address, so others could reach the service. Set {TOKEN_VARIABLE} to a secret, "
            "which callers then send as `Authorization: Bearer ...`."
        )
    port = free_port(port, host)
    watcher = RegistryWatcher(workspace, _salt(workspace))
    in_valkey = valkey_store(workspace)
    if record and not in_valkey:
        workspace.own_path(RECORD_FOLDER)  # a link is refused here, before any worker starts
        workspace.hide_from_dvc(f".*{PARTIAL}")
    own_address = OWN_ADDRESSES.get(host, host)
    url = f"http://[{own_address}]:{port}" if ":" in own_address else f"http://{own_address}:{port}"
    with ExitStack() as stack:
        if in_valkey:
            terms = terms_of(workspace.settings, watcher.salt, record=record)
            stack.enter_context(agreeing(in_valkey.valkey, terms))
        watcher.start()
        folder = stack.enter_context(tempfile.TemporaryDirectory(dir=workspace.private("serving")))
        deployment_file = Path(folder, "deployment.json")
        published = watcher.deployment
        write_atomically(deployment_file, json.dumps(published))

        control = None
        if watcher.settings.design == "auto":
            control = ControlLoop(
                workspace,
                shared_store(workspace),
                Path(folder),
                record=record,
                has_reached_registry=published.is_known,
            )
        link = RegistryLink(watcher, control, watch_seconds)
        link.start()
        if control:
            stack.enter_context(control.running())
        warning = "The new champion waits: %s"
        stack.enter_context(
            repeating(link.step, TICK_SECONDS, progress.LOGGER, warning, REGISTRY_PATIENCE_SECONDS)
        )

        worker_settings = WorkerSettings(
            str(workspace.root),
            str(deployment_file),
            record,
            watcher.settings.model_dump(),
            workspace.settings.conversion_actions,
            workspace.settings.bias.by,
        )
        env = {
            PLAN_VARIABLE: json.dumps(worker_settings),
            SALT_VARIABLE: watcher.salt,
            METRICS_VARIABLE: folder,
        }
        server = stack.enter_context(tethered(_uvicorn_arguments(host, port, workers), env=env))
        announced = None
        while server.process.poll() is None:
            version, depth = _serving(published, control)
            challenger = published.challenger and published.challenger["version"]
            ready_path = f"/ready?generation={published.generation}&version={version}"
            if (version, challenger) != announced and answers(port, ready_path, own_address):
                announced = (version, challenger)
                announce(url, version, depth)
            time.sleep(TICK_SECONDS)
            published = _publish(watcher.deployment, published, deployment_file)
        raise server.failure()


def _serving(deployment: Deployment, control: ControlLoop | None) -> tuple[int | None, int | None]:
    """The version that the workers are to serve, and its depth."""
    if control:
        plan = control.plan
        return plan.version, plan.depth
    if deployment.champion:
        return deployment.champion["version"], deployment.champion["depth"]
    return None, None


def _uvicorn_arguments(host: str, port: int, workers: int) -> list[str]:
    options = {
        "--factory": "ulter.service.web.worker:application",
        "--host": host,
        "--port": str(port),
        "--workers": str(workers),
        "--log-level": "warning",
        "--timeout-graceful-shutdown": str(DRAIN_SECONDS),
        "--http": "ulter.service.web.protocol:TimedProtocol",
        "--ws": "none",
    }
    arguments = ["-m", "uvicorn", "--no-access-log", "--no-proxy-headers"]
    for option in options.items():
        arguments += option
    return arguments


def _publish(wanted: Deployment, published: Deployment, path: Path) -> Deployment:
    """Write `wanted` where the workers look. Returns the deployment that is there now."""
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
    given = os.environ.get(SALT_VARIABLE)
    if given:
        return given
    if has_stream():
        serving = workspace.settings.serving
        if serving.design == "none" and serving.challenger is None:
            return ""
        raise SettingsError(
            f"Replicas must randomise alike. Set {SALT_VARIABLE} to the same secret for all of them."
        )
    with workspace.lock("serving"):
        path = workspace.private("serving") / "salt"
        if not path.exists() or not path.stat().st_size:
            path.unlink(missing_ok=True)  # it may be a link, which must not be written through
            path.touch(mode=0o600)
            path.write_text(secrets.token_hex(32))
        return path.read_text()
