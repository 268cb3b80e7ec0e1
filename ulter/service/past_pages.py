"""Explain a page that the service has recorded.

Memory and tastes have moved on since, so what they added is read from the record. What each feature added is worked
out again, by the version that served the page.
"""

import json
from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import FIRST_STAGE, Lists, id_text, lists_of_frame, plain
from ulter.sources.record_format import ADDED, CONTEXT, OFFSET, PAGES, SCORE, SERVED_AT, UNSHOWN


class _NoState:
    """Stands in for the model's stored memory."""

    def added(self, lists: Lists, scores: Array) -> dict[str, Array]:
        return {}


@dataclass(frozen=True)
class PastPage:
    """The record's rows for the first page of one impression."""

    shown: pd.DataFrame
    unshown: pd.DataFrame

    @classmethod
    def find(cls, folder: Path, impression_id: str) -> "PastPage":
        """If the id was served more than once, this is the last time."""
        shown = _rows(folder, PAGES, impression_id)
        if shown.empty:
            raise DataError(f"{folder} has no page with the impression_id {impression_id}.")
        if SCORE not in shown or shown[SCORE].isna().all():
            raise DataError(
                f"The page {impression_id} has no scores: it was in the first stage's order, or an earlier "
                "release recorded it."
            )
        shown = shown[shown[OFFSET] == shown[OFFSET].min()]
        served_at = shown[SERVED_AT].max()
        shown = shown[shown[SERVED_AT] == served_at].drop_duplicates("doc_id")
        unshown = _rows(folder, UNSHOWN, impression_id)
        if not unshown.empty:
            unshown = unshown[unshown[SERVED_AT] == served_at].drop_duplicates("doc_id")
        return cls(shown.sort_values("position").reset_index(drop=True), unshown)

    @property
    def version(self) -> int:
        return int(self.shown["model_version"].iloc[0])

    def explained(self, model: Ranker) -> tuple[pd.DataFrame, pd.DataFrame]:
        """The ids and the parts of the score, for each result that was shown and scored, from the top."""
        scored = self._scored_candidates(model)
        parts = model.explain_lists(lists_of_frame(scored, model.schema), _NoState())
        shown = self.shown[self.shown[SCORE].notna()].reset_index(drop=True)
        parts = parts.set_axis(scored["doc_id"]).loc[shown["doc_id"]].reset_index(drop=True)
        for column in shown.columns[shown.columns.str.startswith(ADDED) & shown.notna().any()]:
            name = f"({column.removeprefix(ADDED)})"
            parts[name] = parts.get(name, 0.0) + shown[column].astype(float)
        return shown[["impression_id", "doc_id", "position"]], parts

    def _scored_candidates(self, model: Ranker) -> pd.DataFrame:
        """As the model was given them. A result's inputs include how it compares with the others."""
        candidates = pd.concat([self.shown, self.unshown], ignore_index=True)
        context = json.loads(self.shown[CONTEXT].fillna("[]").iloc[0])
        for name in ("device", *map(str.strip, context)):
            if name in self.shown and name not in self.unshown:
                candidates[name] = candidates[name].fillna(self.shown[name].iloc[0])
        sent = set(map(plain, candidates.columns))
        for name in model.sparse:
            if plain(name) not in sent:
                candidates[name] = None
        return candidates[candidates[SCORE].notna()].sort_values(FIRST_STAGE)


def _rows(folder: Path, kind: str, impression_id: str) -> pd.DataFrame:
    wanted = [("impression_id", "==", id_text(impression_id))]
    found = [pd.read_parquet(path, filters=wanted) for path in folder.glob(f"{kind}-*.parquet")]
    with_rows = [rows for rows in found if len(rows)]
    return pd.concat(with_rows, ignore_index=True) if with_rows else pd.DataFrame()
