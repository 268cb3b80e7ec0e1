"""The number that stands for each value of a categorical feature in a log's float32 matrix."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import pandas as pd

from ulter.arrays import Array, hash_text
from ulter.logs.pieces import Piece
from ulter.sources.schema import normalise

# A code has 30 bits of a hash, added to this. Every such pattern is an ordinary float32: no NaN, none tiny.
LEVEL_BITS = 30
LOWEST_LEVEL = 1 << 28


def level_codes(levels: Sequence[str]) -> Array:
    """A different float32 for each of a feature's values. Give all of them, sorted.

    A code is a hash, so that it is the same from night to night. Of two values with one hash, the later takes
    the next free code.
    """
    bits = (hash_text(levels) >> np.uint64(64 - LEVEL_BITS)).astype(np.uint32)
    collisions = np.flatnonzero(pd.Index(bits).duplicated())
    taken = set(bits.tolist()) if len(collisions) else set()
    for level in collisions:
        while int(bits[level]) in taken:
            bits[level] = (bits[level] + 1) % 2**LEVEL_BITS
        taken.add(int(bits[level]))
    return (bits + np.uint32(LOWEST_LEVEL)).view(np.float32)


def levels_in(pieces: Sequence[Piece]) -> dict[str, list[str]]:
    """The sorted values of each categorical feature, by its normalised name."""
    levels: dict[str, set[str]] = {}
    for piece in pieces:
        for name, seen in piece.facts["levels"].items():
            levels.setdefault(normalise(name), set()).update(seen)
    return {name: sorted(seen) for name, seen in levels.items()}


def with_level_codes(*groups: Sequence[Piece]) -> list[list[Piece]]:
    """The same groups of pieces. Each piece numbers its own values, and now also has the whole log's code for them."""
    levels = levels_in([piece for group in groups for piece in group])
    codes = {name: pd.Series(level_codes(words), words) for name, words in levels.items()}

    def coded(piece: Piece) -> Piece:
        parts = dict(piece.parts)
        for name, seen in piece.facts["levels"].items():
            parts[f"codes:{name}"] = codes[normalise(name)].loc[seen].to_numpy()
        return replace(piece, parts=parts)

    return [[coded(piece) for piece in group] for group in groups]


def coded_features(piece: Piece, rows: Array) -> Array:
    """These rows of a piece's features, with the whole log's codes for its categories."""
    matrix = piece["features"][rows]
    for name in piece.facts["levels"]:
        column = matrix[:, piece.facts["features"].index(name)]
        given = ~np.isnan(column)
        column[given] = piece[f"codes:{name}"][column[given].astype(np.int64)]
    return matrix
