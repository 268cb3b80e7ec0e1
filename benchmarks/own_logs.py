"""The curve's error and the gate's error rates, on logs that `design = "auto"` has served. Clicks are simulated.

python -m benchmarks.own_logs [LOGS] [FIRST_SEED]

The site is the closed loop's MQ2007, held still so that the truth is known. Beside each log is a plain one: the first
stage's order, with as many swaps.
"""

import sys
from collections.abc import Callable

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.closed_loop.live_ulter import LiveUlter
from benchmarks.closed_loop.sites import SITES
from benchmarks.closed_loop.traffic import traffic_of
from benchmarks.common import show
from ulter.arrays import Array
from ulter.ranks import dcg

SITE = SITES["mq2007"]
FIRST_DAY_PAGES = 3000  # that the champion is trained on
PAGES = 15_000
HOLDOUT = 0.5
# Each challenger's true DCG@10 over that of the order which was logged.
CHALLENGERS = {"Equal": 0.0, "Worse by 1%": -0.01}


class Logs:
    """One site and one champion. Each seed has other searches and other clicks."""

    def __init__(self) -> None:
        self.day = next(SITE.days(0))
        self.appeal = pd.Series(self.day.appeal.ravel(), [f"d{doc}" for doc in self.day.doc_ids.ravel()])
        pipeline = LiveUlter({}, seed=0)
        pipeline.serve(traffic_of(self.day, 0, SITE.curve, FIRST_DAY_PAGES, 0, None))
        pipeline.night()
        self.champion = pipeline.champions[0]

    def served(self, seed: int, serving: dict[str, object], champion: ulter.Ranker | None) -> pd.DataFrame:
        pipeline = LiveUlter({"serving": serving}, seed)
        pipeline.reranker.promote(champion, version=1 if champion else None)
        pipeline.serve(traffic_of(self.day, 1, SITE.curve, PAGES, seed, None))
        return pipeline.last_day

    def challenger(self, holdout: pd.DataFrame, lift: float, seed: int) -> Callable[[pd.DataFrame], Array]:
        """Noise, with as much of the true appeal mixed in as gives it this lift on the holdout's pages."""
        noise = pd.Series(np.random.default_rng(seed).standard_normal(len(self.appeal)), self.appeal.index)
        appeal = self.appeal[holdout["doc_id"]].to_numpy()
        own_noise = noise[holdout["doc_id"]].to_numpy()
        offsets = np.arange(0, len(holdout) + 1, SITE.shown)
        wanted = (1 + lift) * dcg(-holdout["original_position"].to_numpy(float), appeal, offsets).mean()
        mix = brentq(lambda mix: dcg(own_noise + mix * appeal, appeal, offsets).mean() - wanted, -100, 1000)
        scores = noise + mix * self.appeal
        return lambda frame: scores[frame["doc_id"]].to_numpy()

    def measured(self, rows: pd.DataFrame, seed: int) -> dict[str, float]:
        log = ulter.read_log(rows, feature_columns=["f1"], segments=[])
        curve = ulter.calibrate(log).to_frame().iloc[1:]
        truth = SITE.curve[1:]
        errors = curve["propensity"] / truth - 1
        found = {
            "Squared error": np.mean(errors**2),
            "Mean bias": np.mean(errors),
            "Curve's intervals cover": np.mean((curve["low"] <= truth) & (truth <= curve["high"])),
        }
        past, recent = log.split(HOLDOUT)
        bias = ulter.calibrate(past)
        holdout = rows.tail(SITE.shown * recent.impressions)
        for name, lift in CHALLENGERS.items():
            verdict = ulter.compare(self.challenger(holdout, lift, seed), None, recent, bias)
            found[f"Promoted: {name.lower()}"] = verdict.promote
            if not lift:
                found["Gate's interval covers"] = verdict.low <= 0 <= verdict.high
        best = ulter.compare(lambda frame: self.appeal[frame["doc_id"]].to_numpy(), None, recent, bias)
        found["Promoted: the true order"] = best.promote
        return found


def main(count: int, first_seed: int) -> None:
    logs = Logs()
    found: dict[str, list[dict[str, float]]] = {"Served under `auto`": [], "Plain": []}
    for seed in range(first_seed, first_seed + count):
        own = logs.served(seed, {}, logs.champion)
        swapped = float((own["intervention"] == "swap").mean())
        plain = logs.served(seed, {"design": "swap", "share": swapped}, None)
        for figures, rows in zip(found.values(), (own, plain), strict=True):
            figures.append(logs.measured(rows, seed))
    table = []
    for name, figures in found.items():
        means = pd.DataFrame(figures).mean()
        error = np.sqrt(means.pop("Squared error"))
        table.append({"Log": name, "Curve's error": f"{error:.1%}", **means.map("{:.1%}".format)})
    show(f"{count} logs of {PAGES:,} pages", table)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(int(sys.argv[1]) if sys.argv[1:] else 60, int(sys.argv[2]) if sys.argv[2:] else 1)
