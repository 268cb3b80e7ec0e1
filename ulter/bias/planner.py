"""How much randomised traffic a wanted precision takes under each design, and what it costs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq, isotonic_regression

from ulter.arrays import Array
from ulter.bias.calibration import calibrate
from ulter.bias.estimators.curve import STRAY, from_top, smooth_prior
from ulter.errors import CalibrationError, DataError, SettingsError
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

SAMPLE_ROWS = 2_000_000  # give each position's click rate to about 1%
POSITION_SHARE = (
    2 / 3
)  # of the fall in log click rate, where no curve is known; the rest is relevance
HIGHEST_CHANCE = 0.99  # of a click, so that every cell has some noise
FEWEST_IMPRESSIONS, MOST_IMPRESSIONS = 200, 1e12  # the range in which an answer is sought


class Yield(NamedTuple):
    """What one randomised list gives, and costs."""

    information: Array  # (positions, positions), on log examination
    noise: Array  # the same shape: the covariance of the likelihood's gradient
    clicks_lost: float


@dataclass(frozen=True)
class RandomisationPlan:
    table: pd.DataFrame  # design, impressions, share, days, clicks_lost, clicks_lost_share
    basis: str

    def __repr__(self) -> str:
        return f"{self.basis}\n{self.table.to_string(index=False)}"


def plan(
    log: ClickLog,
    precision: float = 0.05,
    *,
    depth: int = 10,
    days: float = 14.0,
    share: float | None = None,
    daily_impressions: float | None = None,
    eta: float | None = None,
) -> RandomisationPlan:
    """Size each design for a root-mean-square relative error of `precision` over positions 2 to `depth`.

    With `share`, the answer is how many days that takes; without, the share that takes `days`. The
    curve is the log's own if it has one, else (1 / position) ** eta. For a sampled log the answer is in the
    site's whole traffic, and supposes that every randomised impression will be kept.
    """
    if not (
        0 < precision < 1 and depth > 1 and days > 0 and 0 < (1 if share is None else share) <= 1
    ):
        raise SettingsError(
            "precision and share must be between 0 and 1, days positive, and depth 2 or more."
        )
    if daily_impressions is None:
        if "time" not in log or np.ptp(log["time"]) == 0:
            raise DataError(
                f"{log.name} has no timestamps to tell the traffic from. Give the impressions a day."
            )
        daily_impressions = log.weights.sum(dtype=float) / (np.ptp(log["time"]) / DAY)
    ordinary = log if log.randomised.all() else log.select(~log.randomised)
    sample = ordinary.sample(SAMPLE_ROWS)
    rows = sample.rows()
    positions = np.unique(rows.position)[:depth]
    if len(positions) < 2:
        raise DataError(f"{log.name} shows only one position, so there is no curve to measure.")
    top = rows.where(rows.position <= positions[-1])
    slot, weight = np.searchsorted(positions, top.position), sample.weights[top.impression]
    click_rate = (np.bincount(slot, weight * top.click) + 0.5) / (np.bincount(slot, weight) + 1)
    length = np.bincount(top.impression, minlength=sample.impressions)
    lengths = np.bincount(
        length, sample.weights * (length > 0)
    )  # the share of lists with each length
    lengths = lengths / lengths.sum()
    if len(lengths) < 3:
        raise DataError(f"{log.name}: every list has one result, so there is nothing to randomise.")
    examination, basis = _curve(log, positions, click_rate, eta)
    # Noise in the curve must not make a lower rank look better, and randomising look profitable.
    relevance = isotonic_regression(click_rate / examination, increasing=False).x
    clicks_each = np.average(ordinary["clicks"], weights=ordinary.weights)

    table = []
    for design in ("swap", "adjacent", "shuffle"):
        parts = [
            [lengths[size] * part for part in _one_list(design, size, examination, relevance)]
            for size in range(2, len(lengths))
        ]
        information, noise, loss = (np.sum(part, axis=0) for part in zip(*parts, strict=True))
        needed = _impressions_for(precision, information, noise, positions)
        used = share or min(needed / (days * daily_impressions), 1.0)
        table.append(
            (
                design,
                round(needed),
                used,
                needed / (used * daily_impressions),
                needed * loss,
                used * loss / clicks_each,
            )
        )
    columns = ["design", "impressions", "share", "days", "clicks_lost", "clicks_lost_share"]
    return RandomisationPlan(
        pd.DataFrame(table, columns=columns),
        f"For an error of {precision:.1%} over positions {positions[1]} to {positions[-1]}, at "
        f"{daily_impressions:,.0f} impressions a day, {basis}. An explore slot measures no curve; it "
        f"costs at most the last slot's clicks, about {click_rate[-1]:.3f} an impression.",
    )


def _curve(
    log: ClickLog, positions: Array, click_rate: Array, eta: float | None
) -> tuple[Array, str]:
    if eta is not None:
        return (positions / positions[0]) ** -eta, f"assuming the curve (1/position)^{eta:g}"
    try:
        bias = calibrate(log, trust=False)
        return bias.at(positions).alpha[0] * bias.reach(
            positions
        ), "with the curve measured from this log"
    except CalibrationError:
        basis = "assuming that position explains two thirds of the fall in log click rate"
        return (click_rate / click_rate[0]) ** POSITION_SHARE, basis


def _one_list(design: str, length: int, examination: Array, relevance: Array) -> Yield:
    """Under the likelihood of `Stratified`. `examination` and `relevance` are by position.

    A stratum with expected clicks m has the contrasts C = I - m / sum(m). It adds C' diag(m) C to the
    information, and the same with the clicks' variances in place of m to the noise.
    """
    moves = np.zeros((len(examination),) * 2)  # the chance of going from one position to another
    if design == "shuffle":
        moves[:length, :length] = 1 / length
    else:
        for drawn in range(length):
            order, partner = np.arange(length), 0 if design == "swap" else max(drawn - 1, 0)
            order[[drawn, partner]] = partner, drawn
            moves[np.arange(length), order] += 1 / length
    chance = np.minimum(np.outer(relevance, examination), HIGHEST_CHANCE)
    clicks = moves * chance
    loss = float(np.trace(chance[:length, :length]) - clicks.sum())
    spread = clicks * (1 - chance)
    strata = (
        [(clicks.sum(axis=0), spread.sum(axis=0))]
        if design == "shuffle"
        else zip(clicks[:length], spread[:length], strict=True)
    )
    information, noise = np.zeros((2, *moves.shape))
    for expected, variance in strata:
        contrast = np.eye(len(expected)) - expected / expected.sum()
        information += contrast.T @ (contrast * expected[:, None])
        noise += contrast.T @ (contrast * variance[:, None])
    return Yield(information, noise, loss)


def _impressions_for(precision: float, information: Array, noise: Array, positions: Array) -> float:
    """The n at which H^-1 (n x noise) H^-1, with H = n x information + prior, has this root-mean-square error."""
    prior = np.linalg.inv(smooth_prior(positions) + STRAY**2 * np.eye(len(positions)))

    def excess(log_count: float) -> float:
        count = np.exp(log_count)
        inverse = np.linalg.inv(count * information + prior)
        return float(
            np.sqrt(from_top(inverse @ (count * noise) @ inverse).diagonal()[1:].mean()) - precision
        )

    fewest, most = np.log(FEWEST_IMPRESSIONS), np.log(MOST_IMPRESSIONS)
    if excess(fewest) <= 0:
        return FEWEST_IMPRESSIONS
    return MOST_IMPRESSIONS if excess(most) >= 0 else float(np.exp(brentq(excess, fewest, most)))
