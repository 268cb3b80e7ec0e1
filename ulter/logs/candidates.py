"""Candidates: each distinct (query, result, feature values), with its features stored once."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array, Scratch, blocks, combine, first_of, offsets_of
from ulter.budget import CELL_BUDGET
from ulter.errors import DataError
from ulter.logs.categories import coded_features, level_codes, levels_in
from ulter.logs.feature_tables import FeatureTable
from ulter.logs.kernels import encode_hashes
from ulter.logs.pieces import Piece
from ulter.sources.schema import MAX_FEATURES, normalise

FILLED_AT_ONCE = CELL_BUDGET * 8 // 5  # feature values, or 256 MB
# The parts of a click piece that a log still needs once it is assembled.
READ_LATER = ("candidate_doc_text", "candidate_query_text", "candidate_first_stage")


@dataclass(frozen=True)
class Candidates:
    """Every candidate of a log. Each array has an entry, or a row, for each."""

    names: list[str]
    levels: dict[str, list[str]]  # the values seen in each categorical feature
    features: Array  # float32; NaN is a missing value
    key: Array  # hashes: of the whole candidate, of its query, and of its result
    query: Array
    doc: Array
    folded_query: Array  # see `scoring.folded`
    first_stage: Array  # its rank in the list handed to the reranker, from 1; 0 where unknown
    covered: Array  # whether the candidate has any feature value
    origin: Array  # where `pieces` hold each candidate's ids
    pieces: Sequence[Piece]
    tables: Sequence[FeatureTable]

    def __len__(self) -> int:
        return len(self.doc)

    @property
    def text_columns(self) -> list[str]:
        """The columns of feature tables and of the record that were left out, as they hold text."""
        pieces = [*self.pieces, *(piece for table in self.tables for piece in table.pieces)]
        return sorted({name for piece in pieces for name in piece.facts["text_columns"]})

    def result_keys(self, which: Array) -> Array:
        """A key for (query, result), whatever its features were at the time."""
        return combine(self.query[which], self.doc[which])

    def memory_keys(self, which: Array) -> Array:
        """The same, with one key for queries that share their memory."""
        return combine(self.folded_query[which], self.doc[which])

    def frame(self, which: Array) -> pd.DataFrame:
        """These candidates as a model's `predict` takes them, with their ids."""
        frame = self.decode(self.features[which])
        for name in ("query_id", "doc_id") if self.has_queries else ("doc_id",):
            frame[name] = self.ids(which, name)
        if self.has_first_stage:
            frame["first_stage_position"] = self.first_stage[which]
        return frame

    def ids(self, which: Array, name: str) -> pd.Series:
        """Their query_id or doc_id as text; "" where the log has none."""
        part = f"candidate_{name.removesuffix('_id')}_text"
        # Piece by piece, since Arrow would first copy every piece's text into one array.
        starts = self._piece_starts
        by_origin = np.argsort(self.origin[which])
        origins = self.origin[which][by_origin]
        wanted = np.split(origins, origins.searchsorted(starts[1:-1]))
        texts = [
            piece[part].take(own - start) if part in piece else pa.repeat("", len(own))
            for piece, own, start in zip(self.pieces, wanted, starts, strict=False)
            if len(own)
        ]
        in_origin_order = pa.chunked_array(texts or [pa.repeat("", 0)])
        return in_origin_order.take(np.argsort(by_origin)).to_pandas()

    @cached_property
    def _piece_starts(self) -> Array:
        return offsets_of(np.array([len(piece["candidate_doc_text"]) for piece in self.pieces]))

    @property
    def has_queries(self) -> bool:
        return any("candidate_query_text" in piece for piece in self.pieces)

    def lookup(self, query: Array, doc: Array) -> Array:
        """(pairs, features) for hashes of ids: the tables' newest values, or else those of a time when it was shown."""
        matrix = np.full((len(doc), len(self.names)), np.nan, np.float32)
        for table in self.tables:
            if not table.varies_by_impression:
                table.fill(matrix, table.find(query, doc), _columns(self.names))
        by_origin = np.argsort(self.origin, kind="stable")
        by_result = pd.Series(by_origin, self.result_keys(by_origin))
        latest = by_result[~by_result.index.duplicated("last")]
        shown = latest.reindex(combine(query, doc), fill_value=-1).to_numpy()
        was_shown = (shown >= 0)[:, None]
        return np.where(np.isnan(matrix) & was_shown, self.features[shown], matrix)

    @property
    def has_first_stage(self) -> bool:
        return any("candidate_first_stage" in piece for piece in self.pieces)

    @cached_property
    def codes(self) -> dict[str, pd.Series]:
        """For each categorical feature, the number that stands for each of its values in `features`."""
        return {name: pd.Series(level_codes(words), words) for name, words in self.levels.items()}

    def decode(self, matrix: Array) -> pd.DataFrame:
        """A matrix of features as a frame, with the categories as text."""
        frame = pd.DataFrame(matrix.astype(np.float64), columns=self.names)
        for name, codes in self.codes.items():
            word_of_code = dict(zip(codes.tolist(), codes.index, strict=True))
            frame[name] = frame[name].map(word_of_code)
        return frame

    def pool(self, queries: Array) -> tuple[Array, Array, Array] | None:
        """Query, result key and newest features of all that the tables hold for `queries`, shown or not."""
        by_query = [table for table in self.tables if table.key_columns == ["query_id", "doc_id"]]
        per_impression = any(table.varies_by_impression for table in self.tables)
        if not by_query or per_impression or any(piece.facts["features"] for piece in self.pieces):
            return None
        pairs = pd.DataFrame({name: by_query[0].column(name) for name in ("scope", "doc")})
        pairs = pairs[pairs["scope"].isin(queries)]
        pairs = pairs.drop_duplicates().sort_values(["scope", "doc"])
        query = pairs["scope"].to_numpy()
        doc = pairs["doc"].to_numpy()
        matrix = np.full((len(pairs), len(self.names)), np.nan, np.float32)
        for table in self.tables:
            table.fill(matrix, table.find(query, doc), _columns(self.names))
        return query, combine(query, doc), matrix


def _columns(names: Sequence[str]) -> dict[str, int]:
    """Each feature's column in the matrix, by its normalised name."""
    return {normalise(name): column for column, name in enumerate(names)}


def page_keys(piece: Piece, tables: Sequence[FeatureTable]) -> Array:
    """A hash for each fragment. Equal ones show the same results, with the same features, in the same places."""
    keys = piece["page"]
    for table in tables:
        table.require_keys_in(piece)
        if table.varies_by_impression:
            keys = combine(keys, table.scope_in(piece))
        if table.dated:
            keys = combine(keys, np.searchsorted(table.index.changes, piece["time"], "right"))
    return keys


def _first_stage(piece: Piece, shift: int) -> Array:
    """For each of a piece's own candidates, its first-stage rank from 1, or 0."""
    if "candidate_first_stage" not in piece:
        return np.zeros(len(piece["candidate_key"]), np.int32)
    given = piece["candidate_first_stage"]
    if not shift and (given == 0).any():
        raise DataError(
            f"{piece.facts['source']}: first_stage_position holds a 0, but its positions count from 1. "
            "Count both from the same base, and leave it empty where it is unknown."
        )
    return np.where(given < 0, 0, given + shift)


class _Places(NamedTuple):
    """Where to find the values behind each of one piece's provisional numbers."""

    local: Array  # the piece's own candidate
    first_stage: Array
    table_rows: list[Array]  # for each table that varies, the row that applies


class CandidateIndex:
    """Collects the candidates of each piece in turn, joining the feature tables on the way."""

    def __init__(self, tables: Sequence[FeatureTable], scratch: Scratch) -> None:
        self.tables = tables
        self.scratch = scratch
        self.fixed = [
            table for table in tables if not table.dated and not table.varies_by_impression
        ]
        self.varying = [table for table in tables if table not in self.fixed]
        self.pieces: list[Piece] = []
        self.keys: list[Array] = []
        self.places: list[_Places] = []

    def add(self, piece: Piece, local: Array, fragment: Array, shift: int) -> Array:
        """Provisional numbers for some rows, given the piece's own candidate and fragment of each.

        A candidate is split where a table gives it different values at different times.
        """
        keys = piece["candidate_key"][local]
        found = []
        first_stage = _first_stage(piece, shift)[local]
        if first_stage.any():
            keys = keys + np.where(first_stage > 0, combine(first_stage), np.uint64(0))
        for table in self.varying:
            scope = table.scope_in(piece)[fragment]
            time = piece["time"][fragment] if table.dated else None
            rows = table.find(scope, piece["candidate_doc"][local], time)
            keys = keys + np.where(rows >= 0, table.content[rows], np.uint64(0))
            found.append(rows)
        of_row, keys = pd.factorize(keys)
        first = first_of(of_row, len(keys))
        earlier = sum(map(len, self.keys))
        self.pieces.append(piece)
        self.keys.append(keys)
        table_rows = [rows[first] for rows in found]
        self.places.append(_Places(local[first], first_stage[first], table_rows))
        return of_row + earlier

    def resolve(self) -> tuple[Candidates, Array]:
        """The candidates, and which of them each provisional number is."""
        codes, distinct = encode_hashes(np.concatenate(self.keys))
        names, levels = self._vocabulary()
        size = len(distinct)
        empty = self.scratch.empty
        candidates = Candidates(
            names,
            levels,
            features=empty((size, len(names)), np.float32),
            key=empty((size,), np.uint64),
            query=empty((size,), np.uint64),
            doc=empty((size,), np.uint64),
            folded_query=empty((size,), np.uint64),
            first_stage=np.zeros(size, np.int32),
            covered=np.zeros(size, bool),
            origin=empty((size,), np.int64),
            pieces=[piece.only(READ_LATER) for piece in self.pieces],
            tables=self.tables,
        )
        self._fill(candidates, codes)
        return candidates, codes

    def _fill(self, candidates: Candidates, codes: Array) -> None:
        """Fill in each candidate from the first piece that has it."""
        is_done = np.zeros(len(candidates), bool)
        # For each piece: the candidates that it supplies, sorted, and their places among its keys.
        supplied = []
        first_code = 0
        first_origin = 0
        for piece, keys, places in zip(self.pieces, self.keys, self.places, strict=True):
            own = codes[first_code : first_code + len(keys)]
            fresh = np.flatnonzero(~is_done[own]).astype(np.int32)
            fresh = fresh[np.argsort(own[fresh])]
            new = own[fresh]
            local = places.local[fresh]
            is_done[new] = True
            candidates.key[new] = combine(keys[fresh])
            candidates.query[new] = piece["candidate_query"][local]
            candidates.doc[new] = piece["candidate_doc"][local]
            candidates.folded_query[new] = piece["candidate_folded_query"][local]
            candidates.first_stage[new] = places.first_stage[fresh]
            candidates.origin[new] = local + np.int64(first_origin)
            supplied.append((new, fresh))
            first_code += len(keys)
            first_origin += len(piece["candidate_key"])

        # A piece's candidates lie all over the matrix. Filled piece by piece, a mapped one would go to disk many times.
        width = len(candidates.names)
        for block in blocks(len(candidates), FILLED_AT_ONCE // max(width, 1)):
            matrix = np.empty((block.stop - block.start, width), np.float32)
            for number, (new, fresh) in enumerate(supplied):
                first, end = new.searchsorted([block.start, block.stop])
                if first < end:
                    features = self._features(number, fresh[first:end], candidates.names)
                    matrix[new[first:end] - block.start] = features
            candidates.features[block] = matrix
            candidates.covered[block] = ~np.isnan(matrix).all(axis=1)

    def _features(self, number: int, chosen: Array, names: list[str]) -> Array:
        """(chosen, names), for some of the keys of the piece with this number."""
        piece = self.pieces[number]
        places = self.places[number]
        local = places.local[chosen]
        columns = _columns(names)
        matrix = np.full((len(chosen), len(names)), np.nan, np.float32)
        for table in self.fixed:
            rows = table.find(piece["candidate_query"][local], piece["candidate_doc"][local])
            table.fill(matrix, rows, columns)
        for table, rows in zip(self.varying, places.table_rows, strict=True):
            table.fill(matrix, rows[chosen], columns)
        # The piece's own features come last, since what the service was sent is truer than a table.
        own_columns = [columns[normalise(name)] for name in piece.facts["features"]]
        matrix[:, own_columns] = coded_features(piece, local)
        return matrix

    def _vocabulary(self) -> tuple[list[str], dict[str, list[str]]]:
        """The features' names, sorted, and the values of each categorical one."""
        teams_own = [piece for piece in self.pieces if not piece.facts["recorded"]]
        inline = {normalise(name) for piece in teams_own for name in piece.facts["features"]}
        spelling: dict[str, str] = {}
        from_tables = [piece for table in self.tables for piece in table.pieces]
        for piece in from_tables:
            both = inline & set(map(normalise, piece.facts["features"]))
            if both:
                raise DataError(
                    f"{piece.facts['source']}: the feature {min(both)} is in the click log too. Keep one."
                )
        for piece in [*self.pieces, *from_tables]:
            for name in piece.facts["features"]:
                spelling.setdefault(normalise(name), name)
        if len(spelling) > MAX_FEATURES:
            raise DataError(
                f"The log has {len(spelling):,} features, and the limit is {MAX_FEATURES:,}."
            )
        levels = {
            spelling[name]: words for name, words in levels_in([*self.pieces, *from_tables]).items()
        }
        return [spelling[name] for name in sorted(spelling)], levels
