"""State: all of one model's signals, and how events reach them."""

from functools import cached_property
from typing import cast

from ulter.arrays import Array
from ulter.scoring import Lists, StoredState
from ulter.state.correction import Correction, Showings, StoredCorrection
from ulter.state.memory import Memory
from ulter.state.signal import Signal

# Every new model gets each of these. They add to a score in this order.
SIGNALS: list[type[Signal]] = [
    Memory,
]


class State:
    """It changes with every `update`. A model holds only a stored copy, which never does.

    Args:
        by_query: whether the model was trained with queries. If not, it takes no notice of them.
    """

    def __init__(self, signals: list[Signal], correction: StoredCorrection, by_query: bool) -> None:
        self.signals = signals
        self.by_query = by_query
        self._correction = correction

    @classmethod
    def new(
        cls, correction: Correction, memory_settings: dict[str, float], by_query: bool
    ) -> "State":
        signals = [kind(kind.settings_beside(memory_settings)) for kind in SIGNALS]
        return cls(signals, correction.to_dict(), by_query)

    @cached_property
    def correction(self) -> Correction:
        return Correction.from_dict(self._correction)

    def emptied(self) -> "State":
        """With the same settings, and no events."""
        return State(
            [type(signal)(signal.settings) for signal in self.signals],
            self._correction,
            self.by_query,
        )

    def fading_in(self, half_life_days: float | None) -> "State":
        """With no events, and with another half-life for memory."""
        memory = self.signals[0].settings | {"half_life_days": half_life_days or 0.0}
        signals = [type(signal)(signal.settings_beside(memory)) for signal in self.signals]
        return State(signals, self._correction, self.by_query)

    def update(self, showings: Showings) -> None:
        for signal in self.signals:
            self.update_signal(signal, showings)

    def update_signal(self, signal: Signal, showings: Showings) -> None:
        signal.update(showings if self.by_query else showings._replace(query=0 * showings.query))

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        """By signal, what it adds to the prior's `scores`."""
        parts = {}
        for signal in self.signals:
            parts[signal.name] = signal.read(lists, scores)
            scores = scores + parts[signal.name]
        return parts

    def to_dict(self) -> StoredState:
        signals = {signal.name: signal.to_dict() for signal in self.signals}
        return StoredState(
            signals=signals, correction=dict(self._correction), by_query=self.by_query
        )

    @classmethod
    def from_dict(cls, stored: StoredState) -> "State":
        kinds = {kind.name: kind for kind in SIGNALS}
        signals = [kinds[name].from_dict(signal) for name, signal in stored["signals"].items()]
        return cls(signals, cast(StoredCorrection, stored["correction"]), stored["by_query"])
