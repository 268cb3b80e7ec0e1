"""Clicks to corrected feedback. Training, tuning and the gate all start here."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import DTypeLike

from ulter.arrays import TINY, Array, offsets_of, ranges, runs_of
from ulter.bias.evidence import evidence_scale
from ulter.bias.label import Label
from ulter.logs.log import ClickLog
from ulter.tally import Tally

ITEMS_AT_A_TIME = 2_000_000  # whose tally takes a few hundred MB
# However much of the top's click rate is trust, some is left to relevance.
LEAST_TOP_RELEVANCE = 0.05
# The share of its list's impressions that shows an ordinary result, less rounding.
NEARLY_ALWAYS = 1 - 1e-4


class ClickModel(Protocol):
    """What correcting clicks needs from a `Bias`."""

    def at(self, positions: Array, *, draws: bool = False) -> tuple[Array, Array]:
        """Alpha and beta at these positions, for each layout."""

    def tally(self, log: ClickLog, weight: Array) -> Tally:
        """The log's sums, in cells that the model tells apart."""


class Response(NamedTuple):
    """One outcome of a label: P(outcome) = attention x (alpha x relevance + beta).

    The tables are (layouts, deepest position + 1).
    """

    outcome: str
    worth: float
    alpha: Array
    beta: Array


def responses(
    log: ClickLog, bias: ClickModel, label: Label, *, draws: bool = False
) -> list[Response]:
    """How each outcome of the label depends on position in this log. With `draws`, the tables gain a first axis."""
    label.require_in(log)
    return response_tables(bias, label, log.positions[-1], draws=draws)


def response_tables(
    bias: ClickModel, label: Label, deepest: int, *, draws: bool = False
) -> list[Response]:
    """`responses` for the positions down to `deepest`, where there is no log."""
    alpha, beta = bias.at(np.arange(deepest + 1), draws=draws)
    # A conversion needs the result to be seen, but owes nothing to trust. It follows the clicks of a
    # result so good that it is always clicked at the top.
    seen = alpha * np.maximum(1 - beta[..., :1], LEAST_TOP_RELEVANCE) + beta
    tables = {"click": (alpha, beta), "conversion": (seen / seen[..., :1], 0 * beta)}
    tables["value"] = tables["conversion"]
    return [Response(outcome, worth, *tables[outcome]) for outcome, worth in label.parts.items()]


def item_columns(
    log: ClickLog,
    bias: ClickModel,
    weight: Array,
    summarise: Callable[[ClickLog, Tally], Sequence[Array]],
    dtype: DTypeLike = np.float64,
) -> Array:
    """(columns, items): what `summarise` makes of the log's tally, taken some whole lists at a time."""
    offsets = log.items.offsets
    columns = np.zeros(0)
    runs = runs_of(np.diff(offsets), ITEMS_AT_A_TIME)
    for run in runs:
        part = log
        part_weight = weight
        if len(runs) > 1:
            in_run = (log.lists >= run.start) & (log.lists < run.stop)
            part = log.select(in_run)
            part_weight = weight[in_run]
        sums = summarise(part, bias.tally(part, part_weight))
        if run.start == 0:
            columns = log.scratch.empty((len(sums), offsets[-1]), dtype)
        columns[:, offsets[run.start] : offsets[run.stop]] = sums
    return columns


@dataclass(frozen=True)
class Feedback:
    """Sums for each item, list by list. A result that was never shown is not here at all.

    Every showing counts by its impression's weight. A sampled log's weights are scaled by `evidence_scale`,
    so a sum never claims more clicks than the log is worth.

    Attributes:
        labels: the sum of the label over an item's showings.
        exposure: the sum of alpha over them.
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
        """The number of each item's list."""
        return np.repeat(np.arange(len(self.unit), dtype=np.int32), np.diff(self.offsets))

    def items_of(self, lists: Array) -> Array:
        """The indices of the items of these lists."""
        starts = self.offsets[:-1]
        lengths = np.diff(self.offsets)
        return ranges(starts[lists], lengths[lists])

    def take(self, lists: Array) -> "Feedback":
        """Only these lists."""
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
        """The lists of several parts, one after another."""

        def joined(name: str) -> Array:
            return np.concatenate([getattr(part, name) for part in parts])

        return cls(
            joined("candidate"),
            joined("labels"),
            joined("exposure"),
            joined("relevance"),
            joined("depth"),
            joined("rank"),
            {
                clip: np.concatenate([part.weights[clip] for part in parts])
                for clip in parts[0].weights
            },
            offsets_of(np.concatenate([np.diff(part.offsets) for part in parts])),
            joined("impressions"),
            joined("unit"),
        )


def evidence_weight(log: ClickLog, fading: Array | None) -> Array:
    """How much each impression counts. A sampled log has one scale for every selection, so that sums can be added."""
    weight = log.weights if fading is None else log.weights * fading
    if log.is_sampled:
        whole = log.whole
        weight = weight * evidence_scale(whole.weights, whole["clicks"])
    return weight


def correct(
    log: ClickLog, bias: ClickModel, label: Label, fading: Array | None, clips: Sequence[float]
) -> Feedback:
    """The affine correction of Vardasbi, Oosterhuis and de Rijke (CIKM 2020); `Feedback` has the formulas."""
    weight = evidence_weight(log, fading)
    summarise = partial(_corrected_sums, parts=responses(log, bias, label), clips=clips)
    columns = item_columns(log, bias, weight, summarise, np.float32)
    labels, exposure, relevance, depth, rank = columns[:5]
    clipped = columns[5:]
    items = log.items
    query = log.candidates.query[items.candidate[items.offsets[:-1]]]
    return Feedback(
        items.candidate,
        labels,
        exposure,
        relevance,
        depth,
        rank,
        weights=dict(zip(clips, clipped, strict=True)),
        offsets=items.offsets,
        impressions=np.bincount(log.lists, weight),
        unit=np.where(query > 0, query, items.list_key),
    )


def _corrected_sums(
    log: ClickLog, tally: Tally, parts: list[Response], clips: Sequence[float]
) -> list[Array]:
    """By item: labels, exposure, relevance, depth, rank, and the weights for each clip."""
    shown = tally.by_item(tally.shown)
    list_traffic = np.bincount(log.lists, tally.weight)
    traffic = np.repeat(list_traffic, np.diff(log.items.offsets))
    explored = np.flatnonzero(shown < NEARLY_ALWAYS * traffic)
    labels, exposure, relevance = np.zeros((3, len(shown)))
    clipped = np.zeros((len(clips), len(shown)))
    for part in parts:
        hits = getattr(tally, part.outcome)
        alpha = tally.at(part.alpha)
        earned = hits - tally.shown * tally.at(part.beta)
        item_earned = tally.by_item(earned)
        examined = tally.by_item(tally.shown * alpha)
        labels += part.worth * tally.by_item(hits)
        exposure += part.worth * examined
        relevance += part.worth * item_earned / np.maximum(examined, TINY)
        for clip, total in zip(clips, clipped, strict=True):
            weighted = tally.by_item(earned / np.maximum(alpha, max(clip, TINY)))
            # Where an explore slot shows a result only sometimes, its propensity is the policy's: the chance
            # of being examined in any one impression of its list (Oosterhuis and de Rijke, SIGIR 2020).
            propensity = examined[explored] / traffic[explored]
            weighted[explored] = item_earned[explored] / np.maximum(propensity, max(clip, TINY))
            total += part.worth * weighted
    log_position = np.log(tally.position, dtype=float)
    depth = tally.by_item(tally.shown * log_position) / shown
    return [labels, exposure, relevance, depth, tally.mean_logged_rank(), *clipped]
