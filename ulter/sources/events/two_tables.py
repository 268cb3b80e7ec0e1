"""Two plain tables: the results shown, and click events that name an impression and a result."""

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from ulter.arrays import Array, combine
from ulter.errors import DataError
from ulter.sources.batch import Batch
from ulter.sources.events import reasons
from ulter.sources.events.event_names import event_names
from ulter.sources.log_format import Tables, WorkFolder
from ulter.sources.schema import (
    LABELS,
    NO_TIME,
    OUTCOME_TIMES,
    ReadOptions,
    normalise,
    outcome_columns,
)
from ulter.sources.source import connect, literal_path
from ulter.sources.tables import values
from ulter.sources.tables.batches import Source, name_of
from ulter.sources.tables.click_table import require_columns
from ulter.sources.tables.mapped import filtered, mapped_batches
from ulter.sources.tables.times import times

# An event counts once, though its result may have been shown at several positions: at the one that it
# names; else where the result was clicked; else at the first.
JOIN = f"""
    CREATE TABLE touched AS FROM shown SEMI JOIN events USING (key);
    CREATE TABLE fates AS
    WITH slots AS (SELECT DISTINCT key, position FROM touched),
    firsts AS (SELECT key, min(position) AS first, count(*) AS showings FROM slots GROUP BY key),
    -- The two tables may count from different bases, which the results that were shown once give away.
    shift AS (
        SELECT first - position AS gap FROM events JOIN firsts USING (key) WHERE showings = 1 AND gap NOT NULL
        GROUP BY gap ORDER BY count(*) DESC, gap LIMIT 1),
    named AS (
        SELECT e.*, s.position AS named FROM (SELECT *, position + coalesce((FROM shift), 0) AS meant FROM events) e
        LEFT JOIN slots s ON s.key = e.key AND s.position = meant),
    clicked AS (SELECT key, min(named) AS clicked_at FROM named WHERE click GROUP BY key),
    requested AS (SELECT DISTINCT impression, true AS is_known FROM shown SEMI JOIN events USING (impression))
    SELECT key, coalesce(named, clicked_at, first) AS slot, click, conversion, count(*) AS events, max(value) AS value,
           min(nullif(time, {NO_TIME})) AS first_time,
           CASE WHEN NOT (click OR conversion) THEN '{reasons.OTHER}'
                WHEN conversion AND impression = 0 THEN '{reasons.OUTSIDE_SEARCH}'
                WHEN is_known IS NULL THEN '{reasons.NO_REQUEST}'
                WHEN showings IS NULL THEN '{reasons.NOT_SHOWN}' END AS reason
    FROM named LEFT JOIN firsts USING (key) LEFT JOIN clicked USING (key) LEFT JOIN requested USING (impression)
    GROUP BY ALL;

    CREATE TABLE marks AS
    SELECT t.file, t.row, bool_or(click) AS click, bool_or(conversion) AS conversion,
           max(value) FILTER (conversion) AS conversion_value,
           min(first_time) FILTER (click) AS click_time, min(first_time) FILTER (conversion) AS conversion_time
    FROM touched t JOIN fates f ON t.key = f.key AND t.position = slot WHERE reason IS NULL GROUP BY ALL"""


def _places(batch: Batch, options: ReadOptions) -> pd.DataFrame:
    """For each row, hashes of its impression and of its impression and result, and its position if it has one."""
    ids = ("impression_id", "doc_id")
    own = batch.spellings({name: options.their_name(name) for name in (*ids, "position")})
    require_columns(batch, [name for name in ids if name not in own], options)
    impression = values.text(batch, own["impression_id"], is_id=True).row_hashes()
    doc = values.text(batch, own["doc_id"], is_id=True).row_hashes()
    places = pd.DataFrame({"impression": impression, "key": combine(impression, doc)})
    places["position"] = np.nan
    if "position" in own:
        mapping = options.values.get("position")
        places["position"], _ = values.parse_numbers(batch, own["position"], mapping)
    return places


def _flags(batch: Batch, label: str, options: ReadOptions) -> Array | None:
    """The numbers in one of our columns; None if the batch lacks it."""
    own = batch.spelling(options.their_name(label))
    return values.numbers(batch, own, options.values.get(label)) if own else None


def _events(batch: Batch, options: ReadOptions) -> pd.DataFrame:
    """Each event's place, its name, and whether it is a click and a conversion."""
    events = _places(batch, options)
    events["time"] = NO_TIME
    stamps = batch.spelling(options.their_name("timestamp"))
    if stamps:
        # Events need no time. Where theirs cannot be read, they count from when their page was shown.
        with suppress(DataError):
            events["time"] = times(batch, stamps, options.time_format)
    worth = _flags(batch, "conversion_value", options)
    events["value"] = np.nan if worth is None else worth
    clicked, converted = (_flags(batch, label, options) for label in LABELS)
    names = event_names(batch, options, has_flags=clicked is not None or converted is not None)
    if names is not None:
        events["action"] = names.column()
    else:
        is_click = np.ones(len(events), bool) if clicked is None else clicked > 0
        events["action"] = np.where(is_click, options.click_actions[0], "no click")
    action = events["action"].map({name: normalise(name) for name in events["action"].unique()})
    events["click"] = action.isin(list(map(normalise, options.click_actions)))
    events["conversion"] = action.isin(list(map(normalise, options.conversion_actions)))
    if clicked is not None:
        events["click"] &= clicked != 0
    if converted is not None:
        events["conversion"] |= converted > 0
    return events.assign(can_convert=converted is not None)


def holds_impressions(source: Source) -> bool:
    """The last part of its path that speaks of impressions or clicks decides."""
    parts = [
        part for part in Path(source.name.lower()).parts if "impression" in part or "click" in part
    ]
    return bool(parts) and "impression" in parts[-1]


def read_two_tables(files: Tables, work: WorkFolder) -> Tables:
    """The format "joined", in which the files' names say which list results and which list clicks."""
    shown = [file for file in files.clicks if holds_impressions(file)]
    clicked = [file for file in files.clicks if not holds_impressions(file)]
    if not shown or not clicked:
        raise DataError(
            f'{name_of(files.clicks)}: format "joined" needs files with "impression" in their name or '
            "folder, and others with the clicks."
        )
    return join_tables(clicked, replace(files, clicks=shown), work)


def _batches(source: Source, options: ReadOptions) -> Iterator[Batch]:
    """Click events need not have the columns that `where` names."""
    return (filtered(batch, options, required=False) for batch in mapped_batches(source, options))


def _stage(
    source: Source,
    reduce: Callable[[Batch, ReadOptions], pd.DataFrame],
    options: ReadOptions,
    folder: Path,
) -> None:
    """All that the join needs of a file, as one Parquet file for each batch."""
    (folder / "rows").mkdir()
    start = 0
    for number, batch in enumerate(_batches(source, options)):
        rows = reduce(batch, options).assign(row=np.arange(start, start + len(batch.table)))
        rows.to_parquet(folder / "rows" / f"{number:06}", index=False)
        start += len(rows)


def join_tables(clicked: list[Source], files: Tables, work: WorkFolder) -> Tables:
    """`files` list what was shown, and `clicked` the events."""
    shown = files.clicks
    options = files.options
    for source in shown[:1] if options.where else ():
        filtered(next(mapped_batches(source, options)), options)  # refuses a name that is no column
    if not shown or not clicked:
        raise DataError(
            f"There are 0 files of {'click events' if shown else 'results shown'} to read."
        )
    marks = work.scratch() / "marks"
    with connect(marks.parent) as database:
        for view, sources, reduce in (("events", clicked, _events), ("shown", shown, _places)):
            folders = [
                work.keep(source, partial(_stage, source, reduce, options)) for source in sources
            ]
            parts = [
                (file, literal_path(part))
                for file, at in enumerate(folders)
                for part in at.glob("rows/*")
            ]
            for name, value in zip(("files", "paths"), zip(*parts, strict=True), strict=True):
                database.execute(f"SET VARIABLE {view}_{name} = ?", [list(value)])
            database.execute(f"""
                CREATE VIEW {view} AS SELECT *, getvariable('{view}_files')[file_index::BIGINT + 1] AS file
                FROM read_parquet(getvariable('{view}_paths'), hive_partitioning = false, union_by_name = true)""")
        names = database.sql(
            "SELECT action::VARCHAR, count(*) FROM events GROUP BY 1 ORDER BY min(row), 1"
        ).fetchall()
        reasons.require_actions(Counter(dict(names)), files, name_of(clicked))
        database.execute(JOIN)
        database.execute("COPY (FROM marks ORDER BY file, row) TO ? (FORMAT parquet)", [str(marks)])
        hashes = dict(
            database.sql(
                """SELECT file, sum(hash(row, click, conversion, conversion_value, click_time, conversion_time))
                   FROM marks GROUP BY 1"""
            ).fetchall()
        )
        fates = database.sql(
            "SELECT reason, sum(events), count(*) FROM fates GROUP BY 1"
        ).fetchall()
        ((read, has_conversions, has_values),) = database.sql(
            """SELECT count(*) + (SELECT count(*) FROM shown), bool_or(conversion OR can_convert),
                      bool_or(conversion AND value > 0) FROM events"""
        ).fetchall()
    aside: Counter[str] = Counter()
    for reason, events, distinct in fates:
        if reason:
            aside[reason] = events
        else:
            aside[reasons.REPEATED] = events - distinct
    labels = outcome_columns(has_conversions, has_values)
    tables = [
        source.made_by(
            partial(_with_outcomes, source, file, marks, labels, options),
            [hashes.get(file), labels],
        )
        for file, source in enumerate(shown)
    ]
    unapplied = {name: mapping for name, mapping in options.values.items() if name not in labels}
    accounting = replace(reasons.accounting_of(read, aside, options), unit="rows")
    return Tables(tables, files.features, options.after_join(values=unapplied), accounting)


def _with_outcomes(
    source: Source, file: int, marks: Path, labels: list[str], options: ReadOptions
) -> Iterator[Batch]:
    """The batches of a file of results, with the outcomes that the join `marks` on them."""
    mine = pq.read_table(marks, filters=pc.field("file") == file, partitioning=None)
    start = 0
    for batch in _batches(source, options):
        table = batch.table
        rows = np.arange(start, start + len(table))
        mark_of_row = pc.index_in(pa.array(rows), mine["row"])
        for label in labels:
            own = batch.spelling(options.their_name(label))
            if own:
                raise DataError(
                    f"{batch.source} has a column {own}, and the click events give {label}s too. Keep one."
                )
            marked = mine[label].cast(pa.float64()).take(mark_of_row)
            outcome = pc.if_else(mark_of_row.is_valid(), marked, 0.0)
            table = table.append_column(options.their_name(label), outcome)
        for label, column in OUTCOME_TIMES.items():
            time = mine[f"{label}_time"].take(mark_of_row)
            table = table.append_column(column, time.cast(pa.timestamp("us")))
        yield replace(batch, table=table)
        start += len(rows)
