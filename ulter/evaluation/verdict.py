"""Verdict: what the gate found, and what follows from it."""

from dataclasses import asdict, dataclass, field, replace
from typing import Any, Literal

import pandas as pd

from ulter.evaluation.lift.window import Weighed

Outcome = Literal["better", "worse", "not enough evidence"]


@dataclass(frozen=True)
class Estimate:
    """Challenger minus champion, with its interval."""

    name: str
    champion: float
    challenger: float
    low: float
    high: float
    binding: bool = False  # whether promotion depends on it

    @classmethod
    def of(
        cls, name: str, weighed: Weighed, tail: float, unit: float = 1.0, *, binding: bool = False
    ) -> "Estimate":
        """With the chance `tail` beyond each end of its interval, and every figure divided by `unit`."""
        low, high = weighed.lift.interval(tail)
        return cls(
            name,
            weighed.champion / unit,
            weighed.challenger / unit,
            low / unit,
            high / unit,
            binding,
        )

    @property
    def lift(self) -> float:
        return self.challenger - self.champion

    @property
    def relative(self) -> tuple[float, float, float]:
        """The lift and its interval as shares of the champion's figure."""
        unit = abs(self.champion) or float("inf")
        return self.lift / unit, self.low / unit, self.high / unit


@dataclass(frozen=True)
class QueryChange:
    """`change` is a share of what an average search gets today, and `low` to `high` is its 95% interval."""

    query: str
    searches: int
    change: float
    low: float
    high: float
    before: list[str]  # the top results of its commonest page
    after: list[str]


@dataclass(frozen=True, repr=False)
class Verdict:
    """`lift` is the paired difference in corrected DCG@k for one impression, from `low` to `high`.

    Attributes:
        form, forms: which of a model's two forms these figures are for, and the verdict on each.
        rival: what `lift` is against: "the champion" or "the logged order".
        over_logged: the challenger against the logged order; None if the window does not record that order.
        champion_over_logged: the same for the champion, if there is one.
        over_first_stage, champion_over_first_stage: the same against the order that the reranker was given. Until a
            model is live, that is the logged order.
        confidence: the interval's level; above 95% when the window has judged other challengers.
        depth: the verdict holds for reranking the logging ranker's top `depth` results.
        unjudged: for each ranker, the share of its top k that the log cannot judge; None if unknown.
        more_traffic: about how many times this window's traffic would settle an open question.
        metrics, segments, curves: the lift by other measures, by segment, and under other curves.
        changes, changes_over_logged, changes_over_first_stage: clicks, conversions and value for one impression, as
            far as the log has them, against each rival. A range holds under every curve that the gate allows for.
        champion_changes_over_first_stage: the same for the champion.
        no_size_because: why those lists are empty, if no range would be honest.
        winners, losers: the queries that gain and lose most against `rival`. They inform, and never block.
        frequencies: the lift on frequent, rare and new queries. It informs, and never blocks.
    """

    outcome: Outcome
    promote: bool
    reasons: list[str]
    lift: float = 0.0
    low: float = 0.0
    high: float = 0.0
    form: str = "features-only"
    forms: dict[str, "Verdict"] = field(default_factory=dict)
    rival: str = "the logged order"
    over_logged: Estimate | None = None
    champion_over_logged: Estimate | None = None
    over_first_stage: Estimate | None = None
    champion_over_first_stage: Estimate | None = None
    k: int = 10
    confidence: float = 0.95
    impressions: int = 0
    effective_clicks: float = 0.0
    depth: int = 0
    unjudged: dict[str, float | None] = field(default_factory=dict)
    more_traffic: float | None = None
    metrics: list[Estimate] = field(default_factory=list)
    segments: list[Estimate] = field(default_factory=list)
    frequencies: list[Estimate] = field(default_factory=list)
    curves: list[Estimate] = field(default_factory=list)
    changes: list[Estimate] = field(default_factory=list)
    changes_over_logged: list[Estimate] = field(default_factory=list)
    changes_over_first_stage: list[Estimate] = field(default_factory=list)
    champion_changes_over_first_stage: list[Estimate] = field(default_factory=list)
    no_size_because: str | None = None
    winners: list[QueryChange] = field(default_factory=list)
    losers: list[QueryChange] = field(default_factory=list)

    @property
    def champion_is_behind(self) -> bool:
        """Whether what users were shown is clearly better than the champion."""
        return self.champion_over_logged is not None and self.champion_over_logged.high < 0

    @property
    def champion_is_losing(self) -> bool:
        """Whether the first stage's own order is clearly better than the champion's."""
        return (
            self.champion_over_first_stage is not None and self.champion_over_first_stage.high < 0
        )

    def without_sizes(self, why: str) -> "Verdict":
        return replace(
            self,
            no_size_because=why,
            changes=[],
            changes_over_logged=[],
            changes_over_first_stage=[],
            champion_changes_over_first_stage=[],
        )

    def __repr__(self) -> str:
        return "\n".join(
            [
                f"Verdict: {self.outcome}; {'promote' if self.promote else 'keep the champion'}",
                *self.reasons,
            ]
        )

    def to_frame(self) -> pd.DataFrame:
        rivals = [
            self.over_logged,
            self.champion_over_logged,
            self.over_first_stage,
            self.champion_over_first_stage,
        ]
        estimates = [
            *self.metrics,
            *filter(None, rivals),
            *self.segments,
            *self.frequencies,
            *self.curves,
        ]
        estimates += [replace(change, name=f"Change in {change.name}") for change in self.changes]
        return pd.DataFrame([{**asdict(estimate), "lift": estimate.lift} for estimate in estimates])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
