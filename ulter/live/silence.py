"""Tell pages that nobody clicked from pages whose clicks were never reported."""

from collections import OrderedDict, deque
from collections.abc import Iterable
from dataclasses import dataclass, field

from ulter.live.plan import Event, PageEvent, PageServed
from ulter.state.feed import Outcome, Reordered

MOST_PAGES = 300_000  # that can still get feedback
MOST_WAITING = (
    50_000  # pages that wait for a sign of feedback, and likewise feedback that waits for its page
)
MOST_CALLERS = 100
RUN_ANSWERS = 20  # how many pages of a run should get feedback; none of so many is no chance
SHORTEST_RUN, LONGEST_RUN = 30, 5000
SILENT_RUNS, FEWEST_SILENT_PAGES = 4, 500  # for an alert


@dataclass
class _Caller:
    """Callers are told apart by their `device`. The counts begin as if one page in five had had feedback."""

    pages: int = 50
    answered: int = 10
    since_feedback: int = 0
    run: "_Run | None" = None

    @property
    def run_length(self) -> int:
        length = RUN_ANSWERS * self.pages // self.answered
        return min(max(length, SHORTEST_RUN), LONGEST_RUN)


@dataclass
class _Run:
    """Pages that one caller was served one after another."""

    caller: _Caller
    room: int
    is_heard: bool = False
    waiting: list[PageServed] = field(default_factory=list)
    answered: set[str] = field(default_factory=set)


class FeedbackFilter:
    """Holds each page back until some page near it has had feedback.

    So nothing is learnt from a caller that sends none, or while tracking is broken. Feedback is passed on only after
    its page, whichever came first.
    """

    def __init__(self) -> None:
        self._callers: dict[str, _Caller] = {}
        self._run_of: OrderedDict[str, _Run] = OrderedDict()
        self._early: OrderedDict[str, list[PageEvent]] = OrderedDict()
        self._unheard: deque[_Run] = deque()
        self._waiting = 0

    def passed(self, events: Iterable[Event]) -> list[PageEvent]:
        passed: list[PageEvent] = []
        for event in events:
            if isinstance(event, PageServed):
                self._take_page(event, passed)
            elif isinstance(event, (Outcome, Reordered)):
                self._take_feedback(event, passed)
        self._forget_the_oldest()
        return passed

    def silent(self) -> dict[str, int]:
        """By device, how many pages have been served since the last feedback, where that is too many for chance."""
        return {
            device: caller.since_feedback
            for device, caller in self._callers.items()
            if caller.since_feedback >= max(SILENT_RUNS * caller.run_length, FEWEST_SILENT_PAGES)
        }

    def _take_page(self, page: PageServed, passed: list[PageEvent]) -> None:
        impression = page.shown.impression_id
        run = self._run_of.get(impression)
        if run is None:
            run = self._run_of[impression] = self._next_place(page.shown.layout)
        if run.is_heard:
            passed.append(page)
        else:
            run.waiting.append(page)
            self._waiting += 1
        for event in self._early.pop(impression, ()):
            self._take_feedback(event, passed)

    def _next_place(self, device: str) -> _Run:
        if device not in self._callers:
            device = device if len(self._callers) < MOST_CALLERS else ""
            self._callers.setdefault(device, _Caller())
        caller = self._callers[device]
        if caller.run is None or not caller.run.room:
            caller.run = _Run(caller, caller.run_length)
            self._unheard.append(caller.run)
        caller.run.room -= 1
        caller.since_feedback += 1
        caller.pages += caller.run.is_heard
        return caller.run

    def _take_feedback(self, event: PageEvent, passed: list[PageEvent]) -> None:
        assert not isinstance(event, PageServed)
        run = self._run_of.get(event.impression_id)
        if run is None:
            self._early.setdefault(event.impression_id, []).append(event)
            return
        if event.type == "click" or (event.type == "conversion" and run.room):
            # An order for an old page does not show that today's clicks are arriving.
            run.caller.since_feedback = 0
        if event.type == "shown" and not run.is_heard:
            self._early.setdefault(event.impression_id, []).append(event)
            return
        if not run.is_heard:
            self._release(run, passed)
        if event.type != "shown" and event.impression_id not in run.answered:
            run.answered.add(event.impression_id)
            run.caller.answered += 1
        passed.append(event)

    def _release(self, run: _Run, passed: list[PageEvent]) -> None:
        run.is_heard = True
        run.caller.pages += len(run.waiting)
        self._waiting -= len(run.waiting)
        for page in run.waiting:
            passed.append(page)
            passed += self._early.pop(page.shown.impression_id, ())
        run.waiting = []

    def _forget_the_oldest(self) -> None:
        while len(self._run_of) > MOST_PAGES:
            self._run_of.popitem(last=False)
        while len(self._early) > MOST_WAITING:
            self._early.popitem(last=False)
        while self._unheard and (self._unheard[0].is_heard or self._waiting > MOST_WAITING):
            run = self._unheard.popleft()
            self._waiting -= len(run.waiting)
            run.waiting = []
