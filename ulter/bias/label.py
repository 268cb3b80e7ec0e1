"""Label: the outcome that a ranker should bring about, as one number for each row."""

from dataclasses import asdict, dataclass

import numpy as np
import pandas as pd

from ulter import progress
from ulter.arrays import Array
from ulter.errors import DataError, SettingsError, count_of
from ulter.logs.log import ClickLog, Rows
from ulter.tally import Tally


@dataclass(frozen=True)
class Label:
    """A row is worth `click` x its click + `conversion` x its conversion + `value` x that conversion's value.

    Each field names an outcome that rows and tallies carry under the same name.
    """

    click: float = 1.0
    conversion: float = 0.0
    value: float = 0.0

    @classmethod
    def named(cls, name: str, conversion_weight: float = 0.5) -> "Label":
        """The label that a setting names: click, conversion, value, or mixed with this share of conversions."""
        if name not in ("click", "conversion", "value", "mixed") or not 0 <= conversion_weight <= 1:
            raise SettingsError(
                "label must be click, conversion, value or mixed, and conversion_weight from 0 to 1."
            )
        if name == "value":
            return VALUE
        return cls.mix({"click": 0.0, "conversion": 1.0, "mixed": conversion_weight}[name])

    @classmethod
    def mix(cls, conversion_share: float) -> "Label":
        """This share of conversions, and the rest clicks."""
        return cls(1 - conversion_share, conversion_share)

    @property
    def parts(self) -> dict[str, float]:
        """The worth of each outcome that counts, by its name."""
        return {outcome: worth for outcome, worth in asdict(self).items() if worth}

    @property
    def noun(self) -> str:
        """What it counts, for messages."""
        return " and ".join(
            "value" if outcome == "value" else f"{outcome}s" for outcome in self.parts
        )

    def of(self, rows: Rows | Tally | pd.DataFrame) -> Array:
        """Its value on each of some rows, or in each cell of a tally."""
        parts = [worth * getattr(rows, outcome) for outcome, worth in self.parts.items()]
        return np.asarray(sum(parts))

    def is_in(self, log: ClickLog) -> bool:
        """Whether the log records every outcome that counts."""
        if self.conversion and not log.has_conversions:
            return False
        return not self.value or log.sales is not None

    def require_in(self, log: ClickLog) -> None:
        """Refuse a log that lacks an outcome that counts."""
        if self.value and log.sales is None:
            raise DataError(
                f"{log.name}: the label is value, so every file needs conversion_value, and some above 0."
            )
        if self.conversion and not log.has_conversions:
            raise DataError(f"{log.name} has no conversion column, and the label needs it.")

    def require_to_learn(self, log: ClickLog) -> None:
        """Also refuse a log in which any one file lacks the outcome: it would teach that its results never sell."""
        self.require_in(log)
        if self.value and "value" in log.lacking:
            raise DataError(
                f"The label is value, so every file needs conversion_value. {log.lacking['value']} has none."
            )
        if self.conversion and "conversion" in log.lacking:
            raise DataError(
                f"{log.lacking['conversion']} has no conversion column, and the label needs it."
            )
        if self.value and log.sales and log.sales.unvalued:
            blank = count_of(log.sales.unvalued, "conversion")
            progress.warn(f"conversion_value is blank, and counts as 0, on {blank}.")


CLICKS = Label()
CONVERSIONS = Label(click=0.0, conversion=1.0)
VALUE = Label(click=0.0, value=1.0)
