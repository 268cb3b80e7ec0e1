"""Features that were computed from the holdout's own clicks or conversions, such as a rate over the whole log.

Cut the holdout into two random halves, and predict each result's total in both from the feature and the past.
However good an honest feature is, the errors in the two halves are unrelated, or agree. A feature that
knows the sum of both halves makes them opposite.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy.special import expit
from scipy.stats import rankdata

from ulter.arrays import TINY, Array, Salt, combine, first_of
from ulter.bias.bias import Bias
from ulter.bias.feedback import item_columns
from ulter.budget import CELL_BUDGET
from ulter.logs.log import ClickLog
from ulter.sources.schema import DAY
from ulter.tally import Tally

OPPOSITE = -0.3  # the correlation of the errors that counts as a leak
STANDARD_ERRORS = 4.5  # about one false alarm in 300,000 tries
FEWEST_RESULTS = 50  # the fit has up to 36 terms
MOST_RESULTS = 20_000  # more add only time
# Results x features; but never so few results that a leak is missed
MOST_CELLS = CELL_BUDGET // 20
ENOUGH_RESULTS = 2000
LARGEST_LOG = 20  # a feature with larger values is no log or logit of a rate
# The allowance for overfitting stops here, so that a plain leak is still found on few results.
MOST_OVERFITTING = 0.5
NO_TRIALS = 1e-9  # a divisor in place of 0
COLLINEAR = 1e-12  # many of the fit's terms repeat others; directions this much weaker than the first are dropped


class Sums(NamedTuple):
    """For each item, or each result."""

    shown: Array
    exposure: Array
    clicks: Array
    conversions: Array


class Counts(NamedTuple):
    """For one label, by result: its hits, the trials that they are spread over, and what a rate may divide by."""

    hits: Array
    trials: Array
    divisors: list[Array]


def rates_from_the_holdout(
    past: ClickLog, recent: ClickLog, bias: Bias, columns: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """`columns` gives each feature to test its place in the log's features."""
    yield from _knowing_features(past, recent, bias, columns)
    if "time" in recent and not past.features_are_fixed:
        # A table that is made again each day may hold that day's own clicks.
        days = recent["time"] // DAY
        if days.min() < days.max():
            busiest = days.min() + np.bincount(days - days.min()).argmax()
            earlier = past.joined(recent.select(days < busiest))
            yield from _knowing_features(earlier, recent.select(days == busiest), bias, columns)


def _knowing_features(
    past: ClickLog, recent: ClickLog, bias: Bias, columns: dict[str, int]
) -> Iterator[tuple[str, str]]:
    """Each feature that knows the outcomes of `recent`, and what to say about it."""
    in_first_half = combine(recent["key"], Salt.HOLDOUT_HALVES) % np.uint64(2) == 0
    parts = [past, recent.select(in_first_half), recent.select(~in_first_half)]
    if not all(part.impressions for part in parts):
        return
    by_item = [_item_sums(part, bias) for part in parts]
    known = past.candidates
    earliest_first = _candidates_by_time(recent)
    most = min(MOST_RESULTS, max(MOST_CELLS // len(columns), ENOUGH_RESULTS))
    # A rate may be by query and result, or by result alone.
    for keys_of in (known.result_keys, known.doc.take):
        keys = [keys_of(part.items.candidate) for part in parts]
        results = pd.Index(np.intersect1d(keys[1], keys[2])[:most])
        if len(results) < FEWEST_RESULTS:
            continue
        sums = [
            _by_result(table, results.get_indexer(own), len(results))
            for table, own in zip(by_item, keys, strict=True)
        ]
        # The value at a result's first showing in the holdout: an honest running count knows no more.
        result_of = results.get_indexer(keys_of(earliest_first))
        first = first_of(result_of + 1, len(results) + 1)[1:]
        features = known.features[earliest_first[first]]
        for label, counts in _labels(sums, recent.has_conversions).items():
            for name, column in columns.items():
                if name in known.levels:
                    continue
                agreement = _error_agreement(features[:, column], *counts)
                if agreement < OPPOSITE:
                    yield (
                        name,
                        f"knows the holdout's {label} (errors in its two halves correlate at {agreement:.2f}). "
                        f"Compute it from earlier {label} only, and give its table a timestamp",
                    )


def _item_sums(log: ClickLog, bias: Bias) -> Sums:
    alpha = bias.at(np.arange(log.positions[-1] + 1)).alpha

    def summarise(_: ClickLog, tally: Tally) -> list[Array]:
        exposure = tally.shown * alpha[tally.layout, tally.position]
        return [
            tally.by_item(sums) for sums in (tally.shown, exposure, tally.click, tally.conversion)
        ]

    return Sums(*item_columns(log, bias, log.weights, summarise))


def _by_result(sums: Sums, result: Array, size: int) -> Sums:
    """`result` is -1 for an item that is left out."""
    return Sums(*(np.bincount(result + 1, column, size + 1)[1:] for column in sums))


def _candidates_by_time(log: ClickLog) -> Array:
    """The candidate of each item, in the order of its mean time."""
    if "time" not in log or log.features_are_fixed:
        return log.items.candidate
    tally = log.tally(np.zeros(log.impressions, np.int32), np.ones(log.impressions))
    total_time = tally.by_item(tally.reweighted(log["time"] - log["time"].min()).shown)
    mean_time = total_time / tally.by_item(tally.shown)
    return log.items.candidate[np.argsort(mean_time, kind="stable")]


def _labels(parts: list[Sums], has_conversions: bool) -> dict[str, list[Counts]]:
    """For clicks, and for conversions if there are any, the counts of each part."""
    labels = {
        "clicks": [
            Counts(part.clicks, part.exposure, [part.shown, part.exposure]) for part in parts
        ]
    }
    if has_conversions:
        # Conversions are spread over clicks, so that a rate for each click is told from one that knows the clicks.
        labels["conversions"] = [
            Counts(
                part.conversions,
                np.maximum(part.clicks, part.conversions),
                [part.shown, part.exposure, part.clicks],
            )
            for part in parts
        ]
    return labels


def _error_agreement(feature: Array, before: Counts, first: Counts, second: Counts) -> float:
    """The correlation of the halves' errors; 0 unless it is far beyond chance. Arrays are (results,)."""
    hits = first.hits + second.hits
    trials = first.trials + second.trials
    # Counts vary with the root of their size.
    weight = (trials > 0) / np.sqrt(np.maximum(trials, NO_TRIALS))
    design = _ways_to_know_the_hits(feature, before, first, second) * weight[:, None]
    fitted = _projection(design, hits * weight)
    errors = [
        half.hits * weight - fitted * half.trials / np.maximum(trials, NO_TRIALS)
        for half in (first, second)
    ]

    agreement = errors[0] * errors[1]
    if agreement.sum() >= -STANDARD_ERRORS * np.linalg.norm(agreement):
        return 0.0
    correlation = 2 * agreement.sum() / (errors[0] @ errors[0] + errors[1] @ errors[1])
    # A fit with many terms and few results knows a little of the sum by itself.
    by_overfitting = design.shape[1] / max(np.count_nonzero(hits), 1)
    return float(correlation + min(by_overfitting, MOST_OVERFITTING))


def _ways_to_know_the_hits(feature: Array, before: Counts, first: Counts, second: Counts) -> Array:
    """(results, terms). If the feature is a rate, then rate x divisor - earlier hits gives the holdout's hits.

    The terms undo the usual ways of writing one: as it is, as a rank, as a log and as a logit, over each divisor.
    """
    in_holdout = [one + other for one, other in zip(first.divisors, second.divisors, strict=True)]
    in_all = [earlier + later for earlier, later in zip(before.divisors, in_holdout, strict=True)]
    feature = np.nan_to_num(feature.astype(float))
    whole_rate = np.sort((before.hits + first.hits + second.hits) / in_all[0])
    from_rank = whole_rate[rankdata(feature).astype(int) - 1]
    rates = [np.ones(len(feature)), feature, from_rank]
    if np.abs(feature).max() < LARGEST_LOG:
        rates += [np.exp(feature), expit(feature)]
    divisors = [np.ones(len(feature)), *in_all, *in_holdout]
    products = [rate * divisor for rate in rates for divisor in divisors]
    return np.column_stack([before.hits, *products])


def _projection(design: Array, target: Array) -> Array:
    """The least-squares fit of `target` (results,) by the columns of `design` (results, terms)."""
    design = design / np.maximum(np.linalg.norm(design, axis=0), TINY)
    return design @ np.linalg.lstsq(design.T @ design, design.T @ target, rcond=COLLINEAR)[0]
