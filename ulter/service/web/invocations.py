"""The bodies that MLflow's scoring server takes, as frames."""

import io
import json
from collections.abc import Sequence
from typing import Any

import pandas as pd
import pyarrow as pa

from ulter.errors import DataError
from ulter.service.entrant import UNSCORABLE
from ulter.sources.schema import normalise

KEYS = ("dataframe_records", "dataframe_split", "instances", "inputs")
CONTENT_TYPES = ("application/json", "text/csv", "application/vnd.apache.parquet")


def frame_of(body: bytes, content_type: str, categorical: Sequence[str]) -> pd.DataFrame:
    try:
        if content_type == "application/json":
            return _from_json(json.loads(body))  # unlike msgspec it takes NaN, which pandas writes
        if content_type == "text/csv":
            texts = {*map(normalise, categorical), "doc_id", "query_id", "impression_id"}
            header = pd.read_csv(io.BytesIO(body), nrows=0).columns
            return pd.read_csv(
                io.BytesIO(body), dtype={name: str for name in header if normalise(name) in texts}
            )
        return pd.read_parquet(io.BytesIO(body))
    except (*UNSCORABLE, OSError, pa.ArrowException) as error:
        raise DataError(f"The body cannot be read as {content_type}: {str(error)[:300]}") from None


def _from_json(body: Any) -> pd.DataFrame:
    keys = [key for key in KEYS if key in body] if isinstance(body, dict) else []
    if len(keys) != 1:
        raise ValueError(f"it must be an object with exactly one of {', '.join(KEYS)}.")
    rows = body[keys[0]]
    if keys == ["dataframe_split"]:
        return pd.DataFrame(rows["data"], columns=rows["columns"])
    is_one_row = isinstance(rows, dict) and not any(
        isinstance(cell, list) for cell in rows.values()
    )
    return pd.DataFrame([rows] if is_one_row else rows)
