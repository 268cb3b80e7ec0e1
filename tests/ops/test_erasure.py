"""`ulter forget`, on the real tools. All clicks are simulated."""

import gzip
import hashlib
import io
import itertools
import json
import shutil
import subprocess

import pandas as pd
import pytest

import ulter
from tests.helpers import add_days, answer, cli, contents, corpus
from tests.logs import shapes
from tests.ops.test_life_cycle import registry
from tests.ranking.test_no_features import CLICKS, PAGES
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


def test_no_stored_model_remembers_a_query_that_one_person_made(workspace):
    """Models outlive `forget` and retention. They hold queries as hashes, which `traces` cannot find."""
    table = CLICKS.astype(dict.fromkeys(["query_id", "user_id"], str))
    hers = table["query_id"] == "0"
    table.loc[hers, ["query_id", "user_id"]] = [QUERY, USER]
    table.to_csv(workspace / "data/clicks/01.csv", index=False)
    (workspace / "data/features/features.csv").unlink()
    answer(workspace, "run")
    answer(workspace, "forget", USER, "--yes")

    versions = registry(workspace)
    model = versions.ranker(versions.version(1))
    her_times = pd.to_datetime(table["timestamp"][hers], utc=True)
    assert her_times.min() < model.fitted_on.until < her_times.max()  # she searched in the holdout too

    def scores(page, query):
        return model.predict(PAGES[PAGES["query_id"] == page].assign(query_id=query)).tolist()

    assert scores(1, "1") != scores(1, "never made")
    assert scores(0, QUERY) == scores(0, "never made")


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


def user_table(impressions=60):
    """Whole-number ids, ten users."""
    table = shapes.rows(impressions)
    return table.assign(user_id=pd.factorize(table["impression_id"])[0] % 10)


def shop_with(folder, table, settings=""):
    root = Workspace.create(folder / "shop", settings).root
    table.to_csv(root / "data/clicks/log.csv", index=False)
    return root


def log_of(root):
    return pd.read_csv(root / "data/clicks/log.csv")


def test_only_a_whole_id_matches(tmp_path):
    table = user_table().rename(columns={"user_id": "customer"})
    table["shop"] = 6 + pd.factorize(table["impression_id"])[0] % 3
    root = shop_with(tmp_path, table, '[columns]\nuser_id = ["shop", "customer"]')
    assert "shop|customer" in cli(root, "forget", "7", "--yes").stderr
    assert len(log_of(root)) == len(table)
    theirs = (table["shop"] == 7) & (table["customer"] == 7)
    plan = answer(root, "forget", "7|7", "--yes")
    assert (plan["people"], plan["records"]) == (1, {"data/clicks/log.csv": theirs.sum()})
    assert len(log_of(root)) == (~theirs).sum()


def test_only_the_mapped_column_says_whose_a_row_is(tmp_path):
    table = user_table().rename(columns={"user_id": "visitor"}).assign(user_id=7)
    root = shop_with(tmp_path, table, '[columns]\nuser_id = "visitor"\n[values.user_id]\n3 = "7"')
    answer(root, "forget", "7", "--yes")
    assert set(log_of(root)["visitor"]) == set(range(10)) - {3, 7}


@pytest.mark.parametrize("asked", ["7", "7.0"])
def test_an_id_saved_as_a_float_is_found(tmp_path, asked):
    table = user_table()
    root = shop_with(tmp_path, table.assign(user_id=table["user_id"].mask(table["user_id"] == 0)))
    answer(root, "forget", asked, "--yes")
    assert len(log_of(root)) == (table["user_id"] != 7).sum()


def test_a_log_with_no_user_ids_is_a_failure(tmp_path):
    refused = cli(shop_with(tmp_path, user_table().rename(columns={"user_id": "who"})), "forget", "7", "--yes")
    assert refused.exit_code == 2
    assert "No record in data/ has a user id" in refused.stderr


def test_empty_rows_and_quoted_lines_do_not_shift_what_is_erased(tmp_path):
    root = Workspace.create(tmp_path).root
    header = "impression_id,doc_id,position,click,user_id,title\n"
    stays = 'a,x,1,0,1,"two\nlines"\n\n,,,,,\n'
    (root / "data/clicks/log.csv").write_text(header + stays + ",,\nb,x,1,1,7,t\nc,x,1,1,2,t\n\n")
    answer(root, "forget", "7", "--yes")
    assert (root / "data/clicks/log.csv").read_text() == header + stays + "c,x,1,1,2,t\n\n"


def test_one_body_of_events_may_hold_several_people(tmp_path):
    root, table = Workspace.create(tmp_path, 'format = "algolia"').root, with_ann(shapes.rows(40))
    shapes.write_events(root / "data/clicks/log.json", [{"events": list(shapes.algolia(table))}])
    answer(root, "forget", USER, "--yes")
    assert traces(root) == []
    assert len(ulter.read_log(root / "data/clicks", format="algolia")) == (table["user_id"] != USER).sum()


def test_a_seller_with_the_same_id_is_someone_else(tmp_path):
    root = Workspace.create(tmp_path, 'format = "metarank"').root
    events = [{"event": "item", "id": "i", "item": "x", "timestamp": 0, "fields": [{"name": "user", "value": "bob"}]}]
    for user in ("ann", "bob"):
        items = [{"id": "x", "fields": [{"name": "user", "value": "bob"}]}]
        events.append({"event": "ranking", "id": f"by-{user}", "timestamp": 1, "user": user, "items": items})
        events.append({"event": "interaction", "ranking": f"by-{user}", "timestamp": 2, "type": "click", "item": "x"})
    shapes.write_events(root / "data/clicks/log.json", events)
    answer(root, "forget", "bob", "--yes")
    assert list(map(json.loads, (root / "data/clicks/log.json").read_text().splitlines())) == events[:3]


def test_modes_are_kept_and_no_id_can_be_guessed_from_the_list(tmp_path):
    root = shop_with(tmp_path, user_table())
    (root / "data/clicks/log.csv").chmod(0o600)
    answer(root, "forget", "7", "--yes")
    assert (root / "data/clicks/log.csv").stat().st_mode & 0o777 == 0o600
    assert (root / "forgotten.key").stat().st_mode & 0o777 == 0o600
    assert hashlib.sha256(b"7").hexdigest() not in (root / "forgotten.txt").read_text()
    subprocess.run(["git", "init", "-q"], cwd=root, check=True)
    assert subprocess.run(["git", "check-ignore", "-q", "forgotten.key"], cwd=root).returncode == 0


@pytest.mark.parametrize("link", ["data/clicks/more.csv", "data/clicks/more"])
def test_nothing_behind_a_link_is_changed_and_it_is_not_done(tmp_path, link):
    root, outside = shop_with(tmp_path, user_table()), tmp_path / "outside"
    outside.mkdir()
    user_table().assign(impression_id=lambda rows: "x" + rows["impression_id"].astype(str)).to_csv(outside / "more.csv")
    (root / link).symlink_to(outside / "more.csv" if link.endswith(".csv") else outside)
    before = contents(outside)
    result = cli(root, "forget", "7", "--yes")
    assert result.exit_code == 2
    assert f"not complete. {link} " in result.stderr
    assert contents(outside) == before
    assert (root / link).is_symlink()
    assert 7 not in set(log_of(root)["user_id"])


def test_it_is_not_done_if_the_reader_still_finds_them(tmp_path, monkeypatch):
    monkeypatch.setattr(forgetting, "rewrite", lambda *given: 0)
    result = cli(shop_with(tmp_path, user_table()), "forget", "7", "--yes")
    assert result.exit_code == 2
    assert "data/clicks/log.csv still names them" in result.stderr


def test_a_query_that_only_they_made_leaves_judgments_of_every_kind(tmp_path):
    root = shop_with(tmp_path, with_ann(shapes.rows(40)))
    folder = root / "data/judgments"
    folder.mkdir()
    ratings = [{"query": query, "ratings": [{"docId": "a", "rating": "1"}]} for query in (QUERY, "lamp")]
    (folder / "workbench.json").write_text(json.dumps({"name": "ours", "judgmentRatings": ratings}, indent=2))
    (folder / "ranklib.txt").write_text(f"# qid:1: {QUERY}\n# qid:2: lamp\n3 qid:1 # a\n2 qid:2 # a\n")
    answer(root, "forget", USER, "--yes")
    assert json.loads((folder / "workbench.json").read_text()) == {"name": "ours", "judgmentRatings": ratings[1:]}
    assert (folder / "ranklib.txt").read_text() == "# qid:2: lamp\n2 qid:2 # a\n"
