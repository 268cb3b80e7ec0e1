import os
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

from ulter.environment import apply_defaults

for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI", "PREFECT_API_URL", "ULTER_STREAM"):
    os.environ.pop(name, None)  # a test must never reach the developer's own services
os.environ.setdefault("OMP_NUM_THREADS", "1")  # tests run side by side
apply_defaults()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

TESTS = Path(__file__).parent


@pytest.hookimpl(tryfirst=True)  # before -m selects by marker
def pytest_collection_modifyitems(items):
    """A test in tests/ops/, or one that needs the Prefect server, goes to `make test-tools`.

    One in tests/stream/ goes to `make test-stream`.
    """
    for item in items:
        if item.path.is_relative_to(TESTS / "stream"):
            item.add_marker(pytest.mark.stream)
        if item.path.is_relative_to(TESTS / "ops") or "prefect_url" in item.fixturenames:
            item.add_marker(pytest.mark.tools)
    # Each worker of `make test` starts with half of this list. The solver's tests read no log, so with them first,
    # one worker compiles the solver's kernels while the other compiles the log's, and Numba's cache shares both.
    items.sort(key=lambda item: item.path.name != "test_solver.py")


@pytest.fixture(scope="session", autouse=True)
def _own_prefect_home(tmp_path_factory):
    os.environ["PREFECT_HOME"] = str(tmp_path_factory.mktemp("prefect-home"))


@pytest.fixture(scope="session")
def prefect_url(tmp_path_factory):
    """One real Prefect server for all the runs of a test process."""
    from ulter.flows.server import prefect_server

    from ulter.ops.workspace import Workspace

    with prefect_server(Workspace.create(tmp_path_factory.mktemp("server"))) as ready:
        yield ready()


@pytest.fixture
def workspace(tmp_path, prefect_url):
    from tests.helpers import make_workspace

    return make_workspace(tmp_path / "café shop")
