"""A team with one ranker and no randomised traffic: which stand-in for a curve ranks best? Clicks are simulated.

python -m benchmarks.first_day [SEEDS]
"""

import itertools
import sys
from collections import defaultdict
from dataclasses import replace

import numpy as np
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import show
from benchmarks.site import INCUMBENTS, USERS, site
from benchmarks.site_peers import plain_lightgbm
from benchmarks.tomorrow import best_setting

IMPRESSIONS = 4000
TRUE_ETAS = (0.5, 1.0, 2.0)  # examination is (1 / position) ** eta


def choices(kind: str, eta: float, seed: int) -> dict[str, float]:
    place = site("mq2007", kind, seed)
    table = place.log(IMPRESSIONS, seed, designs={}, users=replace(USERS, eta=eta))
    log = ulter.read_log(table, place.page.frame(), segments=[])
    curves = {
        "The guessed curve (the default)": ulter.calibrate(log, "guess"),
        "1 / position, assumed": ulter.Bias.assume(eta=1),
        '`method = "em"`': ulter.calibrate(log, "em"),
        "No correction": ulter.Bias.assume(eta=0),
    }
    models = {name: ulter.train(log, curve, "linear") for name, curve in curves.items()}
    models['`learner = "position"`'] = ulter.train(log, learner="position")
    scores = {name: model.predict(place.frame()) for name, model in models.items()}
    leaves, rounds = best_setting("LightGBM", ("mq2007", kind, IMPRESSIONS))
    scores["LightGBM with `position`"] = plain_lightgbm(place, table, leaves, [rounds])[rounds]
    scores["The incumbent"] = -place.rank
    return {name: place.quality(order)["all"] for name, order in scores.items()}


def main(seeds: range) -> None:
    found: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    for kind, eta, seed in itertools.product(INCUMBENTS, TRUE_ETAS, seeds):
        for name, quality in choices(kind, eta, seed).items():
            for column in (f"eta {eta:g}", kind, "Mean"):
                found[name][column].append(quality)
    columns = [*(f"eta {eta:g}" for eta in TRUE_ETAS), *INCUMBENTS, "Mean"]
    rows = [{"Choice": name} | {key: f"{np.mean(own[key]):.3f}" for key in columns} for name, own in found.items()]
    show(f"True NDCG@10 on tomorrow's traffic, by the true curve and by the incumbent; {len(seeds)} seeds", rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(range(int(sys.argv[1]) if sys.argv[1:] else 2))
