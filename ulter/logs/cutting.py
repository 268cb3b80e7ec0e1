"""New pieces from old ones: some of a piece's fragments, or several pieces as one."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array, offsets_of, ranges, runs_of
from ulter.logs.pieces import Facts, Parts, Piece
from ulter.logs.sums import CONVERTED

JOINED_ROWS = 1_000_000
# Parts that have an entry for only a few rows. The first of each group holds the row's fragment.
TIMED = ("timed_fragment", "timed_position", "timed_bit", "timed_at")
SALES = ("sale_fragment", "sale_position", "sale_value")
NOT_BY_FRAGMENT = ("rows", "outcomes", "unvalued", *TIMED, *SALES)


def with_parts(piece: Piece, parts: Parts) -> Piece:
    """The piece with these parts added, or in place of its own."""
    return replace(piece, parts={**piece.parts, **parts})


def entries(part: Array | pa.Array, places: Array) -> Array | pa.Array:
    """A copy of these entries of one part."""
    return part.take(places) if isinstance(part, pa.Array) else part.take(places, axis=0)


def taken(piece: Piece, fragments: Array) -> Piece:
    """These fragments of a click piece, in this order. Its candidates come in the order of their first use."""
    length = piece["length"]
    source = ranges(offsets_of(length)[fragments], length[fragments])
    rows = piece["rows"].take(source)
    rows["item"], candidates = pd.factorize(rows["item"])
    outcomes = piece["outcomes"].take(source)
    parts: Parts = {"rows": rows, "outcomes": outcomes}
    for name in piece.parts:
        if name not in NOT_BY_FRAGMENT:
            parts[name] = entries(piece[name], candidates if _is_by_candidate(name) else fragments)

    new_place = np.full(len(length), -1, np.int32)
    new_place[fragments] = np.arange(len(fragments))
    for fragment_part, *others in (TIMED, SALES):
        if fragment_part in piece:
            fragment = new_place[piece[fragment_part]]
            parts[fragment_part] = fragment[fragment >= 0]
            parts |= {name: piece[name][fragment >= 0] for name in others}

    # A piece counts its conversions without a value, and does not say which they are.
    without_a_sale = np.count_nonzero(outcomes & CONVERTED) - len(parts["sale_value"])
    parts["unvalued"] = np.minimum(piece["unvalued"], without_a_sale)
    return Piece(piece.facts, parts)


def _is_by_candidate(name: str) -> bool:
    return name == "features" or (name.startswith("candidate_") and name != "candidate_count")


def counted_from_one(piece: Piece, base: int) -> Piece:
    """A click piece whose positions count from `base`, with all of them counting from 1."""
    if base == 1:
        return piece
    rows = piece["rows"].copy()
    rows["position"] += 1
    rows["logged_rank"] += rows["logged_rank"] >= 0
    parts: Parts = {"rows": rows, "page": piece["page"] + np.uint64(1)}
    for name in ("timed_position", "sale_position", "candidate_first_stage"):
        if name in piece:
            parts[name] = piece[name] + (piece[name] >= 0)
    facts = piece.facts.copy()
    facts["lowest_position"] += 1
    return with_parts(replace(piece, facts=facts), parts)


def shape_of(piece: Piece) -> str:
    """Equal for click pieces that have the same columns."""
    listed = [piece.facts["features"], sorted(piece.facts["levels"]), piece.facts["columns"]]
    return repr([piece.facts["recorded"], sorted(piece.parts), listed])


def fewest_pieces(pieces: Sequence[Piece]) -> Iterator[Piece]:
    """The same fragments, with small pieces of one shape joined. Their positions must count from one base."""
    by_shape = defaultdict(list)
    for piece in pieces:
        by_shape[shape_of(piece)].append(piece)
    for alike in by_shape.values():
        rows = np.array([piece.size_of("outcomes") for piece in alike])
        for run in runs_of(rows, JOINED_ROWS):
            yield from _one_fragment_each(_joined(alike[run]))


def _one_fragment_each(piece: Piece) -> list[Piece]:
    """No piece may hold two fragments of one impression."""
    keys = pd.Series(piece["key"])
    turn = keys.groupby(keys).cumcount().to_numpy()
    if not turn.any():
        return [piece]
    return [taken(piece, np.flatnonzero(turn == own)) for own in np.unique(turn)]


def _joined(pieces: Sequence[Piece]) -> Piece:
    if len(pieces) == 1:
        return pieces[0]
    facts = _joined_facts([piece.facts for piece in pieces])
    first_fragments = offsets_of(np.array([len(piece["key"]) for piece in pieces]))
    first_candidates = offsets_of(np.array([len(piece["candidate_key"]) for piece in pieces]))

    def renumbered(number: int, name: str) -> Array | pa.Array:
        piece = pieces[number]
        if name == "rows":
            rows = piece["rows"].copy()
            rows["item"] += first_candidates[number]
            return rows
        if name == "features":
            return _features_with_levels(piece, facts["levels"])
        if name in (TIMED[0], SALES[0]):
            return piece[name] + first_fragments[number]
        return piece[name]

    parts: Parts = {}
    for name in pieces[0].parts:
        arrays = [renumbered(number, name) for number in range(len(pieces))]
        is_text = isinstance(arrays[0], pa.Array)
        parts[name] = pa.concat_arrays(arrays) if is_text else np.concatenate(arrays)
    parts["unvalued"] = parts["unvalued"].sum(keepdims=True)
    return Piece(facts, parts)


def _joined_facts(all_facts: Sequence[Facts]) -> Facts:
    """What the pieces say of their columns. The file's name is the first one's."""
    joined = all_facts[0].copy()
    joined["levels"] = {}
    for name in all_facts[0]["levels"]:
        words = {word for facts in all_facts for word in facts["levels"][name]}
        joined["levels"][name] = sorted(words)
    joined["labels"] = {name: {} for name in all_facts[0]["labels"]}
    for facts in all_facts:
        for name, by_hash in facts["labels"].items():
            joined["labels"][name].update(by_hash)
    for listed in ("text_columns", "all_columns", "impression_wide"):
        joined[listed] = sorted({name for facts in all_facts for name in facts[listed]})
    return joined


def _features_with_levels(piece: Piece, levels: dict[str, list[str]]) -> Array:
    """Its features, with each category as its place in `levels`."""
    matrix: Array = piece["features"].copy()
    for name, own_words in piece.facts["levels"].items():
        column = matrix[:, piece.facts["features"].index(name)]
        given = ~np.isnan(column)
        places = pd.Index(levels[name]).get_indexer(own_words)
        column[given] = places[column[given].astype(np.int64)]
    return matrix
