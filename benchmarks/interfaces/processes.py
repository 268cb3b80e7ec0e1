"""The CPU time of a fresh Python process, with that of every process that it starts."""

import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.common import ROOT

ONE_THREAD = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"), "1")
# The cases promote, forget and expire, so they must not find a team's real registry or stream.
OWN_SERVERS = ("ULTER_", "MLFLOW_", "PREFECT_")


class Finished(NamedTuple):
    seconds: float
    output: bytes


def _childrens_seconds() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def run_python(arguments: Sequence[str], *, is_server: bool = False, env: Mapping[str, str] | None = None) -> Finished:
    """A server is stopped as soon as it has printed a line, which says that it is ready."""
    before = _childrens_seconds()
    command = [sys.executable, *arguments]
    inherited = {name: value for name, value in os.environ.items() if not name.startswith(OWN_SERVERS)}
    env = {**inherited, **ONE_THREAD, **(env or {})}
    with (
        tempfile.TemporaryFile("w+") as errors,
        subprocess.Popen(command, stdout=subprocess.PIPE, stderr=errors, env=env, cwd=ROOT) as process,
    ):
        if is_server:
            process.stdout.readline()
            process.terminate()
        output, _ = process.communicate()
        if process.returncode:
            errors.seek(0)
            raise RuntimeError(f"python {' '.join(arguments)} failed:\n{errors.read()}")
    return Finished(_childrens_seconds() - before, output)
