"""`read_log`: from paths or frames to a ClickLog."""

import tempfile
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ulter.arrays import Scratch
from ulter.errors import SettingsError
from ulter.logs.assemble import assemble
from ulter.logs.feature_tables import feature_pieces
from ulter.logs.log import ClickLog
from ulter.logs.pieces import click_pieces
from ulter.sources.events.two_tables import join_tables
from ulter.sources.formats import as_tables
from ulter.sources.log_format import LogFormat, Tables, WorkFolder
from ulter.sources.remote import fetch, is_address, is_object_store
from ulter.sources.schema import ReadOptions, normalise
from ulter.sources.tables.batches import Source, name_of, sources_of


def read_files(
    files: Tables, log_format: LogFormat = as_tables, *, whole: bool = False
) -> ClickLog:
    """Unless these are the `whole` of what the settings describe, a setting may name something in other files."""
    with tempfile.TemporaryDirectory(prefix="ulter-") as folder:
        tables = log_format(files, WorkFolder(Path(folder)))
        clicks = [
            piece for source in tables.clicks for piece in click_pieces(source, tables.options)
        ]
        features = [
            piece for source in tables.features for piece in feature_pieces(source, tables.options)
        ]
    return assemble(
        clicks,
        features,
        tables.options,
        source=name_of(files.clicks),
        scratch=Scratch(),
        accounting=tables.accounting,
        record=tables.record,
        whole=whole,
    ).checked()


def read_log(
    clicks: Any,
    features: Any = None,
    *,
    click_events: Any = None,
    query: str | None = None,
    columns: Mapping[str, str | Sequence[str]] | None = None,
    values: Mapping[str, Mapping[Any, Any]] | None = None,
    feature_columns: Sequence[str] = (),
    categorical: Sequence[str] = (),
    segments: Sequence[str] | None = None,
    position_base: int | Mapping[str, int] | None = None,
    intervention: str | None = None,
    format: str = "table",
    click_actions: Sequence[str] = ("click",),
    conversion_actions: Sequence[str] = ("purchase",),
    encoding: str = "utf-8",
    time_format: str | None = None,
    where: Mapping[str, Any] | None = None,
    padding: Sequence[Any] = (),
    list_separator: str | None = None,
) -> ClickLog:
    """Read and check a click log.

    Args:
        clicks, features: a path, a folder, a pandas or Polars frame, or a list of those; or an address, such as
            s3://bucket/clicks.
        query: the SQL for the click table, if `clicks` is a database's address.
        click_events: a table of clicks, if `clicks` lists only what was shown.
        columns: our column name to theirs, such as {"doc_id": "sku"}. An id may have a list of columns.
        values: for one of our columns, their value to ours: {"intervention": {1: "shuffle"}}.
        feature_columns: names or globs of the log's own columns that are features.
        categorical: names or globs of the features that hold categories.
        segments: layout columns to keep beside device and ranker. By default, every column with
            at most 32 values and one value an impression. Such fields of a recorded `context` are always kept.
        position_base: 0 or 1, or file patterns to those. By default a file with a 0 counts from 0.
        intervention: the design of every impression in a log that has no such column.
        format: "table", "lists", "ubi", "metarank", "ga4", "algolia", or "joined" for impression files beside
            click files.
        click_actions, conversion_actions: the event names that mean those, in event formats.
        encoding: of every text file, such as "cp1252" or "utf-16" from Excel.
        time_format: strptime's codes for times that could be read two ways, such as "%d/%m/%Y %H:%M".
        where: a column or a field, to the value or the values that a row must have.
        padding: the ids that only fill up short lists.
        list_separator: what parts the values of a list that is written as text.
    """
    options = ReadOptions(
        columns=columns or {},
        values=values or {},
        feature_columns=feature_columns,
        categorical=categorical,
        segments=segments,
        position_base=position_base,
        intervention=intervention,
        format=format,
        click_actions=click_actions,
        conversion_actions=conversion_actions,
        encoding=encoding,
        time_format=time_format,
        where=where or {},
        padding=padding,
        list_separator=list_separator,
    )
    if click_events is not None and normalise(format) not in ("table", "joined"):
        raise SettingsError(
            f"click_events goes with a table of what was shown, not with format {format!r}."
        )
    if query and (not is_address(clicks) or is_object_store(clicks)):
        raise SettingsError("query goes with a database's address, such as postgresql://host/shop.")
    with tempfile.TemporaryDirectory(prefix="ulter-") as folder:

        def sources(given: Any, label: str, sql: str | None = None) -> list[Source]:
            if is_address(given):
                return fetch(given, sql, Path(tempfile.mkdtemp(dir=folder)))
            return sources_of(given, label)

        files = Tables(sources(clicks, "clicks", query), sources(features, "features"), options)
        joined = partial(join_tables, sources(click_events, "click events"))
        return read_files(files, as_tables if click_events is None else joined, whole=True)
