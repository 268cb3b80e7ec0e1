"""How many of the latest days to keep for judging. The challenger's weights cannot learn from them."""

from ulter.logs.log import ClickLog

USUAL_DAYS = 7
ENOUGH_CLICKS = 5000  # to see a lift of about 5% between unlike rankers


def usual_days(log: ClickLog, share: float) -> float:
    """A week, doubled while it is short both of clicks and of its `share` of the log."""
    days = USUAL_DAYS
    widest = log.split(share)[1].impressions
    while True:
        recent = log.split(share, max_days=days)[1]
        if recent.impressions == widest or recent.clicks >= ENOUGH_CLICKS:
            return days
        days *= 2
