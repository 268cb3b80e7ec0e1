"""A relevance signal for randomised rows, taken from other traffic so that it knows nothing of their clicks."""

import numpy as np

from ulter.arrays import Array, centred, combine
from ulter.bias.estimators.regression import feature_ranks
from ulter.logs.log import ClickLog, Rows

MOST_ROWS = 2_000_000
MOST_SIGNAL_CANDIDATES = 100_000
BANDS = 10


def probe_and_source(log: ClickLog) -> tuple[ClickLog, ClickLog]:
    """The randomised impressions to fit, and other impressions to take the signal from."""
    probed = log.randomised
    if probed.mean() > 0.5:
        probed &= combine(log["key"], 2) % np.uint64(2) == 0
    return log.select(probed).sample(MOST_ROWS), log.select(~probed)


def relevance_signal(source: ClickLog, rows: Rows, stratum: Array, rate: Array, layout: Array) -> Array:
    """Expected relevance from the features, the result's own clicks elsewhere, and the ranker's order."""
    tables = np.zeros((*rate.shape, 2, 3))
    tables[..., 0, 0], tables[..., 1, 1] = rate, 1
    sums = source.sum_by_item(tables, layout[source.chosen], source.recency(None))
    exposure, clicks = (np.bincount(source.items.candidate, total, len(source.candidates)) for total in sums.T)
    mean = clicks.sum() / exposure.sum()
    probed, of_row = np.unique(source.item_candidate[rows.item], return_inverse=True)
    guess = np.zeros(len(probed))
    if source.feature_names:
        seen = np.flatnonzero(exposure)[:MOST_SIGNAL_CANDIDATES]
        X, weight = feature_ranks(source, seen).astype(float), 1 / (1 + exposure[seen] / 5)
        gram = X.T @ (X * (exposure[seen] * weight)[:, None]) + 30 * np.eye(X.shape[1])
        w = np.linalg.solve(gram, X.T @ ((clicks - mean * exposure)[seen] * weight))
        guess = np.concatenate(
            [feature_ranks(source, part) @ w for part in np.array_split(probed, len(probed) // 200_000 + 1)]
        )
    own = (clicks[probed] - exposure[probed] * (mean + guess)) / (exposure[probed] + 3)
    examined = rate[layout[rows.impression], rows.position]
    parts = [guess[of_row], own[of_row], np.log(np.maximum(rows.logged_rank, 1))]
    signals = np.column_stack([centred(column.astype(float), stratum) for column in parts])
    target = centred(rows.click / examined, stratum, examined)
    gram = signals.T @ (signals * examined[:, None]) + 1e-6 * np.eye(3)
    signal = signals @ np.linalg.solve(gram, signals.T @ (target * examined))
    # Relevance is not linear in that, and a bend would pass for trust bias. Each band gets its own mean.
    band = np.searchsorted(np.quantile(signal, np.arange(1, BANDS) / BANDS), signal)
    return (np.bincount(band, target * examined) / np.maximum(np.bincount(band, examined), 1e-300))[band]
