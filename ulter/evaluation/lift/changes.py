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
    """The window's label for one impression, where each rank is worth as much as people look at it.

    The two orders are given by their `Window.ranks`.
    """
    curves = bias.at(window.slots)
    alpha = curves.alpha[0] * is_shown(window)
    beta = curves.beta[0] * is_shown(window)
    reach = bias.reach(window.slots)

    # What the rival earns today: by relevance, and then the clicks that trust alone gives.
    attention = window.placed_at(rival, alpha * reach)
    today = window.worth(attention, bias) / window.list_traffic.sum()
    trusted_by_length = np.cumsum(beta * reach)
    trusted = trusted_by_length[window.log["length"] - 1]
    today = float(today + window.label.click * np.average(trusted, weights=window.weight))

    by_rank = alpha * bias.worth_of_a_click(window.slots)
    before = window.placed_at(rival, by_rank)
    after = window.placed_at(challenger, by_rank)
    weighed = window.weigh(before, after, bias)
    return weighed._replace(champion=today, challenger=today + weighed.lift.value)


def is_shown(window: Window) -> Array:
    """For each rank, whether any page shows it. An explore slot adds ranks that lie below every page."""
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
    """The change in the window's label by the first of `curves`, with a range that is wide enough for any of them."""
    weighed = [expected(window, curve, challenger, rival) for curve in curves]
    estimates = [Estimate.of(window.label.noun, own, TAIL) for own in weighed]
    fitted = replace(estimates[0], binding=binding)
    if discount:
        discounted = Estimate.of(
            fitted.name, discounted_by(discount, weighed[0]), TAIL, binding=binding
        )
        if discount.is_shown:
            return discounted
        # Swaps measure trust loosely, and the test does not depend on it.
        if curves[0].trust == "measured":
            estimates.append(discounted)
    unit = abs(fitted.champion)
    low = min(estimate.relative[1] for estimate in estimates)
    high = max(estimate.relative[2] for estimate in estimates)
    return replace(fitted, low=low * unit, high=high * unit)


def discounted_by(discount: Discount, weighed: Weighed) -> Weighed:
    """The same comparison with the discount taken off its lift, and the discount's error added."""
    size = abs(weighed.champion)
    lift = weighed.lift
    value = lift.value - discount.share * size
    error = float(np.hypot(lift.error, discount.error * size))
    return weighed._replace(
        challenger=weighed.champion + value, lift=replace(lift, value=value, error=error)
    )
