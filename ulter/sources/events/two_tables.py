"""Two plain tables: the results shown, and click events that name an impression and a result."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array, combine
from ulter.errors import DataError
from ulter.sources.events.event_names import event_names
from ulter.sources.events.join import (
    NO_REQUEST,
    NOT_SHOWN,
    OTHER,
    OUTSIDE_SEARCH,
    REPEATED,
    Tables,
    accounting_of,
    require_actions,
)
from ulter.sources.schema import COLUMNS, LABELS, ReadOptions, normalise
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch, Source, name_of, read_batches
from ulter.sources.tables.click_table import require_columns


def _places(batch: Batch, options: ReadOptions) -> pd.DataFrame:
    """For each row, hashes of its impression and of its impression and result, and its position if it has one."""
    own = {name: batch.spelling(options.their_name(name)) for name in ("impression_id", "doc_id")}
    require_columns(batch, [name for name, spelling in own.items() if not spelling], options)
    impression, doc = (
        (ids := values.text(batch, spelling or "", is_id=True)).hashes()[ids.codes] for spelling in own.values()
    )
    column = batch.spelling(options.their_name("position"))
    position = values.parse_numbers(batch, column, options.values.get("position"))[0] if column else np.nan
    return pd.DataFrame({"impression": impression, "key": combine(impression, doc), "position": position})


def _flags(batch: Batch, label: str, options: ReadOptions) -> Array | None:
    own = batch.spelling(options.their_name(label))
    return values.numbers(batch, own, options.values.get(label)) if own else None


def _events(batch: Batch, options: ReadOptions) -> pd.DataFrame:
    """Each event's place, its name, and whether it is a click and a conversion."""
    events = _places(batch, options)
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
    return events


def _holds_impressions(source: Source) -> bool:
    """The last part of its path that speaks of impressions or clicks decides."""
    parts = [part for part in Path(source.name.lower()).parts if "impression" in part or "click" in part]
    return bool(parts) and "impression" in parts[-1]


def read_two_tables(sources: list[Source], features: list[Source], options: ReadOptions) -> Tables:
    shown, clicked = (
        [source for source in sources if _holds_impressions(source) == wanted] for wanted in (True, False)
    )
    if not shown or not clicked:
        raise DataError(
            f'{name_of(sources)}: format "joined" needs files with "impression" in their name or '
            "folder, and others with the clicks."
        )
    return join_tables(shown, clicked, features, options)


def _showings(events: pd.DataFrame, places: pd.DataFrame) -> Array:
    """The one position at which each event counts, though its result may have been shown at several.

    That is the position that it names; else, for a conversion, where the result was clicked; else the first.
    """
    places = places[["key", "position"]].drop_duplicates()
    first = events["key"].map(places.groupby("key")["position"].min())
    shown_once = ~events["key"].isin(places["key"][places["key"].duplicated()])
    # The two tables may count from different bases, which the results that were shown once give away.
    shifts = (first - events["position"])[shown_once].dropna()
    named = events["position"] + (shifts.mode().iloc[0] if len(shifts) else 0)
    exists = pd.MultiIndex.from_arrays([events["key"], named]).isin(pd.MultiIndex.from_frame(places))
    named = named.where(exists)
    clicked_at = named.where(events["click"]).groupby(events["key"]).transform("min")
    return named.fillna(clicked_at).fillna(first).to_numpy(float)


def _slots(key: pd.Series, position: pd.Series) -> pd.Series:
    return pd.Series(combine(key.to_numpy(), (position.to_numpy(float) + 0.0).view(np.uint64)))


def join_tables(shown: list[Source], clicked: list[Source], features: list[Source], options: ReadOptions) -> Tables:
    expected = [options.their_name(name) for name in COLUMNS]
    if not shown or not clicked:
        raise DataError(f"There are 0 files of {'click events' if shown else 'results shown'} to read.")
    parts, has_conversions = [], False
    for batch in (batch for source in clicked for batch in read_batches(source, expected, options.encoding)):
        parts.append(_events(batch, options))
        has_conversions |= bool(batch.spelling(options.their_name("conversion")) or parts[-1]["conversion"].any())
    events = pd.concat(parts, ignore_index=True)
    require_actions(events["action"], options, name_of(clicked))

    batches = [list(read_batches(source, expected, options.encoding)) for source in shown]
    requested, touched = np.zeros(len(events), bool), []
    for batch in (batch for of_source in batches for batch in of_source):
        places = _places(batch, options)
        requested |= events["impression"].isin(places["impression"]).to_numpy()
        touched.append(places[places["key"].isin(events["key"])])
    places = pd.concat(touched)
    matched = events["key"].isin(places["key"])
    events["slot"] = _slots(events["key"], pd.Series(_showings(events, places)))

    labels, tables = LABELS if has_conversions else ("click",), []
    for source, of_source in zip(shown, batches, strict=True):
        joined = [_with_outcomes(batch, events, labels, options) for batch in of_source]
        tables.append(Source(source.name, table=pa.concat_tables(joined), delimiter=of_source[0].delimiter))

    reasons = {
        OTHER: ~events["click"] & ~events["conversion"],
        OUTSIDE_SEARCH: events["conversion"] & (events["impression"] == 0),
        NO_REQUEST: ~requested,
        NOT_SHOWN: ~matched,
        REPEATED: events.duplicated(["slot", *LABELS]),
    }
    reason = np.select(list(reasons.values()), list(reasons), "")
    rows = sum(len(batch.table) for of_source in batches for batch in of_source)
    accounting = accounting_of(rows + len(events), Counter(reason[reason != ""].tolist()))
    unapplied = {name: mapping for name, mapping in options.values.items() if name not in labels}
    return Tables(tables, features, options.after_join(values=unapplied), replace(accounting, unit="rows"))


def _with_outcomes(batch: Batch, events: pd.DataFrame, labels: tuple[str, ...], options: ReadOptions) -> pa.Table:
    places, table = _places(batch, options), batch.table
    slots = _slots(places["key"], places["position"])
    for label in labels:
        if own := batch.spelling(options.their_name(label)):
            raise DataError(f"{batch.source} has a column {own}, and the click events give {label}s too. Keep one.")
        table = table.append_column(options.their_name(label), pa.array(slots.isin(events["slot"][events[label]])))
    return table
