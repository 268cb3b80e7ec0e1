import html
import re

import numpy as np
import pytest

from tests.live.statuses import STATES, status
from ulter.service.web.lift_chart import lift_chart
from ulter.service.web.status_page import status_page


def text_of(figures):
    body = status_page(figures).partition("<body>")[2]
    return " ".join(html.unescape(re.sub("<[^>]*>", "", body)).split())


@pytest.mark.parametrize(
    ("state", "opening"),
    [
        ("no champion", "There are no alerts. No model is serving."),
        ("new", "There are no alerts. Version 1 is serving, and reranks all results. It is too early to tell whether"),
        ("unproven", r"There are no alerts. Version 1 [^.]*\. It is too early to tell for clicks: .* -\d.* and \+\d"),
        ("proven", r"There are no alerts. Version 1 [^.]*\. About \d+% more clicks than the control group \("),
        ("taken off", "Version 1 was taken off. .* The feature price has shifted.* No model is serving."),
        ("no design", "There are no alerts. Version 3 is serving, and reranks the top 10. The lift is not measured"),
    ],
)
def test_it_opens_with_alerts_and_then_what_is_serving(state, opening):
    assert re.match(opening, text_of(status(state)))


@pytest.mark.parametrize("state", STATES)
def test_it_needs_no_script_and_no_internet(state):
    assert not re.search("<script|https?:|src=|url\\(", status_page(status(state)))


def test_a_callers_text_stays_text():
    alert = 'No feedback has come from <img src=x onerror="f()"> `a`.'
    assert text_of(status("proven") | {"alerts": [alert]}).startswith(alert)


def test_a_clear_loss_is_an_alert_before_the_champion_is_taken_off():
    lift = {"value": {"relative": -0.2, "low": -0.3, "high": -0.01}}
    assert text_of(status("proven") | {"lift": lift}).startswith("Version 1 is losing value on live traffic.")


def test_the_chart_puts_each_lift_where_its_labels_say():
    history = status("proven")["history"]
    chart = lift_chart(history)
    down = np.array([float(corner.split(",")[1]) for corner in chart.line.split()])
    drawn = chart.top - down / 100 * (chart.top - chart.bottom)
    assert drawn == pytest.approx([point["relative"] for point in history], abs=0.001)


def test_the_chart_spreads_out_points_that_all_have_one_time():
    point = status("proven")["history"][-1]
    assert [corner.split(",")[0] for corner in lift_chart([point] * 3).line.split()] == ["0.0", "50.0", "100.0"]
