"""The service's Prometheus metrics, summed over its workers."""

import os

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)

SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.025, 0.05, 0.1, 0.5, 2)


class Metrics:
    """What /metrics reports to Prometheus."""

    def __init__(self) -> None:
        own = self._registry = CollectorRegistry()
        self.requests = Counter(
            "ulter_requests", "Requests answered.", ["path", "status"], registry=own
        )
        self.seconds = Histogram(
            "ulter_request_seconds", "Time to answer.", ["path"], buckets=SECONDS, registry=own
        )
        self.version = Gauge(
            "ulter_model_version",
            "The champion; 0 for none.",
            multiprocess_mode="mostrecent",
            registry=own,
        )
        self._written = Counter(
            "ulter_recorded", "Pages and feedback written.", ["kind"], registry=own
        )
        self._lost = Counter(
            "ulter_unrecorded",
            "Pages and feedback that could not be written.",
            ["kind"],
            registry=own,
        )

    def recorded(self, kind: str, written: int, lost: int) -> None:
        self._written.labels(kind).inc(written)
        self._lost.labels(kind).inc(lost)

    def text(self) -> bytes:
        """The figures of all the workers together, if there are several."""
        if "PROMETHEUS_MULTIPROC_DIR" not in os.environ:
            return generate_latest(self._registry)
        everyones = CollectorRegistry()
        multiprocess.MultiProcessCollector(everyones)
        return generate_latest(everyones)
