"""Compiled passes that build a log's pages and lists. The rows of one page are adjacent."""

import numpy as np

from ulter.arrays import Array, offsets_of, runs_of
from ulter.compilation import inner_kernel, kernel

SWAP, SHUFFLE, EXPLORE = 1, 2, 3
SHARED_POSITION, NO_ORIGINAL, NOT_A_PERMUTATION, BAD_EXPLORE = 1, 2, 3, 4
CUT_SHORT, SHIFTED = (
    5,
    6,
)  # results came from below the last row; in the second, each from one place lower than a row


@kernel(inline="always")
def _mixed(value: np.uint64) -> np.uint64:
    value = (value ^ (value >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    value = (value ^ (value >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return value ^ (value >> np.uint64(31))


def _sort_by_position(rows: Array, outcomes: Array, length: Array) -> Array:
    """Put each page's rows in order, and say for each page whether a position repeats. The pages lie end to end."""
    offsets = offsets_of(length)
    repeats = np.zeros(len(length), np.bool_)
    for run in runs_of(length):
        part = slice(offsets[run.start], offsets[run.stop])
        page = np.repeat(np.arange(run.start, run.stop), length[run])
        place = (page << 16) + rows["position"][part]
        if (place[1:] < place[:-1]).any():
            order = np.argsort(place, kind="stable")
            place = place.take(order)
            rows[part] = rows[part].take(order)
            outcomes[part] = outcomes[part].take(order)
        repeats[page[1:][place[1:] == place[:-1]]] = True
    return repeats


def hash_pages(
    rows: Array, outcomes: Array, length: Array, candidate_key: Array
) -> tuple[Array, Array]:
    """Sort each fragment by position. Returns a hash of what it shows where, and whether a position repeats."""
    repeats = _sort_by_position(rows, outcomes, length)
    key = np.zeros(len(length), np.uint64)
    _hash_pages(rows, length, candidate_key, key)
    return key, repeats


@kernel()
def _hash_pages(rows: Array, length: Array, candidate_key: Array, key: Array) -> None:
    first = 0
    for fragment in range(len(length)):
        end = first + length[fragment]
        for index in range(first, end):
            row = rows[index]
            place = _mixed(np.uint64(row["position"] * 2**16 + row["logged_rank"] + 1))
            key[fragment] += _mixed(candidate_key[row["item"]] + place)
        first = end


def place_rows(source: Array, candidate: Array, shift: int, target: Array, rows: Array) -> None:
    """Copy rows to their `target` places, with positions counted from 1."""
    placed = np.empty_like(source)
    placed["item"] = candidate
    placed["position"] = source["position"] + shift
    given = source["logged_rank"]
    rank = given + shift
    # 0 stands for an unknown rank, so a real 0 in a file that counts from 1 must stay wrong.
    rank[rank == 0] = -1
    placed["logged_rank"] = rank * (given >= 0)
    rows.put(target, placed)


@kernel()
def _deduplicate(rows: Array, outcomes: Array, start: Array, length: Array, shared: Array) -> None:
    """Drop each page's repeated rows, and note in `shared` a position that holds two different ones."""
    for page in range(len(start)):
        latest = start[page]  # of the rows that are kept
        for index in range(latest + 1, latest + length[page]):
            row = rows[index]
            last = rows[latest]
            if row["position"] != last["position"]:
                latest += 1
                if latest != index:
                    rows[latest] = row
                    outcomes[latest] = outcomes[index]
            elif (
                row["item"] != last["item"]
                or row["logged_rank"] != last["logged_rank"]
                or outcomes[index] != outcomes[latest]
            ):
                shared[page] = row["position"]
        length[page] = latest + 1 - start[page]


@inner_kernel()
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
    repeats = _sort_by_position(rows, outcomes, length)
    shared = np.zeros(len(start), np.int16)
    if repeats.any():
        _deduplicate(rows, outcomes, start, length, shared)
    fault = np.zeros(len(start), np.int8)
    fault[shared != 0] = SHARED_POSITION
    mark = np.full(2**15, -1, np.int64)
    _settle_pages(rows, start, length, kind, candidate_count, depth, mark, fault)
    return fault, shared


@kernel()
def _settle_pages(
    rows: Array,
    start: Array,
    length: Array,
    kind: Array,
    candidate_count: Array,
    depth: Array,
    mark: Array,
    fault: Array,
) -> None:
    for page in range(len(start)):
        if not fault[page]:
            mine = rows[start[page] : start[page] + length[page]]
            design = kind[page], candidate_count[page], depth[page]
            fault[page] = _settle_ranks(mine, *design, mark, page)


def describe(
    rows: Array, start: Array, length: Array, candidate_hash: Array, covered: Array, explores: bool
) -> tuple[Array, Array, Array]:
    """Each page's list key, its rows that have features, and which positions occur."""
    key = np.zeros(len(start), np.uint64)
    with_features = np.zeros(len(start), np.int32)
    shown = np.zeros(2**15, np.bool_)
    _describe(rows, start, length, candidate_hash, covered, explores, key, with_features, shown)
    return key, with_features, shown


@kernel()
def _describe(
    rows: Array,
    start: Array,
    length: Array,
    candidate_hash: Array,
    covered: Array,
    explores: bool,
    key: Array,
    with_features: Array,
    shown: Array,
) -> None:
    for page in range(len(start)):
        mine = rows[start[page] : start[page] + length[page]]
        last = mine[-1]["position"]
        for row in mine:
            # An explore slot changes the last result, and the list is still the same list.
            if not explores or row["logged_rank"] < last or len(mine) == 1:
                key[page] += candidate_hash[row["item"]]
            shown[row["position"]] = True
            with_features[page] += covered[row["item"]]


def collect_items(
    rows: Array, start: Array, length: Array, list_of: Array, candidates: int, item_candidate: Array
) -> Array:
    """Gather each list's candidates, in order, from pages that come sorted by list. Returns list offsets."""
    offsets = np.zeros(list_of[-1] + 2, np.int64)
    latest = np.full(candidates, -1, np.int32)  # the last list in which each candidate was met
    _collect_items(rows, start, length, list_of, latest, offsets, item_candidate)
    return offsets


@kernel()
def _collect_items(
    rows: Array,
    start: Array,
    length: Array,
    list_of: Array,
    latest: Array,
    offsets: Array,
    item_candidate: Array,
) -> None:
    items = 0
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


@kernel()
def number_items(
    rows: Array, start: Array, length: Array, list_of: Array, offsets: Array, item_candidate: Array
) -> None:
    """Replace each row's candidate by its item."""
    for page, code in enumerate(list_of):
        members = item_candidate[offsets[code] : offsets[code + 1]]
        for row in rows[start[page] : start[page] + length[page]]:
            # A binary search whose steps depend only on the length, so that it has no branch to mispredict.
            place = 0
            span = len(members)
            while span > 1:
                half = span >> 1
                place += half * (members[place + half] <= row["item"])
                span -= half
            row["item"] = offsets[code] + place


def encode_hashes(keys: Array) -> tuple[Array, Array]:
    """A code for each hash, and the distinct ones in sorted order."""
    distinct = np.sort(keys)
    distinct = distinct[np.append(True, distinct[1:] != distinct[:-1])]
    top_bits = max(int(np.log2(len(distinct))), 1)
    first = np.zeros(2**top_bits, np.int32)
    codes = np.empty(len(keys), np.int32)
    _locate(distinct, keys, np.uint64(64 - top_bits), first, codes)
    return codes, distinct


@kernel()
def _locate(distinct: Array, keys: Array, shift: np.uint64, first: Array, codes: Array) -> None:
    """Fill `codes` with each key's place in `distinct`. Its top bits say, through `first`, where to look."""
    for index in range(len(distinct) - 1, -1, -1):
        first[distinct[index] >> shift] = index
    for index in range(len(keys)):
        code = first[keys[index] >> shift]
        while distinct[code] != keys[index]:
            code += 1
        codes[index] = code


def copy_by_order(
    rows: Array, start: Array, length: Array, item_candidate: Array, explores: bool, copy: Array
) -> Array:
    """Copy pages with candidates in place of items, and hash each one's logged order."""
    key = np.zeros(len(start), np.uint64)
    _copy_by_order(rows, start, length, item_candidate, explores, copy, key)
    return key


@kernel()
def _copy_by_order(
    rows: Array,
    start: Array,
    length: Array,
    item_candidate: Array,
    explores: bool,
    copy: Array,
    key: Array,
) -> None:
    write = 0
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
