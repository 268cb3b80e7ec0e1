"""The change in clicks, conversions and value, with a range that holds under all that the gate itself allows."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ulter.arrays import Array
from ulter.bias.bias import Bias
from ulter.evaluation.lift.discounts import Discount
from ulter.evaluation.lift.window import Weighed, Window
from ulter.evaluation.verdict import Estimate

TAIL = 0.025


def expected(window: Window, bias: Bias, challenger: Array, rival: Array) -> Weighed:
    """The window's label for one impression, where each rank is worth as much as people look at it."""
    alpha, beta = (table[0] * is_shown(window) for table in bias.at(window.slots))
    reach = bias.reach(window.slots)
    today = window.worth(window.placed(rival, alpha * reach), bias) / window.list_traffic.sum()
    trusted_by_length = np.cumsum(beta * reach)
    today += window.label.click * np.average(
        trusted_by_length[window.log["length"] - 1], weights=window.weight
    )

    by_rank = alpha * bias.worth_of_a_click(window.slots)
    weighed = window.weigh(window.placed(rival, by_rank), window.placed(challenger, by_rank), bias)
    return weighed._replace(champion=float(today), challenger=float(today) + weighed.lift.value)


def is_shown(window: Window) -> Array:
    """For each rank. An explore slot adds ranks that lie below every page."""
    return np.arange(window.longest) < window.log["length"].max()


def change(
    window: Window,
    curves: Sequence[Bias],
    challenger: Array,
    rival: Array,
    discount: Discount | None,
    *,
    binding: bool,
) -> Estimate:
    """By the first of `curves`, with a range that is wide enough for any of them."""
    weighed = [expected(window, curve, challenger, rival) for curve in curves]
    estimates = [Estimate.of(window.label.noun, own, TAIL) for own in weighed]
    fitted = replace(estimates[0], binding=binding)
    if discount:
        discounted = Estimate.of(
            fitted.name, discounted_by(discount, weighed[0]), TAIL, binding=binding
        )
        if discount.is_shown:
            return discounted
        if (
            curves[0].trust == "measured"
        ):  # swaps measure trust loosely, and the test does not depend on it
            estimates.append(discounted)
    unit = abs(fitted.champion)
    low = min(estimate.relative[1] for estimate in estimates)
    high = max(estimate.relative[2] for estimate in estimates)
    return replace(fitted, low=low * unit, high=high * unit)


def discounted_by(discount: Discount, weighed: Weighed) -> Weighed:
    size = abs(weighed.champion)
    lift = weighed.lift
    value = lift.value - discount.share * size
    error = float(np.hypot(lift.error, discount.error * size))
    return weighed._replace(
        challenger=weighed.champion + value, lift=replace(lift, value=value, error=error)
    )
