"""Item events as a dated feature table. Training joins it to the log, and the service looks results up in it."""

import json
import tempfile
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ulter.sources.column_types import Counts, counts_in
from ulter.sources.events.json_events import Record
from ulter.sources.events.staging import Event, Parser, Update, stage
from ulter.sources.schema import COLUMNS, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables.feature_columns import matches


def feature_names(counts: dict[str, Counts], options: ReadOptions) -> list[str]:
    """The fields that are mostly numbers, or are named as categorical; not titles and the like."""
    eligible = [name for name in sorted(counts) if normalise(name) not in COLUMNS]
    return [
        name for name in eligible if counts[name].is_numeric() or matches(name, options.categorical)
    ]


def staged_updates(parts: list[Path]) -> pa.Table:
    return pa.concat_tables(pq.ParquetFile(part / "updates").read() for part in parts)


def read_updates(source: Source, parse: Parser, options: ReadOptions) -> pa.Table:
    """Only the item events of one file, as staging leaves them."""

    def only_updates(record: Record, options: ReadOptions) -> Iterator[Event]:
        return (event for event in parse(record, options) if isinstance(event, Update))

    with tempfile.TemporaryDirectory(prefix="ulter-") as folder:
        stage(source, only_updates, lambda record: [record], "an event", options, Path(folder))
        return staged_updates(sorted(Path(folder).glob("*/")))


def item_table(updates: pa.Table, options: ReadOptions) -> tuple[pa.Table | None, int]:
    """The table, or None if no item has a feature; and how many updates are repeats.

    Each update keeps the fields that it does not mention.
    """
    state: dict[str, dict[str, str | None]] = defaultdict(dict)
    rows: dict[tuple[str, int], dict[str, str | None]] = {}
    repeats = 0
    for update in updates.sort_by([("time", "ascending"), ("fields", "ascending")]).to_pylist():
        item = update["item"]
        time = max(update["time"], 0)
        fields = json.loads(update["fields"])
        if (item, time) in rows and fields.items() <= state[item].items():
            repeats += 1
        state[item] = state[item] | fields
        rows[item, time] = state[item]
    names = {name for row in state.values() for name in row}
    columns = {
        name: pa.array([row.get(name) for row in rows.values()], pa.string()) for name in names
    }
    counts = {
        name: counts_in(column)
        for name, column in columns.items()
        if column.null_count < len(column)
    }
    keys = {
        "doc_id": pa.array([item for item, _ in rows], pa.string()),
        "timestamp": pa.array([time for _, time in rows], pa.timestamp("us")),
    }
    features = {name: columns[name] for name in feature_names(counts, options)}
    return pa.table(keys | features) if features else None, repeats
