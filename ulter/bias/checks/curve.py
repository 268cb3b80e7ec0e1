"""Is the fitted curve well founded, and still the one that the champion knew?"""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, centred, combine
from ulter.bias.bias import Bias, Finding, extend
from ulter.bias.cells import Cells
from ulter.bias.checks.effects import Effect, finding

TOP = 10  # the positions that hold most clicks
# below these sizes a finding is not worth a line
NOTABLE_MOVEMENT = 0.05
NOTABLE_ERROR = 0.1
NO_SPREAD = 1e-12  # a variance in place of 0
LEAST_RELEVANCE = 1e-9  # keeps a log finite where trust explains every click at the top


def stability(cells: Cells) -> Finding:
    """The share of a result's movement that happens within one ranker, where it may follow relevance."""

    def variance_within(group: Array) -> float:
        code = pd.factorize(group)[0]
        log_position = np.log(cells.position.astype(float))
        squares = cells.shown @ centred(log_position, code, cells.shown) ** 2
        freedom = max(cells.shown.sum() - code.max() - 1, 1)
        return float(squares / freedom)

    within_ranker = variance_within(combine(cells.stratum, cells.cluster))
    share = min(within_ranker / max(variance_within(cells.stratum), NO_SPREAD), 1.0)
    return finding(
        "stability",
        [Effect.exact(share, matters=share >= NOTABLE_MOVEMENT)],
        "Results move between the rankers, and not within one.",
        "One ranker puts the same result in different places, as when it personalises. That makes position "
        "seem to matter more than it does. Randomise some traffic instead; `ulter plan` says how much.",
    )


def identification(bias: Bias) -> Finding:
    """The curve's relative error over the top positions, or the share of them that nothing measured."""
    log_draws = np.log(bias.draws.alpha[:, 0, 1:TOP])
    error = float(np.sqrt(log_draws.var(axis=0).mean()))
    size = max(error, 1.0 - bias.measured[:TOP].mean())
    return finding(
        "identification",
        [Effect.exact(size, matters=size >= NOTABLE_ERROR)],
        "The log separates position from relevance.",
        "Results seldom change place, so the log can barely tell a good result from a good position. "
        "Randomise some traffic; `ulter plan` says how much.",
    )


def drift(bias: Bias, previous: Bias) -> Finding | None:
    """The root-mean-square log change in the click-rate curve over the top measured positions."""
    measured = bias.positions[bias.measured]
    measured_before = previous.positions[previous.measured]
    positions = np.intersect1d(measured, measured_before)[1:TOP]
    if not len(positions):
        return None
    now = np.log(extend(bias.positions, bias.rate[0], positions))
    then = np.log(extend(previous.positions, previous.rate[0], positions))
    size = float(np.sqrt(np.mean((now - then) ** 2)))
    variance = _log_rate_variance(bias, positions) + _log_rate_variance(previous, positions)
    z = np.abs(now - then) / np.sqrt(variance + NO_SPREAD)
    chance = 2 * stats.norm.sf(z).min() * len(positions)
    return finding(
        "drift",
        [Effect(size, chance)],
        "The curve agrees with the champion's.",
        "People look at the page differently than when the champion was trained. If the page changed, set "
        "window_days to cover only the new one, and promote once by hand.",
    )


def _log_rate_variance(bias: Bias, positions: Array) -> Array:
    """Over the draws, of the log of an average result's click rate: alpha x its relevance + beta."""
    drawn = bias.at(np.append(bias.positions[0], positions), draws=True)
    alpha = drawn.alpha[:, 0]
    beta = drawn.beta[:, 0]
    relevance = np.maximum(bias.top_rate[0] - beta[:, :1], LEAST_RELEVANCE)
    return np.log(alpha * relevance + beta)[:, 1:].var(axis=0)
