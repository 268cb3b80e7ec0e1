"""From the effects that a check has measured to its finding."""

from typing import NamedTuple

from ulter.bias.bias import Finding

# The size at which each check blocks promotion. docs/bias.md says what each size measures.
LIMITS = {
    "randomness": 0.15,
    "traffic": 0.25,
    "conversion": 0.5,
    "stability": 0.25,
    "cascade": 0.5,
    "pinned": 0.5,
    "padding": 0.005,
    "selection": 0.1,
    "identification": 0.25,
    "drift": 0.35,
}
CHANCE = 1e-3  # a finding counts as real below this p-value: a false alarm in about three years of nights


class Effect(NamedTuple):
    """A departure from what a check expects, and the chance of seeing one so large if nothing is wrong."""

    size: float
    chance: float  # its p-value
    where: str = ""  # what it was seen in

    @classmethod
    def exact(cls, size: float, *, matters: bool) -> "Effect":
        """One that is no matter of chance."""
        return cls(size, float(not matters))


def finding(name: str, effects: list[Effect], fine: str, wrong: str) -> Finding:
    """The largest effect that is beyond chance, allowing for how many were looked at (Bonferroni)."""
    real = [effect for effect in effects if effect.chance * len(effects) < CHANCE]
    size, _, where = max(real or effects, default=Effect(0.0, 1.0))
    message = wrong.format(where) if real else fine
    return Finding(name, float(size), LIMITS[name], bool(real), message)
