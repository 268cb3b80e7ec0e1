"""What one run found. The flow fills it in; the report, the summary and MLflow only show it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ulter.bias.bias import Bias
from ulter.bias.label import CLICKS, Label
from ulter.evaluation.drift import Drift
from ulter.evaluation.outages import Outage
from ulter.evaluation.personal import PersonalGain
from ulter.evaluation.verdict import Estimate, Verdict
from ulter.features import CONTEXT
from ulter.live.status import WrittenStatus
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.sources.accounting import Accounting


@dataclass(frozen=True)
class Check:
    """The result of one expectation. A failed warning does not block."""

    suite: str
    name: str
    passed: bool
    blocking: bool
    detail: str


class Night(NamedTuple):
    """One version's relative change against the first stage, in one of its forms."""

    version: int
    day: str
    promoted: bool
    form: str
    noun: str
    share: float
    low: float
    high: float


@dataclass
class RunResult:
    """`model` is what was registered, and `carried` names those of its forms that are still the champion's."""

    data_version: str
    files: list[str]
    status: str = "failed"  # or promoted, kept, unchanged
    reasons: list[str] = field(default_factory=list)
    started: datetime = field(default_factory=lambda: datetime.now(UTC))
    run_id: str = ""
    report: str | None = None
    version: int | None = None
    champion: int | None = None
    previous_champion: int | None = None
    renewal: int | None = None  # the version in which this run renewed the champion's memory
    accounting: Accounting | None = None
    counts: dict[str, int] = field(default_factory=dict)
    periods: dict[str, str] = field(default_factory=dict)
    text_columns: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    bias: Bias | None = None
    previous_bias: Bias | None = None
    model: Ranker | None = None  # None too for a team's own
    carried: list[str] = field(default_factory=list)
    outages: list[Outage] = field(default_factory=list)
    learner: str = ""
    label: Label = CLICKS
    nights: list[Night] = field(default_factory=list)
    verdict: Verdict | None = None
    personal: PersonalGain | None = None
    follows_visitors: bool = False  # whether the gate judged pages as personal
    drift: list[Drift] = field(default_factory=list)
    true_ndcg: dict[str, float] = field(default_factory=dict)
    judgments_used: str = ""  # how many of them `true_ndcg` rests on
    # Sentences on what was deleted, or waits to be.
    retention: list[str] = field(default_factory=list)
    live: WrittenStatus | None = None  # what `ulter serve` had last written when the run began
    stream_alerts: list[str] = field(default_factory=list)  # about the server of ULTER_STREAM

    def describe(self, log: ClickLog) -> None:
        """Note the log's size, and what was read and dropped."""
        self.accounting = log.accounting
        self.counts = {
            **log.size_in_files._asdict(),
            "features": len(log.feature_names),
            "longest_list": int(log["length"].max()),
        }
        if log.unsampled:
            self.counts["sampled_rows"] = len(log)
        self.text_columns = log.candidates.text_columns

    @property
    def sample_note(self) -> str | None:
        """None if the run used every row."""
        if "sampled_rows" not in self.counts:
            return None
        return (
            f"Calibrated, trained and judged on a weighted sample of {self.counts['sampled_rows']:,} rows, as the log "
            "has more than `sample_rows`. Every row was validated."
        )

    @property
    def decision(self) -> str:
        """The outcome in one sentence."""
        champion = f"version {self.champion}" if self.champion else "today's order"
        for_whom = ", for exports only" if self.served_pages_stay else " to champion"
        if self.is_on_trial:
            for_whom += ", on trial against the control group"
        stays = f"{champion} stays"
        if self.renewal:
            stays = f"version {self.previous_champion} stays, with its memory renewed as version {self.renewal}"
        return {
            "promoted": f"Version {self.version} is promoted{for_whom}",
            "kept": f"Version {self.version} is not promoted; {stays}",
            "unchanged": f"Nothing has changed since version {self.version}; {champion} stays",
            "failed": "The run stopped, and promoted nothing",
        }[self.status]

    @property
    def title(self) -> str:
        """The run's name in MLflow."""
        stays = f", v{self.champion} stays" if self.champion else ""
        if self.renewal:
            stays = f", v{self.previous_champion} renewed as v{self.renewal}"
        what = {
            "promoted": f"v{self.version} {self.learner} promoted",
            "kept": f"v{self.version} {self.learner} not promoted{stays}",
            "unchanged": f"unchanged since v{self.version}{stays}",
            "failed": "failed",
        }[self.status]
        if self.outages:
            what = f"tracking broken: {what}"
        return f"{what} {self.started:%Y-%m-%d %H:%M}"

    @property
    def forms(self) -> dict[str, Verdict]:
        """The gate's own verdict on each form, without the run's holds."""
        if self.verdict is None:
            return {}
        return self.verdict.forms or {self.verdict.form: self.verdict}

    @property
    def served(self) -> Verdict | None:
        """The verdict on the form that `ulter serve` uses. Figures that chart across runs come from it."""
        return self.forms.get(CONTEXT, self.verdict)

    @property
    def served_pages_stay(self) -> bool:
        """Whether the version keeps the champion's context form, so that only exports gain."""
        return CONTEXT in self.carried

    @property
    def leading(self) -> Verdict | None:
        """The verdict that is put into words: that on the served form, unless only the other passed."""
        return max(
            self.forms.values(), key=lambda own: (own.promote, own is self.served), default=None
        )

    @property
    def is_on_trial(self) -> bool:
        """Whether it was promoted with no proof of a gain, for the control group to judge."""
        served = self.served
        is_unproven = served is not None and served.promote and served.outcome != "better"
        return self.status == "promoted" and is_unproven

    @property
    def has_size(self) -> bool:
        """Whether a change may be given in percent."""
        return not self.outages and not any(own.no_size_because for own in self.forms.values())

    def trusted(self, changes: list[Estimate]) -> list[Estimate]:
        """These changes, or none if no percentage may be given."""
        return changes if self.has_size else []

    def in_label(self, changes: list[Estimate]) -> Estimate | None:
        """The change in what the model was trained for, or in clicks if that is a mix."""
        return max(changes, key=lambda change: change.name == self.label.noun, default=None)

    @property
    def tonight(self) -> list[Night]:
        """This run's figures for the chart across runs, with the form that `ulter serve` would use first."""
        nights = []
        version = self.version or 0
        day = f"{self.started:%Y-%m-%d}"
        for form, own in self.forms.items():
            change = self.in_label(self.trusted(own.changes_over_first_stage))
            promoted = self.status == "promoted" and own.promote
            if change:
                nights.append(Night(version, day, promoted, form, change.name, *change.relative))
        has_context = self.model is None or self.model.context is not None
        return sorted(nights, key=lambda night: (night.form == CONTEXT) != has_context)

    @property
    def bias_label(self) -> str:
        """Where the curve came from, in a word or two."""
        if self.bias is None:
            return "no curve"
        return "assumption" if self.bias.assumed else f"measured ({self.bias.method})"

    def metrics(self) -> dict[str, float]:
        """Under names that stay the same from run to run, so that they chart across retrains."""
        metrics: dict[str, float] = {**self.counts, "promoted": self.status == "promoted"}
        if self.counts:
            metrics["tracking_broken"] = bool(self.outages)
            metrics["clicks_per_impression"] = self.counts["clicks"] / self.counts["impressions"]
        if self.verdict:
            metrics |= self._lift_metrics(self.verdict)
        for change in self.trusted(self.personal.changes) if self.personal else []:
            metrics[f"percent_personal/{change.name}"] = 100 * change.relative[0]
        trials = self.model.trials if self.model else []
        for trial in trials:
            if trial["best"]:
                metrics[f"validation_dcg/{trial['learner']}"] = trial["dcg"]
                metrics[f"validation_fit/{trial['learner']}"] = trial["fit"]
        findings = self.bias.findings if self.bias else []
        for finding in findings:
            metrics[f"check/{finding.name}"] = finding.size
        for role, value in self.true_ndcg.items():
            metrics[f"true_ndcg/{role}"] = value
        live_lifts = self.live["lift"] if self.live else {}
        for outcome, lift in live_lifts.items():
            metrics[f"percent_live/{outcome}"] = 100 * lift["relative"]
            metrics[f"percent_live/{outcome}_low"] = 100 * lift["low"]
            metrics[f"percent_live/{outcome}_high"] = 100 * lift["high"]
        return metrics

    def _lift_metrics(self, verdict: Verdict) -> dict[str, float]:
        """The gate's figures, for `metrics`."""
        metrics = {
            "lift": verdict.lift,
            "lift_low": verdict.low,
            "lift_high": verdict.high,
            "effective_clicks": verdict.effective_clicks,
        }
        served = self.served or verdict
        estimates = {
            "lift_over_logged": verdict.over_logged,
            "champion_over_logged": verdict.champion_over_logged,
            "lift_over_first_stage": served.over_first_stage,
            "champion_over_first_stage": served.champion_over_first_stage,
        }
        for name, estimate in estimates.items():
            if estimate:
                metrics[name] = estimate.lift
                metrics[f"{name}_low"] = estimate.low
                metrics[f"{name}_high"] = estimate.high
        for form, own in self.forms.items():
            metrics[f"lift/{form}"] = own.lift
            for part in own.frequencies:
                frequency = part.name.split()[0].lower()
                metrics[f"lift/{form}/{frequency}"] = part.lift
        changes = {
            "logged": served.changes_over_logged,
            "first_stage": served.changes_over_first_stage,
        }
        for rival, own_changes in changes.items():
            for change in self.trusted(own_changes):
                metrics[f"percent_over_{rival}/{change.name}"] = 100 * change.relative[0]
        if verdict.metrics:
            metrics["dcg_champion"] = verdict.metrics[0].champion
            metrics["dcg_challenger"] = verdict.metrics[0].challenger
        return metrics

    def to_dict(self) -> dict[str, Any]:
        """The result as JSON. A run that stopped before the gate has None for each of the gate's figures."""
        verdict = self.verdict
        served = self.served
        over_logged = verdict and verdict.over_logged
        over_first_stage = served and served.over_first_stage
        changes = {}
        for change in self.trusted(self.leading.changes_over_logged) if self.leading else []:
            share, low, high = change.relative
            changes[change.name] = {"share": share, "low": low, "high": high}
        return {
            "status": self.status,
            "version": self.version,
            "champion": self.champion,
            "renewal": self.renewal,
            "on_trial": self.is_on_trial,
            "data_version": self.data_version,
            "run_id": self.run_id,
            "report": self.report,
            "reasons": self.reasons,
            "retention": self.retention,
            "outcome": verdict and verdict.outcome,
            "lift": verdict and verdict.lift,
            "low": verdict and verdict.low,
            "high": verdict and verdict.high,
            "depth": verdict and verdict.depth,
            "lift_over_logged": over_logged and over_logged.lift,
            "forms": verdict and {name: own.outcome for name, own in verdict.forms.items()},
            "changes": changes,
            "champion_is_behind": verdict and verdict.champion_is_behind,
            "lift_over_first_stage": over_first_stage and over_first_stage.lift,
            "champion_is_losing": served and served.champion_is_losing,
            "tracking_broken": bool(self.outages),
            "learner": self.learner or None,
            "counts": self.counts,
            "live": self.live,
            "stream_alerts": self.stream_alerts,
        }
