"""Features that give the answer away: they would win offline and be absent, or useless, when serving."""

from collections.abc import Iterator, Sequence

import numpy as np
import pandas as pd

from ulter.arrays import Array, centred, combine, first_of
from ulter.bias.bias import Bias
from ulter.bias.cells import randomised_rows
from ulter.logs.feature_columns import matches
from ulter.logs.log import ClickLog

SAMPLE_CELLS = 10_000_000
LABEL_AGREEMENT = 0.95  # Matthews correlation
POSITION_AGREEMENT = 0.8
HOLDOUT_AGREEMENT = -0.3
MOST_RESULTS = 20_000


def find_leaks(
    past: ClickLog, recent: ClickLog, bias: Bias | None = None, *, allowed: Sequence[str] = ()
) -> dict[str, str]:
    """Each leaking feature's name, and what is wrong with it."""
    columns = {name: column for column, name in enumerate(past.feature_names) if not matches(name, allowed)}
    size = min(SAMPLE_CELLS // max(len(columns), 1), 200_000)
    found = [
        *_from_holdout_clicks(past, recent, bias or Bias.assume(eta=0), columns),
        *_copies_position(past.select(past.randomised).sample(size), columns),
        *_equals_label(recent.sample(size), columns),
        *_equals_label(past.sample(size), columns),
    ]
    return dict(found)


def _equals_label(log: ClickLog, columns: dict[str, int]) -> Iterator[tuple[str, str]]:
    rows = log.all_rows()
    features = log.candidates.features[log.item_candidate[rows.item]]
    for name, column in columns.items():
        order = np.argsort(features[:, column])  # missing values last, so "present or not" is a cut too
        values = np.nan_to_num(features[order, column], nan=np.inf)
        below = np.flatnonzero(values[1:] != values[:-1]) + 1.0
        for label, outcome in (("click", rows.click), ("conversion", rows.conversion)):
            total, size = float(outcome.sum()), len(outcome)
            if len(below) and 20 <= total <= size - 20:
                excess = np.cumsum(outcome[order], dtype=float)[below.astype(int) - 1] * size - below * total
                agreement = np.abs(excess / np.sqrt(below * (size - below) * total * (size - total))).max()
                if agreement >= LABEL_AGREEMENT:
                    yield (name, f"all but equals the {label} (correlation {agreement:.2f} at its best threshold)")


def _copies_position(log: ClickLog, columns: dict[str, int]) -> Iterator[tuple[str, str]]:
    for rows, strata in randomised_rows(log, np.zeros(len(log.columns["key"]), np.int8)):
        if len(strata) < 100:
            continue
        stratum, features = (pd.factorize(strata)[0], log.candidates.features[log.item_candidate[rows.item]])
        position = centred(pd.Series(rows.position).rank().to_numpy(), stratum)
        for name, column in columns.items():
            ranks = centred(pd.Series(features[:, column]).rank(na_option="bottom").to_numpy(), stratum)
            if (
                agreement := abs(ranks @ position) / (np.linalg.norm(ranks) * np.linalg.norm(position) + 1e-9)
            ) >= POSITION_AGREEMENT:
                yield (name, f"copies the shown position even where that is random (correlation {agreement:.2f})")


def _from_holdout_clicks(
    past: ClickLog, recent: ClickLog, bias: Bias, columns: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Predict each result's clicks in two random halves of the holdout, from a feature and the past.

    However good an honest feature is, the two errors are unrelated or agree. One that knows the sum
    of both halves makes them opposite.
    """
    half = combine(recent["key"], 6) % np.uint64(2) == 0
    parts = [past, recent.select(half), recent.select(~half)]
    if not all(part.impressions for part in parts):
        return
    sums = [_item_sums(part, bias) for part in parts]
    known = past.candidates
    for keys_of in (known.result_keys, known.doc.take):
        keys = [keys_of(part.items.candidate) for part in parts]
        results = pd.Index(keys[1]).intersection(pd.Index(keys[2]), sort=True)[:MOST_RESULTS]
        if len(results) < 100:
            continue
        owners = [results.get_indexer(part) + 1 for part in keys]
        before, first, second = (
            np.array([np.bincount(owner, column, len(results) + 1)[1:] for column in table.T])
            for owner, table in zip(owners, sums, strict=True)
        )
        features = known.features[parts[1].items.candidate[first_of(owners[1], len(results) + 1)[1:]]]
        for name, column in columns.items():
            if (
                name not in known.levels
                and (agreement := _error_agreement(features[:, column], before, first, second)) < HOLDOUT_AGREEMENT
            ):
                yield (
                    name,
                    (
                        "knows the holdout's clicks (errors in its two halves correlate at "
                        f"{agreement:.2f}). Compute it "
                        "from earlier clicks only, and give its table a timestamp"
                    ),
                )


def _item_sums(log: ClickLog, bias: Bias) -> Array:
    """Showings, exposure and clicks."""
    alpha = bias.at(np.arange(log.positions[-1] + 1)).alpha
    tables = np.zeros((*alpha.shape, 3, 3))
    tables[..., 0, 0], tables[..., 1, 0], tables[..., 2, 1] = 1, alpha, 1
    return log.sum_by_item(tables, bias.layout_of(log), log.recency(None))


def _error_agreement(feature: Array, before: Array, first: Array, second: Array) -> float:
    """The correlation of the halves' errors; 0 unless it is far beyond chance."""
    feature, holdout = np.nan_to_num(feature.astype(float)), first + second
    counts = [np.ones(len(feature)), *(before + holdout)[:2], *holdout[:2]]
    forms = [np.ones(len(feature)), feature] + ([np.exp(feature)] if np.abs(feature).max() < 20 else [])
    weight = holdout[1] ** -0.5
    design = np.column_stack([before[2], *(form * count for form in forms for count in counts)]) * weight[:, None]
    design /= np.maximum(np.linalg.norm(design, axis=0), 1e-300)
    expected = design @ np.linalg.lstsq(design.T @ design, design.T @ (holdout[2] * weight), rcond=1e-12)[0] / weight
    errors = [(half[2] - expected * half[1] / holdout[1]) * weight for half in (first, second)]
    products = errors[0] * errors[1]
    beyond_chance = products.sum() < -5 * np.linalg.norm(products)
    return float(2 * products.sum() / (errors[0] @ errors[0] + errors[1] @ errors[1])) if beyond_chance else 0.0
