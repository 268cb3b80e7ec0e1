"""How a log differs from the one that the champion was trained on."""

from dataclasses import dataclass
from typing import TypedDict

import numpy as np

from ulter.arrays import Array
from ulter.budget import CELL_BUDGET
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

SAMPLE_CELLS = CELL_BUDGET // 20  # rows x features
FEWEST_COLUMNS = 20  # a log with fewer features is sampled as if it had these
BINS = 10
EMPTY_BIN = 1e-4  # added to each share, so that its log is finite
NOTABLE_CHANGE = 0.2  # of a rate, or in the population stability index of a feature


class FeatureProfile(TypedDict):
    """One feature's distribution, as a histogram."""

    edges: list[float]
    shares: list[float]  # of each bin, and last of the missing values
    median: float | None


class Profile(TypedDict):
    """A log's rates and its features' distributions. It is stored as JSON with each version."""

    rates: dict[str, float]
    features: dict[str, FeatureProfile]


@dataclass(frozen=True)
class Drift:
    """How one rate or feature has changed since the champion was trained."""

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
    weight = log.weights[rows.impression].astype(float)
    return log.features_of(rows.candidate).T, weight


def _shares(values: Array, weight: Array, edges: list[float]) -> Array:
    """The share of values in each bin, and last the missing ones."""
    bins = np.searchsorted(edges, values)
    bins[np.isnan(values)] = len(edges) + 1
    return np.bincount(bins, weight, len(edges) + 2) / weight.sum()


def _rates(log: ClickLog) -> dict[str, float]:
    clicks = np.average(log["clicks"], weights=log.weights.astype(float))
    rates = {"Clicks an impression": float(clicks)}
    if "time" in log and np.ptp(log["time"]):
        impressions = log.weights.sum(dtype=float)
        rates["Impressions a day"] = float(impressions * DAY / np.ptp(log["time"]))
    return rates


def profile(log: ClickLog) -> Profile:
    """What a later run needs to know about this log; it holds no row and no id."""
    features: dict[str, FeatureProfile] = {}
    shown, weight = _shown_features(log)
    for name, values in zip(log.feature_names, shown, strict=True):
        known = values[~np.isnan(values)]
        edges = []
        if len(known):
            quantiles = np.quantile(known, np.arange(1, BINS) / BINS, method="lower")
            edges = np.unique(quantiles).tolist()
        features[name] = {
            "edges": edges,
            "shares": _shares(values, weight, edges).tolist(),
            "median": _median(log, name, values),
        }
    return {"rates": _rates(log), "features": features}


def _median(log: ClickLog, name: str, values: Array) -> float | None:
    if name in log.candidates.levels or np.isnan(values).all():
        return None
    return float(np.nanmedian(values))


def drift(log: ClickLog, before: Profile) -> list[Drift]:
    """The rates first, then the features from the most changed."""
    rates = []
    for name, rate in _rates(log).items():
        rate_before = before["rates"].get(name)
        if rate_before:
            rates.append(Drift(name, rate_before, rate, rate / rate_before - 1, is_rate=True))
    features = []
    shown, weight = _shown_features(log)
    for name, values in zip(log.feature_names, shown, strict=True):
        stored = before["features"].get(name)
        if stored:
            then = np.array(stored["shares"]) + EMPTY_BIN
            now = _shares(values, weight, stored["edges"]) + EMPTY_BIN
            stability_index = float((now - then) @ np.log(now / then))
            median = _median(log, name, values)
            features.append(
                Drift(f"Feature {name} (median)", stored["median"], median, stability_index)
            )
    return rates + sorted(features, key=lambda change: -change.size)
