"""`ulter pull` from SQLite, which keeps times as text, and from a folder that stands where a bucket would."""

import hashlib
import shutil
import sqlite3
from contextlib import closing

import pandas as pd
import pytest

from tests.helpers import ROOT, answer, cli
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


def shop_with_orders(folder, column, settings=""):
    """Twenty days are pulled, and then an order arrives for each of them."""
    first = FIRST - pd.Timedelta(days=17)
    query = "SELECT * FROM clicks WHERE at >= :start AND at < :end"
    source = f'[source]\naddress = "sqlite:///{folder}/shop.db"\nquery = "{query}"\nsince = {first:%Y-%m-%d}\n'
    workspace = Workspace.create(folder / "shop", source + settings).root
    for ordered in (0, 1):
        rows = pd.DataFrame({"at": pd.date_range(first, periods=20).astype(str), column: ordered})
        with closing(sqlite3.connect(folder / "shop.db")) as database:
            rows.to_sql("clicks", database, if_exists="replace", index=False)
        answer(workspace, "pull")
    return pd.read_parquet(workspace / "data/clicks/pulled")[column].sum()


@pytest.mark.parametrize(
    ("column", "settings", "fetched_again"),
    [
        ("conversion", "", 20),
        ("Paid", '[columns]\nconversion_value = "Paid"', 20),
        ("click", "", 4),
        ("conversion", "late_days = 1", 2),
        ("conversion", "[retention]\ndays = 10", 10),
    ],
)
def test_days_are_fetched_again_while_orders_may_come(tmp_path, column, settings, fetched_again):
    assert shop_with_orders(tmp_path, column, settings) == fetched_again


def test_a_query_that_finds_nothing_says_so(tmp_path):
    assert "gave no rows" in cli(shop(tmp_path, TIMES.astype("int64")), "pull").stderr


def bucket_and_shop(folder, settings=""):
    (folder / "bucket").mkdir()
    source = f'[source]\naddress = "{(folder / "bucket").as_uri()}"\n'
    return folder / "bucket", Workspace.create(folder / "shop", settings + source).root


def upload(bucket, name, table):
    (bucket / name).parent.mkdir(parents=True, exist_ok=True)
    table.to_csv(bucket / name, index=False)


def pages(first, count=4):
    return pd.DataFrame({"impression_id": range(first, first + count), "doc_id": "a", "position": 1, "click": 0})


def copies(workspace):
    folder = workspace / "data/clicks/pulled"
    return {path.relative_to(folder).as_posix() for path in folder.rglob("*.csv")}


@pytest.mark.parametrize("expired", [2, 3])
def test_copies_of_expired_objects_stay_even_when_a_late_one_arrives(tmp_path, expired):
    bucket, workspace = bucket_and_shop(tmp_path)
    names = [f"dt=2026-03-01/h{hour}.csv" for hour in range(4)]
    for hour in range(3):
        upload(bucket, names[hour], pages(10 * hour))
    answer(workspace, "pull")
    for name in names[:expired]:
        (bucket / name).unlink()
    upload(bucket, names[3], pages(30))
    answer(workspace, "pull")
    assert copies(workspace) == set(names)


@pytest.mark.parametrize("day", ["dt=2026-03-01/", "2026/03/01/", "year=2026/month=3/day=1/", "clicks-20260301-"])
@pytest.mark.parametrize("pulled_between", [False, True])
def test_a_day_that_is_written_again_is_read_once(tmp_path, day, pulled_between):
    bucket, workspace = bucket_and_shop(tmp_path)
    old, new = [f"{day}hour=05/a.csv", f"{day}hour=06/a.csv"], f"{day}compacted/b.csv"
    upload(bucket, old[0], pages(0))
    upload(bucket, old[1], pages(4))
    answer(workspace, "pull")
    upload(bucket, new, pages(1, 7))
    if pulled_between:
        answer(workspace, "pull")
    for name in old:
        (bucket / name).unlink()
    assert "Deleted the copies of 2 objects" in cli(workspace, "pull").stderr
    assert copies(workspace) == {new}


def test_pull_writes_nothing_through_a_link(tmp_path):
    bucket, workspace = bucket_and_shop(tmp_path)
    upload(bucket, "day/a.csv", pages(0))
    (workspace / "data/clicks/pulled").mkdir()
    (tmp_path / "outside").mkdir()
    (workspace / "data/clicks/pulled/day").symlink_to(tmp_path / "outside")
    assert "data/clicks/pulled/day is a link" in cli(workspace, "pull").stderr
    assert list((tmp_path / "outside").iterdir()) == []


def test_the_clicks_of_a_forgotten_user_stay_out_of_a_joined_log(tmp_path):
    bucket, workspace = bucket_and_shop(tmp_path, 'format = "joined"\n')
    shown = pages(0, 8).drop(columns="click").assign(user_id=["ann", "bob"] * 4)
    upload(bucket, "impressions/1.csv", shown[:4])
    upload(bucket, "clicks/1.csv", shown[["impression_id", "doc_id"]][:2])
    answer(workspace, "pull")
    answer(workspace, "forget", "ann", "--yes")
    upload(bucket, "clicks/1.csv", shown[["impression_id", "doc_id"]][:6])
    upload(bucket, "impressions/2.csv", shown[4:])
    answer(workspace, "pull")
    upload(bucket, "clicks/2.csv", shown[["impression_id", "doc_id"]][6:])
    answer(workspace, "pull")
    clicks = pd.concat(map(pd.read_csv, sorted(workspace.glob("data/clicks/pulled/clicks/*"))))
    assert clicks["impression_id"].tolist() == [1, 3, 5, 7]


@pytest.mark.parametrize("stored", ["forgotten-1.txt", "forgotten-2.txt"])
def test_every_stored_list_keeps_its_user_out_and_a_lost_key_stops_the_pull(tmp_path, monkeypatch, stored):
    bucket, workspace = bucket_and_shop(tmp_path)
    upload(bucket, "a.csv", pages(0).assign(user_id=["7.0", "8", "7", "9"]))
    shutil.copy(ROOT / "tests/stored" / stored, workspace / "forgotten.txt")
    if stored == "forgotten-2.txt":
        monkeypatch.setenv("ULTER_FORGOTTEN_KEY", "a sample key")
    answer(workspace, "pull")
    assert pd.read_csv(workspace / "data/clicks/pulled/a.csv")["user_id"].tolist() == [8, 9]
    assert hashlib.sha256(b"7").hexdigest() not in (workspace / "forgotten.txt").read_text()

    upload(bucket, "b.csv", pages(10).assign(user_id=7))
    (workspace / "forgotten.key").unlink(missing_ok=True)
    for key in ("", "another key"):
        monkeypatch.setenv("ULTER_FORGOTTEN_KEY", key)
        assert "needs the key" in cli(workspace, "pull").stderr
    assert copies(workspace) == {"a.csv"}
