"""A workspace that release 0.1.0 filled, with simulated clicks. Never regenerate it.

Version 1 is an SVM and version 2 has trees. Its expected.json holds what that release printed for `status`,
and for `score` on rows.csv, which has missing values and an unseen category.
"""

import json
import tarfile
from pathlib import Path

import numpy as np
import pytest

from tests.helpers import ROOT, answer
from ulter.simulation import simulate, synthetic_corpus


def test_it_opens_scores_the_same_exports_and_trains_on(tmp_path, prefect_url):
    with tarfile.open(ROOT / "tests/stored/workspace-0.1.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "shop"
    then = json.loads((folder / "expected.json").read_text())

    status = answer(folder, "status")
    for name in ("champion", "data_version", "history"):
        assert status[name] == then["status"][name]
    assert all(
        old.items() <= new.items() for old, new in zip(then["status"]["decisions"], status["decisions"], strict=True)
    )
    for version, scores in then["scores"].items():
        scored = answer(folder, "score", folder / "rows.csv", "--version", version)
        assert scored["scores"] == pytest.approx(scores, abs=1e-12)
        assert scored["ids"]["doc_id"] == [line.split(",")[1] for line in (folder / "rows.csv").read_text().split()[1:]]
        for engine in ("solr", "opensearch", "painless"):
            files = {Path(path).name: path for path in answer(folder, "export", version, "--to", engine)["files"]}
            assert json.loads(Path(files["samples.json"]).read_text())["rerank_depth"] == 10
            assert ("features.json" in files) == (engine != "painless")

    from ulter.ops.data import versioning
    from ulter.ops.registry.registry import Registry
    from ulter.ops.workspace import Workspace

    workspace = Workspace.open(folder)
    first_data = versioning.recall(workspace, Registry(workspace).version(1).tags["data_version"])
    assert sorted(first_data.hashes) == ["data/clicks/01.csv", "data/features/features.csv"]

    corpus = synthetic_corpus(100, 10, 6, seed=0)
    clicks = simulate(corpus, 2500, start="2026-03-01", prefix="m3-", seed=3, designs={"swap": 0.5}, people=1000)
    clicks.to_csv(folder / "data/clicks/03.csv", index=False)
    result = answer(folder, "run")
    assert (result["version"], result["counts"]["rows"]) == (3, 75_000) and result["status"] in ("promoted", "kept")
    newest = answer(folder, "score", folder / "rows.csv", "--version", 3)["scores"]
    assert np.corrcoef(newest, then["scores"]["2"])[0, 1] > 0.7
    assert answer(folder, "rollback")["champion"] == (2 if result["status"] == "promoted" else 1)


@pytest.mark.tools
def test_a_version_with_an_earlier_kind_of_memory_is_reproduced_by_its_features_only_form(tmp_path):
    with tarfile.open(ROOT / "tests/stored/workspace-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    found = answer(tmp_path / "shop", "reproduce", 1)
    assert found["reproduced"]
    assert found["forms"] == ["features-only"]
    assert "trained by an earlier release" in found["note"]


def test_a_workspace_with_a_served_record_and_erased_users_opens_and_trains_on(tmp_path, prefect_url):
    """Release 0.2.0 served its 1,500 pages, erased user 7, and promoted version 1."""
    with tarfile.open(ROOT / "tests/stored/workspace-0.2.0.tar.xz") as archive:
        archive.extractall(tmp_path, filter="data")
    folder = tmp_path / "shop"
    then = json.loads((folder / "expected.json").read_text())
    assert answer(folder, "status")["history"] == then["status"]["history"]
    assert answer(folder, "score", folder / "rows.csv")["scores"] == pytest.approx(then["scores"], abs=1e-12)

    rows = "".join(f"old-{user},q0,{user},d0-0,1,0,2020-01-01\n" for user in (7, 8))
    (tmp_path / "bucket").mkdir()
    (tmp_path / "bucket/old.csv").write_text("impression_id,query_id,user_id,doc_id,position,click,timestamp\n" + rows)
    settings = (folder / "ulter.toml").read_text()
    (folder / "ulter.toml").write_text(settings + f'[source]\naddress = "{(tmp_path / "bucket").as_uri()}"\n')
    answer(folder, "pull")
    pulled = folder / "data/clicks/pulled/old.csv"
    assert pulled.read_text().splitlines()[1:] == rows.splitlines()[1:]
    pulled.unlink()

    (folder / "ulter.toml").write_text(settings.replace("[train]", "[train]\nseed = 1"))
    result = answer(folder, "run")
    assert result["version"] == 2
    assert result["counts"] == then["counts"]
    assert answer(folder, "forget", 8, "--yes")["model_versions"] == [2, 1]
