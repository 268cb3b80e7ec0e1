"""A small index of each file, from which a night plans its work without opening the file.

An index is a `Piece`. Ids are hashed as click pieces hash them, and 0 is a missing one.
"""

from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array, Salt, combine
from ulter.logs.pieces import Facts, Piece, bare_facts
from ulter.sources.batch import Batch
from ulter.sources.record import top_rows
from ulter.sources.record_format import (
    OF_A_SHOWN_ROW,
    OF_FEEDBACK,
    OFFSET,
    hashes_of,
    read_columns,
    rows_with_field,
)
from ulter.sources.record_rows import page_ids
from ulter.sources.schema import DAY, SHARED_NAMES, ReadOptions
from ulter.sources.source import Source
from ulter.sources.tables import values

OF_AN_INDEXED_PAGE = ("impression_id", "timestamp", "position", "user_id", "session_id", OFFSET)
PEOPLE = ("user", "session")


def index_of_pieces(name: str, pieces: Sequence[Piece]) -> Piece:
    """For a dated file of the team's own: each fragment's `impression`."""
    facts = bare_facts(name)
    facts["rows_by_day"] = []
    if pieces:
        time, length = (
            np.concatenate([own[part] for own in pieces]) for part in ("time", "length")
        )
        _note_times(facts, time, length)
        facts["lowest_position"] = min(piece.facts["lowest_position"] for piece in pieces)
    keys = [piece["key"] for piece in pieces]
    return Piece(facts, {"impression": np.concatenate([np.zeros(0, np.uint64), *keys])})


def index_of_pages(source: Source, options: ReadOptions) -> Piece:
    """For a file of the record's pages: an entry for each page, in the file's order. `key` is its id in the log."""
    table = read_columns(source, {name: OF_A_SHOWN_ROW[name] for name in OF_AN_INDEXED_PAGE})
    starts = top_rows(table)
    tops = table.take(starts)
    parts = {
        "impression": _id_hashes(tops["impression_id"]),
        "key": _id_hashes(page_ids(tops)),
        "time": tops["timestamp"].cast(pa.int64()).to_numpy(),
        "length": np.diff(starts, append=len(table)).astype(np.int32),
    }
    facts = bare_facts(source.name)
    _note_times(facts, parts["time"], parts["length"])
    facts["rows_with_field"] = {name: rows_with_field(source, name) for name in options.where}
    return Piece(facts, parts | _people(tops))


def index_of_feedback(source: Source) -> Piece:
    """An entry for each event, in the order of `impression`, which makes looking them up fast.

    `row` is its row in the file, `type` its place among the `types`, and `content` a hash of all that it says.
    """
    events = read_columns(source, OF_FEEDBACK)
    types = events["type"].fill_null("").combine_chunks().dictionary_encode()
    parts = _people(events) | {
        "impression": _id_hashes(events["impression_id"]),
        "doc": _id_hashes(events["doc_id"]),
        "order": _id_hashes(events["order_id"]),
        "time": events["timestamp"].cast(pa.int64()).to_numpy(),
        "value": events["value"].fill_null(np.nan).to_numpy(),
    }
    listed = hashes_of(pc.binary_join(events["doc_ids"], "\0"))
    as_integers = [part.view(np.uint64) for part in parts.values()]
    parts["content"] = combine(*as_integers, listed, hashes_of(events["type"]))
    parts["type"] = types.indices.to_numpy()
    parts["row"] = np.arange(len(events), dtype=np.int32)

    facts = bare_facts(source.name)
    facts["types"] = types.dictionary.to_pylist()
    _note_times(facts, parts["time"], np.ones(len(events), np.int32))
    order = np.argsort(parts["impression"], kind="stable")
    return Piece(facts, {name: part[order] for name, part in parts.items()})


def days_of(index: Piece) -> list[int]:
    """The days, counted from 1970, on which the file has rows."""
    return [day for day, _ in index.facts["rows_by_day"]]


def _note_times(facts: Facts, time: Array, rows: Array) -> None:
    day, days = pd.factorize(time // DAY)
    rows_on_day = np.bincount(day, rows).astype(int)
    facts["rows_by_day"] = list(zip(days.tolist(), rows_on_day.tolist(), strict=True))
    if len(time):
        facts["middle_time"] = int(np.sort(time)[len(time) // 2])


def _id_hashes(ids: pa.ChunkedArray) -> Array:
    if ids.null_count == len(ids):
        return np.zeros(len(ids), np.uint64)
    batch = Batch("", pa.table({"id": ids}), np.arange(len(ids)))
    return values.text(batch, "id", is_id=True).row_hashes()


def _people(table: pa.Table) -> dict[str, Array]:
    """A hash of each row's user and of its session. As in `people_of`, a shared name is nobody."""
    nobody = pa.array(["", *SHARED_NAMES])
    people = {}
    for name, salt in zip(PEOPLE, (Salt.USER, Salt.SESSION), strict=True):
        ids = table[f"{name}_id"].fill_null("")
        is_nobody = pc.is_in(pc.utf8_lower(ids), nobody).to_numpy()
        people[name] = np.where(is_nobody, np.uint64(0), combine(hashes_of(ids), salt))
    return people
