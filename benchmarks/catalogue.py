"""What a catalogue of a million items costs a worker: memory, the time to read it, and the time to look a page up.

python -m benchmarks.catalogue
"""

import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import numpy as np
import psutil
import pyarrow as pa
import pyarrow.parquet

from benchmarks.common import show
from ulter.ops.workspace import Workspace
from ulter.service.catalogue.catalogue import Catalogue
from ulter.service.catalogue.in_workspace import WorkspaceCatalogue
from ulter.service.request import View
from ulter.service.results import Results, Search

ITEMS, RESULTS, PAGES, CHANGED = 1_000_000, 100, 2000, 100_000
CATEGORIES = {"brand": 5000, "category": 300, "colour": 20}  # and how many values each has
LISTS = {"sizes": 30, "tags": 2000}  # each item has three of them


def write_workspace(root: Path) -> None:
    Workspace.create(root, f"categorical = {[*CATEGORIES, *LISTS]}\n")
    rng = np.random.default_rng(0)

    def words(kinds: int, count: int) -> pa.Array:
        return pa.array([f"word {number}" for number in range(kinds)]).take(rng.integers(kinds, size=count))

    columns = {"doc_id": pa.array([f"sku-{item}" for item in range(ITEMS)])}
    columns |= {f"number{index}": pa.array(rng.random(ITEMS)) for index in range(7)}
    columns |= {name: words(kinds, ITEMS) for name, kinds in CATEGORIES.items()}
    for name, kinds in LISTS.items():
        columns[name] = pa.ListArray.from_arrays(3 * np.arange(ITEMS + 1), words(kinds, 3 * ITEMS))
    pyarrow.parquet.write_table(pa.table(columns), root / "data/features/items.parquet")


def lookup_times(catalogue: Catalogue) -> str:
    rng = np.random.default_rng(1)
    seconds = []
    for _ in range(PAGES):
        results = Results.of([{"doc_id": f"sku-{item}"} for item in rng.choice(ITEMS, RESULTS, replace=False)])
        began = time.thread_time()
        catalogue.filled(results, Search("r1"), View())
        seconds.append(time.thread_time() - began)
    median, slow = 1000 * np.quantile(seconds, [0.5, 0.99])
    return f"{median:.2f} ms at the median, and {slow:.2f} ms at the 99th percentile"


def measure(root: Path) -> dict[str, str]:
    before = psutil.Process().memory_info().rss
    began = time.process_time()
    served = WorkspaceCatalogue(Workspace(root))
    held = psutil.Process().memory_info().rss - before
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    figures = {
        "Reading the table": f"{time.process_time() - began:.1f} s",
        "Memory": f"{held / 1e6:.0f} MB, and {peak / 1e6:.0f} MB while it is read",
        f"Looking up {RESULTS} ids": lookup_times(served.current),
    }
    began = time.process_time()
    for first in range(0, CHANGED, 1000):
        served.change([{"doc_id": f"sku-{item}", "number0": 1.0} for item in range(first, first + 1000)])
    figures[f"Storing {CHANGED:,} changes, 1,000 at a time"] = f"{time.process_time() - began:.1f} s"
    figures[f"Looking up {RESULTS} ids after that"] = lookup_times(served.current)
    return figures


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        # Another process writes the table, so that this one's memory is the catalogue's alone.
        with ProcessPoolExecutor(1, get_context("spawn")) as pool:
            pool.submit(write_workspace, Path(folder)).result()
        figures = measure(Path(folder).resolve())
    show("A million items", [{"What": what, "Cost": cost} for what, cost in figures.items()])


if __name__ == "__main__":
    main()
