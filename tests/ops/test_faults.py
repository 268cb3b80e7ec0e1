"""After each fault the data is intact, the champion is whole, nothing is left running, and the next run works."""

import json
import os
import resource
import signal
import subprocess
import time
import uuid
from contextlib import suppress

import psutil
import pytest

from tests.helpers import answer, cli, contents, make_workspace, spawn, wait_for
from ulter.ops.data import versioning

STEPS = [
    "start",
    "version",
    "connect",
    "track",
    "validate",
    "calibrate",
    "leaks",
    "train",
    "judge",
    "push",
    "register",
    "claim",
    "promote",
]
EMBEDDED = {"PREFECT_API_URL": None}


def marked(env=None):
    """An environment by which a command's descendants can be told from every other process."""
    return {"ULTER_TEST_MARK": uuid.uuid4().hex, **(env or {})}


def survivors(env):
    found = psutil.process_iter(["environ", "status"])
    return [
        p
        for p in found
        if (p.info["environ"] or {}).get("ULTER_TEST_MARK") == env["ULTER_TEST_MARK"] and p.info["status"] != "zombie"
    ]


def assert_recovers(folder, data):
    assert contents(folder / "data") == data
    if answer(folder, "status")["champion"]:
        assert cli(folder, "score", folder / "data/features/features.csv").exit_code == 0
    assert answer(folder, "run")["champion"] is not None
    assert answer(folder, "run")["status"] == "unchanged"


def interrupt_after(folder, step, signal_number, env):
    """The signal lands in the step that follows `step`."""
    data, process = contents(folder / "data"), spawn(folder, "run", env=env)
    assert any(line.startswith(step) for line in process.stderr)
    time.sleep(0.05)
    process.send_signal(signal_number)
    _, errors = process.communicate(timeout=120)
    wait_for(lambda: not survivors(env), 30)
    assert_recovers(folder, data)
    return process.returncode, errors


@pytest.mark.parametrize(
    "step", [step if step in ("register",) else pytest.param(step, marks=pytest.mark.exhaustive) for step in STEPS]
)
def test_kill_9_after(workspace, step):
    interrupt_after(workspace, step, signal.SIGKILL, marked())


@pytest.mark.parametrize("signal_number", [signal.SIGTERM, pytest.param(signal.SIGINT, marks=pytest.mark.exhaustive)])
def test_a_polite_stop(workspace, signal_number):
    code, errors = interrupt_after(workspace, "leaks", signal_number, marked(EMBEDDED))
    assert code == 1 and "Traceback" not in errors


def test_kill_9_while_the_databases_are_made_and_then_two_runs_at_once(tmp_path):
    folder, env = make_workspace(tmp_path / "first"), marked(EMBEDDED)
    for database in (".ulter/prefect/embedded.db", "mlruns/draft.db"):
        process = spawn(folder, "run", env=env)
        while not (folder / database).exists():
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.01)
        time.sleep(0.15)
        process.kill()
        process.communicate()
        wait_for(lambda: not survivors(env), 30)
    runs = [spawn(folder, "run", "--json", env=env) for _ in range(2)]
    assert sorted(json.loads(run.communicate()[0])["status"] for run in runs) == ["promoted", "unchanged"]
    assert not survivors(env)


def test_a_write_that_fails_for_lack_of_room(workspace):
    data = contents(workspace / "data")
    process = spawn(workspace, "run", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (500_000, 500_000)))
    assert "Traceback" not in process.communicate()[1] and process.returncode == 1
    assert_recovers(workspace, data)


@pytest.fixture
def small_disk(tmp_path):
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "tmpfs", tmp_path]).returncode:
        pytest.skip("needs the right to mount a small file system")
    yield tmp_path
    subprocess.run(["umount", "--lazy", tmp_path], check=True)


@pytest.mark.exhaustive
@pytest.mark.parametrize("step", [None, *STEPS])
def test_a_disk_that_fills_after(small_disk, prefect_url, step):
    folder, env, ballast = make_workspace(small_disk / "full"), marked(EMBEDDED), small_disk / "ballast"
    data, process = contents(folder / "data"), spawn(folder, "run", env=env)
    assert step is None or any(line.startswith(step) for line in process.stderr)
    with suppress(OSError):
        ballast.write_bytes(bytes(64 * 2**20))
    errors = process.communicate(timeout=300)[1]
    assert process.returncode == 1 and "The disk is full" in errors and "Traceback" not in errors, errors
    wait_for(lambda: not survivors(env), 30)
    ballast.unlink()
    again = spawn(folder, "run", env=env)
    errors = again.communicate()[1]
    assert again.returncode == 0, errors
    assert_recovers(folder, data)


def test_files_that_change_unseen_and_caches_that_rot(workspace, monkeypatch):
    path = workspace / "data/clicks/01.csv"
    with path.open("a"), monkeypatch.context() as patch:
        patch.setattr(versioning, "PATIENCE_SECONDS", 0.5)
        waiting = cli(workspace, "run")
    assert waiting.exit_code == 1 and "01.csv is still being written" in waiting.stderr
    first = answer(workspace, "run")

    stamp = path.stat()
    path.write_text(path.read_text().replace(",1,0,none", ",1,1,none", 1))
    os.utime(path, ns=(stamp.st_atime_ns, stamp.st_mtime_ns))
    edited = answer(workspace, "run")
    assert path.stat().st_size == stamp.st_size and edited["counts"]["clicks"] == first["counts"]["clicks"] + 1

    for cached in [
        *(workspace / ".dvc/cache").rglob("*"),
        *(workspace / ".ulter/cache").rglob("*"),
        workspace / "data.dvc",
    ]:
        if cached.is_file():
            cached.chmod(0o644)
            cached.write_bytes(cached.read_bytes()[:20] + b"\0" * (cached.stat().st_size - 20))
            cached.chmod(0o444)
    (workspace / "ulter.toml").write_text('[train]\nlearner = "linear"')
    repaired = answer(workspace, "run")
    assert (repaired["data_version"], repaired["counts"]) == (edited["data_version"], edited["counts"])
