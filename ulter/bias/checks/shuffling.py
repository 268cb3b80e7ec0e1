"""Were the swaps and shuffles really random?"""

import numpy as np
import pandas as pd
from scipy import stats

from ulter.arrays import Array, centred, combine
from ulter.bias.bias import Finding
from ulter.bias.cells import stratified_rows
from ulter.bias.checks.effects import Effect, finding
from ulter.bias.estimators.feature_ranks import feature_ranks, ranked_features
from ulter.bias.layouts import Layouts
from ulter.logs.log import ClickLog, Rows
from ulter.sources.schema import Intervention

SAMPLE_ROWS = 200_000  # of each design; they show a correlation of 0.01, and the limit is 0.15
FEWEST_REPEATS = 100  # for the normal approximation
NO_SPREAD = 1e-9  # what rounding leaves of a constant


def randomness(log: ClickLog, layouts: Layouts) -> Finding:
    """Within a stratum, position must not depend on the ranker's order, a feature or the result."""
    effects = []
    for design in (Intervention.SWAP, Intervention.SHUFFLE):
        sample = log.select(log["intervention"] == design).sample(SAMPLE_ROWS)
        for rows, strata in stratified_rows(sample, layouts):
            if len(strata):
                effects += _dependences(sample, rows, strata, design)
    return finding(
        "randomness",
        effects,
        "Randomised positions look random.",
        "The swaps or shuffles are not random: where a result lands depends on {}. Check the code that "
        "randomises, and log shuffle_depth if only the top is shuffled.",
    )


def _dependences(log: ClickLog, rows: Rows, strata: Array, design: Intervention) -> list[Effect]:
    """How far position goes with the result itself, with its original position, and with each feature."""
    stratum = pd.factorize(strata)[0]
    weight = log.weights.astype(float)[rows.impression]
    position = centred(rows.position, stratum, weight)
    result = combine(log.candidates.result_keys(rows.candidate), strata)
    effects = [_sticking(position, result, weight)]

    known = rows.logged_rank > 0
    if design == Intervention.SHUFFLE and known.any():
        original = centred(rows.logged_rank[known], stratum[known], weight[known])
        effects.append(
            _correlation(position[known], original, weight[known], "its original position")
        )

    ranks_by_feature = feature_ranks(log, rows.candidate).T
    for name, ranks in zip(ranked_features(log), ranks_by_feature, strict=True):
        feature = centred(ranks, stratum, weight)
        effects.append(_correlation(position, feature, weight, f"the feature {name}"))
    return effects


def _correlation(x: Array, y: Array, weight: Array, where: str) -> Effect:
    """Of centred x and y. With p = weight x x x y, the test is z = sum(p) / sqrt(sum(p^2))."""
    products = weight * x * y
    x_squares = (weight * x**2).sum()
    y_squares = (weight * y**2).sum()
    scale = np.sqrt(x_squares * y_squares)
    if scale < NO_SPREAD * weight.max(initial=1):
        return Effect(0.0, 1.0, where)
    total = abs(products.sum())
    z = total / (np.sqrt(np.square(products).sum()) + NO_SPREAD)
    return Effect(total / scale, 2 * stats.norm.sf(z), where)


def _sticking(position: Array, result: Array, weight: Array) -> Effect:
    """Does a result that is shown again come back to the same place?"""
    order = np.argsort(result, kind="stable")
    again = result[order[1:]] == result[order[:-1]]
    now = order[1:][again]
    before = order[:-1][again]
    where = "where it was shown before"
    pair_weight = weight[now] * weight[before]
    if len(now) < FEWEST_REPEATS or pair_weight @ (position[now] * position[before]) <= 0:
        return Effect(0.0, 1.0, where)
    return _correlation(position[now], position[before], pair_weight, where)
