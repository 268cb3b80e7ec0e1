"""What a trial's lifts call for: a fall-back, or a larger or smaller control group."""

import math
from dataclasses import dataclass

from ulter.live.lift import Lift
from ulter.live.plan import GROUPS
from ulter.live.trial import OUTCOMES, Trial

SHOWN_MISS_CHANCE = 0.05
LIKELY_SIZE = {"clicks": 0.07, "conversions": 0.2, "value": 0.2}
# Half of each is the most chance that an equal champion is ever taken off for its whole record.
LOSS_MISS_CHANCE = {"clicks": 0.05, "conversions": 0.01, "value": 0.01}
# A long good record would hide a fresh collapse, so every span up to now is tested too. There are many, hence the bar.
RECENT_LOSS_Z = {"clicks": -4.5, "conversions": -4.5, "value": -4.5}
# A recent span that looks this bad gets a large control group, which soon settles it.
SUSPECT_Z = -1.8
SMALL_LOSS = -0.02

# The control group's share, once the lift in clicks has passed each number of standard errors.
SHARES = ((2.5, 0.04), (1.5, 0.1), (0.5, 0.25))
LARGEST_SHARE = 0.5
# A control group costs most where the gain is large. It can also be smallest there, since such a champion cannot fall
# behind it without a drop that shows in its own clicks.
LARGE_GAIN, SMALLEST_SHARE = 0.15, 0.015
MONEY_AHEAD_Z = 1.0
# How far a champion's lift may differ from that of the one before it: by this much, or by this share if that is more.
LEAST_DIFFERENCE, DIFFERENT_SHARE = 0.04, 0.2


@dataclass(frozen=True)
class Judgement:
    """`lifts` holds each outcome's, by the page from which it is counted. See `Trial.latest_click_ratio`.

    `expected` is from the predecessor's `expected_of_successor`. It has no part in the lifts or in a fall-back.
    """

    lifts: dict[str, dict[int, Lift]]
    pages: int
    latest_click_ratio: float = 1.0
    expected: Lift | None = None

    @classmethod
    def of(
        cls, trial: Trial, orders_complete_until: int | None, expected: Lift | None = None
    ) -> "Judgement":
        """Conversions and value count only on pages up to that time, or not at all if it is None."""
        lifts = {"clicks": trial.lifts("clicks")}
        if orders_complete_until is not None:
            for outcome in ("conversions", "value"):
                lifts[outcome] = trial.lifts(outcome, orders_complete_until)
        return cls(lifts, trial.pages, trial.latest_click_ratio(), expected)

    def overall(self, outcome: str) -> Lift | None:
        return self.lifts.get(outcome, {}).get(0)

    def since(self, outcome: str, page: int) -> Lift | None:
        """Over the longest span that begins no earlier than this page."""
        lifts = self.lifts.get(outcome, {})
        later = [first_page for first_page in lifts if first_page >= page]
        return lifts[min(later)] if later else None

    def shown(self) -> dict[str, dict[str, float]]:
        """Each outcome's relative lift and its 95% range."""
        figures = {}
        for outcome in OUTCOMES:
            lift = self.overall(outcome)
            if lift:
                # What was expected was settled before this trial began, so the range may be made to suit it.
                expected_size = self.expected.log_ratio if self.expected else 0.0
                likely_size = max(LIKELY_SIZE[outcome], expected_size)
                low, high = lift.range(SHOWN_MISS_CHANCE, likely_size)
                figures[outcome] = {"relative": lift.relative, "low": low, "high": high}
        return figures

    def loss(self, outcomes: tuple[str, ...]) -> str | None:
        """Why the champion is clearly losing in one of these outcomes, if it is."""
        for outcome in outcomes:
            overall = self.overall(outcome)
            if overall and overall.range(LOSS_MISS_CHANCE[outcome], LIKELY_SIZE[outcome])[1] < 0:
                return _in_words(outcome, overall, f"over all {self.pages:,} pages")
            for first_page, lift in self.lifts.get(outcome, {}).items():
                if lift.z < RECENT_LOSS_Z[outcome]:
                    return _in_words(
                        outcome, lift, f"over the last {self.pages - first_page:,} pages"
                    )
        return None

    def expected_of_successor(self) -> Lift | None:
        """The lift in clicks to expect of a champion that passes the gate against this one, if that is a gain."""
        lift = self._likely_lift("clicks")
        if lift is None or lift.log_ratio <= 0:
            return None
        difference = max(LEAST_DIFFERENCE, DIFFERENT_SHARE * lift.log_ratio)
        return Lift(lift.log_ratio, math.hypot(lift.error, difference))

    def _likely_lift(self, outcome: str) -> Lift | None:
        """In this outcome if it has a lift yet, and else in clicks."""
        own = self.overall(outcome)
        if own and outcome != "clicks":
            return own
        clicks = self.overall("clicks")
        return clicks.combined(self.expected) if clicks else self.expected

    def _has_large_gain(self) -> bool:
        """Whether the champion is clearly far ahead in clicks, and its latest pages have kept half of that lead."""
        own = self.overall("clicks")
        if own is None or own.log_ratio < math.log1p(LARGE_GAIN):
            return False
        lift = own.combined(self.expected)
        is_far_ahead = lift.log_ratio - SHARES[0][0] * lift.error > math.log1p(LARGE_GAIN)
        return is_far_ahead and self.latest_click_ratio > math.exp(-lift.log_ratio / 2)

    def _is_ahead_in_money(self) -> bool:
        """Or has none to lose. Orders are few, and until they lean its way the usual control group is needed."""
        lifts = [self.overall(outcome) for outcome in self.lifts if outcome != "clicks"]
        return all(lift is not None and lift.z > MONEY_AHEAD_Z for lift in lifts)

    def control_groups(self, outcomes: tuple[str, ...]) -> int:
        """How many of the GROUPS to hold back."""
        return round(self._control_share(outcomes) * GROUPS)

    def _control_share(self, outcomes: tuple[str, ...]) -> float:
        """Large while a loss in one of these outcomes is likely enough to be worth finding soon."""
        spans = [lift for outcome in outcomes for lift in self.lifts.get(outcome, {}).values()]
        main = self.overall(outcomes[0]) or self.overall("clicks")
        if any(lift.z < SUSPECT_Z for lift in spans):
            return LARGEST_SHARE
        if self._has_large_gain() and self._is_ahead_in_money():
            return SMALLEST_SHARE
        if main and main.range(SHOWN_MISS_CHANCE, LIKELY_SIZE["clicks"])[0] > SMALL_LOSS:
            return SHARES[0][1]
        likely = self._likely_lift(outcomes[0])
        z = likely.z if likely else 0.0
        return next((share for least_z, share in SHARES if z > least_z), LARGEST_SHARE)


def _in_words(outcome: str, lift: Lift, span: str) -> str:
    less = "less" if outcome == "value" else "fewer"
    return f"It earned {-lift.relative:.0%} {less} {outcome} than the control group {span}."
