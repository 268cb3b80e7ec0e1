"""The live status in words. The status page, `ulter status` and the nightly report all use these sentences."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from ulter.live.status import ServiceStatus, WrittenStatus
from ulter.report.plain import change_in_words, percent

# A running service writes its status far more often than this.
STOPPED_AFTER = timedelta(minutes=3)
RECORDING = {
    "on": "Pages and feedback are being recorded.",
    "off": "Pages and feedback are not being recorded. `ulter serve --record` does that.",
    "failing": "Recording is failing, so later runs will lack these pages.",
}


@dataclass(frozen=True)
class LiveWords:
    """In the order of reading. `alarms` are what somebody should look into: the alerts, and any clear loss."""

    alarms: list[str]
    serving: str
    lift: list[str]
    cost: list[str]
    recording: str

    @property
    def figures(self) -> list[str]:
        """All but the alarms."""
        return [self.serving, *self.lift, *self.cost, self.recording]


def live_words(status: ServiceStatus) -> LiveWords:
    alerts = status["alerts"]
    # The reason for a fall-back quotes the alerts of that time.
    distinct = [
        alert
        for place, alert in enumerate(alerts)
        if not any(alert in earlier for earlier in alerts[:place])
    ]
    return LiveWords(
        alarms=[*distinct, *_losses(status)],
        serving=_serving(status),
        lift=_lift(status),
        cost=_cost(status),
        recording=RECORDING[status["recording"]],
    )


def age_of(status: WrittenStatus, now: datetime) -> timedelta:
    return now - datetime.fromisoformat(status["written"])


def if_stopped(status: WrittenStatus, now: datetime) -> list[str]:
    """A sentence on how old the figures are, if the service no longer writes them."""
    age = age_of(status, now)
    if age < STOPPED_AFTER:
        return []
    return [f"`ulter serve` seems to have stopped. Its last figures are {_span(age)} old."]


def _span(age: timedelta) -> str:
    if age >= timedelta(days=2):
        return f"{age.days} days"
    if age >= timedelta(hours=2):
        return f"{age // timedelta(hours=1)} hours"
    return f"{age // timedelta(minutes=1)} minutes"


def _name(status: ServiceStatus) -> str:
    return f"Version {status['version']}" if status["version"] else "The champion"


def _losses(status: ServiceStatus) -> list[str]:
    return [
        f"{_name(status)} is losing {outcome} on live traffic."
        for outcome, lift in status["lift"].items()
        if lift["high"] < 0
    ]


def _serving(status: ServiceStatus) -> str:
    if status["serving"] == "first_stage":
        return "No model is serving. Pages keep the first stage's order."
    reach = f"the top {status['depth']:,}" if status["depth"] else "all results"
    return f"{_name(status)} is serving, and reranks {reach}."


def _lift(status: ServiceStatus) -> list[str]:
    if status["serving"] == "first_stage":
        return []
    if not status["cost"]["control_share"]:
        return [
            "The lift is not measured, as there is no control group.",
            'Set design = "auto" under [serving] in ulter.toml to have one.',
        ]
    pages = f"{status['pages']:,} pages have been compared so far."
    if not status["lift"]:
        return ["It is too early to tell whether it gains.", pages]
    sentences = [_outcome(outcome, lift) for outcome, lift in status["lift"].items()]
    return [*sentences, pages]


def _outcome(outcome: str, lift: dict[str, float]) -> str:
    low, high = lift["low"], lift["high"]
    if low <= 0 <= high:
        return f"It is too early to tell for {outcome}: the change is between {percent(low)} and {percent(high)}."
    return change_in_words(outcome, lift["relative"], low, high, "the control group")


def _cost(status: ServiceStatus) -> list[str]:
    cost = status["cost"]
    sentences = []
    if cost["control_share"]:
        share = percent(cost["control_share"], signed=False)
        sentences.append(
            f"The control group, {share} of visitors, gets the first stage's order."
            + _clicks_lost(cost["clicks_lost_to_control"])
        )
    if cost["swap_share"]:
        share = percent(cost["swap_share"], signed=False)
        sentences.append(
            f"On {share} of pages, results are swapped to measure how much position sways clicks."
            + _clicks_lost(cost["clicks_lost_to_swaps"])
        )
    return sentences


def _clicks_lost(share: float | None) -> str:
    if share is None:
        return ""
    if share < 0.0005:
        return " No loss of clicks from that has been seen."
    return f" That has cost about {percent(share, signed=False)} of all clicks."
