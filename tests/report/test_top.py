"""What the report, the summary and the Markdown say first, for each kind of night. All clicks are simulated."""

import html
import re
from dataclasses import replace
from datetime import UTC, datetime, timedelta

import pytest
from markdown_it import MarkdownIt

import ulter
from benchmarks.shop import Shop
from tests.live.statuses import status
from ulter.evaluation.drift import Drift
from ulter.evaluation.forms import if_any_passes
from ulter.evaluation.outages import Outage
from ulter.evaluation.verdict import Estimate, QueryChange
from ulter.features import CONTEXT, FEATURES_ONLY
from ulter.report.charts import nights_chart, weights_chart
from ulter.report.page import render
from ulter.report.plain import figure
from ulter.report.result import Night, RunResult
from ulter.report.summary import as_lines, as_markdown
from ulter.report.top import top_of

WORSE = {"outcome": "worse", "promote": False, "reasons": ["The challenger is worse than the champion."]}
LOSS = Estimate("clicks", 1.0, 0.92, -0.1, -0.05)
OUTAGE = Outage(None, datetime(2026, 5, 1, tzinfo=UTC), 0.0, 0.4)


@pytest.fixture(scope="module")
def promoted():
    shop = Shop(0, error=3)
    shop.features["delay"] = -shop.features.pop("rating")
    study = ulter.study(shop.read(shop.browse(swapped=0.3)), learner="linear")
    run = RunResult("data", [], "promoted", study.verdict.reasons, version=2, champion=2, previous_champion=1)
    return replace(run, verdict=study.verdict, model=study.model, bias=study.bias)


def judged(run, context, features_only, **changes):
    """The same run with these changes to the verdict on each form."""
    edits = {CONTEXT: context, FEATURES_ONLY: features_only}
    verdict = if_any_passes({name: replace(own, **edits[name]) for name, own in run.forms.items()})
    return replace(run, verdict=verdict, reasons=verdict.reasons, **changes)


def with_live(run, state, age=timedelta(0)):
    return replace(run, live=status(state) | {"written": (run.started - age).isoformat()})


@pytest.fixture(scope="module")
def nights(promoted):
    kept = {"status": "kept", "champion": 1}
    losing = WORSE | {"champion_over_first_stage": LOSS, "champion_changes_over_first_stage": [LOSS]}
    return {
        "promoted": promoted,
        "exports only": judged(promoted, WORSE, {}, carried=[CONTEXT]),
        "served only": judged(promoted, {}, WORSE, model=replace(promoted.model, refused="It never passed.")),
        "rejected": judged(promoted, WORSE, WORSE, **kept),
        "held": replace(promoted, reasons=["The settings leave it to a person.", *promoted.reasons], **kept),
        "losing": judged(promoted, losing, losing, **kept),
        "taken off": with_live(promoted, "taken off"),
        "broken": replace(promoted, outages=[OUTAGE], reasons=[str(OUTAGE), *promoted.reasons], **kept),
    }


def words(page):
    return html.unescape(re.sub("<[^>]*>", "", page.partition("<body>")[2]))


def answer(run, question):
    return " ".join(top_of(run).answers[question])


@pytest.mark.parametrize(
    ("night", "headline"),
    [
        ("promoted", "Version 2 is promoted to champion"),
        ("exports only", "Version 2 is promoted, for exports only"),
        ("served only", "Version 2 is promoted to champion"),
        ("rejected", "Version 2 is not promoted"),
        ("held", "Version 2 is not promoted"),
        ("losing", "The champion, version 1, is doing worse than your first stage alone. About 8% fewer clicks"),
        ("taken off", "Version 1 was taken off."),
        ("broken", "Click tracking looks broken"),
    ],
)
def test_every_view_has_the_same_headline_and_order_and_never_says_form(nights, night, headline):
    run = nights[night]
    above_the_statistics = words(render(run).partition('<details class="part"')[0]).strip()
    markdown = words("<body>" + MarkdownIt().render(as_markdown(run, details=True)))
    for text in (above_the_statistics, "\n".join(as_lines(run)), markdown):
        assert text.startswith(headline)
        places = [text.index(part) for part in (run.decision, "Who sees a change", "How much", "What to do")]
        assert places == sorted(places)
        assert not re.search(r"\bforms?\b", text)


def test_the_top_says_who_sees_no_change(nights):
    assert "pages from `ulter serve` stay" in answer(nights["exports only"], "Who sees a change")
    assert "cannot be exported" in answer(nights["served only"], "Who sees a change")
    assert "export" not in answer(nights["served only"], "What to do")
    assert answer(nights["rejected"], "Who sees a change").startswith("Nobody")


def test_a_model_on_trial_is_not_said_to_be_better(promoted):
    unclear = [Estimate("clicks", 1.0, 1.02, -0.03, 0.07)]
    tried = {"outcome": "not enough evidence", "changes": unclear}
    run = judged(promoted, tried, WORSE)
    assert run.decision == "Version 2 is promoted to champion, on trial against the control group"
    assert answer(run, "How much").startswith("No clear change in clicks")
    assert "not proven" in answer(run, "What to do")
    assert not promoted.is_on_trial


def test_a_renewal_is_not_said_to_change_nothing(nights):
    run = replace(nights["rejected"], renewal=3, champion=3)
    assert as_lines(run)[0] == "Version 2 is not promoted; version 1 stays, with its memory renewed as version 3."
    assert "newest clicks" in answer(run, "Who sees a change")


def test_a_held_model_gives_the_hold_as_the_reason(nights):
    assert answer(nights["held"], "Why") == "The settings leave it to a person."
    assert "ulter promote 2" in answer(nights["held"], "What to do")


def test_no_change_is_given_in_percent_without_an_honest_range(nights):
    no_size = {"no_size_because": "No range is honest."}
    unsized = judged(nights["promoted"], no_size, no_size)
    assert answer(unsized, "How much") == "No range is honest."
    for run in (unsized, nights["broken"]):
        assert not re.search(r"[+-][\d.]+%|% more", words(render(run)))
        assert not [name for name in run.metrics() if name.startswith("percent")]
        assert run.tonight == []


def test_a_guess_is_called_a_guess_at_the_top(promoted):
    assert "guess" not in answer(promoted, "How much")
    assert "guess" in answer(replace(promoted, bias=ulter.Bias.assume(eta=1)), "How much")


def test_the_chart_across_runs_has_one_form_and_greys_what_was_not_promoted(nights):
    earlier = [Night(1, "2026-05-01", True, form, "clicks", 0.2, 0.1, 0.3) for form in (CONTEXT, FEATURES_ONLY)]
    rejected = nights["rejected"]
    rows = nights_chart(earlier, rejected.tonight[0])
    assert [row.tone for row in rows] == ["gain", "unclear"]
    assert rows[1].mark.value == rejected.forms[CONTEXT].changes_over_first_stage[0].relative[0]


def test_a_linear_models_weights_have_their_signs(promoted):
    weights = {row.mark.name: row.mark.value for row in weights_chart(promoted.model)}
    assert weights["match"] > abs(weights["unrelated"])
    assert weights["delay"] < -abs(weights["unrelated"])


def test_text_from_the_log_is_isolated_and_stays_text(promoted):
    losers = {"losers": [QueryChange("مصباح <b>", 12, -0.2, -0.3, -0.1, ["a"], ["b"])]}
    run = judged(promoted, losers, losers, drift=[Drift("views", 2.3495e7, 1.0, 0.5)])
    assert "<bdi>مصباح &lt;b&gt;</bdi>" in render(run)
    assert "from 23.495 million to 1" in words(render(run))
    reason = "<img src=x> [a](b) *c* _d_ &amp; \\ `<e>` ``f"
    markdown = as_markdown(RunResult("data", [], reasons=[f"{reason}\n\n# g"]), details=False)
    assert f"<strong>Why:</strong> {html.escape(reason)} # g</p>" in MarkdownIt().render(markdown)


@pytest.mark.parametrize(
    ("value", "text"),
    [(0, "0"), (100, "100"), (0.000023456, "0.00002346"), (-123456.7, "-123,457"), (2e9, "2 billion"), (None, "–")],
)
def test_figures_read_without_powers_of_ten(value, text):
    assert figure(value) == text


def test_the_live_lift_stands_beside_the_forecast_for_that_version(promoted):
    nights = [Night(version, "2026-01-01", True, CONTEXT, "clicks", version / 10, 0.05, 0.3) for version in (1, 2)]
    run = replace(with_live(promoted, "proven"), nights=nights)
    said = answer(run, "On live traffic")
    assert re.search("more clicks than the control group .* forecast was: About 10% more clicks than your first", said)
    assert run.metrics()["percent_live/clicks"] == 100 * status("proven")["lift"]["clicks"]["relative"]


def test_a_live_alert_is_not_given_as_the_reason_for_a_promotion(nights):
    assert top_of(nights["taken off"]).reasons == top_of(nights["promoted"]).reasons


def test_the_alerts_of_a_service_that_stopped_long_ago_do_not_head_the_report(promoted):
    run = with_live(promoted, "taken off", timedelta(days=3))
    assert not top_of(run).alarms
    assert "3 days old" in answer(run, "On live traffic")
