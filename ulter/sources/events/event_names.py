"""Which column of a table of click events names the kind of each event, if any does."""

import re
from collections.abc import Iterable
from pathlib import Path

from ulter.errors import DataError
from ulter.sources.batch import Batch
from ulter.sources.schema import COLUMNS, DEFAULT_CLICK_ACTIONS, ReadOptions, normalise
from ulter.sources.tables import values
from ulter.sources.tables.values import Text

NAMING_COLUMN = re.compile(
    r"(event|action|interaction|activity|behaviou?r)[_.-]?(name|type|kind|action)?"
)
# Words in the names that sites give to their events. They only ever lead to a refusal, or to a column
# being read as names; what counts as a click is up to `click_actions` alone.
CLICK_WORDS = {
    "click",
    "clicked",
    "tap",
    "tapped",
    "select",
    "selected",
    "open",
    "opened",
    "press",
    "touch",
}
OTHER_WORDS = {
    *(
        "view",
        "viewed",
        "pageview",
        "impression",
        "seen",
        "shown",
        "hover",
        "mouseover",
        "scroll",
        "dismiss",
    ),
    *(
        "add",
        "added",
        "remove",
        "removed",
        "cart",
        "addtocart",
        "basket",
        "wishlist",
        "like",
        "share",
        "bookmark",
    ),
    *(
        "purchase",
        "purchased",
        "buy",
        "order",
        "checkout",
        "transaction",
        "conversion",
        "booking",
        "refund",
    ),
}
MOST_NAMES = 100  # a column with more values holds ids or free text


def _words(name: str) -> set[str]:
    return set(re.findall("[a-z]+", re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()))


def event_names(batch: Batch, options: ReadOptions, *, has_flags: bool) -> Text | None:
    """None if the table names no events. `has_flags` says that it has a click or a conversion column."""
    ours, clicks = set(map(options.their_name, COLUMNS)), set(map(normalise, options.click_actions))
    columns = {
        field.name: values.text(batch, field.name)
        for field in batch.table.schema
        if normalise(field.name) not in ours and not values.is_compound(field.type)
    }
    named = [name for name in columns if NAMING_COLUMN.fullmatch(normalise(name))]
    named.sort(key=lambda name: normalise(name) != "action")
    few_valued = [
        name for name in columns if name not in named and len(columns[name].distinct) <= MOST_NAMES
    ]
    seen = {name: columns[name].distinct.to_pylist() for name in [*named, *few_valued]}

    for name in [*named, *few_valued]:
        if clicks & set(map(normalise, seen[name])):
            if name not in named:
                _refuse_if_all_could_be_clicks(batch, name, seen[name], options)
            return columns[name]
    if batch.spelling(options.their_name("click")):
        return None
    # No click is named here. If the rows are named all the same, they must not be taken for clicks.
    for name in [*named, *few_valued]:
        if any(seen[name]) and (name in named or _look_like_events(seen[name], options)):
            return columns[name]
    of_file = {word.removesuffix("s") for word in _words(Path(batch.source).name)}
    if not has_flags and of_file & OTHER_WORDS and not of_file & {*CLICK_WORDS, "event"}:
        raise DataError(
            f"{batch.source}: no column names its events, and the file's name says that they are not clicks. "
            "Add a column `action` with names from click_actions or conversion_actions."
        )
    return None


def _look_like_events(names: Iterable[str], options: ReadOptions) -> bool:
    conversions = set(map(normalise, options.conversion_actions))
    known = [
        normalise(name) in conversions or bool(_words(name) & (CLICK_WORDS | OTHER_WORDS))
        for name in names
        if name and "/" not in name  # an address may hold any word
    ]
    return 2 * sum(known) > len(known)


def _refuse_if_all_could_be_clicks(
    batch: Batch, column: str, names: list[str], options: ReadOptions
) -> None:
    """A column such as `input`, of click and tap, holds the word without naming kinds of event."""
    if tuple(options.click_actions) != DEFAULT_CLICK_ACTIONS:
        return  # the user has said which of its values count
    listed = set(map(normalise, [*options.click_actions, *options.conversion_actions]))
    unlisted = [name for name in names if normalise(name) not in listed]
    doubtful = [name for name in unlisted if not _words(name) & OTHER_WORDS]
    if doubtful:
        raise DataError(
            f"{batch.source}: {column} holds click, and also {', '.join(map(repr, sorted(doubtful)[:12]))}. If those "
            "are clicks too, list them in click_actions or remove the column. If not, call the column `action`."
        )
