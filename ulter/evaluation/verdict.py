"""Verdict: what the gate found, and what follows from it."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

import pandas as pd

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

    @property
    def lift(self) -> float:
        return self.challenger - self.champion


@dataclass(frozen=True, repr=False)
class Verdict:
    """`lift` is the paired difference in corrected DCG@k for one impression, from `low` to `high`.

    Attributes:
        form, forms: which of a model's two forms these figures are for, and the verdict on each.
        rival: what `lift` is against: "the champion" or "the logged order".
        over_logged: the challenger against the logged order; None if the window does not record that order.
        champion_over_logged: the same for the champion, if there is one.
        confidence: the interval's level; above 95% when the window has judged other challengers.
        depth: the verdict holds for reranking the logging ranker's top `depth` results.
        unjudged: for each ranker, the share of its top k that the log cannot judge; None if unknown.
        more_traffic: about how many times this window's traffic would settle an open question.
        metrics, segments, curves: the lift by other measures, by segment, and under other curves.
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

    @property
    def champion_is_behind(self) -> bool:
        """Whether what users were shown is clearly better than the champion."""
        return self.champion_over_logged is not None and self.champion_over_logged.high < 0

    def __repr__(self) -> str:
        return "\n".join(
            [f"Verdict: {self.outcome}; {'promote' if self.promote else 'keep the champion'}", *self.reasons]
        )

    def to_frame(self) -> pd.DataFrame:
        against_logged = [estimate for estimate in (self.over_logged, self.champion_over_logged) if estimate]
        estimates = [*self.metrics, *against_logged, *self.segments, *self.frequencies, *self.curves]
        return pd.DataFrame([{**asdict(estimate), "lift": estimate.lift} for estimate in estimates])

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)
