"""The moves of the champion alias, and what they imply."""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass
from typing import Literal

from ulter.errors import require_format

# How a move came about. `outside` is one that ulter found already made, as in the MLflow UI.
# `ulter serve` takes a losing champion off with a `fallback`, and brings it back with a `restore`.
Action = Literal["gate", "promote", "rollback", "outside", "fallback", "restore"]

FORMAT_VERSION = 1


@dataclass(frozen=True)
class Move:
    """One change of the champion, from version `before` to version `after`."""

    action: Action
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
        elif move.action == "fallback":
            line = [number for number in line if number not in (move.before, move.after)]
            if move.after is not None:
                line.append(move.after)
        elif move.after is not None:
            line.append(move.after)
    return line


def rejected(moves: Sequence[Move]) -> set[int]:
    """Versions that a person or the service went back from, since a person last chose to go forward."""
    versions: set[int] = set()
    for move in moves:
        if move.action == "gate":
            continue
        if move.action == "restore":
            versions -= {move.after}
            continue
        is_older = (move.after or 0) < (move.before or 0)
        went_back = move.action in ("rollback", "fallback") or is_older
        if went_back and move.before is not None:
            versions.add(move.before)
            versions -= {move.after}
        else:
            versions = set()
    return versions
