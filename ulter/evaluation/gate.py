"""`compare`: is the challenger better than the champion and the logged order, beyond reasonable doubt?"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from scipy import stats

from ulter.bias import checks
from ulter.bias.bias import Bias, Finding
from ulter.bias.label import CLICKS, Label
from ulter.errors import SettingsError
from ulter.evaluation.contest import (
    FEWEST_IMPRESSIONS,
    MOST_TRUSTING,
    TAIL,
    WITHOUT_BUSY_USERS,
    Arena,
    Contest,
    item_scores,
    unjudged_share,
)
from ulter.evaluation.fairness import feature_doubts, ordered_part, unseen_part
from ulter.evaluation.verdict import Estimate, Outcome, Verdict
from ulter.logs.log import ClickLog

LOGGED = "the logged order"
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


def compare(
    challenger: Any,
    champion: Any,
    log: ClickLog,
    bias: Bias | None,
    *,
    k: int = 10,
    margin: float = 0.0,
    min_effective_clicks: float = 100,
    segments: Sequence[str] | None = None,
    label: str | None = None,
    conversion_weight: float = 0.5,
    attempt: int = 1,
    trained_until: Any = None,
    not_leaks: Sequence[str] = (),
) -> Verdict:
    """Judge a challenger on the part of `log` that is later than anything either ranker has seen.

    To be promoted it must beat both the champion and the order that users were shown.

    Args:
        challenger, champion: anything with predict(frame); None is the logged order.
        bias: None means that there is no curve, and then nothing is promoted.
        margin: the lift in DCG@k that the interval's lower end must clear.
        segments: columns in which a clear loss for one value blocks; device by default.
        label: click, conversion or mixed; by default, what the challenger was trained on.
        attempt: how many challengers this window has judged, this one included. Attempt n > 1 may
            be wrong with chance 2.5% / (n (n - 1)), so all of them together stay under 5%.
        trained_until: the last moment that a model made outside ulter learnt from. UTC unless it has a zone.
        not_leaks: names or globs of features that the leak guard should accept.
    """
    if k < 1 or margin < 0 or attempt < 1:
        raise SettingsError("k and attempt must be at least 1, and margin cannot be negative.")
    counted = Label.named(label, conversion_weight) if label else _label_of(challenger)
    models = {"champion": champion, "challenger": challenger}
    unseen, kind, notes = unseen_part(log, models, trained_until)
    ordered, order_notes = ordered_part(unseen)
    judged = ordered if champion is None or challenger is None else unseen
    if judged.impressions < FEWEST_IMPRESSIONS:
        reason = f"Only {judged.impressions} impressions can judge these rankers, and {FEWEST_IMPRESSIONS} are needed."
        return Verdict(
            "not enough evidence", False, [reason, *notes, *order_notes], k=k, impressions=judged.impressions
        )
    doubts = feature_doubts(judged, models, bias, not_leaks) + _failed_checks(judged, bias, counted)

    def arena_on(part: ClickLog) -> tuple[Arena, Any, Any]:
        part = part.by_logged_order()
        scores = {role: item_scores(role, model, part) for role, model in models.items()}
        tail = TAIL / max(attempt * (attempt - 1), 1)
        return Arena(part, counted, bias, k, tail, segments), scores["challenger"], scores["champion"]

    arena, ours, theirs = arena_on(judged)
    contest = arena.contest(ours, theirs)
    rival = LOGGED if champion is None else "the champion"
    rulings = [_rule(arena, contest, rival, margin, min_effective_clicks)]
    lifts = [_lift_in_words(contest.headline, arena, rival, kind)]
    over_logged, champion_over_logged = (contest.headline if champion is None else None), None

    if champion is not None and challenger is not None:
        if ordered.impressions < FEWEST_IMPRESSIONS:
            rulings.append(Ruling("not enough evidence", f"Too few impressions record {LOGGED} to judge against it."))
        else:
            live, ours_live, theirs_live = (arena, ours, theirs) if ordered is unseen else arena_on(ordered)
            second = live.contest(ours_live, None)
            over_logged = second.headline
            champion_over_logged = live.lift_of(f"DCG@{k}, the champion over {LOGGED}", theirs_live, None)
            rulings.append(_rule(live, second, LOGGED, margin, min_effective_clicks))
            lifts.append(_lift_in_words(over_logged, live, LOGGED, kind))
            if champion_over_logged.high < 0:
                lifts.append(
                    f"The champion has fallen behind what users are shown ({_interval(champion_over_logged)}): it "
                    "is not deployed, or the live ranker has improved."
                )

    ruling = _weakest(rulings)
    if ruling.outcome == "better":
        rivals = rival if len(rulings) == 1 else f"{rival} and {LOGGED}"
        why = f"The challenger is better than {rivals}, when it reranks the top {arena.window.depth}."
        ruling = (
            Ruling("not enough evidence", "The challenger looks better, but a problem below must be put right first.")
            if doubts
            else Ruling("better", why)
        )
    assumption = [bias.reason] if bias and bias.assumed else []
    return Verdict(
        ruling.outcome,
        ruling.outcome == "better",
        [ruling.why, *lifts, *doubts, *assumption, *notes, *order_notes],
        contest.headline.lift,
        contest.headline.low,
        contest.headline.high,
        rival=rival,
        over_logged=over_logged and replace(over_logged, name=f"DCG@{k}, over {LOGGED}", binding=True),
        champion_over_logged=champion_over_logged,
        k=k,
        confidence=1 - 2 * arena.tail,
        impressions=judged.impressions,
        effective_clicks=arena.effective_clicks,
        depth=arena.window.depth,
        unjudged={role: unjudged_share(model, arena.window, k) for role, model in models.items()},
        more_traffic=ruling.more_traffic,
        metrics=[contest.headline, *arena.other_metrics(ours, theirs, contest)],
        segments=contest.segments,
        curves=contest.curves,
    )


def _label_of(model: Any) -> Label:
    """What a model was trained on. One made outside ulter is taken to want clicks."""
    label = getattr(model, "label", None)
    return label if isinstance(label, Label) else CLICKS


def _failed_checks(log: ClickLog, bias: Bias | None, label: Label) -> list[str]:
    findings: list[Finding | None] = list(bias.findings) if bias else []
    if label.conversion and not any(finding and finding.name == "conversion" for finding in findings):
        findings.append(checks.conversions_alike(log))  # the curve was measured with clicks in mind
    return [f"A check on the log blocks promotion: {finding}" for finding in findings if finding and finding.blocking]


def _rule(arena: Arena, contest: Contest, rival: str, margin: float, least_clicks: float) -> Ruling:
    """The outcome against one rival."""
    headline, effective = contest.headline, arena.effective_clicks
    losses = [estimate for estimate in contest.segments if estimate.high < 0]
    frail = [estimate for estimate in contest.curves if estimate.binding and estimate.low <= margin]

    def undecided(why: str, more: float | None = None) -> Ruling:
        if more:
            times, impressions = (float(f"{size:.2g}") for size in (more, more * arena.log.impressions))
            why += f" About {times:g} times the traffic ({impressions:,.0f} impressions) would settle it."
        return Ruling("not enough evidence", why, more)

    if arena.bias is None:
        return undecided(
            "There is no measured curve, so the gate cannot tell a better ranking from a better position. "
            "Randomise some pages (`ulter plan` says how many), or promote by hand after a live test."
        )
    if effective < least_clicks:
        noun = arena.label.noun
        why = f"Too few {noun} to judge by: {effective:.0f} effective {noun}, where {least_clicks:g} are needed."
        return undecided(why, least_clicks / max(effective, 1))
    if headline.high < 0:
        return Ruling("worse", f"The challenger is worse than {rival}.")
    if losses:
        return Ruling(
            "worse", f"The challenger clearly loses to {rival} where {losses[0].name} ({losses[0].lift:+.4f})."
        )
    if headline.low <= margin:
        more = _traffic_to_settle(contest, margin, arena.tail)
        by = f" by more than the margin of {margin:g}" if margin else ""
        hopeless = "" if more else " They are so close that no likely amount of traffic would settle it."
        return undecided(f"It is not yet clear that the challenger beats {rival}{by}.{hopeless}", more)
    if frail:
        cause, remedy = WORRIES.get(frail[0].name, CURVE_WORRY)
        return undecided(
            f"The gain over {rival} may come from {cause}. {remedy}. Allowing for that, the lift is "
            f"{_interval(frail[0])}."
        )
    return Ruling("better", "")


def _weakest(rulings: list[Ruling]) -> Ruling:
    """Every rival must be beaten. Needing several tests to pass adds nothing to the error rate."""
    return min(rulings, key=lambda ruling: ("worse", "not enough evidence", "better").index(ruling.outcome))


def _interval(estimate: Estimate) -> str:
    return f"{estimate.lift:+.4f}, from {estimate.low:+.4f} to {estimate.high:+.4f}"


def _lift_in_words(estimate: Estimate, arena: Arena, rival: str, kind: str) -> str:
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
