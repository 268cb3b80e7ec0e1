"""CPU time and peak memory of reading UBI events. The clicks are simulated.

python -m benchmarks.events [EVENTS...]

It writes daily files, and reads them in a fresh process.
"""

import json
import subprocess
import sys
import tempfile
import uuid
from collections.abc import Iterator
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import numpy as np

QUERIES, RESULTS, USERS = 5_000, 10, 50_000
FEATURES = ("bm25", "price", "rating")
EVENTS_A_DAY = 250_000
CLICK_CHANCE = 0.3 / np.arange(1, RESULTS + 1)
START = datetime(2026, 3, 1, tzinfo=UTC)

READ = """
import resource, sys, time
from ulter import read_log
start = time.process_time()
log = read_log(sys.argv[1], format="ubi")
seconds, peak = time.process_time() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
print(f"{log}\\n{log.accounting}\\n{seconds:.1f} s of CPU, {peak:.2f} GB at the peak")
"""


def searches(rng: np.random.Generator) -> Iterator[list[dict[str, Any]]]:
    """For ever: a query with its hits and their features, followed by its clicks."""
    features = rng.random((QUERIES, len(FEATURES), RESULTS)).round(4)
    while True:
        query, request = int(rng.integers(QUERIES)), str(uuid.UUID(bytes=rng.bytes(16)))
        shuffled = rng.random() < 0.1
        order = rng.permutation(RESULTS) if shuffled else np.arange(RESULTS)
        hits = [f"sku-{query}-{result}" for result in order.tolist()]
        common = {"query_id": request, "client_id": f"user-{rng.integers(USERS)}"}
        attributes = {
            "intervention": "shuffle" if shuffled else "none",
            "original_positions": (order + 1).tolist(),
            "features": dict(zip(FEATURES, features[query][:, order].tolist(), strict=True)),
        }
        search = {"user_query": f"query {query}", "query_response_hit_ids": hits, "query_attributes": attributes}
        records = [common | search]
        for index in np.flatnonzero(rng.random(RESULTS) < CLICK_CHANCE).tolist():
            about = {"object": {"object_id": hits[index]}, "position": {"ordinal": index + 1}}
            records.append(common | {"action_name": "click", "event_attributes": about})
        yield records


def write(folder: Path, events: int) -> None:
    stream = (record for search in searches(np.random.default_rng(0)) for record in search)
    for day, first in enumerate(range(0, events, EVENTS_A_DAY)):
        with (folder / f"{day:03}.jsonl").open("w") as file:
            for number in range(first, min(first + EVENTS_A_DAY, events)):
                time = START + timedelta(days=number / EVENTS_A_DAY)
                file.write(json.dumps(next(stream) | {"timestamp": time.isoformat(timespec="milliseconds")}) + "\n")


def main(events: int) -> None:
    with tempfile.TemporaryDirectory() as folder:
        write(Path(folder), events)
        subprocess.run([sys.executable, "-c", READ, folder], check=True)


if __name__ == "__main__":
    for count in map(int, sys.argv[1:] or (500_000, 5_000_000)):
        main(count)
