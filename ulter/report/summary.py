"""A run's result in a few lines: for the command line, and as Markdown for MLflow and Prefect."""

from ulter.report.plain import literal_markdown
from ulter.report.result import RunResult
from ulter.report.top import top_of

MOST_NAMED = 8


def as_lines(run: RunResult) -> list[str]:
    """The report's top, and then the other reasons and the details."""
    top = top_of(run)
    lines = [*top.alarms, f"{top.decision}."]
    lines += [f"{question}: {' '.join(sentences)}" for question, sentences in top.answers.items()]
    return [
        *lines,
        "",
        *top.other_reasons,
        *(f"{name + ':':8}{text}" for name, text in _details(run).items()),
    ]


def as_markdown(run: RunResult, *, details: bool) -> str:
    """Paragraphs, which wrap. The log's text stays text in them."""
    top = top_of(run)
    paragraphs = [
        f"**{literal_markdown(sentence)}**" for sentence in (*top.alarms, f"{top.decision}.")
    ]
    answers = {question: " ".join(sentences) for question, sentences in top.answers.items()}
    if details:
        answers |= {"Evidence": " ".join(top.other_reasons)} | _details(run)
    paragraphs += [
        f"**{question}:** {literal_markdown(text)}" for question, text in answers.items() if text
    ]
    return "\n\n".join(paragraphs)


def _details(run: RunResult) -> dict[str, str]:
    """The lines below the report's top, by their headings."""
    details = {}
    if run.accounting:
        details["Data"] = f"{run.accounting}; {run.counts['clicks']:,} clicks"
    if run.sample_note:
        details["Sample"] = run.sample_note
    if run.text_columns:
        unused = ", ".join(run.text_columns[:MOST_NAMED])
        details["Unused"] = f"{unused}: text is a feature only if `categorical` names it"
    if run.bias:
        trust = " Trust bias was found, and corrected." if run.bias.trust == "measured" else ""
        is_said = run.bias.reason in run.reasons
        details["Bias"] = "" if is_said else run.bias.reason + trust
        details["Noted"] = " ".join(
            str(finding) for finding in run.bias.findings if finding.level == "noted"
        )
    if run.model:
        fits = ", ".join(
            f"{trial['learner']} {trial['fit']:.3f}" for trial in run.model.trials if trial["best"]
        )
        tuning = f" (correlation with validation {run.label.noun}: {fits})" if fits else ""
        details["Model"] = run.model.learner + tuning
    if run.true_ndcg:
        qualities = ", ".join(f"{role} {value:.3f}" for role, value in run.true_ndcg.items())
        details["Judged"] = f"{qualities} (true NDCG, on {run.judgments_used})"
    drifted = [change.name for change in run.drift[:MOST_NAMED] if change.notable]
    details["Drift"] = ", ".join(drifted)
    details["Report"] = run.report or ""
    return {name: text for name, text in details.items() if text}
