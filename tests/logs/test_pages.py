"""A page is stored once, and nothing that is computed from the log can tell."""

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import corpus
from ulter.simulation import Users, simulate


def table_of(seed):
    users = {"phone": Users(conversion=0.5), "desk": Users(eta=0.5, conversion=0.5)}
    designs = {"swap": 0.2, "shuffle": 0.1, "explore": 0.1}
    table = simulate(corpus(20, 8), 600, users=users, designs=designs, cutoff=5, seed=seed)
    return table.astype(dict.fromkeys(table.select_dtypes("category"), "str"))


def scattered(table, seed):
    """Three files; some impressions span them, and some rows come twice."""
    rng = np.random.default_rng(seed)
    table = pd.concat([table, table.sample(40, random_state=seed)])
    home = np.where(rng.random(len(table)) < 0.03, rng.integers(3, size=len(table)), table.index // 1000)
    return [table[home == file].sample(frac=1, random_state=seed) for file in range(3)]


@pytest.mark.parametrize("seed", range(4))
def test_sums_equal_those_over_the_rows(seed):
    table, rng = table_of(seed), np.random.default_rng(seed)
    whole = ulter.read_log(scattered(table, seed))
    assert len(whole) == len(table) and len(whole.pages.start) < whole.impressions
    assert (whole.clicks, whole.all_rows().conversion.sum()) == (table["click"].sum(), table["conversion"].sum())

    for log in (whole.split()[0], whole.split()[0].by_logged_order()):
        rows, tables, weight = log.all_rows(), rng.random((2, 6, 3, 3)), rng.random(log.impressions)
        owner, item = np.searchsorted(log.chosen, rows.impression), log.items.slot[rows.item]
        layout = log["segment:device"]
        outcome = np.column_stack([np.ones(len(item)), rows.click, rows.conversion])
        by_row = np.einsum("rtk,rk->rt", tables[layout[owner], rows.position], outcome)
        expected = pd.DataFrame(by_row * weight[owner, None]).groupby(item).sum()
        np.testing.assert_allclose(log.sum_by_item(tables, layout, weight), expected)

        values, by_position = rng.random(expected.shape), np.zeros((2, 6, 3))
        np.add.at(by_position, (layout[owner], rows.position), values[item])
        spread = log.spread_items(values, tables, layout)
        np.testing.assert_allclose(spread[0], np.bincount(owner, (by_row * values[item]).sum(axis=1)))
        np.testing.assert_allclose(spread[1], by_position)


@pytest.mark.parametrize("seed", range(4))
def test_every_row_keeps_its_outcome_and_the_feature_of_its_time(seed):
    table = table_of(seed).astype({"timestamp": "datetime64[us]"})
    days = pd.date_range("2026-01-01", periods=4, freq="3D", unit="us")
    prices = table[["doc_id"]].drop_duplicates().merge(pd.DataFrame({"timestamp": days}), how="cross")
    prices["price"] = np.arange(len(prices), dtype=float)
    log = ulter.read_log(scattered(table, seed), prices)
    rows = log.all_rows()
    found = log.candidates.frame(log.item_candidate[rows.item]).assign(
        timestamp=log.columns["time"][rows.impression].view("datetime64[us]"),
        position=rows.position,
        original_position=rows.logged_rank,
        click=rows.click,
        conversion=rows.conversion,
    )
    expected = pd.merge_asof(table, prices.sort_values("timestamp"), on="timestamp", by="doc_id")[found.columns]
    pd.testing.assert_frame_equal(
        found.sort_values(["timestamp", "position"], ignore_index=True), expected, check_dtype=False
    )


def test_a_fault_counts_every_impression_that_shows_the_page():
    table = pd.DataFrame({"impression_id": np.repeat(list("abc"), 2), "doc_id": ["x", "y"] * 3, "position": [1, 2] * 3})
    with pytest.raises(ulter.DataError, match="2 impressions with a swap .* without original_position .*impression b"):
        ulter.read_log(table.assign(click=[1, 0] * 3, intervention=["none"] * 2 + ["swap"] * 4))
