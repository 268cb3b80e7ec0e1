"""The pipeline's statistics, written once: split, calibrate, guard, train and judge."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ulter.bias.bias import Bias
from ulter.bias.calibration import calibrate
from ulter.config import Settings, study_settings
from ulter.errors import CalibrationError, SettingsError
from ulter.evaluation.attempts import attempt_number
from ulter.evaluation.gate import compare
from ulter.evaluation.verdict import Verdict
from ulter.features.changes import lost_features
from ulter.features.leaks import find_leaks, refuse
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.svm.shards import Placement, on_threads
from ulter.ranking.training import SOLVED, train
from ulter.sources.schema import normalise
from ulter.sources.tables.feature_columns import matches

ALREADY_GUARDED = ("*",)  # as `not_leaks`: the guard step has looked at every feature

# Runs one named step. The flow passes one that makes it a Prefect task.
StepRunner = Callable[[str, Callable[[], None]], None]


@dataclass(frozen=True)
class Precedent:
    """What earlier runs have left for this one."""

    champion: Any = None
    bias: Bias | None = None  # the champion's curve
    windows: Sequence[str] = ()  # those on which earlier challengers were judged
    rejected: Mapping[int, Ranker] = field(default_factory=dict)  # by version: what a person rolled back


class Study:
    """One pass over a log. Each step fills in its attribute: `bias`, then `model`, then `verdict`."""

    model: Ranker
    verdict: Verdict

    def __init__(
        self, log: ClickLog, settings: Settings, precedent: Precedent | None = None, placement: Placement = on_threads
    ) -> None:
        self.log, self.settings, self.precedent, self.placement = log, settings, precedent or Precedent(), placement
        self._earlier, self.recent = log.split(settings.gate.holdout, max_days=settings.gate.holdout_days)
        self.past = self._earlier.latest(settings.train.window_days)
        self.lost = lost_features(log)
        self.bias: Bias | None = None

    def __repr__(self) -> str:
        done = [getattr(self, name, None) for name in ("verdict", "model", "bias")]
        return "\n\n".join(repr(part) for part in done if part is not None)

    def run(self, step: StepRunner = lambda name, work: work()) -> "Study":
        step("calibrate", self.calibrate)
        step("leaks", self.guard)
        step("train", self.train)
        step("judge", self.judge)
        return self

    def calibrate(self) -> None:
        try:
            self.bias = measure_bias(self.past, self.settings, self.precedent.bias)
        except CalibrationError:
            # Only the learner that takes position as a feature can do without a curve.
            if self.settings.train.learner != "position":
                raise

    def guard(self) -> None:
        unused = [name for name in self.log.feature_names if name not in self.features]
        refuse(find_leaks(self._earlier, self.recent, self.bias, allowed=[*self.settings.train.not_leaks, *unused]))

    @property
    def features(self) -> list[str]:
        """What the challenger may use: nothing that the log has lost, or that serving does not send."""
        sent = self.settings.gate.serving_features
        usable = [name for name in self.log.feature_names if name not in self.lost]
        if sent is not None and usable and not any(matches(name, sent) for name in usable):
            raise SettingsError(f"serving_features matches none of the log's features: {', '.join(usable[:20])}.")
        return [name for name in usable if sent is None or matches(name, sent)]

    @property
    def warm_start(self) -> Ranker | None:
        champion = self.precedent.champion
        solved = isinstance(champion, Ranker) and champion.learner in SOLVED
        return champion if solved and self.settings.train.warm_start else None

    @property
    def judged_champion(self) -> Any:
        """The champion, unless the log can no longer score it."""
        return None if self._missing_for(self.precedent.champion) else self.precedent.champion

    def train(self) -> None:
        self.model = train(
            self.past,
            self.bias,
            **self.settings.train.model_dump(exclude={"window_days", "not_leaks", "warm_start"}),
            features=self.features,
            not_leaks=ALREADY_GUARDED,
            warm_start=self.warm_start,
            placement=self.placement,
        )

    def judge(self) -> None:
        """The gate's verdict, held back where a promotion needs a person."""
        verdict, missing = self._compare(self.judged_champion), self._missing_for(self.precedent.champion)
        holds = self._holds(missing) if verdict.promote or missing else []
        notes = []
        if self.lost:
            notes.append(f"The newest impressions lack {_listed(self.lost)}, so the challenger does without.")
        self.verdict = replace(verdict, promote=verdict.promote and not holds, reasons=holds + verdict.reasons + notes)

    def _compare(self, rival: Any) -> Verdict:
        options = self.settings.gate.model_dump(include={"k", "margin", "min_effective_clicks", "segments"})
        attempt = attempt_number(self.recent, self.precedent.windows)
        return compare(self.model, rival, self.recent, self.bias, **options, attempt=attempt, not_leaks=ALREADY_GUARDED)

    def _missing_for(self, model: Any) -> list[str]:
        """The features of `model` that the log no longer gives, or gives as another kind."""
        levels = self.log.candidates.levels
        given = {(normalise(name), name in levels) for name in self.log.feature_names if name not in self.lost}
        return [name for name, is_category in _needs(model) if (normalise(name), is_category) not in given]

    def _holds(self, missing: list[str]) -> list[str]:
        """The reasons why only a person may promote this challenger."""
        champion, gate, holds = self.precedent.champion, self.settings.gate, []
        if missing:
            holds.append(
                f"The champion needs {_listed(missing)}, which the log has lost or changed, so the challenger was "
                "judged against the logged order alone. If that is on purpose, promote it by hand."
            )
        known = {normalise(name) for name, _ in _needs(champion)}
        new = [name for name in self.model.features if normalise(name) not in known]
        if known and new and gate.serving_features is None:
            holds.append(
                f"The challenger needs {_listed(new)}, and the champion does not, so callers may not send it. "
                "Promote by hand once they do, or list what they send under serving_features in [gate]."
            )
        if gate.manual:
            holds.append("The settings leave promotion to a person.")
        for number, refused in self.precedent.rejected.items():
            if not self._missing_for(refused) and not self._compare(refused).promote:
                holds.append(
                    f"It is not clearly better than version {number}, which a person rolled back, so a person "
                    "must promote it."
                )
        return holds


def study(log: ClickLog, champion: Any = None, **settings: Any) -> Study:
    """The steps and defaults of `ulter run`, with no workspace. The result has `bias`, `model` and `verdict`.

    Args:
        champion: the model to beat, besides the logged order.
        settings: any setting of [bias], [train] or [gate], such as label="conversion".
    """
    return Study(log, study_settings(settings), Precedent(champion)).run()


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
    )


def _needs(model: Any) -> list[tuple[str, bool]]:
    """Each feature that one of our models reads, and whether as a category."""
    return [(name, name in model.categorical) for name in model.features] if isinstance(model, Ranker) else []


def _listed(names: Sequence[str]) -> str:
    return ("the feature " if len(names) == 1 else "the features ") + ", ".join(names[:10])
