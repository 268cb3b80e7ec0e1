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
            require_prefect(url := ready())
        try:
            with reaching_prefect(url):
                state = retrain(str(workspace.root), model, trained_until, return_state=True)
        finally:
            # Left until exit, these would wait for minutes on a server that has been stopped.
            EventsWorker.drain_all(CATCH_UP_SECONDS)
            APILogWorker.drain_all(CATCH_UP_SECONDS)
        with reaching_prefect(url):
            _catch_up(state.state_details.flow_run_id)
            return state.result()()


@contextmanager
def reaching_prefect(url: str) -> Iterator[None]:
    """Prefect's client has already retried whatever may pass."""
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
    with reaching_prefect(url), get_client(sync_client=True) as client:
        client.read_flows(
            limit=1
        )  # the health check needs no credentials, so it would not try them


def _catch_up(flow_run_id: UUID | None) -> None:
    """Task states travel as events, and a server that is stopped too soon never stores them."""
    deadline = time.monotonic() + CATCH_UP_SECONDS
    mine, known = FlowRunFilter(id=FlowRunFilterId(any_=[flow_run_id] if flow_run_id else [])), -1
    with get_client(sync_client=True) as client:
        while time.monotonic() < deadline:
            tasks = client.read_task_runs(flow_run_filter=mine)
            if len(tasks) == known and all(task.state and task.state.is_final() for task in tasks):
                return
            known = len(tasks)
            time.sleep(0.2)
