"""Turn purchases into outcomes of the pages that they count for, as events arrive."""

from collections import OrderedDict
from collections.abc import Iterable

from ulter.live.plan import Event, PageServed
from ulter.live.silence import MOST_PAGES, MOST_WAITING
from ulter.sources.purchases import (
    CONVERSION,
    REFUND,
    Purchase,
    PurchaseLedger,
    Result,
    keep_latest,
)
from ulter.state.feed import Outcome

MOST_PURCHASES = 50_000  # that can still be repeated or refunded


class PurchaseCrediting:
    """Whatever comes after this sees no `Purchase`, but a conversion with all that a result has earned, or a refund."""

    def __init__(self) -> None:
        self._ledger = PurchaseLedger()
        self._people: OrderedDict[str, tuple[int, ...]] = OrderedDict()  # by impression
        # Another worker may pass a click on before its page.
        self._early_clicks: OrderedDict[str, list[Outcome]] = OrderedDict()

    def credited(self, events: Iterable[Event]) -> list[Event]:
        passed: list[Event] = []
        for event in events:
            if isinstance(event, Purchase):
                passed += self._outcomes(self._ledger.take_purchase(event), event.time)
                continue
            passed.append(event)
            if isinstance(event, PageServed):
                impression = event.shown.impression_id
                self._people[impression] = event.people
                for click in self._early_clicks.pop(impression, ()):
                    self._take_click(click, passed)
            elif isinstance(event, Outcome) and event.type == "click":
                self._take_click(event, passed)
        keep_latest(self._people, MOST_PAGES)
        keep_latest(self._early_clicks, MOST_WAITING)
        self._ledger.keep_latest(MOST_PAGES, MOST_PURCHASES)
        return passed

    def _take_click(self, click: Outcome, passed: list[Event]) -> None:
        people = self._people.get(click.impression_id)
        if people is None:
            self._early_clicks.setdefault(click.impression_id, []).append(click)
            return
        if click.people:
            people = tuple({*people, *click.people})
        changed = self._ledger.take_click((click.impression_id, click.doc), click.time, people)
        if changed:
            passed += self._outcomes(changed, click.time)

    def _outcomes(self, results: list[Result], time: int) -> list[Outcome]:
        outcomes = []
        for impression, doc in results:
            credit = self._ledger.credit((impression, doc))
            if credit:
                outcomes.append(Outcome(impression, credit.time, doc, CONVERSION, credit.value))
            else:
                outcomes.append(Outcome(impression, time, doc, REFUND))
        return outcomes
