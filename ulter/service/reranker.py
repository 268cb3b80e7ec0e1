"""Reranker: from the first stage's results to the page, and the rows to log."""

import hmac
import math
import os
import time
from collections.abc import Mapping, Sequence
from datetime import UTC, datetime
from typing import Any, NamedTuple

import numpy as np

from ulter.arrays import Array
from ulter.config import parse_settings
from ulter.errors import DataError, SettingsError
from ulter.evaluation.outside import as_scorer
from ulter.ranking.model.ranker import Ranker
from ulter.scoring import category_text
from ulter.service.results import Results, Search, checked_id
from ulter.service.served_model import ServedModel
from ulter.serving import Page, draw_order, interleave, no_intervention
from ulter.sources.schema import COLUMNS, normalise

SALT_VARIABLE = "ULTER_SALT"
NOT_PINNED = ("", "0", "false", "f", "no")


class Served(NamedTuple):
    """One page. Arrays and lists have an entry for each slot, from the top."""

    search: Search
    results: Results
    time: int  # microseconds since 1970
    version: int | None
    shown: Array  # places among `results`
    original: Array  # ranks before the intervention, from 0
    scores: Array  # NaN where no model gave one
    pinned: Array
    intervention: dict[str, Any]
    challenger: int | None = None  # its version, if the page is interleaved
    teams: list[str | None] | None = None


class Reranker:
    """It holds no state between calls, so threads may share one.

    Args:
        model: a Ranker, or any model that `compare` takes. None keeps the first stage's order.
        rerank_depth: how many of the top results it may reorder; by default, as many as the model was judged on.
        version: logged as `model_version`.
        salt: the secret behind every random choice; by default, the environment's ULTER_SALT.
        challenger: another Reranker, to interleave with on a `test_share` of impressions.
        serving: `design`, `share`, `depth`, `cutoff` and `test_share`, as under [serving].
    """

    def __init__(
        self,
        model: Any = None,
        *,
        rerank_depth: int | None = None,
        version: int | None = None,
        salt: str | bytes | None = None,
        challenger: "Reranker | None" = None,
        **serving: Any,
    ) -> None:
        self.settings = parse_settings({"serving": serving}, "Reranker").serving
        if rerank_depth is not None and rerank_depth < 1:
            raise SettingsError("rerank_depth must be at least 1.")
        self.model = None if model is None else as_scorer(model)
        self.version = version
        self.challenger = challenger
        self.rerank_depth = rerank_depth
        self._served: ServedModel | None = None
        if self.model:
            self.rerank_depth = rerank_depth or self.model.rerank_depth
            self._served = ServedModel(self.model, self.rerank_depth, version)
        secret = salt or os.environ.get(SALT_VARIABLE, "")
        self._salt = secret.encode() if isinstance(secret, str) else secret
        if not self._salt and (self.settings.design != "none" or challenger):
            raise SettingsError(f"Randomising needs a secret: pass salt, or set {SALT_VARIABLE}.")
        if self._served:
            self._served.warm_up()

    def __repr__(self) -> str:
        return f"Reranker(version={self.version}, rerank_depth={self.rerank_depth}, design={self.settings.design!r})"

    @classmethod
    def load(cls, source: str | os.PathLike[str], **options: Any) -> "Reranker":
        """From a saved ranker, or an address such as models:/ulter-ranker@champion. `options` are the constructor's."""
        if not str(source).startswith("models:/"):
            return cls(Ranker.load(source), **options)
        # MLflow is slow to import, and a file needs none of it.
        from ulter.ops.registry.registry import registered

        model, version = registered(str(source))
        options.setdefault("version", version.number)
        options.setdefault("rerank_depth", version.depth)
        return cls(model, **options)

    def rerank(
        self,
        results: Any,
        *,
        impression_id: Any,
        query_id: Any = None,
        user_id: Any = None,
        device: Any = None,
        session_id: Any = None,
    ) -> Page:
        """`results` are in the first stage's order: mappings with a doc_id and features, or a frame of those.

        The page's `results` are copies with a `position` and a `score`. Log its `rows`, each with its click.
        """
        given = _as_records(results)
        search = search_of(impression_id, query_id, user_id, device, session_id)
        page = self.serve(Results.of(given), search)
        shown = [given[place] for place in page.shown.tolist()]
        placed = [{**result, **place} for result, place in zip(shown, placings(page), strict=True)]
        return Page(placed, _rows(page, shown))

    def serve(self, results: Results, search: Search) -> Served:
        """The page, in the form that costs least."""
        count = len(results.doc_ids)
        cutoff = self.settings.cutoff
        pinned = self._pinned(results)
        free = np.flatnonzero(~pinned)

        ranked = np.arange(count)  # the place among `results` of the one at each rank
        scores = np.full(count, np.nan)
        if self._served and len(free):
            ordering = self._served.order(results, search, free)
            ranked[free] = ordering.order
            scores[ordering.order[: len(ordering.scores)]] = ordering.scores

        # A page is interleaved or randomised, and never both.
        teams = None
        if self.challenger and self._is_tested(search):
            teams = self._interleave(results, search, free, ranked)
        if teams or self.settings.design == "none":
            original = np.arange(count)[:cutoff]
            intervention = no_intervention(count)
        else:
            original, intervention = self._randomised(search, pinned)

        shown = ranked[original]
        return Served(
            search=search,
            results=results,
            time=time.time_ns() // 1000,
            version=self.version,
            shown=shown,
            original=original,
            scores=scores[shown],
            pinned=pinned[shown],
            intervention=intervention,
            challenger=(self.challenger.version or 0) if self.challenger and teams else None,
            teams=teams[:cutoff] if teams else None,
        )

    def _randomised(self, search: Search, pinned: Array) -> tuple[Array, dict[str, Any]]:
        """The rank that each slot shows, and what to log about the draw."""
        order, intervention = draw_order(
            len(pinned),
            search.impression_id,
            self.settings.design,
            self.settings.share,
            self._salt,
            self.settings.cutoff,
            self.settings.depth,
            fixed=np.flatnonzero(pinned).tolist(),
        )
        return np.array(order, np.intp), intervention

    def _pinned(self, results: Results) -> Array:
        """Which results keep their slots."""
        if "pinned" not in results.others and "pinned" not in results.numeric:
            return np.zeros(len(results.doc_ids), bool)
        words = [category_text(cell).lower() for cell in results.cells("pinned")]
        return np.array([word not in NOT_PINNED for word in words], bool)

    def _is_tested(self, search: Search) -> bool:
        """Whether this impression is in the live test's share."""
        draw = hmac.digest(self._salt, f"live test:{search.impression_id}".encode(), "sha256")
        return int.from_bytes(draw[:8]) < self.settings.test_share * 2**64

    def _interleave(
        self, results: Results, search: Search, free: Array, ranked: Array
    ) -> list[str | None] | None:
        """Mix the challenger's order into `ranked`, and give each slot's team. None if it cannot score the request."""
        served = self.challenger and self.challenger._served
        try:
            theirs = served.order(results, search, free).order if served and len(free) else free
        except DataError:
            return None  # a test must not fail a request that the champion can answer
        # Below both depths the two orders are the same, and a click there says nothing about either.
        ours = ranked[free]
        differs = int(np.flatnonzero(ours != theirs).max(initial=0)) + 1
        mixed = interleave(
            ours[:differs].tolist(),
            theirs[:differs].tolist(),
            search.impression_id,
            salt=self._salt,
        )
        teams: list[str | None] = [None] * len(ranked)
        for slot, row in zip(free.tolist(), mixed.rows, strict=False):
            ranked[slot] = row["doc_id"]
            teams[slot] = row["team"]
        return teams


def _as_records(results: Any) -> list[Mapping[str, Any]]:
    """From a Polars frame, a pandas frame, or any collection of mappings."""
    if hasattr(results, "to_dicts"):
        return list(results.to_dicts())
    if hasattr(results, "columns"):
        return list(results.to_dict("records"))
    return list(results)


def search_of(
    impression_id: Any, query_id: Any, user_id: Any, device: Any, session_id: Any = None
) -> Search:
    """A request's ids, checked and spelt as the log's reader spells them."""
    given = impression_id, query_id, user_id, device, session_id
    search = Search(*map(checked_id, given, Search._fields))
    if not search.impression_id:
        raise DataError("impression_id is missing or empty.")
    return search


def placings(page: Served) -> list[dict[str, Any]]:
    """For each slot: doc_id as it was sent, position, and score or None."""
    doc_ids = page.results.others.get("doc_id", ())
    scores = [None if math.isnan(score) else score for score in page.scores.tolist()]
    slots = zip(page.shown.tolist(), scores, strict=True)
    return [
        {"doc_id": doc_ids[place], "position": position, "score": score}
        for position, (place, score) in enumerate(slots, 1)
    ]


def _rows(page: Served, shown: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """What to log for each slot: the result's features, and the click table's columns apart from the click."""
    shared: dict[str, Any] = {name: text or None for name, text in page.search._asdict().items()}
    shared |= page.intervention
    shared["timestamp"] = datetime.fromtimestamp(page.time / 1e6, UTC).isoformat()
    shared["model_version"] = page.version
    # A caller's own `click` or `position` would be taken for the log's.
    sent = (*page.results.numeric, *page.results.others)
    dropped = [name for name in sent if normalise(name) in COLUMNS]
    places = page.shown.tolist()
    ranks = page.original.tolist()
    pinned = page.pinned.tolist()

    rows = []
    for slot, result in enumerate(shown):
        row = dict(result)
        for name in dropped:
            row.pop(name, None)
        row |= shared
        row["doc_id"] = result["doc_id"]
        row["position"] = slot + 1
        row["original_position"] = ranks[slot] + 1
        row["first_stage_position"] = places[slot] + 1
        row["pinned"] = int(pinned[slot])
        if page.teams:
            row["team"] = page.teams[slot]
        rows.append(row)
    return rows
