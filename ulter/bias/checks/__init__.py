"""Checks on the assumptions behind a curve. Each reports an effect size, not only a p-value."""

from ulter.bias.checks.clicks import cascade, only_clicked, selection
from ulter.bias.checks.curve import drift, identification, stability
from ulter.bias.checks.effects import LIMITS
from ulter.bias.checks.shuffling import randomness
from ulter.bias.checks.slots import padding, pinned
from ulter.bias.checks.traffic import alike, conversions_alike, same_traffic

__all__ = [
    "LIMITS",
    "alike",
    "cascade",
    "conversions_alike",
    "drift",
    "identification",
    "only_clicked",
    "padding",
    "pinned",
    "randomness",
    "same_traffic",
    "selection",
    "stability",
]
