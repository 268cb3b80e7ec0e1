"""The log formats, by the name that the setting `format` gives them."""

from ulter.errors import SettingsError
from ulter.sources.events.metarank import METARANK
from ulter.sources.events.two_tables import read_two_tables
from ulter.sources.events.ubi import UBI
from ulter.sources.log_format import LogFormat, Shelf, Tables
from ulter.sources.schema import normalise

FORMATS: dict[str, LogFormat] = {
    "table": lambda files, _: files,
    "joined": read_two_tables,
    "ubi": UBI,
    "metarank": METARANK,
}


def as_tables(files: Tables, shelf: Shelf) -> Tables:
    if (log_format := FORMATS.get(normalise(files.options.format))) is None:
        raise SettingsError(f"format must be one of {', '.join(FORMATS)}, not {files.options.format!r}.")
    return log_format(files, shelf)
