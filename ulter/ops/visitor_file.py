"""The file from which `ulter serve` knows its visitors when it starts. Each run writes it afresh from the log.

It is a row of `Visits` in the shared store. It holds hashes of ids, and no more than a history has room for.
"""

from collections.abc import Iterable, Iterator

import numpy as np

from ulter.arrays import hash_text
from ulter.logs.log import ClickLog
from ulter.ops.shared.opening import shared_store
from ulter.ops.shared.store import SharedStore
from ulter.ops.workspace import Workspace
from ulter.ranking.model.scorer import Scorer
from ulter.ranking.personal.replay import latest_visits
from ulter.sources.schema import DAY
from ulter.state.personal.inputs import KEPT_DAYS
from ulter.state.personal.visits import PAGE, Fields, Visits, of_users

VISITOR_FILE = "visitors-1"  # with the format's version


def write_visitors(workspace: Workspace, log: ClickLog, models: Iterable[Scorer | None]) -> None:
    """With the features that any of these models reads. If none is served with tastes, the file goes."""
    store = shared_store(workspace)
    settings = workspace.settings
    rankers = [model.ranker for model in models if model]
    tastes = [ranker.tastes for ranker in rankers if ranker and ranker.tastes]
    if not (tastes and settings.train.personalise and settings.serving.design == "auto"):
        store.delete_parts(VISITOR_FILE)
        return
    fields = Fields()
    for own in tastes:
        fields = fields.joined(own.fields)
    layout = tastes[0].layout_column
    visits = (
        own for part in _with_every_visitor(log) for own in latest_visits(part, fields, layout)
    )
    write_visits(store, visits)


def _with_every_visitor(log: ClickLog) -> Iterator[ClickLog]:
    """The log, oldest first. A night's sample lacks most visitors, so its latest periods come in full."""
    if log.unsampled is None:
        yield log
        return
    last = int(log["time"].max())
    first = last - KEPT_DAYS * DAY
    in_full_since = max(log.unsampled.since, first)
    earlier = log.by_chance_alone
    yield earlier.select((earlier["time"] >= first) & (earlier["time"] < in_full_since))
    for period in log.unsampled.logs(in_full_since):
        yield period.select((period["time"] >= in_full_since) & (period["time"] <= last + DAY))


def write_visits(store: SharedStore, parts: Iterable[Visits]) -> None:
    store.write_parts(VISITOR_FILE, (visits.to_bytes() for visits in parts))


def read_visitors(store: SharedStore) -> Iterator[Visits]:
    """Nothing if there is no file."""
    return map(Visits.from_bytes, store.read_parts(VISITOR_FILE))


def forget_visitors(store: SharedStore, user_ids: Iterable[str]) -> None:
    """Take out these users' pages, and those of their sessions."""
    if store.last_change(VISITOR_FILE) is None:
        store.delete_parts(VISITOR_FILE)  # a killed run may have left a draft
        return
    # A session may begin in one part of the file, and get its user in another.
    parts = [visits.pages for visits in read_visitors(store)]
    pages = np.concatenate([np.zeros(0, PAGE), *parts])
    theirs = pages["impression"][of_users(pages, hash_text(list(user_ids)))]
    kept = (own.where(~np.isin(own.pages["impression"], theirs)) for own in read_visitors(store))
    write_visits(store, kept)


def trim_visitors(store: SharedStore, first_day: int) -> None:
    """Take out the pages before this day, which is counted from 1970."""
    if store.last_change(VISITOR_FILE):
        first = first_day * DAY
        write_visits(store, (own.where(own.pages["time"] >= first) for own in read_visitors(store)))
