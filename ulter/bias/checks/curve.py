"""Is the fitted curve well founded, and still the one that the champion knew?"""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, centred, combine
from ulter.bias.bias import Bias, Finding, extend
from ulter.bias.cells import Cells
from ulter.bias.checks.effects import Effect, finding

TOP = 10  # the positions that hold most clicks
NOTABLE_MOVEMENT, NOTABLE_ERROR = 0.05, 0.1  # below these sizes a finding is not worth a line
NO_SPREAD = 1e-12  # a variance in place of 0
LEAST_RELEVANCE = 1e-9  # keeps a log finite where trust explains every click at the top


def stability(cells: Cells) -> Finding:
    """The share of a result's movement that happens within one ranker, where it may follow relevance."""

    def variance_within(group: Array) -> float:
        code = pd.factorize(group)[0]
        squares = (
            cells.shown @ centred(np.log(cells.position.astype(float)), code, cells.shown) ** 2
        )
        return float(squares / max(cells.shown.sum() - code.max() - 1, 1))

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
    error = float(np.sqrt(np.log(bias.draws.alpha[:, 0, 1:TOP]).var(axis=0).mean()))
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
    positions = np.intersect1d(
        bias.positions[bias.measured], previous.positions[previous.measured]
    )[1:TOP]
    if not len(positions):
        return None
    now, then = (
        np.log(extend(curve.positions, curve.rate[0], positions)) for curve in (bias, previous)
    )
    variance = (
        _log_rate_variance(bias, positions) + _log_rate_variance(previous, positions) + NO_SPREAD
    )
    chance = 2 * stats.norm.sf(np.abs(now - then) / np.sqrt(variance)).min() * len(positions)
    return finding(
        "drift",
        [Effect(float(np.sqrt(np.mean((now - then) ** 2))), chance)],
        "The curve agrees with the champion's.",
        "People look at the page differently than when the champion was trained. If the page changed, set "
        "window_days to cover only the new one, and promote once by hand.",
    )


def _log_rate_variance(bias: Bias, positions: Array) -> Array:
    """Over the draws, of the log of an average result's click rate: alpha x its relevance + beta."""
    alpha, beta = (
        table[:, 0] for table in bias.at(np.append(bias.positions[0], positions), draws=True)
    )
    relevance = np.maximum(bias.top_rate[0] - beta[:, :1], LEAST_RELEVANCE)
    return np.log(alpha * relevance + beta)[:, 1:].var(axis=0)
