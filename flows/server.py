"""A Prefect server for as long as a command needs one, unless the user has their own."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from prefect.settings import PREFECT_API_URL, temporary_settings

from ulter.environment import sqlite_path
from ulter.ops.processes.processes import LOOPBACK, free_port, tethered
from ulter.ops.workspace import Workspace


@contextmanager
def prefect_server(
    workspace: Workspace, *, scheduling: bool = False, port: int = 0
) -> Iterator[Callable[[], str]]:
    """Yields a function that waits for the server and returns its address, so work can overlap its start.

    The embedded server schedules nothing; with `scheduling` it is a whole one, with its UI. Prefect's
    own way of starting either leaves it running after a kill -9, so ulter starts it with `tethered`.
    """
    users_url = PREFECT_API_URL.value()
    if users_url:
        yield lambda: str(users_url)
        return
    name = "schedule" if scheduling else "embedded"
    folder = workspace.private("prefect")
    port = free_port(port)
    url = f"http://{LOOPBACK}:{port}/api"
    migrated = folder / f"{name}.ready"
    if not migrated.exists():  # a first start was killed halfway through making the database
        for leftover in folder.glob(f"{name}.*"):
            leftover.unlink()
    env = {
        "PREFECT_API_URL": url,
        "PREFECT_SERVER_DATABASE_CONNECTION_URL": f"sqlite+aiosqlite:///{sqlite_path(folder / name)}.db",
        "PREFECT_SERVER_MEMO_STORE_PATH": str(folder / f"{name}.toml"),
        "PREFECT_SERVER_UI_STATIC_DIRECTORY": str(folder / "ui"),
        "PREFECT_API_BLOCKS_REGISTER_ON_START": "false",
        "PREFECT__SERVER_FINAL": "1",
    }
    if scheduling:
        env["PREFECT_SERVER_SERVICES_SCHEDULER_LOOP_SECONDS"] = "10"
    else:
        env["PREFECT__SERVER_EPHEMERAL"] = "1"
        env["PREFECT_UI_ENABLED"] = "0"
    log = workspace.private("logs") / f"prefect-{name}.log"
    arguments = [
        "-m",
        "uvicorn",
        "--factory",
        "prefect.server.api.server:create_app",
        "--host",
        LOOPBACK,
        "--port",
        str(port),
        "--log-level",
        "error",
    ]
    with (
        tethered(arguments, env=env, log=log) as server,
        temporary_settings({PREFECT_API_URL: url}),
    ):

        def ready() -> str:
            server.wait_until_it_answers(port, "/api/health")
            migrated.touch()
            return url

        os.environ["PREFECT_API_URL"] = url  # or each Dask worker would start a server of its own
        try:
            yield ready
        finally:
            del os.environ["PREFECT_API_URL"]
