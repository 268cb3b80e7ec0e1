"""Replaying a log gives the state that its events give as they arrive. All clicks are simulated."""

from dataclasses import replace

import numpy as np
import pytest

import ulter
from tests.helpers import corpus
from ulter.bias.label import Label
from ulter.live.memory import LiveMemory
from ulter.live.plan import PageServed
from ulter.scoring import folded, id_hashes
from ulter.simulation import Users, simulate
from ulter.state.correction import Correction
from ulter.state.fading import FadingSums
from ulter.state.feed import Feed, Outcome, PageShown
from ulter.state.replay import replay
from ulter.state.state import State
from ulter.state.visitors import visitor_weights

OF = corpus(20)
SETTINGS = {"half_life_days": 3.0, "strength": 5.0, "level": 0.1}
DAY = 86_400_000_000


def events_of(table):
    table = table.assign(time=table["timestamp"].dt.as_unit("us").astype("int64"), doc=id_hashes(table["doc_id"]))
    events = []
    for name, page in table.sort_values("position").groupby("impression_id", observed=True):
        time, query = int(page["time"].iloc[0]), int(id_hashes(page["query_id"].map(folded))[0])
        events.append(PageShown(name, time, query, "", page["doc"].to_numpy(), page["position"].to_numpy()))
        for kind in ("click", "conversion"):
            events += [Outcome(name, time + DAY, doc, kind) for doc in page["doc"][page[kind] == 1].tolist()]
    return events


@pytest.mark.parametrize(("seed", "label"), [(0, "click"), (1, "conversion"), (2, "mixed")])
def test_late_early_and_repeated_events_leave_the_state_that_a_replay_does(seed, label):
    table = simulate(OF, 600, days=10, users=Users(conversion=0.3), seed=seed)
    log = ulter.read_log(table, OF.frame())
    correction = Correction(ulter.Bias.assume(eta=1), Label.named(label, 0.5))
    replayed, live = State.new(correction, SETTINGS, True), State.new(correction, SETTINGS, True)
    replay(replayed, log, np.unique(log.folded_queries))

    events, random = events_of(table), np.random.default_rng(seed)
    arrivals = np.concatenate([np.arange(len(events)), random.integers(len(events), size=300)])
    feed = Feed(live)
    for batch in np.array_split(random.permutation(arrivals), 50):
        feed.take([events[index] for index in batch])

    expected_keys, expected_sums = replayed.signals[0].sums.items()
    keys, sums = live.signals[0].sums.items()
    np.testing.assert_array_equal(keys, expected_keys)
    np.testing.assert_allclose(sums, expected_sums, atol=1e-4)
    assert expected_sums[:, 0].sum() > 10


def test_replay_weighs_visitors_as_the_live_memory_does():
    table = simulate(OF, 1500, days=10, people=200, users=Users(conversion=0.3), seed=0)
    number = table["user_id"].astype(str).str[1:].astype(int)
    # One in five has only a session, and one in five shares an id with many others.
    table["user_id"] = table["user_id"].astype(str).mask(number % 5 == 0, "").mask(number % 5 == 1, "kiosk")
    table["session_id"] = "s" + number.astype(str)
    log = ulter.read_log(table, OF.frame())
    correction = Correction(replace(ulter.Bias.assume(eta=1), method="swap"), Label.named("click", 0.5))
    replayed, live = State.new(correction, SETTINGS, True), State.new(correction, SETTINGS, True)
    for part in log.split(0.3):
        replay(replayed, part, np.unique(log.folded_queries))

    person = id_hashes(table["user_id"].mask(table["user_id"] == "", table["session_id"]))
    person_of = dict(zip(table["impression_id"], person.tolist(), strict=True))
    memory = LiveMemory()
    memory.follow(live, 0, None)
    memory.take(
        PageServed(event, person_of[event.impression_id], 0, 0, 0, False, 10) if isinstance(event, PageShown) else event
        for event in sorted(events_of(table), key=lambda event: event.time)
    )

    np.testing.assert_allclose(live.signals[0].sums.items()[1], replayed.signals[0].sums.items()[1], atol=1e-4)
    assert visitor_weights(log).mean() < 0.95


def test_evidence_counts_half_after_a_half_life_however_long_the_sums_have_run():
    sums = FadingSums(1, half_life_days=1)
    for day in range(0, 2000, 10):
        sums.add(np.array([day + 1], np.uint64), np.ones((1, 1)), np.array([day * DAY]))
    sums.add(np.array([7], np.uint64), np.ones((1, 1)), np.array([1991 * DAY]))
    np.testing.assert_allclose(sums.read(np.array([1991, 1981, 7, 8], np.uint64))[:, 0], [0.5, 0.5**11, 1, 0])
