"""For the serving path: randomise a result list, or interleave two, and say what to log.

This file needs only the standard library, so it can be copied into a service as it is. Every choice
follows from the impression id and a secret salt: a retried request gets the same page, and nobody
outside can predict it.
"""

import hmac
import itertools
from collections.abc import Collection, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

Rankings = dict[str, Sequence[Hashable]]  # by team
Picks = dict[Hashable, dict[str, object]]  # each result, from the top, and what to log for it

DESIGNS = ("swap", "adjacent", "shuffle", "explore", "swap+explore")


class Page(NamedTuple):
    """One page of results, and its rows for the click log."""

    results: list[Any]  # what to show, from the top
    rows: list[dict[str, Any]]  # what to log for each result; add `click` when it is known


def _uniforms(salt: str | bytes, impression_id: object, purpose: str) -> Iterator[float]:
    """Endless numbers from 0 to 1, the same for the same arguments."""
    if not salt:
        raise ValueError("salt must be a secret, and not empty")
    key = salt.encode() if isinstance(salt, str) else salt

    def draw(count: int) -> float:
        digest = hmac.digest(key, f"{purpose}:{count}:{impression_id}".encode(), "sha256")
        bits = int.from_bytes(digest[:8]) >> 11  # a float holds 53
        return bits / 2**53

    return map(draw, itertools.count())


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
            slot from below the cutoff. "swap+explore" swaps on half of those impressions and
            explores on the rest, mostly just below the cutoff.
        cutoff: how many results are shown; all by default.
        depth: move only the top `depth` results.
        pinned: those of `ranked`, such as adverts, that keep their slots.
    """
    fixed = {rank for rank, result in enumerate(ranked) if result in pinned}
    order, shared = draw_order(
        len(ranked), impression_id, design, share, salt, cutoff, depth, fixed
    )
    rows = []
    for position, rank in enumerate(order, 1):
        row = {"impression_id": impression_id, **shared}
        row |= {"doc_id": ranked[rank], "position": position, "original_position": rank + 1}
        if pinned:
            row["pinned"] = int(rank in fixed)
        rows.append(row)
    return Page([ranked[rank] for rank in order], rows)


def no_intervention(count: int) -> dict[str, Any]:
    """What to log for a page of so many candidates that was left as it was."""
    return {"intervention": "none", "shuffle_depth": None, "candidate_count": count}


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
    if design not in DESIGNS:
        raise ValueError(f"design must be one of {', '.join(DESIGNS)}, not {design!r}")
    if not 0 <= share <= 1 or any(limit is not None and limit < 1 for limit in (cutoff, depth)):
        raise ValueError("share must be between 0 and 1, and cutoff and depth at least 1")
    if "explore" in design and cutoff is None:
        raise ValueError("explore needs a cutoff")
    draws = _uniforms(salt, impression_id, design)
    is_mixed = design == "swap+explore"
    if is_mixed:
        design = "swap" if next(draws) < 0.5 else "explore"
    order = list(range(count))[:cutoff]
    shared = no_intervention(count)
    if next(draws) >= share:
        return order, shared
    in_reach = order if design == "explore" else order[:depth]
    slots = [rank for rank in in_reach if rank not in fixed]
    below = [rank for rank in range(len(order), count) if rank not in fixed]
    if not slots or (design == "explore" and not below):
        return order, shared
    if design == "explore":
        place = _near_the_page if is_mixed else _anywhere
        order[slots[-1]] = below[place(next(draws), len(below))]
    elif design == "shuffle":
        shuffled = sorted(slots, key=lambda _: next(draws))
        for slot, rank in zip(slots, shuffled, strict=True):
            order[slot] = rank
        shared["shuffle_depth"] = slots[-1] + 1
    else:
        drawn = int(next(draws) * len(slots))
        partner = 0 if design == "swap" else max(drawn - 1, 0)
        one = slots[drawn]
        other = slots[partner]
        order[one], order[other] = other, one
    return order, shared | {"intervention": "swap" if design == "adjacent" else design}


def _anywhere(draw: float, count: int) -> int:
    return int(draw * count)


def _near_the_page(draw: float, count: int) -> int:
    """A place from 0, the nth with a chance of about 1 / n.

    The gate judges a rank only once all those above it are well tried. So this lets the depth grow rank by rank, where
    even chances would leave it at the cutoff until every rank had enough.
    """
    return min(int((count + 1) ** draw), count) - 1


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
    if method == "balanced":
        shown = _balanced(rankings, teams)
        no_side = {f"{team}_rank": None for team in teams}
    else:
        shown = _team_draft(rankings, teams, draws)
        no_side = {"team": None}
    for doc in itertools.chain(champion, challenger):
        shown.setdefault(doc, dict(no_side))
    rows = [
        {"impression_id": impression_id, "doc_id": doc, "position": position, **fields}
        for position, (doc, fields) in enumerate(shown.items(), 1)
    ][:cutoff]
    return Page([row["doc_id"] for row in rows], rows)


def _balanced(rankings: Rankings, teams: list[str]) -> Picks:
    """The teams take turns in one order, each with its next result. A result logs its rank on both sides."""
    ranks = {team: {doc: rank for rank, doc in enumerate(rankings[team], 1)} for team in teams}
    first, second = teams
    shown: Picks = {}
    for pair in zip(rankings[first], rankings[second], strict=False):
        for doc in pair:
            shown.setdefault(doc, {f"{team}_rank": ranks[team].get(doc) for team in teams})
    return shown


def _team_draft(rankings: Rankings, teams: list[str], draws: Iterator[float]) -> Picks:
    """In each round a coin says who picks first, and each team picks its best result that is not yet shown."""
    shown: Picks = {}

    def next_pick(team: str) -> list[Hashable]:
        """One result, or none if the team has run out."""
        waiting = (doc for doc in rankings[team] if doc not in shown)
        return list(itertools.islice(waiting, 1))

    # Once one side has run out, later picks would favour the other, so the rest belong to no team.
    while all(map(next_pick, teams)):
        for team in sorted(teams, key=lambda _: next(draws)):
            for doc in next_pick(team):
                shown[doc] = {"team": team}
    return shown
