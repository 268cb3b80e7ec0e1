"""What one run found. The flow fills it in; the report, the summary and MLflow only show it."""

from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple

from ulter.bias.bias import Bias
from ulter.bias.label import CLICKS, Label
from ulter.evaluation.drift import Drift
from ulter.evaluation.verdict import Estimate, Verdict
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.report.plain import opening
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
    """One version's relative change against the logged order."""

    version: int
    day: str
    noun: str
    share: float
    low: float
    high: float


@dataclass
class RunResult:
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
    accounting: Accounting | None = None
    counts: dict[str, int] = field(default_factory=dict)
    periods: dict[str, str] = field(default_factory=dict)
    text_columns: list[str] = field(default_factory=list)
    checks: list[Check] = field(default_factory=list)
    bias: Bias | None = None
    previous_bias: Bias | None = None
    model: Ranker | None = None  # None too for a team's own
    learner: str = ""
    label: Label = CLICKS
    nights: list[Night] = field(default_factory=list)
    verdict: Verdict | None = None
    drift: list[Drift] = field(default_factory=list)
    true_ndcg: dict[str, float] = field(default_factory=dict)
    judgments_used: str = ""  # how many of them `true_ndcg` rests on
    retention: list[str] = field(default_factory=list)  # sentences on what was deleted, or waits to be

    def describe(self, log: ClickLog) -> None:
        self.accounting = log.accounting
        self.counts = {
            "rows": len(log),
            "impressions": log.impressions,
            "clicks": log.clicks,
            "features": len(log.feature_names),
            "longest_list": int(log["length"].max()),
        }
        self.text_columns = log.candidates.text_columns

    @property
    def headline(self) -> str:
        champion = f"version {self.champion}" if self.champion else "the logged order"
        return {
            "promoted": f"Version {self.version} is promoted to champion",
            "kept": f"Version {self.version} is registered, and not promoted; {champion} stays",
            "unchanged": f"Nothing has changed since version {self.version}; {champion} stays",
            "failed": "The run stopped, and promoted nothing",
        }[self.status]

    @property
    def title(self) -> str:
        stays = f", v{self.champion} stays" if self.champion else ""
        what = {
            "promoted": f"v{self.version} {self.learner} promoted",
            "kept": f"v{self.version} {self.learner} not promoted{stays}",
            "unchanged": f"unchanged since v{self.version}{stays}",
            "failed": "failed",
        }[self.status]
        return f"{what} {self.started:%Y-%m-%d %H:%M}"

    @property
    def leading(self) -> Verdict | None:
        """The verdict that is put into words: that on the context form, unless only the other passed."""
        if self.verdict is None or not self.verdict.metrics:
            return None
        return max(self.verdict.forms.values(), key=lambda own: own.promote, default=self.verdict)

    @property
    def change(self) -> Estimate | None:
        """In the label, or in clicks if it is a mixed one, against the logged order."""
        changes = self.leading.changes_over_logged if self.leading else []
        return max(changes, key=lambda change: change.name == self.label.noun, default=None)

    @property
    def tonight(self) -> list[Night]:
        if not (self.change and self.version):
            return []
        return [Night(self.version, f"{self.started:%Y-%m-%d}", self.change.name, *self.change.relative)]

    @property
    def bias_label(self) -> str:
        return (
            "no curve" if self.bias is None else "assumption" if self.bias.assumed else f"measured ({self.bias.method})"
        )

    def metrics(self) -> dict[str, float]:
        """Under names that stay the same from run to run, so that they chart across retrains."""
        metrics: dict[str, float] = {**self.counts, "promoted": self.status == "promoted"}
        if self.counts:
            metrics["clicks_per_impression"] = self.counts["clicks"] / self.counts["impressions"]
        if verdict := self.verdict:
            metrics |= {
                "lift": verdict.lift,
                "lift_low": verdict.low,
                "lift_high": verdict.high,
                "effective_clicks": verdict.effective_clicks,
            }
            lifts = {"lift_over_logged": verdict.over_logged, "champion_over_logged": verdict.champion_over_logged}
            for name, lift in lifts.items():
                metrics |= {name: lift.lift, f"{name}_low": lift.low, f"{name}_high": lift.high} if lift else {}
            for form, own in (verdict.forms or {verdict.form: verdict}).items():
                metrics[f"lift/{form}"] = own.lift
                metrics |= {f"lift/{form}/{part.name.split()[0].lower()}": part.lift for part in own.frequencies}
            for change in self.leading.changes_over_logged if self.leading else ():
                metrics[f"percent_over_logged/{change.name}"] = 100 * change.relative[0]
            for estimate in verdict.metrics[:1]:
                metrics |= {"dcg_champion": estimate.champion, "dcg_challenger": estimate.challenger}
        for trial in self.model.trials if self.model else ():
            if trial["best"]:
                metrics |= {
                    f"validation_dcg/{trial['learner']}": trial["dcg"],
                    f"validation_fit/{trial['learner']}": trial["fit"],
                }
        metrics |= {f"check/{finding.name}": finding.size for finding in (self.bias.findings if self.bias else ())}
        return metrics | {f"true_ndcg/{role}": value for role, value in self.true_ndcg.items()}

    def summary(self) -> list[str]:
        lines = [f"{self.headline}.", *opening(self), *self.reasons, *self.retention]
        details = {"Data": self.accounting and f"{self.accounting}; {self.counts['clicks']:,} clicks"}
        if self.text_columns:
            details["Unused"] = f"{', '.join(self.text_columns[:8])}: text is a feature only if `categorical` names it"
        if self.bias:
            details["Bias"] = self.bias.reason + (
                " Trust bias was found, and corrected." if self.bias.trust == "measured" else ""
            )
            details["Noted"] = " ".join(str(finding) for finding in self.bias.findings if finding.level == "noted")
        if self.model:
            table = ", ".join(f"{trial['learner']} {trial['fit']:.3f}" for trial in self.model.trials if trial["best"])
            details["Model"] = f"{self.model.learner}" + (
                f" (correlation with validation {self.label.noun}: {table})" if table else ""
            )
        details["Judged"] = ", ".join(
            f"{role} {value:.3f}" for role, value in self.true_ndcg.items()
        ) + f" (true NDCG, on {self.judgments_used})" * bool(self.true_ndcg)
        details["Drift"] = ", ".join(change.name for change in self.drift[:8] if change.notable)
        details["Report"] = self.report
        return lines + [f"{name + ':':8}{text}" for name, text in details.items() if text]

    def as_markdown(self) -> str:
        """An indented block is literal in Markdown, whatever the log's text holds."""
        block = "".join(f"    {line}\n" for text in self.summary()[1:] for line in text.splitlines())
        return f"**{self.headline}.**\n\n{block}"

    def to_dict(self) -> dict[str, Any]:
        names = ("status", "version", "champion", "data_version", "run_id", "report", "reasons", "retention")
        verdict = {name: getattr(self.verdict, name, None) for name in ("outcome", "lift", "low", "high", "depth")}
        logged = self.verdict and self.verdict.over_logged
        verdict["lift_over_logged"] = logged and logged.lift
        verdict["forms"] = self.verdict and {name: own.outcome for name, own in self.verdict.forms.items()}
        changes = self.leading.changes_over_logged if self.leading else []
        verdict["changes"] = {
            own.name: dict(zip(("share", "low", "high"), own.relative, strict=True)) for own in changes
        }
        verdict["champion_is_behind"] = self.verdict and self.verdict.champion_is_behind
        return (
            {name: getattr(self, name) for name in names}
            | verdict
            | {"learner": self.learner or None, "counts": self.counts}
        )
