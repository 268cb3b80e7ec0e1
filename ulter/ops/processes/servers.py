"""MLflow's own servers, pointed at a workspace: the tracking UI, and scoring over HTTP."""

import tempfile
import time
from collections.abc import Callable

from ulter.environment import redact
from ulter.errors import PassingError
from ulter.ops.processes.processes import LOOPBACK, free_port, tethered
from ulter.ops.registry import store
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace


def run_ui(workspace: Workspace, port: int, announce: Callable[[str], None]) -> None:
    uri = store.tracking_uri(workspace)
    if uri.startswith(("http://", "https://")):
        announce(redact(uri))
        return
    arguments = ["-m", "mlflow", "server", "--host", LOOPBACK, "--port", str(free_port(port)), "--workers", "1"]
    arguments += ["--no-serve-artifacts", "--default-artifact-root", store.artifact_root(workspace)]
    # The address goes by the environment, because a password in it would show in the process list.
    uri = store.absolute_addresses().get("MLFLOW_TRACKING_URI", uri)
    env = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    with tethered(arguments, env=env, log=workspace.private("logs") / "ui.log", cwd=workspace.root) as server:
        server.wait_until_it_answers(port, "/health")
        announce(f"http://{LOOPBACK}:{port}")
        server.process.wait()
        raise server.failure()


def run_scoring(
    workspace: Workspace, host: str, port: int, watch_seconds: float, announce: Callable[[str, int, int], None]
) -> None:
    """Serve the champion, and restart on its successor when the alias moves."""
    registry = Registry(workspace)
    while True:
        version = registry.version()
        with tempfile.TemporaryDirectory() as folder:
            model = str(store.download(registry.client, version.run_id, "model", folder))
            arguments = [
                "-m",
                "mlflow",
                "models",
                "serve",
                "-m",
                model,
                "--env-manager",
                "local",
                "--host",
                host,
                "--port",
                str(free_port(port, host)),
            ]
            with tethered(arguments, log=workspace.private("logs") / "serve.log") as server:
                server.wait_until_it_answers(port, "/ping", host)
                announce(f"http://{host}:{port}/invocations", version.number, version.depth)
                while not (watch_seconds and _replaced(registry, version.number)):
                    time.sleep(watch_seconds or 5)
                    if server.process.poll() is not None:
                        raise server.failure()


def _replaced(registry: Registry, number: int) -> bool:
    try:
        with store.reaching():
            return registry.champion() not in (None, number)
    except PassingError:
        return False  # scoring goes on while the registry is away
