"""Whether a file counts positions from 0 or from 1."""

from collections.abc import Iterable, Mapping
from fnmatch import fnmatch
from pathlib import Path

from ulter.errors import DataError, SettingsError


def _is_named(name: str, pattern: str) -> bool:
    return fnmatch(name, pattern) or Path(name).match(pattern)


def require_files(names: Iterable[str], setting: int | Mapping[str, int] | None) -> None:
    """Refuse a pattern in `position_base` that matches none of these files."""
    names = list(names)
    for pattern in setting if isinstance(setting, Mapping) else ():
        if not any(_is_named(name, pattern) for name in names):
            raise SettingsError(f"position_base: {pattern!r} matches no file of the log.")


def declared_base(name: str, setting: int | Mapping[str, int] | None) -> int | None:
    """The base that `position_base` gives this file, if it gives one."""
    if not isinstance(setting, Mapping):
        return setting
    return next((base for pattern, base in setting.items() if _is_named(name, pattern)), None)


def position_bases(
    lows: Iterable[tuple[str, int]], setting: int | Mapping[str, int] | None
) -> dict[str, int]:
    """`lows` pair a file with the lowest position in a part of it. A file with no 0 or 1 follows the others."""
    # Sorted downward, so that each file ends up with the lowest of its parts.
    lowest = dict(sorted(lows, reverse=True))
    declared = {name: declared_base(name, setting) for name in lowest}
    bases = {name: base for name, base in declared.items() if base is not None}
    for name, base in bases.items():
        if lowest[name] < base:
            raise DataError(
                f"{name} holds a position 0, but position_base says that it counts from 1."
            )
    # By base, one file that shows it.
    found = {low: name for name, low in lowest.items() if name not in bases and low < 2}
    if len(found) > 1:
        raise DataError(
            f"{found[0]} counts positions from 0, and {found[1]} from 1. Give their bases in the settings:\n"
            f'  position_base = {{ "{Path(found[0]).name}" = 0, "*" = 1 }}'
        )
    usual_base = min(found, default=1)
    return {name: bases.get(name, usual_base) for name in lowest}
