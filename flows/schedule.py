"""The flow as a Prefect deployment on a cron schedule."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from datetime import UTC, datetime
from subprocess import TimeoutExpired

from filelock import Timeout
from prefect import flow
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import DeploymentFilter, FlowRunFilter
from prefect.client.schemas.objects import FlowRun, State
from prefect.client.schemas.schedules import CronSchedule
from prefect.runtime import deployment, flow_run
from prefect.schedules import Cron
from prefect.states import Cancelled, Crashed
from prefect.types.entrypoint import EntrypointType
from ulter.flows.launch import require_prefect
from ulter.flows.server import prefect_server

from ulter import progress
from ulter.errors import SettingsError
from ulter.ops.data.pulled_record import pull_record
from ulter.ops.processes.processes import tethered
from ulter.ops.workspace import Workspace

PULL_SECONDS = 600


@flow(name="ulter", persist_result=False)
def scheduled(folder: str) -> State | dict[str, object]:
    """One tick. It gives way to a run in progress, and to any later tick that is already due.

    A Prefect concurrency limit would queue the ticks, and hold its slot for minutes after a kill -9.
    """
    workspace = Workspace.open(folder)
    now = datetime.now(UTC)
    if deployment.id and _runs("SCHEDULED", after=flow_run.scheduled_start_time, before=now):
        return Cancelled(name="Skipped", message="A later tick is already due.")
    try:
        held = workspace.lock("run").acquire(blocking=False)
    except Timeout:
        return Cancelled(name="Skipped", message="Another run is under way in this workspace.")
    with held:
        from ulter.flows.pipeline import run_steps  # a skipped tick need not load the tools

        if deployment.id:
            _close_killed_runs()
        result = run_steps(workspace)
    return result.to_dict()


def _runs(state: str, *, after: datetime | None = None, before: datetime) -> list[FlowRun]:
    """This deployment's other runs in this state that were due in this span."""
    this_deployment = DeploymentFilter.model_validate({"id": {"any_": [deployment.id]}})
    conditions = {
        "id": {"not_any_": [flow_run.id]},
        "state": {"type": {"any_": [state]}},
        "expected_start_time": {"after_": after, "before_": before},
    }
    wanted = FlowRunFilter.model_validate(conditions)
    with get_client(sync_client=True) as client:
        return client.read_flow_runs(deployment_filter=this_deployment, flow_run_filter=wanted)


def _close_killed_runs() -> None:
    """Mark as crashed the earlier runs that still say Running. This run holds the lock, so they were killed."""
    with get_client(sync_client=True) as client:
        for run in _runs("RUNNING", before=flow_run.scheduled_start_time):
            crashed: State = Crashed(message="Its process ended without a word.")
            client.set_flow_run_state(run.id, crashed, force=True)


def serve_on_schedule(
    workspace: Workspace, cron: str, timezone: str, port: int, announce: Callable[[str], None]
) -> None:
    """Run the workspace on a cron schedule until stopped. `announce` is given the address of Prefect's server."""
    try:
        CronSchedule(cron=cron, timezone=timezone)
    except ValueError:
        raise SettingsError(
            f'{cron!r} in {timezone!r} is not a schedule. For 03:00 each night: --cron "0 3 * * *".'
        ) from None
    try:
        held = workspace.lock("schedule").acquire(blocking=False)
    except Timeout:
        raise SettingsError(
            "This workspace is already being scheduled by another `ulter schedule`."
        ) from None
    with held, prefect_server(workspace, scheduling=True, port=port) as ready:
        # MLflow loads while the server starts.
        from ulter.ops.registry.store import absolute_addresses

        url = ready()
        require_prefect(url)
        # The runner and its flow runs end when this process does, even after a kill -9.
        command = "import sys; from ulter.flows.schedule import poll; poll(*sys.argv[1:])"
        log = workspace.private("logs") / "schedule.log"
        with tethered(
            ["-c", command, str(workspace.root), cron, timezone],
            env=absolute_addresses(),
            log=log,
            cwd=workspace.private("logs"),
        ) as runner:
            announce(url)
            while runner.process.poll() is None:
                _try_to_pull_record(workspace)
                with suppress(TimeoutExpired):
                    runner.process.wait(PULL_SECONDS)
            raise runner.failure()


def _try_to_pull_record(workspace: Workspace) -> None:
    """Between runs too, since a day of a busy site's record would not fit in the stream's server."""
    try:
        pull_record(workspace)
    except Exception as error:  # whatever it is, the schedule must go on
        progress.warn(f"The record waits in the stream. {error}")


def poll(folder: str, cron: str, timezone: str) -> None:
    """Create the deployment, and start each run that falls due. This is the runner's own process."""
    workspace = Workspace.open(folder)
    folder_hash = hashlib.sha256(folder.encode()).hexdigest()[:6]
    scheduled.serve(
        name=f"{workspace.settings.registry.model}-{folder_hash}",
        schedule=Cron(cron, timezone=timezone),
        parameters={"folder": folder},
        limit=2,  # the second slot is for ticks to be skipped while a run is under way
        entrypoint_type=EntrypointType.MODULE_PATH,
        print_starting_message=False,
    )
