"""For the serving path: randomise a result list, or interleave two, and say what to log.

This file needs only the standard library, so it can be copied into a service as it is. Every choice
follows from the impression id and a secret salt: a retried request gets the same page, and nobody
outside can predict it.
"""

import hashlib
import hmac
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple


class Page(NamedTuple):
    results: list[Any]  # what to show, from the top
    rows: list[dict[str, Any]]  # what to log for each result; add `click` when it is known


def _uniforms(salt: str | bytes, impression_id: object, purpose: str) -> Iterator[float]:
    if not salt:
        raise ValueError("salt must be a secret, and not empty")
    key = salt.encode() if isinstance(salt, str) else salt
    messages = (f"{purpose}:{count}:{impression_id}".encode() for count in itertools.count())
    return (
        (int.from_bytes(hmac.digest(key, message, hashlib.sha256)[:8]) >> 11) / 2**53
        for message in messages
    )


def intervene(
    ranked: Sequence[Any],
    impression_id: object,
    design: str = "swap",
    share: float = 0.1,
    *,
    salt: str | bytes,
    cutoff: int | None = None,
    depth: int | None = None,
    pinned: Collection[Any] = (),
) -> Page:
    """Apply `design` to a `share` of impressions.

    Args:
        ranked: result ids, best first. For explore, include those below the cutoff.
        design: "swap" exchanges the top result with a uniform rank, "adjacent" exchanges a uniform
            rank with the one above it, "shuffle" reorders at random, and "explore" fills the last
            slot from below the cutoff.
        cutoff: how many results are shown; all by default.
        depth: move only the top `depth` results.
        pinned: those of `ranked`, such as adverts, that keep their slots.
    """
    fixed = {rank for rank, result in enumerate(ranked) if result in pinned}
    order, shared = draw_order(
        len(ranked), impression_id, design, share, salt, cutoff, depth, fixed
    )
    rows = [
        {"impression_id": impression_id, **shared, "doc_id": ranked[rank], "position": position}
        | {"original_position": rank + 1}
        | ({"pinned": int(rank in fixed)} if pinned else {})
        for position, rank in enumerate(order, 1)
    ]
    return Page([ranked[rank] for rank in order], rows)


def draw_order(
    count: int,
    impression_id: object,
    design: str,
    share: float,
    salt: str | bytes,
    cutoff: int | None = None,
    depth: int | None = None,
    fixed: Collection[int] = (),
) -> tuple[list[int], dict[str, Any]]:
    """`intervene` on the ranks from 0 to `count`: the rank in each slot, and what to log for the whole page."""
    if design not in ("swap", "adjacent", "shuffle", "explore"):
        raise ValueError(f"design must be swap, adjacent, shuffle or explore, not {design!r}")
    if not 0 <= share <= 1 or any(limit is not None and limit < 1 for limit in (cutoff, depth)):
        raise ValueError("share must be between 0 and 1, and cutoff and depth at least 1")
    if design == "explore" and cutoff is None:
        raise ValueError("explore needs a cutoff")
    draws, order = _uniforms(salt, impression_id, design), list(range(count))[:cutoff]
    shared = {"intervention": "none", "shuffle_depth": None, "candidate_count": count}
    if next(draws) >= share:
        return order, shared
    slots = [rank for rank in order[: None if design == "explore" else depth] if rank not in fixed]
    below = [rank for rank in range(len(order), count) if rank not in fixed]
    if not slots or (design == "explore" and not below):
        return order, shared
    if design == "explore":
        order[slots[-1]] = below[int(next(draws) * len(below))]
    elif design == "shuffle":
        for slot, rank in zip(slots, sorted(slots, key=lambda _: next(draws)), strict=True):
            order[slot] = rank
        shared["shuffle_depth"] = slots[-1] + 1
    else:
        drawn = int(next(draws) * len(slots))
        one, other = slots[drawn], slots[0 if design == "swap" else max(drawn - 1, 0)]
        order[one], order[other] = other, one
    return order, shared | {"intervention": "swap" if design == "adjacent" else design}


def interleave(
    champion: Sequence[Hashable],
    challenger: Sequence[Hashable],
    impression_id: object,
    method: str = "team-draft",
    *,
    salt: str | bytes,
    cutoff: int | None = None,
) -> Page:
    """Mix two rankings into one page, by "team-draft" or "balanced" interleaving."""
    if method not in ("team-draft", "balanced"):
        raise ValueError(f"method must be team-draft or balanced, not {method!r}")
    draws = _uniforms(salt, impression_id, method)
    rankings = {"champion": champion, "challenger": challenger}
    teams = sorted(rankings, key=lambda _: next(draws))
    shown: dict[Hashable, dict[str, Any]] = {}
    if method == "balanced":
        ranks = {
            f"{team}_rank": {doc: rank for rank, doc in enumerate(rankings[team], 1)}
            for team in teams
        }
        for doc in itertools.chain.from_iterable(
            zip(*(rankings[team] for team in teams), strict=False)
        ):
            shown.setdefault(doc, {column: rank.get(doc) for column, rank in ranks.items()})
    else:
        queues = {
            team: (doc for doc in ranking if doc not in shown) for team, ranking in rankings.items()
        }
        # Once one side has run out, later picks would favour the other, so the rest belong to no team.
        while all(any(doc not in shown for doc in ranking) for ranking in rankings.values()):
            for team in sorted(teams, key=lambda _: next(draws)):
                for doc in itertools.islice(queues[team], 1):
                    shown[doc] = {"team": team}
    for doc in itertools.chain(champion, challenger):
        shown.setdefault(doc, dict.fromkeys(["team"] if method == "team-draft" else ranks))
    rows = [
        {"impression_id": impression_id, "doc_id": doc, "position": position, **fields}
        for position, (doc, fields) in enumerate(shown.items(), 1)
    ][:cutoff]
    return Page([row["doc_id"] for row in rows], rows)
