"""A simulated shop whose visitors have tastes, and whose sessions have an aim. Its true clicks are known exactly.

A request holds only ids and a match score. All else is in the catalogue, or hidden.
"""

import numpy as np
import pandas as pd
from scipy.special import expit

import ulter
from ulter.arrays import Array
from ulter.logs.log import ClickLog

START = pd.Timestamp("2026-05-04", tz="UTC")
CATEGORIES = ["brand", "colour", "tags"]
BRANDS, COLOURS, TAGS = 40, 6, 20


class TasteShop:
    """`taste` scales all that is personal, and 0 leaves none of it."""

    def __init__(
        self,
        seed: int,
        taste: float = 1.0,
        *,
        users: int = 4000,
        items: int = 2000,
        queries: int = 150,
        shown: int = 20,
    ) -> None:
        rng = self.rng = np.random.default_rng(seed)
        self.taste = taste
        self.shown = shown
        self.brand = rng.choice(BRANDS, items, p=_popularity(BRANDS, 0.9))
        self.colour = rng.integers(COLOURS, size=items)
        self.tags = np.argsort(rng.random((items, TAGS)), axis=1)[:, :3]
        self.log_price, self.rating, hidden = rng.standard_normal((3, items))
        quality = (
            0.3 * self.rating - 0.15 * self.log_price + 0.35 * hidden + 0.2 * rng.standard_normal(BRANDS)[self.brand]
        )

        candidates = np.array([rng.choice(items, shown, replace=False) for _ in range(queries)])
        match = rng.standard_normal(candidates.shape)
        first_stage = np.argsort(-match, axis=1)
        self.candidates = np.take_along_axis(candidates, first_stage, axis=1)
        self.match = np.take_along_axis(match, first_stage, axis=1)
        self.worth = 0.45 * self.match + quality[self.candidates] + 0.25 * rng.standard_normal(match.shape) - 2.2
        self.looked_at = np.arange(1, shown + 1) ** -0.7

        self.favourite_brands = rng.choice(BRANDS, (users, 2), p=_popularity(BRANDS, 0.9))
        self.favourite_tags = rng.integers(TAGS, size=(users, 2))
        self.budget = rng.standard_normal(users)

    def catalogue(self) -> pd.DataFrame:
        return pd.DataFrame(
            {
                "doc_id": [f"item-{item}" for item in range(len(self.brand))],
                "brand": [f"brand-{brand}" for brand in self.brand],
                "colour": [f"colour-{colour}" for colour in self.colour],
                "tags": ["|".join(f"tag-{tag}" for tag in own) for own in self.tags],
                "price": np.round(30 * np.exp(0.6 * self.log_price), 2),
                "rating": np.round(4 + 0.3 * self.rating, 2),
            }
        )

    def visits(self, sessions: int, days: float = 28) -> pd.DataFrame:
        """A row for each page, in the order of time. A quarter of the sessions have no user id."""
        rng = self.rng
        session = np.repeat(np.arange(sessions), rng.geometric(0.3, sessions))
        step = pd.Series(session).groupby(session).cumcount().to_numpy()
        seconds = np.round(days * 86_400 * rng.random(sessions))[session] + 90 * step
        user = rng.choice(len(self.budget), sessions, p=_popularity(len(self.budget), 0.5))
        pages = pd.DataFrame(
            {
                "timestamp": START + pd.to_timedelta(seconds, unit="s"),
                "user": user[session],
                "is_logged_in": (rng.random(sessions) < 0.75)[session],
                "session": session,
                "wanted_colour": rng.integers(COLOURS, size=sessions)[session],
                "query": rng.choice(len(self.candidates), len(session), p=_popularity(len(self.candidates), 0.8)),
            }
        )
        return pages.sort_values("timestamp", kind="stable", ignore_index=True)

    def appeal(self, visits: pd.DataFrame) -> Array:
        """(pages, results in the first stage's order): the chance of a click on a result that is looked at."""
        query, user = visits["query"].to_numpy(), visits["user"].to_numpy()
        items = self.candidates[query]
        is_favourite = (self.brand[items][..., None] == self.favourite_brands[user][:, None]).any(axis=2)
        liked_tags = (self.tags[items][..., None] == self.favourite_tags[user][:, None, None]).sum(axis=(2, 3))
        off_budget = np.abs(self.log_price[items] - self.budget[user][:, None])
        is_wanted = self.colour[items] == visits["wanted_colour"].to_numpy()[:, None]
        personal = 1.5 * is_favourite + 0.7 * liked_tags - 0.7 * (off_budget - 1) + 1.4 * is_wanted - 0.4
        return expit(self.worth[query] + self.taste * personal)

    def browse(self, visits: pd.DataFrame, swapped: float = 0.15, live: Array | None = None) -> pd.DataFrame:
        """The click table, with each row's true `appeal`. `live` is each page's order, if not the first stage's."""
        pages = len(visits)
        is_swapped = self.rng.random(pages) < swapped
        partner = np.where(is_swapped, self.rng.integers(self.shown, size=pages), 0)
        original = np.tile(np.arange(self.shown), (pages, 1))
        original[np.arange(pages), partner] = 0
        original[:, 0] = partner
        order = original if live is None else np.take_along_axis(live, original, axis=1)
        appeal = np.take_along_axis(self.appeal(visits), order, axis=1)
        query = visits["query"].to_numpy()[:, None]

        by_page = ids_of(visits).assign(intervention=np.where(is_swapped, "swap", "none"))
        return (
            by_page.loc[by_page.index.repeat(self.shown)]
            .reset_index(drop=True)
            .assign(
                doc_id=self.catalogue()["doc_id"].to_numpy()[self.candidates[query, order].ravel()],
                match=self.match[query, order].ravel(),
                position=np.tile(np.arange(1, self.shown + 1), pages),
                original_position=original.ravel() + 1,
                first_stage_position=order.ravel() + 1,
                click=(self.rng.random(appeal.shape) < self.looked_at * appeal).ravel().astype(int),
                appeal=appeal.ravel(),
            )
        )

    def read(self, clicks: pd.DataFrame) -> ClickLog:
        table = clicks.drop(columns="appeal")
        return ulter.read_log(table, self.catalogue(), feature_columns=["match"], categorical=CATEGORIES, segments=[])

    def results(self, query: int) -> list[dict[str, object]]:
        """What the site sends for this query."""
        pairs = zip(self.candidates[query].tolist(), self.match[query].tolist(), strict=True)
        return [{"doc_id": f"item-{item}", "match": match} for item, match in pairs]

    def true_clicks(self, clicks: pd.DataFrame, scores: Array) -> Array:
        """For each page of a click table, its expected clicks in the order of these scores."""
        order = np.argsort(-np.asarray(scores).reshape(-1, self.shown), axis=1, kind="stable")
        appeal = clicks["appeal"].to_numpy().reshape(-1, self.shown)
        return np.take_along_axis(appeal, order, axis=1) @ self.looked_at


def ids_of(visits: pd.DataFrame) -> pd.DataFrame:
    """What the site knows of each page."""
    return pd.DataFrame(
        {
            "impression_id": "page-" + visits.index.astype(str),
            "timestamp": visits["timestamp"],
            "query_id": "query-" + visits["query"].astype(str),
            "user_id": ("private-user-" + visits["user"].astype(str)).where(visits["is_logged_in"], "anonymous"),
            "session_id": "private-session-" + visits["session"].astype(str),
        }
    )


def _popularity(count: int, fall: float) -> Array:
    weights = (3.0 + np.arange(count)) ** -fall
    return weights / weights.sum()
