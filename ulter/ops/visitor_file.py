"""The file from which `ulter serve` knows its visitors when it starts. Each run writes it afresh from the log.

It is a row of `Visits`, each after its length. It holds hashes of ids, and no more than a history has room for.
"""

import struct
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from ulter.arrays import hash_text
from ulter.logs.log import ClickLog
from ulter.ops.files import DRAFT_ENDING, draft_for, move_into_place
from ulter.ops.workspace import Workspace
from ulter.ranking.model.scorer import Scorer
from ulter.ranking.personal.replay import latest_visits
from ulter.sources.schema import DAY
from ulter.state.personal.visits import PAGE, Fields, Visits, of_users

VISITOR_FILE = ".ulter/serving/visitors-1"  # with the format's version
LENGTH = struct.Struct("<Q")


def write_visitors(workspace: Workspace, log: ClickLog, models: Iterable[Scorer | None]) -> None:
    """With the features that any of these models reads. If none is served with tastes, the file goes."""
    path = workspace.own_path(VISITOR_FILE)
    settings = workspace.settings
    rankers = [model.ranker for model in models if model]
    tastes = [ranker.tastes for ranker in rankers if ranker and ranker.tastes]
    if not (tastes and settings.train.personalise and settings.serving.design == "auto"):
        _delete(path)
        return
    fields = Fields()
    for own in tastes:
        fields = fields.joined(own.fields)
    write_visits(path, latest_visits(log, fields, tastes[0].layout_column))


def read_visitors(workspace: Workspace) -> Iterator[Visits]:
    """Nothing if there is no file."""
    try:
        file = workspace.own_path(VISITOR_FILE).open("rb")
    except FileNotFoundError:
        return
    with file:
        for header in iter(lambda: file.read(LENGTH.size), b""):
            yield Visits.from_bytes(file.read(LENGTH.unpack(header)[0]))


def last_change(workspace: Workspace) -> tuple[int, int] | None:
    """A mark that changes whenever the file does."""
    try:
        about = (workspace.root / VISITOR_FILE).stat()
    except FileNotFoundError:
        return None
    return about.st_ino, about.st_mtime_ns


def forget_visitors(workspace: Workspace, user_ids: Iterable[str]) -> None:
    """Take out these users' pages, and those of their sessions."""
    path = workspace.own_path(VISITOR_FILE)
    if not path.exists():
        _delete(path)
        return
    # A session may begin in one part of the file, and get its user in another.
    parts = [visits.pages for visits in read_visitors(workspace)]
    pages = np.concatenate([np.zeros(0, PAGE), *parts])
    theirs = pages["impression"][of_users(pages, hash_text(list(user_ids)))]
    write_visits(
        path,
        (own.where(~np.isin(own.pages["impression"], theirs)) for own in read_visitors(workspace)),
    )


def trim_visitors(workspace: Workspace, first_day: int) -> None:
    """Take out the pages before this day, which is counted from 1970."""
    path = workspace.own_path(VISITOR_FILE)
    if path.exists():
        first = first_day * DAY
        write_visits(
            path, (own.where(own.pages["time"] >= first) for own in read_visitors(workspace))
        )


def write_visits(path: Path, parts: Iterable[Visits]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with draft_for(path) as draft:
        with draft.open("wb") as file:
            for visits in parts:
                content = visits.to_bytes()
                file.write(LENGTH.pack(len(content)))
                file.write(content)
        move_into_place(draft, path)


def _delete(path: Path) -> None:
    """Also a draft that a killed run has left."""
    path.unlink(missing_ok=True)
    path.with_name(f".{path.name}{DRAFT_ENDING}").unlink(missing_ok=True)
