"""What a night costs as the service's record grows, and what the sample costs in true NDCG. Clicks are simulated.

python -m benchmarks.nights [--days 10 40] [--files-a-day 4] [--everything]

For each number of days, one run takes in all but the last day, and then the night that adds it is measured.
The workspace is .ulter/benchmarks/nights/, and takes about 0.2 GB a day.
"""

import argparse
import resource
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from benchmarks.common import show
from benchmarks.scale import HOME, measure
from ulter.arrays import Array
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.sources.record_files import write_record_file
from ulter.sources.record_format import (
    FEEDBACK,
    OF_A_SHOWN_ROW,
    OF_FEEDBACK,
    OFFSET,
    PAGES,
    RECORD_FOLDER,
    SERVED_AT,
    completed,
)
from ulter.sources.schema import DAY

FIRST_DAY = int(np.datetime64("2026-01-01", "D").astype(int))
PAGES_A_DAY = 100_000
RESULTS = 10
FEATURES = [f"f{number}" for number in range(10)]
QUERIES = 100_000
PRODUCTS = 50_000
VISITORS = 500_000
SWAPPED_SHARE = 0.1
BOUGHT_SHARE = 0.03  # of the clicks
JUDGED_PAGES = 20_000


class Site:
    """Queries follow Zipf's law. A result's relevance is partly in its features, and partly known only from clicks."""

    def __init__(self) -> None:
        rng = np.random.default_rng(0)
        popularity = 1 / np.arange(1, QUERIES + 1)
        self.share_up_to = np.cumsum(popularity) / popularity.sum()
        first_product = rng.integers(PRODUCTS, size=(QUERIES, 1))
        self.products = (first_product + 37 * np.arange(RESULTS)) % PRODUCTS
        self.features = rng.standard_normal((QUERIES, RESULTS, len(FEATURES)), np.float32)
        weights = np.linspace(1, 0.1, len(FEATURES))
        explained = self.features @ weights / np.linalg.norm(weights)
        hidden = 0.5 * rng.standard_normal((QUERIES, RESULTS))
        self.relevance = 1 / (1 + np.exp(1.5 - explained - hidden))
        self.names = pa.array(np.arange(max(QUERIES, PRODUCTS, VISITORS))).cast(pa.string())

    def requests(self, count: int, rng: np.random.Generator) -> tuple[Array, Array, Array]:
        """Each one's query, its results in the first stage's order, and their features at that moment."""
        query = self.share_up_to.searchsorted(rng.random(count))
        features = self.features[query]
        features += 0.3 * rng.standard_normal(features.shape, np.float32)
        order = np.argsort(-features[:, :, 0] - features[:, :, 5], axis=1)
        return query, order, features[np.arange(count)[:, None], order].round(2)

    def day(self, day: int) -> tuple[pa.Table, pa.Table]:
        """Its pages, and the feedback on them, of which some comes after midnight."""
        rng = np.random.default_rng([1, day])
        query, order, features = self.requests(PAGES_A_DAY, rng)
        rank = np.tile(np.arange(RESULTS), (PAGES_A_DAY, 1))
        is_swapped = rng.random(PAGES_A_DAY) < SWAPPED_SHARE
        swapped = np.flatnonzero(is_swapped)
        partner = rng.integers(RESULTS, size=len(swapped))
        rank[swapped, partner] = 0
        rank[swapped, 0] = partner

        page = np.repeat(np.arange(PAGES_A_DAY), RESULTS)
        rank = rank.ravel()
        position = np.tile(np.arange(1, RESULTS + 1), PAGES_A_DAY)
        result = (query[page], order[page, rank])
        time = (FIRST_DAY + day) * DAY + np.sort(rng.integers(DAY, size=PAGES_A_DAY))
        visitor = (VISITORS * rng.random(PAGES_A_DAY) ** 2).astype(int)
        columns = {
            "impression_id": pa.array([f"{day}-{number}" for number in range(PAGES_A_DAY)]).take(page),
            "timestamp": time[page],
            SERVED_AT: time[page],
            OFFSET: 0 * page,
            "query_id": self.names.take(query[page]),
            "user_id": self.names.take(visitor[page]),
            "intervention": pa.array(["none", "swap"]).take(is_swapped[page].astype(int)),
            "candidate_count": np.full(len(page), RESULTS),
            "doc_id": self.names.take(self.products[result]),
            "position": position,
            "original_position": rank + 1,
            "first_stage_position": rank + 1,
            "pinned": np.zeros(len(page), bool),
        }
        columns |= dict(zip(FEATURES, features[page, rank].T.astype(float), strict=True))
        pages = completed(pa.table(columns), OF_A_SHOWN_ROW)

        clicked = np.flatnonzero(rng.random(len(page)) < self.relevance[result] / position)
        bought = clicked[rng.random(len(clicked)) < BOUGHT_SHARE]
        row = np.append(clicked, bought)
        seconds_later = np.append(rng.exponential(20, len(clicked)), rng.uniform(600, 7200, len(bought)))
        events = {
            "impression_id": pages["impression_id"].take(row),
            "timestamp": time[page[row]] + (seconds_later * 1e6).astype(int),
            "doc_id": pages["doc_id"].take(row),
            "type": ["click"] * len(clicked) + ["conversion"] * len(bought),
            "value": pa.array([None] * len(clicked) + rng.lognormal(3, 1, len(bought)).tolist()),
        }
        return pages, completed(pa.table(events), OF_FEEDBACK)

    def true_ndcg(self, workspace: Workspace) -> float:
        """Of the latest version, on fresh requests."""
        registry = Registry(workspace)
        latest = max(registry.versions(), key=lambda version: version.number)
        query, order, features = self.requests(JUDGED_PAGES, np.random.default_rng(2))
        frame = pd.DataFrame(features.reshape(-1, len(FEATURES)), columns=FEATURES).assign(
            impression_id=np.repeat(np.arange(JUDGED_PAGES), RESULTS),
            query_id=np.repeat(query, RESULTS).astype(str),
            doc_id=self.products[query[:, None], order].ravel().astype(str),
            first_stage_position=np.tile(np.arange(1, RESULTS + 1), JUDGED_PAGES),
        )
        scores = np.asarray(registry.ranker(latest).predict(frame)).reshape(-1, RESULTS)
        gain = self.relevance[query[:, None], order]
        discount = 1 / np.log2(np.arange(2, RESULTS + 2))
        reached = np.take_along_axis(gain, np.argsort(-scores, axis=1), axis=1) @ discount
        ideal = -np.sort(-gain, axis=1) @ discount
        return float(np.mean(reached / ideal))


class Record:
    """Writes the site's days into a workspace. Each file holds what happened in its part of a day."""

    def __init__(self, site: Site, workspace: Workspace, files_a_day: int) -> None:
        self.site = site
        self.folder = workspace.root / RECORD_FOLDER
        self.folder.mkdir(exist_ok=True)
        self.files_a_day = files_a_day
        self.days = len(list(self.folder.glob(f"{PAGES}-*"))) // files_a_day
        self.yesterdays_feedback = site.day(self.days - 1)[1] if self.days else pa.schema(OF_FEEDBACK).empty_table()

    def grow_to(self, days: int) -> None:
        for day in range(self.days, days):
            pages, feedback = self.site.day(day)
            self._write(PAGES, pages, day)
            self._write(FEEDBACK, pa.concat_tables([self.yesterdays_feedback, feedback]), day)
            self.yesterdays_feedback = feedback
            self.days = day + 1

    def _write(self, kind: str, table: pa.Table, day: int) -> None:
        since_midnight = table["timestamp"].cast(pa.int64()).to_numpy() - (FIRST_DAY + day) * DAY
        part = since_midnight // (DAY // self.files_a_day)
        for number in range(self.files_a_day):
            path = self.folder / f"{kind}-{day:03}-{number:04}.parquet"
            write_record_file(table.filter(part == number), path, "zstd")


def night(folder: Path) -> dict[str, str]:
    """One `ulter run` in a fresh process. Its CPU time includes that of the servers which it starts."""

    def cpu_seconds() -> float:
        usage = resource.getrusage(resource.RUSAGE_CHILDREN)
        return usage.ru_utime + usage.ru_stime

    before = cpu_seconds()
    run = measure(folder)
    steps = {step: f"{seconds:.0f}" for step, seconds in run.steps.items() if seconds >= 1}
    return {"CPU, s": f"{cpu_seconds() - before:.0f}", "Peak GB": f"{run.peak_gb:.2f}"} | steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--days", type=int, nargs="+", default=[10, 40])
    parser.add_argument("--files-a-day", type=int, default=4)
    parser.add_argument("--everything", action="store_true", help="at the end, train once more with no bound")
    options = parser.parse_args()

    shutil.rmtree(HOME / "nights", ignore_errors=True)
    workspace = Workspace.create(HOME / "nights")
    site = Site()
    record = Record(site, workspace, options.files_a_day)
    rows = []

    def run(name: str) -> None:
        rows.append({"Run": name} | night(workspace.root) | {"True NDCG": f"{site.true_ndcg(workspace):.4f}"})
        show("Nights", rows)

    for days in options.days:
        record.grow_to(days - 1)
        run(f"Catching up to {days - 1} days")
        record.grow_to(days)
        run(f"The night after {days} days")
    if options.everything:
        (workspace.root / "ulter.toml").write_text("sample_rows = 0\n")
        run(f"{record.days} days, with no bound")


if __name__ == "__main__":
    main()
