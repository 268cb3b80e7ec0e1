"""The latest status of `ulter serve`, which it leaves in the workspace for `ulter status` and the nightly run."""

import json
from collections.abc import Mapping
from datetime import UTC, datetime
from typing import cast

from ulter.live.status import WrittenStatus
from ulter.ops.files import write_atomically
from ulter.ops.workspace import Workspace

STATUS_FILE = ".ulter/serving/status.json"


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
