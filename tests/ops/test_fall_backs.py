"""What the controller's changes do to a real registry, and what the nightly run then makes of them."""

import pytest

from ulter.ops.registry import tracking
from ulter.ops.registry.history import rejected
from ulter.ops.registry.registry import Registry
from ulter.ops.workspace import Workspace


@pytest.fixture
def registry(tmp_path):
    """The gate has promoted version 1 and then version 2. Version 3 waits."""
    made = Registry(Workspace.create(tmp_path))
    for _ in range(3):
        made.add(tracking.start_run(made.client, made.workspace, "none"), {}, "")
    for number in (1, 2):
        made.promote_if_unchanged(number, "", number - 1)
    return made


def later_moves(registry):
    return [(move.action, move.before, move.after) for move in registry.history()[2:]]


def test_a_version_is_rejected_from_its_fall_back_until_its_restore(registry):
    for _ in range(2):  # the second is a retry, after a kill
        assert registry.follow_the_service("fallback", 2, 1, "It lost.")
    assert registry.champion() == 1
    assert rejected(registry.history()) == {2}
    assert registry.follow_the_service("fallback", 1, None, "It lost too.")
    assert registry.champion() is None
    assert registry.follow_the_service("restore", None, 2, "It is mended.")
    assert later_moves(registry) == [("fallback", 2, 1), ("fallback", 1, None), ("restore", None, 2)]
    assert rejected(registry.history()) == {1}


def test_neither_undoes_a_promotion(registry):
    registry.promote_if_unchanged(3, "", 2)
    assert not registry.follow_the_service("fallback", 2, None, "It lost.")
    assert not registry.follow_the_service("restore", None, 2, "It is mended.")
    assert registry.champion() == 3
    assert later_moves(registry) == [("gate", 2, 3), ("fallback", 2, 3)]
