"""Which records of a workspace's files are certain users', and taking them out."""

import hashlib
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.ops.workspace import Workspace, role_of
from ulter.sources.schema import ReadOptions
from ulter.sources.sieve import Choice, Keys, among, sift
from ulter.sources.source import KINDS, Source

FORGOTTEN_FILE = "forgotten.txt"


def mark_of(user: str) -> str:
    return hashlib.sha256(user.encode(errors="replace")).hexdigest()


def has_records(source: Source) -> bool:
    """A LETOR file holds no user and no query text."""
    return role_of(source.name) != "judgments" or (source.ending in KINDS and source.ending != ".txt")


def sifted(
    source: Source, options: ReadOptions, stays: Choice, target: Path | None = None, *, timed: bool = False
) -> tuple[int, int]:
    return sift(source, options, role_of(source.name) == "clicks", stays, target, timed=timed)


def rewrite(source: Source, options: ReadOptions, stays: Choice, *, timed: bool = False) -> None:
    """In place, in one step. A file with nothing left is removed."""
    assert source.path
    partial = source.path.with_name(f".{source.path.name}.partial")
    try:
        kept, dropped = sifted(source, options, stays, partial, timed=timed)
        if dropped and kept:
            with partial.open("rb") as file:
                os.fsync(file.fileno())
            partial.replace(source.path.resolve())  # if it is a link, the rows are in the file behind it
        elif dropped:
            source.path.unlink()
    finally:
        partial.unlink(missing_ok=True)


@dataclass
class Traces:
    """What some users left: their own records, those of their impressions, and those of queries that only they made."""

    is_theirs: Callable[[Array], Array]  # for user ids
    impressions: set[str] = field(default_factory=set)
    queries: set[str] = field(default_factory=set)
    named_in: set[Path] = field(default_factory=set)  # the files that name one of them

    @classmethod
    def found_in(cls, sources: Sequence[Source], options: ReadOptions, is_theirs: Callable[[Array], Array]) -> "Traces":
        traces = cls(is_theirs)
        for source in sources:
            if sifted(source, options, traces._gather)[1] and source.path:
                traces.named_in.add(source.path)
        for source in sources:
            if traces.queries and role_of(source.name) == "clicks":
                sifted(source, options, traces._spare_shared_queries)
        return traces

    def _own(self, keys: Keys) -> tuple[Array, Array]:
        """Which records name one of them, and which name nobody."""
        own, nameless = np.zeros(len(keys.query), bool), np.ones(len(keys.query), bool)
        for ids in keys.users:
            own, nameless = own | self.is_theirs(ids), nameless & (ids == "")
        return own, nameless

    def _gather(self, keys: Keys) -> Array:
        own = self._own(keys)[0]
        self.impressions |= set(keys.impression[own]) - {""}
        self.queries |= set(keys.query[own]) - {""}
        return ~own

    def _by_person(self, keys: Keys) -> Array:
        own, nameless = self._own(keys)
        return own | (nameless & among(keys.impression, self.impressions))

    def _spare_shared_queries(self, keys: Keys) -> Array:
        others = ~self._by_person(keys)
        self.queries -= set(keys.query[others])
        return others

    def stays(self, keys: Keys) -> Array:
        return ~(self._by_person(keys) | among(keys.query, self.queries))


def one_of(users: Iterable[str]) -> Callable[[Array], Array]:
    wanted = set(users)
    return lambda ids: among(ids, wanted)


def without_the_forgotten(workspace: Workspace, draft: Path, target: Path) -> None:
    """The source may still hold users who have been erased here. Their ids are kept only as hashes."""
    if not (listed := workspace.root / FORGOTTEN_FILE).exists():
        return
    marks = set(listed.read_text(encoding="utf-8").split())

    def is_theirs(ids: Array) -> Array:
        codes, distinct = pd.factorize(ids)
        return np.array([mark_of(user) in marks for user in distinct], bool)[codes]

    source, options = Source(target.relative_to(workspace.root).as_posix(), draft), workspace.settings.read_options()
    if (traces := Traces.found_in([source], options, is_theirs)).named_in:
        rewrite(source, options, traces.stays)
