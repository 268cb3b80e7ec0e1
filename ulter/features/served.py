"""Which of a log's features `ulter serve` is sent or can look up. It can give a model no others."""

from ulter.logs.feature_tables import REQUEST_KEYS
from ulter.logs.log import ClickLog
from ulter.sources.record_fields import STRAY_SHARE
from ulter.sources.schema import normalise


def unsent_features(log: ClickLog) -> list[str]:
    """Those that no request has, and no table of the catalogue. None, if no record speaks for the callers."""
    if not _record_speaks_for_callers(log):
        return []
    available = log.recorded_features | _in_catalogue(log)
    return [name for name in log.feature_names if normalise(name) not in available]


def trial_features(log: ClickLog) -> list[str]:
    """Those that only a handful of recorded pages have, beside the team's own log."""
    if _record_speaks_for_callers(log):
        return []
    only_recorded = log.recorded_features - log.own_features
    return [name for name in log.feature_names if normalise(name) in only_recorded]


def _in_catalogue(log: ClickLog) -> set[str]:
    """The normalised names of the features in the tables whose keys a request has."""
    tables = [own for own in log.candidates.tables if REQUEST_KEYS.issuperset(own.key_columns)]
    return {normalise(name) for table in tables for name in table.feature_names}


def _record_speaks_for_callers(log: ClickLog) -> bool:
    """In a smaller record, one request would be enough to make a field usual."""
    pages = int(log["recorded"].sum()) if "recorded" in log else 0
    return pages > min(1 / STRAY_SHARE, log.impressions / 2)
