"""Rerank deeper in steps. The gate can judge only what was shown, so the control group confirms each step."""

from dataclasses import dataclass

from ulter.live.lift import Lift

GROWTH = 3
FEWEST_PAGES = 500  # at one depth, before the next
CONFIRMING_Z, HARMFUL_Z = 0.0, -2.0
PROBATION_PAGES = 30_000  # a loss that shows only after so many is not put down to the step
FIRST_WAIT = 20_000  # pages, before a step that did harm is tried again; it doubles each time


@dataclass
class DepthSteps:
    """`since` and `not_before` are pages of the trial."""

    judged: int
    steps: int = 0
    since: int = 0
    not_before: int = 0
    wait: int = FIRST_WAIT
    is_on_probation: bool = False

    @property
    def depth(self) -> int:
        return int(self.judged * GROWTH**self.steps)

    def carry_on(self, earlier: "DepthSteps") -> None:
        """Start from the last step that is no deeper than the earlier champion's. It can still be taken back."""
        while self.depth * GROWTH <= earlier.depth:
            self.steps += 1
        self.is_on_probation = earlier.is_on_probation and self.steps > 0

    def has_done_harm(self, lift: Lift | None, pages: int) -> bool:
        """`lift` is over the pages `since` the last step."""
        if pages - self.since > PROBATION_PAGES or (lift and lift.z > -HARMFUL_Z):
            self.is_on_probation = False
        return self.is_on_probation and lift is not None and lift.z < HARMFUL_Z

    def step_back(self) -> None:
        """The trial must start afresh, so that the champion is not blamed for the step."""
        self.steps -= 1
        self.since, self.not_before = 0, self.wait
        self.wait *= 2
        self.is_on_probation = False

    def step_if_confirmed(self, lift: Lift | None, pages: int, candidates: int) -> None:
        has_waited = pages >= max(self.since + FEWEST_PAGES, self.not_before)
        if self.depth < candidates and has_waited and lift and lift.z > CONFIRMING_Z:
            self.steps += 1
            self.since = pages
            self.is_on_probation = True
