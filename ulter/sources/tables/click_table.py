"""One batch of a click table: its columns under our names, typed, and checked row by row."""

import glob
import re
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array, first_of
from ulter.errors import DataError
from ulter.sources.schema import (
    ARM,
    COLUMNS,
    COUNTS,
    FLAGS,
    INTERNAL_PREFIX,
    MAX_COUNT,
    MAX_POSITION,
    MOST_LAYOUTS,
    NO_TIME,
    OUTCOME_TIMES,
    REQUIRED,
    RESERVED,
    SEGMENT_PREFIX,
    SEGMENTS,
    SOME_VERSION,
    UNRESERVED,
    Arm,
    Intervention,
    ReadOptions,
    normalise,
)
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch
from ulter.sources.tables.feature_columns import FeatureBlock, matches, read_features
from ulter.sources.tables.times import times
from ulter.sources.tables.values import Text

FLOAT32 = np.finfo(np.float32)
SAMPLE_IMPRESSIONS = 200  # enough to see whether a column changes from result to result


@dataclass(frozen=True)
class ClickRows:
    batch: Batch
    spelling: dict[str, str]  # our name -> the source's
    texts: dict[str, Text]
    numbers: dict[str, Array]
    times: Array | None
    segments: list[str]
    features: FeatureBlock

    def column(self, name: str) -> pd.Series:
        """One column as validation sees it: mapped and typed, with its values unchecked."""
        if name in self.texts:
            return self.distinct(name).take(self.texts[name].codes).reset_index(drop=True)
        if name in self.numbers:
            return pd.Series(self.numbers[name])
        if name == "timestamp" and self.times is not None:
            return pd.Series(self.times.view("datetime64[us]"))
        own = self.batch.spelling(normalise(name)) or name
        parsed, unreadable = values.parse_numbers(self.batch, own)
        return self.batch.table[own].to_pandas() if unreadable.any() else pd.Series(parsed)

    def distinct(self, name: str) -> pd.Series:
        if name not in self.texts:
            return pd.Series(self.column(name).unique())
        words = self.texts[name].distinct
        return pc.if_else(pc.equal(words, ""), pa.scalar(None, pa.string()), words).to_pandas()

    def check(self) -> None:
        """Refuse values that no estimator could use, whatever the suites allow."""
        for name in ("impression_id", "doc_id"):
            self._refuse(
                self.texts[name].is_blank()[self.texts[name].codes],
                name,
                "is empty",
                "Every row needs one.",
            )
        for name, column in self.numbers.items():
            absent = np.isnan(column)
            if name in REQUIRED:
                self._refuse(
                    absent,
                    name,
                    "is empty",
                    "Every row needs one; a result with no click has a click of 0.",
                )
            if name in FLAGS:
                bad = (column != 0) & (column != 1) & ~absent
                self._refuse(
                    bad, name, "is not 0 or 1", f"Correct it, or map it under [values.{name}]."
                )
            elif name == "conversion_value":
                bad = ~((column >= 0) & (column <= FLOAT32.max)) & ~absent
                self._refuse(
                    bad, name, "is not a finite number of 0 or more", "Log a refunded order as 0."
                )
            elif name == "sample_weight":
                bad = ~((column >= FLOAT32.tiny) & (column <= FLOAT32.max)) & ~absent
                self._refuse(
                    bad,
                    name,
                    "is not a finite number above 0",
                    "It counts the impressions that one stands for.",
                )
            else:
                most = (
                    MAX_COUNT
                    if name in ("candidate_count", "first_stage_position")
                    else MAX_POSITION
                )
                bad = ((column != np.floor(column)) | (column < 0) | (column > most)) & ~absent
                self._refuse(
                    bad,
                    name,
                    f"is not a whole number from 0 to the limit of {most:,}",
                    "Correct those rows.",
                )
        if self.times is not None and (self.times != NO_TIME).any():
            self._refuse(
                self.times == NO_TIME, "timestamp", "is empty", "Give every row a time, or none."
            )
        if "intervention" in self.texts:
            self._refuse(
                self.interventions() < 0,
                "intervention",
                "is not none, swap, shuffle or explore",
                "Map your values under [values.intervention].",
            )

    def interventions(self) -> Array:
        codes, distinct = self.texts["intervention"]
        known = [
            Intervention.__members__.get(word.upper() or "NONE", -1)
            for word in distinct.to_pylist()
        ]
        return np.array(known, np.int8)[codes]

    def model_versions(self) -> Array:
        """0 where no registered version ordered the page."""
        codes, distinct = self.texts["model_version"]
        words = [values.level_name(word) or "0" for word in distinct.to_pylist()]
        known = [int(word) if re.fullmatch("[0-9]{1,9}", word) else SOME_VERSION for word in words]
        return np.array(known, np.int32)[codes]

    def arms(self) -> Array:
        """Each row's `Arm`. Only the service's record has them."""
        codes, distinct = values.text(self.batch, ARM)
        known = [Arm[word.upper() or "NONE"] for word in distinct.to_pylist()]
        return np.array(known, np.int8)[codes]

    def outcome_times(self, label: str) -> Array | None:
        """When each row's click or conversion happened, or NO_TIME. None if the source does not say."""
        column = OUTCOME_TIMES[label]
        if column not in self.batch.table.column_names:
            return None
        return times(self.batch, column, None)

    def impression_wide(self) -> list[str]:
        """The log's own columns that describe a whole impression, and so could key a feature table."""
        impression = self.texts["impression_id"].codes
        rows = np.flatnonzero(impression < SAMPLE_IMPRESSIONS)
        first = rows[first_of(impression[rows], SAMPLE_IMPRESSIONS)[impression[rows]]]
        if (first == rows).all():
            return []
        ours = _own_columns(self.batch, self.spelling)
        found = []
        for name in self.batch.table.column_names:
            column = self.batch.table[name]
            if name not in [*ours, *self.features.names] and not values.is_compound(column.type):
                with suppress(
                    pa.ArrowNotImplementedError
                ):  # a type that Arrow cannot pick from is no key
                    if column.take(rows).equals(column.take(first)):
                        found.append(normalise(name))
        return found

    def _refuse(self, bad: Array, name: str, problem: str, advice: str) -> None:
        self.batch.refuse(bad, self.spelling[name], problem, advice)


def parse_clicks(batch: Batch, options: ReadOptions) -> ClickRows:
    if batch.recorded_features is not None:  # the team's mappings are for the team's own files
        named = options.feature_columns or list(map(glob.escape, batch.recorded_features))
        options = ReadOptions(
            feature_columns=named, categorical=options.categorical, segments=options.segments or ()
        )
    spelling = {name: own for name in COLUMNS if (own := batch.spelling(options.their_name(name)))}
    require_columns(batch, [name for name in REQUIRED if name not in spelling], options)
    for name in UNRESERVED:
        if (
            name in spelling
            and name not in options.columns
            and matches(name, options.feature_columns)
        ):
            del spelling[name]
    taken = _own_columns(batch, spelling)
    others = [name for name in batch.table.column_names if name not in taken]
    named_layouts = set(map(normalise, options.segments or ()))
    for name in sorted(named_layouts):
        if own := batch.spelling(name):
            spelling.setdefault(name, own)
    for own in batch.table.column_names:
        if own.startswith(SEGMENT_PREFIX):
            name = own.removeprefix(SEGMENT_PREFIX)
            named_layouts.add(name)
            spelling[name] = own

    texts, numbers = {}, {}
    for name, own in spelling.items():
        mapping: Any = options.values.get(name)
        if name == "intervention":
            mapping = {0: "none", **(mapping or {})}  # so that a flag needs only its 1 mapped
        if name in (*COUNTS, *FLAGS, "sample_weight", "first_stage_position", "conversion_value"):
            numbers[name] = values.numbers(batch, own, mapping)
        elif name != "timestamp":
            is_id = name in ("impression_id", "doc_id", "query_id")
            texts[name] = values.text(batch, own, mapping, is_id=is_id)
    segments = [name for name in texts if name in SEGMENTS or name in named_layouts - set(RESERVED)]

    # Our own columns are outcomes, ids or the bias itself; only a segment can double as a feature.
    eligible = [name for name in others if normalise(name) not in RESERVED]
    eligible += [
        spelling[name]
        for name in SEGMENTS
        if name in spelling and matches(spelling[name], options.categorical)
    ]
    chosen = [name for name in eligible if matches(name, options.feature_columns)]
    if options.segments is None:
        layouts = _layout_columns(
            batch, [name for name in eligible if name not in chosen], texts["impression_id"]
        )
        layouts = {name: words for name, words in layouts.items() if name not in numbers}
        texts = layouts | texts
        segments = sorted({*segments, *layouts})
    stamps = (
        times(batch, spelling["timestamp"], options.time_format)
        if "timestamp" in spelling
        else None
    )
    features = read_features(batch, chosen, options.categorical, skip_text=False)
    return ClickRows(batch, spelling, texts, numbers, stamps, segments, features)


def _own_columns(batch: Batch, spelling: dict[str, str]) -> list[str]:
    """The batch's columns that can be neither features nor keys of a feature table."""
    reserved = [own for name, own in spelling.items() if name in RESERVED]
    internal = [own for own in batch.table.column_names if own.startswith(INTERNAL_PREFIX)]
    return reserved + internal


def require_columns(batch: Batch, absent: list[str], options: ReadOptions) -> None:
    if absent:
        wanted = [
            f"{name} (mapped to {options.columns[name]!r})" if name in options.columns else name
            for name in absent
        ]
        raise DataError(
            f"{batch.source}: no column {', '.join(wanted)} in its {len(batch.table):,} rows. It has: "
            f"{', '.join(batch.table.column_names[:20])[:400]}. If it goes by another name, map it:\n"
            f'  [columns]\n  {absent[0]} = "your_name"'
        )


def _layout_columns(batch: Batch, columns: list[str], impression: Text) -> dict[str, Text]:
    """Other columns that could name a layout: few values, and one for each impression."""
    first = first_of(impression.codes, len(impression.distinct))[impression.codes]
    found = {}
    for column in columns:
        kind = batch.table[column].type
        if not values.is_compound(kind) and not pa.types.is_floating(kind):
            words = values.text(batch, column)
            if len(words.distinct) <= MOST_LAYOUTS and (words.codes == words.codes[first]).all():
                found[normalise(column)] = words
    return found
