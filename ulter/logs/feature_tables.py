"""Feature tables: reading them, and finding the row that a result had when it was shown."""

import re
from collections.abc import Collection, Iterator, Sequence

import numpy as np
import pyarrow as pa

from ulter.arrays import Array, combine, offsets_of
from ulter.errors import DataError, count_of
from ulter.logs.categories import coded_features
from ulter.logs.pieces import Facts, Piece
from ulter.logs.row_index import RowIndex
from ulter.scoring import pair_keys
from ulter.sources.batch import Batch
from ulter.sources.schema import (
    COUNTS,
    DETAILS,
    IDS,
    NO_TIME,
    RESERVED,
    SEGMENTS,
    ReadOptions,
    normalise,
)
from ulter.sources.tables import values
from ulter.sources.tables.batches import Source
from ulter.sources.tables.click_table import require_columns
from ulter.sources.tables.feature_columns import (
    FeatureBlock,
    content_hashes,
    matches,
    read_features,
)
from ulter.sources.tables.mapped import mapped_batches
from ulter.sources.tables.times import times

# The keys that belong to an impression, and the part of a click piece that holds each one's hashes.
SCOPES = {
    "impression_id": "key",
    "query_id": "query_id",
    "user_id": "user_id",
    "device": "segment:device",
    "ranker": "segment:ranker",
}
# The keys that a request has, so that the service can look a table up by them.
REQUEST_KEYS = frozenset(["doc_id", "query_id", "user_id", "device"])
LOOKS_LIKE_AN_ID = re.compile(r"(.*_)?(id|sku|asin)|(item|product|doc|document|session|store)id")
# Names that say that a column is a key, whether or not the log has it.
LOOKS_LIKE_A_KEY = re.compile(
    r".+_id|(user|customer|client|visitor|member|session|store|tenant)(id)?|query|country|locale|market|region|platform"
)
# Partition folders repeat the timestamp in columns like these, which are no keys of their own.
PART_OF_A_TIME = re.compile(r"(.*_)?(dt|ds|date|year|month|week|day|hour)")


def feature_pieces(source: Source, options: ReadOptions) -> Iterator[Piece]:
    """A piece for each batch of a feature table: its keys as hashes, and its features."""
    reserved = {*RESERVED, *map(options.their_name, RESERVED)}
    for batch in mapped_batches(source, options, reserved):
        for ours, names in options.id_parts.items():
            if batch.spelling(options.their_name(ours)):
                reserved |= set(map(normalise, names))
        # A feature table may have our name for a column that the log calls otherwise.
        spelling = batch.spellings({name: name for name in RESERVED})
        spelling |= batch.spellings({name: options.their_name(name) for name in RESERVED})
        columns = [name for name in batch.table.column_names if normalise(name) not in reserved]
        scope = [name for name in SCOPES if name in spelling]
        if "impression_id" in scope:
            # An impression has one query, user, device and ranker, so beside its id those add nothing.
            scope = ["impression_id"]
        id_like = [name for name in columns if LOOKS_LIKE_AN_ID.fullmatch(normalise(name))]
        other_ids = [name for name in id_like if not matches(name, options.categorical)]
        if "doc_id" not in spelling and (not scope or other_ids):
            require_columns(batch, ["doc_id"], options)
        if not len(batch.table):
            continue
        keys = [*scope, "doc_id"] if "doc_id" in spelling else scope
        parts = _key_parts(batch, {name: spelling[name] for name in keys}, options)
        if "timestamp" in spelling:
            parts["time"] = times(batch, spelling["timestamp"], options.time_format)
            batch.refuse(
                parts["time"] == NO_TIME,
                spelling["timestamp"],
                "is empty",
                "Give every row a time.",
            )
        block = read_features(batch, columns, options.categorical, skip_text=True)
        if not block.names:
            raise DataError(
                f"{source.name}: no column holds numbers, so it has no features. List text "
                "columns under `categorical`, or remove the file."
            )
        _refuse_our_names(source, block.names)
        parts["features"] = np.ascontiguousarray(block.matrix)
        parts["content"] = content_hashes(block)
        if "time" in parts and scope != ["impression_id"]:
            parts |= _possible_keys(batch, spelling, block)
        facts: Facts = {
            "source": source.name,
            "keys": keys,
            "features": block.names,
            "levels": block.levels,
            "text_columns": block.text_columns,
        }
        yield Piece(facts, parts)


def _refuse_our_names(source: Source, features: Sequence[str]) -> None:
    """The service and `predict` give these names their own meaning, so a model could not be sent them."""
    for name in features:
        if normalise(name) in DETAILS and normalise(name) not in IDS:
            raise DataError(
                f"{source.name}: a feature cannot be called {name}, which is a column of the click table. "
                "Rename it, or remove it."
            )


def scope_hash(hashes: Sequence[Array], size: int) -> Array:
    """One hash for each row, of all its keys but doc_id."""
    if len(hashes) > 1:
        return combine(*hashes)
    return hashes[0].astype(np.uint64, copy=False) if hashes else np.zeros(size, np.uint64)


def key_hashes(column: str, hashes: Array) -> Array:
    """The hashes of a key column's texts, with as many bits as a log keeps of them."""
    return hashes.astype(np.uint32 if column in SEGMENTS else np.uint64)


def _key_parts(
    batch: Batch, keys: dict[str, str], options: ReadOptions
) -> dict[str, Array | pa.Array]:
    """Each key column is read as the click table reads it, so that equal values get equal hashes."""
    hashes = {}
    parts = {}
    for name, own in keys.items():
        is_id = name not in ("user_id", *SEGMENTS)
        words = values.text(batch, own, options.values.get(name), is_id=is_id)
        hashes[name] = key_hashes(name, words.row_hashes())
        if name == "doc_id":
            batch.refuse(words.is_blank()[words.codes], own, "is empty", "Every row needs one.")
            parts["doc_text"] = words.distinct.take(words.codes)
    size = len(batch.table)
    doc = hashes.pop("doc_id", np.zeros(size, np.uint64))
    return parts | {"doc": doc, "scope": scope_hash(list(hashes.values()), size)}


def _possible_keys(batch: Batch, spelling: dict[str, str], block: FeatureBlock) -> dict[str, Array]:
    """Hashes of the columns that may tell rows apart, though nothing is joined on them."""
    columns = {name: spelling[name] for name in (*COUNTS, "intervention") if name in spelling}
    named_as_keys = [name for name in block.names if LOOKS_LIKE_A_KEY.fullmatch(normalise(name))]
    for name in map(normalise, [*block.text_columns, *block.levels, *named_as_keys]):
        own = batch.spelling(name) or name
        if not PART_OF_A_TIME.fullmatch(name) and not values.is_compound(batch.table[own].type):
            columns[name] = own
    texts = {name: values.text(batch, own) for name, own in columns.items()}
    return {f"unjoined:{name}": words.row_hashes() for name, words in texts.items()}


class FeatureTable:
    """The pieces that share features, stacked, and indexed by key and time."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.sources = sorted({piece.facts["source"] for piece in pieces})
        if len({(*piece.facts["keys"], "time" in piece) for piece in pieces}) > 1:
            raise DataError(
                f"{', '.join(self.sources[:4])}: these share a feature but not their key columns "
                f"({', '.join(SCOPES)}, doc_id, timestamp). Rename it in one of them."
            )
        self.key_columns: list[str] = pieces[0].facts["keys"]
        self.by_result = "doc_id" in self.key_columns
        self.scope_columns = [name for name in self.key_columns if name != "doc_id"]
        self.scope = " and ".join(self.scope_columns) or None
        # Otherwise the query and the result alone say which of its keys applies.
        self.varies_by_impression = self.scope not in (None, "query_id")
        self.dated = "time" in pieces[0]
        self.offsets = offsets_of(np.array([len(piece["content"]) for piece in pieces]))
        keys = pair_keys(self.column("scope"), self.column("doc"))
        self.index = RowIndex(keys, self.column("time") if self.dated else None)
        self.content = self.column("content")
        self._refuse_contradictions()

    @property
    def feature_names(self) -> set[str]:
        return {name for piece in self.pieces for name in piece.facts["features"]}

    def column(self, name: str) -> Array:
        """One part of all the pieces, end to end."""
        return np.concatenate([piece[name] for piece in self.pieces])

    def _refuse_contradictions(self) -> None:
        """Two rows with one key and one time must have the same features."""
        content = self.content[self.index.order]
        same_key_and_time = self.index.moments[1:] == self.index.moments[:-1]
        clash = same_key_and_time & (content[1:] != content[:-1])
        if clash.any():
            row = self.index.order[np.argmax(clash)]
            number = int(np.searchsorted(self.offsets, row, "right")) - 1
            piece = self.pieces[number]
            example = (
                f" (first: doc_id {piece['doc_text'][row - self.offsets[number]]})"
                if self.by_result
                else ""
            )
            raise DataError(
                f"{piece.facts['source']}: {count_of(int(clash.sum()), 'row')} give other values for a key that "
                f"already has some{example}. The key is {' and '.join(self.key_columns)}. Keep one row for each, or "
                f"tell them apart with a column {', '.join(SCOPES)}, doc_id or timestamp."
                + "".join(f" {name} is not joined on." for name in piece.facts["text_columns"][:5])
            )

    def refuse_unjoined_keys(self, of_impressions: Collection[str]) -> None:
        """In a dated table, rows for another country or store would pass for later values of the same key.

        `of_impressions` are the log's own columns that describe a whole impression.
        """
        same_key = self.index.keys[1:] == self.index.keys[:-1]
        categories = set(map(normalise, self.pieces[0].facts["levels"]))
        for part in self.pieces[0].parts:
            name = part.removeprefix("unjoined:")
            in_log = name in (*of_impressions, *COUNTS, "intervention")
            could_be_key = in_log or (LOOKS_LIKE_A_KEY.fullmatch(name) and name not in categories)
            if name != part and could_be_key and all(part in piece for piece in self.pieces):
                column = self.column(part)[self.index.order]
                if (same_key & (column[1:] != column[:-1])).any():
                    raise DataError(
                        f"{self.sources[0]}: rows with the same {' and '.join(self.key_columns)} differ in {name}, "
                        f"which is not joined on. If it is a key, call it one of {', '.join(SCOPES)} or doc_id, or "
                        "key the table by impression_id. If it is not, remove or rename it."
                    )

    def scope_in(self, piece: Piece) -> Array:
        """For each fragment of a click piece, the hash of the keys that come from its impression."""
        return scope_hash([piece[SCOPES[name]] for name in self.scope_columns], len(piece["key"]))

    def require_keys_in(self, piece: Piece) -> None:
        """Refuse a click piece that lacks a column by which this table is joined."""
        needed = {name: SCOPES[name] for name in self.scope_columns}
        if self.dated:
            needed["timestamp"] = "time"
        for column, part in needed.items():
            if part not in piece:
                raise DataError(
                    f"{self.sources[0]} is keyed by {column}, but {piece.facts['source']} has no such column."
                )

    def find(self, scope: Array, doc: Array, time: Array | None = None) -> Array:
        """The newest row that is not later than `time` (or the newest of all); -1 where none is.

        A log is joined file by file, and there this is several times as fast as DuckDB's ASOF JOIN, which sorts
        the table again for each file. `benchmarks/dated_join.py` measures that, and checks that the two agree.
        """
        none = np.zeros_like(doc)
        keys = pair_keys(scope if self.scope else none, doc if self.by_result else none)
        by_key = np.argsort(keys)  # searching in order stays in the processor's cache
        rows = np.empty(len(keys), np.int64)
        rows[by_key] = self.index.find(keys[by_key], None if time is None else time[by_key])
        return rows

    def fill(self, target: Array, rows: Array, columns: dict[str, int]) -> None:
        """Copy these rows' features into `target`, whose columns are given by normalised name."""
        owner = np.searchsorted(self.offsets, rows, "right") - 1
        for number in np.unique(owner[rows >= 0]):
            piece = self.pieces[number]
            mine = np.flatnonzero(owner == number)
            where = np.array([columns[normalise(name)] for name in piece.facts["features"]])
            target[np.ix_(mine, where)] = coded_features(piece, rows[mine] - self.offsets[number])


def stack(pieces: Sequence[Piece]) -> list[FeatureTable]:
    """Files that share a feature are parts of one table; the others are joined side by side."""
    groups: list[tuple[set[str], list[Piece]]] = []
    for piece in pieces:
        names = set(map(normalise, piece.facts["features"]))
        members = [piece]
        overlapping = [(shared, earlier) for shared, earlier in groups if shared & names]
        for shared, earlier in overlapping:
            groups.remove((shared, earlier))
            names |= shared
            members = earlier + members
        groups.append((names, members))
    numeric = {name for names, _ in groups for name in names}
    for piece in pieces:
        for name in piece.facts["text_columns"]:
            if normalise(name) in numeric:
                raise DataError(
                    f"{piece.facts['source']}: {name} holds text here, and numbers in other rows."
                )
    return [FeatureTable(members) for _, members in groups]
