"""Outcomes keep their own times, and `ClickLog.before` hides those that had not yet happened."""

import json

import numpy as np
import pandas as pd
import pytest

import ulter
from tests.logs.test_event_joins import NOW, SHOWN, interaction, outcomes, ranking
from ulter.arrays import hash_text

# Each event's result, its name, and how many milliseconds after the page it came.
EVENTS = [("b", "click", 30), ("b", "click", 10), ("d", "click", 20), ("b", "purchase", 40)]


def from_metarank(folder):
    events = [interaction(doc, name) | {"timestamp": NOW + delay} for doc, name, delay in EVENTS]
    path = folder / "events.jsonl"
    path.write_text("\n".join(map(json.dumps, [ranking("abcd"), *events])))
    return ulter.read_log(path, format="metarank")


def from_two_tables(folder):
    """The page counts from 0, is out of order, and is split over two files that share a row."""
    events = pd.DataFrame(EVENTS, columns=["doc_id", "action", "timestamp"])
    events = events.assign(impression_id="r", timestamp=events["timestamp"] + NOW)
    page = SHOWN.assign(timestamp=NOW, position=SHOWN["position"] - 1)[::-1]
    return ulter.read_log([page[:3], page[2:]], click_events=events, position_base=0)


@pytest.mark.parametrize("read", [from_metarank, from_two_tables])
def test_before_hides_the_outcomes_at_or_after_the_moment(read, tmp_path):
    whole = read(tmp_path)
    for log in (whole, whole.by_logged_order()):
        known = {delay: log.before((NOW + delay) * 1000) for delay in (0, 10, 11, 21, 40, 41)}
        assert known[0].impressions == 0
        assert outcomes(known[10]) == []
        assert outcomes(known[11]) == [("b", 2)]
        assert outcomes(known[21]) == [("b", 2), ("d", 4)]
        assert outcomes(known[40], "conversion") == []
        assert outcomes(known[41], "conversion") == [("b", 2)]
        tally = known[11].tally(np.zeros(1, np.int32), np.ones(1))
        assert tally.click.sum() == 1


def test_an_outcome_with_no_time_is_known_with_its_page():
    log = ulter.read_log(SHOWN.assign(timestamp=NOW, click=[0, 1, 0, 0]))
    assert log.before(NOW * 1000 + 1).clicks == 1


def test_session_id_is_a_column_of_the_click_table():
    pages = [
        SHOWN.assign(impression_id=page, visit=visit, click=[0, 1, 0, 0]) for page, visit in enumerate(["s", None])
    ]
    log = ulter.read_log(pd.concat(pages), columns={"session_id": "visit"})
    assert log.sessions.tolist() == [hash_text(["s"])[0], 0]
