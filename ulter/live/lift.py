"""A lift over the control group, and a range for it that holds however often anyone looks."""

import math
from typing import NamedTuple


class Lift(NamedTuple):
    """The logarithm of the champion's rate over the control group's, and its standard error."""

    log_ratio: float
    error: float

    @property
    def relative(self) -> float:
        return math.expm1(self.log_ratio)

    @property
    def z(self) -> float:
        return self.log_ratio / self.error

    def range(self, miss_chance: float, likely_size: float) -> tuple[float, float]:
        """Relative lifts. With chance 1 - `miss_chance`, the truth lies between them at every look.

        This is the normal-mixture confidence sequence of Howard, Ramdas, McAuliffe and Sekhon (Annals of
        Statistics, 2021). It is narrowest about when a lift of `likely_size` becomes clear.
        """
        precision = (likely_size / self.error) ** 2
        squared_errors = (1 + 1 / precision) * (math.log1p(precision) - 2 * math.log(miss_chance))
        radius = min(self.error * math.sqrt(squared_errors), 10.0)
        return math.expm1(self.log_ratio - radius), math.expm1(self.log_ratio + radius)

    def combined(self, other: "Lift | None") -> "Lift":
        """What two independent estimates of one lift say together."""
        if other is None:
            return self
        own_weight = self.error**-2
        others_weight = other.error**-2
        weight = own_weight + others_weight
        weighted = own_weight * self.log_ratio + others_weight * other.log_ratio
        return Lift(weighted / weight, weight**-0.5)
