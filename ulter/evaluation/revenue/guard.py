"""Whether a challenger may be promoted unattended, as far as conversions and their value go."""

from collections.abc import Sequence
from dataclasses import dataclass

from ulter.evaluation.lift.changes import TAIL
from ulter.evaluation.revenue.forecast import OUTCOMES, Forecaster
from ulter.evaluation.verdict import Estimate

LARGE_LOSS = 0.1  # a loss of this share must be ruled out
RISK = 0.05  # the chance of ruling it out wrongly


@dataclass(frozen=True)
class RevenueGuard:
    """`changes` are the holdout's own, with clicks first. `protected` names the outcomes that may not be lost."""

    forecaster: Forecaster
    changes: list[Estimate]
    protected: Sequence[str]

    def corrected_changes(self) -> list[Estimate]:
        """A change that the holdout is short of orders for is replaced by its forecast, or left out."""
        by_name: dict[str, Estimate | None] = {change.name: change for change in self.changes}
        for outcome in self.forecaster.outcomes:
            if self.forecaster.is_short(outcome):
                by_name[OUTCOMES[outcome].noun] = self._forecast_change(outcome)
        return [change for change in by_name.values() if change]

    def objection(self) -> str | None:
        """Why a person must decide, if one must."""
        forecaster = self.forecaster
        for outcome in reversed(forecaster.outcomes):
            doubt = self._doubt(outcome) if outcome in self.protected else None
            if doubt:
                return f"{doubt} Promote by hand, train on that `label`, or accept this with `protect` under [gate]."
            is_the_label = forecaster.label == OUTCOMES[outcome]
            if is_the_label and forecaster.is_short(outcome) and not self._clearly_gains(outcome):
                return (
                    f"The holdout is short of {forecaster.label.noun}, as when orders come late or values are blank. "
                    f"Allowing for that, it is not clear that the challenger beats {forecaster.rival.name}. Check how "
                    "orders are logged, or raise holdout_days."
                )
        return None

    def _forecast_change(self, outcome: str) -> Estimate | None:
        """The worst forecast, with a range that holds them all, and the doubt about the change in clicks."""
        forecasts = self.forecaster.forecasts(outcome)
        if not forecasts:
            return None
        share = min(forecast.share for forecast in forecasts)
        clicks, fewest_clicks, most_clicks = self.changes[0].relative
        low = min(share + fewest_clicks - clicks, *(forecast.bound(TAIL) for forecast in forecasts))
        high = max(
            share + most_clicks - clicks, *(forecast.bound(1 - TAIL) for forecast in forecasts)
        )
        rivals = forecasts[0].rivals
        is_binding = outcome in self.protected
        return Estimate(
            OUTCOMES[outcome].noun,
            rivals,
            rivals * (1 + share),
            rivals * low,
            rivals * high,
            is_binding,
        )

    def _clearly_gains(self, outcome: str) -> bool:
        lows = [forecast.bound(TAIL) for forecast in self.forecaster.forecasts(outcome)]
        return min(lows, default=0) > 0

    def _doubt(self, outcome: str) -> str | None:
        """What points to a loss of this outcome, or fails to rule out a large one."""
        noun = OUTCOMES[outcome].noun
        rival = self.forecaster.rival.name
        forecasts = self.forecaster.forecasts(outcome)
        if not forecasts:
            return f"The log has too few complete orders to tell whether the challenger loses {noun} against {rival}."
        worrying = [
            forecast
            for forecast in forecasts
            if forecast.share < 0 or forecast.bound(RISK) < -LARGE_LOSS
        ]
        if not worrying:
            return None
        worst = min(worrying, key=lambda forecast: forecast.share)
        return (
            f"The challenger may lose {noun} against {rival}: {worst.share:+.1%} ({worst.bound(TAIL):+.1%} to "
            f"{worst.bound(1 - TAIL):+.1%}), going by {worst.orders:,} orders."
        )
