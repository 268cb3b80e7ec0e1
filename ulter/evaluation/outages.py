"""Clicks that have stopped or collapsed in a log's latest days. The usual cause is broken tracking."""

from datetime import UTC, datetime
from typing import NamedTuple

import numpy as np
from scipy import special

from ulter.arrays import TINY, Array
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

COLLAPSED = 1 / 3  # of the usual click rate; a new ranker, a holiday or a sale moves it far less
ORDINARY_DIP = 2 / 3  # of the usual click rate; a collapse must be clearly below this too
CHANCE = 1e-4  # of calling one such dip a collapse; it is small because every first day is tried
USUAL_DAYS = 28


class Outage(NamedTuple):
    """A collapse in the share of pages with a click. `device` is None if the whole site is affected."""

    device: str | None
    since: datetime
    rate: float
    usual_rate: float

    def __str__(self) -> str:
        pages = "pages" if self.device is None else f'pages on the device "{self.device}"'
        share = f"only {self.rate:.1%} of" if self.rate else "none of the"
        return (
            f"Click tracking looks broken: since {self.since:%Y-%m-%d}, {share} {pages} got a click, "
            f"against {self.usual_rate:.0%} before."
        )


class _Traffic(NamedTuple):
    """For each of several periods. A sampled log counts as the unweighted pages that it is worth."""

    pages: Array
    clicked: Array

    @property
    def rate(self) -> Array:
        return self.clicked / self.pages


def find_outages(log: ClickLog) -> list[Outage]:
    """The whole site's outage, or else one for each device that has one. An undated log has no latest days."""
    if log.times is None:
        return []
    codes, devices = log.segment("device" if "device" in log.labels else None)
    by_device = {
        code: _outage(log.select(codes == code), devices[code] or "unknown")
        for code in np.unique(codes)
    }
    broken = {code: outage for code, outage in by_device.items() if outage}
    whole_site = _outage(log, None)
    if whole_site is None:
        return list(broken.values())
    # A quiet device may be broken too, with too few pages to show it alone.
    is_since = log.times >= whole_site.since.timestamp() * 1e6
    elsewhere = is_since & ~np.isin(codes, list(broken))
    clicked_elsewhere = log.weights[elsewhere & (log["clicks"] > 0)].sum()
    others_work = (
        clicked_elsewhere > COLLAPSED * whole_site.usual_rate * log.weights[elsewhere].sum()
    )
    return list(broken.values()) if broken and others_work else [whole_site]


def _outage(log: ClickLog, device: str | None) -> Outage | None:
    """Try each day as the first broken one, and keep the day that parts the click rates most clearly."""
    times = log["time"]
    weights = log.weights.astype(float)
    age = (times.max() - times) // DAY
    # 0 is the latest, and days with no traffic are skipped.
    day = np.searchsorted(np.unique(age), age)
    clicked_weights = np.where(log["clicks"] > 0, weights, 0)
    by_day = [np.bincount(day, values) for values in (weights, weights**2, clicked_weights)]
    # Column n has the sums over the latest n days.
    running = np.insert(np.cumsum(by_day, axis=1), 0, 0, axis=1)
    days = day.max() + 1
    lengths = np.arange(1, days)
    latest = _traffic(running[:, lengths])
    with_usual_days = np.minimum(lengths + USUAL_DAYS, days)
    usual = _traffic(running[:, with_usual_days] - running[:, lengths])

    collapsed = (latest.rate < COLLAPSED * usual.rate) & (_chance_of_so_few(latest, usual) < CHANCE)
    if not collapsed.any():
        return None
    clearest = np.where(collapsed, _contrast(latest, usual), -np.inf).argmax()
    is_mended = latest.rate[0] > ORDINARY_DIP * usual.rate[clearest]
    if is_mended:
        return None
    first_broken_day = times[day == lengths[clearest] - 1]
    since = datetime.fromtimestamp(np.median(first_broken_day) / 1e6, UTC)
    return Outage(device, since, float(latest.rate[clearest]), float(usual.rate[clearest]))


def _traffic(sums: Array) -> _Traffic:
    weight, squared_weight, clicked_weight = sums
    pages = weight**2 / squared_weight
    return _Traffic(pages, pages * clicked_weight / weight)


def _chance_of_so_few(latest: _Traffic, usual: _Traffic) -> Array:
    """That the latest days get so few of both periods' clicks, if their true rate has only an ordinary dip."""
    dipped = ORDINARY_DIP * latest.pages
    expected_share = dipped / (dipped + usual.pages)
    return special.betainc(usual.clicked + TINY, latest.clicked + 0.5, 1 - expected_share)


def _contrast(latest: _Traffic, usual: _Traffic) -> Array:
    """The log-likelihood ratio of a rate for each period against one rate for both."""
    pooled = (latest.clicked + usual.clicked) / (latest.pages + usual.pages)
    in_latest = special.kl_div(latest.clicked, pooled * latest.pages)
    in_usual = special.kl_div(usual.clicked, pooled * usual.pages)
    return in_latest + in_usual
