"""Feed a log to a history, and read it as each page would have. Training, the gate and `predict` all do it here."""

from collections.abc import Callable, Iterator

import numpy as np

from ulter.arrays import Array, blocks, offsets_of, ranges, runs_of
from ulter.logs.log import ClickLog
from ulter.ranking.model.inputs import LogReader
from ulter.sources.schema import DAY
from ulter.state.personal.history import MOST_PAGES, History, most_results
from ulter.state.personal.inputs import KEPT_DAYS
from ulter.state.personal.tastes import Tastes
from ulter.state.personal.visits import (
    CLICK,
    CONVERSION,
    DEEPEST_POSITION,
    OUTCOME,
    PAGE,
    Fields,
    Traits,
    Visits,
    text_code,
    visitors_and_sessions,
)
from ulter.state.timeline import OutcomeClock

ROWS_AT_A_TIME = 100_000


def knows_visitors(log: ClickLog) -> bool:
    """Whether it can say what anybody had done before a page."""
    return "time" in log and ("user_id" in log or "session_id" in log)


def as_served(log: ClickLog) -> ClickLog:
    """With the pages of its period that screening set aside. A service cannot know yet who will prove to be a robot."""
    return log.with_set_aside()


def pages_of(log: ClickLog, layout_column: str | None = None) -> Array:
    """A PAGE for each impression."""
    pages = np.zeros(log.impressions, PAGE)
    pages["impression"] = log["key"]
    pages["time"] = log["time"]
    pages["length"] = log["length"]
    pages["visitor"], pages["session"] = visitors_and_sessions(log.users, log.sessions)
    if layout_column in log.labels:
        codes, names = log.segment(layout_column)
        pages["layout"] = np.array(list(map(text_code, names)))[codes]
    return pages


class VisitReader:
    """Turns parts of one log into `Visits` with these fields."""

    def __init__(self, log: ClickLog, fields: Fields, layout_column: str | None) -> None:
        self.fields = fields
        self._layout_column = layout_column
        self._candidates = log.candidates
        self._reader = LogReader(log.candidates, fields.schema)
        self._clock = OutcomeClock(log)

    def traits(self, candidates: Array) -> Traits:
        distinct, place = np.unique(candidates, return_inverse=True)
        lists = self._reader.of_features(self._candidates.features[distinct])
        return Traits.of(lists._replace(doc=self._candidates.doc[distinct]), self.fields).take(
            place
        )

    def visits(self, log: ClickLog) -> Visits:
        pages = pages_of(log, self._layout_column)
        rows = log.rows()
        outcomes = []
        for kind, flags, times in (
            (CLICK, rows.click, self._clock.click_times(log)),
            (CONVERSION, rows.conversion, self._clock.conversion_times(log)),
        ):
            hits = np.flatnonzero(flags)
            own = np.zeros(len(hits), OUTCOME)
            own["impression"] = pages["impression"][rows.impression[hits]]
            own["doc"] = self._candidates.doc[rows.candidate[hits]]
            own["kind"] = kind
            own["time"] = times[hits]
            outcomes.append(own)

        rows = rows.where(rows.position <= DEEPEST_POSITION)
        pages["length"] = np.bincount(rows.impression, minlength=len(pages))
        position = np.where(rows.unseen, 0, rows.position).astype(np.uint8)
        traits = self.traits(rows.candidate)
        return Visits(self.fields, pages, position, traits, np.concatenate(outcomes))

    def in_time_order(self, log: ClickLog) -> Iterator[Visits]:
        """All its pages, a bounded number at a time."""
        log = log.select(np.argsort(log["time"], kind="stable"))
        for run in runs_of(log["length"], ROWS_AT_A_TIME):
            yield self.visits(log.select(np.arange(run.start, run.stop)))


def latest_visits(log: ClickLog, fields: Fields, layout_column: str | None) -> Iterator[Visits]:
    """What a service should know of its visitors: the log's latest pages, as many as a history holds."""
    if not knows_visitors(log):
        return
    first_time = log["time"].max(initial=0) - KEPT_DAYS * DAY
    last_time = log["time"].max(initial=0)
    log = as_served(log)
    is_recent = (log["time"] >= first_time) & (log["time"] <= last_time + DAY)
    log = log.select(is_recent & (pages_of(log)["visitor"] > 0))
    newest_first = np.argsort(-log["time"], kind="stable")[:MOST_PAGES]
    fits = np.cumsum(log["length"][newest_first]) <= most_results(fields)
    yield from VisitReader(log, fields, layout_column).in_time_order(log.select(newest_first[fits]))


def replayed_inputs(
    tastes: Tastes, events: ClickLog, pages: Array, traits_of: Callable[[Array], Traits]
) -> Iterator[tuple[Array, Array]]:
    """The personal inputs of these pages' results, from the `events` before each page.

    The results are numbered through all the pages, and `traits_of` gives those of some. This yields some results'
    numbers at a time, with their inputs.
    """
    if not knows_visitors(events) or not len(pages):
        return
    events = _concerning(as_served(events), pages)
    history = History(tastes.fields, events.impressions, outcomes=2 * len(events))
    reader = VisitReader(events, tastes.fields, tastes.layout_column)
    starts = offsets_of(pages["length"])
    waiting = np.flatnonzero(pages["visitor"])
    waiting = waiting[np.argsort(pages["time"][waiting], kind="stable")]

    def read(ready: Array) -> Iterator[tuple[Array, Array]]:
        for part in blocks(len(ready), max(ROWS_AT_A_TIME // pages["length"].max(initial=1), 1)):
            own = pages[ready[part]]
            results = ranges(starts[ready[part]], own["length"])
            yield results, tastes.inputs(history, own, traits_of(results))

    for visits in reader.in_time_order(events):
        history.add(visits)
        # Every event that is still to come is at or after the time of the last of these.
        count = pages["time"][waiting].searchsorted(visits.pages["time"][-1], "right")
        yield from read(waiting[:count])
        waiting = waiting[count:]
    yield from read(waiting)


def _concerning(events: ClickLog, pages: Array) -> ClickLog:
    """Only the events that one of these pages might read."""
    visitor, session = visitors_and_sessions(events.users, events.sessions)
    is_theirs = np.isin(visitor, pages["visitor"])
    is_theirs |= np.isin(session, pages["session"][pages["session"] > 0])
    is_in_time = events["time"] < pages["time"].max()
    is_in_time &= events["time"] >= pages["time"].min() - KEPT_DAYS * DAY
    return events.select(is_theirs & is_in_time & (visitor > 0))


def replayed_effects(
    tastes: Tastes, events: ClickLog, pages: Array, traits_of: Callable[[Array], Traits]
) -> Array:
    """`Lists.personal` for the results of these pages. See `replayed_inputs`."""
    effects = np.zeros((pages["length"].sum(), len(tastes.stored["weights"])))
    for results, inputs in replayed_inputs(tastes, events, pages, traits_of):
        effects[results] = tastes.effects(inputs)
    return effects


def effects_on_items(tastes: Tastes, events: ClickLog, log: ClickLog) -> Array:
    """`Lists.personal` for `log.items`. Give a log `by_logged_order(apart=True)`."""
    rows = log.rows()
    reader = VisitReader(log, tastes.fields, None)
    by_row = replayed_effects(
        tastes, events, pages_of(log), lambda results: reader.traits(rows.candidate[results])
    )
    by_item = np.zeros((len(log.items.candidate), by_row.shape[1]))
    by_item[rows.item] = by_row
    return by_item
