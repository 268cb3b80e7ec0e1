"""What someone who reads only the top must learn. The report, the summary and MLflow all open with it.

It never says "form": a team that only runs `ulter serve` has one model, and needs no such word.
"""

from dataclasses import dataclass
from datetime import timedelta
from itertools import takewhile

from ulter.evaluation.rules import rounded
from ulter.evaluation.verdict import Estimate, Verdict
from ulter.features import CONTEXT, FEATURES_ONLY
from ulter.report.live import age_of, if_stopped, live_words
from ulter.report.plain import change_in_words, in_percent, percent
from ulter.report.result import RunResult

# After the service has stopped. Its last alerts would otherwise head every report from then on.
LIVE_ALARMS_LAST = timedelta(days=1)
MOST_SIGNALS_NAMED = 6
GUESS_WARNING = (
    "This rests on a guess: how much position sways clicks on this site is assumed, not measured. "
    "`ulter plan` says how to measure it."
)


@dataclass(frozen=True)
class Top:
    """The top of a report, in the order of reading. `answers` has the sentences under each question that has any."""

    alarms: list[str]
    decision: str
    answers: dict[str, list[str]]
    other_reasons: list[str]
    reasons: list[str]  # all that bear on the decision, the decisive ones first


def top_of(run: RunResult) -> Top:
    """The decision and why, who sees a change, its size, and what to do. An alarm comes before all of them."""
    alarms = [str(outage) for outage in run.outages] + _losing_champion(run)
    live_alarms = run.stream_alerts + _live_alarms(run)
    decisive, others = _reasons(run)
    why = [reason for reason in decisive if reason not in alarms]
    other_reasons = [reason for reason in others if reason not in alarms]
    live_steps = ["First look into what `ulter serve` reports above."] if live_alarms else []
    answers = {
        "Why": why,
        "Who sees a change": [_audience(run)],
        "How much": _size(run),
        "Personalisation": _personalisation(run),
        "On live traffic": _live_figures(run),
        "What to do": live_steps + _next_steps(run),
        "Retention": run.retention,
    }
    return Top(
        live_alarms + alarms,
        run.decision,
        {question: text for question, text in answers.items() if text},
        other_reasons,
        reasons=[*alarms, *why, *other_reasons],
    )


def _personalisation(run: RunResult) -> list[str]:
    """What knowing each visitor adds to the new model, from which signals, and who gets that."""
    gain = run.personal
    if gain is None:
        return []
    if gain.is_a_loss:
        return ["It did harm on the latest searches, so the new model treats everybody alike."]
    change = run.in_label(run.trusted(gain.changes))
    size = [in_percent(change, "the same model gives strangers")] if change else []
    signals = f"It goes by: {'; '.join(gain.signals[:MOST_SIGNALS_NAMED])}."
    if run.follows_visitors:
        return [*size, signals, "The figures above include this."]
    needs = (
        'The figures above leave this out. Pages get it from `ulter serve` with design = "auto".'
    )
    return [*size, signals, needs]


def _live_figures(run: RunResult) -> list[str]:
    """The answer to "On live traffic": what the control group has shown, beside what the gate forecast."""
    if run.live is None:
        return []
    words = live_words(run.live)
    age = if_stopped(run.live, run.started)
    forecast = _forecast(run, run.live["version"])
    return [*age, words.serving, *words.lift, *forecast, *words.cost]


def _forecast(run: RunResult, version: int | None) -> list[str]:
    """Of a version's figures, the first is for the model as `ulter serve` uses it."""
    for night in run.nights:
        if night.version == version:
            change = change_in_words(
                night.noun, night.share, night.low, night.high, "your first stage"
            )
            return [f"The gate's forecast was: {change}"]
    return []


def _live_alarms(run: RunResult) -> list[str]:
    if run.live is None or age_of(run.live, run.started) > LIVE_ALARMS_LAST:
        return []
    return live_words(run.live).alarms


def _losing_champion(run: RunResult) -> list[str]:
    """An alarm, if the champion stays although it does worse than the first stage."""
    served = run.served
    if run.outages or run.status != "kept" or not (served and served.champion_is_losing):
        return []
    alarm = f"The champion, version {run.previous_champion}, is doing worse than your first stage alone."
    change = run.in_label(served.champion_changes_over_first_stage)
    if change and change.high < 0:
        alarm += f" {in_percent(change, 'the first stage')}"
    return [alarm]


def _reasons(run: RunResult) -> tuple[list[str], list[str]]:
    """What decided the run, and the other reasons. The other form's are left to the report's statistics."""
    leading = run.leading
    if run.status == "failed" or leading is None:
        return run.reasons, []
    # A run's reasons are its holds, then the gate's for each form, then notes.
    gate_openings = tuple(own.reasons[0] for own in run.forms.values())
    holds = list(takewhile(lambda reason: not reason.endswith(gate_openings), run.reasons))
    from_the_gate = {reason for own in run.forms.values() for reason in own.reasons}
    notes = [reason for reason in run.reasons[len(holds) :] if reason not in from_the_gate]
    notes = [
        note
        for note in notes
        if not any(f"{name} form" in note for name in (CONTEXT, FEATURES_ONLY))
    ]
    if run.outages:  # the gate judged by broken clicks, so its reasons would mislead
        return [], notes
    if holds and leading.promote:
        return holds, leading.reasons + notes
    blocking = [finding.message for finding in run.bias.blocking] if run.bias else []
    return [*holds, leading.reasons[0], *blocking], leading.reasons[1:] + notes


def _audience(run: RunResult) -> str:
    """The answer to "Who sees a change"."""
    if run.renewal:
        return "Pages from `ulter serve` or MLflow know the newest clicks. A search engine sees no change."
    if run.status != "promoted":
        return "Nobody. Pages stay as they are."
    if run.served_pages_stay:
        context = run.model and run.model.context
        no_query = (
            ", and requests with no query_id" if context and "query_id" in context.needs else ""
        )
        return f"Only search engines that you load with `ulter export`{no_query}. Other pages from `ulter serve` stay."
    served = "Everyone who gets pages from `ulter serve`."
    if run.is_on_trial:
        served = "Everyone who gets pages from `ulter serve`, except the control group."
    if run.model is None:
        return served
    if FEATURES_ONLY in run.carried:
        return f"{served} A search engine loaded with `ulter export` sees no change."
    if run.model.refused:
        return f"{served} This version cannot be exported to a search engine."
    return f"{served} A search engine changes once you load it with `ulter export`."


def _size(run: RunResult) -> list[str]:
    """The answer to "How much"."""
    verdict = run.leading
    if run.outages:
        return ["Unknown. No figure can be trusted until clicks are recorded again."]
    if verdict is None or not verdict.metrics or run.status == "failed":
        return []
    sentences = [verdict.no_size_because] if verdict.no_size_because else _changes(run, verdict)
    if sentences and not verdict.no_size_because:
        if run.status != "promoted":
            sentences.insert(0, f"If version {run.version} were used:")
        elif run.served_pages_stay:
            sentences.insert(0, "For those alone:")
    return [*sentences, GUESS_WARNING] if run.bias and run.bias.assumed else sentences


def _changes(run: RunResult, verdict: Verdict) -> list[str]:
    """Each outcome against the rival, and then what the model was trained for against the first stage."""
    main = run.in_label(verdict.changes)
    if main is None:
        return []
    faces_champion = verdict.rival == "the champion"
    rival = f"version {run.previous_champion}" if faces_champion else "today"
    sentences = [_sentence(main, rival, verdict)]
    sentences += [in_percent(change, rival) for change in verdict.changes if change is not main]
    over_logged = run.in_label(verdict.changes_over_logged)
    if verdict.champion_is_behind and over_logged:
        sentences.append(in_percent(over_logged, "today"))
    over_first_stage = run.in_label(verdict.changes_over_first_stage)
    if over_first_stage is None:
        return sentences
    if not faces_champion and in_percent(over_first_stage) == in_percent(main):
        return [*sentences, "That is also the change against your first stage."]
    return [*sentences, _sentence(over_first_stage, "your first stage", verdict)]


def _sentence(change: Estimate, rival: str, verdict: Verdict) -> str:
    """The gate can be sure of a better order where the range of its size reaches down to nothing."""
    share, low, high = change.relative
    if verdict.promote and verdict.outcome == "better" and low <= 0 < share:
        size = percent(share, signed=False)
        return f"Perhaps {size} more {change.name} than {rival}, and perhaps none ({percent(low)} to {percent(high)})."
    return in_percent(change, rival)


def _next_steps(run: RunResult) -> list[str]:
    """The answer to "What to do"."""
    verdict = run.leading
    if run.outages:
        return [
            "Find out why clicks no longer reach the log, and mend that. Nothing is promoted until they do."
        ]
    if run.status == "unchanged":
        return ["Nothing. If you expected new clicks, check that they reach the log."]
    if run.status == "failed" or verdict is None:
        return ["Put right what is named above, and run again."]
    if run.status == "promoted":
        return _after_promotion(run, verdict)
    steps = []
    if _losing_champion(run):
        steps.append(
            "Go back with `ulter rollback`: to an earlier champion, or else to the first stage's own order."
        )
    if verdict.outcome == "better" or verdict.promote:
        steps.append(
            f"The new model waits for a person. If you accept it, run `ulter promote {run.version}`."
        )
    elif verdict.more_traffic:
        times = f"about {rounded(verdict.more_traffic):g} times"
        if run.sample_note:
            steps.append(
                f"Keep what you have, or raise sample_rows: {times} the sample would settle it."
            )
        else:
            steps.append(f"Keep logging: {times} the traffic would settle it.")
    return steps or ["Keep what you have. The next run tries again with newer clicks."]


def _after_promotion(run: RunResult, verdict: Verdict) -> list[str]:
    steps = ["Nothing, if you use `ulter serve`: it takes the new version up by itself."]
    if run.is_on_trial:
        steps.append(
            "Its gain is not proven yet. `ulter status` shows how it does against the control group."
        )
    export_changes = run.model and not run.model.refused and FEATURES_ONLY not in run.carried
    if export_changes:
        depth = run.forms.get(FEATURES_ONLY, verdict).depth
        steps.append(f"For a search engine, export it and rerank the top {depth}.")
    return [*steps, "`ulter rollback` undoes this."]
