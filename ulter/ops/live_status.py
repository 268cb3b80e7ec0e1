"""The latest status of `ulter serve`, which it leaves in the shared store for `ulter status` and the nightly run."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import cast

from ulter.errors import PassingError
from ulter.live.status import WrittenStatus
from ulter.ops.shared.in_valkey import AWAY
from ulter.ops.shared.opening import shared_store
from ulter.ops.shared.store import SharedStore
from ulter.ops.workspace import Workspace

STATUS = "status.json"
LONGEST_PAUSE = timedelta(days=7)  # after which a team is taken to have given up the service


def write_status(store: SharedStore, status: Mapping[str, object]) -> None:
    """`status` is what `/status` gives. Write it at least once a minute, or the service is taken to have stopped."""
    written = {**status, "written": datetime.now(UTC).isoformat(timespec="seconds")}
    store.publish(STATUS, json.dumps(written).encode())


def read_status(store: SharedStore) -> WrittenStatus | None:
    """None if no service has left one. A damaged one counts as none, since the service writes it afresh."""
    content = store.read(STATUS)
    try:
        return cast(WrittenStatus, json.loads(content or b""))
    except ValueError:
        return None


def status_and_store_alerts(workspace: Workspace) -> tuple[WrittenStatus | None, list[str]]:
    """The store's own alerts come apart, since only design "auto" leaves a status, and none is read if it is away."""
    store = shared_store(workspace)
    try:
        return read_status(store), store.alerts()
    except PassingError:
        return None, [AWAY]


def has_control_group(workspace: Workspace) -> bool:
    """Whether `ulter serve` has lately served this workspace with design "auto". A team that only exports has none."""
    if workspace.settings.serving.design != "auto":
        return False
    status = read_status(shared_store(workspace))
    if status is None:
        return False
    return datetime.now(UTC) - datetime.fromisoformat(status["written"]) < LONGEST_PAUSE
