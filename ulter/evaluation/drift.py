"""How a log differs from the one that the champion was trained on."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ulter.arrays import Array
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

SAMPLE_CELLS = 2_000_000  # rows x features
FEWEST_COLUMNS = 20  # a log with fewer features is sampled as if it had these
BINS = 10
EMPTY_BIN = 1e-4  # added to each share, so that its log is finite
NOTABLE_CHANGE = 0.2  # of a rate, or in the population stability index of a feature


class FeatureProfile(TypedDict):
    edges: list[float]
    shares: list[float]  # of each bin, and last of the missing values
    median: float | None


class Profile(TypedDict):
    """It is stored as JSON with each version."""

    rates: dict[str, float]
    features: dict[str, FeatureProfile]


@dataclass(frozen=True)
class Drift:
    name: str
    before: float | None
    now: float | None
    size: float  # a relative change; for a feature, its population stability index
    is_rate: bool = False

    @property
    def notable(self) -> bool:
        return abs(self.size) >= NOTABLE_CHANGE


def _shown_features(log: ClickLog) -> tuple[Array, Array]:
    """A sample of (features, rows), and each row's weight."""
    log = log.sample(SAMPLE_CELLS // max(len(log.feature_names), FEWEST_COLUMNS))
    rows = log.rows()
    return log.features_of(rows.candidate).T, log.weights[rows.impression].astype(float)


def _shares(values: Array, weight: Array, edges: list[float]) -> Array:
    """The share of values in each bin, and last the missing ones."""
    bins = np.where(np.isnan(values), len(edges) + 1, np.searchsorted(edges, values))
    return np.bincount(bins, weight, len(edges) + 2) / weight.sum()


def _rates(log: ClickLog) -> dict[str, float]:
    rates = {
        "Clicks an impression": float(np.average(log["clicks"], weights=log.weights.astype(float)))
    }
    if "time" in log and np.ptp(log["time"]):
        rates["Impressions a day"] = float(log.weights.sum(dtype=float) * DAY / np.ptp(log["time"]))
    return rates


def profile(log: ClickLog) -> Profile:
    """What a later run needs to know about this log; it holds no row and no id."""
    features: dict[str, FeatureProfile] = {}
    shown, weight = _shown_features(log)
    for name, values in zip(log.feature_names, shown, strict=True):
        known = values[~np.isnan(values)]
        edges = (
            np.unique(np.quantile(known, np.arange(1, BINS) / BINS, method="lower")).tolist()
            if len(known)
            else []
        )
        features[name] = {
            "edges": edges,
            "shares": _shares(values, weight, edges).tolist(),
            "median": _median(log, name, values),
        }
    return {"rates": _rates(log), "features": features}


def _median(log: ClickLog, name: str, values: Array) -> float | None:
    return (
        None
        if name in log.candidates.levels or np.isnan(values).all()
        else float(np.nanmedian(values))
    )


def drift(log: ClickLog, before: Profile) -> list[Drift]:
    """The rates first, then the features from the most changed."""
    rates = [
        Drift(name, then, now, now / then - 1, is_rate=True)
        for name, now in _rates(log).items()
        if (then := before["rates"].get(name))
    ]
    features = []
    shown, weight = _shown_features(log)
    for name, values in zip(log.feature_names, shown, strict=True):
        if stored := before["features"].get(name):
            then = np.array(stored["shares"]) + EMPTY_BIN
            now = _shares(values, weight, stored["edges"]) + EMPTY_BIN
            features.append(
                Drift(
                    f"Feature {name} (median)",
                    stored["median"],
                    _median(log, name, values),
                    float((now - then) @ np.log(now / then)),
                )
            )
    return rates + sorted(features, key=lambda change: -change.size)
