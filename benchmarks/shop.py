"""A simulated shop whose visitors differ from ulter's click model in ordinary ways. Its true clicks are known exactly.

Arrays have a row for each query, and a column for each result in the first stage's order.
"""

from dataclasses import dataclass

import numpy as np
import pandas as pd
from scipy.optimize import brentq
from scipy.special import expit

import ulter
from ulter.arrays import Array
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker

START = pd.Timestamp("2026-05-04", tz="UTC")
VISITORS = 50_000


@dataclass(frozen=True)
class Visitors:
    """How people look at a page.

    Attributes:
        fall: position k is seen with the chance k ** -fall.
        leaving: the share of clicks that end the visit.
        one_click: whether the results compete for at most one click.
        trust: the chance that a poor result at the top is clicked all the same.
    """

    fall: float = 1.0
    leaving: float = 0.0
    one_click: bool = False
    trust: float = 0.0


class Shop:
    """`error` is the first stage's, in standard deviations of quality: 0.4 is a very good one, and 2 a weak one."""

    def __init__(
        self, seed: int, visitors: Visitors | None = None, *, error: float = 1.0, queries: int = 250, results: int = 10
    ) -> None:
        self.rng = np.random.default_rng(seed)
        self.visitors = visitors or Visitors()
        self.shape = (queries, results)
        popularity = 1 / (2 + np.arange(queries)) ** 0.8
        self.traffic = popularity / popularity.sum()

        match, rating, unlogged, unrelated = self.rng.standard_normal((4, *self.shape))
        quality = 0.65 * match + 0.45 * rating + 0.6 * unlogged
        order = np.argsort(-quality - error * self.rng.standard_normal(self.shape), axis=1)
        features = {"match": match, "rating": rating, "unrelated": unrelated}
        self.features = {name: np.take_along_axis(values, order, axis=1) for name, values in features.items()}
        self.appeal = expit(0.85 * np.take_along_axis(quality, order, axis=1) - 1.4)
        self.fall = np.full(self.shape, self.visitors.fall)
        self.first_stage = np.tile(np.arange(results), (queries, 1))

    def add_pictures(self, share: float = 0.2, *, logged: bool = False) -> None:
        """Some results catch the eye far down the page, so they gain little from a higher place."""
        has_picture = self.rng.random(self.shape) < share
        self.fall = np.where(has_picture, 0.35, 1.15)
        if logged:
            self.features["picture"] = has_picture.astype(float)

    def _wanted(self, query: Array, order: Array) -> Array:
        """For each slot, the chance of a click by someone who is still there."""
        position = np.arange(1, order.shape[1] + 1)
        appeal = np.take_along_axis(self.appeal[query], order, axis=1)
        seen = position ** -np.take_along_axis(self.fall[query], order, axis=1)
        wanted = seen * (appeal + (1 - appeal) * self.visitors.trust / position)
        if self.visitors.one_click:
            odds = 2.5 * seen * appeal / (1 - appeal)
            return odds / (1 + odds.sum(axis=1, keepdims=True))
        return wanted

    def click_chances(self, order: Array) -> Array:
        """For each query, the chance of a click in each slot of this order."""
        wanted = self._wanted(np.arange(len(order)), order)
        stays = 1 - self.visitors.leaving * wanted
        still_there = np.cumprod(stays, axis=1) / stays
        return wanted * still_there

    def _clicks(self, query: Array, order: Array) -> Array:
        wanted = self._wanted(query, order)
        if self.visitors.one_click:
            passed = np.cumsum(wanted, axis=1) < self.rng.random((len(query), 1))
            return np.arange(order.shape[1]) == passed.sum(axis=1, keepdims=True)
        clicked = self.rng.random(order.shape) < wanted
        leaves = clicked & (self.rng.random(order.shape) < self.visitors.leaving)
        left_before = np.cumsum(leaves, axis=1) - leaves > 0
        return clicked & ~left_before

    def browse(
        self,
        pages: int = 15_000,
        *,
        first_day: float = 0,
        days: float = 20,
        swapped: float = 0.1,
        live: Array | None = None,
    ) -> pd.DataFrame:
        """A click table. `live` is each query's order if a model has replaced the first stage's."""
        queries, results = self.shape
        query = self.rng.choice(queries, pages, p=self.traffic)
        intended = (self.first_stage if live is None else live)[query]
        is_swapped = self.rng.random(pages) < swapped
        partner = np.where(is_swapped, self.rng.integers(results, size=pages), 0)
        original = np.tile(np.arange(results), (pages, 1))
        original[np.arange(pages), partner] = 0
        original[:, 0] = partner
        order = np.take_along_axis(intended, original, axis=1)

        day = first_day + days * np.sort(self.rng.random(pages))
        page = np.arange(pages).repeat(results)
        return pd.DataFrame(
            {
                "impression_id": round(first_day * 10**7) + page,
                "timestamp": (START + pd.to_timedelta(np.round(day * 86_400), unit="s"))[page],
                "query_id": query[page],
                "user_id": self.rng.integers(1, VISITORS, pages)[page],
                "intervention": np.where(is_swapped, "swap", "none")[page],
                "doc_id": (query[:, None] * results + order).ravel(),
                "position": np.tile(np.arange(1, results + 1), pages),
                "original_position": original.ravel() + 1,
                "first_stage_position": order.ravel() + 1,
                "click": self._clicks(query, order).ravel().astype(int),
            }
        )

    def with_faked_clicks(self, clicks: pd.DataFrame, share: float = 0.03) -> pd.DataFrame:
        """In this share of all searches, a fresh id clicks only one seller's result, low on a busy query's page."""
        sellers_rank = self.rng.integers(7, self.shape[1] + 1, self.shape[0])
        pages = clicks.drop_duplicates("impression_id")
        on_busy_queries = pages.loc[pages["query_id"] < 25, "impression_id"]
        faked = self.rng.choice(on_busy_queries, round(share * len(pages)), replace=False)
        is_faked = clicks["impression_id"].isin(faked)
        is_sellers = clicks["first_stage_position"] == sellers_rank[clicks["query_id"]]
        return clicks.assign(
            click=np.where(is_faked, is_sellers, clicks["click"]),
            user_id=np.where(is_faked, VISITORS + clicks["impression_id"], clicks["user_id"]),
        )

    def browse_into_a_sale(self, days: int = 3, pages_a_day: int = 500, times_the_traffic: int = 6) -> pd.DataFrame:
        """Three weeks that end with a busy sale on a fifth of the results. Their appeal then goes back to usual."""
        usual_days, usual_appeal = 21 - days, self.appeal
        before = self.browse(usual_days * pages_a_day, days=usual_days)
        on_sale = self.rng.random(self.shape) < 0.2
        self.appeal = np.where(on_sale, 1 - 0.68 * (1 - usual_appeal), usual_appeal)
        during = self.browse(days * pages_a_day * times_the_traffic, first_day=usual_days, days=days)
        self.appeal = usual_appeal
        return pd.concat([before, during], ignore_index=True)

    def feature_table(self) -> pd.DataFrame:
        doc = np.arange(self.first_stage.size)
        columns = {name: values.ravel() for name, values in self.features.items()}
        return pd.DataFrame({"query_id": doc // self.shape[1], "doc_id": doc, **columns})

    def read(self, clicks: pd.DataFrame) -> ClickLog:
        return ulter.read_log(clicks, self.feature_table(), segments=[])

    def order_of(self, model: Ranker) -> Array:
        """Each query's order, as the service would give it."""
        rows = self.feature_table().assign(first_stage_position=self.first_stage.ravel() + 1)
        return np.argsort(-model.predict(rows).reshape(self.shape), axis=1, kind="stable")

    def scores_of_an_equal_ranker(self) -> Array:
        """By doc_id: appeal, with as much noise as makes its true DCG@10 that of the first stage."""
        noise = self.rng.standard_normal(self.shape)
        discount = 1 / np.log2(2 + np.arange(self.shape[1]))

        def lead(size: float) -> float:
            order = np.argsort(-self.appeal - size * noise, axis=1)
            return float(self.traffic @ (np.take_along_axis(self.appeal, order, axis=1) - self.appeal) @ discount)

        return (self.appeal + brentq(lead, 0, 10) * noise).ravel()

    def gain_by_query(self, order: Array) -> Array:
        """True clicks a page under this order, minus those under the first stage's."""
        return self.click_chances(order).sum(axis=1) - self.click_chances(self.first_stage).sum(axis=1)

    def true_gain(self, order: Array) -> float:
        """In clicks, as a share of the first stage's."""
        usual = self.traffic @ self.click_chances(self.first_stage).sum(axis=1)
        return float(self.traffic @ self.gain_by_query(order) / usual)
