"""CPU time of finding each row's features in a dated table, against DuckDB's ASOF JOIN. The ids are random.

python -m benchmarks.dated_join
"""

import time

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.logs.feature_tables import FeatureTable, feature_pieces
from ulter.sources.schema import DAY, ReadOptions
from ulter.sources.source import Source, connect

DOCS, DAYS, ROWS_A_DAY = 50_000, 30, 200_000
START = pd.Timestamp("2026-03-01").value // 1000
JOIN = "SELECT s.row, t.row AS found FROM shown s ASOF JOIN features t ON s.doc = t.doc AND s.time >= t.time"


def main() -> None:
    rng, midnights = np.random.default_rng(0), START + DAY * np.arange(DAYS)
    catalogue = {"doc_id": np.tile(np.arange(DOCS), DAYS), "timestamp": np.repeat(midnights, DOCS)}
    source = Source("catalogue", table=pa.table(catalogue | {"price": rng.random(DOCS * DAYS)}))
    table = FeatureTable(list(feature_pieces(source, ReadOptions())))
    docs = rng.choice(table.column("doc"), (DAYS, ROWS_A_DAY))
    times = midnights[:, None] + rng.integers(DAY, size=docs.shape)
    print(f"{DOCS:,} results with new values daily, and {DAYS} daily files of {ROWS_A_DAY:,} rows")

    start = time.process_time()
    ours = np.concatenate([table.find(doc, doc, when) for doc, when in zip(docs, times, strict=True)])
    print(f"ulter, file by file     {time.process_time() - start:.1f} s")

    database = connect()
    features = {name: table.column(name) for name in ("doc", "time")}
    database.register("features", pa.table(features | {"row": np.arange(DOCS * DAYS)}))
    shown = pa.table({"doc": docs.ravel(), "time": times.ravel(), "row": np.arange(docs.size)})
    for name, step in (("file by file", ROWS_A_DAY), ("all at once", docs.size)):
        start, theirs = time.process_time(), np.full(docs.size, -1)
        for first in range(0, docs.size, step):
            joined = database.register("shown", shown.slice(first, step)).sql(JOIN).fetchnumpy()
            theirs[joined["row"]] = joined["found"]
        print(f"DuckDB, {name:15} {time.process_time() - start:.1f} s")
        np.testing.assert_array_equal(ours, theirs)


if __name__ == "__main__":
    main()
