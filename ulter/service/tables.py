"""Served pages as Arrow tables, with a row for each result shown."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import chain, repeat
from typing import Any

import numpy as np
import pyarrow as pa

from ulter.arrays import offsets_of
from ulter.scoring import category_text
from ulter.service.reranker import Served
from ulter.sources.record import CHALLENGER, OF_A_PAGE, OF_A_RESULT, TEAM
from ulter.sources.schema import COLUMNS, normalise
from ulter.sources.tables.batches import UNNAMED_INDEX

LONGEST_TEXT = 1000  # characters; anything longer is a description, and no category
SPARE_CELLS = 1_000_000  # empty cells that any table may have


def pages_tables(pages: Sequence[Served]) -> list[pa.Table]:
    """Usually one table; see `stacked`."""
    alike = defaultdict(list)
    for page in pages:
        alike[page.results.numeric, tuple(page.results.others)].append(page)
    return stacked([pa.table(_ours(group) | _fields(group)) for group in alike.values()])


def stacked(tables: Sequence[pa.Table]) -> list[pa.Table]:
    """As few tables as can be had without giving many rows the empty columns of a few very wide ones."""
    if len(tables) == 1:
        return list(tables)
    tables = list(_spelt_alike(tables))
    groups: list[list[int]] = []  # places among the tables
    names: set[str] = set()
    rows = cells = 0
    for place, table in sorted(enumerate(tables), key=lambda pair: pair[1].num_columns):
        padded_cells = (rows + len(table)) * len(names.union(table.column_names))
        own_cells = len(table) * table.num_columns
        if not groups or padded_cells > 2 * (cells + own_cells) + SPARE_CELLS:
            groups.append([])
            names, rows, cells = set(), 0, 0
        groups[-1].append(place)
        names.update(table.column_names)
        rows += len(table)
        cells += own_cells
    return [_concatenated([tables[place] for place in sorted(group)]) for group in groups]


def _spelt_alike(tables: Sequence[pa.Table]) -> Iterator[pa.Table]:
    """`Price` and `price` are one field, under its first spelling."""
    spelling: dict[str, str] = {}
    for table in tables:
        yield table.rename_columns(
            [spelling.setdefault(normalise(name), name) for name in table.column_names]
        )


def _concatenated(tables: Sequence[pa.Table]) -> pa.Table:
    """A field that is a number here and text there becomes text."""
    texts = {
        column.name for table in tables for column in table.schema if column.type == pa.string()
    }
    schemas = (
        [(own.name, pa.string() if own.name in texts else own.type) for own in table.schema]
        for table in tables
    )
    alike = [table.cast(pa.schema(schema)) for table, schema in zip(tables, schemas, strict=True)]
    return pa.concat_tables(alike, promote_options="default")


def _column_for(name: str) -> str | None:
    """None for a field that the record cannot hold, such as a caller's own `click`."""
    plain = normalise(name)
    is_ours = plain in COLUMNS or plain in (TEAM, CHALLENGER)
    is_storable = "\0" not in plain and not UNNAMED_INDEX.fullmatch(plain)
    return name.strip() if is_storable and not is_ours else None


def _ours(pages: Sequence[Served]) -> dict[str, pa.Array]:
    lengths = [len(page.shown) for page in pages]
    facts = [
        {name: text or None for name, text in page.search._asdict().items()}
        | page.intervention
        | {"timestamp": page.time, "model_version": page.version, CHALLENGER: page.challenger}
        for page in pages
    ]
    page_of_row = np.repeat(np.arange(len(pages)), lengths)
    columns = {
        name: pa.array([own[name] for own in facts], kind).take(page_of_row)
        for name, kind in OF_A_PAGE.items()
    }
    shown = np.concatenate([page.shown for page in pages])
    sent = pa.array(list(chain.from_iterable(page.results.doc_ids for page in pages)), pa.string())
    first_sent = offsets_of(np.array([len(page.results.doc_ids) for page in pages]))[page_of_row]
    by_result = {
        "doc_id": sent.take(first_sent + shown),
        "position": np.arange(len(shown)) - offsets_of(np.array(lengths))[page_of_row] + 1,
        "original_position": np.concatenate([page.original for page in pages]) + 1,
        "first_stage_position": shown + 1,
        "pinned": np.concatenate([page.pinned for page in pages]),
        TEAM: list(
            chain.from_iterable(page.teams or repeat(None, len(page.shown)) for page in pages)
        ),
    }
    return columns | {name: pa.array(by_result[name], kind) for name, kind in OF_A_RESULT.items()}


def _fields(pages: Sequence[Served]) -> dict[str, pa.Array]:
    """For pages whose results have the same fields."""
    first = pages[0].results
    by_field = np.empty((len(first.numeric), sum(len(page.shown) for page in pages)))
    np.concatenate(
        [page.results.numbers.take(page.shown, axis=0).T for page in pages], axis=1, out=by_field
    )
    columns = {}
    for name, numbers in zip(first.numeric, by_field, strict=True):
        if column := _column_for(name):
            columns[column] = pa.array(numbers)
    for name in first.others:
        if column := _column_for(name):
            cells = (
                page.results.others[name][place] for page in pages for place in page.shown.tolist()
            )
            columns[column] = pa.array(map(_text, cells), pa.string())
    return columns


def _text(cell: Any) -> str:
    """Objects, vectors and long texts are no features, and are blank. Null is kept for a field that was not sent."""
    if isinstance(cell, dict) or (
        isinstance(cell, list) and not all(isinstance(part, str | int) for part in cell)
    ):
        return ""
    text = cell if type(cell) is str else category_text(cell)
    return text if len(text) <= LONGEST_TEXT else ""
