"""What is serving and how it is doing, as `/status` and `Reranker.status` give it."""

from datetime import UTC, datetime
from typing import Literal, TypedDict

from ulter.live.judgement import Judgement
from ulter.live.plan import GROUPS, Plan
from ulter.live.swaps import SwapSchedule


class Cost(TypedDict):
    """The shares of pages now, and the shares of all clicks that they have cost; None until that is measured."""

    control_share: float
    swap_share: float
    clicks_lost_to_control: float | None
    clicks_lost_to_swaps: float | None


class Point(TypedDict):
    """The lift and its range at one time."""

    time: str
    relative: float
    low: float
    high: float


class Status(TypedDict):
    """`lift` is by outcome, against the control group, over the `pages` of this trial. It has a 95% range."""

    serving: Literal["champion", "first_stage"]
    version: int | None
    depth: int | None
    alerts: list[str]
    lift: dict[str, dict[str, float]]
    pages: int
    cost: Cost
    history: list[Point]
    history_of: str  # the outcome that the champion was trained for


class ServiceStatus(Status):
    """What `/status` gives. `recording` is "on", "off" or "failing"."""

    recording: str


class WrittenStatus(ServiceStatus):
    """As the service leaves it in the workspace. `written` is the machine's time, in ISO form."""

    written: str


def status_of(
    plan: Plan,
    judgement: Judgement,
    *,
    alerts: list[str],
    history: list[tuple[int, float, float, float]],
    control_pages: int,
    swaps: SwapSchedule,
    history_of: str = "clicks",
) -> Status:
    lift = judgement.shown()
    lost_to_control = None
    if "clicks" in lift:
        gain = lift["clicks"]["relative"]
        lost_to_control = control_pages / judgement.pages * gain / (1 + gain)
    loss = swaps.loss_on_a_swapped_page()
    cost = Cost(
        control_share=round(plan.control_groups / GROUPS, 3),
        swap_share=plan.swap_share,
        clicks_lost_to_control=lost_to_control,
        clicks_lost_to_swaps=None if loss is None else loss * swaps.pages[1] / sum(swaps.pages),
    )
    points = [
        Point(
            time=datetime.fromtimestamp(time / 1e6, UTC).isoformat(),
            relative=relative,
            low=low,
            high=high,
        )
        for time, relative, low, high in history
    ]
    return Status(
        serving="first_stage" if plan.policy is None else "champion",
        version=plan.version,
        depth=plan.depth,
        alerts=alerts,
        lift=lift,
        pages=judgement.pages,
        cost=cost,
        history=points,
        history_of=history_of,
    )


def status_without_a_trial(plan: Plan) -> Status:
    return status_of(
        plan, Judgement({}, 0), alerts=[], history=[], control_pages=0, swaps=SwapSchedule()
    )
