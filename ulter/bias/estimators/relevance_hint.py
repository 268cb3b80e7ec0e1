"""A hint of each randomised row's relevance, taken from other traffic so that it knows nothing of their clicks."""

import numpy as np
from sklearn.linear_model import Ridge

from ulter.arrays import TINY, Array, Salt, blocks, centred, combine
from ulter.bias.bias import Bias
from ulter.bias.estimators.feature_ranks import feature_ranks, ranked_features
from ulter.bias.evidence import evidence_weights
from ulter.bias.feedback import item_columns
from ulter.logs.log import ClickLog, Rows
from ulter.tally import Tally

MOST_ROWS = 2_000_000  # more would sharpen the trust fit little, and take seconds
MOST_FITTED_CANDIDATES = 100_000  # ample for a ridge on a few hundred features
RANKED_AT_A_TIME = 200_000  # candidates; at most 160 MB
# In showings at the top:
# A candidate's weight in the ridge levels off here, so that no popular one decides it.
ENOUGH_EXPOSURE = 5
FEATURE_RIDGE = 30  # the evidence that a feature needs to get half its weight
OWN_RIDGE = 3  # the same for a candidate's own clicks
LEAST_RIDGE = 1e-6  # lets one of the three hints be constant
BANDS = 10  # of the hint: few enough that each has many clicks


def probe_and_source(log: ClickLog) -> tuple[ClickLog, ClickLog]:
    """The randomised impressions to fit, and other impressions to take the hint from."""
    probed = log.randomised
    if probed.mean() > 0.5:
        probed &= combine(log["key"], Salt.TRUST_PROBE) % np.uint64(2) == 0
    return log.select(probed).sample(MOST_ROWS), log.select(~probed)


def relevance_hint(
    source: ClickLog, bias: Bias, rows: Rows, stratum: Array, examined: Array, weight: Array
) -> Array:
    """Each row's expected relevance above its stratum's mean, as one of BANDS values.

    It blends three hints: the features, the result's own clicks in `source`, and the ranker's order.
    `stratum`, `examined` (alpha) and `weight` have an entry for each row.
    """
    by_features, by_own_clicks = _candidate_hints(source, bias, rows.candidate)
    by_order = np.log(np.maximum(rows.logged_rank, 1)).astype(float)
    hints = np.column_stack(
        [centred(hint, stratum, weight) for hint in (by_features, by_own_clicks, by_order)]
    )
    evidence = weight * examined
    relevance = centred(rows.click / examined, stratum, evidence)
    blend = hints @ Ridge(LEAST_RIDGE, fit_intercept=False).fit(hints, relevance, evidence).coef_
    # Relevance is not linear in that, and a bend would pass for trust bias. Each band gets its own mean.
    edges = np.quantile(blend, np.arange(1, BANDS) / BANDS)
    band = np.searchsorted(edges, blend)
    band_evidence = np.maximum(np.bincount(band, evidence), TINY)
    band_mean = np.bincount(band, relevance * evidence) / band_evidence
    return band_mean[band]


def _candidate_hints(source: ClickLog, bias: Bias, candidates: Array) -> tuple[Array, Array]:
    """For each of `candidates`: its relevance above the mean by its features, and beyond that by its own clicks."""
    alpha = bias.at(np.arange(source.positions[-1] + 1)).alpha

    def exposure_and_clicks(_: ClickLog, tally: Tally) -> list[Array]:
        exposure = tally.by_item(tally.shown * tally.at(alpha))
        return [exposure, tally.by_item(tally.click)]

    by_item = item_columns(source, bias, evidence_weights(source), exposure_and_clicks)
    exposure, clicks = (
        np.bincount(source.items.candidate, total, len(source.candidates)) for total in by_item
    )
    surplus = clicks - exposure * clicks.sum() / exposure.sum()
    by_features = np.zeros(len(exposure))
    if ranked_features(source):
        seen = np.flatnonzero(exposure)[:MOST_FITTED_CANDIDATES]
        trust = exposure[seen] / (1 + exposure[seen] / ENOUGH_EXPOSURE)
        ridge = Ridge(FEATURE_RIDGE, fit_intercept=False)
        ranks = feature_ranks(source, seen).astype(float)
        ridge.fit(ranks, surplus[seen] / exposure[seen], sample_weight=trust)
        wanted = np.flatnonzero(np.bincount(candidates))
        for part in blocks(len(wanted), RANKED_AT_A_TIME):
            by_features[wanted[part]] = feature_ranks(source, wanted[part]) @ ridge.coef_
    by_own_clicks = (surplus - exposure * by_features) / (exposure + OWN_RIDGE)
    return by_features[candidates], by_own_clicks[candidates]
