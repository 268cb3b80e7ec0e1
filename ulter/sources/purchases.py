"""Which result of which page a purchase counts for, and what that result has then earned.

The record's reader and the live service both ask here, so training, the live lift and the live memory agree.

- A purchase counts for the page that it names. If it names none, it counts for the latest click on its product by
  the same user or session, in the CREDIT_DAYS before it.
- Orders add up. An order that is sent again counts once, at its first time and with its latest value. Purchases of
  one result with no order id are taken for repeats of one order.
- A refund takes back an order, or one product of it, or a part of that product's value.
- If several kinds of step count as conversions, a result has the largest of their sums, so that a basket and its
  purchase are not counted twice.

Events may come in any order, and the result is the same.
"""

import hashlib
import math
from collections import OrderedDict, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ulter.sources.record_format import SHOWN, Feedback
from ulter.sources.schema import CREDIT_DAYS, DAY, SHARED_NAMES, normalise

CONVERSION, REFUND = "conversion", "refund"
PURCHASE = "purchase"  # another name for a conversion, if `conversion_actions` has it
KEPT_CLICKS = 20  # the latest of one person on one product
WHOLE_ORDER = 0  # in place of a product

Result = tuple[str, int]  # an impression's id, and the hash of a doc_id


class Purchase(NamedTuple):
    """A conversion, a step that counts as one, or a refund. Its `impression_id` may be empty.

    `doc` and `order` are hashes, with 0 for none. `people` is from `people_of`.
    """

    impression_id: str
    time: int
    doc: int
    type: str
    value: float | None = None
    order: int = 0
    people: tuple[int, ...] = ()

    @classmethod
    def of(cls, feedback: Feedback, doc: int) -> "Purchase":
        """`doc` is the hash of its doc_id, if it has one."""
        return cls(
            impression_id=feedback.impression_id or "",
            time=feedback.timestamp,
            doc=doc if feedback.doc_id else WHOLE_ORDER,
            type=feedback.type,
            value=feedback.value,
            order=_hash(feedback.order_id, b"order") if feedback.order_id else 0,
            people=people_of(feedback.user_id, feedback.session_id),
        )


class Credit(NamedTuple):
    """When a result was first bought, and for how much in all; None if no purchase gave a value."""

    time: int
    value: float | None


def counts_as_purchase(kind: str, conversion_actions: Sequence[str]) -> bool:
    """Whether a type of feedback is for a `PurchaseLedger`."""
    is_named = kind in map(normalise, conversion_actions) and kind not in ("click", SHOWN)
    return is_named or kind in (CONVERSION, REFUND)


def people_of(user_id: str | None, session_id: str | None) -> tuple[int, ...]:
    """A hash for each id that stands for one visitor. Session 7 is not user 7, and `anonymous` is nobody."""
    people: tuple[int, ...] = ()
    if user_id and user_id.lower() not in SHARED_NAMES:
        people += (_hash(user_id, b"user"),)
    if session_id and session_id.lower() not in SHARED_NAMES:
        people += (_hash(session_id, b"session"),)
    return people


def _hash(text: str, kind: bytes) -> int:
    """For a single id this is many times as quick as `text_hashes`."""
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8, person=kind).digest())


@dataclass(slots=True, eq=False)
class _Line:
    """One product of one order, from all the times that it was sent."""

    doc: int
    type: str
    order: "_Order | None"
    time: int
    named: str = ""  # the impression that it names
    people: tuple[int, ...] = ()
    latest_value: tuple[int, float] | None = None  # and when that was sent
    credited: str = ""  # the impression that it counts for

    def take(self, purchase: Purchase) -> None:
        self.time = min(self.time, purchase.time)
        self.named = max(self.named, purchase.impression_id)
        self.people = tuple({*self.people, *purchase.people})
        is_latest = self.latest_value is None or purchase.time >= self.latest_value[0]
        if purchase.value is not None and is_latest:
            self.latest_value = (purchase.time, purchase.value)

    @property
    def refunded(self) -> float:
        refunds = self.order.refunds if self.order else {}
        return max(refunds.get(self.doc, 0.0), refunds.get(WHOLE_ORDER, 0.0))

    @property
    def is_taken_back(self) -> bool:
        worth = self.latest_value[1] if self.latest_value else math.inf
        return self.refunded > 0 and self.refunded >= worth


@dataclass(slots=True)
class _Order:
    """Its lines by product and type, and how much has been refunded by product; infinity for all of it."""

    lines: dict[tuple[int, str], _Line] = field(default_factory=dict)
    refunds: dict[int, float] = field(default_factory=dict)


class PurchaseLedger:
    """Takes clicks and purchases. Each call returns the results whose `credit` may have changed."""

    def __init__(self) -> None:
        # By person and product: the times and impressions of clicks, and the lines that look for one.
        self._clicks: OrderedDict[tuple[int, int], tuple[tuple[int, str], ...]] = OrderedDict()
        self._seeking: OrderedDict[tuple[int, int], set[_Line]] = OrderedDict()
        self._orders: OrderedDict[int, _Order] = OrderedDict()
        self._lone_lines: OrderedDict[Purchase, _Line] = OrderedDict()  # those with no order id
        self._lines_of: OrderedDict[Result, dict[_Line, None]] = OrderedDict()

    def take_click(self, result: Result, time: int, people: Sequence[int]) -> list[Result]:
        impression, doc = result
        changed = []
        for person in people:
            key = (person, doc)
            earlier = self._clicks.pop(key, None)
            clicks: tuple[tuple[int, str], ...] = ((time, impression),)
            if earlier:
                clicks = tuple(sorted({*earlier, *clicks})[-KEPT_CLICKS:])
            self._clicks[key] = clicks
            for line in self._seeking.get(key, ()):
                if line.time >= time:  # so this click has arrived late
                    changed += self._place(line)
        return changed

    def take_purchase(self, purchase: Purchase) -> list[Result]:
        if purchase.type == REFUND:
            refunds = self._orders.setdefault(purchase.order, _Order()).refunds
            amount = math.inf if purchase.value is None else purchase.value
            refunds[purchase.doc] = max(refunds.get(purchase.doc, 0.0), amount)
            return self.results_of(purchase)
        line = self._line_of(purchase)
        line.take(purchase)
        if not line.named:
            for person in line.people:
                self._seeking.setdefault((person, line.doc), set()).add(line)
        return self._place(line)

    def results_of(self, purchase: Purchase) -> list[Result]:
        """Those that an event, once it has been taken, is about. A refund may be about several."""
        if purchase.type == REFUND:
            of_order = self._orders[purchase.order].lines.values()
            lines = [line for line in of_order if purchase.doc in (line.doc, WHOLE_ORDER)]
        else:
            lines = [self._line_of(purchase)]
        return [(line.credited, line.doc) for line in lines if line.credited]

    def credit(self, result: Result) -> Credit | None:
        """None if it has no purchase, or if all have been refunded."""
        lines = [line for line in self._lines_of.get(result, ()) if not line.is_taken_back]
        if not lines:
            return None
        sums: dict[str, float] = defaultdict(float)  # by type
        without_order: dict[str, tuple[int, float]] = {}
        for line in lines:
            if line.latest_value is None:
                continue
            sent_at, value = line.latest_value
            if line.order:
                sums[line.type] += value - line.refunded
            elif sent_at >= without_order.get(line.type, line.latest_value)[0]:
                without_order[line.type] = line.latest_value
        for kind, (_, value) in without_order.items():
            sums[kind] += value
        return Credit(min(line.time for line in lines), max(sums.values(), default=None))

    def keep_latest(self, clicks: int, purchases: int) -> None:
        """Forget all but about so many of each."""
        keep_latest(self._clicks, clicks)
        for table in (self._seeking, self._orders, self._lone_lines, self._lines_of):
            keep_latest(table, purchases)

    def _line_of(self, purchase: Purchase) -> _Line:
        kind = CONVERSION if purchase.type == PURCHASE else purchase.type
        if not purchase.order:
            line = _Line(purchase.doc, kind, None, purchase.time)
            return self._lone_lines.setdefault(purchase, line)
        order = self._orders.setdefault(purchase.order, _Order())
        line = _Line(purchase.doc, kind, order, purchase.time)
        return order.lines.setdefault((purchase.doc, kind), line)

    def _place(self, line: _Line) -> list[Result]:
        """Credit the line afresh. Returns the result that it counted for, and the one that it counts for now."""
        before = line.credited
        line.credited = line.named or self._last_clicked(line)
        if before != line.credited:
            self._lines_of.get((before, line.doc), {}).pop(line, None)
        if line.credited:
            self._lines_of.setdefault((line.credited, line.doc), {})[line] = None
        return [(own, line.doc) for own in dict.fromkeys((before, line.credited)) if own]

    def _last_clicked(self, line: _Line) -> str:
        earliest = line.time - CREDIT_DAYS * DAY
        clicks = [
            click
            for person in line.people
            for click in self._clicks.get((person, line.doc), ())
            if earliest <= click[0] <= line.time
        ]
        return max(clicks)[1] if clicks else ""


def keep_latest(table: OrderedDict[Any, Any], count: int) -> None:
    while len(table) > count:
        table.popitem(last=False)
