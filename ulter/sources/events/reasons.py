"""Why an event is set aside, and the refusal of event names that never occur."""

from collections import Counter
from collections.abc import Sequence

from ulter.errors import DataError
from ulter.sources.accounting import Accounting
from ulter.sources.log_format import Tables
from ulter.sources.schema import (
    DEFAULT_CLICK_ACTIONS,
    DEFAULT_CONVERSION_ACTIONS,
    FILTERED,
    ReadOptions,
    normalise,
)

REPEATED = "repeats of another event"
OTHER = "other kinds of event"
NO_REQUEST = "no request with that id"
NOT_SHOWN = "on a result that was not shown there"
CONTRADICTORY = "in a request whose events contradict each other"
NO_RESULTS = "requests with no results"
NO_ID = "requests with no id"
OUTSIDE_SEARCH = "conversions that name no request"
NO_VISITOR = "events of visitors with no id"
OTHER_CURRENCY = "conversions that count without their value, which is in another currency"
# These say nothing against a log's quality.
HARMLESS = (REPEATED, OTHER, NO_RESULTS, NO_ID, OUTSIDE_SEARCH, NO_VISITOR, OTHER_CURRENCY)


def names_seen(counts: Counter[str]) -> str:
    return ", ".join(f"{action} ({count:,})" for action, count in counts.most_common(12)) or "none"


def require_actions(counts: Counter[str], files: Tables, name: str) -> None:
    """Some event must be a click, and every name that the user added to the defaults must occur.

    Beside the service's record, a conversion's name may be that of a step which only the service is sent.
    """
    options = files.options
    present = set(map(normalise, counts))

    def refuse(setting: str, absent: Sequence[str]) -> None:
        if absent:
            names = names_seen(counts)
            raise DataError(
                f"{name}: 0 events are called {' or '.join(absent)}. The names seen: {names}. Set {setting}."
            )

    if not present & set(map(normalise, options.click_actions)):
        refuse("click_actions", options.click_actions)
    excused = {*present, *DEFAULT_CLICK_ACTIONS, *DEFAULT_CONVERSION_ACTIONS}
    if files.record:
        excused.update(map(normalise, options.conversion_actions))
    for setting in ("click_actions", "conversion_actions"):
        refuse(
            setting,
            [action for action in getattr(options, setting) if normalise(action) not in excused],
        )


def accounting_of(read: int, aside: Counter[str], options: ReadOptions) -> Accounting:
    harmless = (
        (*HARMLESS, FILTERED, NO_REQUEST) if options.where else HARMLESS
    )  # its request may have been left out
    return Accounting(read, dict(sorted((+aside).items())), "events", harmless=harmless)
