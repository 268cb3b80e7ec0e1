"""Features that a log had, and has lost in its newest part; and those that never change."""

import numpy as np

from ulter.arrays import Array, blocks
from ulter.budget import CELL_BUDGET
from ulter.logs.log import ClickLog
from ulter.sources.schema import normalise

WINDOWS = (50, 200, 1000, 5000)  # of the newest impressions; a rare feature needs a long one
FEWEST_EXPECTED = 30  # impressions with a value, so that none at all is no accident
LEFT_OVER = 0.02  # of that: a few stale servers may still send the feature
SAMPLE_CELLS = CELL_BUDGET // 10  # rows x features


def lost_features(log: ClickLog) -> list[str]:
    """The features that earlier impressions have and the newest lack, as after a rename."""
    if not log.feature_names:
        return []
    if "time" not in log:
        return _absent_from_the_last_file(log)
    most_rows = SAMPLE_CELLS // len(log.feature_names)
    usual = _has_value(log.sample(most_rows)).mean(axis=0)
    affordable = max(most_rows * log.impressions // len(log), WINDOWS[0])
    count = min(WINDOWS[-1], log.impressions, affordable)
    latest = np.argpartition(-log["time"], count - 1)[:count]
    latest = latest[np.argsort(-log["time"][latest], kind="stable")]
    newest_first = _has_value(log.select(latest))
    lost = np.zeros(len(usual), bool)
    for window in WINDOWS:
        expected = usual * len(newest_first[:window])
        found = newest_first[:window].sum(axis=0)
        lost |= (expected >= FEWEST_EXPECTED) & (found <= LEFT_OVER * expected)
    return [name for name, is_lost in zip(log.feature_names, lost, strict=True) if is_lost]


def constant_features(log: ClickLog) -> list[str]:
    """Those with one value on every row. A model learns nothing from them, so it should not ask callers for them."""
    features = log.candidates.features
    columns = np.arange(len(log.feature_names))
    for rows in blocks(len(features), SAMPLE_CELLS // max(len(columns), 1)):
        columns = columns[(features[rows, columns] == features[0, columns]).all(axis=0)]
    return [log.feature_names[column] for column in columns]


def _has_value(log: ClickLog) -> Array:
    """(impressions, features): whether any result of the impression has that feature."""
    rows = log.rows()
    known = ~np.isnan(log.features_of(rows.candidate))
    starts = np.flatnonzero(np.diff(rows.impression, prepend=-1))
    return np.logical_or.reduceat(known, starts, axis=0)


def _absent_from_the_last_file(log: ClickLog) -> list[str]:
    """With no timestamps, the order of the files' names is all that tells which is newest."""
    by_file = log.features_by_file
    lost = set().union(*by_file) - by_file[-1]
    return [name for name in log.feature_names if normalise(name) in lost]
