"""The service's Prometheus metrics, summed over its workers."""

import os
from collections.abc import Iterator
from pathlib import Path

from prometheus_client import (
    CollectorRegistry,
    Counter,
    Gauge,
    Histogram,
    generate_latest,
    multiprocess,
)
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from ulter.live.status import Status
from ulter.service.web.health import ALERTS, FAILURE_GAUGE, failing_parts

METRICS_VARIABLE = "PROMETHEUS_MULTIPROC_DIR"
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
        last_failure = Gauge(
            FAILURE_GAUGE,
            "When a worker last failed to write the record or the stream, or to read the catalogue; 0 for never.",
            ["part"],
            multiprocess_mode="max",
            registry=own,
        )
        # Each is made now, while the disk has room for it.
        self._last_failure = {part: last_failure.labels(part) for part in ALERTS}

    def recorded(self, kind: str, written: int, lost: int) -> None:
        self._written.labels(kind).inc(written)
        self._lost.labels(kind).inc(lost)

    def note_failing(self, part: str) -> None:
        self._last_failure[part].set_to_current_time()

    def failing(self) -> set[str]:
        """The parts that any worker has just noted as failing."""
        folder = os.environ.get(METRICS_VARIABLE)
        return failing_parts(Path(folder)) if folder else set()

    def text(self, status: Status) -> bytes:
        """The figures of all the workers together, if there are several, and those of the status."""
        everyones = CollectorRegistry()
        if METRICS_VARIABLE in os.environ:
            multiprocess.MultiProcessCollector(everyones)
        else:
            everyones.register(self._registry)
        everyones.register(StatusGauges(status))
        return generate_latest(everyones)


class StatusGauges(Collector):
    """The figures of /status, as gauges. One that is not known yet is left out."""

    def __init__(self, status: Status) -> None:
        self._status = status

    def collect(self) -> Iterator[GaugeMetricFamily]:
        status = self._status
        is_champion = status["serving"] == "champion"
        gauges = [
            ("ulter_serving_champion", "1 for a champion, 0 for the first stage.", is_champion),
            ("ulter_rerank_depth", "How many results may be reordered.", status["depth"] or 0),
            ("ulter_control_share", "Of pages, held back.", status["cost"]["control_share"]),
            ("ulter_swap_share", "Of pages, randomised.", status["cost"]["swap_share"]),
            ("ulter_alerts", "How many alerts /status has.", len(status["alerts"])),
        ]
        for name, meaning, value in gauges:
            yield GaugeMetricFamily(name, meaning, value)

        lifts = [
            ("ulter_lift", "The relative lift over the control group.", "relative"),
            ("ulter_lift_low", "The low end of its 95% range.", "low"),
            ("ulter_lift_high", "The high end of its 95% range.", "high"),
        ]
        for name, meaning, figure in lifts:
            family = GaugeMetricFamily(name, meaning, labels=["outcome"])
            for outcome, lift in status["lift"].items():
                family.add_metric([outcome], lift[figure])
            yield family
