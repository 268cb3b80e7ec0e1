"""What a learner trains on: corrected feedback beside prepared features."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import scipy.sparse as sp

from ulter.arrays import Array, Scratch, blocks, centred, combine, runs_of, uniform
from ulter.bias.feedback import Feedback
from ulter.logs.candidates import Candidates
from ulter.ranking.preparation import Preparation, input_matrix
from ulter.ranks import dcg

EVIDENCE_HALF = 1.5  # the expected clicks at which an item's relevance counts half


def sample_lists(feedback: Feedback, items: int) -> Feedback:
    """About `items` items, in whole queries, and in whole lists if a few queries hold everything."""
    for whole_queries in (True, False):
        if len(feedback) > items * 1.1:
            draw = uniform(combine(feedback.unit if whole_queries else np.arange(len(feedback.unit)), 4))
            feedback = feedback.take(draw <= np.quantile(draw, items / len(feedback), method="higher"))
    return feedback


@dataclass(frozen=True)
class Dataset:
    feedback: Feedback
    candidates: Candidates
    preparation: Preparation
    scratch: Scratch
    half_exposure: float
    copies: int = 1  # how many times each list appears, with a share of its traffic

    def with_feedback(self, feedback: Feedback) -> "Dataset":
        return self if feedback is self.feedback else replace(self, feedback=feedback)

    def take(self, lists: Array) -> "Dataset":
        part = replace(self, feedback=self.feedback.take(lists))
        vars(part)["X"] = self.X[self.feedback.items_of(lists)]
        return part

    def raw(self, items: slice = slice(None)) -> Array:
        features = self.candidates.features[self.feedback.candidate[items]]
        return input_matrix(self.preparation.inputs, self.candidates.names, features)

    @cached_property
    def X(self) -> Array:
        """One row for each item; memory-mapped when it is large."""
        prepared = self.scratch.empty((len(self.feedback), self.preparation.width), np.float32)
        for part in blocks(len(prepared), 50_000):
            prepared[part] = self.preparation.transform(self.raw(part))
        return prepared

    @cached_property
    def confidence(self) -> Array:
        """The weight of each item's corrected relevance. It levels off, so no query drowns the rest."""
        return self.feedback.exposure / (self.feedback.exposure * self.copies + np.float32(self.half_exposure))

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
            items, local = slice(offsets[run.start], offsets[run.stop]), offsets[run.start : run.stop + 1]
            X = np.column_stack([self.X[items], *(column[items] for column in columns)]).astype(float, copy=False)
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
        return np.bincount(self.feedback.list_of, self.confidence * scores * self.target) / max(scale, 1e-300)

    def dcg(self, scores: Array) -> float:
        """Corrected DCG@10 for an impression."""
        feedback = self.feedback
        return float(np.average(dcg(scores, feedback.relevance, feedback.offsets), weights=feedback.impressions))
