"""Choose the shared store, by the variable ULTER_STREAM."""

import os

from ulter.ops.shared.in_valkey import ValkeyStore
from ulter.ops.shared.in_workspace import WorkspaceStore
from ulter.ops.shared.store import SharedStore
from ulter.ops.shared.valkey import STREAM_VARIABLE, Valkey
from ulter.ops.workspace import Workspace


def has_stream() -> bool:
    return bool(os.environ.get(STREAM_VARIABLE))


def valkey_store(workspace: Workspace) -> ValkeyStore | None:
    """None unless ULTER_STREAM is set. Nothing connects until it is used."""
    if not has_stream():
        return None
    return ValkeyStore(Valkey(os.environ[STREAM_VARIABLE], workspace.settings.registry.model))


def shared_store(workspace: Workspace) -> SharedStore:
    return valkey_store(workspace) or WorkspaceStore(workspace)


def every_store(workspace: Workspace) -> list[SharedStore]:
    """For deleting. A workspace that now has a stream may still hold what it served by itself."""
    in_valkey = valkey_store(workspace)
    return [WorkspaceStore(workspace), *([in_valkey] if in_valkey else [])]
