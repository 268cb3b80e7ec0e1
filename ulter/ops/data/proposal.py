"""Look at a team's log, and propose settings for it."""

import itertools
import json
import re
from collections import defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.errors import DataError
from ulter.sources.events.json_events import MISSHAPEN, records
from ulter.sources.events.metarank import item_fields
from ulter.sources.events.ubi import HIT_LISTS, fields_of
from ulter.sources.schema import COLUMNS, REQUIRED, Intervention, normalise, require_encoding
from ulter.sources.tables import values
from ulter.sources.tables.batches import Batch, Source, read_batches, sources_of
from ulter.sources.tables.times import times

# Names that teams use, without underscores, from the likeliest.
USUAL_NAMES = {
    "impression_id": "impressionid requestid searchid srchid rankingid pageviewid serpid listid sessionid",
    "doc_id": "docid documentid itemid productid sku propid resultid objectid listingid asin item doc url",
    "position": "position rank pos ordinal slot shownposition displayposition",
    "click": "click clicked isclick clickbool isclicked clicks label",
    "timestamp": "timestamp ts datetime eventtime time createdat date",
    "query_id": "queryid query qid userquery querytext searchquery searchterm keyword keywords q srchdestinationid",
    "user_id": "userid user clientid visitorid customerid uid",
    "device": "device devicetype platform",
    "ranker": "ranker variant model arm",
    "intervention": "intervention randombool israndom random randomized randomised shuffled",
    "original_position": "originalposition originalrank origpos origrank",
    "shuffle_depth": "shuffledepth",
    "candidate_count": "candidatecount numcandidates",
    "conversion": "conversion converted purchase purchased bookingbool booked ordered",
    "conversion_value": "conversionvalue revenue grossbookingsusd ordervalue gmv",
    "first_stage_position": "firststageposition",
    "sample_weight": "sampleweight",
    "pinned": "pinned ispinned isad sponsored issponsored",
    "in_view": "inview isvisible inviewport",
}
# What happens after a page is shown. A rate or a count may be from earlier days, which the leak guard checks.
OUTCOME = re.compile(
    r"(is_?|was_?|has_?)?(dwell|click|book|purchase|order|revenue|gross|add(ed)?_?to|cart|conver|watch)"
)
HISTORY = re.compile(r"rate|ctr|count|hist|prior|past|avg|mean|window|_\d+d")
QUERY_NAME = re.compile("query|term|keyword|phrase|destination|search_?text")
CATEGORY_NAME = re.compile("(_id|_code|category)$")
CLICKED_SHARE = 0.9  # of the rows where an outcome has a value
FEWEST_ROWS = 10
MOST_DISTINCT_SHARE = 0.2  # of the rows; text with more values is a title or an id
SAMPLE_RECORDS = 20  # enough to get past bulk instructions, and see a format's fields
SAMPLE_ITEMS = 10_000  # events, among which to look for items
MOST_DISTINCT_OF_ITEMS = 0.8  # an item comes once, so its words repeat less than those of a log
MOST_VALUES = 20  # of a column, to list for the user to map
NO_RANDOMISATION = (
    "randomised traffic (`intervention`) or two rankers (`ranker`, `query_id`) to measure the "
    "bias from. `ulter plan` sizes the first."
)


# Our name for a column, and the log's.
Columns = dict[str, str]


@dataclass
class Proposal:
    """The lines of an ulter.toml, and notes on what the log lacks, as they are gathered."""

    lines: list[str] = field(default_factory=list)
    missing: list[str] = field(default_factory=list)


def _quoted(text: str) -> str:
    """As a TOML string."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def _listed(names: list[str]) -> str:
    return ", ".join(_quoted(name) for name in names)


def propose(path: Path, encoding: str = "utf-8") -> tuple[str, list[str]]:
    """The text of a commented ulter.toml, and what the log lacks."""
    require_encoding(encoding)
    sources = sources_of(path, "log")
    if not sources:
        raise DataError(f"{path} holds 0 files.")
    name = _quoted(Path(sources[0].name).name)
    heading = [f"# Proposed from {name}. Check every line: names were matched by their look.", ""]
    if encoding != "utf-8":
        heading.append(f"encoding = {_quoted(encoding)}")
    proposal = _for_file(sources[0], encoding)
    return "\n".join([*heading, *proposal.lines, ""]), proposal.missing


def _for_file(source: Source, encoding: str) -> Proposal:
    event_format = _event_format(source, encoding)
    if event_format:
        categories = _item_categories(source, encoding) if event_format == "metarank" else []
        return _for_events(event_format, categories)

    expected = list(USUAL_NAMES)
    for names in USUAL_NAMES.values():
        expected += names.split()
    batch = next(read_batches(source, expected, encoding))
    by_plain_name = {_plain_name(name): name for name in batch.table.column_names}
    found = _usual_columns(by_plain_name)
    if "position" not in found:
        shown = by_plain_name.get("shown") or _array_of_ids(batch, found)
        if shown:
            return _for_lists(found, shown)
    return _for_table(batch, found)


def _plain_name(column: str) -> str:
    return re.sub(r"[^a-z0-9]", "", column.lower())


def _usual_columns(by_plain_name: dict[str, str]) -> Columns:
    """The columns that have one of the usual names."""
    found = {}
    for ours, names in USUAL_NAMES.items():
        present = [name for name in names.split() if name in by_plain_name]
        if present:
            found[ours] = by_plain_name[present[0]]
    return found


def _columns_section(found: Columns) -> list[str]:
    lines = ["[columns]   # our name = yours"]
    for ours, theirs in found.items():
        if normalise(theirs) != ours:
            lines.append(f"{ours} = {_quoted(theirs)}")
    return lines


def _for_events(kind: str, categories: list[str]) -> Proposal:
    lines = [
        f'format = "{kind}"',
        '# click_actions = ["click"]',
        '# intervention = "shuffle"   # if every list was shuffled',
    ]
    if categories:
        lines.append(f"categorical = [{_listed(categories)}]   # fields of the items")
    note = f"possibly {NO_RANDOMISATION} docs/logs.md says where {kind} events record them."
    return Proposal(lines, [note])


def _item_categories(source: Source, encoding: str) -> list[str]:
    """The fields of the first of Metarank's item events that hold lists of words, or words that repeat."""
    lists = set()
    words: dict[str, list[str]] = defaultdict(list)
    for _, record in itertools.islice(records(source, encoding), SAMPLE_ITEMS):
        with suppress(*MISSHAPEN):  # a run names the event that is wrong
            for name, value in item_fields(record).items():
                if isinstance(value, list) and any(isinstance(member, str) for member in value):
                    lists.add(name)
                elif isinstance(value, str):
                    words[name].append(value)
    repeating = [
        name for name, own in words.items() if len(set(own)) <= MOST_DISTINCT_OF_ITEMS * len(own)
    ]
    return sorted(name for name in {*lists, *repeating} if normalise(name) not in COLUMNS)


def _for_lists(found: Columns, shown: str) -> Proposal:
    """For a log with one row a page, whose column `shown` lists its results."""
    of_results = ("doc_id", "click", "conversion")
    of_pages = {ours: theirs for ours, theirs in found.items() if ours not in of_results}
    lines = ['format = "lists"', "", *_columns_section(of_pages | {"shown": shown})]
    note = "possibly the names of `clicked` and of features. See docs/logs.md on lists."
    return Proposal(lines, [note])


def _for_table(batch: Batch, found: Columns) -> Proposal:
    """For a log with one row for each result that was shown."""
    others = [name for name in batch.table.column_names if name not in found.values()]
    query = None if "query_id" in found else _likely_query(batch, others, found)
    if query:
        found = found | {"query_id": query}
        others.remove(query)

    proposal = Proposal()
    if "timestamp" in found:
        _check_times(batch, found["timestamp"], proposal)
    feature_lines = _feature_lines(batch, others, found.get("click"))
    proposal.lines += feature_lines + _columns_section(found)
    for ours in REQUIRED:
        if ours not in found:
            proposal.lines.append(f'# {ours} = "?"   # needed, and not found')
            proposal.missing.append(f"a column for {ours}; name it under [columns].")
    if "click" not in found:
        proposal.missing.append(
            'if clicks are a table of their own, set format = "joined" instead.'
        )
    if "intervention" in found:
        proposal.lines += _intervention_values(batch, found["intervention"])
    elif "ranker" not in found or "query_id" not in found:
        proposal.missing.append(NO_RANDOMISATION)
    if "timestamp" not in found:
        proposal.missing.append(
            "a timestamp. Without one the holdout is chosen by a hash, not by time."
        )
    alternative = ", or feature_columns in ulter.toml" if feature_lines else ""
    proposal.missing.append(f"features: a table in data/features/{alternative}.")
    return proposal


def _check_times(batch: Batch, column: str, proposal: Proposal) -> None:
    """Ask for a `time_format` if the times cannot be read without one."""
    try:
        times(batch, column, None)
    except DataError as error:
        proposal.lines += [
            '# time_format = "%d/%m/%Y %H:%M"   # needed: change it to how your times are written',
            "",
        ]
        proposal.missing.append(f"time_format. {error}")


def _feature_lines(batch: Batch, columns: list[str], click: str | None) -> list[str]:
    """Commented settings for those of these columns that could be features. No lines if none could."""
    outcomes = [name for name in columns if _is_outcome(batch, name, click)]
    rest = [name for name in columns if name not in outcomes]
    categories = [name for name in rest if _is_category(batch, name)]
    features = [name for name in rest if name in categories or _is_numeric(batch, name)]
    if not features:
        return []
    lines = [
        "# Keep only those that are known before the page is shown.",
        f"# feature_columns = [{_listed(features)}]",
    ]
    if categories:
        lines.append(f"# categorical = [{_listed(categories)}]")
    if outcomes:
        lines.append(f"# Left out, as outcomes: {_listed(outcomes)}")
    return [*lines, ""]


def _array_of_ids(batch: Batch, found: Columns) -> str | None:
    """The column of results' ids, if each of its cells holds several."""
    column = found.get("doc_id")
    return column if column and not _is_plain(batch, column) else None


def _likely_query(batch: Batch, columns: list[str], found: Columns) -> str | None:
    """A column that is named like a search, has one value in each impression, and repeats across them."""
    if "impression_id" not in found:
        return None
    impression = values.text(batch, found["impression_id"]).codes
    for name in columns:
        if not QUERY_NAME.search(normalise(name)) or not _is_plain(batch, name):
            continue
        by_impression = pd.Series(values.text(batch, name).codes).groupby(impression)
        one_in_each = (by_impression.nunique() == 1).all()
        repeats = 1 < by_impression.first().nunique() < by_impression.ngroups
        if one_in_each and repeats:
            return name
    return None


def _is_plain(batch: Batch, column: str) -> bool:
    """Whether each cell holds one value, and not a list or an object."""
    return not values.is_compound(batch.table[column].type)


def _is_outcome(batch: Batch, column: str, click: str | None) -> bool:
    """Whether a column looks like an outcome: by its name, or by having a value only where there was a click."""
    if OUTCOME.match(normalise(column)) and not HISTORY.search(normalise(column)):
        return True
    if click is None or not _is_plain(batch, column):
        return False
    codes = values.text(batch, column).codes
    clicked = values.parse_numbers(batch, click)[0] > 0
    usual_without_click = np.bincount(codes, ~clicked).argmax()
    unusual = codes != usual_without_click
    if unusual.sum() < FEWEST_ROWS:
        return False
    return bool(clicked[unusual].mean() > CLICKED_SHARE > clicked.mean())


def _is_category(batch: Batch, column: str) -> bool:
    """Words that repeat, lists of them, or numbers that are named as ids."""
    if not _is_plain(batch, column):
        member_type = getattr(batch.table[column].type, "value_type", pa.null())
        return pa.types.is_string(member_type)
    distinct = len(values.text(batch, column).distinct)
    repeats = 1 < distinct <= MOST_DISTINCT_SHARE * len(batch.table)
    named_as_id = bool(CATEGORY_NAME.search(normalise(column)))
    return repeats and (named_as_id or not _is_numeric(batch, column))


def _is_numeric(batch: Batch, column: str) -> bool:
    try:
        return not values.parse_numbers(batch, column)[1].any()
    except DataError:
        return True  # numbers such as 1.200, which matter only if the user makes them a feature


def _event_format(source: Source, encoding: str) -> str | None:
    """The format of a file of JSON events, if its first records show one."""
    if source.kind(encoding) != "json":
        return None
    keys: set[str] = set()
    for _, record in itertools.islice(records(source, encoding), SAMPLE_RECORDS):
        event = record.get("_source", record)
        if isinstance(event, dict):
            keys.update(fields_of(event))
    if {"event", "id"} <= keys:
        return "metarank"
    ubi_keys = {"action_name", "user_query", "query_response", *HIT_LISTS}
    if keys & ubi_keys and "position" not in keys:
        return "ubi"
    return None


def _intervention_values(batch: Batch, column: str) -> list[str]:
    """A section that maps the column's values to ours, unless they are ours already."""
    words = values.text(batch, column).distinct.to_pylist()
    unknown = [word for word in words if word and word.upper() not in Intervention.__members__]
    if not unknown:
        return []
    guesses = {"0": "none", "false": "none", "1": "shuffle", "true": "shuffle"}
    lines = ["", "[values.intervention]   # your value = none, swap, shuffle or explore"]
    for word in sorted(unknown)[:MOST_VALUES]:
        guess = guesses.get(word.lower())
        lines.append(f'{_quoted(word)} = "{guess}"' if guess else f'# {_quoted(word)} = "?"')
    return lines
