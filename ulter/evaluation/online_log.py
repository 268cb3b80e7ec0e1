"""The rows of a live test, from a team's own tables or from what `ulter serve` recorded."""

from typing import Any

import pandas as pd
import pyarrow.compute as pc

from ulter.errors import DataError, count_of
from ulter.logs.screening import BUSY_SHARE, is_busy, shared_spellings
from ulter.sources.record import read_record
from ulter.sources.record_format import CHALLENGER, TEAM, is_recorded
from ulter.sources.schema import ReadOptions
from ulter.sources.tables import values
from ulter.sources.tables.batches import Source, read_batches, sources_of
from ulter.sources.tables.click_table import parse_clicks
from ulter.sources.tables.mapped import mapped_batches, organic

SIDES = ("champion", "challenger")
READ = ("impression_id", "doc_id", "position", "click", "conversion", "conversion_value", "user_id")


def _recorded_test(record: list[Source], options: ReadOptions, version: int | None) -> pd.DataFrame:
    """The pages of one pair of versions. A promotion or a new challenger begins another test."""
    names = [*READ, "timestamp", "model_version", TEAM, CHALLENGER]
    tables = [
        batch.table
        for source in read_record(record, options)[0]
        for batch in read_batches(source, (), "utf-8")
    ]
    challenger = pc.field(CHALLENGER)
    tested = challenger.is_valid() if version is None else challenger == version
    kept = [table.filter(tested & ~pc.field("pinned")) for table in tables]
    parts = [table.select(names).to_pandas() for table in kept if len(table)]
    if not parts:
        whose = f" of version {version}" if version else ""
        raise DataError(
            f"The record holds no live test{whose}. Set `challenger` under [serving] to begin one."
        )
    rows = pd.concat(parts, ignore_index=True)
    pair = rows[["model_version", CHALLENGER]].fillna(0)
    latest = pair.loc[rows["timestamp"].idxmax()]
    rows = rows[(pair == latest).all(axis=1)]
    rows = rows.rename(columns={TEAM: "team"}).fillna({"team": ""})
    rows.attrs["version"] = int(latest[CHALLENGER])
    return rows


def _tables(sources: list[Source], options: ReadOptions) -> pd.DataFrame:
    """The rows of a team's own tables, with whichever of the test's columns they have."""
    frames = []
    for source in sources:
        for whole in mapped_batches(source, options):
            batch = organic(whole, options)
            parsed = parse_clicks(batch, options)
            parsed.check()
            frame = pd.DataFrame(
                {name: parsed.column(name) for name in READ if name in parsed.spelling}
            )
            for name in ("team", "arm"):
                own = batch.spelling(name)
                if own:
                    frame[name] = pd.Series(values.text(batch, own).column()).str.lower()
                    allowed = [*SIDES, ""] if name == "team" else SIDES
                    is_wrong = ~frame[name].isin(allowed).to_numpy()
                    batch.refuse(
                        is_wrong, own, "is not champion or challenger", "Use those two names."
                    )
            for side in SIDES:
                own = batch.spelling(f"{side}_rank")
                if own:
                    frame[f"{side}_rank"] = values.numbers(batch, own)
            frames.append(frame)
    if not frames:
        return pd.DataFrame({"click": []})
    return pd.concat(frames, ignore_index=True).drop_duplicates()


def read_test(log: Any, options: ReadOptions, version: int | None) -> pd.DataFrame:
    """The test's rows in page order. `unit` is the user, or else the impression: what counts as independent."""
    sources = sources_of(log, "log")
    record = [source for source in sources if is_recorded(source.name)]
    rows = _recorded_test(record, options, version) if record else _tables(sources, options)
    if not rows["click"].any():
        raise DataError(f"The live test's log has 0 clicks in {len(rows):,} rows.")
    clashes = rows[rows.duplicated(["impression_id", "position"])]
    if len(clashes):
        raise DataError(
            f"{count_of(len(clashes), 'row')} share a position with another (first: impression "
            f"{clashes['impression_id'].iloc[0]})."
        )
    if "user_id" in options.columns and "user_id" not in rows:
        raise DataError(
            f"columns: user_id is mapped to {options.columns['user_id']!r}, which the live test lacks."
        )
    rows["unit"] = "impression " + rows["impression_id"]
    if "user_id" in rows:
        users = rows.groupby("impression_id")["user_id"].first().dropna()
        people = users[~users.isin(shared_spellings()) & (users.nunique() > 1)]
        rows["unit"] = rows["impression_id"].map(people).fillna(rows["unit"])
        # Leaving a user out by traffic alone is fair to both sides, and then no one id can decide the test.
        traffic = rows.groupby("unit")["impression_id"].nunique()
        is_outsized = is_busy(traffic, traffic.median()) & (traffic > BUSY_SHARE * traffic.sum())
        rows = rows[~rows["unit"].map(is_outsized)]
    return rows.sort_values(["impression_id", "position"], ignore_index=True)
