"""The click table's vocabulary, its limits, and the options for reading one."""

import io
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from enum import IntEnum
from functools import lru_cache
from typing import Any

from ulter.errors import SettingsError

REQUIRED = ("impression_id", "doc_id", "position", "click")
SEGMENTS = ("device", "ranker")
COUNTS = ("position", "original_position", "shuffle_depth", "candidate_count")
LABELS = ("click", "conversion")
FLAGS = (*LABELS, "pinned", "in_view")
# The ids, the outcomes and the bias itself. A feature table that repeats them is read without them.
RESERVED = (
    *REQUIRED,
    "timestamp",
    "query_id",
    "user_id",
    *SEGMENTS,
    "intervention",
    "original_position",
    "shuffle_depth",
    "candidate_count",
    "conversion",
)
# What else a click table may say of a page or a result. Some of these may be segments.
DETAILS = (
    "sample_weight",
    "model_version",
    "first_stage_position",
    "conversion_value",
    "pinned",
    "in_view",
    "session_id",
)
COLUMNS = (*RESERVED, *DETAILS)  # no feature may have one of these names
LIST_COLUMNS = ("shown", "clicked", "converted")  # of a table with one row for each list
IDS = ("impression_id", "doc_id", "query_id", "user_id", "session_id")

# Columns by which ulter's own readers hand on what a click table has no column for.
INTERNAL_PREFIX = "ulter."
OUTCOME_TIMES = {label: f"{INTERNAL_PREFIX}{label}_time" for label in LABELS}
ARM = INTERNAL_PREFIX + "arm"
CALLERS_CLOCK = INTERNAL_PREFIX + "callers_clock"  # a recorded page's time came from the caller
SEGMENT_PREFIX = INTERNAL_PREFIX + "segment."  # comes before the name of a recorded segment

# Why rows are left out. None says anything against a log's quality.
PINNED, PADDING, FILTERED = "pinned", "padding", "left out by `where`"

# What sites write where they know no user. These ids are missing values.
SHARED_NAMES = (
    *("anonymous", "anon", "guest", "unknown", "undefined", "nobody", "logged_out", "(not set)"),
    *("-", "-1", "00000000-0000-0000-0000-000000000000"),
)

# These settings take a list, or one value that stands for a list of one.
LIST_SETTINGS = (
    "feature_columns",
    "categorical",
    "segments",
    "click_actions",
    "conversion_actions",
    "padding",
)
DEFAULT_CLICK_ACTIONS = ("click",)
DEFAULT_CONVERSION_ACTIONS = ("purchase",)
CREDIT_DAYS = 30  # the longest from a click to a conversion that it is credited with

MOST_LAYOUTS = 32  # a column with more values is too fine to have a curve for each
MAX_POSITION = 10_000  # as deep as Elasticsearch and OpenSearch page by default
MAX_COUNT = 2**31 - 1  # counts are stored in 32 bits
MAX_FEATURES = 5_000  # several times the widest public ranking data, so more is a mistake
# A line is held whole, and a quote that is never closed makes one line of the whole file.
MAX_LINE_BYTES = 16 * 2**20
MAX_JSON_DEPTH = 64  # far beyond any event's, and well within Python's stack

SOME_VERSION = -1  # a model_version that is text, and no registered number
NO_TIME = -(2**63)  # NumPy's NaT
DAY = 86_400_000_000  # times are microseconds since 1970, UTC


class Intervention(IntEnum):
    """How a page was randomised, if it was."""

    NONE = 0
    SWAP = 1
    SHUFFLE = 2
    EXPLORE = 3


class Arm(IntEnum):
    """The group that the service put a page in, to measure the champion against the first stage."""

    NONE = 0
    CONTROL = 1
    CHAMPION = 2


def outcome_columns(has_conversions: bool, has_values: bool) -> list[str]:
    """The click table's columns for events that have these outcomes."""
    columns = ["click"]
    if has_conversions:
        columns.append("conversion")
    if has_values:
        columns.append("conversion_value")
    return columns


def composed(text: str) -> str:
    """Unicode can write é as one character, or as e and an accent. This is the first form, NFC."""
    return unicodedata.normalize("NFC", text)


@lru_cache(maxsize=4096, typed=True)  # every event repeats the same few names
def normalise(name: object) -> str:
    """The spelling under which `Impression Id` and `impression_id` are one name."""
    return re.sub(r"\s+", "_", composed(str(name)).strip().lower())


@dataclass(frozen=True)
class ReadOptions:
    """How a team's columns and values become ours. `read_log` documents each field."""

    columns: Mapping[str, Any] = field(default_factory=dict)
    values: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    feature_columns: Sequence[str] = ()
    categorical: Sequence[str] = ()
    segments: Sequence[str] | None = None
    position_base: int | Mapping[str, int] | None = None
    intervention: str | None = None
    format: str = "table"
    click_actions: Sequence[str] = DEFAULT_CLICK_ACTIONS
    conversion_actions: Sequence[str] = DEFAULT_CONVERSION_ACTIONS
    encoding: str = "utf-8"
    time_format: str | None = None
    where: Mapping[str, Any] = field(default_factory=dict)
    padding: Sequence[Any] = ()
    list_separator: str | None = None
    id_parts: Mapping[str, Sequence[str]] = field(default_factory=dict)  # taken from `columns`

    def __post_init__(self) -> None:
        """Put each setting into one form, and refuse those that cannot be meant."""
        for name in LIST_SETTINGS:
            if isinstance(getattr(self, name), str | int):
                self._set(name, [getattr(self, name)])
        for section in ("columns", "values"):
            mapping = {normalise(ours): value for ours, value in getattr(self, section).items()}
            self._set(section, mapping)
            unknown = sorted(set(mapping) - {*COLUMNS, *LIST_COLUMNS})
            if unknown:
                raise SettingsError(
                    f"{section}: {unknown[0]!r} is not a click table column. Our name goes on "
                    f"the left, and is one of: {', '.join(COLUMNS)}."
                )
        self._name_composite_ids()
        where = {}
        for name, wanted in self.where.items():
            where[name] = list(wanted) if isinstance(wanted, list | tuple | set) else [wanted]
        self._set("where", where)
        self._check()

    def _set(self, name: str, value: object) -> None:
        """The class is frozen, so only `__post_init__` may use this."""
        object.__setattr__(self, name, value)

    def _check(self) -> None:
        bases = self.position_base
        if not set(bases.values() if isinstance(bases, Mapping) else [bases]) <= {None, 0, 1}:
            raise SettingsError(
                "position_base must be 0 or 1, or a table of file patterns to those."
            )
        if "timestamp" in self.values:
            raise SettingsError("values: timestamp cannot be mapped. Use time_format.")
        if not self.click_actions:
            raise SettingsError("click_actions must name at least one event.")
        require_encoding(self.encoding)
        if self.time_format is not None and not _keeps_a_time(self.time_format):
            raise SettingsError(
                f"time_format: {self.time_format!r} does not describe a date. Use the codes of Python's strptime, "
                'as in "%d/%m/%Y %H:%M".'
            )

    def _name_composite_ids(self) -> None:
        """An id that is made of several columns becomes one more column, named for its parts."""
        several = {
            ours: list(names) for ours, names in self.columns.items() if not isinstance(names, str)
        }
        for ours, names in several.items():
            if ours not in IDS or not names:
                raise SettingsError(
                    f"columns: {ours} takes one name. Only {', '.join(IDS)} may have several."
                )
        joined_names = {ours: "+".join(names) for ours, names in several.items()}
        self._set("id_parts", {**self.id_parts, **several})
        self._set("columns", {**self.columns, **joined_names})

    def their_name(self, ours: str) -> str:
        """The normalised name that the team's files have for one of our columns."""
        return normalise(self.columns.get(ours, ours))

    def after_join(self, **changes: Any) -> "ReadOptions":
        """The options for the click table that events were joined into."""
        plain = replace(
            self, click_actions=DEFAULT_CLICK_ACTIONS, conversion_actions=DEFAULT_CONVERSION_ACTIONS
        )
        return replace(plain, format="table", where={}, **changes)


def require_encoding(encoding: str) -> None:
    try:
        io.TextIOWrapper(io.BytesIO(), encoding)
    except (LookupError, ValueError):
        raise SettingsError(
            f"encoding: {encoding!r} is not one. Usual ones are utf-8, cp1252 and utf-16."
        ) from None


def _keeps_a_time(time_format: str) -> bool:
    """Whether a time written in this format reads back as itself, as far as the format goes."""
    sample = datetime(2026, 3, 14, 15, 9, 26, tzinfo=UTC)
    try:
        back = datetime.strptime(sample.strftime(time_format), time_format)
    except (ValueError, re.error):
        return False
    return (
        back.date() == sample.date()
        and back.hour in (0, sample.hour)
        and back.minute in (0, sample.minute)
    )
