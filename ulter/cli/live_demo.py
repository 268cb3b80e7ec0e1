"""`ulter demo --live`: a simulated site that is served with design="auto", and retrained each night."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ulter import progress
from ulter.config import Settings
from ulter.logs.read import read_log
from ulter.service.reranker import Reranker
from ulter.simulation.corpus import incumbent, synthetic_corpus
from ulter.studies import EarlierRuns, Study

DAYS, PAGES_A_DAY = 6, 1500
QUERIES, CANDIDATES, SHOWN = 60, 30, 10
VISITORS = 20_000
APPEAL_BY_GRADE = np.array([0.05, 0.25, 0.6])
LOOKED_AT = 1 / np.arange(1, SHOWN + 1)
START = 1_767_225_600  # 2026-01-01, in seconds
PAGES_AT_ONCE = 25


class Site:
    """Its first stage is part right and part prejudice, so good results lie below the page."""

    def __init__(self) -> None:
        corpus = synthetic_corpus(QUERIES, CANDIDATES, features=6)
        order = np.lexsort((-incumbent(corpus, "weak"), corpus.query))
        self.appeal = APPEAL_BY_GRADE[corpus.grades[order].astype(int)].reshape(QUERIES, CANDIDATES)
        results = corpus.frame().iloc[order].drop(columns="query_id").to_dict("records")
        self.results = [
            results[start : start + CANDIDATES] for start in range(0, len(results), CANDIDATES)
        ]
        self.rng = np.random.default_rng(0)

    def browse(self, reranker: Reranker, day: int) -> tuple[pd.DataFrame, float]:
        """The day's log, and how many more clicks its pages truly earn than the first stage's would."""
        log: list[dict[str, Any]] = []
        earned = by_first_stage = 0.0
        for number in range(PAGES_A_DAY):
            query = int(self.rng.integers(QUERIES))
            share_of_day = number // PAGES_AT_ONCE * PAGES_AT_ONCE / PAGES_A_DAY
            timestamp = START + 86_400 * (day + share_of_day)
            impression = f"{day}-{number}"
            page = reranker.rerank(
                self.results[query],
                impression_id=impression,
                query_id=query,
                user_id=int(self.rng.integers(VISITORS)),
                timestamp=timestamp,
                limit=SHOWN,
            )
            places = [row["first_stage_position"] - 1 for row in page.rows]
            chances = LOOKED_AT * self.appeal[query, places]
            earned += chances.sum()
            by_first_stage += LOOKED_AT @ self.appeal[query, :SHOWN]
            for row, is_clicked in zip(page.rows, self.rng.random(SHOWN) < chances, strict=True):
                log.append(row | {"click": int(is_clicked)})
                if is_clicked:
                    reranker.feedback(
                        impression_id=impression,
                        doc_id=row["doc_id"],
                        type="click",
                        timestamp=timestamp,
                    )
        return pd.DataFrame(log), float(earned / by_first_stage - 1)


def days() -> Iterator[dict[str, Any]]:
    """For each day: the true gain in clicks over all pages, and what the reranker says of itself."""
    site = Site()
    settings = Settings.model_validate({"serving": {"design": "auto"}})
    reranker = Reranker(design="auto", salt="the demo's")
    earlier_runs = EarlierRuns()
    logs: list[pd.DataFrame] = []
    for day in range(DAYS):
        if logs:
            with progress.step("retrain"):
                log = read_log(pd.concat(logs), feature_columns=["f?"])
                study = Study(log, settings, earlier_runs).run()
            champion = study.model if study.verdict.promote else study.renewed
            if champion:
                earlier_runs = replace(earlier_runs, champion=champion, bias=study.bias)
                reranker.promote(champion, version=day)
        rows, true_gain = site.browse(reranker, day)
        logs.append(rows)
        yield {"day": day + 1, "true_gain": true_gain, **reranker.status()}


def in_words(day: dict[str, Any]) -> str:
    line = f"Day {day['day']}: {day['true_gain']:+.1%} true clicks."
    if day["serving"] == "first_stage":
        return f"{line} The first stage serves, and some pages are swapped to measure the curve."
    line += f" The model reranks the top {min(day['depth'], CANDIDATES)}"
    line += f", with {day['cost']['control_share']:.0%} of visitors held back."
    lift = day["lift"].get("clicks")
    if lift:
        line += (
            f" Measured lift: {lift['relative']:+.0%} ({lift['low']:+.0%} to {lift['high']:+.0%})."
        )
    return line
