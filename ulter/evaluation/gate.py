"""`compare`: is the challenger better than the champion, the logged order and the first stage, beyond doubt?"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

from ulter.arrays import Array
from ulter.bias import checks
from ulter.bias.bias import Bias, Finding
from ulter.bias.label import CLICKS, Label
from ulter.errors import SettingsError
from ulter.evaluation.depth import Verdicts, deepest_that_passes
from ulter.evaluation.fairness import feature_doubts, ordered_part, unseen_part
from ulter.evaluation.forms import forms_of, if_all_pass, rival_of
from ulter.evaluation.history import History
from ulter.evaluation.lift.discounts import ON_EARLIER_DAYS
from ulter.evaluation.lift.estimator import (
    FEWEST_IMPRESSIONS,
    TAIL,
    LiftEstimator,
    Lifts,
    unjudged_share,
)
from ulter.evaluation.lift.queries import moved_most
from ulter.evaluation.orders import FIRST_STAGE, LOGGED, FirstStage, Order, PolicyOrder
from ulter.evaluation.outside import as_scorer
from ulter.evaluation.personal import MOST_PERSONAL_ROWS
from ulter.evaluation.policy import Policy, step_starts
from ulter.evaluation.rules import Decision, decide, interval, lift_in_words, shows_no_harm, weakest
from ulter.evaluation.verdict import Verdict
from ulter.features import CONTEXT
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.scorer import Scorer
from ulter.ranking.personal.replay import knows_visitors

PROTECTED = ("conversion", "value")
TRIED = (
    "The log is too short to prove a gain, and shows no sign of harm. So the challenger may be tried against the "
    "control group, which takes it off if it loses."
)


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
    personalise: bool = False,
) -> Verdict:
    """Judge a challenger on the part of `log` that is later than what either ranker was fitted on.

    Where a ranker's memory reaches further than that, each day is scored from the clicks before it.
    To be promoted it must beat the champion, the order that users were shown, and the first stage's order.

    Args:
        challenger, champion: a Ranker; a LightGBM, XGBoost, CatBoost, scikit-learn or MLflow model; a function of a
            frame, or anything else with predict(frame); or the name of a feature. None is the logged order.
        bias: None means that there is no curve, and then nothing is promoted.
        margin: the lift in DCG@k that the interval's lower end must clear.
        segments: columns in which a clear loss for one value blocks. By default they are device, and the fields of
            `context` in the service's record.
        label: click, conversion, value or mixed; by default, what the challenger was trained on.
        attempt: how many challengers this window has judged, this one included. Attempt n > 1 may
            be wrong with chance 2.5% / (n (n - 1)), so all of them together stay under 5%.
        trained_until: the last moment that a model made outside ulter learnt from. UTC unless it has a zone.
        not_leaks: names or globs of features that the leak guard should accept.
        form: "context" or "features-only", to judge only the form that you will serve. By default both must pass.
        protect: for a challenger that is judged on clicks, the outcomes that it may not be expected to lose.
        personalise: whether the models will be served with each visitor's history, as under design="auto". By
            default they are judged as strangers get them.
    """
    protect = [protect] if isinstance(protect, str) else protect
    if set(protect) - set(PROTECTED):
        raise SettingsError("protect takes conversion, value, both or neither.")
    challenger = None if challenger is None else as_scorer(challenger)
    champion = None if champion is None else as_scorer(champion)
    if k < 1 or margin < 0 or attempt < 1:
        raise SettingsError("k and attempt must be at least 1, and margin cannot be negative.")
    if form is not None and form not in forms_of(challenger):
        raise SettingsError(
            f"form: the challenger has only {' and '.join(map(repr, forms_of(challenger)))}."
        )
    comparison = Comparison(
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
        personalise=personalise,
    )
    return if_all_pass(comparison.verdicts(if_all_pass, only=form))


@dataclass(frozen=True)
class Rival:
    """An order to beat, the impressions that can judge that, and what they show."""

    order: Order
    estimator: LiftEstimator
    lifts: Lifts


@dataclass(frozen=True)
class Comparison:
    """One challenger against its rivals. Its forms share the holdout, its sums and its checks. See `compare`.

    Attributes:
        earlier: what the checks may look back on; by default, all that was read with `log`.
        depth: how many results the challenger reranks; by default, as many as people see.
        tail_share: of the usual chance to pass by luck.
        as_fitted: the challenger before it remembered the holdout, if that is at hand.
        logged_order_is_a_rival: False if the logged order is the champion's own, with its live memory. No replay of a
            log can match that, and the champion is a rival already.
        may_be_tried: whether a context form that shows no sign of harm passes, for a control group to judge.
        may_be_shallower: whether a challenger that fails is judged again on the top results alone.
    """

    challenger: Scorer | None
    champion: Scorer | None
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
    earlier: ClickLog | None = None
    depth: int | None = None
    tail_share: float = 1.0
    as_fitted: Ranker | None = None
    logged_order_is_a_rival: bool = True
    may_be_tried: bool = False
    may_be_shallower: bool = True
    personalise: bool = False
    _policies: dict[str, Policy | None] = field(default_factory=dict)
    _estimators: dict[ClickLog, LiftEstimator] = field(default_factory=dict)
    _logged: Order = field(default_factory=lambda: Order(LOGGED))
    _first_stage: Order = field(default_factory=lambda: FirstStage(FIRST_STAGE))

    def verdicts(self, overall: Callable[[Verdicts], Verdict], only: str | None = None) -> Verdicts:
        """For each form, or `only` one, at the greatest depth where they pass `overall`."""
        forms = [only] if only else list(forms_of(self.challenger))

        def at_depth(depth: int, tail_share: float) -> Verdicts:
            shallower = replace(self, depth=depth, tail_share=tail_share, _estimators={})
            return {form: shallower.verdict(form) for form in forms}

        deepest = {form: self.verdict(form) for form in forms}
        return deepest_that_passes(deepest, at_depth, overall) if self.may_be_shallower else deepest

    @cached_property
    def _depth_in_sight(self) -> int | None:
        return self.log.whole.depth_in_sight

    @property
    def _models(self) -> dict[str, Scorer | None]:
        return {"champion": self.champion, "challenger": self.challenger}

    @cached_property
    def _counted(self) -> Label:
        return self.label or (self.challenger.label if self.challenger else CLICKS)

    @cached_property
    def _unseen(self) -> tuple[ClickLog, str, list[str]]:
        judged = {role: self._policy(role) or model for role, model in self._models.items()}
        unseen, kind, notes = unseen_part(self.log, judged, self.trained_until)
        return unseen.sample(MOST_PERSONAL_ROWS) if self._is_personal else unseen, kind, notes

    @cached_property
    def _is_personal(self) -> bool:
        rankers = [model.ranker for model in self._models.values() if model]
        has_tastes = any(ranker and ranker.tastes for ranker in rankers)
        return self.personalise and has_tastes and knows_visitors(self.log)

    @cached_property
    def _events(self) -> ClickLog:
        return self.log.whole if self.earlier is None else self.log.joined(self.earlier)

    def _policy(self, role: str) -> Policy | None:
        if role not in self._policies:
            as_fitted = self.as_fitted if role == "challenger" else None
            self._policies[role] = Policy.of(self._models[role], self._events, as_fitted)
        return self._policies[role]

    @cached_property
    def _step_starts(self) -> Array | None:
        holdout = self._unseen[0]
        is_stepped = holdout.impressions and any(map(self._policy, self._models))
        return step_starts(holdout) if is_stepped else None

    def _order(self, role: str, form: str, model: Scorer | None, depth: int | None) -> Order:
        """`model` is this form of the one in that role."""
        policy = self._policy(role)
        visitors = self._events if self._is_personal else None
        if form == CONTEXT and policy and self._step_starts is not None:
            return PolicyOrder(
                f"the {role}", model, depth, visitors, policy=policy, step_starts=self._step_starts
            )
        return Order(f"the {role}", model, depth, visitors)

    @cached_property
    def _ordered(self) -> tuple[ClickLog, list[str]]:
        return ordered_part(self._unseen[0])

    @cached_property
    def _feature_doubts(self) -> list[str]:
        return feature_doubts(self._unseen[0], self._models, self.bias, self.not_leaks)

    @cached_property
    def failed_checks(self) -> list[str]:
        return _failed_checks(self._unseen[0], self.bias, self._counted)

    @cached_property
    def _history(self) -> History | None:
        if self.bias is None:
            return None
        return History.before(self._unseen[0], self.bias, self.earlier)

    def _estimator(self, part: ClickLog) -> LiftEstimator:
        if part not in self._estimators:
            self._estimators[part] = LiftEstimator(
                judged=part,
                label=self._counted,
                bias=self.bias,
                k=self.k,
                tail=self.tail_share * TAIL / max(self.attempt * (self.attempt - 1), 1),
                segment_columns=self.segments,
                protect=self.protect,
                history=self._history,
                first_stage=self._first_stage,
                step_starts=self._step_starts,
                pages_apart=self._is_personal,
            )
        return self._estimators[part]

    def _rivals(self, challenger: Order, champion: Order | None) -> dict[str, Rival]:
        """By name, the main one first. The first stage is left out while it is the logged order."""
        unseen, ordered = self._unseen[0], self._ordered[0]
        is_logged_order = challenger.model is None
        pairs = []
        if champion:
            pairs.append((champion, self._estimator(ordered if is_logged_order else unseen)))
        if ordered.impressions >= FEWEST_IMPRESSIONS and not (champion and is_logged_order):
            estimator = self._estimator(ordered)
            pairs.append((self._logged, estimator))
            if not estimator.is_first_stage(self._logged):
                pairs.append((self._first_stage, estimator))
        return {order.name: Rival(order, own, own.lifts(challenger, order)) for order, own in pairs}

    def _champions_order(self, form: str) -> Order | None:
        model = rival_of(form, self.champion)
        if self.champion is None or model is None:
            return None
        return self._order(
            "champion", form, model, self.champion.rerank_depth or self._depth_in_sight
        )

    def verdict(self, form: str) -> Verdict:
        """This form of the challenger, against what its callers get from the champion, and the other rivals."""
        depth = self.depth or self._depth_in_sight
        challenger = self._order("challenger", form, forms_of(self.challenger)[form], depth)
        champion = self._champions_order(form)
        unseen, kind, notes = self._unseen
        ordered, order_notes = self._ordered
        both_are_models = champion is not None and challenger.model is not None
        count = (unseen if both_are_models else ordered).impressions
        if count < FEWEST_IMPRESSIONS:
            reason = f"Only {count} impressions can judge these rankers, and {FEWEST_IMPRESSIONS} are needed."
            reasons = [reason, *notes, *order_notes]
            return Verdict(
                "not enough evidence", False, reasons, form=form, k=self.k, impressions=count
            )
        doubts = self._feature_doubts + self.failed_checks

        rivals = self._rivals(challenger, champion)
        lacks_logged_order = both_are_models and LOGGED not in rivals
        decision = self._decision(
            self._to_beat(rivals), doubts, lacks_logged_order=lacks_logged_order
        )
        promote = decision.outcome == "better"
        if form == CONTEXT and not promote and not doubts and self._is_safe_to_try(rivals):
            promote = True
            decision = decision._replace(why=TRIED, more_traffic=None)
        verdict = self._figures(challenger, rivals)
        if champion and LOGGED in rivals:
            verdict = self._with_champions_lifts(verdict, champion, rivals[LOGGED].estimator)

        reasons = [decision.why]
        reasons += [
            lift_in_words(rival.lifts.headline, rival.estimator, name, kind)
            for name, rival in rivals.items()
        ]
        if verdict.champion_is_losing or self.logged_order_is_a_rival:
            reasons += _about_the_champion(verdict, is_live=FIRST_STAGE in rivals)
        reasons += doubts
        if self.bias and self.bias.assumed:
            reasons.append(self.bias.reason)
        verdict = replace(
            verdict,
            outcome=decision.outcome,
            promote=promote,
            reasons=[*reasons, *notes, *order_notes],
            form=form,
            more_traffic=decision.more_traffic,
        )
        why_no_size = self._why_no_size(rivals)
        return verdict.without_sizes(why_no_size) if why_no_size else verdict

    def _to_beat(self, rivals: dict[str, Rival]) -> dict[str, Rival]:
        if self.logged_order_is_a_rival or FIRST_STAGE not in rivals:
            return rivals
        return {name: rival for name, rival in rivals.items() if name != LOGGED}

    def _is_safe_to_try(self, rivals: dict[str, Rival]) -> bool:
        if not self.may_be_tried or self.margin or self.bias is None or self.bias.assumed:
            return False
        return all(
            shows_no_harm(rival.estimator, rival.lifts, self.min_effective_clicks)
            for rival in self._to_beat(rivals).values()
        )

    def _decision(
        self, rivals: dict[str, Rival], doubts: list[str], *, lacks_logged_order: bool
    ) -> Decision:
        decisions = [
            decide(rival.estimator, rival.lifts, name, self.margin, self.min_effective_clicks)
            for name, rival in rivals.items()
        ]
        if lacks_logged_order:
            decisions.append(
                Decision(
                    "not enough evidence",
                    f"Too few impressions record {LOGGED} to judge against it.",
                )
            )
        decision = weakest(decisions)
        if decision.outcome != "better":
            return decision
        if doubts:
            why = "The challenger looks better, but a problem below must be put right first."
            return Decision("not enough evidence", why)
        depth = self._judged_depth(next(iter(rivals.values())).estimator)
        return Decision(
            "better",
            f"The challenger is better than {' and '.join(rivals)}, when it reranks the top {depth}.",
        )

    def _judged_depth(self, estimator: LiftEstimator) -> int:
        covered = estimator.window.depth
        return min(self.depth or self._depth_in_sight or covered, covered)

    def _figures(self, challenger: Order, rivals: dict[str, Rival]) -> Verdict:
        """A verdict with its numbers, and no outcome yet."""
        main = next(iter(rivals.values()))
        estimator, lifts = main.estimator, main.lifts
        winners, losers = moved_most(estimator, challenger, main.order)
        models = {"champion": main.order.model, "challenger": challenger.model}
        verdict = Verdict(
            outcome="not enough evidence",
            promote=False,
            reasons=[],
            lift=lifts.headline.lift,
            low=lifts.headline.low,
            high=lifts.headline.high,
            rival=main.order.name,
            k=self.k,
            confidence=1 - 2 * estimator.tail,
            impressions=estimator.judged.impressions,
            effective_clicks=estimator.effective_clicks,
            depth=self._judged_depth(estimator),
            unjudged={
                role: unjudged_share(model, estimator.window, self.k)
                for role, model in models.items()
            },
            metrics=[lifts.headline, *estimator.other_metrics(challenger, main.order, lifts)],
            segments=lifts.segments,
            frequencies=estimator.by_frequency(challenger, main.order),
            curves=lifts.stress_tests,
            changes=lifts.changes,
            winners=winners,
            losers=losers,
        )
        if LOGGED not in rivals:
            return verdict
        logged = rivals[LOGGED].lifts
        first_stage = rivals.get(FIRST_STAGE, rivals[LOGGED]).lifts
        return replace(
            verdict,
            over_logged=replace(logged.headline, name=f"DCG@{self.k}, over {LOGGED}", binding=True),
            over_first_stage=replace(
                first_stage.headline, name=f"DCG@{self.k}, over {FIRST_STAGE}", binding=True
            ),
            changes_over_logged=logged.changes,
            changes_over_first_stage=first_stage.changes,
        )

    def _with_champions_lifts(
        self, verdict: Verdict, champion: Order, estimator: LiftEstimator
    ) -> Verdict:
        name = f"DCG@{self.k}, the champion over"
        return replace(
            verdict,
            champion_over_logged=estimator.lift_of(f"{name} {LOGGED}", champion, self._logged),
            champion_over_first_stage=estimator.lift_of(
                f"{name} {FIRST_STAGE}", champion, self._first_stage
            ),
            champion_changes_over_first_stage=estimator.changes(champion, self._first_stage),
        )

    def _why_no_size(self, rivals: dict[str, Rival]) -> str | None:
        """Why no range for the change in clicks would be honest, if that is so."""
        if self.bias is None:
            return "There is no position curve to measure a change with."
        if self.failed_checks:
            return "A check on the log has failed, so its clicks cannot be trusted to measure a change."
        discounts = [
            discount.name for rival in rivals.values() for discount in rival.lifts.discounts
        ]
        if ON_EARLIER_DAYS in discounts:
            return "What people click has changed in the last few days, and nobody can tell whether that will last."
        return None


def _about_the_champion(verdict: Verdict, *, is_live: bool) -> list[str]:
    """`is_live` says that something other than the first stage orders the pages."""
    if is_live and verdict.champion_is_losing and verdict.champion_over_first_stage:
        return [
            f"The champion is worse than {FIRST_STAGE} ({interval(verdict.champion_over_first_stage)})."
        ]
    if verdict.champion_is_behind and verdict.champion_over_logged:
        return [
            f"The champion has fallen behind what users are shown ({interval(verdict.champion_over_logged)}): it "
            "is not deployed, or the live ranker has improved."
        ]
    return []


def _failed_checks(log: ClickLog, bias: Bias | None, label: Label) -> list[str]:
    findings: list[Finding | None] = list(bias.findings) if bias else []
    has_checked_conversions = any(finding and finding.name == "conversion" for finding in findings)
    if label != CLICKS and not has_checked_conversions:
        findings.append(checks.conversions_alike(log))  # the curve was measured with clicks in mind
    return [
        f"A check on the log blocks promotion: {finding}"
        for finding in findings
        if finding and finding.blocking
    ]
