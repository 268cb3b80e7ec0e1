"""What real sites do to a click table: features logged with each impression, bots, wrong clocks and leaks."""

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.sources.letor import Judgments


def with_logged_features(
    table: pd.DataFrame, corpus: Judgments, *, jitter: float = 0.1, seed: int = 0
) -> pd.DataFrame:
    """The corpus's features as columns, a little different on every row, as stock and recency are."""
    values = corpus.features[rows_in(corpus, table)]
    noise = np.random.default_rng([seed, 4]).normal(size=values.shape)
    values = values + jitter * np.nanstd(corpus.features, axis=0) * noise
    features = pd.DataFrame(values.astype(np.float32), table.index, corpus.names)
    return pd.concat([table, features], axis=1)


def rows_in(corpus: Judgments, table: pd.DataFrame) -> Array:
    """For each row of the table, its row in the corpus."""
    index = pd.MultiIndex.from_arrays([corpus.query_ids[corpus.query], corpus.doc_ids])
    return index.get_indexer(pd.MultiIndex.from_frame(table[["query_id", "doc_id"]]))


def with_bots(
    table: pd.DataFrame, share: float, chance: Array | float = 1.0, *, ids: int = 1, seed: int = 0
) -> pd.DataFrame:
    """Give a `share` of the impressions to `ids` users, who click each row with its `chance` wherever it stands."""
    impression, taken = _some_impressions(table, share, [seed, 6])
    rng = np.random.default_rng([seed, 5])
    bot_clicks = (rng.random(len(table)) < chance).astype(table["click"].dtype)
    bot_ids = np.char.add("bot", (impression % ids).astype(str))
    no_users = pd.Series(None, table.index, "str")
    users = table["user_id"].astype(str) if "user_id" in table else no_users
    clicks = table["click"].mask(taken, bot_clicks)
    return table.assign(click=clicks, user_id=users.mask(taken, bot_ids))


def with_faked_searches(
    table: pd.DataFrame, share: float, targets: Array, *, ids: int | None = None, seed: int = 0
) -> pd.DataFrame:
    """Give a `share` of the impressions that show a row of `targets` to fresh ids, who click only that row.

    Each has an id of its own, unless they share so many `ids`.
    """
    impression, taken = _some_impressions(table, share, [seed, 8])
    taken &= np.bincount(impression, targets)[impression] > 0
    fresh_ids = np.char.add("fresh", (impression % (ids or len(table))).astype(str))
    clicks = table["click"].mask(taken, targets.astype(table["click"].dtype))
    return table.assign(click=clicks, user_id=table["user_id"].astype(str).mask(taken, fresh_ids))


def with_wrong_clocks(
    table: pd.DataFrame, share: float, days: float = 365, *, seed: int = 0
) -> pd.DataFrame:
    """Move a `share` of the impressions by so many days."""
    _, wrong = _some_impressions(table, share, [seed, 7])
    times = table["timestamp"]
    moved = times + np.timedelta64(round(days * 86_400), "s")
    return table.assign(timestamp=times.mask(wrong, moved))


def with_outcome(table: pd.DataFrame, name: str, share: float, *, seed: int = 0) -> pd.DataFrame:
    """A column that is 1 after a `share` of the clicks, as add-to-cart is."""
    follows = np.random.default_rng([seed, 8]).random(len(table)) < share
    changed = table.copy()
    changed[name] = table["click"].where(follows, 0)
    return changed


def with_changed_column(
    table: pd.DataFrame, name: str, new_name: str | None, latest: float
) -> pd.DataFrame:
    """In the `latest` share of the rows, the column goes by `new_name`, or is gone."""
    late = table["timestamp"] >= table["timestamp"].quantile(1 - latest)
    changed = table.copy()
    changed[name] = table[name].mask(late)
    if new_name:
        changed[new_name] = table[name].where(late)
    return changed


def _some_impressions(table: pd.DataFrame, share: float, seed: list[int]) -> tuple[Array, Array]:
    """For each row, the number of its impression, and whether that was drawn."""
    impression, ids = pd.factorize(table["impression_id"])
    is_drawn = np.random.default_rng(seed).random(len(ids)) < share
    return impression, is_drawn[impression]
