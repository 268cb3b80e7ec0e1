"""Which period each event of the record's feedback is about.

What happens by the end of a period's last day is sealed with it. Later clicks, and all purchases, are kept beside the
seal, so that neither a click after midnight nor a refund weeks later opens it again. See `late_outcomes`.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from enum import IntEnum

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.logs.pieces import Piece
from ulter.logs.sealed.indexes import PEOPLE
from ulter.logs.sealed.periods import NO_PERIOD, Calendar
from ulter.logs.sealed.unnamed_purchases import UnnamedPurchases
from ulter.sources.accounting import Accounting
from ulter.sources.purchases import REFUND, counts_as_purchase
from ulter.sources.record import UNCOUNTED, UNMATCHED
from ulter.sources.record_format import SHOWN
from ulter.sources.schema import DAY

EVENT_PARTS = ("impression", "doc", "order", "time", "value", "content", "row", *PEOPLE)


class Role(IntEnum):
    """What a type of feedback means under the settings."""

    CLICK = 0
    CORRECTION = 1
    PURCHASE = 2
    UNCOUNTED = 3


@dataclass
class PeriodsFeedback:
    """The events about one period.

    Attributes:
        sealed_rows: by the place of a file among the indexes, the rows that are sealed with the period.
        sealed_content: the sum of their hashes, which stays the same when files are merged or renamed.
        beside: its later clicks, its purchases, and whatever else happened to their orders; oldest first.
    """

    sealed_rows: dict[int, list[Array]] = field(default_factory=lambda: defaultdict(list))
    sealed_content: int = 0
    beside: pd.DataFrame | None = None


class Routing:
    """`by_period` has the feedback for each of the calendar's periods, and `accounting` counts what no seal takes."""

    def __init__(
        self,
        indexes: Sequence[Piece],
        calendar: Calendar,
        conversion_actions: Sequence[str],
        unnamed: UnnamedPurchases,
    ) -> None:
        self._calendar = calendar
        self._conversion_actions = conversion_actions
        last_days = np.array([period.last_time // DAY for period in calendar.periods])
        self._sealed_until = (last_days + 1) * DAY
        self._sealed = 0
        self._unmatched = 0
        self._uncounted = 0
        self.by_period = [PeriodsFeedback() for _ in calendar.periods]

        by_file = [self._route_file(file, index) for file, index in enumerate(indexes)]
        if by_file:
            columns = {name: np.concatenate([own[name] for own in by_file]) for name in by_file[0]}
            self._route_the_rest(pd.DataFrame(columns), unnamed)
        events = sum(index.size_of("row") for index in indexes)
        self.accounting = Accounting(events - self._sealed)
        for reason, count in ((UNMATCHED, self._unmatched), (UNCOUNTED, self._uncounted)):
            self.accounting = self.accounting.setting_aside(reason, count, harmless=True)

    def _role(self, kind: str) -> Role:
        if counts_as_purchase(kind, self._conversion_actions):
            return Role.PURCHASE
        return {"click": Role.CLICK, SHOWN: Role.CORRECTION}.get(kind, Role.UNCOUNTED)

    def _route_file(self, file: int, index: Piece) -> dict[str, Array]:
        """Give the seals their clicks and corrections. Returns the purchases and the later clicks."""
        types = index.facts["types"]
        kind = index["type"]
        role = np.array([self._role(own) for own in types], np.int8)[kind]
        period = self._calendar.period_of(index["impression"])
        has_page = period != NO_PERIOD
        is_click = has_page & (role == Role.CLICK)
        is_early = index["time"] < self._sealed_until[period]
        is_sealed = (is_click & is_early) | (has_page & (role == Role.CORRECTION))
        self._seal(file, period[is_sealed], index["row"][is_sealed], index["content"][is_sealed])
        self._uncounted += int((role == Role.UNCOUNTED).sum())
        self._unmatched += int((~has_page & (role <= Role.CORRECTION)).sum())

        rest = np.flatnonzero((role == Role.PURCHASE) | (is_click & ~is_early))
        columns = {name: index[name][rest] for name in EVENT_PARTS}
        columns["type"] = np.array(types, object)[kind[rest]]
        return columns | {"file": np.full(len(rest), file)}

    def _seal(self, file: int, period: Array, row: Array, content: Array) -> None:
        self._sealed += len(row)
        for number in pd.unique(period):
            is_own = period == number
            feedback = self.by_period[number]
            feedback.sealed_rows[file].append(row[is_own])
            total = feedback.sealed_content + int(content[is_own].sum())
            feedback.sealed_content = total % 2**64

    def _route_the_rest(self, events: pd.DataFrame, unnamed: UnnamedPurchases) -> None:
        events = events.sort_values(["time", "content"], ignore_index=True)
        is_refund = events["type"] == REFUND
        is_unnamed = (events["impression"] == 0) & ~is_refund
        events.loc[is_unnamed, "impression"] = unnamed.impressions_of(events[is_unnamed])
        period = self._calendar.period_of(events["impression"].to_numpy())
        events["period"] = np.where(is_refund, NO_PERIOD, period)
        placed = events[events["period"] != NO_PERIOD]

        # The seal sees the early purchases, so that its sample can favour their pages.
        early = placed[placed["time"] < self._sealed_until[placed["period"]]]
        for file, own in early.groupby("file"):
            self._seal(file, *(own[name].to_numpy() for name in ("period", "row", "content")))

        # An order may be sent again, or refunded, under another page or none.
        orders = placed.loc[placed["order"] > 0, ["order", "period"]].drop_duplicates()
        by_order = events.drop(columns="period").reset_index().merge(orders, on="order")
        beside = pd.concat([placed[placed["order"] == 0], by_order.set_index("index")])
        self._unmatched += len(events) - beside.index.nunique()
        for number, own in beside.sort_index().groupby("period"):
            self.by_period[number].beside = own
