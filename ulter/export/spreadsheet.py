"""CSV that a spreadsheet opens without running anything."""

import pandas as pd

# A sign and a plain name, as in -abc or @ann, can call nothing and link to nothing.
INERT = r"[+\-@][\w.\-]*"


def as_csv(frame: pd.DataFrame, *, all_as_text: bool = False) -> str:
    """Text that could run as a formula gets a leading apostrophe. The rest stays exact, for programs to join on.

    With `all_as_text` every text gets one, so that a spreadsheet also keeps -abc, 007 and 1-2 as they are.
    """

    def defused(text: pd.Series) -> pd.Series:
        starts_formula = text.str.match(r"[=+\-@\t\r]", na=False) & pd.to_numeric(text, errors="coerce").isna()
        return text.mask(starts_formula & ~text.str.fullmatch(INERT, na=False), "'" + text)

    frame = frame.copy()
    for name in frame.select_dtypes(["object", "string", "category"]):
        text = frame[name].astype("string")
        frame[name] = "'" + text if all_as_text else defused(text)
    frame.columns = defused(frame.columns.to_series().astype("string"))
    return str(frame.to_csv(index=False, lineterminator="\n", date_format="%Y-%m-%dT%H:%M:%SZ"))
