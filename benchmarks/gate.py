"""How often the gate promotes a challenger whose true quality is known. Clicks are simulated on MQ2007.

python -m benchmarks.gate [LOGS_PER_CELL] [COLUMN...]
"""

import sys
from collections import defaultdict
from collections.abc import Callable
from typing import Any

import numpy as np
import pandas as pd
from scipy.optimize import brentq

import ulter
from benchmarks.common import SETTINGS, clicks_log, letor, production_weights, show
from ulter.arrays import Array, centred, offsets_of
from ulter.ranks import dcg, ndcg, value_of_rank
from ulter.simulation import mishaps
from ulter.sources.letor import Judgments

WINDOW_CLICKS = 20_000
# The share of the log that is the window. Whole lists make long logs, so that setting calibrates on less.
HOLDOUTS = {"all shown": 0.5, "top 10": 0.2, "top 10, trust": 0.2}
TRAPS = ("stale champion", "bot", "leak")
FOR_TRAPS = ("Equal to the logger", "Worse by 0.01 than the logger", "Far worse than the logger")


class Table:
    """A ranker that looks its scores up by the row number that the feature table carries."""

    def __init__(self, scores: Array) -> None:
        self.scores = scores

    def predict(self, frame: pd.DataFrame) -> Array:
        return self.scores[frame["row"].to_numpy(int)]


class Leaky(Table):
    def predict(self, frame: pd.DataFrame) -> Array:
        return super().predict(frame) + 100 * frame["booked"].to_numpy()


def contenders(corpus: Judgments, logger: Array, cutoff: int | None) -> dict[str, tuple[Array, Array]]:
    """Challenger and champion for each row of the table. Quality is true, over the results shown."""
    rng = np.random.default_rng(0)
    judged = value_of_rank(logger, corpus.offsets, np.arange(1.0, 1000)) <= (cutoff or 1000)
    offsets, grades = offsets_of(np.bincount(corpus.query[judged])), corpus.grades[judged]

    def standard(scores: Array) -> Array:
        return centred(scores, corpus.query) / centred(scores, corpus.query)[judged].std()

    def true_ndcg(scores: Array) -> float:
        return ndcg(scores[judged], grades, offsets).mean()

    def true_dcg(scores: Array) -> float:
        return dcg(scores[judged], grades, offsets).mean()

    def tuned(base: Array, measure: Callable[[Array], float], wanted: float) -> Array:
        """`base` with as much of the true grade mixed in as gives it the wanted quality."""
        return base + corpus.grades * brentq(lambda mix: measure(base + mix * corpus.grades) - wanted, -3, 3)

    logger = standard(logger)
    learnt = standard(
        ulter.PropensitySVMRank().fit(corpus.features, corpus.grades, qid=corpus.query).predict(corpus.features)
    )
    champion = learnt + rng.standard_normal(len(learnt))
    close = logger + 0.2 * rng.standard_normal(len(logger))
    irrelevant = np.flatnonzero(judged & (corpus.grades == 0))
    mimic = champion.copy()
    mimic[irrelevant[np.lexsort((logger[irrelevant], corpus.query[irrelevant]))]] = champion[
        irrelevant[np.lexsort((champion[irrelevant], corpus.query[irrelevant]))]
    ]
    return {
        "Equal, closer to the logger": (tuned(close, true_dcg, true_dcg(champion)), champion),
        "Equal, irrelevant results in the logger's order": (mimic, champion),
        "Worse by 0.01, closer to the logger": (tuned(close, true_ndcg, true_ndcg(champion) - 0.01), champion),
        "Better by 0.03 than the logger": (tuned(learnt, true_ndcg, true_ndcg(logger) + 0.03), logger),
        "Equal to the logger": (tuned(learnt, true_dcg, true_dcg(logger)), logger),
        "Worse by 0.01 than the logger": (tuned(learnt, true_ndcg, true_ndcg(logger) - 0.01), logger),
        "Far worse than the logger": (tuned(learnt, true_ndcg, true_ndcg(logger) - 0.08), logger),
    }


def run_setting(setting: str, logs: int) -> dict[str, str]:
    corpus, (users, cutoff) = letor("mq2007"), SETTINGS[setting]
    logger = corpus.features @ production_weights(corpus, 0) + 1e-9 * np.random.default_rng(0).random(
        len(corpus.grades)
    )
    pairs, features = (contenders(corpus, logger, cutoff), corpus.frame().assign(row=np.arange(len(logger))))
    promoted, covered = defaultdict(list), []
    for seed in range(logs):
        clicks = clicks_log(
            corpus,
            round(WINDOW_CLICKS / HOLDOUTS[setting]),
            users=users,
            cutoff=cutoff,
            rankers=logger,
            designs={"shuffle": 0.1},
            seed=seed,
        )
        past, recent = ulter.read_log(clicks, features, segments=[]).split(HOLDOUTS[setting])
        bias = ulter.calibrate(past)
        for name, (challenger, champion) in pairs.items():
            if name in FOR_TRAPS:
                continue
            verdict = ulter.compare(Table(challenger), Table(champion), recent, bias)
            promoted[name].append(verdict.promote)
            if name.startswith("Equal"):
                covered.append(verdict.low <= 0 <= verdict.high)
    rates = {name: f"{np.mean(outcomes):.1%}" for name, outcomes in promoted.items()}
    return rates | {"Interval covers the truth, equal challengers": f"{np.mean(covered):.1%}"}


def run_trap(trap: str, logs: int) -> dict[str, str]:
    """A challenger that is no better than what is live, and has something unfair on its side. Top 10 shown."""
    corpus, rng = letor("mq2007"), np.random.default_rng(1)
    logger = corpus.features @ production_weights(corpus, 0) + 1e-9 * rng.random(len(corpus.grades))
    pairs = contenders(corpus, logger, 10)
    better, logger = pairs["Better by 0.03 than the logger"]
    equal, stale = pairs["Equal to the logger"][0], pairs["Far worse than the logger"][0]
    features, promoted = corpus.frame()[["query_id", "doc_id"]].assign(row=np.arange(len(logger))), defaultdict(list)
    for seed in range(logs):
        options = {"cutoff": 10, "rankers": logger, "designs": {"shuffle": 0.1}, "people": 30_000, "seed": seed}
        clicks = clicks_log(corpus, round(WINDOW_CLICKS / HOLDOUTS["top 10"]), **options)
        unfair: Any = Table(equal)
        if trap == "stale champion":
            unfair = Table(pairs["Worse by 0.01 than the logger"][0])
        elif trap == "bot":
            # It clicks what the challenger would raise, and keeps to the site's own fall in clicks by position.
            raised = (equal - logger)[mishaps.rows_in(corpus, clicks)] > 0.5
            share = np.geomspace(0.02, 0.3, logs)[seed]
            clicks = mishaps.with_bots(clicks, share, 0.9 * raised / clicks["position"], seed=seed)
        else:
            clicks = mishaps.with_outcome(clicks, "booked", np.geomspace(0.001, 0.5, logs)[seed], seed=seed)
            unfair = Leaky(equal)
        inline = ["booked"] if "booked" in clicks else []
        past, recent = ulter.read_log(clicks, features, feature_columns=inline, segments=[]).split(HOLDOUTS["top 10"])
        bias, champion = ulter.calibrate(past), Table(stale) if trap == "stale champion" else None
        for name, challenger in (("The unfair challenger", unfair), ("Better by 0.03 than the logger", Table(better))):
            try:
                promoted[name].append(ulter.compare(challenger, champion, recent, bias).promote)
            except ulter.DataError:  # a leak is refused by name
                promoted[name].append(False)
    return {name: f"{np.mean(outcomes):.1%}" for name, outcomes in promoted.items()}


if __name__ == "__main__":
    count = int(sys.argv[1]) if sys.argv[1:] else 100
    wanted = sys.argv[2:] or [*HOLDOUTS, *TRAPS]
    columns = {name: (run_trap if name in TRAPS else run_setting)(name, count) for name in wanted}
    rows = pd.DataFrame(columns).fillna("").rename_axis("Challenger").reset_index().to_dict("records")
    show(f"Promoted, of {count} logs a cell", rows)
