"""Tastes: which personal signals a model reads, and how much each one counts. That says nothing about any person."""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.bias.bias import Bias, extend
from ulter.scoring import StoredTastes, stored_effects
from ulter.sources.schema import DAY
from ulter.state.personal.history import History
from ulter.state.personal.inputs import (
    BINS,
    KEPT_DAYS,
    OF_CATEGORY,
    OF_NUMBER,
    Scales,
    personal_inputs,
)
from ulter.state.personal.visits import DEEPEST_POSITION, Fields, Traits, text_code

WHOSE = ("this visitor", "this session")
DEEDS = ("has passed this result over", "has clicked this result", "has bought this result")


class PersonalSignal(NamedTuple):
    """Some inputs that are kept or left out together. `feature` is None for those about the result itself."""

    name: str
    feature: str | None
    columns: range


class Tastes:
    """Makes the personal inputs that a model's stored tastes ask for."""

    def __init__(self, stored: StoredTastes, bias: Bias) -> None:
        self.stored = stored
        self.fields = Fields(tuple(stored["categories"].items()), tuple(stored["numbers"]))
        self.layout_column = bias.by
        positions = np.arange(DEEPEST_POSITION + 1)
        rate = extend(bias.positions, bias.rate, positions) * bias.reach(positions)
        rate[:, 0] = 0
        docs, log_appeal = stored_effects(stored["appeal"])
        self._scales = Scales(
            layouts=np.array(list(map(text_code, bias.layouts)), np.uint32),
            rate=np.ascontiguousarray(rate, float),
            value_columns=np.cumsum([0, *stored["categories"].values()]),
            edges=np.array(list(stored["numbers"].values()), np.float32).reshape(-1, BINS - 1),
            docs=docs.astype(np.uint32),
            appeal=np.exp(log_appeal),
            span=KEPT_DAYS * DAY,
        )

        self.signals = _signals(self.fields)
        columns = {signal.name: signal.columns for signal in self.signals}
        self.width = self.signals[-1].columns.stop
        self._weights = np.zeros((self.width, len(stored["weights"])))
        for index, (name, weights) in enumerate(stored["weights"].items()):
            self._weights[columns[name], index] = weights

    def inputs(
        self, history: History, pages: Array, traits: Traits, days: int = KEPT_DAYS
    ) -> Array:
        """(results, width), for the results of these pages. Only the last so many `days` before each page count."""
        scales = self._scales._replace(span=min(days, KEPT_DAYS) * DAY)
        inputs = personal_inputs(history.rings, scales, pages, *traits)
        return np.asarray(inputs).reshape(len(traits.doc), self.width)

    def effects(self, inputs: Array) -> Array:
        """(results, the signals that have weights), as `Lists.personal` takes them."""
        return np.asarray(inputs @ self._weights)


def _signals(fields: Fields) -> list[PersonalSignal]:
    """In the order of `personal_inputs`. An explanation shows their names."""
    sizes = [(name, OF_CATEGORY) for name, _ in fields.categories]
    sizes += [(name, OF_NUMBER) for name in fields.numbers]
    signals = []
    start = 0
    for whose in WHOSE:
        about_the_result = [(f"{whose} {deed}", None, 1) for deed in DEEDS]
        about_features = [(f"{whose}'s taste in {name}", name, size) for name, size in sizes]
        for name, feature, size in [*about_the_result, *about_features]:
            signals.append(PersonalSignal(name, feature, range(start, start + size)))
            start += size
    return signals
