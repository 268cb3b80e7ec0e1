"""How much randomised traffic a wanted precision takes under each design, and what it costs."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.optimize import brentq, isotonic_regression

from ulter.arrays import Array
from ulter.bias.calibration import calibrate
from ulter.bias.estimators.curve import STRAY, from_top, smooth_prior
from ulter.bias.estimators.guess import POSITION_SHARE
from ulter.errors import CalibrationError, DataError, SettingsError
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY

SAMPLE_ROWS = 2_000_000  # give each position's click rate to about 1%
HIGHEST_CHANCE = 0.99  # of a click, so that every cell has some noise
# the range in which an answer is sought
FEWEST_IMPRESSIONS = 200
MOST_IMPRESSIONS = 1e12


class Yield(NamedTuple):
    """What one randomised list gives, and costs."""

    information: Array  # (positions, positions), on log examination
    noise: Array  # the same shape: the covariance of the likelihood's gradient
    clicks_lost: float


@dataclass(frozen=True)
class RandomisationPlan:
    """A row for each way to randomise, with the traffic that it needs and the clicks that it costs."""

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
    is_a_share = share is None or 0 < share <= 1
    if not (0 < precision < 1 and depth > 1 and days > 0 and is_a_share):
        raise SettingsError(
            "precision and share must be between 0 and 1, days positive, and depth 2 or more."
        )
    if daily_impressions is None:
        if "time" not in log or np.ptp(log["time"]) == 0:
            raise DataError(
                f"{log.name} has no timestamps to tell the traffic from. Give the impressions a day."
            )
        days_logged = np.ptp(log["time"]) / DAY
        daily_impressions = log.weights.sum(dtype=float) / days_logged
    ordinary = log if log.randomised.all() else log.select(~log.randomised)
    sample = ordinary.sample(SAMPLE_ROWS)
    rows = sample.rows()
    positions = np.unique(rows.position)[:depth]
    if len(positions) < 2:
        raise DataError(f"{log.name} shows only one position, so there is no curve to measure.")
    top = rows.where(rows.position <= positions[-1])
    slot = np.searchsorted(positions, top.position)
    weight = sample.weights[top.impression]
    clicks = np.bincount(slot, weight * top.click)
    click_rate = (clicks + 0.5) / (np.bincount(slot, weight) + 1)
    length = np.bincount(top.impression, minlength=sample.impressions)
    lists_by_length = np.bincount(length, sample.weights * (length > 0))
    # The share of lists with each length.
    lengths = lists_by_length / lists_by_length.sum()
    if len(lengths) < 3:
        raise DataError(f"{log.name}: every list has one result, so there is nothing to randomise.")
    examination, basis = _curve(log, positions, click_rate, eta)
    # Noise in the curve must not make a lower rank look better, and randomising look profitable.
    relevance = isotonic_regression(click_rate / examination, increasing=False).x
    clicks_each = np.average(ordinary["clicks"], weights=ordinary.weights)

    table = []
    for design in ("swap", "adjacent", "shuffle"):
        information, noise, loss = _average_list(design, lengths, examination, relevance)
        needed = _impressions_for(precision, information, noise, positions)
        used = share or min(needed / (days * daily_impressions), 1.0)
        table.append(
            {
                "design": design,
                "impressions": round(needed),
                "share": used,
                "days": needed / (used * daily_impressions),
                "clicks_lost": needed * loss,
                "clicks_lost_share": used * loss / clicks_each,
            }
        )
    return RandomisationPlan(
        pd.DataFrame(table),
        f"For an error of {precision:.1%} over positions {positions[1]} to {positions[-1]}, at "
        f"{daily_impressions:,.0f} impressions a day, {basis}. An explore slot measures no curve; it "
        f"costs at most the last slot's clicks, about {click_rate[-1]:.3f} an impression.",
    )


def _curve(
    log: ClickLog, positions: Array, click_rate: Array, eta: float | None
) -> tuple[Array, str]:
    """The examination at these positions, and a phrase that says where it came from."""
    if eta is not None:
        return (positions / positions[0]) ** -eta, f"assuming the curve (1/position)^{eta:g}"
    try:
        bias = calibrate(log, trust=False)
        examination = bias.at(positions).alpha[0] * bias.reach(positions)
        return examination, "with the curve measured from this log"
    except CalibrationError:
        basis = "assuming that position explains two thirds of the fall in log click rate"
        return (click_rate / click_rate[0]) ** POSITION_SHARE, basis


def _average_list(design: str, lengths: Array, examination: Array, relevance: Array) -> Yield:
    """What a list gives and costs on average. `lengths` has the share of lists with each length."""
    information = np.zeros((len(examination), len(examination)))
    noise = np.zeros_like(information)
    clicks_lost = 0.0
    for length in range(2, len(lengths)):
        one = _one_list(design, length, examination, relevance)
        information += lengths[length] * one.information
        noise += lengths[length] * one.noise
        clicks_lost += lengths[length] * one.clicks_lost
    return Yield(information, noise, clicks_lost)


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
            order = np.arange(length)
            partner = 0 if design == "swap" else max(drawn - 1, 0)
            order[[drawn, partner]] = partner, drawn
            moves[np.arange(length), order] += 1 / length
    chance = np.minimum(np.outer(relevance, examination), HIGHEST_CHANCE)
    clicks = moves * chance
    loss = float(np.trace(chance[:length, :length]) - clicks.sum())
    spread = clicks * (1 - chance)
    if design == "shuffle":
        strata = [(clicks.sum(axis=0), spread.sum(axis=0))]
    else:
        strata = list(zip(clicks[:length], spread[:length], strict=True))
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
        covariance = from_top(inverse @ (count * noise) @ inverse)
        error = np.sqrt(covariance.diagonal()[1:].mean())
        return float(error - precision)

    fewest = np.log(FEWEST_IMPRESSIONS)
    most = np.log(MOST_IMPRESSIONS)
    if excess(fewest) <= 0:
        return FEWEST_IMPRESSIONS
    if excess(most) >= 0:
        return MOST_IMPRESSIONS
    return float(np.exp(brentq(excess, fewest, most)))
