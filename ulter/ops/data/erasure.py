"""Which records of a workspace's files are certain users', and taking records out of a file."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.ops.data.forgotten import Forgotten
from ulter.ops.files import DRAFT_ENDING, draft_for, move_into_place
from ulter.ops.workspace import Workspace, role_of
from ulter.sources.owners import Keys, among, plain_id
from ulter.sources.record_format import FEEDBACK, is_recorded
from ulter.sources.schema import ReadOptions
from ulter.sources.sieve import Choice, Counts, sift
from ulter.sources.source import Source

IdTest = Callable[[str], bool]


def sifted(
    source: Source,
    options: ReadOptions,
    stays: Choice,
    target: Path | None = None,
    *,
    timed: bool = False,
) -> Counts:
    """Count the records of a workspace's file that stay and that go. With a `target`, write those that stay there."""
    return sift(source, options, role_of(source.name), stays, target, timed=timed)


def scan(
    source: Source, options: ReadOptions, visit: Callable[[Keys], None], *, timed: bool = False
) -> None:
    """Show `visit` the keys of every record, some at a time."""

    def keep_all(keys: Keys) -> Array:
        visit(keys)
        return np.ones(len(keys.impression), bool)

    sifted(source, options, keep_all, timed=timed)


def rewrite(source: Source, options: ReadOptions, stays: Choice, *, timed: bool = False) -> int:
    """Take records out of a file in one step, and return how many. A file with nothing left is removed."""
    assert source.path
    with draft_for(source.path) as draft:
        counts = sifted(source, options, stays, draft, timed=timed)
        if counts.dropped and counts.kept:
            move_into_place(draft, source.path)
        elif counts.dropped:
            source.path.unlink()
    return counts.dropped


def hide_drafts(workspace: Workspace) -> None:
    """Keep DVC from recording what a killed `rewrite` left."""
    workspace.hide_from_dvc(f".*{DRAFT_ENDING}")


def is_linked(workspace: Workspace, name: str) -> bool:
    """Whether this file is a link, or lies behind one. ulter may read it, and never changes it."""
    path = workspace.root / name
    return path.resolve() != path


def matching(ids: Array, test: IdTest) -> Array:
    """`test` for each id, asked once for each distinct one."""
    codes, distinct = pd.factorize(ids)
    answers = [bool(text) and test(text) for text in distinct]
    return np.array(answers, bool)[codes]


@dataclass
class Traces:
    """What some users left: their own records, those of their impressions, and those of queries that only they made."""

    is_theirs: IdTest  # for a user's id
    # For the id of an impression that these files may no longer hold.
    was_their_page: IdTest | None = None
    people: set[str] = field(default_factory=set)  # the ids that matched
    impressions: set[str] = field(default_factory=set)
    sessions: set[str] = field(default_factory=set)
    orders: set[str] = field(default_factory=set)
    queries: set[str] = field(default_factory=set)
    named_in: set[Path] = field(default_factory=set)  # the files that name one of them
    any_user_named: bool = False  # whether any record has a user's id at all

    def gather(self, sources: Sequence[Source], options: ReadOptions) -> None:
        """Find the traces in these files: first all that names the users, then leave out what others share."""
        for source in sources:
            if sifted(source, options, self._note_own).dropped and source.path:
                self.named_in.add(source.path)
        if not self.people:
            return
        logs = [source for source in sources if role_of(source.name) == "clicks"]
        for source in logs:
            scan(source, options, self._spare_what_others_share)
        for source in logs:
            if is_recorded(source.name, FEEDBACK):
                scan(source, options, self._note_orders)

    def stays(self, keys: Keys) -> Array:
        """For each record, whether it is none of these traces."""
        return ~(self._by_them(keys) | among(keys.query, self.queries))

    def _names_them(self, keys: Keys) -> Array:
        names_them = np.zeros(len(keys.impression), bool)
        for ids in keys.users:
            names_them |= matching(ids, self.is_theirs)
        return names_them

    def _by_them(self, keys: Keys) -> Array:
        """The records that name them, and those of their impressions, sessions or orders that name nobody."""
        nameless_impression = np.where(keys.names_a_user, "", keys.impression)
        of_their_page = among(nameless_impression, self.impressions)
        if self.was_their_page:
            of_their_page = of_their_page | matching(nameless_impression, self.was_their_page)
        if keys.session is not None and keys.order is not None:
            names_no_page = ~keys.names_a_user & (keys.impression == "")
            of_their_visit = among(keys.session, self.sessions)
            of_their_order = (keys.session == "") & among(keys.order, self.orders)
            of_their_page = of_their_page | (names_no_page & (of_their_visit | of_their_order))
        return self._names_them(keys) | of_their_page

    def _note_own(self, keys: Keys) -> Array:
        """Note the ids, impressions and queries of the records that name them. Returns which records do not."""
        own = self._names_them(keys)
        for ids in keys.users:
            named = set(ids[own])
            self.people.update(user for user in named if user and self.is_theirs(user))
        self.impressions |= set(keys.impression[own]) - {""}
        if keys.session is not None:
            self.sessions |= set(keys.session[own]) - {""}
        self.queries |= set(keys.query[own]) - {""}
        self.any_user_named |= bool(keys.names_a_user.any())
        return ~own

    def _note_orders(self, keys: Keys) -> None:
        """An order may be theirs only through its page or its session, so this comes once those are settled."""
        if keys.order is not None:
            self.orders |= set(keys.order[self._by_them(keys)]) - {""}

    def _spare_what_others_share(self, keys: Keys) -> None:
        """Someone else may have made the same query, or been given the same impression or session id."""
        others = ~self._by_them(keys)
        self.queries -= set(keys.query[others])
        self.impressions -= set(keys.impression[others & keys.is_page])
        if keys.session is not None:
            self.sessions -= set(keys.session[others & keys.names_a_user])


def leave_out(
    forgotten: Forgotten, drafts: Sequence[Source], options: ReadOptions, *, clicks_come_apart: bool
) -> None:
    """Take erased users out of downloads, since their source may still hold them.

    If clicks may come in another file than their pages, those users' pages are noted too.
    """

    def is_theirs(user: str) -> bool:
        return forgotten.holds_user(user) or forgotten.holds_user(plain_id(user))

    traces = Traces(is_theirs, forgotten.holds_page if clicks_come_apart else None)
    traces.gather(drafts, options)
    if clicks_come_apart:
        forgotten.add([], traces.impressions)
    if traces.people or clicks_come_apart:
        for draft in drafts:
            rewrite(draft, options, traces.stays)
