"""Feature tables: reading them, and finding the row that a result had when it was shown."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from ulter.arrays import Array, combine, offsets_of
from ulter.errors import DataError, count_of
from ulter.logs import values
from ulter.logs.click_table import require_columns
from ulter.logs.feature_columns import content_hashes, read_features
from ulter.logs.pieces import Piece
from ulter.logs.schema import COLUMNS, NO_TIME, ReadOptions, normalise
from ulter.logs.tables import Source, read_batches


def feature_pieces(source: Source, options: ReadOptions) -> Iterator[Piece]:
    reserved = {*COLUMNS, *map(options.their_name, COLUMNS)}
    for batch in read_batches(source, reserved):
        spelling = {
            name: own
            for name in ("doc_id", "query_id", "impression_id", "timestamp")
            if (own := batch.spelling(options.their_name(name)) or batch.spelling(name))
        }
        require_columns(batch, [] if "doc_id" in spelling else ["doc_id"], options)
        if not len(batch.table):
            continue
        scope = next((name for name in ("impression_id", "query_id") if name in spelling), None)
        doc = values.text(batch, spelling["doc_id"], is_id=True)
        batch.refuse(doc.is_blank()[doc.codes], spelling["doc_id"], "is empty", "Every row needs one.")
        parts: dict[str, Any] = {
            "doc": doc.hashes()[doc.codes],
            "doc_text": doc.distinct.take(doc.codes),
            "scope": np.zeros(len(doc.codes), np.uint64),
        }
        if scope:
            owner = values.text(batch, spelling[scope], is_id=True)
            parts["scope"] = owner.hashes()[owner.codes]
        if "timestamp" in spelling:
            parts["time"] = values.times(batch, spelling["timestamp"])
            batch.refuse(parts["time"] == NO_TIME, spelling["timestamp"], "is empty", "Give every row a time.")
        columns = [name for name in batch.table.column_names if normalise(name) not in reserved]
        block = read_features(batch, columns, options.categorical, skip_text=True)
        if not block.names:
            raise DataError(
                f"{source.name}: no column holds numbers, so it has no features. List text "
                "columns under `categorical`, or remove the file."
            )
        parts["features"] = np.ascontiguousarray(block.matrix)
        parts["content"] = content_hashes(block.names, block.matrix)
        facts = {
            "source": source.name,
            "rows": len(doc.codes),
            "scope": scope,
            "features": block.names,
            "levels": block.levels,
            "text_columns": block.text_columns,
        }
        yield Piece.of(facts, parts)


class FeatureTable:
    """The pieces that share features, stacked, and indexed by key and time."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.sources = sorted({piece.facts["source"] for piece in pieces})
        if len({(piece.facts["scope"], "time" in piece) for piece in pieces}) > 1:
            raise DataError(
                f"{', '.join(self.sources[:4])}: these share a feature but not their key columns "
                "(impression_id, query_id, doc_id, timestamp). Rename it in one of them."
            )
        self.scope: str | None = pieces[0].facts["scope"]
        self.dated = "time" in pieces[0]
        self.offsets = offsets_of(np.array([piece.facts["rows"] for piece in pieces]))
        keys = combine(self.column("scope"), self.column("doc"))
        times = self.column("time") if self.dated else np.zeros(len(keys), np.int64)
        self.order = np.lexsort((times, keys)) if self.dated else np.argsort(keys)
        self.keys, self.times = keys[self.order], times[self.order]
        self.changes = np.unique(times) if self.dated else times[:0]
        self.content = self.column("content")
        self._refuse_contradictions()

    def column(self, name: str) -> Array:
        return np.concatenate([piece[name] for piece in self.pieces])

    def _refuse_contradictions(self) -> None:
        content = self.content[self.order]
        clash = (self.keys[1:] == self.keys[:-1]) & (self.times[1:] == self.times[:-1]) & (content[1:] != content[:-1])
        if clash.any():
            row = self.order[np.argmax(clash)]
            number = int(np.searchsorted(self.offsets, row, "right")) - 1
            doc = self.pieces[number]["doc_text"][row - self.offsets[number]].as_py()
            raise DataError(
                f"{self.pieces[number].facts['source']}: {count_of(int(clash.sum()), 'row')} give "
                f"other values for a key that already has some (first: doc_id {doc}). Keep one "
                "row for each key, or tell them apart with a timestamp column."
            )

    def find(self, scope: Array, doc: Array, time: Array | None = None) -> Array:
        """The newest row that is not later than `time` (or the newest of all); -1 where none is."""
        keys = combine(scope if self.scope else 0, doc)
        by_key = np.argsort(keys)  # searching in order stays in the processor's cache
        low, high = np.empty((2, len(keys)), np.int64)
        low[by_key] = np.searchsorted(self.keys, keys[by_key], "left")
        high[by_key] = np.searchsorted(self.keys, keys[by_key], "right")
        first = low.copy()
        while self.dated and time is not None and len(active := np.flatnonzero(low < high)):
            middle = (low[active] + high[active]) // 2
            later = self.times[middle] > time[active]
            high[active[later]], low[active[~later]] = middle[later], middle[~later] + 1
        return np.where(high > first, self.order[high - 1], -1)

    def fill(self, target: Array, rows: Array, columns: dict[str, int]) -> None:
        """Copy these rows' features into `target`, whose columns are given by normalised name."""
        owner = np.searchsorted(self.offsets, rows, "right") - 1
        for number in np.unique(owner[rows >= 0]):
            piece, mine = self.pieces[number], np.flatnonzero(owner == number)
            where = np.array([columns[normalise(name)] for name in piece.facts["features"]])
            target[np.ix_(mine, where)] = piece["features"][rows[mine] - self.offsets[number]]


def stack(pieces: Sequence[Piece]) -> list[FeatureTable]:
    """Files that share a feature are parts of one table; the others are joined side by side."""
    groups: list[tuple[set[str], list[Piece]]] = []
    for piece in pieces:
        names, members = set(map(normalise, piece.facts["features"])), [piece]
        for group in [group for group in groups if group[0] & names]:
            groups.remove(group)
            names, members = names | group[0], group[1] + members
        groups.append((names, members))
    numeric = {name for names, _ in groups for name in names}
    for piece in pieces:
        for name in piece.facts["text_columns"]:
            if normalise(name) in numeric:
                raise DataError(f"{piece.facts['source']}: {name} holds text here, and numbers in other rows.")
    return [FeatureTable(members) for _, members in groups]
