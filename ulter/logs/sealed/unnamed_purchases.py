"""The page that each purchase counts for, where it names none. `PurchaseLedger` has the rule.

A day's answers are kept for as long as the files that could change them stay the same.
"""

import hashlib
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from ulter.arrays import Array, combine
from ulter.logs.pieces import Piece
from ulter.logs.sealed.indexes import PEOPLE, days_of
from ulter.sources.log_format import WorkFolder
from ulter.sources.purchases import CONVERSION, Purchase, PurchaseLedger
from ulter.sources.schema import CREDIT_DAYS, DAY
from ulter.sources.source import Source

# A click follows its page by at most this, in days. A caller's clock may also put it a day before the page.
LATEST_CLICK = CREDIT_DAYS
DAYS_AT_ONCE = 32
ANSWERS = "impressions.npy"


class UnnamedPurchases:
    """`pages` and `feedback` are the indexes of the record's files, each with a name for its content."""

    def __init__(
        self, pages: dict[str, Piece], feedback: dict[str, Piece], work: WorkFolder
    ) -> None:
        self._pages = _Files(pages, days_before=CREDIT_DAYS + LATEST_CLICK, days_after=1)
        self._feedback = _Files(feedback, days_before=CREDIT_DAYS, days_after=0)
        self._work = work

    def impressions_of(self, purchases: pd.DataFrame) -> Array:
        """A hash for each, or 0 if no click explains it. They come oldest first, as a feedback index has them."""
        day = purchases["time"].to_numpy() // DAY
        worked_out: dict[int, Array] = {}

        def write(own: int, folder: Path) -> None:
            # Where one day is new, the days after it often are too, and they need the same files.
            if own not in worked_out:
                is_near = (day >= own) & (day < own + DAYS_AT_ONCE)
                found = self._credited(purchases[is_near])
                for near in np.unique(day[is_near]).tolist():
                    worked_out[near] = found[day[is_near] == near]
            np.save(folder / ANSWERS, worked_out[own])

        by_day = [np.zeros(0, np.uint64)]
        for own in np.unique(day).tolist():
            digest = hashlib.sha256(purchases["content"].to_numpy()[day == own].tobytes())
            for files in (self._pages, self._feedback):
                digest.update(repr(sorted(files.bearing_on(own, own))).encode())
            source = Source("purchases", digest=digest.hexdigest())
            folder = self._work.keep(source, partial(write, own))
            by_day.append(np.load(folder / ANSWERS))
        return np.concatenate(by_day)

    def _credited(self, purchases: pd.DataFrame) -> Array:
        users, sessions, docs, times = (
            purchases[name].tolist() for name in (*PEOPLE, "doc", "time")
        )
        people = [tuple(filter(None, own)) for own in zip(users, sessions, strict=True)]
        sought = [
            Purchase("", time, doc, CONVERSION, people=own)
            for time, doc, own in zip(times, docs, people, strict=True)
        ]
        ledger = PurchaseLedger()
        waiting = list(reversed(sought))
        for time, impression, doc, person in self._clicks_of_buyers(purchases):
            while waiting and waiting[-1].time < time:
                ledger.take_purchase(waiting.pop())
            ledger.take_click((str(impression), doc), time, [person])
        for purchase in reversed(waiting):
            ledger.take_purchase(purchase)
        results = map(ledger.results_of, sought)
        return np.array([int(own[0][0]) if own else 0 for own in results], np.uint64)

    def _clicks_of_buyers(self, purchases: pd.DataFrame) -> list[tuple[int, int, int, int]]:
        """The time, impression, product and person of each click on what that person has bought; oldest first."""
        bought = _by_person(purchases)
        is_buyer = _among(bought["person"].to_numpy())
        first_day, last_day = purchases["time"].iloc[[0, -1]] // DAY

        pages = [
            _entries(index, is_buyer, ["impression", "time"])
            for index in self._pages.bearing_on(first_day, last_day).values()
        ]
        if not pages:
            return []
        their_pages = _by_person(pd.concat(pages)).rename(columns={"time": "shown_at"})
        is_their_page = _among(their_pages["impression"].to_numpy())
        clicks = pd.concat(
            _clicks(index, is_buyer, is_their_page)
            for index in self._feedback.bearing_on(first_day, last_day).values()
        )

        by_page = clicks.drop(columns=list(PEOPLE)).merge(their_pages, on="impression")
        delay = by_page["time"] - by_page["shown_at"]
        by_page = by_page[delay.between(-DAY, LATEST_CLICK * DAY)]
        theirs = pd.concat([by_page, _by_person(clicks)], join="inner")
        is_bought = _among(combine(bought["person"], bought["doc"]))
        theirs = theirs[is_bought(combine(theirs["person"], theirs["doc"]))]
        columns = [theirs[name].tolist() for name in ("time", "impression", "doc", "person")]
        return sorted(zip(*columns, strict=True))


class _Files:
    """Indexes by name. A file bears on a purchase if it has a row from so many days before to so many after it."""

    def __init__(self, indexes: dict[str, Piece], days_before: int, days_after: int) -> None:
        self._indexes = indexes
        self._reach = {
            name: (min(days_of(index)) - days_after, max(days_of(index)) + days_before)
            for name, index in indexes.items()
            if days_of(index)
        }

    def bearing_on(self, first_day: int, last_day: int) -> dict[str, Piece]:
        """Those that bear on a purchase of one of these days."""
        return {
            name: self._indexes[name]
            for name, (first, last) in self._reach.items()
            if first <= last_day and last >= first_day
        }


Test = Callable[[Array], Array]


def _among(hashes: Array) -> Test:
    """A function that says which of some hashes are among these."""
    known = pd.Index(pd.unique(hashes))
    return lambda asked: known.get_indexer(asked) >= 0


def _entries(
    index: Piece, is_buyer: Test, names: Sequence[str], also: Array | bool = False
) -> pd.DataFrame:
    """These parts and the people of the entries that name a buyer, and `also` of these."""
    wanted = np.flatnonzero(is_buyer(index["user"]) | is_buyer(index["session"]) | also)
    return pd.DataFrame({name: index[name][wanted] for name in (*names, *PEOPLE)})


def _clicks(index: Piece, is_buyer: Test, is_their_page: Test) -> pd.DataFrame:
    names = ["impression", "doc", "time", "type"]
    events = _entries(index, is_buyer, names, also=is_their_page(index["impression"]))
    is_click = np.array(index.facts["types"]) == "click"
    return events[is_click[events["type"]]]


def _by_person(frame: pd.DataFrame) -> pd.DataFrame:
    """A row for each row's user, and one for its session."""
    others = frame.drop(columns=list(PEOPLE))
    stacked = pd.concat([others.assign(person=frame[name].to_numpy()) for name in PEOPLE])
    return stacked[stacked["person"] > 0]
