import pytest

from benchmarks.replicas.servers import ValkeyServer
from ulter.ops.workspace import Workspace


@pytest.fixture
def valkey(tmp_path, monkeypatch):
    server = ValkeyServer(tmp_path)
    monkeypatch.setenv("ULTER_STREAM", server.address)
    yield server
    server.kill()


@pytest.fixture
def nightly(tmp_path, valkey):
    return Workspace.create(tmp_path / "nightly", "")
