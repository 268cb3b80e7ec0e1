"""The MLflow store: a shared server if MLFLOW_TRACKING_URI names one, and else SQLite in mlruns/."""

import logging
import os
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from mlflow import MlflowClient
from mlflow.exceptions import MlflowException
from mlflow.store.tracking.sqlalchemy_store import SqlAlchemyStore

from ulter.errors import PassingError
from ulter.ops.workspace import Workspace

# MLflow stores absolute paths in these, so they have to follow a workspace that moves.
PATH_COLUMNS = (
    ("experiments", "artifact_location"),
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "source"),
    ("model_versions", "storage_location"),
)


def shared_uri() -> str | None:
    return os.environ.get("MLFLOW_TRACKING_URI") or None


def database(workspace: Workspace) -> Path:
    return workspace.root / "mlruns" / "mlflow.db"


def artifact_root(workspace: Workspace) -> str:
    return (workspace.root / "mlruns" / "artifacts").as_uri()


def tracking_uri(workspace: Workspace) -> str:
    """The store's address. The embedded one is made, or follows a move, on the way."""
    logging.getLogger("alembic").setLevel(logging.ERROR)
    logging.getLogger("mlflow.store.db.utils").setLevel(logging.CRITICAL)  # it logs what it is about to raise
    if uri := shared_uri():
        return uri
    with workspace.lock("store"):
        if not database(workspace).exists():
            _create(workspace)
        _follow_move(workspace)
    return f"sqlite:///{database(workspace)}"


def connect(workspace: Workspace) -> MlflowClient:
    uri = tracking_uri(workspace)
    return MlflowClient(uri, os.environ.get("MLFLOW_REGISTRY_URI") or uri)


def _create(workspace: Workspace) -> None:
    """A migration that is killed halfway leaves a broken database, so it runs under another name."""
    draft = database(workspace).with_name("draft.db")
    draft.parent.mkdir(exist_ok=True)
    for leftover in draft.parent.glob("draft.db*"):
        leftover.unlink()
    SqlAlchemyStore(f"sqlite:///{draft}", artifact_root(workspace)).engine.dispose()
    draft.rename(database(workspace))


def _follow_move(workspace: Workspace) -> None:
    with closing(sqlite3.connect(database(workspace), timeout=60)) as connection, connection:
        (default,) = connection.execute("SELECT artifact_location FROM experiments WHERE experiment_id = 0").fetchone()
        old, new = default.removesuffix("/0"), artifact_root(workspace)
        if old != new and old.endswith("/mlruns/artifacts"):
            for table, column in PATH_COLUMNS:
                connection.execute(
                    f"UPDATE {table} SET {column} = :new || substr({column}, length(:old) + 1) "
                    f"WHERE substr({column}, 1, length(:old)) = :old",
                    {"old": old, "new": new},
                )


@contextmanager
def reaching() -> Iterator[None]:
    """Tell a server that does not answer, which may pass, from a request that it refused."""
    try:
        yield
    except MlflowException as error:
        if shared_uri() and error.error_code in ("INTERNAL_ERROR", "TEMPORARILY_UNAVAILABLE", "REQUEST_LIMIT_EXCEEDED"):
            raise PassingError(
                f"The MLflow server at {shared_uri()} does not answer ({error.message[:200]})."
            ) from None
        raise
