"""Live tests: judge the log of an interleaving or an A/B test."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np
import pandas as pd
from scipy import stats

from ulter.bias.label import Label
from ulter.errors import DataError
from ulter.evaluation.online_log import SIDES, read_test
from ulter.sources.schema import ReadOptions

SPLIT_CHANCE = 1e-3


@dataclass(frozen=True, repr=False)
class OnlineResult:
    """Wins, losses and ties count impressions with a click, and exist only under interleaving."""

    design: str
    outcome: str
    impressions: int
    p_value: float
    click_lift: float  # the challenger's clicks over the champion's, minus 1
    click_lift_low: float
    click_lift_high: float
    split: float  # the challenger's share of the coin tosses
    split_p_value: float
    wins: int | None = None
    losses: int | None = None
    ties: int | None = None
    win_rate_low: float | None = None
    win_rate_high: float | None = None
    counted: str = "clicks"  # what the lift, the wins and the losses are in
    version: int | None = None  # the challenger's, if the log says

    def __repr__(self) -> str:
        lines = [
            f"{self.design}, {self.impressions:,} impressions: {self.outcome} (p = {self.p_value:.3g})"
        ]
        if self.wins is not None:
            lines.append(
                f"The challenger won {self.wins:,}, lost {self.losses:,} and tied {self.ties:,} "
                f"(95% interval of its share of wins: {self.win_rate_low:.1%} to {self.win_rate_high:.1%})."
            )
        lines.append(
            f"Lift in {self.counted} {self.click_lift:+.1%} (95% interval {self.click_lift_low:+.1%} to "
            f"{self.click_lift_high:+.1%})."
        )
        broken = (
            " That is not the intended split, so the test cannot be trusted."
            if self.split_p_value < SPLIT_CHANCE
            else ""
        )
        return "\n".join(
            [
                *lines,
                f"The challenger had {self.split:.1%} of the split (p = {self.split_p_value:.3g}).{broken}",
            ]
        )

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)


def judge_online(
    log: Any,
    *,
    split: float = 0.5,
    version: int | None = None,
    label: str = "click",
    conversion_weight: float = 0.5,
    columns: Mapping[str, Any] | None = None,
    values: Mapping[str, Any] | None = None,
    encoding: str = "utf-8",
    time_format: str | None = None,
) -> OnlineResult:
    """`log` is a click table with `arm` (A/B), `team` (team-draft), or `champion_rank` and `challenger_rank`.

    `split` is the share of an A/B test's users, or impressions, that was meant for the challenger.
    In what `ulter serve` recorded, the test is the latest one, or the latest of this challenger `version`.
    `label` is what counts: click, conversion, value or mixed. The other arguments are those of `read_log`.
    """
    if not 0 < split < 1:
        raise DataError("split must be between 0 and 1.")
    options = ReadOptions(
        columns or {}, values or {}, segments=(), encoding=encoding, time_format=time_format
    )
    rows = read_test(log, options, version)
    counted = Label.named(label, conversion_weight)
    if counted.value:
        if "conversion_value" not in rows or not (rows["conversion_value"] > 0).any():
            raise DataError(
                f'The live test has no conversion_value above 0, and the label is "{label}".'
            )
        rows["click"] = (
            rows["conversion_value"]
            .where(rows.get("conversion", rows["click"] * 0 + 1) == 1)
            .fillna(0)
        )
    elif counted.conversion:
        if "conversion" not in rows or not rows["conversion"].any():
            raise DataError(
                f'The live test has 0 conversions in {len(rows):,} rows, and the label is "{label}".'
            )
        rows["click"] = counted.of(rows.fillna({"conversion": 0}))
    return replace(_judged(rows, split), counted=counted.noun, version=rows.attrs.get("version"))


def _judged(rows: pd.DataFrame, split: float) -> OnlineResult:
    if "team" in rows:
        credit = pd.DataFrame({side: rows["click"] * (rows["team"] == side) for side in SIDES})
        leads = rows.groupby("impression_id")["team"].first()
        return _interleaved(
            "team-draft interleaving", rows, credit, leads[leads != ""] == "challenger"
        )
    if "champion_rank" in rows and "challenger_rank" in rows:
        ranks = rows[["champion_rank", "challenger_rank"]].fillna(np.inf).set_axis(SIDES, axis=1)
        # Each side is credited with the clicks in its own top k, where k reaches the lowest click.
        reach = (
            ranks.min(axis=1)
            .where(rows["click"] > 0)
            .groupby(rows["impression_id"])
            .transform("last")
        )
        credit = ranks.le(reach, axis=0).mul(rows["click"], axis=0)
        differs = ranks["champion"] != ranks["challenger"]
        leads = (
            (ranks["challenger"] < ranks["champion"])[differs]
            .groupby(rows["impression_id"])
            .first()
        )
        return _interleaved("balanced interleaving", rows, credit, leads)
    if "arm" in rows:
        return _split_test(rows, split)
    raise DataError(
        "The log has no column `arm`, `team`, or `champion_rank` and `challenger_rank`, so it is not a live test."
    )


def _ratio_interval(ratio: float, influence: pd.Series) -> tuple[float, float, float]:
    """A ratio minus 1 with its 95% interval, from each independent unit's influence on its log."""
    reach = stats.t.ppf(0.975, max(len(influence) - 1, 1)) * np.sqrt((influence**2).sum())
    return float(ratio - 1), float(ratio * np.exp(-reach) - 1), float(ratio * np.exp(reach) - 1)


def _outcome(p_value: float, ahead: bool, split_p_value: float) -> str:
    if split_p_value < SPLIT_CHANCE:
        return "invalid"
    return "not enough evidence" if p_value >= 0.05 else "better" if ahead else "worse"


def _interleaved(
    design: str, rows: pd.DataFrame, credit: pd.DataFrame, challenger_leads: pd.Series
) -> OnlineResult:
    pages = credit.assign(clicks=rows["click"]).groupby([rows["unit"], rows["impression_id"]]).sum()
    result = np.sign(pages["challenger"] - pages["champion"])
    wins = int((result > 0).sum())
    losses = int((result < 0).sum())
    decided = max(wins + losses, 1)
    # One user's impressions go together; the sign test counts them as fewer, by the design effect.
    spread = (result[result != 0] - (wins - losses) / decided).groupby("unit").sum()
    effect = (
        max(float((spread**2).sum()) / max(4 * wins * losses / decided, 1e-9), 1.0)
        if wins and losses
        else decided / max(len(spread), 1)
    )
    test = stats.binomtest(
        round(wins / effect) if wins + losses else 1,
        max(round(decided / effect), 1) if wins + losses else 2,
    )
    units = pages.groupby("unit").sum()
    totals = units[list(SIDES)].sum().clip(lower=0.5)
    lift = _ratio_interval(
        totals["challenger"] / totals["champion"],
        units["challenger"] / totals["challenger"] - units["champion"] / totals["champion"],
    )
    tosses = (
        stats.binomtest(int(challenger_leads.sum()), len(challenger_leads))
        if len(challenger_leads)
        else stats.binomtest(1, 2)
    )
    low, high = test.proportion_ci()
    return OnlineResult(
        design,
        _outcome(test.pvalue, wins > losses, tosses.pvalue),
        len(pages),
        float(test.pvalue),
        *lift,
        float(tosses.statistic),
        float(tosses.pvalue),
        wins,
        losses,
        int(((result == 0) & (pages["clicks"] > 0)).sum()),
        float(low),
        float(high),
    )


def _split_test(rows: pd.DataFrame, split: float) -> OnlineResult:
    pages = rows.groupby(["unit", "arm", "impression_id"])["click"].sum()
    if len(pages) > rows["impression_id"].nunique():
        raise DataError(
            "arm differs between the rows of one impression. It describes the whole impression."
        )
    units = pages.groupby(["unit", "arm"]).agg(["sum", "size"]).unstack("arm", fill_value=0)
    clicks = units["sum"].reindex(columns=SIDES, fill_value=0)
    shown = units["size"].reindex(columns=SIDES, fill_value=0)
    if not clicks.sum().all():
        raise DataError(
            "An A/B test needs the label above 0 in both arms, champion and challenger."
        )
    rate = clicks.sum() / shown.sum()
    by_arm = clicks / clicks.sum() - shown / shown.sum()
    influence = by_arm["challenger"] - by_arm["champion"]
    ratio = rate["challenger"] / rate["champion"]
    p_value = float(
        2
        * stats.t.sf(
            abs(np.log(ratio)) / max(np.sqrt((influence**2).sum()), 1e-12), max(len(units) - 1, 1)
        )
    )
    # The coin was tossed for each user if nearly all of them stayed in one arm, and else for each impression.
    tossed = (shown > 0).sum() if (shown > 0).all(axis=1).mean() < 0.05 else shown.sum()
    tosses = stats.binomtest(int(tossed["challenger"]), int(tossed.sum()), split)
    return OnlineResult(
        "A/B test",
        _outcome(p_value, ratio > 1, tosses.pvalue),
        len(pages),
        p_value,
        *_ratio_interval(ratio, influence),
        float(tosses.statistic),
        float(tosses.pvalue),
    )
