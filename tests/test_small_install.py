"""The group `service` in pyproject.toml follows the full install."""

import re
import tomllib

from tests.helpers import ROOT


def test_it_is_the_full_install_less_the_pipelines_tools():
    settings = tomllib.loads((ROOT / "pyproject.toml").read_text())
    full = settings["project"]["dependencies"]
    kept = [own for own in full if not re.match(r"prefect|dvc|great-expectations", own)]
    assert settings["dependency-groups"]["service"] == [own.replace("mlflow", "mlflow-skinny") for own in kept]
