"""Times as people write them. The order of day and month is decided for a whole column, or refused."""

import re
from contextlib import suppress
from datetime import datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array
from ulter.sources.batch import Batch
from ulter.sources.schema import NO_TIME
from ulter.sources.source import connect
from ulter.sources.tables.values import Text, text

SECOND = 1_000_000
WRITTEN_TIME = (
    r"(?i)^(?:(?:mon|tue|wed|thu|fri|sat|sun)[a-z]*,? +)?"
    r"(?P<date>(?:\d{1,4}|[a-z]{3,9})[-/., ]+(?:\d{1,2}|[a-z]{3,9})[-/., ]+\d{1,4})\.?"
    r"(?:(?:T|:|,? +)(?P<hour>[01]?\d|2[0-3]):(?P<minute>[0-5]\d)(?::(?P<second>[0-5]\d(?:[.,]\d+)?))?"
    r"[\s\pZ]*(?P<half>[ap]m)?"
    r" *(?:Z|UTC|GMT)?(?:(?P<sign>[-+])(?P<zone_hour>[01]?\d):?(?P<zone_minute>[0-5]\d)?)?(?: UTC)?)?$"
)
# Dates with their separators turned into spaces. The first kind can be read in only one way.
PLAIN_DATES = ("%Y %m %d", "%d %b %Y", "%d %B %Y", "%b %d %Y", "%B %d %Y", "%Y %b %d", "%d %b %y")
ORDERS = {"dmy": ("%d %m %Y", "%d %m %y"), "mdy": ("%m %d %Y", "%m %d %y"), "ymd": ("%y %m %d",)}
# A spreadsheet counts days from 1900. These are 1982 to 2064, or else seconds on 1 January 1970.
SPREADSHEET_DAYS = (30_000, 60_000)
# Where ms, µs and ns begin: each is 1973, or the year 5138 in the unit before.
EPOCH_UNITS = (1e11, 1e14, 1e17)
SET_THE_FORMAT = (
    'Say how times are written, as in time_format = "%d/%m/%Y %H:%M", or write ISO 8601.'
)


def times(batch: Batch, column: str, time_format: str | None) -> Array:
    """Microseconds since 1970. A time with no zone is UTC; a number is an epoch in s, ms, µs or ns."""
    values = batch.table[column]
    if pa.types.is_timestamp(values.type) or pa.types.is_date(values.type):
        stamps = values.cast(pa.timestamp("us", getattr(values.type, "tz", None)), safe=False)
        return stamps.cast(pa.int64()).fill_null(NO_TIME).to_numpy()
    words = text(batch, column)
    stamps = (
        _in_format(words, time_format) if time_format else np.full(len(words.distinct), NO_TIME)
    )
    # A column of which the format fits nothing is written otherwise: ISO 8601, say, or days with no clock.
    if (stamps == NO_TIME).all():
        stamps = _machine_times(words)
        if ((stamps == NO_TIME) & ~words.is_blank()).any():
            stamps = np.where(
                stamps == NO_TIME, _written_times(batch, column, words, time_format), stamps
            )
    problem = (
        f"does not fit time_format {time_format!r}"
        if time_format
        else "is not a time that ulter knows"
    )
    batch.refuse(
        ((stamps == NO_TIME) & ~words.is_blank())[words.codes], column, problem, SET_THE_FORMAT
    )
    return stamps[words.codes]


def _in_format(words: Text, time_format: str) -> Array:
    parsed = pd.to_datetime(words.series(), format=time_format, errors="coerce", utc=True)
    return parsed.dt.tz_localize(None).to_numpy("datetime64[us]").view(np.int64)


def _machine_times(words: Text) -> Array:
    """For each distinct value: ISO 8601, digits such as 20260302103000, or an epoch."""
    with suppress(pa.ArrowInvalid):  # the usual form, all with a zone, which Arrow reads far faster
        return words.distinct.cast(pa.timestamp("us", "UTC")).cast(pa.int64()).to_numpy()
    connection = connect()
    connection.register("words", pa.table({"word": words.distinct}))
    parsed = connection.sql(
        r"""
        SELECT epoch_us(CASE WHEN regexp_matches(word, '^\d{4}[-/]\d') AND NOT regexp_matches(word, '(?i)[^a-z][ap]m\b')
                             THEN try_cast(word AS TIMESTAMPTZ)
                             WHEN regexp_full_match(word, '(19|20)\d{6}(\d\d){0,3}')
                             THEN try_strptime(rpad(word, 14, '0'), '%Y%m%d%H%M%S')::TIMESTAMPTZ END) AS stamp,
               try_cast(word AS DOUBLE) AS number
        FROM words"""
    ).to_arrow_table()
    stamps = parsed["stamp"].fill_null(NO_TIME).to_numpy().copy()
    number = parsed["number"].to_numpy()
    epoch = (number >= 0) & (number < -NO_TIME)
    if (stamps[epoch] != NO_TIME).all():
        epoch[:] = False  # every number is a date such as 20260302 or 20260302103000
    could_be_days = (number > SPREADSHEET_DAYS[0]) & (number < SPREADSHEET_DAYS[1])
    if could_be_days[epoch].all():
        epoch[:] = False
    unit = SECOND / 1000.0 ** np.digitize(number, EPOCH_UNITS)
    stamps[epoch] = np.round(number * unit)[epoch]
    return stamps


def _written_times(batch: Batch, column: str, words: Text, time_format: str | None) -> Array:
    """For each distinct value: a date such as 3/13/2026 or 2 Mar 2026, then perhaps a clock and a zone."""
    found = pc.extract_regex(words.distinct, WRITTEN_TIME)
    parts = {field.name: pc.struct_field(found, field.name).fill_null("") for field in found.type}
    dates = parts["date"].dictionary_encode()
    date_of_word = dates.indices.to_numpy()
    midnight = _midnights(
        batch, column, dates.dictionary.to_pylist(), date_of_word[words.codes], time_format
    )

    def number(name: str) -> Array:
        with_point = pc.replace_substring(parts[name], ",", ".")
        spelt = pc.if_else(pc.equal(with_point, ""), "0", with_point)
        return spelt.cast(pa.float64()).to_numpy()

    half = pc.utf8_lower(parts["half"]).to_numpy(zero_copy_only=False)
    from_twelve_hours = number("hour") % 12 + np.where(half == "pm", 12, 0)
    hour = np.where(half == "", number("hour"), from_twelve_hours)
    east = np.where(parts["sign"].to_numpy(zero_copy_only=False) == "-", -1, 1)
    zone_minutes = east * (60 * number("zone_hour") + number("zone_minute"))
    seconds = 60 * (60 * hour + number("minute") - zone_minutes) + number("second")
    start = midnight[date_of_word]
    return np.where(start == NO_TIME, NO_TIME, start + np.round(seconds * SECOND).astype(np.int64))


def _midnights(
    batch: Batch, column: str, dates: list[str], date_of_row: Array, time_format: str | None
) -> Array:
    """When each of `dates` begins, under the one order of day, month and year that fits them all."""
    # The order that the format declares, such as "dmy".
    declared = "".join(re.findall("%([dmy])", (time_format or "").replace("%Y", "%y")))
    orders = [ORDERS[declared]] if declared in ORDERS else list(ORDERS.values())
    readings = np.array(
        [[_midnight(date, (*PLAIN_DATES, *order)) for date in dates] for order in orders]
    )
    is_date = (readings != NO_TIME).any(axis=0)
    fitting = readings[(readings[:, is_date] != NO_TIME).all(axis=1)]
    if not len(fitting):
        commonest = readings[np.argmax((readings != NO_TIME).sum(axis=1))]
        batch.refuse(
            (is_date & (commonest == NO_TIME))[date_of_row],
            column,
            "has day and month in another order than the other rows",
            "Write them all one way, and give it as time_format.",
        )
    batch.refuse(
        (fitting != fitting[0]).any(axis=0)[date_of_row],
        column,
        "could be read two ways",
        f"A date such as 03/04/2026 could be March or April. {SET_THE_FORMAT}",
    )
    return fitting[0]


def _midnight(date: str, formats: tuple[str, ...]) -> int:
    """When this date begins, by the first of the formats that fits it; NO_TIME if none does."""
    spaced = re.sub(r"[-/., ]+", " ", date)
    for date_format in formats:
        with suppress(ValueError):
            since_1970 = datetime.strptime(spaced, date_format) - datetime(1970, 1, 1)
            return since_1970 // timedelta(microseconds=1)
    return NO_TIME
