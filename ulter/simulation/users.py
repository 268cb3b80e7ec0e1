"""Simulated users, whose true behaviour is known. They share no arithmetic with the estimators."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ulter.arrays import Array
from ulter.errors import SettingsError


@dataclass(frozen=True)
class Users:
    """How people look at a list and click.

    Attributes:
        eta: position k is examined with probability (1 / k) ** eta.
        curve: any other shape, from the top down; its last value continues.
        noise: the chance of a click on an examined, irrelevant result.
        trust: use the trust bias of Vardasbi, Oosterhuis and de Rijke (CIKM 2020) in place of noise.
        cascade: the chance of leaving after a click.
        conversion: the chance that a click on a relevant result converts.
    """

    eta: float = 1.0
    curve: Sequence[float] | None = None
    noise: float = 0.1
    trust: bool = False
    cascade: float = 0.0
    conversion: float = 0.0

    def __post_init__(self) -> None:
        chances = [self.noise, self.cascade, self.conversion]
        if self.curve is not None:
            chances.extend(self.curve)
        if self.eta < 0 or not all(0 <= chance <= 1 for chance in chances):
            raise SettingsError("eta cannot be negative, and a probability is between 0 and 1.")

    def examination(self, position: Array) -> Array:
        """The chance that each position is looked at."""
        if self.curve is None:
            return (1.0 / position) ** self.eta
        place = np.minimum(position, len(self.curve)) - 1
        return np.asarray(self.curve)[place]

    def click_chance(self, position: Array, relevance: Array | float) -> Array:
        """For a result that is relevant with probability `relevance`, before any cascade."""
        if self.trust:
            if_relevant = 0.98 - (np.minimum(position, 20) - 1) / 100
            if_not = 0.65 / position
        else:
            if_relevant = np.ones(np.shape(position))
            if_not = np.full(np.shape(position), self.noise)
        return self.examination(position) * (relevance * if_relevant + (1 - relevance) * if_not)

    def propensity(self, position: Array) -> Array:
        """What a calibration should find: alpha, scaled to 1 at the top."""
        alpha = self.click_chance(position, 1.0) - self.click_chance(position, 0.0)
        top = np.ones(1, int)
        return alpha / (self.click_chance(top, 1.0) - self.click_chance(top, 0.0))

    def browse(
        self, position: Array, relevance: Array, first_row: Array, rng: np.random.Generator
    ) -> tuple[Array, Array]:
        """Clicks and conversions. `first_row` gives, for each row, where its impression begins."""
        relevant = rng.random(len(position)) < relevance
        click = rng.random(len(position)) < self.click_chance(position, relevant)
        if self.cascade:
            leaves = click & (rng.random(len(position)) < self.cascade)
            left_before: Array = np.cumsum(leaves) - leaves
            click &= left_before == left_before[first_row]
        return click, click & relevant & (rng.random(len(position)) < self.conversion)
