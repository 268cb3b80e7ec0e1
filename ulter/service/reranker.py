"""Reranker: from the first stage's results to the page, and the rows to log."""

import hmac
import os
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from ulter.arrays import Array
from ulter.config import parse_settings
from ulter.errors import DataError, SettingsError
from ulter.evaluation.outside import as_scorer
from ulter.live.memory import PageReader
from ulter.live.plan import Plan
from ulter.live.status import Status, status_without_a_trial
from ulter.logs.log import ClickLog
from ulter.ranking.model.ranker import Ranker
from ulter.ranking.model.scorer import Scorer, require_history
from ulter.scoring import category_text, text_hashes
from ulter.service.auto import Auto, AutoInProcess, InService
from ulter.service.catalogue.catalogue import Catalogue
from ulter.service.page import Arm, ScoreParts, Served, placings, rows_to_log
from ulter.service.request import View, feedback_of, now, search_of, view_of, with_context
from ulter.service.results import Results, Search, checked_id
from ulter.service.served_model import ServedModel
from ulter.service.visitors import Asker
from ulter.serving import Page, draw_order, interleave, no_intervention
from ulter.sources.schema import DEFAULT_CONVERSION_ACTIONS, ReadOptions
from ulter.state.feed import Forecast

SALT_VARIABLE = "ULTER_SALT"
NOT_PINNED = ("", "0", "false", "f", "no")
WHOLE_PAGE_NOW = View()
FIRST_STAGE_ORDER = InService(Plan())


class Ranked(NamedTuple):
    """All of a request's results. `order` holds their places, best first; the next two are by place."""

    order: Array
    scores: Array
    forecast: Forecast | None = None
    parts: ScoreParts | None = None


class Reranker:
    """Threads may share one. It keeps nothing between calls, unless its design is "auto".

    Args:
        model: a Ranker, or any model that `compare` takes. None keeps the first stage's order.
        rerank_depth: how many of the top results it may reorder; by default, as many as the model was judged on.
            With design="auto" that is where it begins.
        version: logged as `model_version`.
        salt: the secret behind every random choice; by default, the environment's ULTER_SALT.
        challenger: another Reranker, to interleave with on a `test_share` of impressions.
        catalogue: a frame or a file with a doc_id and features, for those that results do not have themselves.
        conversion_actions: the types of feedback that count as conversions, beside `conversion` itself.
        history: a log, from `read_log`. With design="auto" its visitors are known from the start.
        personalise: False treats every visitor alike, and keeps no history.
        auto: for a worker of `ulter serve`, which is given its plan and its model from outside.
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
        catalogue: Any = None,
        conversion_actions: Sequence[str] = DEFAULT_CONVERSION_ACTIONS,
        history: ClickLog | None = None,
        personalise: bool = True,
        auto: Auto | None = None,
        **serving: Any,
    ) -> None:
        self.settings = parse_settings({"serving": serving}, "Reranker").serving
        self.challenger = challenger
        self.conversion_actions = ReadOptions(
            conversion_actions=conversion_actions
        ).conversion_actions
        secret = salt or os.environ.get(SALT_VARIABLE, "")
        self._salt = secret.encode() if isinstance(secret, str) else secret
        if not self._salt and (self.settings.design != "none" or challenger):
            raise SettingsError(f"Randomising needs a secret: pass salt, or set {SALT_VARIABLE}.")
        self.auto = auto
        self._fixed = FIRST_STAGE_ORDER
        if auto is None:
            is_auto = self.settings.design == "auto"
            self.auto = AutoInProcess(personalise=personalise) if is_auto else None
            self.promote(model, rerank_depth=rerank_depth, version=version, history=history)
        self.catalogue = Catalogue.of(catalogue, self.model.categorical or () if self.model else ())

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
        return cls(model, **{"version": version.number, "rerank_depth": version.depth, **options})

    @property
    def _in_service(self) -> InService:
        return self.auto.in_service if self.auto else self._fixed

    @property
    def model(self) -> Scorer | None:
        served = self._in_service.model
        return served.model if served else None

    @property
    def version(self) -> int | None:
        return self._in_service.plan.version

    @property
    def rerank_depth(self) -> int | None:
        return self._in_service.plan.depth

    def promote(
        self,
        model: Any,
        *,
        rerank_depth: int | None = None,
        version: int | None = None,
        history: ClickLog | None = None,
    ) -> None:
        """Serve another model from now on. With design="auto", what has been measured and learnt is kept."""
        if rerank_depth is not None and rerank_depth < 1:
            raise SettingsError("rerank_depth must be at least 1.")
        require_history(history)
        if history is not None and self.settings.design != "auto":
            raise SettingsError('Only design="auto" keeps a history of the visitors.')
        served = None
        if model is not None:
            scorer = as_scorer(model)
            rerank_depth = rerank_depth or scorer.rerank_depth
            served = ServedModel(scorer, rerank_depth, version)
            served.warm_up()
        self._fixed = InService(Plan("fixed" if served else None, version, rerank_depth), served)
        if isinstance(self.auto, AutoInProcess):
            self.auto.offer(served)
            if history is not None:
                self.auto.add_history(history)

    def rerank(
        self,
        results: Any,
        *,
        impression_id: Any,
        query_id: Any = None,
        user_id: Any = None,
        device: Any = None,
        session_id: Any = None,
        timestamp: Any = None,
        offset: int = 0,
        limit: int | None = None,
        context: Mapping[str, Any] | None = None,
    ) -> Page:
        """`results` are in the first stage's order: mappings with a doc_id and features, or a frame of those.

        The page's `results` are copies with a `position` and a `score`. Log its `rows`, each with its click.
        """
        given = _as_records(results)
        search = search_of(impression_id, query_id, user_id, device, session_id)
        page = self.serve(Results.of(given), search, view_of(timestamp, offset, limit, context))
        shown = [given[place] for place in page.shown.tolist()]
        placed = [{**result, **place} for result, place in zip(shown, placings(page), strict=True)]
        return Page(placed, rows_to_log(page, shown))

    def explain(
        self,
        results: Any,
        *,
        query_id: Any = None,
        device: Any = None,
        context: Mapping[str, Any] | None = None,
        user_id: Any = None,
        session_id: Any = None,
        timestamp: Any = None,
    ) -> pd.DataFrame:
        """What makes up the score that each result would get now, best first, with a row for each doc_id.

        Beside the columns of `Ranker.explain`, design="auto" adds (depth), (trend), (exploration) and
        sometimes (other queries). With a visitor's id, there is also a column for each of the model's tastes.
        """
        plan, served, live, visitors = self._in_service
        ranker = served.model.ranker if served else None
        if served is None or ranker is None:
            raise DataError("Only one of ulter's own models can be explained, and none is serving.")
        search = search_of("explained", query_id, user_id, device, session_id)
        view = view_of(timestamp, context=context)
        given = self.catalogue.filled(Results.of(_as_records(results)), search, view)
        given = with_context(given, view.context)
        free = np.flatnonzero(~_pinned(given))
        if not len(free):
            return pd.DataFrame()
        reader = PageReader(live) if live else None
        time = now() if view.time is None else view.time
        asker = visitors.asking(search, time) if visitors else None
        ordering = served.order(given, search, free, reader, plan.depth, asker)
        doc_ids = np.array(given.doc_ids, object)
        parts = ranker.explain_lists(ordering.lists, reader).set_axis(doc_ids[ordering.top])
        return parts.loc[doc_ids[ordering.order[: len(ordering.top)]]]

    def feedback(
        self,
        *,
        type: str,
        impression_id: Any = None,
        doc_id: Any = None,
        value: float | None = None,
        doc_ids: Any = None,
        timestamp: Any = None,
        user_id: Any = None,
        session_id: Any = None,
        order_id: Any = None,
    ) -> None:
        """Report a click, a step, a conversion, a refund, or what a page really showed.

        Only design="auto" makes use of it.
        """
        feedback = feedback_of(
            self.conversion_actions,
            type=type,
            impression_id=impression_id,
            doc_id=doc_id,
            value=value,
            doc_ids=doc_ids,
            timestamp=timestamp,
            user_id=user_id,
            session_id=session_id,
            order_id=order_id,
        )
        if self.auto:
            self.auto.note_feedback(feedback, self.conversion_actions)

    def update_items(self, rows: Any) -> None:
        """Change the catalogue. `rows` are mappings with a doc_id and the fields that change, or a frame of those."""
        given = [rows] if isinstance(rows, Mapping) else _as_records(rows)
        self.catalogue.apply(self.catalogue.checked(given))

    def forget(self, user_id: Any) -> None:
        """Wipe what this Reranker knows of a user's tastes, and of their sessions'. Their next page is a stranger's."""
        visitors = self._in_service.visitors
        if visitors:
            visitors.forget(checked_id(user_id, "user_id"))

    def status(self) -> Status:
        """What is serving. With design="auto", also its lift over the control group, and any alerts."""
        return self.auto.status() if self.auto else status_without_a_trial(self._fixed.plan)

    def serve(self, results: Results, search: Search, view: View = WHOLE_PAGE_NOW) -> Served:
        """The page, in the form that costs least."""
        served_at = now()
        results = self.catalogue.filled(results, search, view)
        scored = with_context(results, view.context)
        time = served_at if view.time is None else view.time
        if self.auto:
            self.auto.before_page(time)
            self.auto.sample_features(scored)
        in_service = self._in_service
        plan = in_service.plan
        asker = in_service.visitors.asking(search, time) if in_service.visitors else None
        is_tested = self._is_tested(search)
        group, arm = self._arm(plan, search, is_tested=is_tested)
        if arm == "control":
            in_service = FIRST_STAGE_ORDER

        pinned = _pinned(results)
        free = (~pinned).nonzero()[0]
        end = self.settings.cutoff if view.limit is None else view.offset + view.limit
        slots = 0 if view.offset or end is None else int(free.searchsorted(end))
        # A challenger in a live test has no history to read, so there the champion does without too.
        ranked = _ranked(in_service, scored, search, free, slots, None if is_tested else asker)
        order = (
            self._after_earlier_pages(ranked.order, results, search, free, view.offset)
            if view.offset
            else ranked.order
        )
        teams = self._interleave(scored, search, free, order) if is_tested else None
        original, intervention = self._intervene(
            search, pinned, end, plan, skip=bool(teams or view.offset)
        )
        original = original[view.offset :]
        shown = order[original]

        page = Served(
            search=search,
            results=results,
            time=served_at,
            version=in_service.plan.version,
            shown=shown,
            original=original,
            scores=ranked.scores[shown],
            pinned=pinned[shown],
            intervention=intervention,
            challenger=(self.challenger.version or 0) if teams and self.challenger else None,
            teams=teams and teams[view.offset : end],
            view=view,
            arm=arm,
            parts=ranked.parts,
        )
        if self.auto and len(shown) and not is_tested:
            self.auto.note_page(page, plan, group, ranked.forecast)
        if self.auto and asker and len(shown):
            self.auto.note_visit(asker.visit(page, scored))
        return page

    def _arm(self, plan: Plan, search: Search, *, is_tested: bool) -> tuple[int, Arm | None]:
        """The visitor's group, and its arm. A page in a live test of a challenger is in neither."""
        if is_tested or not plan.control_groups:
            return 0, None
        group = plan.group_of(
            search.user_id or search.session_id or search.impression_id, self._salt
        )
        return group, "control" if group < plan.control_groups else "champion"

    def _after_earlier_pages(
        self, order: Array, results: Results, search: Search, free: Array, offset: int
    ) -> Array:
        """Memory may have moved since the first page, so what has been shown goes first, and is not shown again."""
        earlier = (
            self.auto.earlier_pages.before(search.impression_id, offset) if self.auto else None
        )
        if earlier is None:
            return order
        is_new = ~np.isin(text_hashes(results.doc_ids), earlier)
        order = order.copy()
        order[free] = order[free][np.argsort(is_new[order[free]], kind="stable")]
        return order

    def _intervene(
        self, search: Search, pinned: Array, end: int | None, plan: Plan, *, skip: bool
    ) -> tuple[Array, dict[str, Any]]:
        """The rank in each slot up to `end`, and what to log about it."""
        count, settings = len(pinned), self.settings
        if skip or settings.design == "none":
            return np.arange(count)[:end], no_intervention(count)
        design, share = (
            ("swap", plan.swap_share) if self.auto else (settings.design, settings.share)
        )
        fixed = pinned.nonzero()[0].tolist()
        ranks, intervention = draw_order(
            count, search.impression_id, design, share, self._salt, end, settings.depth, fixed
        )
        return np.array(ranks, np.intp), intervention

    def _is_tested(self, search: Search) -> bool:
        if not self.challenger:
            return False
        draw = hmac.digest(self._salt, f"live test:{search.impression_id}".encode(), "sha256")
        return int.from_bytes(draw[:8]) < self.settings.test_share * 2**64

    def _interleave(
        self, results: Results, search: Search, free: Array, order: Array
    ) -> list[str | None] | None:
        """Mix the challenger's order into `order`, and give each slot's team. None if it cannot score the request."""
        assert self.challenger
        try:
            theirs = _ranked(self.challenger._in_service, results, search, free).order[free]
        except DataError:
            return None  # a test must not fail a request that the champion can answer
        # Below both depths the two orders are the same, and a click there says nothing about either.
        ours = order[free]
        differs = int(np.flatnonzero(ours != theirs).max(initial=0)) + 1
        mixed = interleave(
            ours[:differs].tolist(),
            theirs[:differs].tolist(),
            search.impression_id,
            salt=self._salt,
        )
        teams: list[str | None] = [None] * len(order)
        for slot, row in zip(free.tolist(), mixed.rows, strict=False):
            order[slot] = row["doc_id"]
            teams[slot] = row["team"]
        return teams


def _ranked(
    in_service: InService,
    results: Results,
    search: Search,
    free: Array,
    slots: int = 0,
    asker: Asker | None = None,
) -> Ranked:
    """`free` are the places of the results that may move. The first page has room for `slots` of them."""
    count = len(results.doc_ids)
    order = np.arange(count)
    scores = np.full(count, np.nan)
    if in_service.model is None or not len(free):
        return Ranked(order, scores)
    reader = PageReader(in_service.live, slots) if in_service.live else None
    ordering = in_service.model.order(results, search, free, reader, in_service.plan.depth, asker)
    order[free] = ordering.order
    scores[ordering.order[: len(ordering.scores)]] = ordering.scores
    forecast = reader.forecast if reader else None
    parts = ScoreParts(ordering.top, ordering.parts)
    return Ranked(order, scores, forecast and forecast.spread(ordering.top, count), parts)


def _as_records(results: Any) -> list[Any]:
    """From a pandas or Polars frame, or from any iterable of mappings."""
    if hasattr(results, "to_dicts"):
        return list(results.to_dicts())
    return list(results.to_dict("records") if hasattr(results, "columns") else results)


def _pinned(results: Results) -> Array:
    if "pinned" not in results.others and "pinned" not in results.numeric:
        return np.zeros(len(results.doc_ids), bool)
    cells = results.cells("pinned")
    return np.array([category_text(cell).lower() not in NOT_PINNED for cell in cells], bool)
