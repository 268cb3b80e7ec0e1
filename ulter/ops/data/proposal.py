"""Look at a team's log, and propose settings for it."""

import itertools
import json
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa

from ulter.errors import DataError
from ulter.sources.events.json_events import records
from ulter.sources.events.ubi import HIT_LISTS, fields_of
from ulter.sources.schema import REQUIRED, Intervention, normalise, require_encoding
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
CLICKED_SHARE = 0.9  # of the rows where an outcome has a value
FEWEST_ROWS = 10
MOST_DISTINCT_SHARE = 0.2  # of the rows; text with more values is a title or an id
SAMPLE_RECORDS = 20  # enough to get past bulk instructions, and see a format's fields
MOST_VALUES = 20  # of a column, to list for the user to map
NO_RANDOMISATION = (
    "randomised traffic (`intervention`) or two rankers (`ranker`, `query_id`) to measure the "
    "bias from. `ulter plan` sizes the first."
)


def _quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f")


def propose(path: Path, encoding: str = "utf-8") -> tuple[str, list[str]]:
    """The text of a commented ulter.toml, and what the log lacks."""
    require_encoding(encoding)
    if not (sources := sources_of(path, "log")):
        raise DataError(f"{path} holds 0 files.")
    lines = [
        f"# Proposed from {_quoted(Path(sources[0].name).name)}. Check every line: names were matched by their look.",
        "",
    ]
    if encoding != "utf-8":
        lines.append(f"encoding = {_quoted(encoding)}")
    if kind := _event_format(sources[0], encoding):
        lines += [
            f'format = "{kind}"',
            '# click_actions = ["click"]',
            '# intervention = "shuffle"   # if every list was shuffled',
        ]
        return "\n".join([*lines, ""]), [
            f"possibly {NO_RANDOMISATION} docs/logs.md says where {kind} events record them."
        ]

    expected = [*USUAL_NAMES, *(name for names in USUAL_NAMES.values() for name in names.split())]
    batch = next(read_batches(sources[0], expected, encoding))
    plain = {re.sub(r"[^a-z0-9]", "", name.lower()): name for name in batch.table.column_names}
    found = {
        ours: own
        for ours, names in USUAL_NAMES.items()
        if (own := next((plain[name] for name in names.split() if name in plain), None))
    }
    if "position" not in found and (shown := plain.get("shown") or _array_of_ids(batch, found)):
        lines += ['format = "lists"', "", "[columns]   # our name = yours"]
        found = {
            ours: own
            for ours, own in found.items()
            if ours not in ("doc_id", "click", "conversion")
        }
        lines += [
            f"{ours} = {_quoted(own)}"
            for ours, own in (found | {"shown": shown}).items()
            if normalise(own) != ours
        ]
        return "\n".join([*lines, ""]), [
            "possibly the names of `clicked` and of features. See docs/logs.md on lists."
        ]
    others = [name for name in batch.table.column_names if name not in found.values()]
    if "query_id" not in found and (query := _likely_query(batch, others, found)):
        found["query_id"] = query
        others.remove(query)
    outcomes = [name for name in others if _is_outcome(batch, name, found.get("click"))]
    categories = [name for name in others if name not in outcomes and _is_category(batch, name)]
    numeric = [
        name
        for name in others
        if name in categories or (name not in outcomes and _is_numeric(batch, name))
    ]
    missing = []
    if "timestamp" in found:
        try:
            times(batch, found["timestamp"], None)
        except DataError as error:
            lines += [
                '# time_format = "%d/%m/%Y %H:%M"   # needed: change it to how your times are written',
                "",
            ]
            missing.append(f"time_format. {error}")
    if numeric:
        lines += ["# Keep only those that are known before the page is shown."]
        lines += [f"# feature_columns = [{', '.join(map(_quoted, numeric))}]"]
        lines += [f"# categorical = [{', '.join(map(_quoted, categories))}]"] * bool(categories)
        lines += [f"# Left out, as outcomes: {', '.join(map(_quoted, outcomes))}"] * bool(
            outcomes
        ) + [""]
    lines += ["[columns]   # our name = yours"]
    lines += [f"{ours} = {_quoted(own)}" for ours, own in found.items() if normalise(own) != ours]
    lines += [f'# {ours} = "?"   # needed, and not found' for ours in REQUIRED if ours not in found]
    missing += [
        f"a column for {ours}; name it under [columns]." for ours in REQUIRED if ours not in found
    ]
    if "click" not in found:
        missing.append('if clicks are a table of their own, set format = "joined" instead.')
    if "intervention" in found:
        lines += _intervention_values(batch, found["intervention"])
    elif not {"ranker", "query_id"} <= set(found):
        missing.append(NO_RANDOMISATION)
    if "timestamp" not in found:
        missing.append("a timestamp. Without one the holdout is chosen by a hash, not by time.")
    missing.append(
        "features: a table in data/features/"
        + (", or feature_columns in ulter.toml." if numeric else ".")
    )
    return "\n".join([*lines, ""]), missing


def _array_of_ids(batch: Batch, found: dict[str, str]) -> str | None:
    return found["doc_id"] if "doc_id" in found and not _is_plain(batch, found["doc_id"]) else None


def _likely_query(batch: Batch, columns: list[str], found: dict[str, str]) -> str | None:
    """A column that is named like a search, has one value in each impression, and repeats across them."""
    if "impression_id" not in found:
        return None
    impression = values.text(batch, found["impression_id"]).codes
    for name in columns:
        if re.search(
            "query|term|keyword|phrase|destination|search_?text", normalise(name)
        ) and _is_plain(batch, name):
            by_impression = pd.Series(values.text(batch, name).codes).groupby(impression)
            if (
                by_impression.nunique() == 1
            ).all() and 1 < by_impression.first().nunique() < by_impression.ngroups:
                return name
    return None


def _is_plain(batch: Batch, column: str) -> bool:
    return not values.is_compound(batch.table[column].type)


def _is_outcome(batch: Batch, column: str, click: str | None) -> bool:
    """By its name, or by having a value only where there was a click."""
    if OUTCOME.match(normalise(column)) and not HISTORY.search(normalise(column)):
        return True
    if click is None or not _is_plain(batch, column):
        return False
    codes, clicked = values.text(batch, column).codes, values.parse_numbers(batch, click)[0] > 0
    unusual = codes != np.bincount(codes, ~clicked).argmax()
    return bool(
        unusual.sum() >= FEWEST_ROWS and clicked[unusual].mean() > CLICKED_SHARE > clicked.mean()
    )


def _is_category(batch: Batch, column: str) -> bool:
    """Words that repeat, lists of them, or numbers that are named as ids."""
    if not _is_plain(batch, column):
        return pa.types.is_string(getattr(batch.table[column].type, "value_type", pa.null()))
    repeats = 1 < len(values.text(batch, column).distinct) <= MOST_DISTINCT_SHARE * len(batch.table)
    return repeats and (
        not _is_numeric(batch, column)
        or bool(re.search("(_id|_code|category)$", normalise(column)))
    )


def _is_numeric(batch: Batch, column: str) -> bool:
    try:
        return not values.parse_numbers(batch, column)[1].any()
    except DataError:
        return True  # numbers such as 1.200, which matter only if the user makes them a feature


def _event_format(source: Source, encoding: str) -> str | None:
    if source.kind(encoding) != "json":
        return None
    sample = [
        record.get("_source", record)
        for _, record in itertools.islice(records(source, encoding), SAMPLE_RECORDS)
    ]
    keys = {key for record in sample if isinstance(record, dict) for key in fields_of(record)}
    if {"event", "id"} <= keys:
        return "metarank"
    is_ubi = (
        keys & {"action_name", "user_query", "query_response", *HIT_LISTS}
        and "position" not in keys
    )
    return "ubi" if is_ubi else None


def _intervention_values(batch: Batch, column: str) -> list[str]:
    seen = [
        word
        for word in values.text(batch, column).distinct.to_pylist()
        if word and word.upper() not in Intervention.__members__
    ]
    if not seen:
        return []
    guesses = {"0": "none", "false": "none", "1": "shuffle", "true": "shuffle"}
    lines = [
        f'{_quoted(word)} = "{guesses[word.lower()]}"'
        if word.lower() in guesses
        else f'# {_quoted(word)} = "?"'
        for word in sorted(seen)[:MOST_VALUES]
    ]
    return ["", "[values.intervention]   # your value = none, swap, shuffle or explore", *lines]
