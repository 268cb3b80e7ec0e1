"""ulter in a container: it can write neither where it is installed nor in a home folder."""

import os
import shutil
import subprocess
import sys

from tests.helpers import ROOT

PROGRAM = """
import numpy as np
import ulter.flows.pipeline, ulter.service.reranker
from ulter import ranks
print(ranks.__file__, ranks.ndcg(np.array([2.0, 1.0]), np.array([1.0, 0.0]), np.array([0, 2])))
"""


def test_it_imports_and_computes_with_nowhere_to_write(tmp_path):
    # Not even root can make a folder where a file is, so this holds whoever runs the tests.
    package = shutil.copytree(ROOT / "ulter", tmp_path / "ulter", ignore=shutil.ignore_patterns("__pycache__"))
    for module in list(package.rglob("__init__.py")):
        module.with_name("__pycache__").touch()
    (tmp_path / "file").touch()
    env = {"PATH": os.environ["PATH"], "HOME": str(tmp_path / "file/home")}
    done = subprocess.run([sys.executable, "-c", PROGRAM], cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.stderr == ""
    assert done.stdout == f"{package / 'ranks.py'} [1.]\n"
