"""Simulated visitors for a Controller, with no model: the champion simply earns a known lift."""

import numpy as np

from ulter.live.controller import Champion, Controller
from ulter.live.plan import GROUPS, FeatureSample, PageServed
from ulter.state.feed import Outcome, PageShown

DOCS, POSITIONS = np.arange(1, 7, dtype=np.uint64), np.arange(1, 7)
LOOKED_AT = 1 / POSITIONS / (1 / POSITIONS).sum()
SECONDS = 1_000_000
FIRST = Champion("first", 1, features=("price",))
SECOND = Champion("second", 2, features=("rating",))


class Site:
    """About 0.8 clicks a page. Some of the 5,000 people come far more often than others, and some click more."""

    def __init__(self, seed, champion=FIRST):
        self.rng = np.random.default_rng(seed)
        self.controller = Controller()
        self.controller.offer(champion)
        visits = self.rng.lognormal(0, 1, 5000)
        self.visits, self.keenness = visits / visits.sum(), self.rng.gamma(16, 1 / 16, 5000)
        self.pages, self.orders_to_come = 0, []

    def browse(self, pages, lift=0.0, **options):
        """`lift` is one for every champion, or a dict by policy. It stops early if the model in service changes."""
        policy = self.controller.plan.policy
        for _ in range(pages // 100):
            self._hundred(lift.get(policy, 0) if isinstance(lift, dict) else lift, **options)
            if self.controller.plan.policy != policy:
                break
        return self

    def _hundred(self, lift, price=20, tracked=True, buying=0.0, worth=1.0, delays=(0, 0), looked_at=LOOKED_AT):
        plan, rng, events = self.controller.plan, self.rng, []
        people = rng.choice(5000, 100, p=self.visits)
        groups = np.random.default_rng(plan.trial).integers(GROUPS, size=5000)[people]
        is_champions = (groups >= plan.control_groups) & (plan.policy is not None)
        chances = 0.8 * (self.keenness[people] * (1 + lift * is_champions))[:, None] * looked_at
        clicked = rng.random(chances.shape) < chances
        for index, (person, group) in enumerate(zip(people.tolist(), groups.tolist(), strict=True)):
            self.pages += 1
            name, time = str(self.pages), self.pages * SECONDS
            features = {"rating": (rng.normal(4, 0.2), 0.0)}
            if price is not None:
                features["price"] = (price * rng.lognormal(0, 0.5), 0.0)
            shown = PageShown(name, time, person % 50 + 1, "", DOCS, POSITIONS)
            is_swapped = rng.random() < plan.swap_share
            if index % 4 == 0:
                events.append(FeatureSample(features))
            events.append(PageServed(shown, person + 1, plan.trial, group, plan.control_groups, is_swapped, 90))
            for doc in DOCS[clicked[index]].tolist() * tracked:
                events.append(Outcome(name, time, doc, "click"))
                if rng.random() < buying:
                    value = rng.lognormal(0, 0.7) * (worth if is_champions[index] else 1)
                    late = time + int(rng.exponential(delays[int(is_champions[index])]) * SECONDS)
                    self.orders_to_come.append(Outcome(name, late, doc, "conversion", value))
        events += [order for order in self.orders_to_come if order.time <= time]
        self.orders_to_come = [order for order in self.orders_to_come if order.time > time]
        self.controller.take(events)

    @property
    def status(self):
        return self.controller.status()
