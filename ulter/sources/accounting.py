"""What became of every row or event that was read."""

from collections import Counter
from dataclasses import dataclass, field, replace


@dataclass(frozen=True)
class Accounting:
    """What became of the input. `read` is `used` plus everything in `set_aside`."""

    read: int
    set_aside: dict[str, int] = field(default_factory=dict)
    unit: str = "rows"
    harmless: tuple[str, ...] = ()  # reasons that say nothing against the log's quality
    remarks: tuple[
        str, ...
    ] = ()  # on cells and columns that were passed over, though their rows are used

    @property
    def lost_share(self) -> float:
        ignored = sum(self.set_aside.get(reason, 0) for reason in set(self.harmless))
        return 1 - self.used / max(self.read - ignored, 1)

    def setting_aside(self, reason: str, count: int, *, harmless: bool = False) -> "Accounting":
        if not count:
            return self
        set_aside = self.set_aside | {reason: self.set_aside.get(reason, 0) + count}
        return replace(self, set_aside=set_aside, harmless=self.harmless + (reason,) * harmless)

    def __add__(self, other: "Accounting") -> "Accounting":
        set_aside = dict(Counter(self.set_aside) + Counter(other.set_aside))
        unit = " and ".join(dict.fromkeys(f"{self.unit} and {other.unit}".split(" and ")))
        harmless = tuple(dict.fromkeys(self.harmless + other.harmless))
        remarks = self.remarks + other.remarks
        return Accounting(self.read + other.read, set_aside, unit, harmless, remarks)

    def with_repeats(self, count: int) -> "Accounting":
        return self.setting_aside("repeats of another row", count)

    @property
    def used(self) -> int:
        return self.read - sum(self.set_aside.values())

    def __str__(self) -> str:
        reasons = "".join(
            f", {count:,} set aside ({reason})" for reason, count in self.set_aside.items()
        )
        return "; ".join(
            [f"{self.read:,} {self.unit} read, {self.used:,} used{reasons}", *self.remarks]
        )
