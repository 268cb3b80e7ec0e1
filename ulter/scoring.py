"""Score with a stored model. Needs only NumPy and pandas: registered models carry a copy of this file.

    a log, a frame or a request  ->  Lists  ->  ModelScorer  ->  a score for each row

A model has a features-only form, and may have a context form. `ModelScorer` chooses between them for each list.
A form's score is the sum of one term for each input, one leaf of each tree, an effect for each of a row's categories,
an effect for the result itself, and what its state adds: see `remembered`.
A visitor's tastes change that: see `tasted`.
"""

import base64
import re
import unicodedata
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any, Literal, NamedTuple, NotRequired, Protocol, TypedDict, TypeVar

import numpy as np
import pandas as pd
from numpy.typing import NDArray

Array = NDArray[Any]
Reading = TypeVar("Reading")

FLOAT32_MAX = float(np.finfo(np.float32).max)
# How numbers are written, in lower case. The log's reader uses these too.
MISSING = ["", "null", "na", "nan", "n/a", "#n/a", "<na>", "none", "nat", "\\n"]
TRUTH = {"true": "1", "false": "0", "t": "1", "f": "0", "yes": "1", "no": "0"}
NUMBER = r"[-+]?(?:(?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:e[-+]?[0-9]+)?|inf|infinity)"
COMMA_NUMBER = r"[-+]?[0-9]*,[0-9]+(?:e[-+]?[0-9]+)?"
DOUBTFUL_COMMA = r"[-+]?[1-9][0-9]{0,2},[0-9]{3}"  # 1,500 could be 1.5 or 1500
WHOLE_NUMBER = re.compile(r"^(-?\d+)\.0+$")

SEPARATOR = "|"  # between the values of a list-valued category
FIRST_STAGE = "first_stage_position"
LIST_IDS = ("impression_id", "query_id")  # the rows of a frame that agree in these are one list
PAIRING = np.uint64(0x9E3779B97F4A7C15)  # odd, so that multiplying by it loses nothing
BLOCK_ROWS = 128  # whose work on every split still fits in the processor's cache
LEVEL_PRIOR = 1.0  # how many well-measured results a list's level must outweigh to leave the site's
MOST_TASTE = 3.0  # tastes multiply a relevance by at most e to this power
MOST_WORDS, LONGEST_WORD = 50_000, 300  # texts of one category whose reading is kept
MOST_HEADERS = 64  # sets of column names whose reading is kept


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


class StoredTastes(TypedDict):
    """How a form reads a visitor's history. It holds nothing of any visitor.

    Attributes:
        categories: by feature, the most values that are kept of one result.
        numbers: by feature, the edges of its bins.
        appeal: for much-shown results, the logarithm of their relevance over that of the others on their pages.
        weights: by signal, one for each of its inputs.
        level, least: a score plus `level` is a relevance, which is taken to be at least `least`.
    """

    categories: dict[str, int]
    numbers: dict[str, list[float]]
    appeal: ResultEffects
    weights: dict[str, list[float]]
    level: float
    least: float


class StoredForm(TypedDict, total=False):
    """The parts of a stored form that scoring reads. Only a context form has the last four."""

    inputs: list[Input]
    terms: list[Term]
    trees: list[Tree]
    effects: dict[str, dict[str, float]]
    needs: list[str]
    result_effects: ResultEffects
    state: StoredState | None
    tastes: StoredTastes | None


class Schema(NamedTuple):
    """What a model reads. Training settles each feature's type, and nothing that scores guesses it again."""

    numeric: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    needs: tuple[str, ...] = ()  # the columns of context, such as doc_id

    def joined(self, other: "Schema") -> "Schema":
        """All that either one reads."""
        return Schema(
            _distinct(self.numeric + other.numeric),
            _distinct(self.categorical + other.categorical),
            _distinct(self.needs + other.needs),
        )


class Category(NamedTuple):
    """A column of text: row i holds `words[codes[i]]`, and "" is a missing value."""

    codes: Array
    words: Sequence[str]


class Lists(NamedTuple):
    """Lists of candidates, with a row for each. This is the only thing that is scored.

    A feature that the data lack is left out, and the form that needs it says so. Names are as `plain` spells them.

    Attributes:
        numeric: the name of each column of `numbers`.
        numbers: (rows, numeric) in float32. NaN is a missing value.
        list_of: a code from 0 for each row's list.
        doc, query: a hash of each row's id, and of its query when `folded`. A list with no query has 0.
        exact_query: a hash of the query as it was given, which a model that was stored in format 2 goes by.
        first_stage: each row's rank in the first stage, from 1. NaN is unknown.
        time: when each row was asked for, in microseconds since 1970, for a state that is read at those times.
        personal: (rows, signals): what each of the model's personal signals says of a row. See `tasted`.
        frame: makes the same rows with their ids as text, for a model that takes a frame.

    The arrays of context are empty if the data lack them, or the model has no use for them.
    """

    numeric: tuple[str, ...]
    numbers: Array
    categories: Mapping[str, Category]
    list_of: Array = np.zeros(0, np.intp)
    doc: Array = np.zeros(0, np.uint64)
    query: Array = np.zeros(0, np.uint64)
    exact_query: Array = np.zeros(0, np.uint64)
    first_stage: Array = np.zeros(0)
    time: Array = np.zeros(0, np.int64)
    personal: Array = np.zeros((0, 0))
    frame: Callable[[], pd.DataFrame] = pd.DataFrame

    @property
    def rows(self) -> int:
        return len(self.numbers)

    def where(self, keep: Array) -> "Lists":
        """Only the rows of this mask, or at these places."""

        def kept(column: Array) -> Array:
            return column[keep] if len(column) else column

        categories = {
            name: Category(category.codes[keep], category.words)
            for name, category in self.categories.items()
        }
        return Lists(
            numeric=self.numeric,
            numbers=self.numbers[keep],
            categories=categories,
            list_of=kept(self.list_of),
            doc=kept(self.doc),
            query=kept(self.query),
            exact_query=kept(self.exact_query),
            first_stage=kept(self.first_stage),
            time=kept(self.time),
            personal=kept(self.personal),
            frame=lambda: self.frame().iloc[keep],
        )


class Scores(NamedTuple):
    """Each row's score, in its parts: the `prior` from the model's weights, and what each signal has `added`."""

    prior: Array
    added: dict[str, Array]

    @property
    def total(self) -> Array:
        return sum(self.added.values(), self.prior)


class StateReader(Protocol):
    """What scoring needs of a model's state."""

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        """By signal, what it adds to the prior's `scores`."""


class MissingFeatures(ValueError):
    """The data have no column for these features."""

    def __init__(self, names: Sequence[str]) -> None:
        self.names = list(names)
        super().__init__(
            f"The model needs the feature {', '.join(names[:10])}, which the data lacks. A value "
            "may be missing, but a whole column may not."
        )


# Names, numbers, categories and ids, spelt as the log's reader spells them


def _distinct(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(names))


def _composed(text: str) -> str:
    """Unicode can write an accented letter as one character or as two. This is the first form, NFC."""
    return unicodedata.normalize("NFC", text)


def plain(name: object) -> str:
    """The spelling under which `Impression Id` and `impression_id` are one name."""
    return re.sub(r"\s+", "_", _composed(str(name)).strip().lower())


def read_numbers(words: pd.Series, *, comma_is_decimal: bool = False) -> tuple[Array, Array]:
    """The one parser of numbers in text. Returns them, with NaN where there is none, and which words are no number.

    1,5 is always 1.5. But 1,500 is a number only if the caller knows that the `comma_is_decimal`.
    """
    spelt = words.fillna("").str.strip().str.lower().replace(TRUTH)
    has_comma = spelt.str.fullmatch(COMMA_NUMBER)
    if not comma_is_decimal:
        has_comma &= ~spelt.str.fullmatch(DOUBTFUL_COMMA)
    spelt = spelt.mask(has_comma, spelt.str.replace(",", "."))

    is_number = spelt.str.fullmatch(NUMBER).to_numpy(bool)
    numbers = np.full(len(spelt), np.nan)
    numbers[is_number] = spelt[is_number].to_numpy(object).astype(float)
    is_missing = spelt.isin(MISSING).to_numpy(bool)
    return numbers, ~is_number & ~is_missing


def numbers_in(name: str, column: pd.Series, *, is_whole_column: bool = True) -> Array:
    """A feature's values as float64. The other values of a whole column may show what the comma in 1,500 means."""
    if column.dtype.kind in "biuf":
        return np.asarray(column.to_numpy(float, na_value=np.nan))
    if column.dtype.kind in "mM":
        return np.asarray(pd.to_numeric(column).astype("float64"))
    words = column.astype("string").fillna("").str.strip()
    comma_is_decimal = is_whole_column and _has_only_decimal_commas(words)
    numbers, is_word = read_numbers(words, comma_is_decimal=comma_is_decimal)
    if not is_word.any():
        return numbers
    word = words[is_word].iloc[0]
    if re.fullmatch(DOUBTFUL_COMMA, word):
        problem = f"the comma in {word} could mark decimals or thousands"
    else:
        problem = f"{word[:100]!r} is not one"
    raise ValueError(f"The feature {name} must hold numbers: {problem}.")


def _has_only_decimal_commas(words: pd.Series) -> bool:
    is_certain = words.str.fullmatch(COMMA_NUMBER) & ~words.str.fullmatch(DOUBTFUL_COMMA)
    return bool(is_certain.any()) and not words.str.contains(".", regex=False).any()


def as_float32(numbers: Array) -> Array:
    """Whatever is too large becomes the largest float32, as in a log."""
    return numbers.clip(-FLOAT32_MAX, FLOAT32_MAX).astype(np.float32, order="C")


def category_text(cell: Any) -> str:
    """A category's text, however it was typed: 3.0 is "3", True is "true", and a list "a|b"."""
    if isinstance(cell, list | tuple | set | np.ndarray):
        return SEPARATOR.join(filter(None, map(category_text, cell)))
    if cell is None or (type(cell) is not str and pd.isna(cell)):
        return ""
    text = str(cell).strip()
    if text.endswith("0"):
        text = WHOLE_NUMBER.sub(r"\1", text)
    return text.lower() if text.lower() in ("true", "false") else text


class WordTable(dict[str, Reading]):
    """What `read` makes of each text, worked out once. Requests bring the same few again and again."""

    def __init__(self, read: Callable[[str], Reading]) -> None:
        self._read = read

    def __missing__(self, word: str) -> Reading:
        if len(self) >= MOST_WORDS:
            self.clear()
        reading = self._read(word)
        if len(word) <= LONGEST_WORD:
            self[word] = reading
        return reading

    def of(self, words: Iterable[str]) -> list[Reading]:
        return list(map(self.__getitem__, words))


def coded(cells: Iterable[Any], spell: Callable[[Any], str] = category_text) -> Category:
    """Each distinct text is spelt only once. Two codes may therefore have the same word."""
    seen: dict[str, int] = {}
    texts = [cell if type(cell) is str else spell(cell) for cell in cells]
    codes = [seen.setdefault(text, len(seen)) for text in texts]
    return Category(np.array(codes, np.intp), list(map(spell, seen)))


def members(category: str) -> set[str]:
    """The values in a category's text: one, or several if it is a list."""
    values = set(map(str.strip, _composed(category).split(SEPARATOR)))
    values.discard("")
    return values


def id_text(value: Any) -> str:
    """An id's text: the float 7.0 is "7", and a missing one is ""."""
    if type(value) is str:
        return _composed(value.strip())
    if type(value) is not int and pd.isna(value):
        return ""
    is_whole = isinstance(value, float | np.floating) and value % 1 == 0
    return f"{value:.0f}" if is_whole else _composed(str(value).strip())


def folded(query: str) -> str:
    """The spelling under which `Red  Shoes` and `red shoes` are one query, and share their memory."""
    return _composed(" ".join(query.casefold().split()))


def id_hashes(ids: Iterable[Any]) -> Array:
    return text_hashes(list(map(id_text, ids)))


def text_hashes(ids: Sequence[str]) -> Array:
    """For ids that `id_text` has spelt. A missing id is 0."""
    texts = np.array(ids, object)
    hashes: Array = pd.util.hash_array(texts, categorize=False)
    hashes[texts == ""] = 0
    return hashes


def pair_keys(query: Array, doc: Array) -> Array:
    """One hash for a query and a result, from the hash of each."""
    return np.asarray(doc * PAIRING + query)


# A frame as Lists


class FrameReader:
    """Where a schema's columns are, in frames that have this header."""

    def __init__(self, schema: Schema, header: Sequence[Hashable]) -> None:
        by_plain_name = {plain(name): index for index, name in enumerate(header)}
        by_exact_name = {name: index for index, name in enumerate(header)}

        def places(names: Iterable[str]) -> dict[str, int]:
            return {
                plain(name): by_exact_name.get(name, by_plain_name[plain(name)])
                for name in names
                if plain(name) in by_plain_name
            }

        self.numeric = places(schema.numeric)
        self.numeric_columns = np.array(list(self.numeric.values()), np.intp)
        self.categorical = places(schema.categorical)
        self.context = places([*LIST_IDS, *schema.needs])

        # A list may do without its query, but not without the rest of its context.
        is_complete = all(name in self.context for name in schema.needs if name != "query_id")
        has_lists = any(name in self.context for name in LIST_IDS)
        self.reads_context = bool(schema.needs) and is_complete and has_lists

    def read(self, frame: pd.DataFrame) -> Lists:
        categories = {name: coded(_cells(frame, place)) for name, place in self.categorical.items()}
        lists = Lists(tuple(self.numeric), self._numbers(frame), categories, frame=lambda: frame)
        return self._with_context(lists, frame) if self.reads_context else lists

    def _numbers(self, frame: pd.DataFrame) -> Array:
        chosen = frame.take(self.numeric_columns, axis=1)
        numbers = chosen.to_numpy()
        if numbers.dtype.kind not in "biuf":
            numbers = np.empty(chosen.shape)
            for index, name in enumerate(chosen.columns):
                numbers[:, index] = numbers_in(name, chosen.iloc[:, index])
        return as_float32(numbers)

    def _with_context(self, lists: Lists, frame: pd.DataFrame) -> Lists:
        queries = self._ids(frame, "query_id")
        impressions = self._ids(frame, "impression_id")
        list_of = queries.codes
        if len(impressions.words) > 1:
            list_of = pd.factorize(impressions.codes * len(queries.words) + queries.codes)[0]

        docs = []
        if "doc_id" in self.context:
            docs = list(map(id_text, _cells(frame, self.context["doc_id"])))
        hashes = text_hashes([*docs, *queries.words, *map(folded, queries.words)])
        exact_query, query = hashes[len(docs) :].reshape(2, -1)[:, queries.codes]
        doc = hashes[: len(docs)]
        lists = lists._replace(list_of=list_of, doc=doc, query=query, exact_query=exact_query)

        if FIRST_STAGE not in self.context:
            return lists
        positions = numbers_in(FIRST_STAGE, frame.iloc[:, self.context[FIRST_STAGE]])
        return lists._replace(first_stage=_from_one(as_float32(positions), list_of))

    def _ids(self, frame: pd.DataFrame, name: str) -> Category:
        if name not in self.context:
            return Category(np.zeros(len(frame), np.intp), [""])
        ids = coded(_cells(frame, self.context[name]), id_text)
        if len(set(ids.words)) == len(ids.words):
            return ids
        merged = coded(ids.words, str)
        return Category(merged.codes[ids.codes], merged.words)


def _cells(frame: pd.DataFrame, place: int) -> list[Any]:
    column = frame.iloc[:, place]
    if column.dtype == np.float32:
        return list(column.to_numpy())  # `tolist` would turn 0.1 into 0.10000000149
    return list(column.tolist())


def _from_one(positions: Array, list_of: Array) -> Array:
    """A list that has a position 0 counts from 0. That says nothing about the other lists."""
    if not (positions <= 0).any():
        return positions
    if (positions < 0).any():
        raise ValueError(f"{FIRST_STAGE} cannot be negative. Leave it empty where it is unknown.")
    counts_from_zero = np.isin(list_of, list_of[positions == 0])
    return np.where(counts_from_zero, positions + 1, positions)


_frame_reader = lru_cache(maxsize=MOST_HEADERS)(FrameReader)


def lists_of_frame(frame: pd.DataFrame, schema: Schema) -> Lists:
    return _frame_reader(schema, tuple(frame.columns.tolist())).read(frame)


# Lists as a form's inputs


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


class InputBuilder:
    """Builds a form's matrix of inputs, for training and for every kind of scoring."""

    def __init__(self, inputs: list[Input]) -> None:
        self.width = len(inputs)
        views = np.array([item.get("view", "") for item in inputs], str)
        self.ranked = np.flatnonzero(views == "list_rank")
        self.first_stage = np.flatnonzero(views == "log")
        self.list_valued = {item["feature"] for item in inputs if item.get("view") == "member"}

        self.numeric: dict[int, str] = {}  # by input, its feature
        self.levels: dict[str, dict[str, int]] = {}  # by feature and level, its input
        for index, (item, level) in enumerate(zip(inputs, levels_of(inputs), strict=True)):
            if level is not None:
                self.levels.setdefault(item["feature"], {})[level] = index
            elif item.get("view") != "log":
                self.numeric[index] = item["feature"]
        self.schema = Schema(_distinct(self.numeric.values()), tuple(self.levels))
        self._sources: dict[tuple[str, ...], Array] = {}
        self._flags = {name: WordTable(partial(self._flags_of, name)) for name in self.levels}
        self._columns = {name: np.array(list(own.values())) for name, own in self.levels.items()}
        self._places = {
            name: {level: place for place, level in enumerate(own)}
            for name, own in self.levels.items()
        }

    def matrix(self, lists: Lists) -> Array:
        """(rows, inputs) in float32. NaN is a missing value."""
        if self.numeric:
            matrix = lists.numbers.take(self._source(lists.numeric), axis=1)
        else:
            matrix = np.empty((lists.rows, self.width), np.float32)
        for name, columns in self._columns.items():
            matrix[:, columns] = self._indicators(name, category_in(lists, name))
        for index in self.first_stage:
            matrix[:, index] = np.log(lists.first_stage.astype(float))
        if len(self.ranked):
            values = matrix.take(self.ranked, axis=1)
            matrix[:, self.ranked] = self.list_ranks(values, lists.list_of)
        return matrix

    def list_ranks(self, values: Array, list_of: Array) -> Array:
        """The share of the list's known values below each one, with ties counted as half."""
        by_list = pd.DataFrame(values).groupby(list_of)
        return np.asarray((by_list.rank() - 0.5) / by_list.transform("count"))

    def _source(self, names: tuple[str, ...]) -> Array:
        """For each input, the column that it copies, among those of these names. The others are filled in later."""
        source = self._sources.get(names)
        if source is not None:
            return source
        column_of = {name: column for column, name in enumerate(names)}
        absent = [name for name in self.schema.numeric if plain(name) not in column_of]
        if absent:
            raise MissingFeatures(absent)
        source = np.zeros(self.width, np.intp)
        for index, name in self.numeric.items():
            source[index] = column_of[plain(name)]
        if len(self._sources) >= MOST_HEADERS:
            self._sources = {}
        self._sources[names] = source
        return source

    def _indicators(self, name: str, category: Category) -> Array:
        """(rows, the category's levels): whether the row has that level."""
        flags = b"".join(self._flags[name].of(category.words))
        by_word = np.frombuffer(flags, bool).reshape(-1, len(self.levels[name]))
        return by_word.take(category.codes, axis=0)

    def _flags_of(self, name: str, word: str) -> bytes:
        """A byte for each of the category's levels."""
        place_of = self._places[name]
        spelt = word if word in place_of else _composed(word)
        flags = bytearray(len(place_of))
        for value in members(word) if name in self.list_valued else [spelt]:
            if value in place_of:
                flags[place_of[value]] = 1
        return bytes(flags)


_plain_feature = lru_cache(maxsize=4096)(plain)


def category_in(lists: Lists, name: str) -> Category:
    category = lists.categories.get(_plain_feature(name))
    if category is None:
        raise MissingFeatures([name])
    return category


# The parts of a score


class Forest(NamedTuple):
    """Trees as bit masks (QuickScorer: Lucchese et al., SIGIR 2015). Each array is (trees, splits or leaves).

    A row starts with one bit for each leaf, from left to right. Each split that sends it right clears the bits of
    the leaves on its left. The lowest bit that remains is the row's leaf.
    """

    column: Array  # the input, or that plus the number of inputs if a missing value goes right
    threshold: Array
    keep: Array  # the bits that going right leaves standing
    value: Array
    leaf: Array  # each value's place in the stored tree's `leaves`

    @classmethod
    def of(cls, trees: Sequence[Tree], width: int) -> "Forest":
        most = max((len(tree["leaves"]) for tree in trees), default=1)
        if most > 64:
            raise ValueError(f"A tree may have 64 leaves, and one has {most}.")
        bits = np.uint32 if most <= 32 else np.uint64
        splits = (len(trees), most - 1)
        leaves = (len(trees), most)
        forest = cls(
            column=np.zeros(splits, np.intp),
            threshold=np.zeros(splits, np.float32),
            keep=~np.zeros(splits, bits),
            value=np.zeros(leaves),
            leaf=np.zeros(leaves, np.intp),
        )
        for row, tree in enumerate(trees):
            forest._add(tree, row, 0, 0, width)
        return forest

    def _add(self, tree: Tree, row: int, node: int, first: int, width: int) -> int:
        """Number the node's leaves from `first`, and return the next free number."""
        if node < 0:
            leaf = -node - 1
            self.value[row, first] = tree["leaves"][leaf]
            self.leaf[row, first] = leaf
            return first + 1
        middle = self._add(tree, row, tree["left"][node], first, width)
        shift = 0 if tree["missing_left"][node] else width
        self.column[row, node] = tree["input"][node] + shift
        self.threshold[row, node] = tree["threshold"][node]
        leaves_on_the_left = 2**middle - 2**first
        self.keep[row, node] ^= self.keep.dtype.type(leaves_on_the_left)
        return self._add(tree, row, tree["right"][node], middle, width)

    def reached(self, matrix: Array) -> Array:
        """(trees, rows): the place in `value` of each row's leaf, for a few rows of inputs."""
        columns = matrix.T
        missing_goes_left = np.where(np.isnan(columns), -np.inf, columns)
        missing_goes_right = np.where(np.isnan(columns), np.inf, columns)
        filled = np.concatenate([missing_goes_left, missing_goes_right])

        goes_right = filled[self.column] >= self.threshold[..., None]
        cleared = goes_right * ~self.keep[..., None]
        standing = ~np.bitwise_or.reduce(cleared, axis=1)
        lowest_bit = standing & -standing
        return np.asarray(np.frexp(lowest_bit)[1] - 1)


def term_values(term: Term, x: Array) -> Array:
    if "edges" in term:
        edges_passed = np.asarray(term["edges"], np.float32).searchsorted(x, "right")
        known = np.asarray(term["values"])[edges_passed]
    else:
        known = term["slope"] * (x.astype(np.float64) - term["centre"])
    return np.where(np.isnan(x), term["missing"], known)


def effect_of(effects: Mapping[str, float], category: str) -> float:
    """The sum of the effects of a category's values. An unknown value has none."""
    return sum(effects.get(member, 0.0) for member in sorted(members(category)))


def _decoded(text: str, kind: str) -> Array:
    return np.frombuffer(base64.b64decode(text), kind)


def _looked_up(wanted: Array, keys: Array, values: Array) -> Array:
    """The values of the `wanted` ones among sorted `keys`, and 0 for those that are not there."""
    if not len(keys):
        return np.zeros(wanted.shape + values.shape[1:])
    place = np.minimum(keys.searchsorted(wanted), len(keys) - 1)
    found = values[place]
    found[keys[place] != wanted] = 0
    return np.asarray(found)


def stored_effects(effects: ResultEffects) -> tuple[Array, Array]:
    """The keys, and the effect of each."""
    return _decoded(effects["keys"], "<u8"), _decoded(effects["offsets"], "<f4")


def stored_sums(signal: StoredSignal) -> tuple[Array, Array]:
    """The keys, and (keys, 2) of clicks and exposure."""
    sums = _decoded(signal["sums"], "<f4")
    return _decoded(signal["keys"], "<u8"), sums.reshape(-1, 2).astype(float)


def remembered(sums: Array, scores: Array, list_of: Array, settings: Mapping[str, float]) -> Array:
    """What memory adds to each score, given (rows, 2) of fading clicks and exposure, and each row's list.

    A result's relevance is its own click rate, shrunk toward the prior as if that came from `strength` of exposure:

        relevance = (clicks + strength x prior) / (exposure + strength)
                  = prior + (clicks - exposure x prior) / (exposure + strength)

    The last term is what is added, so a result with no history keeps its score. A score only orders a list, so the
    prior is the score plus a level: the site's, moved toward what the list's own results show. See Oosterhuis and de
    Rijke, "Robust Generalization and Safe Query-Specialization in Counterfactual Learning to Rank" (WWW 2021).
    """
    clicks, exposure = sums.T
    prior = scores + settings["level"] + list_levels(sums, scores, list_of, settings)[list_of]
    return np.asarray((clicks - exposure * prior) / (exposure + settings["strength"]))


def list_levels(sums: Array, scores: Array, list_of: Array, settings: Mapping[str, float]) -> Array:
    """For each list, how far its results' own click rates lie above their scores and the site's level, shrunk."""
    clicks, exposure = sums.T
    evidence = exposure + settings["strength"]
    above_site = (clicks - exposure * (scores + settings["level"])) / evidence
    weight = np.bincount(list_of, exposure / evidence)
    return np.asarray(np.bincount(list_of, above_site) / (weight + LEVEL_PRIOR))


def tasted(personal: Array, scores: Array, tastes: StoredTastes) -> dict[str, Array]:
    """By signal, what a visitor's tastes add to the `scores` that a stranger would get.

    The signals add up to the logarithm of a factor on a result's relevance. So a taste does little for a result that
    does not match the query. Each signal is credited with its share of the change.
    """
    relevance = np.maximum(scores + tastes["level"], tastes["least"])
    total = personal.sum(axis=1)
    change = np.expm1(total.clip(-MOST_TASTE, MOST_TASTE))
    for_each_unit = relevance * np.divide(change, total, out=np.ones(len(total)), where=total != 0)
    return dict(zip(tastes["weights"], personal.T * for_each_unit, strict=True))


class StoredMemory:
    """A model's memory as it was stored, for a program that has only this file."""

    def __init__(self, state: StoredState) -> None:
        unknown = sorted(state["signals"].keys() - {"memory"})
        if unknown:
            raise ValueError(
                f"This model has the signal {unknown[0]}, which only ulter itself can score."
            )
        self.settings = state["signals"]["memory"]["settings"]
        self.keys, self.sums = stored_sums(state["signals"]["memory"])

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        sums = _looked_up(pair_keys(lists.query, lists.doc), self.keys, self.sums)
        return {"memory": remembered(sums, scores, lists.list_of, self.settings)}


# Forms, and the choice between them


class FormScorer:
    """One stored form, with everything that does not depend on the rows worked out once."""

    input_builder = InputBuilder

    def __init__(self, form: StoredForm) -> None:
        self.form = form
        self.inputs = self.input_builder(form["inputs"])
        self.effects = form.get("effects", {})
        self._effect_of = {
            name: WordTable(partial(effect_of, own)) for name, own in self.effects.items()
        }
        self.needs = tuple(form.get("needs", ()))
        self.schema = self.inputs.schema.joined(Schema((), tuple(self.effects), self.needs))
        self.tastes = form.get("tastes")
        if self.tastes:
            liked = Schema(tuple(self.tastes["numbers"]), tuple(self.tastes["categories"]))
            self.schema = self.schema.joined(liked)
        stored = form.get("result_effects", ResultEffects(keys="", offsets=""))
        self._result_keys, self._result_effects = stored_effects(stored)

    @cached_property
    def state(self) -> StateReader | None:
        """As it was stored."""
        stored = self.form.get("state")
        return StoredMemory(stored) if stored else None

    @cached_property
    def forest(self) -> Forest:
        return Forest.of(self.form["trees"], self.inputs.width)

    def score_inputs(self, matrix: Array) -> Array:
        """The terms and the trees."""
        scores = np.zeros(len(matrix))
        for term, x in zip(self.form["terms"], matrix.T, strict=True):
            scores += term_values(term, x)
        if not self.form["trees"]:
            return scores
        for start in range(0, len(matrix), BLOCK_ROWS):
            block = slice(start, start + BLOCK_ROWS)
            reached = self.forest.reached(matrix[block])
            scores[block] += np.take_along_axis(self.forest.value, reached, axis=1).sum(axis=0)
        return scores

    def category_effects(self, lists: Lists) -> dict[str, Array]:
        """By category, what those of its values add that have no input of their own."""
        added = {}
        for name, effects in self._effect_of.items():
            codes, words = category_in(lists, name)
            by_word = np.array(effects.of(words), float)
            added[name] = by_word[codes]
        return added

    def result_effect(self, lists: Lists) -> Array:
        """What training found each result to be worth beyond its features. An unknown one gets 0."""
        wanted = np.array([lists.doc, pair_keys(self.as_read(lists).exact_query, lists.doc)])
        effects = _looked_up(wanted, self._result_keys, self._result_effects)
        return np.asarray(effects.sum(axis=0, dtype=float))

    def as_read(self, lists: Lists) -> Lists:
        """A form that was trained without queries takes no notice of them."""
        if "query_id" in self.needs:
            return lists
        no_query = np.zeros(len(lists.doc), np.uint64)
        return lists._replace(query=no_query, exact_query=no_query)

    def prior(self, lists: Lists) -> Array:
        """The scores before the state has added anything."""
        scores = self.score_inputs(self.inputs.matrix(lists))
        for effect in self.category_effects(lists).values():
            scores += effect
        if self.needs:
            scores += self.result_effect(lists)
        return scores

    def added(
        self, lists: Lists, prior: Array, state: StateReader | None = None
    ) -> dict[str, Array]:
        """By signal, what `state` adds; by default, the state that was stored. Only a context form reads one."""
        if state is None:
            state = self.state
        if state is None or not self.needs:
            return {}
        return state.added(self.as_read(lists), prior)

    def score_parts(self, lists: Lists, state: StateReader | None = None) -> Scores:
        prior = self.prior(lists)
        scores = Scores(prior, self.added(lists, prior, state))
        if self.tastes and len(lists.personal):
            scores.added.update(tasted(lists.personal, scores.total, self.tastes))
        return scores


class ModelScorer:
    """A model's two forms. This is the one place that chooses between them.

    Args:
        refused: why the features-only form may not be used, if it may not.
    """

    def __init__(
        self, features_only: FormScorer, context: FormScorer | None, refused: str | None
    ) -> None:
        self.features_only = features_only
        self.context = context
        self.refused = refused
        self.schema = Schema() if refused else features_only.schema
        if context:
            self.schema = self.schema.joined(context.schema)

    def split(self, lists: Lists) -> list[tuple[FormScorer, Array | None]]:
        """Each form that scores some of the lists, with a mask of their rows, or None for all of them.

        A list gets the context form if it has all the context that was trained with. One that lacks only its query
        gets that form too if there is no other, as it still knows the list and the first stage's order.
        """
        has_context = len(lists.doc) == lists.rows
        if not self.context or not has_context:
            if self.refused:
                raise ValueError(self._refusal())
            return [(self.features_only, None)]
        if self.refused or "query_id" not in self.context.needs or lists.query.all():
            return [(self.context, None)]
        has_query = lists.query != 0
        if not has_query.any():
            return [(self.features_only, None)]
        return [(self.context, has_query), (self.features_only, ~has_query)]

    def _refusal(self) -> str:
        wanted = list(self.schema.needs)
        if "query_id" not in wanted:
            wanted.append("impression_id")
        return f"{self.refused} Give the columns {', '.join(wanted)} to get the context form."

    def score_parts(self, lists: Lists, state: StateReader | None = None) -> Scores:
        """`state` stands in for the one that was stored."""
        scores = Scores(np.zeros(lists.rows), {})
        if not lists.rows:
            return scores
        for form, rows in self.split(lists):
            if rows is None:
                return form.score_parts(lists, state)
            own = form.score_parts(lists.where(rows), state)
            scores.prior[rows] = own.prior
            for signal, values in own.added.items():
                scores.added.setdefault(signal, np.zeros(lists.rows))[rows] = values
        return scores

    def predict(self, frame: pd.DataFrame) -> Array:
        return self.score_parts(lists_of_frame(frame, self.schema)).total
