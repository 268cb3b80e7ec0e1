"""The latest status of `ulter serve`, which it leaves in the workspace for `ulter status` and the nightly run."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime, timedelta
from typing import cast

from ulter.live.status import WrittenStatus
from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace

STATUS_FILE = ".ulter/serving/status.json"
LONGEST_PAUSE = timedelta(days=7)  # after which a team is taken to have given up the service


def write_status(workspace: Workspace, status: Mapping[str, object]) -> None:
    """`status` is what `/status` gives. Write it at least once a minute, or the service is taken to have stopped."""
    written = {**status, "written": datetime.now(UTC).isoformat(timespec="seconds")}
    # Two writers would share one draft.
    with workspace.lock("status"):
        write_atomically(workspace.own_path(STATUS_FILE), json.dumps(written))


def read_status(workspace: Workspace) -> WrittenStatus | None:
    """None if no service has left one. A damaged file counts as none, since the service writes it afresh."""
    try:
        stored = json.loads((workspace.root / STATUS_FILE).read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    return cast(WrittenStatus, stored)


def has_control_group(workspace: Workspace) -> bool:
    """Whether `ulter serve` has lately served this workspace with design "auto". A team that only exports has none."""
    status = read_status(workspace)
    if status is None or workspace.settings.serving.design != "auto":
        return False
    return datetime.now(UTC) - datetime.fromisoformat(status["written"]) < LONGEST_PAUSE
