"""What `ulter serve` knows of its visitors, as real processes on loopback. All clicks are simulated."""

import shutil

import numpy as np
import pandas as pd
import pytest

from benchmarks.personal.shop import TasteShop
from tests.helpers import answer, cli, wait_for
from tests.ops.test_service import client_of, serving
from ulter.arrays import hash_text
from ulter.ops.shared.in_workspace import FOLDER, WorkspaceStore
from ulter.ops.visitor_file import VISITOR_FILE, read_visitors, trim_visitors
from ulter.ops.workspace import Workspace
from ulter.sources.schema import DAY

SHOP = TasteShop(0, 1.5, users=250, items=300, queries=30, shown=10)
CLICKS = SHOP.browse(SHOP.visits(1200), swapped=0.4).drop(columns="appeal")
NOW = CLICKS["timestamp"].max() + pd.Timedelta(hours=1)
REGULARS = CLICKS["user_id"].value_counts().index[1:13]
NEW_CONNECTION = {"Connection": "close"}  # so that any worker may answer


@pytest.fixture(scope="module")
def trained(tmp_path_factory, prefect_url):
    folder = tmp_path_factory.mktemp("visitors") / "shop"
    cli(folder.parent, "init", folder.name)
    top = 'feature_columns = ["match"]\ncategorical = ["brand", "colour", "tags"]\n'
    settings = (folder / "ulter.toml").read_text()
    (folder / "ulter.toml").write_text(f'{top}{settings}[train]\nlearner = "linear"\n')
    CLICKS.to_csv(folder / "data/clicks/log.csv", index=False)
    SHOP.catalogue().to_csv(folder / "data/features/items.csv", index=False)
    result = answer(folder, "run")
    answer(folder, "promote", result["version"])
    return folder


@pytest.fixture
def folder(trained, tmp_path, monkeypatch):
    monkeypatch.setenv("ULTER_SALT", "the same draws in every run")
    return shutil.copytree(trained, tmp_path / "shop")


def scores(client, user, timestamp=NOW, impression="asked"):
    """By doc_id; None in the control group."""
    request = {"impression_id": f"{impression}-{hash_text([user])[0]}", "query_id": "query-0", "user_id": user}
    request |= {"timestamp": timestamp.isoformat(), "results": SHOP.results(0)}
    results = client.post("/rerank", json=request, headers=NEW_CONNECTION).raise_for_status().json()["results"]
    by_doc = pd.Series({result["doc_id"]: result["score"] for result in results}, dtype=float).sort_index()
    return None if by_doc.isna().all() else by_doc.to_numpy()


def with_the_champion(client, users):
    return [user for user in users if scores(client, user) is not None]


def is_known(client, user, stranger, timestamp=NOW):
    return np.abs(scores(client, user, timestamp) - scores(client, stranger, timestamp)).max() > 0.01


def files_with(folder, *contents):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path.name for path in files if any(content in path.read_bytes() for content in contents)]


def test_visitors_are_known_from_the_log_and_from_every_worker_until_they_are_forgotten(folder):
    later = NOW + pd.Timedelta(minutes=5)
    with serving(folder, "--workers", 2, "--record") as announced, client_of(announced()) as client:
        regular, other = with_the_champion(client, REGULARS)[:2]
        stranger, newcomer = with_the_champion(client, [f"new-{number}" for number in range(12)])[:2]
        assert is_known(client, regular, stranger)
        assert not is_known(client, newcomer, stranger, later)

        scores(client, newcomer, impression="clicked")
        click = {"impression_id": f"clicked-{hash_text([newcomer])[0]}", "type": "click", "timestamp": NOW.isoformat()}
        client.post("/feedback", json=click | {"doc_id": SHOP.results(0)[7]["doc_id"]}).raise_for_status()
        wait_for(lambda: all(is_known(client, newcomer, stranger, later) for _ in range(6)))

    with serving(folder, "--record") as announced, client_of(announced()) as client:
        assert is_known(client, newcomer, stranger, later)
        their_hash = hash_text([regular]).tobytes()
        assert "visitors-1" in files_with(folder, their_hash)

        assert cli(folder, "forget", regular, "--yes").exit_code == 0
        assert files_with(folder, their_hash, f"{regular},".encode()) == []
        assert not is_known(client, regular, stranger)
        wait_for(lambda: is_known(client, other, stranger))


def test_no_model_or_report_names_a_visitor(trained):
    assert files_with(trained / "mlruns", b"private-") + files_with(trained / "reports", b"private-") == []
    assert files_with(trained / "reports", b"the same model gives strangers")


def test_retention_takes_old_pages_out_of_the_file(folder):
    workspace = Workspace.open(folder)
    first_day = NOW.value // 1000 // DAY - 5
    trim_visitors(WorkspaceStore(workspace), first_day)
    times = np.concatenate([visits.pages["time"] for visits in read_visitors(WorkspaceStore(workspace))])
    assert times.min() // DAY == first_day


def test_one_setting_turns_it_off(folder):
    with (folder / "ulter.toml").open("a") as settings:
        settings.write("personalise = false\n")
    with serving(folder) as announced, client_of(announced()) as client:
        regular = with_the_champion(client, REGULARS)[0]
        assert not is_known(client, regular, with_the_champion(client, map(str, range(12)))[0])
    answer(folder, "run")
    assert not (folder / FOLDER / VISITOR_FILE).exists()
