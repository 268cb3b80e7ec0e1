"""People who stop after a click: choosing the click model, and the gate's error rates. Clicks are simulated.

python -m benchmarks.stopping [LOGS]
"""

import sys
from collections import defaultdict

import numpy as np
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import letor, production_weights, show
from benchmarks.gate import contenders
from ulter.simulation import Users, simulate

LEAVING = (0.5, 0.9)
IMPRESSIONS = 100_000
CONTESTS = ("Equal, closer to the logger", "Equal to the logger", "Better by 0.03 than the logger")


def main(logs: int) -> None:
    corpus = letor("mq2007")
    logger = corpus.features @ production_weights(corpus, 0) + 1e-9 * np.random.default_rng(0).random(
        len(corpus.grades)
    )
    pairs, features = contenders(corpus, logger, 10), corpus.frame()[["query_id", "doc_id"]]
    for number, name in enumerate(CONTESTS):
        features[f"challenger{number}"], features[f"champion{number}"] = pairs[name]
    rows = []
    for leaving in (0.0, *LEAVING):
        found = defaultdict(list)
        for seed in range(logs):
            options = {"rankers": logger, "cutoff": 10, "designs": {"shuffle": 0.1}, "seed": seed}
            table = simulate(corpus, IMPRESSIONS, users=Users(cascade=leaving), **options)
            past, recent = ulter.read_log(table, features, segments=[]).split()
            bias = ulter.calibrate(past)
            found["Cascade model chosen"].append(bias.click_model == "cascade")
            found["Measured share"].append(getattr(bias, "leaving", 0.0))
            for number, name in enumerate(CONTESTS if leaving else ()):
                champion = f"champion{number}" if "closer" in name else None
                found[name].append(ulter.compare(f"challenger{number}", champion, recent, bias, not_leaks="*").promote)
        means = {name: f"{np.mean(own):.1%}" for name, own in found.items()}
        rows.append({"Clicks that end the visit": f"{leaving:.0%}"} | dict.fromkeys([*found, *CONTESTS], "") | means)
    show(f"{logs} logs a row; the last columns are the share promoted", rows)


if __name__ == "__main__":
    with threadpool_limits(1):
        main(int(sys.argv[1]) if sys.argv[1:] else 200)
