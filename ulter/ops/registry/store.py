"""The MLflow store: a shared server if MLFLOW_TRACKING_URI names one, and else SQLite in mlruns/."""

import logging
import os
import re
import shutil
import sqlite3
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from http import HTTPStatus
from importlib import resources
from pathlib import Path
from typing import TypeVar

import mlflow.artifacts
import mlflow.db
import sqlalchemy
from alembic.migration import MigrationContext
from alembic.script import ScriptDirectory
from mlflow import MlflowClient
from mlflow.entities import Experiment, ViewType
from mlflow.exceptions import MlflowException
from mlflow.store.entities import PagedList
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore
from requests import RequestException

from ulter.environment import redact, sqlite_path
from ulter.errors import PassingError, SettingsError
from ulter.ops.workspace import Workspace

T = TypeVar("T")

DATABASE_ADDRESS = re.compile(r"(sqlite|postgresql|mysql|mssql)(\+\w+)?://")
PASSING_STATUSES = {408, 429, 500, 502, 503, 504}
# This experiment is made with the database, so its location tells where the workspace was then.
DEFAULT_EXPERIMENT = "0"
BUSY_SECONDS = 60  # how long to wait for another process that is writing to SQLite
# MLflow stores absolute paths in these, so they have to follow a workspace that moves. It has no call that
# changes them, which is why `_repoint` writes to its tables, and why pyproject.toml caps its version.
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def shared_uri() -> str | None:
    """The address of the user's own store, if they have set one."""
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def names_a_server() -> bool:
    """Whether the user's store is a server, and not a database.

    A server decides where models are kept. With a database, MLflow would use the working directory.
    """
    uri = shared_uri()
    return uri is not None and not DATABASE_ADDRESS.match(uri)


def absolute_addresses() -> dict[str, str]:
    """The user's SQLite addresses, for a process that works in another directory."""
    addresses = {}
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        relative = re.fullmatch(r"sqlite:///([^/:].*)", os.environ.get(name, ""))
        if relative:
            addresses[name] = f"sqlite:///{sqlite_path(Path.cwd())}/{relative[1]}"
    return addresses


def database(workspace: Workspace) -> Path:
    return workspace.root / "mlruns" / "mlflow.db"


def artifact_root(workspace: Workspace) -> str:
    return (workspace.root / "mlruns" / "artifacts").as_uri()


def tracking_uri(workspace: Workspace) -> str:
    """The store's address. The embedded one is made, or follows a move, on the way."""
    logging.getLogger("alembic").setLevel(logging.ERROR)
    # This logger repeats what it is about to raise.
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)
    uri = shared_uri()
    if uri:
        return uri
    with workspace.lock("store"):
        if not database(workspace).exists():
            _create(workspace)
        _follow_upgrade(workspace)
        _follow_move(workspace)
    return _address(database(workspace))


def connect(workspace: Workspace) -> MlflowClient:
    """A client for the workspace's store."""
    uri = tracking_uri(workspace)
    try:
        client = MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)
    except ModuleNotFoundError as error:
        raise SettingsError(
            f"MLFLOW_TRACKING_URI needs the module {error.name}. Install its package."
        ) from None
    if shared_uri() and not names_a_server():
        with workspace.lock("store"):
            _rescue_models(workspace, client)
    return client


def connect_as_set() -> MlflowClient:
    """For a program with no workspace of its own: MLflow's tracking address, or else the workspace that it runs in."""
    return MlflowClient() if mlflow.is_tracking_uri_set() else connect(Workspace.open("."))


def download(client: MlflowClient, run_id: str, path: str, folder: str) -> Path:
    """A run's file or folder. The client's own way reports every failure, a 503 too, as a file that is not there."""
    address = f"{client.get_run(run_id).info.artifact_uri}/{path}"
    downloaded = mlflow.artifacts.download_artifacts(
        address, dst_path=folder, tracking_uri=client.tracking_uri
    )
    return Path(downloaded)


def every_page(search: Callable[..., PagedList[T]]) -> Iterator[T]:
    """All the results of one of MLflow's searches, which return a page at a time."""
    page = search(page_token=None)
    yield from page
    while page.token:
        page = search(page_token=page.token)
        yield from page


def _address(path: Path) -> str:
    return f"sqlite:///{sqlite_path(path)}"


@contextmanager
def _draft(workspace: Workspace) -> Iterator[Path]:
    """A path to build the database at, which takes its place on success.

    A migration that is killed halfway would otherwise leave a broken database.
    """
    draft = database(workspace).with_name("draft.db")
    draft.parent.mkdir(exist_ok=True)
    for leftover in draft.parent.glob("draft.db*"):
        leftover.unlink()
    yield draft
    draft.replace(database(workspace))


@contextmanager
def _engine(uri: str) -> Iterator[sqlalchemy.Engine]:
    options = {"timeout": BUSY_SECONDS} if uri.startswith("sqlite") else {}
    engine = sqlalchemy.create_engine(uri, connect_args=options)
    try:
        yield engine
    finally:
        engine.dispose()


def _create(workspace: Workspace) -> None:
    with _draft(workspace) as draft:
        SqlAlchemyStore(_address(draft), artifact_root(workspace)).engine.dispose()


def _follow_upgrade(workspace: Workspace) -> None:
    """Migrate a database that an earlier MLflow made, which MLflow would refuse as it is."""
    with _engine(_address(database(workspace))) as engine, engine.connect() as connection:
        revision = MigrationContext.configure(connection).get_current_revision()
    migrations = ScriptDirectory(str(resources.files("mlflow.store.db_migrations")))
    if revision == migrations.get_current_head():
        return
    if revision not in {migration.revision for migration in migrations.walk_revisions()}:
        raise SettingsError(
            "mlruns/mlflow.db was written by a later MLflow than this one. Upgrade mlflow."
        )
    with _draft(workspace) as draft:
        with (
            closing(sqlite3.connect(database(workspace))) as source,
            closing(sqlite3.connect(draft)) as copy,
        ):
            source.backup(copy)
        # This is the command `mlflow db upgrade`.
        mlflow.db.commands.main(["upgrade", _address(draft)], standalone_mode=False)


def _follow_move(workspace: Workspace) -> None:
    """If the workspace's folder has moved, point the stored paths at its new place."""
    uri = _address(database(workspace))
    location = MlflowClient(uri, uri).get_experiment(DEFAULT_EXPERIMENT).artifact_location
    old = location.removesuffix(f"/{DEFAULT_EXPERIMENT}")
    new = artifact_root(workspace)
    if old != new and old.endswith("/mlruns/artifacts"):
        _repoint(uri, old, new)


def _rescue_models(workspace: Workspace, client: MlflowClient) -> None:
    """Move to mlruns/ any models that release 0.1.0's schedule stored under .ulter/, which users may delete."""
    old = workspace.root / ".ulter/logs/mlruns"
    new = workspace.root / "mlruns/artifacts/scheduled"
    if old.exists():
        shutil.copytree(old, new, dirs_exist_ok=True)
    locations = list(_artifact_locations(client))
    for spelling in (str(old), old.as_uri()):
        if any(location.startswith(spelling) for location in locations):
            _repoint(client.tracking_uri, spelling, new.as_uri())
    shutil.rmtree(old, ignore_errors=True)


def _artifact_locations(client: MlflowClient) -> Iterator[str]:
    """Where each experiment keeps its files, the deleted experiments too."""
    search = partial(client.search_experiments, ViewType.ALL)
    experiments: Iterator[Experiment] = every_page(search)
    for experiment in experiments:
        if experiment.artifact_location:
            yield experiment.artifact_location


def _repoint(uri: str, old: str, new: str) -> None:
    """Replace the prefix `old` with `new` in every path that the database at `uri` stores."""
    with _engine(uri) as engine, engine.begin() as connection:
        for table, name in PATH_COLUMNS:
            column = sqlalchemy.column(name, sqlalchemy.String)
            connection.execute(
                sqlalchemy.table(table, column)
                .update()
                .where(column.startswith(old, autoescape=True))
                .values({name: sqlalchemy.func.replace(column, old, new)})
            )


def _status(error: MlflowException | RequestException) -> int:
    """The HTTP status behind a failure. A failed download keeps it only in its message."""
    in_message = re.search(r"\b([45]\d\d) (?:Client|Server) Error", str(error))
    if in_message:
        return int(in_message[1])
    if isinstance(error, MlflowException):
        return int(error.get_http_status_code())
    return HTTPStatus.SERVICE_UNAVAILABLE


@contextmanager
def reaching() -> Iterator[None]:
    """Tell a store that does not answer, which may pass, from a request that it refused."""
    try:
        yield
    except (MlflowException, RequestException, sqlalchemy.exc.OperationalError) as error:
        if not shared_uri():
            raise
        is_database = isinstance(error, sqlalchemy.exc.OperationalError)
        status = HTTPStatus.SERVICE_UNAVAILABLE if is_database else _status(error)
        server = redact(f"The MLflow server at {shared_uri()}")
        cause = redact(str(error))[:300]
        if status in PASSING_STATUSES:
            raise PassingError(f"{server} does not answer ({cause}).") from None
        if status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
            raise SettingsError(
                f"{server} refuses this user ({status}). Check MLFLOW_TRACKING_TOKEN, or MLFLOW_TRACKING_USERNAME "
                "and MLFLOW_TRACKING_PASSWORD."
            ) from None
        raise
