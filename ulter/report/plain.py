"""Figures and sentences as people read them."""

from markupsafe import Markup, escape

from ulter.evaluation.verdict import Estimate

GRAMMAR = {"clicks": "fewer", "conversions": "fewer", "value": "less"}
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
    """One sentence on a change in clicks, conversions or value, with its range."""
    share, low, high = change.relative
    if low <= 0 <= high:
        return f"No clear change in {change.name} against {rival} ({percent(low)} to {percent(high)})."
    direction = "more" if low > 0 else GRAMMAR[change.name]
    least, most = (percent(end, signed=False) for end in sorted((abs(low), abs(high))))
    return f"About {percent(abs(share), signed=False)} {direction} {change.name} than {rival} ({least} to {most})."


def with_commands(sentence: str) -> Markup:
    """Escaped for HTML, on one line, with what stands between backticks set as code."""
    parts = " ".join(sentence.splitlines()).split("`")
    if len(parts) % 2 == 0:  # an unpaired backtick is the log's own text
        return escape("`".join(parts))
    code = Markup("<code>{}</code>")
    return Markup().join(code.format(part) if index % 2 else part for index, part in enumerate(parts))
