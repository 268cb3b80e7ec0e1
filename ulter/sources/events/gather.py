"""Runs `views` over a sorted file of events, one id at a time, and writes what it decides as tables for the join.

showings   a row a showing        number (its first view's), id, time, skipped, broken, size, views, id_suffix
moves      a row a changed view   view, request (its showing), moved, page_start
overlaps   a row a result         view, position: an earlier view of its showing gave that result already
targets    a row an action        number, latest (its showing)
"""

from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import count, groupby
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from ulter.sources.events.showings import Entry, Showing
from ulter.sources.events.views import Client, find_showings, put_together

BATCH_ROWS = 20_000  # held as Python objects at once
NUMBER, TEXT = pa.int64(), pa.string()
TABLES = {
    "showings": pa.schema(
        {
            "number": NUMBER,
            "id": TEXT,
            "time": NUMBER,
            "skipped": NUMBER,
            "broken": pa.bool_(),
            "size": NUMBER,
            "views": NUMBER,
            "id_suffix": TEXT,
        }
    ),
    "moves": pa.schema(dict.fromkeys(("view", "request", "moved", "page_start"), NUMBER)),
    "overlaps": pa.schema(dict.fromkeys(("view", "position"), NUMBER)),
    "targets": pa.schema(dict.fromkeys(("number", "latest"), NUMBER)),
}
Rows = dict[str, list[tuple[object, ...]]]  # by table


def gather(events: Path, client: Client, folder: Path) -> Counter[str]:
    """Write each of TABLES into `folder`. Returns how many views were set aside, by reason."""
    aside: Counter[str] = Counter()
    rows: Rows = {name: [] for name in TABLES}
    with ExitStack() as files:
        writers = {
            name: files.enter_context(pq.ParquetWriter(folder / name, TABLES[name]))
            for name in TABLES
        }
        for _, group in groupby(_entries(events), key=lambda entry: entry.id):
            entries = list(group)
            showings = put_together(entries, client, aside)
            _add_showings(showings, rows)
            rows["targets"] += [
                (action.number, own.first.number)
                for action, own in find_showings(entries, showings)
            ]
            if sum(map(len, rows.values())) >= BATCH_ROWS:
                _flush(rows, writers)
        _flush(rows, writers)
    return aside


def _entries(path: Path) -> Iterator[Entry]:
    turns = count()
    for batch in pq.ParquetFile(path).iter_batches(BATCH_ROWS):
        columns = [batch[name].to_pylist() for name in Entry._fields[1:]]
        yield from map(Entry, turns, *columns)


def _add_showings(showings: list[Showing], rows: Rows) -> None:
    suffixes: Counter[str] = Counter()
    for showing in showings:
        first = showing.first
        # Showings share their id, so all but the first need more to be impressions of their own.
        suffix = f"@{first.time}+{showing.skipped}".removesuffix("+0") if suffixes else ""
        suffixes[suffix] += 1
        if suffixes[suffix] > 1:
            suffix += f"#{suffixes[suffix]}"
        size, views = len(showing.slots), len(showing.parts)
        rows["showings"].append(
            (
                first.number,
                first.id,
                first.time,
                showing.skipped,
                showing.broken,
                size,
                views,
                suffix,
            )
        )
        for view, moved, overlap in showing.parts:
            if moved or view is not first:
                rows["moves"].append((view.number, first.number, moved, showing.page_start))
            rows["overlaps"] += [(view.number, position) for position in overlap]


def _flush(rows: Rows, writers: dict[str, pq.ParquetWriter]) -> None:
    for name, held in rows.items():
        if held:
            writers[name].write_table(
                pa.table(list(map(list, zip(*held, strict=True))), schema=TABLES[name])
            )
            held.clear()
