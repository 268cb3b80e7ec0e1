"""The moves of the champion alias, and what they imply."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from ulter.errors import require_format

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Move:
    """`outside` is a move that ulter found already made, as in the MLflow UI."""

    action: Literal["gate", "promote", "rollback", "outside"]
    before: int | None
    after: int | None
    who: str
    when: str
    why: str

    def to_json(self) -> str:
        return json.dumps({"format": "ulter history", "version": FORMAT_VERSION, **asdict(self)})

    @classmethod
    def from_json(cls, text: str) -> "Move":
        stored = json.loads(text)
        require_format(stored, "ulter history", FORMAT_VERSION)
        return cls(**{name: stored[name] for name in cls.__dataclass_fields__})


def succession(moves: Sequence[Move]) -> list[int]:
    """The champions that a rollback can return through, with the present one last.

    A rollback undoes the last move that was not itself one, whoever made it and in whichever direction.
    """
    line: list[int] = []
    for move in moves:
        if move.action == "rollback":
            while line and line[-1] != move.after:
                line.pop()
        elif move.after is not None:
            line.append(move.after)
    return line


def rejected(moves: Sequence[Move]) -> set[int]:
    """Versions that a person went back from, since a person last chose to go forward."""
    versions: set[int] = set()
    for move in moves:
        if move.action == "gate":
            continue
        if move.before is not None and (
            move.action == "rollback" or (move.after or 0) < move.before
        ):
            versions = (versions | {move.before}) - {move.after}
        else:
            versions = set()
    return versions
