"""A feature table is joined on every key that it has, or refused."""

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.logs.test_tables import essence

DAYS = pd.date_range("2026-03-01", periods=3, unit="us")


def log_of(seed, size=60):
    rng = np.random.default_rng(seed)
    pages = pd.DataFrame(
        {
            "impression_id": range(size),
            "timestamp": DAYS[0] + pd.to_timedelta(np.arange(size), "h"),
            "user_id": rng.choice(["ann", "bo", "cy"], size),
            "query_id": rng.choice(["lamp", "desk"], size),
            "device": rng.choice(["phone", "tv"], size),
            "ranker": rng.choice(["old", "new"], size),
            "shop": rng.choice(["north", "south"], size),
        }
    ).astype({"timestamp": "datetime64[us]"})
    rows = pages.merge(pd.DataFrame({"doc_id": list("abc"), "position": [1, 2, 3]}), how="cross")
    return rows.assign(click=rng.random(len(rows)) < 0.3)


@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize(
    "keys",
    [
        "user_id doc_id",
        "user_id query_id doc_id",
        "device doc_id",
        "user_id query_id device ranker doc_id",
        "impression_id user_id doc_id",
        "user_id",
        "query_id",
        "impression_id",
    ],
)
def test_a_join_gives_what_pandas_gives(keys, dated):
    keys, log = keys.split(), log_of(len(keys))
    table = log[keys].drop_duplicates()
    table = table.merge(pd.DataFrame({"timestamp": DAYS}), how="cross") if dated else table
    table = table.assign(affinity=np.arange(len(table), dtype=float)).sample(frac=0.8, random_state=0)
    if dated:
        by_hand = pd.merge_asof(log, table.sort_values("timestamp"), on="timestamp", by=keys)
    else:
        by_hand = log.merge(table, how="left")
    joined, expected = (
        ulter.read_log([log[:100], log[100:]], table),
        ulter.read_log(by_hand, feature_columns="affinity"),
    )
    pd.testing.assert_frame_equal(essence(joined), essence(expected))


@pytest.mark.parametrize("key", ["user_id", "query_id", "device", "ranker"])
def test_a_key_that_the_log_lacks_is_refused(key):
    log = log_of(0)
    with pytest.raises(ulter.DataError, match=f"keyed by {key}, but"):
        ulter.read_log(log.drop(columns=key), log[[key, "doc_id"]].assign(affinity=1))


@pytest.mark.parametrize("dated", [False, True])
@pytest.mark.parametrize(("key", "values"), [("shop", ["north", "south"]), ("customer_id", ["ann", "bo"])])
def test_a_key_that_cannot_be_joined_on_is_refused(key, values, dated):
    table = pd.DataFrame({key: values, "doc_id": "a", "stock": [1, 2]})
    with pytest.raises(ulter.DataError, match=f"{key}.* is not joined on"):
        ulter.read_log(log_of(0), table.assign(timestamp=DAYS[:2]) if dated else table)


@pytest.mark.parametrize("key", ["position", "store_id"])
def test_a_numeric_key_does_not_pass_for_a_change_over_time(key):
    table = pd.DataFrame({key: [1, 2], "doc_id": "a", "timestamp": DAYS[:2], "rate": [0.3, 0.1]})
    with pytest.raises(ulter.DataError, match=f"differ in {key}"):
        ulter.read_log(log_of(0), table)


def test_a_result_id_under_another_name_does_not_make_a_table_of_users():
    with pytest.raises(ulter.DataError, match="no column doc_id"):
        ulter.read_log(log_of(0), pd.DataFrame({"user_id": ["ann"], "item_id": ["a"], "affinity": [1]}))


def test_a_title_that_changes_and_a_partition_day_are_no_keys():
    table = pd.DataFrame({"doc_id": "a", "timestamp": DAYS[:2], "title": ["Up", "Up!"], "price": [1, 2]})
    log = ulter.read_log(log_of(0).assign(title=lambda log: log.doc_id, dt="x"), table.assign(dt=list("xy")))
    assert set(essence(log)["price"].dropna()) == {1, 2}
