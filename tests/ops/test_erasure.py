"""`ulter forget` and retention, on the real tools. All clicks are simulated."""

import gzip
import io
import itertools
import json
import shutil

import pandas as pd
import pytest

import ulter
from tests.helpers import add_days, answer, cli, contents, corpus
from tests.logs import shapes
from tests.ops.test_life_cycle import configure, registry
from ulter.ops import forgetting
from ulter.ops.data import versioning
from ulter.ops.data.archive import Archive
from ulter.ops.workspace import Workspace

USER, QUERY = "ann-4711", "my rare illness"


def with_ann(table):
    """She made three searches, one of them a query of her own. Someone else's id begins as hers does."""
    table = table.astype(dict.fromkeys(["impression_id", "query_id", "user_id"], str))
    impressions = table["impression_id"].unique()
    table.loc[table["impression_id"].isin(impressions[5:8]), "user_id"] = USER
    table.loc[table["impression_id"] == impressions[5], "query_id"] = QUERY
    table.loc[table["impression_id"] == impressions[9], "user_id"] = "ann-47"
    return table


def readable(data):
    if data[:4] == b"PAR1":
        return pd.read_parquet(io.BytesIO(data)).to_json().encode()
    return gzip.decompress(data) if data[:2] == b"\x1f\x8b" else data


def traces(folder):
    return [
        name
        for name, data in contents(folder).items()
        if USER.encode() in (own := readable(data)) or QUERY.encode() in own
    ]


def with_remote(workspace):
    (workspace / ".dvc").mkdir()
    (workspace / ".dvc/config").write_text(
        f"[core]\nremote = shelf\n['remote \"shelf\"']\nurl = {workspace.parent / 'shelf'}\n"
    )


def test_forget_reaches_every_version_and_survives_being_stopped(workspace, monkeypatch):
    with_remote(workspace)
    answer(workspace, "run")
    second, third = (with_ann(add_days(workspace, month)) for month in (2, 3))
    second.to_parquet(workspace / "data/clicks/02.parquet")
    third.to_csv(workspace / "data/clicks/03.csv.gz", index=False)
    for month in (2, 3):
        (workspace / f"data/clicks/0{month}.csv").unlink()
    features = corpus().frame()
    pd.concat([features, features[:10].assign(query_id=QUERY)]).to_csv(
        workspace / "data/features/features.csv", index=False
    )
    answer(workspace, "run")
    answer(workspace, "labels", "--to", "csv")
    (workspace / "data/clicks/02.parquet").unlink()  # only version 2 holds it now, and soon only the remote
    answer(workspace, "run")
    shutil.rmtree(workspace / ".dvc/cache")

    before = contents(workspace / "data")
    refused = cli(workspace, "forget", USER)
    assert refused.exit_code == 2 and "Remove 30 records from data/clicks/03.csv.gz" in refused.stderr
    assert (
        answer(workspace, "forget", USER, "--dry-run")["model_versions"] == [3, 2]
        and contents(workspace / "data") == before
    )

    for stop_after in itertools.count():
        calls = itertools.count()

        def stopping(work, calls=calls, stop_after=stop_after):
            return lambda *given, **named: pytest.fail("stop") if next(calls) == stop_after else work(*given, **named)

        with monkeypatch.context() as patch:
            for owner, name in ((Archive, "delete"), (Archive, "share"), (forgetting, "rewrite")):
                patch.setattr(owner, name, stopping(getattr(owner, name)))
            try:
                forgetting.forget(Workspace.open(workspace), [USER], lambda plan: True)
                break
            except pytest.fail.Exception:
                continue
    assert stop_after > 2 and traces(workspace.parent) == []
    assert (
        pd.read_csv(workspace / "data/clicks/03.csv.gz").to_csv()
        == third[third["user_id"] != USER].reset_index(drop=True).to_csv()
    )
    shutil.rmtree(workspace / ".dvc/cache")
    kept = versioning.recall(Workspace.open(workspace), registry(workspace).version(2).tags["data_version"])
    assert len(pd.read_parquet(kept.paths["data/clicks/02.parquet"])) == len(second) - 30
    assert (
        "users were erased" in cli(workspace, "reproduce", 2).stderr and answer(workspace, "reproduce", 1)["reproduced"]
    )
    assert answer(workspace, "run")["version"] == 4 and traces(workspace.parent) == []


def joined(table, folder):
    table.drop(columns=["click", "conversion", "conversion_value"]).to_json(
        folder / "impressions.json", orient="records", date_format="iso"
    )
    table[table["click"] == 1][["impression_id", "doc_id"]].to_csv(
        folder / "clicks.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n"
    )


def bulk(table):
    return itertools.chain.from_iterable(({"index": {"_id": "1"}}, event) for event in shapes.ubi(table))


WRITERS = {
    "lists": lambda table, folder: shapes.lists(table).to_csv(folder / "log.csv"),
    "joined": joined,
    "ubi": lambda table, folder: shapes.write_events(folder / "log.ndjson", bulk(table)),
    "ga4": lambda table, folder: shapes.write_events(folder / "log.json", shapes.ga4(table, with_ids=False)),
    "algolia": lambda table, folder: shapes.write_events(folder / "log.json", shapes.algolia(table)),
}


@pytest.mark.parametrize("kind", WRITERS)
def test_forget_in_every_format(kind, tmp_path):
    folder, table = Workspace.create(tmp_path / "shop", f'format = "{kind}"').root, with_ann(shapes.rows(200))
    WRITERS[kind](table, folder / "data/clicks")
    assert traces(folder) and answer(folder, "forget", USER, "--yes")["queries"] >= 1 and traces(folder) == []
    log, others = ulter.read_log(folder / "data/clicks", format=kind), table[table["user_id"] != USER]
    assert (len(log), log.clicks, log.accounting.lost_share) == (len(others), others["click"].sum(), 0)


def test_retention_drops_old_days_and_their_versions_and_keeps_the_champion(workspace):
    with_remote(workspace)
    first = add_days(workspace, 1)
    with_ann(first).to_csv(workspace / "data/clicks/01.csv", index=False)
    assert answer(workspace, "run")["status"] == "promoted"
    second = add_days(workspace, 2)
    answer(workspace, "run")
    assert traces(workspace.parent)  # with no setting, nothing is deleted
    configure(workspace, "[retention]\ndays = 8\n")
    result = answer(workspace, "run")
    assert result["counts"]["rows"] == (second["timestamp"] >= "2026-02-03").sum() and traces(workspace.parent) == []
    assert not [
        name for name, data in contents(workspace.parent).items() if b"2026-02-02 " in data and name.suffix != ".db"
    ]
    corpus().frame()[:3].to_csv(workspace / "rows.csv")
    assert len(answer(workspace, "score", "rows.csv", "--version", 1)["scores"]) == 3
    assert (
        "retention limit" in cli(workspace, "reproduce", 1).stderr and answer(workspace, "reproduce", 3)["reproduced"]
    )
    assert json.loads(cli(workspace, "run", "--json").stdout)["status"] == "unchanged"
