"""Speed where no row repeats, so that nothing merges. Features are synthetic, and clicks simulated.

python -m benchmarks.no_repeats [lightgbm] [rows] [features] [run]
"""

import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import lightgbm
import numpy as np
import pandas as pd
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import show
from ulter.ranks import ndcg, value_of_rank
from ulter.simulation import simulate, synthetic_corpus, weak_ranker
from ulter.simulation.mishaps import rows_in
from ulter.sources.letor import Judgments

ROWS, FEATURES = 300_000, 30
WIDE_ROWS = 50_000
TURNS = 3


def logged(rows: int, features: int) -> tuple[pd.DataFrame, Judgments, np.ndarray]:
    """Every impression is a new query with new results, and its features are in the click table."""
    corpus = synthetic_corpus(rows // 10, 10, features)
    weights = weak_ranker(corpus.subset(np.arange(5000)))
    table = simulate(corpus, rows // 10, repeats=False, rankers=corpus.features @ weights)
    values = pd.DataFrame(corpus.features[rows_in(corpus, table)].astype(np.float32), columns=corpus.names)
    return pd.concat([table.assign(doc_id=np.arange(rows)), values], axis=1), corpus, weights


def trained(table: pd.DataFrame) -> tuple[ulter.Ranker, float]:
    """Both forms, tuning and the leak guard, in CPU seconds."""
    log = ulter.read_log(table, feature_columns=["f*"], segments=[])
    bias, began = ulter.calibrate(log), time.process_time()
    return ulter.train(log, bias), time.process_time() - began


def peer_trained(table: pd.DataFrame, names: list[str]) -> tuple[lightgbm.Booster, float]:
    began = time.process_time()
    data = lightgbm.Dataset(table[names], table["click"], group=[10] * (ROWS // 10), position=table["position"])
    booster = lightgbm.train({"objective": "lambdarank", "num_threads": 1, "verbosity": -1}, data, 100)
    return booster, time.process_time() - began


def against_lightgbm() -> None:
    table, corpus, weights = logged(ROWS, FEATURES)
    times = []
    for _ in range(TURNS):
        model, ours = trained(table)
        booster, theirs = peer_trained(table, corpus.names)
        times.append([ours, theirs])
    ours, theirs = np.median(times, axis=0)

    unseen = synthetic_corpus(5000, 10, FEATURES, seed=99)
    frame = unseen.frame()
    first_stage = value_of_rank(unseen.features @ weights, unseen.offsets, np.arange(1.0, 11))
    scores = {
        "ulter, features only": (model.predict(frame), ours),
        "ulter, with context": (model.predict(frame.assign(first_stage_position=first_stage)), ours),
        "LightGBM with `position`, 100 rounds": (booster.predict(frame[corpus.names]), theirs),
    }
    rows = [
        {"": name, "CPU": f"{seconds:.1f} s", "NDCG@10": f"{ndcg(order, unseen.grades, unseen.offsets).mean():.3f}"}
        for name, (order, seconds) in scores.items()
    ]
    show(f"{ROWS:,} x {FEATURES}: {ours / theirs:.2f} times LightGBM's time, median of {TURNS} turns", rows)


def growth(*shapes: tuple[int, int]) -> None:
    times = [trained(logged(*shape)[0])[1] for shape in shapes]
    row = {f"{rows:,} x {features}": f"{spent:.1f} s" for (rows, features), spent in zip(shapes, times, strict=True)}
    show("CPU time of `auto`", [row | {"Ratio": f"{times[1] / times[0]:.1f}"}])


def whole_run() -> None:
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "ulter"]
        subprocess.run([*command, "init", folder], check=True, capture_output=True)
        Path(folder, "ulter.toml").write_text('feature_columns = ["f*"]\n')
        logged(10 * ROWS, FEATURES)[0].to_parquet(Path(folder, "data/clicks/log.parquet"))
        before, began = resource.getrusage(resource.RUSAGE_CHILDREN), time.perf_counter()
        subprocess.run([*command, "-C", folder, "run"], check=True, capture_output=True)
        wall, after = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_CHILDREN)
    spent = after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime
    show(f"A cold `ulter run` on {10 * ROWS:,} x {FEATURES}", [{"Time": f"{wall:.0f} s", "CPU": f"{spent:.0f} s"}])


PARTS = {
    "lightgbm": against_lightgbm,
    "rows": lambda: growth((ROWS, FEATURES), (10 * ROWS, FEATURES)),
    "features": lambda: growth((WIDE_ROWS, 150), (WIDE_ROWS, 1500)),
    "run": whole_run,
}

if __name__ == "__main__":
    with threadpool_limits(1):
        trained(logged(WIDE_ROWS, 5)[0])  # loads the compiled kernels
        for part in sys.argv[1:] or PARTS:
            PARTS[part]()
