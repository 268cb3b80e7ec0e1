"""From the numbers of a contest to an outcome, and the words for it."""

from typing import NamedTuple

import numpy as np
from scipy import stats

from ulter.bias.label import CLICKS
from ulter.evaluation.lift.contest import MOST_TRUSTING, WITHOUT_BUSY_USERS, Arena, Contest
from ulter.evaluation.verdict import Estimate, Outcome

POWER = 0.8  # the chance of a clear answer that "more traffic" aims at
HOPELESS = 30  # a lift this many times smaller than its doubt would take 900 times the traffic
LEAST_GROWTH = 1.1  # in precision: an open question always takes some more traffic
# Why a lift may be false, and how to find out, by the name of the test that it failed.
WORRIES = {
    MOST_TRUSTING: ("people clicking the top results out of habit", "Shuffle some pages to find out"),
    WITHOUT_BUSY_USERS: ("the busiest user ids alone", "Check whether they are bots, or wait for more traffic"),
}
CURVE_WORRY = ("an error in the position curve", "Randomise more pages to find out; `ulter plan` says how many")


class Ruling(NamedTuple):
    outcome: Outcome
    why: str
    more_traffic: float | None = None


def rule(arena: Arena, contest: Contest, rival: str, margin: float, least_clicks: float) -> Ruling:
    """The outcome against one rival."""
    headline, effective = contest.headline, arena.effective_clicks
    losses = [estimate for estimate in contest.segments if estimate.high < 0]
    frail = [estimate for estimate in contest.curves if estimate.binding and estimate.low <= margin]

    def undecided(why: str, more: float | None = None) -> Ruling:
        if more:
            times, impressions = rounded(more), rounded(more * arena.log.impressions)
            why += f" About {times:g} times the traffic ({impressions:,.0f} impressions) would settle it."
        return Ruling("not enough evidence", why, more)

    if arena.bias is None:
        return undecided(
            "There is no measured curve, so the gate cannot tell a better ranking from a better position. "
            "Randomise some pages (`ulter plan` says how many), or promote by hand after a live test."
        )
    if effective < least_clicks:
        noun = "conversions" if arena.label.value else arena.label.noun
        why = f"Too few {noun} to judge by: {effective:.0f} effective {noun}, where {least_clicks:g} are needed."
        return undecided(why, least_clicks / max(effective, 1))
    if headline.high < 0:
        return Ruling("worse", f"The challenger is worse than {rival}.")
    if losses:
        return Ruling(
            "worse", f"The challenger clearly loses to {rival} where {losses[0].name} ({losses[0].lift:+.4f})."
        )
    for change in contest.changes:
        if change.binding and change.high < 0:
            share, low, high = change.relative
            why = (
                f"The challenger clearly loses {change.name} against {rival}: {share:+.1%} ({low:+.1%} to {high:+.1%})."
            )
            return Ruling("worse", f"{why} Train on that `label`, or accept the loss with `protect` under [gate].")
    if headline.low <= margin:
        more = _traffic_to_settle(contest, margin, arena.tail)
        by = f" by more than the margin of {margin:g}" if margin else ""
        hopeless = "" if more else " They are so close that no likely amount of traffic would settle it."
        return undecided(f"It is not yet clear that the challenger beats {rival}{by}.{hopeless}", more)
    if frail:
        cause, remedy = WORRIES.get(frail[0].name, CURVE_WORRY)
        return undecided(
            f"The gain over {rival} may come from {cause}. {remedy}. Allowing for that, the lift is "
            f"{interval(frail[0])}."
        )
    return Ruling("better", "")


def weakest(rulings: list[Ruling]) -> Ruling:
    """Every rival must be beaten. Needing several tests to pass adds nothing to the error rate."""
    return min(rulings, key=lambda ruling: ("worse", "not enough evidence", "better").index(ruling.outcome))


def rounded(traffic: float) -> float:
    """To two digits, which is all that a forecast of traffic is good for."""
    return float(f"{traffic:.2g}")


def interval(estimate: Estimate) -> str:
    return f"{estimate.lift:+.4f}, from {estimate.low:+.4f} to {estimate.high:+.4f}"


def lift_in_words(estimate: Estimate, arena: Arena, rival: str, kind: str) -> str:
    confidence = f"{1 - 2 * arena.tail:.3%}".replace(".000%", "%")
    of_label = f" of {arena.label.noun}" if arena.label != CLICKS else ""
    return (
        f"DCG@{arena.k}{of_label} changes by {estimate.lift:+.4f} against {rival} ({confidence} interval "
        f"{estimate.low:+.4f} to {estimate.high:+.4f}), on {arena.log.impressions:,} {kind}."
    )


def _traffic_to_settle(contest: Contest, margin: float, tail: float) -> float | None:
    """The growth in traffic, randomised included, that gives four chances in five of a clear answer."""
    lift = contest.weighed.lift
    distance = abs(lift.value - margin)
    doubt = np.hypot(lift.error, lift.shifts.std()) * (stats.norm.isf(tail) + stats.norm.ppf(POWER))
    return float(max(doubt / distance, LEAST_GROWTH) ** 2) if distance * HOPELESS > doubt else None
