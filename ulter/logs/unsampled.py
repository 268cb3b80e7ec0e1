"""What a night's sample knows of the whole log that it was drawn from."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from ulter.arrays import Array, offsets_of, runs_of
from ulter.logs.pieces import Piece

Log = TypeVar("Log")  # always ClickLog, whose module imports this one


class Size(NamedTuple):
    """How large a log is."""

    rows: int = 0
    impressions: int = 0
    clicks: int = 0


class PageRun(NamedTuple):
    """Some consecutive pages of an outline. `result` and the arrays after it have an entry for each of their rows."""

    pages: slice
    result: Array
    position: Array
    outcomes: Array
    value: Array


@dataclass(frozen=True)
class EveryPage:
    """A period's outline, and its late outcomes if it has any; see the folder `sealed`."""

    outline: Piece
    late: Piece | None

    def runs(self, first: int, last: int, known_until: float) -> Iterator[PageRun]:
        """The pages from the `first` time to the `last`, without the outcomes from `known_until` on."""
        outline = self.outline
        start = int(outline["time"].searchsorted(first))
        stop = int(outline["time"].searchsorted(last, "right"))
        if start >= stop:
            return
        outcomes, sale_row, sale_value = self._outcomes_before(known_until)
        offsets = offsets_of(outline["length"])
        for run in runs_of(outline["length"][start:stop]):
            pages = slice(start + run.start, start + run.stop)
            rows = slice(offsets[pages.start], offsets[pages.stop])
            value = np.zeros(rows.stop - rows.start)
            is_own = (sale_row >= rows.start) & (sale_row < rows.stop)
            value[sale_row[is_own] - rows.start] = sale_value[is_own]
            result, position = outline["result"][rows], outline["position"][rows]
            yield PageRun(pages, result, position, outcomes[rows], value)

    def _outcomes_before(self, moment: float) -> tuple[Array, Array, Array]:
        """Each row's outcomes; and the rows and values of the sales, whenever those came."""
        outline = self.outline
        outcomes = outline["outcomes"].copy()
        is_later = outline["timed_at"] >= moment
        np.bitwise_and.at(outcomes, outline["timed_row"][is_later], ~outline["timed_bit"][is_later])
        late = self.late
        if late is None:
            return outcomes, outline["sale_row"], outline["sale_value"]
        is_known = late["time"] < moment
        np.bitwise_or.at(outcomes, late["row"][is_known], late["bit"][is_known])
        is_sale = late["value"] > 0
        sale_row = np.append(outline["sale_row"], late["row"][is_sale])
        return outcomes, sale_row, np.append(outline["sale_value"], late["value"][is_sale])


@dataclass(frozen=True)
class Unsampled(Generic[Log]):
    """The log behind a sample.

    Attributes:
        size: of all that was read, before screening.
        periods: the latest ones, oldest first. They hold every page from the time `since` on.
        logs: given a time, yields each of those that reaches it, as a log with all its pages and features.
        set_aside: by screening's reason, which of the periods' pages it applies to.
        known_until: outcomes from this moment on are left out; see `ClickLog.before`.
        derived: what has been worked out from the periods. Every selection from one log shares this dict.
    """

    size: Size
    since: int
    periods: Sequence[EveryPage]
    logs: Callable[[int], Iterator[Log]]
    set_aside: dict[str, Array] = field(default_factory=dict)
    known_until: float = np.inf
    derived: dict[str, list[Array]] = field(default_factory=dict)

    def column(self, name: str) -> Array:
        """One part of the outlines, for all the periods' pages."""
        return np.concatenate([period.outline[name] for period in self.periods])
