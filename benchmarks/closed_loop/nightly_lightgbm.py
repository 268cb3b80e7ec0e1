"""The peers: LightGBM with `position`, retrained on all days so far and deployed every night with no gate."""

from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd

from benchmarks.closed_loop.sites import Day
from benchmarks.closed_loop.traffic import Traffic
from benchmarks.site_peers import RATES
from ulter.arrays import Array

ROUNDS = 40
HALF_LIFE_DAYS = 8
PRIOR_EXPOSURE = 2  # in impressions at the top


class ClickRates:
    """Fading sums of clicks and exposure for each key. Exposure is by the true curve, which costs the peer no swaps."""

    def __init__(self) -> None:
        self.sums = pd.DataFrame({"clicks": [], "exposure": []}, index=pd.Index([], dtype=np.int64))

    def add_day(self, keys: Array, clicks: Array, curve: Array) -> None:
        exposure = np.broadcast_to(curve, keys.shape)
        rows = pd.DataFrame({"clicks": clicks.ravel().astype(float), "exposure": exposure.ravel()})
        faded = self.sums * 0.5 ** (1 / HALF_LIFE_DAYS)
        self.sums = faded.add(rows.groupby(keys.ravel()).sum(), fill_value=0)

    def features(self, keys: Array) -> list[Array]:
        """The shrunk click rate, its distance from the mean of the query's candidates, and the exposure."""
        sums = self.sums.reindex(keys.ravel(), fill_value=0)
        clicks = sums["clicks"].to_numpy().reshape(keys.shape)
        exposure = sums["exposure"].to_numpy().reshape(keys.shape)
        usual_rate = self.sums["clicks"].sum() / max(self.sums["exposure"].sum(), 1)
        rate = (clicks + PRIOR_EXPOSURE * usual_rate) / (exposure + PRIOR_EXPOSURE)
        return [rate, rate - rate.mean(axis=1, keepdims=True), exposure]


class Examples(NamedTuple):
    """Pages to learn from. Each array has a row for each page."""

    features: Array
    clicks: Array
    repeats: Array


class NightlyLightGBM:
    """It ranks every candidate, from its features and its rank in the first stage."""

    def __init__(self, leaves: int) -> None:
        self.leaves = leaves
        self.examples: list[Examples] = []
        self.booster: lightgbm.Booster | None = None

    def features(self, day: Day) -> Array:
        return np.dstack([day.features, day.ranks]).astype(np.float32)

    def serve(self, traffic: Traffic) -> Array:
        features = self.features(traffic.day)
        order = traffic.day.order
        if self.booster is not None:
            flat_scores = self.booster.predict(features.reshape(order.size, -1), num_threads=1)
            scores = np.reshape(flat_scores, order.shape)
            order = np.lexsort((traffic.day.ranks, -scores))
        shown = order[traffic.queries, : len(traffic.curve)]
        self.examples.append(_examples(features, traffic.queries, shown, traffic.clicks(shown)))
        return shown

    def night(self) -> None:
        features, clicks, repeats = map(np.concatenate, zip(*self.examples, strict=True))
        pages, shown = clicks.shape
        parameters = {
            "objective": "lambdarank",
            "num_leaves": self.leaves,
            "learning_rate": RATES[self.leaves],
            "max_bin": 63,
            "bin_construct_sample_cnt": 20_000,
            "force_col_wise": True,
            "num_threads": 1,
            "verbosity": -1,
        }
        data = lightgbm.Dataset(
            features.reshape(clicks.size, -1),
            clicks.ravel().astype(np.float32),
            weight=np.repeat(repeats, shown),
            group=np.full(pages, shown),
            position=np.tile(np.arange(shown), pages),
            params=parameters,
        )
        self.booster = lightgbm.train(parameters, data, ROUNDS)

    def status(self) -> dict[str, object]:
        return {"leaves": self.leaves}


class NightlyLightGBMWithRates(NightlyLightGBM):
    """It also has click rates from earlier days: of each result under its query, and of each product overall."""

    def __init__(self, leaves: int) -> None:
        super().__init__(leaves)
        self.by_query = ClickRates()
        self.by_product = ClickRates()

    def features(self, day: Day) -> Array:
        rates = self.by_query.features(_pair_keys(day)) + self.by_product.features(day.doc_ids)
        return np.dstack([super().features(day), *rates]).astype(np.float32)

    def serve(self, traffic: Traffic) -> Array:
        shown = super().serve(traffic)
        clicks = traffic.clicks(shown)
        cells = traffic.queries[:, None], shown
        self.by_query.add_day(_pair_keys(traffic.day)[cells], clicks, traffic.curve)
        self.by_product.add_day(traffic.day.doc_ids[cells], clicks, traffic.curve)
        return shown


def _pair_keys(day: Day) -> Array:
    """One number for each pair of a query and a result."""
    queries = len(day.doc_ids)
    return day.doc_ids * queries + np.arange(queries)[:, None]


def _examples(features: Array, queries: Array, shown: Array, clicks: Array) -> Examples:
    """A page with no click has no gradient. A query's pages with the same clicks become one page with a weight."""
    clicked = np.flatnonzero(clicks.any(axis=1))
    outcomes = np.column_stack([queries, clicks])[clicked]
    _, firsts, repeats = np.unique(outcomes, axis=0, return_index=True, return_counts=True)
    pages = clicked[firsts]
    return Examples(features[queries[pages, None], shown[pages]], clicks[pages], repeats)


PEERS = {"lightgbm": NightlyLightGBM, "lightgbm-rates": NightlyLightGBMWithRates}
