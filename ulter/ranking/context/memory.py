"""What training settles for memory: its strength, its level, each result's own effect, and the curve's errors.

The prior is fitted without memory, so no click is both a feature and its own label. `scoring.remembered` has the
formula by which memory is read.
"""

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.logs.candidates import Candidates
from ulter.ranking.dataset import Dataset
from ulter.ranking.effects import Pairs, group_effects, one_hot
from ulter.scoring import ResultEffects
from ulter.state.signal import encoded

HALF_LIFE_DAYS = 30.0
# Memory's k, in expected clicks.
USUAL_STRENGTH = 2.0
MOST_STRENGTH = 100.0
# How many well-measured results a position needs before half of its error is believed.
POSITION_PRIOR = 10.0
MOST_RESULT_EFFECTS = 200_000  # 3 MB when stored


def result_effects(pairs: Pairs, candidates: Candidates) -> ResultEffects:
    """How far each result stands above the prior, across all its queries."""
    result_of_pair, docs = pd.factorize(candidates.doc[pairs.candidate])
    effects = group_effects(one_hot(result_of_pair, len(docs)), pairs)
    # What is dropped past the cap is what moves scores least, on the results that are shown least.
    worth = effects**2 * np.bincount(result_of_pair, pairs.weight)
    count = min(MOST_RESULT_EFFECTS, np.count_nonzero(worth))
    kept = np.argsort(-worth, kind="stable")[:count]
    kept = kept[np.argsort(docs[kept])]
    return ResultEffects(keys=encoded(docs[kept], "<u8"), offsets=encoded(effects[kept], "<f4"))


def position_errors(data: Dataset, scores: Array, slope: float, deepest: int) -> Array:
    """By position from 0, how far all results that are shown there stand above the scores.

    That is an error in the curve. A result mostly keeps its position, so memory would take it for the result's own.
    `slope` is the part that the prior has already found, for each unit of log position.
    """
    feedback = data.feedback
    residual = data.centre(feedback.relevance - scores - slope * feedback.depth)
    total = np.bincount(usual_position(data), data.confidence * residual, deepest + 1)
    evidence = np.bincount(usual_position(data), data.confidence, deepest + 1)
    log_position = np.log(np.maximum(np.arange(len(total)), 1))
    return np.asarray(slope * log_position + total / (evidence + POSITION_PRIOR))


def usual_position(data: Dataset) -> Array:
    """Where each item was shown, on average."""
    return np.rint(np.exp(data.feedback.depth)).astype(np.intp)


def likely_strength(
    earlier: Dataset, earlier_scores: Array, later: Dataset, later_scores: Array
) -> float:
    """The usual k, or a higher one if the scores leave little to remember.

    The best k is mean relevance squared, over the variance of what the scores miss. That variance is the mean
    product of a result's residuals in two periods, to which their noise adds nothing.
    """
    mean = max(earlier.mean_relevance, 1e-12)
    before = Pairs.of(earlier, earlier_scores, USUAL_STRENGTH / mean)
    after = Pairs.of(later, later_scores, USUAL_STRENGTH / mean)
    keys_of = earlier.candidates.memory_keys
    _, in_before, in_after = np.intersect1d(
        keys_of(before.candidate), keys_of(after.candidate), return_indices=True
    )
    weight = before.weight[in_before] * after.weight[in_after]
    if not weight.any():
        return USUAL_STRENGTH
    products = before.residual[in_before] * after.residual[in_after]
    missed = np.average(products, weights=weight) / mean**2
    return float(1 / np.clip(missed, 1 / MOST_STRENGTH, 1 / USUAL_STRENGTH))
