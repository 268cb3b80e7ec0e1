"""Thirty days in which each night's model reranks the traffic that trains its successor. Clicks are simulated.

python -m benchmarks.closed_loop [SEEDS]

The first stage is the hidden incumbent on MQ2007. Each day some results are new, and some change in appeal.
"""

import sys
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from matplotlib.figure import Figure
from threadpoolctl import threadpool_limits

import ulter
from benchmarks.common import IMAGES, show
from benchmarks.peers import Shown
from benchmarks.site import SKEW, Site, site
from benchmarks.site_peers import lambdamart, with_rank
from benchmarks.tomorrow import best_setting
from ulter.arrays import Array
from ulter.config import Settings
from ulter.evaluation.attempts import window_of
from ulter.ranks import dcg, value_of_rank
from ulter.simulation.mishaps import rows_in
from ulter.studies import EarlierRuns, Study

DAYS, QUERIES = 30, 800
DAILY_IMPRESSIONS = 1500
NEW_SHARE, CHANGING_SHARE = 0.02, 0.01  # of the results, each day

Scorer = Callable[[Site], Array]
Pipeline = Callable[[Site, pd.DataFrame], Scorer | None]  # given a day and its log: a new ranker, or None


class Run(NamedTuple):
    quality: list[float]  # of the order that was served each day
    changes: list[float]  # in true quality, at each promotion


def days_of(seed: int) -> Iterator[Site]:
    """The incumbent never learns of a change in appeal.

    A new result is one of another query's, which the site has never shown. A copy of one that it has would let trees
    know it by its features.
    """
    whole, rng = site("mq2007", "hidden", seed), np.random.default_rng([seed, 12])
    page = whole.page.subset(np.arange(QUERIES))
    size = len(page.grades)
    today, unused = (
        Site(page, whole.rank[:size], QUERIES, whole.scores[:size]),
        rng.permutation(np.arange(size, len(whole.rank))),
    )
    for day in range(DAYS):
        yield today
        new, changed = rng.random(size) < NEW_SHARE, rng.random(size) < CHANGING_SHARE
        like = rng.integers(size, size=size)
        like[new], unused = np.split(unused, [new.sum()])
        page = replace(
            today.page,
            features=np.where(new[:, None], whole.page.features[like], today.page.features),
            grades=np.where(new | changed, whole.page.grades[like], today.page.grades),
            doc_ids=np.where(new, np.char.add(f"new-{day}-", np.arange(size).astype(str)), today.page.doc_ids),
        )
        scores = np.where(new, whole.scores[like], today.scores)
        rank = value_of_rank(scores + 1e-9 * rng.random(size), page.offsets, np.arange(1.0, 11)).astype(int)
        today = Site(page, rank, QUERIES, scores)


def quality(today: Site, scores: Array) -> float:
    """True DCG@10 over the ideal's, on the day's traffic."""
    traffic = np.arange(1, today.known + 1) ** -SKEW
    served, ideal = (traffic @ dcg(by, today.page.grades, today.page.offsets) for by in (scores, today.page.grades))
    return float(served / ideal)


def with_ulter() -> Pipeline:
    """The steps of `ulter run`, at their defaults."""
    logs, features, precedent = [], pd.DataFrame(), EarlierRuns()

    def night(today: Site, log: pd.DataFrame) -> Scorer | None:
        nonlocal features, precedent
        logs.append(log)
        features = pd.concat([features, today.page.frame()]).drop_duplicates(["query_id", "doc_id"])
        study = Study(ulter.read_log(logs, features, segments=[]), Settings(), precedent).run()
        precedent = replace(precedent, windows=[*precedent.windows, window_of(study.recent)])
        if not study.verdict.promote:
            return None
        precedent = replace(precedent, champion=study.model, bias=study.bias)
        return lambda day: study.model.predict(day.frame())

    return night


def with_lightgbm() -> Pipeline:
    """With `position` and the first stage's rank, at its best setting in `tomorrow`. It is deployed every night."""
    leaves, rounds = best_setting("LightGBM", ("mq2007", "hidden", 40_000))
    parts: list[tuple[Array, ...]] = []

    def night(today: Site, log: pd.DataFrame) -> Scorer:
        shown = Shown.of(log, today.page)
        parts.append((with_rank(today)[shown.result], *shown))
        X, *columns = map(np.concatenate, zip(*parts, strict=True))
        booster = lambdamart(X, Shown(*columns), leaves, rounds)
        return lambda day: np.asarray(booster.predict(with_rank(day), num_threads=1))

    return night


def live(seed: int, night: Pipeline) -> Run:
    run = Run([], [])
    serving: Scorer = lambda day: -day.rank  # noqa: E731
    promoted: Scorer | None = None
    for day, today in enumerate(days_of(seed)):
        if promoted:
            run.changes.append(quality(today, promoted(today)) - quality(today, serving(today)))
            serving = promoted
        scores = serving(today)
        run.quality.append(quality(today, scores))
        if day < DAYS - 1:
            start = str(np.datetime64("2026-01-01") + day)
            log = today.log(DAILY_IMPRESSIONS, 100 * seed + day, scores, start=start, days=1, prefix=f"{day}-")
            promoted = night(today, log.assign(first_stage_position=today.rank[rows_in(today.page, log)]))
    return run


def main(seeds: int) -> None:
    pipelines: dict[str, Callable[[], Pipeline]] = {
        "ulter": with_ulter,
        "LightGBM with position, nightly": with_lightgbm,
        "The incumbent alone": lambda: lambda today, log: None,
    }
    figure = Figure(figsize=(7, 3.4))
    axes, rows = figure.subplots(), []
    for name, pipeline in pipelines.items():
        runs = [live(seed, pipeline()) for seed in range(seeds)]
        served, changes = np.array([run.quality for run in runs]), np.concatenate([run.changes for run in runs])
        mean, error, days = served.mean(axis=0), served.std(axis=0, ddof=1) / np.sqrt(seeds), np.arange(1, DAYS + 1)
        axes.plot(days, mean, label=name)
        axes.fill_between(days, mean - error, mean + error, alpha=0.2)
        rows.append(
            {
                "Pipeline": name,
                "Day 1": f"{mean[0]:.3f}",
                "Day 30": f"{mean[-1]:.3f} ± {error[-1]:.3f}",
                "Mean of the days": f"{mean.mean():.3f}",
                "Promotions": len(changes),
                "That lowered true quality": int((changes < 0).sum()),
            }
        )
        show(f"True NDCG@10, {seeds} seeds", rows)
    axes.set(
        xlabel="Day",
        ylabel="True NDCG@10 of the pages served",
        title=f"Nightly retraining on simulated clicks (mean and standard error of {seeds} seeds)",
    )
    axes.title.set_size(10)
    axes.legend(frameon=False, loc="lower left")
    figure.savefig(IMAGES / "closed-loop.png", dpi=110, bbox_inches="tight")


if __name__ == "__main__":
    with threadpool_limits(1):
        main(int(sys.argv[1]) if sys.argv[1:] else 5)
