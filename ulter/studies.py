"""The pipeline's statistics, written once: split, calibrate, guard, train and judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ulter.bias.bias import GUESS, Bias
from ulter.bias.calibration import calibrate
from ulter.config import Settings, study_settings
from ulter.errors import CalibrationError, SettingsError
from ulter.evaluation.attempts import attempt_number
from ulter.evaluation.forms import if_any_passes
from ulter.evaluation.gate import Comparison
from ulter.evaluation.holdout import usual_days
from ulter.evaluation.outages import find_outages
from ulter.evaluation.outside import Outside, as_scorer
from ulter.evaluation.verdict import Verdict
from ulter.features import CONTEXT, FEATURES_ONLY
from ulter.features.changes import lost_features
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

# Runs one named step. The flow passes one that makes it a Prefect task.
StepRunner = Callable[[str, Callable[[], None]], None]


@dataclass(frozen=True)
class EarlierRuns:
    """What earlier runs have left for this one."""

    champion: Scorer | None = None
    bias: Bias | None = None  # the champion's curve
    former: Callable[[], Sequence[Ranker]] = (
        list  # earlier champions, which may have ordered part of the log
    )
    windows: Sequence[str] = ()  # those on which earlier challengers were judged
    rejected: Mapping[int, Scorer] = field(
        default_factory=dict
    )  # by version: what a person rolled back


class Study:
    """One pass over a log. Each step fills in its attribute: `bias`, then `model`, then `verdict`."""

    model: Scorer  # a Ranker, unless the learner is a team's own
    verdict: Verdict

    def __init__(
        self,
        log: ClickLog,
        settings: Settings,
        precedent: EarlierRuns | None = None,
        placement: Placement = on_threads,
        regressor: Regressor | None = None,
        outside: Outside | None = None,
    ) -> None:
        """With an `outside` model, that is the challenger, and nothing is trained."""
        self.log, self.settings, self.precedent, self.placement = (
            log,
            settings,
            precedent or EarlierRuns(),
            placement,
        )
        self.regressor, self.outside = regressor, outside
        log = with_first_stage(log, self._rankers_once_live)
        gate = settings.gate
        self.holdout_days = gate.holdout_days or usual_days(log, gate.holdout)
        self._earlier, self.recent = log.split(gate.holdout, max_days=self.holdout_days)
        self.past = self._earlier.latest(settings.train.window_days)
        self.lost = lost_features(log)
        self.outages = find_outages(log)
        self.unsent = unsent_features(log) if gate.serving_features is None else []
        self.bias: Bias | None = None
        self._as_fitted: Ranker | None = None  # `model`, before it remembered the holdout
        self.carried: list[str] = []  # the forms of `model` that are the champion's

    def __repr__(self) -> str:
        done = [getattr(self, name, None) for name in ("verdict", "model", "bias")]
        return "\n\n".join(repr(part) for part in done if part is not None)

    def _rankers_once_live(self) -> list[Ranker]:
        champion = _ranker_of(self.precedent.champion)
        former = list(self.precedent.former())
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
            self.bias = measure_bias(self.past, self.settings, self.precedent.bias)
        except CalibrationError:
            if self.settings.train.learner == "position":
                return  # it takes position as a feature, and needs no curve
            # A site that has measured a curve before has lost its randomisation, and must hear of that.
            was_measured = self.precedent.bias is not None and not self.precedent.bias.assumed
            if self.settings.bias.method != "auto" or was_measured or len(self.past.positions) < 2:
                raise
            self.bias = calibrate(
                self.past, GUESS, label=self.settings.train.label, limits=self.settings.bias.limits
            )

    def guard(self) -> None:
        used = (
            self.features if not self.outside else self.outside.features or self.log.feature_names
        )
        unused = [
            name for name in self.log.feature_names if normalise(name) not in map(normalise, used)
        ]
        refuse(
            find_leaks(
                self._earlier,
                self.recent,
                self.bias,
                allowed=[*self.settings.train.not_leaks, *unused],
            )
        )

    @property
    def features(self) -> list[str]:
        """What the challenger may use: nothing that the log has lost, or that serving does not send."""
        passed_over = [*self.lost, *trial_features(self.log)]
        usable = [name for name in self.log.feature_names if name not in passed_over]
        named = self.settings.gate.serving_features
        if named is None:
            # If the service is sent none, a model is still trained, and waits for a person.
            return [name for name in usable if name not in self.unsent] or usable
        if usable and not any(matches(name, named) for name in usable):
            raise SettingsError(
                f"serving_features matches none of the log's features: {', '.join(usable[:20])}."
            )
        return [name for name in usable if matches(name, named)]

    @property
    def warm_start(self) -> Ranker | None:
        champion = _ranker_of(self.precedent.champion)
        solved = champion is not None and champion.learner in SOLVED
        return champion if solved and self.settings.train.warm_start else None

    @property
    def judged_champion(self) -> Scorer | None:
        """The champion, unless the log can no longer score it."""
        return None if self._missing_for(self.precedent.champion) else self.precedent.champion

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
        self._as_fitted = self.model.ranker
        self.model = self.model.remember(self.recent)

    def judge(self) -> None:
        """Judge each form. If one passes, `model` becomes what may be served, with the champion's for the other."""
        champion, trained = self.judged_champion, self.model
        verdicts = self._comparison(trained, champion).verdicts(if_any_passes)
        verdict, missing = if_any_passes(verdicts), self._missing_for(self.precedent.champion)
        failed = {name: own.reasons[0] for name, own in verdicts.items() if not own.promote}
        ranker = trained.ranker
        stand_in = _ranker_of(champion)
        if trained.refused and stand_in and not stand_in.refused:
            failed[FEATURES_ONLY] = trained.refused  # its callers must not lose the champion's
        notes = []
        if ranker and verdict.depth:
            ranker = replace(ranker, rerank_depth=verdict.depth)
            self.model = ranker
        changes_a_form = verdict.promote and bool(failed)
        if ranker and changes_a_form:
            # A version has one `seen`, so a memory that it takes over is brought up to date.
            if stand_in:
                stand_in = stand_in.remember(self.past.joined(self.recent))
            self.model = ranker.with_forms_of(stand_in, failed)
            self.carried = [name for name in self.model.forms if name in failed]
            fate = "keeps the champion's" if self.carried else "has no"
            notes += [f"So this version {fate} {name} form." for name in failed]
        days, share = (
            self.settings.gate.holdout_days,
            self.recent.impressions / self.log.impressions,
        )
        if (
            verdict.outcome == "not enough evidence"
            and days
            and share < self.settings.gate.holdout / 2
        ):
            notes.append(
                f"holdout_days = {days:g} leaves only {share:.1%} of the log to judge by. Raise it, or remove it."
            )
        if self.lost and not self.outside:
            notes.append(
                f"The newest impressions lack {_listed(self.lost)}, so the challenger does without."
            )
        if self.unsent and not self.outside:
            notes.append(
                f"The service is not sent {_listed(self.unsent)}, and reads no feature table, so a model that it "
                "serves must do without. Send each feature with its result, or set serving_features in [gate]."
            )
        holds = [str(outage) for outage in self.outages]
        holds += self._holds(missing) if verdict.promote or missing else []
        holds += self._rematches(
            trained, [name for name in verdicts if name not in failed], verdict.depth
        )
        holds += self._harmed_by(verdict.depth)
        if changes_a_form and FEATURES_ONLY in failed and ranker and not ranker.refused:
            holds += self._fails_without_queries(verdict.depth)
        self.verdict = replace(
            verdict, promote=verdict.promote and not holds, reasons=holds + verdict.reasons + notes
        )

    def _comparison(
        self, challenger: Scorer, rival: Scorer | None, depth: int | None = None
    ) -> Comparison:
        options = self.settings.gate.model_dump(
            include={"k", "margin", "min_effective_clicks", "segments", "protect"}
        )
        attempt = attempt_number(self.recent, self.precedent.windows)
        return Comparison(
            challenger,
            rival,
            self.recent,
            self.bias,
            **options,
            attempt=attempt,
            not_leaks=ALREADY_GUARDED,
            earlier=self.past,
            depth=depth,
            as_fitted=self._as_fitted if challenger is not self.precedent.champion else None,
        )

    def _missing_for(self, model: Scorer | None) -> list[str]:
        """The features of `model` that the log no longer gives, or gives as another kind."""
        levels = self.log.candidates.levels
        given: set[tuple[str, bool | None]] = {
            (normalise(name), name in levels)
            for name in self.log.feature_names
            if name not in self.lost
        }
        given |= {(name, None) for name, _ in given}
        return [
            name
            for name, is_category in _needs(model)
            if (normalise(name), is_category) not in given
        ]

    def _holds(self, missing: list[str]) -> list[str]:
        """The reasons why only a person may promote this challenger."""
        champion, gate, holds = self.precedent.champion, self.settings.gate, []
        if missing:
            holds.append(
                f"The champion needs {_listed(missing)}, which the log has lost or changed, so the challenger was "
                "judged against the logged order alone. If that is on purpose, promote it by hand."
            )
        known = {normalise(name) for name, _ in _needs(champion)}
        new = [name for name, _ in _needs(self.model) if normalise(name) not in known]
        if champion and CONTEXT in champion.forms and CONTEXT in self.model.forms:
            new += [name for name in self.model.schema.needs if name not in champion.schema.needs]
        new = [name for name in new if not matches(name, gate.serving_features or ())]
        if known and new:
            holds.append(
                f"The challenger needs {_listed(new)}, and the champion does not, so callers may not send it. "
                "Promote by hand once they do, or list what they send under serving_features in [gate]."
            )
        if champion and not champion.ranker and self.model.refused:
            holds.append(
                "It passed only where it knows the query and the page, and an outside champion cannot stand in, so "
                "callers that send features alone would be refused. If all send context, promote it by hand."
            )
        if unsent := [name for name, _ in _needs(self.model) if name in self.unsent]:
            holds.append(
                f"The challenger needs {_listed(unsent)}, so the service would refuse its callers' requests."
            )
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

    def _fails_without_queries(self, depth: int | None) -> list[str]:
        """A page with no query was judged with the features-only form, so another in its place is judged again."""
        if "query_id" not in self.model.schema.needs or self.recent.queries.all():
            return []
        as_served = replace(
            self._comparison(self.model, self.judged_champion, depth), as_fitted=None
        )
        if as_served.verdict(CONTEXT).promote:
            return []
        return ["It passes only if pages with no query get its features-only form, which failed."]

    def _rematches(self, challenger: Scorer, passed: list[str], depth: int | None) -> list[str]:
        """Each form that passed must also beat what a person rolled back."""
        return [
            f"It is not clearly better than version {number}, which a person rolled back, so a person must promote it."
            for number, refused in self.precedent.rejected.items()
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


def _needs(model: Scorer | None) -> list[tuple[str, bool | None]]:
    """Each feature that a model is known to read, and whether as a category; None if it does not say."""
    if model is None or model.features is None:
        return []
    categorical = model.categorical
    return [(name, None if categorical is None else name in categorical) for name in model.features]


def _listed(names: Sequence[str]) -> str:
    return ("the feature " if len(names) == 1 else "the features ") + ", ".join(names[:10])
