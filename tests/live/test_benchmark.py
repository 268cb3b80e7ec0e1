"""The benchmark's site has the lifts that its table names."""

import numpy as np
import pytest

from benchmarks.control_group import CASES, run
from benchmarks.live_site import FIRST_STAGE, worth


def test_the_champion_that_wins_clicks_truly_loses_value():
    case = CASES["value"]
    order = case.champions_order(0)
    sales = np.multiply(case.appeal, case.prices)
    clicks = worth(order, case.appeal) / worth(FIRST_STAGE, case.appeal) - 1
    value = worth(order, sales) / worth(FIRST_STAGE, sales) - 1
    assert (clicks, value) == pytest.approx(case.lifts, abs=0.003)


@pytest.mark.parametrize("seed", range(3))
def test_blocks_take_a_losing_champion_off(seed):
    assert run("blocks", CASES["loss"], seed).off_after <= 30_000
