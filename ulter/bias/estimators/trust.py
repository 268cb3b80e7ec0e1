"""Trust bias: clicks that a position earns whatever it shows (Agarwal et al., WWW 2019).

Under plain position bias, a better result gains the same share of clicks at every position. Under
trust bias it gains less near the top. A two-parameter family (see `with_trust`) decides whether
the log shows that; if so, each position may then stray from the family.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.interpolate import pchip_interpolate

from ulter.arrays import Array
from ulter.bias.bias import HIGHEST_ALPHA, Bias, Curves, with_trust
from ulter.bias.cells import knot, stratified_rows
from ulter.bias.estimators.curve import STRAY, CurveFit, from_top, smooth_prior
from ulter.bias.estimators.relevance_hint import probe_and_source, relevance_hint
from ulter.bias.estimators.trust_model import Probe, TrustModel
from ulter.bias.evidence import evidence_weights
from ulter.bias.layouts import Layouts
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import Intervention

FEWEST_CLICKS = 100  # with fewer, every member of the family fits
# The family's members that are fitted. A gain is log(1 + odds); a large log can tell the small ones apart.
GAINS = np.log(16) * np.linspace(0, 1, 9) ** 1.7
DECAYS = np.linspace(0.5, 2.5, 4)
# Those between, whose misfit is interpolated. The prior is even over them.
FINE_GAINS = np.linspace(0, GAINS[-1], 121)
FINE_DECAYS = np.linspace(DECAYS[0], DECAYS[-1], 41)
LEAST_LOG_LIKELIHOOD = -700  # exp() of less is 0
# The Bayes factor at which trust bias is switched on: "strong", by Kass and Raftery (1995).
EVIDENCE_NEEDED = 20
BOUND_CHANCE = 0.9  # that the true trust bias is weaker than `trust_bound`
NEGLIGIBLE = np.log(1.5)  # trust bias that could raise alpha by less, on average, counts as absent
TOP = 10  # the positions of that average, which hold most clicks
FAMILY_STEP = 0.5  # how far the final fit may move in gain and in decay, as a standard deviation
# and how far off the family; see `smooth_prior`
STRAY_SLOPE = 0.05
STRAY_BEND = 0.1
# In simulation, lifts vary more than the fitted covariance says; doubling it makes the gate's intervals hold.
CAUTION = 2.0
KEEPS_BETA_POSITIVE = 1 - 1e-6  # `extend` takes its log


class Family(NamedTuple):
    """The members that the curve allows, from no trust bias upward. Arrays are (members,)."""

    gain: Array
    decay: Array
    strength: Array  # the mean log of alpha / rate over the top positions
    likelihood: Array
    dispersion: float  # how much more the cells vary than coin tosses would


def add_trust(bias: Bias, log: ClickLog) -> Bias:
    """The bias with alpha and beta apart if the log shows trust bias, and otherwise with a bound on it."""
    probe = _probe(bias, log)
    if probe is None:
        return bias
    model = TrustModel(bias, probe)
    family = _weigh_family(bias, model)
    posterior = family.likelihood / family.likelihood.sum()
    if family.likelihood.mean() >= EVIDENCE_NEEDED * family.likelihood[0]:
        return _measured(
            bias, model, posterior @ family.gain, posterior @ family.decay, family.dispersion
        )
    by_strength = np.argsort(family.strength)
    bound = by_strength[np.searchsorted(np.cumsum(posterior[by_strength]), BOUND_CHANCE)]
    return replace(
        bias,
        trust="absent" if family.strength[bound] < NEGLIGIBLE else "unmeasured",
        trust_bound=(float(np.expm1(family.gain[bound])), float(family.decay[bound])),
    )


def _probe(bias: Bias, log: ClickLog) -> Probe | None:
    """Randomised rows with a hint of their relevance; None if they are too few, or nothing tells them apart."""
    probed, source = probe_and_source(log)
    blocks = list(stratified_rows(probed, Layouts(bias.by, bias.layouts)))
    row_blocks = [rows for rows, _ in blocks]
    clicks = sum(int(rows.click.sum()) for rows in row_blocks)
    if clicks < FEWEST_CLICKS or not source.clicks:
        return None
    columns = zip(*row_blocks, strict=True)
    rows = Rows._make(np.concatenate(column) for column in columns)
    stratum = pd.factorize(np.concatenate([stratum for _, stratum in blocks]))[0]
    attention = np.concatenate([bias.attention(rows) for rows, _ in blocks])
    rows = rows.where(attention > 0)
    stratum = pd.factorize(stratum[attention > 0])[0]
    attention = attention[attention > 0]
    layout = bias.layout_of(probed)[rows.impression]
    weight = evidence_weights(probed).astype(float)[rows.impression]
    alpha = bias.at(np.arange(log.positions[-1] + 1)).alpha
    examined = alpha[layout, rows.position] * attention
    hint = relevance_hint(source, bias, rows, stratum, examined, weight)
    if np.allclose(hint, hint[0], rtol=0):
        return None
    swapped = (probed["intervention"] == Intervention.SWAP)[rows.impression]
    origin = knot(rows.logged_rank) * swapped
    return Probe(stratum, knot(rows.position), origin, layout, hint, weight, rows.click, attention)


def _weigh_family(bias: Bias, model: TrustModel) -> Family:
    """likelihood = exp(-misfit / (2 x dispersion)), relative to the best member."""

    def misfit_of(gain: float, decay: float) -> float:
        return model.fit(model.response(gain, decay)).misfit

    coarse = np.array([[misfit_of(gain, decay) for decay in DECAYS] for gain in GAINS])
    dispersion = max(coarse.min() / model.freedom, 1.0)
    # On a large log the misfit spans orders of magnitude, and a spline would invent minima between the nodes.
    by_fine_gain = pchip_interpolate(GAINS, coarse, FINE_GAINS)
    misfit = pchip_interpolate(DECAYS, by_fine_gain, FINE_DECAYS, axis=1).ravel()
    gain = np.repeat(FINE_GAINS, len(FINE_DECAYS))
    decay = np.tile(FINE_DECAYS, len(FINE_GAINS))

    rate = bias.rate[0]
    odds = np.expm1(gain)
    alpha, _ = with_trust(rate, bias.top_rate[0], bias.positions, odds[:, None], decay[:, None])
    allowed = alpha.max(axis=1) <= HIGHEST_ALPHA * rate.max()
    log_likelihood = (misfit[allowed].min() - misfit[allowed]) / (2 * dispersion)
    strength = np.log(alpha[allowed] / rate)[:, :TOP].mean(axis=1)
    likelihood = np.exp(np.maximum(log_likelihood, LEAST_LOG_LIKELIHOOD))
    return Family(gain[allowed], decay[allowed], strength, likelihood, dispersion)


def _measured(bias: Bias, model: TrustModel, gain: float, decay: float, dispersion: float) -> Bias:
    """Fit a response for each position, starting from this member of the family."""
    response = model.response(gain, decay)
    # Free along the family, so that its fit is not counted twice, and held close to it otherwise.
    more_gain = model.response(gain + FAMILY_STEP, decay)
    more_decay = model.response(gain, decay + FAMILY_STEP)
    along = np.log([more_gain / response, more_decay / response])
    smooth = smooth_prior(bias.positions, level=0, slope=STRAY_SLOPE, bend=STRAY_BEND)
    off = smooth + STRAY**2 * np.eye(len(response))
    fit = model.fit(response, along.T @ along + off)

    theta = np.log(fit.response / fit.response[0])
    covariance = from_top(fit.covariance * dispersion * CAUTION)
    log_response = CurveFit(theta, covariance)
    shift = np.exp(fit.shift - fit.shift[0])

    def split(rate: Array, log_response: Array) -> Curves:
        """alpha = rate x response, and beta is the rest of the mean click rate."""
        alpha = rate * np.exp(log_response)
        mean = rate * bias.top_rate[:, None]
        # Relevance is known only up to a shift. This is the family's own, unless beta would fall below 0.
        of_family = bias.top_rate[:, None] * response[0]
        highest = (mean / alpha).min(axis=-1, keepdims=True)
        average = np.minimum(of_family, highest)
        return Curves(alpha, mean - alpha * average * KEEPS_BETA_POSITIVE)

    rate = bias.rate * shift
    alpha, beta = split(rate, log_response.theta)
    drawn_responses = log_response.draws(seed=len(rate))
    draws = split(bias.draws.alpha * shift, drawn_responses[:, None])
    return replace(bias, alpha=alpha, beta=beta, rate=rate, draws=draws, trust="measured")
