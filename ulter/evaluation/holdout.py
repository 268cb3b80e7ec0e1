"""How many of the latest days to keep for judging. The challenger cannot learn from them, so each one costs."""

from typing import Any

from ulter.bias.label import CONVERSIONS
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

USUAL_DAYS = 7
ENOUGH_CLICKS = 5000  # to see a lift of about 5% between unlike rankers
# Of the days that the champion has not learnt from. The others are the challenger's lead over it.
JUDGED_SHARE = 1 / 3
# A short holdout's least, as multiples of the gate's least effective clicks.
CLICKS_NEEDED, CONVERSIONS_NEEDED = 10, 4


def usual_days(log: ClickLog, share: float) -> float:
    """A week, doubled while it is short both of clicks and of its `share` of the log."""
    days, widest = USUAL_DAYS, log.split(share)[1].impressions
    while True:
        recent = log.split(share, max_days=days)[1]
        if recent.impressions == widest or recent.clicks >= ENOUGH_CLICKS:
            return days
        days *= 2


def days_against(champion: Any, log: ClickLog, share: float, least_clicks: float) -> float:
    """Fewer than usual against a recent champion that remembers clicks, since memory goes stale by the day.

    Each night without a promotion then adds both to the challenger's lead and to the evidence, up to the usual days.
    """
    usual, context = usual_days(log, share), getattr(champion, "context", None)
    if log.times is None or not (context and context.memory["keys"] and champion.seen and champion.seen.time):
        return usual
    past, widest = log.split(share, max_days=usual)
    unseen_days = (log.times.max() - champion.seen.time) / DAY
    is_a_rerun = past["time"].max() == champion.seen.time  # then only the settings differ, and not the days
    if is_a_rerun or unseen_days <= 0:
        return usual
    # Whole days, because mornings are not like evenings.
    for days in range(max(int(JUDGED_SHARE * unseen_days), 1), int(usual)):
        recent = log.split(share, max_days=days)[1]
        if recent.impressions == widest.impressions or _is_enough(recent, least_clicks):
            return days
    return usual


def _is_enough(recent: ClickLog, least_clicks: float) -> bool:
    """Conversions must be enough too, whatever the label, or a loss of them could not block."""
    if recent.clicks < CLICKS_NEEDED * least_clicks:
        return False
    if not CONVERSIONS.is_in(recent):
        return True
    return sum(int(rows.conversion.sum()) for rows in recent.row_blocks()) >= CONVERSIONS_NEEDED * least_clicks
