"""From what happened on a page to what it says about each result, with the effect of position taken out."""

from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Protocol, TypedDict

import numpy as np

from ulter.arrays import Array
from ulter.bias.bias import Bias, Curves
from ulter.bias.feedback import Response, response_tables
from ulter.bias.label import Label
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import MAX_POSITION


class Outcomes(Protocol):
    """Rows of pages, or sums of alike rows. `shown` counts them, and `attention` is that of `Bias.attention`."""

    @property
    def layout(self) -> Array: ...
    @property
    def position(self) -> Array: ...
    @property
    def attention(self) -> Array: ...
    @property
    def shown(self) -> Array: ...
    @property
    def click(self) -> Array: ...
    @property
    def conversion(self) -> Array: ...
    @property
    def value(self) -> Array: ...


class RowOutcomes(NamedTuple):
    """`Outcomes` with an entry for each row of some pages."""

    layout: Array
    position: Array
    attention: Array
    shown: Array
    click: Array
    conversion: Array
    value: Array

    @classmethod
    def of(cls, log: ClickLog, rows: Rows, correction: "Correction") -> "RowOutcomes":
        """`rows` are all of the log's."""
        value = np.zeros(len(rows.click))
        if log.sales and correction.label.value:
            value = rows.conversion * log.sales.at(log["key"][rows.impression], rows.position)
        return cls(
            layout=correction.bias.layout_of(log)[rows.impression],
            position=rows.position,
            attention=correction.bias.attention(rows),
            shown=np.ones(len(rows.click)),
            click=rows.click,
            conversion=rows.conversion,
            value=correction.tamed(value),
        )


class Showings(NamedTuple):
    """What a signal learns from. Each array has an entry for a result that was shown, once or several times.

    Attributes:
        query, doc: hashes of the ids; 0 where there is none.
        clicks: the label that it earned, less what its position would have earned whatever stood there.
        exposure: how often it was looked at, counted in showings at the top. clicks / exposure is its relevance.
        time: when that counted in full.
    """

    query: Array
    doc: Array
    clicks: Array
    exposure: Array
    time: Array

    def taken_back(self) -> "Showings":
        return self._replace(clicks=-self.clicks, exposure=-self.exposure)

    def where(self, keep: Array) -> "Showings":
        return Showings(*(column[keep] for column in self))


class StoredCorrection(TypedDict):
    """A `Correction`, as a model stores it."""

    bias: dict[str, object]
    label: dict[str, float]
    position_errors: list[float]
    value_cap: float | None
    value_scale: float


@dataclass(frozen=True)
class Correction:
    """The click model and the label that a model was trained with.

    Attributes:
        position_errors: by position from 0, the relevance that only seems to come with it, as the curve is not exact.
        value_cap, value_scale: a conversion's value counts as scale x min(value, cap), as it did in training.
    """

    bias: Bias
    label: Label
    position_errors: list[float] = field(default_factory=list)
    value_cap: float | None = None
    value_scale: float = 1.0

    @cached_property
    def _responses(self) -> list[Response]:
        return response_tables(self.bias, self.label, MAX_POSITION)

    def tamed(self, values: Array) -> Array:
        """Each conversion's own value, as it counts."""
        return self.value_scale * (
            values if self.value_cap is None else np.minimum(values, self.value_cap)
        )

    def with_tamed_values(self, log: ClickLog) -> ClickLog:
        if not (log.sales and self.label.value):
            return log
        return replace(log, sales=log.sales._replace(value=self.tamed(log.sales.value)))

    def clicks_and_exposure(self, outcomes: Outcomes) -> tuple[Array, Array]:
        """See `Showings`. The outcomes' values must have been `tamed`."""
        looked = outcomes.shown * outcomes.attention
        place = (outcomes.layout, outcomes.position)
        clicks = np.zeros(len(looked))
        exposure = np.zeros(len(looked))
        for response in self._responses:
            clicks += response.worth * (
                getattr(outcomes, response.outcome) - looked * response.beta[place]
            )
            exposure += response.worth * looked * response.alpha[place]
        if self.position_errors:
            clicks -= exposure * np.take(self.position_errors, outcomes.position, mode="clip")
        return clicks, exposure

    def to_dict(self) -> StoredCorrection:
        """The curve is stored without its doubts and its checks."""
        bias = replace(
            self.bias, draws=Curves(self.bias.alpha[None], self.bias.beta[None]), findings=()
        )
        return StoredCorrection(
            bias=bias.to_dict(),
            label=asdict(self.label),
            position_errors=self.position_errors,
            value_cap=self.value_cap,
            value_scale=self.value_scale,
        )

    @classmethod
    def from_dict(cls, stored: StoredCorrection) -> "Correction":
        return cls(
            bias=Bias.from_dict(stored["bias"]),
            label=Label(**stored["label"]),
            position_errors=stored["position_errors"],
            value_cap=stored["value_cap"],
            value_scale=stored["value_scale"],
        )
