"""The bodies that MLflow's scoring server takes, as frames."""

import io
import json
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from ulter.errors import DataError
from ulter.service.request_lists import exact_column
from ulter.service.served_model import UNSCORABLE
from ulter.sources.schema import normalise

KEYS = ("dataframe_records", "dataframe_split", "instances", "inputs")
CONTENT_TYPES = ("application/json", "text/csv", "application/vnd.apache.parquet")


def frame_of(body: bytes, content_type: str, categorical: Sequence[str]) -> pd.DataFrame:
    """Ids and `categorical` features are kept as they were written, as a number could lose digits."""
    texts = {*map(normalise, categorical), "doc_id", "query_id", "impression_id"}
    try:
        if content_type == "application/json":
            # Unlike msgspec, json takes NaN, which pandas writes.
            cells = _from_json(json.loads(body))
            return cells.apply(lambda own: own if normalise(own.name) in texts else _typed(own))
        if content_type == "text/csv":
            header = pd.read_csv(io.BytesIO(body), nrows=0).columns
            as_text = {name: str for name in header if normalise(name) in texts}
            return pd.read_csv(io.BytesIO(body), dtype=as_text)
        return pd.read_parquet(io.BytesIO(body))
    except (*UNSCORABLE, OSError, pa.ArrowException) as error:
        raise DataError(f"The body cannot be read as {content_type}: {str(error)[:300]}") from None


def _typed(cells: pd.Series) -> pd.Series:
    return exact_column(cells.tolist()).set_axis(cells.index)


def _from_json(body: Any) -> pd.DataFrame:
    """Every cell as JSON gave it."""
    keys = [key for key in KEYS if key in body] if isinstance(body, dict) else []
    if len(keys) != 1:
        raise ValueError(f"it must be an object with exactly one of {', '.join(KEYS)}.")
    rows = body[keys[0]]
    if keys == ["dataframe_split"]:
        return pd.DataFrame(rows["data"], columns=rows["columns"], dtype=object)
    is_one_row = isinstance(rows, dict) and not any(
        isinstance(cell, list) for cell in rows.values()
    )
    return pd.DataFrame([rows] if is_one_row else rows, dtype=object)
