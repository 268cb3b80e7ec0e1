"""Money, under log-normal prices. Features are synthetic, and clicks and conversions simulated.

python -m benchmarks.revenue [LOGS]
"""

import sys
from collections import defaultdict
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import show
from ulter.arrays import Array
from ulter.ranks import value_of_rank
from ulter.simulation import Users, simulate, synthetic_corpus, weak_ranker

USERS = Users(conversion=0.2)
CALIBRATION_IMPRESSIONS, TRAINING_LOGS = 10_000, 5
JUDGED = {1.0: (5000, 100_000), 1.5: (5000,)}  # impressions, by the deviation of the logarithm of prices


class Shop:
    def __init__(self, queries: int, deviation: float) -> None:
        self.corpus = synthetic_corpus(queries, 10, 6)
        self.logger = self.corpus.features @ weak_ranker(self.corpus)
        self.relevant = self.corpus.grades / self.corpus.grades.max()
        self.prices = np.random.default_rng(5).lognormal(4, deviation, len(self.relevant))

    def earned(self, scores: Array, worth: Array) -> float:
        """For one impression, truly."""
        seen = value_of_rank(scores, self.corpus.offsets, USERS.examination(np.arange(1, 11)))
        return float(seen @ worth / len(self.corpus.query_ids))

    def revenue(self, scores: Array) -> float:
        return self.earned(scores, self.relevant * USERS.conversion * self.prices)

    def cheapener(self) -> Array:
        """It knows what people click, and likes low prices just enough to lose 5% of the logger's value."""
        clicks, wanted = self.logger / self.logger.std() + 3 * self.relevant, 0.95 * self.revenue(self.logger)
        taste = brentq(lambda taste: self.revenue(clicks - taste * np.log(self.prices)) - wanted, 0, 3)
        return clicks - taste * np.log(self.prices)

    def table(self, impressions: int, seed: int, **options: Any) -> pd.DataFrame:
        usual = {"users": USERS, "rankers": self.logger, "prices": self.prices, "seed": seed}
        return simulate(self.corpus, impressions, **usual | options)


def gate(logs: int) -> None:
    found: dict[tuple[int, float], list[list[float]]] = defaultdict(list)
    for deviation, sizes in JUDGED.items():
        shop = Shop(30_000, deviation)
        features = shop.corpus.frame()[["query_id", "doc_id"]].assign(score=(scores := shop.cheapener()))
        truth = shop.revenue(scores) - shop.revenue(shop.logger)
        for seed in range(logs):
            shuffled = shop.table(CALIBRATION_IMPRESSIONS, seed + logs, designs={"shuffle": 1})
            bias = ulter.calibrate(ulter.read_log(shuffled, segments=[]))
            for size in sizes:
                log = ulter.read_log(shop.table(size, seed), features, segments=[])
                verdict = ulter.compare("score", None, log, bias, not_leaks="score")
                value = verdict.changes[-1]
                found[size, deviation].append([verdict.low > 0, verdict.promote, value.low <= truth <= value.high])
    names = ("Clearly wins clicks", "Promoted", "Value interval covers")
    rows = [
        {"Impressions judged": f"{size:,}", "Deviation of log price": deviation}
        | {name: f"{share:.1%}" for name, share in zip(names, np.mean(own, axis=0), strict=True)}
        for (size, deviation), own in found.items()
    ]
    show(f"A model that wins clicks and loses 5% of value, {logs} logs a row", rows)


def training() -> None:
    shop, gains = Shop(3000, 1.0), defaultdict(list)
    features = shop.corpus.frame().assign(price=shop.prices)
    for seed in range(TRAINING_LOGS):
        log = ulter.read_log(shop.table(30_000, seed), features)
        bias = ulter.calibrate(log)
        for label in ("click", "value"):
            scores = ulter.train(log, bias, label=label, context=False).predict(features)
            gains[label].append(shop.revenue(scores) / shop.revenue(shop.logger) - 1)
    row = {label: f"{np.mean(own):+.1%} ± {np.std(own, ddof=1) / len(own) ** 0.5:.1%}" for label, own in gains.items()}
    show(f"True value over the logger's, by label; {TRAINING_LOGS} logs", [row])


if __name__ == "__main__":
    with threadpool_limits(1):
        gate(int(sys.argv[1]) if sys.argv[1:] else 200)
        training()
