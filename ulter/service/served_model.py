"""A model in service: it orders one list."""

from typing import NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.errors import DataError
from ulter.ranking.model.scorer import Scorer
from ulter.scoring import Lists, MissingFeatures, Scores, StateReader
from ulter.service.request_lists import lists_of_request
from ulter.service.results import Results, Search
from ulter.service.visitors import Asker
from ulter.state.personal.tastes import Tastes

# What pandas, NumPy and a team's own model raise on values that they cannot take.
UNSCORABLE = (ValueError, TypeError, LookupError, OverflowError, RecursionError)


class Ordering(NamedTuple):
    """What a model made of one request.

    Attributes:
        order: the places of the results that may move, in their new order.
        scores: those of the first ones in `order`, which are the ones that it scored.
        top: the places of the results that it scored, in the first stage's order.
        lists, parts: what it scored and the parts of each score, with a row for each of `top`.
    """

    order: Array
    scores: Array
    top: Array
    lists: Lists
    parts: Scores


class ServedModel:
    """A scorer, and how many of the first stage's results the gate judged it on."""

    def __init__(self, model: Scorer, depth: int | None, version: int | None) -> None:
        self.model = model
        self.depth = depth
        self.version = version
        self._schema = model.schema
        self._sparse = tuple(model.sparse)

    @property
    def seen_until(self) -> int:
        """The time of the last page that its stored memory holds; 0 if that is not known."""
        ranker = self.model.ranker
        return (ranker and ranker.seen and ranker.seen.time) or 0

    @property
    def tastes(self) -> Tastes | None:
        return self.model.ranker.tastes if self.model.ranker else None

    def order(
        self,
        results: Results,
        search: Search,
        free: Array,
        state: StateReader | None,
        depth: int | None,
        asker: Asker | None = None,
    ) -> Ordering:
        """`free` are the places of the results that may move; there must be one. `state` stands in for the model's."""
        top = free[:depth]
        try:
            lists = lists_of_request(results, search, top, self._schema, self._sparse)
            if asker:
                lists = asker.with_tastes(lists, top)
            parts = self.model.score_parts(lists, state)
        except DataError:
            raise
        except MissingFeatures as error:
            names = ", ".join(error.names[:10])
            raise DataError(
                f"results: no result has the feature {names}, and nor does the catalogue. "
                "Send null for a missing value."
            ) from None
        except UNSCORABLE as error:
            raise DataError(f"results: {error}") from error
        scores = parts.total
        best_first = (-scores).argsort(kind="stable")
        order = np.concatenate([top[best_first], free[len(top) :]])
        return Ordering(order, scores[best_first], top, lists, parts)

    def warm_up(self) -> None:
        """Score a made-up list with each form. That compiles and builds all that a request needs, or raises."""
        ranker = self.model.ranker
        if ranker is None:
            return  # only its makers know which values another model takes
        made_up = [{"doc_id": doc, **dict.fromkeys(ranker.features, doc)} for doc in (1, 2)]
        for query in ("", "a query"):
            ordering = self.order(
                Results.of(made_up), Search("warm-up", query), np.arange(2), None, None
            )
            if not np.isfinite(ordering.scores).all():
                raise DataError(f"Version {self.version} gives scores that are not finite.")
