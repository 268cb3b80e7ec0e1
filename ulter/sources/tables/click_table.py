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
from ulter.sources.batch import Batch
from ulter.sources.schema import (
    ARM,
    COLUMNS,
    COUNTS,
    DETAILS,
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
    Arm,
    Intervention,
    ReadOptions,
    normalise,
)
from ulter.sources.tables import values
from ulter.sources.tables.feature_columns import FeatureBlock, matches, read_features
from ulter.sources.tables.times import times
from ulter.sources.tables.values import Text

FLOAT32 = np.finfo(np.float32)
NUMBER_COLUMNS = (*COUNTS, *FLAGS, "sample_weight", "first_stage_position", "conversion_value")
SAMPLE_IMPRESSIONS = 200  # enough to see whether a column changes from result to result


@dataclass(frozen=True)
class ClickRows:
    """A batch of a click table, parsed. `texts` and `numbers` hold its columns under our names."""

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
        """A column's distinct values, with None for a blank."""
        if name not in self.texts:
            return pd.Series(self.column(name).unique())
        words = self.texts[name].distinct
        return pc.if_else(pc.equal(words, ""), pa.scalar(None, pa.string()), words).to_pandas()

    def check(self) -> None:
        """Refuse values that no estimator could use, whatever the suites allow."""
        for name in ("impression_id", "doc_id"):
            ids = self.texts[name]
            self._refuse(ids.is_blank()[ids.codes], name, "is empty", "Every row needs one.")
        for name, column in self.numbers.items():
            is_absent = np.isnan(column)
            if name in REQUIRED:
                advice = "Every row needs one; a result with no click has a click of 0."
                self._refuse(is_absent, name, "is empty", advice)
            is_allowed, problem, advice = _allowed_numbers(name, column)
            self._refuse(~is_allowed & ~is_absent, name, problem, advice)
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
        """Each row's `Intervention`, or -1 for a word that names none."""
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
        first_row = first_of(impression[rows], SAMPLE_IMPRESSIONS)
        first = rows[first_row[impression[rows]]]
        if (first == rows).all():
            return []
        taken = [*_own_columns(self.batch, self.spelling), *self.features.names]
        found = []
        for name in self.batch.table.column_names:
            column = self.batch.table[name]
            if name not in taken and not values.is_compound(column.type):
                # A type that Arrow cannot pick from is no key.
                with suppress(pa.ArrowNotImplementedError):
                    if column.take(rows).equals(column.take(first)):
                        found.append(normalise(name))
        return found

    def _refuse(self, bad: Array, name: str, problem: str, advice: str) -> None:
        self.batch.refuse(bad, self.spelling[name], problem, advice)


def _allowed_numbers(name: str, column: Array) -> tuple[Array, str, str]:
    """Which values of one of our columns can be used; what is wrong with the others; and what to do."""
    if name in FLAGS:
        is_flag = (column == 0) | (column == 1)
        return is_flag, "is not 0 or 1", f"Correct it, or map it under [values.{name}]."
    if name == "conversion_value":
        is_amount = (column >= 0) & (column <= FLOAT32.max)
        return is_amount, "is not a finite number of 0 or more", "Log a refunded order as 0."
    if name == "sample_weight":
        is_weight = (column >= FLOAT32.tiny) & (column <= FLOAT32.max)
        advice = "It counts the impressions that one stands for."
        return is_weight, "is not a finite number above 0", advice
    most = MAX_COUNT if name in ("candidate_count", "first_stage_position") else MAX_POSITION
    is_count = (column == np.floor(column)) & (column >= 0) & (column <= most)
    return is_count, f"is not a whole number from 0 to the limit of {most:,}", "Correct those rows."


def parse_clicks(batch: Batch, options: ReadOptions) -> ClickRows:
    """Find our columns, the segments and the features among a batch's columns, and give each its type."""
    if batch.recorded_features is not None:
        # The team's mappings are for the team's own files.
        named = [*options.feature_columns, *map(glob.escape, batch.recorded_features)]
        options = ReadOptions(
            feature_columns=named, categorical=options.categorical, segments=options.segments or ()
        )
    spelling = batch.spellings({name: options.their_name(name) for name in COLUMNS})
    require_columns(batch, [name for name in REQUIRED if name not in spelling], options)
    others = _other_columns(batch, spelling, options)
    named_layouts = _named_layouts(batch, options)
    spelling = named_layouts | spelling

    texts, numbers = _typed_columns(batch, spelling, options)
    segments = [name for name in texts if name in SEGMENTS or name in named_layouts]
    feature_names = [name for name in others if normalise(name) not in DETAILS]
    chosen = [name for name in feature_names if matches(name, options.feature_columns)]
    if options.segments is None:
        unused = [name for name in others if name not in chosen]
        found = _layout_columns(batch, unused, texts["impression_id"])
        layouts = {name: words for name, words in found.items() if name not in numbers}
        texts = layouts | texts
        segments = sorted({*segments, *layouts})
    stamps = None
    if "timestamp" in spelling:
        stamps = times(batch, spelling["timestamp"], options.time_format)
    features = read_features(batch, chosen, options.categorical, skip_text=False)
    return ClickRows(batch, spelling, texts, numbers, stamps, segments, features)


def _other_columns(batch: Batch, spelling: dict[str, str], options: ReadOptions) -> list[str]:
    """The columns that may be features or layouts. Device and ranker are among them if `categorical` names them."""
    taken = _own_columns(batch, spelling)
    free = [name for name in batch.table.column_names if name not in taken]
    segments = [spelling[name] for name in SEGMENTS if name in spelling]
    others = [name for name in free if normalise(name) not in RESERVED]
    return others + [name for name in segments if matches(name, options.categorical)]


def _named_layouts(batch: Batch, options: ReadOptions) -> dict[str, str]:
    """The batch's column for each segment that the settings or the service's record name."""
    named = sorted(set(map(normalise, options.segments or ())) - set(RESERVED))
    layouts = batch.spellings({name: name for name in named})
    for own in batch.table.column_names:
        if own.startswith(SEGMENT_PREFIX):
            layouts[own.removeprefix(SEGMENT_PREFIX)] = own
    return layouts


def _typed_columns(
    batch: Batch, spelling: dict[str, str], options: ReadOptions
) -> tuple[dict[str, Text], dict[str, Array]]:
    """The columns of text and those of numbers, with the team's `values` mapped to ours."""
    texts = {}
    numbers = {}
    for name, own in spelling.items():
        mapping: Any = options.values.get(name)
        if name == "intervention":
            mapping = {0: "none", **(mapping or {})}  # so that a flag needs only its 1 mapped
        if name in NUMBER_COLUMNS:
            numbers[name] = values.numbers(batch, own, mapping)
        elif name != "timestamp":
            is_id = name in ("impression_id", "doc_id", "query_id")
            texts[name] = values.text(batch, own, mapping, is_id=is_id)
    return texts, numbers


def _own_columns(batch: Batch, spelling: dict[str, str]) -> list[str]:
    """The batch's columns that can be neither features nor keys of a feature table."""
    reserved = [own for name, own in spelling.items() if name in RESERVED]
    internal = [own for own in batch.table.column_names if own.startswith(INTERNAL_PREFIX)]
    return reserved + internal


def require_columns(batch: Batch, absent: list[str], options: ReadOptions) -> None:
    """Refuse a batch from which these of our columns are `absent`, and say how to map one."""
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
