"""Running plain functions as Prefect tasks: retries, progress, and messages without credentials."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import copy_context
from dataclasses import dataclass
from typing import TypeVar

from prefect import State, task
from prefect.cache_policies import NO_CACHE
from prefect.logging import get_run_logger

from ulter import progress
from ulter.config import ComputeSettings
from ulter.environment import redact
from ulter.errors import PassingError, SettingsError, UlterError
from ulter.interrupts import honouring_stops
from ulter.ops.data.jobs import Runner, Work
from ulter.ops.processes.cluster import on_cluster
from ulter.ops.registry import store
from ulter.ops.workspace import Workspace
from ulter.ranking.svm.shards import Placement, on_threads

T = TypeVar("T")


def _is_passing(_task: object, _run: object, state: State) -> bool:
    """Whether a task failed for a reason that may pass, such as a server that is down."""
    return isinstance(state.data, PassingError)


@dataclass
class Steps:
    """Runs named steps as Prefect tasks. `retry_seconds` holds the wait before each retry."""

    retry_seconds: list[float]

    def __call__(self, name: str, work: Callable[[], T]) -> T:
        """The work is a closure, so Prefect never walks or hashes a log. Only a passing fault is retried."""

        @task(
            name=name,
            cache_policy=NO_CACHE,
            persist_result=False,
            retries=len(self.retry_seconds),
            retry_delay_seconds=self.retry_seconds or None,
            retry_condition_fn=_is_passing,
        )
        def step() -> Callable[[], T]:
            try:
                with store.reaching(), honouring_stops() as stop_if_asked:
                    outcome = work()
                    stop_if_asked()
            except Exception as error:
                message = redact(str(error))
                if isinstance(error, PassingError):
                    progress.say(message)
                if message == str(error):
                    raise
                kind = type(error) if isinstance(error, UlterError) else RuntimeError
                raise kind(message) from None
            # Wrapped, so that Prefect does not walk it.
            return lambda: outcome

        began = time.monotonic()
        with progress.step(name):
            unwrap = step()
        outcome = unwrap()
        get_run_logger().info("%s took %.1f s", name, time.monotonic() - began)
        return outcome


@task(name="read file", cache_policy=NO_CACHE, persist_result=False)
def _read_file(run: Callable[[], None]) -> None:
    run()


@contextmanager
def compute(
    workspace: Workspace, settings: ComputeSettings
) -> Iterator[tuple[Runner | None, Placement]]:
    """Where files are read and where the solver's shards live: here, or on Dask."""
    if not settings.dask:
        yield None, on_threads
        return
    try:
        from distributed import Client
        from prefect_dask import DaskTaskRunner
    except ImportError:
        raise SettingsError('The dask setting needs the extra: pip install ".[dask]"') from None
    local = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "processes": True,
        "threads_per_worker": 1,
        "silence_logs": 50,
    }
    is_local = settings.dask == "local"
    runner = (
        DaskTaskRunner(cluster_kwargs=local) if is_local else DaskTaskRunner(address=settings.dask)
    )
    with runner:
        try:
            address = runner.client.scheduler.address
        except OSError as error:
            raise PassingError(redact(f"The Dask scheduler does not answer: {error}")) from None

        # Prefect sends a task its caller's context. The flow's can be pickled, and a step's closure cannot.
        in_flow = copy_context().run

        def read(jobs: Sequence[Work]) -> Iterator[object]:
            futures = [in_flow(runner.submit, _read_file, {"run": job.run}) for job in jobs]
            for future in futures:
                yield future.result()

        with Client(address, set_as_default=False) as client:
            yield read, on_cluster(client, workspace.private("scratch"))
