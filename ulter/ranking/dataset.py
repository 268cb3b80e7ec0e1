"""What a learner trains on: corrected feedback beside prepared features."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import pandas as pd
import scipy.sparse as sp

from ulter.arrays import Array, Salt, Scratch, blocks, centred, combine, runs_of, uniform
from ulter.bias.feedback import Feedback
from ulter.bias.labels import EVIDENCE_HALF
from ulter.logs.candidates import Candidates
from ulter.logs.log import ClickLog
from ulter.ranking.model.inputs import InputReader, Lists
from ulter.ranking.preparation import Preparation
from ulter.ranks import dcg
from ulter.scoring import Input

PREPARATION_CELLS = 4_000_000


def sample_lists(feedback: Feedback, items: int) -> Feedback:
    """About `items` items, in whole queries, and in whole lists if a few queries hold everything."""
    for whole_queries in (True, False):
        if len(feedback) > items * 1.1:
            draw = uniform(
                combine(
                    feedback.unit if whole_queries else np.arange(len(feedback.unit)),
                    Salt.LIST_SAMPLE,
                )
            )
            feedback = feedback.take(
                draw <= np.quantile(draw, items / len(feedback), method="higher")
            )
    return feedback


def sample_queries(feedback: Feedback, share: float, most_items: int) -> Feedback:
    """The same `share` of the queries from any part of a log."""
    return sample_lists(
        feedback.take(uniform(combine(feedback.unit, Salt.LIST_SAMPLE)) <= share), most_items
    )


def of_sampled_queries(log: ClickLog, share: float) -> ClickLog:
    """The impressions that `sample_queries` may keep, so that no others need be summed."""
    kept = (log.queries == 0) | (uniform(combine(log.queries, Salt.LIST_SAMPLE)) <= share)
    return log.select(kept) if kept.any() else log


def preparation_sample(log: ClickLog, feedback: Feedback) -> Feedback:
    return sample_lists(feedback, PREPARATION_CELLS // max(len(log.feature_names), 40))


def lists_of(feedback: Feedback) -> Lists:
    return Lists(feedback.candidate, feedback.offsets, feedback.rank)


@dataclass(frozen=True)
class Dataset:
    """Arrays have one entry, or one row, for each item of `feedback`."""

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
        prepared = self.scratch.empty((len(self.feedback), self.preparation.width), np.float32)
        for items, run in lists_of(self.feedback).runs(self.reader.width):
            prepared[items] = self.preparation.transform(self.reader.of_lists(run))
        return prepared

    def linear_scores(self, coef: Array) -> Array:
        return np.concatenate([self.X[part] @ coef for part in blocks(len(self.X), 50_000)])

    @cached_property
    def pair(self) -> Array:
        """A code from 0 for each item's query and result."""
        return pd.factorize(self.candidates.result_keys(self.feedback.candidate))[0]

    @cached_property
    def confidence(self) -> Array:
        """The weight of each item's corrected relevance. It levels off, so no query drowns the rest."""
        exposure = self.feedback.exposure
        evidence = (
            np.bincount(self.pair, exposure)[self.pair] if self.pooled else exposure * self.copies
        )
        return exposure / (evidence + np.float32(self.half_exposure))

    @cached_property
    def mean_relevance(self) -> float:
        exposure = self.feedback.exposure
        return max(
            float(
                (self.feedback.relevance * exposure).sum(dtype=float) / exposure.sum(dtype=float)
            ),
            0.0,
        )

    def centre(self, values: Array) -> Array:
        """Only differences within a list matter to a ranking."""
        return centred(values, self.feedback.list_of, self.confidence)

    @cached_property
    def target(self) -> Array:
        return self.centre(self.feedback.relevance)

    def gram(self, *columns: Array) -> Array:
        """The weighted products of the features and of these further columns, all centred within lists."""
        offsets, total = self.feedback.offsets, 0
        for run in runs_of(np.diff(offsets), 50_000):
            items, local = (
                slice(offsets[run.start], offsets[run.stop]),
                offsets[run.start : run.stop + 1],
            )
            X = np.column_stack([self.X[items], *(column[items] for column in columns)]).astype(
                float, copy=False
            )
            weight = self.confidence[items].astype(float)
            members = sp.csr_array((weight, np.arange(len(X)), local - local[0]))
            sums = (members @ X) / np.sqrt(np.maximum(members.sum(axis=1), 1e-300))[:, None]
            X *= np.sqrt(weight)[:, None]
            total += X.T @ X - sums.T @ sums
        return np.asarray(total)

    def explained(self, scores: Array) -> Array:
        """By list, its part in the correlation of these scores with corrected relevance."""
        scores = self.centre(scores)
        scale = np.sqrt((self.confidence @ scores**2) * (self.confidence @ self.target**2))
        return np.bincount(self.feedback.list_of, self.confidence * scores * self.target) / max(
            scale, 1e-300
        )

    def dcg(self, scores: Array) -> float:
        """Corrected DCG@10 for an impression."""
        feedback = self.feedback
        return float(
            np.average(
                dcg(scores, feedback.relevance, feedback.offsets), weights=feedback.impressions
            )
        )
