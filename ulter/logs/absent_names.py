"""A setting that names something which the files do not have is refused, never ignored."""

from collections.abc import Sequence
from typing import Literal

from ulter.errors import DataError, SettingsError
from ulter.logs.pieces import Piece
from ulter.sources.positions import require_files
from ulter.sources.schema import (
    DEFAULT_CLICK_ACTIONS,
    DEFAULT_CONVERSION_ACTIONS,
    ReadOptions,
    normalise,
)
from ulter.sources.tables.feature_columns import matches

Listed = Literal["features", "levels", "columns", "all_columns", "impression_wide"]


def gathered(pieces: Sequence[Piece], fact: Listed) -> set[str]:
    return {name for piece in pieces for name in piece.facts[fact]}


def require_log_columns(pieces: Sequence[Piece], options: ReadOptions) -> None:
    inline, present = gathered(pieces, "features"), gathered(pieces, "columns")
    for pattern in options.feature_columns:
        if not any(matches(name, [pattern]) for name in inline):
            raise SettingsError(
                f"feature_columns: {pattern!r} matches no column of {pieces[0].facts['source']} that can "
                "be a feature. The click table's own columns cannot."
            )
    for ours, theirs in options.columns.items():
        if ours not in present:
            raise SettingsError(
                f"columns: {ours} is mapped to {theirs!r}, which no file of the click log has."
            )


def require_other_names(
    pieces: Sequence[Piece], feature_pieces: Sequence[Piece], options: ReadOptions
) -> None:
    """The names that only the whole log, with its feature tables, is sure to have."""
    source, present = pieces[0].facts["source"], gathered(pieces, "columns")
    categories = gathered([*pieces, *feature_pieces], "levels")
    for pattern in options.categorical:
        if not any(matches(name, [pattern]) for name in categories):
            in_log = any(matches(name, [pattern]) for name in gathered(pieces, "all_columns"))
            advice = (
                "A column of the log is one only if feature_columns names it too."
                if in_log
                else "Correct it."
            )
            raise SettingsError(
                f"categorical: {pattern!r} matches no feature of {source} or its tables. {advice}"
            )
    for name in options.segments or ():
        if normalise(name) not in present:
            raise DataError(
                f"{source} has no layout column {name!r}, which `segments` or `by` names."
            )
    for name in options.values:
        if name not in present:
            raise SettingsError(
                f"values: {source} has no column {name}. If it goes by another name, map that too."
            )
    require_files({piece.facts["source"] for piece in pieces}, options.position_base)
    defaults = {"click_actions": DEFAULT_CLICK_ACTIONS}
    if not any(piece.facts["recorded"] for piece in pieces):  # the record has steps of its own
        defaults["conversion_actions"] = DEFAULT_CONVERSION_ACTIONS
    for setting, default in defaults.items():
        if not set(getattr(options, setting)) <= set(default):
            raise SettingsError(
                f"{setting} names events, and {source} is read as a click table. Set format."
            )
