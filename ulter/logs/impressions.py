"""Fragments to impressions, and impressions to the distinct pages that they show."""

from collections.abc import Iterable, Iterator, Sequence
from itertools import pairwise

import numpy as np
import pandas as pd

from ulter.arrays import Array, Salt, combine, first_of, offsets_of
from ulter.logs.kernels import encode_hashes
from ulter.logs.pieces import Piece, agreed, disagreement


class Impressions:
    """Which impression each fragment of each piece belongs to."""

    def __init__(self, pieces: Sequence[Piece]) -> None:
        self.pieces = pieces
        self.offsets = offsets_of(np.array([len(piece["key"]) for piece in pieces]))
        keys = self.stacked("key")
        ranked = np.sort(keys)
        repeated = ranked[1:][ranked[1:] == ranked[:-1]]
        # Few impressions span pieces, so only their fragments need matching and comparing.
        self.spanning = np.zeros(0, np.int64)
        if len(repeated):
            self.spanning = np.flatnonzero(pd.Series(keys).isin(repeated))
        code, distinct = pd.factorize(keys[self.spanning])
        # For each of those, the first fragment of its impression.
        head = self.spanning[first_of(code, len(distinct))][code]
        self.is_first = np.ones(len(keys), bool)
        self.is_first[self.spanning] = head == self.spanning
        self.of_fragment = np.cumsum(self.is_first, dtype=np.int32)
        self.of_fragment -= 1
        self.of_fragment[self.spanning] = self.of_fragment[head]
        self.keys = self.of_firsts(keys)

    def stacked(self, name: str) -> Array:
        """A value for each fragment of every piece; 0 in a piece that lacks this part."""
        dtype = next(piece[name].dtype for piece in self.pieces if name in piece)
        return np.concatenate(
            [
                piece[name] if name in piece else np.zeros(len(piece["key"]), dtype)
                for piece in self.pieces
            ]
        )

    def column(self, name: str) -> Array:
        """A value for each impression, settled from those of its fragments."""
        values = self.stacked(name)
        if not len(self.spanning):
            return values
        column = values[self.is_first]
        owner = self.of_fragment[self.spanning]
        if name == "length":
            column[owner] = 0
            np.add.at(column, owner, values[self.spanning])
        elif name == "time":
            np.minimum.at(column, owner, values[self.spanning])
        elif name == "session_id":
            np.maximum.at(column, owner, values[self.spanning])
        else:
            value, differs = agreed(values[self.spanning], owner, len(column))
            if differs.any():
                files, example = self.locate(owner[np.argmax(differs)])
                raise disagreement(files, name, len(np.unique(owner[differs])), example)
            column[owner] = value[owner]
        return column

    def locate(self, impression: int) -> tuple[str, str]:
        """The files that hold an impression, and its id."""
        fragments = np.flatnonzero(self.of_fragment == impression)
        owners = np.searchsorted(self.offsets, fragments, "right") - 1
        files = sorted({self.pieces[owner].facts["source"] for owner in owners})
        ids = self.pieces[owners[0]]["impression_text"]
        return " and ".join(files[:3]), ids[fragments[0] - self.offsets[owners[0]]].as_py()

    def by_piece(self) -> Iterator[Array]:
        """For each piece, the impression of each of its fragments."""
        return (self.of_fragment[start:stop] for start, stop in pairwise(self.offsets))

    def irregular(self) -> Array:
        """The impressions whose page is not known until their rows are joined and repeats are dropped."""
        with_repeats = np.flatnonzero(self.stacked("repeats"))
        fragments = np.concatenate([self.spanning, with_repeats])
        return np.unique(self.of_fragment[fragments])

    def pages(self, keys: Iterable[Array], apart: Array) -> tuple[Array, Array]:
        """Each impression's page, and one impression for each page.

        `keys` tell each piece's fragments' pages apart. The impressions in `apart` get a page each.
        """
        key = np.empty(len(self.is_first), np.uint64)
        for start, part in zip(self.offsets, keys, strict=False):
            key[start : start + len(part)] = part
        key = self.of_firsts(key)
        key[apart] = combine(self.keys[apart], Salt.OWN_PAGE)
        page, distinct = encode_hashes(key)
        return page, first_of(page, len(distinct))

    def of_firsts(self, by_fragment: Array) -> Array:
        """The value of each impression's first fragment."""
        return by_fragment[self.is_first] if len(self.spanning) else by_fragment
