"""Retention and its brake, on the real tools. All clicks are simulated."""

import pandas as pd
import pytest

import ulter
from tests.helpers import add_days, answer, cli, contents, corpus
from tests.ops.test_erasure import traces, with_ann, with_remote
from tests.ops.test_life_cycle import configure
from ulter.ops import retention
from ulter.ops.data import versioning
from ulter.ops.data.validation import load_suites
from ulter.ops.workspace import Workspace
from ulter.simulation import simulate

SETTINGS = "[retention]\ndays = {}\n"


def test_old_days_and_their_versions_go_once_a_person_allows_it_and_the_champion_stays(workspace):
    with_remote(workspace)
    with_ann(add_days(workspace, 1)).to_csv(workspace / "data/clicks/01.csv", index=False)
    assert answer(workspace, "run")["status"] == "promoted"
    second = add_days(workspace, 2)
    configure(workspace, SETTINGS.format(9))
    assert "run `ulter expire` to allow it" in answer(workspace, "run")["retention"][0]
    assert cli(workspace, "expire").exit_code == 2
    assert traces(workspace.parent)
    assert answer(workspace, "expire", "--yes")["records"] == 50_000 + (second["timestamp"] < "2026-02-02").sum()
    assert traces(workspace.parent) == []

    (workspace / "ulter.toml").write_text((workspace / "ulter.toml").read_text().replace("days = 9", "days = 8"))
    result = answer(workspace, "run")
    assert result["retention"][0].startswith("Retention deleted 5,000 records from before 2026-02-03")
    assert result["counts"]["rows"] == (second["timestamp"] >= "2026-02-03").sum()
    files = contents(workspace.parent).items()
    assert not [name for name, data in files if b"2026-02-02 " in data and name.suffix != ".db"]
    corpus().frame()[:3].to_csv(workspace / "rows.csv")
    assert len(answer(workspace, "score", "rows.csv", "--version", 1)["scores"]) == 3
    assert "retention limit" in cli(workspace, "reproduce", 1).stderr
    assert answer(workspace, "reproduce", 3)["reproduced"]
    assert answer(workspace, "run")["status"] == "unchanged"


def days(start, count, daily=40):
    table = simulate(corpus(), count * daily, prefix=f"{start}-", seed=count)
    day = pd.factorize(table["impression_id"])[0] // daily
    return table.assign(timestamp=pd.Timestamp(start) + pd.to_timedelta(day, "D"))


def shop(folder, settings, **files):
    root = Workspace.create(folder / "shop", settings).root
    corpus().frame().to_csv(root / "data/features/features.csv", index=False)
    for name, table in files.items():
        table.to_csv(root / f"data/clicks/{name}.csv", index=False)
    return root


def a_night(root):
    """The run's retention step alone, and what it says."""
    workspace = Workspace.open(root)
    return " ".join(retention.retain_unattended(workspace, versioning.record(workspace), load_suites(workspace))[1])


def test_a_weekly_run_deletes_a_week_by_itself(tmp_path):
    root = shop(tmp_path, SETTINGS.format(10), first=days("2026-03-01", 10))
    assert a_night(root) == ""
    days("2026-03-11", 7).to_csv(root / "data/clicks/second.csv", index=False)
    assert a_night(root).startswith("Retention deleted 2,800 records from before 2026-03-08")


@pytest.mark.parametrize(
    "arrival",
    [days("2026-05-01", 1, daily=12), days("2026-02-01", 28)],
    ids=["test pages after a pause", "an old file that is added"],
)
def test_an_unusual_deletion_waits_every_night(tmp_path, arrival):
    root = shop(tmp_path, SETTINGS.format(10), log=days("2026-03-01", 10))
    a_night(root)
    arrival.to_csv(root / "data/clicks/new.csv", index=False)
    before = contents(root / "data")
    for _ in range(2):
        assert "waits for a person" in a_night(root)
    assert contents(root / "data") == before


def test_a_day_and_month_that_are_swapped_delete_nothing_and_mending_them_is_seen(tmp_path):
    table = days("2026-03-01", 10)
    table["timestamp"] = table["timestamp"].dt.strftime("%d/%m/%Y")
    root = shop(tmp_path, 'time_format = "%m/%d/%Y"\n' + SETTINGS.format(90), log=table)
    before = contents(root / "data")
    assert a_night(root).startswith(("Retention waits for a person", "Retention did not run"))
    (root / "ulter.toml").write_text('time_format = "%d/%m/%Y"\n' + SETTINGS.format(90))
    assert a_night(root) == ""
    assert contents(root / "data") == before


def test_history_that_only_old_versions_hold_counts_toward_the_brake(tmp_path):
    root = shop(tmp_path, SETTINGS.format(10), old=days("2026-01-01", 30))
    first = versioning.record(Workspace.open(root))
    days("2026-03-01", 10).to_csv(root / "data/clicks/old.csv", index=False)
    assert "It would delete 12,000 records" in a_night(root)
    assert first.paths["data/clicks/old.csv"].exists()


def test_nothing_is_deleted_from_a_log_that_fails_validation(tmp_path):
    root = shop(tmp_path, SETTINGS.format(10), log=days("2026-03-01", 11).assign(click=0))
    before = contents(root / "data")
    assert "Retention did not run" in a_night(root)
    assert cli(root, "expire", "--yes").exit_code == 2
    assert contents(root / "data") == before


def test_a_linked_file_is_left_and_named(tmp_path):
    root = shop(tmp_path, SETTINGS.format(10), log=days("2026-03-02", 11))
    days("2026-03-01", 1).to_csv(tmp_path / "outside.csv", index=False)
    (root / "data/clicks/linked.csv").symlink_to(tmp_path / "outside.csv")
    before = (tmp_path / "outside.csv").read_bytes()
    said = a_night(root)
    assert "Retention deleted 400 records" in said
    assert "1 linked file, such as data/clicks/linked.csv" in said
    assert (root / "data/clicks/linked.csv").read_bytes() == before


def test_clicks_with_no_times_go_with_their_impressions(tmp_path):
    table = days("2026-03-01", 12)
    clicks = table.loc[table["click"] == 1, ["impression_id", "doc_id"]]
    root = shop(
        tmp_path, 'format = "joined"\n' + SETTINGS.format(10), impressions=table.drop(columns="click"), clicks=clicks
    )
    a_night(root)
    log = ulter.read_log(root / "data/clicks", format="joined")
    assert log.accounting.set_aside == {}
    assert log.clicks == table.loc[table["timestamp"] >= "2026-03-03", "click"].sum()
