"""What personalisation adds: a model that knows its visitors, against the same model for strangers."""

from dataclasses import dataclass

from ulter.bias.bias import Bias
from ulter.evaluation.lift.estimator import FEWEST_IMPRESSIONS, TAIL, LiftEstimator
from ulter.evaluation.orders import FIRST_STAGE, FirstStage, Order
from ulter.evaluation.verdict import Estimate
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker

# Of a holdout. Pages that are personal cannot be pooled, so a larger one is sampled.
MOST_PERSONAL_ROWS = 2_000_000


@dataclass(frozen=True)
class PersonalGain:
    """Measured on the holdout, with each page scored from what its visitor had done before it.

    Attributes:
        signals: those that the model reads, the most useful first.
        lift: in DCG, and `changes` in clicks, conversions and value.
    """

    signals: list[str]
    lift: Estimate
    changes: list[Estimate]

    @property
    def is_a_loss(self) -> bool:
        return self.lift.high < 0


def personal_gain(
    ranker: Ranker, holdout: ClickLog, events: ClickLog, bias: Bias | None, k: int
) -> PersonalGain | None:
    """For a ranker that has not remembered the holdout. None if it has no tastes, or the holdout is too short."""
    if ranker.tastes is None or holdout.impressions < FEWEST_IMPRESSIONS:
        return None
    estimator = LiftEstimator(
        judged=holdout.sample(MOST_PERSONAL_ROWS),
        label=ranker.label,
        bias=bias,
        k=k,
        tail=TAIL,
        segment_columns=(),
        protect=(),
        history=None,
        first_stage=FirstStage(FIRST_STAGE),
        pages_apart=True,
    )
    personal = Order("the challenger", ranker, ranker.rerank_depth, visitors=events)
    for_strangers = Order("the challenger", ranker, ranker.rerank_depth)
    return PersonalGain(
        signals=list(ranker.tastes.stored["weights"]),
        lift=estimator.lift_of(f"DCG@{k}, from personalisation", personal, for_strangers),
        changes=estimator.changes(personal, for_strangers),
    )
