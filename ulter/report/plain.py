"""A run's result in words for the people who decide."""

from typing import TYPE_CHECKING

from ulter.evaluation.rules import rounded
from ulter.evaluation.verdict import Estimate

if TYPE_CHECKING:
    from ulter.report.result import RunResult

GRAMMAR = {"clicks": "fewer", "conversions": "fewer", "value": "less"}


def percent(share: float, *, signed: bool = True) -> str:
    """With a decimal only where the whole number would say too little."""
    return f"{share:{'+' * signed},.{int(abs(share) < 0.03)}%}"


def in_percent(change: Estimate, rival: str = "today") -> str:
    share, low, high = change.relative
    if low <= 0 <= high:
        return f"No clear change in {change.name} against {rival} ({percent(low)} to {percent(high)})."
    size, *ends = (percent(abs(part), signed=False) for part in (share, *sorted((low, high), key=abs)))
    return (
        f"About {size} {'more' if low > 0 else GRAMMAR[change.name]} {change.name} than {rival} ({' to '.join(ends)})."
    )


def opening(run: "RunResult") -> list[str]:
    """Against the order that users were shown, which is the same rival in every run, and the champion."""
    verdict = run.leading
    if verdict is None:
        return []
    rival, changes = (
        ("today", verdict.changes_over_logged) if verdict.changes_over_logged else (verdict.rival, verdict.changes)
    )
    lines = [in_percent(change, rival) for change in _label_first(changes, run)]
    if verdict.changes and verdict.changes is not changes:  # a gain over today may be one that the champion has too
        lines.insert(1, in_percent(_label_first(verdict.changes, run)[0], verdict.rival))
    return lines


def _label_first(changes: list[Estimate], run: "RunResult") -> list[Estimate]:
    return sorted(changes, key=lambda change: change.name != run.label.noun)


def next_step(run: "RunResult") -> str:
    verdict = run.verdict
    if run.status == "failed" or verdict is None:
        return "Put right what is named below, and run again. The champion has not changed."
    if run.status == "promoted":
        return (
            "Nothing, if you use `ulter serve`: it takes the new model up by itself. Otherwise deploy it, to rerank "
            f"the top {verdict.depth}. `ulter rollback` undoes this."
        )
    if verdict.outcome == "better":
        return f"It passed, and waits for a person. Read the reason below; `ulter promote {run.version}` takes it."
    if verdict.outcome == "worse":
        return "Keep what you have. The reason is below."
    if verdict.more_traffic:
        times = rounded(verdict.more_traffic)
        return f"Keep what you have, and keep logging: about {times:g} times the traffic would settle it."
    return "Keep what you have. The reason below says what stands in the way."
