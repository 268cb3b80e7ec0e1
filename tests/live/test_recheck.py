"""Which result from below the page gets its last slot."""

import numpy as np

from ulter.live.recheck import recheck

SCORES = np.array([0.9, 0.8, 0.7, 0.3, 0.2, 0.1])


def page(exposure_at_the_top, below, clicks_below=(0, 0, 0)):
    exposure = [exposure_at_the_top] * 3 + list(below)
    recent = np.column_stack([[0, 0, 0, *clicks_below], exposure]).astype(float)
    return np.argsort(-(SCORES + recheck(SCORES, recent, 3)))[:3].tolist()


def test_a_busy_query_shows_the_least_seen_result_last():
    assert page(1000, below=[1.0, 0.2, 0.5]) == [0, 1, 4]


def test_one_that_has_just_been_clicked_is_shown_again():
    assert page(1000, below=[1.0, 0.2, 1.5], clicks_below=[0, 0, 1]) == [0, 1, 5]


def test_the_page_is_left_alone_once_all_have_been_seen_enough():
    assert page(1000, below=[2.6, 2.6, 2.6]) == [0, 1, 2]


def test_a_quiet_query_is_left_alone():
    assert page(30, below=[0.0, 0.0, 0.0]) == [0, 1, 2]
