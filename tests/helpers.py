"""Small simulated logs, and ways to run the command line."""

import json
import os
import subprocess
import sys
import time
from functools import cache
from pathlib import Path

import numpy as np
import pytest
from typer.testing import CliRunner

import ulter
from ulter.cli import app
from ulter.ranks import ndcg
from ulter.simulation import simulate, synthetic_corpus

ROOT = Path(__file__).resolve().parents[1]
POSITIONS = np.arange(1, 11)


def public(name):
    path = Path(os.environ.get("ULTER_DATA", ROOT.parent / "shared" / "data")) / name
    if not path.exists():
        pytest.skip(f"needs the public data set {name}; set ULTER_DATA to the folder that holds it")
    return path


@cache
def corpus(queries=300, results=10, seed=0, short_lists=0.0):
    return synthetic_corpus(queries, results, 6, seed=seed, short_lists=short_lists)


def simulated(impressions=8000, *, of=None, **options):
    of = of or corpus()
    return ulter.read_log(simulate(of, impressions, **options), of.frame())


def true_ndcg(model, results=10):
    unseen = corpus(500, results, seed=99)
    return ndcg(model.predict(unseen.frame()), unseen.grades, unseen.offsets).mean()


class Lookup:
    """A ranker with a given score for each result of a corpus."""

    def __init__(self, of, scores):
        self.scores = of.frame()[["query_id", "doc_id"]].assign(score=scores).set_index(["query_id", "doc_id"])

    def predict(self, frame):
        return frame.join(self.scores, on=["query_id", "doc_id"])["score"].to_numpy()


def cli(folder, *arguments):
    """In this process, which saves loading the tools for each command."""
    return CliRunner().invoke(app, ["-C", str(folder), *map(str, arguments)])


def answer(folder, *arguments):
    result = cli(folder, *arguments, "--json")
    assert result.exit_code == 0, result.stderr
    return json.loads(result.stdout)


def spawn(folder, *arguments, env=None, **options):
    command = [sys.executable, "-m", "ulter", "-C", str(folder), *map(str, arguments)]
    env = {name: value for name, value in (os.environ | (env or {})).items() if value is not None}
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True, env=env, **options)


def wait_for(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.3)
    return found


def make_workspace(folder, settings=""):
    assert cli(folder.parent, "init", folder.name).exit_code == 0
    (folder / "ulter.toml").write_text(settings + '\n[train]\nlearner = "svm"\n[compute]\nretry_seconds = [0.1]\n')
    corpus().frame().to_csv(folder / "data/features/features.csv", index=False)
    add_days(folder, 1)
    return folder


def add_days(folder, month, impressions=5000, **options):
    options = {"designs": {"swap": 0.3}, "people": 2000, "start": f"2026-{month:02}-01", **options}
    clicks = simulate(corpus(), impressions, prefix=f"m{month}-", seed=month, **options)
    clicks["user_id"] = "private-" + clicks["user_id"].astype(str)
    clicks.to_csv(folder / f"data/clicks/{month:02}.csv", index=False)
    return clicks


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
