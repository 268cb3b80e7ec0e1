"""`compare`: is the challenger better than the champion and the logged order, beyond reasonable doubt?"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ulter.bias import checks
from ulter.bias.bias import Bias, Finding
from ulter.bias.label import CLICKS, Label
from ulter.errors import SettingsError
from ulter.evaluation.fairness import feature_doubts, ordered_part, unseen_part
from ulter.evaluation.forms import forms_of, if_all_pass, rival_of
from ulter.evaluation.lift.contest import FEWEST_IMPRESSIONS, TAIL, Arena, unjudged_share
from ulter.evaluation.lift.queries import moved_most
from ulter.evaluation.outside import as_scorer, item_scores
from ulter.evaluation.rules import Ruling, interval, lift_in_words, rule, weakest
from ulter.evaluation.verdict import Verdict
from ulter.logs.log import ClickLog

LOGGED = "the logged order"
PROTECTED = ("conversion", "value")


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
    form: str | None = None,
    protect: Sequence[str] = PROTECTED,
) -> Verdict:
    """Judge a challenger on the part of `log` that is later than anything either ranker has seen.

    To be promoted it must beat both the champion and the order that users were shown.

    Args:
        challenger, champion: a Ranker; a LightGBM, XGBoost, CatBoost, scikit-learn or MLflow model; a function of a
            frame, or anything else with predict(frame); or the name of a feature. None is the logged order.
        bias: None means that there is no curve, and then nothing is promoted.
        margin: the lift in DCG@k that the interval's lower end must clear.
        segments: columns in which a clear loss for one value blocks; device by default.
        label: click, conversion, value or mixed; by default, what the challenger was trained on.
        attempt: how many challengers this window has judged, this one included. Attempt n > 1 may
            be wrong with chance 2.5% / (n (n - 1)), so all of them together stay under 5%.
        trained_until: the last moment that a model made outside ulter learnt from. UTC unless it has a zone.
        not_leaks: names or globs of features that the leak guard should accept.
        form: "context" or "features-only", to judge only the form that you will serve. By default both must pass.
        protect: for a challenger that is judged on clicks, the outcomes in which a clear loss blocks.
    """
    if set(protect := [protect] if isinstance(protect, str) else protect) - set(PROTECTED):
        raise SettingsError("protect takes conversion, value, both or neither.")
    challenger, champion = as_scorer(challenger), as_scorer(champion)
    if k < 1 or margin < 0 or attempt < 1:
        raise SettingsError("k and attempt must be at least 1, and margin cannot be negative.")
    if form is not None and form not in forms_of(challenger):
        raise SettingsError(f"form: the challenger has only {' and '.join(map(repr, forms_of(challenger)))}.")
    hearing = Hearing(
        challenger,
        champion,
        log,
        bias,
        k=k,
        margin=margin,
        min_effective_clicks=min_effective_clicks,
        segments=segments,
        label=Label.named(label, conversion_weight) if label else None,
        attempt=attempt,
        trained_until=trained_until,
        not_leaks=not_leaks,
        protect=protect,
    )
    return hearing.verdict(form) if form else if_all_pass(hearing.verdicts())


@dataclass(frozen=True)
class Hearing:
    """One challenger against one champion. Its forms share the window, its sums and its checks. See `compare`."""

    challenger: Any
    champion: Any
    log: ClickLog
    bias: Bias | None
    k: int
    margin: float
    min_effective_clicks: float
    segments: Sequence[str] | None
    attempt: int
    not_leaks: Sequence[str]
    protect: Sequence[str]
    label: Label | None = None
    trained_until: Any = None
    _arenas: dict[ClickLog, Arena] = field(default_factory=dict)

    def verdicts(self) -> dict[str, Verdict]:
        return {form: self.verdict(form) for form in forms_of(self.challenger)}

    @property
    def _models(self) -> dict[str, Any]:
        return {"champion": self.champion, "challenger": self.challenger}

    @cached_property
    def _counted(self) -> Label:
        return self.label or _label_of(self.challenger)

    @cached_property
    def _unseen(self) -> tuple[ClickLog, str, list[str]]:
        return unseen_part(self.log, self._models, self.trained_until)

    @cached_property
    def _ordered(self) -> tuple[ClickLog, list[str]]:
        return ordered_part(self._unseen[0])

    @cached_property
    def _doubts(self) -> list[str]:
        unseen = self._unseen[0]
        about_features = feature_doubts(unseen, self._models, self.bias, self.not_leaks)
        return about_features + _failed_checks(unseen, self.bias, self._counted)

    def _arena(self, part: ClickLog) -> Arena:
        if part not in self._arenas:
            tail = TAIL / max(self.attempt * (self.attempt - 1), 1)
            self._arenas[part] = Arena(part, self._counted, self.bias, self.k, tail, self.segments, self.protect)
        return self._arenas[part]

    def verdict(self, form: str) -> Verdict:
        """This form of the challenger, against what its callers get from the champion, and the logged order."""
        k, bias = self.k, self.bias
        models = {"champion": rival_of(form, self.champion), "challenger": forms_of(self.challenger)[form]}
        (unseen, kind, notes), (ordered, order_notes) = self._unseen, self._ordered
        three_way = all(model is not None for model in models.values())
        judged = unseen if three_way else ordered
        if (count := judged.impressions) < FEWEST_IMPRESSIONS:
            reason = f"Only {count} impressions can judge these rankers, and {FEWEST_IMPRESSIONS} are needed."
            reasons = [reason, *notes, *order_notes]
            return Verdict("not enough evidence", False, reasons, form=form, k=k, impressions=count)
        doubts = self._doubts

        def scored(arena: Arena) -> list[Any]:
            return [item_scores(role, model, arena.log) for role, model in models.items()]

        arena, rival = self._arena(judged), LOGGED if models["champion"] is None else "the champion"
        theirs, ours = scored(arena)
        contest = arena.contest(ours, theirs)
        rulings = [rule(arena, contest, rival, self.margin, self.min_effective_clicks)]
        lifts = [lift_in_words(contest.headline, arena, rival, kind)]
        over_logged, champion_over_logged = (contest.headline if rival == LOGGED else None), None
        changes_over_logged = contest.changes if rival == LOGGED else []

        if three_way and ordered.impressions < FEWEST_IMPRESSIONS:
            rulings.append(Ruling("not enough evidence", f"Too few impressions record {LOGGED} to judge against it."))
        elif three_way:
            live = self._arena(ordered)
            theirs_live, ours_live = (theirs, ours) if live is arena else scored(live)
            second = live.contest(ours_live, None)
            over_logged, changes_over_logged = second.headline, second.changes
            champion_over_logged = live.lift_of(f"DCG@{k}, the champion over {LOGGED}", theirs_live, None)
            rulings.append(rule(live, second, LOGGED, self.margin, self.min_effective_clicks))
            lifts.append(lift_in_words(over_logged, live, LOGGED, kind))
            if champion_over_logged.high < 0:
                lifts.append(
                    f"The champion has fallen behind what users are shown ({interval(champion_over_logged)}): it "
                    "is not deployed, or the live ranker has improved."
                )

        ruling = weakest(rulings)
        if ruling.outcome == "better" and doubts:
            why = "The challenger looks better, but a problem below must be put right first."
            ruling = Ruling("not enough evidence", why)
        elif ruling.outcome == "better":
            rivals = rival if len(rulings) == 1 else f"{rival} and {LOGGED}"
            why = f"The challenger is better than {rivals}, when it reranks the top {arena.window.depth}."
            ruling = Ruling("better", why)
        winners, losers = moved_most(arena, ours, theirs)
        assumption = [bias.reason] if bias and bias.assumed else []
        return Verdict(
            ruling.outcome,
            ruling.outcome == "better",
            [ruling.why, *lifts, *doubts, *assumption, *notes, *order_notes],
            contest.headline.lift,
            contest.headline.low,
            contest.headline.high,
            form=form,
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
            frequencies=arena.by_frequency(ours, theirs),
            curves=contest.curves,
            changes=contest.changes,
            changes_over_logged=changes_over_logged,
            winners=winners,
            losers=losers,
        )


def _label_of(model: Any) -> Label:
    """What a model was trained on. One made outside ulter is taken to want clicks."""
    label = getattr(model, "label", None)
    return label if isinstance(label, Label) else CLICKS


def _failed_checks(log: ClickLog, bias: Bias | None, label: Label) -> list[str]:
    findings: list[Finding | None] = list(bias.findings) if bias else []
    if label != CLICKS and not any(finding and finding.name == "conversion" for finding in findings):
        findings.append(checks.conversions_alike(log))  # the curve was measured with clicks in mind
    return [f"A check on the log blocks promotion: {finding}" for finding in findings if finding and finding.blocking]
