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
    """What a live test found. Wins, losses and ties count impressions with a click, under interleaving only."""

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
        split = f"The challenger had {self.split:.1%} of the split (p = {self.split_p_value:.3g})."
        if self.split_p_value < SPLIT_CHANCE:
            split += " That is not the intended split, so the test cannot be trusted."
        return "\n".join([*lines, split])

    def to_dict(self) -> dict[str, str | float | None]:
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
        value = rows["conversion_value"]
        if "conversion" in rows:
            value = value.where(rows["conversion"] == 1)
        rows["click"] = value.fillna(0)
    elif counted.conversion:
        if "conversion" not in rows or not rows["conversion"].any():
            raise DataError(
                f'The live test has 0 conversions in {len(rows):,} rows, and the label is "{label}".'
            )
        rows["click"] = counted.of(rows.fillna({"conversion": 0}))
    result = _judged(rows, split)
    return replace(result, counted=counted.noun, version=rows.attrs.get("version"))


def _judged(rows: pd.DataFrame, split: float) -> OnlineResult:
    """The log's columns say which kind of test it was. `click` holds the label."""
    if "team" in rows:
        return _team_draft(rows)
    if "champion_rank" in rows and "challenger_rank" in rows:
        return _balanced(rows)
    if "arm" in rows:
        return _split_test(rows, split)
    raise DataError(
        "The log has no column `arm`, `team`, or `champion_rank` and `challenger_rank`, so it is not a live test."
    )


def _team_draft(rows: pd.DataFrame) -> OnlineResult:
    """Each side is credited with the clicks on the results that it picked."""
    credit = pd.DataFrame({side: rows["click"].where(rows["team"] == side, 0) for side in SIDES})
    first_pick = rows.groupby("impression_id")["team"].first()
    challenger_leads = first_pick[first_pick != ""] == "challenger"
    return _interleaved("team-draft interleaving", rows, credit, challenger_leads)


def _balanced(rows: pd.DataFrame) -> OnlineResult:
    """Each side is credited with the clicks in its own top k, where k reaches the lowest click."""
    impression = rows["impression_id"]
    ranks = rows[["champion_rank", "challenger_rank"]].fillna(np.inf)
    ranks = ranks.set_axis(SIDES, axis=1)
    clicked_rank = ranks.min(axis=1).where(rows["click"] > 0)
    reach = clicked_rank.groupby(impression).transform("last")
    credit = ranks.le(reach, axis=0).mul(rows["click"], axis=0)

    differs = ranks["champion"] != ranks["challenger"]
    is_challengers = ranks["challenger"] < ranks["champion"]
    challenger_leads = is_challengers[differs].groupby(impression).first()
    return _interleaved("balanced interleaving", rows, credit, challenger_leads)


def _ratio_interval(ratio: float, influence: pd.Series) -> tuple[float, float, float]:
    """A ratio minus 1 with its 95% interval, from each independent unit's influence on its log."""
    freedom = max(len(influence) - 1, 1)
    reach = stats.t.ppf(0.975, freedom) * np.sqrt((influence**2).sum())
    low = ratio * np.exp(-reach)
    high = ratio * np.exp(reach)
    return float(ratio - 1), float(low - 1), float(high - 1)


def _outcome(p_value: float, ahead: bool, split_p_value: float) -> str:
    if split_p_value < SPLIT_CHANCE:
        return "invalid"
    if p_value >= 0.05:
        return "not enough evidence"
    return "better" if ahead else "worse"


def _interleaved(
    design: str, rows: pd.DataFrame, credit: pd.DataFrame, challenger_leads: pd.Series
) -> OnlineResult:
    """A sign test on the pages that each side won. `credit` has each side's clicks on each row."""
    credit = credit.assign(clicks=rows["click"])
    pages = credit.groupby([rows["unit"], rows["impression_id"]]).sum()
    result = np.sign(pages["challenger"] - pages["champion"])
    wins = int((result > 0).sum())
    losses = int((result < 0).sum())
    is_tie = (result == 0) & (pages["clicks"] > 0)
    if wins or losses:
        effect = _design_effect(result[result != 0], wins, losses)
        test = stats.binomtest(round(wins / effect), max(round((wins + losses) / effect), 1))
    else:
        test = stats.binomtest(1, 2)
    win_rate = test.proportion_ci()

    units = pages.groupby("unit").sum()
    totals = units[list(SIDES)].sum().clip(lower=0.5)
    influence = units["challenger"] / totals["challenger"] - units["champion"] / totals["champion"]
    lift, low, high = _ratio_interval(totals["challenger"] / totals["champion"], influence)

    if len(challenger_leads):
        tosses = stats.binomtest(int(challenger_leads.sum()), len(challenger_leads))
    else:
        tosses = stats.binomtest(1, 2)
    return OnlineResult(
        design=design,
        outcome=_outcome(test.pvalue, wins > losses, tosses.pvalue),
        impressions=len(pages),
        p_value=float(test.pvalue),
        click_lift=lift,
        click_lift_low=low,
        click_lift_high=high,
        split=float(tosses.statistic),
        split_p_value=float(tosses.pvalue),
        wins=wins,
        losses=losses,
        ties=int(is_tie.sum()),
        win_rate_low=float(win_rate.low),
        win_rate_high=float(win_rate.high),
    )


def _design_effect(decided: pd.Series, wins: int, losses: int) -> float:
    """How many pages count as one, since one user's go together. `decided` is 1 for a win and -1 for a loss."""
    mean = (wins - losses) / len(decided)
    by_unit = (decided - mean).groupby("unit").sum()
    if not wins or not losses:
        return len(decided) / len(by_unit)
    if_independent = 4 * wins * losses / len(decided)
    return max(float((by_unit**2).sum()) / if_independent, 1.0)


def _split_test(rows: pd.DataFrame, split: float) -> OnlineResult:
    """An A/B test: the ratio of the two arms' clicks for each impression."""
    pages = rows.groupby(["unit", "arm", "impression_id"])["click"].sum()
    if len(pages) > rows["impression_id"].nunique():
        raise DataError(
            "arm differs between the rows of one impression. It describes the whole impression."
        )
    by_unit_and_arm = pages.groupby(["unit", "arm"]).agg(["sum", "size"])
    units = by_unit_and_arm.unstack("arm", fill_value=0)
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
    error = max(np.sqrt((influence**2).sum()), 1e-12)
    freedom = max(len(units) - 1, 1)
    p_value = float(2 * stats.t.sf(abs(np.log(ratio)) / error, freedom))
    lift, low, high = _ratio_interval(ratio, influence)

    # The coin was tossed for each user if nearly all of them stayed in one arm, and else for each impression.
    was_in_arm = shown > 0
    share_in_both = was_in_arm.all(axis=1).mean()
    tossed = was_in_arm.sum() if share_in_both < 0.05 else shown.sum()
    tosses = stats.binomtest(int(tossed["challenger"]), int(tossed.sum()), split)
    return OnlineResult(
        design="A/B test",
        outcome=_outcome(p_value, ratio > 1, tosses.pvalue),
        impressions=len(pages),
        p_value=p_value,
        click_lift=lift,
        click_lift_low=low,
        click_lift_high=high,
        split=float(tosses.statistic),
        split_p_value=float(tosses.pvalue),
    )
