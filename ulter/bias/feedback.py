"""Clicks to corrected feedback. Training, tuning and the gate all start here."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from ulter.arrays import Array, offsets_of, ranges
from ulter.bias.label import Label
from ulter.logs.log import ClickLog

if TYPE_CHECKING:
    from ulter.bias.bias import Bias

CLICK, CONVERSION = 1, 2  # places in (1, click, conversion)


class Signal(NamedTuple):
    """One part of the label: P(column is 1) = alpha x relevance + beta, by (layout, position)."""

    share: float
    column: int
    alpha: Array
    beta: Array


def signals(log: ClickLog, bias: "Bias", label: Label, *, draws: bool = False) -> list[Signal]:
    """With `draws`, the tables gain a first axis."""
    label.require_in(log)
    alpha, beta = bias.at(np.arange(log.positions[-1] + 1), draws=draws)
    # A conversion needs the result to be seen, but owes nothing to trust. It follows the clicks of a
    # result so good that it is always clicked at the top.
    seen = alpha * np.maximum(1 - beta[..., :1], 0.05) + beta
    parts = [
        Signal(label.click, CLICK, alpha, beta),
        Signal(label.conversion, CONVERSION, seen / seen[..., :1], 0 * beta),
    ]
    return [part for part in parts if part.share > 0]


@dataclass(frozen=True)
class Feedback:
    """Sums for each item, list by list. A result that was never shown is not here at all.

    Attributes:
        exposure: the sum of alpha over an item's showings.
        relevance: (labels - sum of beta) / exposure, which is unbiased.
        depth: the mean log position of those showings.
        rank: their mean place in the ranker's own order, from 1; NaN if no showing recorded it.
        weights: for each clipping threshold, the sum of (label - beta) / max(propensity, threshold).
        impressions, unit: for each list, its traffic, and a hash of its query (or of the list).
    """

    candidate: Array
    labels: Array
    exposure: Array
    relevance: Array
    depth: Array
    rank: Array
    weights: dict[float, Array]
    offsets: Array
    impressions: Array
    unit: Array

    def __len__(self) -> int:
        return len(self.candidate)

    @cached_property
    def list_of(self) -> Array:
        return np.repeat(np.arange(len(self.unit), dtype=np.int32), np.diff(self.offsets))

    def items_of(self, lists: Array) -> Array:
        return ranges(self.offsets[:-1][lists], np.diff(self.offsets)[lists])

    def take(self, lists: Array) -> "Feedback":
        items = self.items_of(lists)
        return Feedback(
            self.candidate[items],
            self.labels[items],
            self.exposure[items],
            self.relevance[items],
            self.depth[items],
            self.rank[items],
            {clip: weight[items] for clip, weight in self.weights.items()},
            offsets_of(np.diff(self.offsets)[lists]),
            self.impressions[lists],
            self.unit[lists],
        )

    @classmethod
    def join(cls, parts: Sequence["Feedback"]) -> "Feedback":
        def joined(name: str) -> Array:
            return np.concatenate([getattr(part, name) for part in parts])

        return cls(
            joined("candidate"),
            joined("labels"),
            joined("exposure"),
            joined("relevance"),
            joined("depth"),
            joined("rank"),
            {clip: np.concatenate([part.weights[clip] for part in parts]) for clip in parts[0].weights},
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            joined("impressions"),
            joined("unit"),
        )


def correct(log: ClickLog, bias: "Bias", label: Label, weight: Array, clips: Sequence[float]) -> Feedback:
    items, layout = log.items, bias.layout_of(log)
    impressions = np.bincount(log["list"], weight)[items.lists]
    traffic = np.repeat(impressions.astype(np.float32), np.diff(items.offsets))
    columns = log.scratch.empty((4 + len(clips), len(items.candidate)), np.float32)
    columns[:] = 0
    (labels, exposure, relevance, depth), weights = columns[:4], dict(zip(clips, columns[4:], strict=True))
    for signal in signals(log, bias, label):
        tables = np.zeros((*signal.alpha.shape, 5 + len(clips), 3))
        tables[..., 0, 0], tables[..., 1, 0], tables[..., 2, 0] = 1, signal.alpha, signal.beta
        tables[..., 3, signal.column] = 1
        tables[..., 4, 0] = np.log(np.maximum(np.arange(tables.shape[1]), 1))
        for table, clip in enumerate(clips, 5):
            propensity = np.maximum(signal.alpha, clip)
            tables[..., table, 0], tables[..., table, signal.column] = (-signal.beta / propensity, 1 / propensity)
        shown, examined, trusted, positive, sunk, *weighted = log.sum_by_item(tables, layout, weight).T
        labels += signal.share * positive
        exposure += signal.share * examined
        relevance += signal.share * (positive - trusted) / np.maximum(examined, 1e-30)
        depth[:] = sunk / shown
        # Where an explore slot shows a result only sometimes, its propensity is the policy's: the
        # chance of being examined in any one impression of its list.
        rare = np.flatnonzero(shown < traffic * (1 - 1e-4))
        for clip, by_position in zip(clips, weighted, strict=True):
            by_position[rare] = (positive[rare] - trusted[rare]) / np.maximum(
                examined[rare] / traffic[rare], max(clip, 1e-30)
            )
            weights[clip] += signal.share * by_position
    unit = log.candidates.query[items.candidate[items.offsets[:-1]]]
    unit = np.where(unit > 0, unit, log.list_keys[items.lists])
    rank = log.mean_logged_rank(weight)
    return Feedback(
        items.candidate, labels, exposure, relevance, depth, rank, weights, items.offsets, impressions, unit
    )
