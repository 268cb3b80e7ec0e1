"""Small logs that count as long, because `sample_rows` is tiny."""

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.config import parse_settings
from ulter.ops.data.ingest import ingest
from ulter.ops.data.versioning import Snapshot, hash_of
from ulter.ops.workspace import Workspace
from ulter.sources.record_files import write_record_file
from ulter.sources.record_format import FEEDBACK, OF_A_SHOWN_ROW, OF_FEEDBACK, PAGES, completed

START = pd.Timestamp("2026-03-02", tz="UTC")
RESULTS = 5
QUERIES = 30
RELEVANCE = np.random.default_rng(0).uniform(0.1, 0.8, (QUERIES, RESULTS))


def day_of_clicks(day, pages=400, seed=0):
    """People look at position k with the chance 1 / k. A tenth of the pages are swapped."""
    rng = np.random.default_rng([seed, day])
    page = np.repeat(np.arange(pages), RESULTS)
    rank = np.tile(np.arange(RESULTS), (pages, 1))
    is_swapped = rng.random(pages) < 0.1
    partner = rng.integers(RESULTS, size=pages) * is_swapped
    rank[np.arange(pages), partner] = 0
    rank[:, 0] = partner
    rank = rank.ravel()
    query = rng.integers(QUERIES, size=pages)[page]
    position = np.tile(np.arange(1, RESULTS + 1), pages)
    click = rng.random(len(page)) < RELEVANCE[query, rank] / position
    conversion = click & (rng.random(len(page)) < 0.04)
    seconds = np.sort(rng.choice(86_400, pages, replace=False))
    table = {
        "impression_id": np.char.add(f"{seed}-{day}-", page.astype(str)),
        "timestamp": START + pd.to_timedelta(day * 86_400 + seconds[page], "s"),
        "query_id": np.char.add("q", query.astype(str)),
        "user_id": np.char.add(f"{seed}-", rng.integers(5 * pages, size=pages).astype(str))[page],
        "doc_id": np.char.add("d", (query * RESULTS + rank).astype(str)),
        "position": position,
        "original_position": rank + 1,
        "intervention": np.where(is_swapped, "swap", "none")[page],
        "click": click.astype(int),
        "conversion": conversion.astype(int),
        "conversion_value": np.where(conversion, rng.integers(10, 50, len(page)), np.nan),
        "f": RELEVANCE[query, rank] + rng.normal(0, 0.3, len(page)),
    }
    return pd.DataFrame(table)


def feedback_on(rows, kind, delay):
    events = rows[["impression_id", "doc_id"]].assign(type=kind, timestamp=rows["timestamp"] + pd.Timedelta(delay))
    return events.assign(value=rows["conversion_value"]) if kind == "conversion" else events


class Site:
    """A workspace that is read as `ulter run` reads it. A file that was written keeps its hash once it is deleted."""

    def __init__(self, folder):
        self.workspace = Workspace.create(folder)
        self.hashes = {}

    def path(self, name):
        return self.workspace.root / "data" / name

    def write(self, name, frame):
        path = self.path(name)
        if name.endswith(".csv"):
            frame.to_csv(path, index=False)
        else:
            frame.to_parquet(path)
        self.hashes[f"data/{name}"] = hash_of(path)

    def _record(self, name, frame, columns):
        table = completed(pa.Table.from_pandas(frame, preserve_index=False).replace_schema_metadata(), columns)
        write_record_file(table, self.path(name), "none")
        self.hashes[f"data/{name}"] = hash_of(self.path(name))

    def serve(self, name, rows):
        pages = rows.drop(columns=["click", "conversion", "conversion_value"]).assign(candidate_count=RESULTS)
        self._record(f"clicks/{PAGES}-{name}.parquet", pages, OF_A_SHOWN_ROW)

    def tell(self, name, *events):
        self._record(f"clicks/{FEEDBACK}-{name}.parquet", pd.concat(events), OF_FEEDBACK)

    def record(self, name, rows):
        """With clicks after a minute, and purchases after an hour."""
        self.serve(name, rows)
        clicks = feedback_on(rows.query("click == 1"), "click", "1min")
        self.tell(name, clicks, feedback_on(rows.query("conversion == 1"), "conversion", "1h"))

    def delete_files(self):
        """Any night that reads one of them again now fails."""
        for name in self.hashes:
            (self.workspace.root / name).unlink(missing_ok=True)

    def seals(self):
        return {path.parent.name for path in self.workspace.private("cache").glob("*/summary.json")}

    def night(self, sample_rows=3000, runner=None, **settings):
        snapshot = Snapshot("", self.hashes, {name: self.workspace.root / name for name in self.hashes})
        chosen = parse_settings({"sample_rows": sample_rows, "feature_columns": ["f"]} | settings, "ulter.toml")
        return ingest(self.workspace, chosen, snapshot, {"clicks": [], "log": []}, runner=runner)[0]


def rows_of(log):
    """Every row with all that training reads of it, in a fixed order."""
    rows = log.rows()
    key = log["key"][rows.impression]
    table = log.frame_of(rows.candidate).assign(
        key=key,
        time=log["time"][rows.impression],
        position=rows.position,
        logged_rank=rows.logged_rank,
        click=rows.click,
        conversion=rows.conversion,
        value=log.sales.at(key, rows.position) if log.sales else 0.0,
    )
    return table.sort_values(["key", "position"], ignore_index=True)


def assert_is_a_sample(sample, whole):
    """It has whole impressions, just as the whole log has them, and knows the whole log's size."""
    assert sample.unsampled
    assert len(sample) < len(whole)
    pd.testing.assert_frame_equal(rows_of(sample), rows_of(whole.select(np.isin(whole["key"], sample["key"]))))
    assert sample.size_in_files == whole.size_in_files
    assert sample.accounting.read == whole.accounting.read
    assert sample.accounting.set_aside == whole.accounting.set_aside
    in_full = pd.concat(map(rows_of, sample.unsampled.logs(0))).sort_values(["key", "position"], ignore_index=True)
    pd.testing.assert_frame_equal(in_full, rows_of(whole.select(np.isin(whole["key"], in_full["key"]))))
