"""The events that share a request's id, and the showing of one list that some of its views add up to."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from ulter.sources.events.staging import SEPARATOR

SECOND = 1_000_000
MINUTE = 60 * SECOND
VISIT = 30 * MINUTE  # analytics tools end a session after so long a pause
AT_ONCE = (
    SECOND // 2
)  # a client sends the parts of a page in one loop, but each is a request of its own
LOOK_BACK = 50  # views or lists; it bounds the work on a robot's events


class Entry(NamedTuple):
    """A view or an action. Staging describes the fields; those of the other kind are None."""

    turn: int  # its place in the order in which they happened
    id: str
    number: int
    is_view: bool
    time: int
    sequence: str
    by_person: bool
    list_id: str | None
    list_name: str | None
    # Of a view.
    about: str
    docs: list[str]
    positions: list[int]
    skipped: int
    numbered: bool
    unplaced: bool
    broken: bool
    content: int
    # Of an action.
    doc: str | None
    ordinal: int | None
    click: bool
    seen: bool

    @property
    def query(self) -> str:
        return self.about.partition(SEPARATOR)[0]

    @property
    def page_load(self) -> str:
        return self.sequence.partition(SEPARATOR)[0]

    def may_share_a_list(self, other: "Entry") -> bool:
        """Sites give some events the list's id, some its name, and some both or neither."""
        if self.list_id and other.list_id:
            return self.list_id == other.list_id
        return not self.list_name or not other.list_name or self.list_name == other.list_name


class Part(NamedTuple):
    """A view within a showing."""

    view: Entry
    moved: int = 0  # added to its positions
    overlap: Sequence[int] = ()  # its positions that an earlier part gave already


@dataclass
class Showing:
    """One list as one person saw it: an impression."""

    parts: list[Part]
    page_start: int = 0  # how many results came before it, if the views did not say so themselves
    search: int = 0  # the same for the pages of one search
    sighted: set[str | None] = field(
        default_factory=set
    )  # results that actions say were on the page

    def __post_init__(self) -> None:
        views = [part.view for part in self.parts]
        self.first, self.last = min(views), max(views)
        self.about = self.first.about
        self.broken = any(view.broken for view in views)
        self.slots = {
            position + part.moved: doc
            for part in self.parts
            for position, doc in zip(part.view.positions, part.view.docs, strict=True)
        }
        self.skipped = min(part.view.skipped + part.moved for part in self.parts)

    def clashes_with(self, other: "Showing") -> bool:
        return any(self.slots.get(position, doc) != doc for position, doc in other.slots.items())

    def extend(self, other: "Showing") -> None:
        for part in other.parts:
            overlap = [
                position for position in part.view.positions if position + part.moved in self.slots
            ]
            self.parts.append(part._replace(overlap=overlap))
        self.slots |= other.slots
        self.skipped = min(self.skipped, other.skipped)
        self.broken |= other.broken
        self.last = other.last
        if self.about != other.about:
            self.about = SEPARATOR.join(
                own or theirs for own, theirs in _fields(self.about, other.about)
            )


def agree(about: str, other: str) -> bool:
    """Whether two views may be of one search. A field that either lacks says nothing against it."""
    return about == other or all(
        own == theirs for own, theirs in _fields(about, other) if own and theirs
    )


def _fields(about: str, other: str) -> list[tuple[str, str]]:
    return list(zip(about.split(SEPARATOR), other.split(SEPARATOR), strict=False))
