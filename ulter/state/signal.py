"""Signal: one kind of state. docs/development.md adds one."""

import base64
from abc import ABC, abstractmethod
from typing import ClassVar, Self

import numpy as np

from ulter.arrays import Array
from ulter.scoring import Lists, StoredSignal, stored_sums
from ulter.state.correction import Showings
from ulter.state.fading import FadingSums

MOST_KEYS = 500_000  # 11 MB when stored


class Signal(ABC):
    """Fading sums of clicks and exposure by some key, and what they add to a score.

    Because a signal only adds up, its events may come in any order, and one that was wrong can be taken back.

    Args:
        settings: numbers that training has chosen. A half_life_days of 0 means that nothing fades.
    """

    name: ClassVar[str]  # in a stored model, and in an explanation

    def __init__(self, settings: dict[str, float]) -> None:
        self.settings = settings
        self.sums = FadingSums(2, self.half_life_days)

    @classmethod
    def settings_beside(cls, memory: dict[str, float]) -> dict[str, float]:
        """Its settings in a new model, given those that tuning has chosen for memory."""
        return memory

    @abstractmethod
    def keys(self, query: Array, doc: Array) -> Array:
        """What it sums by, from hashes of the ids."""

    @abstractmethod
    def read(self, lists: Lists, scores: Array) -> Array:
        """What to add to each row's score, in units of relevance. `scores` are those so far."""

    @property
    def half_life_days(self) -> float | None:
        return self.settings["half_life_days"] or None

    def update(self, showings: Showings) -> None:
        values = np.column_stack([showings.clicks, showings.exposure])
        self.sums.add(self.keys(showings.query, showings.doc), values, showings.time)
        if len(self.sums) > 2 * MOST_KEYS:
            self.sums.keep_only(*self._best_known())

    def _best_known(self) -> tuple[Array, Array]:
        """The keys with the most exposure, up to the cap and in rising order, and their sums."""
        keys, sums = self.sums.items()
        kept = np.flatnonzero(sums[:, 1] > 0)
        if len(kept) > MOST_KEYS:
            kept = np.sort(kept[np.argpartition(-sums[kept, 1], MOST_KEYS)[:MOST_KEYS]])
        return keys[kept], sums[kept]

    def to_dict(self) -> StoredSignal:
        keys, sums = self._best_known()
        return StoredSignal(
            settings=self.settings,
            time=self.sums.latest,
            keys=encoded(keys, "<u8"),
            sums=encoded(sums, "<f4"),
        )

    @classmethod
    def from_dict(cls, stored: StoredSignal) -> Self:
        signal = cls(stored["settings"])
        keys, sums = stored_sums(stored)
        signal.sums.add(keys, sums, np.full(len(keys), stored["time"] or 0))
        return signal


def encoded(values: Array, kind: str) -> str:
    return base64.b64encode(values.astype(kind).tobytes()).decode()
