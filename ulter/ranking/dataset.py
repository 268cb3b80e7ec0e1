"""What a learner trains on: corrected feedback beside prepared features."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ulter.arrays import Array, Salt, Scratch, blocks, centred, combine, runs_of, uniform
from ulter.bias.feedback import Feedback
from ulter.bias.labels import EVIDENCE_HALF
from ulter.budget import CELL_BUDGET
from ulter.logs.candidates import Candidates
from ulter.logs.log import ClickLog
from ulter.ranking.model.inputs import InputReader, LoggedLists
from ulter.ranking.preparation import Preparation
from ulter.ranks import dcg
from ulter.scoring import Input

PREPARATION_CELLS = CELL_BUDGET // 10


def _sampling_draw(unit: Array) -> Array:
    """A number from 0 to 1 for each query or list, which is the same in every sample."""
    return uniform(combine(unit, Salt.LIST_SAMPLE))


def sample_lists(feedback: Feedback, items: int) -> Feedback:
    """About `items` items, in whole queries, and in whole lists if a few queries hold everything."""
    for key in ("query", "list"):
        if len(feedback) <= items * 1.1:
            break
        unit = feedback.unit if key == "query" else np.arange(len(feedback.unit))
        draw = _sampling_draw(unit)
        highest = np.quantile(draw, items / len(feedback), method="higher")
        feedback = feedback.take(draw <= highest)
    return feedback


def sample_queries(feedback: Feedback, share: float, most_items: int) -> Feedback:
    """The same `share` of the queries from any part of a log."""
    kept = _sampling_draw(feedback.unit) <= share
    return sample_lists(feedback.take(kept), most_items)


def of_sampled_queries(log: ClickLog, share: float) -> ClickLog:
    """The impressions that `sample_queries` may keep, so that no others need be summed."""
    kept = (log.queries == 0) | (_sampling_draw(log.queries) <= share)
    return log.select(kept) if kept.any() else log


def preparation_sample(log: ClickLog, feedback: Feedback) -> Feedback:
    """Enough of the lists to tell each feature's distribution."""
    return sample_lists(feedback, PREPARATION_CELLS // max(len(log.feature_names), 40))


def lists_of(feedback: Feedback) -> LoggedLists:
    return LoggedLists(feedback.candidate, feedback.offsets, feedback.rank)


@dataclass(frozen=True)
class Dataset:
    """What a learner trains on. Arrays have one entry, or one row, for each item of `feedback`."""

    feedback: Feedback
    reader: InputReader
    preparation: Preparation
    scratch: Scratch
    half_exposure: float  # the exposure at which relevance counts half
    copies: int = 1  # how many times each list appears, with a share of its traffic
    pooled: bool = False  # whether the items of one query and result share one weight

    @classmethod
    def of(
        cls,
        log: ClickLog,
        feedback: Feedback,
        inputs: list[Input],
        kind: str,
        *,
        pooled: bool = False,
    ) -> "Dataset":
        """Fit a preparation of this `kind` to a sample of the lists."""
        reader = InputReader(inputs, log.candidates)
        sample = preparation_sample(log, feedback)
        rows = np.unique(sample.candidate, return_index=True)[1]
        preparation = Preparation.fit(inputs, reader.of_lists(lists_of(sample))[rows], kind)
        rate = feedback.labels.sum(dtype=float) / feedback.exposure.sum(dtype=float)
        return cls(feedback, reader, preparation, log.scratch, EVIDENCE_HALF / rate, pooled=pooled)

    @property
    def candidates(self) -> Candidates:
        return self.reader.candidates

    def with_feedback(self, feedback: Feedback) -> "Dataset":
        return self if feedback is self.feedback else replace(self, feedback=feedback)

    def take(self, lists: Array) -> "Dataset":
        part = replace(self, feedback=self.feedback.take(lists))
        vars(part)["X"] = self.X[self.feedback.items_of(lists)]
        return part

    def relabelled(self, feedback: Feedback) -> "Dataset":
        """The same items with other relevance."""
        other = replace(self, feedback=feedback)
        vars(other)["X"] = self.X
        return other

    def raw(self) -> Array:
        """(items, inputs), as trees read them."""
        return self.reader.of_lists(lists_of(self.feedback))

    @cached_property
    def X(self) -> Array:
        """(items, prepared columns); memory-mapped when it is large."""
        shape = (len(self.feedback), self.preparation.width)
        prepared = self.scratch.empty(shape, np.float32)
        for items, run in lists_of(self.feedback).runs(self.reader.width):
            prepared[items] = self.preparation.transform(self.reader.of_lists(run))
        return prepared

    def linear_scores(self, coef: Array) -> Array:
        parts = blocks(len(self.X), 50_000)
        return np.concatenate([self.X[part] @ coef for part in parts])

    @cached_property
    def pair(self) -> Array:
        """A code from 0 for each item's query and result."""
        return pd.factorize(self.candidates.memory_keys(self.feedback.candidate))[0]

    @cached_property
    def confidence(self) -> Array:
        """The weight of each item's corrected relevance. It levels off, so no query drowns the rest."""
        exposure = self.feedback.exposure
        if self.pooled:
            pair_exposure = np.bincount(self.pair, exposure)
            evidence = pair_exposure[self.pair]
        else:
            evidence = exposure * self.copies
        return exposure / (evidence + np.float32(self.half_exposure))

    @cached_property
    def mean_relevance(self) -> float:
        exposure = self.feedback.exposure
        total = (self.feedback.relevance * exposure).sum(dtype=float)
        return max(float(total / exposure.sum(dtype=float)), 0.0)

    def centre(self, values: Array) -> Array:
        """Only differences within a list matter to a ranking."""
        return centred(values, self.feedback.list_of, self.confidence)

    @cached_property
    def target(self) -> Array:
        """What learners fit: each item's corrected relevance, less its list's mean."""
        return self.centre(self.feedback.relevance)

    def gram(self, *columns: Array) -> Array:
        """The weighted products of the features and of these further columns, all centred within lists."""
        offsets = self.feedback.offsets
        total = 0
        for run in runs_of(np.diff(offsets), 50_000):
            items = slice(offsets[run.start], offsets[run.stop])
            local = offsets[run.start : run.stop + 1]
            further = [column[items] for column in columns]
            X = np.column_stack([self.X[items], *further]).astype(float, copy=False)
            weight = self.confidence[items].astype(float)
            members = sp.csr_array((weight, np.arange(len(X)), local - local[0]))
            list_weight = np.maximum(members.sum(axis=1), 1e-300)
            sums = (members @ X) / np.sqrt(list_weight)[:, None]
            X *= np.sqrt(weight)[:, None]
            total += X.T @ X - sums.T @ sums
        return np.asarray(total)

    def explained(self, scores: Array) -> Array:
        """By list, its part in the correlation of these scores with corrected relevance."""
        scores = self.centre(scores)
        score_squares = self.confidence @ scores**2
        target_squares = self.confidence @ self.target**2
        scale = max(np.sqrt(score_squares * target_squares), 1e-300)
        products = self.confidence * scores * self.target
        return np.bincount(self.feedback.list_of, products) / scale

    def dcg(self, scores: Array) -> float:
        """Corrected DCG@10 for an impression."""
        feedback = self.feedback
        by_list = dcg(scores, feedback.relevance, feedback.offsets)
        return float(np.average(by_list, weights=feedback.impressions))
