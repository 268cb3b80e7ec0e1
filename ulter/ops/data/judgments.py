"""True quality, where a team has graded judgments."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import pandas as pd

from ulter.arrays import hash_text, offsets_of
from ulter.config import Settings
from ulter.errors import DataError, SettingsError
from ulter.logs.log import ClickLog
from ulter.ranks import ndcg
from ulter.sources.letor import read_letor
from ulter.sources.source import KINDS
from ulter.sources.tables import values
from ulter.sources.tables.batches import Source
from ulter.sources.tables.mapped import mapped_batches

# Our names, and those of Quepid and other judging tools.
NAMES = {
    "query_id": ("query_id", "query", "query_text"),
    "doc_id": ("doc_id", "docid"),
    "grade": ("grade", "rating", "judgment", "judgement", "relevance"),
}
HIGHEST_GRADE = 30  # a gain is 2^grade - 1
GRADE = "(grade)"  # the column beside the features, one of which may be called grade


def true_quality(
    sources: list[Source], models: Mapping[str, Any], log: ClickLog, settings: Settings
) -> dict[str, float]:
    """NDCG@k of each model's features-only form on a team's graded judgments."""
    if not sources:
        return {}
    tables = [source for source in sources if source.ending in KINDS and source.ending != ".txt"]
    letor = [source for source in sources if source not in tables]
    parts = [
        *([_from_tables(tables, log, settings)] if tables else []),
        *([_from_letor(letor, settings)] if letor else []),
    ]
    rows = pd.concat(parts, ignore_index=True).sort_values("query_id", kind="stable")
    grades, offsets = rows.pop(GRADE).to_numpy(float), offsets_of(np.bincount(pd.factorize(rows["query_id"])[0]))
    if not (grades > 0).any():
        raise DataError(f"{sources[0].name}: no result has a grade above 0.")
    usable = {role: model for role, model in models.items() if model and not getattr(model, "refused", None)}
    try:
        scores = {role: model.predict(rows) for role, model in usable.items()}
    except DataError as error:
        advice = " Name the file's features, in order, in judgment_features." * bool(letor)
        raise DataError(f"{sources[0].name}: {error}{advice}") from None
    return {role: float(ndcg(score, grades, offsets, settings.gate.k).mean()) for role, score in scores.items()}


def _from_letor(sources: list[Source], settings: Settings) -> pd.DataFrame:
    judgments = read_letor(sources, encoding=settings.encoding)
    if names := settings.judgment_features:
        if len(names) != len(judgments.names):
            raise SettingsError(
                f"judgment_features names {len(names)} features, and the judgments have {len(judgments.names)}."
            )
        judgments = replace(judgments, names=names)
    return judgments.frame().assign(**{GRADE: judgments.grades})


def _from_tables(sources: list[Source], log: ClickLog, settings: Settings) -> pd.DataFrame:
    """Several judges' grades for one pair are averaged. A pair with no features cannot be scored, and is left out."""
    options, parts = settings.read_options(), []
    spellings = {ours: (options.their_name(ours), *names) for ours, names in NAMES.items()}
    for source in sources:
        for batch in mapped_batches(source, options, sum(spellings.values(), ())):
            own = {ours: next(filter(None, map(batch.spelling, names)), "") for ours, names in spellings.items()}
            if absent := [ours for ours, name in own.items() if not name]:
                raise DataError(
                    f"{source.name}: no column {' or '.join(NAMES[absent[0]])}. A judgment needs all three."
                )
            grade = values.numbers(batch, own["grade"])
            outside = (grade < 0) | (grade > HIGHEST_GRADE)
            batch.refuse(outside, own["grade"], f"is not from 0 to {HIGHEST_GRADE}", "Grade from 0, such as 0 to 3.")
            ids = {name: values.text(batch, own[name], is_id=True).column() for name in ("query_id", "doc_id")}
            parts.append(pd.DataFrame(ids | {GRADE: grade}).dropna())
    pairs = pd.concat(parts).groupby(["query_id", "doc_id"], as_index=False).mean()
    features = log.candidates.lookup(hash_text(pairs["query_id"]), hash_text(pairs["doc_id"]))
    if not (known := ~np.isnan(features).all(axis=1)).any():
        raise DataError(
            f"{sources[0].name}: none of its {len(pairs):,} pairs has features. Spell the ids as the log does."
        )
    return pairs.join(log.candidates.decode(features))[known]
