"""One run from a command line: take the lock, find a server, run the flow, and let Prefect catch up."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus
from typing import TYPE_CHECKING
from uuid import UUID

import httpx
from filelock import Timeout
from prefect.client.orchestration import get_client
from prefect.client.schemas.filters import FlowRunFilter, FlowRunFilterId
from prefect.events.worker import EventsWorker
from prefect.logging.configuration import setup_logging
from prefect.logging.handlers import APILogWorker
from ulter.flows.server import prefect_server

from ulter import progress
from ulter.environment import redact
from ulter.errors import PassingError, SettingsError
from ulter.ops.workspace import Workspace

if TYPE_CHECKING:
    from ulter.report.result import RunResult

CATCH_UP_SECONDS = 15


def run(
    workspace: Workspace, model: str | None = None, trained_until: str | None = None
) -> "RunResult":
    """Run the pipeline once, after any run that is under way. With `model`, judge that outside model."""
    # Prefect's own log stays in its UI.
    os.environ.setdefault("PREFECT_LOGGING_HANDLERS_CONSOLE_LEVEL", "CRITICAL")
    setup_logging(incremental=False)
    try:
        held = workspace.lock("run").acquire(blocking=False)
    except Timeout:
        progress.LOGGER.info("Waiting for another run in this workspace to end.")
        held = workspace.lock("run").acquire()
    with held, prefect_server(workspace) as ready:
        with progress.step("start"):
            # The other tools load while the server starts.
            from ulter.flows.pipeline import retrain

            from ulter.ops.data.ingest import warm_up

            warm_up()
            url = ready()
            require_prefect(url)
        try:
            with reaching_prefect(url):
                state = retrain(str(workspace.root), model, trained_until, return_state=True)
        finally:
            # Left until exit, these would wait for minutes on a server that has been stopped.
            EventsWorker.drain_all(CATCH_UP_SECONDS)
            APILogWorker.drain_all(CATCH_UP_SECONDS)
        with reaching_prefect(url):
            _catch_up(state.state_details.flow_run_id)
            unwrap = state.result()
            return unwrap()


@contextmanager
def reaching_prefect(url: str) -> Iterator[None]:
    """Turn a failed request to Prefect into a plain error. Its client has already retried what may pass."""
    try:
        yield
    except httpx.HTTPError as error:
        status = error.response.status_code if isinstance(error, httpx.HTTPStatusError) else None
        server = redact(f"The Prefect server at {url}")
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SettingsError(
                f"{server} refuses this user ({status}). Check PREFECT_API_KEY or PREFECT_API_AUTH_STRING."
            ) from None
        raise PassingError(f"{server} does not answer ({status or redact(str(error))}).") from None


def require_prefect(url: str) -> None:
    """Stop with a plain error unless the server answers, and accepts this user."""
    with reaching_prefect(url), get_client(sync_client=True) as client:
        # The health check needs no credentials, so it would not try them.
        client.read_flows(limit=1)


def _catch_up(flow_run_id: UUID | None) -> None:
    """Wait until the server has the final state of each of a flow run's tasks.

    Task states travel as events, and a server that is stopped too soon never stores them.
    """
    deadline = time.monotonic() + CATCH_UP_SECONDS
    ids = [flow_run_id] if flow_run_id else []
    mine = FlowRunFilter(id=FlowRunFilterId(any_=ids))
    known = -1
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            tasks = client.read_task_runs(flow_run_filter=mine)
            all_ended = all(task.state and task.state.is_final() for task in tasks)
            if all_ended and len(tasks) == known:
                return
            known = len(tasks)
            time.sleep(0.2)
