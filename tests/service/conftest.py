import pytest
from filelock import FileLock

from ulter.service import recorder as recording


@pytest.fixture
def recorder(tmp_path, monkeypatch):
    monkeypatch.setattr(recording, "FLUSH_SECONDS", 3600)  # the tests flush and merge when they choose
    lock = FileLock(tmp_path / "lock")
    made = recording.Recorder(tmp_path / "served", lock, lambda *counts: made.counts.append(counts))
    made.counts = []
    yield made
    made.close()
