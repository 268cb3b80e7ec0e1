"""Served pages as the record's Arrow tables. `sources.record_format` describes their columns."""

import json
from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array, offsets_of
from ulter.scoring import MOST_HEADERS, category_text
from ulter.service.page import Served, page_columns, slot_columns
from ulter.sources.record_files import stacked
from ulter.sources.record_format import (
    ADDED,
    CHALLENGER,
    CONTEXT,
    LOOKED_UP,
    OF_A_PAGE,
    OF_A_RESULT,
    OF_AN_UNSHOWN_PAGE,
    OFFSET,
    SCORE,
    SERVED_AT,
    TEAM,
    is_own_column,
)
from ulter.sources.schema import ARM, normalise
from ulter.sources.tables.batches import UNNAMED_INDEX

LONGEST_TEXT = 1000  # characters; anything longer is a description, and no category


def shown_tables(pages: Sequence[Served]) -> list[pa.Table]:
    """A row for each result shown. This is usually one table; see `stacked`."""
    tables = []
    for group in _with_the_same_fields(pages):
        shown = [page.shown for page in group]
        columns = _repeated_columns(group, shown, list(OF_A_PAGE))
        columns["doc_id"] = _doc_ids(group, shown)
        columns |= _placing_columns(group)
        columns |= _score_columns(group, shown, with_parts=True)
        columns |= _context_columns(group, shown)
        columns |= _field_columns(group, shown)
        tables.append(pa.table(columns))
    return stacked(tables)


def unshown_tables(pages: Sequence[Served]) -> list[pa.Table]:
    """A row for each candidate that a page did not show, with its fields."""
    partly_shown = [page for page in pages if len(page.shown) < len(page.results.doc_ids)]
    tables = []
    for group in _with_the_same_fields(partly_shown):
        unshown = [_unshown(page) for page in group]
        columns = _repeated_columns(group, unshown, OF_AN_UNSHOWN_PAGE)
        columns["doc_id"] = _doc_ids(group, unshown)
        columns["first_stage_position"] = pa.array(np.concatenate(unshown) + 1, pa.int32())
        columns |= _score_columns(group, unshown, with_parts=False)
        columns |= _field_columns(group, unshown)
        tables.append(pa.table(columns))
    return stacked(tables)


def _with_the_same_fields(pages: Sequence[Served]) -> list[list[Served]]:
    """The pages in groups, each of which makes one table."""
    groups = defaultdict(list)
    for page in pages:
        results = page.results
        groups[results.numeric, tuple(results.others), tuple(page.view.context)].append(page)
    return list(groups.values())


def _unshown(page: Served) -> Array:
    """The places, among the page's results, of those that it does not show."""
    is_unshown = np.ones(len(page.results.doc_ids), bool)
    is_unshown[page.shown] = False
    return np.flatnonzero(is_unshown)


# Below, `places` has an array for each page: the places among its results of those that get a row.


def _page_of_row(places: Sequence[Array]) -> Array:
    return np.repeat(np.arange(len(places)), [len(own) for own in places])


def _repeated_columns(
    pages: Sequence[Served], places: Sequence[Array], names: Sequence[str]
) -> dict[str, pa.Array]:
    """These of the columns that have one value for a whole page."""
    facts = [_facts(page) for page in pages]
    page_of_row = _page_of_row(places)
    columns = {}
    for name in names:
        by_page = pa.array([own[name] for own in facts], OF_A_PAGE[name])
        columns[name] = by_page.take(page_of_row)
    return columns


def _facts(page: Served) -> dict[str, object]:
    """The page's value for each column in OF_A_PAGE."""
    facts = page_columns(page)
    if page.view.offset:
        # The estimators know only designs that begin at the top of the first page.
        facts |= {"intervention": "none", "shuffle_depth": None}
    return facts | {
        "timestamp": page.shown_at,
        CHALLENGER: page.challenger,
        OFFSET: page.view.offset,
        SERVED_AT: page.time,
        CONTEXT: _as_json(tuple(page.view.context)),
        LOOKED_UP: _as_json(page.results.looked_up),
        ARM: page.arm,
    }


@lru_cache(maxsize=MOST_HEADERS)
def _as_json(names: tuple[str, ...]) -> str | None:
    return json.dumps(names) if names else None


def _doc_ids(pages: Sequence[Served], places: Sequence[Array]) -> pa.Array:
    ids_by_page = [page.results.doc_ids for page in pages]
    all_ids = pa.array(list(chain.from_iterable(ids_by_page)), pa.string())
    first_id = offsets_of(np.array([len(ids) for ids in ids_by_page]))
    return all_ids.take(first_id[_page_of_row(places)] + np.concatenate(places))


def _placing_columns(pages: Sequence[Served]) -> dict[str, pa.Array]:
    """Where each shown result stood, and who put it there. A later page is recorded as not randomised."""
    columns = slot_columns(pages)
    is_later_page = np.array([page.view.offset > 0 for page in pages])
    is_later_row = is_later_page[_page_of_row([page.shown for page in pages])]
    columns["original_position"][is_later_row] = columns["position"][is_later_row]
    teams = chain.from_iterable(page.teams or [None] * len(page.shown) for page in pages)
    placings = {name: pa.array(cells, OF_A_RESULT[name]) for name, cells in columns.items()}
    return placings | {TEAM: pa.array(list(teams), OF_A_RESULT[TEAM])}


def _score_columns(
    pages: Sequence[Served], places: Sequence[Array], *, with_parts: bool
) -> dict[str, pa.Array]:
    """What `past_pages` cannot work out again. A result that was not scored has NaN."""
    first = offsets_of(np.array([len(page.results.doc_ids) for page in pages]))
    # These have a cell for every candidate of every page, end to end.
    by_name: dict[str, Array] = defaultdict(lambda: np.full(first[-1], np.nan, np.float32))
    for page, start in zip(pages, first.tolist(), strict=False):
        if page.parts is None:
            continue
        scored = start + page.parts.top
        by_name[SCORE][scored] = page.parts.scores.total
        if with_parts:
            for name, added in page.parts.scores.added.items():
                by_name[ADDED + name][scored] = added
    rows = first[_page_of_row(places)] + np.concatenate(places)
    return {name: pa.array(cells[rows]) for name, cells in by_name.items()}


def _context_columns(pages: Sequence[Served], places: Sequence[Array]) -> dict[str, pa.Array]:
    """A context field is stored as if each result had it, unless the results have a field of that name."""
    results = pages[0].results
    taken = {normalise(name) for name in (*results.numeric, *results.others)}
    page_of_row = _page_of_row(places)
    columns = {}
    for name in pages[0].view.context:
        if is_storable(name) and normalise(name) not in taken:
            taken.add(normalise(name))
            by_page = pa.array([_text(page.view.context[name]) for page in pages], pa.string())
            columns[name.strip()] = by_page.take(page_of_row)
    return columns


def _field_columns(pages: Sequence[Served], places: Sequence[Array]) -> dict[str, pa.Array]:
    """The fields that the caller sent with each result."""
    results = [page.results for page in pages]
    by_page = list(zip(results, places, strict=True))
    numeric = results[0].numeric
    numbers = np.empty((len(numeric), sum(map(len, places))))
    np.concatenate([own.numbers.take(at, axis=0).T for own, at in by_page], axis=1, out=numbers)
    columns = {}
    for name, column in zip(numeric, numbers, strict=True):
        if is_storable(name):
            columns[name.strip()] = pa.array(column)
    for name in results[0].others:
        if is_storable(name):
            cells = [own.others[name][place] for own, at in by_page for place in at.tolist()]
            columns[name.strip()] = _text_column(cells)
    return columns


def _text_column(cells: Sequence[object]) -> pa.Array:
    """`_text` for each cell, with a short cut for plain texts, which is what the catalogue gives."""
    if not set(map(type, cells)) <= {str, type(None)}:
        return pa.array(map(_text, cells), pa.string())
    texts = pa.array(cells, pa.string()).fill_null("")
    return pc.if_else(pc.greater(pc.utf8_length(texts), LONGEST_TEXT), "", texts)


def is_storable(name: str) -> bool:
    """False for a field that the record cannot hold, such as a caller's own `click`."""
    plain = normalise(name)
    return not ("\0" in plain or UNNAMED_INDEX.fullmatch(plain) or is_own_column(plain))


def _text(cell: object) -> str:
    """Objects, vectors and long texts are no features, and are blank. Null is kept for a field that was not sent."""
    is_vector = isinstance(cell, list) and not all(isinstance(part, str | int) for part in cell)
    if is_vector or isinstance(cell, dict):
        return ""
    text = cell if type(cell) is str else category_text(cell)
    return text if len(text) <= LONGEST_TEXT else ""
