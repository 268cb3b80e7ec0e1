"""A form's inputs, read from features as a log stores them. `FormScorer.inputs` does the same from a frame."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array, offsets_of, runs_of
from ulter.budget import CELL_BUDGET
from ulter.logs.candidates import Candidates
from ulter.ranking.model.compiled import list_ranks
from ulter.scoring import SEPARATOR, Input, levels_of, members
from ulter.sources.schema import normalise

MOST_LEVELS = (
    32  # of one category that get an input each, which trees can split on; the rest get `effects`
)
FEWEST_OF_A_LEVEL = 3
RUN_CELLS = CELL_BUDGET // 20


class Lists(NamedTuple):
    """Some results, list by list."""

    candidate: Array  # (items,)
    offsets: Array  # (lists + 1,)
    rank: Array  # (items,): the first stage's, from 1; NaN where it is unknown

    def where(self, keep: Array) -> "Lists":
        """The same lists, with only these items."""
        return Lists(self.candidate[keep], offsets_of(keep)[self.offsets], self.rank[keep])

    def runs(self, width: int) -> Iterator[tuple[slice, "Lists"]]:
        """Whole lists, few enough at a time for a matrix of this width, each with its place among the items."""
        for run in runs_of(np.diff(self.offsets), RUN_CELLS // max(width, 40)):
            offsets = self.offsets[run.start : run.stop + 1]
            items = slice(offsets[0], offsets[-1])
            yield items, Lists(self.candidate[items], offsets - offsets[0], self.rank[items])


def words_of(candidates: Candidates, name: str, codes: Array) -> tuple[Array, list[str]]:
    """A category's stored codes as an index into its texts. The last text, "", is the missing value."""
    words = candidates.levels[name]
    known = candidates.codes[name].to_numpy()
    order = np.argsort(known)
    return np.append(order, len(words))[np.searchsorted(known[order], codes)], [
        *words,
        "",
    ]  # NaN sorts last


def choose_inputs(candidates: Candidates, sample: Array, names: Sequence[str]) -> list[Input]:
    """Each numeric feature, and the commonest levels of each category."""
    inputs: list[Input] = []
    for name in names:
        if name not in candidates.levels:
            inputs.append({"feature": name})
            continue
        index, words = words_of(
            candidates, name, candidates.features[sample, candidates.names.index(name)]
        )
        is_list = any(SEPARATOR in word for word in words)
        counts: Counter[str] = Counter()
        for word, count in zip(
            words[:-1], np.bincount(index, minlength=len(words)).tolist(), strict=False
        ):
            counts.update(dict.fromkeys(sorted(members(word)) if is_list else [word], count))
        common = sorted(
            level for level, count in counts.most_common(MOST_LEVELS) if count >= FEWEST_OF_A_LEVEL
        )
        for level in common:
            inputs.append(
                {"feature": name, "level": level, "view": "member"}
                if is_list
                else {"feature": name, "level": level}
            )
    return inputs


class InputReader:
    def __init__(self, inputs: list[Input], candidates: Candidates) -> None:
        self.candidates, self.width = candidates, len(inputs)
        column_of = {normalise(name): column for column, name in enumerate(candidates.names)}
        views = np.array([item.get("view", "") for item in inputs])
        self.ranked, self.first_stage = (
            np.flatnonzero(views == "list_rank"),
            np.flatnonzero(views == "log"),
        )
        self.columns = [
            0 if item.get("view") == "log" else column_of[normalise(item["feature"])]
            for item in inputs
        ]
        self.matching: dict[int, Array] = {}  # by input: the stored codes for which it is 1
        listed: dict[int, list[tuple[str, set[str]]]] = {}
        for index, (level, column) in enumerate(zip(levels_of(inputs), self.columns, strict=True)):
            if level is None:
                continue
            name, words = candidates.names[column], [level]
            if views[index] == "member":
                if column not in listed:
                    listed[column] = [(word, members(word)) for word in candidates.levels[name]]
                words = [word for word, values in listed[column] if level in values]
            self.matching[index] = candidates.codes[name].reindex(words).dropna().to_numpy()

    def of_features(self, features: Array) -> Array:
        """(rows, inputs), for a form that has no context."""
        matrix = features.take(self.columns, axis=1)
        for index, codes in self.matching.items():
            matrix[:, index] = np.isin(matrix[:, index], codes)
        return matrix

    def of_lists(self, lists: Lists) -> Array:
        """(items, inputs)."""
        if (
            len(self.first_stage) == self.width
        ):  # the form reads no feature, and the log may have none
            matrix = np.empty((len(lists.candidate), self.width), np.float32)
        else:
            matrix = self.of_features(self.candidates.features[lists.candidate])
        if len(self.ranked):
            matrix[:, self.ranked] = list_ranks(matrix.take(self.ranked, axis=1), lists.offsets)
        matrix[:, self.first_stage] = np.log(lists.rank.astype(float))[:, None]
        return matrix
