import json
import re
import shlex
import shutil
import subprocess
import sys
import tomllib
import zipfile

import numpy as np
import pandas as pd
import pytest
from typer.testing import CliRunner

import ulter
from tests.helpers import ROOT, answer, cli, contents, corpus
from ulter.cli import app
from ulter.config import Section, Settings, load_settings
from ulter.environment import redact
from ulter.simulation import simulate


def test_help_and_the_python_api_load_none_of_the_four_tools():
    code = """
import sys, ulter, ulter.cli
ulter.cli.app(["--help"], standalone_mode=False)
assert "pandas" not in sys.modules
[getattr(ulter, name) for name in ulter.__all__]
assert not {"prefect", "mlflow", "dvc", "great_expectations"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[train]\nlerner = 'svm'", "train.lerner is not a setting. Did you mean learner"),
        ("learner = 'svm'", r"under \[train\]"),
        ("[gate]\nholdout = 2", "gate.holdout"),
        ("[bias]\neta = 1", "goes together with"),
        ("[columns]\nsku = 'doc_id'", "Our name goes on the left"),
        ("[gate]\nsegments = ['User Id']", "cannot be a segment"),
        ("[gate", "not valid TOML"),
    ],
)
def test_bad_settings_exit_2(tmp_path, text, message):
    (tmp_path / "ulter.toml").write_text(text)
    result = cli(tmp_path, "run")
    assert result.exit_code == 2 and re.search(message, result.stderr) and not result.stdout


def test_every_setting_is_documented():
    page = (ROOT / "docs/settings.md").read_text()
    names = [
        name
        for key, value in Settings()
        for name in (type(value).model_fields if isinstance(value, Section) else [key])
    ]
    assert [name for name in names if not re.search(rf"`\[?{name}\b", page)] == []


def test_init_overwrites_nothing_and_simulate_feeds_calibrate_and_plan(tmp_path):
    (tmp_path / ".gitignore").write_text("mine")
    answer(tmp_path, "init")
    (tmp_path / "expectations/log.json").write_text("edited")
    before = contents(tmp_path)
    answer(tmp_path, "init")
    assert contents(tmp_path) == before and (tmp_path / ".gitignore").read_text().startswith("mine\n/data/")
    answer(tmp_path, "simulate", "--eta", 0.5, "--share", 0.5)
    assert answer(tmp_path, "calibrate")["curve"][3]["propensity"] == pytest.approx(0.5, rel=0.1)
    assert [row["design"] for row in answer(tmp_path, "plan")["designs"]] == ["swap", "adjacent", "shuffle"]
    assert cli(tmp_path, "simulate", "--eta", 2).exit_code == 2


def test_init_from_a_log_proposes_a_mapping_that_reads_it(tmp_path):
    table = simulate(corpus(), 3000, designs={"shuffle": 0.5})
    theirs = pd.DataFrame(
        {
            "srch_id": table["impression_id"],
            "Prop Id": table["doc_id"],
            "rank": table["position"],
            "click_bool": table["click"],
            "random_bool": (table["intervention"] == "shuffle").astype(int),
            'price "net"': 1.5,
        }
    )
    theirs.to_csv(tmp_path / "log.csv", index=False)
    missing = answer(tmp_path, "init", "new", "--from", tmp_path / "log.csv")["missing"]
    assert load_settings(tmp_path / "new/ulter.toml").columns["doc_id"] == "Prop Id" and "timestamp" in missing[0]
    assert answer(tmp_path / "new", "calibrate", tmp_path / "log.csv")["method"] == "randomized"
    assert cli(tmp_path, "init", "new", "--from", tmp_path / "log.csv").exit_code == 2


def test_the_demo_matches_the_committed_version_and_shows_the_point(tmp_path, prefect_url):
    result = answer(tmp_path, "demo")
    assert result["status"] == "promoted" and (tmp_path / "data.dvc").read_text() == (ROOT / "data.dvc").read_text()
    quality = result["true_ndcg"]
    assert quality["production"] < quality["naive SVM-Rank"] < quality["Propensity SVM-Rank"]
    (tmp_path / "data/clicks/demo.csv").write_text("mine")
    assert cli(tmp_path, "demo").exit_code == 2 and (tmp_path / "data/clicks/demo.csv").read_text() == "mine"


def test_the_guide_runs_as_written(tmp_path, prefect_url, monkeypatch):
    monkeypatch.chdir(tmp_path)
    guide = (ROOT / "docs/guide.md").read_text()
    for language, block in re.findall(r"```(sh|python)\n(.*?)```", guide, re.DOTALL):
        if language == "python":
            exec(block, {})
        for line in block.splitlines() if language == "sh" else ():
            program, *arguments = shlex.split(line, comments=True)
            result = CliRunner().invoke(app, arguments)
            assert (program, result.exit_code) == ("ulter", 0), result.output
    (request,) = tmp_path.glob("shop/exports/*/request.json")
    assert json.loads(request.read_text())["rescore"]["window_size"] == 10


def test_a_wheel_holds_every_file_and_imports_elsewhere(tmp_path):
    source = tmp_path / "source"
    for name in ("ulter", "flows", "expectations"):
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    wanted = {str(path if path.parts[0] == "ulter" else "ulter" / path) for path in contents(source)}
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "import setuptools.build_meta as backend; backend.build_wheel('..')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if "dist-info" not in name} == wanted
        wheel.extractall(tmp_path / "site")
    code = "import ulter.flows, ulter.cli; print(ulter.flows.__file__); ulter.cli.app(['init', '../elsewhere'])"
    printed = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path / "site", check=True, capture_output=True, text=True
    ).stdout
    assert printed.startswith(str(tmp_path / "site")) and (tmp_path / "elsewhere/expectations/clicks.json").exists()
    assert tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"] == ulter.__version__


def test_credentials_are_redacted(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_TOKEN", "s3cr3t-token")
    assert (
        redact("at https://me:p@ss@host/x?sig=abc&a=1 with s3cr3t-token")
        == "at https://***@host/x?sig=***&a=1 with ***"
    )


def test_init_proposes_a_query_and_categories_and_no_outcome(tmp_path):
    rng = np.random.default_rng(0)
    rows = pd.DataFrame(
        {"srch_id": np.arange(2000) // 10, "prop_id": np.arange(2000) % 97, "position": [*range(1, 11)] * 200}
    )
    click = (rng.random(2000) < 0.1).astype(int)
    rows = rows.assign(click_bool=click, search_phrase=rows["srch_id"] % 20, price=rng.random(2000), click_rate_7d=0.1)
    rows = rows.assign(
        country_id=rng.integers(5, size=2000), chain=rng.choice(["a", "b"], 2000), dwell_ms=rng.random(2000)
    )
    rows.assign(seconds=click * rng.random(2000), revenue=0).to_csv(tmp_path / "log.csv", index=False)
    answer(tmp_path, "init", "shop", "--from", tmp_path / "log.csv")
    text = (tmp_path / "shop/ulter.toml").read_text()
    assert 'feature_columns = ["price", "click_rate_7d", "country_id", "chain"]' in text
    assert 'categorical = ["country_id", "chain"]' in text and 'query_id = "search_phrase"' in text
    assert 'conversion_value = "revenue"' in text
