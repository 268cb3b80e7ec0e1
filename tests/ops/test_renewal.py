"""Renewing the champion's memory, against the real Prefect, MLflow and DVC."""

import json
from pathlib import Path

import pytest

from tests.helpers import add_days, answer
from tests.ops.test_life_cycle import configure, registry
from ulter.ops import live_status
from ulter.ops.registry import lifecycle, renewal
from ulter.ops.registry.history import Move, Policies, rejected, succession
from ulter.ops.shared.in_workspace import FOLDER, WorkspaceStore
from ulter.ops.workspace import Workspace
from ulter.report.result import RunResult


def test_a_run_that_keeps_the_champion_renews_its_memory(workspace):
    configure(workspace, "\n[gate]\nrenew = true\n")
    assert answer(workspace, "run")["champion"] == 1
    add_days(workspace, 2, 1500)
    run = answer(workspace, "run")
    assert (run["status"], run["version"], run["renewal"], run["champion"]) == ("kept", 2, 3, 3)
    assert "version 1 stays, with its memory renewed as version 3" in Path(run["report"]).read_text("utf-8")

    store = registry(workspace)
    first, third = store.version(1), store.version(3)
    old, new = store.ranker(first), store.ranker(third)
    assert (new.context.terms, new.rerank_depth) == (old.context.terms, old.rerank_depth)
    assert new.seen.time > old.seen.time
    assert (third.renews, third.tags["lift"]) == (1, first.tags["lift"])
    assert store.stored(third, "bias") == store.stored(first, "bias")
    assert store.aliased("challenger") == 2
    assert answer(workspace, "reproduce", "3")["reproduced"]
    again = answer(workspace, "run")
    assert (again["status"], again["version"], again["champion"]) == ("unchanged", 2, 3)

    state = lifecycle.read_state(store)
    assert [version.number for version in state.versions] == [2, 1]
    store.promote(2, "By hand.")
    assert not lifecycle.read_state(store).earlier_runs.rejected
    assert len(lifecycle.read_state(store).earlier_runs.former()) == 1

    def renew_as_part_of(run_id, state):
        return renewal.renew(store, RunResult("data", [], run_id=run_id), state, new, {})

    # A renewal that began before that promotion moves nothing.
    assert renew_as_part_of(first.run_id, state) is None
    assert store.champion() == 2

    experiment = store.client.get_run(first.run_id).info.experiment_id
    later_run = store.client.create_run(experiment).info.run_id
    state = lifecycle.read_state(store)
    assert renew_as_part_of(later_run, state) == 5
    assert renew_as_part_of(later_run, state) == 5
    assert store.rollback("Sales fell.").after == 3
    assert list(lifecycle.read_state(store).earlier_runs.rejected) == [5]

    # The service still has version 1 when it takes that policy off.
    for _ in range(2):
        assert store.follow_the_service("fallback", 1, None, "It loses.")
    assert [move.action for move in store.history()[-2:]] == ["rollback", "fallback"]
    assert store.champion() is None


def test_a_policy_that_was_taken_off_covers_its_renewals():
    policies = Policies({3: 1, 6: 4})
    steps = [("gate", None, 1), ("gate", 1, 3), ("gate", 3, 4), ("gate", 4, 6), ("fallback", 6, 3)]
    moves = [Move(*step, "", "", "") for step in steps]
    assert succession(moves, policies) == [3]
    assert rejected(moves, policies) == {6}
    assert rejected([*moves, Move("restore", 3, 4, "", "", "")], policies) == set()


@pytest.mark.parametrize(
    ("design", "written", "expected"),
    [("auto", "never", False), ("auto", "now", True), ("auto", "long ago", False), ("swap", "now", False)],
)
def test_there_is_a_control_group_only_where_the_service_runs_with_one(tmp_path, design, written, expected):
    (tmp_path / "ulter.toml").write_text(f'[serving]\ndesign = "{design}"\n')
    workspace = Workspace.open(tmp_path)
    if written != "never":
        live_status.write_status(WorkspaceStore(workspace), {})
    if written == "long ago":
        (tmp_path / FOLDER / live_status.STATUS).write_text(json.dumps({"written": "2020-01-01T00:00:00+00:00"}))
    assert live_status.has_control_group(workspace) == expected
