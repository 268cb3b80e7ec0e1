"""A plain LightGBM on `ulter.labels`, on the unseen-query benchmark; and the labels' intervals. Clicks are simulated.

python -m benchmarks.labels [peer]

It is tuned as the peers of `benchmarks.learners` are. `peer` fits LightGBM with `position` too, which is slow.
"""

import itertools
import sys

import lightgbm
import numpy as np
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import SETTINGS, fold, setting_log, show
from benchmarks.learners import FOLDS, SETS, peers_in, tuned
from benchmarks.peers import LEAVES, ROUNDS, Fitted
from ulter.sources.letor import Judgments

CLICKS = 20_000


def one_fold(train: Judgments, test: Judgments, setting: str, seed: int) -> tuple[dict[int, Fitted], float]:
    log = ulter.read_log(setting_log(train, setting, CLICKS, seed), train.frame(), segments=[])
    table, fits = ulter.labels(log, ulter.calibrate(log), features=True), {}
    by_query = (
        table.assign(part=table["weight"] * table["relevance"]).groupby("query_id")[["part", "weight"]].transform("sum")
    )
    level = by_query["part"] / by_query["weight"]  # only differences within a query matter
    for leaves in LEAVES:
        data = lightgbm.Dataset(table[train.names].to_numpy(), table["relevance"] - level, weight=table["weight"])
        booster = lightgbm.train({"num_leaves": leaves, "num_threads": 1, "verbosity": -1}, data, max(ROUNDS))
        fits[leaves] = Fitted({rounds: booster.predict(test.features, num_iteration=rounds) for rounds in ROUNDS}, 0.0)
    rows = table.merge(train.frame()[["query_id", "doc_id"]].assign(grade=train.grades / train.grades.max()))
    truth = SETTINGS[setting][0].click_chance(np.ones(len(rows), int), rows["grade"].to_numpy())
    return fits, float(((rows["low"] <= truth) & (truth <= rows["high"])).mean())


def main() -> None:
    rows = []
    for name, setting in itertools.product(SETS, SETTINGS):
        fits, coverage = zip(*(one_fold(*fold(name, number), setting, number) for number in FOLDS), strict=True)
        row = {"Set": name, "Setting": setting, "NDCG@10": f"{tuned(name, list(fits)).quality.mean():.3f}"}
        if "peer" in sys.argv:
            row["LightGBM with `position`"] = f"{peers_in(name, setting, CLICKS)['LightGBM'].quality.mean():.3f}"
        # Under trust bias, relevance is known only up to a shift, so there is no one truth to cover.
        rows.append(row | {"Intervals cover": "" if "trust" in setting else f"{np.mean(coverage):.1%}"})
    show(f"{CLICKS:,} clicks", rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main()
