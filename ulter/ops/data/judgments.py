"""True quality, where a team has graded judgments."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import hash_text, offsets_of
from ulter.config import Settings
from ulter.errors import DataError
from ulter.export.spreadsheet import without_apostrophe
from ulter.logs.log import ClickLog
from ulter.ranks import ndcg
from ulter.sources.judgment_files import GRADE, read_judgments
from ulter.sources.schema import normalise
from ulter.sources.source import Source
from ulter.sources.tables.batches import name_of

# Of the judgments. With fewer in use, the NDCG would describe other lists than were judged.
LEAST_SHARE = 0.3
IDS = ["query_id", "doc_id"]


@dataclass(frozen=True)
class GradedResults:
    """The judgments that a model can be scored on, query by query, with their features."""

    source: str
    rows: pd.DataFrame
    given: int  # how many the files hold

    @property
    def coverage(self) -> str:
        return f"{len(self.rows):,} of {self.given:,} judgments ({len(self.rows) / self.given:.0%})"

    def true_quality(self, models: Mapping[str, Any], k: int) -> dict[str, float]:
        """NDCG@k of each model's features-only form."""
        grades = self.rows[GRADE].to_numpy(float)
        results = self.rows.drop(columns=GRADE)
        query_numbers, _ = pd.factorize(results["query_id"])
        offsets = offsets_of(np.bincount(query_numbers))
        usable = {role: model for role, model in models.items() if model and not model.refused}
        try:
            scores = {role: model.predict(results) for role, model in usable.items()}
        except DataError as error:
            raise DataError(f"{self.source}: {error}") from None
        return {
            role: float(ndcg(score, grades, offsets, k).mean()) for role, score in scores.items()
        }


def graded_results(
    sources: list[Source], log: ClickLog, needed: Sequence[str], settings: Settings
) -> GradedResults | None:
    """Read the judgments and join them to the log's features, or refuse them. A model may use the `needed` ones.

    None if there are no judgments, or no features to score them by.
    """
    if not sources:
        return None
    source = name_of(sources)
    judged = read_judgments(
        sources, settings.read_options(), settings.judgment_features, without_apostrophe
    )
    if not (judged[GRADE] > 0).any():
        raise DataError(f"{source}: no result has a grade above 0.")
    if not needed:
        return None

    no_query = int(judged["query_id"].isna().sum())
    # Several judges' grades for one pair are averaged.
    pairs = judged.groupby(IDS, as_index=False).mean()
    rows = _with_features(source, pairs, log, needed)
    # A result that is alone in its query is first in any order.
    has_company = rows.duplicated("query_id", keep=False)
    results = GradedResults(source, rows[has_company], given=len(pairs) + no_query)
    if len(results.rows) < LEAST_SHARE * results.given:
        no_features = len(pairs) - len(rows)
        alone = len(rows) - len(results.rows)
        causes = {
            "have an empty query; write it on every row": no_query,
            "have no features in the log; spell the ids as the log does": no_features,
            "are alone in their query; judge several results for each": alone,
        }
        why = "".join(f" {count:,} {cause}." for cause, count in causes.items() if count)
        raise DataError(
            f"{source}: only {results.coverage} can be used, and at least {LEAST_SHARE:.0%} must be.{why}"
        )
    if results.rows.groupby("query_id")[GRADE].nunique().max() == 1:
        raise DataError(
            f"{source}: no query has results with different grades, so every order is ideal. Judge poor results too."
        )
    return results


def _with_features(
    source: str, pairs: pd.DataFrame, log: ClickLog, needed: Sequence[str]
) -> pd.DataFrame:
    """The pairs that have features: those that their own file gives, or else the log's."""
    query = hash_text(pairs["query_id"])
    query = np.where(pairs["query_id"] == "", np.uint64(0), query)  # 0 stands for no query
    candidates = log.candidates.lookup(query, hash_text(pairs["doc_id"]))
    features = log.candidates.decode(candidates)
    own = pairs.drop(columns=[*IDS, GRADE])
    brings_features = own.notna().any(axis=1)
    is_in_log = features.notna().any(axis=1)

    absent = [name for name in needed if normalise(name) not in own]
    if absent and brings_features.any() and not is_in_log.any():
        raise DataError(
            f"{source}: it lacks the features {', '.join(absent[:10])}, and its ids are not the log's. "
            "Name the file's features, in order, in judgment_features."
        )
    for name in features:
        if normalise(name) in own:
            features[name] = features[name].mask(brings_features, own[normalise(name)])
    has_features = is_in_log if absent else is_in_log | brings_features
    return pairs[[*IDS, GRADE]].join(features)[has_features]
