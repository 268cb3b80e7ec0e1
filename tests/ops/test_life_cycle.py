"""The pipeline and the registry, against the real Prefect, MLflow, DVC and Great Expectations."""

import io
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.helpers import add_days, answer, cli, contents, corpus, public
from tests.ranking.test_no_features import CLICKS
from ulter.arrays import Scratch
from ulter.logs.assemble import assemble
from ulter.ops.data.jobs import Job, Workers
from ulter.ops.registry.history import Move, rejected, succession
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace
from ulter.simulation import Users, incumbent
from ulter.sources.schema import ReadOptions
from ulter.sources.tables.batches import Source


def registry(folder):
    return Registry(Workspace.open(folder))


def git(folder, *arguments):
    return subprocess.run(["git", "-C", folder, *arguments], capture_output=True, text=True, check=True).stdout


def configure(folder, text):
    (folder / "ulter.toml").write_text((folder / "ulter.toml").read_text() + text)


PLAIN_MLFLOW = """
import json, sys
sys.modules["ulter"] = None
import mlflow, pandas
mlflow.set_tracking_uri("sqlite:///mlruns/mlflow.db")
model = mlflow.pyfunc.load_model("models:/ulter-ranker@champion")
print(json.dumps(model.predict(pandas.read_csv(sys.argv[1])).tolist()))
"""


def assert_plain_mlflow_scores_alike(folder, file):
    loaded = subprocess.run([sys.executable, "-c", PLAIN_MLFLOW, file], cwd=folder, capture_output=True, text=True)
    assert loaded.returncode == 0, loaded.stderr
    np.testing.assert_allclose(
        json.loads(loaded.stdout), pd.read_csv(io.StringIO(cli(folder, "score", file).stdout))["score"], atol=1e-12
    )


def test_promote_unchanged_keep_and_refuse(workspace):
    git(workspace.parent, "init", "-q")
    assert answer(workspace, "status")["champion"] is None
    first = answer(workspace, "run")
    assert (first["status"], first["version"], first["champion"]) == ("promoted", 1, 1)
    assert first["data_version"] in (workspace / "data.dvc").read_text()
    assert git(workspace, "ls-files") == "" and "data/" not in git(workspace, "status", "--short", "-uall")

    (workspace / "data/.DS_Store").write_text("stray")
    again = answer(workspace, "run")
    assert (again["status"], again["version"], again["report"]) == ("unchanged", 1, first["report"])

    add_days(workspace, 2)
    kept = answer(workspace, "run")
    assert (kept["status"], kept["version"], kept["champion"]) == ("kept", 2, 1)
    assert "Drift since the champion" in (report := Path(kept["report"]).read_text())
    assert "<h1>Version 2 is not promoted; version 1 stays</h1>" in report
    assert "No clear change in clicks against version 1" in report
    assert "more clicks than your first stage" in report
    client = registry(workspace).client
    assert {alias: int(number) for alias, number in client.get_registered_model("ulter-ranker").aliases.items()} == {
        "champion": 1,
        "challenger": 2,
    }
    run = client.get_run(kept["run_id"])
    assert {"lift_over_first_stage", "percent_over_first_stage/clicks", "percent_over_logged/clicks"} <= set(
        run.data.metrics
    )
    assert {"lift", "validation_dcg/svm", "validation_dcg/naive", "propensity", "tuning/svm"} <= set(run.data.metrics)
    assert run.inputs.dataset_inputs[0].dataset.digest in kept["data_version"] and run.info.run_name.startswith(
        "v2 svm not promoted, v1 stays"
    )
    assert {"report.html", "curve.json", "validation.json", "model"} <= {
        file.path for file in client.list_artifacts(kept["run_id"])
    }

    bad = add_days(workspace, 3)
    bad.assign(click=bad["click"].mask(bad.index.isin([4, 9]), 7)).to_csv(workspace / "data/clicks/03.csv", index=False)
    data = contents(workspace / "data")
    refused = cli(workspace, "run")
    assert refused.exit_code == 2 and "Traceback" not in refused.stderr
    assert 'data/clicks/03.csv: "click is 0 or 1" fails on 2 rows (first: line 6, 7)' in refused.stderr
    failed = client.search_runs([run.info.experiment_id])[0]
    assert (failed.info.status, failed.data.tags["validation"]) == ("FAILED", "failed")
    assert contents(workspace / "data") == data
    status = answer(workspace, "status")
    assert (status["champion"], [row["decision"] for row in status["decisions"]]) == (1, ["kept", "promoted"])
    assert not [
        name
        for folder in ("mlruns", "reports")
        for name, data in contents(workspace / folder).items()
        if b"private-u" in data
    ]


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda rows: rows.drop(columns="position"), r"01.csv: no column position in its 50,000 rows"),
        (lambda rows: rows.assign(click=0), "01.csv: 0 clicks in 50,000 rows"),
        (lambda rows: rows[:0].iloc[:, :0], r"01.csv: the file is empty \(0 rows\)"),
        (lambda rows: rows[:300], "there are enough rows.*rows is 300, and must be at least 500"),
        (
            lambda rows: rows.assign(original_position=1),
            r"impressions with original positions that are not a permutation.*impression m1-",
        ),
        (lambda rows: rows.assign(doc_id="new" + rows["doc_id"]), "feature_coverage is 0"),
        (lambda rows: pd.concat([rows, rows[:9000]]), "set_aside_share is 0.153.*repeats"),
    ],
)
def test_bad_data_exits_2_with_the_cause(workspace, damage, message):
    path = workspace / "data/clicks/01.csv"
    damage(pd.read_csv(path)).to_csv(path, index=False)
    result = cli(workspace, "run", "--json")
    assert (
        result.exit_code == 2
        and re.search(message, json.loads(result.stdout)["error"])
        and "Traceback" not in result.stderr
    )
    assert answer(workspace, "status")["decisions"] == []


@pytest.mark.parametrize(
    ("expectations", "message"),
    [
        ([], "0 expectations"),
        ([{"type": "expect_column_values_to_be_in_sett", "kwargs": {"column": "click"}}], "not a valid suite"),
        ([{"type": "expect_column_values_to_not_be_null", "kwargs": {"column": "clik"}}], "no column clik"),
        (
            [{"type": "expect_column_mean_to_be_between", "kwargs": {"column": "click", "max_value": 0.01}}],
            "observed: 0.1",
        ),
        (
            [{"type": "expect_column_values_to_match_regex", "kwargs": {"column": "user_id", "regex": "^x"}}],
            r"50,000 rows \(first: line 2\)",
        ),
    ],
)
def test_a_users_suite_is_obeyed_and_a_broken_one_is_an_error(workspace, expectations, message):
    (workspace / "expectations/clicks.json").write_text(json.dumps({"name": "clicks", "expectations": expectations}))
    result = cli(workspace, "run")
    assert result.exit_code == 2 and re.search(message, result.stderr)


def test_a_leak_stops_the_run_with_its_name(workspace):
    rows = pd.read_csv(workspace / "data/clicks/01.csv")
    rows.assign(dwell=rows["click"] * 30).to_csv(workspace / "data/clicks/01.csv", index=False)
    (workspace / "ulter.toml").write_text('feature_columns = ["dwell"]')
    result = cli(workspace, "run")
    assert result.exit_code == 2 and "The feature dwell seems to be known only after the click" in result.stderr


def test_rollback_follows_the_history_and_the_model_stays_out(workspace):
    (workspace / "ulter.toml").write_text('[train]\nlearner = "position"\n[bias]\nmethod = "harvest"')
    blind = answer(workspace, "run")
    assert blind["status"] == "kept" and "no measured curve" in Path(blind["report"]).read_text()
    (workspace / "ulter.toml").write_text(
        '[train]\nlearner = "naive"\nC = 0.001\n[bias]\nmethod = "assumed"\neta = 1\n[gate]\nmanual = true'
    )
    held = answer(workspace, "run")
    assert (held["status"], held["outcome"]) == ("kept", "better") and "assumption" in " ".join(held["reasons"])
    assert registry(workspace).version(2).tags["bias"] == "assumption"
    assert cli(workspace, "rollback").exit_code == cli(workspace, "promote", 9).exit_code == 2
    assert answer(workspace, "promote", 1)["changed"] and answer(workspace, "promote", 2, "--why", "trial")["changed"]
    assert not answer(workspace, "promote", 2)["changed"]

    (workspace / "ulter.toml").write_text('[train]\nlearner = "linear"')
    add_days(workspace, 2)
    assert answer(workspace, "run")["champion"] == 3
    assert answer(workspace, "rollback")["champion"] == 2
    assert answer(workspace, "run")["status"] == "unchanged"
    add_days(workspace, 3)
    again = answer(workspace, "run")
    assert (again["outcome"], again["champion"]) == ("better", 2) and "rolled back" in again["reasons"][0]

    registry(workspace).client.set_registered_model_alias("ulter-ranker", "champion", "4")
    history = answer(workspace, "status")["history"]
    assert [(move["action"], move["after"]) for move in history] == [
        ("promote", 1),
        ("promote", 2),
        ("gate", 3),
        ("rollback", 2),
        ("outside", 4),
    ]
    assert history[1]["why"] == "trial" and all(move["who"] and move["when"] for move in history)
    assert [answer(workspace, "rollback")["champion"] for _ in range(2)] == [2, 1]


def test_promote_3_promote_7_roll_back_gives_3():
    moves = [Move("promote", None, 3, "", "", ""), Move("promote", 3, 7, "", "", "")]
    assert succession(moves)[-2] == 3
    assert rejected([*moves, Move("outside", 7, 3, "", "", "")]) == {7}
    assert rejected([*moves, Move("rollback", 7, 3, "", "", ""), Move("promote", 3, 7, "", "", "")]) == set()


def test_what_changes_during_a_run_does_not_reach_it(workspace, monkeypatch):
    (workspace / "ulter.toml").write_text('[train]\nlearner = "naive"\n[gate]\nmanual = true')
    answer(workspace, "run")
    (workspace / "ulter.toml").write_text('[train]\nlearner = "linear"')
    from ulter.ops.registry import tracking

    start_run = tracking.start_run

    def meanwhile(*arguments):
        add_days(workspace, 2)
        (workspace / "data/clicks/01.csv").write_text("overwritten")
        registry(workspace).client.set_registered_model_alias("ulter-ranker", "champion", "1")
        return start_run(*arguments)

    monkeypatch.setattr(tracking, "start_run", meanwhile)
    result = answer(workspace, "run")
    assert (result["counts"]["rows"], result["outcome"], result["status"], result["champion"]) == (
        50_000,
        "better",
        "kept",
        1,
    )


def test_a_change_of_features_leaves_a_version_to_promote_and_to_reproduce(workspace):
    answer(workspace, "run")
    corpus().frame().drop(columns="f2").to_csv(workspace / "data/features/features.csv", index=False)
    held = answer(workspace, "run")
    assert (held["status"], held["version"]) == ("kept", 2) and "champion needs the feature f2" in held["reasons"][0]
    answer(workspace, "promote", 2)
    add_days(workspace, 2, rankers=corpus().grades)
    behind = answer(workspace, "run")
    metrics = registry(workspace).client.get_run(behind["run_id"]).data.metrics
    assert metrics["lift_over_logged"] == behind["lift_over_logged"] < 0 and metrics["champion_over_logged_high"] < 0
    assert behind["champion_is_behind"] and "has fallen behind" in Path(behind["report"]).read_text()
    for version in "12":
        registry(workspace).client.delete_model_version("ulter-ranker", version)
    assert answer(workspace, "reproduce", 3)["largest_difference"] == 0


def test_a_version_is_reproduced_with_its_own_holdout_and_not_todays(workspace):
    usual = (workspace / "ulter.toml").read_text()
    configure(workspace, "\n[gate]\nholdout_days = 1\n")
    answer(workspace, "run")
    (workspace / "ulter.toml").write_text(usual)
    assert answer(workspace, "reproduce", 1)["largest_difference"] == 0


def test_versions_that_remember_their_holdouts_can_be_compared(workspace):
    (workspace / "data/features/features.csv").unlink()
    times = pd.to_datetime(CLICKS["timestamp"])
    for share in (0.6, 1):
        CLICKS[times <= times.quantile(share)].to_csv(workspace / "data/clicks/01.csv", index=False)
        answer(workspace, "run")
    versions = registry(workspace)
    older, newer = (versions.ranker(versions.version(number)) for number in (1, 2))
    assert newer.fitted_on.until < newer.trained_until
    log = ulter.read_log(CLICKS)
    verdict = ulter.compare(newer, older, log, ulter.calibrate(log))
    assert verdict.low < verdict.lift < verdict.high
    assert answer(workspace, "reproduce", 2)["largest_difference"] == 0


def test_a_moved_workspace_reproduces_from_the_remote(workspace, tmp_path):
    answer(workspace, "run")
    (workspace / ".dvc/config").write_text(
        f"[core]\nno_scm = true\nremote = shelf\n['remote \"shelf\"']\nurl = {tmp_path / 'shelf'}\n"
    )
    (workspace / "data/clicks/01.csv").unlink()
    add_days(workspace, 2)
    answer(workspace, "run")

    moved = tmp_path / "autre répertoire"
    workspace.rename(moved)
    for local in (".dvc/cache", ".ulter"):
        shutil.rmtree(moved / local)
    (moved / "ulter.toml").write_text("")
    data = contents(moved / "data")
    assert [answer(moved, "reproduce", version)["largest_difference"] for version in (1, 2)] == [0, 0]
    assert contents(moved / "data") == data
    assert_plain_mlflow_scores_alike(moved, moved / "data/features/features.csv")
    assert answer(moved, "run")["version"] == 3 and not workspace.exists()

    for store in (tmp_path / "shelf", moved / ".dvc/cache"):
        for path in store.rglob("*"):
            if path.is_file() and path.suffix != ".dir":
                path.chmod(0o644)
                path.write_bytes(b"rot")
    assert cli(moved, "reproduce", 1).exit_code in (1, 2)


def test_a_cached_run_equals_a_cold_one_and_the_cache_is_bounded(workspace, tmp_path):
    first, second = pd.read_csv(workspace / "data/clicks/01.csv"), add_days(workspace, 2)
    (workspace / "data/clicks/02.csv").unlink()
    first[:-5].to_csv(workspace / "data/clicks/01.csv", index=False)
    answer(workspace, "run")
    known = {path: path.stat().st_mtime_ns for path in (workspace / ".ulter/cache").glob("*/*/*")}
    pd.concat([first[-25:], second]).to_csv(
        workspace / "data/clicks/02.csv", index=False
    )  # the rest of an impression, and repeats
    cached = answer(workspace, "run")
    assert cached["counts"]["rows"] == 100_000 and known == {path: path.stat().st_mtime_ns for path in known}
    shutil.rmtree(workspace / ".ulter/cache")
    assert answer(workspace, "reproduce", 2)["largest_difference"] == 0
    configure(workspace, "cache_gb = 0\n[gate]\nk = 5")
    answer(workspace, "run")
    assert not list((workspace / ".ulter/cache").iterdir())


def test_the_cache_takes_any_column_name_and_notices_a_lost_empty_file(tmp_path):
    table = pd.DataFrame({"impression_id": list("aabb"), "doc_id": list("xyxy"), "position": [1, 2] * 2})
    table.assign(click=[1, 0] * 2, button_text=["buy"] * 2 + ["add"] * 2).to_csv(tmp_path / "log.csv", index=False)
    job = Job(Source("log.csv", tmp_path / "log.csv"), ReadOptions(), [], tmp_path / "job")
    job.run()
    next(path for path in job.folder.glob("*/*") if not path.stat().st_size).unlink()
    Workers(memory_gb=1).read([job])
    log = assemble(job.pieces(), [], job.options, source="log.csv", scratch=Scratch()).checked()
    assert log.labels == {"button_text": ["add", "buy"]}


def test_text_from_the_log_stays_text(workspace):
    from prefect.client.orchestration import get_client

    add_days(workspace, 1, users={"<b>x</b>": Users(), "$\\x$ \x1b[2J": Users(eta=0.5)})
    result = answer(workspace, "run")
    page = Path(result["report"]).read_text()
    assert "&lt;b&gt;x&lt;/b&gt;" in page and "<b>" not in page and not re.search(r"""(src|href)=["'](?!data:)""", page)
    printed = cli(workspace, "calibrate").stdout
    assert "<b>x</b>" in printed and "\x1b" not in printed
    corpus().frame()[:2].assign(doc_id=["=1+1", "-7"]).to_csv(workspace / "rows.csv", index=False)
    assert [line.split(",")[1] for line in cli(workspace, "score", workspace / "rows.csv").stdout.splitlines()] == [
        "doc_id",
        "'=1+1",
        "-7",
    ]
    with get_client(sync_client=True) as client:
        summary = next(artifact.data for artifact in client.read_artifacts() if result["run_id"][:8] in artifact.data)
    assert all(paragraph.startswith("**") for paragraph in summary.split("\n\n"))
    assert "<b>" not in summary


def test_judgments_exports_and_live_tests_reach_the_version(workspace):
    graded = corpus(50, seed=7)
    lines = [
        f"{grade:.0f} qid:{query} " + " ".join(f"{n}:{x}" for n, x in enumerate(row, 1))
        for grade, query, row in zip(graded.grades, graded.query, graded.features, strict=True)
    ]
    (workspace / "data/judgments.txt").write_text("\n".join(lines))
    result = answer(workspace, "run")
    assert registry(workspace).client.get_run(result["run_id"]).data.metrics["true_ndcg/challenger"] > 0.85
    exported = answer(workspace, "export", "--to", "painless")
    assert json.loads(Path(exported["files"][0]).read_text())["rescore"]["window_size"] == result["depth"] == 10
    from tests.evaluation.test_online import split_test

    split_test(0, 0.2).to_csv(workspace / "live.csv", index=False)
    outcome = answer(workspace, "online", workspace / "live.csv", "--version", 1)["outcome"]
    assert registry(workspace).version(1).tags["online_outcome"] == outcome


@pytest.mark.parametrize(
    ("files", "settings"),
    [
        (["clicks.csv.gz", "features.csv"], None),
        ([], 'feature_columns = ["popularity", "vote_*", "budget", "runtime", "release_date"]'),
        (["events.jsonl.gz"], 'format = "metarank"\nintervention = "shuffle"\n[train]\nlearner = "svm"'),
    ],
    ids=["two tables", "one table", "events"],
)
def test_ranklens_goes_from_its_log_to_a_champion(tmp_path, prefect_url, files, settings):
    assert cli(tmp_path, "init", ".").exit_code == 0
    for name in files:
        shutil.copy(public(f"ranklens/{name}"), tmp_path / "data")
    if not files:
        clicks, features = (pd.read_csv(public(f"ranklens/{name}")) for name in ("clicks.csv.gz", "features.csv"))
        clicks.merge(features, how="left").to_parquet(tmp_path / "data/clicks.parquet")
    if settings:
        (tmp_path / "ulter.toml").write_text(settings)
    assert answer(tmp_path, "run")["status"] == "promoted"
    if not settings:
        assert_plain_mlflow_scores_alike(tmp_path, tmp_path / "data/features.csv")


def test_a_person_may_allow_a_form_that_never_passed(workspace):
    add_days(workspace, 1, rankers=incumbent(corpus(), "hidden"), impressions=40_000, designs={"shuffle": 0.2})
    (workspace / "ulter.toml").write_text('[train]\nlearner = "linear"')
    corpus().frame()[:30].to_csv(workspace / "rows.csv", index=False)
    corpus().frame()[:30].assign(first_stage_position=[*range(1, 11)] * 3).to_csv(workspace / "pages.csv", index=False)
    assert answer(workspace, "run")["forms"] == {"context": "better", "features-only": "worse"}
    assert_plain_mlflow_scores_alike(workspace, workspace / "pages.csv")
    for command in (["score", "rows.csv"], ["export", "--to", "solr"]):
        assert "never passed the gate" in cli(workspace, *command).stderr
    (folder,) = (path.parent for path in (workspace / "mlruns").rglob("model/MLmodel"))
    as_registered = contents(folder)
    assert answer(workspace, "promote", 1) == {"champion": 2, "changed": True}
    assert contents(folder) == as_registered
    assert answer(workspace, "promote", 1) == {"champion": 2, "changed": False}
    assert_plain_mlflow_scores_alike(workspace, workspace / "rows.csv")
    assert answer(workspace, "reproduce", 2)["reproduced"]
    assert answer(workspace, "rollback")["champion"] == 1
    assert "never passed the gate" in cli(workspace, "score", "rows.csv").stderr
