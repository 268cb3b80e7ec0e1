"""Pieces to one ClickLog: join impressions across files, check each distinct page, and number the lists.

Lists and candidates are ordered by hashes of ids, and impressions are only summed over or sampled by
hash, so neither row order nor file boundaries change a result.
"""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from ulter.arrays import Array, Scratch, blocks, combine, offsets_of, ranges
from ulter.errors import DataError, count_of
from ulter.logs import kernels
from ulter.logs.absent_names import gathered, require_log_columns, require_other_names
from ulter.logs.candidates import CandidateIndex, Candidates, page_keys
from ulter.logs.categories import with_level_codes
from ulter.logs.feature_tables import FeatureTable, stack
from ulter.logs.impressions import Impressions
from ulter.logs.log import ClickLog, number_lists
from ulter.logs.outcome_times import outcome_times
from ulter.logs.pieces import ROW, Piece
from ulter.logs.screening import screened
from ulter.logs.sums import UNSEEN, Pages, Sales, count_clicks
from ulter.sources.accounting import Accounting
from ulter.sources.positions import position_bases
from ulter.sources.schema import FILTERED, PADDING, PINNED, SEGMENTS, Intervention, ReadOptions

PER_IMPRESSION = (
    "query_id",
    "folded_query",
    "user_id",
    "intervention",
    "shuffle_depth",
    "candidate_count",
    "sample_weight",
    "model_version",
    "session_id",
    "recorded",
    "arm",
    "callers_clock",
    "chance",
    "is_extra",
)
OUTCOME_COLUMNS = {"conversion": {"conversion", "conversion_value"}, "value": {"conversion_value"}}
FAULTS = {
    kernels.SHARED_POSITION: (
        "shared_positions",
        "two different rows at one position",
        "Number positions across the pages of a search. If a result has several orders, add them up.",
    ),
    kernels.NO_ORIGINAL: (
        "missing_original_positions",
        "a swap or an explore slot without original_position",
        "Log the ranker's own position on every row of such an impression.",
    ),
    kernels.NOT_A_PERMUTATION: (
        "broken_permutations",
        "original positions that are not a permutation of the shown ones",
        "original_position must name each shown position once, counted from the same base.",
    ),
    kernels.BAD_EXPLORE: (
        "broken_explore_slots",
        "an explore slot that does not fit its design",
        "Only the last result may come from below, and candidate_count must reach its original_position.",
    ),
}


Faults = dict[str, tuple[int, str]]  # a count and a message for each kind


@dataclass(frozen=True)
class Assembly:
    """A log, and the faults that make it unusable."""

    log: ClickLog
    faults: Faults = field(default_factory=dict)

    def checked(self) -> ClickLog:
        """The log, or an error that lists its faults."""
        if self.faults:
            raise DataError("\n".join(message for _, message in self.faults.values()))
        return self.log


def assemble(
    pieces: Sequence[Piece],
    feature_pieces: Sequence[Piece],
    options: ReadOptions,
    *,
    source: str,
    scratch: Scratch,
    accounting: Accounting | None = None,
    record: Accounting | None = None,
    whole: bool = True,
) -> Assembly:
    """`accounting` and `record` are as in `Tables`: what was done before these pieces were made.

    `whole` says that these are all the files that the settings describe.
    """
    require_readable(pieces, feature_pieces, options, source, whole=whole)
    counted = accounted(pieces, accounting, record)
    return finished(joined_pieces(pieces, feature_pieces, options, source, scratch, counted))


def require_readable(
    pieces: Sequence[Piece],
    feature_pieces: Sequence[Piece],
    options: ReadOptions,
    source: str,
    *,
    whole: bool,
) -> None:
    """Refuse pieces that cannot make a log under these settings."""
    if not pieces:
        raise DataError(
            f"{source}: there are 0 rows to read. If you set `where`, check its values: case matters."
        )
    _refuse_partly_dated(pieces)
    require_log_columns(pieces, options)
    if whole:
        require_other_names(pieces, feature_pieces, options)


def finished(joined: Assembly) -> Assembly:
    """Screened, and checked for clicks."""
    return Assembly(screened(joined.log), joined.faults | _click_faults(joined.log))


def joined_pieces(
    pieces: Sequence[Piece],
    feature_pieces: Sequence[Piece],
    options: ReadOptions,
    source: str,
    scratch: Scratch,
    accounting: Accounting,
) -> Assembly:
    """The log of every impression in these pieces, and the faults of its pages. The steps:

    1. Fragments with one id become an impression. `columns` has a value for each impression.
    2. Impressions that show the same candidates in the same places share a page. `page` is (impressions,),
       and `sample` is (pages,): one impression that shows each.
    3. Only the samples' rows are read, joined to their features, rid of repeats, and checked.
    4. Outcomes differ from showing to showing, so every impression keeps its own.
    """
    teams_own = [piece.facts for piece in pieces if not piece.facts["recorded"]]
    lowest = [(facts["source"], facts["lowest_position"]) for facts in teams_own]
    bases = position_bases(lowest, options.position_base)
    pieces, feature_pieces = with_level_codes(pieces, feature_pieces)
    impressions = Impressions(pieces)
    columns = _impression_columns(impressions, options)
    labels = _encode_segments(pieces, columns)

    read = int(columns["length"].sum())
    irregular = impressions.irregular()
    tables = stack(feature_pieces)
    for table in tables:
        table.refuse_unjoined_keys(gathered(pieces, "impression_wide"))
    # What each piece's positions need added, to count from 1.
    shifts = [1 - bases.get(piece.facts["source"], 1) for piece in pieces]
    shifted_pieces = zip(pieces, shifts, strict=True)
    keys_by_piece = (page_keys(piece, tables) + np.uint64(shift) for piece, shift in shifted_pieces)
    page, sample = impressions.pages(keys_by_piece, irregular)
    columns["page"] = page
    pages, sampled_outcomes, candidates = _gather(
        impressions, columns, sample, shifts, tables, scratch
    )
    kinds = columns["intervention"][sample]
    counts = columns["candidate_count"][sample]
    depths = columns["shuffle_depth"][sample]
    fault, shared = kernels.tidy(
        pages.rows, sampled_outcomes, pages.start, pages.length, kinds, counts, depths
    )
    cut_short = _settle_short_pages(fault, kinds)
    sales = _sales(pieces, shifts)
    if sales and len(irregular):
        _mark_two_values(sales, columns["key"][irregular], page[irregular], pages, fault, shared)
    faults = _describe_faults(fault, shared, page, impressions)

    outcomes = _place_outcomes(impressions, columns, pages, sampled_outcomes, irregular, scratch)
    times = outcome_times(impressions, shifts, columns, pages)
    del impressions, sampled_outcomes

    explores = bool((kinds == Intervention.EXPLORE).any())
    keys, covered, shown = kernels.describe(*pages, candidates.key, candidates.covered, explores)
    used = int(columns["length"].sum())
    log = ClickLog(
        **number_lists(pages, columns, keys, len(candidates), explores),
        outcomes=outcomes,
        outcome_times=times,
        chosen=np.arange(len(page), dtype=np.int32),
        candidates=candidates,
        positions=np.flatnonzero(shown),
        labels=labels,
        has_conversions=any(_records(piece, "conversion") for piece in pieces),
        sales=sales,
        lacking=_lacking(pieces),
        has_unseen=bool(outcomes.max() >= UNSEEN),
        cut_short=cut_short,
        feature_coverage=int(covered.take(page).sum()) / used,
        accounting=accounting.with_repeats(read - used),
        name=source,
        scratch=scratch,
    )
    return Assembly(log, faults)


def _settle_short_pages(fault: Array, kinds: Array) -> bool:
    """Whether some randomised pages were logged only as far as they loaded. That is no fault, and is cleared."""
    shifted = fault == kernels.SHIFTED
    # A short page may come from one place lower by chance. If most do, the two columns count from different bases.
    is_randomised = np.isin(kinds, (Intervention.SWAP, Intervention.SHUFFLE))
    if shifted.sum() > is_randomised.sum() / 2:
        fault[shifted] = kernels.NOT_A_PERMUTATION
    is_short = fault >= kernels.CUT_SHORT
    fault[is_short] = 0
    return bool(is_short.any())


def _records(piece: Piece, outcome: str) -> bool:
    """Whether the piece's file has a column for this outcome."""
    return not OUTCOME_COLUMNS[outcome].isdisjoint(piece.facts["columns"])


def _lacking(pieces: Sequence[Piece]) -> dict[str, str]:
    """For each outcome that some file does not record, one such file."""
    return {
        outcome: piece.facts["source"]
        for piece in pieces
        for outcome in OUTCOME_COLUMNS
        if not _records(piece, outcome)
    }


def _sales(pieces: Sequence[Piece], shifts: Sequence[int]) -> Sales | None:
    """The conversions that have a value; None if there are none."""
    keys = [
        combine(piece["key"][piece["sale_fragment"]], piece["sale_position"] + shift)
        for piece, shift in zip(pieces, shifts, strict=True)
    ]
    key = np.concatenate(keys)
    value = np.concatenate([piece["sale_value"] for piece in pieces])
    order = np.lexsort((value, key))
    unvalued = sum(int(piece["unvalued"][0]) for piece in pieces)
    return Sales(key[order], value[order], unvalued) if len(key) else None


def _mark_two_values(
    sales: Sales, key: Array, page: Array, pages: Pages, fault: Array, shared: Array
) -> None:
    """Rows that differ only in their value are no repeats. `key` and `page` are those of the irregular impressions."""
    same_row = sales.key[1:] == sales.key[:-1]
    other_value = sales.value[1:] != sales.value[:-1]
    disputed = sales.key[1:][same_row & other_value]
    if len(disputed):
        length = pages.length[page]
        position = pages.rows_of(page)["position"]
        is_disputed = np.isin(combine(np.repeat(key, length), position), disputed)
        at_fault = np.repeat(page, length)[is_disputed]
        fault[at_fault] = kernels.SHARED_POSITION
        shared[at_fault] = position[is_disputed]


def accounted(
    pieces: Sequence[Piece], events: Accounting | None, record: Accounting | None
) -> Accounting:
    """What was read, and what was set aside on the way to the pieces."""
    teams_own = [piece for piece in pieces if not piece.facts["recorded"]]
    total = events or Accounting(
        sum(len(own["outcomes"]) + sum(own.facts["set_aside"].values()) for own in teams_own)
    )
    total = total + record if record else total
    reasons = sum((Counter(piece.facts["set_aside"]) for piece in pieces), Counter())
    if events:  # it has counted events, which are other things than the rows that were made of them
        reasons.pop(FILTERED, None)
        if total.unit != "rows":
            total += Accounting(reasons.total(), unit=total.unit)
    for reason, count in reasons.items():
        total = total.setting_aside(reason, count, harmless=reason in (PINNED, PADDING, FILTERED))
    return total


def _impression_columns(impressions: Impressions, options: ReadOptions) -> dict[str, Array]:
    """What describes a whole impression, each as (impressions,)."""
    columns = {"key": impressions.keys}
    recorded = [piece for piece in impressions.pieces if piece.facts["recorded"]]
    in_record = {name for piece in recorded for name in piece.parts}
    for name in sorted({name for piece in impressions.pieces for name in piece.parts}):
        segment = name.removeprefix("segment:")
        if segment != name and options.segments is None and segment not in SEGMENTS:
            # Nobody asked for this column; it is a layout only if it looks like one everywhere.
            with suppress(DataError):
                if name in in_record or all(name in piece for piece in impressions.pieces):
                    columns[name] = impressions.column(name)
        elif segment != name or name in (*PER_IMPRESSION, "time", "length"):
            columns[name] = impressions.column(name)
    for name, dtype in (
        ("intervention", np.int8),
        ("shuffle_depth", np.int32),
        ("candidate_count", np.int32),
    ):
        columns.setdefault(name, np.zeros(len(impressions.keys), dtype))
    for name in ("query_id", "folded_query", "user_id", "session_id", "arm", "callers_clock"):
        if name in columns and not columns[name].any():
            del columns[name]
    if "sample_weight" in columns:
        columns["sample_weight"][columns["sample_weight"] == 0] = 1
    return columns


def _place_outcomes(
    impressions: Impressions,
    columns: dict[str, Array],
    pages: Pages,
    sampled: Array,
    irregular: Array,
    scratch: Scratch,
) -> Array:
    """A byte for each row. Sets each impression's `start` and `length` in them, and its `clicks`.

    A regular impression keeps its piece's outcomes. An `irregular` one, split over pieces or with repeated rows,
    is its page's sample, and takes the `sampled` outcomes, which are put after the pieces'.
    """
    read = int(columns["length"].sum())
    size = read + len(sampled) if len(irregular) else read
    outcomes = scratch.empty((size,), np.uint8)
    np.concatenate([piece["outcomes"] for piece in impressions.pieces], out=outcomes[:read])
    columns["start"] = impressions.of_firsts(offsets_of(impressions.stacked("length"))[:-1])
    if len(irregular):
        outcomes[read:] = sampled
        page = columns["page"][irregular]
        columns["start"][irregular] = read + pages.start[page]
        columns["length"][irregular] = pages.length[page]
    columns["clicks"] = count_clicks(outcomes, columns["start"], columns["length"])
    return outcomes


def _gather(
    impressions: Impressions,
    columns: dict[str, Array],
    sample: Array,
    shifts: Sequence[int],
    tables: Sequence[FeatureTable],
    scratch: Scratch,
) -> tuple[Pages, Array, Candidates]:
    """Each page's rows and outcomes, from its `sample` impression. No other row of any piece is read."""
    length = columns["length"][sample]
    is_sample = np.zeros(len(impressions.keys), bool)
    is_sample[sample] = True
    offsets = offsets_of(length)
    index = CandidateIndex(tables, scratch)
    rows = scratch.empty((offsets[-1],), ROW)
    outcomes = scratch.empty((offsets[-1],), np.uint8)
    # Where each page's next row goes. A page may get rows from several pieces.
    cursor = offsets[:-1].copy()
    for piece, owner, shift in zip(impressions.pieces, impressions.by_piece(), shifts, strict=True):
        fragments = np.flatnonzero(is_sample.take(owner))
        page = columns["page"][owner[fragments]]
        sizes = piece["length"][fragments]
        source = ranges(offsets_of(piece["length"])[fragments], sizes)
        target = ranges(cursor[page], sizes)
        cursor[page] += sizes
        given = piece["rows"].take(source)
        provisional = index.add(piece, given["item"], np.repeat(fragments, sizes), shift)
        kernels.place_rows(given, provisional, shift, target, rows)
        outcomes[target] = piece["outcomes"][source]
    candidates, codes = index.resolve()
    for part in blocks(len(rows)):
        rows["item"][part] = codes[rows["item"][part]]
    return Pages(rows, offsets[:-1], length), outcomes, candidates


def _refuse_partly_dated(pieces: Sequence[Piece]) -> None:
    dated = {"time" in piece: piece.facts["source"] for piece in pieces}
    if len(dated) > 1:
        raise DataError(
            f"{dated[True]} has timestamps and {dated[False]} has none. Give all files one, or none."
        )


def _encode_segments(pieces: Sequence[Piece], columns: dict[str, Array]) -> dict[str, list[str]]:
    """Turn each segment column's hashes into codes, and return the sorted names behind those."""
    labels = {}
    for column in [name for name in columns if name.startswith("segment:")]:
        name = column.removeprefix("segment:")
        spelt = {"0": ""}
        for piece in pieces:
            spelt |= piece.facts["labels"].get(name, {})
        codes, hashes = pd.factorize(columns[column])
        words, order = np.unique([spelt[str(key)] for key in hashes], return_inverse=True)
        labels[name] = words.tolist()
        columns[column] = order.astype(np.int32)[codes]
    return labels


def _describe_faults(fault: Array, shared: Array, page: Array, impressions: Impressions) -> Faults:
    """For each kind of fault that some page has: how many impressions have it, and a message."""
    faults = {}
    for code, (name, problem, advice) in FAULTS.items():
        if (fault == code).any():
            offenders = np.flatnonzero(fault[page] == code)
            files, example = impressions.locate(offenders[0])
            first = page[offenders[0]]
            where = f"impression {example}"
            if shared[first]:
                where += f", position {shared[first]}"
            faults[name] = (
                len(offenders),
                f"{files}: {count_of(len(offenders), 'impression')} with {problem} (first: {where}). {advice}",
            )
    return faults


def _click_faults(log: ClickLog) -> Faults:
    """A log teaches nothing if no row is a click, or every row is."""
    if log.clicks == 0:
        message = (
            f"{log.name}: 0 clicks in {count_of(len(log), 'row')}; click is 0 on every one. Check that "
            "clicks were joined to the impressions, and the mapping of the click column."
        )
        return {"no_clicks": (1, message)}
    if log.clicks == len(log):
        message = (
            f"{log.name}: all {len(log):,} rows are clicks. Bias is measured from the results that "
            "were shown and not clicked, so log one row for every result shown."
        )
        return {"only_clicks": (1, message)}
    return {}
