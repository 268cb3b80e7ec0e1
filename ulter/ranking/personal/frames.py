"""A frame's lists, with what a history says of each one's visitor: `predict(frame, history=log)`."""

from typing import NamedTuple

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.arrays import Array, combine, first_of
from ulter.errors import DataError
from ulter.logs.log import ClickLog
from ulter.ranking.personal.replay import replayed_effects
from ulter.scoring import Lists, id_hashes, plain
from ulter.sources.batch import Batch
from ulter.sources.schema import NO_TIME
from ulter.sources.tables.times import times
from ulter.state.personal.tastes import Tastes
from ulter.state.personal.visits import PAGE, Traits, visitors_and_sessions


class Askers(NamedTuple):
    """For each row of a frame: when it was asked for, and by whom. Ids are hashes, and 0 is none."""

    impression: Array
    time: Array
    visitor: Array
    session: Array

    @classmethod
    def of(cls, frame: pd.DataFrame) -> "Askers":
        places = {plain(name): place for place, name in enumerate(frame.columns)}
        if "timestamp" not in places:
            raise DataError(
                "With a history, the frame needs a timestamp column: each row is scored from the events before it."
            )

        def hashes(name: str) -> Array:
            if name not in places:
                return np.zeros(len(frame), np.uint64)
            codes, ids = pd.factorize(frame.iloc[:, places[name]], use_na_sentinel=False)
            return id_hashes(ids.tolist())[codes]

        time = _times(frame.iloc[:, places["timestamp"]])
        visitor, session = visitors_and_sessions(hashes("user_id"), hashes("session_id"))
        return cls(hashes("impression_id"), time, visitor, session)


def _times(column: pd.Series) -> Array:
    """As a log's reader reads them."""
    cells = column.astype("string") if column.dtype == object else column
    table = pa.table({"timestamp": pa.array(cells)})
    batch = Batch("The frame", table, np.arange(len(column)) + 1)
    stamps = times(batch, "timestamp", None)
    batch.refuse(stamps == NO_TIME, "timestamp", "is empty", "With a history, every row needs one.")
    return stamps


def with_visitors(lists: Lists, askers: Askers, tastes: Tastes, history: ClickLog) -> Lists:
    """The same lists, with their `personal` effects."""
    page_of, distinct = pd.factorize(combine(*askers))
    first = first_of(page_of, len(distinct))
    pages = np.zeros(len(first), PAGE)
    for name, column in askers._asdict().items():
        pages[name] = column[first]
    pages["length"] = np.bincount(page_of)

    by_page = np.argsort(page_of, kind="stable")
    traits = Traits.of(lists, tastes.fields).take(by_page)
    effects = replayed_effects(tastes, history, pages, traits.take)
    return lists._replace(personal=effects[np.argsort(by_page)])
