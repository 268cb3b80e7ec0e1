"""One process of `ulter serve`: what it serves with, and how that follows the supervisor's deployment."""

import asyncio
import gc
import json
import logging
import os
from collections.abc import AsyncIterator
from contextlib import ExitStack, asynccontextmanager
from pathlib import Path
from typing import Any, NamedTuple

from starlette.applications import Starlette

from ulter.config import ServingSettings
from ulter.ops.shared.in_valkey import ValkeyStore
from ulter.ops.shared.in_workspace import WorkspaceStore
from ulter.ops.shared.opening import valkey_store
from ulter.ops.shared.valkey import when_reachable
from ulter.ops.workspace import Workspace
from ulter.service.auto_in_worker import AutoInWorker
from ulter.service.catalogue.in_workspace import WorkspaceCatalogue
from ulter.service.deployment import Deployment
from ulter.service.recorder import LOGGER, OnChange, Recorder, RecordQueue, StreamRecorder
from ulter.service.repeating import repeating
from ulter.service.reranker import SALT_VARIABLE
from ulter.service.web.endpoints import Service
from ulter.service.web.stream_link import StreamLink
from ulter.sources.record_format import RECORD_FOLDER

PLAN_VARIABLE = "ULTER_SERVICE"
TOKEN_VARIABLE = "ULTER_TOKEN"
LOOK_SECONDS = 0.1
CATCH_UP_SECONDS = 0.4  # each batch of events has a fixed cost
TABLES_SECONDS = 1.0  # between looks at the feature tables


class WorkerSettings(NamedTuple):
    """What the supervisor tells each worker, as JSON in the environment."""

    workspace: str
    deployment: str  # a file
    record: bool
    serving: dict[str, Any]
    conversion_actions: list[str]
    layout_field: str | None  # `by` under [bias]


def application() -> Starlette:
    """Uvicorn calls this once in each worker."""
    logging.basicConfig(format="ulter: %(message)s")
    plan = WorkerSettings(*json.loads(os.environ[PLAN_VARIABLE]))
    workspace = Workspace(Path(plan.workspace))
    settings = ServingSettings(**plan.serving)
    path = Path(plan.deployment)
    service = Service(os.environ.get(TOKEN_VARIABLE, ""), plan.conversion_actions)

    def load() -> None:
        deployment = Deployment.read(path)
        reranker = deployment.reranker(settings, os.environ[SALT_VARIABLE], service.auto)
        service.swap(reranker, deployment.generation, is_known=deployment.is_known)

    async def follow(loaded: int) -> None:
        while True:
            await asyncio.sleep(LOOK_SECONDS)
            service.update_gauges()
            if path.exists() and path.stat().st_mtime_ns != loaded:
                loaded = path.stat().st_mtime_ns
                try:
                    await asyncio.to_thread(load)
                except Exception as error:
                    LOGGER.error("Still serving version %s: %s", service.reranker.version, error)

    @asynccontextmanager
    async def lifespan(_: Starlette) -> AsyncIterator[None]:
        """No request is taken until this has caught up. What it sets up is closed in the opposite order."""
        with ExitStack() as stack:
            in_valkey = valkey_store(workspace)
            if in_valkey:
                service.stream_link = StreamLink(in_valkey)
                stack.enter_context(service.stream_link.running())
            if settings.design == "auto":
                store = in_valkey or WorkspaceStore(workspace)
                auto = service.auto = when_reachable(lambda: AutoInWorker(workspace, store))
                auto.layout_field = auto.layout_field or plan.layout_field
                stack.callback(auto.writer.close)
                warning = "This worker is not keeping up with the plan or the events: %s"
                stack.enter_context(repeating(auto.catch_up, CATCH_UP_SECONDS, LOGGER, warning))
            catalogue = service.catalogue = when_reachable(lambda: WorkspaceCatalogue(workspace))
            warning = "This worker's catalogue is not up to date: %s"
            stack.enter_context(repeating(catalogue.catch_up, CATCH_UP_SECONDS, LOGGER, warning))
            # A stop does not wait for a large table to be read.
            stack.enter_context(repeating(catalogue.look, TABLES_SECONDS, LOGGER, warning, 0))
            loaded = path.stat().st_mtime_ns
            load()
            if plan.record:
                service.recorder = _recorder(workspace, in_valkey, service.metrics.recorded)
                stack.callback(service.recorder.close)
            gc.freeze()  # or each full collection would walk every imported library while requests wait
            stack.callback(asyncio.create_task(follow(loaded)).cancel)
            yield

    return Starlette(routes=service.routes(), lifespan=lifespan)


def _recorder(
    workspace: Workspace, in_valkey: ValkeyStore | None, on_change: OnChange
) -> RecordQueue:
    if in_valkey:
        return StreamRecorder(in_valkey.outbox, on_change)
    return Recorder(workspace.root / RECORD_FOLDER, workspace.lock("data"), on_change)
