"""Figures and sentences as people read them."""

import re

from markupsafe import Markup, escape

from ulter.evaluation.verdict import Estimate

GRAMMAR = {"clicks": "fewer", "conversions": "fewer", "value": "less"}
COMMAND = r"`(\w[\w -]*)`"
MARKDOWN_SIGN = r"[\\`*_\[\]~|<>&]|(?<!\w)@|:(?=//|[a-z_]+:)"  # the last begin a mention, an address or an emoji
# The others take a backslash. These are the spellings that MLflow and Prefect both read.
MARKDOWN_ENTITIES = {"<": "&lt;", ">": "&gt;", "&": "&amp;", ":": "&#58;"}
LARGE_UNITS = {"trillion": 1e12, "billion": 1e9, "million": 1e6}


def percent(share: float, *, signed: bool = True) -> str:
    """With a decimal only where the whole number would say too little."""
    sign = "+" if signed else ""
    decimals = 1 if abs(share) < 0.03 else 0
    return f"{share:{sign}z,.{decimals}%}"


def figure(value: float | None) -> str:
    """A measured value, with a power of ten only where no other spelling is short."""
    if value is None:
        return "–"
    size = abs(value)
    if size >= 1e15 or 0 < size < 1e-9:
        return f"{value:.4g}"
    for name, unit in LARGE_UNITS.items():
        if size >= unit:
            return f"{value / unit:,.5g} {name}"
    if size >= 1000:
        return f"{value:,.0f}"
    return f"{float(f'{value:.4g}'):.12f}".rstrip("0").rstrip(".")


def in_percent(change: Estimate, rival: str = "today") -> str:
    share, low, high = change.relative
    return change_in_words(change.name, share, low, high, rival)


def change_in_words(name: str, share: float, low: float, high: float, rival: str) -> str:
    """One sentence on a change in clicks, conversions or value, with its range."""
    if low <= 0 <= high:
        return f"No clear change in {name} against {rival} ({percent(low)} to {percent(high)})."
    direction = "more" if low > 0 else GRAMMAR[name]
    least = percent(min(abs(low), abs(high)), signed=False)
    most = percent(max(abs(low), abs(high)), signed=False)
    return f"About {percent(abs(share), signed=False)} {direction} {name} than {rival} ({least} to {most})."


def with_commands(sentence: str) -> Markup:
    """Escaped for HTML, with each command or setting in backticks set as code."""
    return Markup(re.sub(COMMAND, r"<code>\1</code>", str(escape(sentence))))


def literal_markdown(sentence: str) -> str:
    """One line in which only a command in backticks has a meaning to Markdown. Do not start a line with it."""

    def literal(found: re.Match[str]) -> str:
        is_command = found[1] is not None
        return found[0] if is_command else MARKDOWN_ENTITIES.get(found[0], f"\\{found[0]}")

    return re.sub(f"{COMMAND}|{MARKDOWN_SIGN}", literal, " ".join(sentence.split()))
