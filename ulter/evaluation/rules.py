"""From the lifts against one rival to an outcome, and the words for it."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ulter.bias.label import CLICKS
from ulter.evaluation.lift.discounts import ON_EARLIER_DAYS, WHEN_RAISED
from ulter.evaluation.lift.estimator import MOST_TRUSTING, WITHOUT_BUSY_USERS, LiftEstimator, Lifts
from ulter.evaluation.verdict import Estimate, Outcome

POWER = 0.8  # the chance of a clear answer that "more traffic" aims at
HOPELESS = 30  # a lift this many times smaller than its doubt would take 900 times the traffic
LEAST_GROWTH = 1.1  # in precision: an open question always takes some more traffic
# For a try beside a control group: the share of the usual least clicks, and how far the lift may lie below 0.
TRIAL_SHARE_OF_CLICKS, TRIAL_ERRORS = 0.3, 1.0
# Why a lift may be false, and how to find out, by the name of the test that it failed.
WORRIES = {
    WHEN_RAISED: (
        "results that are clicked wherever they stand, as an eye-catching picture or faked clicks would be",
        "The results that it lifts gain too little when a random draw lifts them",
    ),
    ON_EARLIER_DAYS: (
        "a change in the last few days that may pass, such as a sale",
        "If the change lasts, a later run will pass",
    ),
    MOST_TRUSTING: (
        "people clicking the top results out of habit",
        "Shuffle some pages to find out",
    ),
    WITHOUT_BUSY_USERS: (
        "the busiest user ids alone",
        "Check whether they are bots, or wait for more traffic",
    ),
}
CURVE_WORRY = (
    "an error in the position curve",
    "Randomise more pages to find out; `ulter plan` says how many",
)


class Decision(NamedTuple):
    """An outcome, its reason, and how many times the traffic would settle it if it is open."""

    outcome: Outcome
    why: str
    more_traffic: float | None = None


def decide(
    estimator: LiftEstimator, lifts: Lifts, rival: str, margin: float, least_clicks: float
) -> Decision:
    """The outcome against one rival."""
    headline = lifts.headline
    effective = estimator.effective_clicks
    losses = [estimate for estimate in lifts.segments if estimate.high < 0]
    failed = [
        estimate for estimate in lifts.stress_tests if estimate.binding and estimate.low <= margin
    ]

    def undecided(why: str, more: float | None = None) -> Decision:
        if more:
            times = rounded(more)
            impressions = rounded(more * estimator.log.impressions)
            data = "sample" if estimator.log.unsampled else "traffic"
            why += f" About {times:g} times the {data} ({impressions:,.0f} impressions) would settle it."
        return Decision("not enough evidence", why, more)

    if estimator.bias is None:
        return undecided(
            "There is no measured curve, so the gate cannot tell a better ranking from a better position. "
            "Randomise some pages (`ulter plan` says how many), or promote by hand after a live test."
        )
    if effective < least_clicks:
        noun = "conversions" if estimator.label.value else estimator.label.noun
        why = f"Too few {noun} to judge by: {effective:.0f} effective {noun}, where {least_clicks:g} are needed."
        return undecided(why, least_clicks / max(effective, 1))
    if headline.high < 0:
        return Decision("worse", f"The challenger is worse than {rival}.")
    if losses:
        loss = losses[0]
        return Decision(
            "worse",
            f"The challenger clearly loses to {rival} where {loss.name} ({loss.lift:+.4f}).",
        )
    for change in lifts.changes:
        if change.binding and change.high < 0:
            share, low, high = change.relative
            size = f"{share:+.1%} ({low:+.1%} to {high:+.1%})"
            why = f"The challenger clearly loses {change.name} against {rival}: {size}."
            return Decision(
                "worse",
                f"{why} Train on that `label`, or accept the loss with `protect` under [gate].",
            )
    if headline.low <= margin:
        more = _traffic_to_settle(lifts, margin, estimator.tail)
        by = f" by more than the margin of {margin:g}" if margin else ""
        hopeless = (
            "" if more else " They are so close that no likely amount of traffic would settle it."
        )
        return undecided(
            f"It is not yet clear that the challenger beats {rival}{by}.{hopeless}", more
        )
    if failed:
        worst = min(
            failed, key=lambda estimate: estimate.name not in (WHEN_RAISED, ON_EARLIER_DAYS)
        )
        cause, remedy = WORRIES.get(worst.name, CURVE_WORRY)
        return undecided(
            f"The gain over {rival} may come from {cause}. {remedy}. Allowing for that, the lift is {interval(worst)}."
        )
    if lifts.revenue_objection:
        return undecided(lifts.revenue_objection)
    return Decision("better", "")


def shows_no_harm(estimator: LiftEstimator, lifts: Lifts, least_clicks: float) -> bool:
    """Whether a lift that is not proven is worth a try where a control group is watching."""
    if estimator.effective_clicks < TRIAL_SHARE_OF_CLICKS * least_clicks or lifts.revenue_objection:
        return False
    protected = [change for change in lifts.changes if change.binding]
    if any(estimate.high < 0 for estimate in lifts.segments + protected):
        return False
    discounted = [
        test for test in lifts.stress_tests if test.name in (WHEN_RAISED, ON_EARLIER_DAYS)
    ]
    least = -TRIAL_ERRORS * lifts.weighed.lift.error
    return all(estimate.lift > least for estimate in [lifts.headline, *discounted])


def weakest(decisions: list[Decision]) -> Decision:
    """Every rival must be beaten. Needing several tests to pass adds nothing to the error rate."""
    return min(
        decisions,
        key=lambda decision: ("worse", "not enough evidence", "better").index(decision.outcome),
    )


def rounded(traffic: float) -> float:
    """To two digits, which is all that a forecast of traffic is good for."""
    return float(f"{traffic:.2g}")


def interval(estimate: Estimate) -> str:
    return f"{estimate.lift:+.4f}, from {estimate.low:+.4f} to {estimate.high:+.4f}"


def lift_in_words(estimate: Estimate, estimator: LiftEstimator, rival: str, kind: str) -> str:
    confidence = f"{1 - 2 * estimator.tail:.3%}".replace(".000%", "%")
    of_label = f" of {estimator.label.noun}" if estimator.label != CLICKS else ""
    return (
        f"DCG@{estimator.k}{of_label} changes by {estimate.lift:+.4f} against {rival} ({confidence} interval "
        f"{estimate.low:+.4f} to {estimate.high:+.4f}), on {estimator.log.impressions:,} {kind}."
    )


def _traffic_to_settle(lifts: Lifts, margin: float, tail: float) -> float | None:
    """The growth in traffic, randomised included, that gives four chances in five of a clear answer."""
    lift = lifts.weighed.lift
    distance = abs(lift.value - margin)
    errors_needed = stats.norm.isf(tail) + stats.norm.ppf(POWER)
    doubt = np.hypot(lift.error, lift.shifts.std()) * errors_needed
    return float(max(doubt / distance, LEAST_GROWTH) ** 2) if distance * HOPELESS > doubt else None
