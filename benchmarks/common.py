"""What the benchmarks share: the public data, the paper's production ranker, and tables."""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.ranking.svm.estimator import PropensitySVMRank
from ulter.simulation import Users, simulate
from ulter.sources.letor import Judgments, read_letor

ROOT = Path(__file__).resolve().parents[1]
DATA = Path(os.environ.get("ULTER_DATA", ROOT.parent / "shared" / "data"))
IMAGES = ROOT / "docs" / "images"

# The users and the cutoff of each setting.
SETTINGS = {
    "all shown": (Users(), None),
    "top 10": (Users(), 10),
    "1/rank^2": (Users(eta=2), None),
    "top 10, trust": (Users(trust=True), 10),
}


@cache
def letor(name: str) -> Judgments:
    return read_letor(sorted((DATA / name).glob("*.txt.gz")))


def production_weights(corpus: Judgments, seed: int) -> Array:
    """As in the paper: a Ranking SVM trained on the grades of 1% of the queries."""
    graded = np.unique(corpus.query[corpus.grades > 0])
    count = max(len(corpus.query_ids) // 100, 2)
    few = corpus.subset(np.random.default_rng(seed).choice(graded, count, replace=False))
    return PropensitySVMRank(C=1.0).fit(few.features, few.grades, qid=few.query).coef_


def clicks_log(corpus: Judgments, clicks: int, **options: Any) -> pd.DataFrame:
    """A simulated log with about this many clicks."""
    pilot = simulate(corpus, 3000, **{**options, "seed": 10**6})
    return simulate(corpus, round(clicks * 3000 / pilot["click"].sum()), **options)


def fastest(function: Callable[[], Any], repeats: int, clock: Callable[[], float] = time.perf_counter) -> float:
    times = []
    for _ in range(repeats):
        began = clock()
        function()
        times.append(clock() - began)
    return min(times)


def show(title: str, rows: list[dict[str, Any]]) -> None:
    """Print a Markdown table, ready for the docs."""
    names = list(dict.fromkeys(name for row in rows for name in row))
    lines = [names, ["---"] * len(names)] + [[row.get(name, "") for name in names] for row in rows]
    print(f"\n{title}\n")
    print("\n".join("| " + " | ".join(map(str, line)) + " |" for line in lines), flush=True)


@cache
def fold(name: str, number: int) -> tuple[Judgments, Judgments]:
    """Training and test queries. MQ2008's five files are its folds; MQ2007's are drawn at random."""
    corpus = letor(name)
    if name == "mq2008":
        sizes = [len(read_letor(path).query_ids) for path in sorted((DATA / name).glob("*.txt.gz"))]
        folds = np.repeat(np.arange(5), sizes)
    else:
        folds = np.random.default_rng(0).permutation(len(corpus.query_ids)) % 5
    return corpus.subset(np.flatnonzero(folds != number)), corpus.subset(np.flatnonzero(folds == number))


def setting_log(train: Judgments, setting: str, clicks: int, seed: int) -> pd.DataFrame:
    """Behind the production ranker of this seed, with 10% of the traffic shuffled."""
    users, cutoff = SETTINGS[setting]
    scores = train.features @ production_weights(train, seed)
    return clicks_log(train, clicks, users=users, cutoff=cutoff, rankers=scores, designs={"shuffle": 0.1}, seed=seed)
