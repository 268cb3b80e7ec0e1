"""Whether any worker fails to record or to learn, and the status that says so.

Workers tell each other through a Prometheus gauge. It is kept in a mapped file, so it works even on a full disk.
"""

import time
from collections.abc import Collection
from pathlib import Path
from typing import cast

from prometheus_client import multiprocess

from ulter.live.status import ServiceStatus, Status

FAILURE_GAUGE = "ulter_last_failure_timestamp_seconds"
RECORD, STREAM, CATALOGUE = "record", "stream", "catalogue"
FAILING_SECONDS = 2  # a worker sets the gauge far more often than this, for as long as it fails
ALERTS = {
    RECORD: (
        "Recording has stopped, so training will miss these pages. "
        "The disk, or the buffer for ULTER_STREAM, may be full: see the service's log."
    ),
    STREAM: (
        "Events cannot be written to the stream, so they are neither judged nor learnt from. "
        "The disk, or the buffer for ULTER_STREAM, may be full: see the service's log."
    ),
    CATALOGUE: (
        "The catalogue's files cannot be read, so it stays as it was. The service's log names the file and the cause."
    ),
}


def failing_parts(metrics_folder: Path) -> set[str]:
    """Those of the parts in ALERTS that are failing in any worker."""
    files = [str(path) for path in metrics_folder.glob("gauge_max_*.db")]
    failing = set()
    for metric in multiprocess.MultiProcessCollector.merge(files):
        for sample in metric.samples:
            if sample.name == FAILURE_GAUGE and time.time() - sample.value < FAILING_SECONDS:
                failing.add(sample.labels["part"])
    return failing


def recording_state(failing: Collection[str], *, is_recording: bool) -> str:
    if not is_recording:
        return "off"
    return "failing" if RECORD in failing else "on"


def service_status(
    status: Status, failing: Collection[str], *, is_recording: bool
) -> ServiceStatus:
    """With `recording`, and an alert for each part that is failing now. `status` may have older ones of both."""
    recording = recording_state(failing, is_recording=is_recording)
    alerts = [alert for alert in status["alerts"] if alert not in ALERTS.values()]
    alerts += [alert for part, alert in ALERTS.items() if part in failing]
    return cast(ServiceStatus, {**status, "recording": recording, "alerts": alerts})
