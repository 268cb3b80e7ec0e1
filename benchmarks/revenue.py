"""Money, under log-normal prices. Features are synthetic, and clicks and conversions simulated.

python -m benchmarks.revenue [LOGS]
"""

import sys
from collections import defaultdict
from functools import cache

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import show
from ulter.arrays import Array
from ulter.ranks import value_of_rank
from ulter.simulation import Users, simulate, synthetic_corpus, weak_ranker

CORPUS = synthetic_corpus(3000, 10, 6)
USERS = Users(conversion=0.2)
RANKS = np.arange(1, 11)
RELEVANT = CORPUS.grades / CORPUS.grades.max()
LOGGER = CORPUS.features @ weak_ranker(CORPUS)
CALIBRATION_IMPRESSIONS, TRAINING_LOGS = 20_000, 10
# Judged impressions, and the deviation of the logarithm of prices.
CELLS = ((5000, 1.0), (5000, 1.5), (50_000, 1.0), (50_000, 1.5))


@cache
def prices(deviation: float) -> Array:
    return np.random.default_rng(5).lognormal(4, deviation, len(RELEVANT))


def earned(scores: Array, worth: Array) -> float:
    """For one impression, truly."""
    return float(value_of_rank(scores, CORPUS.offsets, USERS.examination(RANKS)) @ worth / len(CORPUS.query_ids))


def revenue(scores: Array, deviation: float) -> float:
    return earned(scores, RELEVANT * USERS.conversion * prices(deviation))


def cheapener(deviation: float) -> Array:
    """It knows what people click, and likes low prices just enough to lose 5% of the logger's value."""
    clicks = LOGGER / LOGGER.std() + 3 * RELEVANT

    def loss(taste: float) -> float:
        return revenue(clicks - taste * np.log(prices(deviation)), deviation) / revenue(LOGGER, deviation) - 0.95

    return clicks - brentq(loss, 0, 3) * np.log(prices(deviation))


def log_of(impressions: int, deviation: float, seed: int, features: pd.DataFrame, **options: object) -> ulter.ClickLog:
    table = simulate(CORPUS, impressions, users=USERS, rankers=LOGGER, prices=prices(deviation), seed=seed, **options)
    return ulter.read_log(table, features, segments=[])


def gate(logs: int) -> None:
    found: dict[tuple[int, float], list[list[float]]] = defaultdict(list)
    for deviation in dict.fromkeys(deviation for _, deviation in CELLS):
        features = CORPUS.frame()[["query_id", "doc_id"]].assign(score=(scores := cheapener(deviation)))
        truth = revenue(scores, deviation) - revenue(LOGGER, deviation)
        for seed in range(logs):
            bias = ulter.calibrate(
                log_of(CALIBRATION_IMPRESSIONS, deviation, seed + logs, features, designs={"shuffle": 0.5})
            )
            for impressions in (size for size, own in CELLS if own == deviation):
                verdict = ulter.compare("score", None, log_of(impressions, deviation, seed, features), bias)
                value = verdict.changes[-1]
                found[impressions, deviation].append(
                    [verdict.low > 0, verdict.promote, value.low <= truth <= value.high]
                )
    names = ("Clearly wins clicks", "Promoted", "Value interval covers")
    rows = [
        {"Impressions judged": f"{cell[0]:,}", "Deviation of log price": cell[1]}
        | {name: f"{share:.1%}" for name, share in zip(names, np.mean(found[cell], axis=0), strict=True)}
        for cell in CELLS
    ]
    show(f"A model that wins clicks and loses 5% of value, {logs} logs a row", rows)


def training() -> None:
    features, gains = CORPUS.frame().assign(price=prices(1.0)), defaultdict(list)
    for seed in range(TRAINING_LOGS):
        log = log_of(30_000, 1.0, seed, features)
        bias = ulter.calibrate(log)
        for label in ("click", "value"):
            scores = ulter.train(log, bias, label=label, context=False).predict(features)
            gains[label].append(revenue(scores, 1.0) / revenue(LOGGER, 1.0) - 1)
    row = {
        label: f"{np.mean(own):+.1%} ± {np.std(own, ddof=1) / np.sqrt(len(own)):.1%}" for label, own in gains.items()
    }
    show(f"True value over the logger's, by label; {TRAINING_LOGS} logs", [row])


if __name__ == "__main__":
    with threadpool_limits(1):
        gate(int(sys.argv[1]) if sys.argv[1:] else 200)
        training()
