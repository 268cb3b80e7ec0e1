"""The status as one HTML page, with no script and no outside resources."""

from collections.abc import Mapping
from typing import cast

from ulter.live.status import ServiceStatus
from ulter.report.live import live_words
from ulter.report.templates import template
from ulter.service.web.lift_chart import lift_chart

REFRESH_SECONDS = 30


def status_page(status: Mapping[str, object]) -> str:
    """`status` is what `/status` gives. Alerts hold callers' text, which is escaped."""
    figures = cast(ServiceStatus, status)
    return template("ulter.service.web", "status.html").render(
        words=live_words(figures),
        chart=lift_chart(figures["history"]),
        outcome=figures["history_of"],
        refresh_seconds=REFRESH_SECONDS,
    )
