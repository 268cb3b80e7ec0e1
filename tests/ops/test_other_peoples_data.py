"""Whatever ulter is asked to do, in whatever order, other people's files and other users' rows stay.

The workspace shares its DVC cache and its remote with a team's own folders, and with a second workspace. All clicks
are simulated.
"""

import random
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

from tests.helpers import answer, cli, contents, corpus
from ulter.ops.data import versioning
from ulter.ops.workspace import Workspace
from ulter.simulation import simulate

DAYS_KEPT = 6
FIRST_DAY = pd.Timestamp("2026-03-01")
TEAMS_FILES = (
    "notes.txt",
    "data/clicks/.upload.csv.partial",
    "data/clicks/.drafts/plan.txt",
    "exports/labels/mine.csv",
    "reports/mine.html",
)


def a_day(number):
    table = simulate(corpus(60), 150, prefix=f"d{number}-", seed=number, designs={"swap": 0.5}, people=100)
    return table.assign(timestamp=FIRST_DAY + pd.Timedelta(days=number))


def sharing_workspace(top, name, settings):
    settings += '[train]\nlearner = "svm"\ncontext = false\n'
    root = Workspace.create(top / name, settings + f'[source]\naddress = "{(top / "bucket").as_uri()}"\n').root
    corpus(60).frame().to_csv(root / "data/features/features.csv", index=False)
    (root / ".dvc").mkdir()
    (root / ".dvc/config").write_text(
        "[core]\nremote = store\nno_scm = true\nanalytics = false\ncheck_update = false\n"
        f"[cache]\ndir = {top / 'cache'}\n['remote \"store\"']\nurl = {top / 'remote'}\n"
    )
    return root


def stored_objects(top):
    return {
        name: data
        for name, data in contents(top).items()
        if name.parts[:2] in (("cache", "files"), ("remote", "files"))
    }


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.exhaustive) for seed in range(1, 6))])
def test_other_peoples_files_and_other_users_rows_stay(tmp_path, prefect_url, seed):
    chance, days = random.Random(seed), []

    def upload():
        folder = tmp_path / f"bucket/dt={FIRST_DAY + pd.Timedelta(days=len(days)):%Y-%m-%d}"
        folder.mkdir(parents=True)
        days.append(a_day(len(days)))
        days[-1][:700].to_csv(folder / "a.csv", index=False)
        days[-1][700:].to_csv(folder / "b.csv", index=False)

    for _ in range(DAYS_KEPT):
        upload()
    shop = sharing_workspace(tmp_path, "shop", f"[retention]\ndays = {DAYS_KEPT}\n")
    other = sharing_workspace(tmp_path, "other", "")
    answer(other, "run")

    (shop / "archive").mkdir()
    (shop / "archive/weights.bin").write_bytes(chance.randbytes(100))
    a_day(100).assign(timestamp="2020-01-01").to_csv(shop / "archive/events-old.csv", index=False)
    a_day(101).to_csv(shop / "sample.csv", index=False)
    for words in (["add", "archive", "sample.csv"], ["push"]):
        subprocess.run([Path(sys.executable).with_name("dvc"), *words], cwd=shop, check=True, capture_output=True)
    for name in TEAMS_FILES:
        (shop / name).parent.mkdir(parents=True, exist_ok=True)
        (shop / name).write_text("the team's own")
    theirs = stored_objects(tmp_path)
    theirs |= {Path("shop", name): (shop / name).read_bytes() for name in (*TEAMS_FILES, "sample.csv")}
    theirs |= {Path("shop/archive", name): data for name, data in contents(shop / "archive").items()}
    answer(shop, "run")

    forgotten = set()

    def forget():
        user = chance.choice(days[-1]["user_id"].tolist())
        forgotten.add(user)
        result = cli(shop, "forget", user, "--yes")
        assert result.exit_code == 0 or "another folder or workspace also refers to" in result.stderr

    def pull():
        upload()
        answer(shop, "pull")
        chance.choice(sorted((tmp_path / "bucket").rglob("*.csv"))).unlink()  # as a lifecycle rule would

    actions = [forget, pull, lambda: answer(shop, "run"), lambda: answer(shop, "expire", "--yes")] * 2
    chance.shuffle(actions)
    for action in [*actions, pull, lambda: answer(shop, "expire", "--yes")]:
        action()
        assert {name: (tmp_path / name).read_bytes() for name in theirs} == theirs

    expected = pd.concat(days[-DAYS_KEPT:])
    expected = expected[~expected["user_id"].isin(forgotten)]
    found = pd.concat(map(pd.read_csv, (shop / "data/clicks").rglob("?.csv")))
    assert sorted(zip(found["impression_id"], found["position"], strict=True)) == sorted(
        zip(expected["impression_id"], expected["position"], strict=True)
    )
    assert answer(other, "reproduce", 1)["reproduced"]


def test_a_version_that_two_workspaces_recorded_stays_until_both_let_it_go(tmp_path, prefect_url):
    (tmp_path / "bucket").mkdir()
    for number in range(DAYS_KEPT):
        a_day(number).to_csv(tmp_path / f"bucket/{number}.csv", index=False)
    shops = [sharing_workspace(tmp_path, name, f"[retention]\ndays = {DAYS_KEPT}\n") for name in ("one", "two")]
    (version,) = {answer(shop, "run")["data_version"] for shop in shops}
    first_day = versioning.recall(Workspace.open(shops[0]), version).paths["data/clicks/pulled/0.csv"]
    a_day(DAYS_KEPT).to_csv(tmp_path / "bucket/new.csv", index=False)
    for shop, stays in zip(shops, (True, False), strict=True):
        answer(shop, "pull")
        assert answer(shop, "expire", "--yes")["deleted"]
        assert first_day.exists() == stays
        assert (tmp_path / "remote" / first_day.relative_to(tmp_path / "cache")).exists() == stays
