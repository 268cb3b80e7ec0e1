"""The HTML templates that ulter ships."""

from functools import cache
from importlib import resources

import jinja2

from ulter.report import plain


@cache
def template(package: str, name: str) -> jinja2.Template:
    """All text that goes into it is escaped."""
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters |= {
        "percent": plain.percent,
        "figure": plain.figure,
        "with_commands": plain.with_commands,
    }
    source = resources.files(package) / name
    return environment.from_string(source.read_text(encoding="utf-8"))
