"""`ulter pull` from SQLite, which keeps times as text."""

import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from tests.helpers import answer, cli
from ulter.ops.workspace import Workspace

FIRST = pd.Timestamp.now("UTC").normalize().tz_localize(None) - pd.Timedelta(days=3)
TIMES = pd.Series(pd.date_range(FIRST, periods=9, freq="8h"))


def shop(folder, times):
    with closing(sqlite3.connect(folder / "shop.db")) as database:
        pd.DataFrame({"row": times.index, "at": times}).to_sql("clicks", database, if_exists="replace", index=False)
    query = "SELECT * FROM clicks WHERE at >= :start AND at < :end"
    settings = f'[source]\naddress = "sqlite:///{folder}/shop.db"\nquery = "{query}"\nsince = {FIRST:%Y-%m-%d}\n'
    return folder / "shop" if (folder / "shop").exists() else Workspace.create(folder / "shop", settings).root


def days(workspace):
    return [pd.read_parquet(path)["row"].tolist() for path in sorted(workspace.glob("data/clicks/pulled/*.parquet"))]


@pytest.mark.parametrize("written", ["%Y-%m-%d", "%Y-%m-%d %H:%M:%S", "%Y-%m-%dT%H:%M:%S.%fZ"])
def test_each_row_lands_in_its_own_day(tmp_path, written):
    answer(workspace := shop(tmp_path, TIMES.dt.strftime(written)), "pull")
    assert days(workspace) == [[0, 1, 2], [3, 4, 5], [6, 7, 8]]


def test_a_day_that_the_source_has_begun_to_purge_is_kept_unless_asked_for(tmp_path):
    answer(workspace := shop(tmp_path, TIMES.astype(str)), "pull")
    shop(tmp_path, TIMES.astype(str)[2:])
    assert "has lost rows" in cli(workspace, "pull").stderr and days(workspace)[0] == [0, 1, 2]
    answer(workspace, "pull", "--since", f"{FIRST:%Y-%m-%d}")
    assert days(workspace)[0] == [2]


def test_a_query_that_finds_nothing_says_so(tmp_path):
    assert "gave no rows" in cli(shop(tmp_path, TIMES.astype("int64")), "pull").stderr
