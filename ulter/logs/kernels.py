"""Compiled passes that build a log's pages and lists. The rows of one page are adjacent."""

import numpy as np

from ulter.arrays import Array
from ulter.compilation import kernel

SWAP, SHUFFLE, EXPLORE = 1, 2, 3
SHARED_POSITION, NO_ORIGINAL, NOT_A_PERMUTATION, BAD_EXPLORE = 1, 2, 3, 4
CUT_SHORT, SHIFTED = (
    5,
    6,
)  # results came from below the last row; in the second, each from one place lower than a row


@kernel()
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


@kernel(inline="always")
def _sort_by_position(rows: Array, outcomes: Array, first: int, end: int) -> None:
    for index in range(first + 1, end):
        if rows[index]["position"] < rows[index - 1]["position"]:
            order = first + np.argsort(rows[first:end]["position"])
            rows[first:end] = rows[order]
            outcomes[first:end] = outcomes[order]
            break


@kernel()
def hash_pages(
    rows: Array, outcomes: Array, length: Array, candidate_key: Array
) -> tuple[Array, Array]:
    """Sort each fragment by position. Returns a hash of what it shows where, and whether a position repeats."""
    key = np.zeros(len(length), np.uint64)
    repeats = np.zeros(len(length), np.bool_)
    first = 0
    for fragment in range(len(length)):
        end = first + length[fragment]
        _sort_by_position(rows, outcomes, first, end)
        for index in range(first, end):
            row = rows[index]
            place = _mixed(np.uint64(row["position"] * 2**16 + row["logged_rank"] + 1))
            key[fragment] += _mixed(candidate_key[row["item"]] + place)
            repeats[fragment] |= index > first and row["position"] == rows[index - 1]["position"]
        first = end
    return key, repeats


@kernel()
def place_rows(source: Array, candidate: Array, shift: int, target: Array, rows: Array) -> None:
    """Copy rows to their `target` places, with positions counted from 1."""
    for index in range(len(source)):
        row = rows[target[index]]
        given = source[index]
        row["item"] = candidate[index]
        row["position"] = given["position"] + shift
        rank = given["logged_rank"]
        if rank < 0:
            row["logged_rank"] = 0
        elif rank + shift == 0:
            # 0 stands for an unknown rank, so a real 0 in a file that counts from 1 must stay wrong.
            row["logged_rank"] = -1
        else:
            row["logged_rank"] = rank + shift


@kernel()
def _deduplicate(rows: Array, outcomes: Array) -> tuple[int, int]:
    """The rows that remain, and a position that holds two different ones (or 0)."""
    kept, shared = 1, 0
    for index in range(1, len(rows)):
        row, last = rows[index], rows[kept - 1]
        if row["position"] != last["position"]:
            if kept != index:
                rows[kept], outcomes[kept] = row, outcomes[index]
            kept += 1
        elif (
            row["item"] != last["item"]
            or row["logged_rank"] != last["logged_rank"]
            or outcomes[index] != outcomes[kept - 1]
        ):
            shared = row["position"]
    return kept, shared


@kernel()
def _settle_ranks(
    rows: Array, kind: int, candidate_count: int, depth: int, mark: Array, stamp: int
) -> int:
    """Fill in the ranker's own order where the design implies it; return the fault, if any."""
    known = 0
    for row in rows:
        known += row["logged_rank"] != 0
    if kind == 0 or (kind == SHUFFLE and known < len(rows)):
        for row in rows:
            row["logged_rank"] = row["position"] if kind == 0 else 0
        return 0
    if known < len(rows):
        return NO_ORIGINAL
    if kind == EXPLORE:
        for row in rows[:-1]:
            if row["logged_rank"] != row["position"]:
                return BAD_EXPLORE
        last = rows[-1]
        drawn = last["position"] <= last["logged_rank"] <= max(candidate_count, last["position"])
        return 0 if drawn and candidate_count > 0 else BAD_EXPLORE
    for row in rows:
        mark[row["position"]] = stamp
    last, drawn_from = rows[-1]["position"], max(candidate_count, depth)
    below, lead = 0, 0
    for row in rows:
        rank = row["logged_rank"]
        never_loaded = (
            rank > last and (rank <= drawn_from or not drawn_from) and mark[rank] != -2 - stamp
        )
        if rank < 0 or not (mark[rank] == stamp or never_loaded):
            return NOT_A_PERMUTATION
        mark[rank] = -2 - stamp  # taken
        below, lead = below + never_loaded, lead + rank - row["position"]
    return (
        0
        if not below
        else SHIFTED
        if mark[rows[0]["position"]] == stamp and lead == len(rows)
        else CUT_SHORT
    )


@kernel()
def tidy(
    rows: Array,
    outcomes: Array,
    start: Array,
    length: Array,
    kind: Array,
    candidate_count: Array,
    depth: Array,
) -> tuple[Array, Array]:
    """Order each page by position and drop repeated rows. Returns its fault, and the position if that is shared."""
    mark = np.full(2**15, -1, np.int64)
    fault, shared = np.zeros(len(start), np.int8), np.zeros(len(start), np.int16)
    for page in range(len(start)):
        first, end = start[page], start[page] + length[page]
        _sort_by_position(rows, outcomes, first, end)
        length[page], shared[page] = _deduplicate(rows[first:end], outcomes[first:end])
        if shared[page]:
            fault[page] = SHARED_POSITION
        else:
            fault[page] = _settle_ranks(
                rows[first : first + length[page]],
                kind[page],
                candidate_count[page],
                depth[page],
                mark,
                page,
            )
    return fault, shared


@kernel()
def describe(
    rows: Array, start: Array, length: Array, candidate_hash: Array, covered: Array, explores: bool
) -> tuple[Array, Array, Array]:
    """Each page's list key, its rows that have features, and which positions occur."""
    key, with_features = np.zeros(len(start), np.uint64), np.zeros(len(start), np.int32)
    shown = np.zeros(2**15, np.bool_)
    for page in range(len(start)):
        mine = rows[start[page] : start[page] + length[page]]
        last = mine[-1]["position"]
        for row in mine:
            # An explore slot changes the last result, and the list is still the same list.
            if not explores or row["logged_rank"] < last or len(mine) == 1:
                key[page] += candidate_hash[row["item"]]
            shown[row["position"]] = True
            with_features[page] += covered[row["item"]]
    return key, with_features, shown


@kernel()
def collect_items(
    rows: Array, start: Array, length: Array, list_of: Array, candidates: int, item_candidate: Array
) -> Array:
    """Gather each list's candidates, in order, from pages that come sorted by list. Returns list offsets."""
    offsets, latest, items = (
        np.zeros(list_of[-1] + 2, np.int64),
        np.full(candidates, -1, np.int32),
        0,
    )
    for page, code in enumerate(list_of):
        for row in rows[start[page] : start[page] + length[page]]:
            if latest[row["item"]] != code:
                latest[row["item"]], place = code, items
                while place > offsets[code] and item_candidate[place - 1] > row["item"]:
                    item_candidate[place] = item_candidate[place - 1]
                    place -= 1
                item_candidate[place] = row["item"]
                items += 1
        offsets[code + 1] = items
    return offsets


@kernel()
def number_items(
    rows: Array, start: Array, length: Array, list_of: Array, offsets: Array, item_candidate: Array
) -> None:
    """Replace each row's candidate by its item."""
    for page, code in enumerate(list_of):
        members = item_candidate[offsets[code] : offsets[code + 1]]
        for row in rows[start[page] : start[page] + length[page]]:
            candidate, place = row["item"], 0
            if len(members) > 64:
                place = np.searchsorted(members, candidate)
            else:
                for index in range(len(members)):  # counting has no branch to mispredict
                    place += members[index] < candidate
            row["item"] = offsets[code] + place


@kernel()
def locate(distinct: Array, keys: Array) -> Array:
    """Where each key is in `distinct`, which holds sorted hashes: their top bits say where to look."""
    shift = np.uint64(64 - max(int(np.log2(len(distinct))), 1))
    first = np.zeros(int(np.uint64(2**64 - 1) >> shift) + 1, np.int32)
    for index in range(len(distinct) - 1, -1, -1):
        first[distinct[index] >> shift] = index
    codes = np.empty(len(keys), np.int32)
    for index, key in enumerate(keys):
        code = first[key >> shift]
        while distinct[code] != key:
            code += 1
        codes[index] = code
    return codes


def encode_hashes(keys: Array) -> tuple[Array, Array]:
    """A code for each hash, and the distinct ones in sorted order."""
    distinct = np.sort(keys)
    distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
    return locate(distinct, keys), distinct


@kernel()
def copy_by_order(
    rows: Array, start: Array, length: Array, item_candidate: Array, explores: bool, copy: Array
) -> Array:
    """Copy pages with candidates in place of items, and hash each one's logged order."""
    key, write = np.zeros(len(start), np.uint64), 0
    for page in range(len(start)):
        mine = rows[start[page] : start[page] + length[page]]
        for row in mine:
            copy[write] = row
            copy[write]["item"] = item_candidate[row["item"]]
            rank = row["logged_rank"] or row["position"]
            if not explores or rank < mine[-1]["position"]:
                mixed = np.uint64(row["item"] * 2**15 + rank) * np.uint64(0x9E3779B97F4A7C15)
                key[page] += (mixed ^ (mixed >> np.uint64(29))) * np.uint64(0xBF58476D1CE4E5B9)
            write += 1
    return key
