"""A case for each command. They run in this order, in one workspace."""

from pathlib import Path
from typing import NamedTuple

from benchmarks.interfaces.processes import run_python
from ulter.ops.processes.processes import free_port


class Command(NamedTuple):
    """`arguments` may hold {folder}, {pages} and {port}."""

    arguments: tuple[str, ...] = ()
    workspace: str = "."  # within the inputs' folder
    after_run: bool = False  # whether it needs the version that `run` registers
    is_server: bool = False
    takes_input: bool = True
    new_settings: str = ""  # added to ulter.toml first


COMMANDS = {
    "--help": Command(takes_input=False),
    "init": Command(("new", "--from", "{folder}/shown.parquet")),
    "simulate": Command(("--impressions", "{pages}", "--out", "{folder}/simulated")),
    "pull": Command(workspace="pulling"),
    "calibrate": Command(),
    "plan": Command(),
    "labels": Command(),
    "online": Command(("test.parquet",)),
    "run": Command(),
    "promote": Command(("1",), after_run=True),
    "status": Command(after_run=True),
    "score": Command(("rows.parquet", "--version", "1"), after_run=True),
    "explain": Command(("rows.parquet", "--version", "1"), after_run=True),
    "export": Command(("1", "--to", "solr"), after_run=True),
    "reproduce": Command(("1",), after_run=True),
    "serve": Command(("--port", "{port}", "--record"), after_run=True, is_server=True),
    "ui": Command(("--port", "{port}"), after_run=True, is_server=True),
    "schedule": Command(("--cron", "0 3 1 1 *"), is_server=True),
    "judge": Command(("outside", "--trained-until", "2020-01-01")),
    "rollback": Command(after_run=True),
    "forget": Command(("u7", "--yes")),
    "expire": Command(("--yes",), new_settings="\n[retention]\ndays = 12\n"),
    "demo": Command(workspace="demo", takes_input=False),
    "demo --live": Command(workspace="demo", takes_input=False),
}


def seconds_of(name: str, folder: Path, pages: int) -> float:
    """The CPU time of the whole command."""
    command = COMMANDS[name]
    with (folder / "ulter.toml").open("a") as settings:
        settings.write(command.new_settings)
    arguments = [argument.format(folder=folder, pages=pages, port=free_port()) for argument in command.arguments]
    line = ["-m", "ulter", "-C", str(folder / command.workspace), *name.split(), *arguments]
    home = {"PREFECT_HOME": str(folder / "prefect")}
    return run_python(line, is_server=command.is_server, env=home).seconds
