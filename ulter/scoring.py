"""Score with a stored model. Needs only NumPy and pandas: registered models carry a copy of this file.

A model has a features-only form, and may have a context form. A form's score is the sum of one term for each
input, one leaf of each tree, an effect for each of a row's categories, an effect for the result itself, and what its
state adds: see `remembered`.
"""

import base64
import re
import unicodedata
from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from typing import Any, Literal, NamedTuple, NotRequired, Protocol, TypedDict

import numpy as np
import pandas as pd

FLOAT32_MAX = float(np.finfo(np.float32).max)
# The words that the log's reader takes for numbers. Whatever it trains on must score here.
MISSING = ["", "null", "na", "nan", "n/a", "#n/a", "<na>", "none", "nat", "\\n"]
TRUTH = {"true": "1", "false": "0", "t": "1", "f": "0", "yes": "1", "no": "0"}
SEPARATOR = "|"  # between the values of a list-valued category
FIRST_STAGE = "first_stage_position"
LIST_IDS = (
    "impression_id",
    "query_id",
)  # the first of these that a frame has tells its lists apart
PAIRING = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses nothing
BLOCK_ROWS = 128  # whose work on every split still fits in the processor's cache
LEVEL_PRIOR = 1.0  # how many well-measured results a list's level must outweigh to leave the site's
MOST_HEADERS = 64  # sets of column names that a model keeps its reading of


class Input(TypedDict):
    """One column of float32: a numeric feature, or 1 if a category is `level` and else 0.

    A `view` changes that. "member" is 1 if the level is among a list of values. "list_rank" is the share of the
    list's values below this one, with ties counted as half. "log" is the logarithm of the first-stage position.
    """

    feature: str
    level: NotRequired[str]
    view: NotRequired[Literal["member", "list_rank", "log"]]


class Term(TypedDict, total=False):
    """Either values[number of edges <= x], or slope x (x - centre). `missing` is its value for NaN."""

    edges: list[float]
    values: list[float]
    slope: float
    centre: float
    range: list[float]  # of x in training
    missing: float


class Tree(TypedDict):
    """One entry for each split: go left if x < threshold. A child c below 0 is leaves[-c - 1].

    `counts` says how many training rows reached each leaf. Only explanations use it.
    """

    input: list[int]
    threshold: list[float]
    missing_left: list[bool]
    left: list[int]
    right: list[int]
    leaves: list[float]
    counts: NotRequired[list[int]]


class ResultEffects(TypedDict):
    """In base 64, little-endian: sorted uint64 hashes, and a float32 effect for each.

    A hash is a result's, across queries. A model that was stored in format 2 also has those of pairs.
    """

    keys: str
    offsets: str


class StoredSignal(TypedDict):
    """In base 64, little-endian: sorted uint64 keys, and float32 clicks and exposure for each, as of `time`."""

    settings: dict[str, float]
    time: int | None
    keys: str
    sums: str


class StoredState(TypedDict):
    """Scoring needs only the `signals`. The rest says how they take in further events."""

    signals: dict[str, StoredSignal]
    correction: dict[str, object]
    by_query: bool


class Rows(NamedTuple):
    """What a form reads of some results. The last three are None unless it has context."""

    numbers: Any  # (rows, the form's numeric features) in float32
    categories: Mapping[
        str, tuple[Any, Sequence[str]]
    ]  # by feature: each row's code, and each code's text
    lists: Any = None  # a code from 0 for each row's list
    doc: Any = None  # hashes
    query: Any = None


class StateReader(Protocol):
    """What scoring needs of a model's state."""

    def added(self, lists: Rows, scores: Any) -> dict[str, Any]:
        """By signal, what it adds to the prior's `scores`."""


class Forest(NamedTuple):
    """Trees as bit masks (QuickScorer: Lucchese et al., SIGIR 2015). Each array is (trees, splits or leaves).

    A row starts with one bit for each leaf, from left to right. Each split that sends it right clears the bits of
    the leaves on its left. The lowest bit that remains is the row's leaf.
    """

    column: Any  # the input, or that plus the number of inputs if a missing value goes right
    threshold: Any
    keep: Any  # the bits that going right leaves standing
    value: Any
    leaf: Any  # each value's place in the stored tree's `leaves`

    @classmethod
    def of(cls, trees: Sequence[Tree], width: int) -> "Forest":
        most = max((len(tree["leaves"]) for tree in trees), default=1)
        if most > 64:
            raise ValueError(f"A tree may have 64 leaves, and one has {most}.")
        bits, splits, leaves = (
            np.uint32 if most <= 32 else np.uint64,
            (len(trees), most - 1),
            (len(trees), most),
        )
        unsplit = np.zeros(splits, np.intp), np.zeros(splits, np.float32), ~np.zeros(splits, bits)
        forest = cls(*unsplit, np.zeros(leaves), np.zeros(leaves, np.intp))
        for row, tree in enumerate(trees):
            forest._add(tree, row, 0, 0, width)
        return forest

    def _add(self, tree: Tree, row: int, node: int, first: int, width: int) -> int:
        """Number the node's leaves from `first`, and return the next free number."""
        if node < 0:
            self.value[row, first], self.leaf[row, first] = tree["leaves"][-node - 1], -node - 1
            return first + 1
        middle = self._add(tree, row, tree["left"][node], first, width)
        self.column[row, node] = tree["input"][node] + (0 if tree["missing_left"][node] else width)
        self.threshold[row, node] = tree["threshold"][node]
        self.keep[row, node] ^= self.keep.dtype.type(2**middle - 2**first)
        return self._add(tree, row, tree["right"][node], middle, width)

    def reached(self, matrix: Any) -> Any:
        """(trees, rows): the place in `value` of each row's leaf, for a few rows of inputs."""
        columns, missing = matrix.T, np.isnan(matrix.T)
        filled = np.concatenate(
            [np.where(missing, -np.inf, columns), np.where(missing, np.inf, columns)]
        )
        cleared = (filled[self.column] >= self.threshold[..., None]) * ~self.keep[..., None]
        standing = ~np.bitwise_or.reduce(cleared, axis=1)
        return np.frexp(standing & -standing)[1] - 1


def _composed(text: str) -> str:
    """Unicode can write an accented letter as one character or as two. This is the first form, NFC."""
    return unicodedata.normalize("NFC", text)


def plain(name: object) -> str:
    return re.sub(r"\s+", "_", _composed(str(name)).strip().lower())


def numbers_in(name: str, column: pd.Series) -> Any:
    try:
        return _parsed(column).to_numpy()
    except (ValueError, TypeError) as error:
        raise ValueError(f"The feature {name} must hold numbers: {error}") from error


def _parsed(column: pd.Series) -> pd.Series:
    if column.dtype.kind in "biufmM":
        return pd.to_numeric(column).astype("float64")
    text = column.astype("string").fillna("").str.strip().str.lower().replace(TRUTH)
    comma = text.str.fullmatch(r"[-+]?\d*,\d+(e[-+]?\d+)?")
    if comma.any():
        could_be_thousands = text[comma].str.fullmatch(r"[-+]?[1-9]\d{0,2},\d{3}").all()
        if could_be_thousands or text.str.contains(".", regex=False).any():
            raise ValueError(f"the comma in {text[comma].iloc[0]} could mark decimals or thousands")
        text = text.str.replace(",", ".")
    return pd.to_numeric(text.mask(text.isin(MISSING))).astype("float64")


def levels_of(inputs: list[Input]) -> list[str | None]:
    """Each input's level, composed; None for a number.

    A stored model may hold one name in both forms, each with its own effect. Those stay as they are.
    """
    stored = {(item["feature"], item.get("level")) for item in inputs}
    levels: list[str | None] = []
    for item in inputs:
        level = _composed(item["level"]) if "level" in item else None
        levels.append(item.get("level") if (item["feature"], level) in stored else level)
    return levels


def category_text(cell: Any) -> str:
    """As the log's reader spells a category, however it was typed: 3.0 is "3", True is "true", and a list "a|b"."""
    if isinstance(cell, list | tuple | set | np.ndarray):
        return SEPARATOR.join(filter(None, map(category_text, cell)))
    text = "" if pd.isna(cell) else re.sub(r"^(-?\d+)\.0+$", r"\1", str(cell).strip())
    return text.lower() if text.lower() in ("true", "false") else text


def coded(cells: Iterable[Any]) -> tuple[Any, list[str]]:
    """A code for each cell of a category, and each code's text."""
    seen: dict[str, int] = {}
    codes = [
        seen.setdefault(cell if type(cell) is str else category_text(cell), len(seen))
        for cell in cells
    ]
    return np.array(codes, np.intp), list(map(category_text, seen))


def members(category: str) -> set[str]:
    """The values in a category's text: one, or several if it is a list."""
    return {_composed(part.strip()) for part in category.split(SEPARATOR)} - {""}


def id_text(value: Any) -> str:
    """As the log's reader spells an id: the float 7.0 is "7", and a missing one is ""."""
    if type(value) is str:
        return _composed(value.strip())
    if type(value) is not int and pd.isna(value):
        return ""
    is_whole = isinstance(value, float | np.floating) and value % 1 == 0
    return f"{value:.0f}" if is_whole else _composed(str(value).strip())


def id_hashes(ids: Iterable[Any]) -> Any:
    return text_hashes(np.array(list(map(id_text, ids)), object))


def text_hashes(texts: Any) -> Any:
    """For an array of `id_text`s. A missing id is 0."""
    return pd.util.hash_array(texts, categorize=False) * (texts != "")


def pair_keys(query: Any, doc: Any) -> Any:
    """One hash for a query and a result, from the hash of each."""
    return doc * PAIRING + query


def stored_sums(signal: StoredSignal) -> tuple[Any, Any]:
    """The keys, and (keys, 2) of clicks and exposure."""
    keys = np.frombuffer(base64.b64decode(signal["keys"]), "<u8")
    sums = np.frombuffer(base64.b64decode(signal["sums"]), "<f4")
    return keys, sums.reshape(-1, 2).astype(float)


def remembered(sums: Any, scores: Any, lists: Any, settings: Mapping[str, float]) -> Any:
    """What memory adds to each score, given (rows, 2) of fading clicks and exposure, and each row's list.

    A result's relevance is its own click rate, shrunk toward the prior as if that came from `strength` of exposure:

        relevance = (clicks + strength x prior) / (exposure + strength)
                  = prior + (clicks - exposure x prior) / (exposure + strength)

    The last term is what is added, so a result with no history keeps its score. A score only orders a list, so the
    prior is the score plus a level: the site's, moved toward what the list's own results show. See Oosterhuis and de
    Rijke, "Robust Generalization and Safe Query-Specialization in Counterfactual Learning to Rank" (WWW 2021).
    """
    clicks, exposure = sums.T
    evidence = exposure + settings["strength"]
    above_site = (clicks - exposure * (scores + settings["level"])) / evidence
    weight = exposure / evidence
    list_level = np.bincount(lists, above_site) / (np.bincount(lists, weight) + LEVEL_PRIOR)
    return above_site - weight * list_level[lists]


class StoredMemory:
    """A model's memory as it was stored, for a program that has only this file."""

    def __init__(self, state: StoredState) -> None:
        self.settings = state["signals"]["memory"]["settings"]
        self.keys, self.sums = stored_sums(state["signals"]["memory"])

    def added(self, lists: Rows, scores: Any) -> dict[str, Any]:
        if not len(self.keys):
            return {"memory": np.zeros(len(scores))}
        keys = pair_keys(lists.query, lists.doc)
        place = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        sums = self.sums[place] * (self.keys[place] == keys)[:, None]
        return {"memory": remembered(sums, scores, lists.lists, self.settings)}


def effect_of(effects: Mapping[str, float], category: str) -> float:
    return sum(effects.get(member, 0.0) for member in sorted(members(category)))


def term_values(term: Term, x: Any) -> Any:
    if "edges" in term:
        known = np.asarray(term["values"])[
            np.asarray(term["edges"], np.float32).searchsorted(x, "right")
        ]
    else:
        known = term["slope"] * (x.astype(np.float64) - term["centre"])
    return np.where(np.isnan(x), term["missing"], known)


class FormScorer:
    """One stored form, with everything that does not depend on the rows worked out once."""

    def __init__(self, form: Mapping[str, Any]) -> None:
        inputs: list[Input] = form["inputs"]
        self.form, self.effects, self.needs = form, form.get("effects", {}), form.get("needs", ())
        self.numeric = list(
            dict.fromkeys(item["feature"] for item in inputs if "level" not in item)
        )
        place = {name: index for index, name in enumerate(self.numeric)}
        self.source = np.array([place.get(item["feature"], 0) for item in inputs], np.intp)
        views = np.array([item.get("view", "") for item in inputs], str)
        self.ranked, self.logged = (
            np.flatnonzero(views == "list_rank"),
            np.flatnonzero(views == "log"),
        )
        self.levels: dict[str, dict[str, int]] = {
            name: {} for name in self.effects
        }  # the input of each
        for index, (item, level) in enumerate(zip(inputs, levels_of(inputs), strict=True)):
            if level is not None:
                self.levels.setdefault(item["feature"], {})[level] = index
        self.listed = {item["feature"] for item in inputs if item.get("view") == "member"}
        effects = form.get("result_effects", {"keys": "", "offsets": ""})
        self.keys = np.frombuffer(base64.b64decode(effects["keys"]), "<u8")
        self.offsets = np.frombuffer(base64.b64decode(effects["offsets"]), "<f4")

    @cached_property
    def state(self) -> StateReader | None:
        """As it was stored."""
        return StoredMemory(self.form["state"]) if self.form.get("state") else None

    @cached_property
    def forest(self) -> Forest:
        return Forest.of(self.form["trees"], len(self.source))

    def places_in(self, header: Sequence[Any]) -> tuple[Any, dict[str, int]]:
        """Where each numeric feature is among these column names; and each category and id, by its name."""
        place = {plain(name): index for index, name in enumerate(header)}
        place |= {name: index for index, name in enumerate(header)}
        found = {
            name: place.get(name, place.get(plain(name), -1))
            for name in [*self.numeric, *self.levels]
        }
        if absent := [name for name, index in found.items() if index < 0]:
            raise ValueError(
                f"The model needs the feature {', '.join(absent[:10])}, which the data lacks. A value "
                "may be missing, but a whole column may not."
            )
        ids = {name: place[name] for name in (*LIST_IDS, "doc_id") if name in place}
        return np.array([found[name] for name in self.numeric], np.intp), ids | found

    def read(self, frame: pd.DataFrame, places: tuple[Any, dict[str, int]] | None = None) -> Rows:
        numeric, place = places or self.places_in(frame.columns.tolist())
        chosen = frame.take(numeric, axis=1)
        if (numbers := chosen.to_numpy()).dtype.kind not in "biuf":
            numbers = np.empty(chosen.shape)
            for index, name in enumerate(self.numeric):
                numbers[:, index] = numbers_in(name, chosen.iloc[:, index])

        def cells(name: str) -> list[Any]:
            column = frame.iloc[:, place[name]]
            return (
                list(column.to_numpy()) if column.dtype == np.float32 else column.tolist()
            )  # 0.1 stays 0.1

        numbers = numbers.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32, order="C")
        rows = Rows(numbers, {name: coded(cells(name)) for name in self.levels})
        if not self.needs:
            return rows
        lists = coded(cells(next(name for name in LIST_IDS if name in place)))[0]
        query = id_hashes(cells("query_id")) if "query_id" in self.needs else None
        return rows._replace(lists=lists, doc=id_hashes(cells("doc_id")), query=query)

    def inputs(self, rows: Rows) -> Any:
        """(rows, inputs) in float32. NaN is a missing value."""
        shape = len(rows.numbers), len(self.source)
        matrix = (
            rows.numbers.take(self.source, axis=1) if self.numeric else np.empty(shape, np.float32)
        )
        for name, levels in self.levels.items():
            codes, words = rows.categories[name]
            by_word = np.zeros((len(words), len(self.source)), bool)
            for code, word in enumerate(words):
                held = (
                    members(word)
                    if name in self.listed
                    else [word if word in levels else _composed(word)]
                )
                by_word[code, [levels[value] for value in held if value in levels]] = True
            own = list(levels.values())
            matrix[:, own] = by_word[:, own][codes]
        for index in self.logged:
            position = matrix[:, index].astype(float)
            if (position < 0).any():
                raise ValueError(
                    f"{FIRST_STAGE} cannot be negative. Leave it empty where it is unknown."
                )
            matrix[:, index] = np.log(
                position + (position == 0).any()
            )  # positions that hold a 0 count from 0
        if len(self.ranked):
            matrix[:, self.ranked] = self.list_ranks(matrix.take(self.ranked, axis=1), rows.lists)
        return matrix

    def list_ranks(self, values: Any, lists: Any) -> Any:
        by_list = pd.DataFrame(values).groupby(lists)
        return (by_list.rank() - 0.5) / by_list.transform("count")

    def score_inputs(self, matrix: Any) -> Any:
        """The terms and the trees."""
        scores = np.zeros(len(matrix))
        for term, x in zip(self.form["terms"], matrix.T, strict=True):
            scores += term_values(term, x)
        for start in range(0, len(matrix) if self.form["trees"] else 0, BLOCK_ROWS):
            reached = self.forest.reached(matrix[start : start + BLOCK_ROWS])
            scores[start : start + BLOCK_ROWS] += np.take_along_axis(
                self.forest.value, reached, axis=1
            ).sum(axis=0)
        return scores

    def effect(self, name: str, rows: Rows) -> Any:
        codes, words = rows.categories[name]
        return np.array([effect_of(self.effects[name], word) for word in words], float)[codes]

    def result_effect(self, query: Any, doc: Any) -> Any:
        """What training found each result to be worth beyond its features. An unknown one gets 0."""
        if not len(self.keys):
            return np.zeros(len(doc))
        keys = np.stack([doc, pair_keys(query, doc)])
        place = np.minimum(self.keys.searchsorted(keys), len(self.keys) - 1)
        return (self.offsets[place] * (self.keys[place] == keys)).sum(axis=0, dtype=float)

    def as_read(self, rows: Rows) -> Rows:
        """A form that was trained without queries takes no notice of them."""
        return (
            rows
            if "query_id" in self.needs
            else rows._replace(query=np.zeros(len(rows.doc), np.uint64))
        )

    def prior(self, rows: Rows) -> Any:
        """The scores before the state has added anything."""
        scores = self.score_inputs(self.inputs(rows))
        for name in self.effects:
            scores += self.effect(name, rows)
        if self.needs:
            scores += self.result_effect(self.as_read(rows).query, rows.doc)
        return scores

    def added(self, rows: Rows, prior: Any, state: StateReader | None = None) -> dict[str, Any]:
        """By signal, what `state` adds; by default, the state that was stored."""
        state = state or self.state
        return state.added(self.as_read(rows), prior) if state and self.needs else {}

    def beyond_features(self, rows: Rows, prior: Any) -> dict[str, Any]:
        """For an explanation: what each signal adds. Memory's part includes the result's own effect."""
        added = self.added(rows, prior)
        if self.needs:
            added["memory"] = added.get("memory", 0) + self.result_effect(
                self.as_read(rows).query, rows.doc
            )
        return added

    def score(self, rows: Rows, state: StateReader | None = None) -> Any:
        prior = self.prior(rows)
        return sum(self.added(rows, prior, state).values(), prior)


class ModelScorer:
    """Gives a frame the context form if it holds all the context that was trained with, and else the other."""

    def __init__(
        self, features_only: FormScorer, context: FormScorer | None, refused: str | None
    ) -> None:
        self.features_only, self.context, self.refused = features_only, context, refused
        self._by_header: dict[tuple[Any, ...], tuple[FormScorer, Any]] = {}

    def form_for(self, header: Sequence[Any]) -> FormScorer:
        given, needs = set(map(plain, header)), self.context.needs if self.context else []
        if self.context and given.issuperset(needs) and given.intersection(LIST_IDS):
            return self.context
        if self.refused:
            wanted = ", ".join([*needs, *["impression_id"] * ("query_id" not in needs)])
            raise ValueError(f"{self.refused} Give the columns {wanted} to get the context form.")
        return self.features_only

    def read(self, frame: pd.DataFrame) -> tuple[FormScorer, Rows]:
        if (known := self._by_header.get(header := tuple(frame.columns.tolist()))) is None:
            if len(self._by_header) >= MOST_HEADERS:
                self._by_header = {}
            known = self._by_header[header] = (
                (form := self.form_for(header)),
                form.places_in(header),
            )
        return known[0], known[0].read(frame, known[1])

    def score(self, frame: pd.DataFrame) -> Any:
        form, rows = self.read(frame)
        return form.score(rows)
