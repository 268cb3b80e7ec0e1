"""`ulter run` on every row of large logs: time, memory, and the cost of one more day. Clicks are simulated.

python -m benchmarks.scale [days|wide]

The logs are kept in .ulter/benchmarks/, and take about 6 GB; a run needs 15 GB more while it lasts.
"""

import re
import shutil
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import duckdb
import numpy as np
import pandas as pd
import psutil

from benchmarks.common import ROOT, fastest, show
from ulter.ops.workspace import Workspace
from ulter.simulation import simulate, synthetic_corpus

HOME = ROOT / ".ulter" / "benchmarks"
DAYS = 30


class Measured(NamedTuple):
    seconds: float
    steps: dict[str, float]
    peak_gb: float  # resident, over ulter and the servers that it starts
    private_gb: float  # the part of that which no file backs


def measure(folder: Path) -> Measured:
    began = time.monotonic()
    process = subprocess.Popen(
        [sys.executable, "-m", "ulter", "-C", folder, "run"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    peak = np.zeros(2)
    while process.poll() is None:
        with suppress(psutil.Error):
            usage = [
                member.memory_info()
                for member in [psutil.Process(process.pid), *psutil.Process(process.pid).children(recursive=True)]
            ]
            peak = np.maximum(peak, np.sum([(used.rss, used.rss - used.shared) for used in usage], axis=0))
        time.sleep(0.1)
    seconds, output = time.monotonic() - began, process.communicate()[0]
    if process.returncode:
        raise SystemExit(output)
    steps = {name: float(value) for name, value in re.findall(r"^(\w+) +([\d.]+) s$", output, re.MULTILINE)}
    return Measured(seconds, steps, *(peak / 1e9))


def fresh(name: str, files: list[Path]) -> Path:
    folder = HOME / name
    shutil.rmtree(folder, ignore_errors=True)
    Workspace.create(folder, "sample_rows = 0\n")
    for file in files:
        (folder / "data" / ("features" if "features" in file.name else "clicks") / file.name).hardlink_to(file)
    return folder


def plain(table: pd.DataFrame) -> pd.DataFrame:
    """Ids as ordinary text, as a warehouse writes them."""
    return table.astype(dict.fromkeys(table.select_dtypes("category"), "str"))


def daily_logs(rows: int) -> list[Path]:
    """The feature table, then 31 days, of which the first 30 hold `rows` rows."""
    folder, corpus = HOME / f"log-{rows}", synthetic_corpus(50_000, 10, 20)
    files = [folder / "features.parquet", *(folder / f"day-{day:02}.parquet" for day in range(DAYS + 1))]
    if not files[-1].exists():
        folder.mkdir(parents=True, exist_ok=True)
        corpus.frame().to_parquet(files[0])
        for day, file in enumerate(files[1:]):
            start = str(np.datetime64("2026-01-01") + day)
            plain(simulate(corpus, rows // 10 // DAYS, start=start, days=1, prefix=f"{day}-", seed=day)).to_parquet(
                file
            )
    return files


def wide_logs() -> list[Path]:
    """20M rows with 50 features on each, and no query twice."""
    files = [HOME / "log-wide" / f"day-{day:02}.parquet" for day in range(20)]
    if not files[-1].exists():
        files[0].parent.mkdir(parents=True, exist_ok=True)
        for day, file in enumerate(files):
            corpus = synthetic_corpus(100_000, 10, 50, seed=day)
            scores = corpus.features[:, 0] + 2 * corpus.features[:, -1]
            table = simulate(
                corpus,
                100_000,
                rankers=scores,
                repeats=False,
                start=str(np.datetime64("2026-01-01") + day),
                days=1,
                prefix=f"{day}-",
                seed=day,
            )
            result = table["query_id"].cat.codes.to_numpy(int) * 10 + table["doc_id"].cat.codes
            table = pd.concat(
                [plain(table), pd.DataFrame(corpus.features[result].astype(np.float32), columns=corpus.names)], axis=1
            )
            table.assign(query_id=f"{day}-" + table["query_id"]).to_parquet(file)
    return files


def as_row(name: str, run: Measured) -> dict[str, str]:
    steps = {
        step: f"{run.steps[step]:.1f}"
        for step in ("start", "version", "validate", "calibrate", "leaks", "train", "judge")
    }
    return {
        "Case": name,
        "Seconds": f"{run.seconds:.0f}",
        **steps,
        "Peak GB": f"{run.peak_gb:.1f}",
        "Not file-backed": f"{run.private_gb:.1f}",
    }


def days() -> None:
    small, large = daily_logs(10**7), daily_logs(10**8)
    query = "SELECT query_id, doc_id, position, count(*), sum(click) FROM read_parquet(?) GROUP BY ALL"
    group_by = fastest(lambda: duckdb.sql(query, params=[list(map(str, large[1:-1]))]).to_arrow_table(), 2)
    ten, hundred = measure(fresh("small", small[:-1])), measure(folder := fresh("large", large[:-1]))
    (folder / "data/clicks" / large[-1].name).hardlink_to(large[-1])
    nightly = measure(folder)
    show("Runs", [as_row("10M rows, cold", ten), as_row("100M rows, cold", hundred), as_row("One more day", nightly)])
    ratios = {
        "One DuckDB group-by": f"{group_by:.1f} s",
        "100M / group-by": f"{hundred.seconds / group_by:.1f}x",
        "100M / 10M": f"{hundred.seconds / ten.seconds:.1f}x",
        "Validate step, one more day / cold": f"{nightly.steps['validate'] / hundred.steps['validate']:.2f}",
        "The same / the whole cold run": f"{nightly.steps['validate'] / hundred.seconds:.2f}",
    }
    show("Ratios", [ratios])


def wide() -> None:
    folder = fresh("wide", wide_logs())
    (folder / "ulter.toml").write_text('sample_rows = 0\nfeature_columns = ["f*"]\n')
    show("No query repeats", [as_row("20M rows x 50 features", measure(folder))])


if __name__ == "__main__":
    for case in sys.argv[1:] or ("days", "wide"):
        {"days": days, "wide": wide}[case]()
