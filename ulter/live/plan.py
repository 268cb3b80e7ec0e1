"""The plan that pages are served by, and the events that serving gives rise to."""

import hmac
from typing import NamedTuple

from ulter.sources.purchases import Purchase
from ulter.state.feed import Outcome, PageShown, Reordered

# Visitors are dealt into this many groups, and whole groups are held back. So no figure is kept for a single visitor.
GROUPS = 1024


class Plan(NamedTuple):
    """Everyone who has the same plan and salt serves a request in the same way.

    Attributes:
        policy: names the weights of the model that serves; None for the first stage.
        depth: how many of the first stage's results the model may reorder.
        trial: rises whenever the comparison with the control group starts afresh.
        control_groups: how many of the GROUPS get the first stage's order.
        swap_share: the share of pages, in both arms, that are randomised to measure the position curve.
    """

    policy: str | None = None
    version: int | None = None
    depth: int | None = None
    trial: int = 0
    control_groups: int = 0
    swap_share: float = 0.0

    def group_of(self, visitor: str, salt: bytes) -> int:
        """Each trial deals afresh, so that nobody is held back for ever."""
        draw = hmac.digest(salt, f"control group:{self.trial}:{visitor}".encode(), "sha256")
        return int.from_bytes(draw[:4]) % GROUPS


class PageServed(NamedTuple):
    """One page, with the plan that it was served by.

    Attributes:
        person: a hash of the user, or else of the session; 0 if there is neither.
        candidates: how many results the first stage sent.
        people: the hashes by which a purchase finds a click on it; see `people_of`.
    """

    shown: PageShown
    person: int
    trial: int
    group: int
    control_groups: int
    is_swapped: bool
    candidates: int
    people: tuple[int, ...] = ()

    @property
    def in_control(self) -> bool:
        return self.group < self.control_groups


class FeatureSample(NamedTuple):
    """For one request, by field: its mean, and the share of results that lack it."""

    features: dict[str, tuple[float, float]]


PageEvent = PageServed | Outcome | Reordered
Event = PageEvent | FeatureSample | Purchase
