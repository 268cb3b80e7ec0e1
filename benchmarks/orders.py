"""The simulated shop, with prices and orders. Its true revenue under any order is known exactly."""

import numpy as np
import pandas as pd
from scipy.special import expit, logit

from benchmarks.shop import Shop
from ulter.arrays import Array

DEAR_SHARE = 1 / 3  # of the products


class PricedShop(Shop):
    """Prices are log-normal, and a feature.

    Args:
        buying: the share of clicks that end in an order.
        thrift: how far a price that is higher by one deviation lowers the log odds of a click.
    """

    def __init__(self, seed: int, *, buying: float, thrift: float, error: float = 1.0) -> None:
        super().__init__(seed, error=error)
        dearness = self.rng.standard_normal(self.shape)
        self.price = self.features["price"] = np.round(40 * np.exp(dearness), 2)
        self.appeal = expit(logit(self.appeal) - thrift * dearness)
        self.buying = buying

    def sell(self, pages: int = 15_000, *, swapped: float = 0.1) -> pd.DataFrame:
        """A click table with every order that its clicks will ever bring."""
        table = self.browse(pages, swapped=swapped)
        is_bought = (table["click"] == 1) & (self.rng.random(len(table)) < self.buying)
        price = self.price.ravel()[table["doc_id"]]
        return table.assign(conversion=is_bought.astype(int), conversion_value=is_bought * price)

    def with_late_orders(self, table: pd.DataFrame, days_to_decide: float = 5) -> pd.DataFrame:
        """Dear products are bought this many days after the click on average, so the log lacks the latest."""
        is_dear = table["conversion_value"] > np.quantile(self.price, 1 - DEAR_SHARE)
        is_to_come = is_dear & (self.rng.exponential(days_to_decide, len(table)) > age_in_days(table))
        return without_orders(table, is_to_come)

    def true_revenue_gain(self, order: Array) -> float:
        """As a share of the first stage's."""

        def revenue(shown: Array) -> float:
            prices = np.take_along_axis(self.price, shown, axis=1)
            return float(self.traffic @ (self.click_chances(shown) * prices).sum(axis=1))

        return revenue(order) / revenue(self.first_stage) - 1


def age_in_days(table: pd.DataFrame) -> pd.Series:
    return (table["timestamp"].max() - table["timestamp"]) / pd.Timedelta(days=1)


def without_orders(table: pd.DataFrame, rows: pd.Series) -> pd.DataFrame:
    return table.assign(conversion=table["conversion"] * ~rows, conversion_value=table["conversion_value"] * ~rows)


def with_blank_values(table: pd.DataFrame, rows: pd.Series, blank: float = np.nan) -> pd.DataFrame:
    return table.assign(conversion_value=table["conversion_value"].mask(rows, blank))
