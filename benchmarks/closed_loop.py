"""Thirty days in which the champion reranks the traffic that trains its successor. Clicks are simulated on MQ2007.

python -m benchmarks.closed_loop [SEEDS]
"""

import sys
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

import ulter
from benchmarks.common import IMAGES, letor, production_weights, show
from ulter.arrays import Array, offsets_of
from ulter.config import Settings
from ulter.evaluation.attempts import window_of
from ulter.ranks import ndcg, value_of_rank
from ulter.simulation import simulate
from ulter.sources.letor import Judgments
from ulter.studies import Precedent, Study

DAYS = 30
QUERIES = 800
DAILY_IMPRESSIONS = 1500
SETTINGS = Settings()


class Run(NamedTuple):
    quality: list[float]  # of the ranker that served each day
    changes: list[float]  # in true quality, at each promotion


def first_page(seed: int) -> tuple[Judgments, Array]:
    """The production ranker's top 10 for each query, and its scores for them."""
    corpus = letor("mq2007").subset(np.arange(QUERIES))
    scores = corpus.features @ production_weights(corpus, seed) + 1e-9 * np.random.default_rng(0).random(
        len(corpus.grades)
    )
    top = value_of_rank(scores, corpus.offsets, np.arange(1.0, 1000)) <= 10
    offsets = offsets_of(np.bincount(corpus.query[top]))
    page = Judgments(
        corpus.features[top],
        corpus.names,
        corpus.grades[top],
        offsets,
        corpus.query_ids,
        corpus.doc_ids[top],
        corpus.costs[top],
    )
    return page, scores[top]


def live(seed: int, *, gated: bool) -> Run:
    """With `gated`, the steps of `ulter run` at their defaults; without, naive SVM-Rank promoted every night."""
    page, scores = first_page(seed)
    features, days, windows, run = page.frame(), [], [], Run([], [])
    champion, bias, version = None, None, 0
    for day in range(DAYS):
        run.quality.append(ndcg(scores, page.grades, page.offsets).mean())
        start = str(np.datetime64("2026-01-01") + day)
        traffic = simulate(
            page,
            DAILY_IMPRESSIONS,
            rankers={f"v{version}": scores},
            designs={"swap": 0.1 * gated},
            start=start,
            days=1,
            prefix=f"{day}-",
            seed=100 * seed + day,
        )
        days.append(traffic)
        log = ulter.read_log(pd.concat(days), features, segments=[])
        if gated:
            study = Study(log, SETTINGS, Precedent(champion, bias, windows)).run()
            windows.append(window_of(study.recent))
            if not study.verdict.promote:
                continue
            model, bias = study.model, study.bias
        else:
            model = ulter.train(log, learner="naive", C=3)
        champion, scores, version = model, model.predict(features), version + 1
        run.changes.append(ndcg(scores, page.grades, page.offsets).mean() - run.quality[-1])
    return run


def main(seeds: int) -> None:
    figure = Figure(figsize=(7, 3.4))
    axes, rows = figure.subplots(), []
    for name, gated in (("ulter", True), ("Naive retraining, no gate", False)):
        runs = [live(seed, gated=gated) for seed in range(seeds)]
        quality, changes = np.array([run.quality for run in runs]), np.concatenate([run.changes for run in runs])
        mean, error, days = quality.mean(axis=0), quality.std(axis=0, ddof=1) / np.sqrt(seeds), np.arange(1, DAYS + 1)
        axes.plot(days, mean, label=name)
        axes.fill_between(days, mean - error, mean + error, alpha=0.2)
        rows.append(
            {
                "Pipeline": name,
                "Day 1": f"{mean[0]:.3f}",
                "Day 30": f"{mean[-1]:.3f}",
                "Promotions": len(changes),
                "That lowered true quality": int((changes < 0).sum()),
            }
        )
    axes.set(
        xlabel="Day",
        ylabel="True NDCG@10 of the results shown",
        title=f"Nightly retraining on simulated clicks (mean and standard error of {seeds} seeds)",
    )
    axes.title.set_size(10)
    axes.legend(frameon=False, loc="lower right")
    figure.savefig(IMAGES / "closed-loop.png", dpi=110, bbox_inches="tight")
    show(f"True NDCG@10, {seeds} seeds", rows)


if __name__ == "__main__":
    main(int(sys.argv[1]) if sys.argv[1:] else 10)
