"""CSV that a spreadsheet opens without running anything."""

import re

import pandas as pd

FORMULA_START = r"[=+\-@\t\r]"
# A sign and a plain name, as in -abc or @ann, can call nothing and link to nothing.
INERT = r"[+\-@][\w.\-]*"


def as_csv(frame: pd.DataFrame, *, all_as_text: bool = False, guard: str = "'") -> str:
    """Text that could run as a formula gets `guard` before it. The rest stays exact, for programs to join on.

    With `all_as_text` every text gets it, so that a spreadsheet also keeps -abc, 007 and 1-2 as they are.
    """

    def defused(text: pd.Series) -> pd.Series:
        starts_formula = text.str.match(FORMULA_START, na=False)
        if not starts_formula.any():
            return text
        is_number = pd.to_numeric(text, errors="coerce").notna()
        is_inert = text.str.fullmatch(INERT, na=False)
        return text.mask(starts_formula & ~is_number & ~is_inert, guard + text)

    frame = frame.copy()
    for name in frame.select_dtypes(["object", "string", "category"]):
        text = frame[name].astype("string")
        frame[name] = guard + text if all_as_text else defused(text)
    frame.columns = defused(frame.columns.to_series().astype("string"))
    return str(frame.to_csv(index=False, lineterminator="\n", date_format="%Y-%m-%dT%H:%M:%SZ"))


def without_apostrophe(cell: str) -> str:
    """A cell's text before `as_csv` guarded it."""
    return cell[1:] if re.match("'" + FORMULA_START, cell) else cell
