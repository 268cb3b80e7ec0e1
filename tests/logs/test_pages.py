"""A page is stored once, and nothing that is computed from the log can tell."""

import re

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import ROOT, corpus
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
    assert (whole.clicks, whole.rows().conversion.sum()) == (table["click"].sum(), table["conversion"].sum())

    for log in (whole.split()[0], whole.split()[0].by_logged_order()):
        rows, weight, layout = log.rows(), rng.random(log.impressions), log.segment("device")[0]
        for attention in (None, rng.integers(3, size=len(log)) / 2):
            tally, keys = (
                log.tally(layout, weight, attention),
                ["item", "layout", "position", "logged_rank", "attention"],
            )
            by_row = pd.DataFrame(rows._asdict()).assign(
                layout=layout[rows.impression], attention=1.0 if attention is None else attention, shown=1
            )
            sums = ["shown", "click", "conversion"]
            cells = pd.DataFrame({name: getattr(tally, name) for name in keys + sums})
            expected = by_row[sums].mul(weight[rows.impression], axis=0).groupby([by_row[key] for key in keys]).sum()
            np.testing.assert_allclose(cells.groupby(keys).sum().reset_index(), expected.reset_index())

            worth, table = rng.random(len(log.items.candidate)), rng.random((2, 6))
            row_worth = worth[rows.item] * table[by_row["layout"], rows.position] * by_row["attention"]
            for outcome in (None, "click", "conversion"):
                np.testing.assert_allclose(
                    tally.by_impression(worth[tally.item] * tally.at(table), outcome),
                    np.bincount(rows.impression, row_worth * by_row[outcome or "shown"]),
                )


def test_nothing_above_the_logs_folder_knows_how_a_log_is_stored():
    stored = "chosen|item_candidate|item_places|list_offsets|list_keys|pages|outcomes|pieces|sound|columns"
    reach = re.compile(
        rf"""\b(log|past|recent|part|whole|sample|source|candidates|table)\.({stored})\b(?<!table.columns)"""
    )
    column = re.compile(r"""\[f?"(page|list|start|segment:.*?)"\]|logs\.(sums|kernels)|tally\._""")
    layers = ("bias", "features", "evaluation", "ranking", "report", "export")
    files = [ROOT / "ulter/studies.py", *(file for layer in layers for file in (ROOT / "ulter" / layer).rglob("*.py"))]
    lines = [(file.name, line) for file in files for line in file.read_text().splitlines()]
    assert [(name, line) for name, line in lines if reach.search(line) or column.search(line)] == []
    assert reach.search("codes[log.chosen]") and column.search('log["page"]')


@pytest.mark.parametrize("seed", range(4))
def test_every_row_keeps_its_outcome_and_the_feature_of_its_time(seed):
    table = table_of(seed).astype({"timestamp": "datetime64[us]"})
    days = pd.date_range("2026-01-01", periods=4, freq="3D", unit="us")
    prices = table[["doc_id"]].drop_duplicates().merge(pd.DataFrame({"timestamp": days}), how="cross")
    prices["price"] = np.arange(len(prices), dtype=float)
    log = ulter.read_log(scattered(table, seed), prices)
    rows = log.rows()
    found = log.candidates.frame(rows.candidate).assign(
        timestamp=log["time"][rows.impression].view("datetime64[us]"),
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
