"""The log formats, by the name that the setting `format` gives them."""

from dataclasses import replace

from ulter.errors import SettingsError
from ulter.sources.accounting import Accounting
from ulter.sources.events.algolia import ALGOLIA
from ulter.sources.events.ga4 import GA4
from ulter.sources.events.metarank import METARANK
from ulter.sources.events.two_tables import read_two_tables
from ulter.sources.events.ubi import UBI
from ulter.sources.lists import read_lists
from ulter.sources.log_format import LogFormat, Tables, WorkFolder
from ulter.sources.record import read_record
from ulter.sources.record_format import is_recorded
from ulter.sources.schema import normalise

FORMATS: dict[str, LogFormat] = {
    "table": lambda files, _: files,
    "joined": read_two_tables,
    "lists": read_lists,
    "ubi": UBI,
    "metarank": METARANK,
    "ga4": GA4,
    "algolia": ALGOLIA,
}
FORMATS_WITH_ITEMS = {"metarank": METARANK}  # whose events also describe the results


def as_tables(files: Tables, work: WorkFolder) -> Tables:
    """Read the team's files in the format that the settings name, and the service's record in its own."""
    return with_record(teams_tables(files, work), files, work)


def teams_tables(files: Tables, work: WorkFolder) -> Tables:
    """Those of all the files but the record's."""
    log_format = FORMATS.get(normalise(files.options.format))
    if log_format is None:
        raise SettingsError(
            f"format must be one of {', '.join(FORMATS)}, not {files.options.format!r}."
        )
    teams_own = [source for source in files.clicks if not is_recorded(source.name)]
    if len(teams_own) == len(files.clicks):
        return log_format(files, work)
    own = replace(files, clicks=teams_own, record=Accounting(0))
    return log_format(own, work) if teams_own else own


def with_record(tables: Tables, files: Tables, work: WorkFolder) -> Tables:
    """The team's `tables`, and after them those of the record among the `files`."""
    recorded = [source for source in files.clicks if is_recorded(source.name)]
    if not recorded:
        return tables
    is_whole_log = len(recorded) == len(files.clicks)
    pages, accounting = read_record(recorded, files.options, work, is_whole_log=is_whole_log)
    return replace(tables, clicks=[*tables.clicks, *pages], record=accounting)
