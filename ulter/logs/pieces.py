"""A piece: one batch of a file, reduced to integer codes that do not depend on any other file.

Pieces are what workers return and what the cache keeps. An impression may span pieces, so a piece
holds fragments of impressions, which `assemble` joins.
"""

import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, NotRequired, TypedDict

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array, combine, first_of
from ulter.errors import DataError, SettingsError, count_of
from ulter.logs import kernels
from ulter.logs.sums import CLICKED, CONVERTED, UNSEEN
from ulter.scoring import folded, text_hashes
from ulter.sources.schema import CALLERS_CLOCK, NO_TIME, Intervention, ReadOptions, normalise
from ulter.sources.tables.batches import Source
from ulter.sources.tables.click_table import ClickRows, parse_clicks
from ulter.sources.tables.feature_columns import content_hashes
from ulter.sources.tables.mapped import mapped_batches, organic

# A shown result. Two bytes hold any position up to MAX_POSITION.
ROW = np.dtype([("item", "i4"), ("position", "i2"), ("logged_rank", "i2")])


Parts = dict[str, Array | pa.Array]


class Facts(TypedDict):
    """What a piece says of itself, kept as JSON."""

    source: str
    features: list[str]
    levels: dict[str, list[str]]  # the values seen in each categorical feature
    text_columns: list[str]  # passed over, as they hold words
    # Of a click table only.
    recorded: NotRequired[bool]  # by `ulter serve`
    set_aside: NotRequired[dict[str, int]]
    lowest_position: NotRequired[int]
    columns: NotRequired[list[str]]  # ours, and the layout columns that the settings name
    all_columns: NotRequired[list[str]]
    impression_wide: NotRequired[list[str]]
    labels: NotRequired[dict[str, dict[str, str]]]  # by layout column, the text behind each hash
    inspection: NotRequired[Any]  # whatever `click_pieces` was told to keep
    # Of a feature table only.
    keys: NotRequired[list[str]]
    # Of a file's index only; see `sealed.indexes`.
    rows_by_day: NotRequired[list[tuple[int, int]]]
    middle_time: NotRequired[int]  # only if it has any rows
    rows_with_field: NotRequired[dict[str, int]]
    types: NotRequired[list[str]]


def bare_facts(source: str) -> Facts:
    """For a piece that has no features."""
    return Facts(source=source, features=[], levels={}, text_columns=[])


class Stored(NamedTuple):
    """A part on disk. An array is its bare bytes; text is an Arrow file, and has no `dtype`."""

    path: str
    dtype: str | None
    shape: Sequence[int]


@dataclass(frozen=True)
class Piece:
    """One batch of a file as named arrays, its `parts`, which may be in memory or on disk."""

    facts: Facts
    parts: Mapping[str, Array | pa.Array | Stored]

    def __getitem__(self, name: str) -> Any:
        """An array, or a text column. A stored one is mapped only for as long as it is in use."""
        part = self.parts[name]
        if not isinstance(part, Stored):
            return part
        mapped = pa.memory_map(part.path)
        if part.dtype is None:
            return pa.ipc.open_file(mapped).get_batch(0)[0]
        dtype = ROW if name == "rows" else part.dtype
        return np.frombuffer(mapped.read_buffer(), dtype).reshape(part.shape)

    def __contains__(self, name: str) -> bool:
        return name in self.parts

    def size_of(self, name: str) -> int:
        """How many entries an array has. A stored one is not opened."""
        return int(self.parts[name].shape[0])

    def only(self, names: Collection[str]) -> "Piece":
        """Without its other parts, so that their memory can be freed."""
        return Piece(self.facts, {name: part for name, part in self.parts.items() if name in names})

    def save(self, folder: Path) -> None:
        """Files are named by number, because a part's name may hold a user's text."""
        folder.mkdir()
        stored = {}
        for number, name in enumerate(self.parts):
            with (folder / str(number)).open("wb") as file:
                part = self[name]
                if isinstance(part, pa.Array):
                    stored[name] = Stored(str(number), None, ())
                    column = pa.record_batch({name: part})
                    with pa.ipc.new_file(file, column.schema) as writer:
                        writer.write_batch(column)
                else:
                    stored[name] = Stored(str(number), part.dtype.str, part.shape)
                    file.write(np.ascontiguousarray(part).data)
        (folder / "facts.json").write_text(json.dumps([self.facts, stored]))

    @classmethod
    def load(cls, folder: Path) -> "Piece":
        facts, stored = json.loads((folder / "facts.json").read_text())
        parts = {}
        for name, (file, dtype, shape) in stored.items():
            parts[name] = Stored(f"{folder}/{file}", dtype, shape)
        return cls(facts, parts)


def save_pieces(pieces: Iterable[Piece], folder: Path) -> None:
    for number, piece in enumerate(pieces):
        piece.save(folder / f"{number:06}")


def load_pieces(folder: Path) -> list[Piece]:
    return [Piece.load(path) for path in sorted(folder.iterdir()) if path.is_dir()]


def click_pieces(
    source: Source, options: ReadOptions, inspect: Callable[[ClickRows], object] | None = None
) -> Iterator[Piece]:
    """`inspect` sees every batch before our own checks do; what it returns stays with the piece."""
    for whole in mapped_batches(source, options):
        batch = organic(whole, options)
        rows = parse_clicks(batch, options)
        if len(batch.table):
            inspection = inspect(rows) if inspect else None
            rows.check()
            yield _encode(rows, options, inspection)


def agreed(values: Array, group: Array, size: int) -> tuple[Array, Array]:
    """Each group's one value, where 0 means missing, and which members contradict it."""
    value = np.zeros(size, values.dtype)
    given = values != 0
    value[group[given]] = values[given]
    return value, (values != value[group]) & given


def disagreement(place: str, name: str, count: int, example: str) -> DataError:
    """The error for impressions whose rows differ in a column that describes the whole impression."""
    return DataError(
        f"{place}: {name.removeprefix('segment:')} differs between the rows of "
        f"{count_of(count, 'impression')} (first: impression {example}). It describes the whole "
        "impression; check that an impression_id is never used twice."
    )


def _encode(rows: ClickRows, options: ReadOptions, inspection: object) -> Piece:
    """A piece has parts for each fragment, for each distinct candidate, and for each row."""
    parts, labels = _encode_fragments(rows, options)
    candidate, identities, candidate_parts = _encode_candidates(rows, parts)
    parts |= candidate_parts
    parts |= _encode_rows(rows, candidate, identities)
    design = parts.get("intervention", 0)
    parts["page"] = combine(parts["page"], design, parts.get("candidate_count", 0))
    facts: Facts = {
        "source": rows.batch.source,
        "recorded": rows.batch.recorded_features is not None,
        "set_aside": dict(rows.batch.set_aside),
        "lowest_position": int(rows.numbers["position"].min()),
        "columns": sorted(map(normalise, rows.spelling)),
        "all_columns": [normalise(name) for name in rows.batch.table.column_names],
        "impression_wide": rows.impression_wide(),
        "labels": labels,
        "features": rows.features.names,
        "levels": rows.features.levels,
        "text_columns": list(rows.batch.recorded_texts),
        "inspection": inspection,
    }
    return Piece(facts, parts)


def _per_fragment(rows: ClickRows, name: str, column: Array) -> Array:
    """Each fragment's one value of a column. Rows of one impression that disagree are refused."""
    impression = rows.texts["impression_id"]
    fragment = impression.codes
    value, differs = agreed(column, fragment, len(impression.distinct))
    if differs.any():
        example = impression.distinct[fragment[np.argmax(differs)]].as_py()
        raise disagreement(rows.batch.source, name, len(np.unique(fragment[differs])), example)
    return value


def _encode_fragments(
    rows: ClickRows, options: ReadOptions
) -> tuple[Parts, dict[str, dict[str, str]]]:
    """What describes a whole impression; and for each segment, the text behind each of its hashes."""
    impression = rows.texts["impression_id"]
    fragments = len(impression.distinct)
    parts: Parts = {"key": impression.hashes(), "impression_text": impression.distinct}

    def add(name: str, column: Array) -> None:
        parts[name] = _per_fragment(rows, name, column)

    if "query_id" in rows.texts:
        queries = rows.texts["query_id"]
        add("query_id", queries.row_hashes())
        folded_hashes = text_hashes(list(map(folded, queries.distinct.to_pylist())))
        add("folded_query", folded_hashes[queries.codes])
    if "user_id" in rows.texts:
        add("user_id", rows.texts["user_id"].row_hashes())
    if "session_id" in rows.texts:
        # A session may end while a page is open, so an impression's rows need not agree on it.
        parts["session_id"] = np.zeros(fragments, np.uint64)
        np.maximum.at(parts["session_id"], impression.codes, rows.texts["session_id"].row_hashes())
    labels = {}
    for name in rows.segments:
        words = rows.texts[name]
        hashes = words.hashes().astype(np.uint32)
        labels[name] = dict(zip(map(str, hashes), words.distinct.to_pylist(), strict=True))
        add(f"segment:{name}", hashes[words.codes])

    for name in ("shuffle_depth", "candidate_count"):
        if name in rows.numbers:
            add(name, np.nan_to_num(rows.numbers[name]).astype(np.int32))
    if "sample_weight" in rows.numbers:
        add("sample_weight", np.nan_to_num(rows.numbers["sample_weight"]).astype(np.float32))
    if "model_version" in rows.spelling:
        add("model_version", rows.model_versions())
    if "intervention" in rows.texts:
        add("intervention", rows.interventions())
    elif options.intervention:
        declared = Intervention.__members__.get(options.intervention.upper())
        if declared is None:
            raise SettingsError("intervention must be none, swap, shuffle or explore.")
        parts["intervention"] = np.full(fragments, declared, np.int8)
    if rows.batch.recorded_features is not None:
        parts["recorded"] = np.ones(fragments, np.int8)
        add("arm", rows.arms())
        add("callers_clock", rows.batch.table[CALLERS_CLOCK].fill_null(False).to_numpy())
    if rows.times is not None and rows.times[0] != NO_TIME:
        parts["time"] = np.full(fragments, np.iinfo(np.int64).max)
        np.minimum.at(parts["time"], impression.codes, rows.times)
    return parts, labels


def _encode_candidates(rows: ClickRows, by_fragment: Parts) -> tuple[Array, Array, Parts]:
    """Each row's candidate; a hash that tells the candidates apart; and their parts."""
    fragment = rows.texts["impression_id"].codes
    doc = rows.texts["doc_id"]
    doc_hash = doc.row_hashes()
    no_queries = np.zeros(len(by_fragment["key"]), np.uint64)
    query = by_fragment.get("query_id", no_queries)[fragment]
    key = combine(query, doc_hash) + content_hashes(rows.features)
    identity = key
    if "first_stage_position" in rows.numbers:
        # On the file's own base, and -1 where it is unknown.
        first_stage = np.nan_to_num(rows.numbers["first_stage_position"], nan=-1).astype(np.int32)
        identity = key + combine(first_stage)
    candidate, identities = pd.factorize(identity)
    first = first_of(candidate, len(identities))
    parts: Parts = {
        "candidate_query": query[first],
        "candidate_folded_query": by_fragment.get("folded_query", no_queries)[fragment[first]],
        "candidate_doc": doc_hash[first],
        "candidate_key": key[first],
        "candidate_doc_text": doc.distinct.take(doc.codes[first]),
        "features": np.ascontiguousarray(rows.features.matrix[first]),
    }
    if "first_stage_position" in rows.numbers:
        parts["candidate_first_stage"] = first_stage[first]
    if "query_id" in rows.texts:
        query_text = rows.texts["query_id"]
        parts["candidate_query_text"] = query_text.distinct.take(query_text.codes[first])
    return candidate, identities, parts


def _timed_outcomes(rows: ClickRows, outcomes: Array) -> dict[str, Array]:
    """The clicks and conversions that have a time of their own; see `outcome_times`."""
    found = []
    for label, bit in (("click", CLICKED), ("conversion", CONVERTED)):
        times = rows.outcome_times(label)
        if times is not None:
            timed = np.flatnonzero((outcomes & bit > 0) & (times != NO_TIME))
            found.append((timed, np.full(len(timed), bit, np.uint8), times[timed]))
    if not any(len(timed) for timed, _, _ in found):
        return {}
    row, bits, time = map(np.concatenate, zip(*found, strict=True))
    return {
        "timed_fragment": rows.texts["impression_id"].codes[row],
        "timed_position": rows.numbers["position"][row].astype(np.int16),
        "timed_bit": bits,
        "timed_at": time,
    }


def _encode_rows(rows: ClickRows, candidate: Array, candidate_key: Array) -> dict[str, Array]:
    """The rows and their outcomes, fragment by fragment from the top down, and a hash of each one's page."""
    fragment = rows.texts["impression_id"].codes
    numbers = rows.numbers
    encoded = np.empty(len(fragment), ROW)
    encoded["item"] = candidate
    encoded["position"] = numbers["position"]
    encoded["logged_rank"] = np.fmax(numbers.get("original_position", -1), -1)

    clicked = numbers["click"] == 1
    given_worth = numbers.get("conversion_value", np.zeros(1))
    worth = np.nan_to_num(given_worth)
    converted = numbers["conversion"] == 1 if "conversion" in numbers else worth > 0
    # Whatever the flag says, a result that was clicked came onto the screen.
    unseen = (numbers.get("in_view", 1) == 0) & ~clicked & ~converted
    outcomes = np.zeros(len(fragment), np.uint8)
    for has_outcome, bit in ((clicked, CLICKED), (converted, CONVERTED), (unseen, UNSEEN)):
        outcomes |= np.where(has_outcome, np.uint8(bit), np.uint8(0))

    sold = np.flatnonzero(converted & (worth > 0))
    sparse = _timed_outcomes(rows, outcomes) | {
        "sale_fragment": fragment[sold],
        "sale_position": encoded["position"][sold],
        "sale_value": worth[sold],
        "unvalued": np.array([np.count_nonzero(converted & np.isnan(given_worth))]),
    }
    if (fragment[1:] < fragment[:-1]).any():
        order = np.argsort(fragment, kind="stable")
        encoded = encoded[order]
        outcomes = outcomes[order]
    length = np.bincount(fragment).astype(np.int32)
    page, repeats = kernels.hash_pages(encoded, outcomes, length, candidate_key)
    return {
        "rows": encoded,
        "outcomes": outcomes,
        "length": length,
        "page": page,
        "repeats": repeats,
    } | sparse
