"""Money, under log-normal prices. Features are synthetic, and clicks and conversions simulated.

python -m benchmarks.revenue [LOGS [FIRST_SEED]]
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
from benchmarks.orders import PricedShop, age_in_days, with_blank_values
from ulter.arrays import Array
from ulter.ranks import value_of_rank
from ulter.simulation import Users, simulate, synthetic_corpus, weak_ranker

USERS = Users(conversion=0.2)
TRAINING_LOGS = 5
BUSY, SMALL = 0.4, 0.045  # about 5,000 orders, and 600
THRIFTY = 0.9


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


def _complete(shop: PricedShop, table: pd.DataFrame) -> Any:
    return table


def _late(shop: PricedShop, table: pd.DataFrame) -> Any:
    return shop.with_late_orders(table)


def _blank_lately(shop: PricedShop, table: pd.DataFrame) -> Any:
    return with_blank_values(table, age_in_days(table) < 5)


def _old_file_without_values(shop: PricedShop, table: pd.DataFrame) -> Any:
    is_old = age_in_days(table) > 19
    return [table[is_old].drop(columns="conversion_value"), table[~is_old]]


# The share of clicks that buy, how far people prefer cheap things, and what becomes of the log.
SITES = {
    "Dear orders come five days late": (BUSY, THRIFTY, _late),
    "Values are blank for the last five days": (BUSY, THRIFTY, _blank_lately),
    "One old file has no values": (BUSY, THRIFTY, _old_file_without_values),
    "A small shop": (SMALL, THRIFTY, _complete),
    "Price does not sway clicks": (BUSY, 0.0, _complete),
    "The same, in a small shop": (SMALL, 0.0, _complete),
}


def gate(logs: int = 100, first_seed: int = 1000) -> None:
    rows = []
    for name, (buying, thrift, logged) in SITES.items():
        found = []
        for seed in range(first_seed, first_seed + logs):
            shop = PricedShop(seed, buying=buying, thrift=thrift)
            study = ulter.study(shop.read(logged(shop, shop.sell())))
            found.append((shop.true_revenue_gain(shop.order_of(study.model)), study.verdict.promote))
        gain, is_promoted = map(np.array, zip(*found, strict=True))
        groups = {"Promoted, of those that lose 10% or more": gain <= -0.1, "Of those that gain": gain > 0}
        counts = {title: f"{is_promoted[group].sum()} of {group.sum()}" for title, group in groups.items()}
        rows.append({"Site": name, "Mean true change in revenue": f"{gain.mean():+.0%}", **counts})
    show(f"`ulter.study` at default settings, {logs} logs a row", rows)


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
        gate(*map(int, sys.argv[1:]))
        training()
