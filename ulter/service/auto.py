"""What `design = "auto"` adds to a Reranker: a plan to serve by, a live memory, and the events that move both."""

import hashlib
import json
import threading
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ulter.live.controller import Champion, Controller
from ulter.live.crediting import PurchaseCrediting
from ulter.live.memory import LiveMemory, LiveState
from ulter.live.plan import Event, FeatureSample, PageServed, Plan
from ulter.live.status import Status
from ulter.logs.log import ClickLog
from ulter.ranking.personal.replay import latest_visits
from ulter.scoring import text_hashes
from ulter.service.earlier_pages import EarlierPages, LaterPage
from ulter.service.hashes import hash_of, hashes_of, query_hash
from ulter.service.page import Served
from ulter.service.results import Results
from ulter.service.served_model import ServedModel
from ulter.service.visitors import Visitors
from ulter.sources.purchases import Purchase, counts_as_purchase, people_of
from ulter.sources.record_format import SHOWN, Feedback
from ulter.sources.schema import normalise
from ulter.state.feed import Forecast, Outcome, PageShown, Reordered
from ulter.state.personal.tastes import Tastes
from ulter.state.personal.visits import Visits
from ulter.state.state import State

SAMPLED_AT_FIRST, SAMPLE_EVERY = 1000, 8  # pages whose features are summarised
# Events are taken in together, as that costs far less. They wait until there are so many, or this much later one.
MOST_WAITING, LONGEST_WAIT = 200, 1_000_000


class InService(NamedTuple):
    """What one request is served with. It is replaced as a whole."""

    plan: Plan
    model: ServedModel | None = None
    live: LiveState | None = None
    visitors: Visitors | None = None


def champion_of(model: ServedModel, protect: Sequence[str] = ("conversion", "value")) -> Champion:
    """`protect` is the gate's setting: what a model that was trained on clicks must not lose either."""
    scorer, ranker = model.model, model.model.ranker
    policy = f"version {model.version}" if model.version else f"model {id(scorer)}"
    is_curve_measured = True
    if ranker:
        form = ranker.context or ranker  # the one that a page with a query gets
        parts = [
            form.inputs,
            form.terms,
            form.trees,
            *([ranker.tastes.stored] if ranker.tastes else []),
        ]
        weights = json.dumps(parts, sort_keys=True)
        policy = hashlib.sha256(weights.encode()).hexdigest()[:16]
        state = ranker.context and ranker.context.state
        is_curve_measured = not (state and State.from_dict(state).correction.bias.assumed)

    if scorer.label.value:
        outcomes = ["value"]
    elif not scorer.label.click:
        outcomes = ["conversions", "value"]
    else:
        names = {"conversion": "conversions", "value": "value"}
        outcomes = ["clicks", *(names[name] for name in protect)]
    features = tuple(map(normalise, scorer.features or ()))
    return Champion(
        policy, model.version, model.depth, features, tuple(outcomes), is_curve_measured
    )


def _has_result_effects(model: ServedModel | None) -> bool:
    """Whether training found that a result which does well under one query does well under others."""
    ranker = model.model.ranker if model else None
    form = ranker.context if ranker else None
    return bool(form and "query_id" in form.needs and form.result_effects["keys"])


class Auto(ABC):
    """The part that every process has. A subclass says where its events go, and calls `take` and `follow`.

    Those two must not run at the same time. Requests may run beside them, from any thread.

    Args:
        personalise: whether to keep a history of the visitors, for a champion that reads their tastes.
    """

    def __init__(self, *, personalise: bool) -> None:
        self._personalise = personalise
        self.in_service = InService(Plan())
        self._memory = LiveMemory()
        self.layout_field: str | None = None  # whose values have a position curve each
        self._crediting = PurchaseCrediting()
        self._pages = 0
        self.earlier_pages = EarlierPages()

    @abstractmethod
    def send(self, event: Event) -> None:
        """Pass on what happened in this process."""

    @abstractmethod
    def status(self) -> Status: ...

    @abstractmethod
    def _visitors_for(self, tastes: Tastes) -> Visitors:
        """All that this process can know of its visitors, for a new champion."""

    def before_page(self, time: int) -> None:  # noqa: B027
        """A chance to catch up before a page of this time is served."""

    def _pass_on(self, page: LaterPage) -> None:  # noqa: B027
        """Tell the other processes, if there are any."""

    def take(self, events: Sequence[Event]) -> list[Event]:
        """Learn from events, whichever process they happened in. Returns them with their purchases credited."""
        events = self._crediting.credited(events)
        self._tell_visitors(events)
        self._memory.take(events)
        for event in events:
            if isinstance(event, PageServed) and not self.earlier_pages.has_first(
                event.shown.impression_id
            ):
                self.earlier_pages.note(event.shown.impression_id, 0, event.shown.doc)
        return events

    def follow(self, plan: Plan, model: ServedModel | None) -> None:
        """Serve by this plan, whose model this is. A new model's memory first catches up with the latest pages."""
        if plan.policy != self.in_service.plan.policy:
            self._memory.start_result_effects(are_wanted=_has_result_effects(model))
        is_new = model is not self.in_service.model
        if is_new:
            self._follow_memory_of(model)
        if is_new and model:
            tastes = model.tastes if self._personalise else None
            visitors = self._visitors_for(tastes) if tastes else None
        else:
            # While the first stage stands in, the history is kept up for the champion's return.
            visitors = self.in_service.visitors
        self.in_service = InService(plan, model, self._memory.live, visitors)

    def forget_events(self) -> None:
        """Go back to the memory that the model was stored with."""
        self._memory = LiveMemory()
        self._memory.start_result_effects(are_wanted=_has_result_effects(self.in_service.model))
        self._crediting = PurchaseCrediting()
        self.earlier_pages = EarlierPages()
        self._follow_memory_of(self.in_service.model)
        self.in_service = self.in_service._replace(live=self._memory.live)

    def _follow_memory_of(self, model: ServedModel | None) -> None:
        ranker = model and model.model.ranker
        if model and ranker and ranker.context and ranker.context.state:
            state = State.from_dict(ranker.context.state)
            self.layout_field = state.correction.bias.by
            self._memory.follow(state, model.seen_until, model.depth)
        else:
            self._memory.follow(None, 0, None)

    def sample_features(self, results: Results) -> None:
        """This comes before scoring, so that a feature that is missing is named even if requests are refused."""
        self._pages += 1
        if results.doc_ids and (self._pages <= SAMPLED_AT_FIRST or self._pages % SAMPLE_EVERY == 0):
            self.send(FeatureSample(_summaries(results)))

    def note_page(self, page: Served, plan: Plan, group: int, forecast: Forecast | None) -> None:
        """`forecast` has a row for each of the page's results. A later page is counted with its first."""
        search, doc_ids = page.search, page.results.doc_ids
        doc = hashes_of(tuple(doc_ids))[page.shown]
        self.earlier_pages.note(search.impression_id, page.view.offset, doc)
        if page.view.offset:
            self._pass_on(LaterPage(search.impression_id, page.shown_at, page.view.offset, doc))
            return

        slots = (~page.pinned).nonzero()[0]
        shown = PageShown(
            impression_id=search.impression_id,
            time=page.shown_at,
            query=query_hash(search.query_id),
            layout=search.device,
            doc=doc[slots],
            position=slots + 1,
            forecast=forecast and forecast.of(page.shown[slots]),
            field_layout=page.label(self.layout_field) if self.layout_field else "",
        )
        person = hash_of(search.user_id or search.session_id)
        people = people_of(search.user_id, search.session_id)
        is_swapped = page.intervention["intervention"] != "none"
        self.send(
            PageServed(
                shown,
                person,
                plan.trial,
                group,
                plan.control_groups,
                is_swapped,
                len(doc_ids),
                people,
            )
        )

    def note_visit(self, visits: Visits) -> None:
        visitors = self.in_service.visitors
        if visitors:
            visitors.add([visits])

    def note_feedback(self, feedback: Feedback, conversion_actions: Sequence[str]) -> None:
        """A step that does not count as a conversion is only for the record."""
        impression, time = feedback.impression_id or "", feedback.timestamp
        doc = hash_of(feedback.doc_id or "")
        event: Event
        if feedback.type == "click":
            people = people_of(feedback.user_id, feedback.session_id)
            event = Outcome(impression, time, doc, "click", None, people)
        elif feedback.type == SHOWN:
            event = Reordered(impression, time, text_hashes(feedback.doc_ids or []))
        elif counts_as_purchase(feedback.type, conversion_actions):
            event = Purchase.of(feedback, doc)
        else:
            return
        self._tell_visitors([event])  # their next page may come before this process has caught up
        self.send(event)

    def _tell_visitors(self, events: Sequence[Event]) -> None:
        visitors = self.in_service.visitors
        if visitors:
            visitors.take(events)


class AutoInProcess(Auto):
    """For a Reranker that stands alone: it runs the controller itself, and nothing outlives the process."""

    def __init__(self, *, personalise: bool = True) -> None:
        super().__init__(personalise=personalise)
        self._controller = Controller()
        self._models: dict[str | None, ServedModel] = {}  # by policy
        self._waiting: list[Event] = []
        self._taken_until = 0
        self._lock = threading.RLock()
        self.offer(None)

    def offer(self, model: ServedModel | None) -> None:
        with self._lock:
            self._catch_up()
            champion = champion_of(model) if model else None
            if model and champion:
                self._models[champion.policy] = model
            self._controller.offer(champion)
            self._follow_controller()

    def _visitors_for(self, tastes: Tastes) -> Visitors:
        known = self.in_service.visitors
        return known.for_tastes(tastes) if known else Visitors(tastes)

    def add_history(self, log: ClickLog) -> None:
        """Get to know the visitors of this log, if the champion reads their tastes."""
        visitors = self.in_service.visitors
        if visitors:
            tastes = visitors.tastes
            for visits in latest_visits(log, tastes.fields, tastes.layout_column):
                visitors.add([visits])

    def send(self, event: Event) -> None:
        with self._lock:
            self._waiting.append(event)
            # A purchase reaches its visitor's history only once it has been credited to a page.
            is_awaited = self.in_service.visitors and isinstance(event, Purchase)
            if is_awaited or len(self._waiting) >= MOST_WAITING:
                self._catch_up()

    def before_page(self, time: int) -> None:
        if self._waiting and abs(time - self._taken_until) >= LONGEST_WAIT:
            with self._lock:
                self._taken_until = time
                self._catch_up()

    def status(self) -> Status:
        with self._lock:
            self._catch_up()
            return self._controller.status()

    def _catch_up(self) -> None:
        events, self._waiting = self._waiting, []
        self._controller.take(self.take(events))
        self._follow_controller()

    def _follow_controller(self) -> None:
        controller = self._controller
        controller.changes.clear()  # there is no registry to tell
        self.follow(controller.plan, self._models.get(controller.plan.policy))
        wanted = [champion.policy for champion in controller.champions]
        self._models = {policy: self._models[policy] for policy in wanted}


def _summaries(results: Results) -> dict[str, tuple[float, float]]:
    """By normalised name: each field's mean, and the share of results that lack it."""
    count = len(results.doc_ids)
    is_known = np.isfinite(results.numbers)
    known = is_known.sum(axis=0)
    sums = np.where(is_known, results.numbers, 0).clip(-1e38, 1e38).sum(axis=0)
    means = np.where(known > 0, sums / np.maximum(known, 1), np.nan)
    numeric = zip(means.tolist(), (1 - known / count).tolist(), strict=True)
    summaries = dict(zip(_normalised(results.numeric), numeric, strict=True))
    for name, cells in zip(
        _normalised(tuple(results.others)), results.others.values(), strict=True
    ):
        if name != "doc_id":
            summaries[name] = _summary_of_cells(cells)
    return summaries


def _summary_of_cells(cells: Sequence[object]) -> tuple[float, float]:
    """A number here comes from the page's context, which is the same for every result."""
    missing = sum(cell is None for cell in cells)
    first = cells[0]
    mean = float(first) if isinstance(first, int | float) and abs(first) < 1e38 else np.nan
    return mean, missing / len(cells)


@lru_cache(maxsize=64)
def _normalised(names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(map(normalise, names))
