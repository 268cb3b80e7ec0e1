"""The moves of the champion alias, and what they imply."""

import json
from collections.abc import Mapping, Sequence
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


@dataclass(frozen=True)
class Policies:
    """Which versions are renewals of one another. What befalls one of them befalls them all."""

    by_version: Mapping[int, int]

    def of(self, number: int | None) -> int:
        """The number of the version that first had these weights; 0 for no version."""
        return self.by_version.get(number, number) if number else 0


NO_RENEWALS = Policies({})


def succession(moves: Sequence[Move], policies: Policies = NO_RENEWALS) -> list[int]:
    """The champions that a rollback can return through, with the present one last.

    A rollback undoes the last move that was not itself one, whoever made it and in whichever direction.
    """
    line: list[int] = []
    for move in moves:
        if move.action == "rollback":
            while line and line[-1] != move.after:
                line.pop()
        elif move.action == "fallback":
            moved = (policies.of(move.before), policies.of(move.after))
            line = [number for number in line if policies.of(number) not in moved]
            if move.after is not None:
                line.append(move.after)
        elif move.after is not None:
            line.append(move.after)
    return line


def rejected(moves: Sequence[Move], policies: Policies = NO_RENEWALS) -> set[int]:
    """Versions that a person or the service went back from, since a person last chose to go forward.

    Each stands for all the renewals of its policy.
    """
    by_policy: dict[int, int] = {}
    for move in moves:
        before = policies.of(move.before)
        after = policies.of(move.after)
        if move.action == "gate" or before == after:
            continue
        went_back = move.action in ("rollback", "fallback") or after < before
        if move.action == "restore":
            by_policy.pop(after, None)
        elif went_back and move.before is not None:
            by_policy[before] = move.before
            by_policy.pop(after, None)
        else:
            by_policy = {}
    return set(by_policy.values())
