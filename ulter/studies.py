"""The pipeline's statistics, written once: split, calibrate, guard, train and judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from ulter.bias.bias import GUESS, Bias
from ulter.bias.calibration import calibrate
from ulter.config import Settings, study_settings
from ulter.errors import CalibrationError, SettingsError
from ulter.evaluation.attempts import attempt_number
from ulter.evaluation.forms import if_any_passes
from ulter.evaluation.gate import Comparison
from ulter.evaluation.holdout import usual_days
from ulter.evaluation.holds import holds_for_callers, listed, missing_features
from ulter.evaluation.lift.discounts import ON_EARLIER_DAYS, WHEN_RAISED
from ulter.evaluation.outages import find_outages
from ulter.evaluation.outside import Outside, as_scorer
from ulter.evaluation.personal import PersonalGain, personal_gain
from ulter.evaluation.verdict import Verdict
from ulter.features import CONTEXT, FEATURES_ONLY
from ulter.features.changes import constant_features, lost_features
from ulter.features.first_stage import with_first_stage
from ulter.features.leaks import find_leaks, refuse
from ulter.features.served import trial_features, unsent_features
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.regressor import Regressor
from ulter.ranking.model.scorer import Scorer
from ulter.ranking.svm.shards import Placement, on_threads
from ulter.ranking.training import SOLVED, require_lists, train
from ulter.sources.schema import normalise
from ulter.sources.tables.feature_columns import matches

ALREADY_GUARDED = ("*",)  # as `not_leaks`: the guard step has looked at every feature
TIMES_THE_DATA = 2  # that the champion was fitted on, for a challenger to be tried without proof

# Runs one named step. The flow passes one that makes it a Prefect task.
StepRunner = Callable[[str, Callable[[], None]], None]


@dataclass(frozen=True)
class EarlierRuns:
    """What earlier runs have left for this one.

    Attributes:
        bias: the champion's curve.
        former: loads the earlier champions, which may have ordered part of the log.
        windows: those on which earlier challengers were judged.
        rejected: by version, the champions that were rolled back or taken off.
    """

    champion: Scorer | None = None
    bias: Bias | None = None
    former: Callable[[], Sequence[Ranker]] = list
    windows: Sequence[str] = ()
    rejected: Mapping[int, Scorer] = field(default_factory=dict)


class Study:
    """One pass over a log. Each step fills in its attribute: `bias`, then `model`, then `verdict`.

    Args:
        outside: a model that is the challenger, so that nothing is trained.
        has_control_group: whether a promoted model is served with design="auto"; by default, as the settings say.

    Attributes:
        carried: the forms of `model` that are the champion's.
        renewed: if the champion stays, and its memory is to be renewed, the champion with all of the log in it.
        personal: what personalisation adds to the challenger on the holdout; None if it treats everybody alike.
    """

    model: Scorer  # a Ranker, unless the learner is a team's own
    verdict: Verdict

    def __init__(
        self,
        log: ClickLog,
        settings: Settings,
        earlier_runs: EarlierRuns | None = None,
        placement: Placement = on_threads,
        regressor: Regressor | None = None,
        outside: Outside | None = None,
        has_control_group: bool | None = None,
    ) -> None:
        self.log = log
        self.settings = settings
        self.earlier_runs = earlier_runs or EarlierRuns()
        self.placement = placement
        self.regressor = regressor
        self.outside = outside
        if has_control_group is None:
            has_control_group = settings.serving.design == "auto"
        self.has_control_group = has_control_group

        log = with_first_stage(log, self._rankers_once_live)
        gate = settings.gate
        self.holdout_days = gate.holdout_days or usual_days(log, gate.holdout)
        self._earlier, self.recent = log.split(gate.holdout, max_days=self.holdout_days)
        self.past = self._earlier.latest(settings.train.window_days)
        self.lost = lost_features(log)
        self.outages = find_outages(log)
        self.unsent = unsent_features(log) if gate.serving_features is None else []
        self.bias: Bias | None = None
        self.carried: list[str] = []
        self.renewed: Ranker | None = None
        self.personal: PersonalGain | None = None
        self._as_fitted: Ranker | None = None  # `model`, before it remembered the holdout

    def __repr__(self) -> str:
        done = [getattr(self, name, None) for name in ("verdict", "model", "bias")]
        return "\n\n".join(repr(part) for part in done if part is not None)

    def _rankers_once_live(self) -> list[Ranker]:
        champion = _ranker_of(self.earlier_runs.champion)
        former = list(self.earlier_runs.former())
        return [*former, champion] if champion else former

    def run(self, step: StepRunner = lambda name, work: work()) -> "Study":
        require_lists(self.log)
        step("calibrate", self.calibrate)
        step("leaks", self.guard)
        if self.outside:
            self.model = self.outside
        else:
            step("train", self.train)
        step("judge", self.judge)
        return self

    def calibrate(self) -> None:
        try:
            self.bias = measure_bias(self.past, self.settings, self.earlier_runs.bias)
        except CalibrationError:
            if self.settings.train.learner == "position":
                return  # it takes position as a feature, and needs no curve
            # A site that has measured a curve before has lost its randomisation, and must hear of that.
            was_measured = self.earlier_runs.bias is not None and not self.earlier_runs.bias.assumed
            if self.settings.bias.method != "auto" or was_measured or len(self.past.positions) < 2:
                raise
            self.bias = calibrate(
                self.past, GUESS, label=self.settings.train.label, limits=self.settings.bias.limits
            )

    def guard(self) -> None:
        """Refuse a feature that gives the click away, if the challenger could use it."""
        used = self.features
        if self.outside:
            used = self.outside.features or self.log.feature_names
        used = list(map(normalise, used))
        unused = [name for name in self.log.feature_names if normalise(name) not in used]
        allowed = [*self.settings.train.not_leaks, *unused]
        refuse(find_leaks(self._earlier, self.recent, self.bias, allowed=allowed))

    @property
    def features(self) -> list[str]:
        """What the challenger may use: nothing that the log has lost, or that serving does not send."""
        passed_over = [*self.lost, *trial_features(self.log)]
        usable = [name for name in self.log.feature_names if name not in passed_over]
        named = self.settings.gate.serving_features
        if named is None:
            constant = constant_features(self.log)
            usable = [name for name in usable if name not in constant] or usable
            # If the service is sent none, a model is still trained, and waits for a person.
            return [name for name in usable if name not in self.unsent] or usable
        if usable and not any(matches(name, named) for name in usable):
            raise SettingsError(
                f"serving_features matches none of the log's features: {', '.join(usable[:20])}."
            )
        return [name for name in usable if matches(name, named)]

    @property
    def warm_start(self) -> Ranker | None:
        champion = _ranker_of(self.earlier_runs.champion)
        solved = champion is not None and champion.learner in SOLVED
        return champion if solved and self.settings.train.warm_start else None

    @property
    def judged_champion(self) -> Scorer | None:
        """The champion, unless the log can no longer score it."""
        return None if self._missing_for(self.earlier_runs.champion) else self.earlier_runs.champion

    def train(self) -> None:
        settings = self.settings.train.model_dump(
            exclude={"window_days", "not_leaks", "warm_start"}
        )
        if self.regressor is not None:
            settings["learner"] = self.regressor
        self.model = train(
            self.past,
            self.bias,
            **settings,
            features=self.features,
            not_leaks=ALREADY_GUARDED,
            warm_start=self.warm_start,
            placement=self.placement,
        )
        if self.model.ranker and self.model.ranker.tastes:
            self.model = self._unless_tastes_lose(self.model.ranker)
        self._as_fitted = self.model.ranker
        self.model = self.model.remember(self.recent)

    def _unless_tastes_lose(self, ranker: Ranker) -> Ranker:
        events = self.past.joined(self.recent).by_chance_alone
        holdout = self.recent.by_chance_alone
        self.personal = personal_gain(ranker, holdout, events, self.bias, self.settings.gate.k)
        return ranker.without_tastes() if self.personal and self.personal.is_a_loss else ranker

    @property
    def follows_visitors(self) -> bool:
        """Whether pages are personal. Only then may the gate credit a model with its tastes."""
        return self.has_control_group and self.settings.train.personalise

    def judge(self) -> None:
        """Judge each form. If one passes, `model` becomes what may be served, with the champion's for the other."""
        trained = self.model
        comparison = self._comparison(trained, self._rival)
        # A successor carries on at the service's depth, so a verdict on fewer results would not hold.
        is_successor = self.has_control_group and self.earlier_runs.champion is not None
        comparison = replace(
            comparison, may_be_tried=self._may_be_tried(), may_be_shallower=not is_successor
        )
        verdicts = comparison.verdicts(if_any_passes)
        verdict = if_any_passes(verdicts)
        failed = self._failed_forms(verdicts)

        notes = []
        if trained.ranker and verdict.depth:
            self.model = replace(trained.ranker, rerank_depth=verdict.depth)
        if verdict.promote and failed:
            notes += self._replace_forms(failed)
        notes += self._notes(verdict)

        holds = [str(outage) for outage in self.outages]
        holds += self._holds(verdict)
        passed = [name for name in verdicts if name not in failed]
        holds += self._rematches(trained, passed, verdict.depth)
        holds += self._harmed_by(verdict.depth)
        if verdict.promote and FEATURES_ONLY in failed and trained.ranker and not trained.refused:
            holds += self._fails_without_queries(verdict)

        promote = verdict.promote and not holds
        self.verdict = replace(verdict, promote=promote, reasons=holds + verdict.reasons + notes)
        if not promote and self._is_safe_to_renew(verdicts, comparison):
            self.renewed = self._renewed_champion

    @cached_property
    def _renewed_champion(self) -> Ranker | None:
        """The champion, remembering the whole log. It is the champion itself if that adds nothing."""
        champion = _ranker_of(self.judged_champion)
        return champion.renewed(self.past.joined(self.recent)) if champion else None

    @property
    def _renews(self) -> bool:
        """Whether the champion's memory keeps up with the clicks, in the service or from run to run."""
        chosen = self.settings.gate.renew
        return self.has_control_group if chosen is None else chosen

    @property
    def _rival(self) -> Scorer | None:
        """The champion as it really serves, so that a challenger does not win by a fresher memory alone."""
        keeps_up = self._renews or self.has_control_group
        return (self._renewed_champion if keeps_up else None) or self.judged_champion

    def _is_safe_to_renew(self, verdicts: Mapping[str, Verdict], comparison: Comparison) -> bool:
        """Memory takes the clicks on trust, so anything that casts doubt on them stops it."""
        if not self._renews or self.settings.gate.manual or self.outages:
            return False
        if self._renewed_champion is _ranker_of(self.judged_champion):
            return False
        if self.bias is None or self.bias.assumed or comparison.failed_checks:
            return False
        verdict = verdicts.get(CONTEXT) or if_any_passes(verdicts)
        is_discounted = any(test.name in (WHEN_RAISED, ON_EARLIER_DAYS) for test in verdict.curves)
        return not verdict.champion_is_losing and (self.has_control_group or not is_discounted)

    def _may_be_tried(self) -> bool:
        """Whether the control group may settle what the holdout cannot: for a first model, or far more data."""
        if not self.has_control_group or self.outside:
            return False
        if self.earlier_runs.champion is None:
            return True
        champion = _ranker_of(self.judged_champion)
        if champion is None or champion.fitted_on is None:
            return False
        if champion.context is None:
            return True
        reach = champion.fitted_on
        if champion.context.fitted_until:
            reach = replace(reach, time=champion.context.fitted_until)
        fitted_on = np.count_nonzero(~reach.beyond(self.past))
        return bool(self.past.impressions >= TIMES_THE_DATA * fitted_on)

    def _failed_forms(self, verdicts: Mapping[str, Verdict]) -> dict[str, str]:
        """Each form that may not be served, with the reason."""
        failed = {name: own.reasons[0] for name, own in verdicts.items() if not own.promote}
        champion = _ranker_of(self.judged_champion)
        if self.model.refused and champion and not champion.refused:
            failed[FEATURES_ONLY] = self.model.refused  # its callers must not lose the champion's
        return failed

    def _replace_forms(self, failed: Mapping[str, str]) -> list[str]:
        """Put the champion's forms in place of those that failed, and say so."""
        ranker = self.model.ranker
        if ranker is None:
            return []
        # A version has one `seen`, so a memory that it takes over is brought up to date.
        self.model = ranker.with_forms_of(self._renewed_champion, failed)
        self.carried = [name for name in self.model.forms if name in failed]
        fate = "keeps the champion's" if self.carried else "has no"
        return [f"So this version {fate} {name} form." for name in failed]

    def _notes(self, verdict: Verdict) -> list[str]:
        """What the settings or the log have cost the challenger."""
        notes = []
        gate = self.settings.gate
        share = self.recent.impressions / self.log.impressions
        if (
            verdict.outcome == "not enough evidence"
            and gate.holdout_days
            and share < gate.holdout / 2
        ):
            notes.append(
                f"holdout_days = {gate.holdout_days:g} leaves only {share:.1%} of the log to judge by. Raise it, or "
                "remove it."
            )
        if verdict.outcome == "not enough evidence" and self.log.unsampled:
            notes.append(
                "It was judged on a sample of the log, so more traffic will not narrow the interval. Raising "
                "sample_rows will."
            )
        if self.lost and not self.outside:
            notes.append(
                f"The newest impressions lack {listed(self.lost)}, so the challenger does without."
            )
        if self.unsent and not self.outside:
            notes.append(
                f"The service is not sent {listed(self.unsent)}, and has no table to look it up in, so a model that "
                "it serves must do without. Send each feature with its result, or set serving_features in [gate]."
            )
        return notes

    def _comparison(
        self, challenger: Scorer, rival: Scorer | None, depth: int | None = None
    ) -> Comparison:
        gate = self.settings.gate
        return Comparison(
            challenger,
            rival,
            self.recent,
            self.bias,
            k=gate.k,
            margin=gate.margin,
            min_effective_clicks=gate.min_effective_clicks,
            segments=gate.segments,
            protect=gate.protect,
            attempt=attempt_number(self.recent, self.earlier_runs.windows),
            not_leaks=ALREADY_GUARDED,
            earlier=self.past,
            depth=depth,
            as_fitted=self._as_fitted if challenger is not self.earlier_runs.champion else None,
            logged_order_is_a_rival=not self.has_control_group,
            personalise=self.follows_visitors,
        )

    def _missing_for(self, model: Scorer | None) -> list[str]:
        return missing_features(model, self.log, self.lost)

    def _holds(self, verdict: Verdict) -> list[str]:
        """The reasons why only a person may promote this challenger."""
        champion = self.earlier_runs.champion
        gate = self.settings.gate
        missing = self._missing_for(champion)
        if not (verdict.promote or missing):
            return []
        holds = []
        if missing:
            holds.append(
                f"The champion needs {listed(missing)}, which the log has lost or changed, so the challenger was "
                "judged against the logged order alone. If that is on purpose, promote it by hand."
            )
        holds += holds_for_callers(self.model, champion, gate.serving_features or (), self.unsent)
        if gate.manual:
            holds.append("The settings leave promotion to a person.")
        return holds

    def _harmed_by(self, depth: int | None) -> list[str]:
        """A version has one depth, so a form that it keeps from the champion must not clearly lose at a new one."""
        champion = self.judged_champion
        if not self.carried or not champion or champion.rerank_depth in (None, depth):
            return []
        at_new_depth = self._comparison(champion, champion, depth)
        return [
            f"The champion's {form} form, which this version keeps, is worse on the top {depth} than on the top "
            f"{champion.rerank_depth}. If nobody uses that form, promote this version by hand."
            for form in self.carried
            if at_new_depth.verdict(form).high < 0
        ]

    def _fails_without_queries(self, verdict: Verdict) -> list[str]:
        """A page with no query was judged with the features-only form, so another in its place is judged again."""
        if "query_id" not in self.model.schema.needs or self.recent.queries.all():
            return []
        as_served = self._comparison(self.model, self._rival, verdict.depth)
        as_served = replace(as_served, as_fitted=None, may_be_tried=self._may_be_tried())
        if as_served.verdict(CONTEXT).promote:
            return []
        return ["It passes only if pages with no query get its features-only form, which failed."]

    def _rematches(self, challenger: Scorer, passed: list[str], depth: int | None) -> list[str]:
        """Each form that passed must also beat what a person rolled back, or the service took off."""
        return [
            f"It is not clearly better than version {number}, which was rolled back or taken off, "
            "so a person must promote it."
            for number, refused in self.earlier_runs.rejected.items()
            if not self._missing_for(refused)
            and not all(
                self._comparison(challenger, refused, depth).verdict(form).promote
                for form in passed
            )
        ]


def study(log: ClickLog, champion: Any = None, **settings: Any) -> Study:
    """The steps and defaults of `ulter run`, with no workspace. The result has `bias`, `model` and `verdict`.

    Args:
        champion: the model to beat, besides the logged order.
        settings: any setting of [bias], [train] or [gate], such as label="conversion".
            `learner` may also be a regressor, as for `train`.
    """
    regressor = None if isinstance(settings.get("learner", ""), str) else settings.pop("learner")
    earlier_runs = EarlierRuns(None if champion is None else as_scorer(champion))
    return Study(log, study_settings(settings), earlier_runs, regressor=regressor).run()


def measure_bias(log: ClickLog, settings: Settings, previous: Bias | None = None) -> Bias:
    chosen = settings.bias
    if chosen.method == "assumed":
        return Bias.assume(chosen.curve, eta=chosen.eta)
    by = chosen.by
    if by is None and len(log.labels.get("device", ())) > 1:
        by = "device"
    return calibrate(
        log,
        chosen.method,
        by=by or None,
        trust=chosen.trust,
        label=settings.train.label,
        previous=previous,
        limits=chosen.limits,
        click_model=chosen.click_model,
    )


def _ranker_of(model: Scorer | None) -> Ranker | None:
    return model.ranker if model else None
