"""Controller: follows the events, and decides what serves."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import asdict
from typing import Any, Literal, NamedTuple

from ulter.errors import require_format
from ulter.live.counting import TrialCounter
from ulter.live.depth import DepthSteps
from ulter.live.judgement import LARGEST_SHARE, Judgement
from ulter.live.lift import Lift
from ulter.live.plan import GROUPS, Event, FeatureSample, PageServed, Plan
from ulter.live.shifts import FeatureWatch
from ulter.live.silence import FeedbackFilter
from ulter.live.status import Status, status_of
from ulter.live.swaps import SwapSchedule
from ulter.state.feed import Outcome

FORMAT, FORMAT_VERSION = "ulter controller", 1
# Pages until a champion that was taken off is tried again. The wait doubles each time that it fails.
RETRY_IF_ONCE_SOUND, RETRY_OTHERWISE = 50_000, 200_000
SOUND_Z = 1.5
ACCEPT_SHIFT_AFTER = 200_000  # pages on which the champion has done no harm with it
RECENT_PAGES = 20_000  # whose clicks tell the swap schedule their position


class Champion(NamedTuple):
    """What the controller needs to know of a model.

    Attributes:
        policy: names its weights. Versions that differ only in their memory share it, and share one trial.
        depth: how deep the gate judged it; None if it may rerank everything.
        features: the normalised names of those that callers send.
        outcomes: those that it must not lose. The first is what it was trained for.
    """

    policy: str
    version: int | None = None
    depth: int | None = None
    features: tuple[str, ...] = ()
    outcomes: tuple[str, ...] = ("clicks", "conversions", "value")
    is_curve_measured: bool = True


class Change(NamedTuple):
    """A change of model that the controller made by itself. `after` is None for the first stage."""

    kind: Literal["fallback", "restore"]
    before: int | None
    after: int | None
    time: int
    reason: str


class TakenOff(NamedTuple):
    """`shifted` are its features that were amiss at the time. `retry_at` is a count of all pages."""

    champion: Champion
    reason: str
    shifted: tuple[str, ...]
    retry_at: int


class Controller:
    """The same events give the same decisions. One thread at a time may call it.

    Attributes:
        plan: how pages are to be served now.
        changes: those that nobody has yet put in the registry's history. Whoever does that removes them.
        history: the lift in the main outcome at some of the looks, as (time, relative, low, high).
    """

    def __init__(self) -> None:
        self.plan = Plan()
        self.serving: Champion | None = None
        # The last champion that the control group showed to be sound.
        self.previous: Champion | None = None
        # The lift in clicks that the champions before it promise for the one that is serving.
        self._expected: Lift | None = None
        self.taken_off: TakenOff | None = None
        self.changes: list[Change] = []
        self.history: list[tuple[int, float, float, float]] = []
        self.pages = 0
        self.control_pages = 0  # in this trial
        self.time = 0
        self.feedback = FeedbackFilter()
        self.features = FeatureWatch()
        self.swaps = SwapSchedule()
        self.counter = TrialCounter()
        self._steps: DepthSteps | None = None
        self._failures: dict[str, int] = {}  # by policy
        self._candidates = 0  # the most that a page of this trial has had
        self._shifted_since = 0
        self._recent: OrderedDict[str, PageServed] = OrderedDict()
        self._replan(0)

    @property
    def champions(self) -> list[Champion]:
        """All that it may ask for, whose models must be kept at hand."""
        taken_off = self.taken_off.champion if self.taken_off else None
        return [champion for champion in (self.serving, self.previous, taken_off) if champion]

    def offer(self, champion: Champion | None, *, by_a_person: bool = False) -> None:
        """Say what the registry's champion is. Only a person can put back one that has been taken off."""
        policy = champion.policy if champion else None
        if by_a_person:
            self.taken_off = None
        if champion and self.taken_off and policy == self.taken_off.champion.policy:
            self.taken_off = self.taken_off._replace(champion=champion)
            return
        if policy == self.plan.policy:
            self.serving = champion
            self._replan(self.plan.control_groups)
            return

        version = champion.version if champion else None
        is_a_rollback = by_a_person and (version or 0) < (self.plan.version or 0)
        if is_a_rollback:
            self.previous = None  # what a person has turned away from is no model to fall back to
        elif self._is_sound():
            self.previous = self.serving
        # What a person promotes may not have passed the gate.
        is_successor = self.serving is not None and not by_a_person and not self.taken_off
        self.taken_off = None
        self.features.accept()
        self._serve(champion, is_successor=is_successor)

    def take(self, events: Iterable[Event]) -> None:
        """In the order of their arrival, and with their purchases credited; see `PurchaseCrediting`."""
        events = list(events)
        for event in events:
            if isinstance(event, PageServed):
                self.pages += 1
                self.time = max(self.time, event.shown.time)
            elif isinstance(event, FeatureSample):
                self._watch(event)
        for event in self.feedback.passed(events):
            if isinstance(event, PageServed):
                self._count_page(event)
            elif isinstance(event, Outcome):
                self._count_outcome(event)
        self._retry_if_due()

    def judgement(self) -> Judgement:
        return Judgement.of(
            self.counter.trial, self.counter.orders_complete_until(), self._expected
        )

    def status(self) -> Status:
        alerts = []
        if self.taken_off:
            name = _name(self.taken_off.champion).capitalize()
            alerts.append(f"{name} was taken off. {self.taken_off.reason}")
        alerts += self.features.alerts.values()
        for device, pages in self.feedback.silent().items():
            where = f" from {device}" if device else ""
            alerts.append(
                f"No feedback has come{where} for the last {pages:,} pages. Check the click tracking. Until it is "
                "back, those pages are neither judged nor learnt from."
            )
        plan = self.plan
        if plan.depth and self._candidates:
            plan = plan._replace(depth=min(plan.depth, self._candidates))
        return status_of(
            plan,
            self.judgement(),
            alerts=alerts,
            history=self.history,
            control_pages=self.control_pages,
            swaps=self.swaps,
            history_of=self.serving.outcomes[0] if self.serving else "clicks",
        )

    def _watch(self, sample: FeatureSample) -> None:
        watched = {name for champion in self.champions for name in champion.features}
        self.features.take(sample.features, sorted(watched))
        if not self.features.alerts or self.taken_off:
            self._shifted_since = self.pages
        elif self.pages - self._shifted_since > ACCEPT_SHIFT_AFTER:
            self.features.accept()

    def _count_page(self, page: PageServed) -> None:
        if page.shown.impression_id not in self._recent:
            self.swaps.count_page(is_swapped=page.is_swapped)
        self._recent[page.shown.impression_id] = page
        if len(self._recent) > RECENT_PAGES:
            self._recent.popitem(last=False)
        if self.serving and page.trial == self.plan.trial and page.control_groups:
            self._candidates = max(self._candidates, page.candidates)
            counted = self.counter.trial.pages
            is_time_to_look = self.counter.count_page(page)
            self.control_pages += page.in_control * (self.counter.trial.pages - counted)
            if is_time_to_look:
                self._look(self.serving)

    def _count_outcome(self, outcome: Outcome) -> None:
        self.counter.count_outcome(outcome)
        page = self._recent.get(outcome.impression_id)
        if page and outcome.type == "click":
            docs = page.shown.doc.tolist()
            if outcome.doc in docs:
                position = int(page.shown.position[docs.index(outcome.doc)])
                is_first_stage = page.in_control or not page.control_groups
                self.swaps.count_click(
                    position, is_swapped=page.is_swapped, is_first_stage=is_first_stage
                )

    def _look(self, champion: Champion) -> None:
        judgement, main = self.judgement(), champion.outcomes[0]
        self._note(judgement.shown().get(main))
        shifted = self._shifted_features(champion)
        steps = self._steps
        since_step = steps and judgement.since(main, steps.since)
        if steps and not shifted and steps.has_done_harm(since_step or None, judgement.pages):
            steps.step_back()
            self._start_trial()
            return
        loss = judgement.loss(champion.outcomes)
        if loss:
            self._fall_back(champion, loss, shifted)
            return
        if steps and not shifted:
            steps.step_if_confirmed(since_step or None, judgement.pages, self._candidates)
        # A shifted feature is a good reason to find out soon whether the champion still gains.
        is_newly_shifted = shifted and self.pages - self._shifted_since < RECENT_PAGES
        largest = round(LARGEST_SHARE * GROUPS)
        self._replan(largest if is_newly_shifted else judgement.control_groups(champion.outcomes))

    def _note(self, lift: dict[str, float] | None) -> None:
        """Older points are thinned out, so the history stays short."""
        if lift:
            self.history.append((self.time, lift["relative"], lift["low"], lift["high"]))
            if len(self.history) > 200:
                del self.history[1:100:2]

    def _shifted_features(self, champion: Champion) -> tuple[str, ...]:
        return tuple(name for name in champion.features if name in self.features.alerts)

    def _is_sound(self) -> bool:
        if self.serving is None:
            return False
        lift = self.judgement().overall(self.serving.outcomes[0])
        return lift is not None and lift.z > SOUND_Z

    def _fall_back(self, champion: Champion, loss: str, shifted: tuple[str, ...]) -> None:
        reason = " ".join([loss, *(self.features.alerts[name] for name in shifted)])
        was_sound = any(low > 0 for _, _, low, _ in self.history)
        failures = self._failures[champion.policy] = self._failures.get(champion.policy, 0) + 1
        wait = (RETRY_IF_ONCE_SOUND if was_sound else RETRY_OTHERWISE) * 2 ** (failures - 1)
        # If one is off already, this one was only standing in, and the first is the one to bring back.
        if self.taken_off is None:
            self.taken_off = TakenOff(champion, reason, shifted, self.pages + wait)

        stand_in = self.previous
        if stand_in and (stand_in.policy == champion.policy or self._shifted_features(stand_in)):
            stand_in = None
        if self.previous and self.previous.policy == champion.policy:
            self.previous = None
        self._change("fallback", stand_in, reason)

    def _retry_if_due(self) -> None:
        taken_off = self.taken_off
        if taken_off is None or self._shifted_features(taken_off.champion):
            return
        if taken_off.shifted:
            reason = f"The feature {', '.join(taken_off.shifted)} is back to normal."
        elif self.pages >= taken_off.retry_at:
            reason = "It is tried again against the control group, in case the cause has passed."
        else:
            return
        self.taken_off = None
        self._change("restore", taken_off.champion, reason)

    def _change(
        self, kind: Literal["fallback", "restore"], champion: Champion | None, reason: str
    ) -> None:
        after = champion.version if champion else None
        self.changes.append(Change(kind, self.plan.version, after, self.time, reason))
        self._serve(champion)

    def _serve(self, champion: Champion | None, *, is_successor: bool = False) -> None:
        """A successor carries on at the depth that the site has reached, and is expected to gain about as much."""
        earlier = self._steps
        expected = self.judgement().expected_of_successor()
        carries_on = is_successor and champion and champion.policy not in self._failures
        self._expected = expected if carries_on else None
        self.serving = champion
        self._steps = DepthSteps(champion.depth) if champion and champion.depth else None
        if self._steps and earlier and self._expected:
            self._steps.carry_on(earlier)
        self._start_trial()

    def _start_trial(self) -> None:
        self.counter = TrialCounter()
        self.history = []
        self.control_pages = self._candidates = 0
        self.plan = self.plan._replace(trial=self.plan.trial + 1)
        self._replan(self.judgement().control_groups(self.serving.outcomes) if self.serving else 0)

    def _replan(self, control_groups: int) -> None:
        champion = self.serving
        swap_share = self.swaps.share(
            is_curve_measured=bool(champion and champion.is_curve_measured)
        )
        if champion is None:
            self.plan = Plan(trial=self.plan.trial, swap_share=swap_share)
            return
        depth = self._steps.depth if self._steps else None
        self.plan = Plan(
            champion.policy, champion.version, depth, self.plan.trial, control_groups, swap_share
        )

    def to_dict(self) -> dict[str, Any]:
        """For JSON. It names no visitor, query or page, so outcomes for pages from before a restart do not count."""
        return {
            "format": FORMAT,
            "version": FORMAT_VERSION,
            "plan": self.plan,
            "serving": self.serving,
            "previous": self.previous,
            "taken_off": self.taken_off,
            "changes": self.changes,
            "history": self.history,
            "counts": [self.pages, self.control_pages, self.time, self._shifted_since],
            "failures": self._failures,
            "expected": self._expected,
            "steps": self._steps and asdict(self._steps),
            "swaps": asdict(self.swaps),
            "features": [self.features.usual, self.features.alerts],
            "counter": self.counter.to_dict(),
        }

    @classmethod
    def from_dict(cls, stored: dict[str, Any]) -> "Controller":
        require_format(stored, FORMAT, FORMAT_VERSION)
        controller = cls()
        controller.plan = Plan(*stored["plan"])
        controller.serving = stored["serving"] and _champion(stored["serving"])
        controller.previous = stored["previous"] and _champion(stored["previous"])
        if stored["taken_off"]:
            champion, reason, shifted, retry_at = stored["taken_off"]
            controller.taken_off = TakenOff(_champion(champion), reason, tuple(shifted), retry_at)
        controller.changes = [Change(*change) for change in stored["changes"]]
        controller.history = [tuple(point) for point in stored["history"]]
        controller.pages, controller.control_pages, controller.time, controller._shifted_since = (
            stored["counts"]
        )
        controller._failures = stored["failures"]
        controller._expected = Lift(*stored["expected"]) if stored.get("expected") else None
        controller._steps = stored["steps"] and DepthSteps(**stored["steps"])
        controller.swaps = SwapSchedule(**stored["swaps"])
        controller.features.usual, controller.features.alerts = stored["features"]
        controller.counter = TrialCounter.from_dict(stored["counter"])
        return controller


def _champion(stored: list[Any]) -> Champion:
    champion = Champion(*stored)
    return champion._replace(features=tuple(champion.features), outcomes=tuple(champion.outcomes))


def _name(champion: Champion) -> str:
    return "the champion" if champion.version is None else f"version {champion.version}"
