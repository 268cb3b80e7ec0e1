"""How many pages to randomise: many until the position curve is measured, and then few."""

import math
from dataclasses import dataclass, field

MOST_SHARE, LEAST_SHARE = 0.06, 0.01
ENOUGH_CLICKS = 600  # on swapped pages; they put each of ten positions within about 20%
TOP_POSITIONS = 3
SPAN_CLICKS = (
    500  # of the first stage's pages, whose share at the top is set against that of earlier spans
)
DRIFT_Z = 4.0
LEAST_DRIFT = 0.05  # in that share
FEWEST_PAGES = 200  # swapped, before their cost is given


@dataclass
class SwapSchedule:
    """Drift is read from pages in the first stage's order, as no change of model moves the clicks on those.

    Attributes:
        evidence: the clicks on swapped pages since the curve last drifted.
        usual, span: clicks on the first stage's pages, as [at the top, in all].
        pages, clicks: for the cost, as [not swapped, swapped].
    """

    evidence: int = 0
    usual: list[int] = field(default_factory=lambda: [0, 0])
    span: list[int] = field(default_factory=lambda: [0, 0])
    pages: list[int] = field(default_factory=lambda: [0, 0])
    clicks: list[int] = field(default_factory=lambda: [0, 0])

    def share(self, *, is_curve_measured: bool) -> float:
        """`is_curve_measured` says that the model in service was trained with one."""
        if not is_curve_measured:
            return MOST_SHARE
        tapered = MOST_SHARE * (ENOUGH_CLICKS / max(self.evidence, ENOUGH_CLICKS)) ** 2
        return max(round(tapered, 3), LEAST_SHARE)

    def loss_on_a_swapped_page(self) -> float | None:
        """As a share of the clicks on other pages."""
        if min(self.pages) < FEWEST_PAGES or not self.clicks[0]:
            return None
        return 1 - (self.clicks[1] / self.pages[1]) / (self.clicks[0] / self.pages[0])

    def count_page(self, *, is_swapped: bool) -> None:
        self.pages[is_swapped] += 1

    def count_click(self, position: int, *, is_swapped: bool, is_first_stage: bool) -> None:
        self.clicks[is_swapped] += 1
        if is_swapped:
            self.evidence += 1
        elif is_first_stage:
            self.span[0] += position <= TOP_POSITIONS
            self.span[1] += 1
            if self.span[1] >= SPAN_CLICKS:
                self._end_span()

    def _end_span(self) -> None:
        if self.usual[1] and self._has_drifted():
            self.evidence = 0
            self.usual = [0, 0]
        else:
            self.usual = [self.usual[0] + self.span[0], self.usual[1] + self.span[1]]
        self.span = [0, 0]

    def _has_drifted(self) -> bool:
        usual, now = self.usual[0] / self.usual[1], self.span[0] / self.span[1]
        error = math.sqrt(usual * (1 - usual) * (1 / self.usual[1] + 1 / self.span[1]))
        return abs(now - usual) > max(DRIFT_Z * error, LEAST_DRIFT)
