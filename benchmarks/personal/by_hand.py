"""What a relevance engineer would build without ulter: features from each visitor's earlier pages, and LightGBM."""

from collections.abc import Sequence

import lightgbm
import numpy as np
import pandas as pd

from ulter.arrays import Array

LEAVES = (7, 31)
SHRINKAGE = 2.0  # in expected clicks


def with_features(
    rows: pd.DataFrame, owners: Sequence[str], categories: Sequence[str], numbers: Sequence[str], looked_at: Array
) -> pd.DataFrame:
    """`rows` are in the order of time and position. Only the features are returned, each from earlier pages alone."""
    exposure = looked_at[rows["position"].to_numpy() - 1]
    rows = rows.assign(expected=exposure * rows["click"].sum() / exposure.sum(), shown=1.0)
    features = {}
    for name, keys in {"item": ["doc_id"], "query_item": ["query_id", "doc_id"]}.items():
        if set(keys) <= set(rows):
            clicks, expected = _earlier_sums(rows, keys, ["click", "expected"]).T
            features[f"{name}_rate"] = (clicks + 5) / (expected + 5)
            features[f"{name}_expected"] = expected
    for owner in owners:
        shown, clicked = _earlier_sums(rows, [owner, "doc_id"], ["shown", "click"]).T
        features |= {f"{owner}_saw": shown, f"{owner}_clicked": clicked}
        all_clicks = _earlier_sums(rows, [owner], ["click"])[:, 0]
        features[f"{owner}_clicks"] = all_clicks
        for name in categories:
            by_value = rows[[owner, "timestamp", "click", "expected"]].assign(value=rows[name].str.split("|"))
            by_value = by_value.explode("value").dropna(subset="value")
            clicks, expected = _earlier_sums(by_value, [owner, "value"], ["click", "expected"]).T
            share = np.bincount(by_value.index, clicks, len(rows)) / np.maximum(all_clicks, 1)
            lift = np.bincount(by_value.index, (clicks - expected) / (expected + SHRINKAGE), len(rows))
            features |= {f"{owner}_share_{name}": share, f"{owner}_lift_{name}": lift}
        for name in numbers:
            value = rows[name].rank(pct=True)
            counted = rows.assign(total=(value * rows["click"]).fillna(0), count=value.notna() * rows["click"])
            total, count = _earlier_sums(counted, [owner], ["total", "count"]).T
            features[f"{owner}_distance_{name}"] = np.abs(value - total / np.where(count > 0, count, np.nan))
    return pd.DataFrame(features)


def _earlier_sums(rows: pd.DataFrame, keys: list[str], columns: list[str]) -> Array:
    """For each row, the sums over the rows with the same keys and an earlier timestamp."""
    at_once = rows.groupby([*keys, "timestamp"])[columns].sum()
    before = at_once.groupby(keys).cumsum() - at_once
    return rows[[*keys, "timestamp"]].join(before, on=[*keys, "timestamp"])[columns].to_numpy(float)


def lightgbm_scores(rows: pd.DataFrame, features: pd.DataFrame, is_later: Array) -> Array:
    """LambdaMART with `position`, for the later rows. Its leaves and rounds are chosen on the last of the others."""
    page = pd.factorize(rows["impression_id"])[0]
    is_validation = ~is_later & (page >= 0.8 * page[~is_later].max())

    def dataset(keep: Array) -> lightgbm.Dataset:
        sizes = np.unique(page[keep], return_counts=True)[1]
        return lightgbm.Dataset(features[keep], rows["click"][keep], group=sizes, position=rows["position"][keep])

    tried = {}
    for leaves in LEAVES:
        settings = {"objective": "lambdarank", "num_leaves": leaves, "learning_rate": 0.05, "min_data_in_leaf": 100}
        settings |= {"eval_at": 10, "verbosity": -1, "num_threads": 1}
        stopping = [lightgbm.early_stopping(50, verbose=False)]
        earlier = dataset(~is_later & ~is_validation)
        booster = lightgbm.train(settings, earlier, 600, [dataset(is_validation)], callbacks=stopping)
        tried[booster.best_score["valid_0"]["ndcg@10"]] = settings, booster.best_iteration
    settings, rounds = tried[max(tried)]
    return lightgbm.train(settings, dataset(~is_later), max(rounds, 50)).predict(features[is_later])
