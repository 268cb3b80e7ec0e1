"""A log's candidates as `Lists`, and which inputs a form gets from their features."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array, offsets_of, runs_of
from ulter.budget import CELL_BUDGET
from ulter.logs.candidates import Candidates
from ulter.ranking.model.compiled import CompiledInputs
from ulter.scoring import FIRST_STAGE, SEPARATOR, Category, Input, Lists, Schema, members
from ulter.sources.schema import normalise

# So many values of one category get an input each, which trees can split on. The rest get `effects`.
MOST_LEVELS = 32
FEWEST_OF_A_LEVEL = 3
RUN_CELLS = CELL_BUDGET // 20


class LoggedLists(NamedTuple):
    """Some of a log's candidates, list by list. `LogReader` adds their features."""

    candidate: Array  # (items,)
    offsets: Array  # (lists + 1,)
    rank: Array  # (items,): the first stage's, from 1; NaN where it is unknown

    @classmethod
    def singly(cls, candidates: Array) -> "LoggedLists":
        """Each candidate as a list of its own."""
        count = len(candidates)
        return cls(candidates, np.arange(count + 1), np.full(count, np.nan))

    @property
    def list_of(self) -> Array:
        sizes = np.diff(self.offsets)
        return np.repeat(np.arange(len(sizes)), sizes)

    def where(self, keep: Array) -> "LoggedLists":
        """The same lists, with only these items."""
        offsets = offsets_of(keep)[self.offsets]
        return LoggedLists(self.candidate[keep], offsets, self.rank[keep])

    def runs(self, width: int) -> Iterator[tuple[slice, "LoggedLists"]]:
        """Whole lists, few enough at a time for a matrix of this width, each with its place among the items."""
        most_items = RUN_CELLS // max(width, 40)
        for run in runs_of(np.diff(self.offsets), most_items):
            offsets = self.offsets[run.start : run.stop + 1]
            items = slice(offsets[0], offsets[-1])
            yield items, LoggedLists(self.candidate[items], offsets - offsets[0], self.rank[items])


class LogReader:
    """Turns a log's candidates into `Lists`. A feature that the log holds as another type is left out."""

    def __init__(self, candidates: Candidates, schema: Schema) -> None:
        self.candidates = candidates
        self._reads_context = bool(schema.needs)
        # A category's column holds codes, so it has no name among the numbers.
        self._numeric = tuple(
            "" if name in candidates.levels else normalise(name) for name in candidates.names
        )
        wanted = set(map(normalise, schema.categorical))
        self._words: dict[str, tuple[int, pd.Series]] = {}
        for name, codes in candidates.codes.items():
            if normalise(name) in wanted:
                word_of_code = pd.Series(codes.index, codes.to_numpy(), dtype=object)
                self._words[normalise(name)] = candidates.names.index(name), word_of_code

    def of_features(self, features: Array) -> Lists:
        """Rows of features as a log stores them, with no context."""
        categories = {}
        for name, (column, word_of_code) in self._words.items():
            codes, stored = pd.factorize(features[:, column], use_na_sentinel=False)
            categories[name] = Category(codes, word_of_code.reindex(stored).fillna("").tolist())
        return Lists(
            self._numeric, features, categories, frame=lambda: self.candidates.decode(features)
        )

    def of_lists(self, logged: LoggedLists) -> Lists:
        lists = self.of_features(self.candidates.features.take(logged.candidate, axis=0))
        lists = lists._replace(frame=lambda: self._frame(logged))
        return with_context(lists, self.candidates, logged) if self._reads_context else lists

    def _frame(self, logged: LoggedLists) -> pd.DataFrame:
        """The features, and the same columns of context as the service gives."""
        frame = self.candidates.frame(logged.candidate)
        if "query_id" not in frame:
            frame["query_id"] = ""
        frame["impression_id"] = logged.list_of.astype(str)
        if FIRST_STAGE not in self._numeric:
            frame[FIRST_STAGE] = logged.rank.astype(float)
        return frame


def with_context(lists: Lists, candidates: Candidates, logged: LoggedLists) -> Lists:
    return lists._replace(
        list_of=logged.list_of,
        doc=candidates.doc[logged.candidate],
        query=candidates.folded_query[logged.candidate],
        exact_query=candidates.query[logged.candidate],
        first_stage=logged.rank,
    )


def ids_of(candidates: Candidates, logged: LoggedLists) -> Lists:
    """These lists without their features, which is all that a state reads."""
    no_numbers = np.zeros((len(logged.candidate), 0), np.float32)
    return with_context(Lists((), no_numbers, {}), candidates, logged)


class InputReader:
    """The matrix of these inputs, for a log's candidates. It is what learners are fitted on."""

    def __init__(self, inputs: list[Input], candidates: Candidates) -> None:
        self.candidates = candidates
        self.width = len(inputs)
        self._builder = CompiledInputs(inputs)
        self.first_stage = self._builder.first_stage
        self._log = LogReader(candidates, self._builder.schema)

    def of_features(self, features: Array) -> Array:
        """(rows, inputs), for a form that has no context."""
        return self._builder.matrix(self._log.of_features(features))

    def of_lists(self, logged: LoggedLists) -> Array:
        """(items, inputs)."""
        lists = self._log.of_lists(logged)
        return self._builder.matrix(lists._replace(list_of=logged.list_of, first_stage=logged.rank))


def words_of(candidates: Candidates, name: str, codes: Array) -> tuple[Array, list[str]]:
    """A category's stored codes as an index into its texts. The last text, "", is the missing value."""
    words = candidates.levels[name]
    known = candidates.codes[name].to_numpy()
    order = np.argsort(known)
    # NaN sorts last, and so finds the place that is appended.
    word_at = np.append(order, len(words))
    return word_at[np.searchsorted(known[order], codes)], [*words, ""]


def choose_inputs(candidates: Candidates, sample: Array, names: Sequence[str]) -> list[Input]:
    """Each numeric feature, and the commonest levels of each category."""
    inputs: list[Input] = []
    for name in names:
        if name in candidates.levels:
            inputs += _commonest_levels(candidates, sample, name)
        else:
            inputs.append(Input(feature=name))
    return inputs


def _commonest_levels(candidates: Candidates, sample: Array, name: str) -> list[Input]:
    codes = candidates.features[sample, candidates.names.index(name)]
    index, words = words_of(candidates, name, codes)
    rows_with = np.bincount(index, minlength=len(words)).tolist()
    is_list = any(SEPARATOR in word for word in words)

    counts: Counter[str] = Counter()
    for word, rows in zip(words[:-1], rows_with, strict=False):
        levels = sorted(members(word)) if is_list else [word]
        counts.update(dict.fromkeys(levels, rows))
    commonest = counts.most_common(MOST_LEVELS)
    levels = sorted(level for level, count in commonest if count >= FEWEST_OF_A_LEVEL)
    if is_list:
        return [Input(feature=name, level=level, view="member") for level in levels]
    return [Input(feature=name, level=level) for level in levels]
