"""ulter's pipeline: every page goes through a Reranker, and each night a study may promote a new champion."""

from dataclasses import replace
from datetime import UTC, datetime, timedelta

import numpy as np
import pandas as pd

import ulter
from benchmarks.closed_loop.sites import Day
from benchmarks.closed_loop.traffic import Traffic
from ulter.arrays import Array, Scratch
from ulter.config import Settings
from ulter.evaluation.attempts import window_of
from ulter.logs.assemble import assemble
from ulter.logs.log import ClickLog
from ulter.logs.pieces import Piece, click_pieces
from ulter.ranking.model.ranker import Ranker
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import sources_of
from ulter.studies import EarlierRuns, Study

START = datetime(2026, 1, 1, tzinfo=UTC)
# This many pages share a timestamp, and their feedback arrives after the last of them.
BURST = 25

Row = dict[str, object]


class LiveUlter:
    """`settings` has the tables of ulter.toml. `last_day` is the click table of the day that was last served."""

    def __init__(self, settings: dict[str, Row], seed: int) -> None:
        serving = {"design": "auto", **settings.get("serving", {})}
        self.settings = Settings(**{**settings, "serving": serving})
        self.reranker = ulter.Reranker(None, salt=f"closed loop {seed}", **serving)
        self.last_day = pd.DataFrame()
        self._pieces: list[Piece] = []
        self.version = 0
        self.feature_names: list[str] = []
        self.champions: list[Ranker] = []
        self.earlier_runs = EarlierRuns(former=lambda: self.champions[:-1])
        self.held_because: list[str] = []

    def serve(self, traffic: Traffic) -> Array:
        day = traffic.day
        self.feature_names = [f"f{number}" for number in range(1, day.features.shape[2] + 1)]
        order = day.order
        results = {query: self._results(day, query, order[query]) for query in np.unique(traffic.queries).tolist()}

        shown = np.empty(traffic.draws.shape, int)
        log: list[Row] = []
        for first in range(0, len(shown), BURST):
            burst = slice(first, first + BURST)
            timestamp = (START + timedelta(days=traffic.number, hours=traffic.hours[first])).isoformat()
            rows: list[Row] = []
            for search, query in enumerate(traffic.queries[burst].tolist(), first):
                page = self.reranker.rerank(
                    results[query],
                    impression_id=f"{traffic.number}-{search}",
                    query_id=f"q{query}",
                    user_id=f"u{traffic.visitors[search]}",
                    timestamp=timestamp,
                    limit=len(traffic.curve),
                )
                shown[search] = order[query, [row["first_stage_position"] - 1 for row in page.rows]]
                rows += page.rows
            self._send_feedback(rows, traffic.clicks(shown[burst], burst), timestamp)
            log += rows
        self.last_day = pd.DataFrame(log)
        return shown

    def _results(self, day: Day, query: int, order: Array) -> list[Row]:
        """A query's candidates, as the first stage sends them."""
        doc_ids = day.doc_ids[query, order].tolist()
        features = day.features[query, order].tolist()
        return [
            {"doc_id": f"d{doc_id}", **dict(zip(self.feature_names, values, strict=True))}
            for doc_id, values in zip(doc_ids, features, strict=True)
        ]

    def _send_feedback(self, rows: list[Row], clicks: Array, timestamp: str) -> None:
        """Note each row's click for the log, and tell the reranker of it."""
        for row, clicked in zip(rows, clicks.ravel().tolist(), strict=True):
            row["click"] = int(clicked)
            if clicked:
                self.reranker.feedback(
                    impression_id=row["impression_id"], doc_id=row["doc_id"], type="click", timestamp=timestamp
                )

    def _log_so_far(self) -> ClickLog:
        """As in `ulter run`, only the new day is read."""
        options = ReadOptions(feature_columns=self.feature_names, segments=[])
        (source,) = sources_of(self.last_day, f"day {len(self._pieces) + 1}")
        self._pieces += click_pieces(source, options)
        return assemble(self._pieces, [], options, source="the site", scratch=Scratch()).checked()

    def night(self) -> None:
        study = Study(self._log_so_far(), self.settings, self.earlier_runs).run()
        self.earlier_runs = replace(self.earlier_runs, windows=[*self.earlier_runs.windows, window_of(study.recent)])
        self.held_because = [] if study.verdict.promote else list(study.verdict.reasons)
        champion = study.model if study.verdict.promote else study.renewed
        if study.verdict.promote:
            self.champions.append(study.model)
            self.earlier_runs = replace(self.earlier_runs, bias=study.bias)
        if champion:
            self.version += 1
            self.earlier_runs = replace(self.earlier_runs, champion=champion)
            self.reranker.promote(champion, version=self.version)

    def status(self) -> Row:
        status = self.reranker.status()
        shares = {name: status["cost"][name] for name in ("control_share", "swap_share")}
        shown = {name: status[name] for name in ("serving", "depth", "alerts")}
        return {"promotions": len(self.champions), **shown, **shares, "held_because": self.held_because[:1]}
