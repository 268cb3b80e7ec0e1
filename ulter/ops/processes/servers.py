"""MLflow's tracking UI, pointed at a workspace."""

from collections.abc import Callable

from ulter.environment import redact
from ulter.ops.processes.processes import LOOPBACK, free_port, tethered
from ulter.ops.registry import store
from ulter.ops.workspace import Workspace


def run_ui(workspace: Workspace, port: int, announce: Callable[[str, str], None]) -> None:
    """Serve MLflow's UI until stopped. `announce` is given its address, and that of the experiment's runs."""
    uri = store.tracking_uri(workspace)
    name = workspace.settings.registry.experiment
    with store.reaching():
        experiment = store.connect(workspace).get_experiment_by_name(name)
    # MLflow's own first page for an experiment is an empty one, for language models.
    runs = ""
    if experiment:
        runs = f"/#/experiments/{experiment.experiment_id}/runs?workflowType=machine_learning"
    if uri.startswith(("http://", "https://")):
        announce(redact(uri), redact(uri).rstrip("/") + runs)
        return
    arguments = ["-m", "mlflow", "server", "--workers", "1"]
    arguments += ["--host", LOOPBACK, "--port", str(free_port(port))]
    arguments += ["--no-serve-artifacts", "--default-artifact-root", store.artifact_root(workspace)]
    # The address goes by the environment, because a password in it would show in the process list.
    uri = store.absolute_addresses().get("MLFLOW_TRACKING_URI", uri)
    env = {"MLFLOW_BACKEND_STORE_URI": uri, "MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false"}
    log = workspace.private("logs") / "ui.log"
    with tethered(arguments, env=env, log=log, cwd=workspace.root) as server:
        server.wait_until_it_answers(port, "/health")
        announce(f"http://{LOOPBACK}:{port}", f"http://{LOOPBACK}:{port}{runs}")
        server.process.wait()
        raise server.failure()
