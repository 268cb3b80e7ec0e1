"""What each impression's pages have shown so far, so that its next page can leave those results out."""

from collections import OrderedDict
from typing import NamedTuple

import numpy as np

from ulter.arrays import Array

MOST_IMPRESSIONS = 50_000


class LaterPage(NamedTuple):
    """A page with an `offset`. Nothing is learnt from it, but another worker may serve the next. `doc` is hashes."""

    impression_id: str
    time: int
    offset: int
    doc: Array


class EarlierPages:
    """Any thread may call it."""

    def __init__(self) -> None:
        self._shown: OrderedDict[str, dict[int, Array]] = OrderedDict()  # by impression and offset

    def note(self, impression_id: str, offset: int, doc: Array) -> None:
        self._shown[impression_id] = self._shown.get(impression_id, {}) | {offset: doc}
        if len(self._shown) > MOST_IMPRESSIONS:
            self._shown.popitem(last=False)

    def has_first(self, impression_id: str) -> bool:
        return 0 in self._shown.get(impression_id, ())

    def before(self, impression_id: str, offset: int) -> Array | None:
        """The hashes of the results on the pages that begin above this one. None if no such page is known."""
        pages = self._shown.get(impression_id, {})
        above = [doc for own_offset, doc in pages.items() if own_offset < offset]
        return np.concatenate(above) if above else None
