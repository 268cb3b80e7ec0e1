"""A table with one row for each list: `shown` holds the ids in order, and `clicked` those that were clicked."""

import json
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from itertools import chain

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ulter.arrays import Array, combine, offsets_of
from ulter.errors import DataError
from ulter.sources.batch import Batch
from ulter.sources.events.reasons import NOT_SHOWN
from ulter.sources.log_format import Tables, WorkFolder
from ulter.sources.schema import LIST_COLUMNS, ReadOptions, normalise
from ulter.sources.source import Source
from ulter.sources.tables import values
from ulter.sources.tables.click_table import require_columns
from ulter.sources.tables.feature_columns import matches
from ulter.sources.tables.mapped import filtered, mapped_batches

SEPARATORS = "|,;"  # with none of these, spaces part the values
BY_RESULT = (
    "position",
    "original_position",
    "first_stage_position",
    "conversion_value",
    "pinned",
    "in_view",
)
# For each label, the names of a column that gives it: ours, and the others that logs have.
OUTCOMES = {
    "click": ("clicked", "click", "clicks"),
    "conversion": ("converted", "conversion", "conversions"),
}
FLAG_WORDS = ["0", "1", "true", "false"]
LISTS_AT_A_TIME = 50_000
QUOTED = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""


def read_lists(files: Tables, _: WorkFolder) -> Tables:
    """The format "lists"."""
    options = files.options
    clicks = [file.made_by(partial(_click_rows, file, options)) for file in files.clicks]
    columns = {ours: name for ours, name in options.columns.items() if ours not in LIST_COLUMNS}
    return replace(files, clicks=clicks, options=replace(options, columns=columns, where={}))


def _click_rows(file: Source, options: ReadOptions) -> Iterator[Batch]:
    for whole in mapped_batches(file, options, [*map(options.their_name, LIST_COLUMNS)]):
        for start in range(0, len(whole.table), LISTS_AT_A_TIME):
            part = slice(start, start + LISTS_AT_A_TIME)
            lists = filtered(
                replace(whole, table=whole.table[part], places=whole.places[part]), options
            )
            if len(lists.table):
                yield _exploded(lists, options)


def _first_named(batch: Batch, options: ReadOptions, names: tuple[str, ...]) -> str | None:
    """The batch's column for the first of these names that it has. A name that the settings map comes first."""
    mapped_first = sorted(names, key=lambda name: name not in options.columns)
    return next(
        filter(None, (batch.spelling(options.their_name(name)) for name in mapped_first)), None
    )


def _exploded(batch: Batch, options: ReadOptions) -> Batch:
    """A row for each result of each list."""
    shown = _first_named(batch, options, ("shown", "doc_id")) or ""
    named = {label: _first_named(batch, options, names) for label, names in OUTCOMES.items()}
    outcomes = {label: own for label, own in named.items() if own}
    needed = {"shown": shown, "clicked": named["click"]}
    require_columns(batch, [name for name, own in needed.items() if not own], options)
    separator = options.list_separator or _separator(batch, shown)
    lengths, docs = _split(batch, shown, separator)
    owner = np.repeat(np.arange(len(lengths)), lengths)
    rows = replace(batch, table=pa.table({"doc_id": docs}), places=batch.places[owner])

    columns = {options.their_name("doc_id"): docs}
    for label, own in outcomes.items():
        flags, strays = _outcome(batch, own, separator, rows, owner, lengths)
        columns[options.their_name(label)] = flags
        strays += rows.set_aside.get(NOT_SHOWN, 0)
        rows = replace(rows, set_aside={**rows.set_aside, NOT_SHOWN: strays})
    for name in batch.table.column_names:
        if name not in (shown, *outcomes.values()):
            columns[name] = _beside(batch, name, options, lengths, owner)
    present = set(map(normalise, columns))
    if options.their_name("position") not in present and "position" not in options.columns:
        columns["position"] = np.arange(len(owner)) - offsets_of(lengths)[owner] + 1
    if (
        options.their_name("impression_id") not in present
        and "impression_id" not in options.columns
    ):
        names = pc.binary_join_element_wise(
            batch.source, pa.array(batch.places).cast(pa.string()), ":"
        )
        columns["impression_id"] = names.take(owner)
    return replace(rows, table=pa.table(columns))


def _is_array(batch: Batch, column: str) -> bool:
    kind = batch.table[column].type
    return values.is_compound(kind) and hasattr(kind, "value_type")


def _separator(batch: Batch, column: str) -> str:
    """What parts the values of a column of lists, going by the marks that it holds."""
    if _is_array(batch, column):
        return ""
    cells = values.text(batch, column, is_id=True).distinct
    cells = cells.filter(pc.invert(pc.starts_with(cells, '["')))  # JSON needs none
    is_printed = pc.match_substring_regex(cells, r"^[\[{]")
    cells = pc.if_else(is_printed, pc.replace_substring_regex(cells, QUOTED, ""), cells)
    found = [mark for mark in SEPARATORS if pc.any(pc.match_substring(cells, mark)).as_py()]
    if len(found) > 1:
        raise DataError(
            f"{batch.source}: {column} holds both {found[0]!r} and {found[1]!r}. Set list_separator."
        )
    return found[0] if found else " "


def _split(batch: Batch, column: str, separator: str) -> tuple[Array, pa.Array]:
    """Each list's length, and all their values."""
    if _is_array(batch, column):
        lists = batch.table[column].combine_chunks()
        return pc.list_value_length(lists).fill_null(0).to_numpy(), pc.list_flatten(lists)
    words = values.text(batch, column)
    separator = separator or _separator(batch, column)
    distinct = [_members(cell, separator) for cell in words.distinct.to_pylist()]
    lists = [distinct[code] for code in words.codes]
    lengths = np.array(list(map(len, lists)), np.int64)
    return lengths, pa.array(chain.from_iterable(lists), pa.string())


def _members(cell: str, separator: str) -> list[str]:
    """Lists come bare, or as JSON, Python, NumPy and PostgreSQL print them."""
    if re.fullmatch(r"\[.*\]|\{.*\}", cell, re.DOTALL):
        with suppress(ValueError, RecursionError):
            parsed = json.loads(cell, parse_float=str)
            if isinstance(parsed, list):
                return ["" if member is None else str(member) for member in parsed]
        return _printed_members(cell[1:-1].strip(), separator.strip())
    return cell.split(separator.strip(" ") or None) if cell else []


def _printed_members(text: str, separator: str) -> list[str]:
    """A member in quotes may hold the separator. With none, spaces part them."""
    between = re.escape(separator) or r"\s"
    member = rf"\s*(?:({QUOTED})\s*?|(.*?))(?:{between}|$)"
    found = re.findall(member, text + (separator or " "), re.DOTALL)[:-1] if text else []
    return [
        re.sub(r"""\\(["'\\])""", r"\1", quoted[1:-1]) if quoted else bare.strip()
        for quoted, bare in found
    ]


def _outcome(
    batch: Batch, column: str, separator: str, rows: Batch, owner: Array, lengths: Array
) -> tuple[Array, int]:
    """A flag for each row, from flags or from ids; and how many of the ids were not shown."""
    counts, cells = _split(batch, column, separator)
    words = values.text(replace(batch, table=pa.table({column: cells})), column, is_id=True)
    shown = values.text(rows, "doc_id", is_id=True)
    spelt = words.series().map(values.level_name)
    are_flags = spelt.isin(FLAG_WORDS).all()
    if are_flags and np.array_equal(counts, lengths):
        is_set = spelt.isin(["1", "true"]).to_numpy(np.int8)
        return is_set[words.codes], 0
    if are_flags and not np.isin(words.hashes(), shown.hashes()).all():
        batch.refuse(
            counts != lengths,
            column,
            "has another length than its list",
            "Give one flag for each result.",
        )
    wanted = combine(np.repeat(np.arange(len(counts)), counts), words.row_hashes())
    keys = combine(owner, shown.row_hashes())
    flags = np.zeros(len(keys), np.int8)
    # A result that is shown twice is clicked once.
    distinct, first = np.unique(keys, return_index=True)
    flags[first[np.isin(distinct, wanted)]] = 1
    return flags, int((~np.isin(wanted, distinct)).sum())


def _beside(
    batch: Batch, column: str, options: ReadOptions, lengths: Array, owner: Array
) -> pa.Array:
    """A column that runs parallel to the list gives each result its own value, and any other is repeated."""
    is_ours = normalise(column) in map(options.their_name, BY_RESULT)
    is_feature = matches(column, options.feature_columns)
    kind = batch.table[column].type
    is_text = pa.types.is_string(kind) or pa.types.is_large_string(kind)
    if is_ours or _is_array(batch, column) or (is_feature and is_text):
        counts, cells = _split(batch, column, options.list_separator or "")
        fits = (counts == lengths) | (counts == 0)
        if fits.all():
            # Lists that lack the column have no cells, so the later lists' cells come sooner.
            shift = offsets_of(counts) - offsets_of(lengths)
            places = np.arange(len(owner)) + shift[owner]
            return cells.take(pa.array(places, mask=counts[owner] == 0))
        # A category may be a list of its own, such as a page's filters. That is seldom as long as the page.
        has_several = counts > 1
        runs_beside = (counts == lengths)[has_several].sum() * 2 > has_several.sum()
        is_own_list = matches(column, options.categorical) and not runs_beside
        if is_ours or (is_feature and has_several.any() and not is_own_list):
            batch.refuse(
                ~fits, column, "has another length than its list", "Give one value for each result."
            )
    return batch.table[column].take(owner)
