"""A model in service: it orders one list, down to the depth at which it was judged."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import (
    FIRST_STAGE,
    FLOAT32_MAX,
    MOST_HEADERS,
    FormScorer,
    Rows,
    coded,
    numbers_in,
    text_hashes,
)
from ulter.service.results import Results, as_floats
from ulter.sources.schema import composed, normalise
from ulter.sources.tables.values import level_name, list_category

# What pandas, NumPy and a team's own model raise on values that they cannot take.
UNSCORABLE = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


class Search(NamedTuple):
    """One request, apart from its results. Ids are as the log's reader spells them; "" is unknown."""

    impression_id: str
    query_id: str = ""
    user_id: str = ""
    device: str = ""
    session_id: str = ""


class Reading(NamedTuple):
    """Where a form finds its features, in results with one set of fields."""

    form: FormScorer
    columns: Array  # of each numeric feature in `Results.numbers`; 0 for those in `elsewhere`
    elsewhere: list[int]  # places among the numeric features
    fields: dict[
        str, str | None
    ]  # by feature, the caller's spelling of it; None if it was not sent


@dataclass(frozen=True)
class Entrant:
    """`model` is a Ranker, or anything else with predict(frame)."""

    model: Any
    depth: int | None = None
    version: int | None = None
    _readings: dict[tuple[Any, ...], Reading] = field(default_factory=dict, repr=False)

    def order(self, results: Results, search: Search, free: Array) -> tuple[Array, Array]:
        """`free` are the places of the results that may move. Returns those in their new order, and the top scores."""
        top = free[: self.depth]
        if not len(top):
            return free, np.zeros(0)
        try:
            score = self._by_forms if isinstance(self.model, Ranker) else self._by_frame
            scores = score(results, search, top)
        except DataError:
            raise
        except UNSCORABLE as error:
            raise DataError(f"results: {error}") from error
        best_first = np.argsort(-scores, kind="stable")
        return np.concatenate([top[best_first], free[len(top) :]]), scores[best_first]

    def _by_frame(self, results: Results, search: Search, top: Array) -> Array:
        others = {name: list(map(_as_logged, cells)) for name, cells in results.others.items()}
        numbers = dict(zip(results.numeric, results.numbers.T, strict=True))
        frame = pd.DataFrame(numbers | others | {"doc_id": results.doc_ids}).iloc[top]
        frame = frame.assign(
            **{name: text or None for name, text in search._asdict().items()},
            **{FIRST_STAGE: top + 1},
        )
        scores = np.asarray(self.model.predict(frame.reset_index(drop=True)), float)
        if scores.shape != top.shape or not np.isfinite(scores).all():
            raise ValueError("the model did not give one finite score for each.")
        return scores

    def _by_forms(self, results: Results, search: Search, top: Array) -> Array:
        """As `Ranker.predict` would, without the cost of a frame."""
        key = (results.numeric, tuple(results.others), bool(search.query_id))
        if (reading := self._readings.get(key)) is None:
            if len(self._readings) >= MOST_HEADERS:
                self._readings.clear()
            reading = self._readings[key] = self._reading(results, bool(search.query_id))
        form = reading.form

        def cells(feature: str) -> Sequence[Any]:
            if (name := reading.fields[feature]) is None:
                return [search.device if normalise(feature) == "device" else None] * len(top)
            column = results.cells(name)
            return [column[place] for place in top.tolist()]

        source = results.numbers if results.numeric else np.zeros((len(results.doc_ids), 1))
        numbers = source.take(top, axis=0).take(reading.columns, axis=1)
        for index in reading.elsewhere:
            name = form.numeric[index]
            numbers[:, index] = (
                top + 1 if normalise(name) == FIRST_STAGE else _as_numbers(name, cells(name))
            )
        numbers = numbers.clip(-FLOAT32_MAX, FLOAT32_MAX, out=numbers).astype(np.float32)
        rows = Rows(numbers, {name: coded(cells(name)) for name in form.levels})
        if form.needs:
            hashes = text_hashes(np.array([*results.doc_ids, search.query_id], object))
            rows = rows._replace(
                lists=np.zeros(len(top), np.intp), doc=hashes.take(top), query=hashes[-1:]
            )
        return np.asarray(form.score(rows))

    def _reading(self, results: Results, has_query: bool) -> Reading:
        model = self.model
        # With no query and no other form, the context form still knows the list and the first stage.
        context = [
            "impression_id",
            "doc_id",
            FIRST_STAGE,
            *["query_id"] * bool(has_query or model.refused),
        ]
        form = model.by_context.form_for(context)
        sent = {normalise(name): name for name in (*results.numeric, *results.others)}
        sent.pop(FIRST_STAGE, None)  # the order of the list says that
        fields = {name: sent.get(normalise(name)) for name in (*form.numeric, *form.levels)}
        spared = {*map(normalise, model.sparse), FIRST_STAGE, "device"}
        if absent := [
            name for name, own in fields.items() if own is None and normalise(name) not in spared
        ]:
            raise ValueError(
                f"no result has the feature {', '.join(absent[:10])}. Send null for a missing value."
            )
        column_of = {name: column for column, name in enumerate(results.numeric)}
        columns = [column_of.get(fields[name] or "", -1) for name in form.numeric]
        elsewhere = [index for index, column in enumerate(columns) if column < 0]
        return Reading(form, np.maximum(np.array(columns, np.intp), 0), elsewhere, fields)

    def rehearse(self) -> None:
        """Score a made-up list with each form. That compiles and builds all that a request needs, or raises."""
        if isinstance(self.model, Ranker):
            results = Results.of(
                [{"doc_id": doc, **dict.fromkeys(self.model.features, doc)} for doc in (1, 2)]
            )
            for query in ("", "a query"):
                if not np.isfinite(
                    self.order(results, Search("rehearsal", query), np.arange(2))[1]
                ).all():
                    raise DataError(f"Version {self.version} gives scores that are not finite.")


def _as_logged(cell: Any) -> Any:
    """Text, and a list of it, as a log spells them: that is what the model was judged on."""
    if isinstance(cell, str):
        return level_name(composed(cell).strip()) or None
    is_words = isinstance(cell, list) and all(isinstance(part, str) for part in cell)
    return list_category(cell) or None if is_words else cell


def _as_numbers(name: str, cells: Sequence[Any]) -> Array:
    if set(map(type, cells)) <= {bool, int, float, type(None)}:
        return as_floats(name, cells)
    return np.asarray(
        numbers_in(name, pd.Series(cells, dtype=object))
    )  # text, read by the log's rules
