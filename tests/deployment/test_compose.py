"""The Dockerfile's install commands and the Compose file's start commands, run on loopback with no container.

Only addresses and paths are changed. All clicks are simulated.
"""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import httpx
import psutil
import pytest

from benchmarks.replicas.servers import PASSWORD, PROGRAMS
from tests.helpers import ROOT, answer, cli, wait_for
from tests.ops.test_live_service import Shop, has_gained
from ulter.ops.processes.processes import LOOPBACK, answers, free_port

pytestmark = pytest.mark.deployment
TOKEN = "callers-secret"


def install(stage, folder):
    """Run a stage's commands on what .dockerignore lets in. Returns the folder of its programs."""
    source = folder / "source"
    source.mkdir(parents=True)
    for name in re.findall(r"^!(.*)", (ROOT / ".dockerignore").read_text(), re.MULTILINE):
        if (ROOT / name).is_dir():
            shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            shutil.copy(ROOT / name, source)
    text = (ROOT / "deploy/Dockerfile").read_text().split(f" AS {stage}\n")[1].split("FROM ")[0]
    env = os.environ | {"UV_PROJECT_ENVIRONMENT": str(folder / "env"), "UV_PYTHON": sys._base_executable}
    env["PATH"] = os.pathsep.join([str(ROOT / ".tools/bin"), env["PATH"]])
    for command in re.findall(r"^RUN (.*)", text, re.MULTILINE):
        subprocess.run(command, shell=True, cwd=source, env=env, check=True)
    return folder / "env/bin"


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    """By the Dockerfile's stage."""
    return {stage: install(stage, tmp_path_factory.mktemp(stage)) for stage in ("service", "pipeline")}


def compose_services(workspace):
    secrets = {"VALKEY_PASSWORD": PASSWORD, "ULTER_SALT": "salt", "ULTER_TOKEN": TOKEN}
    command = [PROGRAMS / "docker-compose", "--file", ROOT / "deploy/compose.yaml", "config", "--format", "json"]
    env = os.environ | secrets | {"ULTER_WORKSPACE": str(workspace)}
    return json.loads(subprocess.run(command, env=env, check=True, capture_output=True).stdout)["services"]


class Host:
    """Starts the Compose file's services as processes, on free ports of loopback."""

    def __init__(self, workspace, programs, stack):
        self.ports = {port: free_port() for port in ("5000", "5001", "6379")}
        self.services = compose_services(workspace)
        self._folder, self._programs, self._stack = workspace.parent, programs, stack

    def local(self, text):
        text = re.sub(r"0\.0\.0\.0|(mlflow|valkey)(?=:\d{4})", LOOPBACK, text)
        return re.sub(r"\b(5000|5001|6379)\b", lambda port: str(self.ports[port[0]]), text)

    def environment(self, name):
        return {key: self.local(value) for key, value in self.services[name].get("environment", {}).items()}

    def start(self, name):
        service = self.services[name]
        folder = self._programs[service["build"]["target"]] if "build" in service else PROGRAMS
        program, *arguments = map(self.local, service["command"])
        log = self._stack.enter_context((self._folder / f"{name}.log").open("wb"))
        env = os.environ | self.environment(name) | {"PATH": f"{folder}{os.pathsep}{os.environ['PATH']}"}
        process = psutil.Popen([folder / program, *arguments], cwd=self._disk(name), env=env, stdout=log, stderr=log)
        self._stack.callback(stop, process)
        return process

    def _disk(self, name):
        """A new folder with a copy of what is mounted to be read, or else the folder that is mounted whole."""
        disk = self._folder / name
        disk.mkdir()
        for volume in self.services[name]["volumes"]:
            if volume["type"] == "bind":
                source, target = Path(volume["source"]), disk / Path(volume["target"]).relative_to("/workspace")
                if target == disk:
                    return source
                (shutil.copytree if source.is_dir() else shutil.copy)(source, target)
        return disk

    def wait_until_it_answers(self, name, process, port, path):
        wait_for(lambda: process.poll() is not None or answers(self.ports[port], path), 600)
        assert process.poll() is None, (self._folder / f"{name}.log").read_text()


def stop(process):
    if process.poll() is None:
        children = process.children(recursive=True)
        process.terminate()
        for survivor in psutil.wait_procs([process, *children], timeout=60)[1]:
            survivor.kill()


@pytest.mark.parametrize("command", [["run"], ["schedule", "--cron", "0 3 * * *"], ["forget", "u1"]])
def test_the_small_install_says_what_a_pipeline_command_lacks(programs, tmp_path, command):
    cli(tmp_path, "init")
    result = subprocess.run([programs["service"] / "ulter", "-C", tmp_path, *command], capture_output=True, text=True)
    assert result.returncode == 2
    assert re.fullmatch(r"ulter: This command needs (Prefect|DVC), which .*\n", result.stderr)


def test_the_small_install_lacks_the_pipelines_tools(programs):
    installed = {path.name for path in programs["service"].parent.glob("lib/*/site-packages/*")}
    assert "ulter" in installed
    assert installed.isdisjoint({"prefect", "dvc", "great_expectations"})


def test_a_replica_serves_what_a_run_promotes_and_the_schedule_takes_its_record(
    programs, tmp_path, monkeypatch, prefect_url
):
    workspace, shop = tmp_path / "shop", Shop()
    cli(tmp_path, "init", "shop")
    settings = (workspace / "ulter.toml").read_text()
    (workspace / "ulter.toml").write_text(f'feature_columns = ["match", "price"]\n{settings}[train]\nlearner = "svm"\n')
    shop.log(4000).to_csv(workspace / "data/clicks/log.csv", index=False)

    with ExitStack() as stack:
        host = Host(workspace, programs, stack)
        host.start("valkey")
        service = host.start("service")
        host.wait_until_it_answers("service", service, "5001", "/health")
        healthcheck = [sys.executable, *map(host.local, host.services["service"]["healthcheck"]["test"][2:])]
        assert subprocess.run(healthcheck, capture_output=True).returncode == 1  # the registry is not there yet
        host.wait_until_it_answers("mlflow", host.start("mlflow"), "5000", "/health")
        wait_for(lambda: subprocess.run(healthcheck, capture_output=True).returncode == 0)

        for name, value in host.environment("schedule").items():
            monkeypatch.setenv(name, value)
        assert answer(workspace, "run")["status"] == "promoted"
        address, bearer = host.local("http://127.0.0.1:5001"), {"Authorization": f"Bearer {TOKEN}"}
        client = stack.enter_context(httpx.Client(base_url=address, headers=bearer, trust_env=False, timeout=60))
        wait_for(lambda: client.get("/ready").json()["version"] == 1)
        shop.browse([client], until=has_gained)

        monkeypatch.delenv("PREFECT_API_URL")
        schedule = host.start("schedule")
        wait_for(lambda: schedule.poll() or list(workspace.glob("data/clicks/served/ulter-pages-*")), 600)
        assert schedule.poll() is None, (tmp_path / "schedule.log").read_text()

        shop.browse([client], until=has_gained)
        night = answer(workspace, "run")
        assert night["live"]["lift"]["clicks"]["low"] > 0
        assert night["counts"]["impressions"] > 4100
