"""Put the catalogue's values together with a request's own, which win."""

from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.scoring import MOST_HEADERS
from ulter.service.results import Results
from ulter.sources.schema import normalise


class Overlap(NamedTuple):
    """How some fields of the catalogue stand to those of a request.

    Attributes:
        added: the names of those that the request lacks.
        columns: their places among the catalogue's.
        shared: for each that the results have too, its place among the catalogue's, and the caller's name for it.
    """

    added: tuple[str, ...]
    columns: list[int]
    shared: list[tuple[int, str]]


@lru_cache(maxsize=2 * MOST_HEADERS)
def _overlap(fields: tuple[str, ...], sent: tuple[str, ...], context: tuple[str, ...]) -> Overlap:
    spelling = {normalise(name): name for name in sent}
    in_context = set(map(normalise, context))
    columns = []
    shared = []
    for column, name in enumerate(map(normalise, fields)):
        if name in spelling:
            shared.append((column, spelling[name]))
        elif name not in in_context:
            columns.append(column)
    return Overlap(tuple(fields[column] for column in columns), columns, shared)


def merged(
    results: Results,
    context: Mapping[str, Any],
    numeric: tuple[str, ...],
    numbers: Array,
    categorical: tuple[str, ...],
    texts: Array,
) -> Results:
    """`numbers` and `texts` are the catalogue's, with a row for each result and a column for each name."""
    sent = (*results.numeric, *results.others)
    of_numbers = _overlap(numeric, sent, tuple(context))
    of_texts = _overlap(categorical, sent, tuple(context))
    looked_up = of_numbers.added + of_texts.added

    cells_by_field = texts.T.tolist()
    others = dict(results.others)
    for name, column in zip(of_texts.added, of_texts.columns, strict=True):
        others[name] = cells_by_field[column]
    added = numbers if of_numbers.added == numeric else numbers[:, of_numbers.columns]
    all_numbers = np.concatenate([results.numbers, added], axis=1)
    names = results.numeric + of_numbers.added

    for column, name in of_numbers.shared:
        looked_up += (name,)
        if name in others:
            others[name] = _without_gaps(others[name], numbers[:, column].tolist())
        else:
            own = all_numbers[:, names.index(name)]
            np.copyto(own, numbers[:, column], where=np.isnan(own))
    for column, name in of_texts.shared:
        looked_up += (name,)
        own_cells = others[name] if name in others else results.cells(name)
        others[name] = _without_gaps(own_cells, cells_by_field[column])
    if of_texts.shared:
        # A category that the request gave as numbers, or only as nulls, is now among the others.
        stays = [name not in others for name in names]
        names, all_numbers = tuple(compress(names, stays)), all_numbers[:, stays]
    return Results(results.doc_ids, names, all_numbers, others, looked_up)


def _without_gaps(sent: Sequence[Any], known: Sequence[Any]) -> list[Any]:
    pairs = zip(sent, known, strict=True)
    return [theirs if _is_gap(own) else own for own, theirs in pairs]


def _is_gap(cell: object) -> bool:
    return cell is None or (isinstance(cell, float) and np.isnan(cell))
