import gc

import numpy as np
import pytest
from numba import njit
from numba.core.errors import TypingError
from scipy.stats import rankdata

from ulter import ranks, scoring
from ulter.arrays import offsets_of
from ulter.logs import kernels
from ulter.logs.pieces import ROW
from ulter.ranking.model import compiled


@pytest.mark.parametrize("was_enabled", [True, False])
def test_the_garbage_collector_is_left_as_it_was_even_if_compiling_fails(was_enabled):
    (gc.enable if was_enabled else gc.disable)()
    try:
        with pytest.raises(TypingError):
            njit(lambda number: number.absent)(1)
        assert gc.isenabled() == was_enabled
    finally:
        gc.enable()


def test_short_and_long_lists_get_the_ranks_that_scipy_gives():
    sizes = [1, 7, ranks.SHORT_LIST, ranks.SHORT_LIST + 1, 3]
    offsets = offsets_of(np.array(sizes))
    scores = np.random.default_rng(0).integers(0, 40, sum(sizes))
    lists = np.split(-scores, offsets[1:-1])
    expected = [np.concatenate([rankdata(own, tie) - 1 for own in lists]) for tie in ("min", "max")]
    np.testing.assert_array_equal(ranks.tied_ranks(scores, offsets).T, expected)


@pytest.mark.parametrize("sizes", [[3], [40], [2, 1, 4], [30, 1, 50], [compiled.SHORT_LIST + 1, 2]])
def test_ranks_within_lists_are_those_of_the_plain_scorer(sizes):
    rng = np.random.default_rng(0)
    values = rng.choice([0, 1, 2, np.nan], (sum(sizes), 5)).astype(np.float32)
    list_of = rng.permutation(np.repeat(np.arange(len(sizes)), sizes))
    expected = scoring.InputBuilder([]).list_ranks(values, list_of)
    np.testing.assert_allclose(compiled.CompiledInputs([]).list_ranks(values, list_of), expected, rtol=1e-6)


def test_pages_are_sorted_by_position_with_their_outcomes():
    rows = np.zeros(7, ROW)
    rows["position"] = [3, 1, 2, 2, 3, 2, 3]
    outcomes = np.arange(7, dtype=np.uint8)
    _, repeats = kernels.hash_pages(rows, outcomes, np.array([3, 3, 1], np.int32), np.ones(1, np.uint64))
    assert rows["position"].tolist() == [1, 2, 3, 2, 2, 3, 3]
    assert outcomes.tolist() == [1, 2, 0, 3, 5, 4, 6]
    assert repeats.tolist() == [False, True, False]
