"""`labels`: debiased relevance for each query and result, to train any model on.

A showing is a hit with the chance p = alpha x r + beta. Over a pair's showings, with A = sum of alpha:

    relevance = (hits - sum of beta) / A

Its interval is Wilson's (1927): every r from which the hits lie within 1.96 standard deviations, where their variance
is the sum of p (1 - p), plus the square of what the curve's own error could add.
"""

import numpy as np
import pandas as pd

from ulter.arrays import TINY, Array
from ulter.bias.bias import Z95, Bias
from ulter.bias.evidence import evidence_weights
from ulter.bias.feedback import Response, responses
from ulter.bias.label import Label
from ulter.errors import DataError
from ulter.logs.log import ClickLog
from ulter.tally import Tally

EVIDENCE_HALF = 1.5  # the expected clicks at which a relevance counts half


def labels(
    log: ClickLog,
    bias: Bias,
    label: str = "click",
    *,
    conversion_weight: float = 0.5,
    features: bool = False,
) -> pd.DataFrame:
    """query_id, doc_id, relevance, low, high (95%) and weight, for each pair that was seen.

    `relevance` is the label's mean if the result were shown at the top. It is unbiased, so one lucky click far down
    can put it above 1. `weight`, from 0 to 1, says how well it is measured: train with it.

    Args:
        features: add the features that each result had when it was most shown.
    """
    counted = Label.named(label, conversion_weight)
    tally = bias.tally(log, evidence_weights(log))
    counted.require_to_learn(log)
    candidate = log.items.candidate[tally.item]
    pair = pd.factorize(log.candidates.result_keys(candidate))[0]
    pairs = pair.max() + 1
    estimates = np.zeros((3, pairs))
    expected_hits = np.zeros(pairs)
    outcomes = responses(log, bias, counted)
    drawn_outcomes = responses(log, bias, counted, draws=True)
    for response, drawn in zip(outcomes, drawn_outcomes, strict=True):
        own, hits = _estimated(tally, pair, response, drawn)
        estimates += response.worth * own
        expected_hits += response.worth * hits
    if not expected_hits.any():
        raise DataError(f"{log.name}: the label is 0 on every row.")

    by_pair_then_showings = np.lexsort((tally.shown, pair))
    last_of_pair = np.cumsum(np.bincount(pair)) - 1
    most_shown = by_pair_then_showings[last_of_pair]
    example = candidate[most_shown]
    table = pd.DataFrame(
        {name: log.candidates.ids(example, name) for name in ("query_id", "doc_id")}
    )
    table[["relevance", "low", "high"]] = estimates.T
    table["weight"] = expected_hits / (expected_hits + EVIDENCE_HALF)
    if features:
        own_features = log.candidates.decode(log.features_of(example))
        taken = {name: f"{name}_feature" for name in table}  # a product may well have a `weight`
        table = table.join(own_features.rename(columns=taken))
    return table[expected_hits > 0].sort_values(["query_id", "doc_id"], ignore_index=True)


def _estimated(
    tally: Tally, pair: Array, response: Response, drawn: Response
) -> tuple[Array, Array]:
    """(relevance, low and high; pairs), and the hits that an average result would have had in each's place."""

    def total(by_showing: Array) -> Array:
        return np.bincount(pair, tally.shown * by_showing)

    alpha = tally.at(response.alpha)
    beta = tally.at(response.beta)
    exposure = np.maximum(total(alpha), TINY)
    offset = total(beta)
    earned = np.bincount(pair, getattr(tally, response.outcome)) - offset
    mean = max(earned.sum() / exposure.sum(), TINY)
    chance = response.alpha * mean + response.beta
    drawn_chance = drawn.alpha * mean + drawn.beta
    relative_error = drawn_chance.std(axis=0) / chance
    doubt = relative_error[tally.layout, tally.position]

    # The variance of the hits at r is v0 + v1 r + v2 r^2.
    if response.outcome == "value":
        # Hits are rare and of uneven size, so their variance is their sum times a typical size.
        sizes = tally.values_of_conversions()
        size = sizes @ sizes / max(sizes.sum(), TINY)
        v0 = np.zeros(len(exposure))
        v1 = size * exposure
        v2 = np.zeros(len(exposure))
    else:
        size = 1.0
        v0 = offset - total(beta**2)
        v1 = exposure - 2 * total(alpha * beta)
        v2 = -total(alpha**2)

    # The curve's own error adds (level + slope r)^2.
    slope = total(alpha * doubt)
    level = total(beta * doubt)
    v0 += level**2
    v1 += 2 * slope * level
    v2 += slope**2

    # (earned - A r)^2 = z^2 x variance is a quadratic in r.
    a = np.maximum(exposure**2 - Z95**2 * v2, 0.1 * exposure**2) + TINY
    b = 2 * earned * exposure + Z95**2 * v1
    c = earned**2 - Z95**2 * v0
    reach = np.sqrt(np.maximum(b**2 - 4 * a * c, 0))
    relevance = earned / exposure
    low = np.minimum((b - reach) / (2 * a), relevance)
    high = np.maximum((b + reach) / (2 * a), relevance)
    expected_hits = np.where(exposure > TINY, mean * exposure / max(size, TINY), 0.0)
    return np.array([relevance, low, high]), expected_hits
