"""A user's own DVC files beside ours."""

import pytest

from ulter import SettingsError
from ulter.ops.data import versioning
from ulter.ops.workspace import Workspace


def with_pipeline(folder, stages):
    workspace = Workspace.create(folder)
    (folder / "data/clicks/log.csv").write_text("clicks")
    (folder / "dvc.yaml").write_text(f"stages: {stages}")
    return workspace


def test_a_pipeline_may_read_the_data(tmp_path):
    workspace = with_pipeline(tmp_path, "{count: {cmd: wc, deps: [data/clicks], outs: [count.txt]}}")
    assert list(versioning.record(workspace).hashes) == ["data/clicks/log.csv"]


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        ("{fetch: {cmd: cp, outs: [data/clicks/log.csv]}}", "no other DVC file may track.*data/clicks/log.csv"),
        ("{a: {cmd: cp, deps: [x], outs: [z]}, b: {cmd: cp, deps: [z], outs: [x]}}", "pipeline file.*dvc.yaml"),
        ("[", "pipeline file.*dvc.yaml"),
    ],
)
def test_a_pipeline_that_is_in_the_way_is_named_and_nothing_is_recorded(tmp_path, stages, message):
    with pytest.raises(SettingsError, match=message):
        versioning.record(with_pipeline(tmp_path, stages))
    assert not (tmp_path / "data.dvc").exists()


def test_a_data_dvc_of_the_teams_own_is_not_overwritten(tmp_path):
    workspace = with_pipeline(tmp_path, "{}")
    theirs = "outs:\n- md5: 0cc175b9c0f1b6a831c399e269772661\n  path: weights\n"
    (tmp_path / "data.dvc").write_text(theirs)
    with pytest.raises(SettingsError, match="data.dvc tracks weights"):
        versioning.record(workspace)
    assert (tmp_path / "data.dvc").read_text() == theirs
