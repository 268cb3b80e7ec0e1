"""A curve for a log with one ranker and no randomised traffic, which cannot measure one.

Clicks fall with position for two reasons: people look less, and the ranker puts better results first. So the true
curve lies between a flat one and the whole fall in the click rate. The guess is

    propensity = (click rate at the position / click rate at the top) ** POSITION_SHARE

`python -m benchmarks.first_day` compares it with the other choices.
"""

from dataclasses import replace

import numpy as np
from scipy.optimize import isotonic_regression

from ulter.bias.bias import GUESS, Bias, extend
from ulter.bias.evidence import evidence_weights
from ulter.logs.log import ClickLog

POSITION_SHARE = 2 / 3
SAMPLE_ROWS = 2_000_000
# A position with this many clicks is taken half at its own rate, and half at a power law's.
SMOOTHING_CLICKS = 20


def guessed(log: ClickLog) -> Bias:
    """The guess for this log, smoothed so that it never rises down the page."""
    sample = log.sample(SAMPLE_ROWS)
    tally = Bias.assume(eta=0).tally(sample, evidence_weights(sample))
    all_clicks = np.bincount(tally.position, tally.click)
    all_shown = np.bincount(tally.position, tally.shown * tally.attention)
    positions = np.flatnonzero(all_shown)
    # Half a click is added, so that no rate is 0.
    clicks = all_clicks[positions] + 0.5
    shown = all_shown[positions] + 1

    log_position = np.log(positions)
    log_rate = np.log(clicks / shown)
    line = np.polyfit(log_position, log_rate, 1, w=np.sqrt(clicks))
    power_law = np.polyval(line, log_position)
    smoothed = (clicks * log_rate + SMOOTHING_CLICKS * power_law) / (clicks + SMOOTHING_CLICKS)
    falling = isotonic_regression(smoothed, weights=clicks, increasing=False).x
    every_position = np.arange(1, positions[-1] + 1)
    curve = extend(positions, np.exp(POSITION_SHARE * falling), every_position)
    reason = (
        "The curve is a guess, not a measurement: it assumes that position explains two thirds of the fall in clicks "
        "down the page. A model is promoted only if it wins whether position explains none of that fall or all of it. "
        "To measure the curve, randomise a little traffic; `ulter plan` says how much."
    )
    return replace(Bias.assume(curve.tolist()), method=GUESS, reason=reason)
