"""The pages, labels and values of the record that are unlike the site's own traffic.

`pages` is a frame with a row for each page of the whole record.
"""

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.sources.record_fields import STRAY_SHARE, fewest_pages

COPIED = "copies of another page"
RETRIED = "served again under one id"
TOO_LONG = "on pages far longer than the rest"
TIMES_USUAL_LENGTH = 2
TIMES_USUAL_VALUE = 100


def stray_pages(pages: pd.DataFrame) -> dict[str, Array]:
    """By reason, the pages to set aside. No page has two reasons."""
    copied = pages.duplicated(["key", "time", "served_at"]).to_numpy()
    oldest_first = pages[~copied].sort_values(["time", "served_at"])
    superseded = oldest_first.duplicated("key", keep="last")
    retried = superseded.reindex(pages.index, fill_value=False).to_numpy()
    counted = ~copied & ~retried

    def far_above_usual(column: str) -> Array:
        usual = np.quantile(pages[column][counted], 1 - STRAY_SHARE, method="higher")
        return pages[column].to_numpy() > TIMES_USUAL_LENGTH * usual

    # An explore slot stands for every result below the page, so there the whole list's length counts.
    too_long = far_above_usual("length") | (
        pages["explores"].to_numpy() & far_above_usual("candidates")
    )
    return {COPIED: copied, RETRIED: retried, TOO_LONG: too_long & counted}


def stray_labels(pages: pd.DataFrame, kept: Array) -> dict[str, Array]:
    """By column, the kept pages on which it is read as missing.

    Each device gets a curve and a guard of its own, and a model that has seen any query asks callers for one.
    """
    rare_device = rare_labels(pages["device"].to_numpy(), pages["has_device"].to_numpy(), kept)
    has_query = kept & pages["has_query"].to_numpy()
    queries_are_rare = has_query.sum() < STRAY_SHARE * kept.sum()
    return {"device": rare_device, "query_id": has_query & queries_are_rare}


def rare_labels(labels: Array, has_label: Array, kept: Array) -> Array:
    """The kept pages whose label too few others share."""
    codes, distinct = pd.factorize(labels)
    pages_with_label = np.bincount(codes[kept], minlength=len(distinct))
    return kept & has_label & (pages_with_label[codes] < fewest_pages(int(kept.sum())))


def with_usual_values(values: Array) -> Array:
    """A conversion value that is too large to be an order becomes that of a large order. NaN is a missing one."""
    positive = values[values > 0]
    if not len(positive):
        return values
    large = np.quantile(positive, 1 - STRAY_SHARE, method="lower")
    return np.where(values > TIMES_USUAL_VALUE * large, large, values)
