"""Feature tables in the form in which one page's rows are found quickly.

They are read by the code that reads them for training, so both take the same values from the same files.
"""

import glob
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.logs.feature_tables import (
    REQUEST_KEYS,
    FeatureTable,
    feature_pieces,
    key_hashes,
    scope_hash,
    stack,
)
from ulter.logs.pieces import Piece
from ulter.scoring import SEPARATOR, pair_keys, text_hashes
from ulter.service.results import Search
from ulter.sources.batch import Batch
from ulter.sources.schema import ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables import values
from ulter.sources.tables.batches import sources_of

LEADING_ZERO = re.compile(r"0\d")  # as in the brand 007, which is no number
SAMPLED_VALUES = 5000  # of a frame's column, to tell what it holds
# Text is a title or a description, and no category, if more than this share of enough values differ.
MOST_DISTINCT_SHARE, ENOUGH_VALUES = 0.98, 1000


class LookupTable:
    """One feature table. Its arrays end in a row of missing values, which is what an unknown key gets.

    Attributes:
        numeric, categorical: the names of the columns of `numbers` and of `texts`.
        scope: its keys other than doc_id.
    """

    def __init__(self, table: FeatureTable) -> None:
        self.scope = table.scope_columns
        self._by_result = table.by_result
        self._index = table.index
        self._last_change = int(table.index.changes[-1]) if table.dated else 0

        spelling: dict[str, str] = {}
        categories: set[str] = set()
        for piece in table.pieces:
            for name in piece.facts["features"]:
                spelling.setdefault(normalise(name), name)
            categories.update(map(normalise, piece.facts["levels"]))
        self.numeric = [name for plain, name in spelling.items() if plain not in categories]
        self.categorical = [name for plain, name in spelling.items() if plain in categories]

        rows = int(table.offsets[-1]) + 1
        self.numbers = np.full((rows, len(self.numeric)), np.nan, np.float32)
        self.texts = np.full((rows, len(self.categorical)), None, object)
        for piece, start in zip(table.pieces, table.offsets, strict=False):
            self._copy(piece, start, spelling)

    def _copy(self, piece: Piece, start: int, spelling: dict[str, str]) -> None:
        rows = slice(start, start + len(piece["features"]))
        for own, column in zip(piece.facts["features"], piece["features"].T, strict=True):
            name = spelling[normalise(own)]
            if own in piece.facts["levels"]:
                # Rows share each category's text, so that it is held once.
                words = np.array([*piece.facts["levels"][own], None], object)
                places = np.nan_to_num(column, nan=-1).astype(np.intp)
                self.texts[rows, self.categorical.index(name)] = words[places]
            else:
                self.numbers[rows, self.numeric.index(name)] = column

    def rows(self, doc: Array, search: Search, time: int | None) -> Array:
        """For the hashes of a page's results. A `time` of None asks for the newest rows."""
        scope = none = np.zeros(len(doc), np.uint64)
        if self.scope:
            hashes = [key_hashes(name, text_hashes([getattr(search, name)])) for name in self.scope]
            scope = scope_hash(hashes, 1)
        keys = pair_keys(scope, doc if self._by_result else none)
        is_earlier = time is not None and time < self._last_change
        return self._index.find(keys, time if is_earlier else None)


def read_tables(sources: Sequence[Source], options: ReadOptions) -> list[LookupTable]:
    """Those whose keys a request has. A table that is keyed by impression or by ranker is only for training."""
    pieces = []
    for source in sources:
        for piece in feature_pieces(source, options):
            if not REQUEST_KEYS.issuperset(piece.facts["keys"]):
                break
            pieces.append(piece)
    _release_memory()
    tables = stack(pieces)
    for table in tables:
        table.refuse_unjoined_keys(())
    found = [LookupTable(table) for table in tables]
    del pieces, tables
    _release_memory()
    return found


def _release_memory() -> None:
    """Arrow would keep what reading took, which is more than the tables need."""
    pa.default_memory_pool().release_unused()


def tables_of(given: Any, categorical: Sequence[str]) -> list[LookupTable]:
    """From frames or paths, with no settings. Beside `categorical`, any column of a frame that looks like one is."""
    sources = sources_of(given, "catalogue")
    patterns = list(categorical)
    for source in sources:
        if source.table is not None:
            names = [own for own in source.table.column_names if _holds_categories(source, own)]
            patterns += map(glob.escape, names)
    tables = read_tables(sources, ReadOptions(categorical=patterns))
    if not tables and any(source.table is None or len(source.table) for source in sources):
        raise DataError(f"catalogue: its rows must be keyed by {', '.join(sorted(REQUEST_KEYS))}.")
    return tables


def _holds_categories(source: Source, name: str) -> bool:
    """Whether a frame's column holds words that repeat, or lists of words."""
    assert source.table is not None
    cells = source.table[name].drop_null().slice(0, SAMPLED_VALUES)
    if values.is_compound(cells.type):
        member = getattr(cells.type, "value_type", pa.float64())
        return not (values.is_compound(member) or pa.types.is_floating(member))
    if pa.types.is_temporal(cells.type):
        return False
    sample = Batch(source.name, pa.table({name: cells}), np.arange(1, len(cells) + 1))
    words = values.text(sample, name).distinct.to_pylist()
    _, is_word = values.parse_numbers(sample, name)
    if not is_word.any():
        return any(map(LEADING_ZERO.match, words))
    are_lists = 2 * sum(SEPARATOR in word for word in words) > len(words)
    return are_lists or len(cells) < ENOUGH_VALUES or len(words) <= MOST_DISTINCT_SHARE * len(cells)
