"""Do the clicks fall as the position model says: independently, in a log that has kept the unclicked pages?"""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, combine, first_of
from ulter.bias.bias import Finding
from ulter.bias.checks.effects import Effect, finding
from ulter.bias.evidence import evidence_weights
from ulter.logs.log import ClickLog
from ulter.sources.schema import Intervention

FEWEST_EXPECTED = 20  # of a count, before its absence or shortfall is more than chance
MISSING_SHARE = 0.05  # of the impressions: the loss of fewer unclicked ones hardly moves a curve
SAMPLE_CLICKS = 15_000  # give thousands of pairs
# Whole lists are drawn; only if they overshoot by this much are impressions drawn too.
SAMPLE_SLACK = 4
PAIR_DISPERSION = 4  # pairs share clicks, so their count varies more than a Poisson one
# In a sampled log, a list's size is known only if it is this many times the largest weight.
LUMPS_NEEDED = 5


def only_clicked(log: ClickLog) -> bool:
    """Were impressions without a click dropped? So if none is here, and a twentieth should be."""
    if not log["clicks"].all():
        return False
    one, two = np.bincount(log["clicks"], minlength=3)[1:3]
    expected = one**2 / (2 * two + 1)  # Chao's estimate of an unseen count (1984)
    return bool(expected > max(FEWEST_EXPECTED, MISSING_SHARE * log.impressions))


def selection(log: ClickLog) -> Finding:
    """Only shuffles survive the loss of unclicked impressions; this is the share that does not."""
    exposed = 0.0
    if only_clicked(log):
        used = log["intervention"][log.randomised] if log.randomised.any() else log["intervention"]
        exposed = float((used != Intervention.SHUFFLE).mean())
    return finding(
        "selection",
        [Effect.exact(exposed, matters=exposed > 0)],
        "Dropped impressions do not affect this curve.",
        "Every impression has a click, so those without one seem to have been dropped, which bends the curve. "
        "Keep them all, or a sample of them with sample_weight, or randomise with shuffles.",
    )


def cascade(log: ClickLog) -> Finding | None:
    """If a click ends the visit, impressions hold fewer pairs of clicks than independence gives."""
    if only_clicked(log):
        return None  # dropping the unclicked impressions thins out the pairs too
    size = max(SAMPLE_CLICKS * len(log) // log.clicks, 1)
    log = log.sample(size, by="list").sample(SAMPLE_SLACK * size)
    seen, expected = _click_pairs(log, _comparable(log))
    if expected < FEWEST_EXPECTED:
        return None
    shortfall = max(1 - seen / expected, 0.0)
    z = shortfall * np.sqrt(expected / PAIR_DISPERSION)
    return finding(
        "cascade",
        [Effect(shortfall, stats.norm.sf(z))],
        "Clicks within a list look independent, as the position-based model assumes.",
        "People seem to stop at the first good result: a click makes other clicks in the list rarer. A curve by "
        "position corrects only part of that. Randomise some traffic, and leave click_model at auto.",
    )


def _comparable(log: ClickLog) -> Array:
    """A group for each impression: its list where lists mostly repeat, and otherwise its length."""
    group = log.lists
    weight = log.weights
    enough = weight.max() * (LUMPS_NEEDED if np.ptp(weight) else 1)
    repeated = np.bincount(group, weight)[group] > enough
    if np.average(repeated, weights=weight) >= 0.5:
        return group
    return pd.factorize(log["length"])[0]


def _click_pairs(log: ClickLog, group: Array) -> tuple[float, float]:
    """Pairs of clicks at different positions: those within impressions, and as many as independence gives.

    For a group of n impressions, the second is its pairs across two different impressions, over n - 1.
    """
    rows = log.rows()
    weight = evidence_weights(log).astype(float)
    clicks = log["clicks"].astype(float)
    cell, keys = pd.factorize(combine(group[rows.impression], rows.position))
    cell_clicks = np.bincount(cell, weight[rows.impression] * rows.click)
    cell_group = group[rows.impression[first_of(cell, len(keys))]]
    same_position = np.bincount(cell_group, cell_clicks**2)

    pairs = clicks * (clicks - 1) / 2
    all_pairs = (np.bincount(group, weight * clicks) ** 2 - same_position) / 2
    across = all_pairs - np.bincount(group, weight**2 * pairs)
    size = np.bincount(group, weight)
    others = size - np.bincount(group, weight**2) / size  # n - 1, by weight

    repeated = np.bincount(group) > 1
    seen = np.bincount(group, weight * pairs)[repeated]
    expected = across[repeated] / others[repeated]
    return seen.sum(), expected.sum()
