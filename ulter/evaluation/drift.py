"""How a log differs from the one that the champion was trained on."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from ulter.arrays import Array
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

SAMPLE_CELLS = 2_000_000
NOTABLE_CHANGE = 0.2  # of a rate, or in the population stability index of a feature


@dataclass(frozen=True)
class Drift:
    name: str
    before: float | None
    now: float | None
    size: float  # a relative change; for a feature, its population stability index

    @property
    def notable(self) -> bool:
        return abs(self.size) >= NOTABLE_CHANGE


def _shown_features(log: ClickLog) -> Array:
    rows = log.sample(SAMPLE_CELLS // max(len(log.feature_names), 20)).all_rows()
    return log.candidates.features[log.item_candidate[rows.item]]


def _shares(values: Array, edges: list[float]) -> Array:
    """The share of values in each bin, and last the missing ones."""
    bins = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))
    return np.bincount(bins, minlength=len(edges) + 2) / len(values)


def _rates(log: ClickLog) -> dict[str, float]:
    rates = {"Clicks an impression": log.clicks / log.impressions}
    if "time" in log and np.ptp(log["time"]):
        rates["Impressions a day"] = float(log.impressions * DAY / np.ptp(log["time"]))
    return rates


def profile(log: ClickLog) -> dict[str, Any]:
    """What a later run needs to know about this log; it holds no row and no id."""
    features = {}
    for name, values in zip(log.feature_names, _shown_features(log).T, strict=True):
        known = values[~np.isnan(values)]
        edges = np.unique(np.quantile(known, np.arange(1, 10) / 10, method="lower")).tolist() if len(known) else []
        features[name] = {
            "edges": edges,
            "shares": _shares(values, edges).tolist(),
            "median": _median(log, name, values),
        }
    return {"rates": _rates(log), "features": features}


def _median(log: ClickLog, name: str, values: Array) -> float | None:
    return None if name in log.candidates.levels or np.isnan(values).all() else float(np.nanmedian(values))


def drift(log: ClickLog, before: dict[str, Any]) -> list[Drift]:
    """The rates first, then the features from the most changed."""
    rates = [
        Drift(name, then, now, now / then - 1)
        for name, now in _rates(log).items()
        if (then := before["rates"].get(name))
    ]
    features = []
    for name, values in zip(log.feature_names, _shown_features(log).T, strict=True):
        if stored := before["features"].get(name):
            then, now = np.array(stored["shares"]) + 1e-4, _shares(values, stored["edges"]) + 1e-4
            features.append(
                Drift(
                    f"Feature {name} (median)",
                    stored["median"],
                    _median(log, name, values),
                    float((now - then) @ np.log(now / then)),
                )
            )
    return rates + sorted(features, key=lambda change: -change.size)
